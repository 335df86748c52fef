//! The state of one connected peer.

use std::collections::VecDeque;
use std::time::Duration;

use hashbrown::HashMap;
use tagwire_driver::{QueuePair, Remote};
use tagwire_ring::wqe::{DataSegment, RemoteSegment};

use super::credit::{Account, Purse};
use super::notices::Window;
use super::outbox::Outbox;
use super::protocol::{Control, Terms};
use super::transfers::Channel;
use crate::backend::Backend;
use crate::{Address, Peer, PeerFailure};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Phase {
    /// We have not heard from the peer.
    Calling,
    /// Our queue pairs are connected, but the peer's may not be.
    Wired,
    Ready,
    /// One side has said Bye. Nothing new starts.
    Parting,
    /// It is to be torn down.
    Failed(PeerFailure),
}

/// Something to post ahead of any message.
#[derive(Clone, Copy, Debug)]
pub(super) enum Errand {
    Control(Control),
    Fin {
        send: u32,
    },
    Read {
        receive: u32,
        from: RemoteSegment,
        into: DataSegment,
    },
    /// That of a write, which it completes.
    Notice {
        send: u32,
    },
    /// An empty WRITE, which fails if the peer has died.
    Knock,
    /// A NOP, whose completion stands for the requests before it.
    Signal,
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Farewell {
    /// FINs that we or our NIC have sent, and that we have received.
    pub(super) fins_sent: u64,
    pub(super) fins_received: u64,
    /// The FINs that the peer's Bye says are coming.
    pub(super) fins_promised: Option<u64>,
    pub(super) said: bool,
    pub(super) acknowledged: bool,
}

pub(super) struct Connection {
    pub(super) peer: Peer,
    pub(super) address: Address,
    pub(super) phase: Phase,
    /// It sends to the peer's receiving queue pair.
    pub(super) outbox: Outbox,
    /// It takes the peer's messages. Its send side is the NIC's, for rendezvous.
    pub(super) receiving: QueuePair<Backend, ()>,
    /// For our one-sided transfers, and for the peer's.
    pub(super) channel: Option<Box<Channel>>,
    pub(super) gate: Option<QueuePair<Backend, ()>>,
    pub(super) notices: Option<Box<Window>>,
    /// The way to the peer, once it has answered.
    pub(super) route: Option<Remote>,
    pub(super) our_terms: Terms,
    /// The number that the peer gave us.
    pub(super) our_number: u8,
    pub(super) opened: Duration,
    /// When to repeat the handshake, or to knock.
    pub(super) next_reminder: Duration,

    pub(super) errands: VecDeque<Errand>,
    /// Sends that have not started, in order.
    pub(super) backlog: VecDeque<u32>,
    /// Sends whose payload the peer has asked for.
    pub(super) pushes: VecDeque<u32>,
    /// Sends that the peer's NIC has and the peer is to confirm, and how many it has been asked for.
    pub(super) unconfirmed: VecDeque<u32>,
    pub(super) confirming: usize,
    /// Whether it is on the engine's list of connections to pump.
    pub(super) flagged: bool,
    pub(super) purse: Purse,
    pub(super) account: Account,
    /// The peer's sends and their remote data, until we have seen their offers.
    pub(super) remarks: VecDeque<(u32, u32)>,
    /// The peer's sends and our receives, where the NIC told of the offer before the remark.
    pub(super) unremarked: VecDeque<(u32, u32)>,

    /// Sends with no completion yet, and with one that is yet to be read.
    pub(super) sends_unread: usize,
    /// Injects that are kept as sends.
    pub(super) injects_kept: usize,
    /// Sends, kept injects and receives that only this peer can finish.
    pub(super) awaited: usize,
    /// Whether a probe has looked for its messages in vain since the last reminder.
    pub(super) probed: bool,
    pub(super) farewell: Farewell,
}

impl Connection {
    /// Whether requests may be posted.
    #[inline]
    pub(super) fn is_up(&self) -> bool {
        matches!(self.phase, Phase::Ready | Phase::Parting)
    }

    /// Whether anything may be waiting to be posted.
    #[inline(always)]
    pub(super) fn has_work(&self) -> bool {
        !(self.errands.is_empty() && self.backlog.is_empty() && self.pushes.is_empty())
            || self.channel.is_some()
    }

    /// The queue pairs that have send rings.
    pub(super) fn outboxes(&mut self) -> impl Iterator<Item = &mut Outbox> {
        let channel = self.channel.as_deref_mut().and_then(|channel| channel.outbox.as_mut());
        std::iter::once(&mut self.outbox).chain(channel)
    }
}

/// The connection that each queue pair belongs to.
pub(super) struct Directory {
    all: HashMap<u32, u16>,
    /// The last that was asked for, among those with the same low bits.
    recent: [(u32, u16); RECENT],
}

const RECENT: usize = 256;
/// No queue pair has this number.
const NO_PAIR: (u32, u16) = (u32::MAX, 0);

impl Directory {
    pub(super) fn new() -> Self {
        Self { all: HashMap::new(), recent: [NO_PAIR; _] }
    }

    #[inline(always)]
    pub(super) fn get(&mut self, qpn: u32) -> Option<usize> {
        self.recent(qpn).or_else(|| self.look_up(qpn))
    }

    #[inline(always)]
    pub(super) fn recent(&self, qpn: u32) -> Option<usize> {
        let (known, index) = self.recent[qpn as usize % RECENT];
        (known == qpn).then_some(index.into())
    }

    #[cold]
    fn look_up(&mut self, qpn: u32) -> Option<usize> {
        let index = *self.all.get(&qpn)?;
        self.recent[qpn as usize % RECENT] = (qpn, index);
        Some(index.into())
    }

    pub(super) fn add(&mut self, qpn: u32, index: usize) {
        self.all.insert(qpn, index as u16);
    }

    pub(super) fn remove(&mut self, qpn: u32) {
        self.all.remove(&qpn);
        self.recent[qpn as usize % RECENT] = NO_PAIR;
    }
}
