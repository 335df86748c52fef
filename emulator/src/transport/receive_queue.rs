//! Posted receive buffers: a queue pair's own ring, or a shared ring or linked list.

use tagwire_hal::{Access, Span};
use tagwire_ring::codes::doorbell;
use tagwire_ring::counter::WorkCounter;
use tagwire_ring::eqe::Event;
use tagwire_ring::wqe::{DataSegment, LinkSegment, SEGMENT};

use super::{Inbox, TagList, Transport};
use crate::host::{Accessor, Fault, Host, LastBuffer, Memory, Ring};

/// How a receive queue's entries follow each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Order {
    /// In turn. An entry is only data segments.
    Plain,
    /// In turn. An entry begins with a link, which is not read.
    Cyclic,
    /// As the link at the start of each says.
    Linked,
}

#[derive(Debug)]
pub(crate) struct ReceiveQueue {
    ring: Ring,
    entries: u32,
    stride: usize,
    /// The number of an entry's first data segment.
    first: usize,
    pub(crate) accessor: Accessor,
    last: LastBuffer,
    /// The address of the last buffer that was filled at once.
    filled: u64,
    pub(crate) taken: WorkCounter,
    /// The doorbell record, when it was last read.
    pub(crate) posted: WorkCounter,
    /// What had been taken when the limit was last checked.
    checked: WorkCounter,
    /// The next entry of a linked list; a ring has none.
    head: Option<u16>,
}

/// An RMP; with a list an XRQ; with an XRC domain an XRC SRQ.
#[derive(Debug)]
pub(crate) struct SharedQueue {
    pub(crate) buffers: ReceiveQueue,
    pub(crate) list: Option<TagList>,
    pub(crate) xrc_domain: Option<u32>,
    /// An RMP has none: each of its queue pairs has its own.
    pub(crate) inbox: Option<Inbox>,
    /// As it was created.
    pub(crate) context: Box<[u8]>,
}

impl SharedQueue {
    pub(crate) fn new(buffers: ReceiveQueue, context: &[u8]) -> Self {
        Self { buffers, list: None, xrc_domain: None, inbox: None, context: context.into() }
    }
}

impl Transport {
    /// Arms a shared queue's limit, or with 0 disarms it.
    pub(crate) fn set_limit(&mut self, queue: u32, limit: u32) {
        self.limits.retain(|armed| armed.0 != queue);
        self.limits.extend((limit > 0).then_some((queue, limit)));
    }

    pub(crate) fn limit(&self, queue: u32) -> u32 {
        self.limits.iter().find(|armed| armed.0 == queue).map_or(0, |armed| armed.1)
    }

    /// Raises an event for each limit that arrivals have passed, and disarms it.
    #[cold]
    pub(crate) fn check_limits(&mut self) {
        self.limits.retain(|&(number, limit)| {
            let queue = self.shared_queues.get_mut(number);
            let passed =
                queue.is_some_and(|queue| queue.buffers.has_fallen_below(&self.host.memory, limit));
            if passed {
                self.host.raise(Event::BelowLimit(number));
            }
            !passed
        });
    }
}

impl ReceiveQueue {
    pub(crate) fn new(ring: Ring, entries: u32, stride: usize, domain: u32, order: Order) -> Self {
        let (taken, posted, checked) = Default::default();
        Self {
            ring,
            entries,
            stride,
            first: usize::from(order != Order::Plain),
            accessor: Accessor::new(domain),
            last: LastBuffer::default(),
            filled: 0,
            taken,
            posted,
            checked,
            head: (order == Order::Linked).then_some(0),
        }
    }

    /// Starts a plain ring again from its first entry.
    pub(crate) fn rewind(&mut self) {
        (self.taken, self.posted) = Default::default();
    }

    fn has_fallen_below(&mut self, memory: &Memory, limit: u32) -> bool {
        let posted =
            self.ring.record(memory, doorbell::RCV_DBR).map_or(self.posted, WorkCounter::new);
        std::mem::replace(&mut self.checked, self.taken) != self.taken
            && posted.since(self.taken) < limit
    }

    /// Whether a buffer is posted.
    #[inline(always)]
    fn has_buffer(&mut self, memory: &Memory) -> Result<bool, Fault> {
        if self.taken == self.posted {
            std::hint::cold_path();
            let posted = WorkCounter::new(self.ring.record(memory, doorbell::RCV_DBR)?);
            // A linked list keeps one entry back as its tail.
            if posted.since(self.taken) > self.entries - u32::from(self.head.is_some()) {
                return Err(Fault::Overrun);
            }
            self.posted = posted;
        }
        Ok(self.taken != self.posted)
    }

    /// Does what [`Self::take`] and [`Self::fill`] would, if the next buffer is one of a linked
    /// list and its first segment takes all of `payload`. Otherwise no buffer is taken.
    #[inline(always)]
    pub(crate) fn take_and_fill(&mut self, host: &Host, payload: Span<'_>) -> Option<u16> {
        let counter = self.head.filter(|_| self.stride >= 2 * SEGMENT)?;
        self.has_buffer(&host.memory).ok().filter(|&posted| posted)?;
        let entry = self.ring.known_entry(&host.memory, self.offset(counter), 2 * SEGMENT)?;
        let (next, first) =
            (entry.load::<LinkSegment>(0).next.get(), entry.load::<DataSegment>(SEGMENT));
        if u32::from(next) >= self.entries
            || !(1..=first.len.get() as usize).contains(&payload.size())
        {
            return None;
        }
        let Some(place) = self.last.place(host, first, payload.size()) else {
            self.last.move_to(host, &self.accessor, first);
            return None;
        };
        place.copy_from(0, payload);
        // Buffers mostly lie evenly apart, each on a page of its own that is slow to translate.
        let address = first.address.get();
        place.prefetch(
            address.wrapping_sub(std::mem::replace(&mut self.filled, address)) as usize,
            true,
        );
        (self.head, self.taken) = (Some(next), self.taken.plus(1));
        Some(counter)
    }

    /// Takes the next buffer, if one is posted, and gives the counter that names it.
    pub(crate) fn take(&mut self, memory: &Memory) -> Result<Option<u16>, Fault> {
        if !self.has_buffer(memory)? {
            return Ok(None);
        }
        let counter = self.head.unwrap_or(self.taken.get() as u16);
        if self.head.is_some() {
            let link = self.ring.entry(memory, self.offset(counter), SEGMENT, Access::Read)?;
            let next = link.load::<LinkSegment>(0).next.get();
            self.head = Some(
                Some(next).filter(|&next| u32::from(next) < self.entries).ok_or(Fault::Overrun)?,
            );
        }
        self.taken = self.taken.plus(1);
        Ok(Some(counter))
    }

    /// Writes `payload` into a taken buffer, `skip` bytes in.
    pub(crate) fn fill(
        &self,
        host: &Host,
        counter: u16,
        skip: u64,
        payload: Span<'_>,
    ) -> Result<(), Fault> {
        let segments = (self.first..self.stride / SEGMENT)
            .map(|number| self.segment(&host.memory, counter, number));
        self.accessor.scatter(host, segments, skip, payload)
    }

    #[inline(always)]
    fn segment(&self, memory: &Memory, counter: u16, number: usize) -> Result<DataSegment, Fault> {
        let offset = self.offset(counter) + number * SEGMENT;
        Ok(self.ring.entry(memory, offset, SEGMENT, Access::Read)?.load(0))
    }

    #[inline]
    fn offset(&self, counter: u16) -> usize {
        WorkCounter::new(counter.into()).index(self.entries) * self.stride
    }
}
