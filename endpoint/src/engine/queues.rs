//! Each context's queue of completions, and those who wait on it.
//!
//! Wakers run foreign code, even when they are dropped. So they are only moved
//! here, and whoever holds the lock deals with them after leaving it.

use std::sync::Arc;
use std::task::Waker;

use tagwire_hal::{Fifo, Signal};

use super::Engine;
use super::completions::Finished;
use crate::{Completion, Error, Kind};

/// Who reads an operation's completion.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Reader {
    Queue,
    /// The token is the number of its promise.
    Future,
    /// It is an inject, and holds no place in any queue.
    Inject,
    /// It is a claim that was discarded.
    Nobody,
    /// It is a buffer for many messages.
    Pieces,
    /// It is one of those messages, and until it ends the token is the number of that receive.
    Piece,
}

/// Where an operation's completion goes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Ticket {
    pub(super) token: u64,
    pub(super) queue: u32,
    pub(super) reader: Reader,
}

impl Ticket {
    #[inline]
    pub(crate) fn new(queue: u32, token: u64) -> Self {
        Self { token, queue, reader: Reader::Queue }
    }

    pub(crate) fn for_nobody(queue: u32) -> Self {
        Self { token: 0, queue, reader: Reader::Nobody }
    }
}

/// The context that posted an inject. It may be gone by the time that the inject fails.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Injector {
    pub(crate) queue: u32,
    pub(crate) serial: u32,
}

#[derive(Default)]
pub(super) struct Queue {
    pub(super) serial: u32,
    pub(super) completions: Fifo<Finished>,
    /// Receives and claims whose completions have not been read.
    pub(super) receives: usize,
    /// All its other such operations.
    pub(super) others: usize,
    /// Whether a completion may need more than to be queued.
    pub(super) watched: bool,
    /// Its context is gone. It stays until its operations have ended.
    retired: bool,
    /// The task whose own context this is.
    pub(super) task: Option<u32>,
    wakers: Vec<Waker>,
    signal: Option<Arc<Signal>>,
    raised: bool,
}

impl Queue {
    pub(super) fn is_idle(&self) -> bool {
        self.receives == 0 && self.others == 0
    }

    /// If so, all that the NIC has finished is queued at once, so that the descriptor shows it.
    #[inline(always)]
    pub(super) fn has_descriptor(&self) -> bool {
        self.signal.is_some()
    }

    fn raise(&mut self) {
        if let Some(signal) = &self.signal
            && !std::mem::replace(&mut self.raised, true)
        {
            signal.raise();
        }
    }

    #[cold]
    fn lower(&mut self) {
        self.raised = false;
        self.signal.iter().for_each(|signal| signal.lower());
    }
}

impl Engine {
    pub(crate) fn add_queue(&mut self) -> u32 {
        self.queues_made = self.queues_made.wrapping_add(1);
        self.queues.insert(Queue { serial: self.queues_made, ..Queue::default() }) as u32
    }

    pub(crate) fn serial_of(&self, queue: u32) -> u32 {
        self.queues[queue as usize].serial
    }

    /// Withdraws a queue's receives, and throws its completions away from now on.
    pub(crate) fn retire_queue(&mut self, id: u32) {
        self.give_up_notices(id);
        let queue = &mut self.queues[id as usize];
        (queue.retired, queue.watched, queue.signal) = (true, true, None);
        self.deferred.wake(queue.wakers.drain(..));
        // This keeps it until the end of the function.
        queue.others += 1;
        while let Some(finished) = self.queues[id as usize].completions.pop_front() {
            self.discard(finished, id);
        }
        if self.queues[id as usize].receives > 0 {
            let its_own = |ticket: Ticket| ticket.queue == id && ticket.reader != Reader::Future;
            for receive in self.unfinished_receives(its_own) {
                self.withdraw(receive, None);
            }
            self.settle_list();
        }
        self.queues[id as usize].others -= 1;
        self.release_if_unused(id);
    }

    pub(super) fn release_if_unused(&mut self, id: u32) {
        let queue = &self.queues[id as usize];
        if queue.retired
            && queue.is_idle()
            && let Some(task) = self.queues.remove(id as usize).task
        {
            self.finish_task(task);
        }
    }

    /// Hands out a queue's oldest completion.
    pub(super) fn next_completion(&mut self, queue: u32) -> Option<Completion> {
        self.next_finished(queue).map(|finished| self.take(finished))
    }

    #[inline(always)]
    pub(super) fn next_finished(&mut self, queue: u32) -> Option<Finished> {
        let queue = &mut self.queues[queue as usize];
        let finished = queue.completions.pop_front();
        if finished.is_none() && queue.raised {
            queue.lower();
        }
        finished
    }

    /// Queues a completion, and tells whoever waits for one.
    pub(super) fn announce(&mut self, finished: Finished, id: u32) {
        let queue = &mut self.queues[id as usize];
        if queue.retired {
            return self.discard(finished, id);
        }
        queue.completions.push_back(finished);
        queue.raise();
        self.deferred.wake(queue.wakers.drain(..));
        queue.watched = queue.task.is_some() || queue.signal.is_some();
        if let Some(task) = queue.task {
            self.schedule(task);
        }
    }

    /// Ends an operation whose completion nobody will read. A failure to deliver is still told.
    pub(super) fn discard(&mut self, finished: Finished, queue: u32) {
        let completion = self.take(finished);
        let lost = match (completion.kind, &completion.result) {
            (Kind::Send | Kind::Write | Kind::Inject, Err(error)) => Some(error),
            (Kind::Task, Err(error @ (Error::Peer { .. } | Error::AccessDenied(_)))) => Some(error),
            _ => None,
        };
        match (lost, self.queues[queue as usize].task) {
            (Some(error), Some(task)) => self.spoil_task(task, error.clone()),
            (Some(_), None) => self.undelivered += 1,
            (None, _) => {}
        }
        self.deferred.drop_later(completion);
        self.release_if_unused(queue);
    }

    /// Has `signal` raised whenever the queue has completions.
    pub(crate) fn watch_with_signal(&mut self, id: u32, signal: Arc<Signal>) {
        let queue = &mut self.queues[id as usize];
        (queue.signal, queue.watched) = (Some(signal), true);
        if !queue.completions.is_empty() {
            queue.raise();
        }
    }

    /// Gives the oldest completion. If there is none, it may take `waker`, to be woken by the next.
    pub(crate) fn next_or_watch(
        &mut self,
        id: u32,
        waker: &mut Option<Waker>,
    ) -> Option<Completion> {
        let found = self.next_completion(id);
        let queue = &mut self.queues[id as usize];
        let is_new = |new: &mut Waker| !queue.wakers.iter().any(|old| old.will_wake(new));
        if found.is_none() {
            let waker = waker.take_if(is_new);
            queue.wakers.extend(waker);
            queue.watched = true;
        }
        found
    }

    /// Gives a waker back if it has not been woken.
    pub(crate) fn unwatch(&mut self, id: u32, waker: &Waker) -> Option<Waker> {
        let wakers = &mut self.queues[id as usize].wakers;
        wakers.iter().position(|old| old.will_wake(waker)).map(|at| wakers.swap_remove(at))
    }
}
