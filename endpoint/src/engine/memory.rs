//! Mapping unregistered buffers for their operations, under a budget, where that pays.
//!
//! It only saves copies: whatever is not mapped is copied instead. Most mappings come from the
//! device's cache. The others serve one operation, which can take a millisecond through VFIO.
//! So each of those is timed, and sizes for which they prove too slow are copied.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use tagwire_driver::Data;
use tagwire_hal::Device;
use tagwire_ring::wqe::DataSegment;

use crate::backend::Nic;
use crate::buffer::{
    Backoff, Body, Loan, MappingCache, Purpose, RETRY_EVERY, Registration, Unpinned,
};
use crate::{Buffer, Stats};

/// Below this, copying is quicker than a rendezvous, even with a mapping from the cache.
const SHORTEST: usize = 64 << 10;
const BUDGET: usize = 256 << 20;
/// What one side spends on a payload that goes through bounce buffers.
const COPIED_PER_MICROSECOND: usize = 4000;

pub(crate) struct Memory {
    nic: Arc<Nic>,
    cache: Option<Arc<MappingCache>>,
    /// Not if a forked child would lose a buffer's pages, which other allocations share.
    may_map: bool,
    pinned: usize,
    budget: usize,
    /// Buffers that the budget had no room for.
    held_back: u64,
    /// One for each purpose.
    backoffs: Box<[Backoff; 3]>,
    mappings: u64,
    hits: u64,
    time: Duration,
    /// Where a vectored payload is gathered.
    scratch: Vec<u8>,
}

impl Memory {
    pub(crate) fn new(nic: &Arc<Nic>, cache: Option<Arc<MappingCache>>) -> Self {
        let (pinned, held_back, backoffs, mappings, hits, time, scratch) = Default::default();
        Self {
            nic: Arc::clone(nic),
            cache,
            may_map: !nic.device().hides_pages_from_children(),
            pinned,
            budget: BUDGET,
            held_back,
            backoffs,
            mappings,
            hits,
            time,
            scratch,
        }
    }

    pub(crate) fn stats(&self) -> Stats {
        Stats {
            mappings: self.mappings,
            mapping_hits: self.hits,
            mapping_microseconds: self.time.as_micros() as u64,
            pinned_bytes: self.pinned as u64,
            ..Stats::default()
        }
    }

    /// Where the NIC finds a buffer, if it is registered or mapped already.
    #[inline]
    pub(crate) fn registration(&self, loan: &Loan) -> Option<Registration> {
        loan.registration(&self.nic)
    }

    /// The cheapest way to send `part` of a buffer after `header` bytes.
    #[inline(always)]
    pub(crate) fn gather<'a>(
        &'a mut self,
        loan: &'a Loan,
        part: Range<usize>,
        header: usize,
    ) -> Body<'a> {
        let is_short = header + part.len() <= Data::MAX_INLINE;
        match if is_short { None } else { self.registration(loan) } {
            Some(place) => Body::Registered(self.segment(place, part.start, part.len())),
            None => self.copy_of(&loan.buffer, part, header),
        }
    }

    /// The same, for a request after which the NIC has no need of the buffer.
    #[inline(always)]
    pub(crate) fn copy_of<'a>(
        &'a mut self,
        buffer: &'a Buffer,
        part: Range<usize>,
        header: usize,
    ) -> Body<'a> {
        let bytes = buffer.stretch(part, &mut self.scratch);
        if header + bytes.len() <= Data::MAX_INLINE {
            Body::Inline(bytes)
        } else {
            Body::Unregistered(bytes)
        }
    }

    /// Names `len` bytes from `offset` in a registered buffer, for a work request.
    pub(crate) fn segment(&self, place: Registration, offset: usize, len: usize) -> DataSegment {
        self.nic.segment(place.iova + offset as u64, len)
    }

    /// The most that one work request can move.
    pub(crate) fn max_message(&self) -> usize {
        self.nic.capabilities().max_message as usize
    }

    /// Whether an unregistered receive of `len` bytes is worth mapping before it has a message.
    #[inline]
    pub(crate) fn pays_to_list(&mut self, len: usize) -> bool {
        len >= SHORTEST && self.may_map && self.backoffs[Purpose::Listing as usize].allows(len)
    }

    /// Where the NIC finds a buffer, mapping it first if that pays for the `len` bytes to be moved.
    pub(crate) fn reach_if_it_pays(
        &mut self,
        loan: &mut Loan,
        purpose: Purpose,
        len: usize,
    ) -> Option<Registration> {
        if len < SHORTEST {
            return self.registration(loan);
        }
        self.reach_unless(loan, (purpose, len), |backoff| !backoff.allows(len))
    }

    /// Where the NIC finds a buffer, mapping `len` bytes of it first if it can.
    pub(crate) fn reach(
        &mut self,
        loan: &mut Loan,
        purpose: Purpose,
        len: usize,
    ) -> Option<Registration> {
        self.reach_unless(loan, (purpose, len), |_| false)
    }

    /// If the cache will not keep the mapping, `is_too_dear` says whether to do without.
    fn reach_unless(
        &mut self,
        loan: &mut Loan,
        (purpose, len): (Purpose, usize),
        is_too_dear: impl FnOnce(&mut Backoff) -> bool,
    ) -> Option<Registration> {
        let known = self.registration(loan);
        if known.is_some() || !self.may_map || loan.buffer.is_vectored() || !self.has_room(len) {
            return known;
        }
        if !self.cache.as_ref().is_some_and(|cache| loan.pin_from(cache, purpose, len)) {
            if is_too_dear(&mut self.backoffs[purpose as usize]) {
                return None;
            }
            if let Err(error) = loan.pin(&self.nic, purpose, len) {
                tagwire_hal::debug!("copying a buffer instead of mapping it: {error}");
                // Stay well below the host's limit, which new connections need room under too.
                self.budget = (self.pinned + len) / 2;
                return None;
            }
        }
        self.pinned += len;
        self.budget = self.budget.max(self.pinned);
        self.registration(loan)
    }

    fn has_room(&mut self, len: usize) -> bool {
        if self.pinned + len <= self.budget {
            return true;
        }
        // What made the host refuse may have passed.
        self.held_back += 1;
        self.held_back.is_multiple_of(RETRY_EVERY.into()) && self.pinned + len <= BUDGET
    }

    /// Ends any mapping, which has served for `moved` bytes at most.
    #[inline]
    pub(crate) fn release(&mut self, loan: &mut Loan, moved: usize) {
        if loan.is_pinned() {
            self.unpin(loan, moved);
        }
    }

    #[inline(never)]
    fn unpin(&mut self, loan: &mut Loan, moved: usize) {
        let unpinned = loan.unpin(|| self.nic.device().now());
        let Some(Unpinned { purpose, len, is_cached, took }) = unpinned else { return };
        self.pinned -= len;
        *(if took.is_some() { &mut self.mappings } else { &mut self.hits }) += 1;
        self.time += took.unwrap_or_default();
        // It goes by the bytes moved: a roomy receive that gets a short message was listed in vain.
        let moved = moved.min(len);
        let copying = Duration::from_micros((moved / COPIED_PER_MICROSECOND) as u64);
        let has_paid = moved >= SHORTEST && (is_cached || took <= Some(copying));
        // The others' backoffs are only for the buffers that the cache does not keep.
        if !is_cached || purpose == Purpose::Listing {
            self.backoffs[purpose as usize].note(len, has_paid);
        }
    }
}
