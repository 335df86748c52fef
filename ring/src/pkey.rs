//! InfiniBand's partition keys.

use core::fmt;

const FULL_MEMBER: u16 = 0x8000;

/// A port's membership of a partition.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Pkey(u16);

impl Pkey {
    /// The entries in a port's table, at the smallest size that firmware can be set to.
    pub const TABLE_SIZE: usize = 128;
    /// The index that asks `QUERY_HCA_VPORT_PKEY` for the whole table.
    pub const WHOLE_TABLE: u16 = 0xffff;

    /// The key with these bits, of which the top one makes a full member.
    #[inline]
    pub const fn new(bits: u16) -> Self {
        Self(bits)
    }

    /// Its bits.
    #[inline]
    pub const fn get(self) -> u16 {
        self.0
    }

    /// Its partition. An entry that is not in use has 0.
    #[inline]
    pub const fn partition(self) -> u16 {
        self.0 & !FULL_MEMBER
    }

    /// Whether it is a full member's.
    pub const fn is_full(self) -> bool {
        self.0 & FULL_MEMBER != 0
    }

    /// Whether packets pass between the two. Limited members do not hear each other.
    #[inline]
    pub const fn admits(self, other: Self) -> bool {
        self.partition() == other.partition() && Self(self.0 | other.0).is_full()
    }
}

impl fmt::Display for Pkey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#06x}", self.0)
    }
}
