//! Counting a call's instructions, by a trap after each. The guest has no performance counters.

#![allow(unsafe_code)]

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

static STEPS: AtomicU32 = AtomicU32::new(0);

extern "C" fn on_trap(_: i32) {
    STEPS.fetch_add(1, Relaxed);
}

#[inline(never)]
fn traps(call: &mut dyn FnMut()) -> f64 {
    // SAFETY: the handler only counts. Each flip changes no flag but the processor's trap flag.
    unsafe {
        libc::signal(libc::SIGTRAP, on_trap as *const () as usize);
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!("pushfq", "bts qword ptr [rsp], 8", "popfq");
        call();
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!("pushfq", "btr qword ptr [rsp], 8", "popfq");
    }
    STEPS.swap(0, Relaxed).into()
}

/// Those that `call` runs outside the kernel, less those of a call that does nothing.
pub fn instructions(call: &mut dyn FnMut()) -> f64 {
    traps(call) - traps(std::hint::black_box(&mut || {}))
}
