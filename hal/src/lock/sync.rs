//! What the bias needs of the machine. Its model has loom's in place of these.

#![allow(unsafe_code)]

pub(super) use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
pub(super) use std::sync::{Mutex, MutexGuard};
use std::sync::{OnceLock, atomic};
use std::time::Duration;

use rustix::thread::{MembarrierCommand, membarrier};

use crate::{PerProcess, Process};

/// Turns in a row that earn the bias. They pay for the system call that will end it.
pub(super) const STREAK: u32 = 512;

/// Where the kernel forbids `membarrier`, no lock is ever biased.
pub(super) fn can_bias() -> bool {
    static REGISTERED: PerProcess<OnceLock<bool>> = PerProcess::new();
    *REGISTERED
        .get()
        .get_or_init(|| membarrier(MembarrierCommand::RegisterPrivateExpedited).is_ok())
}

/// A multiple of 16 that no other live thread has, nor any thread of a parent process.
///
/// It is made from the thread pointer: in a shared library, a thread-local costs a call.
#[inline]
pub(super) fn this_thread() -> usize {
    let pointer: usize;
    // SAFETY: this only reads the thread pointer, where the platform's ABI keeps it.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!("mov {}, fs:0", out(reg) pointer, options(pure, readonly, nostack));
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("mrs {}, tpidr_el0", out(reg) pointer, options(pure, nomem, nostack));
    }
    pointer ^ Process::high_bits()
}

/// The owner's half of a full fence, which costs it nothing.
#[inline]
pub(super) fn light_fence() {
    atomic::compiler_fence(Ordering::SeqCst);
}

/// The other half. It makes every running thread of this process pass a full fence.
pub(super) fn heavy_fence() {
    membarrier(MembarrierCommand::PrivateExpedited).expect("the process has registered for it");
}

pub(super) fn pause() {
    std::thread::sleep(Duration::from_micros(10));
}
