//! Real time, or a simulation's.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

#[derive(Clone, Debug)]
pub(crate) enum Clock {
    Real(Instant),
    /// Nanoseconds.
    Virtual(Arc<AtomicU64>),
}

impl Clock {
    pub(crate) fn now(&self) -> Duration {
        match self {
            Self::Real(start) => start.elapsed(),
            Self::Virtual(nanos) => Duration::from_nanos(nanos.load(Ordering::Relaxed)),
        }
    }

    pub(crate) fn pause(&self, time: Duration) {
        match self {
            Self::Real(_) => std::thread::sleep(time),
            Self::Virtual(nanos) => {
                nanos.fetch_add(time.as_nanos() as u64, Ordering::Relaxed);
            }
        }
    }
}

/// A simulation's time as one host sees it, which leaves out the time for which it was stopped.
#[derive(Default)]
pub(crate) struct HostTime {
    last_read: Duration,
    left_out: Duration,
}

impl HostTime {
    pub(crate) fn read(&mut self, clock: &Clock) -> Duration {
        self.last_read = clock.now();
        self.last_read - self.left_out
    }

    /// Leaves out what has passed since the last reading.
    pub(crate) fn skip(&mut self, clock: &Clock) {
        let before = std::mem::replace(&mut self.last_read, clock.now());
        self.left_out += self.last_read - before;
    }
}
