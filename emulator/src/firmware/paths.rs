//! The address path of a connected queue pair, on either link layer.

use tagwire_ring::codes::status;
use tagwire_ring::ethernet::{FIRST_SOURCE_PORT, Mac};
use tagwire_ring::ifc::{ads, qpc};

use super::reply::{Failure, clear, emulated, parameter};
use super::resources::Resources;
use crate::ethernet::{Addresses, Interface};
use crate::link::{Links, Network, Station};

/// The LID of a path that no link serves. Without a network, its packets are lost.
const NOBODY: u16 = 0;

/// Checks the path in `context`, and gives its peer's LID, or else its place on a network.
pub(super) fn follow(
    nic: &mut Resources<'_>,
    context: &[u8],
) -> Result<(u16, Option<Station>), Failure> {
    let path = qpc::PRIMARY_ADDRESS_PATH.of(context);
    if nic.config.ethernet.is_none() {
        parameter(ads::RLID.is_set(path), "its path has no LID")?;
        let routed = ads::GRH.is_set(path) || !nic.config.virtual_function;
        parameter(routed, "its path lacks the routing header that this port requires")?;
        return Ok((ads::RLID.get(path) as u16, None));
    }
    let vport = nic.host.vport();
    let index = ads::SRC_ADDR_INDEX.get(path) as usize;
    let gid = vport.source(index).map_err(|why| Failure::Wrong(status::BAD_PARAM_ERR, why))?;
    emulated(gid.is_version_2, "version 1 of RoCE")?;
    let of_infiniband = [ads::GRH, ads::RLID, ads::MLID, ads::SL];
    parameter(clear(path, &of_infiniband), "its path has InfiniBand's fields")?;
    let remote_gid = ads::RGID_RIP.of(path).try_into().unwrap_or_default();
    let destination = Interface::new(Mac::read(ads::RMAC_47_32, path), remote_gid);
    parameter(destination.mac.is_unicast(), "its path's MAC is zero, or a group's")?;
    parameter(!destination.ip.is_unspecified(), "its path has no GID")?;
    let is_alike = destination.ip.is_ipv4() == gid.interface.ip.is_ipv4();
    parameter(is_alike, "its path's two GIDs are of different versions of IP")?;
    parameter(ads::HOP_LIMIT.is_set(path), "its path's hop limit is 0")?;
    let source_port = ads::UDP_SPORT.get(path) as u16;
    parameter(source_port >= FIRST_SOURCE_PORT, "its path's UDP source port is too low")?;
    parameter(128 << qpc::MTU.get(context) <= vport.max_payload(), "its MTU is above the port's")?;
    Ok(match (Addresses { source: gid.interface, destination }).local_lid() {
        Some(lid) => (lid, None),
        None => (NOBODY, nic.port.network().and_then(|network| network.station(destination))),
    })
}
