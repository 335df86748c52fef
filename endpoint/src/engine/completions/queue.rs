//! One context's completions, until they are read.

use super::Finished;

const FIRST_SIZE: usize = 16;

/// A ring that grows. An entry is large, so it is filled in and emptied where it lies.
#[derive(Default)]
pub(super) struct FinishedQueue {
    entries: Box<[Finished]>,
    /// These count for ever, and their low bits choose an entry.
    first: usize,
    end: usize,
}

impl FinishedQueue {
    #[inline]
    pub(super) fn len(&self) -> usize {
        self.end - self.first
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.first == self.end
    }

    #[inline]
    fn entry(&mut self, count: usize) -> &mut Finished {
        &mut self.entries[count & self.entries.len().wrapping_sub(1)]
    }

    /// A new last entry, which owns nothing yet.
    #[inline(always)]
    pub(super) fn push(&mut self) -> &mut Finished {
        if self.len() == self.entries.len() {
            self.grow();
        }
        self.end += 1;
        self.entry(self.end - 1)
    }

    #[cold]
    #[inline(never)]
    fn grow(&mut self) {
        let (len, mut entries) = (self.len(), std::mem::take(&mut self.entries).into_vec());
        entries.rotate_left(self.first.checked_rem(len).unwrap_or(0));
        entries.resize_with((2 * len).max(FIRST_SIZE), Finished::default);
        *self = Self { entries: entries.into(), first: 0, end: len };
    }

    /// The oldest entry. The caller takes what it owns.
    #[inline]
    pub(super) fn pop(&mut self) -> Option<&mut Finished> {
        if self.is_empty() {
            return None;
        }
        self.first += 1;
        Some(self.entry(self.first - 1))
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Finished> {
        (self.first..self.end).map(|count| &self.entries[count % self.entries.len()])
    }
}
