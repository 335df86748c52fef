//! DMA memory that is laid out as a ring, so that no access needs a check of bounds.

#![allow(unsafe_code)]

use std::ptr::NonNull;
use std::sync::Arc;

use crate::{Device, DmaBuffer, Error, Span};

/// A doorbell record has a cache line to itself.
const RECORD: usize = 64;

/// A power of two of entries of `ENTRY` bytes, followed by a doorbell record.
#[derive(Debug)]
pub struct DmaRing<D: Device, const ENTRY: usize> {
    first: NonNull<[u8; ENTRY]>,
    record: NonNull<u8>,
    mask: u32,
    memory: DmaBuffer<D>,
}

// SAFETY: the pointers lead into `memory`, which any thread may use.
unsafe impl<D: Device, const ENTRY: usize> Send for DmaRing<D, ENTRY> {}
// SAFETY: as for `Send`.
unsafe impl<D: Device, const ENTRY: usize> Sync for DmaRing<D, ENTRY> {}

impl<D: Device, const ENTRY: usize> DmaRing<D, ENTRY> {
    /// A ring of `entries`, which is a power of two or 0, after `before` bytes for other uses.
    pub fn new(device: &Arc<D>, before: usize, entries: u32) -> Result<Self, Error> {
        const { assert!(ENTRY.is_multiple_of(8)) };
        let has_an_entry = entries.is_power_of_two() || (entries == 0 && ENTRY <= RECORD);
        assert!(before.is_multiple_of(ENTRY) && has_an_entry, "no ring has that shape");
        let len = entries as usize * ENTRY;
        let memory = DmaBuffer::new(device, before + len + RECORD)?;
        let first = memory.span().part(before, len + RECORD).start().cast();
        let record = memory.span().part(before + len, RECORD).start();
        Ok(Self { first, record, mask: entries.saturating_sub(1), memory })
    }

    /// The entry that `counter` stands for, in whichever lap.
    #[inline]
    pub fn entry(&self, counter: u32) -> Span<'_> {
        // SAFETY: the mask keeps to the entries, or if there are none to the record.
        unsafe { self.span(self.first.add((counter & self.mask) as usize).cast(), ENTRY) }
    }

    /// The doorbell record.
    #[inline]
    pub fn record(&self) -> Span<'_> {
        // SAFETY: `new` has found it within the memory.
        unsafe { self.span(self.record, RECORD) }
    }

    /// # Safety
    /// The bytes lie within the memory, and begin a multiple of 8 from its start.
    #[inline]
    unsafe fn span(&self, start: NonNull<u8>, len: usize) -> Span<'_> {
        // SAFETY: the memory begins on a page, and stays mapped while `self` is borrowed.
        unsafe {
            std::hint::assert_unchecked(start.addr().get().is_multiple_of(8));
            Span::from_raw(start, len)
        }
    }

    /// All of it, from the bytes before the ring on.
    pub fn memory(&self) -> &DmaBuffer<D> {
        &self.memory
    }

    /// How many bytes come before the record.
    pub fn size(&self) -> usize {
        self.record.addr().get() - self.memory.span().start().addr().get()
    }

    /// Where the device finds the record.
    pub fn record_iova(&self) -> u64 {
        self.memory.iova() + self.size() as u64
    }
}
