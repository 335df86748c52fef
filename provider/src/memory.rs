//! Registered memory. Only memory that peers may reach needs anything of the NIC.

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use tagwire::{Buffer, Region, Rights};

use crate::boundary::{Result, array, given, require, status};
use crate::domain::Domain;
use crate::object::{Head, Object};
use crate::sys::*;

const NO_KEY: u64 = u64::MAX;

#[repr(C)]
struct Memory {
    head: Head<fid_mr>,
    _region: Option<Region>,
    _domain: Arc<Domain>,
}

// SAFETY: it begins with its header.
unsafe impl Object for Memory {
    /// Every endpoint of the domain serves it already.
    unsafe fn bind(&self, other: *mut fid, _flags: u64) -> Result {
        // SAFETY: as the caller promises.
        let class = unsafe { given(other) }?.fclass as c_int;
        require(class != FI_CLASS_CNTR, FI_ENOSYS, "remote accesses are not counted")
    }

    unsafe fn control(&self, command: c_int, _argument: *mut c_void) -> Result {
        if command == FI_ENABLE { Ok(()) } else { Err(crate::boundary::Errno(FI_ENOSYS)) }
    }
}

pub static CALLS: fi_ops_mr = fi_ops_mr {
    size: size_of::<fi_ops_mr>(),
    reg: Some(register),
    regv: Some(register_vector),
    regattr: Some(register_attributes),
};

/// # Safety
/// The bytes stay allocated until the region is dropped.
unsafe fn expose(domain: &Domain, bytes: &iovec, access: u64) -> Result<Option<Region>> {
    let rights = match (access & FI_REMOTE_READ != 0, access & FI_REMOTE_WRITE != 0) {
        _ if bytes.iov_len == 0 => return Ok(None),
        (false, false) => return Ok(None),
        (true, false) => Rights::Read,
        (false, true) => Rights::Write,
        (true, true) => Rights::ReadWrite,
    };
    let origin = if domain.virtual_addresses { bytes.iov_base.addr() as u64 } else { 0 };
    // SAFETY: as the caller promises.
    let buffer = unsafe { Buffer::from_raw_parts(bytes.iov_base.cast(), bytes.iov_len) };
    Ok(Some(domain.builder().expose(buffer, rights, origin)?))
}

unsafe extern "C" fn register_vector(
    domain: *mut fid,
    parts: *const iovec,
    count: usize,
    access: u64,
    offset: u64,
    _key: u64,
    flags: u64,
    place: *mut *mut fid_mr,
    context: *mut c_void,
) -> c_int {
    // SAFETY: by the contract, which keeps the memory until it is closed.
    status(|| unsafe {
        require(count <= 1, FI_EINVAL, "a region is one stretch of memory; register each part")?;
        require(offset == 0, FI_EINVAL, "a region's offset must be 0")?;
        require(flags == 0, FI_EBADFLAGS, "registration takes no flags")?;
        let domain = Domain::share(domain);
        let exposed = array(parts, count).first().map(|bytes| expose(&domain, bytes, access));
        let region = exposed.transpose()?.flatten();
        let key = region.as_ref().map_or(NO_KEY, |region| region.key().into());
        let (fid, mem_desc) = (Memory::fid(FI_CLASS_MR, context), std::ptr::null_mut());
        let head = Head::new(fid_mr { fid, mem_desc, key });
        Memory { head, _region: region, _domain: domain }.publish(place)
    })
}

unsafe extern "C" fn register(
    domain: *mut fid,
    start: *const c_void,
    len: usize,
    access: u64,
    offset: u64,
    key: u64,
    flags: u64,
    place: *mut *mut fid_mr,
    context: *mut c_void,
) -> c_int {
    let part = iovec { iov_base: start.cast_mut(), iov_len: len };
    // SAFETY: by the contract.
    unsafe { register_vector(domain, &part, 1, access, offset, key, flags, place, context) }
}

unsafe extern "C" fn register_attributes(
    domain: *mut fid,
    attributes: *const fi_mr_attr,
    flags: u64,
    place: *mut *mut fid_mr,
) -> c_int {
    if attributes.is_null() {
        return -FI_EINVAL;
    }
    // SAFETY: by the contract. These are the fields that every version of the struct has.
    unsafe {
        let fi_mr_attr { mr_iov, iov_count, access, offset, context, .. } = *attributes;
        register_vector(domain, mr_iov, iov_count, access, offset, 0, flags, place, context)
    }
}
