//! The fabric, from which domains are opened.

use std::ffi::{c_int, c_void};

use crate::boundary::{array, given, status, unsupported};
use crate::counter::Counter;
use crate::errno::{Errno, refuse};
use crate::events::Events;
use crate::job::open_mpi::forbid_bypass;
use crate::object::{Head, Object, table};
use crate::queue::Queue;
use crate::sys::*;
use crate::{domain, events, logging};

#[repr(C)]
pub struct Fabric {
    head: Head<fid_fabric>,
    /// The version of libfabric that the caller was written for.
    pub version: u32,
}

// SAFETY: it begins with its header.
unsafe impl Object for Fabric {
    type Header = fid_fabric;
}

static CALLS: fi_ops_fabric = fi_ops_fabric {
    size: size_of::<fi_ops_fabric>(),
    domain: Some(domain::open),
    passive_ep: unsupported!(_ _ _ _),
    eq_open: Some(events::open),
    wait_open: unsupported!(_ _ _),
    trywait: Some(try_wait),
    domain2: unsupported!(_ _ _ _ _),
};

pub unsafe extern "C" fn open(
    attributes: *mut fi_fabric_attr,
    place: *mut *mut fid_fabric,
    context: *mut c_void,
) -> c_int {
    // SAFETY: by the contract.
    status(|| unsafe {
        logging::start_logging().inspect_err(forbid_bypass)?;
        let (fid, version) =
            (Fabric::fid(FI_CLASS_FABRIC, context), given(attributes)?.api_version);
        let head = Head::new(fid_fabric { fid, ops: table(&CALLS), api_version: version });
        Fabric { head, version }.publish(place)
    })
}

unsafe extern "C" fn try_wait(_: *mut fid_fabric, handles: *mut *mut fid, count: c_int) -> c_int {
    // SAFETY: by the contract.
    status(|| unsafe {
        array(handles, count.max(0) as usize).iter().try_for_each(|&handle| {
            let may_sleep = match given(handle)?.fclass as c_int {
                FI_CLASS_CQ => Queue::at(handle)?.prepare_to_sleep(),
                FI_CLASS_CNTR => Counter::at(handle)?.prepare_to_sleep(),
                FI_CLASS_EQ => Events::at(handle).map(|_| true)?,
                _ => return Err(refuse(FI_EINVAL, "fi_trywait takes queues and counters")),
            };
            if may_sleep { Ok(()) } else { Err(Errno(FI_EAGAIN)) }
        })
    })
}
