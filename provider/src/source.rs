//! A context whose completions go to one queue, and how they read there.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

use tagwire::{Completion, Context, Error, Kind, Peer};

use crate::addresses::NOBODY;
use crate::counter::Counts;
use crate::directory::Directory;
use crate::report::{Entry, Report, bare, with_message};
use crate::sys::*;
use crate::token::{MULTI_RECV, SILENT, Tokens, UNTAGGED};

/// What a counter can be bound to, in the order of [`Source::counts`].
pub const COUNTED: [u64; 4] = [FI_SEND, FI_RECV, FI_READ, FI_WRITE];
const SENDS: usize = 0;
const RECEIVES: usize = 1;
const READS: usize = 2;
const WRITES: usize = 3;

pub struct Source {
    // Fields drop in order: the context goes before its endpoint.
    context: Context,
    directory: Arc<Directory>,
    /// Whether it has `FI_SOURCE_ERR`.
    checks_senders: bool,
    tokens: Tokens,
    counts: [OnceLock<Arc<Counts>>; COUNTED.len()],
    /// Operations whose success is not reported, and whose completions have not been taken.
    silent: AtomicUsize,
}

impl Source {
    pub fn new(context: Context, directory: Arc<Directory>) -> Self {
        let checks_senders = directory.caps() & FI_SOURCE_ERR != 0;
        Self {
            context,
            directory,
            checks_senders,
            tokens: Tokens::default(),
            counts: Default::default(),
            silent: 0.into(),
        }
    }

    /// Has each kind of operation that has no counter yet counted from now on.
    pub fn count_with(&self, counts: [Option<Arc<Counts>>; COUNTED.len()]) {
        for (place, counts) in self.counts.iter().zip(counts) {
            counts.into_iter().for_each(|counts| _ = place.set(counts));
        }
    }

    #[inline]
    pub fn context(&self) -> &Context {
        &self.context
    }

    #[inline]
    pub fn counts_sends(&self) -> bool {
        self.counts[SENDS].get().is_some()
    }

    /// The flags that a send is to go by. A counter must tell success from failure, so then it
    /// does not complete before the peer's NIC has it.
    #[inline]
    pub fn raise_level(&self, flags: u64) -> u64 {
        if self.counts_sends() { flags & !FI_INJECT_COMPLETE } else { flags }
    }

    pub fn silent_operations(&self) -> usize {
        self.silent.load(Ordering::Relaxed)
    }

    /// The token of an operation that is about to be posted.
    #[inline]
    pub fn begin(&self, context: *mut c_void, marks: u64) -> u64 {
        if marks & SILENT != 0 {
            self.silent.fetch_add(1, Ordering::Relaxed);
        }
        self.tokens.encode(context, marks)
    }

    /// Ends the token of an operation that has completed or was rejected, and gives its context.
    #[inline]
    pub fn end(&self, token: u64) -> *mut c_void {
        if token & SILENT != 0 {
            self.silent.fetch_sub(1, Ordering::Relaxed);
        }
        self.tokens.decode(token, true)
    }

    /// Cancels a receive that was posted with `context`, and says whether there was one.
    pub fn cancel_receive(&self, context: *mut c_void) -> bool {
        let tokens = self.tokens.candidates(context, &[0, UNTAGGED, UNTAGGED | MULTI_RECV]);
        tokens.into_iter().any(|token| self.context.cancel_token(token))
    }

    /// Like [`Source::cancel_receive`], for a send. Injects have no context, and are never cancelled.
    pub fn cancel_send(&self, context: *mut c_void) -> bool {
        let tokens = self.tokens.candidates(context, &[0, UNTAGGED]);
        !context.is_null() && tokens.into_iter().any(|token| self.context.cancel_send(token))
    }

    /// Ends all operations, so that their buffers are the caller's again. They get no entries,
    /// but those that ran to their end are counted.
    pub fn close(&self) {
        self.context.close();
        let mut undelivered = 0;
        while let Some(completion) = self.context.poll() {
            let is_delivery = matches!(
                completion.kind,
                Kind::Send | Kind::Inject | Kind::Write | Kind::Atomic | Kind::FetchAtomic
            );
            undelivered += u64::from(is_delivery && completion.result.is_err());
            if is_delivery || !matches!(completion.result, Err(Error::Cancelled)) {
                self.report(completion);
            }
        }
        if undelivered > 0 {
            log::warn!("{}", Error::Undelivered(undelivered));
        }
    }

    /// Counts a completion. A success that is to be reported goes to `succeed`, with its
    /// sender. What that returns, or a failure, is returned.
    // A call would copy the completion through memory, for each message.
    #[inline(always)]
    pub fn translate(
        &self,
        completion: Completion,
        succeed: impl FnOnce(Entry, Option<Peer>) -> Option<Report>,
    ) -> Option<Report> {
        let Completion { kind, token, result, buffer, .. } = completion;
        if kind == Kind::Inject {
            // Its token is not one of ours. Where sends are counted, none is posted as an inject.
            return result.err().map(|error| Report::failed(bare(null_mut(), FI_SEND), error));
        }
        let class = if token & UNTAGGED == 0 { FI_TAGGED } else { FI_MSG };
        let (flags, counts) = match kind {
            Kind::Receive => (FI_RECV | class, self.counts[RECEIVES].get()),
            Kind::Send => (FI_SEND | class, self.counts[SENDS].get()),
            Kind::Read => (FI_RMA | FI_READ, self.counts[READS].get()),
            Kind::Write => (FI_RMA | FI_WRITE, self.counts[WRITES].get()),
            Kind::FetchAtomic => (FI_ATOMIC | FI_READ, self.counts[READS].get()),
            Kind::Atomic => (FI_ATOMIC | FI_WRITE, self.counts[WRITES].get()),
            Kind::Notice => (FI_RMA | FI_REMOTE_WRITE, None),
            _ => (FI_MULTI_RECV, None),
        };
        let entry = if kind == Kind::Receive && token & MULTI_RECV != 0 {
            let buf = buffer.as_ptr().cast_mut().cast();
            Entry { buf, ..bare(self.tokens.decode(token, false), flags) }
        } else {
            bare(self.end(token), flags)
        };
        if let Some(counts) = counts {
            counts.count(result.is_ok());
        }
        match (result, kind) {
            (Err(error), _) => Some(Report::failed(entry, error)),
            // Only its entry gives a buffer for many messages back.
            _ if token & SILENT != 0 && kind != Kind::Release => None,
            (Ok(message), Kind::Receive | Kind::Notice) => {
                succeed(with_message(entry, &message), Some(message.peer))
            }
            (Ok(message), _) => succeed(Entry { len: message.len, ..entry }, None),
        }
    }

    /// Counts a completion, and gives its entry if it has one.
    pub fn report(&self, completion: Completion) -> Option<Report> {
        self.translate(completion, |entry, peer| Some(self.success(entry, peer)))
    }

    /// A success that is to wait in a queue.
    #[inline(never)]
    pub fn success(&self, entry: Entry, sender: Option<Peer>) -> Report {
        Report { entry, sender: sender.and_then(|peer| self.directory.sender(peer)), failure: None }
    }

    /// A sender's number, if that `is_wanted`. With none, the entry must wait in its queue.
    #[inline]
    pub fn number_of(&self, sender: Option<Peer>, is_wanted: bool) -> Option<fi_addr_t> {
        match sender {
            Some(peer) if is_wanted || self.checks_senders => self.directory.number_of(peer),
            _ => Some(NOBODY),
        }
    }
}
