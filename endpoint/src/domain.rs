//! One engine behind its lock, shared by application threads and the helper.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tagwire_hal::{BiasedLock, Device, Idle};

use crate::engine::Engine;
use crate::host::Host;

/// How long a wait polls before it leaves the work to the helper and sleeps.
const SPIN: Duration = Duration::from_micros(500);

pub(crate) struct Domain {
    engine: BiasedLock<Engine>,
    /// Written under the lock, and read by the helper without it.
    polls: AtomicU64,
    sleepers: AtomicUsize,
    /// How often sleepers have been told to look again.
    alarms: Mutex<u64>,
    alarm: Condvar,
}

/// A call's use of the engine. Any call may leave something that a sleeper waits for.
struct Visit<'a> {
    domain: &'a Domain,
    engine: &'a mut Engine,
}

impl Drop for Visit<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.domain.has_sleepers() {
            self.domain.wake_sleepers(self.engine);
        }
    }
}

impl Domain {
    pub(crate) fn new(engine: Engine) -> Self {
        let (polls, sleepers, alarms, alarm) = Default::default();
        Self { engine: BiasedLock::new(engine), polls, sleepers, alarms, alarm }
    }

    #[inline]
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

    #[inline(always)]
    pub(crate) fn with<R>(&self, action: impl FnOnce(&mut Engine) -> R) -> R {
        self.engine.with(
            #[inline(always)]
            |engine| {
                assert!(!self.is_poisoned(), "an earlier call panicked inside this endpoint");
                let visit = Visit { domain: self, engine };
                action(visit.engine)
            },
        )
    }

    fn alarms(&self) -> MutexGuard<'_, u64> {
        self.alarms.lock().unwrap_or_else(PoisonError::into_inner)
    }

    #[cold]
    fn wake_sleepers(&self, engine: &Engine) {
        if engine.has_news() {
            *self.alarms() += 1;
            self.alarm.notify_all();
        }
    }

    /// Makes progress, and then looks for something. `eager` has it make
    /// progress even while completions are waiting to be read.
    #[inline(always)]
    pub(crate) fn poll<R>(&self, eager: bool, look: impl FnOnce(&mut Engine) -> R) -> R {
        let mut idle = Idle::Poll;
        let found = self.with(
            #[inline(always)]
            |engine| {
                let polls = self.polls() + 1;
                self.polls.store(polls, Ordering::Relaxed);
                idle = engine.poll(polls, eager);
                look(engine)
            },
        );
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
        let device = host.nic.device();
        let spin = if host.helper.is_some() { timeout.min(SPIN) } else { timeout };
        let mut start = None;
        loop {
            // The clock costs more than a poll.
            if let Some(found) = (0..16).find_map(|_| self.poll(false, &mut look)) {
                return Some(found);
            }
            let now = device.now();
            let waited = now - *start.get_or_insert(now);
            if waited >= timeout {
                return None;
            }
            if waited >= spin {
                return self.sleep_on(host, now.saturating_add(timeout - waited), look);
            }
        }
    }

    /// Leaves the work to the helper until `look` finds something, or `deadline` passes.
    fn sleep_on<R>(
        &self,
        host: &Host,
        deadline: Duration,
        mut look: impl FnMut(&mut Engine) -> Option<R>,
    ) -> Option<R> {
        let device = host.nic.device();
        self.sleepers.fetch_add(1, Ordering::Relaxed);
        device.wake();
        let found = loop {
            // Alarms are raised under the engine's lock, so none falls between these two.
            let (found, seen) = self.engine.with(|engine| (look(engine), *self.alarms()));
            match deadline.checked_sub(device.now()) {
                Some(left) if found.is_none() => {
                    drop(
                        self.alarm
                            .wait_timeout_while(self.alarms(), left, |alarms| *alarms == seen),
                    );
                }
                _ => break found,
            }
        };
        self.sleepers.fetch_sub(1, Ordering::Relaxed);
        found
    }
}
