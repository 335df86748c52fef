//! What firmware has settled about a queue pair, and its way to its peer. The requester and the
//! responder are both handed these.

use std::time::Duration;

use tagwire_ring::Pkey;
use tagwire_ring::codes::qp;
use tagwire_ring::counter::Psn;
use tagwire_ring::cqe::{Cqe, Outcome, RawCqe};
use tagwire_ring::wqe::Service;

use crate::host::Host;
use crate::link::{Flags, Header, LinkId, LinkTx, Links, Opcode, Packet, Station};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub(crate) enum QpState {
    Reset = qp::STATE_RST,
    Init = qp::STATE_INIT,
    Rtr = qp::STATE_RTR,
    Rts = qp::STATE_RTS,
    Error = qp::STATE_ERR,
}

/// How a queue pair's port addresses datagrams.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum LinkLayer {
    InfiniBand { needs_routing_header: bool },
    Ethernet,
}

/// Where completions go, and the number that the driver finds their queue by.
#[derive(Clone, Copy, Debug)]
pub(crate) struct CqBinding {
    pub(crate) cqn: u32,
    pub(crate) user_index: u32,
}

impl CqBinding {
    /// Writes a completion of the queue pair `qpn`, after `adjust` has added to it.
    #[inline(always)]
    pub(crate) fn complete_with(
        self,
        host: &mut Host,
        (qpn, outcome): (u32, Outcome),
        adjust: impl FnOnce(&mut RawCqe),
    ) {
        let mut entry = Cqe { qpn, outcome }.encode();
        entry.user_index.set(self.user_index);
        adjust(&mut entry);
        host.complete(self.cqn, entry);
    }

    pub(crate) fn complete(self, host: &mut Host, qpn: u32, outcome: Outcome) {
        self.complete_with(host, (qpn, outcome), |_| ());
    }
}

/// What the transitions set, as the data path wants it.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct QpAttributes {
    pub(crate) pkey: Pkey,
    pub(crate) qkey: u32,
    pub(crate) allows_read: bool,
    pub(crate) allows_write: bool,
    /// Of [`tagwire_ring::codes::atomic_mode`], or 0 if it serves no atomic operation.
    pub(crate) atomic_mode: u8,
    /// On Ethernet, the one in the MAC of a peer on the same host.
    pub(crate) remote_lid: u16,
    /// Set if the peer is reached over a network, and not by a link.
    pub(crate) station: Option<Station>,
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

impl QpAttributes {
    /// How many packets carry `len` bytes over a network.
    pub(crate) fn packets_for(&self, len: u32) -> u32 {
        len.div_ceil(self.mtu as u32).max(1)
    }

    /// How long a packet goes unacknowledged before it is sent again.
    pub(crate) fn ack_timeout(&self) -> Duration {
        Duration::from_nanos(4096 << self.log_ack_timeout)
    }

    /// How long a request is tried before its peer is given up.
    pub(crate) fn retry_span(&self) -> Duration {
        self.ack_timeout() * (u32::from(self.retries) + 1)
    }
}

/// A queue pair's context. Only its queue pair changes it; all others get a shared reference.
#[derive(Debug)]
pub(crate) struct QpContext {
    pub(crate) number: u32,
    pub(crate) service: Service,
    pub(crate) state: QpState,
    pub(crate) uar: u32,
    pub(crate) send_cq: CqBinding,
    /// Only the receiving end of an XRC connection has one.
    pub(crate) xrc_domain: Option<u32>,
    pub(crate) serves_rendezvous: bool,
    pub(crate) link_layer: LinkLayer,
    pub(crate) attributes: QpAttributes,
    /// The `qpc` as it was created, with what each transition took.
    pub(crate) raw: Box<[u8]>,
}

impl QpContext {
    #[inline]
    pub(crate) fn is_receiving(&self) -> bool {
        matches!(self.state, QpState::Rtr | QpState::Rts)
    }

    /// Whether a connected queue pair takes any notice of `packet`.
    #[inline]
    pub(crate) fn listens_to(&self, packet: &Packet<'_>) -> bool {
        let QpAttributes { remote_lid, remote_qpn, pkey, .. } = self.attributes;
        self.is_receiving()
            && (packet.source_lid, packet.header.source_qpn) == (remote_lid, remote_qpn)
            && pkey.admits(packet.header.pkey)
    }

    /// The header of a packet to the peer.
    #[inline]
    pub(crate) fn header(&self, opcode: Opcode, flags: Flags, psn: Psn) -> Header {
        Header {
            source_qpn: self.number,
            dest_qpn: self.attributes.remote_qpn,
            psn_or_qkey: psn.get(),
            immediate: 0,
            opcode,
            flags,
            pkey: self.attributes.pkey,
        }
    }
}

/// The link that a connected queue pair sends on, which is looked up when it is first needed.
#[derive(Debug, Default)]
pub(crate) struct Path {
    link: Option<LinkId>,
    max_payload: u32,
    has_lost_link: bool,
}

impl Path {
    #[inline]
    pub(crate) fn link(&self) -> Option<LinkId> {
        self.link
    }

    /// The payload of each packet of a message but the last, unless the peer cannot be reached.
    #[inline]
    pub(crate) fn open(&mut self, qp: &QpContext, links: &mut impl Links) -> Option<u32> {
        self.link.or_else(|| self.look_up(qp, links)).map(|_| self.max_payload)
    }

    #[cold]
    fn look_up(&mut self, qp: &QpContext, links: &mut impl Links) -> Option<LinkId> {
        let link = links.route(qp.attributes.remote_lid)?;
        self.max_payload = links.tx(link)?.max_payload(qp.attributes.mtu) as u32;
        self.link = Some(link);
        self.link
    }

    pub(crate) fn lose_link(&mut self) {
        (self.link, self.has_lost_link) = (None, true);
    }

    /// Whether a link to the peer has ended since the queue pair was connected.
    pub(crate) fn has_lost_link(&self) -> bool {
        self.has_lost_link
    }
}
