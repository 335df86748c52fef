//! The receiving end of a link.

use tagwire_hal::barrier;

use super::*;
use crate::wire::{Header, Kind, Packet, Verdict};

/// The receiving end.
#[derive(Debug)]
pub(crate) struct Consumer {
    pub(in crate::wire) channel: Channel,
    pub(in crate::wire) from_lid: u16,
    consumed: u32,
    refusals: u32,
    /// Set when the producer has gone; what it left is still delivered.
    pub(in crate::wire) closed: bool,
}

impl Consumer {
    pub(in crate::wire) fn new(channel: Channel, from_lid: u16) -> Self {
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

    pub(in crate::wire) fn set_asleep(&self, asleep: bool) -> bool {
        self.channel.set_asleep(CONSUMER_ASLEEP_AT, asleep)
    }
}
