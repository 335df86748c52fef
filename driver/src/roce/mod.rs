//! RoCEv2 on an Ethernet port: its settings, the port's tables, and the way to a peer.

mod route;
mod vport;

use std::net::Ipv4Addr;

use tagwire_ring::ethernet::Mac;

pub(crate) use self::route::Route;
pub(crate) use self::vport::{Vport, parse_port, port_queries};

/// How one endpoint uses an Ethernet port. The default reaches the ports on the same switch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RoceSettings {
    /// Its IPv4 address, and the length of its subnet's prefix. Without one it uses the port's
    /// link-local IPv6 address, which no router forwards.
    pub ipv4: Option<(Ipv4Addr, u8)>,
    /// The router that leads to peers outside that subnet. Without one, every frame goes to the
    /// peer's own MAC.
    pub gateway: Option<Mac>,
    /// The 12-bit VLAN of its frames, which are otherwise untagged.
    pub vlan: Option<u16>,
    /// The 6-bit DSCP of its packets.
    pub dscp: u8,
    /// The 3-bit priority of its frames.
    pub priority: u8,
    /// The network's IP MTU, if that is not 1500.
    pub mtu: Option<u16>,
}
