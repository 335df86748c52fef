//! Every layout that a host and a ConnectX NIC share, and ring arithmetic.
//!
//! Descriptors on the data path are [`zerocopy`] structures. Commands and
//! events are sparse bit layouts, described by [`Field`]s under the names that
//! Linux's `mlx5_ifc.h` gives them. Every parser takes a private copy of the
//! bytes and answers anything malformed with an error.
//!
//! This crate is a part of `tagwire`, which pins its exact version.

#![no_std]
#![forbid(unsafe_code)]

pub mod codes;
pub mod command;
pub mod counter;
pub mod cqe;
pub mod eqe;
pub mod ethernet;
mod field;
pub mod ifc;
mod pkey;
pub mod registers;
pub mod round_trip;
pub mod tag_header;
pub mod wqe;

pub use field::Field;
pub use pkey::Pkey;

/// The unit of the NIC's page lists and of a UAR, whatever the host's page size.
pub const PAGE: usize = 1 << PAGE_SHIFT;
/// The base-2 logarithm of [`PAGE`].
pub const PAGE_SHIFT: u32 = 12;
/// Bytes that precede the payload in a UD receive buffer, used or not.
pub const ROUTING_HEADER: usize = 40;

/// Why some bytes are not the descriptor that they were taken for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Malformed {
    /// The bytes end too soon.
    #[error("{0} is cut short")]
    Short(&'static str),
    /// A field holds a value that it may not.
    #[error("{0} cannot be {1:#x}")]
    Value(&'static str, u64),
}

impl Malformed {
    fn value(field: &'static str, value: impl Into<u64>) -> Self {
        Self::Value(field, value.into())
    }
}

/// Copies a `T` off the front of `bytes`.
#[inline]
fn split<'a, T: zerocopy::FromBytes>(
    bytes: &'a [u8],
    what: &'static str,
) -> Result<(T, &'a [u8]), Malformed> {
    T::read_from_prefix(bytes).map_err(|_| Malformed::Short(what))
}
