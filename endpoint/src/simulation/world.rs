//! The nodes of one simulation, and the choice of what runs next.
//!
//! Programs and destructors may call back into this, so no cell is borrowed while they run.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::ops::Range;
use std::rc::{Rc, Weak};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{self, Arc};
use std::task::{Poll, Waker};
use std::time::Duration;

use fastrand::Rng;
use tagwire_emulator::{Conditions, Simulation as Nics};

use super::executor::{BoxedFuture, Executor, Id};
use super::{Failure, Node, Reason};
use crate::Address;
use crate::engine::{Engine, NextTurn};
use crate::inspect::{Process, ProcessState, Report, Subject};
use crate::wakers::Wakers;

const DELAY: Duration = Duration::from_millis(2);
const TIME_LIMIT: Duration = Duration::from_secs(600);
/// While nothing happens, time passes in steps that double from the first of these to the second,
/// which is the longest that a helper thread sleeps.
const SHORTEST_PAUSE: Duration = Duration::from_micros(100);
const LONGEST_PAUSE: Duration = Duration::from_millis(100);
/// One wake-up in so many is late, as if the kernel had run something else.
const WAKES_PER_PREEMPTION: u32 = 8;
/// Other programs run within a call that blocks, such as a close, but no deeper than this.
const MAX_DEPTH: usize = 64;
/// At that depth programs are put off, and for longer than this they would seem to have hung.
const LONGEST_STARVATION: Duration = Duration::from_secs(2);

pub(super) type Program = Rc<dyn Fn(Node) -> BoxedFuture>;

pub(super) fn ip_of(node: usize) -> Ipv4Addr {
    Ipv4Addr::from_bits(0x0a00_0001 + node as u32)
}

thread_local! {
    static WORLDS: RefCell<BTreeMap<u64, Weak<World>>> = RefCell::default();
}

/// How an endpoint, which any thread may have, names its simulation.
#[derive(Clone, Copy)]
pub(crate) struct WorldId(u64);

impl WorldId {
    fn world(self) -> Option<Rc<World>> {
        WORLDS.try_with(|worlds| worlds.borrow().get(&self.0)?.upgrade()).ok()?
    }

    /// Lets the others run for a moment, during a call that blocks. Says whether they could.
    pub(crate) fn take_turn(self) -> bool {
        self.world().map(|world| world.take_turn(Duration::MAX)).is_some()
    }

    /// The same, during a wait for a completion.
    ///
    /// # Panics
    /// In a program. Two that waited so could not take turns, and would seem to hang.
    pub(crate) fn serve_wait(self) {
        assert!(
            self.world().is_none_or(|world| world.executor.depth() == 0),
            "a simulated program has blocked the only thread; await `next` or `count_reached` \
             instead of calling `wait` or `wait_for_count`"
        );
        self.take_turn();
    }
}

struct NodeState {
    name: String,
    program: Option<Program>,
    /// Whether a run waits for its program.
    is_awaited: bool,
    /// The future of its program, while that runs.
    main: Option<Id>,
    restarts: u32,
    is_stopped: bool,
    conditions: Conditions,
    endpoints: Vec<sync::Weak<Subject>>,
    /// That of its first endpoint, and who waits for it.
    address: Option<Address>,
    finders: Wakers,
}

pub(super) struct World {
    id: WorldId,
    seed: u64,
    nics: Nics,
    executor: Executor,
    rng: RefCell<Rng>,
    nodes: RefCell<Vec<NodeState>>,
    names: RefCell<BTreeMap<String, usize>>,
    /// What a new node gets.
    conditions: RefCell<Conditions>,
    /// The first program that has failed.
    failure: RefCell<Option<Failure>>,
    time_limit: Cell<Duration>,
    /// No timeout of any endpoint takes longer than this to wake a program.
    longest_timeout: Cell<Duration>,
    /// When a program last ran.
    last_run: Cell<Duration>,
    /// Turns in a row in which nothing has happened.
    idle_turns: Cell<u32>,
}

impl World {
    pub(super) fn new(seed: u64) -> Rc<Self> {
        static COUNT: AtomicU64 = AtomicU64::new(0);
        let nics = Nics::new(seed);
        let (executor, nodes, names, failure, longest_timeout, last_run, idle_turns) =
            Default::default();
        let world = Rc::new(Self {
            id: WorldId(COUNT.fetch_add(1, Ordering::Relaxed)),
            seed,
            rng: Rng::with_seed(nics.random()).into(),
            nics,
            executor,
            nodes,
            names,
            conditions: Conditions { delay: Duration::ZERO..=DELAY, loss: 0.0 }.into(),
            failure,
            time_limit: TIME_LIMIT.into(),
            longest_timeout,
            last_run,
            idle_turns,
        });
        WORLDS.with_borrow_mut(|worlds| worlds.insert(world.id.0, Rc::downgrade(&world)));
        world
    }

    /// Kills the programs, whose nodes would otherwise keep this alive.
    pub(super) fn end(&self) {
        _ = WORLDS.try_with(|worlds| worlds.borrow_mut().remove(&self.id.0));
        let count = self.nodes.borrow().len();
        for node in 0..count {
            self.kill(node);
            drop(
                self.with_node(node, |node| {
                    (node.program.take(), std::mem::take(&mut node.finders))
                }),
            );
        }
    }

    pub(super) fn id(&self) -> WorldId {
        self.id
    }

    pub(super) fn seed(&self) -> u64 {
        self.seed
    }

    pub(super) fn nics(&self) -> &Nics {
        &self.nics
    }

    pub(super) fn executor(&self) -> &Executor {
        &self.executor
    }

    pub(super) fn random(&self, range: Range<u64>) -> u64 {
        self.rng.borrow_mut().u64(range)
    }

    pub(super) fn set_time_limit(&self, limit: Duration) {
        self.time_limit.set(limit);
    }

    /// Has a run wait for at least `timeout` before it takes silence for a deadlock.
    pub(super) fn outlast(&self, timeout: Duration) {
        self.longest_timeout.update(|longest| longest.max(timeout));
    }

    // Nodes.

    fn with_node<R>(&self, node: usize, action: impl FnOnce(&mut NodeState) -> R) -> R {
        action(&mut self.nodes.borrow_mut()[node])
    }

    pub(super) fn add_node(&self, name: &str, program: Option<Program>, is_awaited: bool) -> usize {
        let (index, conditions) = (self.nodes.borrow().len(), self.conditions.borrow().clone());
        let is_new = self.names.borrow_mut().insert(name.into(), index).is_none();
        assert!(is_new, "two nodes are called {name:?}; give each its own name");
        self.nics.set_conditions(ip_of(index), conditions.clone());
        let (main, restarts, is_stopped, endpoints, address, finders) = Default::default();
        self.nodes.borrow_mut().push(NodeState {
            name: name.into(),
            program,
            is_awaited,
            main,
            restarts,
            is_stopped,
            conditions,
            endpoints,
            address,
            finders,
        });
        index
    }

    pub(super) fn name(&self, node: usize) -> String {
        self.with_node(node, |node| node.name.clone())
    }

    pub(super) fn index_of(&self, name: &str) -> Option<usize> {
        self.names.borrow().get(name).copied()
    }

    pub(super) fn restarts(&self, node: usize) -> u32 {
        self.with_node(node, |node| node.restarts)
    }

    /// Changes what the network does to the packets of one node, or of all.
    pub(super) fn change_conditions(&self, only: Option<usize>, change: impl Fn(&mut Conditions)) {
        let mut usual = self.conditions.borrow().clone();
        change(&mut usual);
        assert!(
            (0.0..=1.0).contains(&usual.loss),
            "a chance of loss is from 0 to 1, so 5% is 0.05"
        );
        assert!(!usual.delay.is_empty(), "a range of delays begins with the shorter");
        only.is_none().then(|| self.conditions.replace(usual));
        for (index, node) in self.nodes.borrow_mut().iter_mut().enumerate() {
            if only.is_none_or(|only| only == index) {
                change(&mut node.conditions);
                self.nics.set_conditions(ip_of(index), node.conditions.clone());
            }
        }
    }

    pub(super) fn adopt(&self, node: usize, endpoint: &Arc<Subject>) {
        let mut finders = self.with_node(node, |node| {
            node.endpoints.retain(|endpoint| endpoint.strong_count() > 0);
            node.endpoints.push(Arc::downgrade(endpoint));
            node.address.get_or_insert(endpoint.address());
            std::mem::take(&mut node.finders)
        });
        finders.drain().for_each(Waker::wake);
    }

    pub(super) fn poll_address(&self, node: usize, waker: &Waker) -> Poll<Address> {
        let mut waker = Some(waker.clone());
        self.with_node(node, |node| {
            node.address.is_none().then(|| node.finders.add(&mut waker));
            node.address.map_or(Poll::Pending, Poll::Ready)
        })
    }

    fn endpoints(&self, node: usize) -> Vec<Arc<Subject>> {
        self.with_node(node, |node| node.endpoints.iter().filter_map(sync::Weak::upgrade).collect())
    }

    pub(super) fn start(&self, node: usize, handle: Node) {
        if let Some(program) = self.with_node(node, |node| node.program.clone()) {
            let main = self.executor.spawn(node, program(handle));
            self.with_node(node, |node| node.main = Some(main));
        }
    }

    pub(super) fn set_stopped(&self, node: usize, is_stopped: bool) {
        self.with_node(node, |node| node.is_stopped = is_stopped);
    }

    pub(super) fn kill(&self, node: usize) {
        // With its NICs stopped, the endpoints that are dropped can tell nobody.
        for domain in self.endpoints(node).iter().flat_map(|endpoint| endpoint.domains()) {
            domain.if_usable(|engine| engine.stop_device_now("its node was killed"));
        }
        self.with_node(node, |node| {
            (node.main, node.address, node.is_stopped) = (None, None, false)
        });
        self.executor.cancel_all_of(node);
    }

    pub(super) fn restart(&self, node: usize, handle: Node) {
        self.kill(node);
        self.with_node(node, |node| node.restarts += 1);
        self.start(node, handle);
    }

    /// Does what the helper threads of a node would, and says whether more is to be done at once.
    pub(super) fn make_progress(&self, node: usize) -> bool {
        let mut is_busy = false;
        for domain in self.endpoints(node).iter().flat_map(|endpoint| endpoint.domains()) {
            // Each endpoint learns of a failure from its own timer.
            _ = domain.host().nic.serve();
            if domain.has_background_progress() || domain.is_handed_over() {
                let serve = |it: &mut Engine| (it.serve_unattended(), it.completions().tasks_due());
                let (next, tasks_due) = domain.if_usable(serve).unwrap_or_default();
                is_busy |= next == NextTurn::Now;
                (tasks_due > 0).then(|| domain.run_tasks());
            }
        }
        is_busy
    }

    pub(super) fn report(&self) -> Report {
        let process = |node| {
            let snapshots = self.endpoints(node).iter().map(|it| it.snapshot()).collect();
            let is_stopped = self.with_node(node, |node| node.is_stopped);
            let state = if is_stopped { ProcessState::Stopped } else { ProcessState::Running };
            Process { state, ..Process::new(&self.name(node), snapshots) }
        };
        let count = self.nodes.borrow().len();
        Report::new(
            (0..count)
                .map(process)
                .filter(|it| !it.endpoints.is_empty() || it.state == ProcessState::Stopped)
                .collect(),
        )
    }

    // Running.

    fn is_running(&self, node: usize) -> bool {
        !self.with_node(node, |node| node.is_stopped)
    }

    /// Gives every endpoint, program and NIC a chance to act, in an order that the seed decides.
    /// If none has for a while, time passes, but not beyond `end`.
    fn take_turn(&self, end: Duration) {
        let mut nodes = Vec::from_iter(0..self.nodes.borrow().len());
        self.rng.borrow_mut().shuffle(&mut nodes);
        let steps = self.random(1..8 * (nodes.len() as u64 + 1));
        let running = nodes.into_iter().filter(|&node| self.is_running(node));
        let mut is_busy = running.filter(|&node| self.make_progress(node)).count() > 0;

        self.executor.fire_timers(self.nics.now());
        if self.executor.depth() >= MAX_DEPTH {
            self.check_starvation();
        } else if !std::thread::panicking() {
            is_busy |= self.run_programs();
        }
        is_busy |= (0..steps).take_while(|_| self.nics.step()).count() > 0;

        // What one did in the last turn may be news to another in this one.
        self.idle_turns.update(|turns| if is_busy { 0 } else { turns.saturating_add(1) });
        if self.idle_turns.get() >= 2 {
            let now = self.nics.now();
            let pause = (now - self.last_run.get()).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
            let until = self.executor.next_timer().unwrap_or(end).min(end).saturating_sub(now);
            self.nics.pass(self.nics.time_to_next_event().unwrap_or(pause).min(pause).min(until));
        }
    }

    /// Polls the futures that have been woken, and says whether there were any.
    fn run_programs(&self) -> bool {
        let (mut runnable, mut has_run) = (self.executor.runnable(), false);
        self.rng.borrow_mut().shuffle(&mut runnable);
        for (id, node) in runnable {
            if !self.is_running(node) || self.failure.borrow().is_some() {
                continue;
            }
            has_run = true;
            if self.random(0..WAKES_PER_PREEMPTION.into()) == 0 {
                let delay = Duration::from_micros(1 << self.random(4..12));
                self.executor.postpone(id, self.nics.now() + delay);
                continue;
            }
            self.last_run.set(self.nics.now());
            match self.executor.poll(id) {
                Poll::Ready(Err(message)) => self.fail(node, message),
                Poll::Ready(Ok(()))
                    if self
                        .with_node(node, |node| node.main.take_if(|main| *main == id))
                        .is_some() =>
                {
                    self.executor.cancel_all_of(node);
                }
                _ => {}
            }
        }
        has_run
    }

    fn check_starvation(&self) {
        if self.nics.now() - self.last_run.get() > LONGEST_STARVATION
            && self.failure.borrow().is_none()
            && let Some((_, node)) =
                self.executor.runnable().into_iter().find(|it| self.is_running(it.1))
        {
            let why = "it cannot run while 64 other programs block in closing their endpoints; have \
                       those await their sends before they end";
            self.fail(node, why.into());
        }
    }

    /// A program that fails drops its endpoints first, and others run while those close. So a
    /// failure that is known already is likely to be a consequence of this one.
    fn fail(&self, node: usize, mut message: String) {
        if let Some(Failure { reason: Reason::Program { node, message: later }, .. }) =
            self.failure.take()
        {
            message += &format!("\nWhile its endpoints closed, {node} failed too: {later}");
        }
        self.failure
            .replace(Some(self.failure(Reason::Program { node: self.name(node), message })));
    }

    fn failure(&self, reason: Reason) -> Failure {
        Failure { seed: self.seed, time: self.nics.now(), reason }
    }

    /// Runs for `time`, or else until the awaited programs have ended.
    pub(super) fn run(&self, time: Option<Duration>) -> Result<(), Failure> {
        assert!(self.executor.depth() == 0, "a program cannot run its own simulation");
        let end = self.nics.now().saturating_add(time.unwrap_or(self.time_limit.get()));
        let is_unfinished = |node: &NodeState| node.is_awaited && node.main.is_some();
        let waiting = || {
            let nodes = self.nodes.borrow();
            nodes.iter().filter(|node| is_unfinished(node)).map(|node| node.name.clone()).collect()
        };
        self.last_run.set(self.nics.now());
        loop {
            self.failure.take().map_or(Ok(()), Err)?;
            let (now, has_ended) =
                (self.nics.now(), !self.nodes.borrow().iter().any(is_unfinished));
            // Closing has a timeout too, and peers with no connection are asked seldom.
            let patience = self.longest_timeout.get().saturating_add(Duration::from_secs(45));
            let is_stuck =
                now - self.last_run.get() > patience && self.executor.next_timer().is_none();
            match time {
                Some(_) if now >= end => return Ok(()),
                None if has_ended => return Ok(()),
                None if is_stuck && self.idle_turns.get() > 0 => {
                    return Err(self.failure(Reason::Deadlock {
                        waiting: waiting(),
                        report: self.report().into(),
                    }));
                }
                None if now >= end => {
                    return Err(self.failure(Reason::TimeLimit {
                        waiting: waiting(),
                        report: self.report().into(),
                    }));
                }
                _ => self.take_turn(end),
            }
        }
    }
}
