//! Taking a connection down by agreement, so that nothing on it is lost.
//!
//! Either side may begin, or both, and neither can refuse. Both go through the same three
//! [`Step`]s. A NIC does a rendezvous and sends its FIN by a route of its own, which the steps
//! could overtake, so they carry counts of those.

use crate::engine::protocol::{Control, Parting, Step, Violation, require};

/// What the other parts still have to do with a peer.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Unfinished {
    /// One-sided transfers that have to end on this connection.
    pub(crate) transfers: bool,
    /// Anything that the association has to go on for.
    pub(crate) business: bool,
}

/// What is counted on a connection, in each direction.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Counted {
    OfferSent,
    /// Its payload has been read by the NIC, or is left for software to get.
    OfferSettled,
    FinSent,
    FinReceived,
}

#[derive(Default)]
pub(super) struct Drain {
    counts: [u64; 4],
    /// Nothing until it has begun.
    why: Option<Parting>,
    sent: Option<Step>,
    is_acknowledged: bool,
    heard: Option<Step>,
    /// The count in each of the peer's steps.
    promised: [u64; 3],
    is_unused_here: bool,
}

impl Drain {
    pub(super) fn count(&mut self, what: Counted) {
        self.counts[what as usize] += 1;
    }

    pub(super) fn why(&self) -> Option<Parting> {
        self.why
    }

    pub(super) fn begin(&mut self, why: Parting) {
        self.why = self.why.max(Some(why));
    }

    pub(super) fn on_step(&mut self, step: Step, count: u64) -> Result<(), Violation> {
        let is_next = self.heard.map_or(0, |heard| heard as u8 + 1) == step as u8;
        require(is_next, "it takes a connection down in the wrong order")?;
        (self.heard, self.promised[step as usize]) = (Some(step), count);
        Ok(())
    }

    /// The peer's NIC has our last step, and so all of our earlier work requests have ended.
    pub(super) fn on_acknowledged(&mut self) {
        self.is_acknowledged = true;
    }

    /// Our next step, if the time for it has come.
    pub(super) fn advance(&mut self, unfinished: Unfinished) -> Option<Control> {
        let has_all = |step: Step, what: Counted| {
            self.heard >= Some(step) && self.counts[what as usize] >= self.promised[step as usize]
        };
        let (step, count) = match self.sent {
            None => (Step::Stopped, self.counts[Counted::OfferSent as usize]),
            Some(_) if !self.is_acknowledged => return None,
            Some(Step::Stopped)
                if has_all(Step::Stopped, Counted::OfferSettled) && !unfinished.transfers =>
            {
                (Step::Drained, self.counts[Counted::FinSent as usize])
            }
            Some(Step::Drained) if has_all(Step::Drained, Counted::FinReceived) => {
                self.is_unused_here = !unfinished.business;
                (Step::Done, self.is_unused_here.into())
            }
            Some(_) => return None,
        };
        (self.sent, self.is_acknowledged) = (Some(step), false);
        Some(Control::Drain { why: self.why?, step, count })
    }

    /// Whether a peer that is closing has said so. It has no receive left then.
    pub(super) fn is_peer_closing(&self) -> bool {
        self.why == Some(Parting::Close) && self.heard.is_some()
    }

    /// Whether each side has all that the other has sent. An error means nothing after that.
    pub(super) fn is_agreed(&self) -> bool {
        (self.sent, self.heard) == (Some(Step::Done), Some(Step::Done))
    }

    /// Whether the peer knows so too.
    pub(super) fn is_over(&self) -> bool {
        self.is_agreed() && self.is_acknowledged
    }

    /// Whether both sides have let the association go.
    pub(super) fn is_released(&self) -> bool {
        let is_unused = self.is_unused_here && self.promised[Step::Done as usize] == 1;
        self.is_agreed() && self.why == Some(Parting::Release) && is_unused
    }
}
