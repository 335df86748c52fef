//! A ring in host memory, behind a page list, with its doorbell record.

use tagwire_hal::{Access, Span, barrier};
use tagwire_ring::PAGE_SHIFT;

use super::{Fault, Memory, Tlb};

/// A ring's place in host memory, as a create command gives it.
pub(crate) struct Placement<Pages> {
    pub(crate) pages: Pages,
    /// Relative to 4 KiB.
    pub(crate) log_page_size: u32,
    /// In sixty-fourths of a page.
    pub(crate) page_offset: u32,
    pub(crate) record: u64,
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
}

impl Ring {
    /// A ring of `len` bytes, or what is wrong with its placement.
    pub(crate) fn new(
        placement: Placement<impl Iterator<Item = u64>>,
        len: usize,
    ) -> Result<Self, &'static str> {
        let shift = PAGE_SHIFT + placement.log_page_size;
        let skip = (placement.page_offset as usize) << (shift - 6);
        let count = if len == 0 { 0 } else { (skip + len).div_ceil(1 << shift) };
        let pages: Vec<u64> = placement.pages.take(count).collect();
        if pages.len() < count {
            return Err("its page list is shorter than its ring");
        }
        if pages.iter().any(|page| !page.is_multiple_of(1 << shift)) {
            return Err("a page of its ring is misaligned");
        }
        if !placement.record.is_multiple_of(8) {
            return Err("its doorbell record is misaligned");
        }
        let (tlb, record_tlb) = Default::default();
        let in_a_row =
            pages.windows(2).all(|pair| pair[0].checked_add(1 << shift) == Some(pair[1]));
        let contiguous = pages.first().filter(|_| in_a_row).map(|first| first + skip as u64);
        Ok(Self { contiguous, pages, shift, skip, record: placement.record, tlb, record_tlb })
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
