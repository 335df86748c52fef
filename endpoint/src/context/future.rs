//! Operations that are awaited one by one.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{self, Poll};

use super::Context;
use crate::domain::Domain;
use crate::engine::{Callback, Engine, Ticket, Transfer};
use crate::{Buffer, Completion, Error, Header, Key, Kind, Peer, Rejected, Request, Selector};

/// An operation that has started, as a future for any executor.
///
/// It holds its place under the limits until it has been awaited. If it is dropped first, a
/// receive is withdrawn and anything else goes on. A receive that has taken a message by then
/// completes on its context, with the token [`Completion::ABANDONED`].
#[must_use = "dropping a receive withdraws it, and only a completion gives the buffer back"]
pub struct Operation {
    domain: Arc<Domain>,
    /// Until it has been awaited.
    promise: Option<u32>,
    receive: Option<Request>,
}

impl Context {
    fn promise<E>(
        &self,
        start: impl FnOnce(&mut Engine, Ticket) -> Result<Option<Request>, E>,
    ) -> Result<Operation, E> {
        let (promise, receive) = self.domain.with(|engine| engine.promise(self.queue, start))?;
        Ok(Operation { domain: Arc::clone(&self.domain), promise: Some(promise), receive })
    }

    /// Like [`Context::send`], with a future for the completion.
    pub fn send_async(
        &self,
        peer: Peer,
        header: impl Into<Header>,
        buffer: impl Into<Buffer>,
    ) -> Result<Operation, Rejected> {
        let (header, buffer) = (header.into(), buffer.into());
        self.promise(|engine, ticket| engine.send(peer, header, buffer, ticket).map(|()| None))
    }

    /// Like [`Context::receive`], with a future for the completion.
    pub fn receive_async(
        &self,
        selector: Selector,
        buffer: impl Into<Buffer>,
    ) -> Result<Operation, Rejected> {
        let buffer = buffer.into();
        self.promise(|engine, ticket| engine.receive(selector, buffer, ticket).map(Some))
    }

    /// Like [`Context::read`], with a future for the completion.
    pub fn read_async(
        &self,
        peer: Peer,
        key: Key,
        offset: u64,
        buffer: impl Into<Buffer>,
    ) -> Result<Operation, Rejected> {
        self.transfer_async(
            Transfer { kind: Kind::Read, peer, key, offset, notice: None },
            buffer.into(),
        )
    }

    /// Like [`Context::write`], with a future for the completion.
    pub fn write_async(
        &self,
        peer: Peer,
        key: Key,
        offset: u64,
        buffer: impl Into<Buffer>,
    ) -> Result<Operation, Rejected> {
        self.transfer_async(
            Transfer { kind: Kind::Write, peer, key, offset, notice: None },
            buffer.into(),
        )
    }

    fn transfer_async(&self, transfer: Transfer, buffer: Buffer) -> Result<Operation, Rejected> {
        self.promise(|engine, ticket| engine.transfer(transfer, buffer, ticket).map(|()| None))
    }

    /// Like [`Context::start`], with a future for the completion.
    pub fn start_async(
        &self,
        callback: impl FnMut(&Self) -> Poll<Result<Buffer, Error>> + Send + 'static,
    ) -> Result<Operation, Error> {
        let mut callback: Option<Callback> = Some(Box::new(callback));
        let operation =
            self.promise(|engine, ticket| engine.start_task(&mut callback, ticket).map(|()| None))?;
        self.domain.run_tasks();
        Ok(operation)
    }
}

impl Future for Operation {
    type Output = Completion;

    /// # Panics
    /// If it has given its completion already.
    fn poll(mut self: Pin<&mut Self>, task: &mut task::Context<'_>) -> Poll<Completion> {
        let promise = self.promise.expect("an operation completes only once");
        let mut waker = Some(task.waker().clone());
        let Some(completion) = self.domain.poll(true, |engine| engine.collect(promise, &mut waker))
        else {
            self.domain.hand_over();
            return Poll::Pending;
        };
        self.promise = None;
        Poll::Ready(completion)
    }
}

impl Drop for Operation {
    fn drop(&mut self) {
        if let Some(promise) = self.promise {
            self.domain.unless_poisoned(|engine| engine.drop_promise(promise, self.receive));
        }
    }
}

impl fmt::Debug for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Operation").field("awaited", &self.promise.is_none()).finish()
    }
}
