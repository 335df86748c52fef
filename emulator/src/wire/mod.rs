//! The NIC's port: links to other emulated NICs, made when first needed.

mod link;
mod packet;
mod private;
mod sockets;

use std::collections::HashMap;
use std::io;

use link::{Channel, LINK_BYTES};
pub(crate) use link::{Consumer, Garbled, MAX_PAYLOAD, Producer, Room};
pub(crate) use packet::{Header, Kind, Packet, Target, Verdict};
pub(crate) use private::{PrivateSubnet, Switch};
use slab::Slab;
pub(crate) use sockets::SocketSubnet;
use tagwire_hal::{Pages, Span, Window, remedy};

/// The top half of an emulated subnet's GID prefix, from the range for local use.
const EMULATED: [u8; 4] = *b"\xfdemu";
const LOOPBACK: usize = usize::MAX;

/// Whether a port with this GID belongs to an emulated NIC.
pub fn is_emulated_subnet(gid: &[u8; 16]) -> bool {
    gid.starts_with(&EMULATED)
}

/// How NICs find each other. Packets do not pass through here.
pub(crate) trait Subnet: Send {
    fn lid(&self) -> u16;
    /// Takes another LID, and gives up the old one.
    fn renumber(&mut self) -> io::Result<()>;
    /// Equal for NICs that can reach each other.
    fn identity(&self) -> u32;
    /// Opens a link from this NIC to another.
    fn connect(&mut self, lid: u16) -> io::Result<Channel>;
    fn news(&mut self) -> Vec<News>;
    /// Ends a link, in either direction.
    fn close(&mut self, id: usize);
}

#[derive(Debug)]
pub(crate) enum News {
    /// The NIC with this LID has opened a link to us.
    Opened(Channel, u16),
    /// The other end of the link with this id has gone.
    Closed(usize),
}

/// Whether a port can send.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum LinkState {
    Up,
    /// Its packets wait.
    Down,
    /// It reaches nobody.
    Severed,
}

/// The links of one NIC, with a note `N` for each packet in flight.
pub(crate) struct Port<N> {
    subnet: Box<dyn Subnet>,
    pub(crate) incoming: Vec<Consumer>,
    pub(crate) outgoing: Slab<Producer<N>>,
    /// No outgoing link has a key this large.
    pub(crate) outgoing_bound: usize,
    routes: HashMap<u16, usize>,
    /// Set when this NIC has work that no other would wake it for.
    pub(crate) needs_attention: bool,
    /// The NICs whose links to us have ended, until the queue pairs have been told.
    pub(crate) silenced: Vec<u16>,
    state: LinkState,
}

impl<N: Copy> Port<N> {
    pub(crate) fn new(subnet: Box<dyn Subnet>) -> Self {
        let (incoming, outgoing, routes, silenced) = Default::default();
        Self {
            subnet,
            incoming,
            outgoing,
            outgoing_bound: 0,
            routes,
            needs_attention: false,
            silenced,
            state: LinkState::Up,
        }
    }

    pub(crate) fn state(&self) -> LinkState {
        self.state
    }

    pub(crate) fn set_state(&mut self, state: LinkState) {
        self.state = state;
        self.outgoing.iter_mut().for_each(|(_, link)| link.set_up(state == LinkState::Up));
    }

    pub(crate) fn lid(&self) -> u16 {
        self.subnet.lid()
    }

    /// Takes another LID. The links of the old one must have ended.
    pub(crate) fn renumber(&mut self) -> io::Result<()> {
        self.subnet.renumber()
    }

    pub(crate) fn gid(&self) -> [u8; 16] {
        let prefix =
            u128::from(u32::from_be_bytes(EMULATED)) << 32 | u128::from(self.subnet.identity());
        // A locally administered GUID.
        (prefix << 64 | 0x02 << 56 | u128::from(self.lid())).to_be_bytes()
    }

    /// The outgoing link to `lid`, if anybody has that LID.
    pub(crate) fn route(&mut self, lid: u16) -> Option<usize> {
        if let Some(&link) = self.routes.get(&lid) {
            return Some(link);
        }
        if self.state == LinkState::Severed {
            return None;
        }
        let channel = if lid == self.lid() { self.loop_back() } else { self.subnet.connect(lid) };
        let channel = channel.inspect_err(|error| match error.kind() {
            io::ErrorKind::ConnectionRefused => log::debug!("nobody has LID {lid}"),
            _ => log::warn!("could not open a link to LID {lid}: {error}{}", remedy(error)),
        });
        let link = self.outgoing.insert(Producer::new(channel.ok()?));
        self.outgoing[link].set_up(self.state == LinkState::Up);
        self.outgoing_bound = self.outgoing_bound.max(link + 1);
        self.routes.insert(lid, link);
        self.needs_attention = true;
        Some(link)
    }

    fn loop_back(&mut self) -> io::Result<Channel> {
        let channel =
            Channel { id: LOOPBACK, pages: Window::new(Pages::zeroed(LINK_BYTES)?), socket: None };
        self.incoming.push(Consumer::new(channel.clone(), self.lid()));
        Ok(channel)
    }

    /// Has the verdicts on all that is in flight on `link` looked for, though none was urgent.
    #[cold]
    pub(crate) fn await_verdicts(&mut self, link: Option<usize>) {
        if let Some(producer) = link.and_then(|link| self.outgoing.get_mut(link)) {
            producer.hasten();
            self.needs_attention = true;
        }
    }

    /// The memory of each link, and whether that is an outgoing one.
    pub(crate) fn memories(&self) -> impl Iterator<Item = (bool, Span<'_>)> {
        let outgoing = self.outgoing.iter().map(|(_, link)| (true, link.channel.span()));
        outgoing.chain(self.incoming.iter().map(|link| (false, link.channel.span())))
    }

    pub(crate) fn has_looped_packet(&self) -> bool {
        self.incoming.iter().any(|link| link.channel.id == LOOPBACK && link.has_packet())
    }

    /// Takes in new links, and gives the outgoing ones whose other end has gone.
    pub(crate) fn read_news(&mut self) -> Vec<usize> {
        let mut dead = Vec::new();
        for item in self.subnet.news() {
            self.needs_attention = true;
            match item {
                News::Opened(channel, lid) => self.incoming.push(Consumer::new(channel, lid)),
                News::Closed(id) => {
                    let mut open = self.incoming.iter_mut().filter(|link| !link.closed);
                    if let Some(link) = open.find(|link| link.channel.id == id) {
                        link.closed = true;
                    }
                    match self.outgoing.iter().find(|(_, link)| link.channel.id == id) {
                        Some((link, _)) => dead.push(link),
                        None => self.subnet.close(id),
                    }
                }
            }
        }
        let ended = self.incoming.extract_if(.., |link| link.closed && !link.has_packet());
        self.silenced.extend(ended.map(|link| link.from_lid));
        dead
    }

    pub(crate) fn drop_incoming(&mut self, index: usize) {
        let link = self.incoming.swap_remove(index);
        self.silenced.push(link.from_lid);
        if !link.closed {
            self.subnet.close(link.channel.id);
        }
    }

    /// Where an outgoing link leads.
    pub(crate) fn lid_behind(&self, link: usize) -> Option<u16> {
        self.routes.iter().find(|route| *route.1 == link).map(|route| *route.0)
    }

    pub(crate) fn drop_outgoing(&mut self, link: usize) {
        if let Some(producer) = self.outgoing.try_remove(link) {
            self.subnet.close(producer.channel.id);
        }
        self.routes.retain(|_, other| *other != link);
    }

    /// Asks the other ends to wake us, or not. Says whether any link was told something new.
    pub(crate) fn set_asleep(&self, asleep: bool) -> bool {
        let incoming = self.incoming.iter().map(|link| link.set_asleep(asleep));
        let outgoing = self.outgoing.iter().map(|(_, link)| link.set_asleep(asleep));
        incoming.chain(outgoing).fold(false, |any, changed| any | changed)
    }
}
