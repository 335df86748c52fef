//! A user-space driver for one ConnectX function, from ConnectX-5 on.
//!
//! [`Nic::open`] brings the function up through any [`tagwire_hal::Device`].
//! Queues and keys keep the `Nic` alive, and are destroyed when dropped.
//! Whatever the device writes is copied and then checked, and every wait has a
//! deadline.
//!
//! This crate is a part of `tagwire`, which pins its exact version.

#![forbid(unsafe_code)]

mod atomics;
mod capabilities;
mod destination;
mod error;
mod firmware;
mod key;
mod nic;
mod object;
mod path;
mod pkeys;
mod port;
mod port_cache;
mod protection;
mod queues;
mod roce;
mod survey;
mod window;

pub use atomics::Atomics;
pub use capabilities::Capabilities;
pub use destination::{Destination, EthernetAddress};
pub use error::Error;
pub use key::{RemoteKey, Rights};
pub use nic::Nic;
pub use path::Path;
pub use pkeys::PkeyTable;
pub use port::Port;
pub use protection::ProtectionDomain;
pub use queues::{
    CompletionQueue, Data, DatagramQueue, QueuePair, Remote, RevocationQueue, SharedQueue,
    SharedQueueShape, TagList,
};
pub use roce::RoceSettings;
pub use survey::Survey;
pub use window::{Binding, PendingWindow, Window};
