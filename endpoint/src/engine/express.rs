//! The common cases of a small message, in straight lines.
//!
//! Each checks first. If anything is unusual it changes nothing and says so, and
//! its caller takes the general way, which would have given the same result.

use tagwire_hal::{Device, Idle, Span};
use tagwire_matching::{Arrival, Label};
use tagwire_ring::codes::header_op;
use tagwire_ring::cqe::{Payload, Route};
use tagwire_ring::tag_header::TagHeader;
use tagwire_ring::wqe::{Operation, ShortHead};
use zerocopy::IntoBytes;

use super::connection::{Connection, Phase};
use super::credit::cost;
use super::lane::LANE_SLOTS;
use super::outbox::Meaning;
use super::protocol::{EAGER_MAX, HEADER, WITH_DATA, eager};
use super::queues::{Injector, Ticket};
use super::transmit::body;
use super::waiting::Waiting;
use super::{Engine, Options};
use crate::{Buffer, Completion, Envelope, Header, Kind, MAX_INJECT, Peer, Request, Selector};

/// The longest payload whose work request is one block.
pub(crate) const ONE_BLOCK: usize = ShortHead::MAX_PAYLOAD;

/// What the last general call has found to be safe, for the express calls that follow it.
pub(super) struct Express {
    /// The context whose polls have only the lane to look at.
    reader: u32,
    /// How many receives the lane may hold.
    room: usize,
}

impl Express {
    pub(super) const CLOSED: Self = Self { reader: u32::MAX, room: 0 };
}

/// A tagged eager message that leaves its sender plenty of credit.
pub(super) struct PlainEager<'a> {
    pub(super) label: Label,
    pub(super) data: Option<u32>,
    pub(super) body: Span<'a>,
    pub(super) cost: usize,
}

impl<'a> PlainEager<'a> {
    #[inline(always)]
    pub(super) fn parse(
        from: &Connection,
        bytes: Span<'a>,
        payload: Payload,
        options: &Options,
    ) -> Option<Self> {
        let len = Some(payload.len.wrapping_sub(HEADER as u32) as usize)
            .filter(|&len| len <= EAGER_MAX)?;
        let (header, cost): (TagHeader, _) = (bytes.load(0), cost(len));
        let data = match payload.immediate {
            None => None,
            Some(WITH_DATA) => Some(header.context.get()),
            Some(_) => return None,
        };
        let is_one = header.opcode == header_op::EAGER
            && from.phase == Phase::Ready
            && from.account.is_ample(cost);
        let label = Label { tag: header.tag.get() & options.max_tag, source: from.peer.0 };
        is_one.then(|| Self { label, data, body: bytes.part(HEADER, len), cost })
    }
}

impl Engine {
    /// Begins a general call, which may change anything.
    #[inline(always)]
    pub(crate) fn close_express(&mut self) {
        self.express = Express::CLOSED;
        self.lane.forget_matcher();
    }

    /// Ends a general call of the context `id`, whose next calls may then be express.
    #[inline]
    pub(crate) fn open_express(&mut self, id: u32) {
        let queue = &self.queues[id as usize];
        let lane_is_taken = self.lane.queue != id && !self.lane.is_empty();
        if lane_is_taken || self.refusal.is_some() || queue.task.is_some() {
            return;
        }
        let older = self.matcher.posted();
        (self.lane.queue, self.lane.is_alone) = (id, older == 0);
        // A new peak is left for a general call to count.
        let below_peak = (self.stats.posted_receives_peak as usize).saturating_sub(older);
        self.express.room =
            LANE_SLOTS.min(self.options.receive_limit - queue.receives).min(below_peak);
        if queue.completions.is_empty() && !queue.has_descriptor() && self.tasks_due() == 0 {
            self.express.reader = id;
        }
    }

    /// Whether the context `queue` may poll and probe by express calls.
    #[inline(always)]
    pub(crate) fn is_express_for(&self, queue: u32) -> bool {
        self.express.reader == queue
    }

    /// Polls, and gives the oldest completion if there is one.
    #[inline(always)]
    pub(crate) fn next_express(&mut self) -> Option<Option<Completion>> {
        if !self.device_had_turn && self.nic.device().idle() == Idle::Yield {
            self.owed = Idle::Yield;
            return None;
        }
        let Some(raw) = self.cq.glance() else {
            self.device_had_turn = false;
            return Some(None);
        };
        self.device_had_turn = true;
        self.take_from_lane(&raw).map(Some)
    }

    /// Polls, and gives completions to `each` while it says to go on. If this fails, it gave none.
    #[inline(always)]
    pub(crate) fn read_express(&mut self, mut each: impl FnMut(Completion) -> bool) -> Option<()> {
        let Some(first) = self.next_express()? else { return Some(()) };
        let mut goes_on = each(first);
        while goes_on
            && !self.lane.is_empty()
            && let Some(raw) = self.cq.glance()
        {
            let Some(completion) = self.take_from_lane(&raw) else { break };
            goes_on = each(completion);
        }
        Some(())
    }

    /// The connection that an eager message can leave on now, given credit.
    #[inline(always)]
    fn clear_to_send(&self, peer: Peer, header: Header) -> Option<usize> {
        let index = self.links.shortcut(peer)?;
        let connection = self.connections.get(index)?;
        let clear = !header.synchronous
            && !header.confirmed
            && header.tag <= self.options.max_tag
            && connection.phase == Phase::Ready
            && connection.backlog.is_empty()
            && connection.outbox.has_ample_room(&self.pools);
        clear.then_some(index)
    }

    /// Injects up to `MOST` bytes. The code for [`ONE_BLOCK`] is much the shortest.
    #[inline(always)]
    pub(crate) fn inject_express<const MOST: usize>(
        &mut self,
        peer: Peer,
        header: Header,
        bytes: &[u8],
        injector: Injector,
    ) -> Option<()> {
        let index = self.clear_to_send(peer, header).filter(|_| bytes.len() <= MOST)?;
        let connection = &mut self.connections[index];
        connection.purse.pay(bytes.len())?;
        self.stats.sent_eager += 1;
        let head = eager(header, connection.our_number);
        connection.outbox.send_short(&mut self.pools, head, bytes, Meaning::Injected(injector));
        Some(())
    }

    /// Sends up to `MOST` bytes, at most [`EAGER_MAX`]. If it succeeds, it leaves `buffer` empty.
    #[inline(always)]
    pub(crate) fn send_express<const MOST: usize>(
        &mut self,
        peer: Peer,
        header: Header,
        buffer: &mut Buffer,
        ticket: Ticket,
    ) -> Option<()> {
        let len = Some(buffer.len()).filter(|&len| len <= MOST && !buffer.is_vectored())?;
        let index = self.clear_to_send(peer, header)?;
        let connection = &mut self.connections[index];
        let needs_chunk = len > MAX_INJECT && !connection.outbox.has_chunk(&self.pools);
        if connection.sends_unread == self.options.send_limit || needs_chunk {
            return None;
        }
        connection.purse.pay(len)?;
        connection.sends_unread += 1;
        connection.awaited += 1;
        self.queues[ticket.queue as usize].others += 1;
        self.stats.unfinished_sends += 1;
        self.stats.sent_eager += 1;
        let (id, send) = self.sends.occupy();
        send.begin(Kind::Send, peer, header, buffer, ticket);
        let (outbox, head) = (&mut connection.outbox, eager(header, connection.our_number));
        if len <= MAX_INJECT {
            outbox.send_short(&mut self.pools, head, &send.loan.buffer[..len], Meaning::Sent(id));
        } else {
            let body = body::<TagHeader>(&self.nic, &send.loan, 0..len, &mut self.scratch);
            outbox.post(
                &mut self.pools,
                Operation::Send(head.0),
                head.1.as_bytes(),
                body,
                Meaning::Sent(id),
            );
            outbox.pair.ring();
        }
        Some(())
    }

    /// Posts a receive that is too short for the NIC. If it succeeds, it leaves `buffer` empty.
    #[inline(always)]
    pub(crate) fn receive_express(
        &mut self,
        selector: Selector,
        buffer: &mut Buffer,
        ticket: Ticket,
    ) -> Option<Request> {
        let pattern = selector.masked(self.options.max_tag);
        let clear = self.lane.queue == ticket.queue
            && self.lane.len() < self.express.room
            && selector.tagged
            && selector.is_within(self.options.max_tag)
            && selector.source.is_none_or(|peer| self.links.shortcut(peer).is_some())
            && !self.matcher.has_message_for(pattern)
            && self.receives.is_too_short(buffer.size());
        clear.then(|| self.lane.push(pattern, buffer, ticket.token))
    }

    /// What a probe finds, if the NIC has no news and any source that it names is connected.
    #[inline(always)]
    pub(crate) fn probe_express(&mut self, selector: Selector) -> Option<Option<Envelope>> {
        if !selector.is_within(self.options.max_tag) {
            return None;
        }
        self.owed = self.nic.device().idle();
        if self.owed == Idle::Yield || self.cq.is_ready() {
            return None;
        }
        self.device_had_turn = true;
        if let Some((label, message)) = self.matcher.peek(&selector.masked(self.options.max_tag)) {
            return Some(Some(Envelope::new(label, message.len(), message.data)));
        }
        if let Some(peer) = selector.source {
            self.connections[self.links.shortcut(peer)?].probed = true;
        }
        self.misses += 1;
        Some(None)
    }

    /// Takes in a [`PlainEager`] message. The lane has been merged.
    #[inline(always)]
    pub(super) fn accept_express(
        &mut self,
        index: usize,
        buffer: u16,
        payload: Payload,
        route: Route,
    ) -> bool {
        let (connection, bytes) = (&mut self.connections[index], self.shared.buffer(buffer));
        let Some(PlainEager { label, data, body, cost }) =
            PlainEager::parse(connection, bytes, payload, &self.options)
        else {
            return false;
        };
        let len = body.size();
        connection.account.spend(cost);
        let (counted, storage) = (route == Route::Unexpected, &mut self.storage);
        let keep = move |body| Waiting { data, content: storage.keep(body) };
        let Arrival::Matched(id, _) =
            self.matcher.arrive(label, body, counted, keep, &mut self.receives)
        else {
            self.hold(index, cost);
            return true;
        };
        self.budget.refund(cost);
        self.stats.matched_software += 1;
        let receive = &mut self.receives.table[id as usize];
        // A receive that names a source has named this one.
        connection.awaited -= usize::from(receive.peer.take().is_some());
        receive.message =
            Envelope { peer: connection.peer, tag: label.tag, len, data, tagged: true };
        receive.loan.buffer.fill(0, body);
        self.end_receive(id);
        true
    }
}
