//! The sending end of a link.

use tagwire_hal::{Fifo, barrier};

use super::*;
use crate::wire::{Header, Target, Verdict};

/// After a payload of up to this, the room for the next is fetched.
const FETCHED_BULK: usize = 4200;

/// Room for one packet, until [`Producer::commit`].
#[derive(Clone, Copy, Debug)]
pub(crate) struct Room {
    offset: usize,
    len: usize,
    bulk_end: u64,
}

impl Room {
    #[inline]
    pub(crate) fn len(self) -> usize {
        self.len
    }
}

#[derive(Clone, Copy, Debug)]
struct InFlight<N> {
    note: N,
    urgent: bool,
    bulk_end: u64,
}

/// The sending end, which keeps a note `N` for each packet until its verdict.
#[derive(Debug)]
pub(crate) struct Producer<N> {
    pub(in crate::wire) channel: Channel,
    produced: u32,
    /// How many packets may be in flight: none while the link is down.
    window: usize,
    in_flight: Fifo<InFlight<N>>,
    /// How many of those are known to be consumed.
    judged: usize,
    /// How many of those somebody is waiting to hear of.
    urgent: usize,
    refusals: u32,
    starved: bool,
    /// How many it has sent, up to two, since the NIC last looked for other work.
    streak: u8,
    bulk_head: u64,
    bulk_tail: u64,
}

impl<N: Copy> Producer<N> {
    pub(in crate::wire) fn new(channel: Channel) -> Self {
        Self {
            channel,
            produced: 0,
            window: SLOTS as usize,
            in_flight: Fifo::default(),
            judged: 0,
            urgent: 0,
            refusals: 0,
            starved: false,
            streak: 0,
            bulk_head: 0,
            bulk_tail: 0,
        }
    }

    /// Starts to take the next slot from the consumer, which the work on a request then overlaps.
    #[inline(always)]
    pub(crate) fn expect_to_send(&self) {
        self.channel.span().prefetch(slot_at(self.produced), true);
    }

    /// Room for `len` bytes of payload, at most [`MAX_PAYLOAD`].
    /// A `target` takes the place in the slot where a small payload would lie.
    #[inline(always)]
    pub(crate) fn reserve(&mut self, len: usize, target: Option<Target>) -> Option<Room> {
        let is_small = len <= SLOT - HEADER && target.is_none();
        let room = if is_small {
            Room { offset: slot_at(self.produced) + HEADER, len, bulk_end: self.bulk_head }
        } else {
            let padded = len.max(1).next_multiple_of(64);
            let wraps = self.bulk_head as usize % BULK + padded > BULK;
            let start =
                if wraps { self.bulk_head.next_multiple_of(BULK as u64) } else { self.bulk_head };
            Room { offset: BULK_AT + start as usize % BULK, len, bulk_end: start + padded as u64 }
        };
        if self.in_flight.len() >= self.window
            || (!is_small && room.bulk_end - self.bulk_tail > BULK as u64)
        {
            self.starved = true;
            return None;
        }
        if let Some(target) = target {
            self.channel.span().store(slot_at(self.produced) + HEADER, &target);
        }
        Some(room)
    }

    #[inline(always)]
    pub(crate) fn payload(&self, room: Room) -> Span<'_> {
        self.channel.span().part(room.offset, room.len)
    }

    /// Sends the packet. If it is `urgent`, its verdict is looked for at every turn.
    #[inline(always)]
    pub(crate) fn commit(&mut self, room: Room, header: &Header, note: N, urgent: bool) {
        let slot = slot_at(self.produced);
        self.produced = self.produced.wrapping_add(1);
        self.channel.span().publish(slot, &header.encode(room.len, room.offset, self.produced));
        match self.streak {
            0 => self.streak = 1,
            1 => {
                self.streak = 2;
                self.channel.fetch_ahead(self.produced, true);
            }
            _ => self.channel.span().prefetch(slot_at(self.produced.wrapping_add(AHEAD - 1)), true),
        }
        if room.offset >= BULK_AT {
            self.bulk_head = room.bulk_end;
            self.fetch_bulk(room.len);
        }
        self.urgent += usize::from(urgent);
        self.in_flight.push_back(InFlight { note, urgent, bulk_end: room.bulk_end });
        self.channel.wake(CONSUMER_ASLEEP_AT);
    }

    /// Starts to take from the consumer the lines that another payload of `len` bytes would fill.
    #[inline(never)]
    fn fetch_bulk(&self, len: usize) {
        if len <= FETCHED_BULK && self.bulk_head + len as u64 <= self.bulk_tail + BULK as u64 {
            let start = self.bulk_head as usize;
            for line in (start..start + len).step_by(LINE) {
                self.channel.span().prefetch(BULK_AT + line % BULK, true);
            }
        }
    }

    /// Makes the last packet urgent after all.
    pub(in crate::wire) fn hasten(&mut self) {
        if let Some(packet) = self.in_flight.get_mut(self.in_flight.len().wrapping_sub(1)) {
            self.urgent += usize::from(!std::mem::replace(&mut packet.urgent, true));
        }
    }

    pub(in crate::wire) fn set_up(&mut self, up: bool) {
        self.window = if up { SLOTS as usize } else { 0 };
    }

    pub(crate) fn has_packets_in_flight(&self) -> bool {
        !self.in_flight.is_empty()
    }

    /// Whether the consumer's index is worth the cache miss of reading it.
    #[inline]
    pub(crate) fn needs_verdicts(&mut self) -> bool {
        self.streak = 0;
        self.urgent > 0
            || self.starved
            || self.in_flight.len() > SLOTS as usize / 2
            || self.channel.span().load_be32(REFUSALS_AT) != self.refusals
    }

    /// Reads the consumer's index, and gives the number of verdicts that are ready.
    #[inline]
    pub(crate) fn look_for_verdicts(&mut self) -> Result<usize, Garbled> {
        let consumed = self.channel.span().load_be32(CONSUMED_AT);
        barrier::from_device();
        let unconsumed = self.produced.wrapping_sub(consumed) as usize;
        self.judged = self.in_flight.len().checked_sub(unconsumed).ok_or(Garbled)?;
        Ok(self.judged)
    }

    /// The oldest packet's note and verdict, which frees its room.
    #[inline(always)]
    pub(crate) fn take_verdict(&mut self) -> Option<(N, Verdict)> {
        self.judged = self.judged.checked_sub(1)?;
        let place = verdict_at(self.produced.wrapping_sub(self.in_flight.len() as u32));
        let packet = self.in_flight.pop_front()?;
        self.urgent -= usize::from(packet.urgent);
        self.bulk_tail = packet.bulk_end;
        self.starved = false;
        let verdict = Verdict::parse(self.channel.span().load_be32(place));
        if verdict != Verdict::Accepted {
            self.channel.span().store_be32(place, Verdict::Accepted.encode());
            self.refusals = self.refusals.wrapping_add(1);
        }
        Some((packet.note, verdict))
    }

    /// Like [`Producer::take_verdict`], while `take` wants the notes. It takes none if any of the
    /// verdicts that are ready may be a refusal.
    #[inline(always)]
    pub(crate) fn take_accepted(&mut self, mut take: impl FnMut(N) -> bool) {
        if self.channel.span().load_be32(REFUSALS_AT) != self.refusals {
            return;
        }
        let (mut taken, mut urgent, mut bulk_tail) = (0, 0, self.bulk_tail);
        for packet in self.in_flight.iter().take(self.judged).take_while(|packet| take(packet.note))
        {
            (taken, urgent, bulk_tail) =
                (taken + 1, urgent + usize::from(packet.urgent), packet.bulk_end);
        }
        self.in_flight.drop_front(taken);
        (self.judged, self.urgent, self.bulk_tail) =
            (self.judged - taken, self.urgent - urgent, bulk_tail);
        self.starved &= taken == 0;
    }

    /// The note of the oldest packet, if its verdict is ready.
    #[inline(always)]
    pub(crate) fn next_judged(&self) -> Option<N> {
        self.in_flight.front().filter(|_| self.judged > 0).map(|packet| packet.note)
    }

    pub(in crate::wire) fn set_asleep(&self, asleep: bool) -> bool {
        self.channel.set_asleep(PRODUCER_ASLEEP_AT, asleep)
    }
}
