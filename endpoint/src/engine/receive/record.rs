//! What is kept of one receive, from its posting to its completion.

use tagwire_ring::tag_header::TagHeader;

use crate::buffer::Loan;
use crate::engine::completions::Ticket;
use crate::engine::handles::{AssociationId, ReceiveId};
use crate::engine::index::{Key, Keyed};
use crate::engine::protocol::OfferId;
use crate::engine::stamp::Stamp;
use crate::{Envelope, Error};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum State {
    /// It has no message. If it has an error, the NIC is being asked to give it up.
    #[default]
    Posted,
    /// The NIC has matched it, and has more to say.
    Matched { slot: u16, header: TagHeader, how: HardwareMatch },
    /// Fragments of its message are still to come.
    Assembling,
    /// The sender has been asked for the payload.
    Pulling { received: u64 },
    /// We are reading the payload.
    Reading(OfferId),
    /// It has all but its remote data, or it is for many messages and waits for the last of them.
    Finishing,
}

/// What the NIC is doing with a message that it has matched.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum HardwareMatch {
    Eager,
    Rendezvous,
    LeftToHost,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Role {
    #[default]
    Single,
    /// It stays posted, while each message gets a receive of its own for a piece of its buffer.
    Multi,
    /// It takes one message, into a piece of the buffer of that receive.
    PieceOf(ReceiveId),
    /// It takes no message, and ends when one that fits has to wait.
    Probe,
}

/// It has no behaviour of its own.
pub(super) struct Receive {
    pub(super) loan: Loan,
    pub(super) ticket: Ticket,
    /// Tells it from a later receive with the same handle.
    pub(super) serial: u64,
    pub(super) state: State,
    pub(super) role: Role,
    /// The source that it names, as the matcher knows it.
    pub(super) source: Option<u32>,
    /// That source while it lasts, and once it waits for a payload, the sender.
    pub(super) waits_for: Option<AssociationId>,
    /// As much as is known of its message.
    pub(super) message: Envelope,
    pub(super) error: Option<Box<Error>>,
    pub(super) began: Stamp,
}

impl Default for Receive {
    fn default() -> Self {
        let (loan, ticket, serial, state, role, source, waits_for, error, began) =
            Default::default();
        Self {
            loan,
            ticket,
            serial,
            state,
            role,
            source,
            waits_for,
            message: Envelope::BLANK,
            error,
            began,
        }
    }
}

impl Keyed for Receive {
    fn keys(&self) -> [Option<Key>; 3] {
        let can_cancel = self.state == State::Posted && self.error.is_none();
        let context = Key::Context(self.ticket.context());
        [
            self.ticket.token().filter(|_| can_cancel),
            Some(context),
            self.waits_for.map(Key::Association),
        ]
    }
}
