//! The calls that C makes on a completion queue.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

use super::Queue;
use super::output::Output;
use crate::boundary::{counted, explain, given, status};
use crate::domain::Domain;
use crate::errno::{refuse, require};
use crate::object::{Object, table};
use crate::report::Entry;
use crate::sys::*;

const fn calls<F: Copy>() -> fi_ops_cq {
    fi_ops_cq {
        size: size_of::<fi_ops_cq>(),
        read: Some(read::<F>),
        readfrom: Some(read_from::<F>),
        readerr: Some(read_failure),
        sread: Some(wait::<F>),
        sreadfrom: Some(wait_from::<F>),
        signal: Some(signal),
        strerror: Some(explain),
    }
}

pub unsafe extern "C" fn open(
    domain: *mut fid_domain,
    attributes: *mut fi_cq_attr,
    place: *mut *mut fid_cq,
    context: *mut c_void,
) -> c_int {
    // SAFETY: by the contract.
    status(|| unsafe {
        let fi_cq_attr { format, flags, wait_obj, .. } = *given(attributes)?;
        require(flags & !FI_AFFINITY == 0, FI_ENOSYS, "a completion queue takes no such flags")?;
        let calls = match format {
            FI_CQ_FORMAT_UNSPEC | FI_CQ_FORMAT_CONTEXT => &const { calls::<[u64; 1]>() },
            FI_CQ_FORMAT_MSG => &const { calls::<[u64; 3]>() },
            FI_CQ_FORMAT_DATA => &const { calls::<[u64; 5]>() },
            FI_CQ_FORMAT_TAGGED => &const { calls::<Entry>() },
            _ => return Err(refuse(FI_ENOSYS, "there is no such completion format")),
        };
        if format == FI_CQ_FORMAT_UNSPEC {
            (*attributes).format = FI_CQ_FORMAT_CONTEXT;
        }
        let head = fid_cq { fid: Queue::fid(FI_CLASS_CQ, context), ops: table(calls) };
        Queue::new(Domain::share(domain)?, head, wait_obj)?.publish(place)
    })
}

unsafe extern "C" fn read<F: Copy>(
    handle: *mut fid_cq,
    entries: *mut c_void,
    room: usize,
) -> isize {
    // SAFETY: by the contract.
    unsafe { read_from::<F>(handle, entries, room, null_mut()) }
}

unsafe extern "C" fn read_from<F: Copy>(
    handle: *mut fid_cq,
    entries: *mut c_void,
    room: usize,
    senders: *mut fi_addr_t,
) -> isize {
    // SAFETY: by the contract.
    counted(
        #[inline(always)]
        || unsafe { Queue::at(handle)?.read(&mut Output::<F>::new(entries, senders, room)) },
    )
}

unsafe extern "C" fn wait<F: Copy>(
    handle: *mut fid_cq,
    entries: *mut c_void,
    room: usize,
    threshold: *const c_void,
    timeout: c_int,
) -> isize {
    // SAFETY: by the contract.
    unsafe { wait_from::<F>(handle, entries, room, null_mut(), threshold, timeout) }
}

/// A threshold is only a hint, and the first entry ends the wait.
unsafe extern "C" fn wait_from<F: Copy>(
    handle: *mut fid_cq,
    entries: *mut c_void,
    room: usize,
    senders: *mut fi_addr_t,
    _threshold: *const c_void,
    timeout: c_int,
) -> isize {
    // SAFETY: by the contract.
    counted(|| unsafe {
        Queue::at(handle)?.wait(&mut Output::<F>::new(entries, senders, room), timeout)
    })
}

unsafe extern "C" fn read_failure(
    handle: *mut fid_cq,
    place: *mut fi_cq_err_entry,
    _: u64,
) -> isize {
    // SAFETY: by the contract.
    counted(|| unsafe { Queue::at(handle)?.read_failure(place) })
}

unsafe extern "C" fn signal(handle: *mut fid_cq) -> c_int {
    status(|| {
        // SAFETY: by the contract.
        unsafe { Queue::at(handle)? }.signal();
        Ok(())
    })
}
