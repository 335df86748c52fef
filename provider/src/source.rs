//! A context whose completions go to one queue, and how they read there.

use std::ptr::null_mut;
use std::sync::Arc;

use tagwire::{Completion, Context, Envelope, Error, Kind, Peer};

use crate::addresses::NOBODY;
use crate::boundary::Errno;
use crate::counter::Tally;
use crate::directory::Directory;
use crate::sys::*;
use crate::token::{MANY, SILENT, Tokens, UNTAGGED};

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

impl Failure {
    pub fn number(&self) -> Errno {
        match self {
            Self::NoMessage => Errno(FI_ENOMSG),
            Self::Other(error) => Errno::of(error),
        }
    }
}

/// What a counter can be bound to, in the order of [`Source::tallies`].
pub const COUNTED: [u64; 4] = [FI_SEND, FI_RECV, FI_READ, FI_WRITE];
pub const SENDS: usize = 0;
const RECEIVES: usize = 1;
const READS: usize = 2;
const WRITES: usize = 3;

pub struct Source {
    // Fields drop in order: the context goes before its endpoint.
    pub context: Context,
    pub directory: Arc<Directory>,
    pub tokens: Tokens,
    pub tallies: [Option<Arc<Tally>>; COUNTED.len()],
    /// Whether it has any of those.
    pub is_counted: bool,
}

/// An entry that says no more than which operation it is for.
#[inline(always)]
pub const fn bare(op_context: *mut std::ffi::c_void, flags: u64) -> Entry {
    Entry { op_context, flags, len: 0, buf: null_mut(), data: 0, tag: 0 }
}

/// An entry that also describes a message.
#[inline(always)]
pub fn with_message(entry: Entry, message: &Envelope) -> Entry {
    let entry = Entry { len: message.len, tag: message.tag, ..entry };
    match message.data {
        Some(data) => Entry { flags: entry.flags | FI_REMOTE_CQ_DATA, data: data.into(), ..entry },
        None => entry,
    }
}

impl Source {
    /// Counts a completion. A success that is to be reported goes to `succeed`, with its
    /// sender, and a failure is returned.
    #[inline(always)]
    pub fn translate(
        &self,
        completion: Completion,
        succeed: impl FnOnce(Entry, Option<Peer>),
    ) -> Option<Report> {
        // Taken apart, it needs no place in memory.
        let Completion { kind, token, result, buffer, .. } = completion;
        let message = match result {
            Ok(message) => message,
            Err(error) => {
                return Some(failed(self.begin_entry(kind, token, buffer.as_ptr(), false), error));
            }
        };
        match (Tokens::unmarked(token).filter(|_| !self.is_counted), kind) {
            (Some(context), Kind::Receive) => {
                succeed(
                    with_message(bare(context, FI_RECV | FI_TAGGED), &message),
                    Some(message.peer),
                );
            }
            (Some(context), Kind::Send) => {
                succeed(Entry { len: message.len, ..bare(context, FI_SEND | FI_TAGGED) }, None);
            }
            _ => match (self.begin_entry(kind, token, buffer.as_ptr(), true), kind) {
                _ if token & SILENT != 0 && kind != Kind::Release => {}
                (entry, Kind::Receive | Kind::Notice) => {
                    succeed(with_message(entry, &message), Some(message.peer))
                }
                (entry, _) => succeed(Entry { len: message.len, ..entry }, None),
            },
        }
        None
    }

    /// Counts an operation of any kind, and gives its entry as far as that says which it is.
    #[cold]
    fn begin_entry(&self, kind: Kind, token: u64, bytes: *const u8, succeeded: bool) -> Entry {
        let class = if token & UNTAGGED == 0 { FI_TAGGED } else { FI_MSG };
        let is_piece = kind == Kind::Receive && token & MANY != 0;
        let (flags, tally) = match kind {
            Kind::Receive => (FI_RECV | class, &self.tallies[RECEIVES]),
            Kind::Send => (FI_SEND | class, &self.tallies[SENDS]),
            Kind::Read => (FI_RMA | FI_READ, &self.tallies[READS]),
            Kind::Write => (FI_RMA | FI_WRITE, &self.tallies[WRITES]),
            Kind::Notice => (FI_RMA | FI_REMOTE_WRITE, &None),
            _ => (FI_MULTI_RECV, &None),
        };
        let mut entry = bare(self.tokens.redeem(token, !is_piece), flags);
        if is_piece {
            entry.buf = bytes.cast_mut().cast();
        }
        if let Some(tally) = tally {
            tally.count(succeeded);
        }
        entry
    }

    /// Counts a completion, and gives its entry if it has one.
    pub fn report(&self, completion: Completion) -> Option<Report> {
        let mut success = None;
        let failure = self.translate(completion, |entry, peer| {
            success = Some(Report { entry, sender: self.number_of(peer), failure: None });
        });
        failure.or(success)
    }

    pub fn number_of(&self, sender: Option<Peer>) -> fi_addr_t {
        sender.map_or(NOBODY, |peer| self.directory.number_of(peer))
    }
}

#[cold]
pub fn failed(entry: Entry, error: Error) -> Report {
    let entry = match &error {
        Error::Truncated { message, capacity, .. } => {
            Entry { len: *capacity, ..with_message(entry, message) }
        }
        _ => entry,
    };
    Report { entry, sender: NOBODY, failure: Some(Failure::Other(Box::new(error))) }
}
