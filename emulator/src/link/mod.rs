//! The seam between RC's rules and whatever carries packets: packets out, packets in, and
//! acknowledgements.
//!
//! The parts above know only whether the way is a link, which loses nothing, or a network. Below
//! it, nothing knows what a packet means. The parts above are generic over these traits, so a second
//! kind of link costs the first no indirect call.

mod network;
mod packet;

use tagwire_hal::Span;
use tagwire_ring::counter::Psn;

pub(crate) use self::network::{Aeth, Arrival, Network, Station};
pub(crate) use self::packet::{Flags, Header, Opcode, Packet, Reth};

/// The other end of a link did something impossible, which ends that link alone.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Garbled;

/// What a responder made of a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum AckStatus {
    Ack,
    /// It was not taken. The requester does what it would after a timeout.
    Dropped,
    /// It was dropped because no queue pair is connected to its sender.
    UnknownQp,
    /// No buffer was posted. The code says how long to wait.
    RnrNak(u8),
    /// It broke the connection. The syndrome is for the requester's completion.
    Nak(u8),
}

/// Which queue pair waits for a packet's acknowledgement. The default is none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Flow {
    pub(crate) qpn: u32,
    /// It changes whenever the queue pair's packets in flight cease to matter.
    pub(crate) epoch: u32,
}

/// The answer to the packet with `psn`. As in RC, an [`AckStatus::Ack`] also stands for all of the
/// flow's packets before that one. Any other status comes after the answers to those.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Ack {
    pub(crate) flow: Flow,
    pub(crate) psn: Psn,
    pub(crate) status: AckStatus,
}

/// A packet to be sent, apart from its payload's bytes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Outgoing {
    pub(crate) header: Header,
    pub(crate) reth: Option<Reth>,
    /// The length of the payload, at most [`LinkTx::max_payload`].
    pub(crate) len: usize,
    pub(crate) flow: Flow,
    /// Whether somebody waits for its acknowledgement, like RC's AckReq bit.
    pub(crate) ack_request: bool,
}

impl Outgoing {
    /// A packet that no request waits on: a datagram, or a response.
    pub(crate) fn unacknowledged(header: Header, len: usize) -> Self {
        Self { header, reth: None, len, flow: Flow::default(), ack_request: false }
    }
}

/// The sending end of a link to one other NIC.
pub(crate) trait LinkTx {
    /// The most payload that one packet carries, on a path with this MTU.
    fn max_payload(&self, mtu: usize) -> usize;

    /// Hints that a packet is about to be sent.
    fn prefetch(&self);

    /// Sends a packet, whose payload `fill` writes in place. Says whether there was room for it.
    /// Nothing is sent if `fill` fails.
    fn send<E>(
        &mut self,
        packet: Outgoing,
        fill: impl FnOnce(Span<'_>) -> Result<(), E>,
    ) -> Result<bool, E>;

    /// Gives `take` the answers to up to `most` packets, oldest first. Says whether any had come.
    fn poll_acks(&mut self, most: u32, take: impl FnMut(Ack)) -> Result<bool, Garbled>;
}

/// The receiving end of a link from one other NIC.
pub(crate) trait LinkRx {
    /// Whether a packet waits. An idle NIC asks this again and again.
    fn has_packet(&self) -> bool;

    /// The next packet, which stays until it is acknowledged.
    fn peek(&self) -> Result<Option<Packet<'_>>, Garbled>;

    /// Moves past the next packet. The answer may be held back until [`LinkRx::flush_acks`].
    fn acknowledge(&mut self, status: AckStatus);

    /// Like [`LinkRx::has_packet`], for a caller that has just taken one and will take the next.
    fn has_another(&self) -> bool;

    /// Sends the answers that were held back.
    fn flush_acks(&mut self);
}

/// Names the sending end of a link until [`Links::take_ended`] has reported its end, or until no
/// queue pair is connected to its LID.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct LinkId(pub(crate) u32);

/// A link that has ended, and the LID at its other end.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Ended {
    Outgoing(u16),
    Incoming(u16),
}

/// All the links of one port, as queue pairs see them.
pub(crate) trait Links {
    type Tx: LinkTx;
    type Network: Network;

    /// The port's network, if it was told to open one.
    fn network(&mut self) -> Option<&mut Self::Network>;

    /// The port's own GID.
    fn gid(&self) -> [u8; 16];

    /// The link to `lid`, which is opened if need be. There is none if nobody has that LID.
    fn route(&mut self, lid: u16) -> Option<LinkId>;

    fn tx(&mut self, link: LinkId) -> Option<&mut Self::Tx>;

    /// Asks for the acknowledgement of all that is in flight on `link`, though no packet did.
    fn request_ack(&mut self, link: LinkId);

    fn close(&mut self, link: LinkId);

    /// The next link that has ended since the queue pairs were last told.
    fn take_ended(&mut self) -> Option<Ended>;
}
