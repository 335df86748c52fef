//! Work requests: what a host asks of a send queue.

mod segments;
mod short;
mod writer;

pub use segments::*;
pub use short::ShortSend;
pub use writer::{Sink, Writer};
use zerocopy::big_endian::U32;

use crate::codes::{control, list_flag, list_op, segment, work};
use crate::{Malformed, split};

/// The unit of a work request's size.
pub const SEGMENT: usize = 16;
/// The unit of a send queue.
pub const BLOCK: usize = 64;
/// The longest work request that a [`Heading`] can describe, in whole blocks.
pub const MAX_BYTES: usize = 1024;

impl Heading {
    /// The blocks that the request takes up.
    #[inline]
    pub fn blocks(self) -> u32 {
        u32::from(self.segments()).div_ceil((BLOCK / SEGMENT) as u32)
    }
}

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

/// New settings for a memory key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KeyChange {
    /// The key.
    pub key: u32,
    /// Which settings count, of [`crate::codes::key_mask`].
    pub mask: u64,
    /// Of [`crate::codes::key_right`].
    pub rights: u8,
    /// The protection domain.
    pub domain: u32,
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
    /// Reads eight bytes of the peer's memory, and replaces them if they are as expected.
    CompareSwap(RemoteSegment, AtomicSegment),
    /// Reads eight bytes of the peer's memory, and adds to them.
    FetchAdd(RemoteSegment, AtomicSegment),
    /// Changes a key of this NIC.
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

/// A piece of a work request's data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Piece<'a> {
    /// Bytes in the request itself.
    Inline(&'a [u8]),
    /// Bytes in memory.
    Pointer(DataSegment),
}

impl Piece<'_> {
    /// The bytes that a card takes the piece to have.
    #[inline]
    pub fn size(&self) -> u32 {
        match self {
            Self::Inline(bytes) => bytes.len() as u32,
            Self::Pointer(pointer) => pointer.effective_len(),
        }
    }
}

/// The data segments of a parsed work request.
#[derive(Clone, Copy, Debug)]
pub struct Pieces<'a>(&'a [u8]);

impl<'a> Pieces<'a> {
    #[inline(always)]
    fn take_next(&mut self) -> Result<Piece<'a>, Malformed> {
        let (count, rest) = split::<U32>(self.0, "a data segment")?;
        if count.get() & segment::INLINE_SEG == 0 {
            let pointer;
            (pointer, self.0) = split(self.0, "a data segment")?;
            return Ok(Piece::Pointer(pointer));
        }
        let len = (count.get() & !segment::INLINE_SEG) as usize;
        let bytes = rest.get(..len).ok_or(Malformed::Short("inline data"))?;
        let padded = (size_of::<U32>() + len).next_multiple_of(SEGMENT);
        self.0 = self.0.get(padded..).unwrap_or_default();
        Ok(Piece::Inline(bytes))
    }
}

impl<'a> Iterator for Pieces<'a> {
    type Item = Piece<'a>;

    #[inline]
    fn next(&mut self) -> Option<Piece<'a>> {
        self.take_next().ok()
    }
}

/// A parsed work request.
#[derive(Clone, Copy, Debug)]
pub struct Wqe<'a> {
    /// Its number, queue pair and size.
    pub heading: Heading,
    /// What it asks.
    pub request: Request,
    /// Whether it asks for an event at the far end.
    pub solicited: bool,
    /// On an XRC queue pair, the shared receive queue at the far end.
    pub queue: Option<u32>,
    /// Its data.
    pub pieces: Pieces<'a>,
    /// The sum of the pieces' sizes.
    pub len: u64,
}

impl<'a> Wqe<'a> {
    /// Parses a copy of a work request, from a queue pair of this `service`.
    pub fn parse(bytes: &'a [u8], service: Service) -> Result<Self, Malformed> {
        let (first, _) = split::<ControlSegment>(bytes, "a control segment")?;
        let heading = first.heading;
        let mut rest = bytes
            .get(SEGMENT..usize::from(heading.segments()) * SEGMENT)
            .ok_or(Malformed::Short("a work request"))?;
        let mut signalled = first.flags & control::CQ_UPDATE != 0;
        let immediate = (heading.opcode() == work::SEND_IMM).then(|| first.immediate.get());
        let mut queue = None;
        if service == Service::Extended && heading.opcode() != work::NOP {
            queue = Some(take::<QueueSegment>(&mut rest, "a queue's number")?.queue.get());
        }
        let remote = |rest: &mut &[u8]| take(rest, "a remote address");
        let operation = match (heading.opcode(), service) {
            (work::NOP, _) => {
                rest = &[];
                Operation::Nop
            }
            (work::SEND | work::SEND_IMM, Service::Datagram) => {
                Operation::SendTo(take(&mut rest, "an address vector")?, immediate)
            }
            (work::UMR, Service::Keys) => {
                let KeySegments { mask, rights, domain, .. } = take(&mut rest, "a key's context")?;
                let (key, domain) = (first.immediate.get(), domain.get() & 0xff_ffff);
                Operation::ChangeKey(KeyChange { key, mask: mask.get(), rights, domain })
            }
            (other, Service::Datagram | Service::Keys) => {
                return Err(Malformed::value("a work request's opcode", other));
            }
            (work::SEND | work::SEND_IMM, _) => Operation::Send(immediate),
            (work::RDMA_WRITE, _) => Operation::Write(remote(&mut rest)?),
            (work::RDMA_WRITE_IMM, _) => {
                Operation::WriteAndTell(remote(&mut rest)?, first.immediate.get())
            }
            (work::RDMA_READ, _) => Operation::Read(remote(&mut rest)?),
            (work::ATOMIC_CS, _) => {
                Operation::CompareSwap(remote(&mut rest)?, take(&mut rest, "an operand")?)
            }
            (work::ATOMIC_FA, _) => {
                Operation::FetchAdd(remote(&mut rest)?, take(&mut rest, "an operand")?)
            }
            (work::TAG_MATCHING, Service::Connected) => {
                let list: ListSegment = take(&mut rest, "a list operation")?;
                signalled = list.flags & list_flag::CQE_REQ != 0;
                parse_list(&list, rest.len() / SEGMENT)?
            }
            (other, _) => return Err(Malformed::value("a work request's opcode", other)),
        };

        let (mut unchecked, mut len) = (Pieces(rest), 0);
        while !unchecked.0.is_empty() {
            let piece = unchecked.take_next()?;
            if !operation.gathers() && matches!(piece, Piece::Inline(_)) {
                return Err(Malformed::value("an opcode with inline data", heading.opcode()));
            }
            len += u64::from(piece.size());
        }
        let request = Request { operation, signalled, fenced: first.flags & control::FENCE != 0 };
        let solicited = first.flags & control::SOLICITED != 0;
        Ok(Self { heading, request, solicited, queue, pieces: Pieces(rest), len })
    }
}

#[inline]
fn take<T: zerocopy::FromBytes>(rest: &mut &[u8], what: &'static str) -> Result<T, Malformed> {
    let value;
    (value, *rest) = split(rest, what)?;
    Ok(value)
}

fn parse_list(list: &ListSegment, buffers: usize) -> Result<Operation, Malformed> {
    let index = list.index.get();
    let (action, wanted) = match list.opcode >> 4 {
        list_op::NOP => (ListAction::Sync, 0),
        list_op::APPEND => {
            (ListAction::Append { next: index, tag: list.tag.get(), mask: list.mask.get() }, 1)
        }
        list_op::REMOVE => (ListAction::Remove(index), 0),
        other => return Err(Malformed::value("a list operation's opcode", other)),
    };
    if buffers != wanted {
        return Err(Malformed::value("a list operation's number of buffers", buffers as u64));
    }
    Ok(Operation::List(action, (list.flags & list_flag::SW_CNT != 0).then(|| list.handled.get())))
}
