//! Atomic operations, and their operands as they lie in a work request.

use crate::codes::work;

/// The size of the number that an atomic operation works on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Width {
    /// Four bytes, which only a masked operation can have.
    Four = 4,
    /// Eight bytes.
    Eight = 8,
}

impl Width {
    /// In bytes.
    pub const fn size(self) -> usize {
        self as usize
    }

    /// The bits that a number of this width has.
    pub const fn mask(self) -> u64 {
        u64::MAX >> (64 - 8 * self.size())
    }

    /// What a masked operation has in [`super::Heading::modifier`].
    pub const fn modifier(self) -> u8 {
        8 | (self.size().ilog2() as u8 - 2)
    }
}

/// A change to a number in the peer's memory. The NIC gives back the number that it found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Atomic {
    /// Replaces eight bytes if they are as expected.
    CompareSwap {
        /// What to put there.
        swap: u64,
        /// What must be there.
        compare: u64,
    },
    /// Adds to eight bytes.
    FetchAdd(u64),
    /// Replaces some bits if some bits are as expected.
    MaskedCompareSwap {
        /// The number's size.
        width: Width,
        /// What to put there.
        swap: u64,
        /// What must be there.
        compare: u64,
        /// The bits that are replaced.
        swap_mask: u64,
        /// The bits that are compared.
        compare_mask: u64,
    },
    /// Adds to each field of a number.
    MaskedFetchAdd {
        /// The number's size.
        width: Width,
        /// What to add.
        add: u64,
        /// The top bit of each field. No carry leaves it.
        boundaries: u64,
    },
}

impl Atomic {
    /// The most bytes that the operands take.
    pub const MAX_OPERANDS: usize = 32;

    /// The size of its number.
    pub fn width(&self) -> Width {
        match *self {
            Self::CompareSwap { .. } | Self::FetchAdd(_) => Width::Eight,
            Self::MaskedCompareSwap { width, .. } | Self::MaskedFetchAdd { width, .. } => width,
        }
    }

    /// Its opcode of [`work`], and the modifier that goes with that.
    pub fn opcode(&self) -> (u8, u8) {
        match self {
            Self::CompareSwap { .. } => (work::ATOMIC_CS, 0),
            Self::FetchAdd(_) => (work::ATOMIC_FA, 0),
            Self::MaskedCompareSwap { width, .. } => (work::ATOMIC_MASKED_CS, width.modifier()),
            Self::MaskedFetchAdd { width, .. } => (work::ATOMIC_MASKED_FA, width.modifier()),
        }
    }

    /// How many bytes of operands an `opcode` has. A work request pads them to whole segments.
    pub fn operands_len(opcode: u8, width: Width) -> usize {
        width.size() * if opcode == work::ATOMIC_MASKED_CS { 4 } else { 2 }
    }

    /// Its operands, big-endian and followed by zeros, and how many bytes they are.
    pub fn encode(&self) -> ([u8; Self::MAX_OPERANDS], usize) {
        let operands = match *self {
            Self::CompareSwap { swap, compare } => [swap, compare, 0, 0],
            Self::FetchAdd(add) => [add, 0, 0, 0],
            Self::MaskedCompareSwap { swap, compare, swap_mask, compare_mask, .. } => {
                [swap, compare, swap_mask, compare_mask]
            }
            Self::MaskedFetchAdd { add, boundaries, .. } => [add, boundaries, 0, 0],
        };
        let mut bytes = [0; _];
        for (nth, operand) in operands.into_iter().enumerate() {
            match self.width() {
                Width::Four => bytes.as_chunks_mut().0[nth] = (operand as u32).to_be_bytes(),
                Width::Eight => bytes.as_chunks_mut().0[nth] = operand.to_be_bytes(),
            }
        }
        (bytes, Self::operands_len(self.opcode().0, self.width()))
    }

    /// The reverse of [`Atomic::encode`], if `opcode` is atomic and can have that `width`.
    pub fn decode(opcode: u8, width: Width, bytes: &[u8; Self::MAX_OPERANDS]) -> Option<Self> {
        let [first, second, swap_mask, compare_mask] = core::array::from_fn(|nth| match width {
            Width::Four => u32::from_be_bytes(bytes.as_chunks().0[nth]).into(),
            Width::Eight => u64::from_be_bytes(bytes.as_chunks().0[nth]),
        });
        let (swap, compare) = (first, second);
        Some(match (opcode, width) {
            (work::ATOMIC_CS, Width::Eight) => Self::CompareSwap { swap, compare },
            (work::ATOMIC_FA, Width::Eight) => Self::FetchAdd(first),
            (work::ATOMIC_MASKED_CS, _) => {
                Self::MaskedCompareSwap { width, swap, compare, swap_mask, compare_mask }
            }
            (work::ATOMIC_MASKED_FA, _) => {
                Self::MaskedFetchAdd { width, add: first, boundaries: second }
            }
            _ => return None,
        })
    }
}
