//! The entries of a completion queue.

use std::ffi::c_void;
use std::ptr::null_mut;

use tagwire::{Address, Envelope, Error};

use crate::addresses::{NOBODY, Sender};
use crate::sys::*;

/// The longest format. Each of the others is its beginning.
pub type Entry = fi_cq_tagged_entry;

/// An entry that waits in a queue.
pub struct Report {
    pub entry: Entry,
    pub sender: Option<Box<Sender>>,
    pub failure: Option<Failure>,
}

// SAFETY: its pointers are only handed back.
unsafe impl Send for Report {}

pub enum Failure {
    /// A peek found nothing.
    NoMessage,
    /// The message was received, from a sender that is not in the address vector.
    UnknownSender(Box<Address>),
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
        Self { entry, sender: None, failure: Some(Failure::Other(Box::new(error))) }
    }

    /// The sender's number as it is now, if that `is_wanted`. Under `FI_SOURCE_ERR`, a sender
    /// with no number turns this into a failure.
    #[inline]
    pub fn identify(&mut self, is_wanted: bool) -> fi_addr_t {
        let Some(sender) = self.sender.as_ref().filter(|own| is_wanted || own.must_be_known())
        else {
            return NOBODY;
        };
        let number = sender.number();
        if number.is_none() && sender.must_be_known() {
            self.failure = Some(Failure::UnknownSender(sender.address().into()));
            self.sender = None;
        }
        number.unwrap_or(NOBODY)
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
    match message.wide_data() {
        Some(data) => Entry { flags: entry.flags | FI_REMOTE_CQ_DATA, data, ..entry },
        None => entry,
    }
}
