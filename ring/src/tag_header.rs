//! The headers that a tag-matching NIC reads at the start of a SEND.

use zerocopy::big_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::codes::header_op;
use crate::{Malformed, split};

/// The tag-matching header (TMH).
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct TagHeader {
    /// One of [`header_op`].
    pub opcode: u8,
    /// Zero.
    pub reserved: [u8; 3],
    /// The sender's own; a FIN repeats it.
    pub context: U32,
    /// What is matched.
    pub tag: U64,
}

impl TagHeader {
    /// A header.
    #[inline]
    pub fn new(opcode: u8, context: u32, tag: u64) -> Self {
        Self { opcode, reserved: [0; 3], context: context.into(), tag: tag.into() }
    }
}

/// The rendezvous header (RVH): where the sender keeps the payload.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct RendezvousHeader {
    /// The payload's address under `key`.
    pub address: U64,
    /// A key that allows remote reads.
    pub key: U32,
    /// The payload's length.
    pub len: U32,
}

/// The longest rendezvous request that a NIC serves.
pub const MAX_RENDEZVOUS_REQUEST: usize = 64;

/// The headers at the start of a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Headers {
    /// Not to be matched; only the first byte has a fixed meaning.
    NoTag,
    /// The payload follows.
    Eager(TagHeader),
    /// The receiver is to read the payload.
    Rendezvous(TagHeader, RendezvousHeader),
    /// The receiver has read the payload.
    Fin(TagHeader),
}

impl Headers {
    /// The bytes that [`Headers::parse`] looks at, at most.
    pub const MAX: usize = size_of::<TagHeader>() + size_of::<RendezvousHeader>();

    /// Parses a copy of a message's first bytes.
    #[inline]
    pub fn parse(bytes: &[u8]) -> Result<Self, Malformed> {
        if bytes.first() == Some(&header_op::NO_TAG) {
            return Ok(Self::NoTag);
        }
        let (header, rest) = split::<TagHeader>(bytes, "a tag header")?;
        match header.opcode {
            header_op::EAGER => Ok(Self::Eager(header)),
            header_op::RNDV => Ok(Self::Rendezvous(header, split(rest, "a rendezvous header")?.0)),
            header_op::FIN => Ok(Self::Fin(header)),
            other => Err(Malformed::value("a tag header's opcode", other)),
        }
    }
}
