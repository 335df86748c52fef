//! Firmware objects under their numbers.

use slab::Slab;

/// Numbers start at `FIRST`, so that a driver's zero names nothing, and are
/// reused at once, so that its stale ones name the wrong thing early.
#[derive(Debug)]
pub(crate) struct Table<T, const FIRST: u32>(Slab<T>);

impl<T, const FIRST: u32> Default for Table<T, FIRST> {
    fn default() -> Self {
        Self(Slab::new())
    }
}

impl<T, const FIRST: u32> Table<T, FIRST> {
    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }

    pub(crate) fn next_number(&self) -> u32 {
        FIRST + self.0.vacant_key() as u32
    }

    pub(crate) fn insert(&mut self, object: T) -> u32 {
        FIRST + self.0.insert(object) as u32
    }

    pub(crate) fn remove(&mut self, number: u32) -> Option<T> {
        self.0.try_remove(Self::key(number))
    }

    #[inline]
    pub(crate) fn get(&self, number: u32) -> Option<&T> {
        self.0.get(Self::key(number))
    }

    #[inline]
    pub(crate) fn get_mut(&mut self, number: u32) -> Option<&mut T> {
        self.0.get_mut(Self::key(number))
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (u32, &T)> {
        self.0.iter().map(|(key, object)| (FIRST + key as u32, object))
    }

    pub(crate) fn any(&self, test: impl Fn(&T) -> bool) -> bool {
        self.iter().any(|(_, object)| test(object))
    }

    #[inline]
    fn key(number: u32) -> usize {
        number.wrapping_sub(FIRST) as usize
    }
}
