//! Ordering between the CPU and a device that shares its memory.
//!
//! Rust's fences order the CPU against an emulator on another core. That is
//! also enough for DMA on x86-64, but on AArch64 a device is outside the inner
//! shareable domain that they cover.

#![allow(unsafe_code)]

use std::sync::atomic::{Ordering, fence};

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
compile_error!("tagwire has DMA barriers for x86-64 and AArch64 only");

/// The device sees earlier writes to memory before later writes, to memory or
/// to its uncached registers.
#[inline]
pub fn to_device() {
    fence(Ordering::Release);
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a barrier changes no register and no memory.
    unsafe {
        std::arch::asm!("dmb oshst", options(nostack, preserves_flags));
    }
}

/// Earlier reads of what the device wrote are done before later reads and writes.
#[inline]
pub fn from_device() {
    fence(Ordering::Acquire);
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a barrier changes no register and no memory.
    unsafe {
        std::arch::asm!("dmb oshld", options(nostack, preserves_flags));
    }
}
