//! Completion queues and event queues: how the NIC reports to the host.

use tagwire_hal::Access;
use tagwire_ring::codes::{cq_error, doorbell};
use tagwire_ring::counter::EntryCounter;
use tagwire_ring::cqe::RawCqe;
use tagwire_ring::eqe::{self, Event};
use tagwire_ring::registers::{CqDoorbell, EqDoorbell};

use super::{Fault, Host, Memory, Ring};

/// What completion queues and event queues have in common.
#[derive(Debug)]
pub(crate) struct ReportRing {
    ring: Ring,
    entries: u32,
    pub(crate) uar: u32,
    produced: EntryCounter,
    consumed: EntryCounter,
    armed: bool,
    failed: bool,
}

impl ReportRing {
    pub(crate) fn new(ring: Ring, entries: u32, uar: u32) -> Self {
        let (produced, consumed) = Default::default();
        Self { ring, entries, uar, produced, consumed, armed: false, failed: false }
    }

    #[inline]
    fn is_full(&self) -> bool {
        self.produced.since(self.consumed) >= self.entries
    }

    /// Writes an entry, whose lowest bit becomes the ownership bit.
    #[inline(always)]
    fn push(&mut self, memory: &Memory, mut entry: [u8; 64]) -> Result<(), Fault> {
        entry[63] |= u8::from(self.produced.owner(self.entries));
        let offset = self.produced.index(self.entries) * entry.len();
        self.ring.entry(memory, offset, entry.len(), Access::ReadWrite)?.publish(0, &entry);
        self.produced = self.produced.plus(1);
        Ok(())
    }
}

#[derive(Debug)]
pub(crate) struct Cq {
    pub(crate) reports: ReportRing,
    pub(crate) eqn: u32,
    /// The sequence number of the request that last fired.
    pub(crate) fired: Option<u8>,
    pub(crate) requested: u8,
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
        let Some(Cq { reports, .. }) = self.cqs.get_mut(cqn).filter(|cq| !cq.reports.failed) else {
            return;
        };
        // Like a card, it fetches the host's position only when the old one leaves no room.
        if reports.is_full() {
            let consumed = reports.ring.record(&self.memory, doorbell::CQ_SET_CI);
            reports.consumed = consumed.map_or(reports.consumed, EntryCounter::new);
            if reports.is_full() {
                return self.fail_cq(cqn, cq_error::CQ_OVERRUN, &"it overran");
            }
        }
        match reports.push(&self.memory, zerocopy::transmute!(entry)) {
            Ok(()) if reports.armed => self.fire(cqn),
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
    fn fire(&mut self, cqn: u32) {
        let Some(cq) = self.cqs.get_mut(cqn) else { return };
        cq.reports.armed = false;
        cq.fired = Some(cq.requested);
        let eqn = cq.eqn;
        self.push_event(eqn, Event::Completion(cqn));
    }

    pub(crate) fn ring_cq(&mut self, uar: u32, value: u64) {
        let (request, in_record) = (CqDoorbell::from_bits(value), (value >> 32) as u32);
        let cqn = request.cqn();
        let Some(cq) = self.cqs.get_mut(cqn).filter(|cq| cq.reports.uar == uar) else {
            return self.breach(format_args!("UAR {uar} has no completion queue {cqn:#x} to arm"));
        };
        if cq.reports.ring.record(&self.memory, doorbell::CQ_ARM_DB) != Ok(in_record) {
            return self
                .breach(format_args!("completion queue {cqn:#x} was armed ahead of its record"));
        }
        if cq.fired == Some(request.sequence()) {
            return;
        }
        cq.requested = request.sequence();
        cq.reports.armed = true;
        if cq.reports.produced != EntryCounter::new(request.consumed()) {
            self.fire(cqn);
        }
    }

    /// Reports `event` on the queue that subscribes to it, and says whether one does.
    pub(crate) fn raise(&mut self, event: Event) -> bool {
        let subscriber = self.eqs.iter().find(|(_, eq)| eq.subscribed >> event.kind() & 1 != 0);
        subscriber.map(|(eqn, _)| eqn).inspect(|&eqn| self.push_event(eqn, event)).is_some()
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
