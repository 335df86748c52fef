//! The ring of an event queue.

use std::sync::Arc;

use tagwire_hal::{Device, DmaBuffer};
use tagwire_ring::PAGE;
use tagwire_ring::codes::{doorbell, opcode};
use tagwire_ring::counter::EntryCounter;
use tagwire_ring::eqe::{self, Event};
use tagwire_ring::ifc::{create_eq_in, eqc};
use tagwire_ring::registers::{EQ_UPDATE, EqDoorbell};

use super::command::Command;
use crate::Error;

/// Entries that stay free, for those that were taken since the NIC last heard of our progress.
const SPARE: u32 = 128;
const REPORT_EVERY: u32 = SPARE / 2;
/// The most that a ConnectX allows.
const MAX_ENTRIES: u32 = 1 << 22;

pub(super) struct EventQueue<D: Device> {
    ring: DmaBuffer<D>,
    entries: u32,
    uar: u32,
    /// Present while firmware knows the queue.
    number: Option<u8>,
    consumed: EntryCounter,
}

impl<D: Device> EventQueue<D> {
    /// An empty ring with room for at least `events`.
    pub(super) fn new(device: &Arc<D>, events: u64, uar: u32) -> Result<Self, Error> {
        Error::unless_within("an event queue", events, (MAX_ENTRIES - SPARE).into())?;
        let entries = (events as u32 + SPARE).next_power_of_two();
        let ring = DmaBuffer::new(device, entries as usize * eqe::BYTES)?;
        let consumed = EntryCounter::new(device.counter_origin());
        let empties = [true, false].map(|owner| Event::Completion(0).encode(owner));
        for position in (0..entries).map(|step| consumed.plus(step)) {
            let empty = &empties[usize::from(position.owner(entries))];
            ring.span().store(position.index(entries) * eqe::BYTES, empty);
        }
        Ok(Self { ring, entries, uar, number: None, consumed })
    }

    /// How many events can wait in it.
    pub(super) fn capacity(&self) -> u32 {
        self.entries - SPARE
    }

    /// The command that creates it on vector 0, for these `kinds` of event.
    pub(super) fn create(&self, kinds: impl IntoIterator<Item = u8>) -> Command {
        let mask = kinds.into_iter().fold(0u64, |mask, kind| mask | 1 << kind);
        Command::new(opcode::CREATE_EQ, create_eq_in::BYTES)
            .with(eqc::LOG_EQ_SIZE.within(create_eq_in::EQ_CONTEXT_ENTRY), self.entries.ilog2())
            .with(eqc::UAR_PAGE.within(create_eq_in::EQ_CONTEXT_ENTRY), self.uar)
            .with_bytes(create_eq_in::EVENT_BITMASK, &mask.to_be_bytes())
            .with_ring(create_eq_in::PAS, &self.ring, self.entries as usize * eqe::BYTES)
    }

    /// Takes note of the number that firmware gave it, and arms it.
    pub(super) fn start(&mut self, device: &D, number: u32) {
        self.number = Some(number as u8);
        self.ring_doorbell(device, doorbell::EQ_DOORBEL_OFFSET);
    }

    /// Rings its doorbell no more, and gives the number to destroy it by. Its events can still be taken.
    pub(super) fn retire(&mut self) -> Option<u32> {
        self.number.take().map(u32::from)
    }

    /// Takes the events that are waiting, and arms the queue again.
    pub(super) fn take_all(&mut self, device: &D) -> Vec<Event> {
        let (mut events, mut taken) = (Vec::new(), 0);
        while taken < self.entries
            && let Some(bytes) = self.take()
        {
            taken += 1;
            if taken % REPORT_EVERY == 0 {
                self.ring_doorbell(device, EQ_UPDATE);
            }
            match Event::parse(&bytes) {
                Ok(event) => events.push(event),
                Err(error) => tagwire_hal::warn!("ignoring an event: {error}"),
            }
        }
        if taken > 0 {
            self.ring_doorbell(device, doorbell::EQ_DOORBEL_OFFSET);
        }
        events
    }

    fn take(&mut self) -> Option<[u8; eqe::BYTES]> {
        let (offset, owner) =
            (self.consumed.index(self.entries) * eqe::BYTES, self.consumed.owner(self.entries));
        let bytes = self.ring.span().acquire(offset, |last| Event::is_ready(last[7], owner))?;
        self.consumed = self.consumed.plus(1);
        Some(bytes)
    }

    fn ring_doorbell(&self, device: &D, doorbell: usize) {
        if let Some(number) = self.number {
            let value = EqDoorbell::new().with_eqn(number).with_consumed(self.consumed.get());
            device.write32(self.uar as usize * PAGE + doorbell, value.into_bits());
        }
    }
}
