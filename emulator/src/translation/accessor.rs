//! Moving payload between a packet and host memory, through keys.

use std::cell::Cell;
use std::hint::cold_path;

use tagwire_hal::{Access, HandOff, Span};
use tagwire_ring::wqe::{DataSegment, Piece, Width};

use super::iommu::Tlb;
use super::{AccessError, Mkey, Right, Translation};

const PAGE_LACKS_RIGHT: &str = "has a page without the right";

/// One user of keys: a queue, in its protection domain.
#[derive(Debug)]
pub(crate) struct Accessor {
    domain: u32,
    /// It holds only addresses that the key in `checked` allows the right in `checked` for.
    tlb: Tlb,
    checked: Cell<(u32, Right)>,
    /// The address of the last local write.
    written: Cell<u64>,
    hand_off: HandOff,
}

impl Accessor {
    pub(crate) fn new(domain: u32) -> Self {
        let checked = Cell::new((0, Right::LocalRead));
        Self {
            domain,
            tlb: Tlb::default(),
            checked,
            written: Cell::new(0),
            hand_off: HandOff::default(),
        }
    }

    pub(crate) fn domain(&self) -> u32 {
        self.domain
    }

    /// The key, if it allows `right` on all of `len` bytes at `address`.
    pub(crate) fn check<'a>(
        &self,
        translation: &'a Translation,
        (key, right): (u32, Right),
        address: u64,
        len: u64,
    ) -> Result<&'a Mkey, AccessError> {
        let found = translation.keys().get(key >> 8).filter(|found| found.variant == key as u8);
        let found = found.ok_or(AccessError::Key(key, "does not exist"))?;
        let end = address.checked_sub(found.start).and_then(|offset| offset.checked_add(len));
        if found.is_free {
            Err(AccessError::Key(key, "is free"))
        } else if found.domain != self.domain {
            Err(AccessError::Key(key, "belongs to another protection domain"))
        } else if found.rights & right as u8 == 0 {
            Err(AccessError::Key(key, "lacks the right"))
        } else if end.is_none_or(|end| end > found.len) {
            Err(AccessError::Key(key, "does not cover the bytes"))
        } else {
            Ok(found)
        }
    }

    /// Copies between `wire` and the bytes at `address`, in the direction that `right` implies.
    #[inline(always)]
    pub(crate) fn copy(
        &self,
        translation: &Translation,
        (key, right): (u32, Right),
        address: u64,
        wire: Span<'_>,
    ) -> Result<(), AccessError> {
        translation.iommu().count_dma(wire.size());
        let cached = translation.iommu().cached(&self.tlb, address, wire.size(), right.access());
        let Some(memory) = cached.filter(|_| self.checked.get() == (key, right)) else {
            return self.copy_by_pages(translation, (key, right), address, wire);
        };
        self.transfer(memory, wire, right);
        if right == Right::LocalWrite {
            // Buffers mostly lie evenly apart, each on a page that the processor is slow to find.
            memory.prefetch(address.wrapping_sub(self.written.replace(address)) as usize, true);
        }
        Ok(())
    }

    #[cold]
    fn copy_by_pages(
        &self,
        translation: &Translation,
        (key, right): (u32, Right),
        address: u64,
        wire: Span<'_>,
    ) -> Result<(), AccessError> {
        let found = self.check(translation, (key, right), address, wire.size() as u64)?;
        let mut done = 0;
        while done < wire.size() {
            let (address, left) = (address + done as u64, wire.size() - done);
            let memory = self.find(translation, (found, key, right), address, left)?;
            self.transfer(memory, wire.part(done, memory.size()), right);
            done += memory.size();
        }
        Ok(())
    }

    /// Copies between two spans of one size, in the direction that `right` is for.
    #[inline(always)]
    fn transfer(&self, memory: Span<'_>, wire: Span<'_>, right: Right) {
        match right.access() {
            Access::Read | Access::ReadLive => self.hand_off.copy(memory, wire),
            Access::ReadWrite => memory.copy_from(0, wire),
        }
    }

    /// As many as lie in a row of the `len` bytes at `address`, which the key `found` covers.
    pub(super) fn find<'a>(
        &self,
        translation: &'a Translation,
        (found, key, right): (&Mkey, u32, Right),
        address: u64,
        len: usize,
    ) -> Result<Span<'a>, AccessError> {
        if found.is_indirect() {
            let entry = found.entry_at(address);
            let entry = entry.ok_or(AccessError::Key(key, "has no entry for the bytes"))?;
            let (key, right, address) = (entry.key.get(), right.local(), entry.address.get());
            let len = len.min(entry.len.get() as usize);
            return match self.check(translation, (key, right), address, len as u64)? {
                beneath if beneath.is_indirect() => Err(AccessError::Key(key, "is indirect too")),
                beneath => self.find(translation, (beneath, key, right), address, len),
            };
        }
        let extent = found.extent(address, right.access());
        let extent = extent.ok_or(AccessError::Key(key, PAGE_LACKS_RIGHT))?;
        let tlb = self.tlb_for((key, right));
        translation.iommu().look_up(tlb, extent, address, len, right.access())
    }

    /// Empties the TLB, for a look-up that `checked` allows.
    fn tlb_for(&self, checked: (u32, Right)) -> &Tlb {
        self.checked.set(checked);
        self.tlb.clear();
        &self.tlb
    }

    /// Replaces the aligned word at `address` with `change` of it, and gives the old one.
    pub(crate) fn update(
        &self,
        translation: &Translation,
        key: u32,
        address: u64,
        width: Width,
        change: impl FnOnce(u64) -> u64,
    ) -> Result<u64, AccessError> {
        let found = self.check(translation, (key, Right::Atomic), address, width.size() as u64)?;
        let word = self.find(translation, (found, key, Right::Atomic), address, width.size())?;
        if word.size() != width.size() || !word.start().addr().get().is_multiple_of(width.size()) {
            return Err(AccessError::Key(key, "does not have the word aligned and in one piece"));
        }
        // As on a card, a store of the host's own between these two is lost.
        let old = match width {
            Width::Four => u32::from_ne_bytes(word.load_be32(0).to_be_bytes()).into(),
            Width::Eight => word.load(0),
        };
        match (width, change(old)) {
            (_, new) if new == old => {}
            (Width::Four, new) => {
                word.store_be32(0, u32::from_be_bytes((new as u32).to_ne_bytes()))
            }
            (Width::Eight, new) => word.store(0, &new),
        }
        Ok(old)
    }

    /// Fills `wire` from the `pieces` of the work request that lies in `request`, `skip` bytes in.
    /// The pieces have that many bytes.
    #[inline(always)]
    pub(crate) fn gather(
        &self,
        translation: &Translation,
        (pieces, request): (&[Piece], Span<'_>),
        skip: u32,
        wire: Span<'_>,
    ) -> Result<(), AccessError> {
        match pieces {
            [piece] if wire.size() > 0 => self.read(translation, (piece, request), skip, wire),
            _ => {
                cold_path();
                self.gather_list(translation, pieces, request, Cursor { skip, wire })
            }
        }
    }

    #[inline(never)]
    fn gather_list(
        &self,
        translation: &Translation,
        pieces: &[Piece],
        request: Span<'_>,
        mut cursor: Cursor<'_>,
    ) -> Result<(), AccessError> {
        pieces.iter().try_for_each(|piece| match cursor.advance(piece.size()) {
            Some((skip, part)) => self.read(translation, (piece, request), skip, part),
            None => Ok(()),
        })
    }

    #[inline(always)]
    fn read(
        &self,
        translation: &Translation,
        (piece, request): (&Piece, Span<'_>),
        skip: u32,
        wire: Span<'_>,
    ) -> Result<(), AccessError> {
        match *piece {
            Piece::Inline { offset, .. } => {
                wire.copy_words_from(request.part(offset as usize + skip as usize, wire.size()));
                Ok(())
            }
            Piece::Pointer(it) => self.copy(
                translation,
                (it.key.get(), Right::LocalRead),
                at(it.address.get(), skip),
                wire,
            ),
        }
    }

    /// Empties `wire` into a scatter list, `skip` bytes in. The list is its `first` segment, and
    /// then those that `rest` gives for the numbers from 1, until [`DataSegment::END`].
    #[inline(always)]
    pub(crate) fn scatter(
        &self,
        translation: &Translation,
        first: DataSegment,
        rest: impl Fn(usize) -> Result<DataSegment, AccessError>,
        skip: u32,
        wire: Span<'_>,
    ) -> Result<(), AccessError> {
        // As numbers it stays in registers. A copy of its bytes would be loaded across the stores
        // that made it, and wait for all earlier ones.
        let (address, len, key) = (first.address.get(), first.len.get(), first.key.get());
        let fits = skip as usize + wire.size() <= len as usize;
        if fits && wire.size() > 0 && !first.is_end() {
            return self.copy(translation, (key, Right::LocalWrite), at(address, skip), wire);
        }
        cold_path();
        self.scatter_list(translation, (address, len, key), rest, Cursor { skip, wire })
    }

    #[inline(never)]
    fn scatter_list(
        &self,
        translation: &Translation,
        (address, len, key): (u64, u32, u32),
        rest: impl Fn(usize) -> Result<DataSegment, AccessError>,
        mut cursor: Cursor<'_>,
    ) -> Result<(), AccessError> {
        let first = DataSegment::new(address, len, key);
        let mut segments = std::iter::once(Ok(first)).chain((1..).map(rest));
        while cursor.wire.size() > 0 {
            let segment = segments.next().transpose()?.filter(|segment| !segment.is_end());
            let segment = segment.ok_or(AccessError::TooShort)?;
            if let Some((skip, part)) = cursor.advance(segment.effective_len()) {
                let key = (segment.key.get(), Right::LocalWrite);
                self.copy(translation, key, at(segment.address.get(), skip), part)?;
            }
        }
        Ok(())
    }
}

/// The address that lies `skip` bytes into the segment at `address`.
#[inline]
fn at(address: u64, skip: u32) -> u64 {
    address.saturating_add(skip.into())
}

/// Lines a packet's payload up with the pieces of its message.
struct Cursor<'a> {
    skip: u32,
    wire: Span<'a>,
}

impl<'a> Cursor<'a> {
    /// Passes a piece of `size` bytes. Gives the part of the payload that lies
    /// in it, if any, and how far into the piece that is.
    #[inline]
    fn advance(&mut self, size: u32) -> Option<(u32, Span<'a>)> {
        let skip = self.skip;
        self.skip = skip.saturating_sub(size);
        let len = (size.saturating_sub(skip) as usize).min(self.wire.size());
        let part = self.wire.part(0, len);
        self.wire = self.wire.part(len, self.wire.size() - len);
        (len > 0).then_some((skip, part))
    }
}

#[cfg(test)]
#[allow(unsafe_code)]
mod tests {
    use tagwire_hal::Pages;
    use tagwire_ring::PAGE;
    use tagwire_ring::codes::{key_mask, page_right};
    use tagwire_ring::wqe::KeyChange;

    use super::*;
    use crate::translation::{Layout, PageTable};

    const IOVA: u64 = 0x10000;
    const START: u64 = IOVA + 0x100;

    #[test]
    fn a_cached_translation_allows_only_what_its_key_and_its_mapping_still_do() {
        type Change = fn(&mut Translation, u32);
        let changes: [Change; 4] = [
            |translation, key| drop(translation.remove_key(key >> 8)),
            |translation, key| {
                let change = KeyChange { key, mask: key_mask::LW, ..KeyChange::default() };
                translation.change_key(change, std::iter::empty()).unwrap()
            },
            |translation, _| translation.iommu_mut().unmap(IOVA, PAGE as u64),
            |translation, _| translation.iommu_mut().set_bus_master(false),
        ];
        for (change, paged) in changes.into_iter().flat_map(|it| [(it, false), (it, true)]) {
            let [pages, wire] = [(); 2].map(|()| Pages::zeroed(PAGE).unwrap());
            let mut translation = Translation::default();
            let iommu = translation.iommu_mut();
            // SAFETY: the pages outlive every use of `translation`.
            unsafe { iommu.map(IOVA, pages.span().part(0, PAGE), Access::ReadWrite) };
            iommu.set_bus_master(true);
            let key = translation.insert_key(Mkey {
                variant: 0,
                domain: 1,
                rights: Right::LocalWrite as u8,
                changeable: true,
                start: START,
                len: 100,
                is_free: false,
                layout: match vec![IOVA | page_right::WRITE] {
                    entries if paged => Layout::Paged(PageTable { shift: 12, entries }),
                    _ => Layout::Physical,
                },
            }) << 8;
            let (accessor, write) = (Accessor::new(1), (key, Right::LocalWrite));
            let allows = |translation: &Translation, checked, address, len| {
                accessor.copy(translation, checked, address, wire.span().part(0, len)).is_ok()
            };
            let now = &translation;
            assert!(allows(now, write, START + 50, 50) && allows(now, write, START, 100));
            assert!(!allows(now, write, START, 101) && !allows(now, write, START - 1, 1));
            assert!(!allows(now, (key + 1, Right::LocalWrite), START, 1));
            assert!(!allows(now, (key, Right::RemoteWrite), START, 1));
            change(&mut translation, key);
            assert!(!allows(&translation, write, START, 1));
        }
    }
}
