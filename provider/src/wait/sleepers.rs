//! The threads that sleep on one wait object.

use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::{Arc, Mutex};
use std::task::Wake;
use std::time::Duration;

use tagwire::plumbing::Signal;

use crate::boundary::lock;

/// Each sleeper has an eventfd, because a condition variable does not tell of a signal handler.
#[derive(Default)]
struct State {
    wakes: u64,
    asleep: Vec<Arc<Signal>>,
    spare: Vec<Arc<Signal>>,
}

#[derive(Default)]
pub struct Sleepers(Mutex<State>);

impl Sleepers {
    /// How often [`Sleepers::wake_all`] has been called.
    pub fn wakes(&self) -> u64 {
        lock(&self.0).wakes
    }

    pub fn wake_all(&self) {
        let mut state = lock(&self.0);
        state.wakes += 1;
        state.asleep.drain(..).for_each(|sleeper| sleeper.raise());
    }

    /// Sleeps under the signal `mask`, unless there have been more than `wakes` wakes.
    /// Says whether a signal handler ran.
    pub fn sleep(
        &self,
        wakes: u64,
        most: Duration,
        mask: Option<&libc::sigset_t>,
    ) -> io::Result<bool> {
        let mut state = lock(&self.0);
        let own = state.spare.pop().map_or_else(|| Signal::new().map(Arc::new), Ok)?;
        // A sleep of no length still lets signals in.
        let most = if state.wakes == wakes { most } else { Duration::ZERO };
        state.asleep.push(Arc::clone(&own));
        drop(state);

        let outcome = poll(&own, most, mask);

        let mut state = lock(&self.0);
        match state.asleep.iter().position(|other| Arc::ptr_eq(other, &own)) {
            Some(place) => drop(state.asleep.swap_remove(place)),
            None => own.lower(),
        }
        state.spare.push(own);
        match outcome {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => Ok(true),
            other => other.map(|()| false),
        }
    }
}

impl Wake for Sleepers {
    fn wake(self: Arc<Self>) {
        self.wake_all();
    }
}

fn poll(eventfd: &Signal, most: Duration, mask: Option<&libc::sigset_t>) -> io::Result<()> {
    let fd = eventfd.as_fd().as_raw_fd();
    let mut watched = libc::pollfd { fd, events: libc::POLLIN, revents: 0 };
    let time = libc::timespec { tv_sec: most.as_secs() as _, tv_nsec: most.subsec_nanos().into() };
    let mask = mask.map_or(std::ptr::null(), std::ptr::from_ref);
    // SAFETY: each pointer is to a value that outlasts the call, or is a null mask.
    match unsafe { libc::ppoll(&raw mut watched, 1, &raw const time, mask) } {
        0.. => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
