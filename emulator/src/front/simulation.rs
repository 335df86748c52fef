//! NICs that a seed steps, on a virtual clock and a subnet of their own.

use std::io;
use std::net::Ipv4Addr;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use fastrand::Rng;
use tagwire_hal::Locked;
use tagwire_ring::ethernet::STANDARD_MTU;

use super::EmulatedDevice;
use super::runner::Runner;
use crate::clock::Clock;
use crate::config::{Config, Net};
use crate::nic::{Nic, Uplink};
use crate::subnet::{PrivateSubnet, Switch};
use crate::udp::{Conditions, SteppedNetwork, SteppedSocket};

const STEP_TIME: Duration = Duration::from_micros(1);
/// Time flies while nothing can happen, so that timeouts are cheap.
const IDLE_TIME: Duration = Duration::from_micros(100);
const STEPS_PER_PAUSE: usize = 8;

struct World {
    rng: Rng,
    /// For the NICs' hosts, so that what they draw leaves the interleaving as it is.
    hosts_rng: Rng,
    nics: Vec<Weak<Runner>>,
}

/// A world in which one seed decides every interleaving, so that a run on one
/// thread replays exactly.
///
/// A doorbell only leaves a note. Work is done a packet or a command at a time,
/// by [`Simulation::step`], and whenever a driver polls in vain or pauses.
#[derive(Clone)]
pub struct Simulation {
    world: Arc<Mutex<World>>,
    switch: Arc<Mutex<Switch>>,
    network: Arc<Mutex<SteppedNetwork>>,
    clock: Clock,
}

impl Simulation {
    /// An empty world.
    pub fn new(seed: u64) -> Self {
        let (clock, mut hosts_rng) = (Clock::Virtual(Arc::default()), Rng::with_seed(!seed));
        let network = Arc::new(Mutex::new(SteppedNetwork::new(clock.clone(), hosts_rng.fork())));
        let world = World { rng: Rng::with_seed(seed), hosts_rng, nics: Vec::new() };
        Self { world: Arc::new(Mutex::new(world)), switch: Arc::default(), network, clock }
    }

    /// The virtual time since it began.
    pub fn now(&self) -> Duration {
        self.clock.now()
    }

    /// A number for a host, which the seed decides.
    pub fn random(&self) -> u64 {
        self.world().hosts_rng.u64(..)
    }

    /// Adds a NIC. To the others, dropping it is its host's death.
    pub fn add_nic(&self, config: Config) -> io::Result<EmulatedDevice> {
        let uplink = config.net.as_ref().map(|net| self.open_uplink(net, &config)).transpose()?;
        let subnet = Box::new(PrivateSubnet::join(&self.switch)?);
        let nic = Nic::new(config, (subnet, uplink), self.clock.clone())?;
        let runner = Arc::new(Runner::new(nic, None)?);
        self.world().nics.push(Arc::downgrade(&runner));
        Ok(EmulatedDevice::around(runner, self.clock.clone(), Some(self.clone())))
    }

    fn open_uplink(&self, net: &Net, config: &Config) -> io::Result<Uplink> {
        let ip = net.interface.parse().map_err(io::Error::other)?;
        let socket = SteppedSocket::bind(&self.network, ip).ok_or(io::ErrorKind::AddrInUse)?;
        let mtu = config.ethernet.map_or(STANDARD_MTU, |ethernet| ethernet.max_mtu);
        let secrets = [(); 2].map(|()| self.world().rng.u32(..));
        Ok(Uplink { socket: Box::new(socket), mtu, secrets })
    }

    /// Sets what the network does to the packets that leave the host `sender` from now on.
    pub fn set_conditions(&self, sender: Ipv4Addr, conditions: Conditions) {
        Locked::new(&self.network).set_conditions(sender, conditions);
    }

    /// Has the network lose all packets between two hosts, or no longer.
    pub fn set_partitioned(&self, hosts: [Ipv4Addr; 2], is_partitioned: bool) {
        Locked::new(&self.network).set_cut(hosts, is_partitioned);
    }

    /// How long until a packet arrives or a NIC's timer ends, if either is to come.
    pub fn time_to_next_event(&self) -> Option<Duration> {
        let arrival = Locked::new(&self.network).time_to_next_arrival();
        let nics = Vec::from_iter(self.world().nics.iter().filter_map(Weak::upgrade));
        let timers = nics.iter().filter_map(|runner| runner.with(|nic| nic.time_to_next_timer()));
        timers.chain(arrival).min()
    }

    /// Whether a packet is on its way over the network.
    pub fn has_packets_in_flight(&self) -> bool {
        Locked::new(&self.network).time_to_next_arrival().is_some()
    }

    /// Lets `change` rewrite the datagrams that wait for NICs on the network. One that it
    /// changes gets a right ICRC again if `change` says so.
    #[doc(hidden)]
    pub fn tamper_with_network(&self, change: impl FnMut(&mut Vec<u8>) -> bool) {
        Locked::new(&self.network).tamper(change);
    }

    /// Has one NIC do one small thing, and says whether any had something to do.
    pub fn step(&self) -> bool {
        let World { rng, nics, .. } = &mut *self.world();
        let (mut progress, mut untried) = (false, nics.len());
        // It draws only as many as it needs to find one with work.
        while !progress && untried > 0 {
            nics.swap(rng.usize(..untried), untried - 1);
            untried -= 1;
            match nics[untried].upgrade() {
                Some(runner) => progress = runner.step(rng),
                None => drop(nics.swap_remove(untried)),
            }
        }
        self.clock.pause(if progress { STEP_TIME } else { IDLE_TIME });
        progress
    }

    /// Lets `time` pass, and the NICs take a few steps.
    pub fn pass(&self, time: Duration) {
        self.take_steps(STEPS_PER_PAUSE);
        self.clock.pause(time);
    }

    /// What an idle poll is worth: often little, so that hosts run ahead of NICs.
    pub(super) fn dawdle(&self) {
        let steps = self.world().rng.usize(..3);
        self.take_steps(steps);
    }

    fn take_steps(&self, most: usize) {
        (0..most).take_while(|_| self.step()).for_each(drop);
    }

    fn world(&self) -> Locked<'_, World> {
        Locked::new(&self.world)
    }
}
