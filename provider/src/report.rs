//! The entries of a completion queue.

use std::ffi::c_void;
use std::ptr::null_mut;

use tagwire::{Envelope, Error};

use crate::addresses::NOBODY;
use crate::sys::*;

/// The longest format. Each of the others is its beginning.
pub type Entry = fi_cq_tagged_entry;

/// An entry that waits in a queue.
pub struct Report {
    pub entry: Entry,
    pub sender: fi_addr_t,
    pub failure: Option<Failure>,
}

// SAFETY: its pointers are only handed back.
unsafe impl Send for Report {}

pub enum Failure {
    /// A peek found nothing.
    NoMessage,
    Other(Box<Error>),
}

impl Report {
    #[cold]
    pub fn failed(entry: Entry, error: Error) -> Self {
        let entry = match &error {
            Error::Truncated { message, capacity, .. } => {
                Entry { len: *capacity, ..with_message(entry, message) }
            }
            _ => entry,
        };
        Self { entry, sender: NOBODY, failure: Some(Failure::Other(Box::new(error))) }
    }
}

/// An entry that says no more than which operation it is for.
#[inline]
pub const fn bare(op_context: *mut c_void, flags: u64) -> Entry {
    Entry { op_context, flags, len: 0, buf: null_mut(), data: 0, tag: 0 }
}

/// An entry that also describes a message.
#[inline]
pub fn with_message(entry: Entry, message: &Envelope) -> Entry {
    let entry = Entry { len: message.len, tag: message.tag, ..entry };
    match message.data {
        Some(data) => Entry { flags: entry.flags | FI_REMOTE_CQ_DATA, data: data.into(), ..entry },
        None => entry,
    }
}
