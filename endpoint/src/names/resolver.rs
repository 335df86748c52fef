//! The threads that run a process's lookups. They exist only while there are any.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Duration;

use slab::Slab;
use tagwire_hal::{PerProcess, running_time, spawn_without_signals};

use super::exchange::{self, Failure};
use super::lookup::LookupSlot;
use super::{HostPort, NameError, NameFailure, TICK};
use crate::Address;

/// The system's resolver blocks, so an attempt takes a thread. A pause between attempts does not.
const MAX_THREADS: usize = 64;
const FIRST_PAUSE: Duration = Duration::from_millis(5);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);

static RESOLVER: PerProcess<Resolver> = PerProcess::new();

#[derive(Clone, Copy)]
pub(super) enum Patience {
    Once,
    /// For this long, or for ever.
    Retry(Option<Duration>),
}

struct Search {
    name: HostPort,
    /// The host is looked up once, by the first attempt.
    servers: Vec<SocketAddr>,
    patience: Patience,
    start: Duration,
    pause: Duration,
    /// The failure that has told the most so far.
    failure: Failure,
    slot: Weak<LookupSlot>,
}

impl Search {
    fn is_wanted(&self) -> bool {
        let is_late = |timeout| running_time() - self.start >= timeout;
        self.slot.strong_count() > 0
            && !matches!(self.patience, Patience::Retry(Some(timeout)) if is_late(timeout))
    }

    /// Asks each of the host's addresses, and gives the outcome unless it is worth asking again.
    fn attempt(&mut self) -> Option<Result<Address, NameError>> {
        if self.servers.is_empty() {
            match self.name.socket_addresses() {
                Ok(servers) => self.servers = servers,
                Err(error) => return Some(Err(error)),
            }
        }
        for &server in &self.servers {
            match exchange::fetch(server, || self.is_wanted()) {
                Ok(address) => return Some(Ok(address)),
                Err(failure) if weight(failure.0) >= weight(self.failure.0) => {
                    self.failure = failure
                }
                Err(_) => {}
            }
        }
        let is_wrong =
            matches!(self.failure.0, NameFailure::NotTagwire | NameFailure::OtherRelease);
        let is_over = is_wrong || matches!(self.patience, Patience::Once) || !self.is_wanted();
        is_over.then(|| Err(NameError::new(self.name, self.failure.0, self.failure.1.take())))
    }
}

/// How much a failure tells of what is wrong.
fn weight(cause: NameFailure) -> u8 {
    match cause {
        NameFailure::OtherRelease => 3,
        NameFailure::NotTagwire => 2,
        NameFailure::Silent => 1,
        _ => 0,
    }
}

#[derive(Default)]
struct Schedule {
    /// By when each is due, and a serial number.
    waiting: BTreeMap<(Duration, u64), Search>,
    serial: u64,
    threads: usize,
    /// For each thread that is in an attempt, the name and when its search began.
    busy: Slab<(HostPort, Duration)>,
}

impl Schedule {
    fn add(&mut self, due: Duration, search: Search) {
        self.serial += 1;
        self.waiting.insert((due, self.serial), search);
    }
}

#[derive(Default)]
struct Resolver {
    schedule: Mutex<Schedule>,
    added: Condvar,
}

impl Resolver {
    fn schedule(&self) -> MutexGuard<'_, Schedule> {
        self.schedule.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn submit(&'static self, search: Search) -> std::io::Result<()> {
        let mut schedule = self.schedule();
        if schedule.threads < MAX_THREADS.min(schedule.busy.len() + schedule.waiting.len() + 1) {
            match spawn_without_signals("tagwire-lookup", || self.work()) {
                Ok(_) => schedule.threads += 1,
                Err(error) if schedule.threads == 0 => return Err(error),
                Err(_) => {}
            }
        }
        schedule.add(search.start, search);
        self.added.notify_one();
        Ok(())
    }

    /// The next search that is due and its place among the busy, or none if this thread is to end.
    fn next(&self) -> Option<(usize, Search)> {
        let mut schedule = self.schedule();
        while schedule.threads <= schedule.busy.len() + schedule.waiting.len()
            && let Some(first) = schedule.waiting.first_entry()
        {
            let rest = first.key().0.saturating_sub(running_time());
            if rest.is_zero() {
                let search = first.remove();
                return Some((schedule.busy.insert((search.name, search.start)), search));
            }
            let waited = self.added.wait_timeout(schedule, rest.min(TICK));
            schedule = waited.unwrap_or_else(PoisonError::into_inner).0;
        }
        schedule.threads -= 1;
        None
    }

    fn work(&self) {
        while let Some((place, mut search)) = self.next() {
            let outcome = if search.slot.strong_count() > 0 { search.attempt() } else { None };
            let slot = search.slot.clone();
            let mut schedule = self.schedule();
            schedule.busy.remove(place);
            if outcome.is_none() && slot.strong_count() > 0 {
                search.pause = (2 * search.pause).clamp(FIRST_PAUSE, LONGEST_PAUSE);
                schedule.add(running_time() + search.pause, search);
            }
            drop(schedule);
            outcome
                .zip(slot.upgrade())
                .into_iter()
                .for_each(|(outcome, slot)| slot.finish(outcome));
        }
    }
}

/// The names that this process is looking up, each with the time so far. The oldest comes first.
pub(crate) fn pending() -> Vec<(HostPort, Duration)> {
    let mut all = {
        let schedule = RESOLVER.get().schedule();
        let waiting = schedule.waiting.values().filter(|search| search.slot.strong_count() > 0);
        let busy = schedule.busy.iter().map(|(_, &it)| it);
        Vec::from_iter(waiting.map(|search| (search.name, search.start)).chain(busy))
    };
    all.sort_by_key(|&(_, start)| start);
    let now = running_time();
    all.into_iter().map(|(name, start)| (name, now.saturating_sub(start))).collect()
}

/// Has the outcome for `name` put in `slot`, unless that is dropped first.
pub(super) fn submit(name: HostPort, patience: Patience, slot: &Arc<LookupSlot>) {
    if name.port() == 0 {
        return slot.finish(Err(NameError::new(name, NameFailure::NoPort, None)));
    }
    let search = Search {
        name,
        servers: Vec::new(),
        patience,
        start: running_time(),
        pause: Duration::ZERO,
        failure: (NameFailure::NoAnswer, None),
        slot: Arc::downgrade(slot),
    };
    if let Err(error) = RESOLVER.get().submit(search) {
        slot.finish(Err(NameError::new(name, NameFailure::System, Some(error))));
    }
}
