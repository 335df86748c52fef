//! Encoding a work request.

use zerocopy::{FromZeros, Immutable, IntoBytes};

use super::key_change::KeySegments;
use super::*;
use crate::codes::{control, list_flag, list_op, segment, work};

/// Where a work request is written. Offsets count from its first byte.
///
/// Whole words have a call of their own, so that each can go from a register in one store.
pub trait Sink {
    /// Writes any bytes.
    fn bytes(&mut self, offset: usize, bytes: &[u8]);

    /// Writes eight.
    fn word(&mut self, offset: usize, word: [u8; 8]) {
        self.bytes(offset, &word);
    }

    /// Writes the big-endian number that begins a segment.
    fn count(&mut self, offset: usize, count: u32) {
        self.bytes(offset, &count.to_be_bytes());
    }
}

/// It panics if the request outgrows it.
impl Sink for &mut [u8; MAX_BYTES] {
    fn bytes(&mut self, offset: usize, bytes: &[u8]) {
        self[offset..][..bytes.len()].copy_from_slice(bytes);
    }
}

/// Builds a work request in a [`Sink`].
#[derive(Debug)]
pub struct Writer<S> {
    sink: S,
    len: usize,
    opcode: u8,
    flags: u8,
    modifier: u8,
}

impl<S: Sink> Writer<S> {
    /// Begins `request`.
    #[inline(always)]
    pub fn new(sink: S, request: &Request) -> Self {
        let mut writer = Self { sink, len: SEGMENT, opcode: 0, flags: 0, modifier: 0 };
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
            Operation::Atomic(remote, atomic) => {
                let ((operands, len), (opcode, modifier)) = (atomic.encode(), atomic.opcode());
                writer.push(&remote);
                writer.push(&operands[..round_up(len, SEGMENT)]);
                writer.modifier = modifier;
                (opcode, None)
            }
            Operation::ChangeKey(change) => {
                writer.push(&KeySegments::new(change));
                (work::UMR, Some(change.key))
            }
            Operation::List(action, handled) => {
                // A list operation asks for its completion in its own segment.
                writer.push(&list_segment(action, handled, core::mem::take(&mut signalled)));
                (work::TAG_MATCHING, None)
            }
        };
        // The control segment's second word has the flags in its fourth byte, and then the immediate.
        let flags = flag(signalled, control::CQ_UPDATE) | flag(request.fenced, control::FENCE);
        let word = u64::from(flags) << 32 | u64::from(immediate.unwrap_or(0));
        writer.sink.word(size_of::<Heading>(), word.to_be_bytes());
        Self { opcode, flags, ..writer }
    }

    /// Has the request wait until earlier changes of keys have taken effect, as a fenced one does.
    pub fn small_fence(&mut self) {
        let fence = flag(self.flags & control::FENCE == 0, control::INITIATOR_SMALL_FENCE);
        self.sink.bytes(core::mem::offset_of!(ControlSegment, flags), &[self.flags | fence]);
    }

    /// Adds `head` and `tail` as one inline piece.
    #[inline(always)]
    pub fn inline(&mut self, head: &[u8], tail: &[u8]) {
        self.sink.count(self.len, (head.len() + tail.len()) as u32 | segment::INLINE_SEG);
        self.len += size_of::<u32>();
        self.push(head);
        self.sink.bytes(self.len, tail);
        self.len = round_up(self.len + tail.len(), SEGMENT);
    }

    /// Adds a piece in memory.
    #[inline(always)]
    pub fn pointer(&mut self, pointer: DataSegment) {
        self.push(&pointer);
    }

    /// Numbers the request, and gives its heading and how many blocks it takes.
    #[inline(always)]
    pub fn finish(mut self, qpn: u32, counter: u16) -> (Heading, usize) {
        let high =
            u32::from(self.modifier) << 24 | u32::from(counter) << 8 | u32::from(self.opcode);
        let heading = u64::from(high) << 32 | u64::from(qpn << 8) | (self.len / SEGMENT) as u64;
        self.sink.word(0, heading.to_be_bytes());
        (Heading::from_bits(heading.into()), round_up(self.len, BLOCK) / BLOCK)
    }

    #[inline(always)]
    fn push(&mut self, value: &(impl IntoBytes + Immutable + ?Sized)) {
        let (words, rest) = value.as_bytes().as_chunks();
        for &word in words {
            self.sink.word(self.len, word);
            self.len += word.len();
        }
        self.sink.bytes(self.len, rest);
        self.len += rest.len();
    }
}

/// `unit` is a power of two. The standard functions take twice the instructions.
#[inline]
fn round_up(len: usize, unit: usize) -> usize {
    (len + unit - 1) & !(unit - 1)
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
