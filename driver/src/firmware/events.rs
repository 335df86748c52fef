//! The function's one event queue.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use tagwire_hal::{Device, DmaBuffer};
use tagwire_ring::PAGE;
use tagwire_ring::codes::{cq_error, doorbell, event, opcode};
use tagwire_ring::counter::EntryCounter;
use tagwire_ring::eqe::{self, Event};
use tagwire_ring::ifc::{create_eq_in, eqc};
use tagwire_ring::registers::{EQ_UPDATE, EqDoorbell};

use super::{Command, Firmware};
use crate::Error;
use crate::object::Kind;

/// A completion queue has one event outstanding at most, and a failed
/// connection four. Those are served within a tick of the helper thread.
const ENTRIES: u32 = 2048;
/// The NIC must hear of our progress before we have used its 128 spare entries.
const REPORT_EVERY: u32 = 64;
const SUBSCRIBED: [u8; 8] = [
    event::CQ_ERROR,
    event::WQ_CATAS_ERROR,
    event::PORT_CHANGE,
    event::PAGE_REQUEST,
    event::WQ_INVAL_REQ_ERROR,
    event::WQ_ACCESS_ERROR,
    event::SRQ_CATAS_ERROR,
    event::SRQ_LAST_WQE,
];

pub(super) struct EventQueue<D: Device> {
    ring: DmaBuffer<D>,
    number: u8,
    uar: usize,
    consumed: EntryCounter,
}

/// What events have said about other objects, until their owners ask.
#[derive(Default)]
pub(crate) struct Notices {
    /// How often each completion queue has fired.
    pub(crate) completion_events: HashMap<u32, Arc<AtomicU32>>,
    /// Queue pairs on shared queues, until they have taken their last buffer.
    pub(crate) drawing_buffers: HashSet<u32>,
}

impl<D: Device> Firmware<D> {
    /// Creates the queue on vector 0, and gives its number.
    pub(super) fn create_event_queue(&mut self, uar: u32, has_xrqs: bool) -> Result<u32, Error> {
        let len = ENTRIES as usize * eqe::BYTES;
        let ring = DmaBuffer::new(&self.device, len)?;
        let consumed = EntryCounter::new(self.device.counter_origin());
        for position in (0..ENTRIES).map(|step| consumed.plus(step)) {
            let empty = Event::Completion(0).encode(!position.owner(ENTRIES));
            ring.span().store(position.index(ENTRIES) * eqe::BYTES, &empty);
        }
        let mask = SUBSCRIBED
            .iter()
            .fold(u64::from(has_xrqs) << event::XRQ_ERROR, |mask, kind| mask | 1 << kind);
        let command = Command::new(opcode::CREATE_EQ, create_eq_in::BYTES)
            .with(eqc::LOG_EQ_SIZE.within(create_eq_in::EQ_CONTEXT_ENTRY), ENTRIES.ilog2())
            .with(eqc::UAR_PAGE.within(create_eq_in::EQ_CONTEXT_ENTRY), uar)
            .with_bytes(create_eq_in::EVENT_BITMASK, &mask.to_be_bytes())
            .with_ring(create_eq_in::PAS, &ring, len);
        let number = self.create_for_life(&Kind::EQ, command)?;
        self.events =
            Some(EventQueue { ring, number: number as u8, uar: uar as usize * PAGE, consumed });
        self.report_progress(doorbell::EQ_DOORBEL_OFFSET);
        Ok(number)
    }

    /// Handles the events that are waiting, and arms the queue again.
    pub(super) fn serve_events(&mut self) -> Result<(), Error> {
        let mut served = 0;
        while served < ENTRIES
            && let Some(bytes) = self.events.as_mut().and_then(EventQueue::take)
        {
            served += 1;
            if served % REPORT_EVERY == 0 {
                self.report_progress(EQ_UPDATE);
            }
            match Event::parse(&bytes) {
                Ok(event) => self.handle(event)?,
                Err(error) => log::warn!("ignoring an event: {error}"),
            }
        }
        if served > 0 {
            self.report_progress(doorbell::EQ_DOORBEL_OFFSET);
        }
        Ok(())
    }

    fn handle(&mut self, event: Event) -> Result<(), Error> {
        match event {
            Event::Completion(cqn) => {
                if let Some(count) = self.notices.completion_events.get(&cqn) {
                    count.fetch_add(1, Ordering::Relaxed);
                }
            }
            Event::Pages(count) => self.serve_page_request(count)?,
            Event::LastWqe(qpn) => drop(self.notices.drawing_buffers.remove(&qpn)),
            Event::CqError { cqn, syndrome } => {
                let why = cq_error::name(syndrome);
                return Err(self.stop(format!("completion queue {cqn:#x} failed with {why}")));
            }
            Event::SharedQueueError(_) => {
                return Err(self.stop("a shared receive queue failed".into()));
            }
            // Whoever uses the port or the queue pair hears of it through a completion.
            other => log::debug!("event: {other:?}"),
        }
        Ok(())
    }

    fn report_progress(&self, doorbell: usize) {
        if let Some(queue) = &self.events {
            let value =
                EqDoorbell::new().with_eqn(queue.number).with_consumed(queue.consumed.get());
            self.device.write32(queue.uar + doorbell, value.into_bits());
        }
    }
}

impl<D: Device> EventQueue<D> {
    fn take(&mut self) -> Option<[u8; eqe::BYTES]> {
        let (offset, owner) =
            (self.consumed.index(ENTRIES) * eqe::BYTES, self.consumed.owner(ENTRIES));
        let bytes = self.ring.span().acquire(offset, |last| Event::is_ready(last[7], owner))?;
        self.consumed = self.consumed.plus(1);
        Some(bytes)
    }
}
