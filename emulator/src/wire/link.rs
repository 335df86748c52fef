//! One direction between two NICs: a ring of packets in shared memory.
//!
//! A small packet is one cache line that carries its own ready flag. There are
//! no ACK packets: a packet that the consumer's index has passed is accepted,
//! unless a verdict stands beside it. The other side may be broken, so all that
//! it writes is checked, and a bad value ends this link alone.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use rustix::net::SendFlags;
use tagwire_hal::{Fifo, Span, Window, barrier};

use super::packet::{Header, Kind, Packet, RawHeader, Target, Verdict};

const SLOTS: u32 = 256;
const LINE: usize = 64;
const SLOT: usize = 2 * LINE;
/// In a stream, each end fetches this many slots ahead, so that their misses overlap.
/// Otherwise it would only take them from the other end.
const AHEAD: u32 = 3;
const HEADER: usize = size_of::<RawHeader>();
/// Larger payloads pass through the bulk area, eight at a time.
pub(crate) const MAX_PAYLOAD: usize = 32 << 10;
const BULK: usize = 8 * MAX_PAYLOAD;
/// After a payload of up to this, the room for the next is fetched.
const FETCHED_BULK: usize = 4200;

// Each word has a pair of cache lines to itself.
const CONSUMED_AT: usize = 0;
const REFUSALS_AT: usize = 128;
const CONSUMER_ASLEEP_AT: usize = 256;
const PRODUCER_ASLEEP_AT: usize = 384;
const VERDICTS_AT: usize = 1024;
const SLOTS_AT: usize = 4096;
const BULK_AT: usize = SLOTS_AT + SLOTS as usize * SLOT;
/// The size of a link's memory.
pub(super) const LINK_BYTES: usize = BULK_AT + BULK;

/// The other side wrote something impossible.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Garbled;

/// The memory of a link, and the way to wake its other end.
#[derive(Clone, Debug)]
pub(crate) struct Channel {
    pub(super) id: usize,
    pub(super) pages: Window<LINK_BYTES>,
    pub(super) socket: Option<Arc<OwnedFd>>,
}

impl Channel {
    #[inline(always)]
    pub(super) fn span(&self) -> Span<'_> {
        self.pages.span()
    }

    /// Wakes the other end, if its flag says that it sleeps.
    ///
    /// No fence separates this from the write that it announces. Instead, a
    /// sleeper that has just raised its flag soon looks again.
    #[inline(always)]
    fn wake(&self, flag: usize) {
        if self.span().load_be32(flag) != 0 {
            self.span().store_be32(flag, 0);
            if let Some(socket) = &self.socket {
                // A full socket already holds a wake-up, and a closed one is reported by epoll.
                let _ = rustix::net::send(socket, &[0], SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
            }
        }
    }

    /// Starts to fetch the slots from `next` on.
    #[inline(always)]
    fn fetch_ahead(&self, next: u32, written: bool) {
        for step in 0..AHEAD {
            self.span().prefetch(slot_at(next.wrapping_add(step)), written);
        }
    }

    /// Sets our own flag, and says whether that changed it.
    fn set_asleep(&self, flag: usize, asleep: bool) -> bool {
        let changed = self.span().load_be32(flag) != u32::from(asleep);
        if changed {
            self.span().store_be32(flag, asleep.into());
        }
        changed
    }
}

#[inline]
fn slot_at(number: u32) -> usize {
    SLOTS_AT + (number % SLOTS) as usize * SLOT
}

#[inline]
fn verdict_at(number: u32) -> usize {
    VERDICTS_AT + (number % SLOTS) as usize * 4
}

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
    pub(super) channel: Channel,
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
    pub(super) fn new(channel: Channel) -> Self {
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
    pub(super) fn hasten(&mut self) {
        if let Some(packet) = self.in_flight.get_mut(self.in_flight.len().wrapping_sub(1)) {
            self.urgent += usize::from(!std::mem::replace(&mut packet.urgent, true));
        }
    }

    pub(super) fn set_up(&mut self, up: bool) {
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

    pub(super) fn set_asleep(&self, asleep: bool) -> bool {
        self.channel.set_asleep(PRODUCER_ASLEEP_AT, asleep)
    }
}

/// The receiving end.
#[derive(Debug)]
pub(crate) struct Consumer {
    pub(super) channel: Channel,
    pub(super) from_lid: u16,
    consumed: u32,
    refusals: u32,
    /// Set when the producer has gone; what it left is still delivered.
    pub(super) closed: bool,
}

impl Consumer {
    pub(super) fn new(channel: Channel, from_lid: u16) -> Self {
        Self { channel, from_lid, consumed: 0, refusals: 0, closed: false }
    }

    #[inline]
    fn is_next(&self, last_word: [u8; 8]) -> bool {
        last_word[4..] == self.consumed.wrapping_add(1).to_ne_bytes()
    }

    #[inline]
    pub(crate) fn has_packet(&self) -> bool {
        // A packet that fills both lines of its slot then costs one wait, and not two.
        self.channel.span().prefetch(slot_at(self.consumed) + LINE, false);
        self.is_next(self.channel.span().load(slot_at(self.consumed) + HEADER - 8))
    }

    #[inline(always)]
    fn next_header(&self) -> Option<RawHeader> {
        self.channel.span().acquire(slot_at(self.consumed), |last| self.is_next(last))
    }

    /// The next packet, which stays until [`Consumer::pass`].
    pub(crate) fn peek(&self) -> Result<Option<Packet<'_>>, Garbled> {
        self.next_header()
            .map(|raw| self.open(&raw, Header::parse(&raw)).ok_or(Garbled))
            .transpose()
    }

    /// Like [`Consumer::peek`], if that would give all of a SEND that asks for no event.
    #[inline(always)]
    pub(crate) fn peek_whole_send(&self) -> Option<Packet<'_>> {
        let raw = self.next_header().filter(RawHeader::is_whole_send)?;
        let whole =
            Header { first: true, last: true, solicited: false, ..Header::of(Kind::Send, &raw) };
        self.open(&raw, Some(whole))
    }

    #[inline(always)]
    fn open(&self, raw: &RawHeader, header: Option<Header>) -> Option<Packet<'_>> {
        let (span, offset, len) = (self.channel.span(), raw.offset as usize, raw.len as usize);
        if len > MAX_PAYLOAD || !offset.is_multiple_of(32) || offset + len.max(32) > LINK_BYTES {
            return None;
        }
        if len > SLOT - HEADER {
            std::hint::cold_path();
            (0..len.min(32 * LINE)).step_by(LINE).for_each(|at| span.prefetch(offset + at, false));
        }
        Some(Packet {
            from_lid: self.from_lid,
            header: header?,
            padded: span.part(offset, len.max(32)),
            len,
            slot_tail: span.part(slot_at(self.consumed) + HEADER, SLOT - HEADER),
        })
    }

    /// Says whether another packet has come. If so they are a stream, whose slots are fetched ahead.
    #[inline(always)]
    pub(crate) fn has_another(&self) -> bool {
        let has = self.is_next(self.channel.span().load(slot_at(self.consumed) + HEADER - 8));
        if has {
            self.channel.fetch_ahead(self.consumed.wrapping_add(1), false);
        }
        has
    }

    /// Moves past the next packet. The producer learns of it at [`Consumer::report`].
    #[inline]
    pub(crate) fn pass(&mut self, verdict: Verdict) {
        if verdict != Verdict::Accepted {
            self.refusals = self.refusals.wrapping_add(1);
            self.channel.span().store_be32(verdict_at(self.consumed), verdict.encode());
            self.channel.span().store_be32(REFUSALS_AT, self.refusals);
        }
        self.consumed = self.consumed.wrapping_add(1);
    }

    #[inline]
    pub(crate) fn report(&self) {
        barrier::to_device();
        self.channel.span().store_be32(CONSUMED_AT, self.consumed);
        self.channel.wake(PRODUCER_ASLEEP_AT);
    }

    pub(super) fn set_asleep(&self, asleep: bool) -> bool {
        self.channel.set_asleep(CONSUMER_ASLEEP_AT, asleep)
    }
}

#[cfg(test)]
mod tests {
    use tagwire_hal::Pages;

    use super::*;

    fn link() -> (Producer<u32>, Consumer) {
        let channel =
            Channel { id: 0, pages: Window::new(Pages::zeroed(LINK_BYTES).unwrap()), socket: None };
        (Producer::new(channel.clone()), Consumer::new(channel, 1))
    }

    fn header(ticket: u32) -> Header {
        Header {
            kind: Kind::Send,
            first: true,
            last: true,
            solicited: ticket.is_multiple_of(3),
            from_qpn: 1,
            to_qpn: 2,
            ticket,
            immediate: None,
        }
    }

    #[test]
    fn packets_of_any_size_arrive_whole_and_get_their_own_verdicts() {
        for seed in 0..8 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let (mut producer, mut consumer) = link();
            let verdict =
                |number| if number % 7 == 0 { Verdict::NotReady(3) } else { Verdict::Accepted };
            let (mut sent, mut received, mut judged) = (Vec::new(), 0, 0);
            while judged < 2000 {
                let len = rng.usize(..=MAX_PAYLOAD) >> rng.u32(..12);
                if let Some(room) = producer.reserve(len, None) {
                    let number = sent.len() as u32;
                    producer.payload(room).write(0, &vec![number as u8; len]);
                    producer.commit(room, &header(number), number, false);
                    sent.push(len);
                }
                if rng.bool()
                    && let Some(packet) = consumer.peek().unwrap()
                {
                    let mut bytes = vec![0; packet.payload().size()];
                    packet.payload().read(0, &mut bytes);
                    assert_eq!(packet.header, header(received), "seed {seed}");
                    assert!(bytes == vec![received as u8; sent[received as usize]], "seed {seed}");
                    consumer.pass(verdict(received));
                    consumer.report();
                    received += 1;
                }
                producer.look_for_verdicts().unwrap();
                while let Some(answer) = producer.take_verdict() {
                    assert_eq!(answer, (judged, verdict(judged)), "seed {seed}");
                    judged += 1;
                }
            }
        }
    }

    #[test]
    fn garbage_from_the_other_end_is_an_error() {
        let (mut producer, consumer) = link();
        let pages = producer.channel.pages.clone();
        pages.span().store(slot_at(0), &header(0).encode(64, LINK_BYTES - 32, 1));
        assert!(consumer.peek().is_err());
        pages.span().store_be32(CONSUMED_AT, 1);
        assert!(producer.look_for_verdicts().is_err());
    }
}
