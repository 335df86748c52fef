//! RoCEv2's packets as bytes: what a UDP datagram holds, from the BTH to the ICRC.

mod icrc;

use std::ops::Range;

use tagwire_ring::Pkey;

pub(crate) use self::icrc::{Envelope, IP_AND_UDP};
use crate::link::{Flags, Header, Opcode, Outgoing, Reth};

/// The UDP port of every card, and of Soft-RoCE.
pub(crate) const PORT: u16 = 4791;
const BTH: usize = 12;
const ICRC: usize = 4;

const SOLICITED: u8 = 0x80;
/// Says that the queue pair has no alternate path to move to.
const MIGRATED: u8 = 0x40;
const VERSION: u8 = 0x0f;
const ACK_REQUEST: u32 = 1 << 31;
const LOW_24: u32 = 0xff_ffff;

/// The header that follows the BTH. An immediate comes after it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Extension {
    None,
    Reth,
    /// The address and the key. The operands after them count as payload here.
    AtomicEth,
    Aeth,
    Deth,
}

/// What a BTH's opcode stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Shape {
    opcode: Opcode,
    is_first: bool,
    is_last: bool,
    has_immediate: bool,
}

impl Shape {
    fn decode(code: u8) -> Option<Self> {
        // SENDs and WRITEs each have these six in a row.
        const PLACES: [(bool, bool, bool); 6] = [
            (true, false, false),
            (false, false, false),
            (false, true, false),
            (false, true, true),
            (true, true, false),
            (true, true, true),
        ];
        let (opcode, place) = match code {
            0x00..=0x05 => (Opcode::Send, code),
            0x06..=0x0b => (Opcode::Write, code - 0x06),
            0x0c => (Opcode::Read, 4),
            0x0d..=0x0f => (Opcode::ReadResponse, code - 0x0d),
            0x10 => (Opcode::ReadResponse, 4),
            0x11 => (Opcode::Acknowledge, 4),
            0x12 => (Opcode::AtomicResponse, 4),
            0x13 => (Opcode::CompareSwap, 4),
            0x14 => (Opcode::FetchAdd, 4),
            // No public format has these. The numbers are among those left to manufacturers.
            0xc0 => (Opcode::MaskedCompareSwap, 4),
            0xc1 => (Opcode::MaskedFetchAdd, 4),
            0x64 | 0x65 => (Opcode::Datagram, code - 0x60),
            _ => return None,
        };
        let (is_first, is_last, has_immediate) = PLACES[usize::from(place)];
        Some(Self { opcode, is_first, is_last, has_immediate })
    }

    /// Every packet of a message has its immediate, but only the last one carries it.
    fn of(header: &Header) -> Self {
        let opcode = match header.opcode {
            Opcode::RoutedDatagram => Opcode::Datagram,
            Opcode::ReadAborted => Opcode::Acknowledge,
            opcode => opcode,
        };
        let (is_first, is_last) = (header.is_first(), header.is_last());
        let may_have = is_last && matches!(opcode, Opcode::Send | Opcode::Write | Opcode::Datagram);
        Self { opcode, is_first, is_last, has_immediate: may_have && header.immediate().is_some() }
    }

    fn encode(self) -> u8 {
        let place = match (self.is_first, self.is_last) {
            (true, false) => 0,
            (false, false) => 1,
            (false, true) => 2 + u8::from(self.has_immediate),
            (true, true) => 4 + u8::from(self.has_immediate),
        };
        match self.opcode {
            Opcode::Send => place,
            Opcode::Write => 0x06 + place,
            Opcode::Read => 0x0c,
            Opcode::ReadResponse => 0x0d + place.min(3),
            Opcode::Acknowledge | Opcode::ReadAborted => 0x11,
            Opcode::AtomicResponse => 0x12,
            Opcode::CompareSwap => 0x13,
            Opcode::FetchAdd => 0x14,
            Opcode::MaskedCompareSwap => 0xc0,
            Opcode::MaskedFetchAdd => 0xc1,
            Opcode::Datagram | Opcode::RoutedDatagram => 0x64 + u8::from(self.has_immediate),
        }
    }

    fn extension(self) -> Extension {
        match self.opcode {
            Opcode::Write if self.is_first => Extension::Reth,
            Opcode::Send | Opcode::Write => Extension::None,
            Opcode::Read => Extension::Reth,
            opcode if opcode.is_atomic() => Extension::AtomicEth,
            Opcode::ReadResponse if !self.is_first && !self.is_last => Extension::None,
            Opcode::Datagram | Opcode::RoutedDatagram => Extension::Deth,
            _ => Extension::Aeth,
        }
    }

    fn headers_len(self) -> usize {
        let extension = match self.extension() {
            Extension::None => 0,
            Extension::Aeth => 4,
            Extension::Deth => 8,
            Extension::AtomicEth => 12,
            Extension::Reth => 16,
        };
        BTH + extension + 4 * usize::from(self.has_immediate)
    }
}

/// The size of the datagram that carries `packet`.
pub(crate) fn encoded_len(packet: &Outgoing) -> usize {
    Shape::of(&packet.header).headers_len() + packet.len.next_multiple_of(4) + ICRC
}

/// Writes all of `packet` but its payload and its ICRC to `bytes`, which have its
/// [`encoded_len`]. Gives the payload's place.
pub(crate) fn encode<'a>(packet: &Outgoing, bytes: &'a mut [u8]) -> &'a mut [u8] {
    let (header, shape) = (&packet.header, Shape::of(&packet.header));
    let (headers, rest) = bytes.split_at_mut(shape.headers_len());
    let (payload, padding) = rest.split_at_mut(packet.len);
    padding.fill(0);

    let mut words = headers.as_chunks_mut().0.iter_mut();
    let mut put = |values: &[u32]| {
        values.iter().zip(&mut words).for_each(|(value, word)| *word = value.to_be_bytes());
    };
    let solicited = if shape.is_last && header.is_solicited() { SOLICITED } else { 0 };
    let flags = solicited | MIGRATED | ((padding.len() - ICRC) as u8) << 4;
    let psn = if shape.opcode == Opcode::Datagram { 0 } else { header.psn().get() };
    put(&[
        u32::from_be_bytes([shape.encode(), flags, 0, 0]) | u32::from(header.pkey.get()),
        header.dest_qpn & LOW_24,
        if packet.ack_request { ACK_REQUEST | psn } else { psn },
    ]);
    let Reth { address, key, len, .. } = packet.reth.unwrap_or_default();
    match shape.extension() {
        Extension::None => {}
        Extension::Reth => put(&[(address >> 32) as u32, address as u32, key, len]),
        Extension::AtomicEth => put(&[(address >> 32) as u32, address as u32, key]),
        Extension::Aeth => put(&[header.immediate]),
        Extension::Deth => put(&[header.psn_or_qkey, header.source_qpn & LOW_24]),
    }
    if shape.has_immediate {
        put(&[header.immediate]);
    }
    payload
}

/// The headers of a datagram, and where in it the payload lies.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Parsed {
    pub(crate) header: Header,
    pub(crate) reth: Reth,
    pub(crate) ack_request: bool,
    pub(crate) payload: Range<usize>,
}

/// Reads the BTH alone, which is all that an ICMP error is sure to quote.
pub(crate) fn parse_bth(bytes: &[u8]) -> Option<Header> {
    let bth = bytes.first_chunk::<BTH>()?;
    let Shape { opcode, is_first, is_last, .. } = Shape::decode(bth[0])?;
    let word = |at: usize| u32::from_be_bytes([0, bth[at + 1], bth[at + 2], bth[at + 3]]);
    (bth[1] & VERSION == 0).then(|| Header {
        source_qpn: 0,
        dest_qpn: word(4),
        psn_or_qkey: word(8),
        immediate: 0,
        opcode,
        flags: Flags::new(is_first, is_last, bth[1] & SOLICITED != 0),
        pkey: Pkey::new(u16::from_be_bytes([bth[2], bth[3]])),
    })
}

/// Reads a datagram, without checking its ICRC. Gives nothing unless it is a whole packet of RC or UD.
pub(crate) fn parse(bytes: &[u8]) -> Option<Parsed> {
    let (mut header, mut reth) = (parse_bth(bytes)?, Reth::default());
    let (shape, padding) = (Shape::decode(bytes[0])?, usize::from(bytes[1] >> 4 & 3));
    let payload = shape.headers_len()..bytes.len().checked_sub(padding + ICRC)?;
    if payload.start > payload.end || !bytes.len().is_multiple_of(4) {
        return None;
    }
    let mut words = bytes[BTH..payload.start].as_chunks().0.iter().copied().map(u32::from_be_bytes);
    match shape.extension() {
        Extension::None => {}
        Extension::Reth | Extension::AtomicEth => {
            reth.address = u64::from(words.next()?) << 32 | u64::from(words.next()?);
            reth.key = words.next()?;
            reth.len = words.next().unwrap_or(8);
        }
        Extension::Aeth => header.immediate = words.next()?,
        Extension::Deth => {
            (header.psn_or_qkey, header.source_qpn) = (words.next()?, words.next()? & LOW_24);
        }
    }
    if shape.has_immediate {
        header = header.with_immediate(words.next());
    }
    Some(Parsed { header, reth, ack_request: bytes[8] & 0x80 != 0, payload })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_write_is_laid_out_as_the_specification_has_it() {
        let header = Header {
            source_qpn: 9,
            dest_qpn: 0x12_3456,
            psn_or_qkey: 0xab_cdef,
            immediate: 0,
            opcode: Opcode::Write,
            flags: Flags::new(true, true, true),
            pkey: Pkey::new(0x8001),
        };
        let reth = Reth { address: 0x0102_0304_0506_0708, key: 0x99, len: 1, ..Reth::default() };
        let packet = Outgoing {
            reth: Some(reth),
            ack_request: true,
            ..Outgoing::unacknowledged(header.with_immediate(Some(0xfeed)), 1)
        };
        let mut bytes = vec![0xff; encoded_len(&packet)];
        encode(&packet, &mut bytes).fill(0x77);
        let words: Vec<_> = bytes.as_chunks().0.iter().copied().map(u32::from_be_bytes).collect();
        assert_eq!(words[..3], [0x0bf0_8001, 0x0012_3456, 0x80ab_cdef]);
        assert_eq!(words[3..], [0x0102_0304, 0x0506_0708, 0x99, 1, 0xfeed, 0x7700_0000, 0]);
    }

    #[test]
    fn whatever_parses_is_encoded_to_the_same_again() {
        let (mut rng, mut opcodes) = (fastrand::Rng::with_seed(1), Vec::new());
        for round in 0..200_000 {
            let mut bytes = vec![0; rng.usize(..48)];
            rng.fill(&mut bytes);
            bytes.iter_mut().skip(1).take(1).for_each(|flags| *flags &= 0x71);
            let Some(parsed) = parse(&bytes) else { continue };
            let Parsed { header, reth, ack_request, payload } = parsed.clone();
            let packet = Outgoing {
                reth: Some(reth),
                ack_request,
                ..Outgoing::unacknowledged(header, payload.len())
            };
            let mut again = vec![0; encoded_len(&packet)];
            encode(&packet, &mut again);
            assert_eq!((again[0], again.len()), (bytes[0], bytes.len()), "round {round}");
            assert_eq!(parse(&again), Some(parsed), "round {round}");
            opcodes.push(bytes[0]);
        }
        opcodes.sort_unstable();
        opcodes.dedup();
        assert_eq!(opcodes, Vec::from_iter((0..=0x14).chain([0x64, 0x65, 0xc0, 0xc1])));
    }
}
