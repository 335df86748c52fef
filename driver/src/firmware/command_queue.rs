//! Posted commands, from when they are queued until their answers are taken.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use tagwire_hal::Device;

use super::command::{Answer, Command};
use super::slot::CommandSlot;
use crate::Error;

/// Names a posted command. Its holder must take the answer, or withdraw the command.
#[derive(Debug)]
#[must_use]
pub(crate) struct Ticket(u64);

/// Whether a thread waits for a command. The two kinds take turns, so such a thread is not held
/// up by a crowd of new connections, and does not starve them either.
#[derive(Clone, Copy)]
pub(super) enum Priority {
    Background,
    Blocking,
}

/// Runs commands one after the other. An error from any method is fatal to the NIC.
pub(super) struct CommandQueue<D: Device> {
    slot: CommandSlot<D>,
    /// By [`Priority`], oldest first.
    waiting: [VecDeque<(u64, Command)>; 2],
    /// Which of `waiting` goes next.
    turn: usize,
    running: Option<u64>,
    /// Why pages were denied to the running command, to explain the refusal that follows.
    page_shortage: Option<tagwire_hal::Error>,
    answers: BTreeMap<u64, Answer>,
    posted: u64,
    answered: u64,
}

impl<D: Device> CommandQueue<D> {
    pub(super) fn new(slot: CommandSlot<D>) -> Self {
        Self {
            slot,
            waiting: Default::default(),
            turn: 0,
            running: None,
            page_shortage: None,
            answers: BTreeMap::new(),
            posted: 0,
            answered: 0,
        }
    }

    /// Queues `command`, which the next [`Self::advance`] may start.
    pub(super) fn post(&mut self, command: Command, priority: Priority) -> Ticket {
        self.posted += 1;
        self.waiting[priority as usize].push_back((self.posted, command));
        Ticket(self.posted)
    }

    /// Takes a command back, unless the device has seen it. Says whether it did.
    pub(super) fn withdraw(&mut self, ticket: &Ticket) -> bool {
        self.waiting.iter_mut().any(|queue| {
            let found = queue.binary_search_by_key(&ticket.0, |&(id, _)| id);
            found.is_ok_and(|index| queue.remove(index).is_some())
        })
    }

    /// Advances the queue, and takes the answer to a command if that has come.
    pub(super) fn take(&mut self, ticket: &Ticket) -> Result<Option<Answer>, Error> {
        self.advance().map(|()| self.answers.remove(&ticket.0))
    }

    /// Keeps the answer that has come and starts the next command, for as long as it can.
    pub(super) fn advance(&mut self) -> Result<(), Error> {
        loop {
            if let Some(id) = self.running {
                let Some(answer) = self.slot.finish()? else { return Ok(()) };
                let shortage = self.page_shortage.take();
                self.keep(id, answer.map_err(|refusal| shortage.map_or(refusal, Error::Host)));
            }
            let Some((id, command)) = self.next() else { return Ok(()) };
            self.page_shortage = None;
            match self.slot.start(command) {
                Ok(()) => self.running = Some(id),
                Err(error) => self.keep(id, Err(error)),
            }
        }
    }

    fn next(&mut self) -> Option<(u64, Command)> {
        let kind = if self.waiting[self.turn].is_empty() { 1 - self.turn } else { self.turn };
        self.turn = 1 - kind;
        self.waiting[kind].pop_front()
    }

    fn keep(&mut self, id: u64, answer: Answer) {
        self.running = None;
        self.answered += 1;
        self.answers.insert(id, answer);
    }

    pub(super) fn note_page_shortage(&mut self, cause: tagwire_hal::Error) {
        self.page_shortage = Some(cause);
    }

    /// Fails if the running command was overdue at `now`. One that `may_await_pages` gets a second
    /// chance, because it may be late only for want of someone to serve the request.
    pub(super) fn check_deadline(
        &mut self,
        now: Duration,
        may_await_pages: bool,
    ) -> Result<(), Error> {
        if may_await_pages {
            self.slot.renew_deadline(now);
        }
        self.slot.check_deadline(now)
    }

    /// Whether firmware has a command to answer.
    pub(super) fn is_busy(&self) -> bool {
        self.running.is_some() || self.waiting.iter().any(|queue| !queue.is_empty())
    }

    /// Whether an answer has yet to be taken.
    pub(super) fn has_answers(&self) -> bool {
        !self.answers.is_empty()
    }

    /// How many commands have ended so far.
    pub(super) fn answered(&self) -> u64 {
        self.answered
    }
}
