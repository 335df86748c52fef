//! Tagged messaging for HPC runtimes on ConnectX NICs, with no kernel driver in
//! the way, or on an emulated NIC where there is no card.
//!
//! ```
//! use std::time::Duration;
//! use tagwire::{Device, Endpoint, Selector};
//!
//! let endpoint = Endpoint::builder().device(Device::emulated()).open()?;
//! // Addresses are swapped out of band. Here, an endpoint talks to itself.
//! let peer = endpoint.insert(&endpoint.address())?;
//!
//! endpoint.receive(Selector::tag(7).from(peer), vec![0; 64], 0)?;
//! endpoint.inject(peer, 7, b"hello")?;
//!
//! let completion = endpoint.wait(Duration::from_secs(10)).expect("it arrives in time");
//! assert_eq!(completion.bytes()?, b"hello");
//! endpoint.close()?;
//! # Ok::<(), tagwire::Error>(())
//! ```
//!
//! Matching follows MPI's rules, and gives the same pairs whether the NIC or
//! software does it. An operation takes its [`Buffer`] and gives it back in its
//! [`Completion`]. A helper thread finishes transfers while the application is
//! not polling.
//!
//! [`Endpoint`] opens and closes, and knows the peers. [`Context`], which it
//! dereferences to, has the calls that start operations and wait for them.
//! [`inspect`] shows what a job waits for, and [`Simulation`] tests a protocol against faults.

mod address;
mod atomic;
mod backend;
mod buffer;
mod builder;
mod closing;
mod context;
mod counter;
mod deferred;
mod domain;
mod emulator_options;
mod endpoint;
mod engine;
mod error;
mod ethernet;
mod helper;
mod host;
pub mod inspect;
mod message;
mod names;
mod protection;
mod region;
mod settings;
pub mod simulation;
mod stats;
#[cfg(test)]
mod tests;
mod wakers;

// For the parts that do no I/O, and so may not name `tagwire_hal`.
use tagwire_hal::warn;

pub use address::Address;
pub use atomic::{Atomic, AtomicOp, Datatype, Number};
pub use buffer::{Buffer, Plain};
pub use builder::Builder;
pub use context::{Batch, Claim, Context, Messages, Operation};
pub use counter::Counter;
pub use endpoint::Endpoint;
pub use error::{AddressError, DeviceError, Error, Limit, PeerFailure, Rejected, SettingError};
pub use message::{Completion, Envelope, Header, Kind, Limits, Peer, Received, Request, Selector};
pub use names::{HostPort, Lookup, NameError, NameFailure};
pub use protection::ProtectionDomain;
pub use region::{Key, Region, Rights};
pub use settings::{Device, Offload};
#[doc(inline)]
pub use simulation::Simulation;
pub use stats::Stats;

/// What the provider and the program share with the library. It may change in any release.
#[doc(hidden)]
pub mod plumbing {
    pub use tagwire_hal::{BiasedLock, PerProcess, Process, Signal, running_time};

    pub use crate::settings::{emulator_config, log_level};
}

/// The largest tag, without [`Builder::wide_tags`]. The wire's top 8 bits carry
/// the sender, so that the NIC can match on it.
pub const MAX_TAG: u64 = (1 << 56) - 1;
/// The longest message that [`Context::inject`] takes.
pub const MAX_INJECT: usize = 220;
/// The most contexts that [`Builder::named_contexts`] gives.
pub const MAX_NAMED_CONTEXTS: usize = 64;
