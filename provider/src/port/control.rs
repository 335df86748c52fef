//! A port's calls that move no data.

use std::ffi::{c_int, c_void};
use std::sync::atomic::Ordering;

use super::{Port, RX, TX};
use crate::boundary::{
    Errno, Result, counted, give_bytes, given, refuse, require, status, unsupported,
};
use crate::info::{RX_FLAGS, TX_FLAGS};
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

impl Port {
    /// # Safety
    /// `flags` is null or can be read and written.
    pub(super) unsafe fn control_flags(&self, command: c_int, flags: *mut u64) -> Result {
        // SAFETY: as the caller promises.
        let wanted = *unsafe { given(flags) }?;
        let (direction, known) = match wanted & (FI_SEND | FI_RECV) {
            FI_SEND => (TX, TX_FLAGS),
            FI_RECV => (RX, RX_FLAGS),
            _ => return Err(refuse(FI_EINVAL, "give either FI_TRANSMIT or FI_RECV")),
        };
        if command == FI_GETOPSFLAG {
            // SAFETY: as the caller promises.
            unsafe { flags.write(self.default_flags(direction)) };
        } else {
            let wanted = wanted & !(FI_SEND | FI_RECV);
            require(wanted & !known == 0, FI_EBADFLAGS, "one of those flags is not supported")?;
            self.flags[direction].store(wanted, Ordering::Relaxed);
        }
        Ok(())
    }
}

/// A send that was accepted is never taken back, so only receives are looked for.
unsafe extern "C" fn cancel(handle: *mut fid, context: *mut c_void) -> isize {
    // SAFETY: by the contract.
    let port = unsafe { Port::at(handle) };
    counted(|| {
        if let Some(side) = port.sides[RX].get() {
            let source = &side.source;
            source.tokens.of_receives(context).any(|token| source.context.cancel_token(token));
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
        let least = Port::at(handle).least_room.load(Ordering::Relaxed);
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
        Port::at(handle).least_room.store(*given(value.cast())?, Ordering::Relaxed);
        Ok(())
    })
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
        let wanted = attributes.as_ref().map(|own| (own.size, own.op_flags));
        Port::share(handle).context(TX, index, wanted, context)?.publish(place)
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
        let wanted = attributes.as_ref().map(|own| (own.size, own.op_flags));
        Port::share(handle).context(RX, index, wanted, context)?.publish(place)
    })
}

unsafe extern "C" fn receive_room(handle: *mut fid_ep) -> isize {
    // SAFETY: by the contract.
    counted(|| Ok(unsafe { Port::at(handle) }.side(RX)?.source.context.receive_room()))
}

unsafe extern "C" fn name(handle: *mut fid, place: *mut c_void, room: *mut usize) -> c_int {
    // SAFETY: by the contract.
    status(|| unsafe {
        give_bytes(&Port::at(handle).directory.endpoint.address().to_bytes(), place.cast(), room)
    })
}
