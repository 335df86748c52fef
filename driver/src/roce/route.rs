//! The way to a peer on Ethernet, for a reliable queue pair's path and for a datagram's vector.

use std::net::Ipv6Addr;

use tagwire_ring::Field;
use tagwire_ring::ethernet::{FIRST_SOURCE_PORT, Mac};
use tagwire_ring::ifc::ads;
use tagwire_ring::wqe::AddressVector;

use super::RoceSettings;
use crate::{Destination, EthernetAddress};

/// The usual TTL of an IP packet.
const HOP_LIMIT: u8 = 64;

/// An endpoint's settings, and the entry of the GID table that has its address and VLAN.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Route {
    settings: RoceSettings,
    gid_index: u8,
}

impl Route {
    pub(crate) fn new(settings: RoceSettings, gid_index: u8) -> Self {
        Self { settings, gid_index }
    }

    /// Fills in the address `path` of a reliable queue pair. `qpns` are its own and its peer's.
    pub(crate) fn write_path(&self, path: &mut [u8], to: Destination, qpns: [u32; 2]) {
        let (next_hop, gid) = self.resolve(to);
        let fields: [(Field, u64); _] = [
            (ads::SRC_ADDR_INDEX, self.gid_index.into()),
            (ads::HOP_LIMIT, HOP_LIMIT.into()),
            (ads::TCLASS, self.traffic_class().into()),
            (ads::DSCP, self.settings.dscp.into()),
            (ads::ETH_PRIO, self.settings.priority.into()),
            (ads::UDP_SPORT, source_port(qpns).into()),
            (Mac::field(ads::RMAC_47_32), next_hop.into()),
        ];
        fields.into_iter().for_each(|(field, value)| field.set(path, value));
        ads::RGID_RIP.of_mut(path).copy_from_slice(&gid.octets());
    }

    /// The vector of a datagram. `qpns` are the sender's and the receiver's.
    pub(crate) fn vector(&self, to: Destination, qpns: [u32; 2], qkey: u32) -> AddressVector {
        let (next_hop, gid) = self.resolve(to);
        AddressVector {
            path: [self.settings.priority << AddressVector::PRIORITY_SHIFT, 0],
            mac: next_hop.0,
            traffic_class: self.traffic_class(),
            hop_limit: HOP_LIMIT,
            routing: (u32::from(self.gid_index) << AddressVector::GID_INDEX_SHIFT).into(),
            gid: gid.octets(),
            ..AddressVector::new(source_port(qpns), None, qpns[1], qkey)
        }
    }

    fn traffic_class(&self) -> u8 {
        self.settings.dscp << 2
    }

    /// The MAC that frames for `to` are sent to, and its GID.
    fn resolve(&self, to: Destination) -> (Mac, Ipv6Addr) {
        let peer @ EthernetAddress { mac, ipv4 } = to.ethernet().unwrap_or_default();
        let is_beyond_subnet = self.settings.ipv4.zip(ipv4).is_some_and(|((own, prefix), peer)| {
            (own.to_bits() ^ peer.to_bits()).leading_zeros() < prefix.into()
        });
        (self.settings.gateway.filter(|_| is_beyond_subnet).unwrap_or(mac), peer.gid())
    }
}

/// Switches choose among equal paths by this, so it differs from one connection to the next.
fn source_port([own, peer]: [u32; 2]) -> u16 {
    let mixed = (own.rotate_left(12) ^ peer).wrapping_mul(0x9e37_79b9);
    FIRST_SOURCE_PORT | (mixed >> 18) as u16
}
