//! The messages of the protocol, as the impostor makes them up.

use tagwire_ring::codes::header_op;
use tagwire_ring::tag_header::{RendezvousHeader, TagHeader};
use zerocopy::{IntoBytes, transmute};

use super::SIZES;
use crate::fuzz::script::Script;

/// The immediates that announce a length of 0, and one that follows. Any outside them is remote data.
const ANNOUNCED: u32 = 0xa7c3_5e10;
const LONG_LENGTH: u32 = ANNOUNCED + 8;
const HAS_DATA: u32 = 1 << 31;
const FRAGMENTED: u32 = 1 << 30;
const UNTAGGED: u8 = 0x80;

// The kinds of control message.
const PULL: u8 = 1;
const DATA: u8 = 2;
const CREDIT: u8 = 3;
const DRAIN: u8 = 4;
const REMOTE_DATA: u8 = 5;
const RMA_REQUEST: u8 = 6;
const RMA_REPLY: u8 = 7;
const CREDIT_REQUEST: u8 = 14;
const CREDIT_RECALL: u8 = 15;
const CREDIT_RETURN: u8 = 16;
const FRAGMENT: u8 = 18;
const KINDS: usize = 19;

pub(super) struct Speech {
    pub(super) head: Vec<u8>,
    pub(super) immediate: Option<u32>,
    /// Of the payload that follows.
    pub(super) len: usize,
}

/// Something that the victim has said, and that asks for an answer.
pub(super) enum Told {
    Offer {
        send: u32,
        /// Where its payload may be read, if it may.
        source: Option<RendezvousHeader>,
    },
    Pull {
        receive: u32,
        capacity: u64,
    },
    RmaRequest,
    CreditRequest,
    CreditRecall,
    /// With its reason and its step.
    Drain(u32),
}

impl Told {
    pub(super) fn parse(head: [u8; 32], immediate: Option<u32>) -> Option<Self> {
        let (words, [_, source]): ([[u8; 8]; 4], [[u8; 16]; 2]) =
            (transmute!(head), transmute!(head));
        let [start, first, second, _] = words.map(u64::from_be_bytes);
        let opcode = if head[1] == UNTAGGED { head[2] } else { head[0] };
        match (opcode, head[1], immediate) {
            (header_op::RNDV, ..) | (header_op::EAGER, _, Some(ANNOUNCED..=LONG_LENGTH)) => {
                let source = (opcode == header_op::RNDV).then_some(transmute!(source));
                Some(Self::Offer { send: start as u32, source })
            }
            (header_op::NO_TAG, PULL, _) => {
                Some(Self::Pull { receive: first as u32, capacity: second })
            }
            (header_op::NO_TAG, RMA_REQUEST, _) => Some(Self::RmaRequest),
            (header_op::NO_TAG, DRAIN, _) => Some(Self::Drain(start as u32)),
            (header_op::NO_TAG, CREDIT_REQUEST, _) => Some(Self::CreditRequest),
            (header_op::NO_TAG, CREDIT_RECALL, _) => Some(Self::CreditRecall),
            _ => None,
        }
    }
}

fn plain(head: &[&[u8]]) -> Speech {
    Speech { head: head.concat(), immediate: None, len: 0 }
}

fn control(kind: u8, small: u32, first: u64, second: u64) -> Speech {
    let start = [header_op::NO_TAG, kind, 0, 0];
    plain(&[&start, &small.to_be_bytes(), &first.to_be_bytes(), &second.to_be_bytes()])
}

pub(super) fn any_control(script: &mut Script<'_>) -> Speech {
    let small = script.number() as u32 | script.pick(&[0, HAS_DATA]);
    control(script.below(KINDS) as u8, small, script.number(), script.number())
}

pub(super) fn answer(told: &Told, script: &mut Script<'_>) -> Speech {
    let size = script.pick(&SIZES) as u64;
    match *told {
        Told::Offer { send, .. } if script.flag() => {
            plain(&[TagHeader::new(header_op::FIN, send, 0).as_bytes()])
        }
        Told::Offer { send, .. } => control(PULL, send, 0, size),
        Told::Pull { receive, capacity } => {
            let offset = script.pick(&[0, 0, 8192, 16_384]);
            let len = size.min(capacity).saturating_sub(offset).min(8192) as usize;
            Speech { len, ..control(DATA, receive, offset, size) }
        }
        Told::RmaRequest => {
            control(RMA_REPLY, 0x100 + script.number() as u32 % 8, script.flag().into(), 0)
        }
        Told::CreditRequest => control(CREDIT, size as u32, 1, script.flag().into()),
        Told::CreditRecall => control(CREDIT_RETURN, size as u32, 0, 0),
        Told::Drain(same) => control(DRAIN, same, script.pick(&[0, 0, 1, u64::MAX]), 0),
    }
}

/// Something that a peer may say unasked. `number` is what the victim calls it.
pub(super) fn message(number: u8, source: RendezvousHeader, script: &mut Script<'_>) -> Speech {
    let (kind, manner) = (script.below(8), script.below(16));
    let send = (script.number() as u32 % 2) | if manner == 15 { HAS_DATA } else { 0 };
    let tag =
        u64::from(if manner == 14 { script.byte() % 3 } else { number }) << 56 | script.number();
    let header = |opcode| match manner {
        12 | 13 => TagHeader {
            reserved: [UNTAGGED, opcode, 0],
            ..TagHeader::new(header_op::NO_TAG, send, 0)
        },
        _ => TagHeader::new(opcode, send, tag),
    };
    let (eager, len) = (header(header_op::EAGER), source.len.get());
    match kind {
        // The head of a message in two fragments, and one of those.
        3 if manner % 2 == 1 => {
            let head = TagHeader { context: (send | FRAGMENTED).into(), ..eager };
            let rest = [16_384u64, 0].map(u64::to_be_bytes);
            Speech { immediate: Some(LONG_LENGTH), ..plain(&[head.as_bytes(), rest.as_bytes()]) }
        }
        4 if manner % 4 > 0 => {
            Speech { len: 8192, ..control(FRAGMENT, send | FRAGMENTED, 16_384, 0) }
        }
        0 | 1 => {
            let immediate = (kind == 1).then_some(len);
            Speech { immediate, len: len.min(8192) as usize, ..plain(&[eager.as_bytes()]) }
        }
        2 | 3 => Speech {
            immediate: Some(ANNOUNCED + len.min(8)),
            ..plain(&[eager.as_bytes(), &u64::from(len).to_be_bytes()])
        },
        4 => Speech {
            immediate: Some(LONG_LENGTH),
            ..plain(&[eager.as_bytes(), &script.number().to_be_bytes()])
        },
        5 | 6 => plain(&[header(header_op::RNDV).as_bytes(), source.as_bytes()]),
        _ => match script.below(8) {
            0 | 1 => control(REMOTE_DATA, send | HAS_DATA, 1, 0),
            // For an offer that may not have left yet.
            2 => plain(&[TagHeader::new(header_op::FIN, send, 0).as_bytes()]),
            3 | 4 => control(CREDIT, len, script.flag().into(), script.flag().into()),
            5 => control(CREDIT_REQUEST, len, 0, 0),
            6 => control(CREDIT_RECALL, len, 0, 0),
            _ => control(DRAIN, (script.below(4) as u32) << 8, script.number() % 2, 0),
        },
    }
}
