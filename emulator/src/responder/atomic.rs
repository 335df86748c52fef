//! What atomic operations do to a number.

use tagwire_ring::codes::atomic_mode;
use tagwire_ring::wqe::{Atomic, Width};

/// Whether a queue pair whose context has this `mode` serves `atomic`.
pub(super) fn is_served(mode: u8, atomic: &Atomic) -> bool {
    mode >= match (atomic, atomic.width()) {
        (Atomic::CompareSwap { .. } | Atomic::FetchAdd(_), _) => atomic_mode::MODE_IB_COMP,
        (_, Width::Eight) => atomic_mode::MODE_CX,
        (_, Width::Four) => atomic_mode::MODE_8B,
    }
}

/// The number that takes the place of `old`.
pub(super) fn apply(atomic: &Atomic, old: u64) -> u64 {
    let new = match *atomic {
        Atomic::FetchAdd(add) => old.wrapping_add(add),
        Atomic::CompareSwap { swap, compare } if old == compare => swap,
        Atomic::MaskedCompareSwap { swap, compare, swap_mask, compare_mask, .. }
            if (old ^ compare) & compare_mask == 0 =>
        {
            old & !swap_mask | swap & swap_mask
        }
        Atomic::CompareSwap { .. } | Atomic::MaskedCompareSwap { .. } => old,
        // A field's top bits are left out of the sum, so they take a carry and pass none on.
        Atomic::MaskedFetchAdd { add, boundaries, .. } => {
            (old & !boundaries).wrapping_add(add & !boundaries) ^ (old ^ add) & boundaries
        }
    };
    new & atomic.width().mask()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_carry_crosses_a_boundary() {
        let add = |width, add, boundaries, old| {
            apply(&Atomic::MaskedFetchAdd { width, add, boundaries }, old)
        };
        assert_eq!(add(Width::Eight, 0x01_01_81, 0x80_80_80, 0x7f_ff_80), 0x80_00_01);
        assert_eq!(add(Width::Eight, 0b0110, u64::MAX, 0b0011), 0b0101);
        assert_eq!(add(Width::Four, 2, 0, u32::MAX.into()), 1);
    }

    #[test]
    fn a_masked_operation_needs_its_mode() {
        let masked = |width| Atomic::MaskedFetchAdd { width, add: 1, boundaries: 0 };
        let all = [Atomic::FetchAdd(1), masked(Width::Eight), masked(Width::Four)];
        let served = [0, 1, 2, 3].map(|mode| all.iter().filter(|it| is_served(mode, it)).count());
        assert_eq!(served, [0, 1, 2, 3]);
    }
}
