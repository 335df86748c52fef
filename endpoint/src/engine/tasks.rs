//! The application's own operations, and when their callbacks are due.
//!
//! A callback makes ordinary calls, so it is handed out and runs without the lock.

use std::collections::VecDeque;
use std::task::Poll;

use slab::Slab;
use tagwire_hal::Device;

use super::Engine;
use super::completions::Finished;
use super::queues::Ticket;
use crate::{Buffer, Completion, Context, Envelope, Error, Kind};

pub(crate) type Outcome = Result<Buffer, Error>;
pub(crate) type Callback = Box<dyn FnMut(&Context) -> Poll<Outcome> + Send>;

struct Task {
    ticket: Ticket,
    /// That of its own context.
    queue: u32,
    /// Absent while it runs, and once it has ended.
    callback: Option<Callback>,
    due: bool,
    /// The engine's count of calls in vain, when its turn began.
    misses: u64,
    outcome: Outcome,
}

#[derive(Default)]
pub(super) struct Tasks {
    table: Slab<Task>,
    due: VecDeque<u32>,
    /// Those whose callbacks still exist.
    pub(super) alive: usize,
}

/// One call of a callback.
pub(crate) struct Turn {
    pub(crate) task: u32,
    pub(crate) queue: u32,
    pub(crate) callback: Callback,
    /// What the task ends with instead, if the endpoint has closed or its device has failed.
    pub(crate) refusal: Option<Error>,
}

impl Engine {
    /// Takes `callback`, unless it fails.
    pub(crate) fn start_task(
        &mut self,
        callback: &mut Option<Callback>,
        ticket: Ticket,
    ) -> Result<(), Error> {
        self.check()?;
        let (queue, callback, outcome) = (self.add_queue(), callback.take(), Ok(Buffer::default()));
        let task = Task { ticket, queue, callback, due: false, misses: 0, outcome };
        let id = self.tasks.table.insert(task) as u32;
        let own = &mut self.queues[queue as usize];
        (own.task, own.watched) = (Some(id), true);
        self.queues[ticket.queue as usize].others += 1;
        self.tasks.alive += 1;
        self.schedule(id);
        Ok(())
    }

    pub(super) fn schedule(&mut self, id: u32) {
        if !std::mem::replace(&mut self.tasks.table[id as usize].due, true) {
            self.tasks.due.push_back(id);
        }
        if std::mem::take(&mut self.helper_awaits_interrupt) {
            self.nic.device().wake();
        }
    }

    pub(super) fn schedule_all(&mut self) {
        let waiting = self.tasks.table.iter().filter(|(_, task)| task.callback.is_some());
        for id in waiting.map(|(id, _)| id as u32).collect::<Vec<_>>() {
            self.schedule(id);
        }
    }

    pub(crate) fn has_tasks(&self) -> bool {
        self.tasks.alive > 0
    }

    #[inline]
    pub(crate) fn tasks_due(&self) -> usize {
        self.tasks.due.len()
    }

    /// Takes the first task off the list of those that are due. It may have ended since.
    pub(crate) fn begin_turn(&mut self) -> Option<Turn> {
        let id = self.tasks.due.pop_front()?;
        let task = self.tasks.table.get_mut(id as usize)?;
        (task.due, task.misses) = (false, self.misses);
        let (queue, callback) = (task.queue, task.callback.take()?);
        Some(Turn { task: id, queue, callback, refusal: self.refusal.clone() })
    }

    /// Takes back the callback of a task that goes on.
    pub(crate) fn end_turn(&mut self, id: u32, callback: Callback) {
        let task = &mut self.tasks.table[id as usize];
        task.callback = Some(callback);
        let queue = &self.queues[task.queue as usize];
        // Unless a completion is what it waits for, only trying again can tell.
        if queue.is_idle()
            || !queue.completions.is_empty()
            || task.misses != self.misses
            || self.refusal.is_some()
        {
            self.schedule(id);
        }
    }

    /// A task's callback is gone. It completes when the operations that it began have ended.
    pub(crate) fn end_task(&mut self, id: u32, outcome: Outcome) {
        let task = &mut self.tasks.table[id as usize];
        match task.outcome {
            Ok(_) => task.outcome = outcome,
            Err(_) => self.deferred.drop_later(outcome),
        }
        self.tasks.alive -= 1;
        let queue = task.queue;
        self.retire_queue(queue);
    }

    /// One of a task's sends has failed, and its callback will not hear of that.
    pub(super) fn spoil_task(&mut self, id: u32, error: Error) {
        let outcome = &mut self.tasks.table[id as usize].outcome;
        if outcome.is_ok() {
            self.deferred.drop_later(std::mem::replace(outcome, Err(error)));
        }
    }

    pub(super) fn finish_task(&mut self, id: u32) {
        self.deliver(Finished { kind: Kind::Task, id }, self.tasks.table[id as usize].ticket);
    }

    #[inline(never)]
    pub(super) fn take_task(&mut self, id: u32) -> Completion {
        let Task { ticket, outcome, .. } = self.tasks.table.remove(id as usize);
        self.queues[ticket.queue as usize].others -= 1;
        let (result, buffer) = match outcome {
            Ok(buffer) => (Ok(Envelope { len: buffer.size(), ..Envelope::BLANK }), buffer),
            Err(error) => (Err(error), Buffer::default()),
        };
        Completion { kind: Kind::Task, token: ticket.token, result, buffer }
    }
}
