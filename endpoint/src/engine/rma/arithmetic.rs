//! Which atomic operations a NIC does in one step, and what the others make of a number.

use tagwire_ring::wqe::{Atomic as Request, Width};

use crate::{AtomicOp, Datatype, Number};

pub(super) fn width_of(datatype: Datatype) -> Width {
    if datatype.size() == Width::Four.size() { Width::Four } else { Width::Eight }
}

/// The standard request if there is one, as every RoCE device has that.
pub(super) fn compare_swap(width: Width, compare: u64, swap: u64) -> Request {
    match width {
        Width::Eight => Request::CompareSwap { swap, compare },
        Width::Four => {
            let (swap_mask, compare_mask) = (width.mask(), width.mask());
            Request::MaskedCompareSwap { width, swap, compare, swap_mask, compare_mask }
        }
    }
}

/// The one request that does `op`, unless that takes a loop.
pub(super) fn in_one_step(
    op: AtomicOp,
    datatype: Datatype,
    (operand, comparand): (u64, u64),
) -> Option<Request> {
    let width = width_of(datatype);
    let add = |add| match width {
        Width::Eight => Request::FetchAdd(add),
        Width::Four => Request::MaskedFetchAdd { width, add, boundaries: 0 },
    };
    let replace = |swap_mask| Request::MaskedCompareSwap {
        width,
        swap: operand,
        compare: 0,
        swap_mask,
        compare_mask: 0,
    };
    Some(match op {
        // A READ could be carried out after later requests, and an addition cannot.
        AtomicOp::Read => add(0),
        AtomicOp::Add if !datatype.is_float() => add(operand),
        AtomicOp::Swap => replace(u64::MAX),
        AtomicOp::And => replace(!operand),
        AtomicOp::Or => replace(operand),
        AtomicOp::MaskedSwap => replace(comparand),
        // Each bit is a field, so none carries.
        AtomicOp::Xor => Request::MaskedFetchAdd { width, add: operand, boundaries: u64::MAX },
        AtomicOp::CompareSwap => compare_swap(width, comparand, operand),
        _ => return None,
    })
}

/// The bits that take the place of `old`, for an `op` that takes a loop.
pub(super) fn looped(op: AtomicOp, datatype: Datatype, pair: (u64, u64), old: u64) -> u64 {
    match datatype {
        Datatype::I32 => apply(op, pair, old, (i32::wrapping_add, i32::wrapping_mul)),
        Datatype::U32 => apply(op, pair, old, (u32::wrapping_add, u32::wrapping_mul)),
        Datatype::I64 => apply(op, pair, old, (i64::wrapping_add, i64::wrapping_mul)),
        Datatype::U64 => apply(op, pair, old, (u64::wrapping_add, u64::wrapping_mul)),
        Datatype::F32 => apply::<f32>(op, pair, old, (|a, b| a + b, |a, b| a * b)),
        Datatype::F64 => apply::<f64>(op, pair, old, (|a, b| a + b, |a, b| a * b)),
    }
}

type Binary<T> = fn(T, T) -> T;

fn apply<T: Number + PartialOrd + From<bool>>(
    op: AtomicOp,
    (operand, comparand): (u64, u64),
    old: u64,
    (add, multiply): (Binary<T>, Binary<T>),
) -> u64 {
    let [old, operand, comparand] = [old, operand, comparand].map(T::of_bits);
    let [is_old_true, is_operand_true] = [old, operand].map(|number| number != false.into());
    let new = match op {
        AtomicOp::Add => add(old, operand),
        AtomicOp::Product => multiply(old, operand),
        AtomicOp::LogicalAnd => (is_old_true & is_operand_true).into(),
        AtomicOp::LogicalOr => (is_old_true | is_operand_true).into(),
        AtomicOp::LogicalXor => (is_old_true ^ is_operand_true).into(),
        AtomicOp::Min if operand < old => operand,
        AtomicOp::Max if operand > old => operand,
        AtomicOp::SwapIfNotEqual if old != comparand => operand,
        AtomicOp::SwapIfLess if old < comparand => operand,
        AtomicOp::SwapIfAtMost if old <= comparand => operand,
        AtomicOp::SwapIfGreater if old > comparand => operand,
        AtomicOp::SwapIfAtLeast if old >= comparand => operand,
        _ => old,
    };
    new.into_bits()
}
