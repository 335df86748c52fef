//! One direction of a port that is enabled.

use std::ffi::c_void;
use std::sync::Arc;

use tagwire::{Context, Error, Peer, Rejected};

use crate::errno::{Errno, Result};
use crate::queue::Queue;
use crate::source::Source;
use crate::source_set::SourceSet;
use crate::sys::*;
use crate::token::SILENT;

/// Completions are collected each time that this many more silent operations have piled up.
const SILENT_BATCH: usize = 64;

/// A silent operation has no entry, so its caller need not ever read the queue. Posting
/// therefore collects the completions of such operations, which frees their records.
pub struct Side {
    source: Arc<Source>,
    queue: Arc<Queue>,
    /// Whether only the operations that ask for an entry get one.
    selective: bool,
    /// All sources of the endpoint. They share its limit of sends to a peer.
    siblings: Arc<SourceSet>,
}

impl Side {
    pub fn new(
        source: Arc<Source>,
        queue: Arc<Queue>,
        selective: bool,
        siblings: Arc<SourceSet>,
    ) -> Self {
        Self { source, queue, selective, siblings }
    }

    #[inline]
    pub fn source(&self) -> &Arc<Source> {
        &self.source
    }

    #[inline]
    pub fn queue(&self) -> &Arc<Queue> {
        &self.queue
    }

    /// Whether the success of an operation with these flags gets an entry.
    #[inline]
    pub fn reports(&self, flags: u64) -> bool {
        flags & FI_COMPLETION != 0 || !self.selective
    }

    /// Has the next operation to `peer` wait for all earlier ones, if its `flags` say so.
    pub fn fence_if_asked(&self, peer: Peer, flags: u64) -> Result {
        if flags & FI_FENCE == 0 {
            return Ok(());
        }
        Ok(self.source.context().fence(peer)?)
    }

    /// Starts an operation, given its token.
    // A call would copy the selector and the buffer through memory.
    #[inline(always)]
    pub fn post<T>(
        &self,
        context: *mut c_void,
        flags: u64,
        marks: u64,
        start: impl FnOnce(&Context, u64) -> std::result::Result<T, Rejected>,
    ) -> Result {
        let marks = if self.reports(flags) { marks } else { marks | SILENT };
        let token = self.source.begin(context, marks);
        if let Err(rejected) = start(self.source.context(), token) {
            return Err(self.reject(token, rejected));
        }
        if marks & SILENT != 0 && self.source.silent_operations().is_multiple_of(SILENT_BATCH) {
            self.queue.collect(&self.source, None);
        }
        Ok(())
    }

    #[cold]
    fn reject(&self, token: u64, rejected: Rejected) -> Errno {
        self.source.end(token);
        if matches!(rejected.error, Error::TryAgain(_)) {
            self.siblings.for_each(|source, queue| {
                if source.silent_operations() > 0 {
                    queue.collect(source, None);
                }
            });
        }
        rejected.error.into()
    }
}
