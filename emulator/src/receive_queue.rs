//! Posted receive buffers: a queue pair's own ring, or a shared ring or linked list.

use tagwire_hal::{Access, Span};
use tagwire_ring::codes::doorbell;
use tagwire_ring::counter::WorkCounter;
use tagwire_ring::wqe::{DataSegment, LinkSegment, SEGMENT};

use crate::tag_list::TagList;
use crate::translation::{AccessError, Accessor, Iommu, Ring, Translation};

/// How a receive queue's entries follow each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum QueueType {
    /// In turn. An entry is only data segments.
    Plain,
    /// In turn. An entry begins with a link, which is not read.
    Cyclic,
    /// As the link at the start of each says.
    Linked,
}

/// The buffers that a host has posted to one queue. Those of an XRQ include its tag list.
#[derive(Debug)]
pub(crate) struct ReceiveQueue {
    ring: Ring,
    entries: u32,
    stride: usize,
    /// Where an entry's data segments begin.
    data_at: usize,
    accessor: Accessor,
    taken: WorkCounter,
    /// The doorbell record, when it was last read.
    posted: WorkCounter,
    /// What had been taken when the limit was last checked.
    checked: WorkCounter,
    /// The next entry of a linked list; a ring has none.
    head: Option<u16>,
    tag_list: Option<TagList>,
    /// Tagged buffers lie elsewhere than the ring's, so they have a cached translation of their own.
    tagged: Accessor,
}

impl ReceiveQueue {
    /// A queue whose count of buffers starts at `origin`. An entry has room for a data segment.
    pub(crate) fn new(
        ring: Ring,
        (entries, stride): (u32, usize),
        kind: QueueType,
        domain: u32,
        origin: u32,
    ) -> Self {
        Self {
            ring,
            entries,
            stride,
            data_at: if kind == QueueType::Plain { 0 } else { SEGMENT },
            accessor: Accessor::new(domain),
            taken: WorkCounter::new(origin),
            posted: WorkCounter::new(origin),
            checked: WorkCounter::default(),
            head: (kind == QueueType::Linked).then_some(0),
            tag_list: None,
            tagged: Accessor::new(domain),
        }
    }

    pub(crate) fn with_tag_list(self, list: TagList) -> Self {
        Self { tag_list: Some(list), ..self }
    }

    pub(crate) fn domain(&self) -> u32 {
        self.accessor.domain()
    }

    pub(crate) fn tag_list(&self) -> Option<&TagList> {
        self.tag_list.as_ref()
    }

    #[inline]
    pub(crate) fn tag_list_mut(&mut self) -> Option<&mut TagList> {
        self.tag_list.as_mut()
    }

    /// Starts a plain ring again from its first entry.
    pub(crate) fn rewind(&mut self) {
        (self.taken, self.posted) = Default::default();
    }

    /// Whether buffers have been taken since the last call, and fewer than `limit` are left.
    pub(crate) fn has_fallen_below(&mut self, iommu: &Iommu, limit: u32) -> bool {
        let posted =
            self.ring.record(iommu, doorbell::RCV_DBR).map_or(self.posted, WorkCounter::new);
        std::mem::replace(&mut self.checked, self.taken) != self.taken
            && posted.since(self.taken) < limit
    }

    /// Takes the next buffer, if one is posted, and gives the counter that names it.
    #[inline(always)]
    pub(crate) fn take(&mut self, iommu: &Iommu) -> Result<Option<u16>, AccessError> {
        if self.taken == self.posted && !self.has_new_buffers(iommu)? {
            return Ok(None);
        }
        let counter = self.head.unwrap_or(self.taken.get() as u16);
        if self.head.is_some() {
            let link = self.ring.entry(iommu, self.offset(counter), SEGMENT, Access::Read)?;
            let next = link.load::<LinkSegment>(0).next.get();
            if u32::from(next) >= self.entries {
                return Err(AccessError::Overrun);
            }
            self.head = Some(next);
        }
        self.taken = self.taken.plus(1);
        Ok(Some(counter))
    }

    /// Reads the doorbell record.
    #[cold]
    fn has_new_buffers(&mut self, iommu: &Iommu) -> Result<bool, AccessError> {
        let posted = WorkCounter::new(self.ring.record(iommu, doorbell::RCV_DBR)?);
        // A linked list keeps one entry back as its tail.
        if posted.since(self.taken) > self.entries - u32::from(self.head.is_some()) {
            return Err(AccessError::Overrun);
        }
        self.posted = posted;
        Ok(self.taken != posted)
    }

    /// Writes `payload` into a taken buffer, `skip` bytes in.
    #[inline(always)]
    pub(crate) fn fill(
        &self,
        translation: &Translation,
        counter: u16,
        skip: u32,
        payload: Span<'_>,
    ) -> Result<(), AccessError> {
        // An empty message looks at no segment.
        if payload.size() == 0 {
            return Ok(());
        }
        let (iommu, entry) = (translation.iommu(), self.offset(counter));
        let rest = move |number| match self.data_at + number * SEGMENT {
            within if within < self.stride => self.segment(iommu, entry + within),
            _ => Ok(DataSegment::END),
        };
        let first = self.segment(iommu, entry + self.data_at)?;
        self.accessor.scatter(translation, first, rest, skip, payload)
    }

    /// Writes `payload` into the buffer of a tag list's entry, `skip` bytes in.
    pub(crate) fn fill_tagged(
        &self,
        translation: &Translation,
        buffer: DataSegment,
        skip: u32,
        payload: Span<'_>,
    ) -> Result<(), AccessError> {
        self.tagged.scatter(translation, buffer, |_| Ok(DataSegment::END), skip, payload)
    }

    #[inline(always)]
    fn segment(&self, iommu: &Iommu, offset: usize) -> Result<DataSegment, AccessError> {
        Ok(self.ring.entry(iommu, offset, SEGMENT, Access::Read)?.load(0))
    }

    #[inline]
    fn offset(&self, counter: u16) -> usize {
        WorkCounter::new(counter.into()).index(self.entries) * self.stride
    }
}
