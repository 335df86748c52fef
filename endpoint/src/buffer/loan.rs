//! A buffer while an operation has it.

#![allow(unsafe_code)]

use std::sync::Arc;
use std::time::Duration;

use tagwire_hal::{Access, Device, Mapping};
use tagwire_ring::wqe::DataSegment;

use super::cache::Found;
use super::{Buffer, MappingCache, Registration};
use crate::backend::{Backend, Nic};

/// Why a buffer is mapped.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    /// It goes to our NIC's tag list, before the length of its message is known.
    Listing,
    /// Our NIC will write it.
    Landing,
    /// Our NIC will read it, for a WRITE of ours or a READ of a peer's.
    Source,
}

/// The bytes of a work request, after its header.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Body<'a> {
    /// Few enough to lie in the request itself.
    Inline(&'a [u8]),
    /// The NIC reaches them where they are.
    Registered(DataSegment),
    /// They are copied to a bounce buffer.
    Unregistered(&'a [u8]),
    /// The NIC is to read this many into a bounce buffer.
    Bounced(usize),
}

/// An unregistered buffer's pages, mapped for an operation.
struct Pin {
    _mapping: Arc<Mapping<Backend>>,
    iova: u64,
    about: Unpinned,
}

/// What is known of a [`Pin`] that has ended.
#[derive(Clone, Copy)]
pub(crate) struct Unpinned {
    pub(crate) purpose: Purpose,
    pub(crate) len: usize,
    /// Whether the mapping outlasts it.
    pub(crate) is_cached: bool,
    /// How long mapping took, unless the cache had it already.
    pub(crate) took: Option<Duration>,
}

/// A buffer for as long as an operation has it.
#[derive(Default)]
pub(crate) struct Loan {
    // Fields drop in order: the NIC loses the pages before they can be freed.
    pin: Option<Box<Pin>>,
    pub(crate) buffer: Buffer,
}

impl Loan {
    /// Takes `buffer`, and leaves it empty. Any earlier loan has ended.
    #[inline]
    pub(crate) fn begin(&mut self, buffer: &mut Buffer) {
        std::mem::forget(std::mem::replace(&mut self.buffer, buffer.take()));
    }

    /// Takes a mapping of the first `len` bytes from `cache`, and says whether that had or made
    /// one. The buffer is not vectored.
    pub(crate) fn pin_from(&mut self, cache: &MappingCache, purpose: Purpose, len: usize) -> bool {
        let (start, len) = (self.buffer.start, len.min(self.buffer.len));
        // SAFETY: as in `pin`.
        let Some(Found { mapping, iova, took }) = (unsafe { cache.get(start, len) }) else {
            return false;
        };
        let about = Unpinned { purpose, len, is_cached: true, took };
        self.pin = Some(Box::new(Pin { _mapping: mapping, iova, about }));
        true
    }

    /// Maps them for this operation alone.
    pub(crate) fn pin(
        &mut self,
        nic: &Arc<Nic>,
        purpose: Purpose,
        len: usize,
    ) -> Result<(), tagwire_driver::Error> {
        debug_assert!(purpose == Purpose::Source || !self.buffer.is_read_only());
        let (start, len, began) = (self.buffer.start, len.min(self.buffer.len), nic.device().now());
        let access = match purpose {
            Purpose::Listing | Purpose::Landing => Access::ReadWrite,
            Purpose::Source => Access::Read,
        };
        // SAFETY: the loan owns the bytes and lets go of the mapping first. Only
        // writable buffers are landed in, and the NIC is given exact lengths.
        let mapping = unsafe { Mapping::new(nic.device(), start, len, access) }?;
        let (iova, took) = (mapping.iova(), Some(nic.device().now() - began));
        let about = Unpinned { purpose, len, is_cached: false, took };
        self.pin = Some(Box::new(Pin { _mapping: Arc::new(mapping), iova, about }));
        Ok(())
    }

    /// Where `nic` finds the buffer, if it is registered or pinned.
    #[inline]
    pub(crate) fn registration(&self, nic: &Arc<Nic>) -> Option<Registration> {
        let Some(pin) = &self.pin else { return self.buffer.registration(nic) };
        Some(Registration { iova: pin.iova })
    }

    #[inline]
    pub(crate) fn is_pinned(&self) -> bool {
        self.pin.is_some()
    }

    /// Lets go of its mapping. The device's `clock` adds any time that unmapping takes.
    pub(crate) fn unpin(&mut self, clock: impl Fn() -> Duration) -> Option<Unpinned> {
        let pin = self.pin.take()?;
        let about = pin.about;
        let began = (!about.is_cached).then(&clock);
        drop(pin);
        let unmapping = began.map_or(Duration::ZERO, |began| clock() - began);
        Some(Unpinned { took: about.took.map(|took| took + unmapping), ..about })
    }

    /// The buffer, for the caller to take, once it is unpinned.
    #[inline]
    pub(crate) fn end(&mut self) -> &mut Buffer {
        assert!(!self.is_pinned(), "the NIC can still reach the buffer");
        &mut self.buffer
    }
}
