//! Endpoints on stepped NICs, where one thread and one seed decide everything.

mod atomics;
mod buffered;
mod comings_and_goings;
mod contexts;
mod counters;
mod endings;
mod ethernet;
mod eviction;
mod failures;
mod flow;
mod futures;
mod keys;
mod kinds;
mod messages;
mod network;
mod order;
mod schedules;
mod short;
mod slow_firmware;
mod tasks;
mod transfers;

use std::time::Duration;

use tagwire_emulator::{Audit, Config, Inspector};

use crate::simulation::Node;
use crate::{Buffer, Builder, Completion, Endpoint, Error, Offload, Peer, Selector, Simulation};

/// Turns after which something that has not happened never will.
const PATIENCE: usize = 200_000;

fn config(change: impl FnOnce(&mut Config)) -> Config {
    let mut config = Config::default();
    change(&mut config);
    config
}

/// Bytes that differ from one `id` to the next, and along their length.
fn bytes(id: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(id).fill(&mut bytes);
    bytes
}

fn buffer(endpoint: &Endpoint, contents: Vec<u8>, registered: bool) -> Buffer {
    if !registered {
        return contents.into();
    }
    let mut buffer = endpoint.allocate(contents.len()).unwrap();
    buffer.copy_from_slice(&contents);
    buffer
}

/// `contents` in parts of many lengths, some of them empty.
fn vectored(contents: &[u8]) -> Buffer {
    let (mut rng, mut rest) = (fastrand::Rng::with_seed(contents.len() as u64), contents);
    Buffer::vectored(std::iter::from_fn(|| {
        let len = [0, 1, 7, 300, 9000][rng.usize(..5)].min(rest.len());
        (!rest.is_empty()).then(|| rest.split_off(..len).unwrap().to_vec())
    }))
}

/// All that a buffer holds, vectored or not.
fn contents(buffer: &Buffer) -> Vec<u8> {
    buffer.parts().iter().flat_map(|part| part.iter().copied()).collect()
}

pub(crate) struct World {
    simulation: Simulation,
    /// Each has one endpoint.
    nodes: Vec<Node>,
    pub(crate) endpoints: Vec<Endpoint>,
    /// What each endpoint has completed, and the test has not taken.
    completions: Vec<Vec<Completion>>,
    inspectors: Vec<Inspector>,
}

impl World {
    fn new(seed: u64) -> Self {
        let (nodes, endpoints, completions, inspectors) = Default::default();
        Self { simulation: Simulation::new(seed), nodes, endpoints, completions, inspectors }
    }

    /// Two endpoints with the default NIC. To each, `peer(own, other)` is the other.
    pub(crate) fn pair(offload: Offload) -> Self {
        Self::pair_of(&Config::default(), &Endpoint::builder().offload(offload))
    }

    fn pair_of(config: &Config, builder: &Builder) -> Self {
        let mut world = Self::new(1);
        (0..2).for_each(|_| world.add(config.clone(), builder.clone()).unwrap());
        world
    }

    /// Adds an endpoint on a NIC of its own.
    fn add(&mut self, config: Config, builder: Builder) -> Result<(), Error> {
        let (tags, device) = (config.tags, self.simulation.nics().add_nic(config).unwrap());
        self.inspectors.push(device.inspector());
        let node = self.simulation.add_node(&format!("node {}", self.inspectors.len()));
        self.endpoints.push(node.open_on(builder, device, tags)?);
        self.nodes.push(node);
        self.completions.push(Vec::new());
        Ok(())
    }

    pub(crate) fn peer(&self, of: usize, other: usize) -> Peer {
        self.endpoints[of].insert(&self.endpoints[other].address()).unwrap()
    }

    fn poll(&mut self, who: usize) {
        let Some(completion) = self.endpoints[who].poll() else { return };
        // A test may have put another endpoint on a NIC, and then has no inspector for it.
        let is_open = |nic: &Inspector| nic.has_stale_window(completion.buffer.as_ptr());
        assert!(!self.inspectors.get(who).is_some_and(is_open), "a key has outlived its send");
        self.completions[who].push(completion);
    }

    /// Polls the endpoints in `who` until `done`, and says whether that came.
    fn run(&mut self, who: &[usize], turns: usize, mut done: impl FnMut(&Self) -> bool) -> bool {
        (0..turns).any(|_| {
            who.iter().for_each(|&who| self.poll(who));
            done(self)
        })
    }

    fn run_until(&mut self, done: impl FnMut(&Self) -> bool) {
        let everyone: Vec<_> = (0..self.endpoints.len()).collect();
        assert!(self.run(&everyone, PATIENCE, done), "what was waited for never happened");
    }

    /// The next completion of `who`, with everyone polling.
    fn next(&mut self, who: usize) -> Completion {
        self.run_until(|world| !world.completions[who].is_empty());
        self.completions[who].remove(0)
    }

    /// Makes progress in every domain, and reads no completion.
    fn turn(&self) {
        let domains = self.endpoints.iter().flat_map(Endpoint::domains);
        domains.for_each(|domain| domain.poll(|_| ()));
    }

    /// Takes turns until `look` finds something.
    fn until<T>(&self, mut look: impl FnMut() -> Option<T>) -> T {
        let found = (0..PATIENCE).find_map(|_| (self.turn(), look()).1);
        found.expect("what was waited for never happened")
    }

    /// Like [`World::settle`], but it reads no completion.
    fn idle(&self) {
        (0..2000).for_each(|_| self.turn());
    }

    /// Lets everything happen that will happen soon.
    fn settle(&mut self) {
        let mut turns = 0;
        self.run_until(|_| (turns += 1, turns == 2000).1);
    }

    /// `count` endpoints, each on a NIC of its own.
    fn of(seed: u64, count: usize, builder: &Builder) -> Self {
        let mut world = Self::new(seed);
        (0..count).for_each(|_| world.add(Config::default(), builder.clone()).unwrap());
        world
    }

    /// Lets `time` pass quickly, with the endpoints in `who` attended as by their helpers.
    fn pass(&mut self, who: &[usize], time: Duration) {
        let end = self.simulation.now() + time;
        while self.simulation.now() < end {
            who.iter().for_each(|&who| self.nodes[who].make_progress());
            if (0..16).take_while(|_| self.simulation.step()).count() == 0 {
                self.simulation.pass(Duration::from_millis(10));
            }
        }
        for &who in who {
            self.endpoints[who].poll_each(|it| (self.completions[who].push(it), true).1);
        }
    }

    /// One message, with only its two ends polling. Gives its sender, as the receiver knows it.
    fn deliver(&mut self, (from, peer): (usize, Peer), to: usize, len: usize) -> Peer {
        self.endpoints[to].receive(Selector::tag(77), vec![0; len], 77).unwrap();
        self.endpoints[from].send(peer, 77, bytes(77, len), 77).unwrap();
        let is_it = |it: &Completion| it.token == 77;
        let has_ended =
            |world: &Self| [from, to].iter().all(|&who| world.completions[who].iter().any(is_it));
        assert!(self.run(&[from, to], PATIENCE, has_ended), "{from} did not reach {to}");
        let [sent, received] = [from, to]
            .map(|who| self.completions[who].extract_if(.., |it| is_it(it)).next().unwrap());
        assert!(sent.result.is_ok() && received.bytes().unwrap() == bytes(77, len), "{sent:?}");
        received.result.unwrap().peer
    }

    /// Ends an endpoint as the death of its process would, without a word.
    fn kill(&self, who: usize) {
        self.nodes[who].kill();
    }

    /// Closes all endpoints together, and checks that the drivers left nothing and broke no rule.
    fn finish(mut self, context: &str) {
        self.completions.clear();
        self.endpoints.iter().for_each(Endpoint::begin_close);
        let mut open = Vec::from_iter(&self.endpoints);
        let all_closed = |_| (open.retain(|endpoint| !endpoint.advance_close()), open.is_empty()).1;
        assert!((0..PATIENCE).any(all_closed), "{context}: closing never ended");
        for endpoint in self.endpoints {
            endpoint.close().unwrap_or_else(|error| panic!("{context}: {error}"));
        }
        for inspector in self.inspectors {
            assert_eq!(inspector.audit(), Audit::default(), "{context}");
        }
    }
}
