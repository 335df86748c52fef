//! The messages that fit one selector, as a stream.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{self, Poll, ready};

use futures_core::{FusedStream, Stream};

use super::{Context, Operation};
use crate::domain::Domain;
use crate::{Buffer, Error, Peer, PeerFailure, Plain, Received, Selector};

/// The stream of [`Context::messages`].
///
/// It ends when the endpoint closes, or when the peer that the selector names has closed and all
/// its messages have been given. If that peer or the device fails, the last item is the error.
///
/// Two errors do not end a stream: `Error::Peer`, in a stream for anyone, stands for one message
/// whose sender died before it had come whole. `Error::TryAgain` says that the context is at its
/// limit of receives.
///
/// It posts one receive at a time, when it is polled. So, as with `MPI_Recv`, a long message whose
/// sender is stopped holds up the stream. [`Context::claim_async`] and a task for each message keep
/// senders apart. If it is dropped while that receive has a
/// message, the message completes on the context, as with a dropped [`Operation`].
#[must_use = "it receives nothing until it is polled"]
pub struct Messages<'a> {
    context: &'a Context,
    selector: Selector,
    /// What each receive is posted with.
    new_buffer: fn() -> Buffer,
    /// A source that was never inserted would be forgotten soon after it has closed.
    _source: Option<Pinned>,
    posted: Option<Operation>,
    /// Whether it has just let other tasks run, as there was no room for a receive.
    has_yielded: bool,
    has_ended: bool,
}

impl<'a> Messages<'a> {
    pub(super) fn new(context: &'a Context, selector: Selector) -> Self {
        let _source = selector.source.and_then(|peer| Pinned::new(context, peer));
        let new_buffer = Buffer::sized_on_arrival::<u8>;
        Self {
            context,
            selector,
            new_buffer,
            _source,
            posted: None,
            has_yielded: false,
            has_ended: false,
        }
    }

    /// Has each message arrive in a `Vec<T>`, which [`Buffer::into_values`] then gives with no copy.
    pub fn of<T: Plain>(mut self) -> Self {
        self.new_buffer = Buffer::sized_on_arrival::<T>;
        self
    }

    /// The next message, unless the stream has ended. Dropping this future, as a timeout does,
    /// loses nothing: the next call goes on with the same receive.
    pub async fn recv(&mut self) -> Option<Result<Received, Error>> {
        std::future::poll_fn(|task| Pin::new(&mut *self).poll_next(task)).await
    }

    fn poll_receive(&mut self, task: &mut task::Context<'_>) -> Poll<Result<Received, Error>> {
        let post = || self.context.receive_async(self.selector, (self.new_buffer)());
        let posted = self.posted.take().map_or_else(post, Ok).map_err(Error::from)?;
        let completion = ready!(Pin::new(self.posted.insert(posted)).poll(task));
        self.posted = None;
        Poll::Ready(Received::of(completion))
    }
}

impl Stream for Messages<'_> {
    type Item = Result<Received, Error>;

    fn poll_next(
        mut self: Pin<&mut Self>,
        task: &mut task::Context<'_>,
    ) -> Poll<Option<Self::Item>> {
        if self.has_ended {
            return Poll::Ready(None);
        }
        let item = ready!(self.poll_receive(task));
        // The task that would make room must run, even if the caller asks again at once.
        self.has_yielded = matches!(item, Err(Error::TryAgain(_))) && !self.has_yielded;
        if self.has_yielded {
            task.waker().wake_by_ref();
            return Poll::Pending;
        }
        // A stream for anyone loses only one message if a sender dies in the middle of it.
        self.has_ended = match &item {
            Ok(_) | Err(Error::TryAgain(_) | Error::Truncated { .. }) => false,
            Err(Error::Peer { .. }) => self.selector.source.is_some(),
            Err(_) => true,
        };
        let has_closed =
            matches!(item, Err(Error::Closed | Error::Peer { cause: PeerFailure::Closed, .. }));
        Poll::Ready(Some(item).filter(|_| !(self.has_ended && has_closed)))
    }
}

impl FusedStream for Messages<'_> {
    fn is_terminated(&self) -> bool {
        self.has_ended
    }
}

impl fmt::Debug for Messages<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Messages").field(&self.selector).finish()
    }
}

/// A peer that stays known. It borrows nothing, so an endpoint can close with a stream in scope.
struct Pinned(Arc<Domain>, Peer);

impl Pinned {
    fn new(context: &Context, peer: Peer) -> Option<Self> {
        let pinned = context.domain().if_usable(|engine| {
            let (_, address) = engine.addresses().resolve(peer).ok()?;
            engine.addresses().pin(&address).ok()
        });
        Some(Self(Arc::clone(context.domain()), pinned??))
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        self.0.if_usable(|engine| engine.addresses().unpin(self.1));
    }
}
