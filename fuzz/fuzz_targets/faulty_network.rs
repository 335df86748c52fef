//! The emulator against any datagrams.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    tagwire_trials::fuzz::faulty_network(bytes);
});
