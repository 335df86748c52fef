//! The 16-byte units that work requests are made of, as they lie in memory.

use bitfield_struct::bitfield;
use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::{BLOCK, SEGMENT};
use crate::codes::{segment, work};

/// The first eight bytes of a work request, which are also its doorbell.
#[bitfield(u64, repr = U64, from = U64::new, into = U64::get, order = Msb)]
#[derive(PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
pub struct Heading {
    /// The size of a masked atomic operation, and otherwise zero.
    pub modifier: u8,
    /// The number of the request's first block.
    pub counter: u16,
    /// One of [`crate::codes::work`].
    pub opcode: u8,
    /// The queue pair.
    #[bits(24)]
    pub qpn: u32,
    #[bits(2)]
    __: u8,
    /// The request's size, in segments.
    #[bits(6)]
    pub segments: u8,
}

/// The segment that begins every work request.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct ControlSegment {
    /// What the request is, and whose.
    pub heading: Heading,
    /// Unused here.
    pub reserved: [u8; 3],
    /// Of [`crate::codes::control`].
    pub flags: u8,
    /// The immediate of a request that has one, or the key that it changes.
    pub immediate: U32,
}

impl Heading {
    /// The blocks that the request takes up.
    #[inline]
    pub fn blocks(self) -> u32 {
        u32::from(self.segments()).div_ceil((BLOCK / SEGMENT) as u32)
    }
}

impl ControlSegment {
    /// The immediate, if the request is a SEND that has one.
    #[inline]
    pub fn send_immediate(&self) -> Option<u32> {
        (self.heading.opcode() == work::SEND_IMM).then(|| self.immediate.get())
    }
}

/// A piece of local memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct DataSegment {
    /// Its length. A card reads 0 as 2 GiB.
    pub len: U32,
    /// A key that covers it.
    pub key: U32,
    /// Its address under that key.
    pub address: U64,
}

impl DataSegment {
    /// Ends a scatter list early, or stands for an empty buffer.
    pub const END: Self = Self::new(0, 0, segment::INVALID_LKEY);

    /// A segment.
    #[inline]
    pub const fn new(address: u64, len: u32, key: u32) -> Self {
        Self { len: U32::new(len), key: U32::new(key), address: U64::new(address) }
    }

    /// Whether this ends a scatter list.
    #[inline]
    pub fn is_end(&self) -> bool {
        self.key.get() == segment::INVALID_LKEY
    }

    /// The length that a card takes the segment to have.
    #[inline]
    pub fn effective_len(&self) -> u32 {
        match self.len.get() {
            _ if self.is_end() => 0,
            0 => 1 << 31,
            len => len,
        }
    }
}

/// The far end of a READ or WRITE.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct RemoteSegment {
    /// The address under `key`.
    pub address: U64,
    /// The peer's key.
    pub key: U32,
    /// Unused.
    pub reserved: U32,
}

impl RemoteSegment {
    /// A segment.
    pub const fn new(address: u64, key: u32) -> Self {
        Self { address: U64::new(address), key: U32::new(key), reserved: U32::ZERO }
    }
}

/// Follows the control segment on an XRC queue pair.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct QueueSegment {
    /// The shared receive queue at the far end.
    pub queue: U32,
    /// Unused.
    pub reserved: [u8; 12],
}

/// Where a datagram goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct AddressVector {
    /// Must equal the destination's.
    pub qkey: U32,
    /// Unused.
    pub reserved: U32,
    /// The destination's queue pair, with [`segment::EXTENDED_UD_AV`].
    pub qpn: U32,
    /// Rate, service level and source path bits. On Ethernet, the rate and the priority.
    pub path: [u8; 2],
    /// The destination's LID. On Ethernet, the UDP source port.
    pub lid: U16,
    /// Unused.
    pub padding: [u8; 4],
    /// On Ethernet, the next hop.
    pub mac: [u8; 6],
    /// For the routing header.
    pub traffic_class: u8,
    /// For the routing header.
    pub hop_limit: u8,
    /// [`AddressVector::ROUTED`], the source GID's index and the flow label.
    pub routing: U32,
    /// For the routing header.
    pub gid: [u8; 16],
}

impl AddressVector {
    /// Asks for a global routing header on an InfiniBand port.
    pub const ROUTED: u32 = 1 << 30;
    /// Where the source GID's index lies in [`AddressVector::routing`].
    pub const GID_INDEX_SHIFT: u32 = 20;
    /// Where an Ethernet priority lies in the first byte of [`AddressVector::path`].
    pub const PRIORITY_SHIFT: u32 = 1;

    /// A vector, with a routing header if there is a `gid`.
    pub fn new(lid: u16, gid: Option<[u8; 16]>, qpn: u32, qkey: u32) -> Self {
        let mut vector = Self::new_zeroed();
        vector.qkey.set(qkey);
        vector.qpn.set(qpn | segment::EXTENDED_UD_AV);
        vector.lid.set(lid);
        if let Some(gid) = gid {
            vector.hop_limit = 1;
            vector.routing.set(Self::ROUTED);
            vector.gid = gid;
        }
        vector
    }
}

/// An operation on a tag list.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct ListSegment {
    /// One of [`crate::codes::list_op`], in the top four bits.
    pub opcode: u8,
    /// Of [`crate::codes::list_flag`].
    pub flags: u8,
    /// The slot to remove, or the one that the *next* append will fill.
    pub index: U16,
    /// Unused.
    pub reserved: [u8; 2],
    /// Unexpected messages that the host has dealt with.
    pub handled: U16,
    /// Unused.
    pub padding: [u8; 8],
    /// The tag, already masked.
    pub tag: U64,
    /// The bits that must be equal.
    pub mask: U64,
}

/// The segment that begins an entry of a shared receive queue.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct LinkSegment {
    /// Unused.
    pub reserved: [u8; 2],
    /// The entry that the NIC takes after this one.
    pub next: U16,
    /// Unused.
    pub padding: [u8; 12],
}

impl LinkSegment {
    /// A link to the entry `next`.
    #[inline]
    pub const fn to(next: u16) -> Self {
        Self { reserved: [0; 2], next: U16::new(next), padding: [0; 12] }
    }
}
