//! Sends and injects.

use std::ffi::c_void;

use tagwire::{Buffer, Header, Peer};

use super::side::Side;
use super::{Port, TX, buffers};
use crate::errno::{Result, require};
use crate::info::{LEVELS, TX_FLAGS};
use crate::job::mpich;
use crate::report::{Report, bare};
use crate::sys::*;
use crate::token::{SILENT, UNTAGGED};

/// A message, apart from its bytes.
#[derive(Clone, Copy)]
pub struct Label {
    pub to: fi_addr_t,
    pub tag: Option<u64>,
    pub data: Option<u64>,
}

impl Label {
    #[inline]
    fn header(self) -> Header {
        let header = self.tag.map_or(Header::untagged(), Header::tag);
        self.data.map_or(header, |data| header.wide_data(data))
    }

    #[inline]
    fn marks(self) -> u64 {
        if self.tag.is_some() { 0 } else { UNTAGGED }
    }
}

/// Has a send complete at the level that `flags` ask for. With none, that is when the peer's NIC
/// has the message.
#[inline]
fn at_level(header: Header, flags: u64) -> Header {
    match flags & LEVELS {
        FI_INJECT_COMPLETE => header.buffered(),
        asked if asked & FI_MATCH_COMPLETE != 0 => header.confirmed().synchronous(),
        asked if asked & FI_DELIVERY_COMPLETE != 0 => header.confirmed(),
        _ => header,
    }
}

/// The remote data of a call that takes flags, once those are found to be supported.
#[inline]
pub fn remote_data(flags: u64, data: u64) -> Result<Option<u64>> {
    let known = flags & !(TX_FLAGS | FI_REMOTE_CQ_DATA | FI_FENCE | FI_MORE | FI_SEND) == 0;
    require(known, FI_EBADFLAGS, "a send or a write has a flag that is not supported")?;
    Ok((flags & FI_REMOTE_CQ_DATA != 0).then_some(data))
}

// Each C call knows its own tag, data and flags, so inlining removes most of the branches.
#[inline(always)]
pub fn send(
    port: &Port,
    label: Label,
    mut buffer: Buffer,
    context: *mut c_void,
    flags: Option<u64>,
) -> Result {
    let side = port.state.side(TX)?;
    let flags = flags.unwrap_or_else(|| port.default_send_flags(label.tag.is_some()));
    let (peer, header) = (port.state.directory().destination(label.to)?, label.header());
    if flags & (FI_INJECT | FI_FENCE) != 0 {
        buffer = if flags & FI_INJECT == 0 { buffer } else { buffers::injected(buffer)? };
        side.fence_if_asked(peer, flags)?;
    }
    let (header, marks) = (at_level(header, side.source().raise_level(flags)), label.marks());
    let header = if flags & FI_MORE == 0 { header } else { header.more() };
    if label.tag.is_none() && mpich::needs_sends_reported_first() && side.reports(flags) {
        return send_copy(side, peer, header, buffer, context);
    }
    side.post(context, flags, marks, |own, token| own.send(peer, header, buffer, token))
}

/// Sends an untagged copy, and reports that at once. A failure gets an entry with no context.
#[cold]
fn send_copy(
    side: &Side,
    peer: Peer,
    header: Header,
    buffer: Buffer,
    context: *mut c_void,
) -> Result {
    let copy = buffer.into_vec();
    let entry = fi_cq_tagged_entry { len: copy.len(), ..bare(context, FI_SEND | FI_MSG) };
    // After this, the queue gives its backlog before anything newer.
    side.queue().collect(side.source(), None);
    side.post(std::ptr::null_mut(), 0, UNTAGGED | SILENT, |own, token| {
        let report = Report { entry, sender: None, failure: None };
        own.send(peer, header, copy, token).map(|_| side.queue().push(report))
    })
}

#[inline(always)]
pub fn inject(port: &Port, label: Label, bytes: &[u8]) -> Result {
    let side = port.state.side(TX)?;
    let (peer, header) = (port.state.directory().destination(label.to)?, label.header());
    if side.source().counts_sends() {
        return inject_counted(
            side,
            peer,
            at_level(header, side.source().raise_level(port.default_flags(TX))),
            label.marks(),
            bytes,
        );
    }
    Ok(side.source().context().inject(peer, header, bytes)?)
}

/// A counter must tell success from failure, and only a send has a completion for both.
#[inline(never)]
fn inject_counted(side: &Side, peer: Peer, header: Header, marks: u64, bytes: &[u8]) -> Result {
    let (context, copy) = (std::ptr::null_mut(), buffers::copy_of(bytes)?);
    side.post(context, 0, marks | SILENT, |own, token| own.send(peer, header, copy, token))
}
