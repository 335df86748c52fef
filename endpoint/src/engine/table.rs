//! Operations by number. A record is large, so it is filled in and emptied where it lies.

use std::ops::{Index, IndexMut};

const OCCUPIED: u32 = u32::MAX;
const RESERVED: u32 = u32::MAX - 1;

struct Entry<T> {
    /// The next vacant entry, or [`OCCUPIED`], or [`RESERVED`].
    next: u32,
    record: T,
}

pub(super) struct Table<T> {
    entries: Vec<Entry<T>>,
    /// The first vacant entry, or the end.
    next: u32,
}

impl<T: Default> Table<T> {
    pub(super) fn new() -> Self {
        Self { entries: Vec::new(), next: 0 }
    }

    /// A number, and its record as the last operation left it.
    #[inline(always)]
    pub(super) fn occupy(&mut self) -> (u32, &mut T) {
        self.take_vacant(OCCUPIED)
    }

    /// A number that nothing finds until it is [filled](Table::fill).
    #[inline]
    pub(super) fn reserve(&mut self) -> u32 {
        self.take_vacant(RESERVED).0
    }

    /// The record of a reserved number, as the last operation left it.
    #[inline]
    pub(super) fn fill(&mut self, id: u32) -> &mut T {
        let entry = &mut self.entries[id as usize];
        assert!(std::mem::replace(&mut entry.next, OCCUPIED) == RESERVED, "it was not reserved");
        &mut entry.record
    }

    #[inline(always)]
    fn take_vacant(&mut self, state: u32) -> (u32, &mut T) {
        let id = self.next;
        let entry = match id as usize {
            index if index < self.entries.len() => &mut self.entries[index],
            _ => Self::grow(&mut self.entries),
        };
        self.next = std::mem::replace(&mut entry.next, state);
        (id, &mut entry.record)
    }

    #[cold]
    #[inline(never)]
    fn grow(entries: &mut Vec<Entry<T>>) -> &mut Entry<T> {
        entries.push_mut(Entry { next: entries.len() as u32 + 1, record: T::default() })
    }

    /// Frees a number. The caller takes whatever its record owns.
    #[inline(always)]
    pub(super) fn vacate(&mut self, id: u32) -> &mut T {
        let entry = &mut self.entries[id as usize];
        assert!(entry.next == OCCUPIED, "an operation ends once");
        entry.next = std::mem::replace(&mut self.next, id);
        &mut entry.record
    }

    pub(super) fn get(&self, id: usize) -> Option<&T> {
        self.entries.get(id).filter(|entry| entry.next == OCCUPIED).map(|entry| &entry.record)
    }

    pub(super) fn get_mut(&mut self, id: usize) -> Option<&mut T> {
        self.entries.get_mut(id).filter(|it| it.next == OCCUPIED).map(|it| &mut it.record)
    }

    /// The most records that it has held at once.
    #[inline(always)]
    pub(super) fn capacity(&self) -> usize {
        self.entries.len()
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (usize, &T)> {
        (0..self.entries.len()).filter_map(|id| Some((id, self.get(id)?)))
    }
}

/// For a number of our own. One that a peer or the NIC gave goes through [`Table::get`].
impl<T> Index<usize> for Table<T> {
    type Output = T;

    #[inline(always)]
    fn index(&self, id: usize) -> &T {
        debug_assert!(self.entries[id].next == OCCUPIED, "the operation has ended");
        &self.entries[id].record
    }
}

impl<T> IndexMut<usize> for Table<T> {
    #[inline(always)]
    fn index_mut(&mut self, id: usize) -> &mut T {
        debug_assert!(self.entries[id].next == OCCUPIED, "the operation has ended");
        &mut self.entries[id].record
    }
}
