//! What a responder needs on a network: to tell new packets from old and early ones, and to
//! remember which answer the peer is owed.

use std::time::Duration;

use tagwire_ring::counter::Psn;

use crate::link::{AckStatus, Aeth, Flags, Header, Opcode};
use crate::qp_context::QpContext;

/// An acknowledgement that nobody has asked for waits until no packet has come for this long.
const HOLD: Duration = Duration::from_micros(30);
/// Half of all sequence numbers are behind the expected one.
const HALF: u32 = 1 << 23;
/// No window of an emulated NIC is as wide as this.
const WIDEST: u32 = 1 << 12;

/// Where a request's packet lies, seen from the one that is expected.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Sequence {
    Expected,
    Duplicate,
    /// One before it is missing.
    Ahead,
    /// It is of another connection, such as one that had this queue pair's number.
    Stray,
}

impl Sequence {
    pub(crate) fn of(psn: Psn, expected: Psn, is_emulated: bool) -> Self {
        match (psn.since(expected), expected.since(psn)) {
            (0, _) => Self::Expected,
            (WIDEST.., WIDEST..) if is_emulated => Self::Stray,
            (HALF.., _) => Self::Duplicate,
            _ => Self::Ahead,
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Owed {
    #[default]
    Nothing,
    /// It is held back, and says whether a packet has come since the timer was set.
    HeldAck(bool),
    Ack,
    /// An acknowledgement that goes no further than this duplicate.
    AckOf(Psn),
    Nak(Psn, AckStatus),
}

#[derive(Debug, Default)]
pub(crate) struct Acknowledger {
    owed: Owed,
    /// The epoch of the timer for a held acknowledgement.
    timer: Option<u32>,
    /// The latest packet that was not taken, since a NAK that still holds.
    refused: Option<Psn>,
    /// The syndrome of the NAK that ended the connection, which may have been lost.
    fatal: Option<u8>,
    /// The count of finished requests.
    msn: u32,
}

impl Acknowledger {
    pub(crate) fn msn(&self) -> u32 {
        self.msn
    }

    /// The expected packet was taken.
    pub(crate) fn on_accepted(&mut self, header: &Header, ack_request: bool) {
        (self.refused, self.msn) = (None, self.msn.wrapping_add(header.is_last().into()));
        self.owed = match self.owed {
            // A response acknowledges all before it.
            _ if header.opcode.awaits_response() => Owed::Nothing,
            Owed::Nothing | Owed::HeldAck(_) if !ack_request => Owed::HeldAck(true),
            _ => Owed::Ack,
        };
    }

    /// A packet of a SEND or a WRITE has come again. An emulated NIC is told how far it may skip.
    /// Soft-RoCE stops for good if a message is acknowledged while it is sending that again.
    pub(crate) fn on_duplicate(&mut self, psn: Psn, is_emulated: bool) {
        if !matches!(self.owed, Owed::Nak(..)) {
            self.owed = if is_emulated { Owed::Ack } else { Owed::AckOf(psn) };
        }
    }

    /// All packets on their way will show the same gap, so only the first gets a NAK, and one that
    /// shows that the peer has gone back and lost the expected one again.
    pub(crate) fn on_gap(&mut self, psn: Psn, expected: Psn) {
        if self.refused.replace(psn).is_none_or(|last| psn.since(expected) < last.since(expected)) {
            self.owed = Owed::Nak(expected, AckStatus::Dropped);
        }
    }

    /// The packet with `psn` was refused, and the queue pair goes on.
    pub(crate) fn on_refused(&mut self, psn: Psn, status: AckStatus) {
        self.owed = Owed::Nak(psn, status);
        if matches!(status, AckStatus::RnrNak(_)) {
            self.refused = Some(psn);
        }
    }

    /// The request with `psn` has made the queue pair fail, unless an earlier one has.
    pub(crate) fn on_fatal(&mut self, psn: Psn, syndrome: u8) {
        if self.fatal.is_none() {
            (self.fatal, self.owed) = (Some(syndrome), Owed::Nak(psn, AckStatus::Nak(syndrome)));
        }
    }

    /// A request has come to a queue pair that has failed. Says whether a NAK explains that.
    pub(crate) fn on_late_request(&mut self, header: &Header, expected: Psn) -> bool {
        let Some(nak) = self.fatal.map(AckStatus::Nak) else { return false };
        self.owed = match Sequence::of(header.psn(), expected, true) {
            Sequence::Stray => return false,
            Sequence::Duplicate if header.opcode.awaits_response() => Owed::Nak(header.psn(), nak),
            Sequence::Duplicate => Owed::Ack,
            Sequence::Expected | Sequence::Ahead => Owed::Nak(expected, nak),
        };
        true
    }

    /// Whether an answer is to be sent now.
    pub(crate) fn is_due(&self) -> bool {
        matches!(self.owed, Owed::Ack | Owed::AckOf(_) | Owed::Nak(..))
    }

    /// Has `set` start a timer and give its epoch, if an acknowledgement is held and none runs.
    pub(crate) fn arm(&mut self, set: impl FnOnce(Duration) -> u32) {
        if self.timer.is_none() && matches!(self.owed, Owed::HeldAck(_)) {
            (self.timer, self.owed) = (Some(set(HOLD)), Owed::HeldAck(false));
        }
    }

    /// Acts on a timer that has run out, if it is this one's.
    pub(crate) fn on_timer(&mut self, epoch: u32) {
        if self.timer.take_if(|timer| *timer == epoch).is_some()
            && self.owed == Owed::HeldAck(false)
        {
            self.owed = Owed::Ack;
        }
    }

    /// Takes the answer that is owed, be it a held one.
    pub(crate) fn take(&mut self, qp: &QpContext, expected: Psn) -> Option<Header> {
        let (psn, status) = match std::mem::take(&mut self.owed) {
            Owed::Nothing => return None,
            Owed::HeldAck(_) | Owed::Ack => (expected.plus(u32::MAX), AckStatus::Ack),
            Owed::AckOf(psn) => (psn, AckStatus::Ack),
            Owed::Nak(psn, status) => (psn, status),
        };
        let immediate = Aeth::new(status, self.msn).0;
        Some(Header { immediate, ..qp.header(Opcode::Acknowledge, Flags::ONLY, psn) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_emulated_nic_hears_of_more_than_the_duplicate_that_it_sent() {
        let psn = Psn::new(7);
        for (is_emulated, owed) in [(true, Owed::Ack), (false, Owed::AckOf(psn))] {
            let mut answers = Acknowledger::default();
            answers.on_duplicate(psn, is_emulated);
            assert!(answers.is_due() && answers.owed == owed, "{answers:?}");
        }
    }
}
