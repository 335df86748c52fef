//! The commonest work request, read and written without the general code.

use zerocopy::big_endian::U64;

use super::writer::flag;
use super::{BLOCK, ControlSegment, Heading, SEGMENT};
#[cfg(doc)]
use super::{Wqe, Writer};
use crate::codes::{control, segment, work};
use crate::tag_header::TagHeader;

/// A SEND whose data is one inline piece.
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
    pub const DATA: usize = SEGMENT + size_of::<u32>();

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
