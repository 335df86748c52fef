//! Copying bytes that another core reads next, through the caches or past them.
//!
//! Between cores that share a cache, ordinary stores are about twice as quick as streaming ones.
//! Between others they are half as quick. A thread cannot ask where its reader runs, and in a
//! virtual machine that changes, so both ways are timed now and then.

use std::cell::Cell;
use std::time::Instant;

use crate::Span;

/// Below this, the detour through memory adds more to the latency than it ever saves.
const STREAMED: usize = 6 << 10;
/// Of so many long copies, one tries the other way, and the next is timed too.
const TRIAL_EVERY: u8 = 32;

/// Chooses the stores for one stream of copies to one reader.
#[derive(Debug, Default)]
pub struct HandOff {
    /// Recent nanoseconds for 4 KiB, through the caches and past them.
    costs: Cell<[u16; 2]>,
    copies: Cell<u8>,
}

impl HandOff {
    /// Copies all of `from` to `to`.
    #[inline]
    pub fn copy(&self, from: Span<'_>, to: Span<'_>) {
        if from.size() < STREAMED { to.copy_from(0, from) } else { self.copy_long(from, to) }
    }

    #[inline(never)]
    fn copy_long(&self, from: Span<'_>, to: Span<'_>) {
        let turn = self.copies.replace((self.copies.get() + 1) % TRIAL_EVERY);
        let streams = self.prefers_streaming() != (turn == 0);
        let began = (turn < 2).then(Instant::now);
        if streams {
            to.stream_from(from)
        } else {
            to.copy_from(0, from)
        }
        if let Some(began) = began {
            self.note(streams, began.elapsed().as_nanos() * 4096 / from.size() as u128);
        }
    }

    /// A tie goes to the caches, which also spare the reader.
    fn prefers_streaming(&self) -> bool {
        let [cached, streamed] = self.costs.get().map(u32::from);
        4 * cached > 5 * streamed
    }

    /// An interrupt or a cold source can only slow a copy, so a cost falls at once and rises slowly.
    fn note(&self, streamed: bool, cost: u128) {
        let mut costs = self.costs.get();
        let known = &mut costs[usize::from(streamed)];
        let most = if *known == 0 { u16::MAX } else { known.saturating_add(known.div_ceil(4)) };
        *known = cost.min(most.into()) as u16;
        self.costs.set(costs);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_follows_a_reader_that_moves_and_not_one_slow_copy() {
        let hand_off = HandOff::default();
        let prefers_streaming_after = |trials, cached| {
            (0..trials).for_each(|_| (hand_off.note(false, cached), hand_off.note(true, 300)).0);
            hand_off.prefers_streaming()
        };
        assert!(!prefers_streaming_after(1, 150) && !prefers_streaming_after(1, 90_000));
        assert!(prefers_streaming_after(5, 800) && !prefers_streaming_after(1, 150));
    }
}
