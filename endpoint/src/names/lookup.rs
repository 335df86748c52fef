//! The search for the address behind a name, as its caller sees it.

use std::pin::Pin;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::task::{Poll, Waker};
use std::time::Duration;

use tagwire_hal::{LockError, ProcessLocal};

use super::{HostPort, NameError, resolver};
use crate::{Address, Error};

#[derive(Default)]
struct Progress {
    outcome: Option<Result<Address, NameError>>,
    waker: Option<Waker>,
}

/// Where the resolver leaves a lookup's outcome.
#[derive(Default)]
pub(super) struct LookupSlot {
    progress: Mutex<Progress>,
    ended: Condvar,
}

impl LookupSlot {
    fn progress(&self) -> MutexGuard<'_, Progress> {
        self.progress.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn finish(&self, outcome: Result<Address, NameError>) {
        let ended = Progress { outcome: Some(outcome), waker: None };
        let before = std::mem::replace(&mut *self.progress(), ended);
        self.ended.notify_all();
        // The thread has other lookups to serve, whatever a waker does.
        let wake = std::panic::AssertUnwindSafe(|| before.waker.map(Waker::wake));
        _ = std::panic::catch_unwind(wake);
    }
}

/// The search for the address of the endpoint that listens on a name. It goes on in the
/// background, and dropping it ends it. It is also a future.
#[must_use]
pub struct Lookup(ProcessLocal<Arc<LookupSlot>>);

impl Lookup {
    /// Asks until an endpoint answers or `timeout` passes, such as
    /// [`crate::Endpoint::connect_timeout`]. An unknown host, or a wrong answer, ends it at once.
    pub fn start(name: HostPort, timeout: Option<Duration>) -> Self {
        let slot = Arc::default();
        resolver::submit(name, resolver::Patience::Retry(timeout), &slot);
        Self(ProcessLocal::new(slot))
    }

    /// Asks once, so it does not wait for a server that has yet to start.
    pub fn once(name: HostPort) -> Self {
        let slot = Arc::default();
        resolver::submit(name, resolver::Patience::Once, &slot);
        Self(ProcessLocal::new(slot))
    }

    /// How it ended, if it has. It does not block.
    pub fn outcome(&self) -> Option<Result<Address, Error>> {
        self.wait(Duration::ZERO)
    }

    /// Like [`Lookup::outcome`], but waits up to `timeout`.
    pub fn wait(&self, timeout: Duration) -> Option<Result<Address, Error>> {
        if self.0.is_inherited() {
            return Some(Err(Error::locked_out(LockError::Inherited)));
        }
        let goes_on = |progress: &mut Progress| progress.outcome.is_none() && !timeout.is_zero();
        let waited = self.0.ended.wait_timeout_while(self.0.progress(), timeout, goes_on);
        let (progress, _) = waited.unwrap_or_else(PoisonError::into_inner);
        progress.outcome.clone().map(|outcome| outcome.map_err(Error::Name))
    }

    pub(crate) fn finish(self) -> Result<Address, Error> {
        loop {
            if let Some(outcome) = self.wait(Duration::MAX) {
                return outcome;
            }
        }
    }
}

impl Future for Lookup {
    type Output = Result<Address, Error>;

    fn poll(self: Pin<&mut Self>, task: &mut std::task::Context<'_>) -> Poll<Self::Output> {
        if !self.0.is_inherited() {
            // A waker is cloned and dropped outside the lock.
            let waker = task.waker().clone();
            let _earlier = self.0.progress().waker.replace(waker);
        }
        self.outcome().map_or(Poll::Pending, Poll::Ready)
    }
}

impl std::fmt::Debug for Lookup {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Lookup").field(&self.outcome()).finish()
    }
}
