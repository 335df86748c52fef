//! Testing a protocol against delays, losses and crashes, in a way that can be replayed.
//!
//! A [`Simulation`] runs your programs, their endpoints and their NICs on one thread and on a
//! virtual clock. One seed decides every order and every fault, so a run that fails once fails
//! the same way again. The endpoints are the real ones, on emulated NICs.
//!
//! ```
//! use std::time::Duration;
//! use tagwire::{Selector, Simulation};
//!
//! Simulation::test(0..20, |simulation| {
//!     simulation.set_loss(0.05);
//!     simulation.spawn_server("server", async |node| {
//!         let endpoint = node.open()?;
//!         loop {
//!             let question = endpoint.receive_whole(Selector::tag(1)).await?;
//!             endpoint.send_whole(question.envelope.peer, 2, question.buffer).await?;
//!         }
//!     });
//!     simulation.spawn("client", async |node| {
//!         let endpoint = node.open()?;
//!         let server = endpoint.insert(&node.find("server").await?)?;
//!         endpoint.inject(server, 1, b"echo")?;
//!         let mut answers = endpoint.messages(Selector::tag(2).from(server));
//!         let answer = node.timeout(Duration::from_secs(5), answers.recv()).await;
//!         assert_eq!(*answer.flatten().ok_or("no answer")??.buffer, *b"echo");
//!         Ok(())
//!     });
//!     Ok(simulation.run()?)
//! });
//! ```
//!
//! A run replays only if the programs take all their time and chance from their [`Node`]. So use
//! no threads, no real clock, and no order of a `HashMap` or of [`crate::Key`]s, which depend on
//! where their memory lies.
//!
//! Programs share the one thread, so they must await and not block. An endpoint that a program
//! drops goes on closing while the others run, and so does one in [`crate::Endpoint::close_async`].

mod executor;
mod failure;
mod node;
mod world;

use std::ops::{Range, RangeInclusive};
use std::rc::Rc;
use std::time::Duration;

pub use self::failure::{Failure, Reason};
pub use self::node::Node;
use self::world::World;
pub(crate) use self::world::WorldId;
use crate::inspect::Report;

/// How a program ends. Any error ends the run.
pub type Outcome = Result<(), Box<dyn std::error::Error>>;

/// Hosts on a network, on one thread and one virtual clock. See [the module](self).
///
/// Dropping it kills the programs that still run. It panics if one has failed and no run has
/// returned that, and it prints the seed if the thread is panicking.
pub struct Simulation {
    world: Rc<World>,
}

impl Simulation {
    /// A network with no host yet, on which a packet takes up to 2 ms and none is lost.
    pub fn new(seed: u64) -> Self {
        Self { world: World::new(seed) }
    }

    /// Runs `test` on a new simulation for each of the `seeds`, or only for the seed in
    /// `TAGWIRE_SEED` if that is set.
    ///
    /// # Panics
    /// At the first seed that fails, which it names.
    #[track_caller]
    pub fn test(seeds: Range<u64>, mut test: impl FnMut(&Self) -> Outcome) {
        let chosen = crate::settings::chosen_seed().unwrap_or_else(|error| panic!("{error}"));
        for seed in chosen.into_iter().chain(seeds.filter(|_| chosen.is_none())) {
            let simulation = Self::new(seed);
            let mut outcome = test(&simulation);
            if outcome.is_ok() && simulation.world.is_forgotten() {
                outcome =
                    Err("its programs have never run; end the test with `Simulation::run`".into());
            }
            drop(simulation);
            match outcome.map_err(|error| error.downcast::<Failure>()) {
                Ok(()) => {}
                Err(Ok(failure)) => panic!("{failure}"),
                Err(Err(error)) => panic!("{error}\n{}", failure::how_to_replay(seed)),
            }
        }
    }

    /// The seed that it was made with.
    pub fn seed(&self) -> u64 {
        self.world.seed()
    }

    /// The virtual time since it began.
    pub fn now(&self) -> Duration {
        self.world.nics().now()
    }

    /// A number in `range` that the seed decides, such as the moment for a fault.
    pub fn random(&self, range: Range<u64>) -> u64 {
        self.world.random(range)
    }

    /// Adds a host that runs `program`, and runs it again after each [`Node::restart`].
    /// [`Simulation::run`] waits for it to end.
    ///
    /// # Panics
    /// If another node has that name.
    pub fn spawn(&self, name: &str, program: impl AsyncFn(Node) -> Outcome + 'static) -> Node {
        Node::with_program(&self.world, name, program, true)
    }

    /// Like [`Simulation::spawn`], for a program that need not end.
    pub fn spawn_server(
        &self,
        name: &str,
        program: impl AsyncFn(Node) -> Outcome + 'static,
    ) -> Node {
        Node::with_program(&self.world, name, program, false)
    }

    /// Adds a host with no program, whose endpoints the test opens and calls itself.
    pub fn add_node(&self, name: &str) -> Node {
        Node::add(&self.world, name, None, false)
    }

    /// Has each packet between hosts take a time in this range, from now on. Most are near its
    /// short end.
    pub fn set_delay(&self, delay: RangeInclusive<Duration>) {
        self.world.change_conditions(None, |conditions| conditions.delay = delay.clone());
    }

    /// Has each packet between hosts be lost with this `chance`, from 0 to 1. The NICs send it
    /// again, so programs see a delay, unless nothing gets through for the peer timeout.
    pub fn set_loss(&self, chance: f64) {
        self.world.change_conditions(None, |conditions| conditions.loss = chance);
    }

    /// How much virtual time one [`Simulation::run`] may take. The default is ten minutes.
    pub fn set_time_limit(&self, limit: Duration) {
        self.world.set_time_limit(limit);
    }

    /// Runs until each program of [`Simulation::spawn`] has ended or has been killed.
    ///
    /// It fails as soon as a program fails or panics. If they all wait for something that cannot
    /// come, it fails at once in real time, and says what each waits for.
    pub fn run(&self) -> Result<(), Failure> {
        self.world.run()
    }

    /// Runs for this much virtual time, whether the programs end or wait.
    pub fn run_for(&self, time: Duration) -> Result<(), Failure> {
        self.world.run_for(time)
    }

    /// What every endpoint waits for now.
    pub fn report(&self) -> Report {
        self.world.report()
    }

    /// Has one NIC do one small thing, and says whether any had something to do. With
    /// [`Simulation::pass`] and [`Node::make_progress`], a test can choose a schedule itself.
    pub fn step(&self) -> bool {
        self.world.nics().step()
    }

    /// Has the NICs take a few steps, and then lets `time` pass. No program or endpoint runs.
    pub fn pass(&self, time: Duration) {
        self.world.nics().pass(time);
    }

    /// The NICs, for the project's own tests of what lies below an endpoint.
    #[doc(hidden)]
    pub fn nics(&self) -> &tagwire_emulator::Simulation {
        self.world.nics()
    }
}

impl Drop for Simulation {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}", failure::how_to_replay(self.seed()));
        }
        self.world.end();
        if let (false, Err(failure)) = (std::thread::panicking(), self.world.check()) {
            panic!("{failure}");
        }
    }
}

impl std::fmt::Debug for Simulation {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Simulation(seed {} at {:?})", self.seed(), self.now())
    }
}
