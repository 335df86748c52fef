//! One simulated host: what its program can do, and what can be done to it.

use std::ops::{Range, RangeInclusive};
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::sync::Arc;
use std::task::{self, Poll};
use std::time::Duration;

use tagwire_emulator::{Config, EmulatedDevice, Net};

use super::Outcome;
use super::executor::Id;
use super::world::{Program, World, ip_of};
use crate::backend::Backend;
use crate::emulator_options::EmulatorOptions;
use crate::host::Host;
use crate::settings::Choice;
use crate::{Address, Builder, Endpoint, Error, ProtectionDomain, SettingError};

/// A host of a [`super::Simulation`]. Its program is given one, and so is the test.
///
/// ```
/// use std::time::Duration;
///
/// let simulation = tagwire::Simulation::new(1);
/// let worker = simulation.spawn("worker", async |node| {
///     let _endpoint = node.open()?;
///     node.sleep(Duration::from_secs(60)).await;
///     Ok(())
/// });
/// simulation.run_for(Duration::from_secs(10))?;
/// worker.restart();
/// simulation.run()?;
/// assert!(simulation.now() >= Duration::from_secs(70));
/// # Ok::<(), tagwire::simulation::Failure>(())
/// ```
#[derive(Clone)]
pub struct Node {
    world: Rc<World>,
    index: usize,
}

impl Node {
    pub(super) fn add(
        world: &Rc<World>,
        name: &str,
        program: Option<Program>,
        is_awaited: bool,
    ) -> Self {
        Self { world: Rc::clone(world), index: world.add_node(name, program, is_awaited) }
    }

    pub(super) fn with_program(
        world: &Rc<World>,
        name: &str,
        program: impl AsyncFn(Self) -> Outcome + 'static,
        is_awaited: bool,
    ) -> Self {
        let program = Rc::new(program);
        let start: Program = Rc::new(move |node| {
            let program = Rc::clone(&program);
            Box::pin(async move { program(node).await })
        });
        let node = Self::add(world, name, Some(start), is_awaited);
        world.start(node.index, node.clone());
        node
    }

    // What its program does.

    /// The name that it was given.
    pub fn name(&self) -> String {
        self.world.name(self.index)
    }

    /// How often it has been restarted.
    pub fn restarts(&self) -> u32 {
        self.world.restarts(self.index)
    }

    /// Opens an endpoint with the default settings, on a NIC of its own.
    pub fn open(&self) -> Result<Endpoint, Error> {
        self.open_with(Endpoint::builder())
    }

    /// Opens an endpoint with these settings. If they name an emulated device, its NIC has that
    /// one's tag list and fault plan, as in `emu:tags=4,faults=rnr=5%`.
    ///
    /// The variables for the device, offload and timeouts are ignored, so that a seed replays anywhere.
    pub fn open_with(&self, builder: Builder) -> Result<Endpoint, Error> {
        let builder = builder.with_defaults();
        let (connect_timeout, peer_timeout) = builder.timeouts()?;
        // Like a card, it gives up on a silent peer after the peer timeout.
        let mut net = Net::on(ip_of(self.index).to_string());
        (net.shares_memory, net.max_silence) = (false, peer_timeout);
        let mut config: Config =
            builder.own_device().and_then(|it| it.0.config()).unwrap_or_default();
        config.net = Some(net);
        config.faults.mix_into_seed(self.world.random(0..u64::MAX));

        self.world.note_timeouts(connect_timeout.unwrap_or_default(), peer_timeout);
        let tags = config.tags;
        let device = self.world.nics().add_nic(config);
        let device = device.map_err(tagwire_hal::Error::system("start the emulator"));
        self.open_on(builder, device.map_err(Error::device)?, tags)
    }

    /// Opens an endpoint on a NIC that the project's own tests have made, with a list of up to `tags`.
    #[doc(hidden)]
    pub fn open_on(
        &self,
        builder: Builder,
        device: EmulatedDevice,
        tags: u16,
    ) -> Result<Endpoint, Error> {
        let ethernet = device.ethernet().is_some();
        let choice =
            Choice::Emulated(EmulatorOptions { tags, ethernet, ..Default::default() }.into());
        Ok(self.adopt(builder.open_with(|| {
            // What a mapping cache holds depends on the allocator, and so would not replay.
            let host = Host::start(Backend::Emulated(device), choice, Some(self.world.id()), 0);
            Ok(ProtectionDomain::default_of(Arc::new(host.map_err(Error::device)?)))
        })?))
    }

    /// Opens another endpoint on the NIC of `other`, which is one of this node's.
    pub fn open_beside(&self, builder: Builder, other: &Endpoint) -> Result<Endpoint, Error> {
        Ok(self
            .adopt(builder.with_defaults().open_with(|| Ok(other.domain().protection().clone()))?))
    }

    fn adopt(&self, endpoint: Endpoint) -> Endpoint {
        self.world.adopt(self.index, endpoint.subject());
        endpoint
    }

    /// The address of the first endpoint that the node called `name` has opened since it last
    /// started. It waits until there is one, as a launcher's exchange of addresses would. A node
    /// that has been killed keeps that address until it restarts.
    pub async fn find(&self, name: &str) -> Result<Address, Error> {
        let unknown = || SettingError::new("a node's name", name, "one that `spawn` was given");
        let index = self.world.index_of(name).ok_or_else(unknown)?;
        Ok(std::future::poll_fn(|task| self.world.poll_address(index, task.waker())).await)
    }

    /// Runs `future` beside the program. It ends with the program, and its error ends the run.
    pub fn spawn(&self, future: impl Future<Output = Outcome> + 'static) {
        self.world.executor().spawn(self.index, Box::pin(future));
    }

    /// The virtual time since the simulation began.
    pub fn now(&self) -> Duration {
        self.world.nics().now()
    }

    /// Waits for at least this much virtual time.
    pub fn sleep(&self, time: Duration) -> impl Future<Output = ()> + use<> {
        let timer = (self.now().saturating_add(time), self.world.executor().new_id());
        Sleep { world: Rc::clone(&self.world), timer, has_yielded: false }
    }

    /// What `future` gives, unless this much virtual time passes first.
    pub async fn timeout<T>(&self, time: Duration, future: impl Future<Output = T>) -> Option<T> {
        let (mut future, mut sleep) = (pin!(future), pin!(self.sleep(time)));
        std::future::poll_fn(|task| match future.as_mut().poll(task) {
            Poll::Ready(output) => Poll::Ready(Some(output)),
            Poll::Pending => sleep.as_mut().poll(task).map(|()| None),
        })
        .await
    }

    /// A number in `range` that the seed decides.
    pub fn random(&self, range: Range<u64>) -> u64 {
        self.world.random(range)
    }

    // What is done to it.

    /// Has the packets that it sends take a time in this range.
    pub fn set_delay(&self, delay: RangeInclusive<Duration>) {
        self.world
            .change_conditions(Some(self.index), |conditions| conditions.delay = delay.clone());
    }

    /// Has each packet that it sends be lost with this `chance`, from 0 to 1.
    pub fn set_loss(&self, chance: f64) {
        self.world.change_conditions(Some(self.index), |conditions| conditions.loss = chance);
    }

    /// Loses all packets between it and `other`. After the peer timeout, each has lost the other.
    pub fn partition(&self, other: &Self) {
        self.world.nics().set_partitioned([self.index, other.index].map(ip_of), true);
    }

    /// Ends a partition. Endpoints that have lost each other by then still have to reconnect.
    pub fn heal(&self, other: &Self) {
        self.world.nics().set_partitioned([self.index, other.index].map(ip_of), false);
    }

    /// Stops its program and its endpoints, as `SIGSTOP` would. Its NICs go on, as cards do.
    pub fn stop(&self) {
        self.world.set_stopped(self.index, true);
    }

    /// Lets it go on after [`Node::stop`].
    pub fn resume(&self) {
        self.world.set_stopped(self.index, false);
    }

    /// Ends its program without a word to its peers, as `SIGKILL` would.
    pub fn kill(&self) {
        self.world.kill(self.index);
    }

    /// Kills it, and starts its program again. Its new endpoints have new addresses.
    pub fn restart(&self) {
        self.world.restart(self.index, self.clone());
    }

    /// Gives its endpoints the turn that their helper thread would. A run does this by itself.
    pub fn make_progress(&self) {
        self.world.make_progress(self.index);
    }
}

impl std::fmt::Debug for Node {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Node").field(&self.name()).finish()
    }
}

struct Sleep {
    world: Rc<World>,
    timer: (Duration, Id),
    /// Even the shortest sleep lets the others run.
    has_yielded: bool,
}

impl Future for Sleep {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, task: &mut task::Context<'_>) -> Poll<()> {
        if std::mem::replace(&mut self.has_yielded, true) && self.world.nics().now() >= self.timer.0
        {
            return Poll::Ready(());
        }
        self.world.executor().set_timer(self.timer, Some(task.waker().clone()));
        Poll::Pending
    }
}

impl Drop for Sleep {
    fn drop(&mut self) {
        self.world.executor().set_timer(self.timer, None);
    }
}
