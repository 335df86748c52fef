//! The commonest work request, read without the general code.

#[cfg(doc)]
use super::Wqe;
use super::{ControlSegment, Heading, SEGMENT};
use crate::codes::{control, segment, work};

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
