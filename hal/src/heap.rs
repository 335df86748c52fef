//! Giving freed memory back to the system.

#![allow(unsafe_code)]

/// The GNU C library keeps small blocks that were freed, unless it is asked.
pub fn trim_heap() {
    // SAFETY: it takes the allocator's own locks, and touches only memory that is free.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::malloc_trim(0)
    };
}
