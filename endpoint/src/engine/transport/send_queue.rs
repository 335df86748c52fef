//! One queue pair's send queue, and its share of the pools that all connections use.
//!
//! Each has a reserve of its own and a cap in each pool, so a peer that is stopped delays no
//! other. Send-queue slots are pooled because every work request may need a completion, and the
//! completion queue must never overrun.

use std::sync::Arc;

use tagwire_driver::{Binding, Data, Error};
use tagwire_hal::{DmaBuffer, Span};
use tagwire_ring::wqe::{DataSegment, Operation, Request};

use super::{BOUNCE_LEN, QueuePair};
use crate::backend::{Backend, Nic};
use crate::buffer::Body;
use crate::engine::handles::WrContext;

pub(super) const SEND_BLOCKS: u32 = 256;
pub(super) const SHARED_SLOTS: usize = 3072;
pub(super) const RESERVED_SLOTS: usize = 2;
/// When slots are scarce, only queues with fewer than this get more.
const MODEST_SLOTS: usize = 16;
/// A queue asks for a completion this often, or after twice as many if they leave it half empty.
const SIGNAL_EVERY: usize = 32;
/// How many of the longest requests fill half a queue.
const HALF_QUEUE: usize = (SEND_BLOCKS / Data::MAX_BLOCKS / 2) as usize;
const SHARED_BOUNCE_BUFFERS: u8 = 128;
const BOUNCE_BUFFERS_PER_QUEUE: usize = 32;
/// While the pool is well stocked, a queue asks for its bounce buffers back this many at a time.
const BOUNCE_BUFFERS_PER_SIGNAL: usize = 8;
/// Stands for a queue's own bounce buffer, where the number of a shared one would.
const OWN: u8 = u8::MAX;

/// What the host remembers of a work request.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Wr {
    context: WrContext,
    bounce: Option<u8>,
}

pub(super) struct Pools {
    nic: Arc<Nic>,
    slots: usize,
    bounce: DmaBuffer<Backend>,
    free_bounce: Vec<u8>,
}

impl Pools {
    pub(super) fn new(nic: &Arc<Nic>) -> Result<Self, Error> {
        let bounce = DmaBuffer::new(nic.device(), usize::from(SHARED_BOUNCE_BUFFERS) * BOUNCE_LEN)?;
        let free_bounce = (0..SHARED_BOUNCE_BUFFERS).collect();
        Ok(Self { nic: Arc::clone(nic), slots: SHARED_SLOTS, bounce, free_bounce })
    }

    #[inline]
    fn are_scarce(&self) -> bool {
        self.slots <= SHARED_SLOTS / 2
    }

    /// If so, an idle queue may sit on a few bounce buffers.
    #[inline]
    fn has_spare_bounce(&self) -> bool {
        self.free_bounce.len() > usize::from(SHARED_BOUNCE_BUFFERS) / 2
    }

    /// Whether to look for completions before posting more. Slots stay scarce for as long as there
    /// are many peers, so one look serves many requests.
    #[inline]
    pub(super) fn need_reaping(&self) -> bool {
        self.are_scarce() && self.slots.is_multiple_of(SIGNAL_EVERY)
    }
}

pub(super) struct SendQueue {
    // Fields drop in order: the queue pair goes before the memory that it reads.
    pair: QueuePair,
    own_bounce: DmaBuffer<Backend>,
    own_bounce_is_free: bool,
    shared_bounce: usize,
    reserved_slots: usize,
    /// Requests since the last that asked for a completion.
    unsignalled: usize,
    /// Whether a send is among those.
    send_is_unsignalled: bool,
}

impl SendQueue {
    pub(super) fn new(
        nic: &Nic,
        begin: impl FnOnce() -> Result<QueuePair, Error>,
    ) -> Result<Self, Error> {
        Ok(Self {
            // This comes first: to drop a queue pair that has been begun is to wait for firmware.
            own_bounce: DmaBuffer::new(nic.device(), BOUNCE_LEN)?,
            pair: begin()?,
            own_bounce_is_free: true,
            shared_bounce: 0,
            reserved_slots: 0,
            unsignalled: 0,
            send_is_unsignalled: false,
        })
    }

    #[inline]
    pub(super) fn pair(&self) -> &QueuePair {
        &self.pair
    }

    #[inline]
    pub(super) fn pair_mut(&mut self) -> &mut QueuePair {
        &mut self.pair
    }

    /// No request may be outstanding.
    pub(super) fn into_pair(self) -> QueuePair {
        self.pair
    }

    #[inline]
    fn may_borrow_slot(&self, pools: &Pools) -> bool {
        pools.slots > SHARED_SLOTS / 4
            || (pools.slots > 0 && self.pair.outstanding() < MODEST_SLOTS)
    }

    /// Whether a request with `body` can be posted. If not, a completion is on its way.
    #[inline(always)]
    pub(super) fn has_room(&self, pools: &Pools, body: Body<'_>) -> bool {
        let has_bounce = || {
            self.own_bounce_is_free
                || (self.shared_bounce < BOUNCE_BUFFERS_PER_QUEUE && !pools.free_bounce.is_empty())
        };
        self.pair.has_room()
            && (self.may_borrow_slot(pools) || self.reserved_slots < RESERVED_SLOTS)
            && (matches!(body, Body::Inline(_) | Body::Registered(_)) || has_bounce())
    }

    /// Whether the pools have room for so many `inline` requests and so many that are `bounced`.
    pub(super) fn has_room_for(&self, pools: &Pools, inline: usize, bounced: usize) -> bool {
        self.pair.has_room_for(inline + bounced)
            && pools.slots > SHARED_SLOTS / 4 + inline + bounced
            && self.shared_bounce + bounced <= BOUNCE_BUFFERS_PER_QUEUE
            && pools.free_bounce.len() >= bounced
    }

    /// Like [`SendQueue::has_room`], for the two requests of [`SendQueue::post_binding`].
    pub(super) fn has_room_for_binding(&self, pools: &Pools) -> bool {
        let may_borrow_two = pools.slots > SHARED_SLOTS / 4 + 1;
        self.pair.has_room_for_binding()
            && (may_borrow_two || self.reserved_slots + 2 <= RESERVED_SLOTS)
    }

    /// Whether a completion is on its way, or would be if the peer were dead.
    #[inline]
    pub(super) fn expects_completion(&self) -> bool {
        self.pair.outstanding() > self.unsignalled
    }

    /// Whether a send is waiting for a completion that no request has asked for yet.
    #[inline]
    pub(super) fn has_unsignalled_send(&self) -> bool {
        self.send_is_unsignalled
    }

    /// Posts a request, for which there must be room.
    #[inline(always)]
    pub(super) fn post(
        &mut self,
        pools: &mut Pools,
        operation: Operation,
        header: &[u8],
        body: Body<'_>,
        context: WrContext,
    ) {
        let (inline, pointer, bounce) = match body {
            Body::Inline(inline) => (inline, None, None),
            Body::Registered(pointer) => (&[][..], Some(pointer), None),
            Body::Unregistered(bytes) => self.bounce(pools, bytes, bytes.len()),
            Body::Bounced(len) => self.bounce(pools, &[], len),
        };
        // A short send shares a later completion while an earlier one is on its way.
        let is_short_send = matches!(context, WrContext::Send(_)) && pointer.is_none();
        let is_awaited = match operation {
            Operation::Send(_) if is_short_send => !self.expects_completion(),
            Operation::Send(_) => {
                context.is_awaited() || bounce.is_some_and(|number| self.needs_back(pools, number))
            }
            _ => true,
        };
        let is_scarce = self.take_slot(pools);
        let signalled = is_awaited || is_scarce || self.is_signal_due();
        if signalled {
            (self.unsignalled, self.send_is_unsignalled) = (0, false);
        } else {
            self.unsignalled += 1;
            self.send_is_unsignalled |= is_short_send;
        }
        let request = Request { operation, signalled, fenced: false };
        self.pair.post(&request, Data { header, inline, pointer }, Wr { context, bounce });
    }

    #[inline(always)]
    fn is_signal_due(&self) -> bool {
        let count = self.unsignalled + 1;
        count >= SIGNAL_EVERY && (count == 2 * SIGNAL_EVERY || !self.pair.has_room_for(HALF_QUEUE))
    }

    /// Posts a binding, and behind it a SEND of inline `data`, whose completion stands for both.
    pub(super) fn post_binding(
        &mut self,
        pools: &mut Pools,
        binding: &Binding,
        data: Data<'_>,
        context: WrContext,
    ) {
        (0..2).for_each(|_| _ = self.take_slot(pools));
        (self.unsignalled, self.send_is_unsignalled) = (0, false);
        let request = Request { operation: Operation::Send(None), signalled: true, fenced: false };
        self.pair.post_binding(binding, &request, data, Wr { context, bounce: None });
    }

    /// Says whether slots are scarce. They come back only with a completion, and an idle queue
    /// must not sit on scarce ones.
    #[inline]
    fn take_slot(&mut self, pools: &mut Pools) -> bool {
        if !pools.are_scarce() {
            pools.slots -= 1;
            return false;
        }
        std::hint::cold_path();
        match self.may_borrow_slot(pools) {
            true => pools.slots -= 1,
            false => self.reserved_slots += 1,
        }
        true
    }

    /// Whether the request that has just taken this bounce buffer must ask for a completion.
    fn needs_back(&self, pools: &Pools, number: u8) -> bool {
        number == OWN
            || !pools.has_spare_bounce()
            || self.shared_bounce.is_multiple_of(BOUNCE_BUFFERS_PER_SIGNAL)
    }

    /// Takes a bounce buffer that begins with `bytes`, and names `len` of it.
    fn bounce(
        &mut self,
        pools: &mut Pools,
        bytes: &[u8],
        len: usize,
    ) -> (&'static [u8], Option<DataSegment>, Option<u8>) {
        let prefers_shared =
            pools.has_spare_bounce() && self.shared_bounce < BOUNCE_BUFFERS_PER_QUEUE;
        let number = if !prefers_shared && std::mem::take(&mut self.own_bounce_is_free) {
            OWN
        } else {
            self.shared_bounce += 1;
            pools.free_bounce.pop().expect("the caller has checked for room")
        };
        let (span, iova) = self.locate(pools, number);
        span.write(0, bytes);
        (&[], Some(pools.nic.segment(iova, len)), Some(number))
    }

    fn locate<'a>(&'a self, pools: &'a Pools, number: u8) -> (Span<'a>, u64) {
        let (memory, offset) = match number {
            OWN => (&self.own_bounce, 0),
            shared => (&pools.bounce, usize::from(shared) * BOUNCE_LEN),
        };
        (memory.span().part(offset, BOUNCE_LEN), memory.iova() + offset as u64)
    }

    /// What the oldest request is for, and its bounce buffer if it has one.
    pub(super) fn oldest<'a>(&'a self, pools: &'a Pools) -> Option<(WrContext, Option<Span<'a>>)> {
        let wr = self.pair.oldest()?;
        Some((wr.context, wr.bounce.map(|number| self.locate(pools, number).0)))
    }

    /// Frees all that the oldest request held, and says what it was for.
    #[inline]
    pub(super) fn retire(&mut self, pools: &mut Pools) -> Option<WrContext> {
        let wr = self.pair.retire()?;
        match self.reserved_slots {
            0 => pools.slots += 1,
            _ => self.reserved_slots -= 1,
        }
        match wr.bounce {
            None => {}
            Some(OWN) => self.own_bounce_is_free = true,
            Some(shared) => {
                self.shared_bounce -= 1;
                pools.free_bounce.push(shared);
            }
        }
        Some(wr.context)
    }
}
