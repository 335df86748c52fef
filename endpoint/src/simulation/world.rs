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
use tagwire_emulator::{Conditions, EmulatedDevice, Simulation as Nics};

use super::executor::{BoxedFuture, Executor, Id};
use super::{Failure, Node, Reason};
use crate::Address;
use crate::closing::Closing;
use crate::engine::{Engine, NextTurn};
use crate::inspect::{
    Cause, Finding, Process, ProcessState, ReceiveKind, Report, Snapshot, Subject, Wait,
};
use crate::wakers::Wakers;

const DELAY: Duration = Duration::from_millis(2);
const TIME_LIMIT: Duration = Duration::from_secs(600);
/// While nothing happens, time passes in steps that double from the first of these to the second,
/// which is the longest that a helper thread sleeps.
const SHORTEST_PAUSE: Duration = Duration::from_micros(100);
const LONGEST_PAUSE: Duration = Duration::from_millis(100);
/// A NIC's timer is late by so small a part of a peer timeout that it loses no peer.
const SLACKS_PER_TIMEOUT: u32 = 128;
/// One wake-up in so many is late, as if the kernel had run something else.
const WAKES_PER_PREEMPTION: u32 = 8;
/// While one program blocks, the others cannot run. After this long they would seem to have hung.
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
            self.world().is_none_or(|world| world.caller.get().is_none()),
            "a simulated program has blocked the only thread; await `next` or `count_reached` \
             instead of calling `wait` or `wait_for_count`"
        );
        self.take_turn();
    }

    /// Goes on with a program's close in its turns. One of the test's own is given back.
    pub(crate) fn take_over(self, closing: Closing) -> Option<Closing> {
        let Some(world) = self.world().filter(|world| world.caller.get().is_some()) else {
            return Some(closing);
        };
        let is_it = |it: &sync::Weak<Subject>| it.as_ptr() == Arc::as_ptr(closing.endpoint());
        let mut nodes = world.nodes.borrow_mut();
        let node = nodes.iter_mut().find(|node| node.endpoints.iter().any(is_it));
        node.expect("its node has opened it").closings.push(closing);
        None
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
    /// A node has not ended until these have.
    closings: Vec<Closing>,
    /// That of its first endpoint, and who waits for it.
    address: Option<Address>,
    finders: Wakers,
}

impl NodeState {
    fn is_unfinished(&self) -> bool {
        self.is_awaited && (self.main.is_some() || !self.closings.is_empty())
    }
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
    /// The shortest peer timeout of any endpoint.
    shortest_timeout: Cell<Duration>,
    /// The node whose code is running, unless that is the test's.
    caller: Cell<Option<usize>>,
    /// When a program last ran, or messages were last seen to move.
    last_run: Cell<Duration>,
    /// Turns in a row in which nothing has happened.
    idle_turns: Cell<u32>,
    has_taken_turn: Cell<bool>,
}

impl World {
    pub(super) fn new(seed: u64) -> Rc<Self> {
        static COUNT: AtomicU64 = AtomicU64::new(0);
        let nics = Nics::new(seed);
        let (executor, nodes, names, failure, longest_timeout, caller, last_run, idle_turns) =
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
            shortest_timeout: Duration::MAX.into(),
            caller,
            last_run,
            idle_turns,
            has_taken_turn: false.into(),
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
            drop(self.with_node(node, |node| {
                (
                    node.program.take(),
                    std::mem::take(&mut node.finders),
                    std::mem::take(&mut node.closings),
                )
            }));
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

    /// Has a run outlast an endpoint's timeouts before it takes silence for a deadlock.
    pub(super) fn note_timeouts(&self, connect: Duration, peer: Duration) {
        self.longest_timeout.update(|longest| longest.max(connect.saturating_add(4 * peer)));
        self.shortest_timeout.update(|shortest| shortest.min(peer));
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
        let (main, restarts, is_stopped, endpoints, closings, address, finders) =
            Default::default();
        self.nodes.borrow_mut().push(NodeState {
            name: name.into(),
            program,
            is_awaited,
            main,
            restarts,
            is_stopped,
            conditions,
            endpoints,
            closings,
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
        self.skip_time_if_stopped(node);
        self.with_node(node, |node| node.is_stopped = is_stopped);
    }

    /// As in a real process, the time for which a node is stopped counts towards no timeout.
    fn skip_time_if_stopped(&self, node: usize) {
        if !self.is_running(node) {
            for endpoint in self.endpoints(node) {
                endpoint.host().nic.device().emulated().map(EmulatedDevice::skip_host_time);
            }
        }
    }

    pub(super) fn kill(&self, node: usize) {
        // With its NICs stopped, the endpoints that are dropped can tell nobody.
        for domain in self.endpoints(node).iter().flat_map(|endpoint| endpoint.domains()) {
            domain.if_usable(|engine| engine.stop_device_now("its node was killed"));
        }
        self.with_node(node, |node| (node.main, node.is_stopped) = (None, false));
        self.executor.cancel_all_of(node);
    }

    pub(super) fn restart(&self, node: usize, handle: Node) {
        self.kill(node);
        self.with_node(node, |node| (node.address, node.restarts) = (None, node.restarts + 1));
        self.start(node, handle);
    }

    /// Does what the helper threads of a node would, and says whether more is to be done at once.
    pub(super) fn make_progress(&self, node: usize) -> bool {
        self.as_caller(node, || self.advance_closings(node) | self.serve(node))
    }

    fn as_caller<R>(&self, node: usize, action: impl FnOnce() -> R) -> R {
        let outer = self.caller.replace(Some(node));
        (action(), self.caller.set(outer)).0
    }

    /// Says whether any has ended.
    fn advance_closings(&self, node: usize) -> bool {
        let mut closings = self.with_node(node, |node| std::mem::take(&mut node.closings));
        let has_ended = closings.extract_if(.., |it| it.advance().is_some()).count() > 0;
        closings.iter().flat_map(|it| it.endpoint().domains()).for_each(|it| it.hand_over());
        self.with_node(node, |node| node.closings.append(&mut closings));
        has_ended
    }

    fn serve(&self, node: usize) -> bool {
        let mut is_busy = false;
        for domain in self.endpoints(node).iter().flat_map(|endpoint| endpoint.domains()) {
            // Each endpoint learns of a failure from its own timer.
            _ = domain.host().nic.serve();
            if domain.has_background_progress() || domain.is_handed_over() {
                let serve = |it: &mut Engine| {
                    (it.serve_unattended(domain.polls()), it.completions().tasks_due())
                };
                let (next, tasks_due) = domain.if_usable(serve).unwrap_or_default();
                is_busy |= next == NextTurn::Now;
                (tasks_due > 0).then(|| domain.run_tasks());
            }
        }
        is_busy
    }

    pub(super) fn report(&self) -> Report {
        let process = |node| {
            self.skip_time_if_stopped(node);
            let snapshots = self.endpoints(node).iter().map(|it| it.snapshot()).collect();
            let is_stopped = self.with_node(node, |node| node.is_stopped);
            let state = if is_stopped { ProcessState::Stopped } else { ProcessState::Running };
            Process { state, ..Process::new(&self.name(node), snapshots) }
        };
        let count = self.nodes.borrow().len();
        let mut report = Report::new(
            (0..count)
                .map(process)
                .filter(|it| !it.endpoints.is_empty() || it.state == ProcessState::Stopped)
                .collect(),
        );
        for node in self.nodes.borrow().iter().filter(|node| !node.finders.is_empty()) {
            let text = format!("`find` was called for {}, which has opened no endpoint", node.name);
            report.findings.push(Finding { cause: Cause::DeadPeer, text });
        }
        report.findings.sort_by_key(|finding| finding.cause);
        report
    }

    // Running.

    fn is_running(&self, node: usize) -> bool {
        !self.with_node(node, |node| node.is_stopped)
    }

    /// Gives every endpoint, program and NIC a chance to act, in an order that the seed decides.
    /// If none has for a while, time passes, but not beyond `end`.
    fn take_turn(&self, end: Duration) {
        self.has_taken_turn.set(true);
        let mut nodes = Vec::from_iter(0..self.nodes.borrow().len());
        self.rng.borrow_mut().shuffle(&mut nodes);
        let steps = self.random(1..8 * (nodes.len() as u64 + 1));
        let running = nodes.into_iter().filter(|&node| self.is_running(node));
        let mut is_busy = running.filter(|&node| self.make_progress(node)).count() > 0;

        self.executor.fire_timers(self.nics.now());
        if let Some(blocker) = self.caller.get() {
            self.check_starvation(blocker);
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
            let next = self.nics.time_to_next_event().unwrap_or(pause);
            self.nics.pass(next.max(self.timer_slack(pause)).min(pause).min(until));
        }
    }

    /// How late a NIC's timer may end. A NIC asks a stopped node for room a thousand times a
    /// second, and to go through all that would take as long as it really does.
    fn timer_slack(&self, pause: Duration) -> Duration {
        let has_stopped_node = self.nodes.borrow().iter().any(|node| node.is_stopped);
        if !has_stopped_node || self.nics.has_packets_in_flight() {
            return Duration::ZERO;
        }
        pause.min(self.shortest_timeout.get() / SLACKS_PER_TIMEOUT)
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
            self.as_caller(node, || self.poll(id, node));
        }
        has_run
    }

    fn poll(&self, id: Id, node: usize) {
        let Poll::Ready(outcome) = self.executor.poll(id) else { return };
        if let Err(message) = outcome {
            self.fail(node, message);
        } else if self.with_node(node, |node| node.main.take_if(|main| *main == id)).is_some() {
            self.executor.cancel_all_of(node);
        }
    }

    fn check_starvation(&self, blocker: usize) {
        if self.nics.now() - self.last_run.get() > LONGEST_STARVATION
            && self.executor.runnable().into_iter().any(|(_, node)| self.is_running(node))
        {
            let why = "it has blocked the only thread in a `close`, while other programs had to \
                       run; await `close_async` instead, or just drop what is to be closed";
            self.fail(blocker, why.into());
        }
    }

    fn fail(&self, node: usize, message: String) {
        let failure = self.failure(Reason::Program { node: self.name(node), message });
        self.failure.borrow_mut().get_or_insert(failure);
    }

    /// Gives the failure of a program, if there is one that nobody has been told of.
    pub(super) fn check(&self) -> Result<(), Failure> {
        self.failure.take().map_or(Ok(()), Err)
    }

    /// Whether a program was spawned, and the test has never let it run.
    pub(super) fn is_forgotten(&self) -> bool {
        !self.has_taken_turn.get() && !self.waiting().is_empty()
    }

    fn failure(&self, reason: Reason) -> Failure {
        Failure { seed: self.seed, time: self.nics.now(), reason }
    }

    fn waiting(&self) -> Vec<String> {
        let nodes = self.nodes.borrow();
        nodes.iter().filter(|node| node.is_unfinished()).map(|node| node.name.clone()).collect()
    }

    fn begin_run(&self) {
        assert!(self.caller.get().is_none(), "a program cannot run its own simulation");
        self.last_run.set(self.nics.now());
    }

    pub(super) fn run_for(&self, time: Duration) -> Result<(), Failure> {
        self.begin_run();
        let end = self.nics.now().saturating_add(time);
        while self.check().map(|()| self.nics.now() < end)? {
            self.take_turn(end);
        }
        Ok(())
    }

    /// Runs until the awaited programs have ended.
    pub(super) fn run(&self) -> Result<(), Failure> {
        self.begin_run();
        let end = self.nics.now().saturating_add(self.time_limit.get());
        while self.check().map(|()| self.nodes.borrow().iter().any(NodeState::is_unfinished))? {
            let (now, has_timer) = (self.nics.now(), self.executor.next_timer().is_some());
            // With nothing in sight at the limit, it goes on until it knows whether that is a deadlock.
            if now >= end && (has_timer || self.last_run.get() >= end) {
                let (waiting, report) = (self.waiting(), self.report().into());
                return Err(self.failure(Reason::TimeLimit { waiting, report }));
            }
            // Closing has a timeout too, and peers with no connection are asked seldom.
            let patience = self.longest_timeout.get().saturating_add(Duration::from_secs(45));
            if now - self.last_run.get() > patience && !has_timer && self.idle_turns.get() > 0 {
                let (waiting, report) = (self.waiting(), self.report());
                if !has_traffic(&report, patience) {
                    return Err(self.failure(Reason::Deadlock { waiting, report: report.into() }));
                }
                self.last_run.set(now);
            }
            self.take_turn(if now < end { end } else { Duration::MAX });
        }
        Ok(())
    }
}

/// Whether messages have moved within `time`, or are on their way, though no program has run.
fn has_traffic(report: &Report, time: Duration) -> bool {
    // A stopped node posts no buffers, so a NIC may wait for it for ever.
    let may_stall = report.processes.iter().any(|it| it.state == ProcessState::Stopped);
    let is_moving = |it: &Snapshot| {
        it.receives.items.iter().any(|it| it.kind == ReceiveKind::Matched)
            || it.sends.items.iter().any(|it| it.waits_for == Wait::Acknowledgement)
    };
    let running = report.processes.iter().filter(|it| it.state != ProcessState::Stopped);
    let mut snapshots = running.flat_map(|it| &it.snapshots);
    snapshots.any(|it| it.quiet_seconds < time.as_secs_f64() / 2.0 || (!may_stall && is_moving(it)))
}
