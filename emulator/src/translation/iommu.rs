//! The IOMMU: the only way from the model to host memory.

#![allow(unsafe_code)]

use std::cell::Cell;
use std::collections::BTreeMap;
use std::io;
use std::ptr::{self, NonNull};

use tagwire_hal::{Access, Pages, Span};
use tagwire_ring::PAGE;

/// Why the NIC could not reach some memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum AccessError {
    #[error("IOVA {0:#x} is not mapped")]
    Unmapped(u64),
    #[error("IOVA {0:#x} is mapped read-only")]
    ReadOnly(u64),
    #[error("bus mastering is off")]
    NoBusMaster,
    #[error("key {0:#x} {1}")]
    Key(u32, &'static str),
    #[error("a receive queue has more posted than it holds, or a link that leads outside it")]
    Overrun,
    #[error("the buffer is shorter than the message")]
    TooShort,
}

#[derive(Clone, Copy, Debug, Default)]
struct Mapping {
    /// An IOVA, or in a [`Tlb`] an address of its user's.
    start: u64,
    len: u64,
    /// An exposed address in this process.
    host: usize,
    writable: bool,
}

/// Addresses of a ring or a key that lie in a row, from `iova` on.
#[derive(Clone, Copy, Debug)]
pub(super) struct Extent {
    pub(super) start: u64,
    pub(super) len: u64,
    pub(super) iova: u64,
}

/// The last translation that one ring or one user of keys has made, and the generation that it
/// is good for. It leads straight from that user's own addresses to this process's.
#[derive(Clone, Debug, Default)]
pub(super) struct Tlb(Cell<(Mapping, u64)>);

impl Tlb {
    pub(super) fn clear(&self) {
        self.0.take();
    }
}

/// The DMA mappings of one function.
#[derive(Debug, Default)]
pub(crate) struct Iommu {
    mappings: BTreeMap<u64, Mapping>,
    /// What stands in for the host's pages at some IOVAs.
    copies: BTreeMap<u64, Pages>,
    /// Changes whenever a cached translation may have become wrong.
    generation: u64,
    bus_master: bool,
    dma_bytes: Cell<u64>,
}

impl Iommu {
    /// How many bytes the NIC has read and written: descriptors, records and payload.
    pub(crate) fn dma_bytes(&self) -> u64 {
        self.dma_bytes.get()
    }

    #[inline(always)]
    pub(super) fn count_dma(&self, len: usize) {
        self.dma_bytes.set(self.dma_bytes.get().wrapping_add(len as u64));
    }

    /// Maps `pages` at `iova`, in place of whatever was there. Partial pages are ignored.
    ///
    /// # Safety
    /// The pages are mapped in this process, with `access`, whenever the NIC is to reach them.
    pub(crate) unsafe fn map(&mut self, iova: u64, pages: Span<'_>, access: Access) {
        let (host, len) = (pages.start().as_ptr().expose_provenance(), pages.size() as u64);
        let whole = (iova | len | host as u64).is_multiple_of(PAGE as u64);
        if whole && len > 0 && iova.checked_add(len).is_some() {
            self.unmap(iova, len);
            self.mappings.insert(
                iova,
                Mapping { start: iova, len, host, writable: access == Access::ReadWrite },
            );
        }
    }

    /// Maps a copy of `pages` at `iova` for reading, so that the NIC misses later writes to them.
    pub(crate) fn map_copy(&mut self, iova: u64, pages: Span<'_>) -> io::Result<()> {
        let copy = Pages::zeroed(pages.size())?;
        copy.span().copy_from(0, pages);
        self.unmap_copy(iova);
        // SAFETY: only `unmap_copy` drops the copy, and it unmaps all of it first.
        unsafe { self.map(iova, copy.span(), Access::Read) };
        self.copies.insert(iova, copy);
        Ok(())
    }

    /// Undoes [`Iommu::map_copy`], if that has mapped something at `iova`.
    pub(crate) fn unmap_copy(&mut self, iova: u64) {
        if let Some(copy) = self.copies.remove(&iova) {
            self.unmap(iova, copy.span().size() as u64);
        }
    }

    /// Unmaps whatever lies in a range, even part of a mapping.
    pub(crate) fn unmap(&mut self, iova: u64, len: u64) {
        self.invalidate();
        let start = iova - iova % PAGE as u64;
        let end =
            iova.saturating_add(len).checked_next_multiple_of(PAGE as u64).unwrap_or(u64::MAX);
        while let Some((_, &mapping)) = self.mappings.range(..end).next_back()
            && start < end
            && mapping.start + mapping.len > start
        {
            self.mappings.remove(&mapping.start);
            if mapping.start < start {
                self.mappings
                    .insert(mapping.start, Mapping { len: start - mapping.start, ..mapping });
            }
            if let cut = end - mapping.start
                && cut < mapping.len
            {
                let host = mapping.host + cut as usize;
                self.mappings
                    .insert(end, Mapping { start: end, len: mapping.len - cut, host, ..mapping });
            }
        }
    }

    pub(crate) fn mappings(&self) -> usize {
        self.mappings.len()
    }

    pub(crate) fn set_bus_master(&mut self, on: bool) {
        self.invalidate();
        self.bus_master = on;
    }

    /// Empties every [`Tlb`].
    pub(super) fn invalidate(&mut self) {
        self.generation += 1;
    }

    /// All of `len` bytes at `address`, if `tlb` holds them and they allow `access`.
    #[inline]
    pub(super) fn cached(
        &self,
        tlb: &Tlb,
        address: u64,
        len: usize,
        access: Access,
    ) -> Option<Span<'_>> {
        let (mapping, generation) = tlb.0.get();
        let offset = address.wrapping_sub(mapping.start);
        let hit = generation == self.generation
            && (access != Access::ReadWrite || mapping.writable)
            && offset.checked_add(len.max(1) as u64)? <= mapping.len;
        // SAFETY: the bytes lie in a mapping that `map`'s caller keeps mapped, so
        // they are not at null, and `unmap` cannot run while the span borrows `self`.
        hit.then(|| unsafe {
            let start = ptr::with_exposed_provenance_mut(mapping.host + offset as usize);
            Span::from_raw(NonNull::new_unchecked(start), len)
        })
    }

    /// Fills `tlb` with the part of `extent` that lies in one mapping with `address`. Gives as
    /// many of the `len` bytes there as that part has, which is at least one.
    pub(super) fn look_up(
        &self,
        tlb: &Tlb,
        extent: Extent,
        address: u64,
        len: usize,
        access: Access,
    ) -> Result<Span<'_>, AccessError> {
        if !self.bus_master {
            return Err(AccessError::NoBusMaster);
        }
        let into_extent = address - extent.start;
        let iova = extent.iova.wrapping_add(into_extent);
        let nearest = self.mappings.range(..=iova).next_back().map(|(_, mapping)| *mapping);
        let mapping = nearest.filter(|mapping| iova - mapping.start < mapping.len);
        let mapping = mapping.ok_or(AccessError::Unmapped(iova))?;
        let into_mapping = iova - mapping.start;
        let before = into_mapping.min(into_extent);
        let after = (mapping.len - into_mapping).min(extent.len - into_extent);
        let host = mapping.host + (into_mapping - before) as usize;
        let part = Mapping { start: address - before, len: before + after, host, ..mapping };
        tlb.0.set((part, self.generation));
        self.cached(tlb, address, len.min(after as usize), access)
            .ok_or(AccessError::ReadOnly(iova))
    }

    /// Like [`Iommu::look_up`], for exactly `len` bytes that do not cross a page.
    #[cold]
    pub(super) fn look_up_whole(
        &self,
        tlb: &Tlb,
        extent: Extent,
        address: u64,
        len: usize,
        access: Access,
    ) -> Result<Span<'_>, AccessError> {
        let span = self.look_up(tlb, extent, address, len, access)?;
        let end = extent.iova.wrapping_add(address - extent.start + span.size() as u64);
        if span.size() == len { Ok(span) } else { Err(AccessError::Unmapped(end)) }
    }

    /// Exactly `len` bytes at `iova`, which do not cross a page.
    pub(crate) fn span(
        &self,
        iova: u64,
        len: usize,
        access: Access,
    ) -> Result<Span<'_>, AccessError> {
        let extent = Extent { start: 0, len: len as u64, iova };
        self.look_up_whole(&Tlb::default(), extent, 0, len, access)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn unmapping_the_middle_leaves_both_ends_and_reaches_cached_users() {
        const ALL: Extent = Extent { start: 0, len: u64::MAX, iova: 0 };
        let pages = Pages::zeroed(3 * PAGE).unwrap();
        let (mut iommu, tlb) = (Iommu::default(), Tlb::default());
        // SAFETY: the pages outlive `iommu`.
        unsafe { iommu.map(0x10000, pages.span().part(0, 3 * PAGE), Access::Read) };
        let reach = |iommu: &Iommu, iova, access| {
            iommu.look_up(&tlb, ALL, iova, 1 << 20, access).map(Span::size)
        };
        assert_eq!(reach(&iommu, 0x11000, Access::Read), Err(AccessError::NoBusMaster));
        iommu.set_bus_master(true);
        assert_eq!(reach(&iommu, 0x11000, Access::Read), Ok(2 * PAGE));
        assert_eq!(reach(&iommu, 0x11000, Access::ReadWrite), Err(AccessError::ReadOnly(0x11000)));

        assert!(iommu.cached(&tlb, 0x11000, 8, Access::Read).is_some());
        iommu.unmap(0x11000, PAGE as u64);
        assert!(iommu.cached(&tlb, 0x11000, 8, Access::Read).is_none());
        assert_eq!(reach(&iommu, 0x11000, Access::Read), Err(AccessError::Unmapped(0x11000)));
        assert_eq!(reach(&iommu, 0x10ff0, Access::Read), Ok(16));
        let last = iommu.span(0x12000, 1, Access::Read).unwrap();
        assert_eq!(last.start(), pages.span().part(2 * PAGE, 1).start());
    }
}
