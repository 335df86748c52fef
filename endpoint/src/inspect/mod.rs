//! Seeing what a job waits for.
//!
//! A [`Snapshot`] lists one endpoint's posted receives, waiting messages and unfinished sends. A
//! [`Report`] joins those of several processes, and names the likely cause of a hang.
//! `tagwire inspect` prints one.
//!
//! ```
//! use tagwire::{Device, Endpoint, Selector};
//!
//! let endpoint = Endpoint::builder().device(Device::emulated()).open()?;
//! endpoint.receive(Selector::tag(7), vec![0; 64], 0)?;
//! assert_eq!(endpoint.snapshot().receives.items[0].tag, Some(7));
//!
//! // Any process of this user can be asked, as this one is here.
//! let report = tagwire::inspect::processes(&[std::process::id()])?;
//! assert!(report.to_string().contains("from anyone, tag 7"));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! Nothing here holds a message's bytes or its remote data.

mod client;
mod diagnosis;
mod mailbox;
mod report;
mod service;
mod snapshot;
mod subject;
mod tag_field;
mod text;

pub use self::client::{InspectError, all_processes, processes};
pub use self::report::{Cause, Finding, Identity, PendingLookup, Process, ProcessState, Report};
pub(crate) use self::service::Registration;
pub use self::snapshot::{
    Departure, Outgoing, OutgoingKind, Party, PostedReceive, ReceiveKind, Sample, Session,
    SessionState, Snapshot, Wait, WaitingMessage,
};
pub(crate) use self::subject::Subject;
pub use self::tag_field::TagField;
