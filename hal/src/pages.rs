//! Pages that this process maps, and shares with a device or another process.

#![allow(unsafe_code)]

use std::ffi::c_void;
use std::io;
use std::os::fd::AsFd;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use crate::fork::without_forks;
use crate::{Access, Process, Span};

/// Whole pages, mapped into this process until they are dropped.
///
/// A forked child does not have them. It would keep a BAR or a link alive, and on older kernels
/// part its parent from the pages that a device writes.
#[derive(Debug)]
pub struct Pages {
    process: Process,
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: the mapping belongs to no thread, and is reached only through spans.
unsafe impl Send for Pages {}
// SAFETY: spans make no references, and are meant for memory that others change.
unsafe impl Sync for Pages {}

impl Pages {
    /// At least `len` bytes of zeros, and at least one page.
    pub fn zeroed(len: usize) -> io::Result<Self> {
        let len = len.max(1).checked_next_multiple_of(rustix::param::page_size());
        let len = len.ok_or(io::ErrorKind::OutOfMemory)?;
        let rights = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel chooses a free address.
        Self::map(len, || unsafe {
            mm::mmap_anonymous(ptr::null_mut(), len, rights, MapFlags::PRIVATE)
        })
    }

    /// `len` bytes of `file` from `offset`, shared with all who map it.
    ///
    /// The process gets a signal if it touches a page that the file has lost,
    /// or writes without [`Access::ReadWrite`].
    pub fn shared(file: impl AsFd, offset: u64, len: usize, access: Access) -> io::Result<Self> {
        let mut rights = ProtFlags::READ;
        rights.set(ProtFlags::WRITE, access == Access::ReadWrite);
        // SAFETY: the kernel chooses a free address.
        Self::map(len, || unsafe {
            mm::mmap(ptr::null_mut(), len, rights, MapFlags::SHARED, file, offset)
        })
    }

    fn map(len: usize, mmap: impl FnOnce() -> rustix::io::Result<*mut c_void>) -> io::Result<Self> {
        let process = Process::current();
        without_forks(|| {
            let start = NonNull::new(mmap()?.cast()).ok_or(io::ErrorKind::AddrNotAvailable)?;
            let pages = Self { process, start, len };
            pages.advise(Advice::LinuxDontFork).map(|()| pages)
        })
    }

    /// The same pages, of which a forked child gets a copy, as of any memory of the user's.
    pub fn inheritable(self) -> io::Result<Self> {
        self.advise(Advice::LinuxDoFork).map(|()| self)
    }

    fn advise(&self, on_forks: Advice) -> io::Result<()> {
        // SAFETY: this is our own mapping, and advice about forks changes none of its bytes.
        Ok(unsafe { mm::madvise(self.start.as_ptr().cast(), self.len, on_forks) }?)
    }

    /// A window on all the pages.
    #[inline]
    pub fn span(&self) -> Span<'_> {
        // SAFETY: the pages stay mapped while they are borrowed, and `mmap`
        // gives whole pages. Saying so spares callers their checks of alignment.
        unsafe {
            std::hint::assert_unchecked(self.start.addr().get().is_multiple_of(64));
            Span::from_raw(self.start, self.len)
        }
    }
}

/// The first `LEN` bytes of pages that have several owners. With its start at hand and its
/// size a constant, the checks on offsets within it fold away.
#[derive(Clone, Debug)]
pub struct Window<const LEN: usize> {
    start: NonNull<u8>,
    _pages: Arc<Pages>,
}

// SAFETY: as for the pages.
unsafe impl<const LEN: usize> Send for Window<LEN> {}

impl<const LEN: usize> Window<LEN> {
    /// # Panics
    /// If `pages` are shorter.
    pub fn new(pages: Pages) -> Self {
        Self { start: pages.span().part(0, LEN).start(), _pages: Arc::new(pages) }
    }

    /// All of it.
    #[inline]
    pub fn span(&self) -> Span<'_> {
        // SAFETY: as for `Pages::span`, and `new` has checked the length.
        unsafe {
            std::hint::assert_unchecked(self.start.addr().get().is_multiple_of(64));
            Span::from_raw(self.start, LEN)
        }
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // In a forked child, something else may have come to lie at this address.
        if !self.process.is_current() {
            return;
        }
        // SAFETY: this is our own mapping, and no span outlives it.
        if let Err(error) = unsafe { mm::munmap(self.start.as_ptr().cast(), self.len) } {
            crate::error!("could not free {} bytes: {error}", self.len);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_forked_child_has_only_inheritable_pages() {
        let pages = [Pages::zeroed(1).unwrap(), Pages::zeroed(1).unwrap().inheritable().unwrap()];
        let is_mapped = |pages: &Pages| pages.advise(Advice::Normal).is_ok();
        assert!(crate::fork::holds_in_child(|| pages.each_ref().map(is_mapped) == [false, true]));
    }
}
