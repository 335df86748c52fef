//! Owned DMA mappings.

#![allow(unsafe_code)]

use std::ptr::NonNull;
use std::sync::Arc;

use crate::{Access, Device, Error, Pages, Span};

/// Somebody else's memory, which a device can reach until this is dropped.
#[derive(Debug)]
pub struct Mapping<D: Device> {
    device: Arc<D>,
    first_page: u64,
    pages_len: usize,
    offset: usize,
}

impl<D: Device> Mapping<D> {
    /// Maps the pages that hold `len` bytes at `start`.
    ///
    /// # Safety
    /// The bytes are allocated, and allow `access`, now and whenever the device has an address in
    /// them. It is never pointed at the rest of their pages, and no reference covers them while it
    /// may write them.
    pub unsafe fn new(
        device: &Arc<D>,
        start: NonNull<u8>,
        len: usize,
        access: Access,
    ) -> Result<Self, Error> {
        let page = rustix::param::page_size();
        let offset = start.addr().get() % page;
        let pages_len = (offset + len).next_multiple_of(page);
        let first = NonNull::new(start.as_ptr().wrapping_sub(offset)).unwrap_or(start);
        // SAFETY: a page is mapped if a byte of it is; the caller promises the rest.
        let first_page = unsafe { device.map(first, pages_len, access) }?;
        Ok(Self { device: Arc::clone(device), first_page, pages_len, offset })
    }

    /// Where the device finds the first byte.
    #[inline]
    pub fn iova(&self) -> u64 {
        self.first_page + self.offset as u64
    }
}

impl<D: Device> Drop for Mapping<D> {
    fn drop(&mut self) {
        self.device.unmap(self.first_page, self.pages_len);
    }
}

/// Zeroed pages that the host and a device share.
#[derive(Debug)]
pub struct DmaBuffer<D: Device> {
    // Fields drop in order: the device loses the pages before they are freed.
    mapping: Mapping<D>,
    pages: Pages,
}

impl<D: Device> DmaBuffer<D> {
    /// At least `len` bytes.
    pub fn new(device: &Arc<D>, len: usize) -> Result<Self, Error> {
        Self::of(device, Pages::zeroed(len))
    }

    /// The same, for a user's data: a forked child gets a copy.
    pub fn inheritable(device: &Arc<D>, len: usize) -> Result<Self, Error> {
        Self::of(device, Pages::zeroed(len).and_then(Pages::inheritable))
    }

    fn of(device: &Arc<D>, pages: std::io::Result<Pages>) -> Result<Self, Error> {
        let pages = pages.map_err(Error::system("allocate DMA memory"))?;
        let span = pages.span();
        // SAFETY: the pages outlive the mapping and are reached only through spans.
        let mapping =
            unsafe { Mapping::new(device, span.start(), span.size(), Access::ReadWrite) }?;
        Ok(Self { mapping, pages })
    }

    /// Where the device finds the first byte.
    #[inline]
    pub fn iova(&self) -> u64 {
        self.mapping.iova()
    }

    /// The host's window on the pages.
    #[inline]
    pub fn span(&self) -> Span<'_> {
        self.pages.span()
    }
}
