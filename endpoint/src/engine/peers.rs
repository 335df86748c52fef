//! Every peer that an endpoint knows of, in a few dozen bytes each.

use std::hash::BuildHasher;

use hashbrown::{DefaultHashBuilder, HashTable};
use tagwire_driver::Destination;

use crate::address::Nonce;
use crate::{Address, Error, Peer, PeerFailure};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Link {
    Idle,
    /// The connection's index.
    Open(u16),
    Failed(PeerFailure),
}

/// An address, without what all on one subnet share.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Name {
    guid: [u8; 8],
    nonce: Nonce,
    lid: u16,
    qpn: u32,
}

pub(super) struct Peers {
    prefix: [u8; 8],
    entries: Vec<(Name, Link)>,
    by_name: HashTable<u32>,
    hasher: DefaultHashBuilder,
}

fn halves(port: Destination) -> [[u8; 8]; 2] {
    zerocopy::transmute!(port.gid)
}

impl Peers {
    pub(super) fn new(own: &Address) -> Self {
        let (entries, by_name, hasher) = Default::default();
        Self { prefix: halves(own.port())[0], entries, by_name, hasher }
    }

    pub(super) fn find(&self, address: &Address) -> Option<Peer> {
        let name = name(address);
        let same = |&index: &u32| self.entries[index as usize].0 == name;
        self.by_name.find(self.hasher.hash_one(name), same).copied().map(Peer)
    }

    pub(super) fn insert(&mut self, address: &Address) -> Peer {
        self.find(address).unwrap_or_else(|| {
            let index = self.entries.len() as u32;
            self.entries.push((name(address), Link::Idle));
            let hash = |&index: &u32| self.hasher.hash_one(self.entries[index as usize].0);
            Peer(*self.by_name.insert_unique(hash(&index), index, hash).get())
        })
    }

    pub(super) fn address(&self, peer: Peer) -> Result<Address, Error> {
        let (name, _) = self.entries.get(peer.index()).ok_or(Error::UnknownPeer)?;
        let port =
            Destination { lid: name.lid, gid: zerocopy::transmute!([self.prefix, name.guid]) };
        Ok(Address::new(port, name.qpn, name.nonce))
    }

    #[inline]
    pub(super) fn link(&self, peer: Peer) -> Option<Link> {
        self.entries.get(peer.index()).map(|entry| entry.1)
    }

    /// The index of the connection to `peer`, if it has one.
    #[inline]
    pub(super) fn connection(&self, peer: Peer) -> Option<usize> {
        if let Link::Open(index) = self.link(peer)? { Some(index.into()) } else { None }
    }

    pub(super) fn set_link(&mut self, peer: Peer, link: Link) {
        self.entries[peer.index()].1 = link;
    }
}

fn name(address: &Address) -> Name {
    let port = address.port();
    Name { guid: halves(port)[1], nonce: address.nonce(), lid: port.lid, qpn: address.qpn() }
}

// With the slack of a vector that doubles, and the index, that keeps an idle peer within 64 bytes.
const _: () = assert!(size_of::<(Name, Link)>() <= 24);
