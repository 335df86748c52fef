//! The programs' futures and timers. It does not choose what runs next.
//!
//! Polling, waking and dropping are the user's code, which may call back. So no cell is borrowed
//! while any of that runs.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{self, Poll, Wake, Waker};
use std::time::Duration;

use tagwire_hal::Locked;

use super::Outcome;

pub(super) type BoxedFuture = Pin<Box<dyn Future<Output = Outcome>>>;

/// No number is used twice, so a late wake-up or a late drop finds nothing.
pub(super) type Id = u64;

type Woken = Arc<Mutex<BTreeSet<Id>>>;

struct WakeFuture(Id, Woken);

impl Wake for WakeFuture {
    fn wake(self: Arc<Self>) {
        Locked::new(&self.1).insert(self.0);
    }
}

struct Spawned {
    node: usize,
    /// It is absent while it is being polled.
    future: Option<BoxedFuture>,
    waker: Waker,
}

#[derive(Default)]
pub(super) struct Executor {
    futures: RefCell<BTreeMap<Id, Spawned>>,
    woken: Woken,
    timers: RefCell<BTreeMap<(Duration, Id), Waker>>,
    last_id: Cell<Id>,
}

impl Executor {
    pub(super) fn new_id(&self) -> Id {
        self.last_id.update(|id| id + 1);
        self.last_id.get()
    }

    pub(super) fn spawn(&self, node: usize, future: BoxedFuture) -> Id {
        let id = self.new_id();
        let waker = Waker::from(Arc::new(WakeFuture(id, Arc::clone(&self.woken))));
        waker.wake_by_ref();
        self.futures.borrow_mut().insert(id, Spawned { node, future: Some(future), waker });
        id
    }

    /// Drops a node's futures. One that is being polled is dropped after that.
    pub(super) fn cancel_all_of(&self, node: usize) {
        let cancelled =
            Vec::from_iter(self.futures.borrow_mut().extract_if(.., |_, it| it.node == node));
        drop(cancelled);
    }

    /// The futures that have been woken and are not being polled, with their nodes.
    pub(super) fn runnable(&self) -> Vec<(Id, usize)> {
        let (futures, mut woken) = (self.futures.borrow(), Locked::new(&self.woken));
        woken.retain(|id| futures.contains_key(id));
        let idle = woken.iter().filter(|id| futures[id].future.is_some());
        idle.map(|id| (*id, futures[id].node)).collect()
    }

    /// Has a future that was woken wait until `time`, unless it is woken again.
    pub(super) fn postpone(&self, id: Id, time: Duration) {
        if let Some(spawned) = self.futures.borrow().get(&id) {
            Locked::new(&self.woken).remove(&id);
            self.timers.borrow_mut().insert((time, id), spawned.waker.clone());
        }
    }

    /// Polls a future once. If it has ended, it gives the text of any error or panic.
    pub(super) fn poll(&self, id: Id) -> Poll<Result<(), String>> {
        let take = |spawned: &mut Spawned| Some((spawned.future.take()?, spawned.waker.clone()));
        let taken = self.futures.borrow_mut().get_mut(&id).and_then(take);
        let Some((mut future, waker)) = taken else { return Poll::Pending };
        Locked::new(&self.woken).remove(&id);

        let poll = || future.as_mut().poll(&mut task::Context::from_waker(&waker));
        let polled = match catch_unwind(AssertUnwindSafe(poll)) {
            Ok(polled) => polled.map_err(|error| error.to_string()),
            Err(panic) => {
                let text = panic.downcast_ref::<String>().map(String::as_str);
                let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or_default();
                Poll::Ready(Err(format!("it panicked: {text}")))
            }
        };

        // If it was cancelled meanwhile, whatever it did after that does not count.
        let Some(spawned) = self.futures.borrow_mut().remove(&id) else { return Poll::Pending };
        if polled.is_pending() {
            self.futures.borrow_mut().insert(id, Spawned { future: Some(future), ..spawned });
        }
        polled
    }

    pub(super) fn set_timer(&self, timer: (Duration, Id), waker: Option<Waker>) {
        let replaced = match waker {
            Some(waker) => self.timers.borrow_mut().insert(timer, waker),
            None => self.timers.borrow_mut().remove(&timer),
        };
        drop(replaced);
    }

    pub(super) fn next_timer(&self) -> Option<Duration> {
        self.timers.borrow().first_key_value().map(|((time, _), _)| *time)
    }

    pub(super) fn fire_timers(&self, now: Duration) {
        let due =
            Vec::from_iter(self.timers.borrow_mut().extract_if(..=(now, Id::MAX), |_, _| true));
        due.into_iter().for_each(|(_, waker)| waker.wake());
    }
}
