//! The invariant CRC, which covers the IP and UDP headers that a socket never shows.
//!
//! A sender knows all of them, if its socket is set up so that the kernel's choice of the IPv4 ID
//! is known. A receiver cannot see the ID. But a CRC is linear, so the difference between two of
//! them can be traced back to the bytes that caused it. That leaves a check of 16 bits.

use std::net::SocketAddrV4;

use super::{BTH, ICRC};

use crate::ethernet::checksum;

/// The size of the headers in front of a datagram.
pub(crate) const IP_AND_UDP: usize = 28;
const ID_AT: usize = 4;
/// Ethernet's polynomial. As in the CRC's register, the top bit stands for 1.
const POLYNOMIAL: u32 = 0xedb8_8320;
const ONE: u32 = 1 << 31;

/// What the ICRC covers of the headers in front of a datagram.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Envelope {
    pub(crate) from: SocketAddrV4,
    pub(crate) to: SocketAddrV4,
    /// The IPv4 ID.
    pub(crate) id: u16,
}

impl Envelope {
    /// The headers for a datagram of `len` bytes, with `filler` in the fields that routers change.
    fn fields(&self, len: usize, filler: u8) -> [u8; IP_AND_UDP] {
        let mut bytes = [filler; IP_AND_UDP];
        let mut put = |at: usize, field: &[u8]| bytes[at..at + field.len()].copy_from_slice(field);
        put(0, &[0x45]);
        put(2, &((IP_AND_UDP + len) as u16).to_be_bytes());
        put(ID_AT, &self.id.to_be_bytes());
        // It may not be fragmented, and is UDP.
        put(6, &[0x40, 0]);
        put(9, &[17]);
        put(12, &self.from.ip().octets());
        put(16, &self.to.ip().octets());
        put(20, &self.from.port().to_be_bytes());
        put(22, &self.to.port().to_be_bytes());
        put(24, &((8 + len) as u16).to_be_bytes());
        bytes
    }

    /// Headers that a datagram of `len` bytes could have come with. They have no UDP checksum.
    pub(crate) fn headers(&self, len: usize) -> [u8; IP_AND_UDP] {
        let mut bytes = self.fields(len, 0);
        bytes[8] = 64;
        let sum = checksum(&bytes[..20]);
        bytes[10..12].copy_from_slice(&sum.to_be_bytes());
        bytes
    }

    /// The ICRC of a datagram that is `bth`, `body` and the ICRC itself.
    fn icrc(&self, bth: &[u8; BTH], body: &[u8]) -> u32 {
        // Ones stand for InfiniBand's local header, and for the BTH's congestion bits.
        let mut start = [0xff; 8 + IP_AND_UDP + BTH];
        start[8..][..IP_AND_UDP].copy_from_slice(&self.fields(BTH + body.len() + ICRC, 0xff));
        start[8 + IP_AND_UDP..].copy_from_slice(bth);
        start[8 + IP_AND_UDP + 4] = 0xff;
        let mut crc = crc32fast::Hasher::new();
        crc.update(&start);
        crc.update(body);
        crc.finalize()
    }

    /// Writes the ICRC at the end of a datagram.
    pub(crate) fn seal(&self, datagram: &mut [u8]) {
        if let Some((bth, rest)) = datagram.split_first_chunk_mut()
            && let Some((body, icrc)) = rest.split_last_chunk_mut()
        {
            *icrc = self.icrc(bth, body).to_le_bytes();
        }
    }

    /// The envelope with the ID that makes the datagram's ICRC right, if there is such an ID. It is
    /// quickest if this one has it already.
    pub(crate) fn check(self, datagram: &[u8]) -> Option<Self> {
        let (bth, rest) = datagram.split_first_chunk()?;
        let (body, icrc) = rest.split_last_chunk()?;
        let difference = self.icrc(bth, body) ^ u32::from_le_bytes(*icrc);
        if difference == 0 {
            return Some(self);
        }
        let cause = rewind(difference, IP_AND_UDP - ID_AT + BTH + body.len());
        Some(Self { id: self.id ^ u16::try_from(cause).ok()?.swap_bytes(), ..self })
    }
}

/// What the register held `bytes` zeros earlier.
fn rewind(register: u32, bytes: usize) -> u32 {
    /// The factors that undo 1, 2, 4 and so on bytes.
    const FACTORS: [u32; 17] = {
        // The inverse of x, which three squarings make that of a byte.
        let mut factor = (ONE ^ POLYNOMIAL) << 1 | 1;
        let (mut factors, mut step) = ([0; _], 0);
        while step < 3 + factors.len() {
            factors[step.saturating_sub(3)] = factor;
            (factor, step) = (multiply(factor, factor), step + 1);
        }
        factors
    };
    let needed = FACTORS.iter().enumerate().filter(|(bit, _)| bytes >> bit & 1 != 0);
    needed.fold(register, |register, (_, &factor)| multiply(register, factor))
}

const fn multiply(mut left: u32, mut right: u32) -> u32 {
    let mut product = 0;
    while left != 0 {
        product ^= right * (left >> 31);
        (left, right) = (left << 1, (right >> 1) ^ (POLYNOMIAL * (right & 1)));
    }
    product
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A congestion notice that a ConnectX-4 Lx sent, from the tests of scapy.
    fn frame_of_a_card() -> (Envelope, [u8; 32]) {
        let mut datagram = [0; 32];
        datagram[..8].copy_from_slice(&[0x81, 0, 0xff, 0xff, 0x40, 0, 0x01, 0x18]);
        datagram[28..].copy_from_slice(&[0x82, 0xfd, 0x00, 0x2a]);
        let (from, to) = ("10.0.17.1:0".parse().unwrap(), "10.0.18.1:4791".parse().unwrap());
        (Envelope { from, to, id: 0x718c }, datagram)
    }

    #[test]
    fn a_cards_frame_gets_the_cards_icrc_and_gives_up_its_id() {
        let (envelope, datagram) = frame_of_a_card();
        let mut ours = datagram;
        ours[28..].fill(0);
        envelope.seal(&mut ours);
        assert_eq!(ours, datagram);
        assert_eq!(Envelope { id: 0, ..envelope }.check(&datagram).unwrap().id, 0x718c);
    }

    #[test]
    fn a_flipped_bit_is_noticed_unless_it_reports_congestion() {
        let (envelope, datagram) = frame_of_a_card();
        for bit in 0..8 * datagram.len() {
            let mut damaged = datagram;
            damaged[bit / 8] ^= 1 << (bit % 8);
            assert_eq!(envelope.check(&damaged).is_some(), bit / 8 == 4, "bit {bit}");
        }
        assert!(Envelope { from: envelope.to, ..envelope }.check(&datagram).is_none());
    }

    #[test]
    fn any_id_is_found_at_any_length() {
        let mut rng = fastrand::Rng::with_seed(1);
        for len in (16..4200).step_by(4).chain([65_504]) {
            let envelope = Envelope { id: rng.u16(..), ..frame_of_a_card().0 };
            let mut datagram = vec![len as u8; len];
            envelope.seal(&mut datagram);
            let found = Envelope { id: rng.u16(..), ..envelope }.check(&datagram);
            assert_eq!(found.map(|found| found.id), Some(envelope.id), "{len} bytes");
        }
    }
}
