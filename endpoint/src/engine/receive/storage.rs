//! Storage for eager payloads, so that a receive buffer can go straight back to the NIC.
//!
//! It maps its own pages. An allocator may keep what a flood has freed, and may not give one thread
//! what it got back for another.

use std::alloc::{Layout, handle_alloc_error};

use tagwire_hal::{Pages, Span};

use crate::engine::credit::{GRAIN, stored_len};
use crate::engine::handles::ChunkId;
use crate::engine::list::{Links, List};
use crate::engine::protocol::EAGER_MAX;
use crate::engine::table::Table;

const CHUNK_LEN: usize = 128 << 10;
/// Empty chunks that are kept however long they go unused.
const KEPT_CHUNKS: usize = 8;

/// Where a payload lies.
#[derive(Clone, Copy, Debug)]
pub(super) struct Stored {
    chunk: ChunkId,
    offset: u32,
    len: u32,
}

impl Stored {
    #[inline]
    pub(super) fn len(self) -> usize {
        self.len as usize
    }
}

/// Room for payloads of one size. Once it is empty it can serve any other.
#[derive(Default)]
struct Chunk {
    pages: Option<Pages>,
    payloads: usize,
    /// Places that have been used and freed, and where the unused rest begins.
    freed: Vec<u32>,
    end: usize,
}

impl Chunk {
    fn is_full(&self, size: usize) -> bool {
        self.freed.is_empty() && self.end + size > CHUNK_LEN
    }
}

pub(super) struct Storage {
    chunks: Table<ChunkId, Chunk>,
    /// The chunks that have room, by their size in grains.
    open: Box<[List]>,
    links: Links<ChunkId>,
    empty: Vec<Pages>,
    /// The fewest that there have been of those since the last look for a surplus.
    unused: usize,
}

impl Storage {
    pub(super) fn new() -> Self {
        let (chunks, links, empty, unused) = Default::default();
        let open = (0..=EAGER_MAX / GRAIN).map(|_| List::default()).collect();
        Self { chunks, open, links, empty, unused }
    }

    /// Copies a payload that is too long for its record, and at most [`EAGER_MAX`] bytes.
    pub(super) fn keep(&mut self, payload: Span<'_>) -> Stored {
        let (len, size) = (payload.size(), stored_len(payload.size()));
        let id = self.open[size / GRAIN].first().unwrap_or_else(|| self.add_chunk(size));
        let chunk = &mut self.chunks[id];
        let offset = chunk.freed.pop().unwrap_or_else(|| {
            chunk.end += size;
            (chunk.end - size) as u32
        });
        chunk.payloads += 1;
        if chunk.is_full(size) {
            self.links.remove(&mut self.open[size / GRAIN], id);
        }
        let stored = Stored { chunk: id, offset, len: len as u32 };
        self.payload(stored).copy_from(0, payload);
        stored
    }

    fn add_chunk(&mut self, size: usize) -> ChunkId {
        let refused = |_| handle_alloc_error(Layout::new::<[u8; CHUNK_LEN]>());
        let pages =
            self.empty.pop().unwrap_or_else(|| Pages::zeroed(CHUNK_LEN).unwrap_or_else(refused));
        self.unused = self.unused.min(self.empty.len());
        let (id, chunk) = self.chunks.occupy();
        (chunk.pages, chunk.end) = (Some(pages), 0);
        self.links.push(&mut self.open[size / GRAIN], id);
        id
    }

    #[inline]
    pub(super) fn payload(&self, stored: Stored) -> Span<'_> {
        let pages = self.chunks[stored.chunk].pages.as_ref().expect("the chunk is in use");
        pages.span().part(stored.offset as usize, stored.len())
    }

    pub(super) fn free(&mut self, stored: Stored) {
        let (size, chunk) = (stored_len(stored.len()), &mut self.chunks[stored.chunk]);
        let open = &mut self.open[size / GRAIN];
        if chunk.is_full(size) {
            self.links.push(open, stored.chunk);
        }
        chunk.payloads -= 1;
        if chunk.payloads > 0 {
            return chunk.freed.push(stored.offset);
        }
        self.links.remove(open, stored.chunk);
        chunk.freed.clear();
        self.empty.extend(self.chunks.vacate(stored.chunk).pages.take());
    }

    /// Gives up the chunks that have been empty since the last call.
    pub(super) fn take_surplus(&mut self) -> Vec<Pages> {
        let surplus = self.empty.drain(..self.unused.saturating_sub(KEPT_CHUNKS)).collect();
        self.unused = self.empty.len();
        surplus
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn payloads_stay_whole_and_the_storage_of_one_flood_serves_the_next() {
        let (source, mut storage) = (Pages::zeroed(2 * EAGER_MAX).unwrap(), Storage::new());
        let mut rng = fastrand::Rng::with_seed(0);
        let noise = Vec::from_iter((0..2 * EAGER_MAX).map(|_| rng.u8(..)));
        source.span().write(0, &noise);
        for len in [4096, 8192, 100, 3000] {
            let mut kept = Vec::new();
            while kept.len() * stored_len(len) < 4 << 20 {
                let starts = [(); 3].map(|()| rng.usize(..EAGER_MAX));
                kept.extend(starts.map(|at| (at, storage.keep(source.span().part(at, len)))));
                storage.free(kept.swap_remove(rng.usize(..kept.len())).1);
            }
            rng.shuffle(&mut kept);
            for (at, stored) in kept {
                let mut bytes = vec![0; len];
                storage.payload(stored).read(0, &mut bytes);
                assert!(bytes == noise[at..][..len], "{len} bytes from {at} have changed");
                storage.free(stored);
            }
            assert!((32..=34).contains(&storage.empty.len()), "{} chunks", storage.empty.len());
        }
        assert!(storage.take_surplus().is_empty() && !storage.take_surplus().is_empty());
        assert_eq!(storage.empty.len(), KEPT_CHUNKS);
    }
}
