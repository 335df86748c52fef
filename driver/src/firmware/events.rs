//! What the driver subscribes to, and what it does about each event.
//!
//! An event queue that overruns is fatal, and one link failure can fail every queue pair while
//! this process is not running. So the errors of queue pairs are left to their completions, and
//! their last-WQE events have a queue that grows with their number.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use tagwire_hal::Device;
use tagwire_ring::codes::{cq_error, event, port_change};
use tagwire_ring::eqe::Event;

use super::{EventQueue, Firmware};
use crate::Error;
use crate::object::Kind;

/// Each completion queue has one event outstanding at most, and the other kinds are rare.
const GENERAL_EVENTS: u32 = 1900;
const SUBSCRIBED: [u8; 4] =
    [event::CQ_ERROR, event::PORT_CHANGE, event::PAGE_REQUEST, event::SRQ_CATAS_ERROR];

/// What events have said about other objects, until their owners ask.
#[derive(Default)]
pub(crate) struct Notices {
    /// How often each completion queue has fired.
    pub(crate) completion_events: HashMap<u32, Arc<AtomicU32>>,
    /// Queue pairs on shared queues, until they have taken their last buffer.
    pub(crate) drawing_buffers: HashSet<u32>,
    /// Whether the subnet manager may have rewritten the P_Key table since it was read.
    pub(crate) pkeys_changed: bool,
}

impl<D: Device> Firmware<D> {
    /// Creates the queues, and gives the number of the general one.
    pub(super) fn create_event_queues(&mut self, uar: u32, xrq_errors: bool) -> Result<u32, Error> {
        let mut queue = EventQueue::new(&self.device, GENERAL_EVENTS, uar)?;
        let kinds = SUBSCRIBED.into_iter().chain(xrq_errors.then_some(event::XRQ_ERROR));
        let number = self.create_for_life(&Kind::EQ, queue.create(kinds))?;
        queue.start(&self.device, number);
        self.events = Some(queue);
        self.make_room_for_last_wqe(uar).map(|()| number)
    }

    /// Notes that the queue pair `qpn` takes shared buffers until its last-WQE event.
    pub(crate) fn await_last_wqe(&mut self, qpn: u32, uar: u32) -> Result<(), Error> {
        self.make_room_for_last_wqe(uar)?;
        self.notices.drawing_buffers.insert(qpn);
        Ok(())
    }

    /// One queue at a time can take a kind of event, so the old goes before the new comes. If an
    /// event falls between the two, its queue pair merely waits out a deadline as it is destroyed.
    fn make_room_for_last_wqe(&mut self, uar: u32) -> Result<(), Error> {
        let needed = self.notices.drawing_buffers.len() as u32 + 1;
        if self.last_wqes.as_ref().is_some_and(|queue| queue.capacity() >= needed) {
            return Ok(());
        }
        let mut queue = EventQueue::new(&self.device, needed, uar)?;
        self.destroy_last_wqe_queue()?;
        let reply = self.execute(queue.create([event::SRQ_LAST_WQE]))?;
        queue.start(&self.device, Kind::EQ.number_in(&reply));
        self.last_wqes = Some(queue);
        Ok(())
    }

    pub(super) fn destroy_last_wqe_queue(&mut self) -> Result<(), Error> {
        if let Some(number) = self.last_wqes.as_mut().and_then(EventQueue::retire) {
            // Its memory is about to be freed, so a queue that stays must not run.
            self.execute(Kind::EQ.destroy(number)).map_err(|error| self.stop(error.to_string()))?;
            self.serve()?;
        }
        self.last_wqes = None;
        Ok(())
    }

    /// Handles the events that are waiting.
    pub(super) fn serve_events(&mut self) -> Result<(), Error> {
        let queues = [&mut self.events, &mut self.last_wqes].into_iter().flatten();
        let events: Vec<_> = queues.flat_map(|queue| queue.take_all(&self.device)).collect();
        events.into_iter().try_for_each(|event| self.handle(event))
    }

    fn handle(&mut self, event: Event) -> Result<(), Error> {
        match event {
            Event::Completion(cqn) => {
                if let Some(count) = self.notices.completion_events.get(&cqn) {
                    count.fetch_add(1, Ordering::Relaxed);
                }
            }
            Event::Pages { function, count } => self.serve_page_request(function, count)?,
            Event::LastWqe(qpn) => drop(self.notices.drawing_buffers.remove(&qpn)),
            Event::CqError { cqn, syndrome } => {
                let why = cq_error::name(syndrome);
                return Err(self.stop(format!("completion queue {cqn:#x} failed with {why}")));
            }
            Event::SharedQueueError(_) => {
                return Err(self.stop("a shared receive queue failed".into()));
            }
            Event::Port(change) => {
                self.notices.pkeys_changed |= change != port_change::DOWN;
                report_port(change);
            }
            other => log::debug!("event: {other:?}"),
        }
        Ok(())
    }
}

fn report_port(change: u8) {
    match change {
        port_change::ACTIVE => log::info!("the port is active"),
        port_change::DOWN => log::warn!("the port's link is down; check the cable and the switch"),
        port_change::INITIALIZED => log::warn!("the port waits for a subnet manager"),
        port_change::LID | port_change::GUID => log::warn!(
            "the subnet manager has given the port a new address, which cuts off the endpoints \
             that are open; open new ones"
        ),
        port_change::PKEY => log::warn!(
            "the subnet manager has changed the port's partitions; peers may be out of reach"
        ),
        other => log::info!("the port reports {}", port_change::name(other)),
    }
}
