//! Mapping unregistered buffers for one operation each, under a budget, where that pays.
//!
//! It only saves copies: whatever is not mapped is copied instead. A mapping takes
//! microseconds on the emulator, and can take a millisecond through VFIO.
//! So each is timed, and sizes for which they prove too slow are copied.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use tagwire_driver::Data;
use tagwire_hal::Device;
use tagwire_ring::wqe::DataSegment;

use crate::Stats;
use crate::backend::Nic;
use crate::buffer::{Body, Loan, Purpose, Registration};

/// Below this, mapping is slower than copying even on the emulator.
const SHORTEST: usize = 64 << 10;
const BUDGET: usize = 256 << 20;
/// What one side spends on a payload that goes through bounce buffers.
const COPIED_PER_MICROSECOND: usize = 4000;
/// After this many slow mappings in a row, only one buffer in [`RETRY_EVERY`] is mapped.
const TOLERATED: u32 = 3;
const RETRY_EVERY: u32 = 256;

/// Slow mappings in a row, and then the buffers that were copied since.
#[derive(Clone, Copy, Default)]
struct SlowMappings(u32);

impl SlowMappings {
    fn allow_another(&mut self) -> bool {
        if self.0 < TOLERATED {
            return true;
        }
        self.0 = TOLERATED + (self.0 - TOLERATED + 1) % RETRY_EVERY;
        self.0 == TOLERATED
    }

    /// It goes by the bytes `moved`: a roomy receive that gets a short message was mapped in vain.
    fn note(&mut self, moved: usize, took: Duration) {
        let copying = Duration::from_micros((moved / COPIED_PER_MICROSECOND) as u64);
        let is_slow = moved < SHORTEST || took > copying;
        self.0 = if is_slow { self.0 + u32::from(self.0 < TOLERATED) } else { 0 };
    }
}

pub(crate) struct Memory {
    nic: Arc<Nic>,
    /// Not if a forked child would lose a buffer's pages, which other allocations share.
    may_map: bool,
    pinned: usize,
    budget: usize,
    /// Buffers that the budget had no room for.
    held_back: u64,
    /// By purpose, and by the logarithm of the size.
    slow: Box<[[SlowMappings; usize::BITS as usize]; 3]>,
    mappings: u64,
    time: Duration,
    /// Where a vectored payload is gathered.
    scratch: Vec<u8>,
}

impl Memory {
    pub(crate) fn new(nic: &Arc<Nic>) -> Self {
        let (pinned, held_back, mappings, time, scratch) = Default::default();
        let slow = Box::new([[SlowMappings::default(); _]; _]);
        Self {
            nic: Arc::clone(nic),
            may_map: !nic.device().hides_pages_from_children(),
            pinned,
            budget: BUDGET,
            held_back,
            slow,
            mappings,
            time,
            scratch,
        }
    }

    pub(crate) fn stats(&self) -> Stats {
        let (mapping_microseconds, pinned_bytes) =
            (self.time.as_micros() as u64, self.pinned as u64);
        Stats { mappings: self.mappings, mapping_microseconds, pinned_bytes, ..Stats::default() }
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
        if header + part.len() <= Data::MAX_INLINE {
            return Body::Inline(loan.buffer.stretch(part, &mut self.scratch));
        }
        match self.registration(loan) {
            Some(place) => {
                Body::Registered(self.nic.segment(place.iova + part.start as u64, part.len()))
            }
            None => Body::Unregistered(loan.buffer.stretch(part, &mut self.scratch)),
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

    fn slow(&mut self, purpose: Purpose, len: usize) -> &mut SlowMappings {
        &mut self.slow[purpose as usize][len.max(1).ilog2() as usize]
    }

    /// Whether to map an unregistered buffer of `len` bytes, rather than to copy them.
    #[inline]
    pub(crate) fn pays(&mut self, purpose: Purpose, len: usize) -> bool {
        len >= SHORTEST && self.may_map && self.slow(purpose, len).allow_another()
    }

    /// Where the NIC finds a buffer, mapping it first if that pays for the `len` bytes to be moved.
    pub(crate) fn reach_if_it_pays(
        &mut self,
        loan: &mut Loan,
        purpose: Purpose,
        len: usize,
    ) -> Option<Registration> {
        let known = loan.registration(&self.nic);
        known.or_else(|| self.pays(purpose, len).then(|| self.reach(loan, purpose, len))?)
    }

    /// Where the NIC finds a buffer, mapping `len` bytes of it first if it can.
    pub(crate) fn reach(
        &mut self,
        loan: &mut Loan,
        purpose: Purpose,
        len: usize,
    ) -> Option<Registration> {
        let known = loan.registration(&self.nic);
        if known.is_some() || !self.may_map || loan.buffer.is_vectored() || !self.has_room(len) {
            return known;
        }
        match loan.pin(&self.nic, purpose, len) {
            Ok(()) => {
                self.pinned += len;
                self.budget = self.budget.max(self.pinned);
            }
            Err(error) => {
                tagwire_hal::debug!("copying a buffer instead of mapping it: {error}");
                // Stay well below the host's limit, which new connections need room under too.
                self.budget = (self.pinned + len) / 2;
            }
        }
        loan.registration(&self.nic)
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
        let start = self.nic.device().now();
        let Some((purpose, len, pinning)) = loan.unpin() else { return };
        let time = pinning + (self.nic.device().now() - start);
        self.pinned -= len;
        self.mappings += 1;
        self.time += time;
        self.slow(purpose, len).note(moved.min(len), time);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slow_mappings_become_rare_until_one_is_quick() {
        let mut slow = SlowMappings::default();
        let mut mapped = |buffers, microseconds| {
            let took = Duration::from_micros(microseconds);
            let map = |_: &u32| slow.allow_another().then(|| slow.note(1 << 20, took)).is_some();
            (0..buffers).filter(map).count() as u32
        };
        assert_eq!(mapped(1000, 10), 1000);
        assert_eq!(mapped(TOLERATED + 4 * RETRY_EVERY, 1000), TOLERATED + 4);
        assert_eq!(mapped(RETRY_EVERY + 1000, 10), 1001);
    }

    #[test]
    fn a_retry_is_one_buffer_even_if_many_are_posted_before_it_ends() {
        let mut slow = SlowMappings(TOLERATED);
        assert_eq!((0..2 * RETRY_EVERY).filter(|_| slow.allow_another()).count(), 2);
    }
}
