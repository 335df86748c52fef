//! Addresses on Ethernet: the MAC of an emulated port, and the IP header of a datagram.
//!
//! A MAC says where its NIC is, so that nothing has to answer ARP:
//!
//! | Port | Bytes 0 and 1 | Bytes 2 and 3 | Bytes 4 and 5 |
//! |---|---|---|---|
//! | On no network | [`ISOLATED`] | Which host's subnet it is on | Its LID there |
//! | On a network | [`NETWORKED`] | Its UDP port | The same, or 0 if it shares no memory |

use std::net::{IpAddr, Ipv6Addr};

use tagwire_ring::ROUTING_HEADER;
use tagwire_ring::ethernet::Mac;

/// Both are locally administered.
const ISOLATED: [u8; 2] = [0x76, 0x74];
const NETWORKED: [u8; 2] = [0x76, 0x75];

const UDP: u8 = 17;
const UDP_HEADER: u16 = 8;
const IPV4_HEADER: usize = 20;

/// The MAC of the NIC that has `lid` on the subnet with the GID prefix of `gid`.
pub(crate) fn mac(udp_port: Option<u16>, gid: [u8; 16], lid: u16) -> Mac {
    let ([a, b], [c, d]) = match udp_port {
        Some(port) => (NETWORKED, port.to_be_bytes()),
        None => (ISOLATED, [gid[6], gid[7]]),
    };
    let [e, f] = lid.to_be_bytes();
    Mac([a, b, c, d, e, f])
}

/// For the MAC of an emulated port that is on no network, what all that it can reach have in common.
pub fn isolated_segment(Mac([a, b, c, d, ..]): Mac) -> Option<[u8; 2]> {
    ([a, b] == ISOLATED).then_some([c, d])
}

/// One end of a packet's way.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Interface {
    pub(crate) mac: Mac,
    pub(crate) ip: IpAddr,
}

impl Interface {
    /// A GID holds an IPv4 address in its mapped form.
    pub(crate) fn new(mac: Mac, gid: [u8; 16]) -> Self {
        Self { mac, ip: Ipv6Addr::from(gid).to_canonical() }
    }

    /// The UDP port, if it is an emulated NIC on a network.
    pub(crate) fn udp_port(&self) -> Option<u16> {
        let [a, b, high, low, ..] = self.mac.0;
        ([a, b] == NETWORKED).then_some(u16::from_be_bytes([high, low]))
    }

    fn shares_memory(&self) -> bool {
        self.udp_port().is_some() && !self.mac.0.ends_with(&[0, 0])
    }
}

/// How a path or an address vector addresses a packet.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Addresses {
    /// An entry of the port's GID table.
    pub(crate) source: Interface,
    /// Its MAC is that of the next hop.
    pub(crate) destination: Interface,
}

impl Addresses {
    /// The destination's LID, if it is an emulated NIC on the source's own host.
    pub(crate) fn local_lid(&self) -> Option<u16> {
        let Self { source, destination } = self;
        let is_local = match isolated_segment(source.mac) {
            Some(segment) => isolated_segment(destination.mac) == Some(segment),
            None => {
                source.shares_memory() && destination.shares_memory() && destination.ip == source.ip
            }
        };
        let [.., high, low] = destination.mac.0;
        is_local.then_some(u16::from_be_bytes([high, low]))
    }
}

/// The IP header of a datagram, which its receiver finds in front of the payload.
#[derive(Clone, Copy, Debug)]
pub(crate) struct IpHeader {
    pub(crate) source: IpAddr,
    pub(crate) destination: IpAddr,
    pub(crate) traffic_class: u8,
    pub(crate) hop_limit: u8,
    /// The bytes that follow the UDP header.
    pub(crate) len: u16,
}

impl IpHeader {
    /// IPv4's header takes only the second half. Addresses of two versions give none.
    pub(crate) fn encode(&self) -> Option<[u8; ROUTING_HEADER]> {
        let (mut bytes, len) = ([0; ROUTING_HEADER], self.len + UDP_HEADER);
        match (self.source, self.destination) {
            (IpAddr::V6(source), IpAddr::V6(destination)) => {
                let first = 6 << 28 | u32::from(self.traffic_class) << 20;
                bytes[..4].copy_from_slice(&first.to_be_bytes());
                bytes[4..6].copy_from_slice(&len.to_be_bytes());
                bytes[6..8].copy_from_slice(&[UDP, self.hop_limit]);
                bytes[8..24].copy_from_slice(&source.octets());
                bytes[24..].copy_from_slice(&destination.octets());
            }
            (IpAddr::V4(source), IpAddr::V4(destination)) => {
                let header = &mut bytes[ROUTING_HEADER - IPV4_HEADER..];
                header[..2].copy_from_slice(&[0x45, self.traffic_class]);
                header[2..4].copy_from_slice(&(len + IPV4_HEADER as u16).to_be_bytes());
                // It may not be fragmented.
                header[6..10].copy_from_slice(&[0x40, 0, self.hop_limit, UDP]);
                header[12..16].copy_from_slice(&source.octets());
                header[16..].copy_from_slice(&destination.octets());
                let checksum = checksum(header);
                header[10..12].copy_from_slice(&checksum.to_be_bytes());
            }
            _ => return None,
        }
        Some(bytes)
    }

    /// The destination in what [`IpHeader::encode`] gave.
    pub(crate) fn destination_in(bytes: [u8; ROUTING_HEADER]) -> IpAddr {
        match bytes {
            [first, ..] if first >> 4 == 6 => {
                std::array::from_fn::<u8, 16, _>(|at| bytes[24 + at]).into()
            }
            [.., a, b, c, d] => [a, b, c, d].into(),
        }
    }
}

/// That of an IPv4 header.
pub(crate) fn checksum(header: &[u8]) -> u16 {
    let words = header.as_chunks().0.iter().map(|&word| u32::from(u16::from_be_bytes(word)));
    let sum: u32 = words.sum();
    let folded = (sum & 0xffff) + (sum >> 16);
    !((folded + (folded >> 16)) as u16)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The checksum was worked out by scapy.
    #[test]
    fn an_ipv4_header_fills_the_second_half_and_has_its_checksum() {
        let (source, destination) = ([192, 168, 0, 1].into(), [192, 168, 0, 199].into());
        let header = IpHeader { source, destination, traffic_class: 0, hop_limit: 64, len: 87 };
        let bytes = header.encode().unwrap();
        assert_eq!(bytes[20..32], [0x45, 0, 0, 0x73, 0, 0, 0x40, 0, 64, 17, 0xb8, 0x61]);
        assert_eq!(IpHeader::destination_in(bytes), destination);
    }

    #[test]
    fn only_a_nic_of_the_same_host_is_local() {
        let interface = |udp_port, host: u8, lid| {
            let mac = mac(udp_port, [host; 16], lid);
            Interface { mac, ip: [10, 0, 0, host].into() }
        };
        let lid = |source, destination| Addresses { source, destination }.local_lid();
        for (own, other) in [(None, None), (Some(4791), Some(40_000))] {
            assert_eq!(lid(interface(own, 1, 7), interface(other, 1, 0x1234)), Some(0x1234));
            assert_eq!(lid(interface(own, 1, 7), interface(other, 2, 0x1234)), None);
            let card = Interface { mac: Mac([0x0c, 0x42, 0xa1, 1, 2, 3]), ..interface(own, 1, 7) };
            assert_eq!(lid(interface(own, 1, 7), card), None);
        }
        for [own, other] in [[0, 7], [7, 0]] {
            assert_eq!(lid(interface(Some(4791), 1, own), interface(Some(9), 1, other)), None);
        }
        assert_eq!(lid(interface(None, 1, 7), interface(Some(4791), 1, 8)), None);
        assert_eq!(lid(interface(Some(4791), 1, 7), interface(None, 1, 8)), None);
    }
}
