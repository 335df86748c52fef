//! How a queue pair's packets leave: by a link, which loses none, or over a network.

use tagwire_hal::Span;
use tagwire_ring::counter::Psn;

use crate::link::{AckStatus, Aeth, LinkTx, Links, Network, Opcode, Outgoing, Station};
use crate::qp_context::{Path, QpContext};

/// Nothing limits a response once it is asked for, so a READ asks for this many packets at most.
const READ_SPAN: u32 = 64;
/// A packet in so many asks for an acknowledgement, so that the window moves on before it is full.
const ACK_INTERVAL: u32 = 32;

/// What the requester and the responder send through. They are generic over it, so what only a
/// network needs costs a link nothing.
pub(crate) trait Way {
    type Links: Links;

    /// If so, a READ takes a sequence number for each packet of its response, and not just one.
    const IS_NETWORK: bool;

    fn links(&mut self) -> &mut Self::Links;

    /// The payload of each packet of a message but the last, unless the peer cannot be reached.
    fn open(&mut self, qp: &QpContext, path: &mut Path) -> Option<u32>;

    /// How many sequence numbers the next packet of a request may take. With none it has to wait.
    /// A READ gives how many packets of its response it has asked for, and how many are left.
    fn allowance(&self, read: Option<(u32, u32)>) -> u32;

    /// Like [`LinkTx::send`], after [`Way::open`]. Gives nothing if the peer cannot be reached.
    fn send<E>(
        &mut self,
        path: &Path,
        packet: Outgoing,
        fill: impl FnOnce(Span<'_>) -> Result<(), E>,
    ) -> Option<Result<bool, E>>;
}

impl<L: Links> Way for L {
    type Links = L;
    const IS_NETWORK: bool = false;

    #[inline]
    fn links(&mut self) -> &mut L {
        self
    }

    #[inline]
    fn open(&mut self, qp: &QpContext, path: &mut Path) -> Option<u32> {
        path.open(qp, self)
    }

    #[inline]
    fn allowance(&self, _: Option<(u32, u32)>) -> u32 {
        1
    }

    #[inline(always)]
    fn send<E>(
        &mut self,
        path: &Path,
        packet: Outgoing,
        fill: impl FnOnce(Span<'_>) -> Result<(), E>,
    ) -> Option<Result<bool, E>> {
        Some(self.tx(path.link()?)?.send(packet, fill))
    }
}

/// What a requester may send over a network now.
#[derive(Clone, Copy, Debug)]
pub(crate) struct SendWindow {
    /// How many sequence numbers may be unacknowledged, and how many are.
    pub(crate) size: u32,
    pub(crate) used: u32,
    /// Whether the next packet is one that the peer has taken already.
    pub(crate) is_accepted: bool,
}

/// The way to a station, for one packet.
pub(crate) struct NetworkWay<'a, L> {
    links: &'a mut L,
    to: Station,
    window: SendWindow,
    /// The responder's count of finished requests.
    msn: u32,
}

impl<'a, L: Links> NetworkWay<'a, L> {
    pub(crate) fn new(links: &'a mut L, to: Station, window: SendWindow, msn: u32) -> Self {
        Self { links, to, window, msn }
    }

    fn needs_ack(&self, psn: Psn, is_last: bool, is_awaited: bool) -> bool {
        // Other NICs never answer unasked.
        is_last && (is_awaited || !self.to.is_emulated())
            || self.window.used + 1 >= self.window.size
            || psn.get().is_multiple_of(ACK_INTERVAL)
    }
}

impl<L: Links> Way for NetworkWay<'_, L> {
    type Links = L;
    const IS_NETWORK: bool = true;

    fn links(&mut self) -> &mut L {
        self.links
    }

    fn open(&mut self, qp: &QpContext, _: &mut Path) -> Option<u32> {
        self.links.network().filter(|it| !it.is_severed()).map(|_| qp.attributes.mtu as u32)
    }

    fn allowance(&self, read: Option<(u32, u32)>) -> u32 {
        let SendWindow { size, used, .. } = self.window;
        let room = size.saturating_sub(used);
        let Some((asked, left)) = read else { return room.min(1) };
        let span = left.min(READ_SPAN - asked % READ_SPAN);
        match self.to.is_emulated() {
            _ if room == 0 || room < span.min(size / 2) => 0,
            true => span.min(room),
            // Other NICs repeat a READ only within the bounds that it first had.
            false => span,
        }
    }

    fn send<E>(
        &mut self,
        _: &Path,
        mut packet: Outgoing,
        fill: impl FnOnce(Span<'_>) -> Result<(), E>,
    ) -> Option<Result<bool, E>> {
        let header = &mut packet.header;
        match header.opcode {
            Opcode::Send | Opcode::Write if self.window.is_accepted => return Some(Ok(true)),
            opcode if opcode.is_request() => {
                packet.ack_request =
                    self.needs_ack(header.psn(), header.is_last(), packet.ack_request);
            }
            _ => header.immediate = Aeth::new(AckStatus::Ack, self.msn).0,
        }
        Some(self.links.network()?.send(self.to.socket, packet, fill).map(|()| true))
    }
}
