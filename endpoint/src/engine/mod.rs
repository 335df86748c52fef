//! One matching domain. Everything here runs under the domain's lock.
//!
//! [`Engine`] owns the parts, and passes each call of the application to the part that it is
//! for. [`mod@dispatch`] does so with the NIC's completions, and [`actions`] with what happens to
//! connections. They hold no protocol. A part keeps its state to itself, and
//! imports only parts below it; `tests/layers.rs` has the order, and checks it.

mod actions;
mod activity;
mod completions;
mod credit;
mod dispatch;
mod handles;
mod index;
mod list;
mod lower;
mod memory;
mod options;
mod parts;
mod peers;
mod protocol;
mod receive;
mod rma;
mod send;
mod stamp;
mod table;
mod transport;

use std::sync::Arc;
use std::time::Duration;

use tagwire_hal::{Device, Idle};
use tagwire_matching::Pattern;

use self::activity::Activity;
use self::completions::Place;
pub(crate) use self::completions::{Callback, Completions, Ticket, Turn};
use self::dispatch::{Fault, dispatch};
use self::handles::AssociationId;
pub(crate) use self::handles::{ContextId, FutureId, WeakContext};
use self::index::Key as By;
use self::lower::Lower;
use self::memory::Memory;
pub(crate) use self::options::{DEFAULT_SEND_LIMIT, Options};
use self::parts::Parts;
pub(crate) use self::peers::AddressTable;
use self::peers::{PeerRef, Peers};
pub(crate) use self::protocol::EAGER_MAX;
pub(crate) use self::receive::Claimed;
use self::receive::Receiver;
pub(crate) use self::rma::Access;
use self::rma::{RemoteCounts, Rma};
use self::send::Sender;
use self::stamp::Stamp;
use self::transport::{BOUNCE_LEN, JobDone, Transport};
use crate::deferred::Deferred;
use crate::inspect::{Sample, Snapshot};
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
    parts: Parts,
    options: Options,

    next_tick: Duration,
    next_sweep: Duration,
    activity: Activity,
    helper_awaits_interrupt: bool,
    /// Whether the last poll that looked was a probe, or found completions of the NIC.
    device_had_turn: bool,
}

impl Drop for Engine {
    /// No peer may reach a buffer once it has been freed.
    fn drop(&mut self) {
        self.parts.lower.transport.shut_down();
    }
}

impl Engine {
    /// The engines of one endpoint, one for each named context, and the addresses that they share.
    pub(crate) fn family(
        protection: &ProtectionDomain,
        options: Options,
    ) -> Result<(Vec<Self>, Arc<AddressTable>), tagwire_driver::Error> {
        let host = protection.host();
        let nonce = host.nic.device().nonce()?;
        let (mut engines, mut shared) = (Vec::<Self>::new(), None);
        for context in 0..options.named_contexts {
            let (transport, list) =
                Transport::new(protection, &options.for_transport(host.tags()))?;
            let (list, qpn) = ((list, transport.tags()), transport.datagram_qpn());
            let own = || {
                Arc::new(AddressTable::new(Address::new(options.path.port().address, qpn, nonce)))
            };
            let seed =
                host.nic.device().nonce()?.into_iter().fold(0, |all, it| all << 8 | u64::from(it));
            let mut peers = Peers::new(
                options.for_peers(context, seed),
                Arc::clone(shared.get_or_insert_with(own)),
            );
            engines.iter_mut().take(1).for_each(|first| first.parts.lower.peers.add_sibling(qpn));
            let (memory, completions) =
                (Memory::new(&host.nic, host.cache.clone()), Completions::new(options.limits()));
            let now = host.nic.device().now();
            peers.set_time(now);
            let parts = Parts {
                sender: Sender::default(),
                receiver: Receiver::new(&host.nic, list, options.offload, options.max_tag)?,
                rma: Rma::new(host.nic.capabilities().atomics, host.counters.clone()),
                lower: Lower { transport, memory, peers, completions },
                nic: Arc::clone(&host.nic),
                has_failed: false,
            };
            engines.push(Self {
                parts,
                options,
                next_tick: Duration::ZERO,
                next_sweep: Duration::ZERO,
                activity: Activity::new(Stamp::at(now)),
                helper_awaits_interrupt: false,
                device_had_turn: false,
            });
        }
        Ok((engines, shared.expect("an endpoint has a context")))
    }

    pub(crate) fn stats(&self) -> Stats {
        let Lower { transport, memory, peers, completions } = &self.parts.lower;
        let (nic_completions, lent_keys) =
            (transport.completions_read(), transport.lent_keys() as u64);
        let parts = [
            self.parts.sender.stats(),
            self.parts.receiver.stats(),
            self.parts.rma.stats(),
            peers.stats(),
            memory.stats(),
            completions.stats(),
        ];
        parts
            .into_iter()
            .fold(Stats { nic_completions, lent_keys, ..Stats::default() }, Stats::plus)
    }

    /// Adds what it holds to a snapshot of its endpoint, whose application has made so many `polls`.
    pub(crate) fn describe(&mut self, snapshot: &mut Snapshot, polls: u64) {
        self.note_activity(polls);
        let Parts { sender, receiver, rma, lower: Lower { peers, completions, .. }, .. } =
            &self.parts;
        let now = peers.stamp();
        let unfinished = sender.stats().unfinished_sends + rma.stats().unfinished_sends;
        let sends = sender.describe(peers).chain(rma.describe(peers));
        snapshot.sends.append(Sample::of(unfinished as usize, sends));
        snapshot.receives.append(receiver.describe_receives(peers, self.activity.probing(now)));
        snapshot.messages.append(receiver.describe_messages(peers));
        snapshot.sessions.append(peers.sessions());
        snapshot.departures.extend(peers.departures());
        snapshot.quiet_seconds = snapshot.quiet_seconds.min(self.activity.quiet_seconds(now));
        snapshot.is_waiting |= self.activity.is_polling(now) || completions.is_awaited();
        snapshot.refusal = self.refusal().map(Error::to_string);
        snapshot.counters = snapshot.counters.plus(self.stats());
    }

    /// Reads the clock, and notes what has happened since the last call.
    fn note_activity(&mut self, polls: u64) {
        let now = actions::peers_now(&mut self.parts).stamp();
        let Parts { sender, receiver, rma, .. } = &self.parts;
        let (sent, received, accessed) = (sender.stats(), receiver.stats(), rma.stats());
        let count = (sent.sent_eager + sent.sent_rendezvous + sent.sent_announced)
            + (received.matched_hardware + received.matched_software + received.unexpected)
            + (accessed.reads + accessed.writes + accessed.atomics);
        self.activity.sample(count, polls, now);
    }

    /// For the calls that concern no other part: contexts, wakers, futures and the turns of tasks.
    #[inline]
    pub(crate) fn completions(&mut self) -> &mut Completions {
        &mut self.parts.lower.completions
    }

    pub(crate) fn remote_counts(&self) -> &RemoteCounts {
        self.parts.rma.remote_counts()
    }

    /// Why nothing new may start: the endpoint is closing, or its device has failed.
    pub(crate) fn refusal(&self) -> Option<&Error> {
        self.parts.lower.peers.refusal()
    }

    pub(crate) fn addresses(&self) -> &AddressTable {
        self.parts.lower.peers.addresses()
    }

    /// Changes whenever a receive is posted.
    pub(crate) fn receives_posted(&self) -> u64 {
        self.parts.receiver.serial()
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
            match self.parts.lower.peers.find(peer) {
                Some(known) => return Ok(known),
                None => self.connect(peer)?,
            }
        }
    }

    #[cold]
    #[inline(never)]
    fn connect(&mut self, peer: Peer) -> Answer<()> {
        actions::peers_now(&mut self.parts).contact(peer)?;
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
            match self.parts.lower.peers.find_sendable(peer) {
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
        if !self.parts.lower.transport.is_short_of_slots()
            && self.parts.sender.try_inject(&mut self.parts.lower, to, header, bytes, context)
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
        if !self.parts.sender.try_inject(&mut self.parts.lower, to, header, bytes, context) {
            self.parts.sender.keep_inject(&mut self.parts.lower, to, header, bytes, context)?;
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
        self.parts.sender.send(&mut self.parts.lower, to, header, buffer, ticket)?;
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
        self.parts.rma.start(&mut self.parts.lower, to, (access, None), buffer, Some(ticket))?;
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
        self.parts.rma.check_atomic(access, &atomic, buffer.size())?;
        let to = self.destination(peer, 0)?;
        self.parts.rma.start(
            &mut self.parts.lower,
            to,
            (access, Some(atomic)),
            buffer,
            Some(ticket),
        )?;
        self.flush();
        Ok(())
    }

    /// Messages and transfers have different queue pairs, so each part holds its own back.
    pub(crate) fn fence(&mut self, peer: Peer, ticket: Option<Ticket>) -> Answer<()> {
        let (to, buffer) = (self.destination(peer, 0)?, &mut Buffer::default());
        // One with no completion is under no limit, so a run of them must not pile up.
        if ticket.is_none()
            && self.parts.rma.ends_in_fence(to)
            && self.parts.sender.ends_in_fence(to.association)
        {
            return Ok(());
        }
        self.parts.rma.start(&mut self.parts.lower, to, (Access::FENCE, None), buffer, ticket)?;
        self.parts.sender.add_fence(&mut self.parts.lower, to);
        self.flush();
        Ok(())
    }

    pub(crate) fn send_room(&self, peer: Peer) -> usize {
        self.parts
            .lower
            .completions
            .send_room(self.parts.lower.peers.find(peer).map(|to| to.association))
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
        self.parts.lower.completions.admit(ticket.context(), Place::Receive)?;
        // Naming a source contacts it, so that its silence or death ends the receive. That may
        // let messages in, so it comes first.
        let source = match selector.source.map(|peer| self.contact(peer)).transpose() {
            Ok(source) => source,
            Err(error) => return self.receive_from_failed(pattern, error, buffer, ticket),
        };
        if self.parts.receiver.has_waiting()
            && let Some(request) = self.receive_waiting(pattern, buffer, ticket)
        {
            return Ok(request);
        }
        Ok(self.parts.receiver.post(
            &mut self.parts.lower,
            (pattern, selector.tagged),
            source,
            buffer,
            ticket,
        ))
    }

    #[inline(never)]
    fn receive_waiting(
        &mut self,
        pattern: Pattern,
        buffer: &mut Buffer,
        ticket: Ticket,
    ) -> Option<Request> {
        let claimed = self.parts.receiver.claim(&pattern)?;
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
            self.parts.lower.completions.release(ticket.context(), Place::Receive);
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
        let request =
            self.parts.receiver.receive_claimed(&mut self.parts.lower, claimed, buffer, ticket);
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
        self.parts.lower.completions.admit(ticket.context(), Place::Receive)?;
        let request = self.parts.receiver.post_multi(&mut self.parts.lower, buffer, least, ticket);
        self.flush();
        Ok(request)
    }

    #[inline]
    pub(crate) fn probe(&mut self, selector: Selector) -> Answer<Option<Envelope>> {
        let found = self
            .parts
            .receiver
            .peek(&self.parts.lower.peers, &selector.pattern(self.options.max_tag)?);
        // A stale peer's index may be another's.
        match found.filter(|found| selector.source.is_none_or(|peer| peer.means(found.peer))) {
            None => self.check_source(selector).map(|()| None),
            found => Ok(found),
        }
    }

    /// Starts a probe that ends once a message for `selector` waits.
    pub(crate) fn await_probe(
        &mut self,
        selector: Selector,
        ticket: Ticket,
    ) -> Answer<Option<Request>> {
        self.check()?;
        let pattern = selector.pattern(self.options.max_tag)?;
        // Contact may let messages in, so it comes first. What a failed peer has sent is still found.
        let source = selector.source.map(|peer| self.contact(peer)).transpose();
        let found = self.probe(selector)?;
        let source = if found.is_some() { None } else { source? };
        let Parts { receiver, lower, .. } = &mut self.parts;
        lower.completions.admit(ticket.context(), Place::Receive)?;
        Ok(Some(receiver.post_probe(lower, (pattern, found), source, ticket)))
    }

    pub(crate) fn claim(
        &mut self,
        selector: Selector,
        context: ContextId,
    ) -> Answer<Option<(Envelope, Claimed)>> {
        self.check()?;
        let pattern = selector.pattern(self.options.max_tag)?;
        self.parts.lower.completions.admit(context, Place::Receive)?;
        let found =
            self.probe(selector).map(|found| Some((found?, self.parts.receiver.claim(&pattern)?)));
        if !matches!(found, Ok(Some(_))) {
            self.parts.lower.completions.release(context, Place::Receive);
        }
        found
    }

    /// Fails if no message for `selector` can come any more, so that a loop of probes ends.
    #[inline]
    fn check_source(&mut self, selector: Selector) -> Answer<()> {
        self.check()?;
        self.parts.lower.completions.note_miss();
        self.activity.note_miss(selector);
        let Some(peer) = selector.source else { return Ok(()) };
        if selector.passive && self.parts.lower.peers.find(peer).is_none() {
            return self.parts.lower.peers.check(peer).map(|_| ()).map_err(Error::boxed);
        }
        self.contact(peer).map(|source| self.parts.lower.peers.note_probe(source.association))
    }

    /// It takes `callback` unless it fails, so that the caller drops that without the lock.
    pub(crate) fn start_task(
        &mut self,
        callback: &mut Option<Callback>,
        ticket: Ticket,
    ) -> Answer<()> {
        self.check()?;
        callback
            .take()
            .into_iter()
            .for_each(|it| self.parts.lower.completions.start_task(it, ticket));
        Ok(())
    }

    pub(crate) fn cancel(&mut self, request: Request) {
        self.parts.receiver.cancel(&mut self.parts.lower, request);
        self.settle();
    }

    pub(crate) fn cancel_receive(&mut self, context: ContextId, token: u64) -> bool {
        (self.parts.receiver.cancel_token(&mut self.parts.lower, context, token), self.settle()).0
    }

    pub(crate) fn cancel_send(&mut self, context: ContextId, token: u64) -> bool {
        (self.parts.sender.cancel_token(&mut self.parts.lower, context, token), self.flush()).0
    }

    /// Withdraws a context's receives, and throws its completions away from now on.
    pub(crate) fn drop_context(&mut self, context: ContextId) {
        if self.parts.lower.completions.has_receives(context) {
            let own = Some(By::Context(context));
            self.parts.receiver.withdraw_all(
                &mut self.parts.lower,
                own,
                |it| !it.is_future(),
                &Error::Cancelled,
            );
            self.settle();
        }
        self.parts.lower.completions.retire_context(context);
    }

    // The steps of taking a context's buffers back, each harsher than the last.

    pub(crate) fn withdraw_receives_of(&mut self, context: ContextId) {
        self.parts.lower.completions.give_up_notices(context);
        let own = Some(By::Context(context));
        self.parts.receiver.withdraw_all(&mut self.parts.lower, own, |_| true, &Error::Cancelled);
        self.settle();
    }

    pub(crate) fn cancel_sends_of(&mut self, context: ContextId) {
        self.parts.sender.cancel_all_of(&mut self.parts.lower, context);
        self.parts.rma.cancel_fenced_of(&mut self.parts.lower, context);
        self.flush();
    }

    pub(crate) fn end_connections_of(&mut self, context: ContextId) {
        for id in self.associations_of(context) {
            self.parts.lower.peers.fail(id, PeerFailure::Lost);
        }
        self.flush();
    }

    pub(crate) fn stop_device_now(&mut self, reason: &str) {
        self.stop_device(reason.into());
        self.flush();
    }

    fn associations_of(&mut self, context: ContextId) -> Vec<AssociationId> {
        let Parts { sender, receiver, rma, .. } = &mut self.parts;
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
        let Parts { sender, receiver, rma, .. } = &mut self.parts;
        sender.has_any_of(context) || rma.has_any_of(context) || receiver.has_any_of(context)
    }

    // Peers that come and go.

    pub(crate) fn watch_peers(&mut self, ticket: Ticket) {
        self.parts.lower.completions.watch_peers(ticket, self.parts.lower.peers.present());
    }

    pub(crate) fn disconnect(&mut self, peer: Peer, timeout: Duration) -> Answer<()> {
        self.check()?;
        let deadline = self.parts.nic.device().now().saturating_add(timeout);
        if let Some(PeerRef { peer, association }) =
            actions::peers_now(&mut self.parts).disconnect(peer, deadline)?
        {
            let error =
                self.parts.lower.peers.peer_error(association, peer, PeerFailure::Disconnected);
            actions::part_from(&mut self.parts, association, &error);
        }
        self.settle();
        Ok(())
    }

    pub(crate) fn reconnect(&mut self, peer: Peer) -> Answer<()> {
        self.check()?;
        let contact = actions::peers_now(&mut self.parts).reconnect(peer);
        self.flush();
        Ok(contact?)
    }

    /// The endpoint that was `removed` goes by `successor` for as long as anything is left of it.
    pub(crate) fn remove(&mut self, removed: Peer, successor: Peer) {
        for PeerRef { peer, association } in
            actions::peers_now(&mut self.parts).on_removed(successor)
        {
            let peer = removed.at(peer.context());
            let error = self.parts.lower.peers.peer_error(association, peer, PeerFailure::Removed);
            actions::report_departure(&mut self.parts, association, peer, &error);
            actions::part_from(&mut self.parts, association, &error);
        }
        self.settle();
    }

    // Closing.

    pub(crate) fn begin_close(&mut self) {
        if self.refusal().is_none() {
            self.parts.lower.peers.refuse_all(Error::Closed);
        }
        self.parts.lower.completions.schedule_all_tasks();
        self.parts.receiver.withdraw_all(&mut self.parts.lower, None, |_| true, &Error::Closed);
        self.parts.lower.peers.part_from_all();
        self.settle();
    }

    /// Parts from each peer that has all our messages, and says whether all have gone.
    pub(crate) fn advance_close(&mut self) -> bool {
        self.advance_partings(BATCH);
        self.settle();
        let is_speaking = self.parts.lower.transport.has_datagrams() && !self.parts.has_failed;
        !(self.parts.lower.peers.has_associations() || self.is_withdrawing() || is_speaking)
    }

    fn advance_partings(&mut self, most: usize) {
        // A receive that the NIC still has may yet match, and need its sender.
        if !(self.refusal().is_some() && self.is_withdrawing()) {
            self.parts
                .lower
                .peers
                .advance_partings(most.min(self.parts.lower.transport.datagram_room()));
        }
    }

    fn is_withdrawing(&self) -> bool {
        self.parts.receiver.is_withdrawing() && !self.parts.has_failed
    }

    /// Gives up on the peers that are left. Firmware then still has to end their connections.
    pub(crate) fn abandon_peers(&mut self) {
        self.parts.lower.peers.fail_all(PeerFailure::Closed);
        self.settle();
    }

    /// Whether firmware has yet to make, connect or destroy any queue pair.
    #[inline]
    fn awaits_firmware(&self) -> bool {
        self.parts.lower.transport.has_jobs()
    }

    /// Whether the NIC has work that ends by itself: that, or the revocation of a key.
    pub(crate) fn awaits_nic(&self) -> bool {
        self.awaits_firmware()
            || (self.parts.lower.transport.is_revoking() && !self.parts.has_failed)
    }

    /// Stops the NIC, and fails every operation. Every later call fails too.
    #[cold]
    fn stop_device(&mut self, reason: String) {
        let error = Error::device(self.parts.nic.stop(reason));
        let is_news = !std::mem::replace(&mut self.parts.has_failed, true);
        self.parts.lower.peers.refuse_all(error.clone());
        self.parts.lower.completions.schedule_all_tasks();
        self.parts.receiver.fail_with_device(&mut self.parts.lower, &error);
        self.parts.lower.peers.fail_all(PeerFailure::Lost);
        while is_news && let Some(send) = self.parts.lower.transport.abandon_revocation() {
            self.parts.sender.on_revoked(&mut self.parts.lower, send);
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
        if !self.parts.lower.completions.is_empty(context)
            && !polls.is_multiple_of(POLLS_PER_PROGRESS)
        {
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
        let (mut idle, mut has_news) = (Idle::Poll, self.parts.lower.transport.has_completion());
        if is_overdue || (is_devices_turn && !has_news) {
            (idle, has_news) =
                (self.parts.nic.device().idle(), self.parts.lower.transport.has_completion());
        }
        if has_news || self.parts.lower.transport.has_work() {
            self.device_had_turn = has_news;
            self.progress();
        }
        if polls.is_multiple_of(POLLS_PER_CLOCK) {
            self.run_timers(polls);
        }
        idle
    }

    /// The helper's turn, when the application has made so many `polls`.
    pub(crate) fn serve_unattended(&mut self, polls: u64) -> NextTurn {
        self.helper_awaits_interrupt = false;
        self.progress();
        self.run_timers(polls);
        if !self.parts.has_failed && !self.parts.lower.transport.has_completion() {
            self.parts.lower.transport.arm();
        }
        match self.awaits_firmware() {
            _ if !self.parts.has_failed && self.parts.lower.transport.has_completion() => {
                NextTurn::Now
            }
            true => NextTurn::Soon,
            false => {
                self.helper_awaits_interrupt = self.parts.lower.completions.tasks_due() == 0;
                NextTurn::OnInterrupt
            }
        }
    }

    /// Ends a call that has read notices, or has left tasks or user's code to be run.
    pub(crate) fn take_deferred(&mut self) -> Deferred {
        for writer in self.parts.lower.completions.take_writers() {
            self.parts.rma.on_notice_read(&mut self.parts.lower, writer);
        }
        self.flush();
        if self.parts.lower.completions.tasks_due() > 0 {
            self.wake_helper();
        }
        self.parts.lower.completions.take_deferred()
    }

    /// There is work that no interrupt will announce.
    fn wake_helper(&mut self) {
        if std::mem::take(&mut self.helper_awaits_interrupt) {
            self.parts.nic.device().wake();
        }
    }

    #[cold]
    fn run_timers(&mut self, polls: u64) {
        let now = self.parts.nic.device().now();
        if now < self.next_tick || self.parts.has_failed {
            return;
        }
        self.next_tick = now + TICK;
        self.note_activity(polls);
        // With a helper to serve it, named contexts need not meet at the firmware's lock.
        let (health, room) = (
            if self.options.helped { self.parts.nic.check() } else { self.parts.nic.serve() },
            self.parts.lower.transport.datagram_room(),
        );
        match health.and_then(|()| self.parts.lower.transport.check_revocations(now)) {
            Ok(()) => actions::peers_now(&mut self.parts).on_timer(room),
            Err(error) => self.stop_device(error.to_string()),
        }
        self.advance_partings(room);
        self.parts.lower.completions.schedule_all_tasks();
        if !self.parts.receiver.is_withdrawing() {
            self.parts.lower.peers.reuse_numbers();
        }
        self.settle();
        if now >= self.next_sweep {
            self.next_sweep = now + SWEEP_INTERVAL;
            self.sweep();
        }
    }

    /// Frees what peers that have left, and floods that have passed, no longer need.
    fn sweep(&mut self) {
        self.parts
            .lower
            .peers
            .take_lingering()
            .into_iter()
            .for_each(|id| actions::retire(&mut self.parts, id));
        let Lower { peers, completions, .. } = &mut self.parts.lower;
        if peers.has_departed() {
            let named = completions.named_peers();
            peers.forget_departed(|peer| named.contains(&peer.index()));
        }
        let surplus = (self.parts.sender.take_surplus(), self.parts.receiver.take_surplus());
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
        if !self.parts.has_failed {
            self.parts.receiver.settle(&mut self.parts.lower);
        }
    }

    /// Does what the parts have asked for during this call.
    #[inline]
    pub(crate) fn flush(&mut self) {
        if self.parts.lower.peers.has_actions() | self.parts.lower.transport.has_work() {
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
            actions::perform_all(&mut self.parts);
            while let Some(id) = self.parts.lower.transport.next_scheduled() {
                actions::pump(&mut self.parts, id);
            }
            self.parts.lower.peers.balance();
            if !(self.parts.lower.peers.has_actions()
                || (self.awaits_firmware() && self.advance_jobs()))
            {
                return;
            }
        }
    }

    /// Picks up what firmware has finished, and says whether there was anything.
    #[cold]
    fn advance_jobs(&mut self) -> bool {
        let Some((id, done)) = self.parts.lower.transport.advance_jobs() else {
            if self.awaits_firmware() {
                self.wake_helper();
            }
            return false;
        };
        // What the NIC accepted is still delivered, and what it finished still succeeds.
        if matches!(done, JobDone::Destroyed) {
            self.drain(self.parts.lower.transport.capacity());
        }
        // A command may just have stopped the NIC, and then no peer is to blame.
        if let (false, Err(error)) = (self.parts.has_failed, self.parts.nic.check()) {
            self.stop_device(error.to_string());
        }
        actions::on_job_done(&mut self.parts, id, done, self.options.path.port().mtu);
        true
    }

    // The NIC's completions.

    #[inline(always)]
    fn drain(&mut self, most: usize) {
        for _ in 0..if self.parts.has_failed { 0 } else { most } {
            let Some(cqe) = self.parts.lower.transport.poll() else { return };
            if let Err(Fault(reason)) = dispatch(&mut self.parts, &cqe) {
                return self.stop_device(reason);
            }
        }
    }
}
