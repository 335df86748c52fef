//! A queue pair's state.

use std::collections::VecDeque;
use std::time::Duration;

use tagwire_ring::Pkey;
use tagwire_ring::codes::qp;
use tagwire_ring::counter::Psn;
use tagwire_ring::cqe::{Cqe, Outcome, RawCqe, Route};
use tagwire_ring::wqe::{DataSegment, Service};

use super::{ReceiveQueue, SendQueue};
use crate::host::Accessor;
use crate::wire::{Header, Kind, Packet, Target};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub(crate) enum State {
    Reset = qp::STATE_RST,
    Initialised = qp::STATE_INIT,
    ReadyToReceive = qp::STATE_RTR,
    ReadyToSend = qp::STATE_RTS,
    Failed = qp::STATE_ERR,
}

#[derive(Debug)]
pub(crate) enum Buffers {
    None,
    Own(Box<ReceiveQueue>),
    Shared(u32),
}

impl Buffers {
    #[inline]
    pub(crate) fn shared_queue(&self) -> Option<u32> {
        if let Self::Shared(number) = *self { Some(number) } else { None }
    }
}

/// Where arrivals are reported, and the number that the driver finds their queue by.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Inbox {
    pub(crate) cqn: u32,
    pub(crate) label: u32,
}

/// What the transitions set, as the data path wants it.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Settings {
    pub(crate) pkey: Pkey,
    pub(crate) qkey: u32,
    pub(crate) allows_read: bool,
    pub(crate) allows_write: bool,
    pub(crate) allows_atomic: bool,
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

impl Settings {
    /// How long a packet goes unacknowledged before it is sent again.
    pub(crate) fn ack_timeout(&self) -> Duration {
        Duration::from_nanos(4096 << self.log_ack_timeout)
    }
}

/// Where the SEND that is arriving goes.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Landing {
    Buffer { counter: u16, route: Route },
    Tag { slot: u16, buffer: DataSegment },
}

/// An answer that a peer is owed.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Response {
    pub(crate) psn: Psn,
    pub(crate) answer: Answer,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Answer {
    /// What is left of a READ, and the protection domain that it is made in.
    Read(Target, u32),
    /// What an atomic operation found.
    Atomic(u64),
}

#[derive(Debug)]
pub(crate) struct Qp {
    pub(crate) number: u32,
    pub(crate) service: Service,
    pub(crate) state: State,
    pub(crate) uar: u32,
    pub(crate) send_cq: u32,
    /// The number that the driver finds it by, in the completions of its sends.
    pub(crate) label: u32,
    pub(crate) inbox: Inbox,
    /// Only the receiving end of an XRC connection has one.
    pub(crate) xrc_domain: Option<u32>,
    pub(crate) serves_rendezvous: bool,
    pub(crate) accessor: Accessor,
    /// As it was created, with what each transition took.
    pub(crate) context: Box<[u8]>,
    pub(crate) settings: Settings,

    pub(crate) send: SendQueue,
    /// The outgoing link to the peer, once it has been looked up.
    pub(crate) link: Option<usize>,
    /// Whether a link to the peer has ended since it was connected.
    pub(crate) has_lost_link: bool,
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
    /// The bytes so far of the WRITE that is arriving.
    pub(crate) written: u32,
    /// Whether the last message that matched a tag asked for an event.
    pub(crate) solicited: bool,
    pub(crate) responses: VecDeque<Response>,
}

impl Qp {
    #[inline]
    pub(crate) fn is_receiving(&self) -> bool {
        matches!(self.state, State::ReadyToReceive | State::ReadyToSend)
    }

    /// Whether a connected queue pair takes any notice of `packet`.
    #[inline(always)]
    pub(crate) fn listens_to(&self, packet: &Packet<'_>) -> bool {
        let peer = (self.settings.remote_lid, self.settings.remote_qpn);
        self.is_receiving()
            && (packet.from_lid, packet.header.from_qpn) == peer
            && self.settings.pkey.admits(packet.header.pkey)
    }

    #[inline]
    pub(crate) fn may_send(&self) -> bool {
        self.send.has_unsent() && self.state == State::ReadyToSend && !self.backing_off
    }

    #[inline]
    pub(crate) fn shared_queue(&self) -> Option<u32> {
        self.buffers.shared_queue()
    }

    /// A completion of this queue pair.
    #[inline(always)]
    pub(crate) fn cqe(&self, outcome: Outcome) -> RawCqe {
        let mut raw = Cqe { qpn: self.number, outcome }.encode();
        let sent = matches!(outcome, Outcome::Sent { .. } | Outcome::SendFailed { .. });
        raw.user_index.set(if sent { self.label } else { self.inbox.label });
        raw
    }

    /// The completion for a message whose last packet is `packet`.
    #[inline(always)]
    pub(crate) fn arrival(&self, packet: &Packet<'_>, outcome: Outcome) -> RawCqe {
        let mut raw = self.cqe(outcome);
        raw.source_lid.set(packet.from_lid);
        raw.source_qpn.set(packet.header.from_qpn & 0xff_ffff);
        raw.ownership.set_solicited(packet.header.solicited);
        raw
    }

    /// The header of a whole message to the peer.
    #[inline]
    pub(crate) fn header(&self, kind: Kind, psn: Psn) -> Header {
        Header {
            kind,
            first: true,
            last: true,
            solicited: false,
            pkey: self.settings.pkey,
            from_qpn: self.number,
            to_qpn: self.settings.remote_qpn,
            ticket: psn.get(),
            immediate: None,
        }
    }
}
