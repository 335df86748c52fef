//! The NIC's port: its address, and its links to other emulated NICs, made when first needed.
//!
//! A poll looks only at links that have carried a packet lately. The others are *parked*. No link
//! has a descriptor whose closing would tell of a death, so the port asks after the other ends: soon
//! if a packet waits, and otherwise in a slow sweep.

mod rx_links;
mod sweep;
#[cfg(test)]
mod tests;
mod tx_links;

use std::collections::VecDeque;
use std::io;
use std::time::Duration;

use tagwire_hal::{Pages, Process, Span, remedy};

use self::rx_links::RxLinks;
use self::tx_links::{Finding, TxLinks};
use crate::clock::Clock;
use crate::link::{Ended, LinkId, LinkRx, Links};
use crate::shared_memory::{Channel, Closing, Consumer, LINK_BYTES, Producer};
use crate::subnet::{Subnet, SubnetEvent};
use crate::udp::UdpLink;

/// The top half of an emulated subnet's GID prefix, from the range for local use.
const EMULATED: [u8; 4] = *b"\xfdemu";
/// The least time between two rounds of [`Port::tend`]. A link is parked after two quiet ones.
const ROUND: Duration = Duration::from_millis(1);
/// With no more links than this in a direction, none is parked: looking costs less than the bell.
const FEW: usize = 4;
/// Beyond this many in a direction, even a busy link is parked as soon as it is empty.
const MANY: usize = 12;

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
    incoming: RxLinks,
    outgoing: TxLinks,
    network: Option<Box<UdpLink>>,
    /// Set when this NIC has work that no other would wake it for.
    needs_attention: bool,
    ended: VecDeque<Ended>,
    state: LinkState,
    clock: Clock,
    next_round: Duration,
    /// Whether the last link that it tried to open has had to wait.
    is_short: bool,
    process: Process,
}

impl Port {
    pub(crate) fn new(subnet: Box<dyn Subnet>, clock: Clock) -> Self {
        Self {
            incoming: RxLinks::new(subnet.bell()),
            outgoing: TxLinks::default(),
            network: None,
            subnet,
            needs_attention: false,
            ended: VecDeque::new(),
            state: LinkState::Up,
            clock,
            next_round: Duration::ZERO,
            is_short: false,
            process: Process::current(),
        }
    }

    pub(crate) fn attach(&mut self, network: UdpLink) {
        self.network = Some(Box::new(network));
    }

    #[inline]
    pub(crate) fn has_network(&self) -> bool {
        self.network.is_some()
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
        self.outgoing.set_up(state == LinkState::Up);
        if let Some(network) = &mut self.network {
            network.set_state(state == LinkState::Down, state == LinkState::Severed);
        }
        if state == LinkState::Severed {
            self.close_all(Closing::Broken);
        }
    }

    fn close_all(&mut self, how: Closing) {
        for link in self.outgoing.ids() {
            self.close_outgoing(link, how);
        }
        self.incoming.unpark_all();
        (0..self.incoming().len()).rev().for_each(|index| self.close_incoming(index));
    }

    /// Makes the parked links that have a packet part of [`Port::incoming`]. Says whether any has.
    #[inline]
    pub(crate) fn answer_bell(&mut self) -> bool {
        self.incoming.answer_bell()
    }

    /// The incoming links that are not parked.
    #[inline]
    pub(crate) fn incoming(&self) -> &[impl LinkRx + use<>] {
        self.incoming.polled()
    }

    #[inline]
    pub(crate) fn incoming_mut(&mut self, index: usize) -> &mut (impl LinkRx + use<>) {
        &mut self.incoming.polled_mut()[index]
    }

    /// Ends an incoming link. The last one takes its index.
    pub(crate) fn close_incoming(&mut self, index: usize) {
        let link = self.incoming.remove(index);
        self.ended.push_back(Ended::Incoming(link.lid()));
        link.close(Some(self.lid()));
    }

    fn close_outgoing(&mut self, link: LinkId, how: Closing) {
        let Some(producer) = self.outgoing.remove(link) else { return };
        self.subnet.withdraw(producer.lid());
        if how == Closing::Broken {
            self.ended.push_back(Ended::Outgoing(producer.lid()));
        }
        producer.close(how, self.lid());
    }

    /// The outgoing links that are not parked.
    #[inline]
    pub(crate) fn outgoing(&self) -> &[LinkId] {
        self.outgoing.polled()
    }

    /// Keeps [`Port::outgoing`] short, however many links are in use.
    #[inline]
    pub(crate) fn thin_out(&mut self) {
        if self.outgoing().len() > MANY {
            self.outgoing.thin_out();
        }
    }

    /// Whether a free-running NIC should look for a link's acknowledgements now.
    #[inline]
    pub(crate) fn needs_acks(&mut self, link: LinkId) -> bool {
        self.outgoing.polled_mut(link).is_some_and(Producer::needs_acks)
    }

    /// The links with packets whose acknowledgements somebody may want.
    pub(crate) fn busy_links(&self) -> impl Iterator<Item = LinkId> {
        let is_busy =
            |&link: &_| self.outgoing.get(link).is_some_and(|it| it.packets_in_flight() > 0);
        self.outgoing().iter().copied().filter(is_busy)
    }

    /// The memory of each link, and whether that is an outgoing one.
    pub(crate) fn memories(&self) -> impl Iterator<Item = (bool, Span<'_>)> {
        let outgoing = self.outgoing.all().map(|link| (true, link.channel().span()));
        outgoing.chain(self.incoming.all().map(|link| (false, link.channel().span())))
    }

    /// Takes in new links. Gives the outgoing ones whose other end has gone, for the caller to
    /// close once it has their last acknowledgements.
    pub(crate) fn poll_subnet(&mut self) -> Vec<LinkId> {
        let (events, mut dead) = (self.subnet.events(), Vec::new());
        if events.is_empty() {
            return dead;
        }
        for event in events {
            let is_dead = |link: &Producer| link.is_closed() || link.channel().has_lost_other_end();
            match event {
                SubnetEvent::Opened(lid, channel) => {
                    self.incoming.insert(channel, lid);
                    // Our link to that LID may lead to its last owner.
                    dead.extend(self.outgoing.find_if(lid, is_dead));
                }
                SubnetEvent::Answered(lid, bell) => self.outgoing.take_answer(lid, bell),
                SubnetEvent::Refused(lid) => dead.extend(self.outgoing.find(lid)),
                SubnetEvent::Closed(lid) => dead.extend(self.outgoing.find_if(lid, is_dead)),
            }
        }
        self.needs_attention = true;
        self.answer_bell();
        self.incoming.remove_ended(&mut self.ended);
        dead.sort_unstable_by_key(|link| link.0);
        dead.dedup();
        dead
    }

    /// Whether it is time for [`Port::tend`].
    #[inline]
    pub(crate) fn needs_tending(&self) -> bool {
        self.clock.now() >= self.next_round
    }

    /// Parks the links that are quiet, and lets go of those that nothing needs. `is_used` says
    /// whether a queue pair is connected to a LID. It gives what [`Port::poll_subnet`] does.
    pub(crate) fn tend(&mut self, is_used: impl Fn(u16) -> bool) -> Vec<LinkId> {
        let (now, mut dead) = (self.clock.now(), Vec::new());
        self.next_round = now + ROUND;
        self.incoming.tend(now, &mut self.ended);
        for (link, finding) in self.outgoing.tend(now, is_used) {
            match finding {
                Finding::Dead => dead.push(link),
                Finding::Unneeded => self.close_outgoing(link, Closing::Released),
                Finding::Unopened(lid) => match self.open(lid) {
                    Some((producer, true)) => self.outgoing.replace(link, producer),
                    Some((_, false)) => {}
                    None => dead.push(link),
                },
            }
        }
        dead
    }

    /// Whether, since the port went to sleep, it has got work that no other NIC would wake it for.
    pub(crate) fn needs_attention(&self) -> bool {
        let is_looped = |link: &Consumer| link.channel().is_loopback() && link.has_packet();
        self.needs_attention
            || self.outgoing.has_grown()
            || self.incoming.polled().iter().any(is_looped)
    }

    /// Asks the other ends to wake us, or not. Says whether any link was told something new.
    pub(crate) fn set_asleep(&mut self, asleep: bool) -> bool {
        self.needs_attention = false;
        self.incoming.set_asleep(asleep) | self.outgoing.set_asleep(asleep)
    }

    fn connect(&mut self, lid: u16) -> io::Result<Channel> {
        if lid != self.lid() {
            return self.subnet.connect(lid);
        }
        let channel = Channel::new(Pages::zeroed(LINK_BYTES)?, None);
        self.incoming.insert(channel.clone(), lid);
        Ok(channel)
    }

    /// A link to `lid`, unless nobody has that, and whether it is open. If the host is short of
    /// something, the link is a stand-in that has no room, so that queue pairs wait.
    fn open(&mut self, lid: u16) -> Option<(Producer, bool)> {
        use io::ErrorKind::{BrokenPipe, ConnectionRefused, ConnectionReset, PermissionDenied};
        let (channel, is_open) = match self.connect(lid) {
            Ok(channel) => (channel, true),
            Err(it) if matches!(it.kind(), ConnectionRefused | ConnectionReset | BrokenPipe) => {
                tagwire_hal::debug!("nobody has LID {lid}");
                return None;
            }
            Err(error) if error.kind() == PermissionDenied => {
                tagwire_hal::warn!("could not open a link to LID {lid}: {error}");
                return None;
            }
            Err(error) => {
                if !self.is_short {
                    let remedy = remedy(&error);
                    tagwire_hal::warn!("the link to LID {lid} has to wait: {error}{remedy}");
                }
                self.is_short = true;
                (Channel::new(Pages::zeroed(LINK_BYTES).ok()?, None), false)
            }
        };
        self.is_short = !is_open;
        let mut producer = Producer::new(channel, lid, self.subnet.sends_mtu_packets());
        producer.set_up(is_open && self.state == LinkState::Up);
        Some((producer, is_open))
    }
}

impl Drop for Port {
    /// The other ends need not wait to find out by themselves.
    fn drop(&mut self) {
        // A forked child does not have the links' memory.
        if self.process.is_current() {
            self.close_all(Closing::Released);
        }
    }
}

impl Links for Port {
    type Tx = Producer;
    type Network = UdpLink;

    #[inline]
    fn network(&mut self) -> Option<&mut UdpLink> {
        self.network.as_deref_mut()
    }

    fn gid(&self) -> [u8; 16] {
        let prefix =
            u128::from(u32::from_be_bytes(EMULATED)) << 32 | u128::from(self.subnet.identity());
        // A locally administered GUID.
        (prefix << 64 | 0x02 << 56 | u128::from(self.lid())).to_be_bytes()
    }

    fn route(&mut self, lid: u16) -> Option<LinkId> {
        if let Some(link) = self.outgoing.find(lid) {
            return Some(link);
        }
        if self.state == LinkState::Severed {
            return None;
        }
        let (producer, is_open) = self.open(lid)?;
        Some(self.outgoing.insert(producer, is_open))
    }

    #[inline]
    fn tx(&mut self, link: LinkId) -> Option<&mut Producer> {
        self.outgoing.unparked(link)
    }

    fn request_ack(&mut self, link: LinkId) {
        self.tx(link).into_iter().for_each(Producer::request_ack);
        self.needs_attention = true;
    }

    fn close(&mut self, link: LinkId) {
        self.close_outgoing(link, Closing::Broken);
    }

    fn take_ended(&mut self) -> Option<Ended> {
        self.ended.pop_front()
    }
}
