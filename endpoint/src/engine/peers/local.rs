//! This side of every association: who we are, what time it is, and what is to be done.

use std::collections::VecDeque;
use std::time::Duration;

use crate::engine::credit::Budget;
use crate::engine::handles::{AssociationId, WrContext};
use crate::engine::protocol::{Control, Hello, Terms};
use crate::{Address, Peer};

/// A peer, and the association that an operation belongs to.
#[derive(Clone, Copy, Debug)]
pub(crate) struct PeerRef {
    pub(crate) peer: Peer,
    pub(crate) association: AssociationId,
}

impl Default for PeerRef {
    fn default() -> Self {
        Self { peer: Peer::NOBODY, association: AssociationId::default() }
    }
}

/// What the engine is to do for this part.
#[derive(Debug)]
pub(crate) enum Action {
    /// Give a new association its state in the other parts.
    Begin(AssociationId),
    /// To the queue pair that the address names.
    SendHello {
        to: Address,
        hello: Hello,
    },
    /// Make queue pairs, and then call `on_created`.
    Create(AssociationId),
    /// Connect them, starting at `psn`, and then call `on_connected`.
    Connect {
        id: AssociationId,
        address: Address,
        remote: Terms,
        psn: u32,
    },
    /// Tell the application that a peer has arrived.
    Announce(Peer),
    /// Look at what waits to be sent.
    Resume(AssociationId),
    Send(AssociationId, Control, WrContext),
    Keepalive(AssociationId),
    /// Destroy any queue pairs, and then call `on_destroyed`.
    TearDown(AssociationId),
}

pub(crate) struct Config {
    /// Which of its endpoint's named contexts this is.
    pub(crate) context: u8,
    pub(crate) max_connections: usize,
    /// The same, with those that are being made or taken down.
    pub(crate) hard_cap: usize,
    pub(crate) connect_timeout: Option<Duration>,
    pub(crate) max_tag: u64,
    pub(crate) unexpected_budget: usize,
    /// How many offers of one peer may wait for their receives.
    pub(crate) max_offers: u32,
    pub(crate) rank: Option<u32>,
    /// For epochs, which a third party should not know.
    pub(crate) seed: u64,
}

/// It is lent to an association for each event, and has no behaviour of its own.
pub(super) struct Local {
    pub(super) config: Config,
    pub(super) address: Address,
    /// As of the last event that came with the time.
    pub(super) now: Duration,
    pub(super) epochs: fastrand::Rng,
    pub(super) budget: Budget,
    pub(super) actions: VecDeque<Action>,
}
