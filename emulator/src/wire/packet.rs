//! What one emulated NIC sends another, and the answer that it gets.

use tagwire_hal::Span;
use tagwire_ring::Pkey;
use tagwire_ring::counter::Psn;
use zerocopy::{FromBytes, Immutable, IntoBytes, TryFromBytes};

/// Where a packet goes beyond its queue pair: the memory that it is for, from
/// this packet to the message's end, and for XRC the shared receive queue.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Target {
    pub(crate) address: u64,
    pub(crate) key: u32,
    pub(crate) len: u32,
    pub(crate) queue: u32,
    pub(crate) reserved: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes)]
#[repr(u8)]
pub(crate) enum Kind {
    Send,
    Datagram,
    /// A datagram whose payload begins with a routing header.
    RoutedDatagram,
    Write,
    Read,
    /// Its payload is the operands. It is answered like a READ.
    CompareSwap,
    FetchAdd,
    /// Part of the answer to the READ with the same sequence number.
    ReadData,
    /// That READ will not be answered; the immediate is the syndrome.
    ReadAborted,
}

impl Kind {
    /// Whether the request is complete only when data has come back.
    #[inline]
    pub(crate) fn is_answered(self) -> bool {
        matches!(self, Self::Read | Self::CompareSwap | Self::FetchAdd)
    }
}

/// A packet, apart from its payload.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Header {
    pub(crate) kind: Kind,
    pub(crate) first: bool,
    pub(crate) last: bool,
    /// Whether the message asks for an event.
    pub(crate) solicited: bool,
    pub(crate) pkey: Pkey,
    pub(crate) from_qpn: u32,
    pub(crate) to_qpn: u32,
    /// The sequence number, or a datagram's Q_Key.
    pub(crate) ticket: u32,
    pub(crate) immediate: Option<u32>,
}

/// A [`Header`] as it lies in shared memory. Both ends are on one host, so it is in host order.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct RawHeader {
    from_qpn: u32,
    to_qpn: u32,
    ticket: u32,
    immediate: u32,
    pub(super) len: u32,
    /// Where the payload lies in the link's memory.
    pub(super) offset: u32,
    kind: u8,
    flags: u8,
    pkey: u16,
    /// The packet's number on its link, from 1: the flag that says it is ready.
    pub(super) number: u32,
}

const FIRST: u8 = 1;
const SOLICITED: u8 = 2;
const LAST: u8 = 4;
const HAS_IMMEDIATE: u8 = 8;

impl RawHeader {
    /// Whether it is all of a SEND that asks for no event.
    #[inline(always)]
    pub(super) fn is_whole_send(&self) -> bool {
        let both = u16::from_ne_bytes([self.kind, self.flags & !HAS_IMMEDIATE]);
        both == u16::from_ne_bytes([Kind::Send as u8, FIRST | LAST])
    }
}

impl Header {
    #[inline]
    pub(crate) fn psn(&self) -> Psn {
        Psn::new(self.ticket)
    }

    #[inline]
    pub(super) fn encode(&self, len: usize, offset: usize, number: u32) -> RawHeader {
        RawHeader {
            from_qpn: self.from_qpn,
            to_qpn: self.to_qpn,
            ticket: self.ticket,
            immediate: self.immediate.unwrap_or(0),
            len: len as u32,
            offset: offset as u32,
            kind: self.kind as u8,
            flags: (u8::from(self.first) * FIRST)
                | (u8::from(self.solicited) * SOLICITED)
                | (u8::from(self.last) * LAST)
                | (u8::from(self.immediate.is_some()) * HAS_IMMEDIATE),
            pkey: self.pkey.get(),
            number,
        }
    }

    #[inline(always)]
    pub(super) fn parse(raw: &RawHeader) -> Option<Self> {
        Some(Self::of(zerocopy::try_transmute!(raw.kind).ok()?, raw))
    }

    #[inline(always)]
    pub(super) fn of(kind: Kind, raw: &RawHeader) -> Self {
        Self {
            kind,
            first: raw.flags & FIRST != 0,
            solicited: raw.flags & SOLICITED != 0,
            last: raw.flags & LAST != 0,
            pkey: Pkey::new(raw.pkey),
            from_qpn: raw.from_qpn,
            to_qpn: raw.to_qpn,
            ticket: raw.ticket,
            immediate: (raw.flags & HAS_IMMEDIATE != 0).then_some(raw.immediate),
        }
    }
}

/// A packet that has arrived. One stands for as many of the path's MTU as it has bytes for.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Packet<'a> {
    pub(crate) from_lid: u16,
    pub(crate) header: Header,
    /// Aligned, and with 32 readable bytes at least.
    pub(super) padded: Span<'a>,
    pub(super) len: usize,
    pub(super) slot_tail: Span<'a>,
}

impl<'a> Packet<'a> {
    #[inline]
    pub(crate) fn payload(&self) -> Span<'a> {
        self.padded.part(0, self.len)
    }

    /// A private copy of the payload's first 32 bytes, and how many of them count.
    #[inline]
    pub(crate) fn head(&self) -> ([u8; 32], usize) {
        (self.padded.load(0), self.len.min(32))
    }

    /// It means nothing if the payload is empty.
    #[inline(always)]
    pub(crate) fn first_byte(&self) -> u8 {
        self.padded.load::<[u8; 8]>(0)[0]
    }

    /// A private copy of the target, which means nothing unless the sender gave one.
    pub(crate) fn target(&self) -> Target {
        self.slot_tail.load(0)
    }
}

/// What the receiver made of a packet: the link's form of ACK and NAK.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Verdict {
    Accepted,
    /// It was not taken, as if it had been lost.
    Dropped,
    /// It was dropped because no queue pair is connected to its sender.
    Unknown,
    /// No buffer was posted. The code says how long to wait.
    NotReady(u8),
    /// It broke the connection. The syndrome is for the sender's completion.
    Refused(u8),
}

impl Verdict {
    pub(super) fn encode(self) -> u32 {
        match self {
            Self::Accepted => 0,
            Self::Dropped => 0x100,
            Self::Unknown => 0x400,
            Self::NotReady(delay) => 0x200 | u32::from(delay),
            Self::Refused(syndrome) => 0x300 | u32::from(syndrome),
        }
    }

    #[inline]
    pub(super) fn parse(word: u32) -> Self {
        match word >> 8 {
            0 => Self::Accepted,
            2 => Self::NotReady(word as u8),
            3 => Self::Refused(word as u8),
            4 => Self::Unknown,
            _ => Self::Dropped,
        }
    }
}
