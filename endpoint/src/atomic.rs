//! What an atomic operation is to do.

use crate::Error;

/// The type of the numbers that an [`Atomic`] works on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Datatype {
    /// `i32`.
    I32,
    /// `u32`.
    U32,
    /// `i64`.
    I64,
    /// `u64`.
    U64,
    /// `f32`.
    F32,
    /// `f64`.
    F64,
}

impl Datatype {
    /// In bytes.
    pub const fn size(self) -> usize {
        match self {
            Self::I32 | Self::U32 | Self::F32 => 4,
            Self::I64 | Self::U64 | Self::F64 => 8,
        }
    }

    pub(crate) fn is_float(self) -> bool {
        matches!(self, Self::F32 | Self::F64)
    }

    /// Whether `op` has a meaning for it. Bitwise operations have none for floating point.
    pub fn supports(self, op: AtomicOp) -> bool {
        use AtomicOp::{And, MaskedSwap, Or, Xor};
        !(self.is_float() && matches!(op, And | Or | Xor | MaskedSwap))
    }
}

/// A Rust type that has a [`Datatype`].
pub trait Number: Copy {
    /// Which one.
    const DATATYPE: Datatype;

    /// Its bits, with zeros above them.
    fn into_bits(self) -> u64;

    /// The number that has the low ones of these bits.
    fn of_bits(bits: u64) -> Self;
}

macro_rules! numbers {
    ($($type:ty, $bits:ty, $datatype:ident;)*) => {$(
        impl Number for $type {
            const DATATYPE: Datatype = Datatype::$datatype;

            fn into_bits(self) -> u64 {
                <$bits>::from_ne_bytes(self.to_ne_bytes()).into()
            }

            fn of_bits(bits: u64) -> Self {
                Self::from_ne_bytes((bits as $bits).to_ne_bytes())
            }
        }
    )*};
}

numbers! {
    i32, u32, I32;
    u32, u32, U32;
    i64, u64, I64;
    u64, u64, U64;
    f32, u32, F32;
    f64, u64, F64;
}

/// What becomes of a number in a peer's region. Integers wrap.
///
/// The peer's NIC does those up to [`AtomicOp::MaskedSwap`] in one step, except that it cannot add
/// floating point. The rest are a loop of compare-and-swap at the caller, which takes at least one
/// round trip and mostly two.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum AtomicOp {
    /// It stays as it is.
    Read,
    /// The operand takes its place.
    Swap,
    /// The operand is added.
    Add,
    /// Bitwise and.
    And,
    /// Bitwise or.
    Or,
    /// Bitwise exclusive or.
    Xor,
    /// The operand takes its place if it has the same bits as the comparand.
    CompareSwap,
    /// The bits that are set in the comparand are taken from the operand.
    MaskedSwap,
    /// The operand takes its place if that is less.
    Min,
    /// The operand takes its place if that is greater.
    Max,
    /// It is multiplied by the operand.
    Product,
    /// It becomes 1 if neither it nor the operand is 0, and otherwise 0.
    LogicalAnd,
    /// It becomes 1 unless both are 0.
    LogicalOr,
    /// It becomes 1 if just one of them is 0, and otherwise 0.
    LogicalXor,
    /// The operand takes its place if it differs from the comparand.
    SwapIfNotEqual,
    /// The operand takes its place if it is less than the comparand.
    SwapIfLess,
    /// The operand takes its place if it is at most the comparand.
    SwapIfAtMost,
    /// The operand takes its place if it is greater than the comparand.
    SwapIfGreater,
    /// The operand takes its place if it is at least the comparand.
    SwapIfAtLeast,
}

/// An operation on one number in a peer's region, or on each of an array's.
///
/// ```
/// use tagwire::{Atomic, AtomicOp};
///
/// let count = Atomic::new(AtomicOp::Add, 1u64);
/// let lock = Atomic::compare_swap(0u32, 1);
/// let peaks = Atomic::array(AtomicOp::Max, &[0.5, 2.5]);
/// ```
#[derive(Clone, Debug)]
pub struct Atomic {
    op: AtomicOp,
    datatype: Datatype,
    /// The bits of the first number's operand and comparand. Most operations have no more.
    first: Option<(u64, u64)>,
    rest: Vec<(u64, u64)>,
}

impl Atomic {
    /// `op` on one number. Any comparand is 0.
    pub fn new<T: Number>(op: AtomicOp, operand: T) -> Self {
        Self::array(op, &[operand])
    }

    /// `op` on one number, with a comparand.
    pub fn comparing<T: Number>(op: AtomicOp, comparand: T, operand: T) -> Self {
        Self::from_bits(op, T::DATATYPE, [(operand.into_bits(), comparand.into_bits())])
    }

    /// Puts `new` in the place of `expected`.
    pub fn compare_swap<T: Number>(expected: T, new: T) -> Self {
        Self::comparing(AtomicOp::CompareSwap, expected, new)
    }

    /// Reads a number in its turn among atomic operations, which a plain read does not.
    pub fn read<T: Number>() -> Self {
        Self::new(AtomicOp::Read, T::of_bits(0))
    }

    /// `op` on as many numbers in a row as there are `operands`. Each is changed atomically, but
    /// not all at once, nor in any order.
    pub fn array<T: Number>(op: AtomicOp, operands: &[T]) -> Self {
        Self::from_bits(op, T::DATATYPE, operands.iter().map(|operand| (operand.into_bits(), 0)))
    }

    /// Like [`Atomic::array`], from each operand and comparand as [`Number::into_bits`] gives them.
    pub fn from_bits(
        op: AtomicOp,
        datatype: Datatype,
        pairs: impl IntoIterator<Item = (u64, u64)>,
    ) -> Self {
        let mut pairs = pairs.into_iter();
        Self { op, datatype, first: pairs.next(), rest: pairs.collect() }
    }

    /// How many bytes of the region it works on.
    pub fn size(&self) -> usize {
        self.count() * self.datatype.size()
    }

    pub(crate) fn op(&self) -> AtomicOp {
        self.op
    }

    pub(crate) fn datatype(&self) -> Datatype {
        self.datatype
    }

    pub(crate) fn count(&self) -> usize {
        usize::from(self.first.is_some()) + self.rest.len()
    }

    /// The operand and the comparand for the number at `index`.
    pub(crate) fn pair(&self, index: usize) -> (u64, u64) {
        index.checked_sub(1).map_or(self.first.unwrap_or_default(), |index| self.rest[index])
    }

    /// Fails unless it can be done at this `address` of the peer's NIC.
    pub(crate) fn check(&self, address: u64) -> Result<(), Error> {
        let require = |holds, why| if holds { Ok(()) } else { Err(Error::Invalid(why)) };
        require(
            (1..=u32::MAX as usize).contains(&self.count()),
            "an atomic operation works on at least one number, and on fewer than 2^32",
        )?;
        require(
            self.datatype.supports(self.op),
            "floating point has no bitwise operations; give the bits as an integer",
        )?;
        require(
            address.is_multiple_of(self.datatype.size() as u64),
            "an atomic operation's number must be aligned to its size in the peer's memory; \
             change the offset, or expose an aligned buffer",
        )
    }
}
