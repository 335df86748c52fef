//! The newest short receives of one context, while their messages come in order.
//!
//! A receive in the lane has no record in the table, and the matcher does not know of it. If the
//! next message is for the oldest, a poll copies it and hands it straight out. Whatever else
//! needs to see receives first has the lane [merged](Engine::merge_lane) into the table.

use tagwire_matching::{Label, Matcher, Pattern};
use tagwire_ring::cqe::{RawCqe, Unmatched};

use super::Engine;
use super::express::PlainEager;
use super::offload::Receives;
use super::queues::Ticket;
use super::receiving::Receive;
use super::table::Table;
use super::waiting::Waiting;
use crate::{Buffer, Completion, Envelope, Kind, Peer, Request};

pub(super) const LANE_SLOTS: usize = 128;

const NO_LABEL: Label = Label { tag: 0, source: Peer::NOBODY.0 };

struct Slot {
    pattern: Pattern,
    /// Empty while the slot is free.
    buffer: Buffer,
    token: u64,
    /// The number that it will have in the table, so that its request stays good.
    id: u32,
}

pub(super) struct Lane {
    slots: Box<[Slot; LANE_SLOTS]>,
    /// Serial numbers, whose low bits choose a slot.
    first: u64,
    pub(super) end: u64,
    origin: u64,
    merged: u64,
    /// Whether the NIC has a tag list.
    listed: bool,
    route: Unmatched,
    /// The context whose receives these are.
    pub(super) queue: u32,
    /// Whether the matcher has no receives, all of which would be older.
    pub(super) is_alone: bool,
    /// The last label that fitted none of them.
    passed: Label,
}

impl Lane {
    pub(super) fn new(table: &mut Table<Receive>, listed: bool) -> Self {
        let pattern = Pattern::untagged(None);
        let slot = |_| Slot { pattern, buffer: Buffer::default(), token: 0, id: table.reserve() };
        // A request of another domain is then not taken for one of ours. It starts in the first
        // slot all the same, so that a seeded run replays exactly.
        let first = fastrand::u64(..1 << 55) * LANE_SLOTS as u64;
        let slots = Box::new(std::array::from_fn(slot));
        Self {
            slots,
            first,
            end: first,
            origin: first,
            merged: 0,
            listed,
            route: Unmatched::new(listed),
            queue: 0,
            is_alone: false,
            passed: NO_LABEL,
        }
    }

    /// To be called before the matcher may gain a receive.
    #[inline(always)]
    pub(super) fn forget_matcher(&mut self) {
        (self.is_alone, self.passed.source) = (false, NO_LABEL.source);
    }

    /// How many receives it has had, and how many of those have completed in it.
    pub(super) fn totals(&self) -> (u64, u64) {
        (self.end - self.origin, self.first - self.origin - self.merged)
    }

    #[inline(always)]
    pub(super) fn len(&self) -> usize {
        (self.end - self.first) as usize
    }

    #[inline(always)]
    pub(super) fn is_empty(&self) -> bool {
        self.first == self.end
    }

    /// There must be room. It leaves `buffer` empty.
    #[inline(always)]
    pub(super) fn push(&mut self, pattern: Pattern, buffer: &mut Buffer, token: u64) -> Request {
        let serial = self.end;
        self.end += 1;
        let slot = &mut self.slots[serial as usize % LANE_SLOTS];
        (slot.pattern, slot.token) = (pattern, token);
        // An empty buffer need not be dropped.
        std::mem::forget(std::mem::replace(&mut slot.buffer, buffer.take()));
        Request { index: slot.id, serial }
    }
}

impl Engine {
    #[cfg(test)]
    pub(crate) fn taken_from_lane(&self) -> u64 {
        self.lane.totals().1
    }

    /// Makes ordinary receives of those in the lane.
    #[inline(always)]
    pub(crate) fn merge_lane(&mut self) {
        if !self.lane.is_empty() {
            self.merge_slots();
        }
    }

    #[inline(never)]
    fn merge_slots(&mut self) {
        let (queue, end) = (self.lane.queue, self.lane.end);
        self.queues[queue as usize].receives += self.lane.len();
        self.lane.merged += self.lane.len() as u64;
        self.lane.forget_matcher();
        for serial in std::mem::replace(&mut self.lane.first, end)..end {
            let slot = &mut self.lane.slots[serial as usize % LANE_SLOTS];
            let id = std::mem::replace(&mut slot.id, self.receives.table.reserve());
            let (pattern, ticket) = (slot.pattern, Ticket::new(queue, slot.token));
            let (peer, buffer) = (pattern.source().map(Peer), slot.buffer.take());
            if let Some(index) = peer.and_then(|peer| self.links.connection(peer)) {
                self.connections[index].awaited += 1;
            }
            self.fill_in_receive(Request { index: id, serial }, buffer, ticket, peer, 0);
            self.matcher.post(id, pattern, false, &mut self.receives);
        }
    }

    /// Completes the lane's oldest receive, if `raw` tells of a message that is plainly its own.
    #[inline(always)]
    pub(super) fn take_from_lane(&mut self, raw: &RawCqe) -> Option<Completion> {
        let (number, payload) = raw.as_unmatched(self.lane.route)?;
        let index = self.connection_of_qp.recent(raw.origin.qpn())?;
        let connection =
            self.connections.get_mut(index).filter(|_| self.shared.is_posted(number))?;
        let PlainEager { label, data, body, cost } =
            PlainEager::parse(connection, self.shared.buffer(number), payload, &self.options)?;
        let slot = &mut self.lane.slots[self.lane.first as usize % LANE_SLOTS];
        let (len, counted) = (body.size(), self.lane.listed);
        if self.lane.first == self.lane.end || !slot.pattern.fits(label) {
            return None;
        }
        let place = slot.buffer.get_mut(..len)?;
        if self.lane.is_alone || self.lane.passed == label {
            self.matcher.pass(counted);
        } else {
            std::hint::cold_path();
            let older = (&mut self.matcher, &mut self.receives);
            self.lane.passed = pass_older_receives(older, label, counted)?;
        }
        connection.account.spend(cost);
        self.budget.refund(cost);
        self.lane.first += 1;
        body.read(0, place);
        self.cq.pass();
        self.shared.give_back(number);
        let message =
            Envelope { peer: Peer(label.source), tag: label.tag, len, data, tagged: true };
        let (token, buffer) = (slot.token, slot.buffer.take());
        Some(Completion { kind: Kind::Receive, token, result: Ok(message), buffer })
    }
}

/// Deals with a message if none of the matcher's receives fits it. Gives its label if the next
/// such message needs no more than to be counted.
#[inline(never)]
fn pass_older_receives(
    (matcher, receives): (&mut Matcher<Waiting>, &mut Receives),
    label: Label,
    counted: bool,
) -> Option<Label> {
    if matcher.has_receive_for(label) {
        return None;
    }
    matcher.pass(counted);
    matcher.settle(receives);
    receives.ring();
    Some(if matcher.offloads_nothing() { label } else { NO_LABEL })
}
