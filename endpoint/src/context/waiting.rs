//! The ways to read a context's completions.

use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::task::{Poll, Wake, Waker};
use std::thread::Thread;
use std::time::Duration;

use tagwire_hal::{Device, Signal};

use super::Context;
use crate::{Completion, Error};

/// How long a wait polls before it leaves the work to the helper and sleeps.
const SPIN: Duration = Duration::from_micros(500);
/// Another thread's poll takes the work back from the helper, which may be set not to notice its end.
const LONGEST_SLEEP: Duration = Duration::from_millis(100);

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

impl Context {
    /// Makes progress, and gives the oldest unread completion. It does not block.
    #[inline(always)]
    pub fn poll(&self) -> Option<Completion> {
        match self.domain.poll_express(
            self.queue,
            #[inline(always)]
            |engine| engine.next_express(),
        ) {
            Some(found) => found,
            None => self.poll_any(),
        }
    }

    #[inline(never)]
    fn poll_any(&self) -> Option<Completion> {
        // Nothing is ever replaced, so nothing need be dropped.
        let mut found = ManuallyDrop::new(None);
        self.domain.read(
            !self.in_task,
            self.queue,
            #[inline(always)]
            |completion| {
                found = ManuallyDrop::new(Some(completion));
                false
            },
        );
        ManuallyDrop::into_inner(found)
    }

    /// Like [`Context::poll`], but adds up to `most` completions to `batch`, and says how many.
    #[inline]
    pub fn poll_many(&self, batch: &mut Vec<Completion>, most: usize) -> usize {
        let before = batch.len();
        if most == 0 {
            self.after_progress(|_| ());
        } else {
            self.poll_each_general(|completion| {
                batch.push(completion);
                batch.len() - before < most
            });
        }
        batch.len() - before
    }

    /// Like [`Context::poll`], but gives completions to `each` while there are any and it says
    /// to go on. No lock is held while `each` runs.
    pub fn poll_each(&self, mut each: impl FnMut(Completion) -> bool) {
        while self.poll().is_some_and(&mut each) {}
    }

    /// For the provider: `each` runs under the lock. Unless it says that it has done, it gave nothing.
    #[doc(hidden)]
    #[inline(always)]
    pub fn poll_each_express(&self, each: impl FnMut(Completion) -> bool) -> bool {
        let done = self.domain.poll_express(
            self.queue,
            #[inline(always)]
            |engine| engine.read_express(each),
        );
        done.is_some()
    }

    /// For the provider: like [`Context::poll_each`], but `each` runs under the lock.
    #[doc(hidden)]
    #[inline(never)]
    pub fn poll_each_general(&self, each: impl FnMut(Completion) -> bool) {
        self.domain.read(!self.in_task, self.queue, each);
    }

    /// Like [`Context::poll`], but waits up to `timeout`, asleep after the first half
    /// millisecond. In a task's callback it does not wait.
    pub fn wait(&self, timeout: Duration) -> Option<Completion> {
        let host = &self.domain.host;
        let timeout = if self.in_task { Duration::ZERO } else { timeout };
        let mut start = None;
        loop {
            // The clock costs more than a poll.
            if let Some(found) = (0..16).find_map(|_| self.poll()) {
                return Some(found);
            }
            let now = host.nic.device().now();
            let waited = now - *start.get_or_insert(now);
            if waited >= timeout {
                return None;
            }
            if waited >= SPIN && host.helper.is_some() {
                return self.sleep_until(now.saturating_add(timeout - waited));
            }
        }
    }

    fn sleep_until(&self, deadline: Duration) -> Option<Completion> {
        let waker = Waker::from(Arc::new(Unpark(std::thread::current())));
        let found = loop {
            let found = self.next_or_watch(&waker);
            match deadline.checked_sub(self.domain.host.nic.device().now()) {
                Some(left) if found.is_none() => {
                    if !self.domain.host.helper.iter().any(|helper| helper.serve_if_current()) {
                        std::thread::park_timeout(left.min(LONGEST_SLEEP));
                    }
                }
                _ => break found,
            }
        };
        self.domain.with(|engine| engine.unwatch(self.queue, &waker));
        found
    }

    fn next_or_watch(&self, waker: &Waker) -> Option<Completion> {
        let mut waker = Some(waker.clone());
        let found = self.domain.with(|engine| engine.next_or_watch(self.queue, &mut waker));
        if found.is_none() {
            self.hand_over();
        }
        found
    }

    /// Like [`Context::wait`], for any executor. Dropping the future loses no completion.
    pub async fn next(&self) -> Completion {
        std::future::poll_fn(|task| {
            let found = self.poll().or_else(|| self.next_or_watch(task.waker()));
            found.map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }

    /// A descriptor for `epoll` and its like. It becomes readable when a completion comes, and
    /// stays so until a poll finds none left. Do not read it.
    ///
    /// Each such change is a system call, from the first call of this on.
    pub fn descriptor(&self) -> Result<BorrowedFd<'_>, Error> {
        if let Some(signal) = self.signal.get() {
            return Ok(signal.as_fd());
        }
        let new = Signal::new().map_err(tagwire_hal::Error::system("make an eventfd"));
        let new = new.map_err(Error::device)?;
        let signal = self.signal.get_or_init(|| Arc::new(new));
        self.domain.with(|engine| engine.watch_with_signal(self.queue, Arc::clone(signal)));
        Ok(signal.as_fd())
    }

    /// Says that the caller is about to sleep or compute, so that the helper thread takes
    /// over at once instead of within a few milliseconds. Waits and futures do this themselves.
    pub fn hand_over(&self) {
        self.domain.hand_over();
    }
}
