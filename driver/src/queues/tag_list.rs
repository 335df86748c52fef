//! The command queue pair through which the host edits an XRQ's tag list.

use tagwire_hal::Device;
use tagwire_ring::codes::tag_op;
use tagwire_ring::counter::Psn;
use tagwire_ring::wqe::{DataSegment, ListAction, Operation, Request};

use super::{CompletionQueue, Data, QueuePair, Remote, SharedQueue};
use crate::Error;

/// Appends need no answer, but one in this many gets one, to free the ring.
const SIGNAL_EVERY: u32 = 16;

/// Posts list operations in order. Drop it before its shared queue.
pub struct TagList<D: Device> {
    /// Each note is the completion that the request asked for.
    pair: QueuePair<D, Option<u8>>,
    unsignalled: u32,
}

impl<D: Device> TagList<D> {
    /// The most operations in flight: an append and a removal for each slot, a
    /// sync, and the appends that have not been answered for.
    fn blocks(tags: u16) -> u32 {
        2 * u32::from(tags) + 1 + 2 * SIGNAL_EVERY + Data::MAX_BLOCKS
    }

    /// The most completions that a list of `tags` can have waiting: two for
    /// each match, and one for each operation if the queue pair is flushed.
    pub fn max_completions(tags: u16) -> usize {
        2 * usize::from(tags) + Self::blocks(tags).next_power_of_two() as usize
    }

    /// Connects a command queue pair for `shared` to itself.
    pub fn new<const LEN: usize>(
        cq: &CompletionQueue<D>,
        shared: &SharedQueue<D, LEN>,
    ) -> Result<Self, Error> {
        let mut pair = QueuePair::reliable(cq, shared, Self::blocks(shared.tags()))?;
        pair.connect(&Remote {
            address: cq.path().port().address,
            qpn: pair.number(),
            mtu: 0,
            log_reads_served: 0,
            its_psn: Psn::default(),
            our_psn: Psn::default(),
        })?;
        Ok(Self { pair, unsignalled: 0 })
    }

    /// Posts `action`, with the count of unexpected messages `handled` and, for
    /// an append, its `buffer`. Removals and syncs always get a completion.
    pub fn post(&mut self, action: ListAction, handled: u16, buffer: Option<DataSegment>) {
        if !self.pair.has_room() {
            self.pair.nic().stop("it matches tags without finishing list operations".into());
            return;
        }
        self.unsignalled += 1;
        let answer = match action {
            ListAction::Append { .. } => {
                (self.unsignalled == SIGNAL_EVERY).then_some(tag_op::APPEND)
            }
            ListAction::Remove(_) => Some(tag_op::REMOVE),
            ListAction::Sync => Some(tag_op::NOOP),
        };
        if answer.is_some() {
            self.unsignalled = 0;
        }
        let operation = Operation::List(action, Some(handled));
        let request = Request { operation, signalled: answer.is_some(), fenced: false };
        self.pair.post(&request, Data { pointer: buffer, ..Data::default() }, answer);
    }

    /// Starts what has been posted.
    #[inline]
    pub fn ring(&mut self) {
        self.pair.ring();
    }

    /// Takes note of a completion for `op`. They name no request, and come in order.
    pub fn done(&mut self, op: u8) -> Result<(), Error> {
        match std::iter::from_fn(|| self.pair.retire()).flatten().next() {
            Some(expected) if expected == op => Ok(()),
            _ => Err(Error::impossible("the list operation that a completion names", op)),
        }
    }
}
