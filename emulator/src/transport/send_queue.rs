//! Where a queue pair's work requests come from, and which are in flight.

use std::collections::VecDeque;

use tagwire_hal::{Access, Fifo, Span};
use tagwire_ring::Malformed;
use tagwire_ring::codes::doorbell;
use tagwire_ring::counter::{Psn, WorkCounter};
use tagwire_ring::tag_header::{RendezvousHeader, TagHeader};
use tagwire_ring::wqe::{BLOCK, Heading, MAX_BYTES, Operation, Request, Service, Wqe, Writer};
use zerocopy::FromBytes;

use crate::host::{Fault, Memory, Ring};

/// Why a work request could not be fetched.
#[derive(Clone, Copy, Debug, thiserror::Error)]
pub(crate) enum BadRequest {
    #[error(transparent)]
    Unreadable(#[from] Fault),
    #[error(transparent)]
    Malformed(#[from] Malformed),
    #[error("{0}")]
    Invalid(&'static str),
}

/// A matched rendezvous that the NIC is carrying out.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Rendezvous {
    pub(crate) slot: u16,
    pub(crate) header: TagHeader,
    pub(crate) source: RendezvousHeader,
}

#[derive(Debug)]
pub(crate) enum Source {
    /// The driver's ring.
    Host { ring: Ring, start: usize, blocks: u32 },
    /// Requests of one block that the NIC writes for itself, from the oldest unfinished.
    Own(VecDeque<([u8; BLOCK], Option<Rendezvous>)>),
}

/// A request whose first packet has left.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Work {
    pub(crate) counter: WorkCounter,
    pub(crate) opcode: u8,
    pub(crate) signalled: bool,
    pub(crate) done: bool,
    pub(crate) psn: Psn,
    /// For a READ or an atomic operation, the bytes that have come back.
    pub(crate) read: Option<u32>,
}

#[derive(Debug)]
pub(crate) struct SendQueue {
    pub(crate) source: Source,
    /// The end of what doorbells have announced.
    pub(crate) announced: WorkCounter,
    /// The request being sent, and how much of it has been.
    pub(crate) next: WorkCounter,
    pub(crate) sent: u32,
    pub(crate) psn: Psn,
    pub(crate) in_flight: Fifo<Work>,
    /// How many requests have left the front of `in_flight`, which numbers the rest.
    pub(crate) finished: u32,
    pub(crate) reads: u32,
}

impl SendQueue {
    pub(crate) fn new(source: Source) -> Self {
        let (announced, next, psn, in_flight) = Default::default();
        Self { source, announced, next, sent: 0, psn, in_flight, finished: 0, reads: 0 }
    }

    /// Forgets every request, and starts again from the first block.
    pub(crate) fn rewind(&mut self) {
        if let Source::Own(requests) = &mut self.source {
            requests.clear();
        }
        self.in_flight.truncate(0);
        (self.announced, self.next, self.sent, self.psn, self.reads) = Default::default();
    }

    #[inline]
    pub(crate) fn has_unsent(&self) -> bool {
        self.next != self.announced
    }

    /// The first block that the NIC may still read.
    #[inline]
    pub(crate) fn oldest(&self) -> WorkCounter {
        self.in_flight.front().map_or(self.next, |work| work.counter)
    }

    /// Takes note of a doorbell for the request at `counter`.
    #[inline(always)]
    pub(crate) fn announce(&mut self, memory: &Memory, counter: u16) -> Result<(), BadRequest> {
        let Source::Host { ring, blocks, .. } = &self.source else {
            return Err(BadRequest::Invalid("it has no send queue"));
        };
        let record = WorkCounter::new(ring.record(memory, doorbell::SND_DBR)?);
        // Over a bus, a doorbell can arrive when the record has moved on by any amount.
        if !(1..=1 << 15).contains(&record.since(WorkCounter::new(counter.into()))) {
            return Err(BadRequest::Invalid("its doorbell is ahead of its doorbell record"));
        }
        if record.since(self.oldest()) > *blocks || record.since(self.announced) > *blocks {
            return Err(BadRequest::Invalid("its send queue overran"));
        }
        self.announced = record;
        Ok(())
    }

    /// Adds a request of the NIC's own, whose data `add_data` writes.
    pub(crate) fn post_own(
        &mut self,
        qpn: u32,
        operation: Operation,
        add_data: impl FnOnce(&mut Writer<&mut [u8; MAX_BYTES]>),
        rendezvous: Option<Rendezvous>,
    ) {
        let Source::Own(requests) = &mut self.source else { return };
        let mut scratch = [0; MAX_BYTES];
        let mut writer =
            Writer::new(&mut scratch, &Request { operation, signalled: true, fenced: false });
        add_data(&mut writer);
        writer.finish(qpn, self.announced.get() as u16);
        requests.push_back((scratch.as_chunks().0[0], rendezvous));
        self.announced = self.announced.plus(1);
    }

    /// The next `count` blocks to be sent, if they are announced and lie in a row in a host's ring.
    #[inline(always)]
    pub(crate) fn next_blocks_of_host<'a>(
        &self,
        memory: &'a Memory,
        count: u32,
    ) -> Option<Span<'a>> {
        let Source::Host { ring, start, blocks } = &self.source else { return None };
        let (index, len) = (self.next.index(*blocks), count as usize);
        let fits = match count {
            1 => self.has_unsent(),
            _ => count <= self.announced.since(self.next) && index + len <= *blocks as usize,
        };
        ring.known_entry(memory, start + index * BLOCK, len * BLOCK).filter(|_| fits)
    }

    /// Reads one block. It is read anew for each packet, as late as a card may.
    pub(crate) fn read_block(
        &self,
        memory: &Memory,
        at: WorkCounter,
        block: &mut [u8; BLOCK],
    ) -> Result<(), BadRequest> {
        match &self.source {
            Source::Host { ring, start, blocks } => {
                ring.entry(memory, start + at.index(*blocks) * BLOCK, BLOCK, Access::Read)?
                    .load_into(0, block);
            }
            Source::Own(requests) => *block = requests[at.since(self.oldest()) as usize].0,
        }
        Ok(())
    }

    /// The blocks of the announced request at `counter`, as far as they can be told.
    pub(crate) fn blocks_at(&self, memory: &Memory, counter: WorkCounter) -> u32 {
        let mut block = [0; BLOCK];
        let blocks =
            self.read_block(memory, counter, &mut block).map_or(1, |()| heading(&block).blocks());
        blocks.clamp(1, self.announced.since(counter))
    }

    /// Copies the announced request at `counter` into `scratch`, and parses it.
    pub(crate) fn fetch<'a>(
        &self,
        memory: &Memory,
        counter: WorkCounter,
        service: Service,
        scratch: &'a mut [[u8; BLOCK]; MAX_BYTES / BLOCK],
    ) -> Result<Wqe<'a>, BadRequest> {
        self.read_block(memory, counter, &mut scratch[0])?;
        let heading = heading(&scratch[0]);
        if u32::from(heading.counter()) != counter.get() {
            return Err(BadRequest::Invalid("a request has another's index, or was overwritten"));
        }
        if heading.blocks() > self.announced.since(counter) {
            return Err(BadRequest::Invalid("a request reaches past the doorbell record"));
        }
        for number in 1..heading.blocks() {
            self.read_block(memory, counter.plus(number), &mut scratch[number as usize])?;
        }
        Ok(Wqe::parse(scratch.as_flattened(), service)?)
    }
}

#[inline]
fn heading(block: &[u8; BLOCK]) -> Heading {
    Heading::read_from_prefix(block).map_or(Heading::new(), |(heading, _)| heading)
}
