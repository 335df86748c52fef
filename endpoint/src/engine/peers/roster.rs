//! Each peer's associations, and the failure that ended its last one.

use std::collections::BTreeSet;
use std::ops::{Index, IndexMut};
use std::sync::Arc;

use hashbrown::HashMap;
use slab::Slab;

use super::addresses::AddressTable;
use super::association::Association;
use super::local::PeerRef;
use crate::engine::handles::{AssociationId, Handle};
use crate::{Address, Error, MAX_NAMED_CONTEXTS, Peer, PeerFailure};

/// Ends a chain of entries.
const NONE: u32 = u32::MAX;

struct Entry {
    /// The peer by which the application's calls find it, or [`Peer::NOBODY`] if it is hidden.
    key: Peer,
    /// An older association with the same peer, which has yet to end.
    next: u32,
    association: Association,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Failure {
    pub(super) cause: PeerFailure,
    /// The peer's, for the errors of later calls.
    pub(super) rank: Option<u32>,
    /// Whether only our own application can lift it. If nothing of ours failed with it, the
    /// peer's can too, by connecting again.
    pub(super) is_ours: bool,
    /// Whether it came after the peer's removal, so that an insertion lifts it.
    pub(super) ends_on_insert: bool,
}

pub(super) struct Roster {
    addresses: Arc<AddressTable>,
    /// By [`Peer::context`] and [`Peer::index`], the newest association that has not ended.
    newest: [Vec<u32>; MAX_NAMED_CONTEXTS],
    /// Those that have ended, after their peers' indexes.
    ended: BTreeSet<(usize, AssociationId)>,
    entries: Slab<Entry>,
    generation: u8,
    /// By [`Peer::source`]. One that is for an earlier occupant of the index counts for nothing.
    failures: HashMap<u32, (Peer, Failure)>,
    /// Peers that stay pinned after an association has gone, and whether the last look found no
    /// completion that names them.
    departed: Vec<(Peer, bool)>,
}

impl Roster {
    pub(super) fn new(addresses: Arc<AddressTable>) -> Self {
        let (ended, entries, generation, failures, departed) = Default::default();
        Self {
            addresses,
            newest: [const { Vec::new() }; _],
            ended,
            entries,
            generation,
            failures,
            departed,
        }
    }

    pub(super) fn addresses(&self) -> &AddressTable {
        &self.addresses
    }

    /// The association that the application's calls for `peer` go to.
    #[inline]
    pub(super) fn find(&self, peer: Peer) -> Option<&Association> {
        let mut at = *self.newest[peer.context() % MAX_NAMED_CONTEXTS].get(peer.index())?;
        loop {
            let entry = self.entries.get(at as usize)?;
            if peer.means(entry.key) {
                return Some(&entry.association);
            }
            std::hint::cold_path();
            at = entry.next;
        }
    }

    /// Unless it has gone.
    pub(super) fn get(&self, id: AssociationId) -> Option<&Association> {
        let association = self.entries.get(id.index()).map(|entry| &entry.association);
        association.filter(|it| it.peer().association == id)
    }

    pub(super) fn all(&self) -> impl Iterator<Item = &Association> {
        self.entries.iter().map(|(_, entry)| &entry.association)
    }

    /// The associations with `peer` that have not ended, newest first, hidden or not.
    fn chain(&self, peer: Peer) -> impl Iterator<Item = AssociationId> {
        let entry = |at: u32| self.entries.get(at as usize);
        let newest = self.newest[peer.context()].get(peer.index()).copied().and_then(entry);
        std::iter::successors(newest, move |it| entry(it.next))
            .map(|it| it.association.peer().association)
    }

    pub(super) fn newest(&self, peer: Peer) -> Option<AssociationId> {
        self.chain(peer).next()
    }

    /// The one that the peer knows. Any newer one waits for it to end.
    pub(super) fn oldest(&self, peer: Peer) -> Option<AssociationId> {
        self.chain(peer).last()
    }

    /// Adds a hidden association with a named `context` of the endpoint at `address`. `new` is
    /// told whether an older one has yet to end.
    pub(super) fn add(
        &mut self,
        (address, context): (&Address, usize),
        new: impl FnOnce(PeerRef, bool) -> Association,
    ) -> Result<AssociationId, Error> {
        let at = self.entries.vacant_key();
        if at == AssociationId::MAX_INDEXES {
            return Err(Error::TooManyPeers);
        }
        let peer = self.addresses.pin(address)?.at(context);
        let newest = &mut self.newest[context];
        newest.resize(newest.len().max(peer.index() + 1), NONE);
        self.generation = self.generation.wrapping_add(1);
        let id = AssociationId::from(at as u32).in_generation(self.generation);
        let next = std::mem::replace(&mut newest[peer.index()], at as u32);
        let association = new(PeerRef { peer, association: id }, next != NONE);
        self.entries.insert(Entry { key: Peer::NOBODY, next, association });
        Ok(id)
    }

    pub(super) fn show(&mut self, id: AssociationId) {
        let entry = &mut self.entries[id.index()];
        entry.key = entry.association.peer().peer;
    }

    /// Says whether it was shown.
    pub(super) fn hide(&mut self, id: AssociationId) -> bool {
        std::mem::replace(&mut self.entries[id.index()].key, Peer::NOBODY) != Peer::NOBODY
    }

    /// Has an association go by `peer`, as its earlier name may be stale.
    pub(super) fn rename(&mut self, id: AssociationId, peer: Peer) {
        let entry = &mut self.entries[id.index()];
        let renamed = peer.at(entry.association.peer().peer.context());
        entry.association.rename(renamed);
        entry.key = if entry.key == Peer::NOBODY { entry.key } else { renamed };
    }

    /// The same for all with one endpoint. Gives those that have not ended, by their earlier names.
    pub(super) fn rename_all(&mut self, peer: Peer) -> Vec<PeerRef> {
        let unended = (0..MAX_NAMED_CONTEXTS).flat_map(|context| self.chain(peer.at(context)));
        let unended = Vec::from_iter(unended.map(|id| self[id].peer()));
        let ended = self.ended.range((peer.index(), 0.into())..(peer.index() + 1, 0.into()));
        let all = ended.map(|&(_, id)| id).chain(unended.iter().map(|it| it.association));
        Vec::from_iter(all).into_iter().for_each(|id| self.rename(id, peer));
        unended
    }

    /// Takes an association that has ended out of its peer's chain.
    pub(super) fn unlink(&mut self, id: AssociationId) {
        let (peer, next) = (self[id].peer().peer, self.entries[id.index()].next);
        let mut link = &mut self.newest[peer.context()][peer.index()];
        while *link as usize != id.index() {
            let at = *link as usize;
            link = &mut self.entries[at].next;
        }
        *link = next;
        self.ended.insert((peer.index(), id));
    }

    /// It has been unlinked, and nothing names it any more.
    pub(super) fn remove(&mut self, id: AssociationId) {
        let peer = self.entries.remove(id.index()).association.peer().peer;
        self.ended.remove(&(peer.index(), id));
        self.departed.push((peer, false));
    }

    pub(super) fn has_departed(&self) -> bool {
        !self.departed.is_empty()
    }

    /// Unpins the peers for which this look, like the last, finds that no completion `is_unread`.
    /// So whoever reads a last message has time to ask for its sender's address.
    pub(super) fn forget_departed(&mut self, is_unread: impl Fn(Peer) -> bool) {
        self.departed.retain_mut(|(peer, was_read)| {
            let is_read = !is_unread(*peer);
            let is_forgotten = std::mem::replace(was_read, is_read) && is_read;
            is_forgotten.then(|| self.addresses.unpin(*peer)).is_none()
        });
    }

    // Failures. These take a peer as the address table gives it.

    pub(super) fn failure(&self, peer: Peer) -> Option<Failure> {
        let (failed, failure) = self.failures.get(&peer.source())?;
        let is_lifted = || failure.ends_on_insert && self.addresses.is_inserted(peer);
        (peer.means(*failed) && !is_lifted()).then_some(*failure)
    }

    pub(super) fn set_failure(&mut self, peer: Peer, failure: Option<Failure>) {
        match failure {
            Some(failure) => self.failures.insert(peer.source(), (peer, failure)),
            None => self.failures.remove(&peer.source()),
        };
    }
}

impl Index<AssociationId> for Roster {
    type Output = Association;

    #[inline]
    fn index(&self, id: AssociationId) -> &Association {
        debug_assert!(self.get(id).is_some(), "the association has gone");
        &self.entries[id.index()].association
    }
}

impl IndexMut<AssociationId> for Roster {
    #[inline]
    fn index_mut(&mut self, id: AssociationId) -> &mut Association {
        debug_assert!(self.get(id).is_some(), "the association has gone");
        &mut self.entries[id.index()].association
    }
}
