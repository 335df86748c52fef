//! The calls of `fi_cq_signal` on one queue.

use std::sync::atomic::{AtomicU64, Ordering};

/// No wait has ended for the last call yet. The bits above it count the calls.
const PENDING: u64 = 1;

/// A call ends every wait that is under way, or if there is none, the next.
#[derive(Default)]
pub struct Signals(AtomicU64);

impl Signals {
    pub fn send(&self) {
        self.0.update(Ordering::AcqRel, Ordering::Acquire, |word| (word + 2) | PENDING);
    }

    /// How many calls there have been.
    pub fn count(&self) -> u64 {
        self.0.load(Ordering::Acquire) >> 1
    }

    /// Says whether a wait that began after `count` calls is to end.
    pub fn take(&self, count: u64) -> bool {
        let ends = self.0.load(Ordering::Acquire) != count << 1;
        if ends {
            self.0.fetch_and(!PENDING, Ordering::AcqRel);
        }
        ends
    }
}
