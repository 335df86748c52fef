//! The latest ranges of addresses that have changed. Writing one takes no lock and no memory.

use std::ops::Range;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU64, AtomicUsize};

const ENTRIES: u64 = 512;

/// One thread at a time writes it, and each reader keeps its own position.
pub(super) struct Log {
    written: AtomicU64,
    ranges: [[AtomicUsize; 2]; ENTRIES as usize],
}

impl Default for Log {
    fn default() -> Self {
        Self { written: 0.into(), ranges: std::array::from_fn(|_| Default::default()) }
    }
}

impl Log {
    pub(super) fn end(&self) -> u64 {
        self.written.load(SeqCst)
    }

    pub(super) fn push(&self, range: Range<usize>) {
        let [start, end] = &self.ranges[(self.end() % ENTRIES) as usize];
        start.store(range.start, SeqCst);
        end.store(range.end, SeqCst);
        self.written.fetch_add(1, SeqCst);
    }

    /// Gives `changed` each range from `position` on, or all addresses if some were overwritten.
    pub(super) fn read(&self, position: &mut u64, mut changed: impl FnMut(Range<usize>)) {
        let end = self.end();
        for number in std::mem::replace(position, end)..end {
            let [start, end] = self.ranges[(number % ENTRIES) as usize].each_ref();
            let range = start.load(SeqCst)..end.load(SeqCst);
            if self.end() - number >= ENTRIES {
                return changed(0..usize::MAX);
            }
            changed(range);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reader_that_has_fallen_behind_hears_that_everything_has_changed() {
        let (log, mut position) = (Log::default(), 0);
        let mut news = |count| {
            (0..count).for_each(|at| log.push(at..at + 1));
            let mut ranges = Vec::new();
            log.read(&mut position, |range| ranges.push((range.start, range.end)));
            ranges
        };
        assert_eq!(news(2), [(0, 1), (1, 2)]);
        assert_eq!(news(ENTRIES as usize), [(0, usize::MAX)]);
        assert_eq!(news(0), []);
    }
}
