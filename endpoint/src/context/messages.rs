//! The messages that fit one selector, as a stream.

use std::pin::Pin;
use std::task::{self, Poll, ready};

use futures_core::{FusedStream, Stream};

use super::{Context, Operation};
use crate::{Buffer, Error, PeerFailure, Received, Selector};

/// The stream of [`Context::messages`].
///
/// It ends when the endpoint closes, or when the peer that the selector names has closed and all
/// its messages have been given. If that peer or the device fails, the last item is the error.
///
/// It posts one receive at a time, when it is polled. If it is dropped while that receive has a
/// message, the message completes on the context, as with a dropped [`Operation`].
#[derive(Debug)]
#[must_use = "it receives nothing until it is polled"]
pub struct Messages<'a> {
    context: &'a Context,
    selector: Selector,
    posted: Option<Operation>,
    has_ended: bool,
}

impl<'a> Messages<'a> {
    pub(super) fn new(context: &'a Context, selector: Selector) -> Self {
        Self { context, selector, posted: None, has_ended: false }
    }

    /// The next message, unless the stream has ended. Dropping this future, as a timeout does,
    /// loses nothing: the next call goes on with the same receive.
    pub async fn recv(&mut self) -> Option<Result<Received, Error>> {
        std::future::poll_fn(|task| Pin::new(&mut *self).poll_next(task)).await
    }

    fn poll_receive(&mut self, task: &mut task::Context<'_>) -> Poll<Result<Received, Error>> {
        let post = || self.context.receive_async(self.selector, Buffer::sized_on_arrival::<u8>());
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
