//! Endpoints on stepped NICs, with a ledger of their operations.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::LazyLock;
use std::time::Duration;

use tagwire::simulation::Node;
use tagwire::{
    Buffer, Builder, Endpoint, Envelope, Error, Peer, Rejected, Request, Selector, Simulation,
};
use tagwire_emulator::{Config, Inspector};

use crate::ledger::{Ledger, Record};

const SHORTEST_PAUSE: Duration = Duration::from_micros(50);
const LONGEST_PAUSE: Duration = Duration::from_millis(400);
/// Turns without a completion, after which NICs that are still busy are going in circles.
const MAX_TURNS: usize = 20_000;
const STEPS_PER_TURN: usize = 24;

/// An endpoint that has begun to close.
#[derive(Debug)]
struct Closing {
    who: usize,
    /// Until its deadline.
    turns: usize,
    done: bool,
}

/// One thread and one seed decide all that happens in it.
pub struct World {
    /// Its NICs and its clock.
    pub simulation: Simulation,
    /// The host of each endpoint.
    pub nodes: Vec<Node>,
    /// Each has a NIC of its own.
    pub endpoints: Vec<Endpoint>,
    /// Those NICs.
    pub nics: Vec<Inspector>,
    /// How long, on the virtual clock, something is waited for after the last completion.
    pub patience: Duration,
    /// Whether a NIC may report what it has not done.
    pub(crate) may_lie: bool,
    /// Endpoints that were to be added, whether they opened or not.
    attempts: usize,
    closing: Vec<Closing>,
    /// The endpoint that each one has meant by a peer, which it may have forgotten since.
    names: RefCell<BTreeMap<(usize, Peer), usize>>,
    pub(crate) ledger: Ledger,
}

impl World {
    /// A world with no endpoint yet.
    pub fn new(seed: u64) -> Self {
        let (nodes, endpoints, nics, may_lie, attempts, closing, names, ledger) =
            Default::default();
        let (simulation, patience) = (Simulation::new(seed), Duration::from_secs(400));
        Self {
            simulation,
            nodes,
            endpoints,
            nics,
            patience,
            may_lie,
            attempts,
            closing,
            names,
            ledger,
        }
    }

    /// The first `len` bytes of message number `id`, of up to 512 KiB. Messages differ all along.
    pub fn contents(id: u64, len: usize) -> &'static [u8] {
        static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
            let mut noise = vec![0; 576 << 10];
            fastrand::Rng::with_seed(0).fill(&mut noise);
            noise
        });
        &NOISE[id as usize * 61 % (64 << 10)..][..len]
    }

    /// Adds an endpoint, and gives its number. If it does not open, its NIC comes with the error.
    pub fn add(&mut self, config: Config, builder: Builder) -> Result<usize, (Error, Inspector)> {
        self.add_prepared(config, builder, |_| ())
    }

    pub(crate) fn add_prepared(
        &mut self,
        config: Config,
        builder: Builder,
        prepare: impl FnOnce(&Inspector),
    ) -> Result<usize, (Error, Inspector)> {
        let (tags, device) =
            (config.tags, self.simulation.nics().add_nic(config).expect("an eventfd"));
        let nic = device.inspector();
        prepare(&nic);
        self.attempts += 1;
        let node = self.simulation.add_node(&format!("node {}", self.attempts));
        match node.open_on(builder, device, tags) {
            Ok(endpoint) => self.endpoints.push(endpoint),
            Err(error) => return Err((error, nic)),
        }
        self.nodes.push(node);
        self.nics.push(nic);
        Ok(self.nics.len() - 1)
    }

    /// What endpoint `of` calls endpoint `other`.
    pub fn peer(&self, of: usize, other: usize) -> Peer {
        let peer = self.endpoints[of].insert(&self.endpoints[other].address()).expect("one subnet");
        self.note_name(of, peer);
        peer
    }

    /// Checks that a peer never comes to mean another endpoint.
    fn note_name(&self, of: usize, peer: Peer) {
        let Ok(address) = self.endpoints[of].address_of(peer) else { return };
        let Some(other) = self.endpoints.iter().position(|it| it.address() == address) else {
            return;
        };
        let earlier = self.names.borrow_mut().insert((of, peer), other);
        assert!(earlier.is_none_or(|earlier| earlier == other), "{peer:?} of {of} has changed");
    }

    /// The endpoint that `of` meant by `peer`.
    pub(crate) fn who_is(&self, of: usize, peer: Peer) -> usize {
        let found = self.names.borrow().get(&(of, peer)).copied();
        found.unwrap_or_else(|| panic!("{of} names {peer:?}, which is nobody"))
    }

    /// Has `start` begin an operation of `who`, with a guarded copy of `contents` and a new token.
    pub fn post<T>(
        &mut self,
        who: usize,
        contents: &[u8],
        registered: bool,
        start: impl FnOnce(&Endpoint, Buffer, u64) -> Result<T, Rejected>,
    ) -> Result<(u64, T), Error> {
        let endpoint = &self.endpoints[who];
        let start = |buffer, token| start(endpoint, buffer, token);
        self.ledger.post((who, endpoint), contents, registered, start)
    }

    /// Sends the [`World::contents`] of number `tag`, and gives the token.
    pub fn send(
        &mut self,
        who: usize,
        to: Peer,
        tag: u64,
        len: usize,
        registered: bool,
    ) -> Result<u64, Error> {
        let send = |endpoint: &Endpoint, buffer, token| endpoint.send(to, tag, buffer, token);
        self.post(who, Self::contents(tag, len), registered, send).map(|(token, ())| token)
    }

    /// Posts a receive, and gives its token too.
    pub fn receive(
        &mut self,
        who: usize,
        selector: Selector,
        capacity: usize,
        registered: bool,
    ) -> Result<(u64, Request), Error> {
        let receive =
            |endpoint: &Endpoint, buffer, token| endpoint.receive(selector, buffer, token);
        self.post(who, &vec![0; capacity], registered, receive)
    }

    /// How the operation with this token ended, if it has.
    pub fn record(&self, token: u64) -> Option<&Record> {
        self.ledger.record(token)
    }

    /// Runs until that operation ends.
    pub fn finish(&mut self, token: u64) -> &Record {
        self.run_until(|world| world.record(token).is_some());
        self.record(token).unwrap_or_else(|| panic!("operation {token} hangs"))
    }

    /// Polls one endpoint once, and says whether that gave a completion.
    pub fn poll(&mut self, who: usize) -> bool {
        let Some(completion) = self.endpoints[who].poll() else { return false };
        if let Ok(Envelope { peer, .. })
        | Err(
            Error::Truncated { message: Envelope { peer, .. }, .. } | Error::Peer { peer, .. },
        ) = completion.result
        {
            self.note_name(who, peer);
        }
        let is_stale = self.nics[who].has_stale_window(completion.buffer.as_ptr());
        assert!(!is_stale || self.may_lie, "a key of {who} has outlived its send: {completion:?}");
        self.ledger.settle(who, completion);
        true
    }

    /// Lets the NICs and then all hosts work a little. Says whether the NICs had anything to do.
    pub fn turn(&mut self) -> bool {
        let busy = (0..STEPS_PER_TURN).take_while(|_| self.simulation.step()).count() > 0;
        for who in 0..self.endpoints.len() {
            self.nodes[who].make_progress();
            while self.endpoints[who].stats().unread_completions > 0 && self.poll(who) {}
        }
        for Closing { who, turns, done } in &mut self.closing {
            *turns = turns.saturating_sub(1);
            if *turns == 0 {
                self.endpoints[*who].finish_close();
            }
            *done = self.endpoints[*who].advance_close();
        }
        busy
    }

    /// Takes turns until `done`, and says whether that came. Time flies while nothing completes.
    pub fn run_until(&mut self, mut done: impl FnMut(&Self) -> bool) -> bool {
        let (mut pause, mut waited, mut turns) = (SHORTEST_PAUSE, Duration::ZERO, 0);
        while !done(self) {
            let completions = self.ledger.history.len();
            if !self.turn() {
                self.simulation.pass(pause);
                (waited, pause) = (waited + pause, (2 * pause).min(LONGEST_PAUSE));
            }
            turns += 1;
            if self.ledger.history.len() > completions {
                (pause, waited, turns) = (SHORTEST_PAUSE, Duration::ZERO, 0);
            } else if waited > self.patience || turns > MAX_TURNS {
                return done(self);
            }
        }
        true
    }

    /// Has an endpoint begin to close, with a deadline of so many `turns`.
    pub(crate) fn begin_close(&mut self, who: usize, turns: usize) {
        if !self.is_closing(who) {
            self.endpoints[who].begin_close();
            self.closing.push(Closing { who, turns, done: false });
        }
    }

    pub(crate) fn is_closing(&self, who: usize) -> bool {
        self.closing.iter().any(|closing| closing.who == who)
    }

    pub(crate) fn has_closed(&self) -> bool {
        self.closing.iter().all(|closing| closing.done) && self.ledger.unfinished() == 0
    }

    /// Closes all endpoints together, and gives what each says. Checks that every operation has
    /// completed, that no buffer was overrun or written late, and that the NICs are left empty.
    pub fn close(&mut self) -> Vec<Result<(), Error>> {
        let (results, damaged) = self.close_in_any_state();
        assert_eq!(damaged, None, "this operation's buffer was overrun, or written late");
        for (who, audit) in self.nics.iter().map(Inspector::audit).enumerate() {
            assert_eq!(audit.pages + audit.objects, 0, "{who} left {audit:?}");
        }
        results
    }

    /// The part of [`World::close`] that holds even if a NIC lies. Also gives a damaged buffer.
    pub(crate) fn close_in_any_state(&mut self) -> (Vec<Result<(), Error>>, Option<usize>) {
        (0..self.endpoints.len()).for_each(|who| self.begin_close(who, usize::MAX));
        self.run_until(Self::has_closed);
        assert_eq!(self.ledger.unfinished(), 0, "operations hang, even as their endpoints close");
        assert!(self.has_closed(), "closing hangs: {:?}", self.closing);
        self.closing.clear();
        let results = self.endpoints.drain(..).map(Endpoint::close).collect();
        let damaged = self.ledger.release();
        for (who, nic) in self.nics.iter().enumerate() {
            assert_eq!(nic.audit().mappings, 0, "{who} left memory mapped");
        }
        (results, damaged)
    }
}
