//! Sending an unreliable datagram.

use tagwire_hal::Span;
use tagwire_ring::ROUTING_HEADER;
use tagwire_ring::codes::segment;
use tagwire_ring::counter::Psn;
use tagwire_ring::wqe::AddressVector;

use super::WqeError;
use crate::link::{Flags, Header, LinkTx, Links, Opcode, Outgoing};
use crate::qp_context::QpContext;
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
    links: &mut impl Links,
    Datagram { vector, immediate, solicited, len }: Datagram,
    gather: impl FnOnce(Span<'_>) -> Result<(), AccessError>,
) -> Result<(), WqeError> {
    let routed = vector.routing.get() & AddressVector::ROUTED != 0;
    if len > qp.attributes.mtu as u64 {
        return Err(WqeError::Length);
    }
    if vector.qpn.get() & segment::EXTENDED_UD_AV == 0 {
        return Err(WqeError::Invalid("an address vector is not marked as extended"));
    }
    if qp.needs_routing_header && !routed {
        let why = "a datagram lacks the routing header that this port requires";
        return Err(WqeError::Invalid(why));
    }
    let following = OVERHEAD + 4 * u64::from(immediate.is_some()) + len.next_multiple_of(4);
    let routing = routing_header(&vector, links.gid(), following as u16);
    let (opcode, routing) =
        if routed { (Opcode::RoutedDatagram, &routing[..]) } else { (Opcode::Datagram, &[][..]) };
    let qkey = vector.qkey.get();
    let header = Header {
        dest_qpn: vector.qpn.get() & 0xff_ffff,
        psn_or_qkey: if qkey & OWN_QKEY == 0 { qkey } else { qp.attributes.qkey },
        ..qp.header(opcode, Flags::new(true, true, solicited), Psn::default())
    };
    let packet =
        Outgoing::unacknowledged(header.with_immediate(immediate), routing.len() + len as usize);

    // With no route, or no room, it is lost: one stopped peer must not hold up the rest.
    if let Some(tx) = links.route(vector.lid.get()).and_then(|link| links.tx(link)) {
        tx.send(packet, |payload| {
            payload.write(0, routing);
            gather(payload.part(routing.len(), len as usize))
        })?;
    }
    Ok(())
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
