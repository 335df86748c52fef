//! The link to NICs on any host: RoCEv2, from one UDP socket.
//!
//! It keeps nothing about any peer, and all its buffers have a fixed size.

mod inbox;
mod interface;
mod kernel;
mod stepped;

use std::net::{IpAddr, SocketAddrV4};
use std::time::Duration;

use tagwire_hal::Span;

use self::inbox::Inbox;
pub(crate) use self::interface::HostInterface;
pub(crate) use self::kernel::{KernelSocket, Readiness};
pub use self::stepped::Conditions;
pub(crate) use self::stepped::{SteppedNetwork, SteppedSocket};
use crate::capture::Capture;
use crate::clock::Clock;
use crate::ethernet::Interface;
use crate::link::{Arrival, Network, Outgoing, Station};
use crate::roce::{self, Envelope};

/// The most that one call on a socket carries.
const MAX_BATCH: usize = u16::MAX as usize - roce::IP_AND_UDP;
/// More than this on its way adds nothing on a local network, and a loss wastes all of it.
const MAX_WINDOW_BYTES: usize = 256 << 10;
/// What the kernel charges a socket's buffer for a datagram, besides up to twice its bytes.
const BOOKKEEPING: usize = 512;

/// A UDP socket, or what a simulation has in its place.
pub(crate) trait Socket: Send {
    fn address(&self) -> SocketAddrV4;

    /// The size of its receive buffer.
    fn capacity(&self) -> usize;

    /// How many datagrams one [`Socket::send`] may have. Their IPv4 IDs count from 0.
    fn max_segments(&self) -> usize;

    /// See [`Network::is_watched`].
    fn is_watched(&self) -> bool;

    /// Sends `bytes` as datagrams of `segment` bytes, and a last one of the rest. Any may be lost.
    fn send(&mut self, to: SocketAddrV4, bytes: &[u8], segment: usize);

    fn receive(&mut self, buffer: &mut [u8]) -> Option<Received>;
}

/// What a socket has put in a buffer.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Received {
    /// Datagrams in a row, cut as for [`Socket::send`].
    Datagrams { from: SocketAddrV4, len: usize, segment: usize },
    /// The start of a datagram of ours, for which no socket was open at `to`.
    Unreachable { to: SocketAddrV4, len: usize },
}

/// Datagrams that are to leave in one call.
#[derive(Clone, Copy, Debug)]
struct Batch {
    to: SocketAddrV4,
    segment: usize,
    count: usize,
    len: usize,
}

/// One port's end of a network.
pub(crate) struct UdpLink {
    socket: Box<dyn Socket>,
    address: SocketAddrV4,
    inbox: Inbox,
    outbox: Box<[u8]>,
    batch: Option<Batch>,
    capture: Option<Capture>,
    max_silence: Duration,
    is_severed: bool,
    is_down: bool,
}

impl UdpLink {
    pub(crate) fn new(
        socket: Box<dyn Socket>,
        clock: Clock,
        max_silence: Duration,
        capture: Option<Capture>,
    ) -> Self {
        let address = socket.address();
        Self {
            socket,
            address,
            inbox: Inbox::new(address, clock),
            outbox: vec![0; MAX_BATCH].into(),
            batch: None,
            capture,
            max_silence,
            is_severed: false,
            is_down: false,
        }
    }

    /// While it is down, what it sends is lost.
    pub(crate) fn set_state(&mut self, is_down: bool, is_severed: bool) {
        (self.is_down, self.is_severed) = (is_down, is_severed);
    }

    /// Reads the socket if nothing is left of the last read. Says whether a datagram waits.
    pub(crate) fn poll(&mut self) -> bool {
        self.inbox.has_datagram() || self.inbox.refill(&mut *self.socket)
    }

    /// Whether a datagram waits, without asking the socket.
    pub(crate) fn has_datagram(&self) -> bool {
        self.inbox.has_datagram()
    }

    /// Moves past the datagram that waits, and gives its packet if that is sound.
    pub(crate) fn take(&mut self) -> Option<Arrival<'_>> {
        self.inbox.take(self.capture.as_ref())
    }

    /// See [`Inbox::repeat`].
    pub(crate) fn repeat(&mut self, due: Duration) {
        self.inbox.repeat(due);
    }

    /// Whether the datagram that waits is straight from a peer.
    pub(crate) fn is_fresh(&self) -> bool {
        self.inbox.is_fresh()
    }

    /// The batch that a datagram of `len` bytes for `to` can join, after sending one that it cannot.
    fn make_room(&mut self, to: SocketAddrV4, len: usize) -> Batch {
        let has_room = |batch: &Batch| {
            let is_open = batch.len == batch.count * batch.segment && len <= batch.segment;
            let fits = batch.len + len <= MAX_BATCH && batch.count < self.socket.max_segments();
            batch.to == to && is_open && fits
        };
        self.batch.filter(has_room).unwrap_or_else(|| {
            self.flush();
            Batch { to, segment: len, count: 0, len: 0 }
        })
    }
}

impl Network for UdpLink {
    /// The peer's buffer is taken to be like ours, and a window to be at most half of it.
    fn max_window(&self, mtu: usize) -> u32 {
        (self.socket.capacity() / 2 / (2 * mtu + BOOKKEEPING)).min(MAX_WINDOW_BYTES / mtu) as u32
    }

    fn station(&self, destination: Interface) -> Option<Station> {
        let (IpAddr::V4(ip), port) = (destination.ip, destination.udp_port()) else { return None };
        let socket = SocketAddrV4::new(ip, port.unwrap_or(roce::PORT));
        Some(Station { socket, patience: port.map(|_| self.max_silence) })
    }

    fn is_severed(&self) -> bool {
        self.is_severed
    }

    fn is_watched(&self) -> bool {
        self.socket.is_watched()
    }

    fn send<E>(
        &mut self,
        to: SocketAddrV4,
        packet: Outgoing,
        fill: impl FnOnce(Span<'_>) -> Result<(), E>,
    ) -> Result<(), E> {
        let len = roce::encoded_len(&packet);
        let batch = self.make_room(to, len);
        let datagram = &mut self.outbox[batch.len..][..len];
        fill(roce::encode(&packet, datagram).into())?;
        let envelope = Envelope { from: self.address, to, id: batch.count as u16 };
        envelope.seal(datagram);
        if let Some(capture) = &self.capture {
            capture.record(envelope, datagram);
        }
        self.batch = Some(Batch { count: batch.count + 1, len: batch.len + len, ..batch });
        Ok(())
    }

    fn flush(&mut self) {
        if let Some(Batch { to, segment, len, .. }) = self.batch.take().filter(|_| !self.is_down) {
            self.socket.send(to, &self.outbox[..len], segment);
        }
    }
}
