//! Where a queue pair's work requests come from, and the fetching of one.

use std::collections::VecDeque;
use std::io;

use tagwire_hal::{Access, Pages, Span, Window};
use tagwire_ring::Malformed;
use tagwire_ring::codes::{control, doorbell, syndrome};
use tagwire_ring::counter::WorkCounter;
use tagwire_ring::wqe::{
    BLOCK, ControlSegment, Heading, MAX_BYTES, Operation, PieceList, Request, WqeBytes, Writer,
};
use zerocopy::{FromBytes, IntoBytes};

use crate::tag_list::Rendezvous;
use crate::translation::{AccessError, Iommu, Ring};

/// Why a work request cannot be carried out.
#[derive(Clone, Copy, Debug, thiserror::Error)]
pub(crate) enum WqeError {
    /// The send queue itself is out of reach.
    #[error(transparent)]
    Unreadable(AccessError),
    #[error(transparent)]
    Malformed(#[from] Malformed),
    #[error("{0}")]
    Invalid(&'static str),
    /// The request's data is out of reach.
    #[error(transparent)]
    Protection(#[from] AccessError),
    #[error("a request has the wrong length")]
    Length,
    /// This one is not the driver's mistake.
    #[error("its peer cannot be reached")]
    Unreachable,
}

impl WqeError {
    pub(crate) fn syndrome(self) -> u8 {
        match self {
            Self::Unreadable(_) | Self::Malformed(_) | Self::Invalid(_) => {
                syndrome::LOCAL_QP_OP_ERR
            }
            Self::Protection(_) => syndrome::LOCAL_PROT_ERR,
            Self::Length => syndrome::LOCAL_LENGTH_ERR,
            Self::Unreachable => syndrome::TRANSPORT_RETRY_EXC_ERR,
        }
    }
}

/// Space for the one work request that a NIC is looking at.
#[derive(Debug)]
pub(crate) struct Scratch {
    pieces: Box<PieceList>,
    /// A copy of its blocks, if they do not lie in a row in the host's memory.
    blocks: Window<MAX_BYTES>,
}

impl Scratch {
    pub(crate) fn new() -> io::Result<Self> {
        Ok(Self { pieces: Box::default(), blocks: Window::new(Pages::zeroed(MAX_BYTES)?) })
    }

    /// The pieces of the request that was parsed last.
    pub(crate) fn pieces(&self) -> &PieceList {
        &self.pieces
    }

    #[inline]
    pub(super) fn split(&mut self) -> (Span<'_>, &mut PieceList) {
        (self.blocks.span(), &mut self.pieces)
    }
}

/// A work request that is yet to be parsed.
#[derive(Clone, Copy)]
pub(super) struct Fetched<'a> {
    /// A private copy, whose heading has been checked.
    pub(super) first: ControlSegment,
    /// All the segments that the heading counts.
    pub(super) bytes: Span<'a>,
}

impl WqeBytes for Fetched<'_> {
    #[inline]
    fn load<T: FromBytes + IntoBytes>(&self, offset: usize) -> T {
        self.bytes.load(offset)
    }

    #[inline]
    fn load_be32(&self, offset: usize) -> u32 {
        self.bytes.load_be32(offset)
    }
}

/// The driver's ring of `blocks`, which begins `start` bytes into its queue pair's pages.
#[derive(Debug)]
pub(crate) struct SendRing {
    pub(crate) ring: Ring,
    pub(crate) start: usize,
    pub(crate) blocks: u32,
}

impl SendRing {
    #[inline]
    fn offset(&self, at: WorkCounter) -> usize {
        self.start + at.index(self.blocks) * BLOCK
    }

    #[inline(always)]
    fn block<'a>(&self, iommu: &'a Iommu, at: WorkCounter) -> Result<Span<'a>, WqeError> {
        self.ring.entry(iommu, self.offset(at), BLOCK, Access::Read).map_err(WqeError::Unreadable)
    }

    /// The `count` blocks from `at`. If they are not in a row, they are copied to `spare`.
    #[inline(never)]
    fn blocks<'a>(
        &self,
        iommu: &'a Iommu,
        at: WorkCounter,
        count: u32,
        spare: Span<'a>,
    ) -> Result<Span<'a>, WqeError> {
        if let Some(row) = self.ring.contiguous(iommu, self.offset(at), count as usize * BLOCK) {
            return Ok(row);
        }
        for number in 0..count {
            spare.copy_from(number as usize * BLOCK, self.block(iommu, at.plus(number))?);
        }
        Ok(spare)
    }
}

/// The requests that have been announced to a queue pair.
#[derive(Debug)]
pub(super) struct SendQueue {
    /// A queue pair without one has only internal requests.
    ring: Option<SendRing>,
    /// The unfinished requests of one block that the NIC has written for itself. That of a READ
    /// has its rendezvous beside it.
    internal: VecDeque<([u8; BLOCK], Option<Rendezvous>)>,
    /// The end of what has been announced.
    announced: WorkCounter,
}

impl SendQueue {
    pub(super) fn new(ring: Option<SendRing>, origin: WorkCounter) -> Self {
        Self { ring, internal: VecDeque::new(), announced: origin }
    }

    #[inline]
    pub(super) fn announced(&self) -> WorkCounter {
        self.announced
    }

    #[inline]
    pub(super) fn is_internal(&self) -> bool {
        self.ring.is_none()
    }

    /// Forgets every request, and starts again from the first block.
    pub(super) fn rewind(&mut self) {
        self.internal.clear();
        self.announced = WorkCounter::default();
    }

    /// Takes note of a doorbell for the request at `rung`. The NIC still needs all from `oldest`.
    #[inline]
    pub(super) fn announce(
        &mut self,
        iommu: &Iommu,
        rung: u16,
        oldest: WorkCounter,
    ) -> Result<(), WqeError> {
        let Some(SendRing { ring, blocks, .. }) = &self.ring else {
            return Err(WqeError::Invalid("it has no send queue"));
        };
        let record = ring.record(iommu, doorbell::SND_DBR).map_err(WqeError::Unreadable)?;
        let record = WorkCounter::new(record);
        // Over a bus, a doorbell can arrive when the record has moved on by any amount.
        if !(1..=1 << 15).contains(&record.since(WorkCounter::new(rung.into()))) {
            return Err(WqeError::Invalid("its doorbell is ahead of its doorbell record"));
        }
        if record.since(oldest) > *blocks || record.since(self.announced) > *blocks {
            return Err(WqeError::Invalid("its send queue overran"));
        }
        self.announced = record;
        Ok(())
    }

    /// Adds an internal request, whose data `add_data` writes.
    pub(super) fn post_internal(
        &mut self,
        qpn: u32,
        operation: Operation,
        add_data: impl FnOnce(&mut Writer<&mut [u8; MAX_BYTES]>),
        rendezvous: Option<Rendezvous>,
    ) {
        let mut bytes = [0; MAX_BYTES];
        let mut writer =
            Writer::new(&mut bytes, &Request { operation, signalled: true, fenced: false });
        add_data(&mut writer);
        writer.finish(qpn, self.announced.get() as u16);
        self.internal.push_back((bytes.as_chunks().0[0], rendezvous));
        self.announced = self.announced.plus(1);
    }

    /// Forgets the oldest internal request, and gives its rendezvous if it has one.
    pub(super) fn pop_internal(&mut self) -> Option<Rendezvous> {
        self.internal.pop_front()?.1
    }

    /// Forgets all internal requests, and gives their rendezvous.
    pub(super) fn drain_internal(&mut self) -> Vec<Rendezvous> {
        self.internal.drain(..).filter_map(|request| request.1).collect()
    }

    /// The blocks of the announced request at `at`, as far as they can be told.
    pub(super) fn blocks_at(&self, iommu: &Iommu, at: WorkCounter) -> u32 {
        let block = self.ring.as_ref().and_then(|ring| ring.block(iommu, at).ok());
        let blocks = block.map_or(1, |block| block.load::<Heading>(0).blocks());
        blocks.clamp(1, self.announced.since(at))
    }

    /// Fails if a request has been announced at `at`, behind a change to a key, that a card might
    /// begin before the change has taken effect.
    pub(super) fn check_fence(&self, iommu: &Iommu, at: WorkCounter) -> Result<(), WqeError> {
        let Some(ring) = self.ring.as_ref().filter(|_| at != self.announced) else { return Ok(()) };
        let ControlSegment { flags, .. } = ring.block(iommu, at)?.load(0);
        match flags & (control::INITIATOR_SMALL_FENCE | control::FENCE) {
            0 => Err(WqeError::Invalid("a request follows a change to a key without a fence")),
            _ => Ok(()),
        }
    }

    /// Finds the announced request at `at`. Its blocks go to `spare` if they are not in a row. A
    /// request is fetched anew for each packet, as late as a card may.
    #[inline(always)]
    pub(super) fn fetch<'a>(
        &self,
        iommu: &'a Iommu,
        at: WorkCounter,
        spare: Span<'a>,
    ) -> Result<Fetched<'a>, WqeError> {
        let mut bytes = match &self.ring {
            Some(ring) => ring.block(iommu, at)?,
            None => self.copy_internal(at, spare)?.part(0, BLOCK),
        };
        let first: ControlSegment = bytes.load(0);
        let blocks = first.heading.blocks();
        if u32::from(first.heading.counter()) != at.get() {
            return Err(WqeError::Invalid("a request has another's index, or was overwritten"));
        }
        if blocks > self.announced.since(at) {
            return Err(WqeError::Invalid("a request reaches past the doorbell record"));
        }
        if blocks > 1
            && let Some(ring) = &self.ring
        {
            bytes = ring.blocks(iommu, at, blocks, spare)?;
        }
        Ok(Fetched { first, bytes })
    }

    #[cold]
    fn copy_internal<'a>(&self, at: WorkCounter, spare: Span<'a>) -> Result<Span<'a>, WqeError> {
        let index = self.internal.len().wrapping_sub(self.announced.since(at) as usize);
        let request =
            self.internal.get(index).ok_or(WqeError::Invalid("it has no such request"))?;
        spare.store(0, &request.0);
        Ok(spare)
    }
}
