//! An eventfd to sleep on.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};

/// A flag that any thread, or the kernel, raises and one thread waits for.
#[derive(Debug)]
pub struct Signal(OwnedFd);

impl Signal {
    /// A lowered flag.
    pub fn new() -> io::Result<Self> {
        Ok(Self(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?))
    }

    /// Raises the flag.
    pub fn raise(&self) {
        // The only failure is a full counter, and then the flag is up already.
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }

    /// Lowers the flag.
    pub fn lower(&self) {
        // The only failure is an empty counter, and then the flag is down already.
        let _ = rustix::io::read(&self.0, &mut [0; 8]);
    }

    /// Sleeps until the flag is up, one of the `others` is readable, or `timeout` passes,
    /// and lowers the flag. Says which of them are readable.
    pub fn wait(&self, others: [Option<BorrowedFd<'_>>; 2], timeout: Duration) -> [bool; 2] {
        let mut watched = [None, others[0], others[1]]
            .map(|fd| PollFd::from_borrowed_fd(fd.unwrap_or(self.0.as_fd()), PollFlags::IN));
        // An interrupted wait is an early return, which every caller allows for.
        let _ = poll(&mut watched, Timespec::try_from(timeout).ok().as_ref());
        if !watched[0].revents().is_empty() {
            self.lower();
        }
        [0, 1].map(|index| others[index].is_some() && !watched[1 + index].revents().is_empty())
    }
}

impl From<OwnedFd> for Signal {
    fn from(eventfd: OwnedFd) -> Self {
        Self(eventfd)
    }
}

impl AsFd for Signal {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
