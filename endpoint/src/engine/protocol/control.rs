//! Messages between endpoints that no receive takes.

use tagwire_ring::codes::header_op;
use zerocopy::big_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, TryFromBytes, transmute, try_transmute};

use super::{Fragmented, OfferId};
use crate::engine::handles::ReceiveId;

const MAX_QPN: u32 = 0xff_ffff;

/// Why a connection is taken down. If the two sides differ, the later one here stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, TryFromBytes)]
#[repr(u8)]
pub(crate) enum Parting {
    /// Its place is needed. The association goes on.
    Evict,
    /// The peer was removed. The association ends if neither side has a use for it.
    Release,
    Disconnect,
    Close,
}

/// The steps of taking a connection down. Each waits until the peer's NIC has the one before.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, TryFromBytes)]
#[repr(u8)]
pub(crate) enum Step {
    /// I start nothing more. The count is of the offers that I have made on this connection.
    Stopped,
    /// I have dealt with all of yours. The count is of the FINs that I and my NIC have sent.
    Drained,
    /// I have all of your FINs. The count is 1 if I have no more use for the association.
    Done,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Control {
    /// Send me up to `capacity` bytes of your `offer`, for my `receive`.
    Pull { offer: OfferId, receive: ReceiveId, capacity: u64 },
    /// The bytes that follow lie at `offset` in a message of `total`.
    Data { receive: ReceiveId, offset: u64, total: u64 },
    /// The bytes that follow are the next of this message.
    Fragment(Fragmented),
    /// More credit. If you had asked, the `answer` says whether that is enough.
    Credit { amount: u32, answer: Option<bool> },
    /// I lack the credit for a message of `len` bytes.
    CreditRequest { len: u32 },
    /// Give back your credit, but for this `share`.
    CreditRecall { share: u32 },
    /// Here it is.
    CreditReturn { amount: u32 },
    /// This connection is ending.
    Drain { why: Parting, step: Step, count: u64 },
    /// The remote data of my next offer.
    RemoteData { offer: OfferId, data: u64 },
    /// Make a queue pair that serves the READs and WRITEs of this one.
    RmaRequest { qpn: u32, psn: u32 },
    /// Here it is, unless I could not make one.
    RmaReply { qpn: Option<u32> },
    /// I have written `len` bytes to your memory.
    WriteNotify { data: u64, len: u64 },
    /// I have read another batch of those.
    NotifyAck,
    /// I have done an operation on your counted region.
    Accessed { key: u64, fetches: bool, changes: bool },
    /// Give back my `offer`, if no receive has taken it.
    Retract { offer: OfferId },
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

    /// Whether it needs an answer. A peer may have one of each kind unanswered.
    pub(crate) fn is_question(self) -> bool {
        use Control::{AckRequest, CreditRecall, CreditRequest, RmaRequest};
        matches!(self, AckRequest | RmaRequest { .. } | CreditRequest { .. } | CreditRecall { .. })
    }

    pub(crate) fn encode(self) -> [u8; Self::LEN] {
        let (kind, small, first, second) = match self {
            Self::Pull { offer, receive, capacity } => {
                (1, offer.0, u32::from(receive).into(), capacity)
            }
            Self::Data { receive, offset, total } => (2, receive.into(), offset, total),
            Self::Credit { amount, answer } => {
                (3, amount, answer.is_some().into(), (answer == Some(true)).into())
            }
            Self::Drain { why, step, count } => {
                (4, u32::from_be_bytes([0, 0, why as u8, step as u8]), count, 0)
            }
            Self::RemoteData { offer, data } => (5, offer.0, data, 0),
            Self::RmaRequest { qpn, psn } => (6, qpn, psn.into(), 0),
            Self::RmaReply { qpn } => (7, qpn.unwrap_or(0), qpn.is_some().into(), 0),
            Self::WriteNotify { data, len } => (8, 0, len, data),
            Self::NotifyAck => (9, 0, 0, 0),
            Self::Retract { offer } => (10, offer.0, 0, 0),
            Self::Retracted { offer } => (11, offer.0, 0, 0),
            Self::AckRequest => (12, 0, 0, 0),
            Self::Ack => (13, 0, 0, 0),
            Self::CreditRequest { len } => (14, len, 0, 0),
            Self::CreditRecall { share } => (15, share, 0, 0),
            Self::CreditReturn { amount } => (16, amount, 0, 0),
            Self::Accessed { key, fetches, changes } => (17, fetches.into(), key, changes.into()),
            Self::Fragment(of) => (18, of.id().0, of.len() as u64, of.data().unwrap_or(0)),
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
            3 => Self::Credit { amount: small, answer: (first != 0).then_some(second != 0) },
            4 => {
                let [_, _, why, step] = small.to_be_bytes();
                let (why, step) = (try_transmute!(why).ok()?, try_transmute!(step).ok()?);
                Self::Drain { why, step, count: first }
            }
            5 => Self::RemoteData { offer, data: first },
            6 if small <= MAX_QPN => Self::RmaRequest { qpn: small, psn: narrow? },
            7 if small <= MAX_QPN => Self::RmaReply { qpn: (first != 0).then_some(small) },
            8 => Self::WriteNotify { data: second, len: first },
            9 => Self::NotifyAck,
            10 => Self::Retract { offer },
            11 => Self::Retracted { offer },
            12 => Self::AckRequest,
            13 => Self::Ack,
            14 => Self::CreditRequest { len: small },
            15 => Self::CreditRecall { share: small },
            16 => Self::CreditReturn { amount: small },
            17 => Self::Accessed { key: first, fetches: small != 0, changes: second != 0 },
            18 => Self::Fragment(Fragmented::checked(offer, first, second)?),
            _ => return None,
        })
    }
}
