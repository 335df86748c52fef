//! A port's address, in one shape for both link layers.

use std::fmt;
use std::net::{Ipv4Addr, Ipv6Addr};

use tagwire_ring::ethernet::Mac;

/// Marks an Ethernet port. No InfiniBand port has it, as a GID that begins with 0xff is a group's.
const ETHERNET_PREFIX: [u8; 8] = *b"\xffRoCEv2\0";

/// What a peer must know to reach a port. Ports that can reach each other share the first 8
/// bytes of `gid`.
///
/// The fields have their InfiniBand names. An Ethernet port's [`EthernetAddress`] is packed into
/// the same 18 bytes, and neither field then holds what its name says.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Destination {
    /// What switches forward by. On Ethernet, the low half of the IPv4 address.
    pub lid: u16,
    /// The subnet's prefix, then the port's GUID. On Ethernet, a fixed prefix, the MAC, and the
    /// high half of the IPv4 address.
    pub gid: [u8; 16],
}

impl Destination {
    /// The address of an Ethernet port, or none for an InfiniBand one.
    pub fn ethernet(&self) -> Option<EthernetAddress> {
        let &[a, b, c, d, e, f, first, second] = self.gid.strip_prefix(&ETHERNET_PREFIX)? else {
            return None;
        };
        let [third, fourth] = self.lid.to_be_bytes();
        let ipv4 = Some(Ipv4Addr::new(first, second, third, fourth));
        let ipv4 = ipv4.filter(|address| !address.is_unspecified());
        Some(EthernetAddress { mac: Mac([a, b, c, d, e, f]), ipv4 })
    }
}

/// What a person knows the port by: its LID, or its MAC.
impl fmt::Display for Destination {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.ethernet() {
            Some(address) => write!(f, "MAC {}", address.mac),
            None => write!(f, "LID {}", self.lid),
        }
    }
}

/// An Ethernet port's addresses. Nothing answers ARP for the port, so peers are given its MAC.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct EthernetAddress {
    /// It is zero on a virtual function that has been given none.
    pub mac: Mac,
    /// Without one, the port uses its link-local IPv6 address.
    pub ipv4: Option<Ipv4Addr>,
}

impl EthernetAddress {
    /// The GID that the port's packets carry.
    pub fn gid(&self) -> Ipv6Addr {
        self.ipv4.map_or_else(|| self.mac.link_local(), |address| address.to_ipv6_mapped())
    }
}

impl From<EthernetAddress> for Destination {
    fn from(EthernetAddress { mac, ipv4 }: EthernetAddress) -> Self {
        let [first, second, third, fourth] = ipv4.unwrap_or(Ipv4Addr::UNSPECIFIED).octets();
        let mut gid = [0; 16];
        gid[..8].copy_from_slice(&ETHERNET_PREFIX);
        gid[8..14].copy_from_slice(&mac.0);
        gid[14..].copy_from_slice(&[first, second]);
        Self { lid: u16::from_be_bytes([third, fourth]), gid }
    }
}
