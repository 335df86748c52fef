//! The engine's half of a future.

use std::task::Waker;

use super::Engine;
use super::completions::Finished;
use super::queues::{Reader, Ticket};
use crate::{Completion, Kind, Peer, Request};

pub(super) enum Promise {
    Awaited(Option<Waker>),
    /// The operation has ended, and holds its place in this queue.
    Kept(Finished, u32),
    Dropped,
}

impl Engine {
    /// Has `start` begin an operation whose completion goes to a new promise, and gives its number.
    pub(crate) fn promise<T, E>(
        &mut self,
        queue: u32,
        start: impl FnOnce(&mut Self, Ticket) -> Result<T, E>,
    ) -> Result<(u32, T), E> {
        let id = self.promises.insert(Promise::Awaited(None));
        let started = start(self, Ticket { token: id as u64, queue, reader: Reader::Future });
        started.map(|value| (id as u32, value)).inspect_err(|_| drop(self.promises.remove(id)))
    }

    pub(super) fn keep_promise(&mut self, finished: Finished, ticket: Ticket) {
        let id = ticket.token as usize;
        match std::mem::replace(&mut self.promises[id], Promise::Kept(finished, ticket.queue)) {
            Promise::Awaited(waker) => self.deferred.wake(waker),
            Promise::Kept(..) | Promise::Dropped => drop(self.drop_promise(id as u32, None)),
        }
    }

    /// Gives the completion and ends the promise, or else swaps `waker` with the one that it has.
    pub(crate) fn collect(&mut self, id: u32, waker: &mut Option<Waker>) -> Option<Completion> {
        match &mut self.promises[id as usize] {
            Promise::Awaited(old) => std::mem::swap(old, waker),
            &mut Promise::Kept(finished, queue) => {
                self.promises.remove(id as usize);
                let completion = Completion { token: 0, ..self.take(finished) };
                self.release_if_unused(queue);
                return Some(completion);
            }
            Promise::Dropped => {}
        }
        None
    }

    /// Nobody waits any more. A receive is withdrawn, and if it has a message that goes to its context.
    pub(crate) fn drop_promise(&mut self, id: u32, receive: Option<Request>) -> Option<Waker> {
        match std::mem::replace(&mut self.promises[id as usize], Promise::Dropped) {
            Promise::Awaited(waker) => {
                receive.into_iter().for_each(|request| self.cancel(request));
                return waker;
            }
            Promise::Kept(finished, queue) => {
                self.promises.remove(id as usize);
                let receive = (finished.kind == Kind::Receive)
                    .then(|| &mut self.receives.table[finished.id as usize]);
                if let Some(receive) =
                    receive.filter(|receive| receive.message.peer != Peer::NOBODY)
                {
                    receive.ticket = Ticket::new(queue, Completion::ABANDONED);
                    self.announce(finished, queue);
                } else {
                    self.discard(finished, queue);
                }
            }
            Promise::Dropped => {}
        }
        None
    }
}
