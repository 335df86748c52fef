//! Every endpoint that one knows of, in a few dozen bytes each.
//!
//! Its named contexts share this, and use it only to make a connection.

use std::hash::BuildHasher;
use std::sync::{Mutex, MutexGuard, PoisonError};

use hashbrown::{DefaultHashBuilder, HashTable};

use crate::address::{Destination, Nonce};
use crate::{Address, Error, Peer};

/// An address, without what all on one subnet share.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Name {
    guid: [u8; 8],
    nonce: Nonce,
    lid: u16,
    qpn: u32,
}

#[derive(Default)]
struct Entries {
    names: Vec<Name>,
    by_name: HashTable<u32>,
}

pub(crate) struct AddressTable {
    own: Address,
    entries: Mutex<Entries>,
    hasher: DefaultHashBuilder,
}

fn halves(port: Destination) -> [[u8; 8]; 2] {
    zerocopy::transmute!(port.gid)
}

impl AddressTable {
    pub(crate) fn new(own: Address) -> Self {
        Self { own, entries: Mutex::default(), hasher: DefaultHashBuilder::default() }
    }

    pub(crate) fn own(&self) -> Address {
        self.own
    }

    fn entries(&self) -> MutexGuard<'_, Entries> {
        self.entries.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn look_up(&self, entries: &Entries, name: Name) -> Option<Peer> {
        let same = |&index: &u32| entries.names[index as usize] == name;
        entries.by_name.find(self.hasher.hash_one(name), same).copied().map(Peer)
    }

    pub(crate) fn find(&self, address: &Address) -> Option<Peer> {
        self.look_up(&self.entries(), name(address))
    }

    pub(crate) fn insert(&self, address: &Address) -> Result<Peer, Error> {
        let (entries, name) = (&mut *self.entries(), name(address));
        match self.look_up(entries, name) {
            Some(peer) => Ok(peer),
            None if entries.names.len() == Peer::MAX_INDEXES => Err(Error::TooManyPeers),
            None => {
                let index = entries.names.len() as u32;
                entries.names.push(name);
                let hash = |&index: &u32| self.hasher.hash_one(entries.names[index as usize]);
                Ok(Peer(*entries.by_name.insert_unique(hash(&index), index, hash).get()))
            }
        }
    }

    pub(crate) fn address(&self, peer: Peer) -> Result<Address, Error> {
        let name = self.entries().names.get(peer.index()).copied();
        let name = name.filter(|_| peer != Peer::NOBODY).ok_or(Error::UnknownPeer)?;
        let gid = zerocopy::transmute!([halves(self.own.port())[0], name.guid]);
        Ok(Address::new(Destination { lid: name.lid, gid }, name.qpn, name.nonce))
    }
}

fn name(address: &Address) -> Name {
    let port = address.port();
    Name { guid: halves(port)[1], nonce: address.nonce(), lid: port.lid, qpn: address.qpn() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_idle_peer_costs_at_most_64_bytes_however_many_there_are() {
        let address = |qpn| Address::new(Destination { lid: 1, gid: [7; 16] }, qpn, [0; 6]);
        let table = AddressTable::new(address(0));
        for count in 1..=100_000 {
            let peer = table.insert(&address(count as u32)).unwrap();
            assert_eq!(table.address(peer).unwrap(), address(count as u32));
            let entries = table.entries();
            let bytes =
                entries.names.capacity() * size_of::<Name>() + entries.by_name.allocation_size();
            assert!(count < 8 || bytes <= 64 * count, "{count} peers take {bytes} bytes");
        }
    }
}
