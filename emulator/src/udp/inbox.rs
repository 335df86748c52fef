//! Turning what a socket has received into packets.

use std::net::SocketAddrV4;
use std::ops::Range;
use std::time::Duration;

use tagwire_hal::Span;
use tagwire_ring::ROUTING_HEADER;
use tagwire_ring::tag_header::Headers;
use zerocopy::IntoBytes;

use super::{Received, Socket};
use crate::capture::Capture;
use crate::clock::Clock;
use crate::link::{Aeth, Arrival, Opcode, Packet, Reth};
use crate::roce::{self, Envelope, Parsed};

const MAX_MTU: usize = 4096;
/// How many datagrams a fault plan can hold back. Any more are lost.
const MAX_REPEATS: usize = 256;

/// The datagrams of one read.
#[derive(Clone, Debug)]
struct Unread {
    from: SocketAddrV4,
    bytes: Range<usize>,
    segment: usize,
    origin: Origin,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Origin {
    Peer,
    /// It is ours, and the peer's host has sent it back.
    Bounce,
    Repeat,
}

/// Aligned copies of the parts of a packet that are read as words, and a datagram's payload
/// behind its routing header.
#[repr(C, align(8))]
struct Copies {
    reth: [u8; size_of::<Reth>()],
    head: [u8; Headers::MAX],
    routed: [u8; ROUTING_HEADER + MAX_MTU],
}

pub(super) struct Inbox {
    address: SocketAddrV4,
    clock: Clock,
    buffer: Box<[u8]>,
    unread: Unread,
    /// The datagram that was taken last.
    taken: Range<usize>,
    copies: Box<Copies>,
    /// Datagrams to be taken again: when, from whom, and what.
    repeats: Vec<(Duration, SocketAddrV4, Vec<u8>)>,
}

impl Inbox {
    pub(super) fn new(address: SocketAddrV4, clock: Clock) -> Self {
        Self {
            address,
            clock,
            buffer: vec![0; 1 << 16].into(),
            unread: Unread { from: address, bytes: 0..0, segment: 1, origin: Origin::Peer },
            taken: 0..0,
            copies: Box::new(Copies { reth: [0; _], head: [0; _], routed: [0; _] }),
            repeats: Vec::new(),
        }
    }

    pub(super) fn has_datagram(&self) -> bool {
        !self.unread.bytes.is_empty()
    }

    pub(super) fn is_fresh(&self) -> bool {
        self.unread.origin == Origin::Peer
    }

    /// Has the datagram that was taken last arrive again at this time.
    pub(super) fn repeat(&mut self, due: Duration) {
        if self.repeats.len() < MAX_REPEATS {
            let datagram = self.buffer[self.taken.clone()].to_vec();
            self.repeats.push((due, self.unread.from, datagram));
        }
    }

    /// Says whether anything had come, be it only an empty datagram.
    pub(super) fn refill(&mut self, socket: &mut dyn Socket) -> bool {
        let due = self.repeats.iter().position(|repeat| repeat.0 <= self.clock.now());
        let (from, len, segment, origin) = match due.map(|due| self.repeats.remove(due)) {
            Some((_, from, datagram)) => {
                self.buffer[..datagram.len()].copy_from_slice(&datagram);
                (from, datagram.len(), datagram.len(), Origin::Repeat)
            }
            None => match socket.receive(&mut self.buffer) {
                None => return false,
                Some(Received::Datagrams { from, len, segment }) => {
                    (from, len, segment, Origin::Peer)
                }
                Some(Received::Unreachable { to, len }) => (to, len, len, Origin::Bounce),
            },
        };
        let bytes = 0..len.min(self.buffer.len());
        self.unread = Unread { from, bytes, segment: segment.max(1), origin };
        true
    }

    pub(super) fn take(&mut self, capture: Option<&Capture>) -> Option<Arrival<'_>> {
        let Unread { from, ref mut bytes, segment, origin } = self.unread;
        self.taken = bytes.start..bytes.end.min(bytes.start + segment);
        bytes.start = self.taken.end;
        let datagram = &mut self.buffer[self.taken.clone()];
        // If an emulated NIC sent them in one call, this is the ID.
        let mut envelope =
            Envelope { from, to: self.address, id: (self.taken.start / segment) as u16 };
        let Parsed { mut header, reth, ack_request, payload } = match origin {
            Origin::Bounce => refusal_of(datagram)?,
            Origin::Repeat => roce::parse(datagram)?,
            Origin::Peer => {
                let checked = envelope.check(datagram);
                envelope = checked.unwrap_or(envelope);
                capture.into_iter().for_each(|capture| capture.record(envelope, datagram));
                checked.and(roce::parse(datagram))?
            }
        };
        let headers = (header.opcode == Opcode::Datagram).then(|| envelope.headers(datagram.len()));
        let (copies, mut payload) = (&mut *self.copies, &mut datagram[payload]);
        if payload.len() > MAX_MTU {
            return None;
        }
        if let Some(headers) = headers {
            // The IPv4 header takes the second half of the routing header's place.
            let routed = &mut copies.routed[..ROUTING_HEADER + payload.len()];
            routed[20..ROUTING_HEADER].copy_from_slice(&headers[..20]);
            routed[ROUTING_HEADER..].copy_from_slice(payload);
            (header.opcode, payload) = (Opcode::RoutedDatagram, routed);
        }
        let head = &payload[..payload.len().min(Headers::MAX)];
        copies.head[..head.len()].copy_from_slice(head);
        copies.reth.copy_from_slice(reth.as_bytes());
        let [payload, head, reth] = [payload, &mut copies.head, &mut copies.reth].map(Span::from);
        let packet = Packet { source_lid: 0, header, payload, head, reth };
        Some(Arrival { from, packet, ack_request, is_port_closed: origin == Origin::Bounce })
    }
}

/// A closed port says of a request what an emulated NIC without its queue pair would.
fn refusal_of(datagram: &[u8]) -> Option<Parsed> {
    let request = roce::parse_bth(datagram).filter(|header| header.opcode.is_request())?;
    let header = Aeth::refusal_of(request);
    Some(Parsed { header, reth: Reth::default(), ack_request: false, payload: 0..0 })
}
