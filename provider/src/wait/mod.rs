//! The wait object of a queue or a counter.

mod descriptor;
mod signal_mask;
mod sleepers;

use std::ffi::{c_int, c_void};
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use tagwire::Context;
use tagwire::plumbing::running_time;

use self::descriptor::Descriptor;
use self::signal_mask::HeldSignals;
use self::sleepers::Sleepers;
use crate::errno::{Errno, Result, refuse, require};
use crate::sys::*;

/// How long a wait polls before it leaves the work to the helper thread and sleeps.
const SPIN: Duration = Duration::from_micros(500);
/// An endpoint may be bound meanwhile, and it will not know of the sleeper. The clock must also
/// be read this often, or it takes the sleep for a stop.
const LONGEST_SLEEP: Duration = Duration::from_millis(100);

/// What a wait does once a signal handler has run on its thread.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum OnSignal {
    Return,
    KeepWaiting,
}

pub struct WaitObject {
    kind: fi_wait_obj,
    sleepers: Arc<Sleepers>,
    descriptor: Option<Descriptor>,
}

impl WaitObject {
    pub fn new(kind: fi_wait_obj) -> Result<Self> {
        let descriptor = match kind {
            FI_WAIT_NONE | FI_WAIT_UNSPEC | FI_WAIT_YIELD => None,
            FI_WAIT_FD => Some(Descriptor::new()?),
            _ => {
                return Err(refuse(FI_ENOSYS, "use FI_WAIT_UNSPEC or FI_WAIT_FD as a wait object"));
            }
        };
        Ok(Self { kind, sleepers: Arc::default(), descriptor })
    }

    /// Has the descriptor, if there is one, show the completions of `context` while that exists.
    pub fn watch(&self, context: &Context) -> Result {
        let Some(descriptor) = &self.descriptor else { return Ok(()) };
        Ok(descriptor.include(context.descriptor()?)?)
    }

    /// Tells those who wait of something that no context shows.
    #[inline]
    pub fn notify(&self) {
        if self.kind != FI_WAIT_NONE {
            self.sleepers.wake_all();
            self.descriptor.iter().for_each(|descriptor| descriptor.set(true));
        }
    }

    /// Takes back what [`WaitObject::notify`] did to the descriptor.
    #[inline]
    pub fn reset(&self) {
        self.descriptor.iter().for_each(|descriptor| descriptor.set(false));
    }

    /// Calls `look` until it finds something, or `timeout` milliseconds pass. If it is given a
    /// waker, a sleep follows, which that waker or [`WaitObject::notify`] ends.
    pub fn wait<T>(
        &self,
        timeout: c_int,
        on_signal: OnSignal,
        mut look: impl FnMut(Option<&Waker>) -> Option<T>,
    ) -> Result<Option<T>> {
        require(self.kind != FI_WAIT_NONE, FI_ENOSYS, "open it with a wait object to wait on it")?;
        let found = look(None);
        if found.is_some() || timeout == 0 {
            return Ok(found);
        }
        // A handler that ran between two sleeps would go unseen, so signals come only in a sleep.
        let held = (on_signal == OnSignal::Return).then(HeldSignals::new);
        let timeout = u64::try_from(timeout).map_or(Duration::MAX, Duration::from_millis);
        let (start, waker) = (running_time(), Waker::from(Arc::clone(&self.sleepers)));
        loop {
            let waited = running_time().saturating_sub(start);
            let wakes = (waited >= SPIN).then(|| self.sleepers.wakes());
            let found = look(wakes.map(|_| &waker));
            if found.is_some() || waited >= timeout {
                return Ok(found);
            }
            let Some(wakes) = wakes else { continue };
            let mask = held.as_ref().map(HeldSignals::programs_mask);
            let interrupted =
                self.sleepers.sleep(wakes, LONGEST_SLEEP.min(timeout - waited), mask)?;
            if interrupted && on_signal == OnSignal::Return {
                return Ok(look(None));
            }
        }
    }

    /// # Safety
    /// The contract of `fi_control`.
    pub unsafe fn control(&self, command: c_int, argument: *mut c_void) -> Result {
        let answer = match (command, &self.descriptor) {
            (FI_GETWAITOBJ, _) => self.kind as c_int,
            (FI_GETWAIT, Some(descriptor)) => descriptor.number(),
            (FI_GETWAIT, None) => return Err(Errno(FI_ENODATA)),
            _ => return Err(Errno(FI_ENOSYS)),
        };
        require(!argument.is_null(), FI_EINVAL, "there is no place for the wait object")?;
        // SAFETY: both commands point to an `int`.
        unsafe { argument.cast::<c_int>().write(answer) };
        Ok(())
    }
}
