//! The file descriptor that `FI_GETWAIT` gives.

use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::sync::Mutex;

use rustix::event::epoll;
use tagwire::plumbing::Signal;

use crate::boundary::lock;

/// It is readable while it is set, or while one that it includes is readable.
pub struct Descriptor {
    epoll: OwnedFd,
    own: Signal,
    is_set: Mutex<bool>,
}

impl Descriptor {
    pub fn new() -> std::io::Result<Self> {
        let this = Self {
            epoll: epoll::create(epoll::CreateFlags::CLOEXEC)?,
            own: Signal::new()?,
            is_set: false.into(),
        };
        this.include(&this.own)?;
        Ok(this)
    }

    pub fn number(&self) -> RawFd {
        self.epoll.as_raw_fd()
    }

    #[inline(never)]
    pub fn set(&self, readable: bool) {
        let mut is_set = lock(&self.is_set);
        match (std::mem::replace(&mut *is_set, readable), readable) {
            (false, true) => self.own.raise(),
            (true, false) => self.own.lower(),
            _ => {}
        }
    }

    pub fn include(&self, other: impl AsFd) -> std::io::Result<()> {
        match epoll::add(&self.epoll, other, epoll::EventData::new_u64(0), epoll::EventFlags::IN) {
            Err(rustix::io::Errno::EXIST) => Ok(()),
            other => Ok(other?),
        }
    }
}
