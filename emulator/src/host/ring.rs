//! A ring in host memory, behind a page list, with its doorbell record.

use std::fmt::Debug;
use std::sync::Arc;

use tagwire_hal::{Access, Span, barrier};

use super::{Fault, Grant, Memory, Tlb};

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
    /// How many bytes from its start on follow each other.
    contiguous: usize,
    /// Of those, and of the record.
    grant: Grant,
    record_grant: Grant,
    pages: Vec<u64>,
    shift: u32,
    skip: usize,
    record: u64,
    tlb: Tlb,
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
        let (tlb, grant, record_grant) = Default::default();
        let in_a_row =
            pages.windows(2).all(|pair| pair[0].checked_add(1 << shift) == Some(pair[1]));
        let contiguous = if in_a_row { len } else { 0 };
        Ok(Self { contiguous, grant, record_grant, pages, shift, skip, record, tlb, regions })
    }

    /// Moves to the pages of `other`, but keeps its own doorbell record.
    pub(crate) fn move_to(&mut self, mut other: Self) {
        other.regions.append(&mut self.regions);
        *self = Self { record: self.record, record_grant: Grant::default(), ..other };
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
        match self.known_entry(memory, offset, len) {
            Some(entry) => Ok(entry),
            None => Ok(self.look_up(memory, offset, len, access)?.part(0, len)),
        }
    }

    /// Like [`Ring::entry`], if that needs no look at the IOMMU's table.
    #[inline(always)]
    pub(crate) fn known_entry<'a>(
        &self,
        memory: &'a Memory,
        offset: usize,
        len: usize,
    ) -> Option<Span<'a>> {
        memory.granted(&self.grant, offset as u64, len)
    }

    #[cold]
    fn look_up<'a>(
        &self,
        memory: &'a Memory,
        offset: usize,
        len: usize,
        access: Access,
    ) -> Result<Span<'a>, Fault> {
        if offset < self.contiguous {
            let start = self.locate(0);
            memory.grant(&self.grant, start..start.saturating_add(self.contiguous as u64), start);
        }
        memory.exact(&self.tlb, self.locate(offset), len, access)
    }

    fn locate(&self, offset: usize) -> u64 {
        let offset = self.skip + offset;
        self.pages[offset >> self.shift] + (offset & ((1 << self.shift) - 1)) as u64
    }

    /// A word of the doorbell record. What it announces may be read afterwards.
    #[inline(always)]
    pub(crate) fn record(&self, memory: &Memory, word: usize) -> Result<u32, Fault> {
        let record = match memory.granted(&self.record_grant, 0, 8) {
            Some(record) => record,
            None => self.look_up_record(memory)?.part(0, 8),
        };
        let value = record.load_be32(4 * word);
        barrier::from_device();
        Ok(value)
    }

    #[cold]
    fn look_up_record<'a>(&self, memory: &'a Memory) -> Result<Span<'a>, Fault> {
        memory.grant(&self.record_grant, self.record..self.record.saturating_add(8), self.record);
        memory.exact(&Tlb::default(), self.record, 8, Access::Read)
    }
}
