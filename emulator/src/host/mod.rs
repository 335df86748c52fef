//! The NIC's side of the PCI bus: host memory, completions, events and interrupts.

mod queues;
mod vport;

use std::fmt;

use tagwire_ring::codes::cq_error;
use tagwire_ring::cqe::{Cqe, Outcome, RawCqe};
use tagwire_ring::eqe::Event;
use tagwire_ring::registers::{CqDoorbell, EqDoorbell};
use tagwire_ring::wqe::Heading;

use self::queues::CqError;
pub(crate) use self::queues::{Cq, EntryRing, Eq, LOG_ENTRY};
pub(crate) use self::vport::{FrameQueue, Gid, LOG_MAX_FRAME_QUEUES, ROCE_GIDS, Vport};
use crate::table::Table;
use crate::translation::{Iommu, Translation};

/// MSI-X vectors.
pub(crate) const VECTORS: u32 = 64;

pub(crate) type Cqs = Table<Cq, 0x40>;
pub(crate) type Eqs = Table<Eq, 4>;

/// All that the NIC can do to its host, and the count of what the host's driver did wrong.
#[derive(Debug, Default)]
pub(crate) struct Host {
    translation: Translation,
    cqs: Cqs,
    eqs: Eqs,
    vport: Vport,
    /// A bit for each vector that has fired and is yet to be delivered.
    interrupts: u64,
    /// Set when an event queue has failed, which firmware does not survive.
    has_lost_events: bool,
    /// Set when a fault has killed the NIC, which then notices nothing.
    is_dead: bool,
    breaches: u64,
    completions: u64,
}

impl Host {
    #[inline]
    pub(crate) fn translation(&self) -> &Translation {
        &self.translation
    }

    pub(crate) fn translation_mut(&mut self) -> &mut Translation {
        &mut self.translation
    }

    #[inline]
    pub(crate) fn iommu(&self) -> &Iommu {
        self.translation.iommu()
    }

    pub(crate) fn cqs(&self) -> &Cqs {
        &self.cqs
    }

    pub(crate) fn cqs_mut(&mut self) -> &mut Cqs {
        &mut self.cqs
    }

    pub(crate) fn eqs(&self) -> &Eqs {
        &self.eqs
    }

    pub(crate) fn eqs_mut(&mut self) -> &mut Eqs {
        &mut self.eqs
    }

    pub(crate) fn vport(&self) -> &Vport {
        &self.vport
    }

    pub(crate) fn vport_mut(&mut self) -> &mut Vport {
        &mut self.vport
    }

    /// Takes a send doorbell that is for no queue pair. If it is for a queue of plain Ethernet
    /// frames, one completion says that all of them have gone, and none does.
    #[cold]
    pub(crate) fn discard_frames(&mut self, uar: u32, last: Heading) {
        let qpn = last.qpn();
        match self.vport.frame_queues.get(qpn).filter(|queue| queue.uar == uar) {
            Some(queue) => {
                let outcome = Outcome::Sent { counter: last.counter(), opcode: last.opcode() };
                self.complete(queue.cqn, Cqe { qpn, outcome }.encode());
            }
            None => self.breach(format_args!("UAR {uar} has no queue pair {qpn:#x}")),
        }
    }

    /// Writes a completion, and raises the event that its queue is armed for.
    #[inline(always)]
    pub(crate) fn complete(&mut self, cqn: u32, entry: RawCqe) {
        let Some(cq) = self.cqs.get_mut(cqn) else { return };
        self.completions += 1;
        match cq.push(self.translation.iommu(), entry) {
            Ok(false) => {}
            Ok(true) => self.notify(cqn),
            Err(error) => self.lose_completion(cqn, error),
        }
    }

    #[cold]
    fn notify(&mut self, cqn: u32) {
        if let Some(cq) = self.cqs.get(cqn) {
            self.push_event(cq.eqn(), Event::Completion(cqn));
        }
    }

    #[cold]
    fn lose_completion(&mut self, cqn: u32, error: CqError) {
        self.breach(format_args!("completion queue {cqn:#x} failed: {error}"));
        match error {
            CqError::Overrun => self.fail_cq(cqn, cq_error::CQ_OVERRUN),
            CqError::Access(_) => self.fail_cq(cqn, cq_error::CQ_ACCESS_VIOLATION_ERROR),
        }
    }

    pub(crate) fn fail_cq(&mut self, cqn: u32, syndrome: u8) {
        self.cqs.get_mut(cqn).into_iter().for_each(Cq::fail);
        self.raise(Event::CqError { cqn, syndrome });
    }

    /// Has a completion queue go on in another ring, and says whether its completions fit there.
    pub(crate) fn resize_cq(&mut self, cqn: u32, new: EntryRing) -> bool {
        self.cqs.get_mut(cqn).is_some_and(|cq| cq.resize(self.translation.iommu(), new))
    }

    /// Takes a completion queue's doorbell.
    pub(crate) fn arm_cq(&mut self, uar: u32, request: CqDoorbell) {
        let (cqn, iommu) = (request.cqn(), self.translation.iommu());
        let Some(cq) = self.cqs.get_mut(cqn).filter(|cq| cq.ring().uar() == uar) else {
            return self.breach(format_args!("UAR {uar} has no completion queue {cqn:#x} to arm"));
        };
        if !cq.has_recorded(iommu, request) {
            self.breach(format_args!("completion queue {cqn:#x} was armed ahead of its record"));
        } else if cq.arm(iommu, request) {
            self.notify(cqn);
        }
    }

    /// Takes an event queue's doorbell.
    pub(crate) fn update_eq(&mut self, uar: u32, request: EqDoorbell, arm: bool) {
        let eqn = request.eqn().into();
        match self.eqs.get_mut(eqn).filter(|eq| eq.ring().uar() == uar) {
            Some(eq) => self.interrupts |= eq.update(request.consumed(), arm),
            None => self.breach(format_args!("UAR {uar} has no event queue {eqn}")),
        }
    }

    /// The event queue that takes events of this type.
    pub(crate) fn subscriber(&self, kind: u8) -> Option<u32> {
        self.eqs.iter().find(|(_, eq)| eq.takes(kind)).map(|(eqn, _)| eqn)
    }

    /// Reports `event` on the queue that subscribes to it, and says whether one does.
    pub(crate) fn raise(&mut self, event: Event) -> bool {
        self.subscriber(event.kind()).inspect(|&eqn| self.push_event(eqn, event)).is_some()
    }

    fn push_event(&mut self, eqn: u32, event: Event) {
        let Some(eq) = self.eqs.get_mut(eqn) else { return };
        match eq.push(self.translation.iommu(), event) {
            Some(fired) => self.interrupts |= fired,
            None => {
                self.has_lost_events = true;
                self.breach(format_args!("event queue {eqn} overran, or is not mapped"));
            }
        }
    }

    #[inline]
    pub(crate) fn has_interrupts(&self) -> bool {
        self.interrupts != 0
    }

    /// A bit for each vector that has fired since the last call.
    pub(crate) fn take_interrupts(&mut self) -> u64 {
        std::mem::take(&mut self.interrupts)
    }

    /// Records something that the driver should not have done.
    #[cold]
    pub(crate) fn breach(&mut self, what: fmt::Arguments<'_>) {
        if !self.is_dead {
            self.breaches += 1;
            tagwire_hal::warn!("the driver broke a rule: {what}");
        }
    }

    /// Records a request that a card might grant, but that this model cannot.
    pub(crate) fn lack(&mut self, what: fmt::Arguments<'_>) {
        self.breaches += 1;
        tagwire_hal::warn!("not emulated: {what}");
    }

    pub(crate) fn completions(&self) -> u64 {
        self.completions
    }

    pub(crate) fn breaches(&self) -> u64 {
        self.breaches
    }

    /// Whether firmware can no longer reach its host, which stops the health counter.
    pub(crate) fn is_cut_off(&self) -> bool {
        self.has_lost_events || self.is_dead
    }

    /// Notices no mistake from now until the next reset.
    pub(crate) fn set_dead(&mut self) {
        self.is_dead = true;
    }

    /// Forgets all that a function-level reset does.
    pub(crate) fn reset(&mut self) {
        self.translation.reset();
        let translation = std::mem::take(&mut self.translation);
        let Self { breaches, completions, .. } = *self;
        *self = Self { translation, breaches, completions, ..Self::default() };
    }
}
