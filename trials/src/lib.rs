//! Trials of the whole stack on stepped NICs: the [`soak`], and the bodies of the [`fuzz`] targets.
//!
//! A broken promise is a panic.

pub mod fuzz;
mod ledger;
pub mod soak;
mod traffic;
mod world;

pub use ledger::Record;
pub use world::World;

/// The manual's Rust blocks. `tests/outside.sh` follows the tutorial.
#[cfg(doctest)]
#[doc = include_str!("../../README.md")]
#[doc = include_str!("../../docs/how-to/embedding.md")]
#[doc = include_str!("../../docs/how-to/simulating.md")]
mod manual {}
