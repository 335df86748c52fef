//! The receiving end of a link.

use tagwire_hal::barrier;
use tagwire_ring::Pkey;
use tagwire_ring::tag_header::Headers;

use super::*;
use crate::link::{Garbled, Header, LinkRx, Packet};

/// The receiving end.
#[derive(Debug)]
pub(crate) struct Consumer {
    channel: Channel,
    lid: u16,
    consumed: u32,
    /// How many packets got another status than [`AckStatus::Ack`].
    naks: u32,
    /// Set when the producer has gone. What it left is still delivered.
    is_closed: bool,
}

impl Consumer {
    /// The end of a link from the NIC with `lid`.
    pub(crate) fn new(channel: Channel, lid: u16) -> Self {
        Self { channel, lid, consumed: 0, naks: 0, is_closed: false }
    }

    pub(crate) fn channel(&self) -> &Channel {
        &self.channel
    }

    pub(crate) fn lid(&self) -> u16 {
        self.lid
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.is_closed
    }

    pub(crate) fn set_closed(&mut self) {
        self.is_closed = true;
    }

    /// Asks the producer for a wake-up, or not. Says whether that is a change.
    pub(crate) fn set_asleep(&self, asleep: bool) -> bool {
        self.channel.set_asleep(CONSUMER_ASLEEP_AT, asleep)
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
        self.channel.wake(PRODUCER_ASLEEP_AT);
    }
}
