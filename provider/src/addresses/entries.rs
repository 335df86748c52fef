//! What an address vector holds.
//!
//! A queue takes its lock while it holds an endpoint's, so whoever holds this one makes no call
//! that needs an endpoint's lock. `Endpoint::insert` and `Endpoint::address_of` need none.

use std::collections::BTreeSet;
use std::hash::BuildHasher;
use std::sync::{Arc, Weak};
use std::time::Duration;

use hashbrown::{DefaultHashBuilder, HashTable};
use tagwire::Address;

use super::names::Names;
use super::{FULL, MAX_ADDRESSES};
use crate::directory::Directory;
use crate::errno::{Errno, Result, refuse, require};
use crate::sys::*;

/// What is left to do for a number that was removed.
pub struct Removal {
    /// The endpoint that it stood for, unless another number does too.
    pub leaving: Option<Address>,
    /// Dropping one may close its endpoint, so that too waits until the lock is free.
    pub directories: Vec<Arc<Directory>>,
}

#[derive(Default)]
pub struct Entries {
    /// A name gives way to its endpoint's address once that is known.
    addresses: Vec<Address>,
    removed: BTreeSet<usize>,
    by_address: HashTable<u32>,
    hasher: DefaultHashBuilder,
    names: Names,
    /// Removed addresses that the endpoints are being told of, with the lock free. A peer that
    /// was cached for one now would be removed a moment later.
    leaving: Vec<Address>,
    /// Those of the endpoints that are bound to it.
    directories: Vec<Weak<Directory>>,
}

impl Entries {
    fn get(&self, number: u64) -> Result<Address> {
        let found = self.addresses.get(number as usize);
        found.copied().filter(|_| !self.removed.contains(&(number as usize))).ok_or_else(|| {
            refuse(FI_EINVAL, format_args!("the address vector has no address {number:#x}"))
        })
    }

    /// What the caller inserted.
    pub fn inserted(&self, number: u64) -> Result<Address> {
        let address = self.get(number)?;
        Ok(self.names.name(number as u32).map_or(address, Address::from))
    }

    /// The address of the endpoint that `number` stands for. The first call for a name starts a
    /// lookup of up to `timeout`, and until that ends the answer is `FI_EAGAIN`.
    pub fn resolve(&mut self, number: u64, timeout: Option<Duration>) -> Result<Address> {
        let mut address = self.get(number)?;
        if address.name().is_some() {
            address = self.names.resolve(number as u32, timeout)?;
            self.set(number as u32, address);
        }
        if self.is_leaving(&address) { Err(Errno(FI_EAGAIN)) } else { Ok(address) }
    }

    pub fn is_leaving(&self, address: &Address) -> bool {
        self.leaving.contains(address)
    }

    pub fn find(&self, address: &Address) -> Option<u32> {
        let same = |&number: &u32| self.addresses[number as usize] == *address;
        self.by_address.find(self.hasher.hash_one(address), same).copied()
    }

    /// Like [`Entries::find`], for a sender that may be behind a name which has not been used.
    /// It starts to ask those names, and gives `None` while an answer is worth waiting for.
    pub fn find_sender(&mut self, sender: &Address, may_wait: bool) -> Option<Option<u32>> {
        if self.find(sender).is_none() {
            for (number, address) in self.names.probe(sender) {
                self.set(number, address);
            }
        }
        let found = self.find(sender);
        if found.is_none() && !may_wait {
            self.names.stop_waiting();
        }
        (found.is_some() || !self.names.awaits_probe()).then_some(found)
    }

    pub fn bind(&mut self, directory: &Arc<Directory>) {
        self.directories.retain(|directory| directory.strong_count() > 0);
        self.directories.push(Arc::downgrade(directory));
    }

    pub fn insert(&mut self, address: Address) -> Result<fi_addr_t> {
        let number = self.removed.pop_first().unwrap_or(self.addresses.len());
        require(number < MAX_ADDRESSES, FI_ENOSPC, FULL)?;
        if number == self.addresses.len() {
            self.addresses.push(address);
        }
        self.set(number as u32, address);
        Ok(number as u64)
    }

    fn set(&mut self, number: u32, address: Address) {
        self.addresses[number as usize] = address;
        if let Some(name) = address.name() {
            return self.names.insert(number, name);
        }
        let hash = |&number: &u32| self.hasher.hash_one(self.addresses[number as usize]);
        self.by_address.insert_unique(hash(&number), number, hash);
    }

    /// Frees a number. The caller then unlocks, and tells the endpoints.
    pub fn remove(&mut self, number: u64) -> Result<Removal> {
        let address = self.get(number)?;
        let hash = self.hasher.hash_one(address);
        if let Ok(entry) = self.by_address.find_entry(hash, |&other| u64::from(other) == number) {
            entry.remove();
        }
        self.removed.insert(number as usize);
        self.names.remove(number as u32);
        let directories: Vec<_> = self.directories.iter().filter_map(Weak::upgrade).collect();
        directories.iter().for_each(|directory| directory.forget(number));
        let leaving = Some(address).filter(|own| own.name().is_none() && self.find(own).is_none());
        self.leaving.extend(leaving);
        Ok(Removal { leaving, directories })
    }

    /// All endpoints have been told that `address` is leaving.
    pub fn end_removal(&mut self, address: &Address) {
        let at = self.leaving.iter().position(|other| other == address);
        at.map(|at| self.leaving.swap_remove(at));
    }
}
