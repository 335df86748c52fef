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
