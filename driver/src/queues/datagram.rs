//! An unreliable-datagram queue pair for short messages.

use tagwire_hal::{Device, DmaBuffer, barrier};
use tagwire_ring::ROUTING_HEADER;
use tagwire_ring::codes::{doorbell, syndrome};
use tagwire_ring::counter::WorkCounter;
use tagwire_ring::cqe::Outcome;
use tagwire_ring::wqe::{Operation, Request, SEGMENT};

use super::{CompletionQueue, Data, QueuePair};
use crate::path::Addressing;
use crate::{Destination, Error};

/// Hundreds of peers may each ask something while their process has the core and ours has not.
const BUFFERS: u32 = 512;
const SEND_BLOCKS: u32 = 128;
/// A longer datagram would fail the queue pair, so each buffer takes a whole MTU.
const BUFFER_LEN: usize = 4096 + 64;
/// But they overlap. A datagram that is longer than ours spoils only others, and any may be lost.
const STRIDE: usize = (ROUTING_HEADER + Data::MAX_INLINE).next_multiple_of(64);

/// Sends and receives datagrams of up to [`Data::MAX_INLINE`] bytes. Any may be lost.
pub struct DatagramQueue<D: Device> {
    pair: QueuePair<D, ()>,
    buffers: DmaBuffer<D>,
    qkey: u32,
    addressing: Addressing,
    received: WorkCounter,
}

impl<D: Device> DatagramQueue<D> {
    /// The most completions that one can have waiting.
    pub const MAX_COMPLETIONS: usize = (BUFFERS + SEND_BLOCKS) as usize;

    /// A queue pair that talks to others with the same `qkey`.
    pub fn new(cq: &CompletionQueue<D>, qkey: u32) -> Result<Self, Error> {
        let buffers = DmaBuffer::new(cq.nic().device(), BUFFERS as usize * STRIDE + BUFFER_LEN)?;
        let pair = QueuePair::datagram(cq, qkey, BUFFERS, SEND_BLOCKS)?;
        for index in 0..BUFFERS as usize {
            let iova = buffers.iova() + (index * STRIDE) as u64;
            pair.memory()
                .memory()
                .span()
                .store(index * SEGMENT, &cq.nic().segment(iova, BUFFER_LEN));
        }
        let received = WorkCounter::new(cq.nic().device().counter_origin());
        let mut queue = Self { pair, buffers, qkey, addressing: cq.path().addressing(), received };
        queue.post_buffers();
        queue.pair.start_unconnected()?;
        Ok(queue)
    }

    /// The number that peers and completions know it by.
    #[inline]
    pub fn qpn(&self) -> u32 {
        self.pair.number()
    }

    /// Whether a datagram would leave now.
    pub fn has_room(&self) -> bool {
        self.pair.has_room()
    }

    /// Whether all that were sent have left.
    pub fn is_idle(&self) -> bool {
        self.pair.outstanding() == 0
    }

    /// Sends `bytes`, or loses them if there is no room.
    pub fn send(&mut self, to: Destination, qpn: u32, bytes: &[u8]) {
        if self.pair.has_room() {
            let vector = self.addressing.vector(to, [self.qpn(), qpn], self.qkey);
            let operation = Operation::SendTo(vector, None);
            let request = Request { operation, signalled: true, fenced: false };
            self.pair.post(&request, Data { inline: bytes, ..Data::default() }, ());
            self.pair.ring();
        }
    }

    /// Takes note of one of this queue pair's completions, and gives the datagram if it is one.
    pub fn complete(&mut self, outcome: Outcome) -> Result<Option<Vec<u8>>, Error> {
        match outcome {
            Outcome::Sent { counter, .. } => {
                for _ in 0..self.pair.ended_by(counter)? {
                    self.pair.retire();
                }
                Ok(None)
            }
            Outcome::Received { counter, payload, .. } => self.take(counter, payload.len).map(Some),
            Outcome::SendFailed { syndrome: why, .. }
            | Outcome::ReceiveFailed { syndrome: why, .. } => {
                let why = syndrome::name(why);
                Err(self.pair.nic().stop(format!("a datagram queue pair failed with {why}")))
            }
            _ => Err(Error::impossible("the queue pair of a tag-matching completion", self.qpn())),
        }
    }

    fn take(&mut self, counter: u16, len: u32) -> Result<Vec<u8>, Error> {
        let index = self.received.index(BUFFERS);
        if WorkCounter::new(counter.into()).index(BUFFERS) != index {
            return Err(Error::impossible("the buffer that a datagram is in", counter));
        }
        if !(ROUTING_HEADER..=BUFFER_LEN).contains(&(len as usize)) {
            return Err(Error::impossible("a datagram's length", len));
        }
        let mut bytes = vec![0; len as usize - ROUTING_HEADER];
        self.buffers.span().read(index * STRIDE + ROUTING_HEADER, &mut bytes);
        barrier::from_device();
        self.received = self.received.plus(1);
        self.post_buffers();
        Ok(bytes)
    }

    /// The ring never changes, so posting is only counting.
    fn post_buffers(&self) {
        barrier::to_device();
        self.pair
            .memory()
            .record()
            .store_be32(4 * doorbell::RCV_DBR, self.received.plus(BUFFERS).get());
    }
}
