//! One matching domain. Everything here runs under the domain's lock.
//!
//! [`Engine`] owns the parts, and passes each call of the application and each completion of the
//! NIC to the part that it is for. It holds no protocol. A part keeps its state to itself, and
//! imports only parts below it; `tests/layers.rs` has the order, and checks it.

mod completions;
mod credit;
mod handles;
mod index;
mod list;
mod lower;
mod memory;
mod options;
mod peers;
mod protocol;
mod receive;
mod rma;
mod send;
mod table;
mod transport;

use std::sync::Arc;
use std::time::Duration;

use tagwire_hal::{Device, Idle};
use tagwire_matching::{OutOfStep, Pattern};
use tagwire_ring::cqe::{Cqe, Outcome, Payload, RawCqe, Route};
use zerocopy::IntoBytes;

use self::completions::Place;
pub(crate) use self::completions::{Callback, Completions, Ticket, Turn};
use self::credit::Grant;
use self::handles::{AssociationId, WrContext};
pub(crate) use self::handles::{ContextId, FutureId, WeakContext};
use self::index::Key as By;
use self::lower::Lower;
use self::memory::Memory;
pub(crate) use self::options::{DEFAULT_SEND_LIMIT, Options};
pub(crate) use self::peers::AddressTable;
use self::peers::{Action, Aftermath, PeerRef, Peers, Readiness, Unfinished};
pub(crate) use self::protocol::EAGER_MAX;
use self::protocol::{Control, Eager, Message, Terms, Violation, require};
pub(crate) use self::receive::Claimed;
use self::receive::{Incoming, Receiver};
pub(crate) use self::rma::Access;
use self::rma::{RemoteCounts, Rma};
use self::send::Sender;
use self::transport::{BOUNCE_LEN, JobDone, RemoteEnd, Transport};
use crate::backend::Nic;
use crate::deferred::Deferred;
use crate::{
    Address, Atomic, Buffer, Envelope, Error, Header, Peer, PeerFailure, ProtectionDomain, Request,
    Selector, Stats,
};

const _: () = assert!(EAGER_MAX <= BOUNCE_LEN);
/// Completions that one poll handles, so that it returns soon.
const BATCH: usize = 64;
/// An application that always has a completion to read still makes progress this often.
const POLLS_PER_PROGRESS: u64 = 16;
const POLLS_PER_CLOCK: u64 = 256;
const TICK: Duration = Duration::from_millis(25);
/// How often it looks for what can be freed.
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);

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
    next_sweep: Duration,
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
            let seed = crate::address::new_nonce()?
                .into_iter()
                .fold(0, |all, it| all << 8 | u64::from(it));
            let peers = Peers::new(
                options.for_peers(context, seed),
                Arc::clone(shared.get_or_insert_with(own)),
            );
            engines.iter_mut().take(1).for_each(|first| first.lower.peers.add_sibling(qpn));
            let (memory, completions) =
                (Memory::new(&host.nic, host.cache.clone()), Completions::new(options.limits()));
            engines.push(Self {
                sender: Sender::default(),
                receiver: Receiver::new(&host.nic, list, options.offload, options.max_tag)?,
                rma: Rma::new(host.nic.capabilities().atomics, host.counters.clone()),
                lower: Lower { transport, memory, peers, completions },
                nic: Arc::clone(&host.nic),
                options,
                next_tick: Duration::ZERO,
                next_sweep: Duration::ZERO,
                has_failed: false,
                helper_awaits_interrupt: false,
                device_had_turn: false,
            });
        }
        Ok((engines, shared.expect("an endpoint has a context")))
    }

    pub(crate) fn stats(&self) -> Stats {
        let Lower { transport, memory, peers, completions } = &self.lower;
        let (nic_completions, lent_keys) =
            (transport.completions_read(), transport.lent_keys() as u64);
        let parts = [
            self.sender.stats(),
            self.receiver.stats(),
            self.rma.stats(),
            peers.stats(),
            memory.stats(),
            completions.stats(),
        ];
        parts
            .into_iter()
            .fold(Stats { nic_completions, lent_keys, ..Stats::default() }, Stats::plus)
    }

    /// For the calls that concern no other part: contexts, wakers, futures and the turns of tasks.
    #[inline]
    pub(crate) fn completions(&mut self) -> &mut Completions {
        &mut self.lower.completions
    }

    pub(crate) fn remote_counts(&self) -> &RemoteCounts {
        self.rma.remote_counts()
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

    /// `peers`, for an event that may set a deadline.
    fn peers_now(&mut self) -> &mut Peers {
        self.lower.peers.set_time(self.nic.device().now());
        &mut self.lower.peers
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
        self.peers_now().contact(peer)?;
        self.flush();
        Ok(())
    }

    #[inline(always)]
    fn destination(&mut self, peer: Peer, tag: u64) -> Answer<PeerRef> {
        if tag > self.options.max_tag {
            return Err(Error::TagTooWide(tag).boxed());
        }
        self.check()?;
        loop {
            match self.lower.peers.find_sendable(peer) {
                Some(known) => return Ok(known),
                None => self.connect(peer)?,
            }
        }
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
            self.flush_unless(header.more);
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
        }
        self.flush();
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
        self.flush_unless(header.more);
        Ok(())
    }

    pub(crate) fn transfer(
        &mut self,
        peer: Peer,
        access: Access,
        buffer: &mut Buffer,
        ticket: Ticket,
    ) -> Answer<()> {
        access.check(buffer.size())?;
        let to = self.destination(peer, 0)?;
        self.rma.start(&mut self.lower, to, (access, None), buffer, Some(ticket))?;
        self.flush();
        Ok(())
    }

    /// `buffer` is for the numbers that it finds, if it fetches them.
    pub(crate) fn atomic(
        &mut self,
        peer: Peer,
        (access, atomic): (Access, Atomic),
        buffer: &mut Buffer,
        ticket: Ticket,
    ) -> Answer<()> {
        self.rma.check_atomic(access, &atomic, buffer.size())?;
        let to = self.destination(peer, 0)?;
        self.rma.start(&mut self.lower, to, (access, Some(atomic)), buffer, Some(ticket))?;
        self.flush();
        Ok(())
    }

    /// Messages and transfers have different queue pairs, so each part holds its own back.
    pub(crate) fn fence(&mut self, peer: Peer, ticket: Option<Ticket>) -> Answer<()> {
        let (to, buffer) = (self.destination(peer, 0)?, &mut Buffer::default());
        // One with no completion is under no limit, so a run of them must not pile up.
        if ticket.is_none()
            && self.rma.ends_in_fence(to)
            && self.sender.ends_in_fence(to.association)
        {
            return Ok(());
        }
        self.rma.start(&mut self.lower, to, (Access::FENCE, None), buffer, ticket)?;
        self.sender.add_fence(&mut self.lower, to);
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
        // Naming a source contacts it, so that its silence or death ends the receive. That may
        // let messages in, so it comes first.
        let source = match selector.source.map(|peer| self.contact(peer)).transpose() {
            Ok(source) => source,
            Err(error) => return self.receive_from_failed(pattern, error, buffer, ticket),
        };
        if self.receiver.has_waiting()
            && let Some(request) = self.receive_waiting(pattern, buffer, ticket)
        {
            return Ok(request);
        }
        Ok(self.receiver.post(&mut self.lower, (pattern, selector.tagged), source, buffer, ticket))
    }

    #[inline(never)]
    fn receive_waiting(
        &mut self,
        pattern: Pattern,
        buffer: &mut Buffer,
        ticket: Ticket,
    ) -> Option<Request> {
        let claimed = self.receiver.claim(&pattern)?;
        Some(self.receive_claimed(claimed, buffer, ticket))
    }

    /// What a failed peer has sent can still be received. A stale one's index may be another's.
    #[cold]
    fn receive_from_failed(
        &mut self,
        pattern: Pattern,
        error: Box<Error>,
        buffer: &mut Buffer,
        ticket: Ticket,
    ) -> Answer<Request> {
        let is_known = !matches!(*error, Error::UnknownPeer);
        is_known.then(|| self.receive_waiting(pattern, buffer, ticket)).flatten().ok_or_else(|| {
            self.lower.completions.release(ticket.context(), Place::Receive);
            error
        })
    }

    /// The claim has its place under the limit already.
    #[inline(always)]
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
        let found = self.receiver.peek(&self.lower.peers, &selector.pattern(self.options.max_tag)?);
        // A stale peer's index may be another's.
        match found.filter(|found| selector.source.is_none_or(|peer| peer.means(found.peer))) {
            None => self.check_source(selector).map(|()| None),
            found => Ok(found),
        }
    }

    pub(crate) fn claim(
        &mut self,
        selector: Selector,
        context: ContextId,
    ) -> Answer<Option<(Envelope, Claimed)>> {
        self.check()?;
        let pattern = selector.pattern(self.options.max_tag)?;
        self.lower.completions.admit(context, Place::Receive)?;
        let found =
            self.probe(selector).map(|found| Some((found?, self.receiver.claim(&pattern)?)));
        if !matches!(found, Ok(Some(_))) {
            self.lower.completions.release(context, Place::Receive);
        }
        found
    }

    /// Fails if no message for `selector` can come any more, so that a loop of probes ends.
    #[inline]
    fn check_source(&mut self, selector: Selector) -> Answer<()> {
        self.check()?;
        self.lower.completions.note_miss();
        let Some(peer) = selector.source else { return Ok(()) };
        if selector.passive && self.lower.peers.find(peer).is_none() {
            return self.lower.peers.check(peer).map(|_| ()).map_err(Error::boxed);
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
        (self.receiver.cancel_token(&mut self.lower, context, token), self.settle()).0
    }

    pub(crate) fn cancel_send(&mut self, context: ContextId, token: u64) -> bool {
        (self.sender.cancel_token(&mut self.lower, context, token), self.flush()).0
    }

    /// Withdraws a context's receives, and throws its completions away from now on.
    pub(crate) fn drop_context(&mut self, context: ContextId) {
        if self.lower.completions.has_receives(context) {
            let own = Some(By::Context(context));
            self.receiver.withdraw_all(
                &mut self.lower,
                own,
                |it| !it.is_future(),
                &Error::Cancelled,
            );
            self.settle();
        }
        self.lower.completions.retire_context(context);
    }

    // The steps of taking a context's buffers back, each harsher than the last.

    pub(crate) fn withdraw_receives_of(&mut self, context: ContextId) {
        self.lower.completions.give_up_notices(context);
        let own = Some(By::Context(context));
        self.receiver.withdraw_all(&mut self.lower, own, |_| true, &Error::Cancelled);
        self.settle();
    }

    pub(crate) fn cancel_sends_of(&mut self, context: ContextId) {
        self.sender.cancel_all_of(&mut self.lower, context);
        self.rma.cancel_fenced_of(&mut self.lower, context);
        self.flush();
    }

    pub(crate) fn end_connections_of(&mut self, context: ContextId) {
        for id in self.associations_of(context) {
            self.lower.peers.fail(id, PeerFailure::Lost);
        }
        self.flush();
    }

    pub(crate) fn stop_device_now(&mut self) {
        self.stop_device("it does not give up the receives in its list".into());
        self.flush();
    }

    fn associations_of(&mut self, context: ContextId) -> Vec<AssociationId> {
        let Self { sender, receiver, rma, .. } = self;
        [
            sender.associations_of(context),
            rma.associations_of(context),
            receiver.associations_of(context),
        ]
        .concat()
    }

    /// Whether any of a context's buffers is on its way to or from a peer.
    pub(crate) fn has_traffic_of(&mut self, context: ContextId) -> bool {
        !self.associations_of(context).is_empty()
    }

    pub(crate) fn has_buffers_of(&mut self, context: ContextId) -> bool {
        let Self { sender, receiver, rma, .. } = self;
        sender.has_any_of(context) || rma.has_any_of(context) || receiver.has_any_of(context)
    }

    // Peers that come and go.

    pub(crate) fn watch_peers(&mut self, ticket: Ticket) {
        self.lower.completions.watch_peers(ticket, self.lower.peers.present());
    }

    pub(crate) fn disconnect(&mut self, peer: Peer, timeout: Duration) -> Answer<()> {
        self.check()?;
        let deadline = self.nic.device().now().saturating_add(timeout);
        if let Some(PeerRef { peer, association }) = self.peers_now().disconnect(peer, deadline)? {
            self.part_from(association, &Error::Peer { peer, cause: PeerFailure::Disconnected });
        }
        self.settle();
        Ok(())
    }

    pub(crate) fn reconnect(&mut self, peer: Peer) -> Answer<()> {
        self.check()?;
        let contact = self.peers_now().reconnect(peer);
        self.flush();
        Ok(contact?)
    }

    /// The endpoint that was `removed` goes by `successor` for as long as anything is left of it.
    pub(crate) fn remove(&mut self, removed: Peer, successor: Peer) {
        for PeerRef { peer, association } in self.peers_now().on_removed(successor) {
            let (peer, cause) = (removed.at(peer.context()), PeerFailure::Removed);
            self.report_departure(association, peer, &Error::Peer { peer, cause });
            self.part_from(association, &Error::Peer { peer, cause });
        }
        self.settle();
    }

    fn report_departure(&mut self, id: AssociationId, peer: Peer, why: &Error) {
        if self.lower.peers.take_arrival(id) {
            tagwire_hal::debug!("{why}");
            self.lower.completions.report_peer(peer, Some(why));
        }
    }

    fn part_from(&mut self, id: AssociationId, error: &Error) {
        if self.lower.peers.is_live(id) && self.lower.peers.is_awaited(id) {
            self.receiver.withdraw_all(&mut self.lower, Some(By::Association(id)), |_| true, error);
        }
        self.lower.peers.advance_parting(id);
    }

    // Closing.

    pub(crate) fn begin_close(&mut self) {
        if self.refusal().is_none() {
            self.lower.peers.refuse_all(Error::Closed);
        }
        self.lower.completions.schedule_all_tasks();
        self.receiver.withdraw_all(&mut self.lower, None, |_| true, &Error::Closed);
        self.lower.peers.part_from_all();
        self.settle();
    }

    /// Parts from each peer that has all our messages, and says whether all have gone.
    pub(crate) fn advance_close(&mut self) -> bool {
        self.advance_partings(BATCH);
        self.settle();
        let is_speaking = self.lower.transport.has_datagrams() && !self.has_failed;
        !(self.lower.peers.has_associations() || self.is_withdrawing() || is_speaking)
    }

    fn advance_partings(&mut self, most: usize) {
        // A receive that the NIC still has may yet match, and need its sender.
        if !(self.refusal().is_some() && self.is_withdrawing()) {
            self.lower.peers.advance_partings(most.min(self.lower.transport.datagram_room()));
        }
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
    fn awaits_firmware(&self) -> bool {
        self.lower.transport.has_jobs()
    }

    /// Whether the NIC has work that ends by itself: that, or the revocation of a key.
    pub(crate) fn awaits_nic(&self) -> bool {
        self.awaits_firmware() || (self.lower.transport.is_revoking() && !self.has_failed)
    }

    /// Stops the NIC, and fails every operation. Every later call fails too.
    #[cold]
    fn stop_device(&mut self, reason: String) {
        let error = Error::device(self.nic.stop(reason));
        let is_news = !std::mem::replace(&mut self.has_failed, true);
        self.lower.peers.refuse_all(error.clone());
        self.lower.completions.schedule_all_tasks();
        self.receiver.fail_with_device(&mut self.lower, &error);
        self.lower.peers.fail_all(PeerFailure::Lost);
        while is_news && let Some(send) = self.lower.transport.abandon_revocation() {
            self.sender.on_revoked(&mut self.lower, send);
        }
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
            // This may be the last poll, and a message that promised more may still wait.
            self.flush();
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
        let (mut idle, mut has_news) = (Idle::Poll, self.lower.transport.has_completion());
        if is_overdue || (is_devices_turn && !has_news) {
            (idle, has_news) = (self.nic.device().idle(), self.lower.transport.has_completion());
        }
        if has_news || self.lower.transport.has_work() {
            self.device_had_turn = has_news;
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
            self.rma.on_notice_read(&mut self.lower, writer);
        }
        self.flush();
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
        let (health, room) = (
            if self.options.helped { self.nic.check() } else { self.nic.serve() },
            self.lower.transport.datagram_room(),
        );
        match health.and_then(|()| self.lower.transport.check_revocations(now)) {
            Ok(()) => self.peers_now().on_timer(room),
            Err(error) => self.stop_device(error.to_string()),
        }
        self.advance_partings(room);
        self.lower.completions.schedule_all_tasks();
        if !self.receiver.is_withdrawing() {
            self.lower.peers.reuse_numbers();
        }
        self.settle();
        if now >= self.next_sweep {
            self.next_sweep = now + SWEEP_INTERVAL;
            self.sweep();
        }
    }

    /// Frees what peers that have left, and floods that have passed, no longer need.
    fn sweep(&mut self) {
        self.lower.peers.take_lingering().into_iter().for_each(|id| self.retire(id));
        let Lower { peers, completions, .. } = &mut self.lower;
        if peers.has_departed() {
            let named = completions.named_peers();
            peers.forget_departed(|peer| named.contains(&peer.index()));
        }
        let surplus = (self.sender.take_surplus(), self.receiver.take_surplus());
        if surplus.0.is_some() || surplus.1.is_some() {
            completions.defer().free_later(surplus);
        }
    }

    #[inline(never)]
    fn progress(&mut self) {
        self.drain(BATCH);
        self.settle();
    }

    /// Does all that a batch of completions, or a withdrawal, has left to be done.
    #[inline(always)]
    fn settle(&mut self) {
        self.flush();
        if !self.has_failed {
            self.receiver.settle(&mut self.lower);
        }
    }

    /// Does what the parts have asked for during this call.
    #[inline]
    pub(crate) fn flush(&mut self) {
        if self.lower.peers.has_actions() | self.lower.transport.has_work() {
            self.flush_all();
        }
    }

    /// If `more` messages follow, the last of them does it, or else the next poll.
    #[inline]
    fn flush_unless(&mut self, more: bool) {
        if !more {
            self.flush();
        }
    }

    #[inline(never)]
    fn flush_all(&mut self) {
        loop {
            self.perform_all();
            while let Some(id) = self.lower.transport.next_scheduled() {
                self.pump(id);
            }
            self.lower.peers.balance();
            if !(self.lower.peers.has_actions() || (self.awaits_firmware() && self.advance_jobs()))
            {
                return;
            }
        }
    }

    fn perform_all(&mut self) {
        while let Some(action) = self.lower.peers.poll_action() {
            self.perform(action);
        }
    }

    fn perform(&mut self, action: Action) {
        let Lower { transport, completions, .. } = &mut self.lower;
        match action {
            Action::Begin(id) => {
                transport.add_association(id);
                completions.add_association(id);
                self.sender.add_association(id);
                self.receiver.add_association(id);
                self.rma.add_association(id);
            }
            Action::SendHello { to, hello } => {
                transport.send_datagram(to.port(), to.qpn(), hello.as_bytes())
            }
            Action::Create(id) => {
                transport.open(id).unwrap_or_else(|error| self.on_unconnectable(id, &error));
            }
            Action::Connect { id, address, remote, psn } => {
                let Terms { mtu, log_reads_served, sending_qpn, receiving_qpn, .. } = remote;
                let (port, qpns) = (address.port(), [sending_qpn.get(), receiving_qpn.get()]);
                let end = RemoteEnd { port, qpns, mtu, log_reads_served, psn: remote.psn.get() };
                transport.connect(id, &end, psn);
            }
            Action::Announce(peer) => {
                tagwire_hal::debug!("peer {} has arrived", peer.index());
                completions.report_peer(peer, None);
            }
            Action::Resume(id) => transport.schedule(id),
            Action::Send(id, control, context) => {
                transport.send_control(id, &control.encode(), context)
            }
            Action::Keepalive(id) => transport.keep_alive(id),
            Action::TearDown(id) => transport.destroy(id),
        }
    }

    /// Posts what waits for a peer, with one doorbell, or asks for a connection to post it on.
    fn pump(&mut self, id: AssociationId) {
        let Self { sender, rma, lower, .. } = self;
        match lower.peers.readiness(id) {
            Readiness::Ready => {
                lower.peers.note_use(id);
                lower.peers.top_up(id);
                lower.transport.empty_outbox(id);
                lower.transport.post_pending(id);
                rma.pump(lower, lower.peers.peer_of(id));
                sender.pump(lower, id);
                if sender.is_at_fence(id) && rma.try_lift_fence(lower, id) {
                    sender.lift_fence(lower, id);
                    lower.transport.schedule(id);
                }
            }
            Readiness::Draining => {
                lower.transport.post_pending(id);
                rma.pump(lower, lower.peers.peer_of(id));
                let business = lower.transport.has_outbox(id) || rma.has_notices(id);
                lower.peers.advance_drain(id, Unfinished { transfers: rma.has_work(id), business });
            }
            Readiness::Unconnected => {
                if sender.has_work(id) || rma.has_work(id) || lower.transport.has_outbox(id) {
                    self.peers_now().want_connection(id);
                }
                return;
            }
            Readiness::Unusable => return,
        }
        lower.transport.ring(id);
    }

    /// Picks up what firmware has finished, and says whether there was anything.
    #[cold]
    fn advance_jobs(&mut self) -> bool {
        let Some((id, done)) = self.lower.transport.advance_jobs() else {
            if self.awaits_firmware() {
                self.wake_helper();
            }
            return false;
        };
        // What the NIC accepted is still delivered, and what it finished still succeeds.
        if matches!(done, JobDone::Destroyed) {
            self.drain(self.lower.transport.capacity());
        }
        // A command may just have stopped the NIC, and then no peer is to blame.
        if let (false, Err(error)) = (self.has_failed, self.nic.check()) {
            self.stop_device(error.to_string());
        }
        let (peer, lower) = (self.peers_now().peer_of(id), &mut self.lower);
        match done {
            JobDone::Created(Ok(qpns)) => {
                let [sending_qpn, receiving_qpn] = qpns.map(Into::into);
                let terms = Terms {
                    mtu: self.options.path.port().mtu,
                    log_reads_served: self.nic.capabilities().log_reads_served,
                    psn: lower.transport.first_psn().into(),
                    sending_qpn,
                    receiving_qpn,
                    ..Terms::default()
                };
                lower.peers.on_created(id, terms);
            }
            JobDone::Connected(Ok(())) => lower.peers.on_connected(id),
            JobDone::Created(Err(error)) | JobDone::Connected(Err(error)) => {
                self.on_unconnectable(id, &error);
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
            JobDone::Destroyed => self.on_destroyed(peer),
        }
        true
    }

    fn on_unconnectable(&mut self, id: AssociationId, error: &tagwire_driver::Error) {
        let peer = self.lower.peers.peer_of(id).peer.index();
        tagwire_hal::warn!("could not connect to peer {peer}: {error}");
        self.lower.peers.on_unconnectable(id);
    }

    /// A connection's queue pairs are gone, or an association that had none has failed.
    fn on_destroyed(&mut self, PeerRef { peer, association: id }: PeerRef) {
        // No action may outlast the connection that it names.
        self.perform_all();
        let lower = &mut self.lower;
        let unfinished = lower.transport.release(id);
        let Aftermath { is_drained, is_released, failure } = lower.peers.on_destroyed(id);
        self.rma.on_disconnected(id, is_released);
        if is_drained {
            self.sender.on_drained(lower, id);
        }
        if is_released {
            self.report_departure(id, peer, &Error::Peer { peer, cause: PeerFailure::Removed });
        }
        if let Some(cause) = failure {
            self.end_association(id, cause, &unfinished);
        }
        if !self.has_failed {
            self.receiver.settle(&mut self.lower);
        }
    }

    /// Fails all that depends on an association, and the work requests that it left `unfinished`.
    /// If its peer still has keys, it has them revoked, and is called again after that.
    fn end_association(&mut self, id: AssociationId, cause: PeerFailure, unfinished: &[WrContext]) {
        let (error, lower) = (self.lower.peers.error(id, cause), &mut self.lower);
        for &request in unfinished {
            if let WrContext::Inject(context) = request {
                lower.peers.note_loss(id);
                lower.completions.fail_inject(context, error.clone());
            }
        }
        if lower.peers.is_awaited(id) && !self.has_failed && self.sender.recall_keys(lower, id) {
            return;
        }
        if lower.peers.is_awaited(id) {
            lower.peers.note_loss(id);
            self.receiver.fail_all(lower, id, &error);
            self.sender.fail_all(lower, id, &error);
            self.rma.fail_all(lower, id, &error);
        }
        self.receiver.abandon_fragments(&mut lower.peers, id);
        lower.peers.end(id, cause);
        self.report_departure(id, self.lower.peers.peer_of(id).peer, &error);
        self.retire(id);
    }

    /// Frees an association that has ended, unless something still names it. Its offers are lost,
    /// but stay as failures while a whole message could otherwise be received in their place.
    fn retire(&mut self, id: AssociationId) {
        let Lower { peers, completions, .. } = &mut self.lower;
        if !peers.has_whole_messages(id) {
            self.receiver.drop_offers(peers, id);
        }
        peers.retire(id, completions.has_unread_of(id));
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
        if let Some(id) = self.lower.transport.association_of(qpn) {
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
        id: AssociationId,
        buffer: u16,
        payload: Payload,
        counted: bool,
    ) -> Result<(), Violation> {
        if !self.lower.peers.is_ready(id) {
            self.on_early_message(id)?;
        }
        let incoming = Incoming { from: id, buffer, counted };
        match Eager::parse(self.lower.transport.buffer(buffer).load(0), payload) {
            Some(eager) => self.receiver.on_eager(&mut self.lower, incoming, eager),
            None => self.on_message(incoming, payload),
        }
    }

    /// A message may show that the peer is ready. The application hears of its arrival first.
    #[cold]
    #[inline(never)]
    fn on_early_message(&mut self, id: AssociationId) -> Result<(), Violation> {
        (self.lower.peers.on_early_message(id), self.perform_all()).0
    }

    #[inline(never)]
    fn on_message(&mut self, incoming: Incoming, payload: Payload) -> Result<(), Violation> {
        let (Self { sender, receiver, rma, lower, .. }, from) = (&mut *self, incoming.from);
        let control =
            match Message::parse(&lower.transport.buffer(incoming.buffer).load(0), payload)? {
                Message::Offer { tag, offer } => {
                    return receiver.on_offer(lower, incoming, tag, offer);
                }
                Message::Head { tag, message } => {
                    return receiver.on_head(lower, incoming, tag, message);
                }
                Message::Fin(offer) => return sender.on_fin(lower, from, offer),
                Message::Control(control) => control,
            };
        let (peer, is_question) = (lower.peers.peer_of(from), control.is_question());
        let is_early = is_question && lower.transport.has_too_many_replies(from);
        require(!is_early, "it asks again before it has been answered")?;
        lower.peers.note_use(from);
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
            Control::Fragment(message) => receiver.on_fragment(
                lower,
                incoming,
                (message, payload.len as usize - Control::LEN),
            )?,
            Control::RemoteData { offer, data } => {
                receiver.on_remote_data(lower, from, offer, data)?
            }
            Control::Retract { offer } => receiver.on_retract(lower, from, offer),
            // Messages are dealt with in order, so all that came before the question have been.
            Control::AckRequest => {
                lower.transport.send_control(from, &Control::Ack.encode(), WrContext::Reply)
            }
            Control::RmaRequest { qpn, psn } => rma.on_request(lower, peer, qpn, psn)?,
            Control::RmaReply { qpn } => rma.on_reply(lower, peer, qpn)?,
            Control::WriteNotify { data, len } => rma.on_write_notify(lower, peer, data, len)?,
            Control::Accessed { key, fetches, changes } => {
                rma.remote_counts().count(&mut lower.completions, key.into(), fetches, changes)
            }
            Control::NotifyAck => rma.on_notify_ack(lower, peer)?,
            Control::Credit { amount, answer } => {
                lower.peers.on_credit(from, Grant { amount, answer })
            }
            Control::CreditRequest { len } => lower.peers.on_credit_request(from, len),
            Control::CreditRecall { share } => lower.peers.on_credit_recall(from, share),
            Control::CreditReturn { amount } => lower.peers.on_credit_return(from, amount)?,
            Control::Drain { why, step, count } => {
                // A connection that is evicted as soon as it is made still carries something.
                self.pump(from);
                self.lower.peers.on_drain(from, (why, step, count))?;
                self.sender.confirm(&mut self.lower, from, 0);
            }
        }
        Ok(())
    }

    /// A connection's oldest `count` work requests have succeeded.
    #[inline(never)]
    fn on_sent(&mut self, id: AssociationId, mut count: usize) {
        let lower = &mut self.lower;
        while let Some(context) = lower.transport.retire(id, &mut count) {
            match context {
                WrContext::Send(send) => self.sender.on_sent(lower, send),
                WrContext::LastPiece(send) => self.sender.on_pushed(lower, send),
                WrContext::Offer(key) => lower.transport.on_offer_sent(key),
                WrContext::Read(receive) => self.receiver.on_read(lower, receive, id),
                WrContext::Notice(transfer) => self.rma.finish(lower, transfer, None),
                WrContext::Fence => self.rma.on_messages_followed(lower, id),
                WrContext::Drain => lower.peers.on_drain_acknowledged(id),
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
        let peer = lower.transport.association_of(cqe.qpn).map(|id| lower.peers.peer_of(id));
        match (peer, cqe.outcome) {
            (Some(from), Outcome::Matched { slot, stage }) => {
                // A peer that has broken the protocol is still heard out, to free the slot.
                if !lower.peers.is_ready(from.association) {
                    _ = self.on_early_message(from.association);
                }
                self.on_error(from, raw);
                self.receiver.on_match(&mut self.lower, from.association, slot, stage)?;
            }
            (Some(to), Outcome::Sent { counter, .. } | Outcome::SendFailed { counter, .. })
                if lower.transport.is_requester(to.association, cqe.qpn) =>
            {
                if self.rma.on_completion(lower, to, counter, raw.error().map(|(why, _)| why))? {
                    self.on_error(to, raw);
                }
            }
            (Some(to), Outcome::SendFailed { counter, .. }) => {
                self.on_error(to, raw);
                // The NIC's own requests, for rendezvous, are in no ring of ours.
                if let Some(count) = self.lower.transport.ended_by(to.association, cqe.qpn, counter)
                {
                    self.on_send_failed(to.association, count?);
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
            (None, Outcome::Sent { counter, .. })
                if cqe.qpn == lower.transport.revocation_qpn() =>
            {
                let send = lower.transport.on_revoked(counter)?;
                self.sender.on_revoked(lower, send);
            }
            (None, outcome) if cqe.qpn == lower.transport.datagram_qpn() => {
                if let Some(datagram) = lower.transport.complete_datagram(outcome)? {
                    self.peers_now().on_datagram(&datagram);
                    self.perform_all();
                }
            }
            _ => {
                return Err(Fault(format!("it wrote a completion that nothing explains: {cqe:?}")));
            }
        }
        Ok(())
    }

    fn on_error(&mut self, to: PeerRef, cqe: &RawCqe) {
        if let Some(cause) = transport::failure_in(cqe, to.peer) {
            self.lower.peers.on_error(to.association, cause);
        }
    }

    /// Every failed request gets a completion, so those before it that got none have succeeded.
    /// The operation that it was for fails with the connection.
    fn on_send_failed(&mut self, id: AssociationId, count: usize) {
        self.on_sent(id, count - 1);
        if let Some(WrContext::Inject(context)) = self.lower.transport.retire_failed(id) {
            self.lower.peers.note_loss(id);
            self.lower.completions.fail_inject(context, self.lower.peers.error_of(id));
        }
    }
}
