//! A queue pair's state.

use std::collections::VecDeque;

use tagwire_ring::counter::Psn;
use tagwire_ring::cqe::{Cqe, Outcome, RawCqe, Route};
use tagwire_ring::wqe::DataSegment;

use super::{ReceiveQueue, SendQueue};
use crate::host::Accessor;
use crate::wire::{Header, Kind, Target};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum State {
    Reset,
    Initialised,
    ReadyToReceive,
    ReadyToSend,
    Failed,
}

#[derive(Debug)]
pub(crate) enum Buffers {
    None,
    Own(Box<ReceiveQueue>),
    Shared(u32),
}

/// What the transitions set.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Settings {
    pub(crate) qkey: u32,
    pub(crate) allows_read: bool,
    pub(crate) allows_write: bool,
    pub(crate) remote_lid: u16,
    pub(crate) remote_qpn: u32,
    pub(crate) mtu: usize,
    pub(crate) max_message: u64,
    pub(crate) reads_served: usize,
    pub(crate) reads_issued: u32,
    pub(crate) rnr_delay: u8,
    pub(crate) log_ack_timeout: u8,
    pub(crate) retries: u8,
    pub(crate) rnr_retries: u8,
}

/// Where the SEND that is arriving goes.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Landing {
    Buffer { counter: u16, route: Route },
    Tag { slot: u16, buffer: DataSegment },
}

/// A peer's READ, and what is left of it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Response {
    pub(crate) psn: Psn,
    pub(crate) rest: Target,
}

#[derive(Debug)]
pub(crate) struct Qp {
    pub(crate) number: u32,
    pub(crate) datagram: bool,
    pub(crate) state: State,
    pub(crate) uar: u32,
    pub(crate) send_cq: u32,
    pub(crate) receive_cq: u32,
    pub(crate) serves_rendezvous: bool,
    pub(crate) accessor: Accessor,
    pub(crate) settings: Settings,

    pub(crate) send: SendQueue,
    /// The outgoing link to the peer, once it has been looked up.
    pub(crate) link: Option<usize>,
    /// Changes whenever the packets in flight cease to matter.
    pub(crate) epoch: u32,
    pub(crate) scheduled: bool,
    /// Whether it is waiting to send again.
    pub(crate) backing_off: bool,
    pub(crate) retries_used: u8,

    pub(crate) buffers: Buffers,
    pub(crate) expected: Psn,
    /// With the bytes that have landed.
    pub(crate) landing: Option<(Landing, u32)>,
    pub(crate) responses: VecDeque<Response>,
}

impl Qp {
    #[inline]
    pub(crate) fn is_receiving(&self) -> bool {
        matches!(self.state, State::ReadyToReceive | State::ReadyToSend)
    }

    #[inline]
    pub(crate) fn may_send(&self) -> bool {
        self.send.has_unsent() && self.state == State::ReadyToSend && !self.backing_off
    }

    #[inline]
    pub(crate) fn shared_queue(&self) -> Option<u32> {
        if let Buffers::Shared(number) = self.buffers { Some(number) } else { None }
    }

    /// A completion of this queue pair.
    #[inline(always)]
    pub(crate) fn cqe(&self, outcome: Outcome) -> RawCqe {
        let mut raw = Cqe { qpn: self.number, outcome }.encode();
        raw.user_index.set(self.shared_queue().unwrap_or(0));
        raw
    }

    /// The header of a whole message to the peer.
    #[inline]
    pub(crate) fn header(&self, kind: Kind, psn: Psn) -> Header {
        Header {
            kind,
            first: true,
            last: true,
            from_qpn: self.number,
            to_qpn: self.settings.remote_qpn,
            ticket: psn.get(),
            immediate: None,
        }
    }
}
