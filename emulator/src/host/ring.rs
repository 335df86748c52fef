//! A ring in host memory, behind a page list, with its doorbell record.

use std::fmt::Debug;
use std::sync::Arc;

use tagwire_hal::{Access, Span, barrier};

use super::{Fault, Memory, Tlb};

/// Keeps firmware from destroying a registered region.
type Hold = Arc<dyn Debug + Send + Sync>;

/// A ring's place in host memory.
pub(crate) struct Placement {
    pub(crate) pages: Vec<u64>,
    /// The base-2 logarithm of a page's size.
    pub(crate) shift: u32,
    /// Bytes of the first page that come before the ring.
    pub(crate) skip: usize,
    pub(crate) record: u64,
    pub(crate) regions: Vec<Hold>,
}

#[derive(Clone, Debug)]
pub(crate) struct Ring {
    /// Where the ring begins, if its pages follow each other.
    contiguous: Option<u64>,
    pages: Vec<u64>,
    shift: u32,
    skip: usize,
    record: u64,
    tlb: Tlb,
    record_tlb: Tlb,
    regions: Vec<Hold>,
}

impl Ring {
    /// A ring of `len` bytes, or what is wrong with its placement.
    pub(crate) fn new(placement: Placement, len: usize) -> Result<Self, &'static str> {
        let Placement { mut pages, shift, skip, record, regions } = placement;
        let count = if len == 0 { 0 } else { (skip + len).div_ceil(1 << shift) };
        pages.truncate(count);
        if pages.len() < count {
            return Err("its page list is shorter than its ring");
        }
        if pages.iter().any(|page| !page.is_multiple_of(1 << shift)) || !skip.is_multiple_of(64) {
            return Err("its ring is misaligned");
        }
        if !record.is_multiple_of(8) {
            return Err("its doorbell record is misaligned");
        }
        let (tlb, record_tlb) = Default::default();
        let in_a_row =
            pages.windows(2).all(|pair| pair[0].checked_add(1 << shift) == Some(pair[1]));
        let contiguous = pages.first().filter(|_| in_a_row).map(|first| first + skip as u64);
        Ok(Self { contiguous, pages, shift, skip, record, tlb, record_tlb, regions })
    }

    /// Moves to the pages of `other`, but keeps its own doorbell record.
    pub(crate) fn move_to(&mut self, mut other: Self) {
        other.regions.append(&mut self.regions);
        *self = Self { record: self.record, ..other };
    }

    /// An aligned entry of at most 64 bytes, inside the ring.
    #[inline(always)]
    pub(crate) fn entry<'a>(
        &self,
        memory: &'a Memory,
        offset: usize,
        len: usize,
        access: Access,
    ) -> Result<Span<'a>, Fault> {
        let iova =
            self.contiguous.map_or_else(|| self.locate(offset), |start| start + offset as u64);
        memory.exact(&self.tlb, iova, len, access)
    }

    #[cold]
    fn locate(&self, offset: usize) -> u64 {
        let offset = self.skip + offset;
        self.pages[offset >> self.shift] + (offset & ((1 << self.shift) - 1)) as u64
    }

    /// A word of the doorbell record. What it announces may be read afterwards.
    #[inline(always)]
    pub(crate) fn record(&self, memory: &Memory, word: usize) -> Result<u32, Fault> {
        let value =
            memory.exact(&self.record_tlb, self.record, 8, Access::Read)?.load_be32(4 * word);
        barrier::from_device();
        Ok(value)
    }
}
