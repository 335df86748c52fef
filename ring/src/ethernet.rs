//! An Ethernet port's addresses and sizes, as RoCEv2 uses them.

use core::fmt;
use core::net::{Ipv4Addr, Ipv6Addr};

use crate::Field;
use crate::codes::qp;

/// What a port's MTU counts beyond an IP packet: the Ethernet header, a VLAN tag and the checksum.
pub const FRAME_OVERHEAD: u16 = 22;
/// The IP MTU of a network that has no jumbo frames.
pub const STANDARD_MTU: u16 = 1500;
/// The lowest UDP source port of a RoCEv2 packet.
pub const FIRST_SOURCE_PORT: u16 = 0xc000;
/// The most that headers take of an IP packet, as Linux counts them: IPv6, UDP, the base, XRC and
/// atomic transport headers, and the ICRC.
const HEADERS: u16 = 40 + 8 + 12 + 4 + 28 + 4;

/// The code of the largest path MTU whose packets fit in `ip_mtu` bytes, if any does.
pub fn path_mtu(ip_mtu: u16) -> Option<u8> {
    let code = (ip_mtu.checked_sub(HEADERS)? / 128).checked_ilog2()? as u8;
    (code >= qp::MTU_256_BYTES).then(|| code.min(qp::MTU_4K_BYTES))
}

/// A MAC address.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Mac(pub [u8; 6]);

impl Mac {
    /// Reads the address that begins with the field `start` of `layout`.
    pub fn read(start: Field, layout: &[u8]) -> Self {
        let [_, _, bytes @ ..] = Self::field(start).get(layout).to_be_bytes();
        Self(bytes)
    }

    /// All 48 bits of an address, given the field for its top 16.
    pub const fn field(start: Field) -> Field {
        Field { width: 48, ..start }
    }

    /// Reads one port's address. Hosts write it with colons or hyphens, and some switches with dots.
    pub fn parse(text: &str) -> Option<Self> {
        let (text, mut bits, mut digits) = (text.trim(), 0u64, 0);
        for digit in text.chars().filter(|it| !":-.".contains(*it)) {
            (bits, digits) = (bits << 4 | u64::from(digit.to_digit(16)?), digits + 1);
        }
        let [_, _, bytes @ ..] = bits.to_be_bytes();
        // Twelve digits with three dots are an IP address.
        let is_sound = digits == 12 && text.parse::<Ipv4Addr>().is_err();
        Some(Self(bytes)).filter(|mac| is_sound && mac.is_unicast())
    }

    /// Whether it can be one port's own: neither zero nor a group's.
    pub fn is_unicast(self) -> bool {
        self != Self::default() && self.0[0] & 1 == 0
    }

    /// The modified EUI-64, which is also the port's GUID.
    pub fn eui64(self) -> u64 {
        let [a, b, c, d, e, f] = self.0;
        u64::from_be_bytes([a ^ 2, b, c, 0xff, 0xfe, d, e, f])
    }

    /// The IPv6 address that a port has with no configuration.
    pub fn link_local(self) -> Ipv6Addr {
        Ipv6Addr::from(0xfe80 << 112 | u128::from(self.eui64()))
    }
}

impl From<Mac> for u64 {
    fn from(Mac([a, b, c, d, e, f]): Mac) -> Self {
        Self::from_be_bytes([0, 0, a, b, c, d, e, f])
    }
}

impl fmt::Display for Mac {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [a, b, c, d, e, f] = self.0;
        write!(out, "{a:02x}:{b:02x}:{c:02x}:{d:02x}:{e:02x}:{f:02x}")
    }
}

impl fmt::Debug for Mac {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, out)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The example of RFC 2464, section 4.
    #[test]
    fn a_link_local_address_has_the_mac_with_its_local_bit_flipped() {
        let address = Mac([0x34, 0x56, 0x78, 0x9a, 0xbc, 0xde]).link_local();
        assert_eq!(Ok(address), "fe80::3656:78ff:fe9a:bcde".parse());
    }

    #[test]
    fn a_path_mtu_leaves_room_for_the_headers() {
        let codes = [0, 351, 352, 1119, 1120, 1500, 4191, 4192, 65_535].map(path_mtu);
        assert_eq!(codes.map(|code| code.unwrap_or(0)), [0, 0, 1, 2, 3, 3, 4, 5, 5]);
    }
}
