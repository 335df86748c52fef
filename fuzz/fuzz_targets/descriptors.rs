//! Any bytes as a completion, event, work request, command or tag header.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    tagwire_ring::round_trip::check(bytes);
});
