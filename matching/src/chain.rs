//! Queues threaded through an array of links, so that a member can leave in
//! constant time and nothing is allocated for it.

use std::hash::BuildHasher;

use foldhash::fast::RandomState;
use hashbrown::HashTable;
use hashbrown::hash_table::Entry;

use crate::Label;

#[derive(Clone, Copy, Debug, Default)]
struct Link {
    previous: u32,
    next: u32,
}

/// The links of any number of circular queues that share no member. A queue is
/// known by its oldest member.
#[derive(Debug, Default)]
pub(crate) struct Links(Vec<Link>);

impl Links {
    /// Puts `id` last in the queue that begins at `first`, and gives its beginning.
    #[inline(always)]
    fn push(&mut self, first: Option<u32>, id: u32) -> u32 {
        if self.0.len() <= id as usize {
            std::hint::cold_path();
            self.0.resize(id as usize + 1, Link::default());
        }
        let Some(first) = first else {
            self.0[id as usize] = Link { previous: id, next: id };
            return id;
        };
        let last = std::mem::replace(&mut self.0[first as usize].previous, id);
        self.0[last as usize].next = id;
        self.0[id as usize] = Link { previous: last, next: first };
        first
    }

    /// Takes `id` out of the queue that begins at `first`, and gives its beginning.
    #[inline]
    fn remove(&mut self, first: u32, id: u32) -> Option<u32> {
        let Link { previous, next } = self.0[id as usize];
        if next == id {
            return None;
        }
        self.0[previous as usize].next = next;
        self.0[next as usize].previous = previous;
        Some(if first == id { next } else { first })
    }
}

/// One queue of numbers, oldest first.
#[derive(Debug, Default)]
pub(crate) struct Chain {
    links: Links,
    first: Option<u32>,
    len: usize,
}

impl Chain {
    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub(crate) fn first(&self) -> Option<u32> {
        self.first
    }

    #[inline]
    pub(crate) fn push(&mut self, id: u32) {
        self.first = Some(self.links.push(self.first, id));
        self.len += 1;
    }

    /// Takes out `id`, which must be a member.
    #[inline]
    pub(crate) fn remove(&mut self, id: u32) {
        self.first = self.first.and_then(|first| self.links.remove(first, id));
        self.len -= 1;
    }

    #[inline]
    pub(crate) fn iter(&self) -> impl Iterator<Item = u32> {
        let mut next = self.first.unwrap_or(0);
        (0..self.len).map(move |_| {
            let id = next;
            next = self.links.0[id as usize].next;
            id
        })
    }
}

/// A queue for each key, found by hashing.
///
/// Only each queue's first member is stored: `key_of` gives the key of a member.
#[derive(Debug, Default)]
pub(crate) struct Buckets {
    firsts: HashTable<u32>,
    /// Seeded, because peers choose the tags.
    hasher: RandomState,
}

impl Buckets {
    #[inline]
    pub(crate) fn first(&self, key: Label, key_of: impl Fn(u32) -> Label) -> Option<u32> {
        self.firsts.find(self.hasher.hash_one(key), |&first| key_of(first) == key).copied()
    }

    #[inline]
    pub(crate) fn push(&mut self, links: &mut Links, id: u32, key_of: impl Fn(u32) -> Label) {
        let key = key_of(id);
        let rehash = |&first: &u32| self.hasher.hash_one(key_of(first));
        match self.firsts.entry(self.hasher.hash_one(key), |&first| key_of(first) == key, rehash) {
            Entry::Occupied(bucket) => drop(links.push(Some(*bucket.get()), id)),
            Entry::Vacant(place) => drop(place.insert(links.push(None, id))),
        }
    }

    /// Takes out `id`, which must be a member.
    #[inline]
    pub(crate) fn remove(&mut self, links: &mut Links, id: u32, key_of: impl Fn(u32) -> Label) {
        let key = key_of(id);
        let found =
            self.firsts.find_entry(self.hasher.hash_one(key), |&first| key_of(first) == key);
        let mut bucket = found.expect("a member has a bucket");
        match links.remove(*bucket.get(), id) {
            Some(first) => *bucket.get_mut() = first,
            None => drop(bucket.remove()),
        }
    }
}
