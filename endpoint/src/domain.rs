//! One engine behind its lock, shared by application threads and the helper.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Condvar, Mutex, MutexGuard};
use std::time::Duration;

use tagwire_hal::{Device, Idle};

use crate::engine::Engine;
use crate::host::Host;

/// How long a wait polls before it leaves the work to the helper and sleeps.
const SPIN: Duration = Duration::from_micros(500);
const POISONED: &str = "another thread panicked inside this endpoint";

pub(crate) struct Domain {
    engine: Mutex<Engine>,
    /// Written under the lock, and read by the helper without it.
    polls: AtomicU64,
    sleepers: AtomicUsize,
    news: Condvar,
}

impl Domain {
    pub(crate) fn new(engine: Engine) -> Self {
        Self {
            engine: Mutex::new(engine),
            polls: 0.into(),
            sleepers: 0.into(),
            news: Condvar::new(),
        }
    }

    pub(crate) fn polls(&self) -> u64 {
        self.polls.load(Ordering::Relaxed)
    }

    #[inline]
    pub(crate) fn has_sleepers(&self) -> bool {
        self.sleepers.load(Ordering::Relaxed) > 0
    }

    pub(crate) fn is_poisoned(&self) -> bool {
        self.engine.is_poisoned()
    }

    #[inline]
    pub(crate) fn with<R>(&self, action: impl FnOnce(&mut Engine) -> R) -> R {
        let mut engine = self.engine.lock().expect(POISONED);
        let result = action(&mut engine);
        self.unlock(engine);
        result
    }

    #[inline]
    fn unlock(&self, engine: MutexGuard<'_, Engine>) {
        let wake = self.has_sleepers() && engine.has_news();
        drop(engine);
        if wake {
            self.news.notify_all();
        }
    }

    /// Makes progress, and then looks for something. `eager` has it make
    /// progress even while completions are waiting to be read.
    #[inline]
    pub(crate) fn poll<R>(&self, eager: bool, look: impl FnOnce(&mut Engine) -> R) -> R {
        let (idle, found) = self.with(|engine| {
            let polls = self.polls() + 1;
            self.polls.store(polls, Ordering::Relaxed);
            (engine.poll(polls, eager), look(engine))
        });
        if idle == Idle::Yield {
            std::thread::yield_now();
        }
        found
    }

    /// Makes progress until `look` finds something, or `timeout` passes.
    pub(crate) fn block_on<R>(
        &self,
        host: &Host,
        timeout: Duration,
        mut look: impl FnMut(&mut Engine) -> Option<R>,
    ) -> Option<R> {
        if let Some(found) = self.poll(false, &mut look) {
            return Some(found);
        }
        let device = host.nic.device();
        let start = device.now();
        let spin = if host.helper.is_some() { timeout.min(SPIN) } else { timeout };
        while device.now() - start < spin {
            // The clock costs more than a poll.
            if let Some(found) = (0..16).find_map(|_| self.poll(false, &mut look)) {
                return Some(found);
            }
        }
        let left = timeout.checked_sub(device.now() - start)?;

        self.sleepers.fetch_add(1, Ordering::Relaxed);
        device.wake();
        let mut found = None;
        let keep_waiting = |engine: &mut Engine| {
            found = look(engine);
            found.is_none()
        };
        drop(self.news.wait_timeout_while(self.engine.lock().expect(POISONED), left, keep_waiting));
        self.sleepers.fetch_sub(1, Ordering::Relaxed);
        found
    }

    /// The helper's turn. Says whether there is more to do at once, or nothing if the lock is taken.
    pub(crate) fn serve_unattended(&self) -> Option<bool> {
        let mut engine = self.engine.try_lock().ok()?;
        let more = engine.serve_unattended();
        self.unlock(engine);
        Some(more)
    }
}
