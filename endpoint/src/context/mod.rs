//! The calls that start operations, and that read their completions.

mod batch;
mod claim;
mod future;
mod messages;

use std::fmt;
use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, OnceLock};
use std::task::{Poll, Wake, Waker};
use std::thread::Thread;
use std::time::Duration;

use tagwire_hal::{Device, Signal};

pub use self::batch::Batch;
pub use self::claim::Claim;
pub use self::future::Operation;
pub use self::messages::Messages;
use crate::domain::{AfterPoll, Domain};
use crate::engine::{
    Access, Answer, Callback, Completions, ContextId, EAGER_MAX, Engine, Ticket, WeakContext,
};
use crate::{
    Atomic, Buffer, Completion, Counter, Envelope, Error, Header, Key, Kind, Limits, Peer,
    Received, Region, Rejected, Request, Rights, Selector,
};

/// How long a wait polls before it leaves the work to the helper and sleeps.
const SPIN: Duration = Duration::from_micros(500);
/// Another thread's poll takes the work back from the helper, which may be set not to notice its end.
const LONGEST_SLEEP: Duration = Duration::from_millis(100);

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

/// Where operations are posted, and where their completions come. Any thread may make any call.
///
/// An [`crate::Endpoint`] is its own first context. [`Context::share`] gives more that take
/// the same messages, and [`crate::Builder::named_contexts`] some that senders choose between.
///
/// Dropping one withdraws its receives and throws its completions away. Its sends go on.
pub struct Context {
    domain: Arc<Domain>,
    id: WeakContext,
    /// It is lent to a task's callback, which progress is running already.
    in_task: bool,
    signal: OnceLock<Arc<Signal>>,
}

impl Context {
    pub(crate) fn new(domain: Arc<Domain>) -> Self {
        let id = domain.with(|engine| engine.completions().add_context());
        Self { domain, id, in_task: false, signal: OnceLock::new() }
    }

    pub(crate) fn of_task(domain: &Arc<Domain>, id: WeakContext) -> Self {
        Self { domain: Arc::clone(domain), id, in_task: true, signal: OnceLock::new() }
    }

    pub(crate) fn domain(&self) -> &Arc<Domain> {
        &self.domain
    }

    #[inline]
    fn ticket(&self, token: u64) -> Ticket {
        Ticket::new(self.id.id(), token)
    }

    /// Has `start` begin an operation, which takes the buffer unless it fails.
    #[inline(always)]
    fn lend<T>(
        &self,
        buffer: Buffer,
        start: impl FnOnce(&mut Engine, &mut Buffer) -> Answer<T>,
    ) -> Result<T, Rejected> {
        // What is left after a success owns nothing.
        let mut buffer = ManuallyDrop::new(buffer);
        let started = self.domain.try_with(
            #[inline(always)]
            |engine| start(engine, &mut buffer),
        );
        started.map_err(|error| Rejected { error, buffer: ManuallyDrop::into_inner(buffer) })
    }

    /// Another context over the same messages and peers, with completions and a receive limit
    /// of its own. A message takes the oldest receive that fits, whichever context posted it.
    pub fn share(&self) -> Self {
        Self::new(Arc::clone(&self.domain))
    }

    /// What it accepts.
    pub fn limits(&self) -> Limits {
        self.domain.limits()
    }

    /// How many more sends and one-sided operations to `peer` would be accepted now, from this
    /// context and those that it shares with.
    pub fn send_room(&self, peer: Peer) -> usize {
        self.domain.with(|engine| engine.send_room(peer))
    }

    /// How many more receives and claims it would accept now.
    pub fn receive_room(&self) -> usize {
        self.domain.with(|engine| engine.completions().receive_room(self.id.id()))
    }

    /// A registered buffer of `len` zeros. That takes a system call, so keep it for many messages.
    pub fn allocate(&self, len: usize) -> Result<Buffer, Error> {
        Buffer::registered(self.domain.host(), len)
    }

    /// Starts to send `buffer` under a tag or a [`Header`]. Its completion carries `token`.
    ///
    /// A send of up to 8 KiB usually completes when the peer's NIC has it. A
    /// longer one, or one to a peer with no room, completes once it is received.
    #[inline]
    pub fn send(
        &self,
        peer: Peer,
        header: impl Into<Header>,
        buffer: impl Into<Buffer>,
        token: u64,
    ) -> Result<(), Rejected> {
        let (header, buffer) = (header.into(), buffer.into());
        let is_long = buffer.size() > EAGER_MAX;
        self.lend(
            buffer,
            #[inline(always)]
            |engine, buffer| {
                engine.send(peer, header, buffer, self.ticket(token))?;
                if is_long && !header.more {
                    self.poll_after_long_send(engine);
                }
                Ok(())
            },
        )
    }

    /// A run of long sends can outlast the helper's tick, and it would then take the core.
    #[inline(never)]
    fn poll_after_long_send(&self, engine: &mut Engine) {
        let is_helpers_turn = self.in_task || self.domain.is_handed_over();
        if !is_helpers_turn && engine.completions().tasks_due() == 0 {
            engine.poll(self.domain.count_poll());
        }
    }

    /// Sends a copy of up to [`crate::MAX_INJECT`] bytes. It has a completion only if it fails,
    /// with [`crate::Kind::Inject`] and the token [`crate::Completion::INJECTED`].
    #[inline]
    pub fn inject(&self, peer: Peer, header: impl Into<Header>, bytes: &[u8]) -> Result<(), Error> {
        let header = header.into();
        self.domain.try_with(
            #[inline(always)]
            |engine| engine.inject(peer, header, bytes, self.id),
        )
    }

    /// Begins some messages that are to share their doorbells.
    pub fn batch(&self) -> Batch<'_> {
        Batch::new(self)
    }

    /// Starts the messages that wait because they were sent with [`Header::more`].
    pub fn start_delayed(&self) {
        self.domain.if_usable(Engine::flush);
    }

    /// Posts `buffer` for the first message that fits `selector`. Its completion carries `token`.
    #[inline]
    pub fn receive(
        &self,
        selector: Selector,
        buffer: impl Into<Buffer>,
        token: u64,
    ) -> Result<Request, Rejected> {
        self.lend(
            Buffer::writable(buffer),
            #[inline(always)]
            |engine, buffer| engine.receive(selector, buffer, self.ticket(token)),
        )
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
        self.lend(Buffer::writable(buffer), |engine, buffer| {
            engine.receive_many(buffer, least, self.ticket(token))
        })
    }

    /// Asks that a receive be withdrawn. It still completes exactly once: with
    /// [`Error::Cancelled`], or with its message if that came first.
    pub fn cancel(&self, request: Request) {
        self.domain.with(|engine| engine.cancel(request));
    }

    /// Like [`Context::cancel`], for a receive of this context that was posted with `token`.
    /// Says whether there was one that had no message yet.
    pub fn cancel_token(&self, token: u64) -> bool {
        self.domain.with(|engine| engine.cancel_receive(self.id.id(), token))
    }

    /// Asks that a send of this context which was posted with `token` be taken back, and says
    /// whether there was one. It still completes exactly once: with [`Error::Cancelled`] if no
    /// receive has taken it and none will, and otherwise as usual. That needs no call by the peer.
    pub fn cancel_send(&self, token: u64) -> bool {
        self.domain.with(|engine| engine.cancel_send(self.id.id(), token))
    }

    /// Ends this context's operations, so that neither the NIC nor the library touches their
    /// buffers again. Their completions can be read afterwards.
    ///
    /// Receives are withdrawn, and the rest is waited for, up to [`crate::Builder::close_timeout`].
    /// Then sends are cancelled. A peer that does not answer that either loses its connection.
    /// If the NIC does not give up a receive, the device is stopped.
    pub fn close(&self) {
        /// A peer that runs answers well within this.
        const GRACE: Duration = Duration::from_secs(2);
        let (domain, id) = (&self.domain, self.id.id());
        let domains = std::slice::from_ref(domain);
        let step = |action: fn(&mut Engine, ContextId), timeout| {
            let is_free = || !domain.poll(|engine| engine.has_buffers_of(id));
            domain.if_usable(|engine| action(engine, id)).is_none()
                || domain.host().wait_until(domains, timeout, is_free)
        };
        if step(Engine::withdraw_receives_of, domain.close_timeout())
            || step(Engine::cancel_sends_of, GRACE)
        {
            return;
        }
        // Each command has a deadline, so the connections do end.
        let has_ended =
            || !domain.poll(|engine| (engine.end_connections_of(id), engine.has_traffic_of(id)).1);
        domain.host().wait_until(domains, Duration::MAX, has_ended);
        if !step(Engine::withdraw_receives_of, GRACE) {
            domain.with(|it| it.stop_device_now("it does not give up the receives in its list"));
        }
    }

    /// The message that a receive for `selector` would take now, if one is waiting.
    #[inline]
    pub fn probe(&self, selector: Selector) -> Result<Option<Envelope>, Error> {
        self.look(
            #[inline(always)]
            |engine| engine.probe(selector),
        )
    }

    /// Like [`Context::probe`], but takes the message, so that no other receive can.
    pub fn claim(&self, selector: Selector) -> Result<Option<Claim>, Error> {
        let claimed = self.look(|engine| engine.claim(selector, self.id.id()))?;
        Ok(claimed.map(|claimed| Claim::new(self, claimed)))
    }

    /// Makes progress, unless that is what runs this context's task, and then calls `look`.
    #[inline(always)]
    fn look<T>(&self, look: impl FnOnce(&mut Engine) -> Answer<T>) -> Result<T, Error> {
        let mut after = AfterPoll::default();
        let found = self.domain.try_with(
            #[inline(always)]
            |engine| {
                if !self.in_task {
                    after = AfterPoll::new(engine.poll(self.domain.count_poll()), engine);
                }
                look(engine)
            },
        );
        self.domain.end_poll(after);
        found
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
        self.domain.try_with(|engine| engine.start_task(&mut callback, self.ticket(token)))?;
        self.domain.run_tasks();
        Ok(())
    }

    // One-sided access.

    /// Lets peers that are given the region's key reach `buffer`, with these `rights`.
    /// That takes a firmware command, and for an unregistered buffer a system call.
    /// On a card before Linux 5.9, an unregistered buffer must be whole pages.
    /// Bytes that other buffers share are copied first.
    pub fn expose(&self, buffer: impl Into<Buffer>, rights: Rights) -> Result<Region, Rejected> {
        Region::new(self.domain.protection(), buffer.into(), rights, 0, false)
    }

    /// Like [`Context::expose`], and peers' accesses are counted: see [`Region::counter`]. A peer
    /// sends a message after each, so its operation takes two round trips to complete.
    pub fn expose_counted(
        &self,
        buffer: impl Into<Buffer>,
        rights: Rights,
    ) -> Result<Region, Rejected> {
        Region::new(self.domain.protection(), buffer.into(), rights, 0, true)
    }

    /// The count of peers' reads and fetching atomic operations on any counted region, through this
    /// context and those that it shares with.
    pub fn remote_reads(&self) -> Counter {
        self.domain.with(|engine| engine.remote_counts().reads())
    }

    /// The same for their writes and other atomic operations.
    pub fn remote_writes(&self) -> Counter {
        self.domain.with(|engine| engine.remote_counts().writes())
    }

    /// Starts to fill `buffer` from `offset` in a region of `peer`. Its completion carries `token`.
    ///
    /// One-sided operations on one peer take effect in the order of the calls, except that a read
    /// may see later writes and atomic operations. Messages keep no order with them, unless there
    /// is a [`Context::fence`] between.
    pub fn read(
        &self,
        peer: Peer,
        key: Key,
        offset: u64,
        buffer: impl Into<Buffer>,
        token: u64,
    ) -> Result<(), Rejected> {
        let access = Access { kind: Kind::Read, key, offset, notice: None };
        self.lend(Buffer::writable(buffer), |engine, buffer| {
            engine.transfer(peer, access, buffer, self.ticket(token))
        })
    }

    /// Starts to copy `buffer` to `offset` in a region of `peer`. Its completion carries
    /// `token`, and a message that is sent after that finds the bytes in place.
    pub fn write(
        &self,
        peer: Peer,
        key: Key,
        offset: u64,
        buffer: impl Into<Buffer>,
        token: u64,
    ) -> Result<(), Rejected> {
        let access = Access { kind: Kind::Write, key, offset, notice: None };
        self.lend(buffer.into(), |engine, buffer| {
            engine.transfer(peer, access, buffer, self.ticket(token))
        })
    }

    /// Like [`Context::write`], and once the bytes are in place the peer gets a [`Kind::Notice`]
    /// with `data`. While it has 4,096 of ours unread, further ones wait to complete.
    pub fn write_with_notice(
        &self,
        peer: Peer,
        key: Key,
        offset: u64,
        buffer: impl Into<Buffer>,
        data: u32,
        token: u64,
    ) -> Result<(), Rejected> {
        self.write_with_wide_notice(peer, key, offset, buffer, data.into(), token)
    }

    /// Like [`Context::write_with_notice`], with 64 bits for [`Envelope::wide_data`].
    pub fn write_with_wide_notice(
        &self,
        peer: Peer,
        key: Key,
        offset: u64,
        buffer: impl Into<Buffer>,
        data: u64,
        token: u64,
    ) -> Result<(), Rejected> {
        let access = Access { kind: Kind::Write, key, offset, notice: Some(data) };
        self.lend(buffer.into(), |engine, buffer| {
            engine.transfer(peer, access, buffer, self.ticket(token))
        })
    }

    /// Starts to apply `atomic` at `offset` in a region of `peer`, which needs
    /// [`Rights::ReadWrite`]. Its completion carries `token`.
    ///
    /// It is atomic among all that go through the peer's NIC, but not against the peer's own loads
    /// and stores. So a region's owner, too, uses this call, with itself as the peer.
    ///
    /// It is never applied twice. If it fails with [`Error::InDoubt`] it may have been applied,
    /// and with any other error it has not.
    pub fn atomic(
        &self,
        peer: Peer,
        key: Key,
        offset: u64,
        atomic: Atomic,
        token: u64,
    ) -> Result<(), Error> {
        let access = Access { kind: Kind::Atomic, key, offset, notice: None };
        self.domain.try_with(|engine| {
            engine.atomic(peer, (access, atomic), &mut Buffer::default(), self.ticket(token))
        })
    }

    /// Like [`Context::atomic`], and it puts the numbers that were there before in `buffer`.
    /// See [`Completion::number`].
    pub fn fetch_atomic(
        &self,
        peer: Peer,
        key: Key,
        offset: u64,
        atomic: Atomic,
        buffer: impl Into<Buffer>,
        token: u64,
    ) -> Result<(), Rejected> {
        let access = Access { kind: Kind::FetchAtomic, key, offset, notice: None };
        self.lend(Buffer::writable(buffer), |engine, buffer| {
            engine.atomic(peer, (access, atomic), buffer, self.ticket(token))
        })
    }

    /// Holds back later messages and one-sided operations to `peer` until all earlier ones have
    /// ended, well or badly. That goes for the contexts that this shares with too.
    ///
    /// It does not block, and has no completion. A long or synchronous send ends only once it is
    /// received, so the peer must not wait for anything behind the fence before it receives that.
    pub fn fence(&self, peer: Peer) -> Result<(), Error> {
        self.domain.try_with(|engine| engine.fence(peer, None))
    }

    /// A [`Context::fence`] that completes with `token`, behind all that it has waited for.
    pub fn flush(&self, peer: Peer, token: u64) -> Result<(), Error> {
        self.domain.try_with(|engine| engine.fence(peer, Some(self.ticket(token))))
    }

    /// Has peers' notices complete here, with `token`, once no context that this shares with
    /// and that asked earlier is left. They wait until one takes them.
    pub fn take_notices(&self, token: u64) {
        self.domain.with(|engine| engine.completions().take_notices(self.id, token));
    }

    // Peers that come and go.

    /// Has peers' arrivals and departures complete here, with `token`, as [`Kind::Arrival`] and
    /// [`Kind::Departure`]. Those who are there already are reported first.
    ///
    /// A peer arrives when it is first connected, ahead of its first message. Each arrival is
    /// followed by one departure, after the peer's last message has come.
    pub fn watch_peers(&self, token: u64) {
        self.domain.with(|engine| engine.watch_peers(self.ticket(token)));
    }

    /// Stops talking to `peer`, from this context and those that it shares with.
    ///
    /// Receives that name it are withdrawn. Sends that were accepted go on for up to
    /// [`crate::Builder::close_timeout`], and then fail. Until [`Context::reconnect`], new
    /// operations fail with [`crate::PeerFailure::Disconnected`], and the peer is kept out.
    pub fn disconnect(&self, peer: Peer) -> Result<(), Error> {
        self.domain.try_with(|engine| engine.disconnect(peer, self.domain.close_timeout()))
    }

    /// Lifts the failure of `peer`, if it has one, and contacts it. Messages that are sent from
    /// now on are delivered, though earlier ones may have been lost.
    ///
    /// If operations of the peer's have failed too, it has to reconnect as well. Ours wait for
    /// that, up to the connect timeout.
    pub fn reconnect(&self, peer: Peer) -> Result<(), Error> {
        self.domain.try_with(|engine| engine.reconnect(peer))
    }

    // Operations as futures.

    /// Like [`Context::send`], with a future for the completion.
    pub fn send_async(
        &self,
        peer: Peer,
        header: impl Into<Header>,
        buffer: impl Into<Buffer>,
    ) -> Result<Operation, Rejected> {
        let header = header.into();
        self.lend_async(buffer.into(), |engine, buffer, ticket| {
            engine.send(peer, header, buffer, ticket).map(|()| None)
        })
    }

    /// Like [`Context::receive`], with a future for the completion.
    pub fn receive_async(
        &self,
        selector: Selector,
        buffer: impl Into<Buffer>,
    ) -> Result<Operation, Rejected> {
        self.lend_async(Buffer::writable(buffer), |engine, buffer, ticket| {
            engine.receive(selector, buffer, ticket).map(Some)
        })
    }

    /// Sends a message when it is first polled, and gives the buffer back once that has completed.
    ///
    /// It has one error for a send that is refused and for one that fails, and then drops the
    /// buffer. [`Context::send_async`] starts at once, and always gives the buffer back.
    pub async fn send_whole(
        &self,
        peer: Peer,
        header: impl Into<Header>,
        buffer: impl Into<Buffer>,
    ) -> Result<Buffer, Error> {
        let Completion { result, buffer, .. } = self.send_async(peer, header, buffer)?.await;
        result.map(|_| buffer)
    }

    /// Awaits the first message that fits `selector`, however long it is.
    ///
    /// When it is first polled, it posts a receive with [`Buffer::sized_on_arrival`]. If it is
    /// dropped after that has taken a message, the message completes on the context, as with a
    /// dropped [`Operation`]. So under a timeout or in `select!`, use [`Context::messages`].
    ///
    /// ```
    /// # tagwire::Simulation::test(0..1, |simulation| { simulation.spawn("a", async |node| {
    /// # let endpoint = node.open()?;
    /// # let peer = endpoint.insert(&endpoint.address())?;
    /// endpoint.send(peer, 7, vec![1; 100_000], 0)?;
    /// let message = endpoint.receive_whole(tagwire::Selector::tag(7)).await?;
    /// assert_eq!((message.envelope.peer, message.buffer.len()), (peer, 100_000));
    /// # Ok(()) }); Ok(simulation.run()?) });
    /// ```
    pub async fn receive_whole(&self, selector: Selector) -> Result<Received, Error> {
        Received::of(self.receive_async(selector, Buffer::sized_on_arrival::<u8>())?.await)
    }

    /// All messages that fit `selector`, in order and however long, as a stream.
    ///
    /// ```
    /// # tagwire::Simulation::test(0..1, |simulation| { simulation.spawn("a", async |node| {
    /// # let endpoint = node.open()?;
    /// # let peer = endpoint.insert(&endpoint.address())?;
    /// # endpoint.inject(peer, 7, b"stop")?;
    /// let mut requests = endpoint.messages(tagwire::Selector::tag(7));
    /// while let Some(request) = requests.recv().await {
    ///     if *request?.buffer == *b"stop" {
    ///         break;
    ///     }
    /// }
    /// # Ok(()) }); Ok(simulation.run()?) });
    /// ```
    pub fn messages(&self, selector: Selector) -> Messages<'_> {
        Messages::new(self, selector)
    }

    /// Awaits a message that fits `selector` and that no receive has taken, and leaves it waiting.
    /// The completion's result is its envelope. It counts as a receive, and fails as one does.
    /// Like a receive it contacts its source, even if that is [`Selector::passive`].
    pub fn probe_async(&self, selector: Selector) -> Result<Operation, Error> {
        let probe = |engine: &mut Engine, _: &mut _, ticket| engine.await_probe(selector, ticket);
        Ok(self.lend_async(Buffer::default(), probe)?)
    }

    /// Like [`Context::probe_async`], but takes the message, so that no other receive can.
    pub async fn claim_async(&self, selector: Selector) -> Result<Claim, Error> {
        loop {
            match self.claim(selector)? {
                Some(claim) => return Ok(claim),
                None => _ = self.probe_async(selector)?.await.result?,
            }
        }
    }

    /// Like [`Context::read`], with a future for the completion.
    pub fn read_async(
        &self,
        peer: Peer,
        key: Key,
        offset: u64,
        buffer: impl Into<Buffer>,
    ) -> Result<Operation, Rejected> {
        let access = Access { kind: Kind::Read, key, offset, notice: None };
        self.lend_async(Buffer::writable(buffer), |engine, buffer, ticket| {
            engine.transfer(peer, access, buffer, ticket).map(|()| None)
        })
    }

    /// Like [`Context::write`], with a future for the completion.
    pub fn write_async(
        &self,
        peer: Peer,
        key: Key,
        offset: u64,
        buffer: impl Into<Buffer>,
    ) -> Result<Operation, Rejected> {
        let access = Access { kind: Kind::Write, key, offset, notice: None };
        self.lend_async(buffer.into(), |engine, buffer, ticket| {
            engine.transfer(peer, access, buffer, ticket).map(|()| None)
        })
    }

    /// Like [`Context::fetch_atomic`], with a future for the completion.
    pub fn fetch_atomic_async(
        &self,
        peer: Peer,
        key: Key,
        offset: u64,
        atomic: Atomic,
        buffer: impl Into<Buffer>,
    ) -> Result<Operation, Rejected> {
        let access = Access { kind: Kind::FetchAtomic, key, offset, notice: None };
        self.lend_async(Buffer::writable(buffer), |engine, buffer, ticket| {
            engine.atomic(peer, (access, atomic), buffer, ticket).map(|()| None)
        })
    }

    /// Like [`Context::flush`], with a future for the completion.
    pub fn flush_async(&self, peer: Peer) -> Result<Operation, Error> {
        let flush = |engine: &mut Engine, _: &mut _, ticket| {
            engine.fence(peer, Some(ticket)).map(|()| None)
        };
        Ok(self.lend_async(Buffer::default(), flush)?)
    }

    /// Like [`Context::start`], with a future for the completion.
    pub fn start_async(
        &self,
        callback: impl FnMut(&Self) -> Poll<Result<Buffer, Error>> + Send + 'static,
    ) -> Result<Operation, Error> {
        let mut callback: Option<Callback> = Some(Box::new(callback));
        let operation = self.lend_async(Buffer::default(), |engine, _, ticket| {
            engine.start_task(&mut callback, ticket).map(|()| None)
        })?;
        self.domain.run_tasks();
        Ok(operation)
    }

    /// Like [`Context::lend`], for an operation whose completion goes to a new future.
    fn lend_async(
        &self,
        buffer: Buffer,
        start: impl FnOnce(&mut Engine, &mut Buffer, Ticket) -> Answer<Option<Request>>,
    ) -> Result<Operation, Rejected> {
        let (future, receive) = self.lend(buffer, |engine, buffer| {
            let (future, ticket) = engine.completions().add_future(self.id.id());
            let started = start(engine, buffer, ticket).map(|receive| (future, receive));
            started.inspect_err(|_| engine.completions().remove_future(future))
        })?;
        Ok(Operation::new(&self.domain, future, receive))
    }

    // Reading completions.

    /// Makes progress, and gives the oldest unread completion. It does not block.
    #[inline]
    pub fn poll(&self) -> Option<Completion> {
        // A completion is large, and as a result it would be copied at each step on its way out.
        let mut found = ManuallyDrop::new(None);
        self.read_completions(
            #[inline(always)]
            |completions| {
                _ = completions.pop(self.id.id(), |it| found = ManuallyDrop::new(Some(it)))
            },
        );
        ManuallyDrop::into_inner(found)
    }

    /// Makes progress, unless that is what runs this context's task, and then calls `read`.
    #[inline(always)]
    fn read_completions(&self, read: impl FnOnce(&mut Completions)) {
        let mut after = AfterPoll::default();
        self.domain.with(
            #[inline(always)]
            |engine| {
                if !self.in_task {
                    after = AfterPoll::new(
                        engine.poll_for(self.domain.count_poll(), self.id.id()),
                        engine,
                    );
                }
                read(engine.completions());
            },
        );
        self.domain.end_poll(after);
    }

    /// Like [`Context::poll`], but adds up to `most` completions to `batch`, and says how many.
    #[inline]
    pub fn poll_many(&self, batch: &mut Vec<Completion>, most: usize) -> usize {
        let before = batch.len();
        self.read_completions(|completions| {
            _ = (0..most).try_for_each(|_| completions.pop(self.id.id(), |it| batch.push(it)));
        });
        batch.len() - before
    }

    /// Like [`Context::poll`], but gives completions to `each` while there are any and it says
    /// to go on. No lock is held while `each` runs.
    pub fn poll_each(&self, mut each: impl FnMut(Completion) -> bool) {
        while self.poll().is_some_and(&mut each) {}
    }

    /// Like [`Context::poll_each`], for the provider, whose `each` is brief and runs under the lock.
    #[doc(hidden)]
    #[inline(always)]
    pub fn poll_under_lock(&self, each: impl FnMut(Completion) -> bool) {
        self.read_completions(
            #[inline(always)]
            |completions| completions.pop_while(self.id.id(), each),
        );
    }

    /// Like [`Context::poll`], but waits up to `timeout`, asleep after the first half
    /// millisecond. In a task's callback it does not wait.
    pub fn wait(&self, timeout: Duration) -> Option<Completion> {
        let unwatch = |waker: &_| {
            self.domain.with(|engine| engine.completions().unwatch(self.id.id(), waker))
        };
        self.wait_for(timeout, || self.poll(), |waker| self.next_or_watch(waker), unwatch)
    }

    /// Like [`Context::wait`], until `counter` is at least `count`. Says whether it is, and reads
    /// no completion.
    pub fn wait_for_count(&self, counter: &Counter, count: u64, timeout: Duration) -> bool {
        let watch = |waker: &_| self.count_or_watch(counter, count, waker);
        self.wait_for(timeout, || self.poll_count(counter, count), watch, |it| counter.unwatch(it))
            .is_some()
    }

    /// Calls `poll` for a while, and then sleeps between calls of `watch`, which looks too.
    #[inline]
    fn wait_for<T>(
        &self,
        timeout: Duration,
        poll: impl Fn() -> Option<T>,
        watch: impl Fn(&Waker) -> Option<T>,
        unwatch: impl FnOnce(&Waker) -> Option<Waker>,
    ) -> Option<T> {
        let host = self.domain.host();
        let timeout = if self.in_task { Duration::ZERO } else { timeout };
        let mut start = None;
        loop {
            // The clock costs more than a poll.
            if let Some(found) = (0..16).find_map(|_| poll()) {
                return Some(found);
            }
            let now = host.nic.device().now();
            let waited = now - *start.get_or_insert(now);
            if waited >= timeout {
                return None;
            }
            if let Some(simulation) = host.simulation.filter(|_| waited >= SPIN) {
                simulation.serve_wait();
            } else if waited >= SPIN {
                let waker = Waker::from(Arc::new(Unpark(std::thread::current())));
                let found =
                    self.sleep_until(now.saturating_add(timeout - waited), || watch(&waker));
                unwatch(&waker);
                return found;
            }
        }
    }

    fn sleep_until<T>(&self, deadline: Duration, look: impl Fn() -> Option<T>) -> Option<T> {
        loop {
            let found = look();
            match deadline.checked_sub(self.domain.host().nic.device().now()) {
                Some(left) if found.is_none() => {
                    if !self.domain.host().helper.iter().any(|helper| helper.serve_if_current()) {
                        std::thread::park_timeout(left.min(LONGEST_SLEEP));
                    }
                }
                _ => return found,
            }
        }
    }

    fn poll_count(&self, counter: &Counter, count: u64) -> Option<()> {
        _ = self.look(|_| Ok(()));
        (counter.read() >= count).then_some(())
    }

    fn count_or_watch(&self, counter: &Counter, count: u64, waker: &Waker) -> Option<()> {
        let has_reached = counter.has_reached_or_watch(count, waker);
        if !has_reached {
            self.hand_over();
        }
        has_reached.then_some(())
    }

    fn next_or_watch(&self, waker: &Waker) -> Option<Completion> {
        let mut waker = Some(waker.clone());
        let found = self.domain.with(|engine| {
            let found = engine.completions().pop(self.id.id(), |it| it);
            found.is_none().then(|| engine.completions().watch(self.id.id(), &mut waker));
            found
        });
        if found.is_none() {
            self.hand_over();
        }
        found
    }

    /// Like [`Context::wait`], for any executor. Dropping the future loses no completion.
    pub async fn next(&self) -> Completion {
        std::future::poll_fn(|task| {
            let found = self.poll().or_else(|| self.next_or_watch(task.waker()));
            found.map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }

    /// Like [`Context::wait_for_count`], for any executor. It has no timeout, and a peer's
    /// failure does not end it.
    pub async fn count_reached(&self, counter: &Counter, count: u64) {
        std::future::poll_fn(|task| {
            let found = self.poll_count(counter, count);
            let found = found.or_else(|| self.count_or_watch(counter, count, task.waker()));
            found.map_or(Poll::Pending, Poll::Ready)
        })
        .await;
    }

    /// A descriptor for `epoll` and its like. It becomes readable when a completion comes, and
    /// stays so until a poll finds none left. Do not read it.
    ///
    /// Each such change is a system call, from the first call of this on.
    pub fn descriptor(&self) -> Result<BorrowedFd<'_>, Error> {
        if let Some(signal) = self.signal.get() {
            return Ok(signal.as_fd());
        }
        let new = Signal::new().map_err(tagwire_hal::Error::system("make an eventfd"));
        let new = new.map_err(Error::device)?;
        let signal = self.signal.get_or_init(|| Arc::new(new));
        self.domain.with(|engine| {
            engine.completions().watch_with_signal(self.id.id(), Arc::clone(signal))
        });
        Ok(signal.as_fd())
    }

    /// Says that the caller is about to sleep or compute, so that the helper thread takes
    /// over at once instead of within a few milliseconds. Waits and futures do this themselves.
    pub fn hand_over(&self) {
        self.domain.hand_over();
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        if !self.in_task {
            self.domain.if_usable(|engine| engine.drop_context(self.id.id()));
        }
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Context({} on {})", u32::from(self.id.id()), self.domain.host().device)
    }
}
