//! A queue pair's send ring: posting to it, and retiring what completes.

use tagwire_hal::{Device, DmaRing, Span};
use tagwire_ring::counter::WorkCounter;
use tagwire_ring::wqe::{BLOCK, DataSegment, Heading, Operation, Request, Sink, Writer};

use crate::{Binding, Error};

/// The control segment and the change, the key's context, and its table.
const BINDING_BLOCKS: u32 = 3;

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

    #[inline(always)]
    fn write(self, writer: &mut Writer<impl Sink>) {
        let inline_len = self.header.len() + self.inline.len();
        assert!(inline_len <= Self::MAX_INLINE, "the request does not fit");
        if inline_len > 0 {
            writer.inline(self.header, self.inline);
        }
        if let Some(pointer) = self.pointer {
            writer.pointer(pointer);
        }
    }
}

/// The host's own record of a request, at the place of its first block.
#[derive(Clone, Copy, Default)]
struct Posted<T> {
    note: T,
    /// How many requests came before it.
    number: u16,
    /// None at the place of any other block.
    blocks: u8,
}

/// The blocks from `first` on, which may wrap round the ring's end.
struct Blocks<'a, D: Device> {
    ring: &'a DmaRing<D, BLOCK>,
    first: u32,
    /// Most requests fit in it.
    first_block: Span<'a>,
}

impl<'a, D: Device> Blocks<'a, D> {
    #[inline(always)]
    fn block_at(&self, offset: usize) -> Span<'a> {
        match offset / BLOCK {
            0 => self.first_block,
            later => self.ring.entry(self.first + later as u32),
        }
    }
}

/// Writes `bytes` at `offset` from the start of the block `first`.
#[inline(never)]
fn write_across<D: Device>(
    ring: &DmaRing<D, BLOCK>,
    first: u32,
    mut offset: usize,
    mut bytes: &[u8],
) {
    while !bytes.is_empty() {
        let (part, rest) = bytes.split_at(bytes.len().min(BLOCK - offset % BLOCK));
        ring.entry(first + (offset / BLOCK) as u32).write(offset % BLOCK, part);
        (offset, bytes) = (offset + part.len(), rest);
    }
}

impl<D: Device> Sink for Blocks<'_, D> {
    #[inline(always)]
    fn word(&mut self, offset: usize, word: [u8; 8]) {
        match offset % BLOCK + word.len() <= BLOCK {
            true => self.block_at(offset).write_word(offset % BLOCK, word),
            false => write_across(self.ring, self.first, offset, &word),
        }
    }

    #[inline(always)]
    fn count(&mut self, offset: usize, count: u32) {
        self.block_at(offset).store_be32(offset % BLOCK, count);
    }

    #[inline(always)]
    fn bytes(&mut self, offset: usize, bytes: &[u8]) {
        match offset % BLOCK + bytes.len() <= BLOCK {
            true if bytes.is_empty() => {}
            true => self.block_at(offset).write(offset % BLOCK, bytes),
            false => write_across(self.ring, self.first, offset, bytes),
        }
    }
}

pub(super) struct SendRing<T> {
    /// One for each block.
    posted: Box<[Posted<T>]>,
    head: WorkCounter,
    free_blocks: u32,
    /// How many requests have been posted, and how many retired. Both wrap.
    requests: u16,
    retired: u16,
    /// The newest request, until a doorbell has announced it.
    unannounced: Option<Heading>,
}

impl<T: Copy + Default> SendRing<T> {
    /// `blocks` is a power of two, or 0.
    pub(super) fn new(blocks: u32, origin: u32) -> Self {
        let (posted, head) =
            (vec![Posted::default(); blocks as usize].into(), WorkCounter::new(origin));
        Self { posted, head, free_blocks: blocks, requests: 0, retired: 0, unannounced: None }
    }

    #[inline]
    pub(super) fn has_room(&self) -> bool {
        self.free_blocks >= Data::MAX_BLOCKS
    }

    pub(super) fn has_room_for(&self, requests: usize) -> bool {
        self.free_blocks as usize >= requests * Data::MAX_BLOCKS as usize
    }

    pub(super) fn has_room_for_binding(&self) -> bool {
        self.free_blocks >= BINDING_BLOCKS + Data::MAX_BLOCKS
    }

    #[inline]
    pub(super) fn outstanding(&self) -> usize {
        self.requests.wrapping_sub(self.retired).into()
    }

    #[inline]
    fn place(&self, block: u32) -> usize {
        block as usize & self.posted.len().wrapping_sub(1)
    }

    #[inline(always)]
    pub(super) fn post<D: Device>(
        &mut self,
        (ring, qpn): (&DmaRing<D, BLOCK>, u32),
        request: &Request,
        data: Data<'_>,
        note: T,
    ) {
        let mut writer = self.begin(ring, request);
        data.write(&mut writer);
        self.finish(writer, qpn, note);
    }

    pub(super) fn post_binding<D: Device>(
        &mut self,
        (ring, qpn): (&DmaRing<D, BLOCK>, u32),
        binding: &Binding,
        request: &Request,
        data: Data<'_>,
        note: T,
    ) {
        self.post_key_change((ring, qpn), binding);
        let mut writer = self.begin(ring, request);
        writer.small_fence();
        data.write(&mut writer);
        self.finish(writer, qpn, note);
    }

    // Kept out of line, so that a profile shows what a key costs.
    #[inline(never)]
    fn post_key_change<D: Device>(
        &mut self,
        (ring, qpn): (&DmaRing<D, BLOCK>, u32),
        &Binding { change, entry }: &Binding,
    ) {
        let operation = Operation::ChangeKey(change);
        let mut writer = self.begin(ring, &Request { operation, signalled: false, fenced: false });
        writer.pointer(entry);
        (1..change.entries).for_each(|_| writer.pointer(DataSegment::new(0, 0, 0)));
        self.finish(writer, qpn, T::default());
    }

    #[inline(always)]
    fn begin<'a, D: Device>(
        &self,
        ring: &'a DmaRing<D, BLOCK>,
        request: &Request,
    ) -> Writer<Blocks<'a, D>> {
        assert!(self.has_room(), "the request does not fit");
        let first = self.head.get();
        Writer::new(Blocks { ring, first, first_block: ring.entry(first) }, request)
    }

    #[inline(always)]
    fn finish(&mut self, writer: Writer<impl Sink>, qpn: u32, note: T) {
        let first = self.head.get();
        let (heading, blocks) = writer.finish(qpn, first as u16);
        self.posted[self.place(first)] =
            Posted { note, number: self.requests, blocks: blocks as u8 };
        self.requests = self.requests.wrapping_add(1);
        self.head = self.head.plus(blocks as u32);
        self.free_blocks -= blocks as u32;
        self.unannounced = Some(heading);
    }

    /// The count of blocks and the newest request, if the NIC has not been told of that.
    #[inline]
    pub(super) fn take_unannounced(&mut self) -> Option<(u32, Heading)> {
        self.unannounced.take().map(|newest| (self.head.get(), newest))
    }

    #[inline]
    pub(super) fn ended_by(&self, counter: u16) -> Result<usize, Error> {
        let (age, used) = (
            self.head.since(WorkCounter::new(counter.into())),
            self.posted.len() as u32 - self.free_blocks,
        );
        match self.posted.get(self.place(counter.into())) {
            Some(named) if (1..=used).contains(&age) && named.blocks > 0 => {
                Ok(usize::from(named.number.wrapping_sub(self.retired)) + 1)
            }
            _ => Err(Error::impossible("the work request that a completion names", counter)),
        }
    }

    /// The free blocks lie between the newest request and the oldest.
    #[inline]
    fn oldest_place(&self) -> usize {
        self.place(self.head.get() + self.free_blocks)
    }

    pub(super) fn oldest(&self) -> Option<&T> {
        self.posted.get(self.oldest_place()).filter(|it| it.blocks > 0).map(|it| &it.note)
    }

    #[inline]
    pub(super) fn retire(&mut self) -> Option<T> {
        let oldest = self.posted.get_mut(self.oldest_place()).filter(|it| it.blocks > 0)?;
        self.free_blocks += u32::from(std::mem::take(&mut oldest.blocks));
        self.retired = self.retired.wrapping_add(1);
        Some(oldest.note)
    }
}
