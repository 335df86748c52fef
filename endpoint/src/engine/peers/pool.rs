//! Who has a connection, and who is next.
//!
//! The limit is on connections in use. Those that are being made or taken down count only towards
//! a hard cap above it, so nobody waits for a peer that cannot answer. Our calls and our answers to
//! calls each have a budget: if they shared one, peers that all call each other would deadlock.

use std::time::Duration;

use crate::engine::handles::AssociationId;
use crate::engine::list::{Links, List};
use crate::engine::table::SideTable;

/// A caller that was turned away tries again within this time.
const CALLER_RETURNS: Duration = Duration::from_secs(1);
/// How often a connection is evicted for want of room under the hard cap.
const SQUEEZE_INTERVAL: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Standing {
    #[default]
    Outside,
    /// It waits for its turn to call.
    Queued,
    Calling,
    Answering,
    InUse,
    /// It has queue pairs, and what becomes of them is no longer ours alone to say.
    InTransit,
}

pub(super) struct Pool {
    limit: usize,
    hard_cap: usize,
    standings: SideTable<AssociationId, Standing>,
    /// By standing, oldest first.
    lists: [List; 6],
    links: Links<AssociationId>,
    caller_expected_until: Duration,
    full_since: Option<Duration>,
    next_squeeze: Duration,
}

impl Pool {
    pub(super) fn new(limit: usize, hard_cap: usize) -> Self {
        let (standings, lists, links, caller_expected_until, full_since, next_squeeze) =
            Default::default();
        Self {
            limit,
            hard_cap,
            standings,
            lists,
            links,
            caller_expected_until,
            full_since,
            next_squeeze,
        }
    }

    pub(super) fn add(&mut self, id: AssociationId) {
        self.standings.reset(id);
    }

    pub(super) fn place(&mut self, id: AssociationId, standing: Standing, now: Duration) {
        let before = std::mem::replace(&mut self.standings[id], standing);
        if before != standing {
            if before != Standing::Outside {
                self.links.remove(&mut self.lists[before as usize], id);
            }
            if standing != Standing::Outside {
                self.links.push(&mut self.lists[standing as usize], id);
            }
            self.full_since = self.is_full().then(|| self.full_since.unwrap_or(now));
        }
    }

    pub(super) fn count(&self, standing: Standing) -> usize {
        self.lists[standing as usize].len()
    }

    fn held(&self) -> usize {
        self.lists[Standing::Calling as usize..].iter().map(List::len).sum()
    }

    fn is_full(&self) -> bool {
        self.held() >= self.hard_cap
    }

    /// For how long it has been at the hard cap.
    pub(super) fn full_for(&self, now: Duration) -> Option<Duration> {
        self.full_since.map(|since| now.saturating_sub(since))
    }

    /// Whether another handshake may have this standing.
    fn has_room(&self, standing: Standing) -> bool {
        !self.is_full() && self.count(standing) < (self.hard_cap - self.limit) / 4
    }

    pub(super) fn can_call(&self) -> bool {
        self.has_room(Standing::Calling) && self.count(Standing::Queued) == 0
    }

    /// Whether a call would displace nobody.
    pub(super) fn has_spare_place(&self) -> bool {
        self.can_call() && self.held() < self.limit
    }

    /// If not, the caller is turned away, and will try again.
    pub(super) fn admit_caller(&mut self, now: Duration) -> bool {
        let has_room = self.has_room(Standing::Answering);
        if !has_room {
            self.caller_expected_until = now + CALLER_RETURNS;
        }
        has_room
    }

    #[inline]
    pub(super) fn next_to_call(&self) -> Option<AssociationId> {
        self.lists[Standing::Queued as usize].first().filter(|_| self.has_room(Standing::Calling))
    }

    /// Whether somebody else could use the place of this handshake.
    pub(super) fn is_contended(&self, id: AssociationId, now: Duration) -> bool {
        let is_caller_kept_out = now < self.caller_expected_until;
        match self.standings[id] {
            Standing::Calling => {
                self.count(Standing::Queued) > 0 || (is_caller_kept_out && self.is_full())
            }
            Standing::Answering => is_caller_kept_out,
            _ => false,
        }
    }

    pub(super) fn in_use(&self) -> impl Iterator<Item = AssociationId> {
        self.links.iter(&self.lists[Standing::InUse as usize])
    }

    /// The connection to evict, if too many are in use or somebody waits at the hard cap: the next
    /// in turn that `stayed_idle` since its last turn. Draining waits for whatever is in flight, so
    /// any choice is safe.
    #[inline]
    pub(super) fn victim(
        &mut self,
        now: Duration,
        mut stayed_idle: impl FnMut(AssociationId) -> bool,
    ) -> Option<AssociationId> {
        if self.count(Standing::InUse) <= self.limit {
            let is_wanted = || self.count(Standing::Queued) > 0 || now < self.caller_expected_until;
            if !(self.full_since.is_some() && is_wanted() && now >= self.next_squeeze) {
                return None;
            }
            self.next_squeeze = now + SQUEEZE_INTERVAL;
        }
        let list = &mut self.lists[Standing::InUse as usize];
        loop {
            let id = self.links.pop(list)?;
            self.links.push(list, id);
            if stayed_idle(id) {
                return Some(id);
            }
        }
    }
}
