//! Counts of peers' one-sided operations, kept at their target.

use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::task::Waker;

use hashbrown::HashMap;
use tagwire_hal::Locked;

use crate::Key;
use crate::wakers::Wakers;

#[derive(Default)]
struct Watchers {
    wakers: Wakers,
    followers: HashMap<usize, Box<dyn Fn() + Send>>,
}

#[derive(Default)]
struct Shared {
    count: AtomicU64,
    watchers: Mutex<Watchers>,
}

/// How many one-sided operations peers have done, on regions from
/// [`crate::Context::expose_counted`]. Each is counted after it has taken effect.
///
/// It counts whether or not anybody reads it. [`crate::Context::wait_for_count`] sleeps on it.
#[derive(Clone, Default)]
pub struct Counter(Arc<Shared>);

impl Counter {
    /// Its value now. This makes no progress.
    pub fn read(&self) -> u64 {
        self.0.count.load(Ordering::Acquire)
    }

    /// For the provider, whose `each` is brief and runs under the lock, for every later operation.
    /// A follower that comes again under the same `name` is still called only once.
    #[doc(hidden)]
    pub fn follow_under_lock(&self, name: usize, each: impl Fn() + Send + 'static) {
        Locked::new(&self.0.watchers).followers.insert(name, Box::new(each));
    }

    /// Gives the wakers that are due.
    pub(crate) fn increment(&self) -> Wakers {
        let mut watchers = Locked::new(&self.0.watchers);
        self.0.count.fetch_add(1, Ordering::Release);
        watchers.followers.values().for_each(|follower| follower());
        std::mem::take(&mut watchers.wakers)
    }

    /// Says whether it has reached `count`. If not, its next step wakes `waker`.
    pub(crate) fn has_reached_or_watch(&self, count: u64, waker: &Waker) -> bool {
        // Cloning and dropping it are the user's code, so both happen outside the lock.
        let mut waker = Some(waker.clone());
        let wakers = &mut Locked::new(&self.0.watchers).wakers;
        let has_reached = self.read() >= count;
        if !has_reached {
            wakers.add(&mut waker);
        }
        has_reached
    }

    /// Gives a waker back if it has not been woken.
    pub(crate) fn unwatch(&self, waker: &Waker) -> Option<Waker> {
        Locked::new(&self.0.watchers).wakers.remove(waker)
    }
}

impl fmt::Debug for Counter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Counter({})", self.read())
    }
}

/// The counters of one device's counted regions. Any of its endpoints may hear of an access.
#[derive(Clone, Default)]
pub(crate) struct RegionCounters(Arc<Mutex<HashMap<Key, Counter>>>);

impl RegionCounters {
    pub(crate) fn add(&self, key: Key) -> RegionCounter {
        let counter = Counter::default();
        Locked::new(&self.0).insert(key, counter.clone());
        RegionCounter { counter, key, all: self.clone() }
    }

    pub(crate) fn get(&self, key: Key) -> Option<Counter> {
        Locked::new(&self.0).get(&key).cloned()
    }
}

/// A region's counter, which counts until this is dropped.
pub(crate) struct RegionCounter {
    counter: Counter,
    key: Key,
    all: RegionCounters,
}

impl RegionCounter {
    pub(crate) fn counter(&self) -> &Counter {
        &self.counter
    }
}

impl Drop for RegionCounter {
    fn drop(&mut self) {
        Locked::new(&self.all.0).remove(&self.key);
    }
}
