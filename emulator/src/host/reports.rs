//! Completion queues and event queues: how the NIC reports to the host.

use tagwire_hal::Access;
use tagwire_ring::codes::{completion, cq_error, doorbell};
use tagwire_ring::counter::EntryCounter;
use tagwire_ring::cqe::{Ownership, RawCqe};
use tagwire_ring::eqe::{self, Event};
use tagwire_ring::registers::{CqDoorbell, EqDoorbell};
use zerocopy::FromZeros;

use super::{Fault, Host, Memory, Ring};

/// The base-2 logarithm of a report's size. A wider entry ends with its report.
pub(crate) const LOG_REPORT: u32 = 6;
const REPORT: usize = 1 << LOG_REPORT;

/// What completion queues and event queues have in common.
#[derive(Debug)]
pub(crate) struct ReportRing {
    pub(crate) ring: Ring,
    entries: u32,
    log_stride: u32,
    pub(crate) uar: u32,
    pub(crate) produced: EntryCounter,
    pub(crate) consumed: EntryCounter,
    armed: bool,
    pub(crate) failed: bool,
}

impl ReportRing {
    pub(crate) fn new(ring: Ring, entries: u32, log_stride: u32, uar: u32) -> Self {
        let (produced, consumed) = Default::default();
        Self { ring, entries, log_stride, uar, produced, consumed, armed: false, failed: false }
    }

    #[inline]
    fn is_full(&self) -> bool {
        self.produced.since(self.consumed) >= self.entries
    }

    /// Writes an entry, whose lowest bit becomes the ownership bit.
    #[inline(always)]
    fn push(&mut self, memory: &Memory, mut entry: [u8; 64]) -> Result<(), Fault> {
        entry[63] |= u8::from(self.produced.owner(self.entries));
        self.ring
            .entry(memory, self.offset(self.produced), REPORT, Access::ReadWrite)?
            .publish(0, &entry);
        self.produced = self.produced.plus(1);
        Ok(())
    }

    #[inline(always)]
    pub(crate) fn offset(&self, position: EntryCounter) -> usize {
        ((position.index(self.entries) + 1) << self.log_stride) - REPORT
    }

    /// Fetches the host's position in a completion queue.
    fn catch_up(&mut self, memory: &Memory) {
        self.consumed =
            self.ring.record(memory, doorbell::CQ_SET_CI).map_or(self.consumed, EntryCounter::new);
    }

    /// Whether any completion from `position` on is an error, or was solicited.
    fn has_urgent(&self, memory: &Memory, position: EntryCounter) -> bool {
        (0..self.produced.since(position).min(self.entries)).any(|step| {
            let entry =
                self.ring.entry(memory, self.offset(position.plus(step)), REPORT, Access::Read);
            entry.is_ok_and(|entry| is_urgent(entry.load::<RawCqe>(0).ownership))
        })
    }
}

#[derive(Debug)]
pub(crate) struct Cq {
    pub(crate) reports: ReportRing,
    pub(crate) eqn: u32,
    /// The sequence number of the request that last fired.
    fired: Option<u8>,
    requested: CqDoorbell,
    ignores_overrun: bool,
}

impl Cq {
    pub(crate) fn new(reports: ReportRing, eqn: u32, ignores_overrun: bool) -> Self {
        Self { reports, eqn, fired: None, requested: CqDoorbell::new(), ignores_overrun }
    }
}

fn is_urgent(entry: Ownership) -> bool {
    entry.solicited() || matches!(entry.opcode(), completion::REQ_ERR | completion::RESP_ERR)
}

#[derive(Debug)]
pub(crate) struct Eq {
    pub(crate) reports: ReportRing,
    pub(crate) vector: u32,
    /// A bit for each type of event that it takes.
    pub(crate) subscribed: u64,
}

impl Host {
    #[inline(always)]
    pub(crate) fn complete(&mut self, cqn: u32, entry: RawCqe) {
        let Some(Cq { reports, ignores_overrun, .. }) =
            self.cqs.get_mut(cqn).filter(|cq| !cq.reports.failed)
        else {
            return;
        };
        // Like a card, it fetches the host's position only when the old one leaves no room.
        if reports.is_full() {
            reports.catch_up(&self.memory);
            if reports.is_full() && !*ignores_overrun {
                return self.fail_cq(cqn, cq_error::CQ_OVERRUN, &"it overran");
            }
        }
        match reports.push(&self.memory, zerocopy::transmute!(entry)) {
            Ok(()) if reports.armed => self.fire(cqn, is_urgent(entry.ownership)),
            Ok(()) => {}
            Err(fault) => self.fail_cq(cqn, cq_error::CQ_ACCESS_VIOLATION_ERROR, &fault),
        }
    }

    #[cold]
    fn fail_cq(&mut self, cqn: u32, syndrome: u8, why: &dyn std::fmt::Display) {
        self.breach(format_args!("completion queue {cqn:#x} failed: {why}"));
        if let Some(cq) = self.cqs.get_mut(cqn) {
            cq.reports.failed = true;
        }
        self.raise(Event::CqError { cqn, syndrome });
    }

    #[cold]
    fn fire(&mut self, cqn: u32, urgent: bool) {
        let cq = self.cqs.get_mut(cqn).filter(|cq| urgent || !cq.requested.solicited_only());
        let Some(cq) = cq else { return };
        cq.reports.armed = false;
        cq.fired = Some(cq.requested.sequence());
        let eqn = cq.eqn;
        self.push_event(eqn, Event::Completion(cqn));
    }

    pub(crate) fn ring_cq(&mut self, uar: u32, value: u64) {
        let request = CqDoorbell::from_bits(value);
        let cqn = request.cqn();
        let Some(cq) = self.cqs.get_mut(cqn).filter(|cq| cq.reports.uar == uar) else {
            return self.breach(format_args!("UAR {uar} has no completion queue {cqn:#x} to arm"));
        };
        // Over a bus, a doorbell can arrive when the record already holds the next request.
        let position = EntryCounter::new(request.consumed());
        let recorded =
            cq.reports.ring.record(&self.memory, doorbell::CQ_ARM_DB).is_ok_and(|word| {
                let record = CqDoorbell::from_bits(u64::from(word) << 32);
                record.sequence().wrapping_sub(request.sequence()) % 4 <= 1
                    && EntryCounter::new(record.consumed()).since(position) < 1 << 23
            });
        if !recorded {
            return self
                .breach(format_args!("completion queue {cqn:#x} was armed ahead of its record"));
        }
        if cq.fired == Some(request.sequence()) {
            return;
        }
        // A request for any completion outranks one for solicited ones.
        let widened = cq.reports.armed && !cq.requested.solicited_only();
        cq.requested = request.with_solicited_only(request.solicited_only() && !widened);
        cq.reports.armed = true;
        if cq.reports.produced != position {
            let urgent = request.solicited_only() && cq.reports.has_urgent(&self.memory, position);
            self.fire(cqn, urgent);
        }
    }

    /// Ends a queue's ring with a marker, and goes on in `new`. Says whether there was room.
    pub(crate) fn resize_cq(&mut self, cqn: u32, new: ReportRing) -> bool {
        let Some(Cq { reports, .. }) = self.cqs.get_mut(cqn) else { return false };
        reports.catch_up(&self.memory);
        let mut marker = RawCqe::new_zeroed();
        marker.ownership.set_opcode(completion::RESIZE_CQ);
        let fits = reports.produced.since(reports.consumed) < reports.entries.min(new.entries);
        if !fits || reports.push(&self.memory, zerocopy::transmute!(marker)).is_err() {
            return false;
        }
        reports.ring.move_to(new.ring);
        (reports.entries, reports.log_stride) = (new.entries, new.log_stride);
        true
    }

    /// The event queue that takes events of this type.
    pub(crate) fn subscriber(&self, kind: u8) -> Option<u32> {
        self.eqs.iter().find(|(_, eq)| eq.subscribed >> kind & 1 != 0).map(|(eqn, _)| eqn)
    }

    /// Reports `event` on the queue that subscribes to it, and says whether one does.
    pub(crate) fn raise(&mut self, event: Event) -> bool {
        self.subscriber(event.kind()).inspect(|&eqn| self.push_event(eqn, event)).is_some()
    }

    fn push_event(&mut self, eqn: u32, event: Event) {
        let Some(eq) = self.eqs.get_mut(eqn).filter(|eq| !eq.reports.failed) else { return };
        let entry: [u8; eqe::BYTES] = event.encode(false);
        if eq.reports.is_full() || eq.reports.push(&self.memory, entry).is_err() {
            eq.reports.failed = true;
            self.firmware_hung = true;
            return self.breach(format_args!("event queue {eqn} overran, or is not mapped"));
        }
        if std::mem::take(&mut eq.reports.armed) {
            self.interrupts |= 1 << eq.vector;
        }
    }

    pub(crate) fn ring_eq(&mut self, uar: u32, request: EqDoorbell, arm: bool) {
        let eqn = request.eqn().into();
        let Some(eq) = self.eqs.get_mut(eqn).filter(|eq| eq.reports.uar == uar) else {
            return self.breach(format_args!("UAR {uar} has no event queue {eqn}"));
        };
        eq.reports.consumed = EntryCounter::new(request.consumed());
        if arm {
            eq.reports.armed = eq.reports.consumed == eq.reports.produced;
            self.interrupts |= u64::from(!eq.reports.armed) << eq.vector;
        }
    }
}
