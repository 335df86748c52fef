//! Which receive gets which message.
//!
//! MPI's rules hold: a message takes the oldest posted receive that fits, and
//! a receive takes the oldest waiting message that fits. A [`Matcher`] applies
//! them in software, and keeps a NIC's tag list in step so that the pairing is
//! the same whatever that list holds. It does no I/O.
//!
//! This crate is a part of `tagwire`, which pins its exact version.

#![forbid(unsafe_code)]

mod chain;
mod matcher;
pub mod model;
mod pattern;
mod posted;
mod slots;
mod unexpected;
mod young;

pub use matcher::{Arrival, Cancel, Declines, ListOp, Matcher, Offloader, OutOfStep};
pub use pattern::{Label, Pattern};
pub use posted::Posted;
