//! Ring arithmetic: counters that wrap, and the ownership bit.

/// A position that wraps at `2^BITS`, as the NIC's counters do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counter<const BITS: u32>(u32);

/// Counts the blocks of a send queue, or the buffers of a receive queue.
pub type WorkCounter = Counter<16>;
/// Counts the entries of a completion or event queue.
pub type EntryCounter = Counter<24>;
/// A packet sequence number.
pub type Psn = Counter<24>;

impl<const BITS: u32> Counter<BITS> {
    const MASK: u32 = (1 << BITS) - 1;

    /// The counter with the low bits of `value`.
    #[inline]
    pub const fn new(value: u32) -> Self {
        Self(value & Self::MASK)
    }

    /// Its value.
    #[inline]
    pub const fn get(self) -> u32 {
        self.0
    }

    /// The position `steps` further on.
    #[inline]
    #[must_use]
    pub const fn plus(self, steps: u32) -> Self {
        Self::new(self.0.wrapping_add(steps))
    }

    /// The steps from `earlier` to here.
    #[inline]
    pub const fn since(self, earlier: Self) -> u32 {
        self.0.wrapping_sub(earlier.0) & Self::MASK
    }

    /// Where this position lies in a ring of `entries`, a power of two.
    #[inline]
    pub const fn index(self, entries: u32) -> usize {
        (self.0 & (entries - 1)) as usize
    }

    /// The ownership bit of a valid entry here. It flips with each lap.
    #[inline]
    pub const fn owner(self, entries: u32) -> bool {
        self.0 & entries != 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn distance_index_and_owner_survive_the_wrap() {
        let last = EntryCounter::new(0xff_ffff);
        let first = last.plus(1);
        assert_eq!((first.get(), last.plus(5).since(last)), (0, 5));
        assert_eq!((last.index(8), last.owner(8)), (7, true));
        assert_eq!((first.index(8), first.owner(8)), (0, false));
    }
}
