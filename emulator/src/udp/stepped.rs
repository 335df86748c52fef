//! A network that exists only inside one simulation. It can delay, lose and partition, and fault
//! plans also make it repeat and reorder.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::{Ipv4Addr, SocketAddrV4};
use std::ops::RangeInclusive;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use fastrand::Rng;
use tagwire_hal::Locked;

use super::kernel::OTHER_PORTS;
use super::{Received, Socket};
use crate::clock::Clock;
use crate::roce::{self, Envelope};

/// The size of a socket's buffer on Linux, if nobody has raised the limit.
const CAPACITY: usize = 416 << 10;
/// As many datagrams with 1 KiB of payload as that holds. Any more are lost.
const MAX_WAITING: usize = 184;

/// What a simulated network does to the packets that one host sends to others.
#[derive(Clone, Debug)]
pub struct Conditions {
    /// How long each takes. Most are quick and a few slow, which is what shows races. None
    /// overtakes an earlier one to the same port.
    pub delay: RangeInclusive<Duration>,
    /// The chance that each is lost, from 0 to 1.
    pub loss: f64,
}

#[derive(Debug)]
struct InTransit {
    due: Duration,
    sender: SocketAddrV4,
    received: Received,
    bytes: Vec<u8>,
}

#[derive(Debug)]
pub(crate) struct SteppedNetwork {
    /// What is on its way to each open socket, in the order of arrival.
    sockets: BTreeMap<SocketAddrV4, VecDeque<InTransit>>,
    conditions: BTreeMap<Ipv4Addr, Conditions>,
    /// Nothing passes from the first host to the second.
    cuts: BTreeSet<(Ipv4Addr, Ipv4Addr)>,
    clock: Clock,
    rng: Rng,
}

impl SteppedNetwork {
    pub(crate) fn new(clock: Clock, rng: Rng) -> Self {
        let (sockets, conditions, cuts) = Default::default();
        Self { sockets, conditions, cuts, clock, rng }
    }

    pub(crate) fn set_conditions(&mut self, sender: Ipv4Addr, conditions: Conditions) {
        self.conditions.insert(sender, conditions);
    }

    pub(crate) fn set_cut(&mut self, [one, other]: [Ipv4Addr; 2], is_cut: bool) {
        for way in [(one, other), (other, one)] {
            _ = if is_cut { self.cuts.insert(way) } else { self.cuts.remove(&way) };
        }
    }

    /// How long until the next datagram arrives that has not yet.
    pub(crate) fn time_to_next_arrival(&self) -> Option<Duration> {
        let firsts = self.sockets.values().filter_map(VecDeque::front);
        firsts.filter_map(|first| first.due.checked_sub(self.clock.now())).min()
    }

    /// Lets `change` rewrite each datagram that waits, and say whether its ICRC is to be made right.
    pub(crate) fn tamper(&mut self, mut change: impl FnMut(&mut Vec<u8>) -> bool) {
        for (&to, waiting) in &mut self.sockets {
            for InTransit { received, bytes, .. } in waiting {
                let Received::Datagrams { from, len, segment } = received else { continue };
                if change(bytes) {
                    Envelope { from: *from, to, id: 0 }.seal(bytes);
                }
                (*len, *segment) = (bytes.len(), bytes.len());
            }
        }
    }

    /// How long a datagram takes, unless it is lost.
    fn draw_delay(&mut self, from: Ipv4Addr, to: Ipv4Addr) -> Option<Duration> {
        match self.conditions.get(&from).filter(|_| from != to) {
            _ if self.cuts.contains(&(from, to)) => None,
            None => Some(Duration::ZERO),
            Some(Conditions { delay, loss }) => (self.rng.f64() >= *loss).then(|| {
                let share = self.rng.f64() * self.rng.f64() * self.rng.f64();
                *delay.start() + delay.end().saturating_sub(*delay.start()).mul_f64(share)
            }),
        }
    }

    /// Delivers a datagram, or tells its sender that the port is closed.
    fn carry(&mut self, from: SocketAddrV4, to: SocketAddrV4, datagram: &[u8]) {
        let Some(delay) = self.draw_delay(*from.ip(), *to.ip()) else { return };
        let len = datagram.len();
        let (socket, sender, received) = match self.sockets.contains_key(&to) {
            true => (to, from, Received::Datagrams { from, len, segment: len }),
            false => (from, to, Received::Unreachable { to, len }),
        };
        if let Some(waiting) = self.sockets.get_mut(&socket).filter(|it| it.len() < MAX_WAITING) {
            let earlier = waiting.iter().rfind(|it| it.sender == sender).map(|it| it.due);
            let due = self.clock.now().saturating_add(delay).max(earlier.unwrap_or_default());
            let place = waiting.partition_point(|it| it.due <= due);
            waiting.insert(place, InTransit { due, sender, received, bytes: datagram.to_vec() });
        }
    }

    fn take(&mut self, socket: SocketAddrV4) -> Option<InTransit> {
        self.sockets.get_mut(&socket)?.pop_front_if(|first| first.due <= self.clock.now())
    }
}

pub(crate) struct SteppedSocket {
    address: SocketAddrV4,
    network: Arc<Mutex<SteppedNetwork>>,
}

impl SteppedSocket {
    /// Takes the first free port on `ip`.
    pub(crate) fn bind(network: &Arc<Mutex<SteppedNetwork>>, ip: Ipv4Addr) -> Option<Self> {
        let sockets = &mut Locked::new(network).sockets;
        let mut all =
            [roce::PORT].into_iter().chain(OTHER_PORTS).map(|port| SocketAddrV4::new(ip, port));
        let address = all.find(|address| !sockets.contains_key(address))?;
        sockets.insert(address, VecDeque::new());
        Some(Self { address, network: Arc::clone(network) })
    }
}

impl Socket for SteppedSocket {
    fn address(&self) -> SocketAddrV4 {
        self.address
    }

    fn capacity(&self) -> usize {
        CAPACITY
    }

    fn max_segments(&self) -> usize {
        1
    }

    fn is_watched(&self) -> bool {
        true
    }

    fn send(&mut self, to: SocketAddrV4, bytes: &[u8], _: usize) {
        Locked::new(&self.network).carry(self.address, to, bytes);
    }

    fn receive(&mut self, buffer: &mut [u8]) -> Option<Received> {
        let InTransit { received, bytes, .. } = Locked::new(&self.network).take(self.address)?;
        buffer.get_mut(..bytes.len())?.copy_from_slice(&bytes);
        Some(received)
    }
}

impl Drop for SteppedSocket {
    fn drop(&mut self) {
        Locked::new(&self.network).sockets.remove(&self.address);
    }
}
