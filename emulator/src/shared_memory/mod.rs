//! The link between NICs of one host: for each direction, a ring of packets in shared memory.
//!
//! A small packet is one cache line that carries its own ready flag. There are
//! no ACK packets: a packet that the consumer's index has passed is accepted,
//! unless a status stands beside it. The other side may be broken, so all that
//! it writes is checked, and a bad value ends this link alone.
//!
//! An end that stops looking raises a flag, and the other end then calls it. No fence separates
//! the write of a packet from the read of that flag. Instead, an end that has just raised its flag
//! soon looks again.

mod bell;
mod channel;
mod consumer;
mod producer;

use std::sync::atomic;

use tagwire_hal::{Pages, Span, Window};
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub(crate) use self::bell::{BELL_BITS, Bell};
pub(crate) use self::channel::{BellPage, Channel, Closing, Neighbours, NicId};
pub(crate) use self::consumer::Consumer;
pub(crate) use self::producer::Producer;
use crate::link::{AckStatus, Flags};

const SLOTS: u32 = 256;
const LINE: usize = 64;
const SLOT: usize = 2 * LINE;
/// In a stream, each end fetches this many slots ahead, so that their misses overlap.
/// Otherwise it would only take them from the other end.
const AHEAD: u32 = 3;
const HEADER: usize = size_of::<SlotHeader>();
/// Larger payloads pass through the bulk area, eight at a time.
const MAX_PAYLOAD: usize = 32 << 10;
const BULK: usize = 8 * MAX_PAYLOAD;

// Each word has a pair of cache lines to itself.
const CONSUMED_AT: usize = 0;
const NAKS_AT: usize = 128;
/// Unless it is 0, the consumer is not looking, and this is 1 more than the link's bit in its bell.
const CONSUMER_AWAY_AT: usize = 256;
const PRODUCER_ASLEEP_AT: usize = 384;
// These are written once.
const CONSUMER_ID_AT: usize = 512;
const HAS_BELL_AT: usize = 520;
const CONSUMER_CLOSED_AT: usize = 524;
const PRODUCER_CLOSED_AT: usize = 528;
const STATUSES_AT: usize = 1024;
const SLOTS_AT: usize = 4096;
const BULK_AT: usize = SLOTS_AT + SLOTS as usize * SLOT;
/// The size of a link's memory.
pub(crate) const LINK_BYTES: usize = BULK_AT + BULK;
/// The size of a bell's memory.
pub(crate) const BELL_BYTES: usize = 4096;

/// What a slot begins with. Both ends are on one host, so it is in host order.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct SlotHeader {
    source_qpn: u32,
    dest_qpn: u32,
    psn_or_qkey: u32,
    immediate: u32,
    len: u32,
    /// Where the payload lies in the link's memory.
    offset: u32,
    opcode: u8,
    flags: Flags,
    pkey: u16,
    /// The packet's number on its link, from 1. It is the flag that says that the slot is ready.
    number: u32,
}

fn encode_status(status: AckStatus) -> u32 {
    match status {
        AckStatus::Ack => 0,
        AckStatus::Dropped => 0x100,
        AckStatus::RnrNak(delay) => 0x200 | u32::from(delay),
        AckStatus::Nak(syndrome) => 0x300 | u32::from(syndrome),
        AckStatus::UnknownQp => 0x400,
    }
}

fn parse_status(word: u32) -> AckStatus {
    match word >> 8 {
        0 => AckStatus::Ack,
        2 => AckStatus::RnrNak(word as u8),
        3 => AckStatus::Nak(word as u8),
        4 => AckStatus::UnknownQp,
        _ => AckStatus::Dropped,
    }
}

#[inline]
fn slot_at(number: u32) -> usize {
    SLOTS_AT + (number % SLOTS) as usize * SLOT
}

#[inline]
fn status_at(number: u32) -> usize {
    STATUSES_AT + (number % SLOTS) as usize * 4
}

#[cfg(test)]
mod tests {
    use tagwire_ring::Pkey;
    use tagwire_ring::counter::Psn;

    use super::*;
    use crate::link::{Ack, Flow, Header, LinkRx, LinkTx, Opcode, Outgoing};

    fn link() -> (Producer, Consumer) {
        let channel = Channel::new(Pages::zeroed(LINK_BYTES).unwrap(), None);
        (Producer::new(channel.clone(), 2, false), Consumer::new(channel, 1, 0))
    }

    fn header(number: u32) -> Header {
        Header {
            source_qpn: 1,
            dest_qpn: 2,
            psn_or_qkey: number,
            immediate: 0,
            opcode: Opcode::Send,
            flags: Flags::new(true, true, number.is_multiple_of(3)),
            pkey: Pkey::new(number as u16),
        }
    }

    fn flow(number: u32) -> Flow {
        Flow { qpn: 1, epoch: number / 5 }
    }

    fn send(producer: &mut Producer, number: u32, len: usize) -> bool {
        let packet =
            Outgoing { flow: flow(number), ..Outgoing::unacknowledged(header(number), len) };
        let fill = |payload: Span<'_>| {
            payload.write(0, &vec![number as u8; len]);
            Ok::<_, ()>(())
        };
        producer.send(packet, fill).unwrap()
    }

    #[test]
    fn packets_of_any_size_arrive_whole_and_get_their_own_answers() {
        for seed in 0..8 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let (mut producer, mut consumer) = link();
            let status =
                |number| if number % 7 == 0 { AckStatus::RnrNak(3) } else { AckStatus::Ack };
            let (mut sent, mut received, mut answered) = (Vec::new(), 0, 0);
            while answered < 2000 {
                let len = rng.usize(..=MAX_PAYLOAD) >> rng.u32(..12);
                if send(&mut producer, sent.len() as u32, len) {
                    sent.push(len);
                }
                if rng.bool()
                    && let Some(packet) = consumer.peek().unwrap()
                {
                    let mut bytes = vec![0; packet.payload.size()];
                    packet.payload.read(0, &mut bytes);
                    assert_eq!(packet.header, header(received), "seed {seed}");
                    assert!(bytes == vec![received as u8; sent[received as usize]], "seed {seed}");
                    consumer.acknowledge(status(received));
                    consumer.flush_acks();
                    received += 1;
                }
                let check = |ack: Ack| {
                    // One answer may stand for earlier packets of its flow, if they were accepted.
                    let last = ack.psn.get();
                    assert!((answered..received).contains(&last), "seed {seed}");
                    for number in answered..=last {
                        assert_eq!((ack.flow, ack.status), (flow(number), status(number)));
                    }
                    answered = last + 1;
                };
                producer.poll_acks(rng.u32(..8) / 4 * 3, check).unwrap();
            }
        }
    }

    #[test]
    fn accepted_packets_of_one_flow_get_one_answer() {
        let (mut producer, mut consumer) = link();
        for number in 0..8 {
            assert!(send(&mut producer, number, 8));
            consumer.acknowledge(AckStatus::Ack);
        }
        consumer.flush_acks();
        let mut answers = Vec::new();
        assert!(producer.poll_acks(u32::MAX, |ack| answers.push(ack.psn)).unwrap());
        assert_eq!(answers, [4, 7].map(Psn::new));
    }

    #[test]
    fn garbage_from_the_other_end_is_an_error() {
        let (mut producer, consumer) = link();
        assert!(send(&mut producer, 0, 64));
        let memory = consumer.channel().span();
        let offset = LINK_BYTES as u32 - 32;
        memory.store(slot_at(0), &SlotHeader { offset, ..memory.load(slot_at(0)) });
        assert!(consumer.peek().is_err());
        memory.store_be32(CONSUMED_AT, 2);
        assert!(producer.poll_acks(1, drop).is_err());
    }
}
