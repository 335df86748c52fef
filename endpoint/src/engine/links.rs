//! The peers that a domain is, or once was, connected to.

use hashbrown::HashMap;

use crate::{Peer, PeerFailure};

const SHORTCUTS: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Link {
    /// The connection's index.
    Open(u16),
    Failed(PeerFailure),
}

pub(super) struct Links {
    all: HashMap<Peer, Link>,
    /// Open connections that can be found without hashing.
    shortcuts: Box<[(Peer, u16); SHORTCUTS]>,
}

impl Links {
    /// No peer has this number.
    const VACANT: (Peer, u16) = (Peer(u32::MAX), 0);

    pub(super) fn new() -> Self {
        Self { all: HashMap::new(), shortcuts: Box::new([Self::VACANT; SHORTCUTS]) }
    }

    #[inline(never)]
    pub(super) fn get(&self, peer: Peer) -> Option<Link> {
        self.all.get(&peer).copied()
    }

    /// The index of the connection to `peer`, if it has one that is quick to find.
    #[inline(always)]
    pub(super) fn shortcut(&self, peer: Peer) -> Option<usize> {
        let (known, index) = self.shortcuts[Self::place(peer)];
        (known == peer).then_some(index.into())
    }

    /// The index of the connection to `peer`, if it has one.
    #[inline(always)]
    pub(super) fn connection(&self, peer: Peer) -> Option<usize> {
        self.shortcut(peer).or_else(|| match self.get(peer)? {
            Link::Open(index) => Some(index.into()),
            Link::Failed(_) => None,
        })
    }

    #[inline(always)]
    fn place(peer: Peer) -> usize {
        (peer.0 as usize + 67 * peer.context()) % SHORTCUTS
    }

    /// Like [`Links::connection`], and makes it quick to find, in place of another.
    pub(super) fn recall(&mut self, peer: Peer) -> Option<usize> {
        let index = self.connection(peer)?;
        self.shortcuts[Self::place(peer)] = (peer, index as u16);
        Some(index)
    }

    pub(super) fn set(&mut self, peer: Peer, link: Link) {
        self.all.insert(peer, link);
        let shortcut = &mut self.shortcuts[Self::place(peer)];
        match link {
            Link::Open(index) => *shortcut = (peer, index),
            Link::Failed(_) if shortcut.0 == peer => *shortcut = Self::VACANT,
            Link::Failed(_) => {}
        }
    }
}
