//! Every endpoint that one knows of, in a few dozen bytes each.
//!
//! Its named contexts share this, and use it only when an association begins or ends. An entry
//! stays for as long as it is inserted or *pinned*.

use std::hash::BuildHasher;
use std::sync::{Mutex, MutexGuard, PoisonError};

use hashbrown::{DefaultHashBuilder, HashMap, HashTable};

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

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Vacant,
    Pinned,
    Inserted,
}

struct Entry {
    name: Name,
    /// A [`State`] in its low bits, which keeps the entry at 24 bytes. Above them, the generation.
    stamp: u32,
}

impl Entry {
    const GENERATIONS: u32 = 1 << 30;

    fn state(&self) -> State {
        [State::Vacant, State::Pinned, State::Inserted][self.stamp as usize % 4]
    }

    fn set_state(&mut self, state: State) {
        self.stamp = self.stamp / 4 * 4 + state as u32;
    }

    /// Makes every [`Peer`] for it stale. No generation is 0.
    fn renew(&mut self, state: State) {
        self.stamp = (self.stamp / 4 % (Self::GENERATIONS - 1) + 1) * 4 + state as u32;
    }

    fn peer(&self, index: u32) -> Peer {
        Peer::new(index, self.stamp / 4)
    }
}

#[derive(Default)]
struct Entries {
    all: Vec<Entry>,
    vacant: Vec<u32>,
    by_name: HashTable<u32>,
    pins: HashMap<u32, u32>,
    hasher: DefaultHashBuilder,
}

impl Entries {
    fn find(&self, name: Name) -> Option<u32> {
        let same = |&index: &u32| self.all[index as usize].name == name;
        self.by_name.find(self.hasher.hash_one(name), same).copied()
    }

    fn find_or_add(&mut self, name: Name) -> Result<u32, Error> {
        if let Some(index) = self.find(name) {
            return Ok(index);
        }
        if self.by_name.len() == self.by_name.capacity() {
            self.rehash();
        }
        let index = self.vacant.pop().map_or_else(|| self.grow(name), Ok)?;
        self.all[index as usize].name = name;
        self.all[index as usize].renew(State::Pinned);
        let hash = |&index: &u32| self.hasher.hash_one(self.all[index as usize].name);
        Ok(*self.by_name.insert_unique(hash(&index), index, hash).get())
    }

    /// The hash table would visit the entries in its own order, and miss the cache for each.
    fn rehash(&mut self) {
        self.by_name = HashTable::with_capacity(self.all.len() * 3 / 2 + 4);
        let hash = |&index: &u32| self.hasher.hash_one(self.all[index as usize].name);
        for (index, _) in (0..).zip(&self.all).filter(|(_, entry)| entry.state() != State::Vacant) {
            self.by_name.insert_unique(hash(&index), index, hash);
        }
    }

    fn grow(&mut self, name: Name) -> Result<u32, Error> {
        if self.all.len() == Peer::MAX_INDEXES {
            return Err(Error::TooManyPeers);
        }
        // Doubling would leave a peer with more spare room than it uses.
        if self.all.len() == self.all.capacity() {
            self.all.reserve_exact(self.all.len() / 8 + 4);
        }
        self.all.push(Entry { name, stamp: 0 });
        Ok(self.all.len() as u32 - 1)
    }

    /// The present occupant, if `peer` means that.
    fn current(&self, peer: Peer) -> Result<Peer, Error> {
        let entry = self.all.get(peer.index()).filter(|entry| entry.state() != State::Vacant);
        let known = entry.map(|entry| entry.peer(peer.index() as u32));
        let known = known.filter(|_| peer != Peer::NOBODY).map(|known| known.at(peer.context()));
        known.filter(|&known| peer.means(known)).ok_or(Error::UnknownPeer)
    }

    fn pin(&mut self, index: u32) -> Peer {
        *self.pins.entry(index).or_default() += 1;
        self.all[index as usize].peer(index)
    }
}

pub(crate) struct AddressTable {
    own: Address,
    entries: Mutex<Entries>,
}

fn halves(port: Destination) -> [[u8; 8]; 2] {
    zerocopy::transmute!(port.gid)
}

impl AddressTable {
    pub(crate) fn new(own: Address) -> Self {
        Self { own, entries: Mutex::default() }
    }

    pub(crate) fn own(&self) -> Address {
        self.own
    }

    fn entries(&self) -> MutexGuard<'_, Entries> {
        self.entries.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn len(&self) -> usize {
        self.entries().by_name.len()
    }

    pub(crate) fn find(&self, address: &Address) -> Option<Peer> {
        let entries = self.entries();
        entries.find(name(address)).map(|index| entries.all[index as usize].peer(index))
    }

    pub(crate) fn insert(&self, address: &Address) -> Result<Peer, Error> {
        let mut entries = self.entries();
        let index = entries.find_or_add(name(address))?;
        entries.all[index as usize].set_state(State::Inserted);
        Ok(entries.all[index as usize].peer(index))
    }

    /// The present occupant and its address, unless `peer` is stale.
    pub(crate) fn resolve(&self, peer: Peer) -> Result<(Peer, Address), Error> {
        let entries = self.entries();
        let (peer, name) = (entries.current(peer)?, entries.all[peer.index()].name);
        let gid = zerocopy::transmute!([halves(self.own.port())[0], name.guid]);
        Ok((peer, Address::new(Destination { lid: name.lid, gid }, name.qpn, name.nonce)))
    }

    pub(crate) fn is_inserted(&self, peer: Peer) -> bool {
        self.entries().all[peer.index()].state() == State::Inserted
    }

    /// Makes `peer` stale. Gives it, and the peer that its address now is, which is pinned.
    pub(crate) fn remove(&self, peer: Peer) -> Result<(Peer, Peer), Error> {
        let mut entries = self.entries();
        let removed = entries.current(peer)?;
        entries.all[removed.index()].renew(State::Pinned);
        Ok((removed, entries.pin(removed.index() as u32)))
    }

    /// The peer with this address, which stays until [`AddressTable::unpin`].
    pub(crate) fn pin(&self, address: &Address) -> Result<Peer, Error> {
        let mut entries = self.entries();
        entries.find_or_add(name(address)).map(|index| entries.pin(index))
    }

    pub(crate) fn unpin(&self, peer: Peer) {
        let (entries, index) = (&mut *self.entries(), peer.index() as u32);
        let pins = entries.pins.entry(index).and_replace_entry_with(|_, n| (n > 1).then(|| n - 1));
        let entry = &mut entries.all[peer.index()];
        if matches!(pins, hashbrown::hash_map::Entry::Vacant(_)) && entry.state() == State::Pinned {
            entry.set_state(State::Vacant);
            let hash = entries.hasher.hash_one(entry.name);
            _ = entries.by_name.find_entry(hash, |&other| other == index).map(|it| it.remove());
            entries.vacant.push(index);
        }
    }
}

fn name(address: &Address) -> Name {
    let port = address.port();
    Name { guid: halves(port)[1], nonce: address.nonce(), lid: port.lid, qpn: address.qpn() }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn address(qpn: u32) -> Address {
        Address::new(Destination { lid: 1, gid: [7; 16] }, qpn, [0; 6])
    }

    #[test]
    fn an_idle_peer_costs_at_most_40_bytes_however_many_there_are() {
        let table = AddressTable::new(address(0));
        for count in 1..=100_000 {
            let peer = table.insert(&address(count as u32)).unwrap();
            assert_eq!(table.resolve(peer).unwrap(), (peer, address(count as u32)));
            let entries = table.entries();
            let bytes =
                entries.all.capacity() * size_of::<Entry>() + entries.by_name.allocation_size();
            assert!(count < 100 || bytes <= 40 * count, "{count} peers take {bytes} bytes");
        }
    }

    #[test]
    fn a_stale_peer_is_never_the_next_occupant_of_its_index() {
        let table = AddressTable::new(address(0));
        let (first, present) = (table.insert(&address(1)).unwrap(), Peer::from_index(0).unwrap());
        let (_, removed) = table.remove(first).unwrap();
        assert!(table.resolve(first).is_err() && table.remove(first).is_err());
        assert_eq!(table.resolve(present).unwrap(), (removed, address(1)));
        table.unpin(removed);
        assert!(table.resolve(present).is_err() && table.len() == 0);

        let next = table.insert(&address(2)).unwrap();
        assert!(next.index() == 0 && next != first && next != removed && next == present);
        assert!([first, removed].iter().all(|&stale| table.resolve(stale.at(3)).is_err()));
        table.unpin(table.pin(&address(2)).unwrap());
        assert_eq!(table.resolve(present.at(3)).unwrap(), (next.at(3), address(2)));
    }
}
