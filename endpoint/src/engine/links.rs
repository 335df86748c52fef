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

    /// The index of the connection to `peer`, if it has one.
    #[inline]
    pub(super) fn connection(&self, peer: Peer) -> Option<usize> {
        match self.shortcuts[peer.0 as usize % SHORTCUTS] {
            (known, index) if known == peer => Some(index.into()),
            _ => match self.get(peer)? {
                Link::Open(index) => Some(index.into()),
                Link::Failed(_) => None,
            },
        }
    }

    pub(super) fn set(&mut self, peer: Peer, link: Link) {
        self.all.insert(peer, link);
        let shortcut = &mut self.shortcuts[peer.0 as usize % SHORTCUTS];
        match link {
            Link::Open(index) => *shortcut = (peer, index),
            Link::Failed(_) if shortcut.0 == peer => *shortcut = Self::VACANT,
            Link::Failed(_) => {}
        }
    }
}
