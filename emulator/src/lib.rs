//! A ConnectX-5 in software, with an InfiniBand or Ethernet port and a tag list.
//!
//! The model speaks the card's own interface, sees host memory only through
//! mapped IOVAs and keys, and answers a driver's mistake with the card's error
//! and a log line. It has two fronts: an [`EmulatedDevice`] in this process,
//! free-running or stepped by a [`Simulation`], and a vfio-user [`Server`].
//!
//! Each module is one part, and uses only those below it. `tests/structure.rs` has their order.
//!
//! This crate is a part of `tagwire`, which pins its exact version.

mod capture;
mod clock;
mod config;
mod ethernet;
mod fault_plan;
mod faults;
mod firmware;
mod front;
mod hardware;
mod host;
mod link;
mod nic;
mod port;
mod qp_context;
mod queue_pair;
mod receive_queue;
mod registers;
mod requester;
mod responder;
mod roce;
mod scheduler;
mod shared_memory;
mod shared_queues;
mod subnet;
mod table;
mod tag_list;
mod translation;
mod transport;
mod udp;
mod way;

pub use config::{Config, Ethernet, Net, Race};
pub use ethernet::isolated_segment;
pub use fault_plan::{Fault, FaultPlan, PlanError};
#[doc(hidden)]
pub use faults::Report;
pub use front::{Audit, EmulatedDevice, Inspector, Server, ServerError, Simulation};
pub use nic::Traffic;
pub use port::is_emulated_subnet;
#[doc(hidden)]
pub use translation::OpenWindow;
pub use udp::Conditions;
