//! The queue pair for handshakes, and the datagrams that wait for room in it.

use std::collections::VecDeque;

use tagwire_driver::{CompletionQueue, DatagramQueue, Destination, Error};
use tagwire_ring::cqe::Outcome;

use crate::backend::Backend;

/// Past this many, a datagram is lost, as any may be.
const MAX_WAITING: usize = 4096;

pub(super) struct Datagrams {
    queue: DatagramQueue<Backend>,
    waiting: VecDeque<(Destination, u32, Box<[u8]>)>,
}

impl Datagrams {
    pub(super) fn new(cq: &CompletionQueue<Backend>, qkey: u32) -> Result<Self, Error> {
        Ok(Self { queue: DatagramQueue::new(cq, qkey)?, waiting: VecDeque::new() })
    }

    pub(super) fn qpn(&self) -> u32 {
        self.queue.qpn()
    }

    /// How many more to send unasked. The rest of the room is for answers.
    pub(super) fn room(&self) -> usize {
        (MAX_WAITING / 2).saturating_sub(self.waiting.len())
    }

    /// Whether all have left.
    pub(super) fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.queue.is_idle()
    }

    pub(super) fn send(&mut self, to: Destination, qpn: u32, bytes: &[u8]) {
        if self.waiting.len() < MAX_WAITING {
            self.waiting.push_back((to, qpn, bytes.into()));
            self.post_waiting();
        }
    }

    fn post_waiting(&mut self) {
        while let Some((to, qpn, bytes)) = self.waiting.pop_front_if(|_| self.queue.has_room()) {
            self.queue.send(to, qpn, &bytes);
        }
    }

    /// Takes one of its completions, and gives the datagram if one has come.
    pub(super) fn complete(&mut self, outcome: Outcome) -> Result<Option<Vec<u8>>, Error> {
        self.queue.complete(outcome).inspect(|_| self.post_waiting())
    }
}
