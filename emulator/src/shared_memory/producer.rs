//! The sending end of a link.

use tagwire_hal::barrier;
use tagwire_ring::counter::Psn;

use super::*;
use crate::link::{Ack, Flow, Garbled, LinkTx, Outgoing};

/// After a payload of up to this, the room for the next is fetched.
const FETCHED_BULK: usize = 4200;

/// What is kept of a packet until it is acknowledged.
#[derive(Clone, Copy, Debug, Default)]
struct InFlight {
    flow: Flow,
    psn: u32,
    /// Where the bulk area's head stood after it.
    bulk_end: u32,
}

/// The sending end.
#[derive(Debug)]
pub(crate) struct Producer {
    channel: Channel,
    /// The consumer's, once that has answered.
    bell: Option<BellPage>,
    lid: u16,
    /// Whether packets are as small as the path's MTU, and not as large as the bulk area allows.
    sends_mtu_packets: bool,
    produced: u32,
    acked: u32,
    /// How many packets may be in flight: none while the link is down.
    window: u32,
    /// One for each slot.
    in_flight: Box<[InFlight; SLOTS as usize]>,
    /// How many of the oldest packets in flight somebody is waiting to hear of.
    awaited: u32,
    /// How many statuses other than [`AckStatus::Ack`] it has read.
    naks: u32,
    /// Whether a packet has found no room.
    is_starved: bool,
    /// How many it has sent, up to two, since the NIC last looked for other work.
    streak: u8,
    /// The bytes that have entered the bulk area, and those that have left it. Both wrap.
    bulk_head: u32,
    bulk_tail: u32,
}

impl Producer {
    /// The end of a link to the NIC with `lid`.
    pub(crate) fn new(channel: Channel, lid: u16, sends_mtu_packets: bool) -> Self {
        Self {
            channel,
            bell: None,
            lid,
            sends_mtu_packets,
            produced: 0,
            acked: 0,
            window: SLOTS,
            in_flight: Box::new([InFlight::default(); _]),
            awaited: 0,
            naks: 0,
            is_starved: false,
            streak: 0,
            bulk_head: 0,
            bulk_tail: 0,
        }
    }

    pub(crate) fn channel(&self) -> &Channel {
        &self.channel
    }

    pub(crate) fn lid(&self) -> u16 {
        self.lid
    }

    pub(crate) fn set_up(&mut self, up: bool) {
        self.window = if up { SLOTS } else { 0 };
    }

    /// Asks the consumer for a wake-up, or not. Says whether that is a change.
    pub(crate) fn set_asleep(&self, asleep: bool) -> bool {
        self.channel.set_flag(PRODUCER_ASLEEP_AT, asleep.into())
    }

    /// Takes the consumer's answer. With its bell, the consumer may park the link.
    pub(crate) fn take_answer(&mut self, bell: Option<BellPage>) {
        self.channel.note_answer();
        self.channel.span().store_be32(HAS_BELL_AT, bell.is_some().into());
        self.bell = bell;
    }

    /// Whether the consumer has closed the link. One that has died has not.
    pub(crate) fn is_closed(&self) -> bool {
        self.channel.closing(CONSUMER_CLOSED_AT).is_some()
    }

    /// Ends the link, on the NIC with `own_lid`. The consumer still gets what is in it.
    pub(crate) fn close(self, how: Closing, own_lid: u16) {
        self.channel.close(PRODUCER_CLOSED_AT, how);
        self.ring_bell();
        self.channel.tell_of_closing(own_lid);
    }

    /// Rings if the consumer's flag is up. Says whether the consumer may be asleep.
    fn ring_bell(&self) -> bool {
        let flag = self.channel.span().load_be32(CONSUMER_AWAY_AT);
        let Some(bit) = flag.checked_sub(1) else { return false };
        let ring = || self.bell.as_ref().is_none_or(|page| page.bell().ring(bit));
        let is_asleep = ring();
        if is_asleep {
            // One wake-up serves the packets that follow. The consumer may have woken and parked
            // the link again by now, so a ring has to follow the flag.
            self.channel.span().store_be32(CONSUMER_AWAY_AT, 0);
            ring();
        }
        is_asleep
    }

    #[cold]
    fn call_consumer(&self) {
        if self.ring_bell() {
            self.channel.wake_other_end();
        }
    }

    /// How many packets it has sent, and how many it has seen acknowledged. Both wrap.
    pub(crate) fn counts(&self) -> (u32, u32) {
        (self.produced, self.acked)
    }

    #[inline]
    pub(crate) fn packets_in_flight(&self) -> u32 {
        self.produced.wrapping_sub(self.acked)
    }

    /// Has the answers to all packets in flight looked for at every turn.
    #[inline]
    pub(crate) fn request_ack(&mut self) {
        self.awaited = self.packets_in_flight();
    }

    /// Whether the consumer's index is worth the cache miss of reading it.
    #[inline]
    pub(crate) fn needs_acks(&mut self) -> bool {
        self.streak = 0;
        self.awaited > 0
            || self.is_starved
            || self.packets_in_flight() > SLOTS / 2
            || self.has_naks()
    }

    #[inline]
    fn has_naks(&self) -> bool {
        self.channel.span().load_be32(NAKS_AT) != self.naks
    }

    /// Where `len` bytes would lie in the bulk area, and where its head would then stand.
    #[inline]
    fn find_bulk(&self, len: usize) -> Option<(usize, u32)> {
        let (padded, at) = (len.max(1).next_multiple_of(LINE), self.bulk_head as usize % BULK);
        let skipped = if at + padded > BULK { BULK - at } else { 0 };
        let end = self.bulk_head.wrapping_add((skipped + padded) as u32);
        let fits = end.wrapping_sub(self.bulk_tail) as usize <= BULK;
        fits.then_some((BULK_AT + (at + skipped) % BULK, end))
    }

    /// Starts to take from the consumer the lines that another payload of `len` bytes would fill.
    #[inline(never)]
    fn prefetch_bulk(&self, len: usize) {
        let used = self.bulk_head.wrapping_sub(self.bulk_tail) as usize;
        if len <= FETCHED_BULK && used + len <= BULK {
            let start = self.bulk_head as usize;
            for line in (start..start + len).step_by(LINE) {
                self.channel.span().prefetch(BULK_AT + line % BULK, true);
            }
        }
    }

    /// Fetches the next slots ahead, if packets are leaving in a stream.
    #[inline(always)]
    fn follow_streak(&mut self) {
        match self.streak {
            0 => self.streak = 1,
            1 => {
                self.streak = 2;
                self.channel.fetch_ahead(self.produced, true);
            }
            _ => self.channel.span().prefetch(slot_at(self.produced.wrapping_add(AHEAD - 1)), true),
        }
    }

    /// Reads the status beside a consumed packet, and clears it for the slot's next one.
    #[cold]
    fn take_status(&mut self, number: u32) -> AckStatus {
        let status = parse_status(self.channel.span().load_be32(status_at(number)));
        if status != AckStatus::Ack {
            self.channel.span().store_be32(status_at(number), encode_status(AckStatus::Ack));
            self.naks = self.naks.wrapping_add(1);
        }
        status
    }
}

impl LinkTx for Producer {
    fn max_payload(&self, mtu: usize) -> usize {
        if self.sends_mtu_packets { mtu } else { MAX_PAYLOAD }
    }

    /// Starts to take the next slot from the consumer, which the work on a request then overlaps.
    #[inline]
    fn prefetch(&self) {
        self.channel.span().prefetch(slot_at(self.produced), true);
    }

    #[inline(always)]
    fn send<E>(
        &mut self,
        Outgoing { header, reth, len, flow, ack_request }: Outgoing,
        fill: impl FnOnce(Span<'_>) -> Result<(), E>,
    ) -> Result<bool, E> {
        let (span, number) = (self.channel.span(), self.produced);
        let slot = slot_at(number);
        // An extended header takes the place in the slot where a small payload would lie.
        let is_small = len <= SLOT - HEADER && reth.is_none();
        let room =
            if is_small { Some((slot + HEADER, self.bulk_head)) } else { self.find_bulk(len) };
        let Some((offset, bulk_end)) = room.filter(|_| self.packets_in_flight() < self.window)
        else {
            self.is_starved = true;
            return Ok(false);
        };
        if let Some(reth) = reth {
            span.store(slot + HEADER, &reth);
        }
        fill(span.part(offset, len))?;
        self.produced = number.wrapping_add(1);
        let raw = SlotHeader {
            source_qpn: header.source_qpn,
            dest_qpn: header.dest_qpn,
            psn_or_qkey: header.psn_or_qkey,
            immediate: header.immediate,
            len: len as u32,
            offset: offset as u32,
            opcode: header.opcode as u8,
            flags: header.flags,
            pkey: header.pkey.get(),
            number: self.produced,
        };
        span.publish(slot, &raw);
        self.in_flight[(number % SLOTS) as usize] =
            InFlight { flow, psn: header.psn_or_qkey, bulk_end };
        if ack_request {
            self.request_ack();
        }
        self.follow_streak();
        if !is_small {
            self.bulk_head = bulk_end;
            self.prefetch_bulk(len);
        }
        if self.channel.span().load_be32(CONSUMER_AWAY_AT) != 0 {
            self.call_consumer();
        }
        Ok(true)
    }

    #[inline]
    fn poll_acks(&mut self, most: u32, mut take: impl FnMut(Ack)) -> Result<bool, Garbled> {
        let ready = self.channel.span().load_be32(CONSUMED_AT).wrapping_sub(self.acked);
        barrier::from_device();
        if ready > self.packets_in_flight() {
            return Err(Garbled);
        }
        let (count, has_naks) = (ready.min(most), self.has_naks());
        let (mut number, end) = (self.acked, self.acked.wrapping_add(count));
        while number != end {
            let flow = self.in_flight[(number % SLOTS) as usize].flow;
            let status = if has_naks { self.take_status(number) } else { AckStatus::Ack };
            number = number.wrapping_add(1);
            // A run of accepted packets of one flow gets one answer.
            while !has_naks
                && number != end
                && self.in_flight[(number % SLOTS) as usize].flow == flow
            {
                number = number.wrapping_add(1);
            }
            let last = self.in_flight[(number.wrapping_sub(1) % SLOTS) as usize];
            (self.bulk_tail, self.is_starved) = (last.bulk_end, false);
            take(Ack { flow, psn: Psn::new(last.psn), status });
        }
        (self.acked, self.awaited) = (end, self.awaited.saturating_sub(count));
        Ok(ready > 0)
    }
}
