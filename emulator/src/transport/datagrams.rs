//! Sending and receiving unreliable datagrams.

use tagwire_ring::ROUTING_HEADER;
use tagwire_ring::codes::segment;
use tagwire_ring::cqe::{Outcome, Payload, RawCqe, Route};
use tagwire_ring::wqe::{AddressVector, Wqe};

use super::qp::Landing;
use super::requester::{Trouble, invalid};
use super::responder::buffers_of;
use super::{Note, Qp, Transport};
use crate::wire::{Header, Kind, Packet, Port};

/// A request with this bit in its Q_Key uses its queue pair's instead.
const OWN_QKEY: u32 = 1 << 31;
/// Base and datagram transport headers, and the invariant CRC.
const OVERHEAD: u64 = 12 + 8 + 4;
const NEXT_IS_TRANSPORT: u8 = 0x1b;

impl Transport {
    pub(super) fn send_datagram(
        &mut self,
        qp: &Qp,
        port: &mut Port<Note>,
        wqe: &Wqe<'_>,
        vector: &AddressVector,
        immediate: Option<u32>,
    ) -> Result<(), Trouble> {
        let routed = vector.routing.get() & AddressVector::ROUTED != 0;
        if wqe.len > qp.settings.mtu as u64 {
            return Err(Trouble::Length);
        }
        if vector.qpn.get() & segment::EXTENDED_UD_AV == 0 {
            return Err(invalid("an address vector is not marked as extended"));
        }
        if self.needs_routing_header && !routed {
            return Err(invalid("a datagram lacks the routing header that this port requires"));
        }
        let following = OVERHEAD + 4 * u64::from(immediate.is_some()) + wqe.len.next_multiple_of(4);
        let routing = routing_header(vector, port.gid(), following as u16);
        let (kind, routing) =
            if routed { (Kind::RoutedDatagram, &routing[..]) } else { (Kind::Datagram, &[][..]) };

        // With no route, or no room, it is lost: one stopped peer must not hold up the rest.
        if let Some(link) = port.route(vector.lid.get())
            && let link = &mut port.outgoing[link]
            && let Some(room) = link.reserve(routing.len() + wqe.len as usize, None)
        {
            let payload = link.payload(room);
            payload.write(0, routing);
            qp.accessor.gather(
                &self.host,
                wqe.pieces,
                0,
                payload.part(routing.len(), wqe.len as usize),
            )?;
            let qkey = vector.qkey.get();
            let header = Header {
                to_qpn: vector.qpn.get() & 0xff_ffff,
                ticket: if qkey & OWN_QKEY == 0 { qkey } else { qp.settings.qkey },
                solicited: wqe.solicited,
                immediate,
                ..qp.header(kind, qp.send.psn)
            };
            link.commit(room, &header, None, false);
        }
        Ok(())
    }

    /// Delivers a packet to a datagram queue pair, or drops it.
    pub(super) fn accept_datagram(&mut self, qp: &mut Qp, packet: &Packet<'_>) {
        let (header, bytes) = (&packet.header, packet.payload());
        let (skip, flag) = match header.kind {
            Kind::Datagram => (ROUTING_HEADER, 0),
            Kind::RoutedDatagram => (0, RawCqe::ROUTED),
            _ => return,
        };
        let len = skip + bytes.size();
        let fits = (ROUTING_HEADER..=ROUTING_HEADER + qp.settings.mtu).contains(&len);
        let has_keys = header.ticket == qp.settings.qkey && qp.settings.pkey.admits(header.pkey);
        if !(qp.is_receiving() && has_keys && fits) {
            return;
        }
        let Ok(counter) = self.take_buffer(qp) else { return };
        let Some(queue) = buffers_of(&mut qp.buffers, &mut self.shared_queues) else { return };
        if let Err(fault) = queue.fill(&self.host, counter, skip as u64, bytes) {
            self.await_more(qp, Landing::Buffer { counter, route: Route::Plain }, 0, Err(fault));
            return;
        }
        let payload = Payload { len: len as u32, immediate: header.immediate };
        let mut entry =
            qp.arrival(packet, Outcome::Received { counter, payload, route: Route::Plain });
        entry.source_qpn |= flag;
        self.host.complete(qp.inbox.cqn, entry);
    }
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
