//! Posting to a queue pair's send ring, and retiring what completes.

use std::collections::VecDeque;

use tagwire_hal::{Device, barrier};
use tagwire_ring::codes::doorbell;
use tagwire_ring::counter::WorkCounter;
use tagwire_ring::wqe::{self, BLOCK, DataSegment, Heading, Request, Writer};

use super::QueuePair;
use crate::Error;

/// The data of a work request: inline bytes, then bytes in memory.
#[derive(Clone, Copy, Debug, Default)]
pub struct Data<'a> {
    /// Copied into the request.
    pub header: &'a [u8],
    /// Copied into the request, after the header.
    pub inline: &'a [u8],
    /// Read or written by the NIC until the request completes.
    pub pointer: Option<DataSegment>,
}

impl Data<'_> {
    /// The most that `header` and `inline` may hold together.
    pub const MAX_INLINE: usize = 236;
    /// The blocks of the longest request: a datagram with all inline bytes.
    pub const MAX_BLOCKS: u32 = 5;

    /// No data but what `pointer` names.
    pub fn at(pointer: DataSegment) -> Self {
        Self { pointer: Some(pointer), ..Self::default() }
    }
}

pub(super) struct SendRing<T> {
    /// Where the ring begins in the queue pair's memory.
    pub(super) start: usize,
    pub(super) blocks: u32,
    head: WorkCounter,
    /// The host's own record of what the NIC has not finished, oldest first.
    posted: VecDeque<(WorkCounter, T)>,
    /// The newest request, until a doorbell has announced it.
    unannounced: Option<Heading>,
    scratch: Box<[u8; wqe::MAX_BYTES]>,
}

impl<T> SendRing<T> {
    pub(super) fn new(start: usize, blocks: u32, origin: u32) -> Self {
        Self {
            start,
            blocks,
            head: WorkCounter::new(origin),
            posted: VecDeque::with_capacity(blocks as usize),
            unannounced: None,
            scratch: Box::new([0; wqe::MAX_BYTES]),
        }
    }

    pub(super) fn end(&self) -> usize {
        self.start + self.blocks as usize * BLOCK
    }
}

impl<D: Device, T> QueuePair<D, T> {
    /// Whether any one request would fit.
    #[inline]
    pub fn has_room(&self) -> bool {
        let used = self.send.posted.front().map_or(0, |oldest| self.send.head.since(oldest.0));
        used + Data::MAX_BLOCKS <= self.send.blocks
    }

    /// How many requests have not been retired.
    #[inline]
    pub fn outstanding(&self) -> usize {
        self.send.posted.len()
    }

    /// Writes a request, which [`QueuePair::ring`] then starts. `note` comes
    /// back when it is retired.
    ///
    /// # Panics
    /// Without [`QueuePair::has_room`], or with too many inline bytes.
    #[inline(always)]
    pub fn post(&mut self, request: &Request, data: Data<'_>, note: T) {
        let inline_len = data.header.len() + data.inline.len();
        assert!(self.has_room() && inline_len <= Data::MAX_INLINE, "the request does not fit");
        let ring = &mut self.send;
        let mut writer = Writer::new(&mut ring.scratch, request);
        if inline_len > 0 {
            writer.inline(data.header, data.inline);
        }
        if let Some(pointer) = data.pointer {
            writer.pointer(pointer);
        }
        let (heading, blocks) = writer.finish(self.object.number, ring.head.get() as u16);
        ring.posted.push_back((ring.head, note));
        for block in blocks {
            self.memory.span().store(ring.start + ring.head.index(ring.blocks) * BLOCK, block);
            ring.head = ring.head.plus(1);
        }
        ring.unannounced = Some(heading);
    }

    /// Tells the NIC of all requests posted since the last call, with one doorbell.
    #[inline]
    pub fn ring(&mut self) {
        if let Some(heading) = self.send.unannounced.take() {
            barrier::to_device();
            let record = self.send.end() + 4 * doorbell::SND_DBR;
            self.memory.span().store_be32(record, self.send.head.get());
            self.object.nic.ring(doorbell::BF_OFFSET, heading.into_bits().get());
        }
    }

    /// How many requests a completion for `counter` ends: that one and all before it.
    #[inline]
    pub fn ended_by(&self, counter: u16) -> Result<usize, Error> {
        match self.send.posted.iter().position(|posted| posted.0.get() == u32::from(counter)) {
            Some(before) => Ok(before + 1),
            None => Err(Error::impossible("the work request that a completion names", counter)),
        }
    }

    /// The note of the oldest request that has not been retired.
    pub fn oldest(&self) -> Option<&T> {
        self.send.posted.front().map(|(_, note)| note)
    }

    /// Frees the oldest request's place, which the NIC must have finished with.
    #[inline]
    pub fn retire(&mut self) -> Option<T> {
        self.send.posted.pop_front().map(|(_, note)| note)
    }
}
