//! One engine behind its lock, shared by application threads and the helper.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::task::{Poll, Waker};

use tagwire_hal::{BiasedLock, Idle};

use crate::engine::{Engine, POLLS_PER_CLOCK, Turn};
use crate::host::Host;
use crate::{Completion, Context, Error, Limits};

pub(crate) const POISONED: &str =
    "an earlier call panicked inside this endpoint, so messages may be lost; report that panic";

pub(crate) struct Domain {
    // Fields drop in order: the queues go before their device.
    engine: BiasedLock<Engine>,
    pub(crate) host: Arc<Host>,
    pub(crate) limits: Limits,
    /// Written under the lock, and read by the helper without it.
    polls: AtomicU64,
    /// What `polls` was when the application last said that it stops polling.
    handed_over_at: AtomicU64,
    /// Whether the helper takes over without being told.
    pub(crate) background: AtomicBool,
    /// One thread at a time runs tasks, so a callback that polls does not recurse.
    running_tasks: AtomicBool,
}

impl Domain {
    pub(crate) fn new(engine: Engine, host: &Arc<Host>, limits: Limits) -> Self {
        Self {
            engine: BiasedLock::new(engine),
            host: Arc::clone(host),
            limits,
            polls: 0.into(),
            handed_over_at: u64::MAX.into(),
            background: true.into(),
            running_tasks: false.into(),
        }
    }

    #[inline]
    pub(crate) fn polls(&self) -> u64 {
        self.polls.load(Ordering::Relaxed)
    }

    /// Has the helper do the work from now until the next poll.
    pub(crate) fn hand_over(&self) {
        let polls = self.polls();
        if self.handed_over_at.swap(polls, Ordering::Release) != polls {
            self.host.helper.iter().for_each(|helper| helper.wake());
        }
    }

    pub(crate) fn is_handed_over(&self) -> bool {
        self.handed_over_at.load(Ordering::Acquire) == self.polls()
    }

    pub(crate) fn is_poisoned(&self) -> bool {
        self.engine.is_poisoned()
    }

    /// An express call, if this thread has the lock's bias.
    #[inline(always)]
    pub(crate) fn express<R>(&self, action: impl FnOnce(&mut Engine) -> Option<R>) -> Option<R> {
        self.engine.with_bias(action)
    }

    /// An express call, by any thread.
    #[inline(always)]
    pub(crate) fn express_for_all<R>(
        &self,
        action: impl FnOnce(&mut Engine) -> Option<R>,
    ) -> Option<R> {
        self.engine.with(
            #[inline(always)]
            |engine| if self.is_poisoned() { None } else { action(engine) },
        )
    }

    /// A general call.
    #[inline(always)]
    pub(crate) fn with<R>(&self, action: impl FnOnce(&mut Engine) -> R) -> R {
        self.sparing_lane(
            #[inline(always)]
            |engine| {
                engine.merge_lane();
                action(engine)
            },
        )
    }

    /// A general call that merges the lane only if it has to.
    ///
    /// Any call may finish something that another thread waits for, and then wakes that thread.
    #[inline(always)]
    pub(crate) fn sparing_lane<R>(&self, action: impl FnOnce(&mut Engine) -> R) -> R {
        let mut has_wakers = false;
        let result = self.engine.with(
            #[inline(always)]
            |engine| {
                assert!(!self.is_poisoned(), "{POISONED}");
                engine.close_express();
                let result = action(engine);
                has_wakers = engine.has_wakers();
                result
            },
        );
        if has_wakers {
            self.wake();
        }
        result
    }

    /// For the helper, and for a destructor, which must not panic too.
    pub(crate) fn unless_poisoned<R>(&self, action: impl FnOnce(&mut Engine) -> R) -> Option<R> {
        // The panic may come while this waits for the lock.
        let act = |engine: &mut Engine| {
            engine.close_express();
            engine.merge_lane();
            (action(engine), engine.take_wakers())
        };
        let (result, wakers) =
            self.engine.with(|engine| (!self.is_poisoned()).then(|| act(engine)))?;
        wakers.into_iter().for_each(Waker::wake);
        Some(result)
    }

    /// Runs a caller's code under the lock, at a point where its panic does the engine no harm.
    #[inline(always)]
    pub(crate) fn excusing<R>(&self, foreign: impl FnOnce() -> R) -> R {
        self.engine.excusing(foreign)
    }

    #[cold]
    fn wake(&self) {
        self.engine.with(Engine::take_wakers).into_iter().for_each(Waker::wake);
    }

    /// Counts a poll, and gives its number. The caller holds the lock.
    #[inline(always)]
    pub(crate) fn count_poll(&self) -> u64 {
        let polls = self.polls() + 1;
        self.polls.store(polls, Ordering::Relaxed);
        polls
    }

    /// Makes progress if it `advances`, and then looks for something.
    #[inline(always)]
    pub(crate) fn poll<R>(
        self: &Arc<Self>,
        advances: bool,
        look: impl FnOnce(&mut Engine) -> R,
    ) -> R {
        let (mut idle, mut tasks_due) = (Idle::Poll, 0);
        let found = self.with(
            #[inline(always)]
            |engine| {
                if advances {
                    idle = engine.poll(self.count_poll());
                    tasks_due = engine.tasks_due();
                }
                look(engine)
            },
        );
        self.end_poll(idle, tasks_due);
        found
    }

    /// Makes progress if it `advances`, and gives a queue's completions to `each`.
    #[inline(always)]
    pub(crate) fn read(
        self: &Arc<Self>,
        advances: bool,
        queue: u32,
        each: impl FnMut(Completion) -> bool,
    ) {
        if !advances {
            return self.read_in_task(queue, &mut { each });
        }
        let (idle, tasks_due) = self.sparing_lane(
            #[inline(always)]
            |engine| {
                let idle = engine.read(self.count_poll(), queue, each);
                engine.open_express(queue);
                (idle, engine.tasks_due())
            },
        );
        self.end_poll(idle, tasks_due);
    }

    #[cold]
    fn read_in_task(&self, queue: u32, each: &mut dyn FnMut(Completion) -> bool) {
        self.with(|engine| engine.hand_out(queue, each));
    }

    /// An express call that counts as a poll of `queue`, which is never a task's.
    /// Now and then it fails, so that the timers run.
    #[inline(always)]
    pub(crate) fn poll_express<R>(
        &self,
        queue: u32,
        poll: impl FnOnce(&mut Engine) -> Option<R>,
    ) -> Option<R> {
        self.express(
            #[inline(always)]
            |engine| {
                let polls = self.polls() + 1;
                if !engine.is_express_for(queue) || polls.is_multiple_of(POLLS_PER_CLOCK) {
                    return None;
                }
                self.polls.store(polls, Ordering::Relaxed);
                poll(engine)
            },
        )
    }

    #[inline(always)]
    fn end_poll(self: &Arc<Self>, idle: Idle, tasks_due: usize) {
        if tasks_due > 0 {
            self.run_tasks();
        }
        if idle == Idle::Yield {
            std::thread::yield_now();
        }
    }

    /// Gives each task that is due one turn, unless another thread is doing so.
    #[inline(never)]
    pub(crate) fn run_tasks(self: &Arc<Self>) {
        if self.running_tasks.swap(true, Ordering::Acquire) {
            return;
        }
        for _ in 0..self.with(|engine| engine.tasks_due()) {
            if let Some(turn) = self.with(Engine::begin_turn) {
                self.take_turn(turn);
            }
        }
        self.running_tasks.store(false, Ordering::Release);
    }

    fn take_turn(self: &Arc<Self>, Turn { task, queue, mut callback, refusal }: Turn) {
        let context = Context::of_task(self, queue);
        // A callback that has ended is dropped in here, as that may panic too.
        let turn = AssertUnwindSafe(move || match refusal {
            Some(error) => Err(Err(error)),
            None => match callback(&context) {
                Poll::Pending => Ok(callback),
                Poll::Ready(outcome) => Err(outcome),
            },
        });
        match catch_unwind(turn).unwrap_or(Err(Err(Error::TaskPanicked))) {
            Ok(callback) => self.with(|engine| engine.end_turn(task, callback)),
            Err(outcome) => self.with(|engine| engine.end_task(task, outcome)),
        }
    }
}
