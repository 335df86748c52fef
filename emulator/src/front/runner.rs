//! Running a NIC on borrowed cores.
//!
//! The model runs inside a doorbell, inside an idle poll, and inside a wait for
//! an interrupt. A waiter leaves the work to a thread that polls, and otherwise
//! does it itself, sleeping when there is none.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering, fence};
use std::time::{Duration, Instant};

use tagwire_hal::{BiasedLock, Idle, Signal};
use zerocopy::IntoBytes;

use super::latch::Latch;
use crate::clock::Clock;
use crate::config::{Config, Net};
use crate::host::VECTORS;
use crate::nic::{Nic, Uplink};
use crate::subnet::SocketSubnet;
use crate::udp::{HostInterface, KernelSocket, Readiness};

/// How often a waiter checks that the polling goes on.
const TICK: Duration = Duration::from_millis(1);
/// How long a waiter keeps looking after its last piece of work. An answer is usually that close.
/// It does not yield meanwhile: a thread that computes would keep the core for a whole turn.
const LINGER: Duration = Duration::from_micros(50);
/// A peer that missed our new flag wrote its packet well within this time.
const SECOND_LOOK: Duration = Duration::from_micros(200);
/// A poller that has caught up with a stream stays away for this long, as a card moderates its
/// completions. Each look at the slot that is being written stalls the sender on a cache miss.
const REST: Duration = Duration::from_nanos(1200);
/// After this many empty polls, about 40 µs, a poller begins to share its core.
const PATIENT_POLLS: u32 = 2048;
/// A yield costs as much as fifty polls.
const POLLS_PER_YIELD: u32 = 512;
/// A poll that asks a socket takes as long as this many others.
const NETWORK_POLL: u32 = 16;
/// How often a poller reads the clock, to see whether the links need tending.
const POLLS_PER_TENDING: u64 = 256;
/// A waiter spares a busy poller the system call that finds new links. If no waiter has looked
/// for this many polls, there is none.
const UNWATCHED_POLLS: u64 = 1 << 17;
/// Nobody wakes a sleeper for the death of another NIC.
const LONGEST_NAP: Duration = Duration::from_millis(100);

struct State {
    nic: Nic,
    /// Where each MSI-X vector goes, unless they all go to the waiter.
    vectors: Option<Vec<Option<Signal>>>,
    /// Whether the waiter has asked peers to wake it, and looks for nothing else.
    asleep: bool,
    empty_polls: u32,
    /// What each adds to that count.
    poll_cost: u32,
    resting_since: Option<Instant>,
}

pub(super) struct Runner {
    state: BiasedLock<State>,
    signal: Signal,
    /// Readable when the subnet has an event.
    subnet: Option<OwnedFd>,
    /// Readable when a packet has come over UDP.
    network: Option<Arc<Readiness>>,
    /// Whether the wait should end.
    interrupted: Latch,
    polls: AtomicU64,
    polls_seen: AtomicU64,
}

impl Runner {
    pub(super) fn new(nic: Nic, subnet: Option<OwnedFd>) -> io::Result<Self> {
        Ok(Self {
            state: BiasedLock::new(State {
                poll_cost: if nic.hardware().port.has_network() { NETWORK_POLL } else { 1 },
                nic,
                vectors: None,
                asleep: false,
                empty_polls: 0,
                resting_since: None,
            }),
            signal: Signal::new()?,
            subnet,
            network: None,
            interrupted: Latch::default(),
            polls: AtomicU64::new(0),
            polls_seen: AtomicU64::new(0),
        })
    }

    /// A NIC on this user's subnet, and on the network that `config` names.
    pub(super) fn join(config: Config, clock: Clock) -> io::Result<Self> {
        let subnet = SocketSubnet::join()?;
        let readiness = subnet.readiness().try_clone_to_owned()?;
        let (uplink, network) = config.net.as_ref().map(open_uplink).transpose()?.unzip();
        let nic = Nic::new(config, (Box::new(subnet), uplink), clock)?;
        Ok(Self { network, ..Self::new(nic, Some(readiness))? })
    }

    /// Does something to the NIC, and then whatever that makes necessary.
    #[inline]
    pub(super) fn with<R>(&self, action: impl FnOnce(&mut Nic) -> R) -> R {
        self.state.with(|state| {
            let result = action(&mut state.nic);
            if state.asleep && state.nic.needs_attention() {
                self.rouse(state);
            }
            if self.deliver(state) {
                self.signal.raise();
            }
            result
        })
    }

    #[cold]
    fn rouse(&self, state: &mut State) {
        state.wake_up();
        self.signal.raise();
    }

    /// Passes on the vectors that have fired, and says whether they are the waiter's.
    #[inline]
    fn deliver(&self, state: &mut State) -> bool {
        state.nic.hardware().host.has_interrupts() && self.deliver_fired(state)
    }

    #[cold]
    fn deliver_fired(&self, state: &mut State) -> bool {
        let fired = state.nic.take_interrupts();
        let Some(vectors) = &state.vectors else {
            self.interrupted.set();
            return true;
        };
        let signals = vectors.iter().enumerate().filter(|(vector, _)| fired >> vector & 1 != 0);
        signals.filter_map(|(_, signal)| signal.as_ref()).for_each(Signal::raise);
        false
    }

    #[inline]
    pub(super) fn idle(&self) -> Idle {
        self.state.with(|state| {
            // The lock orders all writers, so this needs no atomic increment.
            let polls = self.polls.load(Ordering::Relaxed) + 1;
            self.polls.store(polls, Ordering::Relaxed);
            if state.asleep {
                self.rouse(state);
            }
            if polls.is_multiple_of(POLLS_PER_TENDING) {
                self.tend(state);
            }
            if state.resting_since.is_some() && state.goes_on_resting() {
                return Idle::Poll;
            }
            let idle = state.run();
            if self.deliver(state) {
                self.signal.raise();
            }
            idle
        })
    }

    #[cold]
    fn tend(&self, state: &mut State) {
        let [polls, seen] = [&self.polls, &self.polls_seen].map(|it| it.load(Ordering::Relaxed));
        state.nic.tend(polls.wrapping_sub(seen) > UNWATCHED_POLLS);
        if self.deliver(state) {
            self.signal.raise();
        }
    }

    /// Has a stepped NIC do one small thing. Its driver polls, so no interrupt is delivered.
    pub(super) fn step(&self, rng: &mut fastrand::Rng) -> bool {
        self.state.with(|state| state.nic.step(rng))
    }

    /// Sends each MSI-X vector from `start` on to a signal of its own, or nowhere.
    pub(super) fn route_vectors(&self, start: u32, signals: impl Iterator<Item = Option<Signal>>) {
        self.state.with(|state| {
            let vectors = state.vectors.get_or_insert_with(|| (0..VECTORS).map(|_| None).collect());
            let chosen = vectors.iter_mut().skip(start as usize);
            chosen.zip(signals).for_each(|(vector, signal)| *vector = signal);
        });
    }

    /// Ends the wait. The caller is not polling, so the next wait takes over the work at once.
    pub(super) fn wake(&self) {
        self.polls_seen.store(self.polls.load(Ordering::Relaxed), Ordering::Relaxed);
        self.interrupted.set();
        self.signal.raise();
    }

    pub(super) fn wait(&self, timeout: Duration) {
        match &self.network {
            Some(network) => network.watch(|| self.work_until_interrupted(timeout)),
            None => self.work_until_interrupted(timeout),
        }
    }

    fn work_until_interrupted(&self, timeout: Duration) {
        let start = Instant::now();
        let mut last_work = None;
        while !self.interrupted.take() {
            let Some(left) = timeout.checked_sub(start.elapsed()) else { return };
            let polls = self.polls.load(Ordering::Relaxed);
            let polled = self.polls_seen.swap(polls, Ordering::Relaxed) != polls;
            let nap = if polled { TICK } else { self.work(&mut last_work) };
            // Packets are a poller's business while there is one.
            let network = self.network.as_ref().filter(|_| !polled).map(AsFd::as_fd);
            let others = [self.subnet.as_ref().map(AsFd::as_fd), network];
            if !nap.is_zero() && self.signal.wait(others, nap.min(left))[0] {
                self.with(Nic::poll_subnet);
            }
        }
    }

    /// Runs the model once, and gives the time that the waiter may then sleep for.
    fn work(&self, last_work: &mut Option<Instant>) -> Duration {
        let lingering = last_work.is_some_and(|time| time.elapsed() < LINGER);
        let (worked, nap) = self.state.with(|state| {
            state.nic.tend(true);
            let outcome =
                if lingering { (state.nic.run(), Duration::ZERO) } else { state.work_or_doze() };
            self.deliver(state);
            outcome
        });
        if worked {
            *last_work = Some(Instant::now());
        }
        nap
    }
}

/// Opens the UDP socket, and also gives what to wait on for it.
fn open_uplink(net: &Net) -> io::Result<(Uplink, Arc<Readiness>)> {
    let HostInterface { ip, mtu } = HostInterface::find(&net.interface)?;
    let socket = KernelSocket::bind(ip).map_err(|error| {
        io::Error::new(error.kind(), format!("cannot open a UDP port on {ip}: {error}"))
    })?;
    let mut secrets = [0; 2];
    rustix::rand::getrandom(secrets.as_mut_bytes(), rustix::rand::GetRandomFlags::empty())?;
    let (mtu, readiness) = (mtu.try_into().unwrap_or(u16::MAX), socket.readiness());
    Ok((Uplink { socket: Box::new(socket), mtu, secrets }, readiness))
}

impl State {
    /// A poller's turn.
    #[inline]
    fn run(&mut self) -> Idle {
        let arrived = self.nic.run_receiving();
        // A host that has been waiting gets its message first.
        let was_awaited = arrived && self.empty_polls > 0;
        if was_awaited || (self.nic.run_sending() | arrived) {
            self.empty_polls = 0;
            if self.nic.has_caught_up_with_a_stream() {
                self.resting_since = Some(Instant::now());
            }
            return Idle::Poll;
        }
        self.empty_polls = self.empty_polls.wrapping_add(self.poll_cost);
        if self.empty_polls < PATIENT_POLLS || !self.empty_polls.is_multiple_of(POLLS_PER_YIELD) {
            return Idle::Poll;
        }
        if self.empty_polls.is_multiple_of(PATIENT_POLLS) {
            self.nic.poll_subnet();
        }
        Idle::Yield
    }

    /// Says whether there was work. If not, peers are asked to wake us, and it says how long to sleep.
    fn work_or_doze(&mut self) -> (bool, Duration) {
        if !self.nic.run() {
            self.asleep = true;
            let nap = if self.nic.set_asleep(true) { SECOND_LOOK } else { LONGEST_NAP };
            fence(Ordering::SeqCst);
            if !self.nic.run() {
                return (false, self.nic.time_to_next_timer().map_or(nap, |time| time.min(nap)));
            }
        }
        self.wake_up();
        (true, Duration::ZERO)
    }

    #[inline(never)]
    fn goes_on_resting(&mut self) -> bool {
        self.resting_since.take_if(|since| !self.nic.is_in_a_stream() || since.elapsed() >= REST);
        self.resting_since.is_some()
    }

    fn wake_up(&mut self) {
        if std::mem::take(&mut self.asleep) {
            self.nic.set_asleep(false);
        }
    }
}
