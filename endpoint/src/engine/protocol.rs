//! What endpoints say to each other, beside the headers that the NIC defines.
//!
//! Every tagged message passes the NIC's list, so that none overtakes another:
//!
//! - **Eager**: an EAGER header and the payload. It spends credit.
//! - **Rendezvous**: an RNDV header. The receiver READs the payload and sends a FIN.
//! - **Announced**: an EAGER header with an immediate, which is the length. The
//!   receiver answers a match with [`Control::Pull`], and gets [`Control::Data`].
//!
//! The last two are *offers*, and carry the sender's number for the send as the
//! header's context. An eager message carries its remote data there, and an
//! offer's goes ahead of it in a [`Control::Remark`].
//!
//! An untagged message is one of the same three, with its header disguised as a
//! control message so that the NIC does not match it.

use tagwire_ring::codes::header_op;
use tagwire_ring::tag_header::TagHeader;
use zerocopy::big_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::address::Nonce;
use crate::{Address, Header, MAX_TAG};

/// The length of what begins every message.
pub(super) const HEADER: usize = size_of::<TagHeader>();
/// The longest eager payload, and the longest piece of an announced message.
pub(crate) const EAGER_MAX: usize = 8192;
/// Room for that and any header. An odd number of cache lines spreads buffers over the cache's sets.
pub(super) const BUFFER_LEN: usize = EAGER_MAX + 64;
/// An announcement with this immediate has its length as its payload.
pub(super) const LONG_LENGTH: u32 = u32::MAX;
/// An eager message with this immediate has remote data. Any lower one is an announcement's length.
pub(super) const WITH_DATA: u32 = u32::MAX - 1;
/// Set in an offer's context if it has a remark.
pub(super) const REMARKED: u32 = 1 << 31;
/// In place of a control message's kind, and followed by the header's true opcode.
const UNTAGGED: u8 = 0x80;
const MAX_QPN: u32 = 0xff_ffff;
/// The Q_Key of handshakes. With the top bit set it would need privilege.
pub(super) const HANDSHAKE_QKEY: u32 = 0x7461_6777;

/// The tag that the NIC sees: the user's, under the number that the receiver gave the sender.
#[inline]
pub(super) fn wire_tag(tag: u64, number: u8) -> u64 {
    u64::from(number) << MAX_TAG.count_ones() | tag
}

/// What begins a message under `header`, from the sender with this `number`.
#[inline]
pub(super) fn wire_header(opcode: u8, context: u32, header: Header, number: u8) -> TagHeader {
    if header.tagged {
        return TagHeader::new(opcode, context, wire_tag(header.tag, number));
    }
    TagHeader { reserved: [UNTAGGED, opcode, 0], ..TagHeader::new(header_op::NO_TAG, context, 0) }
}

/// The immediate and the header of an eager message.
#[inline(always)]
pub(super) fn eager(header: Header, number: u8) -> (Option<u32>, TagHeader) {
    (
        header.has_data.then_some(WITH_DATA),
        wire_header(header_op::EAGER, header.data, header, number),
    )
}

/// Gives an untagged message its true opcode back, and says whether it is one.
pub(super) fn unmask(head: &mut [u8]) -> bool {
    let [opcode, UNTAGGED, true_opcode, ..] = head else { return false };
    *opcode = *true_opcode;
    true
}

/// A message that is not matched.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Control {
    /// Send me up to `capacity` bytes of your `send`, for my `receive`.
    Pull { send: u32, receive: u32, capacity: u64 },
    /// The bytes that follow lie at `offset` in a message of `total`.
    Data { receive: u32, offset: u64, total: u64 },
    /// More credit. If `dry`, wait for no more: announce what this does not cover.
    Credit { amount: u32, dry: bool },
    /// I am closing. This many FINs are on their way to you, some by the NIC's own route.
    Bye { fins: u64 },
    /// The remote data of my next offer.
    Remark { send: u32, data: u32 },
    /// Give this queue pair a gate for its READs and WRITEs.
    Channel { qpn: u32, psn: u32 },
    /// Here it is, unless I could not make one.
    Gate { qpn: Option<u32> },
    /// I have written `len` bytes to your memory.
    Notice { data: u32, len: u64 },
    /// I have read another batch of your notices.
    Noted,
    /// Give back the offer of my `send`, if no receive has taken it.
    Retract { send: u32, tag: u64, tagged: bool },
    /// No receive has taken your `send`, and none will.
    Retracted { send: u32 },
    /// Tell me when you have dealt with all that came before this.
    AckRequest,
    /// I have.
    Ack,
}

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct RawControl {
    opcode: u8,
    kind: u8,
    reserved: [u8; 2],
    small: U32,
    first: U64,
    second: U64,
}

impl Control {
    pub(super) fn encode(self) -> RawControl {
        let (kind, small, first, second) = match self {
            Self::Pull { send, receive, capacity } => (1, send, receive.into(), capacity),
            Self::Data { receive, offset, total } => (2, receive, offset, total),
            Self::Credit { amount, dry } => (3, amount, dry.into(), 0),
            Self::Bye { fins } => (4, 0, fins, 0),
            Self::Remark { send, data } => (5, send, data.into(), 0),
            Self::Channel { qpn, psn } => (6, qpn, psn.into(), 0),
            Self::Gate { qpn } => (7, qpn.unwrap_or(0), qpn.is_some().into(), 0),
            Self::Notice { data, len } => (8, data, len, 0),
            Self::Noted => (9, 0, 0, 0),
            Self::Retract { send, tag, tagged } => (10, send, tag, tagged.into()),
            Self::Retracted { send } => (11, send, 0, 0),
            Self::AckRequest => (12, 0, 0, 0),
            Self::Ack => (13, 0, 0, 0),
        };
        let (small, first, second) = (small.into(), first.into(), second.into());
        RawControl { opcode: header_op::NO_TAG, kind, reserved: [0; 2], small, first, second }
    }

    pub(super) fn parse(bytes: &[u8]) -> Option<Self> {
        let (raw, _) = RawControl::read_from_prefix(bytes).ok()?;
        let (small, first, second) = (raw.small.get(), raw.first.get(), raw.second.get());
        Some(match raw.kind {
            1 => Self::Pull { send: small, receive: first.try_into().ok()?, capacity: second },
            2 => Self::Data { receive: small, offset: first, total: second },
            3 => Self::Credit { amount: small, dry: first != 0 },
            4 => Self::Bye { fins: first },
            5 => Self::Remark { send: small, data: first.try_into().ok()? },
            6 if small <= MAX_QPN => Self::Channel { qpn: small, psn: first.try_into().ok()? },
            7 if small <= MAX_QPN => Self::Gate { qpn: (first != 0).then_some(small) },
            8 => Self::Notice { data: small, len: first },
            9 => Self::Noted,
            10 => Self::Retract { send: small, tag: first, tagged: second != 0 },
            11 => Self::Retracted { send: small },
            12 => Self::AckRequest,
            13 => Self::Ack,
            _ => return None,
        })
    }
}

/// How far the sender of a [`Hello`] has come.
pub(super) mod stage {
    /// It has not heard from you.
    pub const CALLING: u8 = 0;
    /// Its queue pairs are connected to yours.
    pub const WIRED: u8 = 1;
    /// It also knows that yours are.
    pub const READY: u8 = 2;
    /// It is not the endpoint that you wanted.
    pub const STALE: u8 = 3;
    /// It will not connect.
    pub const REFUSED: u8 = 4;
    /// It is closing.
    pub const CLOSED: u8 = 5;
    /// Its endpoint has no context of that number.
    pub const NO_SUCH_CONTEXT: u8 = 6;
    /// Its tags have another width.
    pub const TAG_WIDTH: u8 = 7;
}

/// The one datagram of the handshake. Each says all that the sender has to say, so any may be lost.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Hello {
    pub(super) from: [u8; Address::LEN],
    pub(super) to: Nonce,
    pub(super) from_context: u8,
    pub(super) to_context: u8,
    pub(super) tag_bits: u8,
    /// One of [`stage`].
    pub(super) stage: u8,
    pub(super) terms: Terms,
}

/// One side's half of a connection.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Terms {
    /// For the top of your tags; 0 if there was none to give.
    pub(super) number: u8,
    pub(super) mtu: u8,
    pub(super) log_reads_served: u8,
    pub(super) sending_qpn: U32,
    pub(super) receiving_qpn: U32,
    pub(super) psn: U32,
    pub(super) credit: U32,
}
