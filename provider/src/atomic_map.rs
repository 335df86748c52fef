//! A map from numbers to numbers, which is read without a lock.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU32, Ordering};

use crate::addresses::MAX_ADDRESSES;

/// It grows by pages, each as long as all before it.
pub struct AtomicMap {
    /// A cell is its number, or [`AtomicMap::NONE`].
    first: [AtomicU32; Self::FIRST_PAGE],
    pages: [OnceLock<Box<[AtomicU32]>>; (MAX_ADDRESSES / Self::FIRST_PAGE).ilog2() as usize],
}

impl Default for AtomicMap {
    fn default() -> Self {
        Self { first: [const { AtomicU32::new(Self::NONE) }; _], pages: Default::default() }
    }
}

impl AtomicMap {
    const FIRST_PAGE: usize = 256;
    const NONE: u32 = u32::MAX;

    /// For a key past the first page.
    #[inline]
    fn locate(key: usize) -> (usize, usize) {
        ((key / Self::FIRST_PAGE).ilog2() as usize, key - (1 << key.ilog2()))
    }

    #[inline]
    pub fn get(&self, key: usize) -> Option<usize> {
        let cell = self.first.get(key).or_else(|| {
            std::hint::cold_path();
            let (page, place) = Self::locate(key);
            self.pages.get(page)?.get()?.get(place)
        });
        Some(cell?.load(Ordering::Relaxed) as usize).filter(|&value| value < MAX_ADDRESSES)
    }

    pub fn set(&self, key: usize, value: Option<usize>) {
        let cell = self.first.get(key).unwrap_or_else(|| {
            let (page, place) = Self::locate(key);
            let new = || (0..Self::FIRST_PAGE << page).map(|_| Self::NONE.into()).collect();
            &self.pages[page].get_or_init(new)[place]
        });
        cell.store(value.map_or(Self::NONE, |value| value as u32), Ordering::Relaxed);
    }
}
