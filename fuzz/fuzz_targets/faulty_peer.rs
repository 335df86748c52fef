//! An endpoint against any handshake and protocol messages.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    tagwire_trials::fuzz::faulty_peer(bytes);
});
