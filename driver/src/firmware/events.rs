//! The general event queue: what the driver subscribes to, and what it does about each event.
//!
//! An event queue that overruns is fatal, and one link failure can fail every queue pair while
//! this process is not running. So the errors of queue pairs are left to their completions.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use tagwire_hal::Device;
use tagwire_ring::codes::{cq_error, event, port_change};
use tagwire_ring::eqe::Event;

use super::command::Command;
use super::event_queue::EventQueue;
use super::pages::Pages;
use crate::Error;

/// Each completion queue has one event outstanding at most, and the other kinds are rare.
const GENERAL_EVENTS: u64 = 1900;
const SUBSCRIBED: [u8; 4] =
    [event::CQ_ERROR, event::PORT_CHANGE, event::PAGE_REQUEST, event::SRQ_CATAS_ERROR];

/// The queue, and what its events have said about other objects.
pub(super) struct Events<D: Device> {
    queue: Option<EventQueue<D>>,
    /// How often each completion queue has fired.
    completion_events: HashMap<u32, Arc<AtomicU32>>,
    port_changes: u64,
}

impl<D: Device> Events<D> {
    pub(super) fn new() -> Self {
        Self { queue: None, completion_events: HashMap::new(), port_changes: 0 }
    }

    /// Makes the ring, and gives the command that creates the queue.
    pub(super) fn prepare(
        &mut self,
        device: &Arc<D>,
        uar: u32,
        xrq_errors: bool,
    ) -> Result<Command, Error> {
        let queue = self.queue.insert(EventQueue::new(device, GENERAL_EVENTS, uar)?);
        Ok(queue.create(SUBSCRIBED.into_iter().chain(xrq_errors.then_some(event::XRQ_ERROR))))
    }

    /// Takes note of the number that firmware gave the queue, and arms it.
    pub(super) fn start(&mut self, device: &D, number: u32) {
        self.queue.iter_mut().for_each(|queue| queue.start(device, number));
    }

    /// Serves the queue no more. Its memory must outlast it, so the caller gets that.
    pub(super) fn retire(&mut self) -> Option<EventQueue<D>> {
        self.queue.take()
    }

    /// Gives the count of the events of completion queue `cqn`.
    pub(super) fn add_cq(&mut self, cqn: u32) -> Arc<AtomicU32> {
        let count = Arc::default();
        self.completion_events.insert(cqn, Arc::clone(&count));
        count
    }

    pub(super) fn remove_cq(&mut self, cqn: u32) {
        self.completion_events.remove(&cqn);
    }

    /// How often the subnet manager may have rewritten the port's P_Key table.
    pub(super) fn port_changes(&self) -> u64 {
        self.port_changes
    }

    /// Handles the events that are waiting. An error says why the NIC must stop.
    pub(super) fn serve(&mut self, device: &D, pages: &mut Pages<D>) -> Result<(), String> {
        for event in self.queue.iter_mut().flat_map(|queue| queue.take_all(device)) {
            match event {
                Event::Completion(cqn) => {
                    if let Some(count) = self.completion_events.get(&cqn) {
                        count.fetch_add(1, Ordering::Relaxed);
                    }
                }
                Event::Pages { function, count } => {
                    pages.on_event(function, count).map_err(|error| error.to_string())?;
                }
                Event::CqError { cqn, syndrome } => {
                    let why = cq_error::name(syndrome);
                    return Err(format!("completion queue {cqn:#x} failed with {why}"));
                }
                Event::SharedQueueError(_) => return Err("a shared receive queue failed".into()),
                Event::Port(change) => {
                    self.port_changes += u64::from(change != port_change::DOWN);
                    report_port(change);
                }
                other => tagwire_hal::debug!("event: {other:?}"),
            }
        }
        Ok(())
    }
}

fn report_port(change: u8) {
    match change {
        port_change::ACTIVE => tagwire_hal::info!("the port is active"),
        port_change::DOWN => {
            tagwire_hal::warn!("the port's link is down; check the cable and the switch")
        }
        port_change::INITIALIZED => tagwire_hal::warn!("the port waits for a subnet manager"),
        port_change::LID | port_change::GUID => tagwire_hal::warn!(
            "the subnet manager has given the port a new address, which cuts off the endpoints \
             that are open; open new ones"
        ),
        port_change::PKEY => tagwire_hal::warn!(
            "the subnet manager has changed the port's partitions; peers may be out of reach"
        ),
        other => tagwire_hal::info!("the port reports {}", port_change::name(other)),
    }
}
