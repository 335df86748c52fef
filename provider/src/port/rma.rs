//! One-sided reads and writes. Each completes once its bytes are in place.

use std::ptr::null_mut;

use tagwire::Buffer;

use super::buffers::{self, single, vector};
use super::messages::{Bytes, Opaque};
use super::sending::remote_data;
use super::{Port, TX};
use crate::boundary::{array, given};
use crate::errno::{Result, refuse, require};
use crate::sys::*;
use crate::token::SILENT;

pub static CALLS: fi_ops_rma = fi_ops_rma {
    size: size_of::<fi_ops_rma>(),
    read: Some(read),
    readv: Some(readv),
    readmsg: Some(readmsg),
    write: Some(write),
    writev: Some(writev),
    writemsg: Some(writemsg),
    inject: Some(inject),
    writedata: Some(writedata),
    injectdata: Some(injectdata),
};

/// A place in a peer's memory.
#[derive(Clone, Copy)]
struct Remote {
    peer: fi_addr_t,
    offset: u64,
    key: u64,
}

/// Whether a write has an entry.
#[derive(Clone, Copy)]
enum Reporting {
    /// With this context, as these flags say, or else the port's.
    Flags(Opaque, Option<u64>),
    /// Only if it fails.
    Injected,
}

fn start_read(
    port: &Port,
    remote: Remote,
    buffer: Buffer,
    context: Opaque,
    flags: Option<u64>,
) -> Result {
    let (side, peer) = (port.state.side(TX)?, port.state.directory().destination(remote.peer)?);
    let flags = flags.unwrap_or_else(|| port.default_flags(TX));
    side.fence_if_asked(peer, flags)?;
    side.post(context, flags, 0, |own, token| {
        own.read(peer, remote.key.into(), remote.offset, buffer, token)
    })
}

fn start_write(
    port: &Port,
    remote: Remote,
    buffer: Buffer,
    data: Option<u64>,
    reporting: Reporting,
) -> Result {
    let (side, peer) = (port.state.side(TX)?, port.state.directory().destination(remote.peer)?);
    let (context, flags, marks) = match reporting {
        Reporting::Flags(context, flags) => (context, flags.unwrap_or(port.default_flags(TX)), 0),
        Reporting::Injected => (null_mut(), FI_INJECT, SILENT),
    };
    let buffer = if flags & FI_INJECT == 0 { buffer } else { buffers::injected(buffer)? };
    side.fence_if_asked(peer, flags)?;
    let Remote { key, offset, .. } = remote;
    side.post(context, flags, marks, |own, token| match data {
        Some(data) => own.write_with_wide_notice(peer, key.into(), offset, buffer, data, token),
        None => own.write(peer, key.into(), offset, buffer, token),
    })
}

/// # Safety
/// The contract of `fi_readmsg` or `fi_writemsg`.
unsafe fn both_ends(message: &fi_msg_rma) -> Result<(Remote, Buffer)> {
    // SAFETY: as the caller promises.
    let (places, buffer) = unsafe {
        (array(message.rma_iov, message.rma_iov_count), vector(message.msg_iov, message.iov_count)?)
    };
    let [fi_rma_iov { addr, len, key }] = *places else {
        return Err(refuse(FI_EINVAL, "a read or a write has one remote part"));
    };
    require(buffers::len(&buffer) <= len, FI_EINVAL, "the remote part is shorter than the local")?;
    Ok((Remote { peer: message.addr, offset: addr, key }, buffer))
}

data_calls! {
    fn read(port, start: Opaque, len: usize, _desc: Opaque, peer: u64, offset: u64, key: u64, context: Opaque) {
        start_read(port, Remote { peer, offset, key }, single(start, len)?, context, None)
    }

    fn readv(port, parts: *const iovec, _desc: *mut Opaque, count: usize, peer: u64, offset: u64, key: u64, context: Opaque) {
        start_read(port, Remote { peer, offset, key }, vector(parts, count)?, context, None)
    }

    fn readmsg(port, message: *const fi_msg_rma, flags: u64) {
        let message = given(message)?;
        require(remote_data(flags, 0)?.is_none(), FI_EBADFLAGS, "a read has no remote data")?;
        let (remote, buffer) = both_ends(message)?;
        start_read(port, remote, buffer, message.context, Some(flags))
    }

    fn write(port, start: Bytes, len: usize, _desc: Opaque, peer: u64, offset: u64, key: u64, context: Opaque) {
        start_write(port, Remote { peer, offset, key }, single(start, len)?, None, Reporting::Flags(context, None))
    }

    fn writedata(port, start: Bytes, len: usize, _desc: Opaque, data: u64, peer: u64, offset: u64, key: u64, context: Opaque) {
        start_write(port, Remote { peer, offset, key }, single(start, len)?, Some(data), Reporting::Flags(context, None))
    }

    fn writev(port, parts: *const iovec, _desc: *mut Opaque, count: usize, peer: u64, offset: u64, key: u64, context: Opaque) {
        start_write(port, Remote { peer, offset, key }, vector(parts, count)?, None, Reporting::Flags(context, None))
    }

    fn writemsg(port, message: *const fi_msg_rma, flags: u64) {
        let message = given(message)?;
        let (data, (remote, buffer)) = (remote_data(flags, message.data)?, both_ends(message)?);
        start_write(port, remote, buffer, data, Reporting::Flags(message.context, Some(flags)))
    }

    fn inject(port, start: Bytes, len: usize, peer: u64, offset: u64, key: u64) {
        start_write(port, Remote { peer, offset, key }, single(start, len)?, None, Reporting::Injected)
    }

    fn injectdata(port, start: Bytes, len: usize, data: u64, peer: u64, offset: u64, key: u64) {
        start_write(port, Remote { peer, offset, key }, single(start, len)?, Some(data), Reporting::Injected)
    }
}
