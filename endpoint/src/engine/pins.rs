//! Mapping unregistered buffers for one operation each, under a budget.
//!
//! It only saves copies: whatever is not mapped is copied instead.

use std::sync::Arc;

use crate::backend::Nic;
use crate::buffer::{Loan, Purpose, Registration};

/// Below this, a system call and a firmware command cost more than copying.
pub(super) const WORTH_PINNING: usize = 256 << 10;
const BUDGET: usize = 256 << 20;

pub(super) struct Pins {
    nic: Arc<Nic>,
    pub(super) pinned: usize,
    budget: usize,
}

impl Pins {
    pub(super) fn new(nic: &Arc<Nic>) -> Self {
        Self { nic: Arc::clone(nic), pinned: 0, budget: BUDGET }
    }

    /// Where the NIC finds a buffer, mapping it first if it has `least` bytes or more.
    #[inline]
    pub(super) fn reach(
        &mut self,
        loan: &mut Loan,
        purpose: Purpose,
        least: usize,
    ) -> Option<Registration> {
        let (known, len) = (loan.registration(&self.nic), loan.buffer.size());
        if known.is_some()
            || len < least
            || loan.buffer.is_vectored()
            || self.pinned + len > self.budget
        {
            return known;
        }
        match loan.pin(&self.nic, purpose) {
            Ok(()) => self.pinned += len,
            Err(error) => {
                log::debug!("copying a buffer instead of mapping it: {error}");
                // Stay well below the host's limit, which new connections need room under too.
                self.budget = (self.pinned + len) / 2;
            }
        }
        loan.registration(&self.nic)
    }

    #[inline(always)]
    pub(super) fn release(&mut self, loan: &mut Loan) {
        if loan.is_pinned() {
            self.unpin(loan);
        }
    }

    #[inline(never)]
    fn unpin(&mut self, loan: &mut Loan) {
        loan.unpin();
        self.pinned -= loan.buffer.size();
    }
}
