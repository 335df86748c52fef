//! Work requests: what a host asks of a send queue.

mod segments;

pub use segments::*;
use zerocopy::big_endian::{U32, U64};
use zerocopy::{FromZeros, Immutable, IntoBytes};

use crate::codes::{control, list_flag, list_op, segment, work};
use crate::tag_header::TagHeader;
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

/// The most common work request: a SEND whose data is one inline piece.
#[derive(Clone, Copy, Debug)]
pub struct ShortSend {
    /// Its number, queue pair and size.
    pub heading: Heading,
    /// Whether success gives a completion.
    pub signalled: bool,
    /// Its immediate.
    pub immediate: Option<u32>,
    /// How many bytes of data lie at [`ShortSend::DATA`] in the request.
    pub len: usize,
}

impl ShortSend {
    /// Where the data begins.
    pub const DATA: usize = SEGMENT + size_of::<U32>();

    /// Reads a request of a connected queue pair as [`Wqe::parse`] would, if it is one of at
    /// `most` so many bytes. It takes copies of the first segment, and of the word after that.
    #[inline(always)]
    pub fn parse(first: ControlSegment, count: u32, most: usize) -> Option<Self> {
        let ControlSegment { heading, flags, immediate, .. } = first;
        let len = (count ^ segment::INLINE_SEG) as usize;
        let immediate = (heading.opcode() == work::SEND_IMM).then(|| immediate.get());
        let is_one = len <= most
            && matches!(heading.opcode(), work::SEND | work::SEND_IMM)
            && flags & (control::FENCE | control::SOLICITED) == 0
            && usize::from(heading.segments()) == (Self::DATA + len).div_ceil(SEGMENT);
        let signalled = flags & control::CQ_UPDATE != 0;
        is_one.then_some(Self { heading, signalled, immediate, len })
    }
}

/// What a host writes before the payload of a [`ShortSend`] that begins with a tag header.
#[derive(Clone, Copy, Debug)]
pub struct ShortHead {
    /// The first word of the control segment.
    pub heading: Heading,
    /// The second.
    pub control: U64,
    /// What begins the inline piece.
    pub count: u32,
    /// What lies at [`ShortSend::DATA`].
    pub header: [[u8; 8]; 2],
}

impl ShortHead {
    /// How many bytes it takes.
    pub const LEN: usize = ShortSend::DATA + size_of::<TagHeader>();
    /// The room that is left in the first block.
    pub const MAX_PAYLOAD: usize = BLOCK - Self::LEN;

    /// What a [`Writer`] would make of `header` and `len` bytes. The `qpn` has 24 bits.
    #[inline(always)]
    pub fn new(
        (qpn, counter): (u32, u16),
        immediate: Option<u32>,
        signalled: bool,
        header: TagHeader,
        len: usize,
    ) -> Self {
        let opcode = if immediate.is_some() { work::SEND_IMM } else { work::SEND };
        let segments = (Self::LEN + SEGMENT - 1 + len) as u32 / SEGMENT as u32;
        let (high, low) = (u32::from(counter) << 8 | u32::from(opcode), (qpn << 8) + segments);
        let flags = u64::from(flag(signalled, control::CQ_UPDATE));
        Self {
            heading: Heading::from_bits((u64::from(high) << 32 | u64::from(low)).into()),
            control: (flags << 32 | u64::from(immediate.unwrap_or(0))).into(),
            count: (size_of::<TagHeader>() + len) as u32 | segment::INLINE_SEG,
            header: zerocopy::transmute!(header),
        }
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

/// Builds a work request in the caller's scratch space.
///
/// Its methods panic if the request outgrows [`MAX_BYTES`].
#[derive(Debug)]
pub struct Writer<'a> {
    bytes: &'a mut [u8; MAX_BYTES],
    len: usize,
    control: ControlSegment,
}

impl<'a> Writer<'a> {
    /// Begins `request`.
    #[inline(always)]
    pub fn new(bytes: &'a mut [u8; MAX_BYTES], request: &Request) -> Self {
        let mut writer = Self { bytes, len: SEGMENT, control: ControlSegment::new_zeroed() };
        let mut signalled = request.signalled;
        let send =
            |immediate: Option<u32>| (immediate.map_or(work::SEND, |_| work::SEND_IMM), immediate);
        let (opcode, immediate) = match request.operation {
            Operation::Nop => (work::NOP, None),
            Operation::Send(immediate) => send(immediate),
            Operation::SendTo(vector, immediate) => {
                writer.push(&vector);
                send(immediate)
            }
            Operation::Write(remote) => {
                writer.push(&remote);
                (work::RDMA_WRITE, None)
            }
            Operation::Read(remote) => {
                writer.push(&remote);
                (work::RDMA_READ, None)
            }
            Operation::WriteAndTell(remote, immediate) => {
                writer.push(&remote);
                (work::RDMA_WRITE_IMM, Some(immediate))
            }
            Operation::CompareSwap(remote, operands) => {
                writer.push(&remote);
                writer.push(&operands);
                (work::ATOMIC_CS, None)
            }
            Operation::FetchAdd(remote, operands) => {
                writer.push(&remote);
                writer.push(&operands);
                (work::ATOMIC_FA, None)
            }
            Operation::ChangeKey(KeyChange { key, mask, rights, domain }) => {
                let (mask, domain) = (mask.into(), domain.into());
                writer.push(&KeySegments { mask, rights, domain, ..KeySegments::new_zeroed() });
                (work::UMR, Some(key))
            }
            Operation::List(action, handled) => {
                // A list operation asks for its completion in its own segment.
                writer.push(&list_segment(action, handled, core::mem::take(&mut signalled)));
                (work::TAG_MATCHING, None)
            }
        };
        let first = &mut writer.control;
        first.heading.set_opcode(opcode);
        first.immediate.set(immediate.unwrap_or(0));
        first.flags = flag(signalled, control::CQ_UPDATE) | flag(request.fenced, control::FENCE);
        writer
    }

    /// Adds `head` and `tail` as one inline piece.
    #[inline(always)]
    pub fn inline(&mut self, head: &[u8], tail: &[u8]) {
        self.push(&U32::new((head.len() + tail.len()) as u32 | segment::INLINE_SEG));
        self.push(head);
        self.push(tail);
        self.len = self.len.next_multiple_of(SEGMENT);
    }

    /// Adds a piece in memory.
    #[inline(always)]
    pub fn pointer(&mut self, pointer: DataSegment) {
        self.push(&pointer);
    }

    /// Numbers the request, and gives its heading and its whole blocks.
    #[inline(always)]
    pub fn finish(mut self, qpn: u32, counter: u16) -> (Heading, &'a [[u8; BLOCK]]) {
        let heading = &mut self.control.heading;
        heading.set_counter(counter);
        heading.set_qpn(qpn & 0xff_ffff);
        heading.set_segments((self.len / SEGMENT) as u8);
        self.bytes[..SEGMENT].copy_from_slice(self.control.as_bytes());
        (self.control.heading, &self.bytes.as_chunks().0[..self.len.div_ceil(BLOCK)])
    }

    #[inline(always)]
    fn push(&mut self, value: &(impl IntoBytes + Immutable + ?Sized)) {
        let bytes = value.as_bytes();
        self.bytes[self.len..][..bytes.len()].copy_from_slice(bytes);
        self.len += bytes.len();
    }
}

#[inline]
fn flag(wanted: bool, flag: u8) -> u8 {
    if wanted { flag } else { 0 }
}

fn list_segment(action: ListAction, handled: Option<u16>, signalled: bool) -> ListSegment {
    let (opcode, index, tag, mask) = match action {
        ListAction::Sync => (list_op::NOP, 0, 0, 0),
        ListAction::Append { next, tag, mask } => (list_op::APPEND, next, tag, mask),
        ListAction::Remove(slot) => (list_op::REMOVE, slot, 0, 0),
    };
    ListSegment {
        opcode: opcode << 4,
        flags: flag(signalled, list_flag::CQE_REQ) | flag(handled.is_some(), list_flag::SW_CNT),
        index: index.into(),
        handled: handled.unwrap_or(0).into(),
        tag: tag.into(),
        mask: mask.into(),
        ..ListSegment::new_zeroed()
    }
}
