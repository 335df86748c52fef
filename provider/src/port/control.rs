//! A port's calls that move no data.

use std::ffi::{c_int, c_void};

use super::{Port, RX, TX};
use crate::boundary::{counted, give_bytes, given, status, unsupported};
use crate::errno::{Errno, Result, require};
use crate::info::{check_rx, check_tx};
use crate::object::Object;
use crate::sys::*;

pub static CALLS: fi_ops_ep = fi_ops_ep {
    size: size_of::<fi_ops_ep>(),
    cancel: Some(cancel),
    getopt: Some(get_option),
    setopt: Some(set_option),
    tx_ctx: Some(transmit_context),
    rx_ctx: Some(receive_context),
    rx_size_left: Some(receive_room),
    tx_size_left: unsupported!(_),
};

pub static NAMING: fi_ops_cm = fi_ops_cm {
    size: size_of::<fi_ops_cm>(),
    setname: unsupported!(_ _ _),
    getname: Some(name),
    getpeer: unsupported!(_ _ _),
    connect: unsupported!(_ _ _ _),
    listen: unsupported!(_),
    accept: unsupported!(_ _ _),
    reject: unsupported!(_ _ _ _),
    shutdown: unsupported!(_ _),
    join: unsupported!(_ _ _ _ _),
};

unsafe extern "C" fn cancel(handle: *mut fid, context: *mut c_void) -> isize {
    counted(|| {
        // SAFETY: by the contract.
        let state = &unsafe { Port::at(handle)? }.state;
        let source = |direction| state.enabled_side(direction).map(|side| side.source());
        // Reads and writes end by themselves, with no call by the peer.
        if !source(RX).is_some_and(|source| source.cancel_receive(context))
            && let Some(source) = source(TX)
        {
            source.cancel_send(context);
        }
        Ok(0)
    })
}

fn only_option(level: c_int, name: c_int) -> Result {
    let known = (level, name) == (FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV);
    if known { Ok(()) } else { Err(Errno(FI_ENOPROTOOPT)) }
}

unsafe extern "C" fn get_option(
    handle: *mut fid,
    level: c_int,
    name: c_int,
    place: *mut c_void,
    room: *mut usize,
) -> c_int {
    // SAFETY: by the contract.
    status(|| unsafe {
        only_option(level, name)?;
        let least = Port::at(handle)?.state.min_multi_recv();
        give_bytes(&least.to_ne_bytes(), place.cast(), room)
    })
}

unsafe extern "C" fn set_option(
    handle: *mut fid,
    level: c_int,
    name: c_int,
    value: *const c_void,
    len: usize,
) -> c_int {
    // SAFETY: by the contract.
    status(|| unsafe {
        only_option(level, name)?;
        require(len == size_of::<usize>(), FI_EINVAL, "FI_OPT_MIN_MULTI_RECV is a size_t")?;
        Port::at(handle)?.state.set_min_multi_recv(*given(value.cast())?);
        Ok(())
    })
}

/// A context has the size of its scalable endpoint.
fn context_size(wanted: usize, size: usize) -> Result<usize> {
    require(wanted <= size, FI_EINVAL, "give a context's size to its scalable endpoint")?;
    Ok(size)
}

unsafe extern "C" fn transmit_context(
    handle: *mut fid_ep,
    index: c_int,
    attributes: *mut fi_tx_attr,
    place: *mut *mut fid_ep,
    context: *mut c_void,
) -> c_int {
    // SAFETY: by the contract.
    status(|| unsafe {
        let port = Port::share(handle)?;
        let directory = port.state.directory();
        let grant = |wanted: &mut fi_tx_attr| -> Result<_> {
            let size = context_size(wanted.size, directory.endpoint().limits().sends)?;
            *wanted = fi_tx_attr { size, ..check_tx(*wanted, directory.caps())? };
            Ok((wanted.caps, wanted.op_flags))
        };
        let own = attributes.as_mut().map(grant).transpose()?;
        port.context(TX, index, own, context)?.publish(place)
    })
}

unsafe extern "C" fn receive_context(
    handle: *mut fid_ep,
    index: c_int,
    attributes: *mut fi_rx_attr,
    place: *mut *mut fid_ep,
    context: *mut c_void,
) -> c_int {
    // SAFETY: by the contract.
    status(|| unsafe {
        let port = Port::share(handle)?;
        let directory = port.state.directory();
        let grant = |wanted: &mut fi_rx_attr| -> Result<_> {
            let size = context_size(wanted.size, directory.endpoint().limits().receives)?;
            *wanted = fi_rx_attr { size, ..check_rx(*wanted, directory.caps())? };
            Ok((wanted.caps, wanted.op_flags))
        };
        let own = attributes.as_mut().map(grant).transpose()?;
        port.context(RX, index, own, context)?.publish(place)
    })
}

unsafe extern "C" fn receive_room(handle: *mut fid_ep) -> isize {
    // SAFETY: by the contract.
    counted(|| Ok(unsafe { Port::at(handle)? }.state.side(RX)?.source().context().receive_room()))
}

unsafe extern "C" fn name(handle: *mut fid, place: *mut c_void, room: *mut usize) -> c_int {
    // SAFETY: by the contract.
    status(|| unsafe {
        give_bytes(&Port::at(handle)?.state.directory().name().to_bytes(), place.cast(), room)
    })
}
