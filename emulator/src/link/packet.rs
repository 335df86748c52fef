//! What one emulated NIC sends another.

use tagwire_hal::Span;
use tagwire_ring::Pkey;
use tagwire_ring::codes::work;
use tagwire_ring::counter::Psn;
use tagwire_ring::tag_header::Headers;
use tagwire_ring::wqe::{Atomic, Width};
use zerocopy::{FromBytes, Immutable, IntoBytes, TryFromBytes};

/// The RDMA extended transport header: the memory that a packet is for, from this packet to the
/// message's end. For XRC it also names the shared receive queue.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Reth {
    pub(crate) address: u64,
    pub(crate) key: u32,
    pub(crate) len: u32,
    pub(crate) queue: u32,
    pub(crate) reserved: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes)]
#[repr(u8)]
pub(crate) enum Opcode {
    Send,
    Datagram,
    /// A datagram whose payload begins with a routing header.
    RoutedDatagram,
    Write,
    Read,
    /// Its payload is the operands. It is answered like a READ.
    CompareSwap,
    FetchAdd,
    /// The length of their operands tells the size of the number.
    MaskedCompareSwap,
    MaskedFetchAdd,
    /// Part of the response to a READ.
    ReadResponse,
    /// Its payload is what an atomic operation found, big-endian.
    AtomicResponse,
    /// That READ will get no response; the immediate is the syndrome.
    ReadAborted,
    /// An answer that travels as a packet, which it does only on a network.
    Acknowledge,
}

impl Opcode {
    /// Whether the request is complete only when data has come back.
    #[inline]
    pub(crate) fn awaits_response(self) -> bool {
        self == Self::Read || self.is_atomic()
    }

    #[inline]
    pub(crate) fn is_atomic(self) -> bool {
        matches!(
            self,
            Self::CompareSwap | Self::FetchAdd | Self::MaskedCompareSwap | Self::MaskedFetchAdd
        )
    }

    pub(crate) fn of_atomic(atomic: &Atomic) -> Self {
        match atomic {
            Atomic::CompareSwap { .. } => Self::CompareSwap,
            Atomic::FetchAdd(_) => Self::FetchAdd,
            Atomic::MaskedCompareSwap { .. } => Self::MaskedCompareSwap,
            Atomic::MaskedFetchAdd { .. } => Self::MaskedFetchAdd,
        }
    }

    #[inline]
    pub(crate) fn is_response(self) -> bool {
        matches!(self, Self::ReadResponse | Self::AtomicResponse | Self::ReadAborted)
    }

    /// Whether a connected requester sends it, and waits to hear of it.
    pub(crate) fn is_request(self) -> bool {
        matches!(self, Self::Send | Self::Write) || self.awaits_response()
    }
}

/// A header's flags, as they travel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(transparent)]
pub(crate) struct Flags(u8);

impl Flags {
    const FIRST: u8 = 1;
    const SOLICITED: u8 = 2;
    const LAST: u8 = 4;
    const HAS_IMMEDIATE: u8 = 8;
    /// Those of a message's only packet.
    pub(crate) const ONLY: Self = Self(Self::FIRST | Self::LAST);

    #[inline]
    pub(crate) fn new(first: bool, last: bool, solicited: bool) -> Self {
        let bit = |is_set, bit| u8::from(is_set) * bit;
        Self(bit(first, Self::FIRST) | bit(last, Self::LAST) | bit(solicited, Self::SOLICITED))
    }
}

/// The base transport header, with a message's immediate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Header {
    pub(crate) source_qpn: u32,
    pub(crate) dest_qpn: u32,
    /// The sequence number, or a datagram's Q_Key.
    pub(crate) psn_or_qkey: u32,
    /// It counts only if the flags say so. An answer on a network has its [`super::Aeth`] here.
    pub(crate) immediate: u32,
    pub(crate) opcode: Opcode,
    pub(crate) flags: Flags,
    pub(crate) pkey: Pkey,
}

impl Header {
    #[inline]
    pub(crate) fn with_immediate(self, immediate: Option<u32>) -> Self {
        let flags = Flags(self.flags.0 | (u8::from(immediate.is_some()) * Flags::HAS_IMMEDIATE));
        Self { flags, immediate: immediate.unwrap_or(0), ..self }
    }

    #[inline]
    pub(crate) fn immediate(&self) -> Option<u32> {
        (self.flags.0 & Flags::HAS_IMMEDIATE != 0).then_some(self.immediate)
    }

    #[inline]
    pub(crate) fn psn(&self) -> Psn {
        Psn::new(self.psn_or_qkey)
    }

    #[inline]
    pub(crate) fn is_first(&self) -> bool {
        self.flags.0 & Flags::FIRST != 0
    }

    #[inline]
    pub(crate) fn is_last(&self) -> bool {
        self.flags.0 & Flags::LAST != 0
    }

    /// Whether the message asks for an event.
    #[inline]
    pub(crate) fn is_solicited(&self) -> bool {
        self.flags.0 & Flags::SOLICITED != 0
    }
}

/// A packet that has arrived. One stands for as many of the path's MTU as it has bytes for.
/// Its spans lie in the link's memory, where the sender can still change them.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Packet<'a> {
    pub(crate) source_lid: u16,
    pub(crate) header: Header,
    pub(crate) payload: Span<'a>,
    /// [`Headers::MAX`] aligned bytes from the payload's start, even if it has fewer.
    pub(crate) head: Span<'a>,
    /// An aligned [`Reth`], which means nothing unless the sender gave one.
    pub(crate) reth: Span<'a>,
}

impl Packet<'_> {
    /// The tag-matching headers that the payload begins with, from a private copy.
    #[inline]
    pub(crate) fn tag_headers(&self) -> Option<Headers> {
        let head: [u8; Headers::MAX] = self.head.load(0);
        Headers::parse(&head[..self.payload.size().min(Headers::MAX)]).ok()
    }

    /// The atomic operation that it asks for, if its payload is the operands of one.
    pub(crate) fn atomic(&self) -> Option<Atomic> {
        let opcode = match self.header.opcode {
            Opcode::CompareSwap => work::ATOMIC_CS,
            Opcode::FetchAdd => work::ATOMIC_FA,
            Opcode::MaskedCompareSwap => work::ATOMIC_MASKED_CS,
            Opcode::MaskedFetchAdd => work::ATOMIC_MASKED_FA,
            _ => return None,
        };
        let fits = |width: &Width| Atomic::operands_len(opcode, *width) == self.payload.size();
        let width = [Width::Eight, Width::Four].into_iter().find(fits)?;
        const { assert!(Atomic::MAX_OPERANDS <= Headers::MAX) };
        Atomic::decode(opcode, width, &self.head.load(0))
    }

    /// A private copy of the extended header.
    pub(crate) fn reth(&self) -> Reth {
        self.reth.load(0)
    }
}
