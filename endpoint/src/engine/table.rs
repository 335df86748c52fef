//! Records by handle.

use std::marker::PhantomData;
use std::ops::{Index, IndexMut};

use crate::engine::handles::Handle;

/// A snapshot looks at so many records, as it holds the lock.
pub(crate) const SEARCHED: usize = 1 << 16;

const OCCUPIED: u32 = u32::MAX;

struct Entry<T> {
    /// The next vacant entry, or [`OCCUPIED`].
    next: u32,
    record: T,
}

/// Operations, under handles that it gives out. A record is large, so it is filled in and emptied
/// where it lies.
pub(crate) struct Table<H, T> {
    entries: Vec<Entry<T>>,
    /// The first vacant entry, or the end.
    next: u32,
    handle: PhantomData<H>,
}

impl<H, T> Default for Table<H, T> {
    fn default() -> Self {
        Self { entries: Vec::new(), next: 0, handle: PhantomData }
    }
}

impl<H: Handle + From<u32>, T: Default> Table<H, T> {
    /// A handle, and its record as the last operation left it.
    #[inline]
    pub(crate) fn occupy(&mut self) -> (H, &mut T) {
        let id = self.next;
        let entry = match id as usize {
            index if index < self.entries.len() => &mut self.entries[index],
            _ => Self::grow(&mut self.entries),
        };
        self.next = std::mem::replace(&mut entry.next, OCCUPIED);
        (id.into(), &mut entry.record)
    }

    #[cold]
    #[inline(never)]
    fn grow(entries: &mut Vec<Entry<T>>) -> &mut Entry<T> {
        entries.push_mut(Entry { next: entries.len() as u32 + 1, record: T::default() })
    }

    /// Frees a handle. The caller takes whatever its record owns.
    #[inline]
    pub(crate) fn vacate(&mut self, id: H) -> &mut T {
        let entry = &mut self.entries[id.index()];
        assert!(entry.next == OCCUPIED, "an operation ends once");
        entry.next = std::mem::replace(&mut self.next, id.index() as u32);
        &mut entry.record
    }

    #[inline]
    pub(crate) fn get(&self, id: H) -> Option<&T> {
        self.entries.get(id.index()).filter(|it| it.next == OCCUPIED).map(|it| &it.record)
    }

    pub(crate) fn get_mut(&mut self, id: H) -> Option<&mut T> {
        self.entries.get_mut(id.index()).filter(|it| it.next == OCCUPIED).map(|it| &mut it.record)
    }

    /// The most records that it has held at once.
    pub(crate) fn capacity(&self) -> usize {
        self.entries.len()
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (H, &T)> {
        (0..self.entries.len() as u32).map(H::from).filter_map(|id| Some((id, self.get(id)?)))
    }

    /// The records among the first [`SEARCHED`] places.
    pub(crate) fn sample(&self) -> impl Iterator<Item = &T> + Clone {
        (0..self.entries.len().min(SEARCHED) as u32).filter_map(|id| self.get(H::from(id)))
    }

    /// The handles of the records that are `wanted`, so that the caller can go on to change them.
    pub(crate) fn select(&self, wanted: impl Fn(&T) -> bool) -> Vec<H> {
        self.iter().filter(|(_, record)| wanted(record)).map(|(id, _)| id).collect()
    }
}

/// For a handle of our own. One that a peer or the NIC gave goes through [`Table::get`].
impl<H: Handle, T> Index<H> for Table<H, T> {
    type Output = T;

    #[inline]
    fn index(&self, id: H) -> &T {
        debug_assert!(self.entries[id.index()].next == OCCUPIED, "the operation has ended");
        &self.entries[id.index()].record
    }
}

impl<H: Handle, T> IndexMut<H> for Table<H, T> {
    #[inline]
    fn index_mut(&mut self, id: H) -> &mut T {
        debug_assert!(self.entries[id.index()].next == OCCUPIED, "the operation has ended");
        &mut self.entries[id.index()].record
    }
}

/// One part's own state for each of the handles that another part gives out.
pub(crate) struct SideTable<H, T>(Vec<T>, PhantomData<H>);

impl<H, T> Default for SideTable<H, T> {
    fn default() -> Self {
        Self(Vec::new(), PhantomData)
    }
}

impl<H: Handle, T: Default> SideTable<H, T> {
    /// Gives a new handle its state. That comes before any other use of it.
    #[inline]
    pub(crate) fn reset(&mut self, id: H) -> &mut T {
        if self.0.len() <= id.index() {
            self.0.resize_with(id.index() + 1, T::default);
        }
        self[id] = T::default();
        &mut self[id]
    }
}

impl<H: Handle, T> Index<H> for SideTable<H, T> {
    type Output = T;

    #[inline]
    fn index(&self, id: H) -> &T {
        &self.0[id.index()]
    }
}

impl<H: Handle, T> IndexMut<H> for SideTable<H, T> {
    #[inline]
    fn index_mut(&mut self, id: H) -> &mut T {
        &mut self.0[id.index()]
    }
}
