//! One completion queue or event queue.

use tagwire_hal::{Access, Span};
use tagwire_ring::codes::{completion, doorbell};
use tagwire_ring::counter::EntryCounter;
use tagwire_ring::cqe::{Ownership, RawCqe};
use tagwire_ring::eqe::Event;
use tagwire_ring::registers::CqDoorbell;
use zerocopy::FromZeros;

use crate::translation::{AccessError, Iommu, Ring};

/// The base-2 logarithm of the size of a CQE or an EQE. A wider entry ends with those bytes.
pub(crate) const LOG_ENTRY: u32 = 6;
const ENTRY: usize = 1 << LOG_ENTRY;

/// What completion queues and event queues have in common: a ring that the NIC fills.
#[derive(Debug)]
pub(crate) struct EntryRing {
    ring: Ring,
    entries: u32,
    log_stride: u32,
    uar: u32,
    produced: EntryCounter,
    consumed: EntryCounter,
    armed: bool,
    failed: bool,
}

impl EntryRing {
    pub(crate) fn new(ring: Ring, entries: u32, log_stride: u32, uar: u32, origin: u32) -> Self {
        let [produced, consumed] = [EntryCounter::new(origin); 2];
        Self { ring, entries, log_stride, uar, produced, consumed, armed: false, failed: false }
    }

    pub(crate) fn uar(&self) -> u32 {
        self.uar
    }

    pub(crate) fn produced(&self) -> EntryCounter {
        self.produced
    }

    #[inline(always)]
    pub(crate) fn entry<'a>(
        &self,
        iommu: &'a Iommu,
        position: EntryCounter,
        access: Access,
    ) -> Result<Span<'a>, AccessError> {
        let offset = ((position.index(self.entries) + 1) << self.log_stride) - ENTRY;
        self.ring.entry(iommu, offset, ENTRY, access)
    }

    #[inline]
    fn is_full(&self) -> bool {
        self.produced.since(self.consumed) >= self.entries
    }

    /// Writes an entry, whose lowest bit becomes the ownership bit.
    #[inline(always)]
    fn push(&mut self, iommu: &Iommu, mut entry: [u8; ENTRY]) -> Result<(), AccessError> {
        entry[ENTRY - 1] |= u8::from(self.produced.owner(self.entries));
        self.entry(iommu, self.produced, Access::ReadWrite)?.publish(0, &entry);
        self.produced = self.produced.plus(1);
        Ok(())
    }
}

/// Why a completion could not be written.
#[derive(Clone, Copy, Debug, thiserror::Error)]
pub(super) enum CqError {
    #[error("it overran")]
    Overrun,
    #[error(transparent)]
    Access(#[from] AccessError),
}

/// A completion queue.
#[derive(Debug)]
pub(crate) struct Cq {
    ring: EntryRing,
    eqn: u32,
    /// The sequence number of the arming that last fired.
    fired: Option<u8>,
    requested: CqDoorbell,
    ignores_overrun: bool,
}

impl Cq {
    pub(crate) fn new(ring: EntryRing, eqn: u32, ignores_overrun: bool) -> Self {
        Self { ring, eqn, fired: None, requested: CqDoorbell::new(), ignores_overrun }
    }

    pub(crate) fn ring(&self) -> &EntryRing {
        &self.ring
    }

    pub(crate) fn eqn(&self) -> u32 {
        self.eqn
    }

    /// From now on it drops every completion.
    pub(super) fn fail(&mut self) {
        self.ring.failed = true;
    }

    /// Writes a completion, and says whether that calls for a completion event.
    #[inline(always)]
    pub(super) fn push(&mut self, iommu: &Iommu, entry: RawCqe) -> Result<bool, CqError> {
        if self.ring.failed {
            return Ok(false);
        }
        // Like a card, it fetches the host's position only when the old one leaves no room.
        if self.ring.is_full() {
            self.fetch_position(iommu);
            if self.ring.is_full() && !self.ignores_overrun {
                return Err(CqError::Overrun);
            }
        }
        self.ring.push(iommu, zerocopy::transmute!(entry))?;
        Ok(self.ring.armed && self.fire(is_urgent(entry.ownership)))
    }

    #[cold]
    fn fetch_position(&mut self, iommu: &Iommu) {
        if let Ok(position) = self.ring.ring.record(iommu, doorbell::CQ_SET_CI) {
            self.ring.consumed = EntryCounter::new(position);
        }
    }

    /// Disarms the queue if such a completion is what it was armed for, and says whether it was.
    #[cold]
    fn fire(&mut self, urgent: bool) -> bool {
        let fires = urgent || !self.requested.solicited_only();
        if fires {
            (self.ring.armed, self.fired) = (false, Some(self.requested.sequence()));
        }
        fires
    }

    /// Whether the doorbell record agrees with `request`. Over a bus, a doorbell can arrive when
    /// the record already holds the next request.
    pub(super) fn has_recorded(&self, iommu: &Iommu, request: CqDoorbell) -> bool {
        self.ring.ring.record(iommu, doorbell::CQ_ARM_DB).is_ok_and(|word| {
            let record = CqDoorbell::from_bits(u64::from(word) << 32);
            let [recorded, rung] = [record, request].map(|it| EntryCounter::new(it.consumed()));
            record.sequence().wrapping_sub(request.sequence()) % 4 <= 1
                && recorded.since(rung) < 1 << 23
        })
    }

    /// Arms the queue, and says whether it already has a completion that calls for an event.
    pub(super) fn arm(&mut self, iommu: &Iommu, request: CqDoorbell) -> bool {
        if self.fired == Some(request.sequence()) {
            return false;
        }
        // A request for any completion outranks one for solicited ones.
        let widened = self.ring.armed && !self.requested.solicited_only();
        self.requested = request.with_solicited_only(request.solicited_only() && !widened);
        self.ring.armed = true;
        let position = EntryCounter::new(request.consumed());
        let unseen = self.ring.produced.since(position).min(self.ring.entries);
        let urgent = request.solicited_only()
            && (0..unseen).any(|step| {
                let entry = self.ring.entry(iommu, position.plus(step), Access::Read);
                entry.is_ok_and(|entry| is_urgent(entry.load::<RawCqe>(0).ownership))
            });
        unseen > 0 && self.fire(urgent)
    }

    /// Ends the ring with a marker, and goes on in `new`. Says whether there was room.
    pub(super) fn resize(&mut self, iommu: &Iommu, new: EntryRing) -> bool {
        self.fetch_position(iommu);
        let (ring, mut marker) = (&mut self.ring, RawCqe::new_zeroed());
        marker.ownership.set_opcode(completion::RESIZE_CQ);
        let fits = ring.produced.since(ring.consumed) < ring.entries.min(new.entries);
        if !fits || ring.push(iommu, zerocopy::transmute!(marker)).is_err() {
            return false;
        }
        ring.ring.move_to(new.ring);
        (ring.entries, ring.log_stride) = (new.entries, new.log_stride);
        true
    }
}

/// Whether a completion is an error, or was solicited.
fn is_urgent(entry: Ownership) -> bool {
    entry.solicited() || matches!(entry.opcode(), completion::REQ_ERR | completion::RESP_ERR)
}

/// An event queue.
#[derive(Debug)]
pub(crate) struct Eq {
    ring: EntryRing,
    vector: u32,
    /// A bit for each type of event that it takes.
    subscribed: u64,
}

impl Eq {
    pub(crate) fn new(ring: EntryRing, vector: u32, subscribed: u64) -> Self {
        Self { ring, vector, subscribed }
    }

    pub(crate) fn ring(&self) -> &EntryRing {
        &self.ring
    }

    pub(super) fn takes(&self, kind: u8) -> bool {
        self.subscribed >> kind & 1 != 0
    }

    /// Writes an event. Gives the bit of the MSI-X vector if that fires, or else zero. Gives
    /// nothing if the queue fails.
    pub(super) fn push(&mut self, iommu: &Iommu, event: Event) -> Option<u64> {
        if self.ring.failed {
            return Some(0);
        }
        self.ring.failed =
            self.ring.is_full() || self.ring.push(iommu, event.encode(false)).is_err();
        (!self.ring.failed).then(|| u64::from(std::mem::take(&mut self.ring.armed)) << self.vector)
    }

    /// Takes the host's position. Gives the bit of the vector if that fires, or else zero.
    pub(super) fn update(&mut self, consumed: u32, arm: bool) -> u64 {
        self.ring.consumed = EntryCounter::new(consumed);
        if arm {
            self.ring.armed = self.ring.consumed == self.ring.produced;
        }
        u64::from(arm && !self.ring.armed) << self.vector
    }
}
