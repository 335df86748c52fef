//! Putting fragmented messages together.
//!
//! Fragments come in order, and a head that software matches comes before them. A match in the NIC
//! may be reported at any time. So a fragment goes to its receive if that is known, and is stored
//! until then.

use tagwire_hal::Span;

use super::storage::{Storage, Stored};
use crate::engine::handles::{AssemblyId, AssociationId, ReceiveId};
use crate::engine::peers::Peers;
use crate::engine::protocol::{Fragmented, OfferId, Violation, require};
use crate::engine::table::{SideTable, Table};
use crate::{Buffer, Peer};

#[derive(Default)]
struct Assembly {
    /// It is not known while only the NIC has seen the head.
    message: Option<Fragmented>,
    has_head: bool,
    /// How many fragments have come.
    count: usize,
    /// The first fragments, until it has a receive.
    stored: Vec<Stored>,
    receive: Option<ReceiveId>,
}

impl Assembly {
    /// Its message, once all fragments have come.
    fn whole(&self) -> Option<Fragmented> {
        self.message.filter(|message| message.fragments().len() == self.count)
    }
}

#[derive(Default)]
pub(super) struct Reassembly {
    assemblies: Table<AssemblyId, Assembly>,
    /// Each peer's that lack their head or a fragment.
    arriving: SideTable<AssociationId, Vec<(OfferId, AssemblyId)>>,
}

impl Reassembly {
    pub(super) fn add_association(&mut self, id: AssociationId) {
        self.arriving.reset(id);
    }

    /// The assembly of the message that `from` calls `id`. The NIC's list has `tags` slots.
    fn find_or_begin(
        &mut self,
        from: AssociationId,
        (id, message): (OfferId, Option<Fragmented>),
        tags: u16,
    ) -> Result<AssemblyId, Violation> {
        let arriving = &mut self.arriving[from];
        let found = match arriving.iter().find(|it| it.0 == id) {
            Some(&(_, found)) => found,
            None => {
                // Each but the newest is for a head that has landed in a slot of the list.
                require(arriving.len() <= usize::from(tags) + 1, "messages are left unfinished")?;
                let (found, assembly) = self.assemblies.occupy();
                *assembly = Assembly {
                    stored: std::mem::take(&mut assembly.stored),
                    ..Assembly::default()
                };
                arriving.push((id, found));
                found
            }
        };
        let known = &mut self.assemblies[found].message;
        *known = known.or(message);
        require(message.is_none() || message == *known, "fragments disagree").map(|()| found)
    }

    fn close_if_complete(&mut self, from: AssociationId, id: AssemblyId) {
        if self.assemblies[id].has_head && self.assemblies[id].whole().is_some() {
            self.arriving[from].retain(|it| it.1 != id);
        }
    }

    /// Takes a head, with its message unless the NIC has matched it, and charges its sender.
    pub(super) fn on_head(
        &mut self,
        peers: &mut Peers,
        from: AssociationId,
        head: (OfferId, Option<Fragmented>),
        tags: u16,
    ) -> Result<(Peer, AssemblyId), Violation> {
        let id = self.find_or_begin(from, head, tags)?;
        require(!self.assemblies[id].has_head, "a message has two heads")?;
        let peer = peers.charge(from, 0)?;
        self.assemblies[id].has_head = true;
        self.close_if_complete(from, id);
        Ok((peer, id))
    }

    /// Takes a fragment. If its receive is known, it gives that and where
    /// the fragment goes, with the message if that is whole now. Otherwise it stores the fragment.
    pub(super) fn on_fragment(
        &mut self,
        (peers, storage): (&mut Peers, &mut Storage),
        from: AssociationId,
        (message, payload): (Fragmented, Span<'_>),
        tags: u16,
    ) -> Result<Option<(ReceiveId, usize, Option<Fragmented>)>, Violation> {
        let id = self.find_or_begin(from, (message.id(), Some(message)), tags)?;
        let assembly = &mut self.assemblies[id];
        let part = message.fragments().nth(assembly.count).filter(|it| it.len() == payload.size());
        let part = part.ok_or(Violation("a fragment has the wrong length"))?;
        peers.charge(from, part.len())?;
        assembly.count += 1;
        let (receive, whole) = (assembly.receive, assembly.whole());
        if receive.is_some() {
            peers.on_delivered(part.len());
        } else {
            assembly.stored.push(storage.keep(payload));
            peers.on_stored(from, part.len());
        }
        self.close_if_complete(from, id);
        if receive.is_some() && whole.is_some() {
            self.assemblies.vacate(id);
        }
        Ok(receive.map(|receive| (receive, part.start, whole)))
    }

    /// Gives a message its `receive`, whose `buffer` gets what has been stored. If that is all, the
    /// assembly ends, and this gives its message.
    pub(super) fn bind(
        &mut self,
        (peers, storage): (&mut Peers, &mut Storage),
        (id, from): (AssemblyId, AssociationId),
        (receive, buffer): (ReceiveId, &mut Buffer),
    ) -> Option<Fragmented> {
        let (assembly, mut offset) = (&mut self.assemblies[id], 0);
        assembly.receive = Some(receive);
        for stored in assembly.stored.drain(..) {
            buffer.fill(offset, storage.payload(stored));
            offset += stored.len();
            storage.free(stored);
            peers.on_released(from, stored.len());
        }
        let whole = assembly.whole();
        if whole.is_some() || peers.has_ended(from) {
            self.assemblies.vacate(id);
        }
        whole
    }

    /// Forgets the unfinished messages of an association that ends. One that waits for a receive
    /// stays, and fails that.
    pub(super) fn abandon(
        &mut self,
        peers: &mut Peers,
        storage: &mut Storage,
        from: AssociationId,
    ) {
        for (_, id) in std::mem::take(&mut self.arriving[from]) {
            if !self.assemblies[id].has_head || self.assemblies[id].receive.is_some() {
                for stored in self.assemblies.vacate(id).stored.drain(..) {
                    storage.free(stored);
                    peers.on_released(from, stored.len());
                }
            }
        }
    }
}
