//! Firmware objects under their numbers.

use std::collections::HashMap;

use slab::Slab;

/// Numbers start at `FIRST`, so that a driver's zero names nothing, and are
/// reused at once, so that its stale ones name the wrong thing early.
#[derive(Debug)]
pub(crate) struct Table<T, const FIRST: u32> {
    objects: Slab<T>,
    first: u32,
}

impl<T, const FIRST: u32> Default for Table<T, FIRST> {
    fn default() -> Self {
        Self { objects: Slab::new(), first: FIRST }
    }
}

impl<T, const FIRST: u32> Table<T, FIRST> {
    /// Has an empty table's numbers start anywhere in their 24 bits, so that they cannot be guessed.
    pub(crate) fn start_at(&mut self, random: u32) {
        // That leaves room for more objects than firmware allows.
        self.first = FIRST + random % (15 << 20);
    }

    pub(crate) fn clear(&mut self) {
        self.objects = Slab::new();
    }

    pub(crate) fn len(&self) -> usize {
        self.objects.len()
    }

    pub(crate) fn next_number(&self) -> u32 {
        self.first + self.objects.vacant_key() as u32
    }

    pub(crate) fn insert(&mut self, object: T) -> u32 {
        self.first + self.objects.insert(object) as u32
    }

    pub(crate) fn remove(&mut self, number: u32) -> Option<T> {
        self.objects.try_remove(self.key(number))
    }

    #[inline]
    pub(crate) fn get(&self, number: u32) -> Option<&T> {
        self.objects.get(self.key(number))
    }

    #[inline]
    pub(crate) fn get_mut(&mut self, number: u32) -> Option<&mut T> {
        self.objects.get_mut(self.key(number))
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (u32, &T)> {
        self.objects.iter().map(|(key, object)| (self.first + key as u32, object))
    }

    pub(crate) fn values_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.objects.iter_mut().map(|(_, object)| object)
    }

    pub(crate) fn any(&self, test: impl Fn(&T) -> bool) -> bool {
        self.iter().any(|(_, object)| test(object))
    }

    #[inline]
    fn key(&self, number: u32) -> usize {
        number.wrapping_sub(self.first) as usize
    }
}

/// An object that others name, and that may not be destroyed before them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Parent {
    Cq(u32),
    SharedQueue(u32),
    Domain(u32),
}

/// How often the objects of one table name each parent, so that none is searched for.
#[derive(Debug, Default)]
pub(crate) struct References(HashMap<Parent, usize>);

impl References {
    pub(crate) fn add(&mut self, parents: impl IntoIterator<Item = Parent>) {
        parents.into_iter().for_each(|parent| *self.0.entry(parent).or_default() += 1);
    }

    pub(crate) fn remove(&mut self, parents: impl IntoIterator<Item = Parent>) {
        for parent in parents {
            if let Some(count @ 2..) = self.0.remove(&parent) {
                self.0.insert(parent, count - 1);
            }
        }
    }

    pub(crate) fn contains(&self, parent: Parent) -> bool {
        self.0.contains_key(&parent)
    }
}
