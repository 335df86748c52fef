//! One engine behind its lock, shared by application threads and the helper.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::task::Poll;
use std::time::Duration;

use tagwire_hal::{BiasedLock, Idle, LockError};

use crate::deferred::{Deferred, contain};
use crate::engine::{Answer, Engine, Turn};
use crate::host::Host;
use crate::inspect::Snapshot;
use crate::{Context, Error, Limits, ProtectionDomain};

pub(crate) struct Domain {
    // Fields drop in order: the queues go before their device.
    engine: BiasedLock<Engine>,
    protection: ProtectionDomain,
    limits: Limits,
    close_timeout: Duration,
    /// Written under the lock, and read by the helper without it.
    polls: AtomicU64,
    /// What `polls` was when the application last said that it stops polling.
    handed_over_at: AtomicU64,
    /// Whether the helper takes over without being told.
    has_background_progress: AtomicBool,
    /// The thread that is running tasks, or 0. Only one does, so a callback that polls does not recurse.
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
            limits,
            close_timeout,
            polls: 0.into(),
            handed_over_at: u64::MAX.into(),
            has_background_progress: true.into(),
            task_runner: 0.into(),
        }
    }

    pub(crate) fn protection(&self) -> &ProtectionDomain {
        &self.protection
    }

    pub(crate) fn host(&self) -> &Arc<Host> {
        self.protection.host()
    }

    pub(crate) fn limits(&self) -> Limits {
        self.limits
    }

    pub(crate) fn close_timeout(&self) -> Duration {
        self.close_timeout
    }

    pub(crate) fn is_poisoned(&self) -> bool {
        self.engine.is_poisoned()
    }

    // Who makes progress.

    #[inline]
    pub(crate) fn polls(&self) -> u64 {
        self.polls.load(Ordering::Relaxed)
    }

    /// Counts a poll, and gives its number. The caller holds the lock.
    #[inline]
    pub(crate) fn count_poll(&self) -> u64 {
        let polls = self.polls() + 1;
        self.polls.store(polls, Ordering::Relaxed);
        polls
    }

    /// Has the helper do the work from now until the next poll.
    pub(crate) fn hand_over(&self) {
        let polls = self.polls();
        if self.handed_over_at.swap(polls, Ordering::Release) != polls {
            self.host().wake_helper();
        }
    }

    pub(crate) fn is_handed_over(&self) -> bool {
        self.handed_over_at.load(Ordering::Acquire) == self.polls()
    }

    pub(crate) fn set_background_progress(&self, on: bool) {
        self.has_background_progress.store(on, Ordering::Release);
    }

    pub(crate) fn has_background_progress(&self) -> bool {
        self.has_background_progress.load(Ordering::Acquire)
    }

    // Taking the lock. Any call may finish something that another thread waits for. The user's code
    // that falls due by that runs once the lock is released.

    #[inline(always)]
    fn with_or<R>(
        &self,
        action: impl FnOnce(&mut Engine) -> R,
        refuse: impl FnOnce(LockError) -> R,
    ) -> R {
        let mut needs_follow_up = false;
        let result = std::mem::ManuallyDrop::new(self.engine.with_or(
            #[inline(always)]
            |engine| {
                let result = action(engine);
                needs_follow_up = engine.completions().needs_follow_up();
                result
            },
            refuse,
        ));
        if needs_follow_up {
            self.run_deferred();
        }
        std::mem::ManuallyDrop::into_inner(result)
    }

    #[cold]
    #[inline(never)]
    fn run_deferred(&self) {
        self.engine.with_or(Engine::take_deferred, |_| Deferred::default()).run();
    }

    /// For a call that can fail.
    #[inline(always)]
    pub(crate) fn try_with<T>(
        &self,
        action: impl FnOnce(&mut Engine) -> Answer<T>,
    ) -> Result<T, Error> {
        self.with_or(action, |cause| Err(Error::locked_out(cause).boxed())).map_err(|error| *error)
    }

    /// For one that cannot. It panics in a forked child, on re-entry, and after a panic inside.
    #[inline(always)]
    pub(crate) fn with<R>(&self, action: impl FnOnce(&mut Engine) -> R) -> R {
        self.with_or(action, |cause| panic!("{}", cause.explain()))
    }

    /// For a destructor, which in those cases does nothing.
    pub(crate) fn if_usable<R>(&self, action: impl FnOnce(&mut Engine) -> R) -> Option<R> {
        self.with_or(|engine| Some(action(engine)), |_| None)
    }

    /// The same for the helper, which holds another lock, and runs the user's code after that.
    pub(crate) fn deferring<R>(
        &self,
        action: impl FnOnce(&mut Engine) -> R,
    ) -> Option<(R, Deferred)> {
        self.engine.with_or(|engine| Some((action(engine), engine.take_deferred())), |_| None)
    }

    /// Whether no thread seems to hold the lock.
    pub(crate) fn seems_free(&self) -> bool {
        self.engine.seems_free()
    }

    /// Adds what it holds to a snapshot. That runs none of the user's code.
    pub(crate) fn describe(&self, snapshot: &mut Snapshot) {
        let describe = |engine: &mut Engine| (engine.describe(snapshot, self.polls()), None).1;
        let refusal = self.engine.with_or(describe, Some);
        snapshot.is_waiting |= self.is_handed_over();
        snapshot.refusal = refusal.map(|it| it.explain().into()).or(snapshot.refusal.take());
    }

    /// Makes progress, and then looks for something.
    pub(crate) fn poll<R>(self: &Arc<Self>, look: impl FnOnce(&mut Engine) -> R) -> R {
        let mut after = AfterPoll::default();
        let found = self.with(|engine| {
            let idle = engine.poll(self.count_poll());
            after = AfterPoll::new(idle, engine);
            look(engine)
        });
        self.end_poll(after);
        found
    }

    /// Does what a poll has left for when the lock is released.
    #[inline]
    pub(crate) fn end_poll(self: &Arc<Self>, AfterPoll { tasks_due, yields }: AfterPoll) {
        if tasks_due {
            self.run_tasks();
        }
        if yields {
            std::thread::yield_now();
        }
    }

    // Tasks.

    /// Gives each task that is due one turn, unless another thread is doing so.
    #[inline(never)]
    pub(crate) fn run_tasks(self: &Arc<Self>) {
        let (won, lost) = (Ordering::Acquire, Ordering::Relaxed);
        if self.task_runner.compare_exchange(0, this_thread(), won, lost).is_ok() {
            self.give_turns();
            // A callback may have closed its own endpoint, after which nobody else would end it.
            if self.with(|engine| engine.refusal().is_some()) {
                self.give_turns();
            }
            self.task_runner.store(0, Ordering::Release);
        }
    }

    fn give_turns(self: &Arc<Self>) {
        for _ in 0..self.with(|engine| engine.completions().tasks_due()) {
            if let (Some(turn), allowed) =
                self.with(|engine| (engine.completions().begin_turn(), engine.check()))
            {
                self.take_turn(turn, allowed.map_err(|error| *error));
            }
        }
    }

    /// Unless it is `allowed`, the task ends with that error instead.
    fn take_turn(
        self: &Arc<Self>,
        Turn { task, context, mut callback }: Turn,
        allowed: Result<(), Error>,
    ) {
        let context = Context::of_task(self, context);
        // A callback that has ended is dropped in here, as that may panic too.
        let turn = move || match allowed.map(|()| callback(&context)) {
            Ok(Poll::Pending) => Ok(callback),
            Ok(Poll::Ready(outcome)) => Err(outcome),
            Err(error) => Err(Err(error)),
        };
        let after = contain(turn).unwrap_or(Err(Err(Error::TaskPanicked)));
        self.with(|engine| match after {
            Ok(callback) => {
                let must_end = engine.refusal().is_some();
                engine.completions().end_turn(task, callback, must_end);
            }
            Err(outcome) => {
                let context = engine.completions().end_task(task, outcome);
                engine.drop_context(context);
            }
        });
    }

    // Closing.

    /// Goes on with closing after a poll, and says whether it has ended. If a task's callback is what
    /// closes the endpoint, that task cannot be waited for, and nobody else can end the others.
    pub(crate) fn advance_close(self: &Arc<Self>) -> bool {
        let is_in_task = self.task_runner.load(Ordering::Relaxed) == this_thread();
        if is_in_task {
            self.give_turns();
        }
        self.with(|engine| {
            engine.advance_close() && (is_in_task || !engine.completions().has_tasks())
        })
    }
}

/// What a poll leaves for when the lock is released.
#[derive(Clone, Copy, Default)]
pub(crate) struct AfterPoll {
    tasks_due: bool,
    yields: bool,
}

impl AfterPoll {
    #[inline]
    pub(crate) fn new(idle: Idle, engine: &mut Engine) -> Self {
        Self { tasks_due: engine.completions().tasks_due() > 0, yields: idle == Idle::Yield }
    }
}

/// A number that no other live thread has, and that is not 0.
fn this_thread() -> usize {
    thread_local!(static MARK: u8 = const { 0 });
    MARK.with(|mark| std::ptr::from_ref(mark).addr())
}
