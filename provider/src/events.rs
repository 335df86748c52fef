//! An event queue. Programs open one by habit, but every control call here ends before it
//! returns, so it never has an event.

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use crate::boundary::{counted, explain, given, status, unsupported};
use crate::errno::{Errno, Result, require};
use crate::fabric::Fabric;
use crate::object::{Head, Object, table};
use crate::sys::*;
use crate::wait::{OnSignal, WaitObject};

#[repr(C)]
pub struct Events {
    head: Head<fid_eq>,
    wait: WaitObject,
    _fabric: Arc<Fabric>,
}

// SAFETY: it begins with its header.
unsafe impl Object for Events {
    type Header = fid_eq;

    unsafe fn control(&self, command: c_int, argument: *mut c_void) -> Result {
        // SAFETY: as the caller promises.
        unsafe { self.wait.control(command, argument) }
    }
}

static CALLS: fi_ops_eq = fi_ops_eq {
    size: size_of::<fi_ops_eq>(),
    read: Some(read),
    readerr: Some(read_error),
    write: unsupported!(_ _ _ _ _),
    sread: Some(wait),
    strerror: Some(explain),
};

pub unsafe extern "C" fn open(
    fabric: *mut fid_fabric,
    attributes: *mut fi_eq_attr,
    place: *mut *mut fid_eq,
    context: *mut c_void,
) -> c_int {
    // SAFETY: by the contract.
    status(|| unsafe {
        let attributes = given(attributes)?;
        require(attributes.flags & FI_WRITE == 0, FI_ENOSYS, "event queues cannot be written")?;
        let head = Head::new(fid_eq { fid: Events::fid(FI_CLASS_EQ, context), ops: table(&CALLS) });
        let wait = WaitObject::new(attributes.wait_obj)?;
        Events { head, wait, _fabric: Fabric::share(fabric)? }.publish(place)
    })
}

unsafe extern "C" fn read(
    handle: *mut fid_eq,
    _: *mut u32,
    _: *mut c_void,
    _: usize,
    _: u64,
) -> isize {
    // SAFETY: by the contract.
    counted(|| unsafe { Events::at(handle) }.and(Err(Errno(FI_EAGAIN))))
}

unsafe extern "C" fn read_error(handle: *mut fid_eq, _: *mut fi_eq_err_entry, _: u64) -> isize {
    // SAFETY: by the contract.
    counted(|| unsafe { Events::at(handle) }.and(Err(Errno(FI_EAGAIN))))
}

unsafe extern "C" fn wait(
    handle: *mut fid_eq,
    _: *mut u32,
    _: *mut c_void,
    _: usize,
    timeout: c_int,
    _: u64,
) -> isize {
    counted(|| {
        // SAFETY: by the contract.
        let events = unsafe { Events::at(handle)? };
        events.wait.wait(timeout, OnSignal::Return, |_| None)?.ok_or(Errno(FI_EAGAIN))
    })
}
