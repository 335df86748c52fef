//! The NIC's list of posted tags.

use std::collections::VecDeque;

use tagwire_ring::wqe::{DataSegment, ListAction};

use crate::Race;

#[derive(Clone, Copy, Debug)]
pub(crate) struct TagEntry {
    pub(crate) slot: u16,
    pub(crate) buffer: DataSegment,
    tag: u64,
    mask: u64,
}

/// What a list has done, for the log.
#[derive(Debug, Default)]
pub(crate) struct Tally {
    pub(crate) matched: u64,
    /// Entries appended while the host was behind.
    pub(crate) stale: u64,
    pub(crate) removed: u64,
}

#[derive(Debug)]
pub(crate) struct TagList {
    pub(crate) serves_rendezvous: bool,
    race: Race,
    /// Oldest first. Only the first `live` can match; the rest are parked.
    entries: VecDeque<TagEntry>,
    live: usize,
    /// Whether each slot is listed, or its message is still arriving.
    busy: Vec<bool>,
    pub(crate) next_slot: u16,
    /// Unexpected messages that the NIC has delivered.
    pub(crate) delivered: u16,
    /// Those that the host says it has dealt with.
    pub(crate) handled: u16,
    pub(crate) tally: Tally,
}

impl TagList {
    pub(crate) fn new(slots: usize, serves_rendezvous: bool, race: Race) -> Self {
        Self {
            serves_rendezvous,
            race,
            entries: VecDeque::with_capacity(slots),
            live: 0,
            busy: vec![false; slots],
            next_slot: 0,
            delivered: 0,
            handled: 0,
            tally: Tally::default(),
        }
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
                self.entries.push_back(TagEntry { slot, buffer, tag, mask });
                self.next_slot = next;
                true
            }
            ListAction::Remove(slot) if usize::from(slot) >= self.busy.len() => {
                return Err("a removal names an impossible slot");
            }
            ListAction::Remove(slot) => {
                let position = self.entries.iter().position(|entry| entry.slot == slot);
                position
                    .and_then(|position| self.unlist(position))
                    .inspect(|_| {
                        self.release(slot);
                        self.tally.removed += 1;
                    })
                    .is_some()
            }
        };
        self.handled = handled.unwrap_or(self.handled);
        if self.handled == self.delivered {
            self.live = self.entries.len();
        } else if matches!(action, ListAction::Append { .. }) {
            self.tally.stale += 1;
        }
        Ok(success)
    }

    #[inline(always)]
    pub(crate) fn matches_nothing(&self) -> bool {
        self.live == 0
    }

    /// Takes the oldest entry that may match `tag`. Its slot is busy until [`TagList::release`].
    pub(crate) fn consume(&mut self, tag: u64) -> Option<TagEntry> {
        if self.race == Race::SuspendWholeList && self.handled != self.delivered {
            return None;
        }
        let position =
            self.entries.iter().take(self.live).position(|entry| tag & entry.mask == entry.tag)?;
        self.tally.matched += 1;
        self.unlist(position)
    }

    pub(crate) fn release(&mut self, slot: u16) {
        self.busy[usize::from(slot)] = false;
    }

    fn unlist(&mut self, position: usize) -> Option<TagEntry> {
        self.live -= usize::from(position < self.live);
        self.entries.remove(position)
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
            let mut list = TagList::new(4, true, race);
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
        let mut list = TagList::new(4, true, Race::ParkNewEntries);
        (0..4).for_each(|tag| assert_eq!(append(&mut list, tag, 0), Ok(true)));
        list.consume(0).unwrap();
        assert_eq!(list.apply(ListAction::Remove(0), None, DataSegment::END), Ok(false));
        assert!(append(&mut list, 9, 0).is_err());
    }
}
