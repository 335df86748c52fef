//! A ring in host memory, behind a page list, with its doorbell record.

use std::fmt::Debug;
use std::sync::Arc;

use tagwire_hal::{Access, Span, barrier};
use tagwire_ring::wqe::BLOCK;

use super::iommu::{AccessError, Extent, Iommu, Tlb};

/// Keeps firmware from destroying the UMEM that a ring lies in.
type Hold = Arc<dyn Debug + Send + Sync>;

/// A ring's place in host memory.
pub(crate) struct Placement {
    pub(crate) pages: Vec<u64>,
    /// The base-2 logarithm of a page's size.
    pub(crate) shift: u32,
    /// Bytes of the first page that come before the ring.
    pub(crate) skip: usize,
    pub(crate) record: u64,
    pub(crate) umems: Vec<Hold>,
}

/// A ring that the NIC reads or writes by offsets.
#[derive(Clone, Debug)]
pub(crate) struct Ring {
    tlb: Tlb,
    record_tlb: Tlb,
    len: usize,
    /// Whether its pages follow each other, so that one translation serves them all.
    is_contiguous: bool,
    pages: Vec<u64>,
    shift: u32,
    skip: usize,
    record: u64,
    umems: Vec<Hold>,
}

impl Ring {
    /// A ring of `len` bytes, or what is wrong with its placement.
    pub(crate) fn new(placement: Placement, len: usize) -> Result<Self, &'static str> {
        let Placement { mut pages, shift, skip, record, umems } = placement;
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
        let is_contiguous =
            pages.windows(2).all(|pair| pair[0].checked_add(1 << shift) == Some(pair[1]));
        Ok(Self { tlb, record_tlb, len, is_contiguous, pages, shift, skip, record, umems })
    }

    /// Moves to the pages of `other`, but keeps its own doorbell record.
    pub(crate) fn move_to(&mut self, mut other: Self) {
        other.umems.append(&mut self.umems);
        *self = Self { record: self.record, record_tlb: Tlb::default(), ..other };
    }

    /// An aligned entry of at most 64 bytes, inside the ring.
    #[inline(always)]
    pub(crate) fn entry<'a>(
        &self,
        iommu: &'a Iommu,
        offset: usize,
        len: usize,
        access: Access,
    ) -> Result<Span<'a>, AccessError> {
        iommu.count_dma(len);
        match iommu.cached(&self.tlb, offset as u64, len, access) {
            Some(entry) => Ok(entry),
            None => Ok(self.look_up(iommu, offset, len, access)?.part(0, len)),
        }
    }

    /// The `len` bytes from a block that was just read, if they lie in a row in this process.
    #[inline]
    pub(crate) fn contiguous<'a>(
        &self,
        iommu: &'a Iommu,
        offset: usize,
        len: usize,
    ) -> Option<Span<'a>> {
        let row = iommu.cached(&self.tlb, offset as u64, len, Access::Read);
        row.inspect(|_| iommu.count_dma(len - BLOCK))
    }

    #[cold]
    fn look_up<'a>(
        &self,
        iommu: &'a Iommu,
        offset: usize,
        len: usize,
        access: Access,
    ) -> Result<Span<'a>, AccessError> {
        let (page, index) = (1 << self.shift, (self.skip + offset) >> self.shift);
        let (start, end) = match self.is_contiguous {
            true => (0, self.len),
            false => {
                let first = index * page;
                (first.saturating_sub(self.skip), self.len.min(first + page - self.skip))
            }
        };
        let first = self.skip + start;
        let iova = self.pages[first >> self.shift] + (first % page) as u64;
        let extent = Extent { start: start as u64, len: (end - start) as u64, iova };
        iommu.look_up_whole(&self.tlb, extent, offset as u64, len, access)
    }

    /// A word of the doorbell record. What it announces may be read afterwards.
    #[inline]
    pub(crate) fn record(&self, iommu: &Iommu, word: usize) -> Result<u32, AccessError> {
        let record = match iommu.cached(&self.record_tlb, 0, 8, Access::Read) {
            Some(record) => record,
            None => {
                let extent = Extent { start: 0, len: 8, iova: self.record };
                iommu.look_up_whole(&self.record_tlb, extent, 0, 8, Access::Read)?.part(0, 8)
            }
        };
        iommu.count_dma(4);
        let value = record.load_be32(4 * word);
        barrier::from_device();
        Ok(value)
    }
}
