//! An address vector. Of either type, it numbers addresses from 0 as they are inserted.

mod entries;
mod names;
mod sender;

use std::ffi::{c_char, c_int, c_void};
use std::fmt::Display;
use std::sync::{Arc, Mutex};

use tagwire::Address;

pub use self::entries::Entries;
use self::entries::Removal;
pub use self::sender::Sender;
use crate::boundary::{array, counted, give_bytes, give_text, given, lock, status, unsupported};
use crate::domain::Domain;
use crate::errno::{Errno, Result, refuse, require};
use crate::object::{Head, Object, table};
use crate::service::{SCHEME, Service};
use crate::sys::*;

/// `FI_ADDR_UNSPEC` and `FI_ADDR_NOTAVAIL`.
pub const NOBODY: fi_addr_t = u64::MAX;
pub const MAX_ADDRESSES: usize = 1 << 24;
const FULL: &str = "an address vector holds 16,777,216 addresses";

#[repr(C)]
pub struct Addresses {
    head: Head<fid_av>,
    pub entries: Arc<Mutex<Entries>>,
    /// How many of a number's top bits name a receive context.
    context_bits: u32,
    _domain: Arc<Domain>,
}

// SAFETY: it begins with its header.
unsafe impl Object for Addresses {
    type Header = fid_av;
}

impl Addresses {
    /// The number of an address, and the receive context that `fi_rx_addr` added to it.
    pub fn split(&self, number: fi_addr_t) -> (u64, u64) {
        let context = number.checked_shr(u64::BITS - self.context_bits).unwrap_or(0);
        (number & u64::MAX >> self.context_bits, context)
    }

    fn remove(&self, number: u64) -> Result {
        let Removal { leaving, directories } = lock(&self.entries).remove(number)?;
        if let Some(address) = leaving {
            directories.iter().for_each(|directory| directory.remove(&address));
            lock(&self.entries).end_removal(&address);
        }
        Ok(())
    }
}

static CALLS: fi_ops_av = fi_ops_av {
    size: size_of::<fi_ops_av>(),
    insert: Some(insert),
    insertsvc: Some(insert_service),
    insertsym: Some(insert_symmetric),
    remove: Some(remove),
    lookup: Some(look_up),
    straddr: Some(to_text),
    av_set: unsupported!(_ _ _ _),
};

pub unsafe extern "C" fn open(
    domain: *mut fid_domain,
    attributes: *mut fi_av_attr,
    place: *mut *mut fid_av,
    context: *mut c_void,
) -> c_int {
    // SAFETY: by the contract.
    status(|| unsafe {
        let fi_av_attr { type_, rx_ctx_bits, name, flags, .. } = *given(attributes)?;
        // MPICH tries for a shared one first, so this is no cause for a message.
        if !name.is_null() || flags & !FI_SYMMETRIC != 0 {
            return Err(Errno(FI_ENOSYS));
        }
        require((0..=32).contains(&rx_ctx_bits), FI_EINVAL, "rx_ctx_bits must be 0 to 32")?;
        if type_ == FI_AV_UNSPEC {
            (*attributes).type_ = FI_AV_TABLE;
        }
        let addresses = Addresses {
            head: Head::new(fid_av {
                fid: Addresses::fid(FI_CLASS_AV, context),
                ops: table(&CALLS),
            }),
            entries: Arc::default(),
            context_bits: rx_ctx_bits as u32,
            _domain: Domain::share(domain)?,
        };
        addresses.publish(place)
    })
}

/// Inserts the `count` addresses that `address_at` gives, and says how many were good.
///
/// # Safety
/// The contract of `fi_av_insert`: each array that is given has `count` elements.
unsafe fn insert_each<Reason: Display>(
    handle: *mut fid_av,
    count: usize,
    address_at: impl Fn(usize) -> std::result::Result<Address, Reason>,
    numbers: *mut fi_addr_t,
    flags: u64,
    context: *mut c_void,
) -> c_int {
    // SAFETY: as the caller promises.
    let insert = || unsafe {
        require(
            flags & !(FI_MORE | FI_SYNC_ERR) == 0,
            FI_EBADFLAGS,
            "fi_av_insert: unknown flags",
        )?;
        let (addresses, mut inserted) = (Addresses::at(handle)?, 0);
        for at in 0..count {
            let address = address_at(at).map_err(|reason| refuse(FI_EINVAL, reason));
            let outcome = address.and_then(|address| lock(&addresses.entries).insert(address));
            inserted += usize::from(outcome.is_ok());
            if !numbers.is_null() {
                numbers.add(at).write(outcome.unwrap_or(NOBODY));
            }
            if flags & FI_SYNC_ERR != 0 && !context.is_null() {
                context.cast::<c_int>().add(at).write(outcome.map_or_else(|error| error.0, |_| 0));
            }
        }
        Ok(inserted)
    };
    counted(insert) as c_int
}

unsafe extern "C" fn insert(
    handle: *mut fid_av,
    names: *const c_void,
    count: usize,
    numbers: *mut fi_addr_t,
    flags: u64,
    context: *mut c_void,
) -> c_int {
    // SAFETY: by the contract.
    unsafe {
        let names = array(names.cast::<[u8; Address::LEN]>(), count);
        let read = |at: usize| Address::from_bytes(&names[at]);
        insert_each(handle, count, read, numbers, flags, context)
    }
}

unsafe extern "C" fn insert_service(
    handle: *mut fid_av,
    node: *const c_char,
    service: *const c_char,
    number: *mut fi_addr_t,
    flags: u64,
    context: *mut c_void,
) -> c_int {
    // SAFETY: by the contract.
    unsafe {
        insert_each(handle, 1, |_| Service::read(node, service).address(), number, flags, context)
    }
}

unsafe extern "C" fn insert_symmetric(
    handle: *mut fid_av,
    node: *const c_char,
    nodes: usize,
    service: *const c_char,
    ports: usize,
    numbers: *mut fi_addr_t,
    flags: u64,
    context: *mut c_void,
) -> c_int {
    let Some(count) = nodes.checked_mul(ports).filter(|&count| count <= MAX_ADDRESSES) else {
        return status(|| Err(refuse(FI_ENOSPC, FULL)));
    };
    // SAFETY: by the contract.
    unsafe {
        let first = Service::read(node, service);
        let address_at = |at| first.address_at(at / ports, at % ports);
        insert_each(handle, count, address_at, numbers, flags, context)
    }
}

unsafe extern "C" fn remove(
    handle: *mut fid_av,
    numbers: *mut fi_addr_t,
    count: usize,
    flags: u64,
) -> c_int {
    status(|| {
        require(flags == 0, FI_EBADFLAGS, "fi_av_remove takes no flags")?;
        // SAFETY: by the contract.
        let (addresses, numbers) = unsafe { (Addresses::at(handle)?, array(numbers, count)) };
        numbers.iter().try_for_each(|&number| addresses.remove(number))
    })
}

unsafe extern "C" fn look_up(
    handle: *mut fid_av,
    number: fi_addr_t,
    place: *mut c_void,
    room: *mut usize,
) -> c_int {
    // SAFETY: by the contract.
    status(|| unsafe {
        let addresses = Addresses::at(handle)?;
        let address = lock(&addresses.entries).inserted(addresses.split(number).0)?;
        // Here, an address that is cut short is no error.
        match give_bytes(&address.to_bytes(), place.cast(), room) {
            Err(Errno(FI_ETOOSMALL)) => Ok(()),
            other => other,
        }
    })
}

unsafe extern "C" fn to_text(
    _: *mut fid_av,
    name: *const c_void,
    place: *mut c_char,
    room: *mut usize,
) -> *const c_char {
    // SAFETY: by the contract.
    status(|| unsafe {
        let address = Address::from_bytes(given(name.cast::<[u8; Address::LEN]>())?);
        let text = SCHEME.to_owned() + &address.map_or("damaged".into(), |own| own.to_string());
        give_text(text.as_bytes(), place, *given(room)?);
        room.write(text.len() + 1);
        Ok(())
    });
    place
}
