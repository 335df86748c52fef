//! The NIC's port: its address, and its links to other emulated NICs, made when first needed.

use std::collections::{HashMap, VecDeque};
use std::io;

use tagwire_hal::{Pages, Span, remedy};

use crate::link::{Ended, LinkId, LinkRx, Links};
use crate::shared_memory::{Channel, Consumer, LINK_BYTES, Producer};
use crate::subnet::{Subnet, SubnetEvent};

/// The top half of an emulated subnet's GID prefix, from the range for local use.
const EMULATED: [u8; 4] = *b"\xfdemu";
const LOOPBACK: usize = usize::MAX;

/// Whether a port with this GID belongs to an emulated NIC.
pub fn is_emulated_subnet(gid: &[u8; 16]) -> bool {
    gid.starts_with(&EMULATED)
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

/// The links of one NIC.
pub(crate) struct Port {
    subnet: Box<dyn Subnet>,
    incoming: Vec<Consumer>,
    /// By [`LinkId`].
    outgoing: Vec<Option<Producer>>,
    routes: HashMap<u16, LinkId>,
    /// Set when this NIC has work that no other would wake it for.
    needs_attention: bool,
    ended: VecDeque<Ended>,
    state: LinkState,
}

impl Port {
    pub(crate) fn new(subnet: Box<dyn Subnet>) -> Self {
        let (incoming, outgoing, routes, needs_attention, ended) = Default::default();
        Self { subnet, incoming, outgoing, routes, needs_attention, ended, state: LinkState::Up }
    }

    pub(crate) fn lid(&self) -> u16 {
        self.subnet.lid()
    }

    /// Takes another LID. The links of the old one must have ended.
    pub(crate) fn renumber(&mut self) -> io::Result<()> {
        self.subnet.renumber()
    }

    pub(crate) fn state(&self) -> LinkState {
        self.state
    }

    /// Severing the port ends every link.
    pub(crate) fn set_state(&mut self, state: LinkState) {
        self.state = state;
        self.outgoing.iter_mut().flatten().for_each(|link| link.set_up(state == LinkState::Up));
        if state == LinkState::Severed {
            self.outgoing_ids().for_each(|link| self.close(link));
            (0..self.incoming.len()).rev().for_each(|index| self.close_incoming(index));
        }
    }

    #[inline]
    pub(crate) fn incoming(&self) -> &[impl LinkRx + use<>] {
        &self.incoming
    }

    #[inline]
    pub(crate) fn incoming_mut(&mut self, index: usize) -> &mut (impl LinkRx + use<>) {
        &mut self.incoming[index]
    }

    /// Ends an incoming link. The last one takes its index.
    pub(crate) fn close_incoming(&mut self, index: usize) {
        let link = self.incoming.swap_remove(index);
        self.ended.push_back(Ended::Incoming(link.lid()));
        if !link.is_closed() {
            self.subnet.close(link.channel().id());
        }
    }

    /// The name of every outgoing link, and of some that have ended.
    #[inline]
    pub(crate) fn outgoing_ids(&self) -> impl Iterator<Item = LinkId> + use<> {
        (0..self.outgoing.len() as u32).map(LinkId)
    }

    /// Whether a free-running NIC should look for a link's acknowledgements now.
    #[inline]
    pub(crate) fn needs_acks(&mut self, link: LinkId) -> bool {
        self.tx(link).is_some_and(Producer::needs_acks)
    }

    /// The links with packets that have not been acknowledged.
    pub(crate) fn busy_links(&self) -> impl Iterator<Item = LinkId> {
        self.producers().filter(|(_, link)| link.packets_in_flight() > 0).map(|(id, _)| id)
    }

    fn producers(&self) -> impl Iterator<Item = (LinkId, &Producer)> {
        self.outgoing_ids().zip(&self.outgoing).filter_map(|(id, link)| Some((id, link.as_ref()?)))
    }

    /// The memory of each link, and whether that is an outgoing one.
    pub(crate) fn memories(&self) -> impl Iterator<Item = (bool, Span<'_>)> {
        let outgoing = self.producers().map(|(_, link)| (true, link.channel().span()));
        outgoing.chain(self.incoming.iter().map(|link| (false, link.channel().span())))
    }

    /// Takes in new links. Gives the outgoing ones whose other end has gone, for the caller to
    /// close once it has their last acknowledgements.
    pub(crate) fn poll_subnet(&mut self) -> Vec<LinkId> {
        let mut dead = Vec::new();
        for event in self.subnet.events() {
            self.needs_attention = true;
            match event {
                SubnetEvent::Opened(channel, lid) => {
                    self.incoming.push(Consumer::new(channel, lid))
                }
                SubnetEvent::Closed(id) => {
                    let mut open = self.incoming.iter_mut().filter(|link| !link.is_closed());
                    if let Some(link) = open.find(|link| link.channel().id() == id) {
                        link.set_closed();
                    }
                    let outgoing = self.producers().find(|(_, link)| link.channel().id() == id);
                    match outgoing.map(|(link, _)| link) {
                        Some(link) => dead.push(link),
                        None => self.subnet.close(id),
                    }
                }
            }
        }
        let drained = self.incoming.extract_if(.., |link| link.is_closed() && !link.has_packet());
        self.ended.extend(drained.map(|link| Ended::Incoming(link.lid())));
        dead
    }

    /// Whether, since the port went to sleep, it has got work that no other NIC would wake it for.
    pub(crate) fn needs_attention(&self) -> bool {
        let is_looped = |link: &Consumer| link.channel().id() == LOOPBACK && link.has_packet();
        self.needs_attention || self.incoming.iter().any(is_looped)
    }

    /// Asks the other ends to wake us, or not. Says whether any link was told something new.
    pub(crate) fn set_asleep(&mut self, asleep: bool) -> bool {
        self.needs_attention = false;
        let incoming = self.incoming.iter().map(|link| link.set_asleep(asleep));
        let outgoing = self.producers().map(|(_, link)| link.set_asleep(asleep));
        incoming.chain(outgoing).fold(false, |any, changed| any | changed)
    }

    fn connect(&mut self, lid: u16) -> io::Result<Channel> {
        if lid != self.lid() {
            return self.subnet.connect(lid);
        }
        let channel = Channel::new(LOOPBACK, Pages::zeroed(LINK_BYTES)?, None);
        self.incoming.push(Consumer::new(channel.clone(), lid));
        Ok(channel)
    }
}

impl Links for Port {
    type Tx = Producer;

    fn gid(&self) -> [u8; 16] {
        let prefix =
            u128::from(u32::from_be_bytes(EMULATED)) << 32 | u128::from(self.subnet.identity());
        // A locally administered GUID.
        (prefix << 64 | 0x02 << 56 | u128::from(self.lid())).to_be_bytes()
    }

    fn route(&mut self, lid: u16) -> Option<LinkId> {
        if let Some(&link) = self.routes.get(&lid) {
            return Some(link);
        }
        if self.state == LinkState::Severed {
            return None;
        }
        let channel = self.connect(lid).inspect_err(|error| match error.kind() {
            io::ErrorKind::ConnectionRefused => tagwire_hal::debug!("nobody has LID {lid}"),
            _ => tagwire_hal::warn!("could not open a link to LID {lid}: {error}{}", remedy(error)),
        });
        let mut producer = Producer::new(channel.ok()?, lid, self.subnet.sends_mtu_packets());
        producer.set_up(self.state == LinkState::Up);
        let index = self.outgoing.iter().position(Option::is_none).unwrap_or_else(|| {
            self.outgoing.push(None);
            self.outgoing.len() - 1
        });
        self.outgoing[index] = Some(producer);
        self.routes.insert(lid, LinkId(index as u32));
        self.needs_attention = true;
        Some(LinkId(index as u32))
    }

    #[inline]
    fn tx(&mut self, link: LinkId) -> Option<&mut Producer> {
        self.outgoing.get_mut(link.0 as usize)?.as_mut()
    }

    fn request_ack(&mut self, link: LinkId) {
        self.tx(link).into_iter().for_each(Producer::request_ack);
        self.needs_attention = true;
    }

    fn close(&mut self, link: LinkId) {
        if let Some(producer) = self.outgoing.get_mut(link.0 as usize).and_then(Option::take) {
            self.subnet.close(producer.channel().id());
            self.routes.remove(&producer.lid());
            self.ended.push_back(Ended::Outgoing(producer.lid()));
        }
    }

    fn take_ended(&mut self) -> Option<Ended> {
        self.ended.pop_front()
    }
}
