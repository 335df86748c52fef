//! The driver against corrupted completions, events, command replies and registers.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    tagwire_trials::fuzz::faulty_device(bytes);
});
