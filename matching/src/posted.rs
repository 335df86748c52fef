//! The queue of posted receives.
//!
//! The newest are a plain list. So a short queue hashes nothing, nor does a long
//! one whose messages come in order. Those that a search has to pass over go into
//! a hash index for their mask, and posting numbers pick the oldest among the indexes.

use foldhash::HashMap;
use slab::Slab;

use crate::chain::{Buckets, Chain, Links};
use crate::young::{Entry, Young};
use crate::{Label, Pattern};

/// How many receives a search compares one by one.
const SHORT: usize = 8;
/// How many of the oldest receives an overlap check compares one by one.
const EXACT_OVERLAPS: usize = 16;
/// How many emptied classes keep their tables for the next burst.
const SPARE_TABLES: usize = 8;
const UNINDEXED: u32 = u32::MAX;

#[derive(Clone, Copy, Debug)]
struct Receive {
    pattern: Pattern,
    number: u64,
    class: u32,
}

#[derive(Clone, Copy)]
enum Found {
    Indexed(u32),
    Young { position: usize, id: u32 },
}

/// The indexed receives that have one mask.
#[derive(Debug)]
struct Class {
    mask: Label,
    /// No member is older than this.
    since: u64,
    /// Fits whatever a member fits. It makes a class of one as cheap as a list entry.
    hull: Pattern,
    members: usize,
    buckets: Buckets,
}

/// Receives under numbers that the caller chooses, and keeps dense.
#[derive(Debug, Default)]
pub struct Posted {
    receives: Vec<Receive>,
    posts: u64,
    /// All of these are newer than any that is indexed.
    young: Young,
    old: Chain,
    bucket_links: Links,
    classes: Slab<Class>,
    /// In the order of [`Class::since`].
    class_order: Chain,
    class_of_mask: HashMap<Label, u32>,
    spare_tables: Vec<Buckets>,
}

impl Posted {
    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.old.len() + self.young.len()
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.old.len() == 0 && self.young.first().is_none()
    }

    /// Each with its number, oldest first.
    pub fn iter(&self) -> impl Iterator<Item = (u32, Pattern)> {
        let old = self.old.iter().map(|id| (id, self.receives[id as usize].pattern));
        old.chain(self.young.iter().map(|entry| (entry.id, entry.pattern)))
    }

    /// Adds the newest, under a number that is not in use.
    #[inline]
    pub fn push(&mut self, id: u32, pattern: Pattern) {
        if self.young.is_full() {
            self.index_oldest();
        }
        self.young.push(Entry { pattern, id });
    }

    fn index_all_but(&mut self, newest: usize) {
        while self.young.len() > newest {
            self.index_oldest();
        }
    }

    #[inline(never)]
    fn index_oldest(&mut self) {
        let (Entry { pattern, id }, number) = (self.young.remove(0), self.posts);
        self.posts += 1;
        self.old.push(id);
        let key = *self.class_of_mask.entry(pattern.mask).or_insert_with(|| {
            let buckets = self.spare_tables.pop().unwrap_or_default();
            let class =
                Class { mask: pattern.mask, since: number, hull: pattern, members: 0, buckets };
            let key = self.classes.insert(class) as u32;
            self.class_order.push(key);
            key
        });
        if self.receives.len() <= id as usize {
            self.receives.resize(id as usize + 1, Receive { pattern, number, class: UNINDEXED });
        }
        self.receives[id as usize] = Receive { pattern, number, class: key };
        let class = &mut self.classes[key as usize];
        class.members += 1;
        class.hull = class.hull.widened(&pattern);
        class.buckets.push(&mut self.bucket_links, id, key_of(&self.receives));
    }

    fn locate(&mut self, id: u32) -> Option<(Found, Pattern)> {
        self.index_all_but(SHORT);
        if let Some(receive) = self.receives.get(id as usize).filter(|it| it.class != UNINDEXED) {
            return Some((Found::Indexed(id), receive.pattern));
        }
        let (position, entry) = self.young.iter().enumerate().find(|(_, entry)| entry.id == id)?;
        Some((Found::Young { position, id }, entry.pattern))
    }

    /// The pattern of `id`, which must be posted.
    pub(crate) fn pattern(&mut self, id: u32) -> Pattern {
        self.locate(id).expect("the receive is posted").1
    }

    /// Takes out `id`, and says whether it was posted.
    pub fn remove(&mut self, id: u32) -> bool {
        self.locate(id).map(|(found, _)| self.remove_found(found)).is_some()
    }

    #[inline]
    fn remove_found(&mut self, found: Found) -> u32 {
        match found {
            Found::Young { position, .. } => self.young.remove(position).id,
            Found::Indexed(id) => {
                self.unindex(id);
                id
            }
        }
    }

    #[inline(never)]
    fn unindex(&mut self, id: u32) {
        let key = std::mem::replace(&mut self.receives[id as usize].class, UNINDEXED);
        self.old.remove(id);
        let class = &mut self.classes[key as usize];
        class.buckets.remove(&mut self.bucket_links, id, key_of(&self.receives));
        class.members -= 1;
        if class.members == 0 {
            let class = self.classes.remove(key as usize);
            self.class_order.remove(key);
            self.class_of_mask.remove(&class.mask);
            if self.spare_tables.len() < SPARE_TABLES {
                self.spare_tables.push(class.buckets);
            }
        }
    }

    /// Takes the oldest receive of all, if it fits `label` and is not indexed.
    #[inline]
    pub(crate) fn take_next(&mut self, label: Label) -> Option<u32> {
        let fits = self.old.len() == 0 && self.young.first()?.pattern.fits(label);
        fits.then(|| self.young.remove(0).id)
    }

    /// Takes the oldest receive that fits `label`.
    #[inline]
    pub fn take(&mut self, label: Label) -> Option<u32> {
        self.search(label).map(|found| self.remove_found(found))
    }

    /// The oldest receive that fits `label`.
    #[inline]
    pub(crate) fn find(&mut self, label: Label) -> Option<u32> {
        self.search(label).map(|(Found::Indexed(id) | Found::Young { id, .. })| id)
    }

    #[inline(always)]
    fn search(&mut self, label: Label) -> Option<Found> {
        if let Some(id) = self.find_indexed(label) {
            return Some(Found::Indexed(id));
        }
        let reach = if self.len() <= SHORT { SHORT } else { 1 };
        let fits = |(_, entry): &(usize, &Entry)| entry.pattern.fits(label);
        if let Some((position, entry)) = self.young.iter().take(reach).enumerate().find(fits) {
            return Some(Found::Young { position, id: entry.id });
        }
        if self.young.len() <= reach {
            return None;
        }
        self.index_all_but(0);
        self.find_indexed(label).map(Found::Indexed)
    }

    #[inline]
    fn find_indexed(&self, label: Label) -> Option<u32> {
        let oldest = self.old.first()?;
        if self.receives[oldest as usize].pattern.fits(label) {
            Some(oldest)
        } else {
            self.look_up(label)
        }
    }

    #[inline(never)]
    fn look_up(&self, label: Label) -> Option<u32> {
        let (mut best, mut best_number) = (None, u64::MAX);
        for class in self.classes_in_order() {
            if class.since > best_number {
                break;
            }
            if class.hull.fits(label)
                && let Some(id) = class.buckets.first(label.and(class.mask), key_of(&self.receives))
                && self.receives[id as usize].number < best_number
            {
                (best, best_number) = (Some(id), self.receives[id as usize].number);
            }
        }
        best
    }

    /// Whether an older receive could take a message meant for `id`.
    ///
    /// It may say yes wrongly, but only behind many receives with a narrower mask.
    pub(crate) fn is_shadowed(&mut self, id: u32) -> bool {
        let (found, pattern) = self.locate(id).expect("the receive is posted");
        let (number, older_young) = match found {
            Found::Indexed(_) => (self.receives[id as usize].number, 0),
            Found::Young { position, .. } => (u64::MAX, position),
        };
        if self.young.iter().take(older_young).any(|other| other.pattern.overlaps(&pattern)) {
            return true;
        }
        let shadows = |other: u32| {
            let other = &self.receives[other as usize];
            other.number < number && other.pattern.overlaps(&pattern)
        };
        for other in self.old.iter().take(EXACT_OVERLAPS) {
            if other == id || shadows(other) {
                return other != id;
            }
        }
        let class_shadows = |class: &Class| {
            let one_bucket = class.mask.and(pattern.mask) == class.mask;
            let bucket =
                || class.buckets.first(pattern.value.and(class.mask), key_of(&self.receives));
            class.hull.overlaps(&pattern) && (!one_bucket || bucket().is_some_and(shadows))
        };
        self.old.len() > EXACT_OVERLAPS
            && self.classes_in_order().take_while(|class| class.since < number).any(class_shadows)
    }

    fn classes_in_order(&self) -> impl Iterator<Item = &Class> {
        self.class_order.iter().map(|key| &self.classes[key as usize])
    }
}

#[inline]
fn key_of(receives: &[Receive]) -> impl Fn(u32) -> Label {
    |id| receives[id as usize].pattern.value
}
