//! The NIC's list of posted tags.

use std::collections::VecDeque;
use std::fmt;

use tagwire_ring::tag_header::{RendezvousHeader, TagHeader};
use tagwire_ring::wqe::{DataSegment, ListAction};

use crate::config::Race;

/// The entry that a message has matched.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Match {
    pub(crate) slot: u16,
    pub(crate) buffer: DataSegment,
}

/// A matched rendezvous that the NIC carries out, with a READ and then a FIN.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Rendezvous {
    pub(crate) entry: Match,
    pub(crate) header: TagHeader,
    pub(crate) source: RendezvousHeader,
}

#[derive(Clone, Copy, Debug)]
struct Entry {
    target: Match,
    tag: u64,
    mask: u64,
}

/// The tags that a host has posted to one XRQ, and the counts that keep them safe.
#[derive(Debug)]
pub(crate) struct TagList {
    serves_rendezvous: bool,
    race: Race,
    /// Oldest first. Only the first `live` can match; the rest are parked.
    entries: VecDeque<Entry>,
    live: usize,
    /// Whether each slot is listed, or its message is still arriving.
    busy: Vec<bool>,
    next_slot: u16,
    /// Unexpected messages that the NIC has delivered.
    delivered: u16,
    /// Those that the host says it has dealt with.
    handled: u16,
    matches: u64,
    /// Entries that were appended while the host was behind.
    stale_appends: u64,
    removals: u64,
}

/// What the list has done, for the log.
impl fmt::Display for TagList {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { matches, stale_appends, removals, .. } = self;
        write!(f, "{matches} matches, {stale_appends} stale appends, {removals} removals")
    }
}

impl TagList {
    /// An empty list, whose counts of unexpected messages start at `origin`.
    pub(crate) fn new(slots: usize, serves_rendezvous: bool, race: Race, origin: u16) -> Self {
        Self {
            serves_rendezvous,
            race,
            entries: VecDeque::with_capacity(slots),
            live: 0,
            busy: vec![false; slots],
            next_slot: 0,
            delivered: origin,
            handled: origin,
            matches: 0,
            stale_appends: 0,
            removals: 0,
        }
    }

    pub(crate) fn serves_rendezvous(&self) -> bool {
        self.serves_rendezvous
    }

    /// The slot that the next append fills.
    pub(crate) fn next_slot(&self) -> u16 {
        self.next_slot
    }

    /// How many unexpected messages the NIC has delivered, and how many the host has dealt with.
    pub(crate) fn unexpected(&self) -> (u16, u16) {
        (self.delivered, self.handled)
    }

    /// Counts an unexpected message from its first packet, so that no entry that is appended
    /// meanwhile goes live.
    pub(crate) fn count_unexpected(&mut self) {
        self.delivered = self.delivered.wrapping_add(1);
    }

    /// Takes back the count of an unexpected message that will never be whole.
    pub(crate) fn uncount_unexpected(&mut self) {
        self.delivered = self.delivered.wrapping_sub(1);
    }

    /// Carries out an operation. Gives whether it took effect, or what is wrong with it.
    pub(crate) fn apply(
        &mut self,
        action: ListAction,
        handled: Option<u16>,
        buffer: DataSegment,
    ) -> Result<bool, &'static str> {
        let success = match action {
            ListAction::Sync => true,
            ListAction::Append { next, tag, mask } => {
                let slot = self.next_slot;
                if usize::from(next) >= self.busy.len() || next == slot {
                    return Err("an append names an impossible next slot");
                }
                if std::mem::replace(&mut self.busy[usize::from(slot)], true) {
                    return Err("an append fills a slot that is in use");
                }
                self.entries.push_back(Entry { target: Match { slot, buffer }, tag, mask });
                self.next_slot = next;
                true
            }
            ListAction::Remove(slot) if usize::from(slot) >= self.busy.len() => {
                return Err("a removal names an impossible slot");
            }
            ListAction::Remove(slot) => {
                let position = self.entries.iter().position(|entry| entry.target.slot == slot);
                position
                    .and_then(|position| self.unlist(position))
                    .inspect(|_| {
                        self.release(slot);
                        self.removals += 1;
                    })
                    .is_some()
            }
        };
        self.handled = handled.unwrap_or(self.handled);
        if self.handled == self.delivered {
            self.live = self.entries.len();
        } else if matches!(action, ListAction::Append { .. }) {
            self.stale_appends += 1;
        }
        Ok(success)
    }

    /// Takes the oldest entry that may match `tag`. Its slot is busy until [`TagList::release`].
    #[inline]
    pub(crate) fn consume(&mut self, tag: u64) -> Option<Match> {
        if self.live == 0 || self.race == Race::SuspendWholeList && self.handled != self.delivered {
            return None;
        }
        let position =
            self.entries.iter().take(self.live).position(|entry| tag & entry.mask == entry.tag)?;
        self.matches += 1;
        self.unlist(position)
    }

    pub(crate) fn release(&mut self, slot: u16) {
        self.busy[usize::from(slot)] = false;
    }

    fn unlist(&mut self, position: usize) -> Option<Match> {
        self.live -= usize::from(position < self.live);
        self.entries.remove(position).map(|entry| entry.target)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn append(list: &mut TagList, tag: u64, handled: u16) -> Result<bool, &'static str> {
        let next = (list.next_slot + 1) % 4;
        list.apply(ListAction::Append { next, tag, mask: !0 }, Some(handled), DataSegment::END)
    }

    #[test]
    fn a_stale_append_waits_under_both_readings_and_older_entries_under_one() {
        for (race, older_matches) in [(Race::ParkNewEntries, true), (Race::SuspendWholeList, false)]
        {
            let mut list = TagList::new(4, true, race, 0);
            append(&mut list, 1, 0).unwrap();
            list.delivered = 1;
            append(&mut list, 2, 0).unwrap();
            assert!(list.consume(2).is_none());
            assert_eq!(list.consume(1).is_some(), older_matches);
            list.apply(ListAction::Sync, Some(1), DataSegment::END).unwrap();
            assert_eq!(list.consume(2).map(|entry| entry.slot), Some(1));
        }
    }

    #[test]
    fn a_consumed_entry_cannot_be_removed_nor_its_slot_refilled_early() {
        let mut list = TagList::new(4, true, Race::ParkNewEntries, 0);
        (0..4).for_each(|tag| assert_eq!(append(&mut list, tag, 0), Ok(true)));
        list.consume(0).unwrap();
        assert_eq!(list.apply(ListAction::Remove(0), None, DataSegment::END), Ok(false));
        assert!(append(&mut list, 9, 0).is_err());
    }
}
