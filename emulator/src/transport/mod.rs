//! Queue pairs at work: what a NIC does between a doorbell and a completion.

mod datagrams;
mod express;
mod failure;
mod qp;
mod receive_queue;
mod remote_access;
mod requester;
mod responder;
mod send_queue;
mod tag_list;
mod verdicts;

use std::collections::VecDeque;
use std::time::Duration;

pub(crate) use qp::{Buffers, Inbox, Qp, Settings, State};
pub(crate) use receive_queue::{Order, ReceiveQueue, SharedQueue};
pub(crate) use send_queue::{SendQueue, Source};
pub(crate) use tag_list::{TagList, Tally};
use tagwire_ring::counter::Psn;
use tagwire_ring::wqe::{BLOCK, MAX_BYTES};

use crate::clock::Clock;
use crate::host::Host;
use crate::table::Table;
use crate::wire::Header;

/// Space for a private copy of one work request.
pub(crate) type Scratch = [[u8; BLOCK]; MAX_BYTES / BLOCK];

/// What a sender keeps of a request's packet, to act on its verdict.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Sent {
    pub(crate) qpn: u32,
    epoch: u32,
    /// The request's number among those that the queue pair has begun.
    work: u32,
    offset: u32,
    psn: Psn,
    /// Whether accepting it completes the request.
    completes: bool,
}

/// A packet that no request waits on has no note.
pub(crate) type Note = Option<Sent>;

/// What one turn of a queue pair came to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Turn {
    Progress,
    /// Its link is full.
    Blocked,
    /// It has nothing to do until something schedules it again.
    Idle,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Timer {
    pub(crate) due: Duration,
    pub(crate) qpn: u32,
    pub(crate) epoch: u32,
}

/// Everything that a queue pair works with, but for itself and the wire.
#[derive(Debug)]
pub(crate) struct Transport {
    pub(crate) host: Host,
    pub(crate) shared_queues: Table<SharedQueue, 0x80>,
    /// Queue pairs that may have something to send.
    pub(crate) ready: VecDeque<u32>,
    pub(crate) timers: Vec<Timer>,
    /// Word to peers, by LID, of READs that will not be answered.
    pub(crate) aborts: VecDeque<(u16, Header)>,
    /// Shared queues that are to raise an event when they have fewer buffers than this.
    pub(crate) limits: Vec<(u32, u32)>,
    pub(crate) clock: Clock,
    /// Whether packets are as small as the path's MTU, and not as large as a link allows.
    pub(crate) small_packets: bool,
    pub(crate) needs_routing_header: bool,
    epochs: u32,
}

impl Transport {
    pub(crate) fn new(clock: Clock, needs_routing_header: bool) -> Self {
        let (host, shared_queues, ready, timers, aborts, limits) = Default::default();
        let small_packets = matches!(clock, Clock::Virtual(_));
        Self {
            host,
            shared_queues,
            ready,
            timers,
            aborts,
            limits,
            clock,
            small_packets,
            needs_routing_header,
            epochs: 0,
        }
    }

    #[inline]
    pub(crate) fn schedule(&mut self, qp: &mut Qp) {
        if !std::mem::replace(&mut qp.scheduled, true) {
            self.ready.push_back(qp.number);
        }
    }

    /// A number that no packet in flight, of any queue pair, has in its note.
    pub(crate) fn new_epoch(&mut self) -> u32 {
        self.epochs = self.epochs.wrapping_add(1);
        self.epochs
    }

    #[inline]
    fn packet_size(&self, qp: &Qp) -> usize {
        if self.small_packets { qp.settings.mtu } else { crate::wire::MAX_PAYLOAD }
    }

    /// The tag list that a queue pair receives through.
    fn list_of(&mut self, qp: &Qp) -> Option<&mut TagList> {
        self.shared_queues.get_mut(qp.shared_queue()?)?.list.as_mut()
    }
}
