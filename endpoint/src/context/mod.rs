//! The calls that start operations.

mod claim;
mod future;
mod transfers;
mod waiting;

use std::fmt;
use std::mem::ManuallyDrop;
use std::sync::{Arc, OnceLock};
use std::task::Poll;
use std::time::Duration;

use tagwire_hal::Signal;

pub use self::claim::Claim;
pub use self::future::Operation;
use crate::domain::Domain;
use crate::engine::{Callback, EAGER_MAX, Engine, Injector, ONE_BLOCK, Ticket};
use crate::{
    Buffer, Envelope, Error, Header, Limits, MAX_INJECT, Peer, Rejected, Request, Selector,
};

/// Where operations are posted, and where their completions come. Any thread may make any call.
///
/// An [`crate::Endpoint`] is its own first context. [`Context::share`] gives more that take
/// the same messages, and [`crate::Builder::named_contexts`] some that senders choose between.
///
/// Dropping one withdraws its receives and throws its completions away. Its sends go on.
pub struct Context {
    pub(crate) domain: Arc<Domain>,
    queue: u32,
    /// Tells its queue from later ones with the same number.
    serial: u32,
    /// It is lent to a task's callback, which progress is running already.
    in_task: bool,
    signal: OnceLock<Arc<Signal>>,
}

impl Context {
    pub(crate) fn new(domain: Arc<Domain>) -> Self {
        let queue = domain.with(Engine::add_queue);
        let serial = domain.with(|engine| engine.serial_of(queue));
        Self { domain, queue, serial, in_task: false, signal: OnceLock::new() }
    }

    pub(crate) fn of_task(domain: &Arc<Domain>, queue: u32) -> Self {
        let serial = domain.with(|engine| engine.serial_of(queue));
        Self { domain: Arc::clone(domain), queue, serial, in_task: true, signal: OnceLock::new() }
    }

    #[inline]
    fn ticket(&self, token: u64) -> Ticket {
        Ticket::new(self.queue, token)
    }

    #[inline]
    fn injector(&self) -> Injector {
        Injector { queue: self.queue, serial: self.serial }
    }

    /// Another context over the same messages and peers, with completions and a receive limit
    /// of its own. A message takes the oldest receive that fits, whichever context posted it.
    pub fn share(&self) -> Self {
        Self::new(Arc::clone(&self.domain))
    }

    /// What it accepts.
    pub fn limits(&self) -> Limits {
        self.domain.limits
    }

    /// How many more sends, reads and writes to `peer` would be accepted now, from this
    /// context and those that it shares with.
    pub fn send_room(&self, peer: Peer) -> usize {
        self.domain.with(|engine| engine.send_room(peer))
    }

    /// How many more receives and claims it would accept now.
    pub fn receive_room(&self) -> usize {
        self.domain.with(|engine| engine.receive_room(self.queue))
    }

    /// A registered buffer of `len` zeros. That takes a system call and a
    /// firmware command, so keep it for many messages.
    ///
    /// A peer that was once sent a large message from it can read it for as long as it exists.
    pub fn allocate(&self, len: usize) -> Result<Buffer, Error> {
        Buffer::registered(&self.domain.host, len)
    }

    /// Starts to send `buffer` under a tag or a [`Header`]. Its completion carries `token`.
    ///
    /// A send of up to 8 KiB usually completes when the peer's NIC has it. A
    /// longer one, or one to a peer with no room, completes once it is received.
    #[inline(always)]
    pub fn send(
        &self,
        peer: Peer,
        header: impl Into<Header>,
        buffer: impl Into<Buffer>,
        token: u64,
    ) -> Result<(), Rejected> {
        let (header, mut buffer) = (header.into(), ManuallyDrop::new(buffer.into()));
        let ticket = self.ticket(token);
        match self.domain.express(
            #[inline(always)]
            |engine| engine.send_express::<ONE_BLOCK>(peer, header, &mut buffer, ticket),
        ) {
            Some(()) => Ok(()),
            None => self.send_any(peer, header, ManuallyDrop::into_inner(buffer), token),
        }
    }

    #[inline(never)]
    fn send_any(
        &self,
        peer: Peer,
        header: Header,
        buffer: Buffer,
        token: u64,
    ) -> Result<(), Rejected> {
        let (mut buffer, ticket) = (buffer, self.ticket(token));
        self.domain
            .express_for_all(
                #[inline(always)]
                |engine| engine.send_express::<EAGER_MAX>(peer, header, &mut buffer, ticket),
            )
            .map_or_else(|| self.send_general(peer, header, buffer, ticket), Ok)
    }

    #[inline(never)]
    fn send_general(
        &self,
        peer: Peer,
        header: Header,
        buffer: Buffer,
        ticket: Ticket,
    ) -> Result<(), Rejected> {
        if let Err(error) = self.domain.host.check_process() {
            return Err(Rejected { error, buffer });
        }
        self.domain.sparing_lane(|engine| {
            let is_long = buffer.size() > EAGER_MAX;
            engine.send(peer, header, buffer, ticket)?;
            // A run of these can outlast the helper's patience, and it would then take the core.
            let is_helpers_turn = self.in_task || self.domain.is_handed_over();
            if is_long && !is_helpers_turn && engine.tasks_due() == 0 {
                engine.poll(self.domain.count_poll());
            }
            Ok(())
        })
    }

    /// Sends a copy of up to [`crate::MAX_INJECT`] bytes. It has a completion only if it fails,
    /// with [`crate::Kind::Inject`] and the token [`crate::Completion::INJECTED`].
    #[inline(always)]
    pub fn inject(&self, peer: Peer, header: impl Into<Header>, bytes: &[u8]) -> Result<(), Error> {
        let header = header.into();
        match self.domain.express(
            #[inline(always)]
            |engine| engine.inject_express::<ONE_BLOCK>(peer, header, bytes, self.injector()),
        ) {
            Some(()) => Ok(()),
            None => self.inject_any(peer, &{ header }, bytes),
        }
    }

    #[inline(never)]
    fn inject_any(&self, peer: Peer, header: &Header, bytes: &[u8]) -> Result<(), Error> {
        self.domain.host.check_process()?;
        let express = self.domain.express_for_all(
            #[inline(always)]
            |engine| engine.inject_express::<MAX_INJECT>(peer, *header, bytes, self.injector()),
        );
        express.map_or_else(
            || {
                self.domain
                    .sparing_lane(|engine| engine.inject(peer, *header, bytes, self.injector()))
            },
            Ok,
        )
    }

    /// Posts `buffer` for the first message that fits `selector`. Its completion carries `token`.
    #[inline(always)]
    pub fn receive(
        &self,
        selector: Selector,
        buffer: impl Into<Buffer>,
        token: u64,
    ) -> Result<Request, Rejected> {
        let (mut buffer, ticket) = (ManuallyDrop::new(buffer.into()), self.ticket(token));
        match self.domain.express(
            #[inline(always)]
            |engine| engine.receive_express(selector, &mut buffer, ticket),
        ) {
            Some(request) => Ok(request),
            None => self.receive_any(&{ selector }, ManuallyDrop::into_inner(buffer), token),
        }
    }

    #[inline(never)]
    fn receive_any(
        &self,
        selector: &Selector,
        buffer: Buffer,
        token: u64,
    ) -> Result<Request, Rejected> {
        if let Err(error) = self.domain.host.check_process() {
            return Err(Rejected { error, buffer });
        }
        self.domain.sparing_lane(|engine| {
            let outcome = engine.receive(*selector, buffer, self.ticket(token));
            engine.open_express(self.queue);
            outcome
        })
    }

    /// Posts `buffer` for untagged messages from anyone, until less than `least` bytes are left
    /// or the next does not fit. It counts as one receive.
    ///
    /// Each message has a completion with `token`, whose buffer is its piece of this one. Pieces
    /// begin a multiple of 8 bytes apart. After them comes a [`crate::Kind::Release`] with an empty
    /// piece, and [`Buffer::reclaim`] turns the last piece that is left into the whole again.
    pub fn receive_many(
        &self,
        buffer: impl Into<Buffer>,
        least: usize,
        token: u64,
    ) -> Result<Request, Rejected> {
        let buffer = buffer.into();
        self.domain.with(|engine| engine.receive_many(buffer, least, self.ticket(token)))
    }

    /// Asks that a receive be withdrawn. It still completes exactly once: with
    /// [`Error::Cancelled`], or with its message if that came first.
    pub fn cancel(&self, request: Request) {
        self.domain.with(|engine| engine.cancel(request));
    }

    /// Like [`Context::cancel`], for a receive of this context that was posted with `token`.
    /// Says whether there was one that had no message yet.
    pub fn cancel_token(&self, token: u64) -> bool {
        self.domain.with(|engine| engine.cancel_token(self.ticket(token)))
    }

    /// Asks that a send of this context which was posted with `token` be taken back, and says
    /// whether there was one. It still completes exactly once: with [`Error::Cancelled`] if no
    /// receive has taken it and none will, and otherwise as usual. That needs no call by the peer.
    pub fn cancel_send(&self, token: u64) -> bool {
        self.domain.with(|engine| engine.cancel_send(self.ticket(token)))
    }

    /// Ends this context's operations, so that neither the NIC nor the library touches their
    /// buffers again. Their completions can be read afterwards.
    ///
    /// Receives are withdrawn, and the rest is waited for, up to [`crate::Builder::close_timeout`].
    /// Then sends are cancelled. A peer that does not answer that either loses its connection.
    pub fn close(&self) {
        /// A peer that runs answers well within this.
        const GRACE: Duration = Duration::from_secs(2);
        let (domain, queue) = (&self.domain, self.queue);
        let step = |action: fn(&mut Engine, u32), timeout| {
            let is_free = || !domain.poll(true, |engine| engine.has_buffers_of(queue));
            domain.unless_poisoned(|engine| action(engine, queue)).is_none()
                || domain.host.wait_until(&[domain], timeout, is_free)
        };
        let is_free = step(Engine::withdraw_receives, domain.close_timeout)
            || step(Engine::recall_sends, GRACE)
            || step(Engine::cut_off, GRACE);
        if !is_free {
            domain.with(|engine| engine.stop("it does not give up the receives in its list"));
        }
    }

    /// The message that a receive for `selector` would take now, if one is waiting.
    #[inline(always)]
    pub fn probe(&self, selector: Selector) -> Result<Option<Envelope>, Error> {
        match self.domain.poll_express(
            self.queue,
            #[inline(always)]
            |engine| engine.probe_express(selector),
        ) {
            Some(found) => Ok(found),
            None => self.probe_any(&{ selector }),
        }
    }

    #[inline(never)]
    fn probe_any(&self, selector: &Selector) -> Result<Option<Envelope>, Error> {
        self.after_progress(|engine| {
            let found = engine.probe(*selector);
            engine.open_express(self.queue);
            found
        })
    }

    /// Like [`Context::probe`], but takes the message, so that no other receive can.
    pub fn claim(&self, selector: Selector) -> Result<Option<Claim>, Error> {
        let claimed = self.after_progress(|engine| engine.claim(selector, self.queue))?;
        Ok(claimed.map(|claimed| Claim::new(self, claimed)))
    }

    /// Starts a task: an operation of the application's own, such as a collective. Its
    /// completion carries `token`, and the buffer or the error that `callback` ends with.
    ///
    /// Whichever thread makes progress calls `callback`, the helper thread too, so it must
    /// not block. It gets a context of its own to post on and to poll, and is called again
    /// when that has completions. With nothing in flight, or after a probe or a "try again"
    /// that came to nothing, it is called on every poll, or once a millisecond.
    ///
    /// When it is ready, the task's receives are withdrawn. The task completes once its
    /// sends have, and fails if one of those does.
    pub fn start(
        &self,
        callback: impl FnMut(&Self) -> Poll<Result<Buffer, Error>> + Send + 'static,
        token: u64,
    ) -> Result<(), Error> {
        let mut callback: Option<Callback> = Some(Box::new(callback));
        self.domain.with(|engine| engine.start_task(&mut callback, self.ticket(token)))?;
        self.domain.run_tasks();
        Ok(())
    }

    #[inline(always)]
    fn after_progress<R>(&self, look: impl FnOnce(&mut Engine) -> R) -> R {
        self.domain.poll(!self.in_task, look)
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        if !self.in_task {
            self.domain.unless_poisoned(|engine| engine.retire_queue(self.queue));
        }
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Context({} on {})", self.queue, self.domain.host.device)
    }
}
