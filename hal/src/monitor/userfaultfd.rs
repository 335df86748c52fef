//! A userfaultfd that reports changes to the address space, and never a fault.
//!
//! Areas are registered for write protection, and no page is ever protected.

#![allow(unsafe_code)]

use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use linux_raw_sys::{general as abi, ioctl};
use zerocopy::IntoBytes;

use crate::CloseOnFork;

/// Linux 5.18 added the last of these, which stands for fixes that have no bit. Before 5.15, the
/// kernel lost count of changes that overlap in time.
const FEATURES: u32 = abi::UFFD_FEATURE_EVENT_UNMAP
    | abi::UFFD_FEATURE_EVENT_REMAP
    | abi::UFFD_FEATURE_EVENT_REMOVE
    | abi::UFFD_FEATURE_PAGEFAULT_FLAG_WP
    | abi::UFFD_FEATURE_EXACT_ADDRESS;

/// What the kernel says of some pages at one moment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Standing {
    /// They lie in one registered area, and every event so far has been read.
    Settled,
    Unregistered,
    /// Some change is under way, whose event has not been read.
    Unknown,
}

pub(super) struct Userfaultfd(CloseOnFork);

fn range_of(pages: &Range<usize>) -> abi::uffdio_range {
    abi::uffdio_range { start: pages.start as u64, len: pages.len() as u64 }
}

impl Userfaultfd {
    pub(super) fn open() -> io::Result<Self> {
        // With the last flag, the call needs no privilege.
        let flags = libc::O_CLOEXEC | libc::O_NONBLOCK | abi::UFFD_USER_MODE_ONLY as i32;
        // SAFETY: the call takes only flags, and gives a descriptor that nothing else owns.
        let this = Self(CloseOnFork::open(|| unsafe {
            match libc::syscall(libc::SYS_userfaultfd, flags) {
                ..0 => Err(io::Error::last_os_error()),
                number => Ok(OwnedFd::from_raw_fd(number as i32)),
            }
        })?);
        let api =
            abi::uffdio_api { api: abi::UFFD_API.into(), features: FEATURES.into(), ioctls: 0 };
        // SAFETY: that is the request's argument.
        unsafe { this.request(ioctl::UFFDIO_API, api) }.map(|()| this)
    }

    /// # Safety
    /// `argument` is of the request's type, and the request changes no byte of the process.
    unsafe fn request<T>(&self, request: u32, mut argument: T) -> io::Result<()> {
        // SAFETY: as the caller promises.
        match unsafe { libc::ioctl(self.as_fd().as_raw_fd(), request as _, &raw mut argument) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }

    /// It fails for pages that another userfaultfd has, and does nothing to those that this one has.
    pub(super) fn register(&self, pages: &Range<usize>) -> io::Result<()> {
        let (range, mode) = (range_of(pages), abi::UFFDIO_REGISTER_MODE_WP.into());
        let argument = abi::uffdio_register { range, mode, ioctls: 0 };
        // SAFETY: that is the request's argument.
        unsafe { self.request(ioctl::UFFDIO_REGISTER, argument) }
    }

    pub(super) fn unregister(&self, pages: &Range<usize>) -> io::Result<()> {
        // SAFETY: that is the request's argument.
        unsafe { self.request(ioctl::UFFDIO_UNREGISTER, range_of(pages)) }
    }

    /// Asks about anonymous `pages`, by a request that such pages never grant.
    ///
    /// The kernel counts a change from before it frees the addresses until its event has been read,
    /// and looks at that count and at the area before it finds the request invalid. A look for
    /// waiting events would not do: an event is queued only after the addresses are free.
    pub(super) fn standing(&self, pages: &Range<usize>) -> Standing {
        let argument = abi::uffdio_continue { range: range_of(pages), mode: 0, mapped: 0 };
        // SAFETY: that is the request's argument. At most, it maps pages that a file has already.
        let outcome = unsafe { self.request(ioctl::UFFDIO_CONTINUE, argument) };
        match outcome.map_err(|error| error.raw_os_error()) {
            Err(Some(libc::EINVAL)) => Standing::Settled,
            Err(Some(libc::ENOENT)) => Standing::Unregistered,
            _ => Standing::Unknown,
        }
    }

    /// The addresses of the next event, if one waits. The thread that caused it then goes on.
    pub(super) fn read(&self) -> Option<Range<usize>> {
        let mut message = [0u64; size_of::<abi::uffd_msg>() / 8];
        let len = rustix::io::read(self, message.as_mut_bytes()).ok()?;
        let [_, first, second, third] = message.map(|word| word as usize);
        match u32::from(message.as_bytes()[0]) {
            _ if len < size_of_val(&message) => None,
            abi::UFFD_EVENT_REMAP => Some(first..first.saturating_add(third)),
            _ => Some(first..second),
        }
    }

    /// Closes it, and keeps its number taken by a copy of `other`, for a thread that still reads.
    pub(super) fn replace_with(&self, other: BorrowedFd<'_>) {
        // SAFETY: both descriptors are open, and the one that changes is this value's own.
        unsafe { libc::dup3(other.as_raw_fd(), self.as_fd().as_raw_fd(), libc::O_CLOEXEC) };
    }
}

impl AsFd for Userfaultfd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
