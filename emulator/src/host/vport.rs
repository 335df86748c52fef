//! What the driver has set of an Ethernet port, as firmware and datagrams need it.

use std::net::IpAddr;

use tagwire_ring::ethernet::{FRAME_OVERHEAD, STANDARD_MTU, path_mtu};

use crate::ethernet::Interface;
use crate::table::Table;

/// Entries in the GID table.
pub(crate) const ROCE_GIDS: usize = 32;

/// With so few, their numbers stay below those of queue pairs, whose doorbells they share.
pub(crate) const LOG_MAX_FRAME_QUEUES: u32 = 7;

/// A send queue for plain Ethernet frames.
#[derive(Clone, Copy, Debug)]
pub(crate) struct FrameQueue {
    pub(crate) uar: u32,
    pub(crate) cqn: u32,
}

/// An entry of the GID table, which gives frames their source.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Gid {
    pub(crate) interface: Interface,
    pub(crate) vlan: Option<u16>,
    /// Linux lists each address for both versions of RoCE. Only the second carries traffic here.
    pub(crate) is_version_2: bool,
}

/// Plain settings, which firmware writes.
#[derive(Debug)]
pub(crate) struct Vport {
    pub(crate) has_roce: bool,
    /// The longest frame of the physical port, and of the function.
    pub(crate) port_mtu: u16,
    pub(crate) mtu: u16,
    /// Whether the card's own switch has yet to be told of the function's MAC.
    pub(crate) is_unlisted: bool,
    pub(crate) gids: Box<[Option<Gid>; ROCE_GIDS]>,
    pub(crate) frame_queues: Table<FrameQueue, 2>,
}

impl Default for Vport {
    fn default() -> Self {
        let (mtu, (gids, frame_queues)) = (STANDARD_MTU + FRAME_OVERHEAD, Default::default());
        Self { has_roce: false, port_mtu: mtu, mtu, is_unlisted: false, gids, frame_queues }
    }
}

impl Vport {
    /// The entry that a packet is sent from, or the driver's mistake.
    pub(crate) fn source(&self, index: usize) -> Result<Gid, &'static str> {
        let gid = self.gids.get(index).copied().flatten();
        gid.filter(|_| self.has_roce).ok_or("RoCE is off, or its source GID has not been set")
    }

    /// The entry that takes packets for `ip`.
    pub(crate) fn listener(&self, ip: IpAddr) -> Option<Gid> {
        let mut gids = self.gids.iter().flatten();
        let found = gids.find(|gid| gid.is_version_2 && gid.interface.ip == ip);
        found.copied().filter(|_| self.has_roce && !self.is_unlisted)
    }

    /// The most payload that fits in one frame.
    pub(crate) fn max_payload(&self) -> usize {
        let ip_mtu = self.port_mtu.min(self.mtu).saturating_sub(FRAME_OVERHEAD);
        path_mtu(ip_mtu).map_or(0, |code| 128 << code)
    }
}
