//! The calls that a runtime makes.

use std::fmt;
use std::io::Write;
use std::sync::Arc;
use std::time::Duration;

use crate::domain::Domain;
use crate::engine::{Claimed, Engine, Options};
use crate::host::Host;
use crate::{
    Address, Buffer, Builder, Completion, Device, Envelope, Error, Peer, Rejected, Request,
    Selector, Stats,
};

/// One party to tagged messaging. Any thread may make any call.
///
/// A message takes the oldest posted receive that fits, a receive takes the
/// oldest waiting message that fits, and one sender's messages never overtake
/// each other. Dropping an endpoint closes it.
pub struct Endpoint {
    // Fields drop in order: the queues go before their device.
    pub(crate) domain: Arc<Domain>,
    pub(crate) host: Arc<Host>,
    address: Address,
    /// Taken when the endpoint closes.
    close_timeout: Option<Duration>,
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

    pub(crate) fn start(
        host: Arc<Host>,
        options: Options,
        close_timeout: Duration,
        prints_stats: bool,
    ) -> Result<Self, Error> {
        let engine = Engine::new(&host.nic, host.tags(), options).map_err(Error::device)?;
        let address = engine.address();
        let domain = Arc::new(Domain::new(engine));
        host.helper.iter().for_each(|helper| helper.attend(&domain));
        Ok(Self { domain, host, address, close_timeout: Some(close_timeout), prints_stats })
    }

    /// What peers need to reach this endpoint.
    pub fn address(&self) -> Address {
        self.address
    }

    /// The NIC that it is on, which is never `auto`.
    pub fn device(&self) -> Device {
        self.host.device.clone()
    }

    /// How long it gives a peer to answer, unless that is for ever. A runtime
    /// can hold its own exchange of addresses to the same setting.
    pub fn connect_timeout(&self) -> Option<Duration> {
        self.domain.with(|engine| engine.connect_timeout())
    }

    /// Its counters.
    pub fn stats(&self) -> Stats {
        self.domain.with(|engine| engine.stats())
    }

    /// The peer with this address, the same one each time. Nothing is sent until it is used.
    pub fn insert(&self, address: &Address) -> Result<Peer, Error> {
        self.address.check_reach(address)?;
        Ok(self.domain.with(|engine| engine.insert(address)))
    }

    /// The address of a peer, such as one that sent a message without having been inserted.
    pub fn address_of(&self, peer: Peer) -> Result<Address, Error> {
        self.domain.with(|engine| engine.address_of(peer))
    }

    /// A registered buffer of `len` zeros. That takes a system call and a
    /// firmware command, so keep it for many messages.
    ///
    /// A peer that was once sent a large message from it can read it for as long as it exists.
    pub fn allocate(&self, len: usize) -> Result<Buffer, Error> {
        Buffer::registered(&self.host, len)
    }

    /// Starts to send `buffer`. Its completion carries `token`.
    ///
    /// A send of up to 8 KiB usually completes when the peer's NIC has it. A
    /// longer one, or one to a peer with no room, completes once it is received.
    #[inline]
    pub fn send(
        &self,
        peer: Peer,
        tag: u64,
        buffer: impl Into<Buffer>,
        token: u64,
    ) -> Result<(), Rejected> {
        let buffer = buffer.into();
        self.domain.with(|engine| engine.send(peer, tag, buffer, token))
    }

    /// Sends a copy of up to [`crate::MAX_INJECT`] bytes, with no completion.
    ///
    /// If the peer fails first, later calls for that peer and [`Endpoint::close`] say so.
    #[inline]
    pub fn inject(&self, peer: Peer, tag: u64, bytes: &[u8]) -> Result<(), Error> {
        self.domain.with(|engine| engine.inject(peer, tag, bytes))
    }

    /// Posts `buffer` for the first message that fits `selector`. Its completion carries `token`.
    #[inline]
    pub fn receive(
        &self,
        selector: Selector,
        buffer: impl Into<Buffer>,
        token: u64,
    ) -> Result<Request, Rejected> {
        let buffer = buffer.into();
        self.domain.with(|engine| engine.receive(selector, buffer, token))
    }

    /// Asks that a receive be withdrawn. It still completes exactly once: with
    /// [`Error::Cancelled`], or with its message if that came first.
    pub fn cancel(&self, request: Request) {
        self.domain.with(|engine| engine.cancel(request));
    }

    /// The message that a receive for `selector` would take now, if one is waiting.
    pub fn probe(&self, selector: Selector) -> Result<Option<Envelope>, Error> {
        self.domain.poll(true, |engine| engine.probe(selector))
    }

    /// Like [`Endpoint::probe`], but takes the message, so that no other receive can.
    pub fn claim(&self, selector: Selector) -> Result<Option<Claim<'_>>, Error> {
        let claimed = self.domain.poll(true, |engine| engine.claim(selector))?;
        Ok(claimed.map(|claimed| Claim {
            endpoint: self,
            envelope: claimed.envelope(),
            claimed: Some(claimed),
        }))
    }

    /// Makes progress, and gives the oldest unread completion. It does not block.
    #[inline]
    pub fn poll(&self) -> Option<Completion> {
        self.domain.poll(
            false,
            #[inline(always)]
            |engine| engine.next_completion(),
        )
    }

    /// Like [`Endpoint::poll`], but waits up to `timeout`, asleep after the first half millisecond.
    pub fn wait(&self, timeout: Duration) -> Option<Completion> {
        self.domain.block_on(&self.host, timeout, Engine::next_completion)
    }

    /// Withdraws the posted receives, waits for outstanding sends, and tells the peers.
    ///
    /// It fails if a message may not have been delivered and no completion that was read said so.
    pub fn close(mut self) -> Result<(), Error> {
        self.shut_down()
    }

    fn shut_down(&mut self) -> Result<(), Error> {
        let Some(timeout) = self.close_timeout.take() else { return Ok(()) };
        let mut undelivered = 0;
        if !self.domain.is_poisoned() {
            self.domain.with(Engine::begin_close);
            self.domain
                .block_on(&self.host, timeout, |engine| engine.advance_close().then_some(()));
            undelivered = self.domain.with(Engine::finish_close);
            if self.prints_stats {
                self.print_stats();
            }
        }
        self.host.helper.iter().for_each(|helper| helper.dismiss(&self.domain));
        if undelivered == 0 { Ok(()) } else { Err(Error::Undelivered(undelivered)) }
    }

    fn print_stats(&self) {
        let mut line = serde_json::json!(self.stats());
        line["device"] = self.device().to_string().into();
        // One write, so that the lines of several ranks do not mix.
        let _ = std::io::stderr().write_all(format!("{line}\n").as_bytes());
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        if let Err(error) = self.shut_down() {
            log::warn!("{error}");
        }
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Endpoint({} on {})", self.address, self.host.device)
    }
}

/// A message that only this can receive. Dropping it discards the message, and the sender completes.
#[must_use = "dropping a claim discards its message"]
pub struct Claim<'a> {
    endpoint: &'a Endpoint,
    envelope: Envelope,
    claimed: Option<Claimed>,
}

impl Claim<'_> {
    /// The message's sender, tag and length.
    pub fn envelope(&self) -> Envelope {
        self.envelope
    }

    /// Receives the message into `buffer`. Its completion carries `token`.
    pub fn receive(mut self, buffer: impl Into<Buffer>, token: u64) {
        self.settle(buffer.into(), Some(token));
    }

    fn settle(&mut self, buffer: Buffer, token: Option<u64>) {
        if let Some(claimed) = self.claimed.take() {
            self.endpoint.domain.with(|engine| engine.receive_claimed(claimed, buffer, token));
        }
    }
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        if !self.endpoint.domain.is_poisoned() {
            self.settle(Buffer::default(), None);
        }
    }
}

impl fmt::Debug for Claim<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Claim").field(&self.envelope).finish()
    }
}
