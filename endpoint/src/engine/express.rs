//! The common cases of a small message, in straight lines.
//!
//! Each checks first. If anything is unusual it changes nothing and says so, and
//! its caller takes the general way, which would have given the same result.

use tagwire_matching::{Arrival, Label};
use tagwire_ring::codes::header_op;
use tagwire_ring::cqe::{Payload, Route};
use tagwire_ring::tag_header::TagHeader;
use tagwire_ring::wqe::ShortHead;

use super::Engine;
use super::connection::Phase;
use super::credit::cost;
use super::protocol::{EAGER_MAX, HEADER, WITH_DATA, eager};
use super::queues::Ticket;
use super::waiting::Waiting;
use crate::{Buffer, Envelope, Header, Kind, Peer, Request, Selector};

impl Engine {
    /// The connection to `peer`, if a message of `len` bytes can leave on it now, in one block.
    #[inline(always)]
    fn clear_for_short(&self, peer: Peer, header: Header, len: usize) -> Option<usize> {
        let index = self.links.shortcut(peer)?;
        let connection = &self.connections[index];
        let clear = len <= ShortHead::MAX_PAYLOAD
            && !header.synchronous
            && header.tag <= self.options.max_tag
            && self.refusal.is_none()
            && connection.phase == Phase::Ready
            && connection.backlog.is_empty()
            && connection.purse.covers(len)
            && connection.outbox.has_ample_room(&self.pools);
        clear.then_some(index)
    }

    #[inline(always)]
    pub(crate) fn inject_express(&mut self, peer: Peer, header: Header, bytes: &[u8]) -> bool {
        let Some(index) = self.clear_for_short(peer, header, bytes.len()) else { return false };
        let connection = &mut self.connections[index];
        connection.purse.spend(bytes.len());
        self.stats.sent_eager += 1;
        let head = eager(header, connection.our_number);
        connection.outbox.send_short(&mut self.pools, head, bytes, None);
        true
    }

    /// If it succeeds, it leaves `buffer` empty.
    #[inline(always)]
    pub(crate) fn send_express(
        &mut self,
        peer: Peer,
        header: Header,
        buffer: &mut Buffer,
        ticket: Ticket,
    ) -> bool {
        let Some(index) = self.clear_for_short(peer, header, buffer.len()) else { return false };
        let connection = &mut self.connections[index];
        if connection.sends_unread == self.options.send_limit || buffer.is_vectored() {
            return false;
        }
        connection.sends_unread += 1;
        connection.awaited += 1;
        connection.purse.spend(buffer.len());
        self.queues[ticket.queue as usize].others += 1;
        self.stats.unfinished_sends += 1;
        self.stats.sent_eager += 1;
        let (id, send) = self.sends.occupy();
        send.begin(Kind::Send, peer, header, buffer, ticket);
        let head = eager(header, connection.our_number);
        connection.outbox.send_short(&mut self.pools, head, &send.loan.buffer, Some(id));
        true
    }

    /// Posts a receive that is too short for the NIC. If it succeeds, it leaves `buffer` empty.
    #[inline(always)]
    pub(crate) fn receive_express(
        &mut self,
        selector: Selector,
        buffer: &mut Buffer,
        ticket: Ticket,
    ) -> Option<Request> {
        let connection = match selector.source {
            Some(peer) => Some(&mut self.connections[self.links.shortcut(peer)?]),
            None => None,
        };
        let queue = &mut self.queues[ticket.queue as usize];
        let pattern = selector.masked(self.options.max_tag);
        let clear = selector.tagged
            && selector.is_within(self.options.max_tag)
            && self.refusal.is_none()
            && queue.receives < self.options.receive_limit
            && !self.matcher.has_message_for(pattern)
            && self.receives.declines_at_once(buffer.size());
        if !clear {
            return None;
        }
        queue.receives += 1;
        if let Some(connection) = connection {
            connection.awaited += 1;
        }
        let request = self.fill_in_receive(buffer, ticket, selector.source, 0);
        self.matcher.post(request.index, pattern, false, &mut self.receives);
        self.note_posted();
        Some(request)
    }

    /// What a probe finds, unless it names a source that has no connection.
    #[inline(always)]
    pub(crate) fn probe_express(&mut self, selector: Selector) -> Option<Option<Envelope>> {
        if self.refusal.is_some() || !selector.is_within(self.options.max_tag) {
            return None;
        }
        if let Some((label, message)) = self.matcher.peek(&selector.masked(self.options.max_tag)) {
            return Some(Some(Envelope::new(label, message.len(), message.data)));
        }
        if let Some(peer) = selector.source {
            self.connections[self.links.shortcut(peer)?].probed = true;
        }
        self.misses += 1;
        Some(None)
    }

    /// Takes in a tagged eager message that leaves its sender plenty of credit.
    #[inline(always)]
    pub(super) fn accept_express(
        &mut self,
        index: usize,
        buffer: u16,
        payload: Payload,
        route: Route,
    ) -> bool {
        let (connection, bytes) = (&mut self.connections[index], self.shared.buffer(buffer));
        let len = (payload.len as usize).wrapping_sub(HEADER);
        let (header, body): (TagHeader, _) = (bytes.load(0), bytes.part(HEADER, EAGER_MAX));
        let clear = header.opcode == header_op::EAGER
            && len <= EAGER_MAX
            && payload.immediate.is_none_or(|immediate| immediate == WITH_DATA)
            && connection.phase == Phase::Ready
            && connection.account.charge_if_ample(cost(len));
        if !clear {
            return false;
        }
        let label =
            Label { tag: header.tag.get() & self.options.max_tag, source: connection.peer.0 };
        let (data, body) = (payload.immediate.map(|_| header.context.get()), body.part(0, len));
        let (counted, storage) = (route == Route::Unexpected, &mut self.storage);
        let keep = move |body| Waiting { data, content: storage.keep(body) };
        let Arrival::Matched(id, _) =
            self.matcher.arrive(label, body, counted, keep, &mut self.receives)
        else {
            self.hold(index, cost(len));
            return true;
        };
        self.budget.refund(cost(len));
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
