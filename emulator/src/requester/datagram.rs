//! Sending an unreliable datagram.

use tagwire_hal::Span;
use tagwire_ring::ROUTING_HEADER;
use tagwire_ring::codes::segment;
use tagwire_ring::counter::Psn;
use tagwire_ring::ethernet::{FIRST_SOURCE_PORT, Mac};
use tagwire_ring::wqe::AddressVector;

use super::WqeError;
use crate::ethernet::{Addresses, Interface, IpHeader};
use crate::host::Vport;
use crate::link::{Flags, Header, LinkTx, Links, Network, Opcode, Outgoing};
use crate::qp_context::{LinkLayer, QpContext};
use crate::translation::AccessError;

/// A request with this bit in its Q_Key uses its queue pair's instead.
const OWN_QKEY: u32 = 1 << 31;
/// Base and datagram transport headers, and the invariant CRC.
const OVERHEAD: u64 = 12 + 8 + 4;
const NEXT_IS_TRANSPORT: u8 = 0x1b;

/// A datagram, apart from its payload's bytes.
pub(super) struct Datagram {
    pub(super) vector: AddressVector,
    pub(super) immediate: Option<u32>,
    pub(super) solicited: bool,
    pub(super) len: u64,
}

/// Sends a datagram, whose payload `gather` writes.
#[inline(never)]
pub(super) fn send(
    qp: &QpContext,
    (vport, links): (&Vport, &mut impl Links),
    Datagram { vector, immediate, solicited, len }: Datagram,
    gather: impl FnOnce(Span<'_>) -> Result<(), AccessError>,
) -> Result<(), WqeError> {
    if len > qp.attributes.mtu as u64 {
        return Err(WqeError::Length);
    }
    if vector.qpn.get() & segment::EXTENDED_UD_AV == 0 {
        return Err(WqeError::Invalid("an address vector is not marked as extended"));
    }
    let following = OVERHEAD + 4 * u64::from(immediate.is_some()) + len.next_multiple_of(4);
    let mut station = None;
    let (lid, routing) = match qp.link_layer {
        LinkLayer::InfiniBand { needs_routing_header } => {
            let routed = vector.routing.get() & AddressVector::ROUTED != 0;
            if needs_routing_header && !routed {
                let why = "a datagram lacks the routing header that this port requires";
                return Err(WqeError::Invalid(why));
            }
            let routing = routed.then(|| routing_header(&vector, links.gid(), following as u16));
            (Some(vector.lid.get()), routing)
        }
        LinkLayer::Ethernet => {
            let (addresses, header) =
                address_frame(vport, &vector, following as u16).map_err(WqeError::Invalid)?;
            // The port drops a frame that is too long for it.
            if len > vport.max_payload() as u64 {
                return Ok(());
            }
            let network =
                links.network().filter(|it| !it.is_severed() && addresses.local_lid().is_none());
            station = network.and_then(|network| network.station(addresses.destination));
            (addresses.local_lid(), Some(header))
        }
    };
    let (opcode, routing) = match &routing {
        Some(routing) => (Opcode::RoutedDatagram, &routing[..]),
        None => (Opcode::Datagram, &[][..]),
    };
    let qkey = vector.qkey.get();
    let header = Header {
        dest_qpn: vector.qpn.get() & 0xff_ffff,
        psn_or_qkey: if qkey & OWN_QKEY == 0 { qkey } else { qp.attributes.qkey },
        ..qp.header(opcode, Flags::new(true, true, solicited), Psn::default())
    };
    let header = header.with_immediate(immediate);
    // There the host's kernel writes the IP header.
    if let (Some(station), Some(network)) = (station, links.network()) {
        network.send(station.socket, Outgoing::unacknowledged(header, len as usize), gather)?;
        network.flush();
        return Ok(());
    }
    let packet = Outgoing::unacknowledged(header, routing.len() + len as usize);

    // With no route, or no room, it is lost: one stopped peer must not hold up the rest.
    if let Some(tx) = lid.and_then(|lid| links.route(lid)).and_then(|link| links.tx(link)) {
        tx.send(packet, |payload| {
            payload.write(0, routing);
            gather(payload.part(routing.len(), len as usize))
        })?;
    }
    Ok(())
}

/// Reads a vector as Ethernet has it, for a packet with `len` bytes after its UDP header. Linux
/// sets the bit for a routing header and libmlx5 does not, so it means nothing.
fn address_frame(
    vport: &Vport,
    vector: &AddressVector,
    len: u16,
) -> Result<(Addresses, [u8; ROUTING_HEADER]), &'static str> {
    let gid =
        vport.source((vector.routing.get() >> AddressVector::GID_INDEX_SHIFT) as u8 as usize)?;
    let (source, destination) = (gid.interface, Interface::new(Mac(vector.mac), vector.gid));
    if !gid.is_version_2 || vector.lid.get() < FIRST_SOURCE_PORT {
        return Err("a datagram is not RoCEv2, or its UDP source port is too low");
    }
    if destination.mac == Mac::default() || vector.hop_limit == 0 {
        return Err("a datagram has no MAC, or a hop limit of 0");
    }
    let &AddressVector { traffic_class, hop_limit, .. } = vector;
    let header =
        IpHeader { source: source.ip, destination: destination.ip, traffic_class, hop_limit, len };
    let header = header.encode().ok_or("a datagram's two GIDs are of different versions of IP")?;
    Ok((Addresses { source, destination }, header))
}

/// InfiniBand's global routing header, for a packet with `len` bytes after it.
fn routing_header(vector: &AddressVector, from: [u8; 16], len: u16) -> [u8; ROUTING_HEADER] {
    let first = 6 << 28 | u32::from(vector.traffic_class) << 20 | vector.routing.get() & 0xf_ffff;
    let mut header = [0; ROUTING_HEADER];
    header[..4].copy_from_slice(&first.to_be_bytes());
    header[4..6].copy_from_slice(&len.to_be_bytes());
    header[6..8].copy_from_slice(&[NEXT_IS_TRANSPORT, vector.hop_limit]);
    header[8..24].copy_from_slice(&from);
    header[24..].copy_from_slice(&vector.gid);
    header
}
