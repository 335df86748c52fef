//! An address vector. Of either type, it numbers addresses from 0 as they are inserted.

use std::collections::BTreeSet;
use std::ffi::{c_char, c_int, c_void};
use std::hash::BuildHasher;
use std::sync::{Arc, Mutex, Weak};

use hashbrown::{DefaultHashBuilder, HashTable};
use tagwire::Address;

use crate::boundary::{
    Errno, Result, array, counted, give_bytes, give_text, given, lock, refuse, require, status,
    unsupported,
};
use crate::directory::PeerCache;
use crate::domain::Domain;
use crate::object::{Head, Object, table};
use crate::sys::*;

/// `FI_ADDR_UNSPEC` and `FI_ADDR_NOTAVAIL`.
pub const NOBODY: fi_addr_t = u64::MAX;
pub const MAX_ADDRESSES: usize = 1 << 24;

#[derive(Default)]
pub struct Entries {
    addresses: Vec<Address>,
    removed: BTreeSet<usize>,
    by_address: HashTable<u32>,
    hasher: DefaultHashBuilder,
    /// Those of the endpoints that are bound to it.
    caches: Vec<Weak<PeerCache>>,
}

impl Entries {
    pub fn get(&self, number: u64) -> Result<Address> {
        let found = self.addresses.get(number as usize);
        found.copied().filter(|_| !self.removed.contains(&(number as usize))).ok_or_else(|| {
            refuse(FI_EINVAL, format_args!("the address vector has no address {number:#x}"))
        })
    }

    pub fn find(&self, address: &Address) -> Option<u32> {
        let same = |&number: &u32| self.addresses[number as usize] == *address;
        self.by_address.find(self.hasher.hash_one(address), same).copied()
    }

    pub fn add_cache(&mut self, cache: &Arc<PeerCache>) {
        self.caches.retain(|cache| cache.strong_count() > 0);
        self.caches.push(Arc::downgrade(cache));
    }

    fn insert(&mut self, bytes: &[u8]) -> Result<fi_addr_t> {
        let address = Address::from_bytes(bytes).map_err(|error| refuse(FI_EINVAL, error))?;
        let number = self.removed.pop_first().unwrap_or(self.addresses.len());
        require(number < MAX_ADDRESSES, FI_ENOSPC, "an address vector holds 16,777,216 addresses")?;
        match self.addresses.get_mut(number) {
            Some(old) => *old = address,
            None => self.addresses.push(address),
        }
        let hash = |&number: &u32| self.hasher.hash_one(self.addresses[number as usize]);
        self.by_address.insert_unique(hash(&(number as u32)), number as u32, hash);
        Ok(number as u64)
    }

    fn remove(&mut self, number: u64) -> Result {
        let hash = self.hasher.hash_one(self.get(number)?);
        if let Ok(entry) = self.by_address.find_entry(hash, |&other| u64::from(other) == number) {
            entry.remove();
        }
        self.removed.insert(number as usize);
        self.caches.iter().filter_map(Weak::upgrade).for_each(|cache| cache.forget(number));
        Ok(())
    }
}

#[repr(C)]
pub struct Addresses {
    head: Head<fid_av>,
    pub entries: Mutex<Entries>,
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
}

static CALLS: fi_ops_av = fi_ops_av {
    size: size_of::<fi_ops_av>(),
    insert: Some(insert),
    insertsvc: unsupported!(_ _ _ _ _ _),
    insertsym: unsupported!(_ _ _ _ _ _ _ _),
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
            entries: Mutex::default(),
            context_bits: rx_ctx_bits as u32,
            _domain: Domain::share(domain)?,
        };
        addresses.publish(place)
    })
}

unsafe extern "C" fn insert(
    handle: *mut fid_av,
    names: *const c_void,
    count: usize,
    numbers: *mut fi_addr_t,
    flags: u64,
    context: *mut c_void,
) -> c_int {
    // SAFETY: by the contract, each array that is given has `count` elements.
    let insert = || unsafe {
        require(
            flags & !(FI_MORE | FI_SYNC_ERR) == 0,
            FI_EBADFLAGS,
            "fi_av_insert: unknown flags",
        )?;
        let (mut entries, mut inserted) = (lock(&Addresses::at(handle)?.entries), 0);
        for (at, name) in array(names.cast::<[u8; Address::LEN]>(), count).iter().enumerate() {
            let outcome = entries.insert(name);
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
        numbers.iter().try_for_each(|&number| lock(&addresses.entries).remove(number))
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
        let address = lock(&addresses.entries).get(addresses.split(number).0)?;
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
        let text = address.map_or("tagwire://damaged".into(), |own| format!("tagwire://{own}"));
        give_text(text.as_bytes(), place, *given(room)?);
        room.write(text.len() + 1);
        Ok(())
    });
    place
}
