//! The words in which producers tell a NIC that a link which it has parked needs a look.
//! `trials/tests/models.rs` checks this very file.
//!
//! Every producer can write all of them. So a bit is only a hint, and the NIC also looks at each
//! parked link now and then.

use super::atomic::{AtomicU64, Ordering, fence};

/// Links whose numbers differ by this share a bit.
pub(crate) const BELL_BITS: u32 = 64 * 64;

/// One NIC's bell.
#[derive(Clone, Copy)]
pub(crate) struct Bell<'a> {
    /// A bit for each of `words` that may have one set.
    pub(super) summary: &'a AtomicU64,
    pub(super) words: &'a [AtomicU64; 64],
    pub(super) asleep: &'a AtomicU64,
}

impl Bell<'_> {
    /// Marks a link, after all that was written to it. Says whether the NIC must be woken.
    pub(crate) fn ring(self, link: u32) -> bool {
        let (word, bit) = (link % BELL_BITS / 64, link % 64);
        self.words[word as usize].fetch_or(1 << bit, Ordering::Release);
        self.summary.fetch_or(1 << word, Ordering::Release);
        fence(Ordering::SeqCst);
        self.asleep.load(Ordering::Relaxed) != 0
    }

    #[inline]
    pub(crate) fn has_rung(self) -> bool {
        self.summary.load(Ordering::Relaxed) != 0
    }

    /// Clears the bits that are set, and gives each to `take`.
    pub(crate) fn take(self, mut take: impl FnMut(u32)) {
        for word in bits(self.summary.swap(0, Ordering::Acquire)) {
            let marked = self.words[word as usize].swap(0, Ordering::Acquire);
            bits(marked).for_each(|bit| take(64 * word + bit));
        }
    }

    /// Asks those who ring for a wake-up, or not. A NIC that has asked looks once more.
    pub(crate) fn set_asleep(self, asleep: bool) {
        self.asleep.store(asleep.into(), Ordering::Relaxed);
        if asleep {
            fence(Ordering::SeqCst);
        }
    }
}

fn bits(mut word: u64) -> impl Iterator<Item = u32> {
    std::iter::from_fn(move || {
        let bit = (word != 0).then(|| word.trailing_zeros())?;
        word &= word - 1;
        Some(bit)
    })
}
