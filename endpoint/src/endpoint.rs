//! Opening and closing an endpoint, and what its contexts have in common.

use std::fmt;
use std::ops::Deref;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tagwire_hal::{LockError, Locked, ProcessLocal};

use crate::closing::Closing;
use crate::domain::Domain;
use crate::engine::{AddressTable, Engine, Options};
use crate::host::Host;
use crate::inspect::{Registration, Snapshot, Subject, TagField};
use crate::names::Listener;
use crate::{
    Address, Builder, Context, Device, Error, HostPort, Lookup, Peer, ProtectionDomain, Stats,
};

/// One party to tagged messaging. It dereferences to its first [`Context`], which has the
/// calls that send and receive. Any thread may make any call.
///
/// A message takes the oldest posted receive that fits, a receive takes the
/// oldest waiting message that fits, and one sender's messages never overtake
/// each other. Dropping an endpoint closes it.
pub struct Endpoint {
    /// While it has this, `tagwire inspect` finds it. It goes first, as that holds the device.
    _registration: ProcessLocal<Option<Registration>>,
    first: Context,
    /// The other named contexts.
    others: Vec<Context>,
    addresses: Arc<AddressTable>,
    connect_timeout: Option<Duration>,
    listeners: ProcessLocal<Mutex<Vec<Listener>>>,
    subject: Arc<Subject>,
    is_open: bool,
    prints_stats: bool,
}

impl Endpoint {
    /// Opens an endpoint with the settings of the environment.
    pub fn open() -> Result<Self, Error> {
        Self::builder().open()
    }

    /// Begins to choose an endpoint's settings.
    pub fn builder() -> Builder {
        Builder::new()
    }

    pub(crate) fn on_host(
        protection: &ProtectionDomain,
        options: Options,
        close_timeout: Duration,
        prints_stats: bool,
        tag_fields: Vec<TagField>,
    ) -> Result<Self, Error> {
        let host = protection.host();
        let (engines, addresses) = Engine::family(protection, options).map_err(Error::device)?;
        let attended = |engine| {
            let domain = Arc::new(Domain::new(engine, protection, options.limits(), close_timeout));
            host.helper.iter().for_each(|helper| helper.attend(&domain));
            Context::new(domain)
        };
        let mut others: Vec<_> = engines.into_iter().map(attended).collect();
        let domains = others.iter().map(|context| Arc::clone(context.domain())).collect();
        let subject = Arc::new(Subject::new(domains, Arc::clone(&addresses), &options, tag_fields));
        let registration = host.simulation.is_none().then(|| Registration::new(&subject));
        let _registration = ProcessLocal::new(registration.flatten());
        let (first, connect_timeout) = (others.remove(0), options.connect_timeout);
        let listeners = ProcessLocal::new(Mutex::default());
        Ok(Self {
            _registration,
            first,
            others,
            addresses,
            connect_timeout,
            listeners,
            subject,
            is_open: true,
            prints_stats,
        })
    }

    pub(crate) fn domains(&self) -> impl Iterator<Item = &Arc<Domain>> {
        std::iter::once(&self.first).chain(&self.others).map(Context::domain)
    }

    pub(crate) fn subject(&self) -> &Arc<Subject> {
        &self.subject
    }

    pub(crate) fn host(&self) -> &Arc<Host> {
        self.domain().host()
    }

    /// What peers need to reach this endpoint, and all its contexts.
    pub fn address(&self) -> Address {
        self.addresses.own()
    }

    /// Gives out its address on a TCP port until it closes, so that peers can insert that
    /// [`HostPort`] instead. A bare port is on loopback, and port 0 picks a free one.
    ///
    /// It returns the IP address and the port that it got. Whoever reaches them is answered.
    pub fn listen(&self, name: &str) -> Result<HostPort, Error> {
        self.host().check_process()?;
        self.host().check_names()?;
        let listener = Listener::open(name.parse()?, &self.address())?;
        let name = listener.name();
        Locked::new(&self.listeners).push(listener);
        Ok(name)
    }

    /// The NIC that it is on, which is never `auto`.
    pub fn device(&self) -> Device {
        self.host().device.clone()
    }

    /// How long it gives a peer to answer, unless that is for ever. A runtime
    /// can hold its own exchange of addresses to the same setting.
    pub fn connect_timeout(&self) -> Option<Duration> {
        self.connect_timeout
    }

    /// The context that senders reach by [`Peer::at`] with this `number`, if
    /// [`Builder::named_contexts`] asked for that many. Number 0 is the endpoint's first.
    pub fn named(&self, number: usize) -> Option<&Context> {
        number.checked_sub(1).map_or(Some(&self.first), |other| self.others.get(other))
    }

    /// Its counters.
    pub fn stats(&self) -> Stats {
        self.subject.stats()
    }

    /// What it waits for now, as `tagwire inspect` shows it. See [`crate::inspect`].
    pub fn snapshot(&self) -> Snapshot {
        self.subject.snapshot()
    }

    /// The peer with this address, the same one each time and on every context.
    /// Nothing is sent until it is used.
    ///
    /// A name is looked up each time, which blocks until its server answers or the connect
    /// timeout passes. A [`Lookup`] gets the address without blocking.
    pub fn insert(&self, address: &Address) -> Result<Peer, Error> {
        self.host().check_process()?;
        if let Some(name) = address.name() {
            self.host().check_names()?;
            return self.insert(&Lookup::start(name, self.connect_timeout).finish()?);
        }
        self.addresses.own().check_reach(address)?;
        self.addresses.insert(address)
    }

    /// The address of a peer, such as one that sent a message without having been inserted.
    pub fn address_of(&self, peer: Peer) -> Result<Address, Error> {
        self.host().check_process()?;
        self.addresses.resolve(peer).map(|(_, address)| address)
    }

    /// Forgets a peer and any failure of it, on every context. `peer` is stale afterwards.
    ///
    /// Sends that were accepted are still delivered, and receives that name it are withdrawn. The
    /// other side can go on sending, as any endpoint can that was never inserted.
    pub fn remove(&self, peer: Peer) -> Result<(), Error> {
        self.host().check_process()?;
        let (removed, successor) = self.addresses.remove(peer)?;
        let remove = |engine: &mut Engine| {
            engine.remove(removed, successor);
            Ok(())
        };
        let outcome = self.domains().try_for_each(|domain| domain.try_with(remove));
        self.addresses.unpin(successor);
        outcome
    }

    /// Whether the helper thread takes over by itself when polling stops. It does by default.
    ///
    /// If not, nothing moves between polls, except after [`Context::hand_over`].
    pub fn set_background_progress(&self, on: bool) {
        self.domains().for_each(|domain| domain.set_background_progress(on));
        self.host().wake_helper();
    }

    /// Withdraws the posted receives, ends the tasks, waits for outstanding sends, and tells
    /// the peers. Contexts and futures that outlast it get their completions, and accept no more.
    ///
    /// It fails if a message may not have been delivered and no completion that was read said so.
    /// In a forked child it does nothing.
    pub fn close(mut self) -> Result<(), Error> {
        verdict(self.shut_down()?.map(Closing::wait))
    }

    /// Like [`Endpoint::close`], for async code: it waits without blocking the executor's thread.
    ///
    /// Dropping the future is like dropping the endpoint, and blocks until that has closed.
    pub async fn close_async(mut self) -> Result<(), Error> {
        let Some(closing) = self.shut_down()? else { return Ok(()) };
        verdict(Some(closing.in_background().await))
    }

    /// The first step of [`Endpoint::close`], for a test that takes the steps itself.
    #[doc(hidden)]
    pub fn begin_close(&self) {
        self.domains().for_each(|domain| domain.with(Engine::begin_close));
    }

    /// Goes on with closing, and says whether that has ended.
    #[doc(hidden)]
    pub fn advance_close(&self) -> bool {
        self.domains().for_each(|domain| domain.poll(|_| ()));
        self.domains().filter(|domain| !domain.advance_close()).count() == 0
    }

    /// Gives up on the peers that are left, and counts the messages that may not have arrived.
    #[doc(hidden)]
    pub fn finish_close(&self) -> u64 {
        Closing::begin(&self.subject, Duration::ZERO, false).wait()
    }

    /// Begins to close, unless there is nothing to do.
    fn shut_down(&mut self) -> Result<Option<Closing>, Error> {
        // The endpoint is the parent's, and a forked child leaves it as it is.
        if !std::mem::take(&mut self.is_open) || self.host().check_process().is_err() {
            return Ok(None);
        }
        Locked::new(&self.listeners).clear();
        if self.domains().any(|domain| domain.is_poisoned()) {
            self.host().dismiss(self.subject.domains());
            return Err(Error::locked_out(LockError::Poisoned));
        }
        Ok(Some(Closing::begin(&self.subject, self.domain().close_timeout(), self.prints_stats)))
    }
}

fn verdict(undelivered: Option<u64>) -> Result<(), Error> {
    undelivered.filter(|&count| count > 0).map_or(Ok(()), |count| Err(Error::Undelivered(count)))
}

impl Deref for Endpoint {
    type Target = Context;

    #[inline]
    fn deref(&self) -> &Context {
        &self.first
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        let wait = |closing: Option<Closing>| closing?.unless_simulated().map(Closing::wait);
        if let Err(error) = self.shut_down().map(wait).and_then(verdict) {
            tagwire_hal::warn!("{error}");
        }
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Endpoint({} on {})", self.address(), self.device())
    }
}
