//! The queue of posted receives.
//!
//! The newest few are a plain list, so that a short queue, or a short-lived
//! receive behind a long one, hashes nothing on its way in and out. Older ones
//! go into a hash index for their mask, and posting numbers pick the oldest
//! among the indexes.

use foldhash::HashMap;
use slab::Slab;

use crate::chain::{Buckets, Chain, Links};
use crate::{Label, Pattern};

/// How many receives stay unindexed.
const YOUNG: usize = 8;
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
pub(crate) struct Posted {
    receives: Vec<Receive>,
    posts: u64,
    young: Chain,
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

    /// All receives, oldest first.
    #[inline]
    pub(crate) fn iter(&self) -> impl Iterator<Item = u32> {
        self.old.iter().chain(self.young.iter())
    }

    #[inline]
    pub(crate) fn pattern(&self, id: u32) -> &Pattern {
        &self.receives[id as usize].pattern
    }

    #[inline]
    pub(crate) fn push(&mut self, id: u32, pattern: Pattern) {
        self.posts += 1;
        let receive = Receive { pattern, number: self.posts, class: UNINDEXED };
        match self.receives.get_mut(id as usize) {
            Some(place) => *place = receive,
            None => self.receives.resize(id as usize + 1, receive),
        }
        self.young.push(id);
        if self.young.len() > YOUNG
            && let Some(oldest) = self.young.first()
        {
            self.index(oldest);
        }
    }

    #[inline(never)]
    fn index(&mut self, id: u32) {
        self.young.remove(id);
        self.old.push(id);
        let Receive { pattern, number, .. } = self.receives[id as usize];
        let key = *self.class_of_mask.entry(pattern.mask).or_insert_with(|| {
            let buckets = self.spare_tables.pop().unwrap_or_default();
            let class =
                Class { mask: pattern.mask, since: number, hull: pattern, members: 0, buckets };
            let key = self.classes.insert(class) as u32;
            self.class_order.push(key);
            key
        });
        self.receives[id as usize].class = key;
        let class = &mut self.classes[key as usize];
        class.members += 1;
        class.hull = class.hull.widened(&pattern);
        class.buckets.push(&mut self.bucket_links, id, key_of(&self.receives));
    }

    /// Takes out `id`, which must be posted.
    #[inline(always)]
    pub(crate) fn remove(&mut self, id: u32) {
        match self.receives[id as usize].class {
            UNINDEXED => self.young.remove(id),
            class => self.unindex(id, class),
        }
    }

    #[inline(never)]
    fn unindex(&mut self, id: u32, key: u32) {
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

    /// The oldest receive that fits `label`.
    #[inline(always)]
    pub(crate) fn find(&self, label: Label) -> Option<u32> {
        let old = match self.old.first() {
            Some(oldest) if self.pattern(oldest).fits(label) => Some(oldest),
            Some(_) => self.find_indexed(label),
            None => None,
        };
        old.or_else(|| self.young.iter().find(|&id| self.pattern(id).fits(label)))
    }

    #[inline(never)]
    fn find_indexed(&self, label: Label) -> Option<u32> {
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
    pub(crate) fn is_shadowed(&self, id: u32) -> bool {
        let Receive { pattern, number, .. } = self.receives[id as usize];
        let shadows = |other: u32| {
            self.receives[other as usize].number < number && self.pattern(other).overlaps(&pattern)
        };
        for other in self.iter().take(EXACT_OVERLAPS) {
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
        self.young.iter().any(shadows)
            || self.classes_in_order().take_while(|class| class.since < number).any(class_shadows)
    }

    fn classes_in_order(&self) -> impl Iterator<Item = &Class> {
        self.class_order.iter().map(|key| &self.classes[key as usize])
    }
}

#[inline]
fn key_of(receives: &[Receive]) -> impl Fn(u32) -> Label {
    |id| receives[id as usize].pattern.value
}
