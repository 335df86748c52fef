//! Posting to a queue pair's send ring, and retiring what completes.

use tagwire_hal::{Device, Fifo, barrier};
use tagwire_ring::codes::doorbell;
use tagwire_ring::counter::WorkCounter;
use tagwire_ring::tag_header::TagHeader;
use tagwire_ring::wqe::{self, DataSegment, Heading, Request, ShortHead, ShortSend, Writer};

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

/// A request that the NIC has not finished.
#[derive(Clone, Copy)]
struct Posted<T> {
    start: WorkCounter,
    blocks: u32,
    note: T,
}

pub(super) struct SendRing<T> {
    blocks: u32,
    head: WorkCounter,
    tail: WorkCounter,
    /// The host's own record of requests, oldest first. A block that has none is
    /// a request by itself, with the default note.
    posted: Fifo<Posted<T>>,
    /// Blocks in use that are not the first of their request.
    further_blocks: u32,
    /// The newest request, until a doorbell has announced it.
    unannounced: Option<Heading>,
    scratch: Box<[u8; wqe::MAX_BYTES]>,
}

impl<T> SendRing<T> {
    pub(super) fn new(blocks: u32, origin: u32) -> Self {
        let (head, posted, scratch) = (WorkCounter::new(origin), Fifo::default(), Box::new([0; _]));
        Self { blocks, head, tail: head, posted, further_blocks: 0, unannounced: None, scratch }
    }

    #[inline(always)]
    fn used(&self) -> u32 {
        self.head.since(self.tail)
    }
}

impl<D: Device, T: Copy + Default> QueuePair<D, T> {
    /// Whether any one request would fit.
    #[inline(always)]
    pub fn has_room(&self) -> bool {
        self.send.used() + Data::MAX_BLOCKS <= self.send.blocks
    }

    /// How many requests have not been retired.
    #[inline]
    pub fn outstanding(&self) -> usize {
        (self.send.used() - self.send.further_blocks) as usize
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
        ring.posted.push_back(Posted { start: ring.head, blocks: blocks.len() as u32, note });
        ring.further_blocks += blocks.len() as u32 - 1;
        for block in blocks {
            self.memory.entry(ring.head.get()).store(0, block);
            ring.head = ring.head.plus(1);
        }
        ring.unannounced = Some(heading);
    }

    /// Writes a SEND of inline bytes and starts it. Without a `note`, it has the default one.
    /// The caller has checked [`QueuePair::has_room`] and [`Data::MAX_INLINE`].
    #[inline(always)]
    pub fn send_short(
        &mut self,
        (immediate, header): (Option<u32>, TagHeader),
        payload: &[u8],
        signalled: bool,
        note: Option<T>,
    ) {
        let inline_len = size_of::<TagHeader>() + payload.len();
        debug_assert!(
            self.has_room() && inline_len <= Data::MAX_INLINE,
            "the request does not fit"
        );
        let start = self.send.head;
        let number = (self.object.number, start.get() as u16);
        let head = ShortHead::new(number, immediate, signalled, header, payload.len());
        let (block, mut blocks) = (self.memory.entry(start.get()), 1);
        let (first, rest) = payload.split_at(payload.len().min(ShortHead::MAX_PAYLOAD));
        block.store(0, &[head.heading.into_bits(), head.control]);
        block.store_be32(wqe::SEGMENT, head.count);
        block.write_word(ShortSend::DATA, head.header[0]);
        block.write_word(ShortSend::DATA + 8, head.header[1]);
        block.write(ShortHead::LEN, first);
        for bytes in rest.chunks(wqe::BLOCK) {
            self.memory.entry(start.get() + blocks).write(0, bytes);
            blocks += 1;
        }
        self.send.head = start.plus(blocks);
        if note.is_some() || blocks > 1 {
            self.send.further_blocks += blocks - 1;
            self.send.posted.push_back(Posted { start, blocks, note: note.unwrap_or_default() });
        }
        self.announce(head.heading);
    }

    /// Tells the NIC of all requests posted since the last call, with one doorbell.
    #[inline(always)]
    pub fn ring(&mut self) {
        if let Some(heading) = self.send.unannounced {
            self.announce(heading);
        }
    }

    #[inline(always)]
    fn announce(&mut self, newest: Heading) {
        self.send.unannounced = None;
        let (record, head) = (self.memory.record(), self.send.head.get());
        barrier::to_device();
        record.store_be32(4 * doorbell::SND_DBR, head);
        self.object.nic.ring(doorbell::BF_OFFSET, newest.into_bits().get());
    }

    /// How many requests a completion for `counter` ends: that one and all before it.
    #[inline(always)]
    pub fn ended_by(&self, counter: u16) -> Result<usize, Error> {
        let ring = &self.send;
        let distance = WorkCounter::new(counter.into()).since(ring.tail);
        let (mut requests, mut end) = (distance + 1, 0);
        if ring.further_blocks > 0 {
            for earlier in ring.posted.iter().take_while(|it| it.start.since(ring.tail) < distance)
            {
                requests = requests.wrapping_sub(earlier.blocks - 1);
                end = earlier.start.since(ring.tail) + earlier.blocks;
            }
        }
        if !(end..ring.used()).contains(&distance) {
            return Err(Error::impossible("the work request that a completion names", counter));
        }
        Ok(requests as usize)
    }

    /// The note of the oldest request that has not been retired, unless it was given none.
    #[inline(always)]
    pub fn oldest(&self) -> Option<&T> {
        self.send.posted.front().filter(|it| it.start == self.send.tail).map(|it| &it.note)
    }

    /// Frees the oldest request's place, which the NIC must have finished with.
    #[inline(always)]
    pub fn retire(&mut self) -> Option<T> {
        let tail = self.send.tail;
        let Some(oldest) = self.send.posted.pop_front_if(|it| it.start == tail) else {
            return (self.retire_unnoted(1) > 0).then(T::default);
        };
        self.send.tail = tail.plus(oldest.blocks);
        self.send.further_blocks -= oldest.blocks - 1;
        Some(oldest.note)
    }

    /// Retires up to `most` of the oldest requests, while they have no note. Says how many.
    #[inline(always)]
    pub fn retire_unnoted(&mut self, most: usize) -> usize {
        let ring = &mut self.send;
        let run = ring.posted.front().map_or(ring.head, |noted| noted.start).since(ring.tail);
        let count = most.min(run as usize);
        ring.tail = ring.tail.plus(count as u32);
        count
    }
}
