//! The window for notices of writes. A notice needs no receive, so this is what bounds how many a
//! peer holds unread.

use std::collections::VecDeque;

use crate::engine::handles::TransferId;
use crate::engine::protocol::{Violation, require};

const WINDOW: usize = 4096;
/// How many notices one acknowledgement stands for.
const BATCH: usize = WINDOW / 4;

/// One association's notices, in both directions.
#[derive(Default, PartialEq, Eq)]
pub(super) struct NotifyWindow {
    /// Ours that the peer has not said it has read.
    sent: usize,
    /// Writes that are in place, and whose notices wait for room.
    waiting: VecDeque<TransferId>,
    /// The peer's that we have not said we have read, and how many of those we have.
    received: usize,
    read: usize,
}

impl NotifyWindow {
    pub(super) fn push(&mut self, write: TransferId) {
        self.waiting.push_back(write);
    }

    pub(super) fn has_waiting(&self) -> bool {
        !self.waiting.is_empty()
    }

    /// The next write whose notice may go.
    pub(super) fn pop(&mut self) -> Option<TransferId> {
        self.waiting.pop_front_if(|_| self.sent < WINDOW).inspect(|_| self.sent += 1)
    }

    pub(super) fn on_ack(&mut self) -> Result<(), Violation> {
        require(self.sent >= BATCH, "it has read notices that were not sent")?;
        self.sent -= BATCH;
        Ok(())
    }

    pub(super) fn on_received(&mut self) -> Result<(), Violation> {
        require(self.received < WINDOW, "it sends more notices than there is room for")?;
        self.received += 1;
        Ok(())
    }

    /// Whether all of the peer's have been read.
    pub(super) fn is_read(&self) -> bool {
        self.read == self.received
    }

    /// Says whether an acknowledgement is due.
    pub(super) fn on_read(&mut self) -> bool {
        self.read += 1;
        let is_due = self.read == BATCH;
        if is_due {
            (self.received, self.read) = (self.received - BATCH, 0);
        }
        is_due
    }
}
