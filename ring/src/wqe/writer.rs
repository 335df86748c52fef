//! Encoding a work request.

use zerocopy::big_endian::U32;
use zerocopy::{FromZeros, Immutable, IntoBytes};

use super::*;
use crate::codes::{control, list_flag, list_op, segment, work};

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
pub(super) fn flag(wanted: bool, flag: u8) -> u8 {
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
