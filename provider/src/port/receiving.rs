//! Receives, peeks and claims.

use std::ffi::c_void;

use hashbrown::hash_map::Entry;
use tagwire::{Buffer, Envelope, Error, PeerFailure, Selector};

use super::side::Side;
use super::{Port, RX};
use crate::errno::{Result, refuse, require};
use crate::job::mpich;
use crate::report::{Failure, Report, bare, with_message};
use crate::sys::*;
use crate::token::{MULTI_RECV, UNTAGGED};

#[inline]
fn select(port: &Port, selector: Selector, from: fi_addr_t) -> Result<Selector> {
    Ok(port.state.directory().source(from)?.map_or(selector, |peer| selector.from(peer)))
}

// A call would copy the selector and the buffer through memory.
#[inline(always)]
pub fn receive_tagged(
    port: &Port,
    selector: Selector,
    from: fi_addr_t,
    buffer: Buffer,
    context: *mut c_void,
    flags: Option<u64>,
) -> Result {
    let (side, selector) = (port.state.side(RX)?, select(port, selector, from)?);
    let flags = flags.unwrap_or_else(|| port.default_flags(RX));
    side.post(
        context,
        flags,
        0,
        #[inline(always)]
        |own, token| own.receive(selector, buffer, token),
    )
}

pub fn receive_untagged(
    port: &Port,
    from: fi_addr_t,
    buffer: Buffer,
    context: *mut c_void,
    flags: Option<u64>,
) -> Result {
    let (side, selector) = (port.state.side(RX)?, select(port, Selector::untagged(), from)?);
    let flags = flags.unwrap_or_else(|| port.default_flags(RX));
    if flags & FI_MULTI_RECV == 0 {
        return side
            .post(context, flags, UNTAGGED, |own, token| own.receive(selector, buffer, token));
    }
    let anyone = selector == Selector::untagged();
    require(anyone, FI_ENOSYS, "FI_MULTI_RECV takes no source; give FI_ADDR_UNSPEC")?;
    let least = port.state.min_multi_recv();
    side.post(context, flags, UNTAGGED | MULTI_RECV, |own, token| {
        own.receive_many(buffer, least, token)
    })
}

/// Its result is ready at once, and is reported even if completions are selective.
#[inline]
pub fn peek(port: &Port, message: &fi_msg_tagged, flags: u64) -> Result {
    let side = port.state.side(RX)?;
    let selector = Selector::tag(message.tag).ignore(message.ignore).passive();
    let selector = select(port, selector, message.addr)?;
    let found = match flags & (FI_CLAIM | FI_DISCARD) {
        0 => side
            .source()
            .context()
            .probe(selector)
            .map(|found| found.filter(|_| !mpich::hides(message))),
        _ => peek_and_take(port, side, selector, message.context, flags)?,
    };
    let entry = bare(message.context, FI_RECV | FI_TAGGED);
    side.queue().push(match found {
        // A peer that has closed has not failed. It only has no more messages.
        Ok(None) | Err(Error::Peer { cause: PeerFailure::Closed | PeerFailure::Removed, .. }) => {
            Report { entry, sender: None, failure: Some(Failure::NoMessage) }
        }
        Ok(Some(envelope)) => found_report(side, message.context, &envelope),
        Err(error @ Error::Peer { .. }) => Report::failed(entry, error),
        Err(error) => return Err(error.into()),
    });
    Ok(())
}

#[inline(never)]
fn peek_and_take(
    port: &Port,
    side: &Side,
    selector: Selector,
    context: *mut c_void,
    flags: u64,
) -> Result<std::result::Result<Option<Envelope>, Error>> {
    let claim = || side.source().context().claim(selector);
    if flags & FI_DISCARD != 0 {
        return Ok(claim().map(|claim| claim.map(|own| own.envelope())));
    }
    match port.state.claims().entry(context.addr()) {
        Entry::Vacant(place) => {
            Ok(claim().map(|claim| claim.map(|claim| place.insert(claim).envelope())))
        }
        Entry::Occupied(_) => Err(refuse(FI_EINVAL, "that context has claimed a message already")),
    }
}

/// Receives a claimed message, or without a buffer discards it. Only the context tells
/// which: Open MPI gives address 0, whoever sent it.
pub fn receive_claimed(
    port: &Port,
    buffer: Option<Buffer>,
    context: *mut c_void,
    flags: u64,
) -> Result {
    let side = port.state.side(RX)?;
    let claim = port.state.claims().remove(&context.addr()).ok_or_else(|| {
        refuse(FI_EINVAL, "that context has no message; claim one with FI_PEEK | FI_CLAIM")
    })?;
    let Some(buffer) = buffer else {
        if side.reports(flags) {
            side.queue().push(found_report(side, context, &claim.envelope()));
        }
        return Ok(());
    };
    side.post(context, flags, 0, |_, token| {
        claim.receive(buffer, token);
        Ok(())
    })
}

#[inline(never)]
fn found_report(side: &Side, context: *mut c_void, message: &Envelope) -> Report {
    let entry = with_message(bare(context, FI_RECV | FI_TAGGED), message);
    side.source().success(entry, Some(message.peer))
}
