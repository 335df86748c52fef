//! One direction between two NICs: a ring of packets in shared memory.
//!
//! A small packet is one cache line that carries its own ready flag. There are
//! no ACK packets: a packet that the consumer's index has passed is accepted,
//! unless a verdict stands beside it. The other side may be broken, so all that
//! it writes is checked, and a bad value ends this link alone.

mod consumer;
mod producer;

use std::sync::Arc;

use rustix::net::SendFlags;
use tagwire_hal::{CloseOnFork, Span, Window};

pub(crate) use self::consumer::Consumer;
pub(crate) use self::producer::{Producer, Room};
use super::packet::RawHeader;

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
    pub(super) socket: Option<Arc<CloseOnFork>>,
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

#[cfg(test)]
mod tests {
    use tagwire_hal::Pages;

    use super::*;
    use crate::wire::{Header, Kind, Verdict};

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
            pkey: tagwire_ring::Pkey::new(ticket as u16),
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
