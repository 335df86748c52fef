//! Completion queues.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use tagwire_hal::{Device, DmaRing, Span, barrier};
use tagwire_ring::Field;
use tagwire_ring::codes::{doorbell, opcode};
use tagwire_ring::counter::EntryCounter;
use tagwire_ring::cqe::{Ownership, RawCqe};
use tagwire_ring::ifc::{cqc, create_cq_in};
use tagwire_ring::registers::CqDoorbell;

use crate::firmware::{Command, Kind};
use crate::object::Object;
use crate::{Error, Nic, Path};

const ENTRY: usize = size_of::<RawCqe>();
const LAST_WORD: usize = ENTRY - 8;
/// The NIC is told of this many free entries at a time.
const RELEASE: u32 = 16;

/// Where the NIC reports finished work. Drop it after the queues that use it.
pub struct CompletionQueue<D: Device> {
    object: Object<D>,
    memory: DmaRing<D, ENTRY>,
    entries: u32,
    consumed: u32,
    /// The ownership bit of the next entry, once it is ready.
    lap: u8,
    events: Arc<AtomicU32>,
    /// The count of events when the queue was last armed.
    armed_at: Option<u32>,
    path: Box<Path>,
}

impl<D: Device> CompletionQueue<D> {
    /// A queue that holds at least `entries`. The caller keeps it from overrunning.
    pub fn new(nic: &Arc<Nic<D>>, entries: usize) -> Result<Self, Error> {
        Self::on_path(nic, entries, Path::usual(nic.port()))
    }

    /// Like [`CompletionQueue::new`], for queue pairs that all take `path`.
    pub fn on_path(nic: &Arc<Nic<D>>, entries: usize, path: Path) -> Result<Self, Error> {
        let entries = (entries as u64 + u64::from(RELEASE)).next_power_of_two();
        Error::unless_within("a completion queue", entries, nic.capabilities().max_completions)?;
        let entries = entries as u32;
        let memory = DmaRing::new(nic.device(), 0, entries)?;
        let consumed = EntryCounter::new(nic.device().counter_origin());
        for position in (0..entries).map(|step| consumed.plus(step)) {
            let empty = u64::from(Ownership::empty(position.owner(entries)).into_bits());
            memory.entry(position.get()).store(LAST_WORD, &empty.to_be_bytes());
        }

        let context = |field: Field| field.within(create_cq_in::CQ_CONTEXT);
        let command = Command::new(opcode::CREATE_CQ, create_cq_in::BYTES)
            .with(context(cqc::LOG_CQ_SIZE), entries.ilog2())
            .with(context(cqc::UAR_PAGE), nic.resources.uar)
            .with(context(cqc::C_EQN_OR_APU_ELEMENT), nic.resources.event_queue)
            .with(context(cqc::DBR_ADDR), memory.record_iova())
            .with_ring(create_cq_in::PAS, memory.memory(), memory.size());
        let object = Object::create(nic, &Kind::CQ, command)?;
        let events = nic.firmware().add_cq(object.number);
        let (consumed, lap) = (consumed.get(), consumed.owner(entries).into());
        Ok(Self {
            object,
            memory,
            entries,
            consumed,
            lap,
            events,
            armed_at: None,
            path: Box::new(path),
        })
    }

    /// Makes room among the NIC's events for `pairs` more queue pairs that receive into a shared
    /// queue, for as long as this queue lives. It waits for firmware, so that making them need not.
    pub fn reserve_queue_pairs(&mut self, pairs: usize) -> Result<(), Error> {
        let (nic, pairs) = (self.nic(), pairs.try_into().unwrap_or(u32::MAX));
        nic.firmware().reserve_last_wqe_room(self.number(), pairs, nic.resources.uar)
    }

    /// How many entries the ring has.
    pub fn capacity(&self) -> usize {
        self.entries as usize
    }

    /// Whether [`CompletionQueue::poll`] would find something.
    #[inline]
    pub fn is_ready(&self) -> bool {
        self.hands_over(self.next().load(LAST_WORD))
    }

    /// Takes a private copy of the next entry, for [`tagwire_ring::cqe::Cqe::parse`].
    #[inline]
    pub fn poll(&mut self) -> Option<RawCqe> {
        let raw = self.next().acquire(0, |last| self.hands_over(last))?;
        self.consumed = self.consumed.wrapping_add(1);
        if self.consumed.is_multiple_of(RELEASE) {
            self.release();
        }
        Some(raw)
    }

    /// The ring is a multiple of [`RELEASE`] long, so a lap can only begin here.
    #[inline]
    fn release(&mut self) {
        self.lap = self.position().owner(self.entries).into();
        // The entries are read before the NIC may write over them.
        barrier::from_device();
        self.memory.record().store_be32(4 * doorbell::CQ_SET_CI, self.position().get());
    }

    fn position(&self) -> EntryCounter {
        EntryCounter::new(self.consumed)
    }

    /// Asks for an interrupt as soon as there is an entry that has not been polled.
    pub fn arm(&mut self) {
        let events = self.events.load(Ordering::Relaxed);
        if self.armed_at.replace(events) == Some(events) {
            return;
        }
        let request = CqDoorbell::new()
            .with_sequence(events as u8 & 3)
            .with_consumed(self.position().get())
            .with_cqn(self.object.number)
            .into_bits();
        self.memory.record().store_be32(4 * doorbell::CQ_ARM_DB, (request >> 32) as u32);
        self.object.nic.ring(doorbell::CQ_DOORBELL, request);
    }

    pub(super) fn nic(&self) -> &Arc<Nic<D>> {
        &self.object.nic
    }

    pub(super) fn path(&self) -> &Path {
        &self.path
    }

    pub(super) fn number(&self) -> u32 {
        self.object.number
    }

    #[inline]
    fn hands_over(&self, last_word: [u8; 8]) -> bool {
        !Ownership::from_bits(last_word[7] ^ self.lap).owner()
    }

    #[inline]
    fn next(&self) -> Span<'_> {
        self.memory.entry(self.consumed)
    }
}

impl<D: Device> Drop for CompletionQueue<D> {
    fn drop(&mut self) {
        self.object.nic.firmware().remove_cq(self.object.number);
    }
}
