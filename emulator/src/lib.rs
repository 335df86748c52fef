//! A ConnectX-5 in software, with an InfiniBand port and a tag list.
//!
//! The model speaks the card's own interface, sees host memory only through
//! mapped IOVAs and keys, and answers a driver's mistake with the card's error
//! and a log line. It has two fronts: an [`EmulatedDevice`] in this process,
//! free-running or stepped by a [`Simulation`], and a vfio-user [`Server`].
//!
//! This crate is a part of `tagwire`, which pins its exact version.

mod clock;
mod config;
mod faults;
mod firmware;
mod front;
mod host;
mod nic;
mod registers;
mod table;
mod transport;
mod wire;

pub use config::{Config, Race};
#[doc(hidden)]
pub use faults::Report;
pub use faults::{Fault, FaultPlan, PlanError};
pub use front::{Audit, EmulatedDevice, Inspector, Server, ServerError, Simulation};
pub use wire::is_emulated_subnet;
