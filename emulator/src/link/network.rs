//! The seam's other half: a network, which may lose, repeat and reorder packets.
//!
//! It has no links and keeps nothing about any peer. Answers are packets like the rest, and the
//! rules above the seam make up for whatever goes wrong.

use std::convert::Infallible;
use std::net::SocketAddrV4;
use std::time::Duration;

use tagwire_hal::Span;
use tagwire_ring::codes::syndrome;
use tagwire_ring::ethernet::FIRST_SOURCE_PORT;

use super::{AckStatus, Flags, Header, Opcode, Outgoing, Packet};
use crate::ethernet::Interface;

/// Where on a network another NIC takes its packets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Station {
    pub(crate) socket: SocketAddrV4,
    /// For an emulated NIC, how long it may be silent, as it is while its process is stopped.
    pub(crate) patience: Option<Duration>,
}

impl Station {
    pub(crate) fn is_emulated(self) -> bool {
        self.patience.is_some()
    }

    /// Whether it may be the sender of a packet. Other NICs send from any port.
    pub(crate) fn sends_from(self, source: SocketAddrV4) -> bool {
        source.ip() == self.socket.ip() && (!self.is_emulated() || source == self.socket)
    }
}

/// The ACK extended transport header: a syndrome, and the count of finished requests.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Aeth(pub(crate) u32);

impl Aeth {
    /// An ACK whose sender does not count its receive buffers.
    const ACK: u8 = 0x1f;
    const RNR: u8 = 0x20;
    const OUT_OF_SEQUENCE: u8 = 0x60;
    const INVALID_REQUEST: u8 = 0x61;
    const ACCESS_ERROR: u8 = 0x62;
    const OPERATION_ERROR: u8 = 0x63;
    /// RC has no use for this code, so emulated NICs give it a meaning among themselves.
    const UNKNOWN_QP: u8 = 0x64;

    pub(crate) fn new(status: AckStatus, msn: u32) -> Self {
        let code = match status {
            AckStatus::Ack => Self::ACK,
            AckStatus::RnrNak(delay) => Self::RNR | delay & 0x1f,
            AckStatus::Dropped => Self::OUT_OF_SEQUENCE,
            AckStatus::Nak(syndrome::REMOTE_INVAL_REQ_ERR) => Self::INVALID_REQUEST,
            AckStatus::Nak(syndrome::REMOTE_ACCESS_ERR) => Self::ACCESS_ERROR,
            AckStatus::Nak(_) => Self::OPERATION_ERROR,
            AckStatus::UnknownQp => Self::UNKNOWN_QP,
        };
        Self(u32::from(code) << 24 | msn & 0xff_ffff)
    }

    /// The answer of [`AckStatus::UnknownQp`] to a request.
    pub(crate) fn refusal_of(request: Header) -> Header {
        let immediate = Self::new(AckStatus::UnknownQp, 0).0;
        Header { opcode: Opcode::Acknowledge, flags: Flags::ONLY, immediate, ..request }
    }

    /// There is none for a reserved syndrome.
    pub(crate) fn status(self) -> Option<AckStatus> {
        Some(match (self.0 >> 24) as u8 {
            ..=Self::ACK => AckStatus::Ack,
            code @ Self::RNR..0x40 => AckStatus::RnrNak(code & 0x1f),
            Self::OUT_OF_SEQUENCE => AckStatus::Dropped,
            Self::INVALID_REQUEST => AckStatus::Nak(syndrome::REMOTE_INVAL_REQ_ERR),
            Self::ACCESS_ERROR => AckStatus::Nak(syndrome::REMOTE_ACCESS_ERR),
            Self::OPERATION_ERROR => AckStatus::Nak(syndrome::REMOTE_OP_ERR),
            Self::UNKNOWN_QP => AckStatus::UnknownQp,
            _ => return None,
        })
    }
}

/// A packet that a network has brought. Only a datagram names its source queue pair.
///
/// An answer of [`AckStatus::UnknownQp`] cannot name the queue pair that it is for. It has the
/// destination and the sequence number of the packet that nobody took.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Arrival<'a> {
    pub(crate) from: SocketAddrV4,
    pub(crate) packet: Packet<'a>,
    pub(crate) ack_request: bool,
    /// Whether that answer is from the peer's host, because the NIC's port is closed.
    pub(crate) is_port_closed: bool,
}

impl Arrival<'_> {
    /// What to tell the sender if no queue pair takes the packet. Only an emulated NIC would
    /// understand it, and others send from the ports that RoCE sets aside for that.
    pub(crate) fn refusal(&self) -> Option<Header> {
        let header = self.packet.header;
        let is_wanted =
            header.opcode.is_request() && (1..FIRST_SOURCE_PORT).contains(&self.from.port());
        is_wanted.then(|| Aeth::refusal_of(header))
    }
}

/// A port's way to the NICs that it has no link to.
pub(crate) trait Network {
    /// How many packets with `mtu` bytes of payload one sender may have on their way.
    fn max_window(&self, mtu: usize) -> u32;

    /// Where on the network a destination is, if it has an IPv4 address.
    fn station(&self, destination: Interface) -> Option<Station>;

    /// Whether the port reaches nobody.
    fn is_severed(&self) -> bool;

    /// Whether a thread would soon run the NIC, were the host to make no further call.
    fn is_watched(&self) -> bool;

    /// Sends a packet, whose payload `fill` writes in place. It may wait for [`Network::flush`].
    /// Nothing is sent if `fill` fails.
    fn send<E>(
        &mut self,
        to: SocketAddrV4,
        packet: Outgoing,
        fill: impl FnOnce(Span<'_>) -> Result<(), E>,
    ) -> Result<(), E>;

    /// Sends an [`Opcode::Acknowledge`].
    fn send_answer(&mut self, to: SocketAddrV4, header: Header) {
        let Ok(()) =
            self.send(to, Outgoing::unacknowledged(header, 0), |_| Ok::<_, Infallible>(()));
    }

    fn flush(&mut self);
}
