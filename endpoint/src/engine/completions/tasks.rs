//! The application's own operations, and when their callbacks are due.
//!
//! A callback makes ordinary calls, so it is handed out and runs without the lock.

use std::collections::VecDeque;
use std::task::Poll;

use slab::Slab;

use super::Ticket;
use crate::engine::handles::{Handle, TaskId, WeakContext};
use crate::{Buffer, Context, Error};

pub(crate) type Outcome = Result<Buffer, Error>;
pub(crate) type Callback = Box<dyn FnMut(&Context) -> Poll<Outcome> + Send>;

struct Task {
    ticket: Ticket,
    context: WeakContext,
    /// Absent while it runs, and once it has ended.
    callback: Option<Callback>,
    is_due: bool,
    /// The count of calls in vain, when its turn began.
    misses: u64,
    outcome: Outcome,
}

/// One call of a callback.
pub(crate) struct Turn {
    pub(crate) task: TaskId,
    /// The task's own.
    pub(crate) context: WeakContext,
    pub(crate) callback: Callback,
}

#[derive(Default)]
pub(super) struct Tasks {
    table: Slab<Task>,
    due: VecDeque<TaskId>,
    /// Those whose callbacks still exist.
    alive: usize,
    /// Calls that came to nothing, and that only trying again will help.
    misses: u64,
}

impl Tasks {
    pub(super) fn insert(
        &mut self,
        callback: Callback,
        ticket: Ticket,
        context: WeakContext,
    ) -> TaskId {
        self.alive += 1;
        let (callback, outcome) = (Some(callback), Ok(Buffer::default()));
        let task = Task { ticket, context, callback, is_due: false, misses: 0, outcome };
        (self.table.insert(task) as u32).into()
    }

    pub(super) fn alive(&self) -> usize {
        self.alive
    }

    #[inline]
    pub(super) fn due(&self) -> usize {
        self.due.len()
    }

    #[inline]
    pub(super) fn note_miss(&mut self) {
        self.misses += 1;
    }

    pub(super) fn context_of(&self, id: TaskId) -> WeakContext {
        self.table[id.index()].context
    }

    pub(super) fn schedule(&mut self, id: TaskId) {
        if !std::mem::replace(&mut self.table[id.index()].is_due, true) {
            self.due.push_back(id);
        }
    }

    /// Those that wait for their next turn.
    pub(super) fn parked(&self) -> Vec<TaskId> {
        let parked = self.table.iter().filter(|(_, task)| task.callback.is_some());
        parked.map(|(index, _)| (index as u32).into()).collect()
    }

    /// Takes the first task off the list of those that are due. It may have ended since.
    pub(super) fn begin_turn(&mut self) -> Option<Turn> {
        let id = self.due.pop_front()?;
        let task = self.table.get_mut(id.index())?;
        (task.is_due, task.misses) = (false, self.misses);
        Some(Turn { task: id, context: task.context, callback: task.callback.take()? })
    }

    /// Takes a callback back, and says whether any call came to nothing during its turn.
    pub(super) fn end_turn(&mut self, id: TaskId, callback: Callback) -> bool {
        let task = &mut self.table[id.index()];
        task.callback = Some(callback);
        task.misses != self.misses
    }

    /// Its callback is gone.
    pub(super) fn end(&mut self) {
        self.alive -= 1;
    }

    /// The first error stands. Gives the outcome that does not.
    pub(super) fn set_outcome(&mut self, id: TaskId, outcome: Outcome) -> Outcome {
        match &mut self.table[id.index()].outcome {
            Err(_) => outcome,
            earlier => std::mem::replace(earlier, outcome),
        }
    }

    pub(super) fn remove(&mut self, id: TaskId) -> (Ticket, Outcome) {
        let Task { ticket, outcome, .. } = self.table.remove(id.index());
        (ticket, outcome)
    }
}
