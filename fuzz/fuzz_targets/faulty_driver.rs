//! The emulator against any commands, doorbells and work requests.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    tagwire_trials::fuzz::faulty_driver(bytes);
});
