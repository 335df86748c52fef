//! The IOMMU: the only way from the model to host memory.

#![allow(unsafe_code)]

use std::cell::Cell;
use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::ptr::{self, NonNull};

use tagwire_hal::{Access, Pages, Span};
use tagwire_ring::PAGE;

/// Why the NIC could not reach some memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Fault {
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
struct Region {
    iova: u64,
    len: u64,
    /// An exposed address in this process.
    host: usize,
    writable: bool,
}

/// The last region that one user of memory reached, and the table's generation then.
#[derive(Clone, Debug, Default)]
pub(crate) struct Tlb(Cell<(Region, u64)>);

/// Writable memory that one user has been allowed, until the table's generation changes.
#[derive(Clone, Debug, Default)]
pub(crate) struct Grant(Cell<(Region, u64)>);

#[derive(Debug, Default)]
pub(crate) struct Memory {
    regions: BTreeMap<u64, Region>,
    /// What stands in for the host's pages at some IOVAs.
    copies: BTreeMap<u64, Pages>,
    /// Changes whenever a cached region may have become wrong.
    generation: u64,
    bus_master: bool,
}

impl Memory {
    /// Maps `pages` at `iova`, in place of whatever was there. Partial pages are ignored.
    ///
    /// # Safety
    /// The pages stay mapped in this process, with `access`, until they are unmapped here.
    pub(crate) unsafe fn map(&mut self, iova: u64, pages: Span<'_>, access: Access) {
        let (host, len) = (pages.start().as_ptr().expose_provenance(), pages.size() as u64);
        let whole = (iova | len | host as u64).is_multiple_of(PAGE as u64);
        if whole && len > 0 && iova.checked_add(len).is_some() {
            self.unmap(iova, len);
            self.regions
                .insert(iova, Region { iova, len, host, writable: access == Access::ReadWrite });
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

    /// Undoes [`Memory::map_copy`], if that has mapped something at `iova`.
    pub(crate) fn unmap_copy(&mut self, iova: u64) {
        if let Some(copy) = self.copies.remove(&iova) {
            self.unmap(iova, copy.span().size() as u64);
        }
    }

    /// Unmaps whatever lies in a range, even part of a mapping.
    pub(crate) fn unmap(&mut self, iova: u64, len: u64) {
        self.generation += 1;
        let start = iova - iova % PAGE as u64;
        let end =
            iova.saturating_add(len).checked_next_multiple_of(PAGE as u64).unwrap_or(u64::MAX);
        while let Some((_, &region)) = self.regions.range(..end).next_back()
            && start < end
            && region.iova + region.len > start
        {
            self.regions.remove(&region.iova);
            if region.iova < start {
                self.regions.insert(region.iova, Region { len: start - region.iova, ..region });
            }
            if let cut = end - region.iova
                && cut < region.len
            {
                let host = region.host + cut as usize;
                self.regions
                    .insert(end, Region { iova: end, len: region.len - cut, host, ..region });
            }
        }
    }

    pub(crate) fn mappings(&self) -> usize {
        self.regions.len()
    }

    pub(crate) fn set_bus_master(&mut self, on: bool) {
        self.generation += 1;
        self.bus_master = on;
    }

    /// As much of `len` bytes at `iova` as is contiguous, and at least one byte.
    #[cold]
    pub(crate) fn window(
        &self,
        tlb: &Tlb,
        iova: u64,
        len: usize,
        access: Access,
    ) -> Result<Span<'_>, Fault> {
        if !self.bus_master {
            return Err(Fault::NoBusMaster);
        }
        let nearest = self.regions.range(..=iova).next_back().map(|(_, region)| *region);
        let region = nearest.filter(|region| iova - region.iova < region.len);
        let region = region.ok_or(Fault::Unmapped(iova))?;
        tlb.0.set((region, self.generation));
        let len = len.min((region.len - (iova - region.iova)) as usize);
        self.cached(tlb, iova, len, access).ok_or(Fault::ReadOnly(iova))
    }

    /// All of `len` bytes, if they lie in the region that `tlb` holds and it allows `access`.
    #[inline(always)]
    pub(crate) fn cached(
        &self,
        tlb: &Tlb,
        iova: u64,
        len: usize,
        access: Access,
    ) -> Option<Span<'_>> {
        let (region, generation) = tlb.0.get();
        let offset = iova.wrapping_sub(region.iova);
        let hit = generation == self.generation
            && (access != Access::ReadWrite || region.writable)
            && offset < region.len
            && len as u64 <= region.len - offset;
        // SAFETY: the bytes lie in a region that `map`'s caller keeps mapped, so
        // they are not at null, and `unmap` cannot run while the span borrows `self`.
        hit.then(|| unsafe {
            let start = ptr::with_exposed_provenance_mut(region.host + offset as usize);
            Span::from_raw(NonNull::new_unchecked(start), len)
        })
    }

    /// Ends every grant.
    pub(crate) fn revoke_grants(&mut self) {
        self.generation += 1;
    }

    /// Grants as much of `range` as lies in the region of `iova`, if that is writable.
    /// Says where that begins.
    #[cold]
    pub(crate) fn grant(&self, grant: &Grant, range: Range<u64>, iova: u64) -> Option<u64> {
        let tlb = Tlb::default();
        self.window(&tlb, iova, 1, Access::ReadWrite).ok().filter(|_| range.contains(&iova))?;
        let (whole, generation) = tlb.0.get();
        let (iova, end) = (range.start.max(whole.iova), range.end.min(whole.iova + whole.len));
        let host = whole.host + (iova - whole.iova) as usize;
        grant.0.set((Region { iova, len: end - iova, host, writable: true }, generation));
        Some(iova)
    }

    /// All of `len` bytes, at least one, if they lie `offset` into what is granted.
    #[inline(always)]
    pub(crate) fn granted(&self, grant: &Grant, offset: u64, len: usize) -> Option<Span<'_>> {
        let (region, generation) = grant.0.get();
        let fits = len > 0 && offset.checked_add(len as u64)? <= region.len;
        // SAFETY: as for `cached`.
        (fits && generation == self.generation).then(|| unsafe {
            let start = ptr::with_exposed_provenance_mut(region.host + offset as usize);
            Span::from_raw(NonNull::new_unchecked(start), len)
        })
    }

    /// Exactly `len` bytes, which do not cross a page.
    #[inline(always)]
    pub(crate) fn exact(
        &self,
        tlb: &Tlb,
        iova: u64,
        len: usize,
        access: Access,
    ) -> Result<Span<'_>, Fault> {
        if let Some(span) = self.cached(tlb, iova, len, access) {
            return Ok(span);
        }
        match self.window(tlb, iova, len, access)? {
            span if span.size() == len => Ok(span.part(0, len)),
            span => Err(Fault::Unmapped(iova + span.size() as u64)),
        }
    }
}

#[cfg(test)]
mod tests {
    use tagwire_hal::Pages;

    use super::*;

    #[test]
    fn unmapping_the_middle_leaves_both_ends_and_reaches_cached_users() {
        let pages = Pages::zeroed(3 * PAGE).unwrap();
        let (mut memory, tlb) = (Memory::default(), Tlb::default());
        // SAFETY: the pages outlive `memory`.
        unsafe { memory.map(0x10000, pages.span().part(0, 3 * PAGE), Access::Read) };
        let reach = |memory: &Memory, iova, access| {
            memory.window(&tlb, iova, 1 << 20, access).map(Span::size)
        };
        assert_eq!(reach(&memory, 0x11000, Access::Read), Err(Fault::NoBusMaster));
        memory.set_bus_master(true);
        assert_eq!(reach(&memory, 0x11000, Access::Read), Ok(2 * PAGE));
        assert_eq!(reach(&memory, 0x11000, Access::ReadWrite), Err(Fault::ReadOnly(0x11000)));

        assert!(memory.cached(&tlb, 0x11000, 8, Access::Read).is_some());
        memory.unmap(0x11000, PAGE as u64);
        assert!(memory.cached(&tlb, 0x11000, 8, Access::Read).is_none());
        assert_eq!(reach(&memory, 0x11000, Access::Read), Err(Fault::Unmapped(0x11000)));
        assert_eq!(reach(&memory, 0x10ff0, Access::Read), Ok(16));
        let last = memory.window(&tlb, 0x12000, 1, Access::Read).unwrap();
        assert_eq!(last.start(), pages.span().part(2 * PAGE, 1).start());
    }
}
