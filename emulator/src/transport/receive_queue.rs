//! Posted receive buffers: a queue pair's own ring, or a shared linked list.

use tagwire_hal::{Access, Span};
use tagwire_ring::codes::doorbell;
use tagwire_ring::counter::WorkCounter;
use tagwire_ring::wqe::{DataSegment, LinkSegment, SEGMENT};

use super::TagList;
use crate::host::{Accessor, Fault, Host, Memory, Right, Ring};

#[derive(Debug)]
pub(crate) struct ReceiveQueue {
    ring: Ring,
    entries: u32,
    stride: usize,
    pub(crate) accessor: Accessor,
    taken: WorkCounter,
    /// The doorbell record, when it was last read.
    posted: WorkCounter,
    /// The next entry of a linked list; a plain ring has none.
    head: Option<u16>,
}

/// An RMP, or with a list an XRQ.
#[derive(Debug)]
pub(crate) struct SharedQueue {
    pub(crate) buffers: ReceiveQueue,
    pub(crate) list: Option<TagList>,
}

impl ReceiveQueue {
    pub(crate) fn new(ring: Ring, entries: u32, stride: usize, domain: u32, linked: bool) -> Self {
        let (taken, posted) = Default::default();
        Self {
            ring,
            entries,
            stride,
            accessor: Accessor::new(domain),
            taken,
            posted,
            head: linked.then_some(0),
        }
    }

    /// Takes the next buffer, if one is posted, and gives the counter that names it.
    #[inline(always)]
    pub(crate) fn take(&mut self, memory: &Memory) -> Result<Option<u16>, Fault> {
        if self.taken == self.posted {
            let posted = WorkCounter::new(self.ring.record(memory, doorbell::RCV_DBR)?);
            // A linked list keeps one entry back as its tail.
            if posted.since(self.taken) > self.entries - u32::from(self.head.is_some()) {
                return Err(Fault::Overrun);
            }
            self.posted = posted;
            if self.taken == posted {
                return Ok(None);
            }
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
    #[inline(always)]
    pub(crate) fn fill(
        &self,
        host: &Host,
        counter: u16,
        skip: u64,
        payload: Span<'_>,
    ) -> Result<(), Fault> {
        let first = usize::from(self.head.is_some());
        let only = self.segment(&host.memory, counter, first)?;
        if skip == 0 && (1..=only.len.get() as usize).contains(&payload.size()) {
            return self.accessor.copy_segment(host, only, Right::LocalWrite, 0, payload);
        }
        let segments = (first..self.stride / SEGMENT)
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
