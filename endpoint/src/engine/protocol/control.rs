//! Messages between endpoints that no receive takes.

use tagwire_ring::codes::header_op;
use zerocopy::big_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, transmute};

use super::OfferId;
use crate::engine::handles::ReceiveId;

const MAX_QPN: u32 = 0xff_ffff;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Control {
    /// Send me up to `capacity` bytes of your `offer`, for my `receive`.
    Pull { offer: OfferId, receive: ReceiveId, capacity: u64 },
    /// The bytes that follow lie at `offset` in a message of `total`.
    Data { receive: ReceiveId, offset: u64, total: u64 },
    /// More credit. If it is `exhausted`, wait for no more: announce what this does not cover.
    Credit { amount: u32, exhausted: bool },
    /// I am closing. This many FINs are on their way to you, some by the NIC's own route.
    Disconnect { fins: u64 },
    /// The remote data of my next offer.
    RemoteData { offer: OfferId, data: u32 },
    /// Make a queue pair that serves the READs and WRITEs of this one.
    RmaRequest { qpn: u32, psn: u32 },
    /// Here it is, unless I could not make one.
    RmaReply { qpn: Option<u32> },
    /// I have written `len` bytes to your memory.
    WriteNotify { data: u32, len: u64 },
    /// I have read another batch of those.
    NotifyAck,
    /// Give back my `offer` with this tag, if no receive has taken it.
    Retract { offer: OfferId, tag: Option<u64> },
    /// No receive has taken your `offer`, and none will.
    Retracted { offer: OfferId },
    /// Tell me when you have dealt with all that came before this.
    AckRequest,
    /// I have.
    Ack,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Raw {
    opcode: u8,
    kind: u8,
    reserved: [u8; 2],
    small: U32,
    first: U64,
    second: U64,
}

impl Control {
    pub(crate) const LEN: usize = size_of::<Raw>();

    pub(crate) fn encode(self) -> [u8; Self::LEN] {
        let (kind, small, first, second) = match self {
            Self::Pull { offer, receive, capacity } => {
                (1, offer.0, u32::from(receive).into(), capacity)
            }
            Self::Data { receive, offset, total } => (2, receive.into(), offset, total),
            Self::Credit { amount, exhausted } => (3, amount, exhausted.into(), 0),
            Self::Disconnect { fins } => (4, 0, fins, 0),
            Self::RemoteData { offer, data } => (5, offer.0, data.into(), 0),
            Self::RmaRequest { qpn, psn } => (6, qpn, psn.into(), 0),
            Self::RmaReply { qpn } => (7, qpn.unwrap_or(0), qpn.is_some().into(), 0),
            Self::WriteNotify { data, len } => (8, data, len, 0),
            Self::NotifyAck => (9, 0, 0, 0),
            Self::Retract { offer, tag } => (10, offer.0, tag.unwrap_or(0), tag.is_some().into()),
            Self::Retracted { offer } => (11, offer.0, 0, 0),
            Self::AckRequest => (12, 0, 0, 0),
            Self::Ack => (13, 0, 0, 0),
        };
        let (small, first, second) = (small.into(), first.into(), second.into());
        transmute!(Raw { opcode: header_op::NO_TAG, kind, reserved: [0; 2], small, first, second })
    }

    pub(super) fn parse(bytes: &[u8]) -> Option<Self> {
        let (raw, _) = Raw::read_from_prefix(bytes).ok()?;
        let (small, first, second) = (raw.small.get(), raw.first.get(), raw.second.get());
        let (offer, narrow) = (OfferId(small), u32::try_from(first).ok());
        Some(match raw.kind {
            1 => Self::Pull { offer, receive: narrow?.into(), capacity: second },
            2 => Self::Data { receive: small.into(), offset: first, total: second },
            3 => Self::Credit { amount: small, exhausted: first != 0 },
            4 => Self::Disconnect { fins: first },
            5 => Self::RemoteData { offer, data: narrow? },
            6 if small <= MAX_QPN => Self::RmaRequest { qpn: small, psn: narrow? },
            7 if small <= MAX_QPN => Self::RmaReply { qpn: (first != 0).then_some(small) },
            8 => Self::WriteNotify { data: small, len: first },
            9 => Self::NotifyAck,
            10 => Self::Retract { offer, tag: (second != 0).then_some(first) },
            11 => Self::Retracted { offer },
            12 => Self::AckRequest,
            13 => Self::Ack,
            _ => return None,
        })
    }
}
