//! Receives, peeks and claims.

use std::ffi::c_void;
use std::sync::atomic::Ordering;

use hashbrown::hash_map::Entry;
use tagwire::{Buffer, Envelope, Error, Selector};

use super::binding::Side;
use super::{Port, RX};
use crate::boundary::{Result, lock, refuse, require};
use crate::source::{Report, bare, failed, with_message};
use crate::sys::*;
use crate::token::{MANY, UNTAGGED};

impl Side {
    #[inline(always)]
    fn receive(
        &self,
        selector: Selector,
        buffer: Buffer,
        context: *mut c_void,
        flags: u64,
    ) -> Result {
        self.post(
            context,
            flags,
            0,
            #[inline(always)]
            |own, token| own.receive(selector, buffer, token),
        )
    }
}

impl Port {
    #[inline(always)]
    fn select(&self, selector: Selector, from: fi_addr_t) -> Result<Selector> {
        Ok(self.directory.source(from)?.map_or(selector, |peer| selector.from(peer)))
    }

    #[inline(always)]
    pub(super) fn receive_tagged(
        &self,
        selector: Selector,
        from: fi_addr_t,
        buffer: Buffer,
        context: *mut c_void,
        flags: Option<u64>,
    ) -> Result {
        let (side, flags) = (self.side(RX)?, flags.unwrap_or_else(|| self.default_flags(RX)));
        // Each case gets code of its own, which need not ask again whether there is a source.
        match self.directory.source(from)? {
            Some(peer) => side.receive(selector.from(peer), buffer, context, flags),
            None => side.receive(selector, buffer, context, flags),
        }
    }

    pub(super) fn receive_untagged(
        &self,
        from: fi_addr_t,
        buffer: Buffer,
        context: *mut c_void,
        flags: Option<u64>,
    ) -> Result {
        let (side, selector) = (self.side(RX)?, self.select(Selector::untagged(), from)?);
        let flags = flags.unwrap_or_else(|| self.default_flags(RX));
        if flags & FI_MULTI_RECV == 0 {
            return side
                .post(context, flags, UNTAGGED, |own, token| own.receive(selector, buffer, token));
        }
        let anyone = selector == Selector::untagged();
        require(anyone, FI_ENOSYS, "FI_MULTI_RECV takes no source; give FI_ADDR_UNSPEC")?;
        let least = self.least_room.load(Ordering::Relaxed);
        side.post(context, flags, UNTAGGED | MANY, |own, token| {
            own.receive_many(buffer, least, token)
        })
    }

    /// Its result is ready at once, and is reported even if completions are selective.
    #[inline(always)]
    pub(super) fn peek(&self, message: &fi_msg_tagged, flags: u64) -> Result {
        let side = self.side(RX)?;
        let selector =
            self.select(Selector::tag(message.tag).ignore(message.ignore), message.addr)?;
        let found = match flags & (FI_CLAIM | FI_DISCARD) {
            0 => side.source.context.probe(selector),
            _ => self.peek_and_take(side, &{ selector }, message.context, flags)?,
        };
        match found {
            Ok(None) => {
                side.queue.push_miss(message.context);
                Ok(())
            }
            Ok(Some(envelope)) => report(side, message.context, Ok(envelope)),
            Err(error) => report(side, message.context, Err(error)),
        }
    }

    #[inline(never)]
    fn peek_and_take(
        &self,
        side: &Side,
        selector: &Selector,
        context: *mut c_void,
        flags: u64,
    ) -> Result<std::result::Result<Option<Envelope>, Error>> {
        let claim = || side.source.context.claim(*selector);
        if flags & FI_DISCARD != 0 {
            return Ok(claim().map(|claim| claim.map(|own| own.envelope())));
        }
        match lock(&self.claims).entry(context.addr()) {
            Entry::Vacant(place) => {
                Ok(claim().map(|claim| claim.map(|claim| place.insert(claim).envelope())))
            }
            Entry::Occupied(_) => {
                Err(refuse(FI_EINVAL, "that context has claimed a message already"))
            }
        }
    }

    /// Receives a claimed message, or without a buffer discards it. Only the context tells
    /// which: Open MPI gives address 0, whoever sent it.
    pub(super) fn settle(
        &self,
        buffer: Option<Buffer>,
        context: *mut c_void,
        flags: u64,
    ) -> Result {
        let side = self.side(RX)?;
        let claim = lock(&self.claims).remove(&context.addr()).ok_or_else(|| {
            refuse(FI_EINVAL, "that context has no message; claim one with FI_PEEK | FI_CLAIM")
        })?;
        let Some(buffer) = buffer else {
            side.queue.push(seen(side, context, &claim.envelope()));
            return Ok(());
        };
        side.post(context, flags, 0, |_, token| {
            claim.receive(buffer, token);
            Ok(())
        })
    }
}

/// Reports a peek that has found a message, or that its source has failed.
#[inline(never)]
fn report(
    side: &Side,
    context: *mut c_void,
    found: std::result::Result<Envelope, Error>,
) -> Result {
    side.queue.push(match found {
        Ok(envelope) => seen(side, context, &envelope),
        Err(error @ Error::Peer { .. }) => failed(bare(context, FI_RECV | FI_TAGGED), error),
        Err(error) => return Err(error.into()),
    });
    Ok(())
}

fn seen(side: &Side, context: *mut c_void, message: &Envelope) -> Report {
    let entry = with_message(bare(context, FI_RECV | FI_TAGGED), message);
    Report { entry, sender: side.source.number_of(Some(message.peer)), failure: None }
}
