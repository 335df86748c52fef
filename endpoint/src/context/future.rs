//! Operations that are awaited one by one.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{self, Poll};

use crate::domain::Domain;
use crate::engine::FutureId;
use crate::{Completion, Request};

/// An operation that has started, as a future for any executor.
///
/// It holds its place under the limits until it has been awaited. If it is dropped first, a
/// receive is withdrawn and anything else goes on. A receive that has taken a message by then
/// completes on its context, with the token [`Completion::ABANDONED`].
#[must_use = "dropping a receive withdraws it, and only a completion gives the buffer back"]
pub struct Operation {
    domain: Arc<Domain>,
    /// Until it has been awaited.
    future: Option<FutureId>,
    receive: Option<Request>,
}

impl Operation {
    pub(super) fn new(domain: &Arc<Domain>, future: FutureId, receive: Option<Request>) -> Self {
        Self { domain: Arc::clone(domain), future: Some(future), receive }
    }
}

impl Future for Operation {
    type Output = Completion;

    /// # Panics
    /// If it has given its completion already.
    fn poll(mut self: Pin<&mut Self>, task: &mut task::Context<'_>) -> Poll<Completion> {
        let future = self.future.expect("an operation completes only once");
        let mut waker = Some(task.waker().clone());
        let Some(completion) =
            self.domain.poll(|engine| engine.completions().poll_future(future, &mut waker))
        else {
            self.domain.hand_over();
            return Poll::Pending;
        };
        self.future = None;
        Poll::Ready(completion)
    }
}

impl Drop for Operation {
    fn drop(&mut self) {
        if let Some(future) = self.future {
            self.domain.if_usable(|engine| {
                // The waker is dropped once the lock has been released.
                let waker = engine.completions().drop_future(future);
                self.receive.into_iter().for_each(|request| engine.cancel(request));
                waker
            });
        }
    }
}

impl fmt::Debug for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Operation").field("awaited", &self.future.is_none()).finish()
    }
}
