//! One matching domain. Everything here runs under the domain's lock.
//!
//! [`Engine`] owns the parts, and passes each call of the application and each completion of the
//! NIC to the part that it is for. It holds no protocol. A part keeps its state to itself, and
//! imports only parts below it; `tests/layers.rs` has the order, and checks it.

mod completions;
mod credit;
mod handles;
mod lower;
mod memory;
mod options;
mod peers;
mod protocol;
mod receive;
mod rma;
mod send;
mod table;
mod tokens;
mod transport;

use std::sync::Arc;
use std::time::Duration;

use tagwire_hal::{Device, Idle};
use tagwire_matching::OutOfStep;
use tagwire_ring::cqe::{Cqe, Outcome, Payload, RawCqe, Route};
use zerocopy::IntoBytes;

use self::completions::Place;
pub(crate) use self::completions::{Callback, Completions, Ticket, Turn};
use self::handles::{ConnectionId, WrContext};
pub(crate) use self::handles::{ContextId, FutureId, WeakContext};
use self::lower::Lower;
use self::memory::Memory;
pub(crate) use self::options::Options;
pub(crate) use self::peers::AddressTable;
use self::peers::{Action, PeerRef, Peers};
pub(crate) use self::protocol::EAGER_MAX;
use self::protocol::{Control, Eager, Message, Terms, Violation};
pub(crate) use self::receive::Claimed;
use self::receive::{Incoming, Receiver};
pub(crate) use self::rma::Access;
use self::rma::Rma;
use self::send::Sender;
use self::table::SideTable;
use self::transport::{BOUNCE_LEN, JobDone, RemoteEnd, Transport};
use crate::backend::Nic;
use crate::deferred::Deferred;
use crate::{
    Address, Buffer, Envelope, Error, Header, Key, Peer, PeerFailure, ProtectionDomain, Request,
    Selector, Stats,
};

const _: () = assert!(EAGER_MAX <= BOUNCE_LEN);
/// Completions that one poll handles, so that it returns soon.
const BATCH: usize = 64;
/// An application that always has a completion to read still makes progress this often.
const POLLS_PER_PROGRESS: u64 = 16;
const POLLS_PER_CLOCK: u64 = 256;
const TICK: Duration = Duration::from_millis(25);

/// The NIC reported something impossible, or has failed.
struct Fault(String);

impl From<tagwire_driver::Error> for Fault {
    #[cold]
    fn from(error: tagwire_driver::Error) -> Self {
        Self(error.to_string())
    }
}

impl From<OutOfStep> for Fault {
    #[cold]
    fn from(_: OutOfStep) -> Self {
        Self("it reported something that its tag list cannot have done".into())
    }
}

/// The error of a call that is made for every message is boxed, so that the result fits in registers.
pub(crate) type Answer<T> = Result<T, Box<Error>>;

/// When the helper thread is to serve the engine next.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum NextTurn {
    Now,
    /// Firmware is at work, and raises no interrupt when it is done.
    Soon,
    #[default]
    OnInterrupt,
}

pub(crate) struct Engine {
    // Fields drop in order: the NIC's list goes before the queues that it belongs to.
    sender: Sender,
    receiver: Receiver,
    rma: Rma,
    lower: Lower,
    nic: Arc<Nic>,
    options: Options,

    next_tick: Duration,
    has_failed: bool,
    helper_awaits_interrupt: bool,
    /// Whether the last poll that looked was a probe, or found completions of the NIC.
    device_had_turn: bool,
}

impl Drop for Engine {
    /// No peer may reach a buffer once it has been freed.
    fn drop(&mut self) {
        self.lower.transport.shut_down();
    }
}

impl Engine {
    /// The engines of one endpoint, one for each named context, and the addresses that they share.
    pub(crate) fn family(
        protection: &ProtectionDomain,
        options: Options,
    ) -> Result<(Vec<Self>, Arc<AddressTable>), tagwire_driver::Error> {
        let (host, nonce) = (protection.host(), crate::address::new_nonce()?);
        let (mut engines, mut shared) = (Vec::<Self>::new(), None);
        for context in 0..options.named_contexts {
            let (transport, list) =
                Transport::new(protection, &options.for_transport(host.tags()))?;
            let (list, qpn) = ((list, transport.tags()), transport.datagram_qpn());
            let own = || {
                Arc::new(AddressTable::new(Address::new(options.path.port().address, qpn, nonce)))
            };
            let peers =
                Peers::new(options.for_peers(context), Arc::clone(shared.get_or_insert_with(own)));
            engines.iter_mut().take(1).for_each(|first| first.lower.peers.add_sibling(qpn));
            let (memory, completions) =
                (Memory::new(&host.nic), Completions::new(options.limits()));
            engines.push(Self {
                sender: Sender::default(),
                receiver: Receiver::new(&host.nic, list, options.offload, options.max_tag)?,
                rma: Rma::default(),
                lower: Lower { transport, memory, peers, completions },
                nic: Arc::clone(&host.nic),
                options,
                next_tick: Duration::ZERO,
                has_failed: false,
                helper_awaits_interrupt: false,
                device_had_turn: false,
            });
        }
        Ok((engines, shared.expect("an endpoint has a context")))
    }

    pub(crate) fn stats(&self) -> Stats {
        let Lower { transport, memory, peers, completions } = &self.lower;
        let (nic_completions, connections) = (transport.completions_read(), peers.len() as u64);
        let parts = [
            self.sender.stats(),
            self.receiver.stats(),
            self.rma.stats(),
            memory.stats(),
            completions.stats(),
        ];
        parts
            .into_iter()
            .fold(Stats { nic_completions, connections, ..Stats::default() }, Stats::plus)
    }

    /// For the calls that concern no other part: contexts, wakers, futures and the turns of tasks.
    #[inline]
    pub(crate) fn completions(&mut self) -> &mut Completions {
        &mut self.lower.completions
    }

    /// Why nothing new may start: the endpoint is closing, or its device has failed.
    pub(crate) fn refusal(&self) -> Option<&Error> {
        self.lower.peers.refusal()
    }

    /// Changes whenever a receive is posted.
    pub(crate) fn receives_posted(&self) -> u64 {
        self.receiver.serial()
    }

    // The application's calls. One that takes a buffer leaves it empty if it succeeds.

    #[inline]
    pub(crate) fn check(&self) -> Answer<()> {
        #[cold]
        #[inline(never)]
        fn copy(error: &Error) -> Box<Error> {
            Box::new(error.clone())
        }
        self.refusal().map_or(Ok(()), |error| Err(copy(error)))
    }

    /// The association with `peer`, which is begun if there is none.
    #[inline]
    fn contact(&mut self, peer: Peer) -> Answer<PeerRef> {
        loop {
            match self.lower.peers.find(peer) {
                Some(known) => return Ok(known),
                None => self.connect(peer)?,
            }
        }
    }

    #[cold]
    #[inline(never)]
    fn connect(&mut self, peer: Peer) -> Answer<()> {
        self.open_association(peer)?;
        self.flush();
        Ok(())
    }

    fn open_association(&mut self, peer: Peer) -> Result<PeerRef, Error> {
        let Lower { transport, peers, completions, .. } = &mut self.lower;
        let (address, connection) = (peers.admit(peer)?, transport.open().map_err(Error::device)?);
        let (mtu, log_reads_served) =
            (self.options.path.port().mtu, self.nic.capabilities().log_reads_served);
        let terms =
            Terms { mtu, log_reads_served, psn: transport.first_psn().into(), ..Terms::default() };
        let opened = peers.open((peer, address), connection, terms);
        completions.add_association(opened.association);
        self.sender.add_association(opened.association);
        self.receiver.add_association(opened.association);
        self.rma.add_association(opened.association);
        Ok(opened)
    }

    #[inline(always)]
    fn destination(&mut self, peer: Peer, tag: u64) -> Answer<PeerRef> {
        if tag > self.options.max_tag {
            return Err(Error::TagTooWide(tag).boxed());
        }
        self.check()?;
        let to = self.contact(peer)?;
        self.lower.peers.check_sendable(to).map(|()| to)
    }

    #[inline(always)]
    pub(crate) fn inject(
        &mut self,
        peer: Peer,
        header: Header,
        bytes: &[u8],
        context: WeakContext,
    ) -> Answer<()> {
        Sender::check_inject(header, bytes.len())?;
        let to = self.destination(peer, header.tag)?;
        if !self.lower.transport.is_short_of_slots()
            && self.sender.try_inject(&mut self.lower, to, header, bytes, context)
        {
            return Ok(());
        }
        self.inject_later(peer, header, bytes, context)
    }

    /// An application that only injects never polls, and room or credit may be waiting to be seen.
    #[cold]
    #[inline(never)]
    fn inject_later(
        &mut self,
        peer: Peer,
        header: Header,
        bytes: &[u8],
        context: WeakContext,
    ) -> Answer<()> {
        self.poll(1);
        let to = self.destination(peer, header.tag)?;
        if !self.sender.try_inject(&mut self.lower, to, header, bytes, context) {
            self.sender.keep_inject(&mut self.lower, to, header, bytes, context)?;
            self.flush();
        }
        Ok(())
    }

    #[inline(always)]
    pub(crate) fn send(
        &mut self,
        peer: Peer,
        header: Header,
        buffer: &mut Buffer,
        ticket: Ticket,
    ) -> Answer<()> {
        let to = self.destination(peer, header.tag)?;
        self.sender.send(&mut self.lower, to, header, buffer, ticket)?;
        self.flush();
        Ok(())
    }

    pub(crate) fn transfer(
        &mut self,
        peer: Peer,
        access: Access,
        buffer: &mut Buffer,
        ticket: Ticket,
    ) -> Answer<()> {
        if !Key::can_reach(access.offset, buffer.size()) {
            return Err(
                Error::Invalid("no region is that long; count offsets from its start").boxed()
            );
        }
        let to = self.destination(peer, 0)?;
        self.rma.start(&mut self.lower, to, access, buffer, ticket)?;
        self.flush();
        Ok(())
    }

    pub(crate) fn send_room(&self, peer: Peer) -> usize {
        self.lower.completions.send_room(self.lower.peers.find(peer).map(|to| to.association))
    }

    #[inline(always)]
    pub(crate) fn receive(
        &mut self,
        selector: Selector,
        buffer: &mut Buffer,
        ticket: Ticket,
    ) -> Answer<Request> {
        self.check()?;
        let pattern = selector.pattern(self.options.max_tag)?;
        self.lower.completions.admit(ticket.context(), Place::Receive)?;
        // Naming a source connects to it, so that its silence or death ends the receive. That may
        // let messages in, so it comes first. What a failed peer has sent can still be received.
        let source = selector.source.map(|peer| self.contact(peer)).transpose();
        if let Some(claimed) = self.receiver.claim(&pattern) {
            return Ok(self.receive_claimed(claimed, buffer, ticket));
        }
        let source = source
            .inspect_err(|_| self.lower.completions.release(ticket.context(), Place::Receive))?;
        Ok(self.receiver.post(&mut self.lower, (pattern, selector.tagged), source, buffer, ticket))
    }

    /// The claim has its place under the limit already.
    #[inline(never)]
    pub(crate) fn receive_claimed(
        &mut self,
        claimed: Claimed,
        buffer: &mut Buffer,
        ticket: Ticket,
    ) -> Request {
        let request = self.receiver.receive_claimed(&mut self.lower, claimed, buffer, ticket);
        self.flush();
        request
    }

    pub(crate) fn receive_many(
        &mut self,
        buffer: &mut Buffer,
        least: usize,
        ticket: Ticket,
    ) -> Answer<Request> {
        self.check()?;
        if buffer.is_vectored() {
            return Err(Error::Invalid(
                "a vectored buffer takes one message; post its parts singly",
            )
            .boxed());
        }
        self.lower.completions.admit(ticket.context(), Place::Receive)?;
        let request = self.receiver.post_multi(&mut self.lower, buffer, least, ticket);
        self.flush();
        Ok(request)
    }

    #[inline]
    pub(crate) fn probe(&mut self, selector: Selector) -> Answer<Option<Envelope>> {
        match self.receiver.peek(&selector.pattern(self.options.max_tag)?) {
            None => self.check_source(selector).map(|()| None),
            found => Ok(found),
        }
    }

    pub(crate) fn claim(
        &mut self,
        selector: Selector,
        context: ContextId,
    ) -> Answer<Option<Claimed>> {
        self.check()?;
        let pattern = selector.pattern(self.options.max_tag)?;
        self.lower.completions.admit(context, Place::Receive)?;
        let claimed = self.receiver.claim(&pattern);
        if claimed.is_none() {
            self.lower.completions.release(context, Place::Receive);
            self.check_source(selector)?;
        }
        Ok(claimed)
    }

    /// Fails if no message for `selector` can come any more, so that a loop of probes ends.
    #[inline]
    fn check_source(&mut self, selector: Selector) -> Answer<()> {
        self.check()?;
        self.lower.completions.note_miss();
        let Some(peer) = selector.source else { return Ok(()) };
        if selector.passive && self.lower.peers.find(peer).is_none() {
            return self.lower.peers.failure_of(peer).map_or(Ok(()), |it| Err(it.boxed()));
        }
        self.contact(peer).map(|source| self.lower.peers.note_probe(source.association))
    }

    /// It takes `callback` unless it fails, so that the caller drops that without the lock.
    pub(crate) fn start_task(
        &mut self,
        callback: &mut Option<Callback>,
        ticket: Ticket,
    ) -> Answer<()> {
        self.check()?;
        callback.take().into_iter().for_each(|it| self.lower.completions.start_task(it, ticket));
        Ok(())
    }

    pub(crate) fn cancel(&mut self, request: Request) {
        self.receiver.cancel(&mut self.lower, request);
        self.settle();
    }

    pub(crate) fn cancel_receive(&mut self, context: ContextId, token: u64) -> bool {
        (self.receiver.cancel_token(&mut self.lower, (context, token)), self.settle()).0
    }

    pub(crate) fn cancel_send(&mut self, context: ContextId, token: u64) -> bool {
        (self.sender.cancel_token(&mut self.lower, (context, token)), self.flush()).0
    }

    /// Withdraws a context's receives, and throws its completions away from now on.
    pub(crate) fn drop_context(&mut self, context: ContextId) {
        if self.lower.completions.has_receives(context) {
            let is_own = |ticket: Ticket| ticket.context() == context && !ticket.is_future();
            self.receiver.withdraw_all(&mut self.lower, is_own, &Error::Cancelled);
            self.settle();
        }
        self.lower.completions.retire_context(context);
    }

    // The steps of taking a context's buffers back, each harsher than the last.

    pub(crate) fn withdraw_receives_of(&mut self, context: ContextId) {
        self.lower.completions.give_up_notices(context);
        self.receiver.withdraw_all(
            &mut self.lower,
            |it| it.context() == context,
            &Error::Cancelled,
        );
        self.settle();
    }

    pub(crate) fn cancel_sends_of(&mut self, context: ContextId) {
        self.sender.cancel_all_of(&mut self.lower, context);
        self.flush();
    }

    pub(crate) fn end_connections_of(&mut self, context: ContextId) {
        let filling = self.receiver.connections_of(&self.lower, context);
        for id in self
            .sender
            .connections_of(context)
            .chain(self.rma.connections_of(context))
            .chain(filling)
        {
            self.lower.peers.fail(id, PeerFailure::Lost);
        }
        self.flush();
    }

    pub(crate) fn stop_device_now(&mut self) {
        self.stop_device("it does not give up the receives in its list".into());
        self.flush();
    }

    /// Whether any of a context's buffers is on its way over a connection.
    pub(crate) fn has_traffic_of(&self, context: ContextId) -> bool {
        let mut outgoing =
            self.sender.connections_of(context).chain(self.rma.connections_of(context));
        outgoing.next().is_some() || !self.receiver.connections_of(&self.lower, context).is_empty()
    }

    pub(crate) fn has_buffers_of(&self, context: ContextId) -> bool {
        self.has_traffic_of(context) || self.receiver.has_any_of(context)
    }

    // Closing.

    pub(crate) fn begin_close(&mut self) {
        if self.refusal().is_none() {
            self.lower.peers.refuse_all(Error::Closed);
        }
        self.lower.completions.schedule_all_tasks();
        self.receiver.withdraw_all(&mut self.lower, |_| true, &Error::Closed);
        self.settle();
    }

    /// Disconnects from each peer that has all our messages, and says whether all have gone.
    pub(crate) fn advance_close(&mut self) -> bool {
        // A receive that the NIC still has may yet match, and need its sender.
        if !self.is_withdrawing() {
            self.lower.peers.close_idle();
        }
        self.settle();
        self.lower.peers.len() == 0 && !self.is_withdrawing()
    }

    fn is_withdrawing(&self) -> bool {
        self.receiver.is_withdrawing() && !self.has_failed
    }

    /// Gives up on the peers that are left. Firmware then still has to end their connections.
    pub(crate) fn abandon_peers(&mut self) {
        self.lower.peers.fail_all(PeerFailure::Closed);
        self.settle();
    }

    /// Whether firmware has yet to make, connect or destroy any queue pair.
    #[inline]
    pub(crate) fn awaits_firmware(&self) -> bool {
        self.lower.transport.has_jobs()
    }

    /// Stops the NIC, and fails every operation. Every later call fails too.
    #[cold]
    fn stop_device(&mut self, reason: String) {
        let error = Error::device(self.nic.stop(reason));
        self.has_failed = true;
        self.lower.peers.refuse_all(error.clone());
        self.lower.completions.schedule_all_tasks();
        self.receiver.fail_with_device(&mut self.lower, &error);
        self.lower.peers.fail_all(PeerFailure::Lost);
    }

    // Progress.

    /// The application's turn, which is its `polls`th.
    #[inline(always)]
    pub(crate) fn poll(&mut self, polls: u64) -> Idle {
        let idle = self.advance(polls, true);
        self.device_had_turn = true;
        idle
    }

    /// The same, before it reads a context's completions. If there are some already, it is mostly
    /// spared the work.
    #[inline(always)]
    pub(crate) fn poll_for(&mut self, polls: u64, context: ContextId) -> Idle {
        if !self.lower.completions.is_empty(context) && !polls.is_multiple_of(POLLS_PER_PROGRESS) {
            return Idle::Poll;
        }
        // After news or a probe, callers read until they find nothing before they act. The
        // device has just had its turn then, so one such poll is kept short.
        let is_devices_turn = !std::mem::take(&mut self.device_had_turn);
        self.advance(polls, is_devices_turn)
    }

    #[inline(always)]
    fn advance(&mut self, polls: u64, is_devices_turn: bool) -> Idle {
        let is_overdue = polls.is_multiple_of(POLLS_PER_PROGRESS);
        let lets_device_work =
            is_overdue || (is_devices_turn && !self.lower.transport.has_completion());
        let idle = if lets_device_work { self.nic.device().idle() } else { Idle::Poll };
        if self.lower.transport.has_completion() || self.awaits_firmware() {
            self.device_had_turn = self.lower.transport.has_completion();
            self.progress();
        }
        if polls.is_multiple_of(POLLS_PER_CLOCK) {
            self.run_timers();
        }
        idle
    }

    /// The helper's turn.
    pub(crate) fn serve_unattended(&mut self) -> NextTurn {
        self.helper_awaits_interrupt = false;
        self.progress();
        self.run_timers();
        if !self.has_failed && !self.lower.transport.has_completion() {
            self.lower.transport.arm();
        }
        match self.awaits_firmware() {
            _ if !self.has_failed && self.lower.transport.has_completion() => NextTurn::Now,
            true => NextTurn::Soon,
            false => {
                self.helper_awaits_interrupt = self.lower.completions.tasks_due() == 0;
                NextTurn::OnInterrupt
            }
        }
    }

    /// Ends a call that has read notices, or has left tasks or user's code to be run.
    pub(crate) fn take_deferred(&mut self) -> Deferred {
        for writer in self.lower.completions.take_writers() {
            if let Some(from) = self.lower.peers.find(writer) {
                self.rma.on_notice_read(&mut self.lower, from);
                self.flush();
            }
        }
        if self.lower.completions.tasks_due() > 0 {
            self.wake_helper();
        }
        self.lower.completions.take_deferred()
    }

    /// There is work that no interrupt will announce.
    fn wake_helper(&mut self) {
        if std::mem::take(&mut self.helper_awaits_interrupt) {
            self.nic.device().wake();
        }
    }

    #[cold]
    fn run_timers(&mut self) {
        let now = self.nic.device().now();
        if now < self.next_tick || self.has_failed {
            return;
        }
        self.next_tick = now + TICK;
        // With a helper to serve it, named contexts need not meet at the firmware's lock.
        match if self.options.helped { self.nic.check() } else { self.nic.serve() } {
            Ok(()) => self.lower.peers.on_timer(now, self.lower.transport.datagram_room()),
            Err(error) => self.stop_device(error.to_string()),
        }
        self.lower.completions.schedule_all_tasks();
        if !self.receiver.is_withdrawing() {
            self.lower.peers.reuse_numbers();
        }
        self.settle();
    }

    #[inline(never)]
    fn progress(&mut self) {
        self.drain(BATCH);
        self.settle();
    }

    /// Does all that a batch of completions, or a withdrawal, has left to be done.
    #[inline]
    fn settle(&mut self) {
        self.flush();
        if !self.has_failed {
            self.receiver.settle(&mut self.lower);
        }
    }

    /// Does what the parts have asked for during this call.
    #[inline]
    fn flush(&mut self) {
        let Lower { peers, transport, .. } = &self.lower;
        if peers.has_actions() | transport.has_scheduled() | transport.has_jobs() {
            self.flush_all();
        }
    }

    #[inline(never)]
    fn flush_all(&mut self) {
        loop {
            while let Some(action) = self.lower.peers.poll_action() {
                self.perform(action);
            }
            while let Some(id) = self.lower.transport.next_scheduled() {
                self.pump(id);
            }
            if !(self.awaits_firmware() && self.advance_jobs()) {
                return;
            }
        }
    }

    fn perform(&mut self, action: Action) {
        let transport = &mut self.lower.transport;
        match action {
            Action::SendHello { to, hello } => {
                transport.send_datagram(to.port(), to.qpn(), hello.as_bytes())
            }
            Action::Connect { connection, address, remote, psn } => {
                let Terms { mtu, log_reads_served, sending_qpn, receiving_qpn, .. } = remote;
                let (port, qpns) = (address.port(), [sending_qpn.get(), receiving_qpn.get()]);
                let end = RemoteEnd { port, qpns, mtu, log_reads_served, psn: remote.psn.get() };
                transport.connect(connection, &end, psn);
            }
            Action::Resume(id) => transport.schedule(id),
            Action::Send(id, control, context) => {
                transport.send_control(id, &control.encode(), context)
            }
            Action::Keepalive(id) => transport.keep_alive(id),
            Action::TearDown(id) => transport.destroy(id),
        }
    }

    /// Posts what waits for a connection, with one doorbell.
    fn pump(&mut self, id: ConnectionId) {
        if self.lower.peers.is_up(id) {
            let to = self.lower.peers.of_connection(id);
            self.lower.transport.post_pending(id);
            self.rma.pump(&mut self.lower, to);
            self.sender.pump(&mut self.lower, to);
            self.lower.transport.ring(id);
        }
    }

    /// Picks up what firmware has finished, and says whether there was anything.
    #[cold]
    fn advance_jobs(&mut self) -> bool {
        let (mut destroyed, mut any) = (Vec::new(), false);
        while let Some((id, done)) = self.lower.transport.advance_jobs() {
            any = true;
            // What the NIC accepted is still delivered, and what it finished still succeeds.
            if matches!(done, JobDone::Destroyed) {
                self.drain(self.lower.transport.capacity());
            }
            // A command may just have stopped the NIC, and then no peer is to blame.
            if let (false, Err(error)) = (self.has_failed, self.nic.check()) {
                self.stop_device(error.to_string());
            }
            let (peer, lower) = (self.lower.peers.of_connection(id), &mut self.lower);
            match done {
                JobDone::Created(Ok(qpns)) => {
                    lower.peers.on_created(id, qpns, self.nic.device().now())
                }
                JobDone::Connected(Ok(())) => lower.peers.on_connected(id, self.nic.device().now()),
                JobDone::Created(Err(error)) | JobDone::Connected(Err(error)) => {
                    tagwire_hal::warn!("could not connect to peer {}: {error}", peer.peer.index());
                    lower.peers.on_unconnectable(id);
                }
                JobDone::RequesterCreated(qpn) => {
                    self.rma.on_requester_created(lower, peer, qpn.map_err(Error::device))
                }
                JobDone::RequesterConnected(outcome) => {
                    self.rma.on_requester_connected(lower, peer, outcome.map_err(Error::device))
                }
                JobDone::ResponderCreated(qpn) => {
                    self.rma.on_responder_created(lower, peer, qpn.map_err(Error::device))
                }
                JobDone::Destroyed => {
                    destroyed.push(peer);
                    continue;
                }
            }
            // Its answer goes out before the next job's commands.
            break;
        }
        self.end_associations(&destroyed);
        if self.awaits_firmware() {
            self.wake_helper();
        }
        any
    }

    /// Fails all that depends on these peers, whose queue pairs are gone.
    fn end_associations(&mut self, peers: &[PeerRef]) {
        // No action may outlast the connection that it names.
        while let Some(action) = self.lower.peers.poll_action() {
            self.perform(action);
        }
        let (lower, mut ended, mut is_awaited) = (&mut self.lower, SideTable::default(), false);
        for peer in peers {
            let error = lower.peers.error_of(peer.connection);
            for unfinished in lower.transport.release(peer.connection) {
                if let WrContext::Inject(context) = unfinished {
                    lower.completions.fail_inject(context, error.clone());
                }
            }
            ended.insert(peer.association, error);
            is_awaited |= lower.peers.is_awaited(peer.association);
        }
        if is_awaited {
            self.receiver.fail_all(lower, &ended);
            self.sender.fail_all(lower, &ended);
            self.rma.fail_all(lower, &ended);
        }
        peers.iter().for_each(|peer| lower.peers.remove(peer.connection));
        if is_awaited && !self.has_failed {
            self.receiver.settle(lower);
        }
    }

    // The NIC's completions.

    #[inline(always)]
    fn drain(&mut self, most: usize) {
        for _ in 0..if self.has_failed { 0 } else { most } {
            let Some(cqe) = self.lower.transport.poll() else { return };
            if let Err(Fault(reason)) = self.dispatch(&cqe) {
                return self.stop_device(reason);
            }
        }
    }

    #[inline(always)]
    fn dispatch(&mut self, cqe: &RawCqe) -> Result<(), Fault> {
        let qpn = cqe.origin.qpn();
        if let Some(id) = self.lower.transport.connection_of(qpn) {
            if let Some((buffer, payload, route)) = cqe.as_received() {
                self.lower.transport.check_buffer(buffer, payload.len)?;
                let counted = route == Route::Unexpected;
                if let Err(violation) = self.on_received(id, buffer, payload, counted) {
                    self.receiver.on_dropped(counted);
                    self.lower.peers.blame(id, violation);
                }
                self.lower.transport.repost(buffer);
                return Ok(());
            }
            if let Some(count) =
                cqe.as_sent().and_then(|counter| self.lower.transport.ended_by(id, qpn, counter))
            {
                self.on_sent(id, count?);
                return Ok(());
            }
        }
        self.dispatch_other(&{ *cqe })
    }

    /// A message lies in a shared receive buffer.
    #[inline(always)]
    fn on_received(
        &mut self,
        id: ConnectionId,
        buffer: u16,
        payload: Payload,
        counted: bool,
    ) -> Result<(), Violation> {
        let incoming = Incoming { from: self.lower.peers.on_message(id)?, buffer, counted };
        match Eager::parse(self.lower.transport.buffer(buffer).load(0), payload) {
            Some(eager) => self.receiver.on_eager(&mut self.lower, incoming, eager),
            None => self.on_message(incoming, payload),
        }
    }

    #[inline(never)]
    fn on_message(&mut self, incoming: Incoming, payload: Payload) -> Result<(), Violation> {
        let (Self { sender, receiver, rma, lower, .. }, from) = (self, incoming.from);
        let control =
            match Message::parse(&lower.transport.buffer(incoming.buffer).load(0), payload)? {
                Message::Offer { tag, offer } => {
                    return receiver.on_offer(lower, incoming, tag, offer);
                }
                Message::Fin(offer) => return sender.on_fin(lower, from, offer),
                Message::Control(control) => control,
            };
        match control {
            Control::Pull { offer, receive, capacity } => {
                sender.on_pull(lower, from, offer, receive, capacity)?
            }
            Control::Retracted { offer } => sender.on_retracted(lower, from, offer)?,
            Control::Ack => sender.on_ack(lower, from),
            Control::Data { receive, offset, total } => {
                let len = payload.len as usize - Control::LEN;
                receiver.on_data(lower, incoming, receive, (offset, len, total))?;
            }
            Control::RemoteData { offer, data } => {
                receiver.on_remote_data(lower, from, offer, data)?
            }
            Control::Retract { offer, tag } => receiver.on_retract(lower, from, offer, tag),
            Control::AckRequest => receiver.on_ack_request(lower, from)?,
            Control::RmaRequest { qpn, psn } => rma.on_request(lower, from, qpn, psn)?,
            Control::RmaReply { qpn } => rma.on_reply(lower, from, qpn)?,
            Control::WriteNotify { data, len } => rma.on_write_notify(lower, from, data, len)?,
            Control::NotifyAck => rma.on_notify_ack(lower, from)?,
            Control::Credit { amount, exhausted } => {
                lower.peers.on_credit(from.connection, amount, exhausted)
            }
            Control::Disconnect { fins } => {
                lower.peers.on_disconnect(from.connection, fins);
                sender.confirm(lower, from, 0);
            }
        }
        Ok(())
    }

    /// A connection's oldest `count` work requests have succeeded.
    #[inline(never)]
    fn on_sent(&mut self, id: ConnectionId, mut count: usize) {
        let lower = &mut self.lower;
        while let Some(context) = lower.transport.retire(id, &mut count) {
            match context {
                WrContext::Send(send) => self.sender.on_sent(lower, send),
                WrContext::Read(receive) => self.receiver.on_read(lower, receive, id),
                WrContext::WriteNotify(write) => self.rma.finish(lower, write, None),
                WrContext::Disconnect => lower.peers.on_disconnect_acknowledged(id),
                WrContext::None
                | WrContext::Reply
                | WrContext::Inject(_)
                | WrContext::Transfer(_) => {}
            }
        }
    }

    /// Handles all but the two commonest kinds of completion.
    #[inline(never)]
    fn dispatch_other(&mut self, raw: &RawCqe) -> Result<(), Fault> {
        let cqe = Cqe::parse(raw).map_err(tagwire_driver::Error::from)?;
        let lower = &mut self.lower;
        let peer = lower.transport.connection_of(cqe.qpn).map(|id| lower.peers.of_connection(id));
        match (peer, cqe.outcome) {
            (Some(from), Outcome::Matched { slot, stage }) => {
                // A peer that has broken the protocol is still heard out, to free the slot.
                _ = lower.peers.on_message(from.connection);
                self.on_error(from, raw);
                self.receiver.on_match(&mut self.lower, from, slot, stage)?;
            }
            (Some(to), Outcome::Sent { counter, .. } | Outcome::SendFailed { counter, .. })
                if lower.transport.is_requester(to.connection, cqe.qpn) =>
            {
                if self.rma.on_completion(lower, to, counter, raw.error().map(|(why, _)| why))? {
                    self.on_error(to, raw);
                }
            }
            (Some(to), Outcome::SendFailed { counter, .. }) => {
                self.on_error(to, raw);
                // The NIC's own requests, for rendezvous, are in no ring of ours.
                if let Some(count) = self.lower.transport.ended_by(to.connection, cqe.qpn, counter)
                {
                    self.on_send_failed(to.connection, count?);
                }
            }
            (Some(from), Outcome::ReceiveFailed { counter, .. }) => {
                lower.transport.check_buffer(counter, 0)?;
                lower.transport.repost(counter);
                self.on_error(from, raw);
            }
            (_, Outcome::ListDone { op, success, .. }) => {
                self.receiver.on_list_done(lower, op, success)??
            }
            (None, outcome) if cqe.qpn == lower.transport.datagram_qpn() => {
                lower
                    .transport
                    .complete_datagram(outcome)?
                    .into_iter()
                    .for_each(|it| self.on_datagram(&it));
            }
            _ => {
                return Err(Fault(format!("it wrote a completion that nothing explains: {cqe:?}")));
            }
        }
        Ok(())
    }

    fn on_error(&mut self, to: PeerRef, cqe: &RawCqe) {
        if let Some(cause) = transport::failure_in(cqe, to.peer) {
            self.lower.peers.fail(to.connection, cause);
        }
    }

    /// Every failed request gets a completion, so those before it that got none have succeeded.
    /// The operation that it was for fails with the connection.
    fn on_send_failed(&mut self, id: ConnectionId, count: usize) {
        self.on_sent(id, count - 1);
        if let Some(WrContext::Inject(context)) = self.lower.transport.retire_failed(id) {
            self.lower.completions.fail_inject(context, self.lower.peers.error_of(id));
        }
    }

    fn on_datagram(&mut self, datagram: &[u8]) {
        let Some(request) = self.lower.peers.on_datagram(datagram) else { return };
        let opened =
            self.lower.peers.requester(&request).and_then(|peer| self.open_association(peer));
        let opened =
            opened.inspect_err(|error| tagwire_hal::warn!("refusing a connection: {error}"));
        self.lower.peers.accept(&request, opened.ok());
    }
}
