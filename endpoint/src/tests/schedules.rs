//! Seeded schedules of posts, sends, cancels, claims, polls and NIC steps,
//! whose pairing must be the linear model's. Meanwhile connections are evicted, and senders are
//! removed, reconnected and restarted. Some also add to a counter of the receiver's, and fence.
//!
//! `tests/mutants.sh` shows that this fails when either rule of offload is broken.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use fastrand::Rng;
use tagwire_emulator::{Config, Net, Race};
use tagwire_matching::model::Linear;
use tagwire_matching::{Label, Pattern};

use super::atomics::{region, word};
use super::{PATIENCE, World, buffer, bytes, config, contents, vectored};
use crate::{
    Atomic, AtomicOp, Builder, Completion, Endpoint, Error, Header, Kind, MAX_INJECT, Offload,
    Peer, PeerFailure, Region, Request, Selector, Stats,
};

const RECEIVER: usize = 0;
/// A tag's bits above these hold the message's number, and every receive ignores them.
const MATCHED_BITS: u32 = 8;
/// Inline, one packet, several packets, the longest eager, and rendezvous.
const SIZES: [usize; 9] = [0, 8, 8, 100, 1000, 5000, 8192, 9000, 20_000];
/// The schedules from this seed on run on a network that loses, repeats and reorders packets.
const ON_A_NETWORK: u64 = 1 << 20;

type Action = fn(&mut Schedule);

struct Message {
    sender: usize,
    tag: u64,
    len: usize,
    data: Option<u64>,
}

struct Schedule {
    seed: u64,
    rng: Rng,
    counter: Option<Region>,
    additions: u64,
    world: World,
    messages: Vec<Message>,
    /// The patterns of receives and claims, in posting order, which is also their tokens'.
    receives: Vec<Pattern>,
    requests: Vec<Request>,
    /// The senders' operations that have a completion.
    sends: usize,
    /// Those that have not closed.
    senders: Vec<usize>,
    setup: (Config, Builder),
    /// Whether a receive may fail because its source has left.
    has_parted: bool,
    /// What the receiver has called each sender.
    names: BTreeMap<Peer, usize>,
    /// Whether most messages and receives are short and fit each other.
    brief: bool,
}

impl Schedule {
    fn new(seed: u64) -> Self {
        let (mut rng, mut world) = (Rng::with_seed(seed), World::new(seed));
        let config = config(|config| {
            config.tags = [0, 1, 4, 127][seed as usize % 4];
            config.race = [Race::ParkNewEntries, Race::SuspendWholeList][seed as usize / 4 % 2];
            if seed >= ON_A_NETWORK {
                config.net.insert(Net::on("10.0.0.1")).shares_memory = false;
                let plan = format!("loss=3%,duplicate=5%,reorder=5%/30us,seed={seed}");
                config.faults = plan.parse().unwrap();
            }
            // Hellos that are lost or late are repeated.
            if rng.u8(..16) == 0 {
                config.faults = format!("seed={seed},loss=3%,delay=5%/80ms").parse().unwrap();
            }
        });
        let brief = rng.u8(..8) == 0;
        let budget = if brief { 64 << 20 } else { [0, 40_000, 1 << 20, 1 << 20][rng.usize(..4)] };
        // `auto` keeps small receives in software, which is what puts older ones in the way.
        let builder = Endpoint::builder()
            .offload(if brief || rng.bool() { Offload::Auto } else { Offload::Always })
            .unexpected_budget(budget)
            .peer_timeout(Duration::from_millis(8))
            .connections(rng.usize(1..=2));
        for _ in 0..rng.usize(2..=3) {
            world.add(config.clone(), builder.clone()).unwrap();
        }
        Self {
            seed,
            brief,
            rng,
            senders: (1..world.endpoints.len()).collect(),
            setup: (config, builder),
            has_parted: false,
            names: BTreeMap::new(),
            world,
            messages: Vec::new(),
            receives: Vec::new(),
            requests: Vec::new(),
            sends: 0,
            counter: None,
            additions: 0,
        }
    }

    /// One of `count` choices, which in a brief schedule is mostly the `usual` one.
    fn choose(&mut self, count: usize, usual: usize) -> usize {
        if self.brief && self.rng.u8(..8) > 0 { usual } else { self.rng.usize(..count) }
    }

    fn sender(&mut self) -> usize {
        self.senders[self.rng.usize(..self.senders.len())]
    }

    fn name(&mut self, sender: usize) -> Peer {
        let peer = self.world.peer(RECEIVER, sender);
        assert_eq!(*self.names.entry(peer).or_insert(sender), sender, "seed {}", self.seed);
        peer
    }

    /// Either end removes the other, and inserts it again. That loses no message.
    fn remove(&mut self) {
        let sender = self.sender();
        if self.rng.bool() {
            let peer = self.name(sender);
            self.world.endpoints[RECEIVER].remove(peer).unwrap();
            self.name(sender);
            self.has_parted = true;
        } else {
            self.world.endpoints[sender].remove(self.world.peer(sender, RECEIVER)).unwrap();
        }
    }

    /// A sender that waits for nothing disconnects and reconnects, or closes and starts again.
    fn restart(&mut self) {
        let (sender, closes) = (self.sender(), self.rng.bool());
        let (peers, world) =
            ([self.name(sender), self.world.peer(sender, RECEIVER)], &mut self.world);
        if world.endpoints[sender].stats().unfinished_sends > 0 {
            return;
        }
        self.has_parted = true;
        match closes {
            true => world.endpoints[sender].begin_close(),
            false => world.endpoints[sender].disconnect(peers[1]).unwrap(),
        }
        world.run_until(|world| world.endpoints[sender].stats().associations == 0);
        if closes {
            self.senders.retain(|&other| other != sender);
            self.senders.push(world.endpoints.len());
            world.add(self.setup.0.clone(), self.setup.1.clone()).unwrap();
            self.name(self.world.endpoints.len() - 1);
        } else {
            // The receiver may not have heard, so it ends its side too. A reconnect before that is
            // done would take it back, and keep an association that the sender no longer has.
            world.endpoints[RECEIVER].disconnect(peers[0]).unwrap();
            world.pass(&[RECEIVER], Duration::from_millis(500));
            world.endpoints[RECEIVER].reconnect(peers[0]).unwrap();
            world.endpoints[sender].reconnect(peers[1]).unwrap();
        }
    }

    fn selector(&mut self) -> (Selector, Pattern) {
        let (tag, sender) = (self.rng.u64(..4), self.sender());
        let ignore = u64::MAX << MATCHED_BITS | [0, 0, 0, 1, 2, 3][self.choose(6, 5)];
        let source = (self.choose(2, 0) == 1).then_some(sender);
        let selector = Selector::tag(tag).ignore(ignore);
        let selector = source.map_or(selector, |sender| selector.from(self.name(sender)));
        (selector, Pattern::new(tag, ignore, source.map(|sender| sender as u32)))
    }

    fn receive_buffer(&mut self) -> crate::Buffer {
        let capacity = [4, 1000, 8192, 20_000, 20_000][self.choose(5, 1)];
        self.buffer(RECEIVER, vec![0; capacity])
    }

    fn buffer(&mut self, who: usize, contents: Vec<u8>) -> crate::Buffer {
        match self.rng.u8(..8) {
            0 => vectored(&contents),
            kind => buffer(&self.world.endpoints[who], contents, kind > 2),
        }
    }

    fn post(&mut self, (selector, pattern): (Selector, Pattern), buffer: crate::Buffer) {
        let token = self.receives.len() as u64;
        self.requests
            .push(self.world.endpoints[RECEIVER].receive(selector, buffer, token).unwrap());
        self.receives.push(pattern);
    }

    fn receive(&mut self) {
        let (selector, buffer) = (self.selector(), self.receive_buffer());
        self.post(selector, buffer);
    }

    fn cancel(&mut self) {
        if let Some(&request) = self.rng.choice(&self.requests) {
            self.world.endpoints[RECEIVER].cancel(request);
        }
    }

    fn poll_sender(&mut self) {
        let sender = self.sender();
        self.world.poll(sender);
    }

    fn claim(&mut self) {
        let ((selector, pattern), buffer) = (self.selector(), self.receive_buffer());
        let receiver = &self.world.endpoints[RECEIVER];
        let probed = receiver.probe(selector).unwrap();
        if let Some(claim) = receiver.claim(selector).unwrap() {
            assert!(probed.is_none_or(|probed| probed == claim.envelope()), "seed {}", self.seed);
            claim.receive(buffer, self.receives.len() as u64);
            self.receives.push(pattern);
        }
    }

    fn send(&mut self) {
        let (id, sender) = (self.messages.len() as u64, self.sender());
        let (tag, len) =
            (id << MATCHED_BITS | self.rng.u64(..4), SIZES[self.choose(SIZES.len(), 1)]);
        let peer = self.world.peer(sender, RECEIVER);
        // The last would pass for an announcement, and so is sent as one.
        let data =
            self.rng.bool().then_some([id, !id, !id, 0xa7c3_5e10 << 32 | id][id as usize % 4]);
        let header = data.map_or(Header::tag(tag), |data| Header::tag(tag).wide_data(data));
        if len <= MAX_INJECT && self.rng.bool() {
            self.world.endpoints[sender].inject(peer, header, &bytes(id, len)).unwrap();
        } else {
            let header = if self.rng.u8(..8) == 0 { header.synchronous() } else { header };
            let buffer = self.buffer(sender, bytes(id, len));
            self.world.endpoints[sender].send(peer, header, buffer, id).unwrap();
            self.sends += 1;
        }
        self.messages.push(Message { sender, tag, len, data });
    }

    fn add(&mut self) {
        let (sender, world) = (self.sender(), &self.world);
        let key = self.counter.get_or_insert_with(|| region(&world.endpoints[RECEIVER], 8)).key();
        let one = Atomic::new(AtomicOp::Add, 1u64);
        world.endpoints[sender].atomic(world.peer(sender, RECEIVER), key, 0, one, 0).unwrap();
        (self.sends, self.additions) = (self.sends + 1, self.additions + 1);
    }

    fn fence(&mut self) {
        let sender = self.sender();
        self.world.endpoints[sender].fence(self.world.peer(sender, RECEIVER)).unwrap();
    }

    /// A few receives and their messages, with nothing between them.
    fn exchange(&mut self) {
        for _ in 0..self.rng.usize(1..4) {
            self.receive();
            self.send();
        }
        self.world.run(&Vec::from_iter(0..self.world.endpoints.len()), 8, |_| false);
    }

    /// Each seed has its own mix, so that any party can be far ahead of the others.
    fn interleave(&mut self) {
        let actions: [(Action, usize); _] = [
            (Self::send, 4),
            (Self::receive, 4),
            (Self::claim, 1),
            (Self::cancel, 1),
            (|this| this.world.poll(RECEIVER), 12),
            (Self::poll_sender, 12),
            (|this| this.world.simulation.pass(Duration::from_micros(10)), 8),
        ];
        let mut deck = Vec::new();
        for (action, most) in actions {
            deck.extend(std::iter::repeat_n(action, self.rng.usize(1..=most)));
        }
        let seldom: [Action; _] = [Self::remove, Self::restart, Self::add, Self::fence];
        deck.extend(seldom.into_iter().filter(|_| self.rng.u8(..8) == 0));
        while self.messages.len() < if self.brief { 96 } else { 24 } {
            deck[self.rng.usize(..deck.len())](self);
            if self.brief && self.rng.u8(..8) == 0 {
                self.exchange();
            }
        }
    }

    /// Posts a catch-all for each message, and runs until all are received.
    fn drain(&mut self) {
        for _ in 0..self.messages.len() {
            self.post((Selector::any(), Pattern::new(0, u64::MAX, None)), vec![0; 100].into());
        }
        let (messages, sends) = (self.messages.len(), self.sends);
        let everyone: Vec<_> = (0..self.world.endpoints.len()).collect();
        let all_arrived = |world: &World| {
            let received = world.completions[RECEIVER]
                .iter()
                .filter(|it| !matches!(it.result, Err(Error::Cancelled | Error::Peer { .. })));
            received.count() == messages
                && world.completions[1..].iter().map(Vec::len).sum::<usize>() == sends
        };
        assert!(
            self.world.run(&everyone, PATIENCE, all_arrived),
            "seed {}: a message is stranded",
            self.seed
        );
        // The NIC may have yet to answer a cancel.
        while self.world.simulation.step() {}
        self.world.run(&everyone, 100, |_| false);
    }

    /// The number of the message that a receive got, after a check of its bytes.
    fn identify(&self, completion: &Completion) -> Option<u32> {
        let envelope = match completion.result {
            Err(Error::Cancelled) => return None,
            Err(Error::Peer {
                cause: PeerFailure::Removed | PeerFailure::Disconnected | PeerFailure::Closed,
                ..
            }) if self.has_parted => return None,
            Ok(envelope) | Err(Error::Truncated { message: envelope, .. }) => envelope,
            Err(ref error) => panic!("seed {}: {error}", self.seed),
        };
        let id = envelope.tag >> MATCHED_BITS;
        let Message { sender, tag, len, data } = self.messages[id as usize];
        let (mut expected, received) = (bytes(id, len), contents(&completion.buffer));
        expected.resize(received.len(), 0);
        let intact = (self.names[&envelope.peer], envelope.tag, envelope.len, envelope.wide_data())
            == (sender, tag, len, data)
            && completion.result.is_ok() == (len <= expected.len())
            && received == expected;
        assert!(intact, "seed {}: message {id} is damaged", self.seed);
        Some(id as u32)
    }

    /// The model's pairing depends only on the order of receives and the order of
    /// messages. Two senders' may merge in any order, so one that fits is searched for.
    fn check_pairing(&self) {
        let mut model = Linear::default();
        model.receives.extend((0..).zip(self.receives.iter().copied()));
        let mut receive_of = HashMap::new();
        for completion in &self.world.completions[RECEIVER] {
            let receive = completion.token as u32;
            match self.identify(completion) {
                Some(id) => assert_eq!(
                    receive_of.insert(id, receive),
                    None,
                    "seed {}: a duplicate",
                    self.seed
                ),
                None => model.receives.retain(|posted| posted.0 != receive),
            }
        }
        let mut left: Vec<_> = (0..).zip(&self.messages).collect();
        while !left.is_empty() {
            let fitting = (1..self.world.endpoints.len()).find_map(|sender| {
                let position = left.iter().position(|(_, message)| message.sender == sender)?;
                let ((id, message), mut after) = (left[position], model.clone());
                let taken = after.arrive(id, Label { tag: message.tag, source: sender as u32 });
                (taken == receive_of.get(&id).copied()).then_some((position, after))
            });
            let position;
            (position, model) = fitting
                .unwrap_or_else(|| panic!("seed {}: the pairing is not the model's", self.seed));
            left.remove(position);
        }
        let sends = self.world.completions[1..].iter().flatten();
        assert!(
            sends
                .into_iter()
                .all(|it| matches!(it.kind, Kind::Send | Kind::Atomic) && it.result.is_ok()),
            "seed {}",
            self.seed
        );
    }

    /// Gives the receiver's counters.
    fn run(seed: u64) -> Stats {
        let mut schedule = Self::new(seed);
        schedule.senders.clone().into_iter().for_each(|sender| _ = schedule.name(sender));
        // Most start connected, or the handshake would take up the whole schedule.
        if schedule.rng.u8(..8) > 0 {
            for sender in 1..schedule.world.endpoints.len() {
                let peer = schedule.world.peer(RECEIVER, sender);
                schedule.world.endpoints[RECEIVER].probe(Selector::any().from(peer)).unwrap();
            }
            schedule.world.run(&Vec::from_iter(0..schedule.world.endpoints.len()), 20, |_| false);
        }
        schedule.interleave();
        schedule.drain();
        schedule.check_pairing();
        let sum = schedule.counter.take().map_or(0, |counter| word(&counter, 0));
        assert_eq!(sum, schedule.additions, "seed {seed}");
        let stats = schedule.world.endpoints[RECEIVER].stats();
        assert_eq!(
            stats.matched_hardware + stats.matched_software,
            schedule.messages.len() as u64,
            "seed {seed}"
        );
        assert_eq!(stats.packets_udp > 0, seed >= ON_A_NETWORK, "seed {seed}");
        schedule.world.finish(&format!("seed {seed}"));
        stats
    }
}

fn run_all(seeds: std::ops::Range<u64>) {
    // By list size and race, as `Schedule::new` reads them from the seed.
    let mut totals = [[0; 4]; 8];
    for seed in seeds {
        let stats = std::panic::catch_unwind(|| Schedule::run(seed))
            .unwrap_or_else(|_| panic!("seed {seed} failed"));
        let total = &mut totals[seed as usize % 8];
        *total = [
            total[0] + stats.matched_hardware,
            total[1] + stats.unexpected,
            total[2] + stats.declined_order,
            total[3] + stats.evictions,
        ];
    }
    for (kind, [hardware, unexpected, blocked, evictions]) in totals.into_iter().enumerate() {
        let has_list = kind % 4 != 0;
        assert!(
            unexpected.min(evictions) > 0
                && (hardware > 0) == has_list
                && (blocked > 0) == has_list,
            "kind {kind}: {totals:?}"
        );
    }
}

#[test]
fn the_first_5000_schedules_give_the_linear_models_pairing() {
    run_all(0..5000);
}

#[test]
fn the_second_5000_schedules_give_the_linear_models_pairing() {
    run_all(5000..10_000);
}

#[test]
fn schedules_on_a_faulty_network_give_the_linear_models_pairing() {
    run_all(ON_A_NETWORK..ON_A_NETWORK + 400);
}

#[test]
fn a_seed_replays_exactly() {
    for seed in (0..16).chain(ON_A_NETWORK..ON_A_NETWORK + 8) {
        assert_eq!(Schedule::run(seed), Schedule::run(seed), "seed {seed}");
    }
}
