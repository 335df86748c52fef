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
    shortcuts: [(Peer, u16); SHORTCUTS],
    is_closed: bool,
}

impl Links {
    /// No peer has this number.
    const VACANT: (Peer, u16) = (Peer(u32::MAX), 0);

    pub(super) fn new() -> Self {
        Self { all: HashMap::new(), shortcuts: [Self::VACANT; SHORTCUTS], is_closed: false }
    }

    /// From now on no connection is quick to find, so no message takes an express way out.
    pub(super) fn close(&mut self) {
        (self.shortcuts, self.is_closed) = ([Self::VACANT; SHORTCUTS], true);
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
        // The top byte of this is its index, plus 67 times its context.
        (peer.0.wrapping_mul(1 << 24 | 67) >> 24) as usize
    }

    /// Like [`Links::connection`], and makes it quick to find, in place of another.
    pub(super) fn recall(&mut self, peer: Peer) -> Option<usize> {
        let index = self.connection(peer)?;
        self.remember(peer, index as u16);
        Some(index)
    }

    fn remember(&mut self, peer: Peer, index: u16) {
        if !self.is_closed {
            self.shortcuts[Self::place(peer)] = (peer, index);
        }
    }

    pub(super) fn set(&mut self, peer: Peer, link: Link) {
        self.all.insert(peer, link);
        match link {
            Link::Open(index) => self.remember(peer, index),
            Link::Failed(_) if self.shortcut(peer).is_some() => {
                self.shortcuts[Self::place(peer)] = Self::VACANT;
            }
            Link::Failed(_) => {}
        }
    }
}
