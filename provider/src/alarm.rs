//! The wait object of a queue or a counter.

use std::ffi::{c_int, c_void};
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::{Arc, Condvar, Mutex};
use std::task::{Wake, Waker};
use std::time::{Duration, Instant};

use rustix::event::epoll;
use tagwire::Context;
use tagwire::plumbing::Signal;

use crate::boundary::{Errno, Result, lock, refuse, require};
use crate::sys::*;

/// How long a wait polls before it leaves the work to the helper thread and sleeps.
const SPIN: Duration = Duration::from_micros(500);
/// An endpoint may be bound meanwhile, and it will not know of the sleeper.
const LONGEST_SLEEP: Duration = Duration::from_millis(100);

#[derive(Default)]
struct Rings {
    count: u64,
    sleepers: usize,
}

#[derive(Default)]
struct Bell {
    rings: Mutex<Rings>,
    rung: Condvar,
}

impl Bell {
    fn ring(&self) {
        let mut rings = lock(&self.rings);
        rings.count += 1;
        if rings.sleepers > 0 {
            self.rung.notify_all();
        }
    }

    /// Sleeps, unless it has rung more than `count` times.
    fn sleep(&self, count: u64, most: Duration) {
        let mut rings = lock(&self.rings);
        rings.sleepers += 1;
        let woken = self.rung.wait_timeout_while(rings, most, |rings| rings.count == count);
        woken.unwrap_or_else(std::sync::PoisonError::into_inner).0.sleepers -= 1;
    }
}

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        self.ring();
    }
}

/// What `FI_GETWAIT` gives. It is readable while `own` or the descriptor of a context is.
struct Descriptor {
    epoll: OwnedFd,
    own: Signal,
    raised: Mutex<bool>,
}

impl Descriptor {
    fn new() -> std::io::Result<Self> {
        let this = Self {
            epoll: epoll::create(epoll::CreateFlags::CLOEXEC)?,
            own: Signal::new()?,
            raised: false.into(),
        };
        this.include(&this.own)?;
        Ok(this)
    }

    #[inline(never)]
    fn set(&self, up: bool) {
        let mut raised = lock(&self.raised);
        match (std::mem::replace(&mut *raised, up), up) {
            (false, true) => self.own.raise(),
            (true, false) => self.own.lower(),
            _ => {}
        }
    }

    fn include(&self, other: impl std::os::fd::AsFd) -> std::io::Result<()> {
        match epoll::add(&self.epoll, other, epoll::EventData::new_u64(0), epoll::EventFlags::IN) {
            Err(rustix::io::Errno::EXIST) => Ok(()),
            other => Ok(other?),
        }
    }
}

pub struct Alarm {
    kind: fi_wait_obj,
    bell: Arc<Bell>,
    descriptor: Option<Descriptor>,
}

impl Alarm {
    pub fn new(kind: fi_wait_obj) -> Result<Self> {
        let descriptor = match kind {
            FI_WAIT_NONE | FI_WAIT_UNSPEC | FI_WAIT_YIELD => None,
            FI_WAIT_FD => Some(Descriptor::new()?),
            _ => {
                return Err(refuse(FI_ENOSYS, "use FI_WAIT_UNSPEC or FI_WAIT_FD as a wait object"));
            }
        };
        Ok(Self { kind, bell: Arc::default(), descriptor })
    }

    pub fn has_descriptor(&self) -> bool {
        self.descriptor.is_some()
    }

    /// Has the descriptor, if there is one, show the completions of `context` while that exists.
    pub fn watch(&self, context: &Context) -> Result {
        let Some(descriptor) = &self.descriptor else { return Ok(()) };
        Ok(descriptor.include(context.descriptor()?)?)
    }

    /// Tells those who wait of something that no context shows.
    #[inline]
    pub fn ring(&self) {
        if self.kind != FI_WAIT_NONE {
            self.bell.ring();
            self.descriptor.iter().for_each(|descriptor| descriptor.set(true));
        }
    }

    /// Takes back what [`Alarm::ring`] did to the descriptor.
    #[inline]
    pub fn quieten(&self) {
        self.descriptor.iter().for_each(|descriptor| descriptor.set(false));
    }

    /// Calls `look` until it finds something, or `timeout` milliseconds pass. If it is given a
    /// waker, a sleep follows, which that waker or a ring ends.
    pub fn wait<T>(
        &self,
        timeout: c_int,
        mut look: impl FnMut(Option<&Waker>) -> Option<T>,
    ) -> Result<Option<T>> {
        require(self.kind != FI_WAIT_NONE, FI_ENOSYS, "open it with a wait object to wait on it")?;
        let timeout = u64::try_from(timeout).map_or(Duration::MAX, Duration::from_millis);
        let (start, waker) = (Instant::now(), Waker::from(Arc::clone(&self.bell)));
        loop {
            let waited = start.elapsed();
            let rings = (waited >= SPIN).then(|| lock(&self.bell.rings).count);
            let found = look(rings.map(|_| &waker));
            if found.is_some() || waited >= timeout {
                return Ok(found);
            }
            if let Some(rings) = rings {
                self.bell.sleep(rings, LONGEST_SLEEP.min(timeout - waited));
            }
        }
    }

    /// # Safety
    /// The contract of `fi_control`.
    pub unsafe fn control(&self, command: c_int, argument: *mut c_void) -> Result {
        let answer = match (command, &self.descriptor) {
            (FI_GETWAITOBJ, _) => self.kind as c_int,
            (FI_GETWAIT, Some(descriptor)) => descriptor.epoll.as_raw_fd(),
            (FI_GETWAIT, None) => return Err(Errno(FI_ENODATA)),
            _ => return Err(Errno(FI_ENOSYS)),
        };
        require(!argument.is_null(), FI_EINVAL, "there is no place for the wait object")?;
        // SAFETY: both commands point to an `int`.
        unsafe { argument.cast::<c_int>().write(answer) };
        Ok(())
    }
}
