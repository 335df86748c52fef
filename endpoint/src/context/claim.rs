//! A message that has been set aside.

use std::fmt;
use std::sync::Arc;

use super::{Context, Operation};
use crate::domain::Domain;
use crate::engine::{Claimed, ContextId, Ticket};
use crate::{Buffer, Envelope};

/// A message that only this can receive. Dropping it discards the message, and the sender completes.
#[must_use = "dropping a claim discards its message"]
pub struct Claim {
    domain: Arc<Domain>,
    context: ContextId,
    envelope: Envelope,
    claimed: Option<Claimed>,
}

impl Claim {
    pub(super) fn new(context: &Context, (envelope, claimed): (Envelope, Claimed)) -> Self {
        let domain = Arc::clone(&context.domain);
        Self { domain, context: context.id.id(), envelope, claimed: Some(claimed) }
    }

    /// The message's sender, tag and length.
    pub fn envelope(&self) -> Envelope {
        self.envelope
    }

    /// Receives the message into `buffer`. Its completion carries `token`, and
    /// comes on the context that claimed it.
    pub fn receive(mut self, buffer: impl Into<Buffer>, token: u64) {
        let (mut buffer, ticket) = (Buffer::writable(buffer), Ticket::new(self.context, token));
        if let Some(claimed) = self.claimed.take() {
            self.domain.with(|engine| engine.receive_claimed(claimed, &mut buffer, ticket));
        }
    }

    /// Like [`Claim::receive`], with a future for the completion.
    pub fn receive_async(mut self, buffer: impl Into<Buffer>) -> Operation {
        let (mut buffer, claimed) = (Buffer::writable(buffer), self.claimed.take());
        let future = self.domain.with(|engine| {
            let (future, ticket) = engine.completions().add_future(self.context);
            claimed.map(|claimed| engine.receive_claimed(claimed, &mut buffer, ticket));
            future
        });
        Operation::new(&self.domain, future, None)
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        let (mut buffer, ticket) = (Buffer::default(), Ticket::for_nobody(self.context));
        if let Some(claimed) = self.claimed.take() {
            self.domain.if_usable(|engine| engine.receive_claimed(claimed, &mut buffer, ticket));
        }
    }
}

impl fmt::Debug for Claim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Claim").field(&self.envelope).finish()
    }
}
