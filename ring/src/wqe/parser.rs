//! Reading a work request, as a NIC does.

use zerocopy::{FromBytes, IntoBytes};

use super::key_change::KeySegments;
use super::{
    Atomic, ControlSegment, DataSegment, Heading, KeyChange, ListAction, ListSegment, MAX_BYTES,
    Operation, QueueSegment, Request, SEGMENT, Service, Width,
};
use crate::codes::{control, list_flag, list_op, segment, work};
use crate::{Malformed, split};

/// A piece of a work request's data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
// A whole word for the tag keeps the fields aligned, so that a piece is stored in two moves.
#[repr(u32)]
pub enum Piece {
    /// Bytes in the request itself.
    Inline {
        /// Where they begin, from the request's start.
        offset: u32,
        /// How many there are.
        len: u32,
    },
    /// Bytes in memory.
    Pointer(DataSegment),
}

impl Piece {
    /// The bytes that a card takes the piece to have.
    #[inline]
    pub fn size(&self) -> u32 {
        match self {
            Self::Inline { len, .. } => *len,
            Self::Pointer(pointer) => pointer.effective_len(),
        }
    }
}

/// Room for the pieces of any one work request.
#[derive(Debug)]
pub struct PieceList([Piece; MAX_BYTES / SEGMENT]);

impl PieceList {
    /// The table that came with `change`, if that is the request which was parsed last.
    pub fn table_of(&self, change: &KeyChange) -> impl Iterator<Item = DataSegment> {
        self.0.iter().take(change.entries.into()).filter_map(|piece| match *piece {
            Piece::Pointer(entry) => Some(entry),
            Piece::Inline { .. } => None,
        })
    }
}

impl Default for PieceList {
    fn default() -> Self {
        Self([Piece::Pointer(DataSegment::END); _])
    }
}

/// Memory that holds a work request, and that its driver may still be changing.
///
/// The parser copies each descriptor out once, and leaves inline data where it lies. It reads
/// nothing beyond the segments that the request's heading counts.
pub trait WqeBytes {
    /// Copies out the descriptor of whole segments at `offset`.
    fn load<T: FromBytes + IntoBytes>(&self, offset: usize) -> T;

    /// Copies out the big-endian word at `offset`.
    fn load_be32(&self, offset: usize) -> u32;
}

impl WqeBytes for [u8] {
    fn load<T: FromBytes + IntoBytes>(&self, offset: usize) -> T {
        let mut value = T::new_zeroed();
        value.as_mut_bytes().copy_from_slice(&self[offset..][..size_of::<T>()]);
        value
    }

    fn load_be32(&self, offset: usize) -> u32 {
        u32::from_be_bytes(self.load(offset))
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
    pub pieces: &'a [Piece],
    /// The sum of the pieces' sizes.
    pub len: u64,
}

impl<'a> Wqe<'a> {
    /// Like [`Wqe::parse`], for bytes that may end before the request does.
    pub fn from_bytes(
        bytes: &[u8],
        service: Service,
        list: &'a mut PieceList,
    ) -> Result<Self, Malformed> {
        let (first, _) = split::<ControlSegment>(bytes, "a control segment")?;
        if bytes.len() < usize::from(first.heading.segments()) * SEGMENT {
            return Err(Malformed::Short("a work request"));
        }
        Self::parse(first, bytes, service, list)
    }

    /// Parses the work request in `bytes`, from a queue pair of this `service`. The caller has
    /// copied its `first` segment, and made sure that `bytes` hold as many as that counts.
    pub fn parse(
        first: ControlSegment,
        bytes: &(impl WqeBytes + ?Sized),
        service: Service,
        list: &'a mut PieceList,
    ) -> Result<Self, Malformed> {
        let (heading, immediate) = (first.heading, first.send_immediate());
        let mut rest = Segments::after(first, bytes)?;
        let mut signalled = first.flags & control::CQ_UPDATE != 0;
        let mut queue = None;
        if service == Service::Extended && heading.opcode() != work::NOP {
            queue = Some(rest.take::<QueueSegment>("a queue's number")?.queue.get());
        }
        const REMOTE: &str = "a remote address";
        let operation = match (heading.opcode(), service) {
            (work::SEND | work::SEND_IMM, Service::Connected | Service::Extended) => {
                Operation::Send(immediate)
            }
            (work::NOP, _) => {
                rest.at = rest.end;
                Operation::Nop
            }
            (work::SEND | work::SEND_IMM, Service::Datagram) => {
                Operation::SendTo(rest.take("an address vector")?, immediate)
            }
            (work::UMR, Service::Keys | Service::Connected) => {
                let change: KeySegments = rest.take("a key's context")?;
                let entries = (rest.end - rest.at) / SEGMENT;
                Operation::ChangeKey(change.parse(first.immediate.get(), entries)?)
            }
            (other, Service::Datagram | Service::Keys) => {
                return Err(Malformed::value("a work request's opcode", other));
            }
            (work::RDMA_WRITE, _) => Operation::Write(rest.take(REMOTE)?),
            (work::RDMA_WRITE_IMM, _) => {
                Operation::WriteAndTell(rest.take(REMOTE)?, first.immediate.get())
            }
            (work::RDMA_READ, _) => Operation::Read(rest.take(REMOTE)?),
            (
                work::ATOMIC_CS | work::ATOMIC_FA | work::ATOMIC_MASKED_CS | work::ATOMIC_MASKED_FA,
                _,
            ) => Operation::Atomic(rest.take(REMOTE)?, rest.take_atomic(heading)?),
            (work::TAG_MATCHING, Service::Connected) => {
                let list: ListSegment = rest.take("a list operation")?;
                signalled = list.flags & list_flag::CQE_REQ != 0;
                parse_list(&list, (rest.end - rest.at) / SEGMENT)?
            }
            (other, _) => return Err(Malformed::value("a work request's opcode", other)),
        };
        let wqe = rest.into_wqe(first, operation, list)?;
        Ok(Self { queue, request: Request { signalled, ..wqe.request }, ..wqe })
    }

    /// The part of [`Wqe::parse`] that a SEND of a connected queue pair needs, whose data follows
    /// its `first` segment.
    #[inline(always)]
    pub fn parse_send(
        first: ControlSegment,
        bytes: &(impl WqeBytes + ?Sized),
        list: &'a mut PieceList,
    ) -> Result<Self, Malformed> {
        Segments::after(first, bytes)?.into_wqe(
            first,
            Operation::Send(first.send_immediate()),
            list,
        )
    }
}

/// The segments of a request that are still to be parsed.
struct Segments<'a, B: ?Sized> {
    bytes: &'a B,
    at: usize,
    end: usize,
}

impl<'b, B: WqeBytes + ?Sized> Segments<'b, B> {
    #[inline]
    fn after(first: ControlSegment, bytes: &'b B) -> Result<Self, Malformed> {
        match usize::from(first.heading.segments()) * SEGMENT {
            0 => Err(Malformed::Short("a work request")),
            end => Ok(Self { bytes, at: SEGMENT, end }),
        }
    }

    /// Takes all that is left as the data of `operation`.
    #[inline(always)]
    fn into_wqe(
        mut self,
        ControlSegment { heading, flags, .. }: ControlSegment,
        operation: Operation,
        list: &mut PieceList,
    ) -> Result<Wqe<'_>, Malformed> {
        let (gathers, mut count, mut len) = (operation.gathers(), 0, 0);
        while self.at < self.end {
            let piece = self.take_piece()?;
            if !gathers && matches!(piece, Piece::Inline { .. }) {
                return Err(Malformed::value("an opcode with inline data", heading.opcode()));
            }
            list.0[count] = piece;
            (count, len) = (count + 1, len + u64::from(piece.size()));
        }
        let (signalled, fenced) = (flags & control::CQ_UPDATE != 0, flags & control::FENCE != 0);
        let (request, solicited) =
            (Request { operation, signalled, fenced }, flags & control::SOLICITED != 0);
        Ok(Wqe { heading, request, solicited, queue: None, pieces: &list.0[..count], len })
    }

    #[inline]
    fn take<T: FromBytes + IntoBytes>(&mut self, what: &'static str) -> Result<T, Malformed> {
        let at = self.at;
        self.at += size_of::<T>();
        if self.at > self.end { Err(Malformed::Short(what)) } else { Ok(self.bytes.load(at)) }
    }

    fn take_atomic(&mut self, heading: Heading) -> Result<Atomic, Malformed> {
        let (opcode, modifier) = (heading.opcode(), heading.modifier());
        let width = if modifier == Width::Four.modifier() { Width::Four } else { Width::Eight };
        let mut bytes = [0; Atomic::MAX_OPERANDS];
        let segments = Atomic::operands_len(opcode, width).div_ceil(SEGMENT);
        for segment in &mut bytes.as_chunks_mut::<SEGMENT>().0[..segments] {
            *segment = self.take("an operand")?;
        }
        let atomic = Atomic::decode(opcode, width, &bytes);
        let atomic = atomic.filter(|atomic| atomic.opcode() == (opcode, modifier));
        atomic.ok_or(Malformed::value("an atomic operation's modifier", modifier))
    }

    /// The count is read by itself, because a host stores it by itself. A wider load of bytes
    /// that were just written would wait for all earlier stores, cache misses included.
    #[inline(always)]
    fn take_piece(&mut self) -> Result<Piece, Malformed> {
        let count = self.bytes.load_be32(self.at);
        if count & segment::INLINE_SEG == 0 {
            let pointer = self.bytes.load(self.at);
            self.at += SEGMENT;
            return Ok(Piece::Pointer(DataSegment { len: count.into(), ..pointer }));
        }
        let (offset, len) = (self.at + size_of::<u32>(), count & !segment::INLINE_SEG);
        self.at = (offset + len as usize).next_multiple_of(SEGMENT);
        if self.at > self.end {
            return Err(Malformed::Short("inline data"));
        }
        Ok(Piece::Inline { offset: offset as u32, len })
    }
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
