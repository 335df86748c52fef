//! The flag that ends the helper thread's sleep. `trials/tests/models.rs` checks this very file.

use super::atomic::{AtomicBool, Ordering};

/// A sleeper may find it set before the signal that goes with it, so it carries the order itself.
#[derive(Default)]
pub(super) struct Latch(AtomicBool);

impl Latch {
    pub(super) fn set(&self) {
        // loom does not order a plain store against the swap below.
        self.0.swap(true, Ordering::Release);
    }

    /// Clears it. If it was set, all that its setter had written can be seen.
    pub(super) fn take(&self) -> bool {
        self.0.swap(false, Ordering::Acquire)
    }
}
