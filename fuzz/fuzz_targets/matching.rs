//! Posts, arrivals, probes and cancels, against the linear model.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    tagwire_trials::fuzz::matching(bytes);
});
