//! The queue of messages that wait for a receive.
//!
//! A search looks at the oldest few first. If that is not enough, its mask gets
//! a hash index over the whole queue, which is then kept up to date.

use slab::Slab;

use crate::chain::{Buckets, Chain, Links};
use crate::{Label, Pattern};

/// How many messages a search compares before it wants an index.
const SHORT: usize = 8;
/// Each index costs every message time and about 20 bytes.
const MAX_INDEXES: usize = 16;
/// Building an index costs about this many scans of the queue.
const SCANS_PER_BUILD: usize = 8;
/// A queue that is mostly empty keeps room for this many.
const KEPT_ROOM: usize = 1 << 14;

#[derive(Debug)]
struct Index {
    mask: Label,
    last_used: u64,
    buckets: Buckets,
    links: Links,
}

#[derive(Debug)]
pub(crate) struct Unexpected<M> {
    messages: Slab<(Label, M)>,
    order: Chain,
    indexes: Vec<Index>,
    searches: u64,
    /// Messages compared for want of an index, since one was last replaced.
    scanned: usize,
}

impl<M> Unexpected<M> {
    pub(crate) fn new() -> Self {
        let (order, indexes) = Default::default();
        Self { messages: Slab::new(), order, indexes, searches: 0, scanned: 0 }
    }

    pub(crate) fn len(&self) -> usize {
        self.order.len()
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &(Label, M)> {
        self.order.iter().map(|id| &self.messages[id as usize])
    }

    #[inline(always)]
    pub(crate) fn push(&mut self, label: Label, message: M) -> u32 {
        let id = self.messages.insert((label, message)) as u32;
        self.order.push(id);
        if !self.indexes.is_empty() {
            self.index(id);
        }
        id
    }

    #[inline(never)]
    fn index(&mut self, id: u32) {
        for index in &mut self.indexes {
            index.buckets.push(&mut index.links, id, key_of(&self.messages, index.mask));
        }
    }

    #[inline(never)]
    fn unindex(&mut self, id: u32) {
        for index in &mut self.indexes {
            index.buckets.remove(&mut index.links, id, key_of(&self.messages, index.mask));
        }
    }

    /// The oldest message that fits `pattern`.
    #[inline]
    pub(crate) fn peek(&mut self, pattern: &Pattern) -> Option<(Label, &M)> {
        let id = self.find(pattern)?;
        let (label, message) = &self.messages[id as usize];
        Some((*label, message))
    }

    /// Takes the oldest message that fits `pattern`.
    #[inline(always)]
    pub(crate) fn take(&mut self, pattern: &Pattern) -> Option<(Label, M)> {
        self.find(pattern).map(|id| self.remove(id))
    }

    #[inline(always)]
    pub(crate) fn remove(&mut self, id: u32) -> (Label, M) {
        self.order.remove(id);
        if !self.indexes.is_empty() {
            self.unindex(id);
        }
        self.messages.remove(id as usize)
    }

    pub(crate) fn compact(&mut self, needed: usize, mut moved: impl FnMut(&M, u32)) -> bool {
        let is_sparse = self.messages.capacity() > KEPT_ROOM.max(16 * needed);
        if is_sparse {
            let mut old = std::mem::replace(self, Self::new());
            for id in old.order.iter() {
                let (label, message) = old.messages.remove(id as usize);
                let id = self.push(label, message);
                moved(&self.messages[id as usize].1, id);
            }
        }
        is_sparse
    }

    #[inline]
    fn find(&mut self, pattern: &Pattern) -> Option<u32> {
        let oldest = self.order.first()?;
        if pattern.fits(self.messages[oldest as usize].0) {
            Some(oldest)
        } else {
            self.search(pattern)
        }
    }

    #[inline(never)]
    fn search(&mut self, pattern: &Pattern) -> Option<u32> {
        if self.len() <= SHORT {
            return self.scan(pattern, SHORT).map(|(_, id)| id);
        }
        self.searches += 1;
        let known = self.indexes.iter().position(|index| index.mask == pattern.mask);
        let position = match known {
            Some(position) => position,
            None => {
                // With more masks than indexes, one is replaced only after
                // scans have cost as much, so the total stays near a list's.
                let full = self.indexes.len() == MAX_INDEXES;
                let worth_it = !full || self.scanned > SCANS_PER_BUILD * self.len();
                let found = self.scan(pattern, if worth_it { SHORT } else { usize::MAX });
                if found.is_some() || !worth_it {
                    self.scanned += found.map_or(self.len(), |(position, _)| position);
                    return found.map(|(_, id)| id);
                }
                self.build_index(pattern.mask)
            }
        };
        let index = &mut self.indexes[position];
        index.last_used = self.searches;
        index.buckets.first(pattern.value, key_of(&self.messages, index.mask))
    }

    /// The position and number of the first fit among the oldest `limit`.
    #[inline]
    fn scan(&self, pattern: &Pattern, limit: usize) -> Option<(usize, u32)> {
        let fits = |&(_, id): &(usize, u32)| pattern.fits(self.messages[id as usize].0);
        self.order.iter().take(limit).enumerate().find(fits)
    }

    fn build_index(&mut self, mask: Label) -> usize {
        if self.indexes.len() == MAX_INDEXES {
            self.indexes.sort_unstable_by_key(|index| std::cmp::Reverse(index.last_used));
            self.indexes.pop();
            self.scanned = 0;
        }
        let (mut buckets, mut links) = (Buckets::default(), Links::default());
        for id in self.order.iter() {
            buckets.push(&mut links, id, key_of(&self.messages, mask));
        }
        self.indexes.push(Index { mask, last_used: 0, buckets, links });
        self.indexes.len() - 1
    }
}

#[inline]
fn key_of<M>(messages: &Slab<(Label, M)>, mask: Label) -> impl Fn(u32) -> Label {
    move |id| messages[id as usize].0.and(mask)
}
