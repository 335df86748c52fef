//! A libfabric provider over [`tagwire`]. It translates, and holds no protocol.
//!
//! Every `extern "C"` function here is called by libfabric or by its user, who keeps *the
//! contract* of that call's manual page: a handle is an open one of the right kind, and a pointer
//! is valid for as long as the page says. The `SAFETY` comments rest on that.

#![allow(unsafe_code)]

mod addresses;
mod atomic_map;
mod boundary;
mod counter;
mod directory;
mod domain;
mod errno;
mod events;
mod fabric;
mod info;
mod job;
mod logging;
mod memory;
mod object;
mod port;
mod queue;
mod report;
mod service;
mod settings;
mod source;
mod source_set;
mod sys;
mod targets;
mod token;
mod wait;

use std::cell::UnsafeCell;
use std::ptr::{null, null_mut};

use crate::sys::{fi_context, fi_provider};

const NAME: &std::ffi::CStr = c"tagwire";

/// libfabric keeps its own state in here.
struct Provider(UnsafeCell<fi_provider>);

// SAFETY: it is written only while libfabric loads it, under libfabric's lock.
unsafe impl Sync for Provider {}

static PROVIDER: Provider = Provider(UnsafeCell::new(fi_provider {
    version: number(env!("CARGO_PKG_VERSION_MAJOR")) << 16
        | number(env!("CARGO_PKG_VERSION_MINOR")),
    fi_version: 0,
    context: fi_context { internal: [null_mut(); 4] },
    name: NAME.as_ptr(),
    getinfo: Some(info::getinfo),
    fabric: Some(fabric::open),
    cleanup: None,
}));

const fn number(digits: &str) -> u32 {
    match u32::from_str_radix(digits, 10) {
        Ok(number) => number,
        Err(_) => panic!("a version is made of numbers"),
    }
}

/// What libfabric calls when it has loaded the library.
#[unsafe(no_mangle)]
extern "C" fn fi_prov_ini() -> *const fi_provider {
    let describe = || {
        let provider = PROVIDER.0.get();
        // SAFETY: nothing else uses the description before this returns it.
        unsafe {
            // libfabric passes over a provider that is older than the version asked for.
            (*provider).fi_version = sys::fi_version();
            settings::define(provider);
        }
        job::report_loaded();
        provider.cast_const()
    };
    std::panic::catch_unwind(describe).unwrap_or(null())
}
