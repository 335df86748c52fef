//! Registered memory. Only memory that peers may reach needs anything of the NIC.

use std::ffi::{c_int, c_void};
use std::sync::{Arc, Mutex};

use tagwire::{Buffer, Region};

use crate::boundary::{array, give_bytes, given, lock, status};
use crate::counter::Counter;
use crate::domain::Domain;
use crate::errno::{Errno, Result, refuse, require};
use crate::info::{NO_AUTH_KEYS, rights};
use crate::object::{Head, Object};
use crate::sys::*;

const NO_KEY: u64 = u64::MAX;
const VERSION_WITH_AUTH_KEYS: u32 = 1 << 16 | 5;

#[repr(C)]
struct Memory {
    head: Head<fid_mr>,
    region: Option<Region>,
    /// What peers give as the address of its first byte.
    origin: u64,
    /// Those that it is bound to, which cannot be closed first.
    counters: Mutex<Vec<Arc<Counter>>>,
    _domain: Arc<Domain>,
}

// SAFETY: it begins with its header.
unsafe impl Object for Memory {
    type Header = fid_mr;

    unsafe fn bind(&self, other: *mut fid, flags: u64) -> Result {
        // SAFETY: as the caller promises.
        unsafe {
            match given(other)?.fclass as c_int {
                FI_CLASS_CNTR => self.bind_counter(Counter::recognise(other)?, flags),
                // Every endpoint of the domain serves it already.
                _ => Ok(()),
            }
        }
    }

    unsafe fn control(&self, command: c_int, argument: *mut c_void) -> Result {
        match command {
            FI_ENABLE => Ok(()),
            // SAFETY: as the caller promises.
            FI_GET_RAW_MR => unsafe { self.give_raw_key(given(argument.cast())?) },
            _ => Err(Errno(FI_ENOSYS)),
        }
    }
}

impl Memory {
    fn bind_counter(&self, counter: Arc<Counter>, flags: u64) -> Result {
        require(flags == FI_REMOTE_WRITE, FI_EBADFLAGS, "a region counts only FI_REMOTE_WRITE")?;
        // Without one there is nothing that peers can reach, and so nothing to count.
        if let Some(region) = &self.region {
            let why = "this region is not counted; give FI_RMA_EVENT to fi_mr_reg or in the caps";
            counter.follow(region.counter().ok_or_else(|| refuse(FI_EINVAL, why))?);
        }
        lock(&self.counters).push(counter);
        Ok(())
    }

    /// # Safety
    /// The contract of `fi_mr_raw_attr`.
    unsafe fn give_raw_key(&self, places: &fi_mr_raw_attr) -> Result {
        require(places.flags == 0, FI_EBADFLAGS, "fi_mr_raw_attr takes no flags")?;
        // SAFETY: as the caller promises.
        unsafe {
            give_bytes(&key_of(&self.region).to_be_bytes(), places.raw_key, places.key_size)?;
            places.base_addr.as_mut().into_iter().for_each(|base| *base = self.origin);
        }
        Ok(())
    }
}

fn key_of(region: &Option<Region>) -> u64 {
    region.as_ref().map_or(NO_KEY, |region| region.key().into())
}

/// A raw key is the bytes of the key, so mapping one holds nothing.
///
/// # Safety
/// The contract of `fi_mr_map_raw`.
pub unsafe fn map_raw_key(raw: &fi_mr_map_raw) -> Result {
    require(raw.flags == 0, FI_EBADFLAGS, "fi_mr_map_raw takes no flags")?;
    require(!raw.raw_key.is_null() && !raw.key.is_null(), FI_EINVAL, "a key is a null pointer")?;
    // SAFETY: as the caller promises.
    unsafe {
        let bytes = array(raw.raw_key, raw.key_size).try_into().map_err(|_| {
            refuse(FI_EINVAL, "a raw key has 8 bytes; pass on all that fi_mr_raw_attr gave")
        })?;
        raw.key.write(u64::from_be_bytes(bytes));
    }
    Ok(())
}

pub static CALLS: fi_ops_mr = fi_ops_mr {
    size: size_of::<fi_ops_mr>(),
    reg: Some(register),
    regv: Some(register_vector),
    regattr: Some(register_attributes),
};

/// # Safety
/// The bytes stay allocated until the region is dropped.
unsafe fn expose(
    domain: &Domain,
    bytes: &iovec,
    access: u64,
    origin: u64,
    flags: u64,
) -> Result<Option<Region>> {
    let Some(rights) = rights(access).filter(|_| bytes.iov_len > 0) else { return Ok(None) };
    // SAFETY: as the caller promises.
    let buffer = unsafe { Buffer::from_raw_parts(bytes.iov_base.cast(), bytes.iov_len) };
    Ok(Some(match domain.counts_accesses() || flags & FI_RMA_EVENT != 0 {
        true => domain.builder()?.expose_counted(buffer, rights, origin)?,
        false => domain.builder()?.expose(buffer, rights, origin)?,
    }))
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
        require(flags & !FI_RMA_EVENT == 0, FI_EBADFLAGS, "registration takes only FI_RMA_EVENT")?;
        let domain = Domain::share(domain)?;
        let bytes = array(parts, count).first();
        let origin = bytes.map_or(0, |bytes| domain.origin_of(bytes.iov_base));
        let exposed = bytes.map(|bytes| expose(&domain, bytes, access, origin, flags));
        let region = exposed.transpose()?.flatten();
        let (fid, mem_desc) = (Memory::fid(FI_CLASS_MR, context), std::ptr::null_mut());
        let head = Head::new(fid_mr { fid, mem_desc, key: key_of(&region) });
        Memory { head, region, origin, counters: Mutex::default(), _domain: domain }.publish(place)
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
    status(|| {
        require(!attributes.is_null(), FI_EINVAL, "the region's attributes are a null pointer")?;
        // SAFETY: by the contract. The struct has grown, so each field is read by itself, and
        // only if the caller's version has it.
        unsafe {
            let has_key = Domain::at(domain)?.api_version() >= VERSION_WITH_AUTH_KEYS;
            require(!has_key || (*attributes).auth_key_size == 0, FI_EINVAL, NO_AUTH_KEYS)?;
            let fi_mr_attr { mr_iov, iov_count, access, offset, context, .. } = *attributes;
            match register_vector(
                domain, mr_iov, iov_count, access, offset, 0, flags, place, context,
            ) {
                0 => Ok(()),
                error => Err(Errno(-error)),
            }
        }
    })
}
