//! Holding a thread's signals back for a while.

use std::ptr::null_mut;

/// Blocks the thread's signals until it is dropped.
pub struct HeldSignals(libc::sigset_t);

impl HeldSignals {
    pub fn new() -> Self {
        // A fault cannot wait: the kernel would kill the process instead of running its handler.
        let faults =
            [libc::SIGSEGV, libc::SIGBUS, libc::SIGFPE, libc::SIGILL, libc::SIGTRAP, libc::SIGSYS];
        // SAFETY: all zeros are a valid set, and the calls touch only the sets that they are given.
        unsafe {
            let (mut held, mut before) = std::mem::zeroed();
            libc::sigfillset(&raw mut held);
            for fault in faults {
                libc::sigdelset(&raw mut held, fault);
            }
            libc::pthread_sigmask(libc::SIG_BLOCK, &raw const held, &raw mut before);
            Self(before)
        }
    }

    /// The mask that the thread had before.
    pub fn programs_mask(&self) -> &libc::sigset_t {
        &self.0
    }
}

impl Drop for HeldSignals {
    fn drop(&mut self) {
        // SAFETY: it only reads the set.
        unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &raw const self.0, null_mut()) };
    }
}
