//! One peer's sending queue pair, and its share of the pools that all peers use.
//!
//! Each peer has a reserve of its own and a cap in each pool, so one that is
//! stopped delays no other. Places for work requests are pooled because every
//! request may need a completion, and the completion queue must never overrun.

use std::sync::Arc;

use tagwire_driver::{Data, Error, QueuePair};
use tagwire_hal::{DmaBuffer, Span};
use tagwire_ring::tag_header::TagHeader;
use tagwire_ring::wqe::{DataSegment, Operation, Request};

use super::protocol::EAGER_MAX;
use super::queues::Injector;
use crate::backend::{Backend, Nic};

pub(super) const SEND_BLOCKS: u32 = 256;
pub(super) const SHARED_PLACES: usize = 3072;
pub(super) const RESERVED_PLACES: usize = 2;
/// When places are scarce, only peers with fewer than this get more.
const MODEST_PLACES: usize = 16;
const SIGNAL_EVERY: usize = 32;
const SHARED_CHUNKS: u16 = 128;
const CHUNKS_PER_PEER: usize = 32;

/// What the end of a work request means.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Meaning {
    Nothing,
    /// An inject has arrived.
    Injected(Injector),
    /// This send is complete.
    Sent(u32),
    /// This receive's payload has been read.
    Read(u32),
    /// The peer has our Bye.
    Parted,
    /// This much of a channel's oldest transfer is done.
    Moved(u32),
}

/// Registered memory that an unregistered payload is copied through.
#[derive(Clone, Copy, Debug)]
enum Chunk {
    Own,
    Shared(u16),
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Note {
    meaning: Meaning,
    chunk: Option<Chunk>,
}

impl Default for Note {
    fn default() -> Self {
        Self { meaning: Meaning::Nothing, chunk: None }
    }
}

/// The bytes that follow a message's header.
#[derive(Clone, Copy, Debug)]
pub(super) enum Body<'a> {
    Inline(&'a [u8]),
    /// To be copied into a chunk.
    Copied(&'a [u8]),
    /// This many, which the NIC will read into a chunk.
    Landing(usize),
    Registered(DataSegment),
}

pub(super) struct Pools {
    nic: Arc<Nic>,
    places: usize,
    chunks: DmaBuffer<Backend>,
    free_chunks: Vec<u16>,
}

impl Pools {
    pub(super) fn new(nic: &Arc<Nic>) -> Result<Self, Error> {
        let chunks = DmaBuffer::new(nic.device(), usize::from(SHARED_CHUNKS) * EAGER_MAX)?;
        Ok(Self {
            nic: Arc::clone(nic),
            places: SHARED_PLACES,
            chunks,
            free_chunks: (0..SHARED_CHUNKS).collect(),
        })
    }
}

pub(super) struct Outbox {
    pub(super) pair: QueuePair<Backend, Note>,
    own_chunk: DmaBuffer<Backend>,
    own_chunk_is_free: bool,
    shared_chunks: usize,
    reserved_places: usize,
    /// Requests since the last that asked for a completion.
    unsignalled: usize,
    /// Whether a send is among those.
    pub(super) send_is_unsignalled: bool,
}

impl Outbox {
    pub(super) fn new(nic: &Nic, pair: QueuePair<Backend, Note>) -> Result<Self, Error> {
        let own_chunk = DmaBuffer::new(nic.device(), EAGER_MAX)?;
        Ok(Self {
            pair,
            own_chunk,
            own_chunk_is_free: true,
            shared_chunks: 0,
            reserved_places: 0,
            unsignalled: 0,
            send_is_unsignalled: false,
        })
    }

    #[inline]
    fn may_borrow_place(&self, pools: &Pools) -> bool {
        pools.places > SHARED_PLACES / 4
            || (pools.places > 0 && self.pair.outstanding() < MODEST_PLACES)
    }

    /// Whether a request can be posted. If not, a completion is on its way.
    #[inline]
    pub(super) fn has_room(&self, pools: &Pools) -> bool {
        self.pair.has_room()
            && (self.may_borrow_place(pools) || self.reserved_places < RESERVED_PLACES)
    }

    /// Whether there is room, and places are not scarce.
    #[inline(always)]
    pub(super) fn has_ample_room(&self, pools: &Pools) -> bool {
        self.pair.has_room() && pools.places > SHARED_PLACES / 2
    }

    /// Starts an eager message that lies in its request, for a `send` or an inject. There must be ample room.
    #[inline(always)]
    pub(super) fn send_short(
        &mut self,
        pools: &mut Pools,
        head: (Option<u32>, TagHeader),
        payload: &[u8],
        meaning: Meaning,
    ) {
        let is_send = matches!(meaning, Meaning::Sent(_));
        pools.places -= 1;
        // A send shares a later completion while an earlier one is on its way.
        let signalled = (is_send && !self.expects_completion()) || self.is_due_a_signal();
        self.count(signalled);
        self.send_is_unsignalled |= is_send && !signalled;
        let note = Some(Note { meaning, chunk: None });
        self.pair.send_short(head, payload, signalled, note);
    }

    #[inline(always)]
    fn is_due_a_signal(&self) -> bool {
        self.unsignalled + 1 == SIGNAL_EVERY
    }

    #[inline(always)]
    fn count(&mut self, signalled: bool) {
        if signalled {
            (self.unsignalled, self.send_is_unsignalled) = (0, false);
        } else {
            self.unsignalled += 1;
        }
    }

    /// Says, once, that a send is waiting for a completion that no request has asked for.
    #[inline(always)]
    pub(super) fn lacks_a_signal(&mut self) -> bool {
        !self.expects_completion() && std::mem::take(&mut self.send_is_unsignalled)
    }

    /// Whether `body` can be posted, given room. If not, a completion is on its way.
    #[inline]
    pub(super) fn can_carry(&self, pools: &Pools, body: Body<'_>) -> bool {
        !matches!(body, Body::Copied(_) | Body::Landing(_)) || self.has_chunk(pools)
    }

    #[inline(always)]
    pub(super) fn has_chunk(&self, pools: &Pools) -> bool {
        self.own_chunk_is_free
            || (self.shared_chunks < CHUNKS_PER_PEER && !pools.free_chunks.is_empty())
    }

    /// Whether a completion is on its way, or would be if the peer were dead.
    #[inline(always)]
    pub(super) fn expects_completion(&self) -> bool {
        self.pair.outstanding() > self.unsignalled
    }

    /// Posts a request. There must be room, and a way to carry its body.
    #[inline(always)]
    pub(super) fn post(
        &mut self,
        pools: &mut Pools,
        operation: Operation,
        header: &[u8],
        body: Body<'_>,
        meaning: Meaning,
    ) {
        let (data, chunk) = match body {
            Body::Inline(inline) => (Data { header, inline, pointer: None }, None),
            Body::Registered(pointer) => (Data { header, ..Data::at(pointer) }, None),
            Body::Copied(bytes) => {
                let (chunk, pointer) = self.stage(pools, bytes, bytes.len());
                (Data { header, ..Data::at(pointer) }, Some(chunk))
            }
            Body::Landing(len) => {
                let (chunk, pointer) = self.stage(pools, &[], len);
                (Data::at(pointer), Some(chunk))
            }
        };
        let borrowed = self.may_borrow_place(pools);
        pools.places -= usize::from(borrowed);
        self.reserved_places += usize::from(!borrowed);
        // Places come back only with a completion, so an idle peer must not sit on scarce ones.
        let scarce = !borrowed || pools.places < SHARED_PLACES / 2;
        let awaited = chunk.is_some()
            || matches!(operation, Operation::Write(_) | Operation::Nop)
            || !matches!(meaning, Meaning::Nothing | Meaning::Injected(_));
        let signalled = awaited || scarce || self.is_due_a_signal();
        self.count(signalled);
        self.pair.post(
            &Request { operation, signalled, fenced: false },
            data,
            Note { meaning, chunk },
        );
    }

    /// Takes a chunk that begins with `bytes`, and names `len` of it.
    fn stage(&mut self, pools: &mut Pools, bytes: &[u8], len: usize) -> (Chunk, DataSegment) {
        let chunk = if std::mem::take(&mut self.own_chunk_is_free) {
            Chunk::Own
        } else {
            self.shared_chunks += 1;
            Chunk::Shared(pools.free_chunks.pop().expect("the caller has checked for a chunk"))
        };
        let (span, iova) = self.locate(pools, chunk);
        span.write(0, bytes);
        (chunk, pools.nic.segment(iova, len))
    }

    fn locate<'a>(&'a self, pools: &'a Pools, chunk: Chunk) -> (Span<'a>, u64) {
        let (memory, offset) = match chunk {
            Chunk::Own => (&self.own_chunk, 0),
            Chunk::Shared(index) => (&pools.chunks, usize::from(index) * EAGER_MAX),
        };
        (memory.span().part(offset, EAGER_MAX), memory.iova() + offset as u64)
    }

    /// What the oldest request is for, and its chunk if it has one.
    pub(super) fn oldest<'a>(&'a self, pools: &'a Pools) -> Option<(Meaning, Option<Span<'a>>)> {
        let note = self.pair.oldest()?;
        Some((note.meaning, note.chunk.map(|chunk| self.locate(pools, chunk).0)))
    }

    /// What the oldest request is for, unless it is an inject of one block.
    #[inline(always)]
    pub(super) fn oldest_meaning(&self) -> Option<Meaning> {
        self.pair.oldest().map(|note| note.meaning)
    }

    /// Retires the oldest request, which nothing waits for. If that is an inject of one block, so do
    /// those that follow it, up to `most` in all. Says how many.
    #[inline(always)]
    pub(super) fn retire_unawaited(&mut self, pools: &mut Pools, most: usize) -> usize {
        let count = self.pair.retire_unnoted(most);
        if count == 0 {
            self.retire(pools);
            return 1;
        }
        let reserved = count.min(self.reserved_places);
        self.reserved_places -= reserved;
        pools.places += count - reserved;
        count
    }

    /// Frees all that the oldest request held, and says what it was for.
    #[inline(always)]
    pub(super) fn retire(&mut self, pools: &mut Pools) -> Option<Meaning> {
        let note = self.pair.retire()?;
        match self.reserved_places {
            0 => pools.places += 1,
            _ => self.reserved_places -= 1,
        }
        match note.chunk {
            None => {}
            Some(Chunk::Own) => self.own_chunk_is_free = true,
            Some(Chunk::Shared(index)) => {
                self.shared_chunks -= 1;
                pools.free_chunks.push(index);
            }
        }
        Some(note.meaning)
    }
}
