//! Work requests: what a host asks of a send queue.

mod atomic;
mod key_change;
mod parser;
mod segments;
mod writer;

pub use atomic::{Atomic, Width};
pub use key_change::KeyChange;
pub use parser::{Piece, PieceList, Wqe, WqeBytes};
pub use segments::*;
pub use writer::{Sink, Writer};

/// The unit of a work request's size.
pub const SEGMENT: usize = 16;
/// The unit of a send queue.
pub const BLOCK: usize = 64;
/// The longest work request that a [`Heading`] can describe, in whole blocks.
pub const MAX_BYTES: usize = 1024;

/// What to do to a tag list.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ListAction {
    /// Nothing but report the count.
    Sync,
    /// Add an entry, whose buffer is the request's data segment.
    Append {
        /// The slot that the append after this one will fill.
        next: u16,
        /// The tag, already masked.
        tag: u64,
        /// The bits that must be equal.
        mask: u64,
    },
    /// Take out the entry in this slot.
    Remove(u16),
}

/// The kind of a queue pair, which decides what its work requests may be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Service {
    /// RC.
    Connected,
    /// XRC: each request names a shared receive queue at the far end.
    Extended,
    /// UD.
    Datagram,
    /// It changes keys, and has no peer.
    Keys,
}

/// What a work request does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    /// Nothing.
    Nop,
    /// Sends to the connected queue pair, perhaps with an immediate.
    Send(Option<u32>),
    /// Sends a datagram, perhaps with an immediate.
    SendTo(AddressVector, Option<u32>),
    /// Writes to the peer's memory.
    Write(RemoteSegment),
    /// Writes to the peer's memory, and uses up a receive to give it an immediate.
    WriteAndTell(RemoteSegment, u32),
    /// Reads from the peer's memory.
    Read(RemoteSegment),
    /// Reads a number in the peer's memory and changes it, in one step.
    Atomic(RemoteSegment, Atomic),
    /// Changes a key of this NIC. The request's data segments are the entries of its new table.
    ChangeKey(KeyChange),
    /// Changes the tag list, and perhaps reports how many unexpected messages are dealt with.
    List(ListAction, Option<u16>),
}

impl Operation {
    /// Whether the request's data is sent, and so may be inline.
    #[inline]
    fn gathers(&self) -> bool {
        matches!(self, Self::Send(_) | Self::SendTo(..) | Self::Write(_) | Self::WriteAndTell(..))
    }
}

/// A work request, apart from its data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Request {
    /// What it does.
    pub operation: Operation,
    /// Whether success gives a completion. Failure always does.
    pub signalled: bool,
    /// Whether it waits for earlier READs to finish.
    pub fenced: bool,
}
