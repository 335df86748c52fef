//! The arrays that a caller reads entries into.

use std::ffi::c_void;

use crate::report::Entry;
use crate::sys::*;

/// Arrays for entries of format `F`.
pub struct Output<F> {
    entries: *mut F,
    senders: *mut fi_addr_t,
    room: usize,
    filled: usize,
}

impl<F: Copy> Output<F> {
    /// # Safety
    /// `entries` has `room` places, and so has `senders` unless it is null.
    pub unsafe fn new(entries: *mut c_void, senders: *mut fi_addr_t, room: usize) -> Self {
        Self { entries: entries.cast(), senders, room, filled: 0 }
    }

    pub fn filled(&self) -> usize {
        self.filled
    }

    pub fn wants_senders(&self) -> bool {
        !self.senders.is_null()
    }

    pub fn is_full(&self) -> bool {
        self.filled == self.room
    }

    #[inline]
    pub fn push(&mut self, entry: Entry, sender: fi_addr_t) {
        assert!(!self.is_full());
        // SAFETY: the arrays have this place, and every format is the beginning of `Entry`.
        unsafe {
            self.entries.add(self.filled).write(std::mem::transmute_copy(&entry));
            if !self.senders.is_null() {
                self.senders.add(self.filled).write(sender);
            }
        }
        self.filled += 1;
    }
}
