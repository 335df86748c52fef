//! Last-WQE events, which say that a failed queue pair takes no more shared buffers.
//!
//! An event queue that overruns is fatal, and one link failure can fail every queue pair while
//! this process is not running. So these events have a queue with room for one from each.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::task::Poll;

use tagwire_hal::Device;
use tagwire_ring::codes::event;
use tagwire_ring::eqe::Event;

use super::command_queue::{CommandQueue, Priority, Ticket};
use super::event_queue::EventQueue;
use super::kind::Kind;
use crate::Error;

/// The queue pairs of one completion queue that need room.
#[derive(Default)]
struct Demand {
    reserved: u64,
    pairs: u64,
}

impl Demand {
    fn events(&self) -> u64 {
        self.reserved.max(self.pairs)
    }
}

/// A larger queue on its way. One queue at a time can take a kind of event, so the old goes before
/// the new comes. If an event falls between the two, its queue pair merely waits out a deadline
/// as it is destroyed.
struct Growth<D: Device> {
    larger: EventQueue<D>,
    /// For the command that destroys the old queue while there is one, and then creates the new.
    ticket: Ticket,
}

/// The event queue, and the queue pairs that it is for.
pub(super) struct LastWqeEvents<D: Device> {
    device: Arc<D>,
    queue: Option<EventQueue<D>>,
    growth: Option<Growth<D>>,
    /// Why the last growth failed. New demand clears it, as its cause may be long gone.
    failure: Option<Error>,
    /// By the number of the completion queue.
    demands: HashMap<u32, Demand>,
    /// The sum of their events.
    needed: u64,
    /// Queue pairs whose event has not come.
    awaited: HashSet<u32>,
}

impl<D: Device> LastWqeEvents<D> {
    pub(super) fn new(device: &Arc<D>) -> Self {
        Self {
            device: Arc::clone(device),
            queue: None,
            growth: None,
            failure: None,
            demands: HashMap::new(),
            needed: 0,
            awaited: HashSet::new(),
        }
    }

    /// Wants room for `pairs` more queue pairs on `cqn`. Gives the old reservation.
    pub(super) fn reserve(&mut self, cqn: u32, pairs: u32) -> u64 {
        self.change(cqn, |demand| {
            let reserved = demand.events() + u64::from(pairs);
            std::mem::replace(&mut demand.reserved, reserved)
        })
    }

    /// Goes back to what [`Self::reserve`] gave.
    pub(super) fn restore_reservation(&mut self, cqn: u32, reserved: u64) {
        self.change(cqn, |demand| demand.reserved = reserved);
    }

    pub(super) fn remove_cq(&mut self, cqn: u32) {
        self.change(cqn, std::mem::take);
    }

    pub(super) fn add_pair(&mut self, cqn: u32) {
        self.change(cqn, |demand| demand.pairs += 1);
    }

    pub(super) fn remove_pair(&mut self, cqn: u32) {
        self.change(cqn, |demand| demand.pairs = demand.pairs.saturating_sub(1));
    }

    fn change<R>(&mut self, cqn: u32, change: impl FnOnce(&mut Demand) -> R) -> R {
        let mut demand = self.demands.remove(&cqn).unwrap_or_default();
        let (before, result) = (demand.events(), change(&mut demand));
        self.needed = self.needed - before + demand.events();
        self.failure.take_if(|_| demand.events() > before);
        self.demands.extend((demand.events() > 0).then_some((cqn, demand)));
        result
    }

    pub(super) fn set_awaited(&mut self, qpn: u32, is_awaited: bool) {
        if is_awaited {
            self.awaited.insert(qpn);
        } else {
            self.awaited.remove(&qpn);
        }
    }

    pub(super) fn is_awaited(&self, qpn: u32) -> bool {
        self.awaited.contains(&qpn)
    }

    /// Ready once the queue has all the room that is wanted. It begins to grow if it must.
    pub(super) fn poll_room(
        &mut self,
        commands: &mut CommandQueue<D>,
        uar: u32,
    ) -> Poll<Result<(), Error>> {
        if self.growth.is_some() {
            return Poll::Pending;
        }
        let needed = self.needed;
        if self.queue.as_ref().is_some_and(|queue| u64::from(queue.capacity()) >= needed) {
            return Poll::Ready(Ok(()));
        }
        self.failure.take().map_or(Ok(()), Err)?;
        let larger = EventQueue::new(&self.device, needed.max(1), uar)?;
        let command = match self.retire() {
            Some(number) => Kind::EQ.destroy(number),
            None => larger.create([event::SRQ_LAST_WQE]),
        };
        self.growth = Some(Growth { larger, ticket: commands.post(command, Priority::Blocking) });
        Poll::Pending
    }

    /// Rings the queue's doorbell no more, and gives the number to destroy it by.
    pub(super) fn retire(&mut self) -> Option<u32> {
        self.queue.as_mut().and_then(EventQueue::retire)
    }

    pub(super) fn is_growing(&self) -> bool {
        self.growth.is_some()
    }

    /// Takes the events that are waiting, and goes on with any growth. An error is fatal to the NIC.
    pub(super) fn advance(&mut self, commands: &mut CommandQueue<D>) -> Result<(), Error> {
        self.take_events();
        while let Some(growth) = &mut self.growth
            && let Some(answer) = commands.take(&growth.ticket)?
        {
            if self.queue.is_some() {
                // Its memory is about to be freed, so a queue that stays must not run.
                answer?;
                let create = growth.larger.create([event::SRQ_LAST_WQE]);
                growth.ticket = commands.post(create, Priority::Blocking);
                self.take_events();
                self.queue = None;
            } else if let Some(Growth { mut larger, .. }) = self.growth.take() {
                match answer {
                    Ok(reply) => {
                        larger.start(&self.device, Kind::EQ.number_in(&reply));
                        self.queue = Some(larger);
                    }
                    Err(error) => self.failure = Some(error),
                }
            }
        }
        Ok(())
    }

    fn take_events(&mut self) {
        for event in self.queue.iter_mut().flat_map(|queue| queue.take_all(&self.device)) {
            match event {
                Event::LastWqe(qpn) => drop(self.awaited.remove(&qpn)),
                other => tagwire_hal::debug!("event: {other:?}"),
            }
        }
    }
}
