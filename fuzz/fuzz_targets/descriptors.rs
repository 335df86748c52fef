//! Any bytes as a completion, event, work request, command, reply or tag header.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    tagwire_trials::fuzz::descriptors(bytes);
});
