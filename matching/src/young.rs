//! The newest posted receives, in a ring that needs no check of bounds.

use crate::Pattern;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Entry {
    pub(crate) pattern: Pattern,
    pub(crate) id: u32,
}

#[derive(Debug)]
pub(crate) struct Young {
    entries: Box<[Entry; 256]>,
    first: u8,
    end: u8,
}

impl Default for Young {
    fn default() -> Self {
        let unused = Entry { pattern: Pattern::new(0, 0, None), id: 0 };
        Self { entries: Box::new([unused; _]), first: 0, end: 0 }
    }
}

impl Young {
    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.end.wrapping_sub(self.first).into()
    }

    #[inline]
    pub(crate) fn is_full(&self) -> bool {
        self.end.wrapping_add(1) == self.first
    }

    #[inline]
    pub(crate) fn first(&self) -> Option<&Entry> {
        (self.first != self.end).then(|| &self.entries[usize::from(self.first)])
    }

    /// Oldest first.
    #[inline]
    pub(crate) fn iter(&self) -> impl Iterator<Item = &Entry> {
        (0..self.len()).map(|position| &self.entries[self.slot(position)])
    }

    /// There must be room.
    #[inline]
    pub(crate) fn push(&mut self, entry: Entry) {
        self.entries[usize::from(self.end)] = entry;
        self.end = self.end.wrapping_add(1);
    }

    /// Takes out the entry at `position`, which exists, by moving up those before it.
    #[inline]
    pub(crate) fn remove(&mut self, position: usize) -> Entry {
        let entry = self.entries[self.slot(position)];
        for earlier in (0..position).rev() {
            self.entries[self.slot(earlier + 1)] = self.entries[self.slot(earlier)];
        }
        self.first = self.first.wrapping_add(1);
        entry
    }

    #[inline]
    fn slot(&self, position: usize) -> usize {
        self.first.wrapping_add(position as u8).into()
    }
}
