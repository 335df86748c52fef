//! The receiving end of a link.

use tagwire_hal::barrier;
use tagwire_ring::Pkey;
use tagwire_ring::tag_header::Headers;

use super::*;
use crate::link::{Garbled, Header, LinkRx, Packet};

/// How a consumer that is awake learns of packets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Watch {
    Polling,
    /// Its flag has just gone up, which the producer may have missed.
    Leaving,
    /// The producer rings the bell after each packet, for as long as the flag stays up.
    Listening,
}

/// The receiving end.
#[derive(Debug)]
pub(crate) struct Consumer {
    channel: Channel,
    lid: u16,
    consumed: u32,
    /// How many packets got another status than [`AckStatus::Ack`].
    naks: u32,
    /// The link's number among those that come to this NIC, which gives its bit in the bell.
    number: u32,
    /// What `consumed` was when [`Consumer::end_round`] was last called.
    consumed_before: u32,
    /// The same, for [`Consumer::has_moved`].
    consumed_at_sweep: u32,
    watch: Watch,
    /// Set when the producer has died. What it left is still delivered.
    is_orphaned: bool,
}

impl Consumer {
    /// The end of a link from the NIC with `lid`.
    pub(crate) fn new(channel: Channel, lid: u16, number: u32) -> Self {
        Self {
            channel,
            lid,
            consumed: 0,
            naks: 0,
            number,
            consumed_before: 0,
            consumed_at_sweep: 0,
            watch: Watch::Polling,
            is_orphaned: false,
        }
    }

    pub(crate) fn channel(&self) -> &Channel {
        &self.channel
    }

    pub(crate) fn lid(&self) -> u16 {
        self.lid
    }

    pub(crate) fn number(&self) -> u32 {
        self.number
    }

    /// Whether it has taken a packet since the last call.
    pub(crate) fn has_moved(&mut self) -> bool {
        std::mem::replace(&mut self.consumed_at_sweep, self.consumed) != self.consumed
    }

    /// Asks whether the producer still lives, and says whether the link needs a look.
    pub(crate) fn check(&mut self) -> bool {
        self.is_orphaned = self.is_orphaned || self.channel.has_lost_other_end();
        self.closing().is_some() || self.is_ready() || !self.is_flag_up()
    }

    fn closing(&self) -> Option<Closing> {
        // The death of a NIC fails queue pairs by the end of their outgoing link. The LID of an
        // incoming one may have a new owner by the time that its end is noticed.
        self.channel.closing(PRODUCER_CLOSED_AT).or(self.is_orphaned.then_some(Closing::Released))
    }

    /// How the producer has left, if it has and all its packets have been taken.
    pub(crate) fn end(&self) -> Option<Closing> {
        self.closing().filter(|_| !self.is_ready())
    }

    /// Ends the link. The producer is told at once if this is given our own LID.
    pub(crate) fn close(self, own_lid: Option<u16>) {
        self.channel.close(CONSUMER_CLOSED_AT, Closing::Broken);
        own_lid.into_iter().for_each(|lid| self.channel.tell_of_closing(lid));
    }

    fn is_flag_up(&self) -> bool {
        self.channel.span().load_be32(CONSUMER_AWAY_AT) == self.number + 1
    }

    /// Asks the producer for a call, or not. Says whether that is a change.
    pub(crate) fn set_asleep(&mut self, asleep: bool) -> bool {
        if !self.is_flag_up() {
            self.watch = Watch::Polling;
        }
        let flag = if asleep { self.number + 1 } else { 0 };
        self.watch == Watch::Polling && self.channel.set_flag(CONSUMER_AWAY_AT, flag)
    }

    /// Spares the producer the bell.
    pub(crate) fn resume_polling(&mut self) {
        if std::mem::replace(&mut self.watch, Watch::Polling) != Watch::Polling {
            self.set_asleep(false);
        }
    }

    /// Goes a step towards the bell, if the link has been quiet since the last call or `must_leave`.
    /// The first step raises its flag, and the next is the second look.
    pub(crate) fn end_round(&mut self, must_leave: bool) {
        let is_quiet = std::mem::replace(&mut self.consumed_before, self.consumed) == self.consumed;
        if !(is_quiet || must_leave) || self.channel.span().load_be32(HAS_BELL_AT) == 0 {
            self.resume_polling();
        } else if self.watch != Watch::Polling && self.is_flag_up() {
            self.watch = Watch::Listening;
        } else {
            self.set_asleep(true);
            self.watch = Watch::Leaving;
        }
    }

    /// Whether the bell will ring before there is anything to see.
    pub(crate) fn can_be_parked(&self) -> bool {
        self.watch == Watch::Listening
            && self.is_flag_up()
            && !self.is_ready()
            && self.closing().is_none()
    }

    #[cold]
    fn wake_producer(&self) {
        self.channel.span().store_be32(PRODUCER_ASLEEP_AT, 0);
        self.channel.wake_other_end();
    }

    /// Whether a slot whose header ends in `last_word` holds the next packet.
    #[inline]
    fn is_next(&self, last_word: [u8; 8]) -> bool {
        last_word[4..] == self.consumed.wrapping_add(1).to_ne_bytes()
    }

    #[inline]
    fn is_ready(&self) -> bool {
        self.is_next(self.channel.span().load(slot_at(self.consumed) + HEADER - 8))
    }

    #[inline(never)]
    fn prefetch_bulk(&self, offset: usize, len: usize) {
        let lines = (offset..offset + len.min(32 * LINE)).step_by(LINE);
        lines.for_each(|line| self.channel.span().prefetch(line, false));
    }

    #[cold]
    fn write_status(&mut self, status: AckStatus) {
        self.naks = self.naks.wrapping_add(1);
        self.channel.span().store_be32(status_at(self.consumed), encode_status(status));
        self.channel.span().store_be32(NAKS_AT, self.naks);
    }
}

impl LinkRx for Consumer {
    #[inline]
    fn has_packet(&self) -> bool {
        // A packet that fills both lines of its slot then costs one wait, and not two.
        self.channel.span().prefetch(slot_at(self.consumed) + LINE, false);
        self.is_ready()
    }

    #[inline]
    fn peek(&self) -> Result<Option<Packet<'_>>, Garbled> {
        let (span, slot) = (self.channel.span(), slot_at(self.consumed));
        let Some(raw) = span.acquire::<SlotHeader>(slot, |last| self.is_next(last)) else {
            return Ok(None);
        };
        let (offset, len) = (raw.offset as usize, raw.len as usize);
        // The last aligned offset has room for a head.
        const { assert!(LINK_BYTES.is_multiple_of(Headers::MAX)) };
        let is_inside = offset < LINK_BYTES && offset + len <= LINK_BYTES;
        if len > MAX_PAYLOAD || !offset.is_multiple_of(Headers::MAX) || !is_inside {
            return Err(Garbled);
        }
        if len > SLOT - HEADER {
            std::hint::cold_path();
            self.prefetch_bulk(offset, len);
        }
        let header = Header {
            source_qpn: raw.source_qpn,
            dest_qpn: raw.dest_qpn,
            psn_or_qkey: raw.psn_or_qkey,
            immediate: raw.immediate,
            opcode: zerocopy::try_transmute!(raw.opcode).map_err(|_| Garbled)?,
            flags: raw.flags,
            pkey: Pkey::new(raw.pkey),
        };
        Ok(Some(Packet {
            source_lid: self.lid,
            header,
            payload: span.part(offset, len),
            head: span.part(offset, Headers::MAX),
            reth: span.part(slot + HEADER, SLOT - HEADER),
        }))
    }

    #[inline]
    fn acknowledge(&mut self, status: AckStatus) {
        if status != AckStatus::Ack {
            self.write_status(status);
        }
        self.consumed = self.consumed.wrapping_add(1);
    }

    /// If another has come, they are a stream, whose slots are fetched ahead.
    #[inline]
    fn has_another(&self) -> bool {
        let has = self.is_ready();
        if has {
            self.channel.fetch_ahead(self.consumed.wrapping_add(1), false);
        }
        has
    }

    #[inline]
    fn flush_acks(&mut self) {
        barrier::to_device();
        self.channel.span().store_be32(CONSUMED_AT, self.consumed);
        if self.channel.span().load_be32(PRODUCER_ASLEEP_AT) != 0 {
            self.wake_producer();
        }
    }
}
