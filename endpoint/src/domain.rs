//! One engine behind its lock, shared by application threads and the helper.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::task::Poll;
use std::time::Duration;

use tagwire_hal::{BiasedLock, Idle, LockError};

use crate::deferred::{Deferred, contain};
use crate::engine::{Engine, POLLS_PER_CLOCK, Turn};
use crate::host::Host;
use crate::{Completion, Context, Error, Limits, ProtectionDomain};

pub(crate) struct Domain {
    // Fields drop in order: the queues go before their device.
    engine: BiasedLock<Engine>,
    pub(crate) protection: ProtectionDomain,
    pub(crate) host: Arc<Host>,
    pub(crate) close_timeout: Duration,
    pub(crate) limits: Limits,
    /// Written under the lock, and read by the helper without it.
    polls: AtomicU64,
    /// What `polls` was when the application last said that it stops polling.
    handed_over_at: AtomicU64,
    /// Whether the helper takes over without being told.
    pub(crate) background: AtomicBool,
    /// One thread at a time runs tasks, so a callback that polls does not recurse.
    /// This is that thread's number, or 0.
    task_runner: AtomicUsize,
}

impl Domain {
    pub(crate) fn new(
        engine: Engine,
        protection: &ProtectionDomain,
        limits: Limits,
        close_timeout: Duration,
    ) -> Self {
        Self {
            engine: BiasedLock::new(engine),
            protection: protection.clone(),
            host: Arc::clone(protection.host()),
            close_timeout,
            limits,
            polls: 0.into(),
            handed_over_at: u64::MAX.into(),
            background: true.into(),
            task_runner: 0.into(),
        }
    }

    #[inline]
    pub(crate) fn polls(&self) -> u64 {
        self.polls.load(Ordering::Relaxed)
    }

    /// Has the helper do the work from now until the next poll.
    pub(crate) fn hand_over(&self) {
        let polls = self.polls();
        if self.handed_over_at.swap(polls, Ordering::Release) != polls
            && !self.host.nic.is_inherited()
        {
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
        self.engine.with_or(action, |engine, action| action(engine), |_, _| None)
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
                assert!(!self.is_poisoned(), "{}", LockError::Poisoned.explain());
                engine.close_express();
                let result = action(engine);
                has_wakers = !engine.deferred.is_empty();
                result
            },
        );
        if has_wakers {
            self.wake();
        }
        result
    }

    /// For a destructor, which must not panic, and does nothing in a forked child.
    pub(crate) fn unless_poisoned<R>(&self, action: impl FnOnce(&mut Engine) -> R) -> Option<R> {
        let (result, deferred) = self.deferring(action)?;
        deferred.run();
        Some(result)
    }

    /// The same for the helper, which holds another lock, and runs the user's code after that.
    pub(crate) fn deferring<R>(
        &self,
        action: impl FnOnce(&mut Engine) -> R,
    ) -> Option<(R, Deferred)> {
        let act = |engine: &mut Engine, ()| {
            engine.close_express();
            engine.merge_lane();
            Some((action(engine), std::mem::take(&mut engine.deferred)))
        };
        self.engine.with_or((), act, |_, ()| None)
    }

    #[cold]
    fn wake(&self) {
        self.engine.with(|engine| std::mem::take(&mut engine.deferred)).run();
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
        let (won, lost) = (Ordering::Acquire, Ordering::Relaxed);
        if self.task_runner.compare_exchange(0, this_thread(), won, lost).is_ok() {
            self.give_turns();
            // A callback may have closed its own endpoint, after which nobody else would end it.
            if self.with(|engine| engine.is_closing()) {
                self.give_turns();
            }
            self.task_runner.store(0, Ordering::Release);
        }
    }

    fn give_turns(self: &Arc<Self>) {
        for _ in 0..self.with(|engine| engine.tasks_due()) {
            if let Some(turn) = self.with(Engine::begin_turn) {
                self.take_turn(turn);
            }
        }
    }

    /// Goes on with closing, and says whether it has ended. If a task's callback is what closes the
    /// endpoint, that task cannot be waited for, and nobody else can end the others.
    pub(crate) fn advance_close(self: &Arc<Self>) -> bool {
        let is_in_task = self.task_runner.load(Ordering::Relaxed) == this_thread();
        if is_in_task {
            self.give_turns();
        }
        self.poll(true, |engine| engine.advance_close() && (is_in_task || !engine.has_tasks()))
    }

    fn take_turn(self: &Arc<Self>, Turn { task, queue, mut callback, refusal }: Turn) {
        let context = Context::of_task(self, queue);
        // A callback that has ended is dropped in here, as that may panic too.
        let turn = move || match refusal {
            Some(error) => Err(Err(error)),
            None => match callback(&context) {
                Poll::Pending => Ok(callback),
                Poll::Ready(outcome) => Err(outcome),
            },
        };
        match contain(turn).unwrap_or(Err(Err(Error::TaskPanicked))) {
            Ok(callback) => self.with(|engine| engine.end_turn(task, callback)),
            Err(outcome) => self.with(|engine| engine.end_task(task, outcome)),
        }
    }
}

/// A number that no other live thread has, and that is not 0.
fn this_thread() -> usize {
    thread_local!(static MARK: u8 = const { 0 });
    MARK.with(|mark| std::ptr::from_ref(mark).addr())
}
