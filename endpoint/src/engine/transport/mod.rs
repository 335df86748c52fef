//! The NIC's queues: each connection's queue pairs, and the receive and completion queues that
//! they share. It moves bytes, and does not know what they mean.
//!
//! Firmware takes milliseconds for each command, so nothing here waits for it. Making, connecting
//! and destroying queue pairs are *jobs*, which [`Transport::advance_jobs`] reports on.

mod datagrams;
mod directory;
mod keys;
mod send_queue;

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::{Poll, ready};
use std::time::Duration;

use tagwire_driver::{
    CompletionQueue, Data, DatagramQueue, Destination, Error, Path, PendingWindow, Remote, Rights,
    SharedQueue, SharedQueueShape, TagList, Window,
};
use tagwire_hal::{Device, Span};
use tagwire_ring::codes::syndrome;
use tagwire_ring::counter::Psn;
use tagwire_ring::cqe::{Cqe, Outcome, RawCqe};
use tagwire_ring::wqe::{DataSegment, Operation, RemoteSegment};

use self::datagrams::Datagrams;
use self::directory::QpDirectory;
use self::keys::KeyPool;
use self::send_queue::{Pools, RESERVED_SLOTS, SEND_BLOCKS, SHARED_SLOTS, SendQueue, Wr};
use crate::backend::{Backend, Nic};
use crate::buffer::Body;
use crate::engine::handles::{AssociationId, KeyId, SendId, WrContext};
use crate::engine::table::SideTable;
use crate::{Peer, PeerFailure, ProtectionDomain};

/// The most that a bounce buffer holds.
pub(crate) const BOUNCE_LEN: usize = 8192;
/// Room for that and any header. An odd number of cache lines spreads buffers over the cache's sets.
const BUFFER_LEN: usize = BOUNCE_LEN + 64;
/// Buffers for messages that the NIC does not match.
const BUFFERS: usize = 256;
/// Sets of queue pairs that are kept ready, which halves a new connection's wait for firmware.
const SPARES: usize = 2;
const NO_BODY: Body<'_> = Body::Inline(&[]);

type QueuePair = tagwire_driver::QueuePair<Backend, Wr>;

/// A work request that goes ahead of any message, as soon as there is room.
#[derive(Clone, Copy, Debug)]
enum PendingControl {
    Send {
        bytes: [u8; 24],
        len: u8,
        context: WrContext,
    },
    Read {
        from: RemoteSegment,
        into: DataSegment,
        context: WrContext,
    },
    /// An empty WRITE, which fails if the peer has died.
    Keepalive,
    /// Its completion stands for the requests before it.
    Nop(WrContext),
}

impl PendingControl {
    /// A SEND of at most 24 bytes.
    fn send(message: &[u8], context: WrContext) -> Self {
        let mut bytes = [0; _];
        bytes[..message.len()].copy_from_slice(message);
        Self::Send { bytes, len: message.len() as u8, context }
    }
}

/// What is kept for an association, whether it has a connection or not.
#[derive(Default)]
struct Outlet {
    pairs: Option<Box<QueuePairs>>,
    /// What is to go on the next connection that is ready, which is mostly this one.
    outbox: VecDeque<PendingControl>,
    is_scheduled: bool,
}

/// One connection's queue pairs.
struct QueuePairs {
    /// It sends to the peer's receiving one.
    sending: SendQueue,
    /// Its send side is the NIC's own, for rendezvous.
    receiving: QueuePair,
    /// For our one-sided transfers, and for the peer's. A NIC fails both ends when it refuses an
    /// access, and so messages keep to queue pairs of their own.
    requester: Option<Box<SendQueue>>,
    responder: Option<Box<QueuePair>>,
    /// The way to the peer, once it has answered.
    route: Option<Remote>,
    /// How many jobs name them.
    jobs: usize,
    pending: VecDeque<PendingControl>,
    /// Whether something has found no room in `sending`.
    is_blocked: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Goal {
    Create,
    Connect,
    CreateRequester,
    ConnectRequester,
    CreateResponder,
    Destroy,
}

enum Job {
    Connection(AssociationId, Goal),
    /// Making queue pairs to be kept ready.
    Spare(Box<QueuePairs>),
    /// Destroying a queue pair that nobody waits for.
    Discard(Box<QueuePair>),
    /// Making a key for the pool. There is one such job at a time, so that connections get their turns.
    Key(PendingWindow<Backend>),
}

/// A job that has ended.
#[derive(Debug)]
pub(crate) enum JobDone {
    /// With the numbers of the sending and the receiving queue pair.
    Created(Result<[u32; 2], Error>),
    Connected(Result<(), Error>),
    RequesterCreated(Result<u32, Error>),
    RequesterConnected(Result<(), Error>),
    ResponderCreated(Result<u32, Error>),
    /// The completion queue gets no more from this connection. Drain it before anything else, as
    /// firmware may use the numbers again, and later call [`Transport::release`].
    Destroyed,
}

/// What the other side has said of its end of a connection.
pub(crate) struct RemoteEnd {
    pub(crate) port: Destination,
    /// Those of its sending and its receiving queue pair.
    pub(crate) qpns: [u32; 2],
    pub(crate) mtu: u8,
    pub(crate) log_reads_served: u8,
    pub(crate) psn: u32,
}

/// Room for one work request, or for as many as were asked for.
pub(crate) struct Slot<'a>(&'a mut SendQueue, &'a mut Pools);

impl Slot<'_> {
    /// Writes the request, with the body that the room was asked for. A doorbell starts it.
    #[inline(always)]
    pub(crate) fn post(
        &mut self,
        operation: Operation,
        header: &[u8],
        body: Body<'_>,
        context: WrContext,
    ) {
        self.0.post(self.1, operation, header, body, context);
    }

    #[inline]
    pub(crate) fn ring(&mut self) {
        self.0.pair_mut().ring();
    }
}

pub(crate) struct Config {
    pub(crate) path: Path,
    pub(crate) tags: u16,
    pub(crate) max_connections: usize,
    pub(crate) datagram_qkey: u32,
    /// What peers may do by one-sided access.
    pub(crate) remote_rights: Option<Rights>,
}

pub(crate) struct Transport {
    // Fields drop in order: queue pairs go before the buffers and queues that they use.
    jobs: VecDeque<Job>,
    outlets: SideTable<AssociationId, Outlet>,
    spares: VecDeque<Box<QueuePairs>>,
    datagrams: Datagrams,
    keys: KeyPool,
    shared: SharedQueue<Backend, BUFFER_LEN>,
    cq: CompletionQueue<Backend>,
    pools: Pools,
    nic: Arc<Nic>,
    protection: ProtectionDomain,

    remote_rights: Option<Rights>,
    directory: QpDirectory,
    /// Those that are ready, and those that a job is making.
    spares_begun: usize,
    port_changes: u64,
    /// Connections that may have something to post.
    scheduled: Vec<AssociationId>,
    completions_read: u64,
    /// Whether any queue pair that had a peer has been given up.
    has_destroyed: bool,
}

impl Transport {
    /// It also gives the way to the NIC's tag list, if there is one. Drop that first.
    pub(crate) fn new(
        protection: &ProtectionDomain,
        config: &Config,
    ) -> Result<(Self, Option<TagList<Backend>>), Error> {
        let nic: &Arc<Nic> = &protection.host().nic;
        // Room for a completion for everything at once, as when every queue pair is flushed.
        let requests = SHARED_SLOTS + 2 * RESERVED_SLOTS * config.max_connections;
        let others = BUFFERS
            + DatagramQueue::<Backend>::MAX_COMPLETIONS
            + keys::MAX_COMPLETIONS
            + TagList::<Backend>::max_completions(config.tags);
        let mut cq = CompletionQueue::on_path(nic, requests + others, config.path)?;
        cq.reserve_queue_pairs(2 * (config.max_connections + SPARES) + 1)?;
        let receive_queue = |tags| -> Result<_, Error> {
            let shared = SharedQueue::new(&cq, SharedQueueShape { buffers: BUFFERS, tags })?;
            Ok(((tags > 0).then(|| TagList::new(&cq, &shared)).transpose()?, shared))
        };
        let (shared, list);
        (list, shared) = match receive_queue(config.tags) {
            Err(refusal @ Error::Refused { .. }) if config.tags > 0 => {
                tagwire_hal::warn!("matching in software: {refusal}");
                receive_queue(0)?
            }
            other => other?,
        };
        let (pools, datagrams) = (Pools::new(nic)?, Datagrams::new(&cq, config.datagram_qkey)?);
        let mut transport = Self {
            jobs: VecDeque::new(),
            outlets: SideTable::default(),
            spares: VecDeque::new(),
            datagrams,
            keys: KeyPool::new(nic, &cq)?,
            shared,
            cq,
            pools,
            nic: Arc::clone(nic),
            protection: protection.clone(),
            remote_rights: config.remote_rights,
            directory: QpDirectory::default(),
            spares_begun: 0,
            port_changes: nic.port_changes(),
            scheduled: Vec::new(),
            completions_read: 0,
            has_destroyed: false,
        };
        transport.add_spares();
        Ok((transport, list))
    }

    pub(crate) fn tags(&self) -> u16 {
        self.shared.tags()
    }

    pub(crate) fn completions_read(&self) -> u64 {
        self.completions_read
    }

    /// It is random, so that a queue pair takes no packet of an earlier one with its number.
    pub(crate) fn first_psn(&self) -> u32 {
        let psn = match self.nic.device().counter_origin() {
            // Tests start just below the wrap, for as long as no number can have been used before.
            origin @ 1.. if !self.has_destroyed => origin - self.nic.device().random() % 8,
            _ => self.nic.device().random(),
        };
        Psn::new(psn).get()
    }

    pub(crate) fn add_association(&mut self, id: AssociationId) {
        self.outlets.reset(id);
    }

    /// For a call that needs the connection to exist.
    #[inline]
    fn pairs(&mut self, id: AssociationId) -> &mut QueuePairs {
        self.outlets[id].pairs.as_mut().expect("it has a connection")
    }

    // Jobs.

    fn add_job(&mut self, id: AssociationId, goal: Goal) {
        self.pairs(id).jobs += 1;
        self.jobs.push_back(Job::Connection(id, goal));
    }

    /// Gives an association queue pairs. [`JobDone::Created`] follows.
    pub(crate) fn open(&mut self, id: AssociationId) -> Result<(), Error> {
        // A spare has the index that its partition had in the port's table when it was made.
        if std::mem::replace(&mut self.port_changes, self.nic.port_changes()) != self.port_changes {
            while let Some(stale) = self.take_spare() {
                self.discard_spare(*stale);
            }
        }
        self.outlets[id].pairs = Some(self.take_spare().map_or_else(|| self.create(), Ok)?);
        self.add_job(id, Goal::Create);
        Ok(())
    }

    /// One that is ready, or else one that has been begun.
    fn take_spare(&mut self) -> Option<Box<QueuePairs>> {
        self.spares_begun = self.spares_begun.checked_sub(1)?;
        self.spares.pop_front().or_else(|| {
            let at = self.jobs.iter().position(|job| matches!(job, Job::Spare(_)))?;
            if let Job::Spare(pairs) = self.jobs.remove(at)? { Some(pairs) } else { None }
        })
    }

    fn create(&mut self) -> Result<Box<QueuePairs>, Error> {
        let begin = |blocks| QueuePair::begin_reliable(&self.cq, &self.shared, blocks);
        let sending = SendQueue::new(&self.nic, || begin(SEND_BLOCKS))?;
        let receiving = match begin(0) {
            Ok(receiving) => receiving,
            Err(error) => {
                self.discard(sending.into_pair());
                return Err(error);
            }
        };
        let (requester, responder, route, jobs, pending, is_blocked) = Default::default();
        let pairs = QueuePairs {
            sending,
            receiving,
            requester,
            responder,
            route,
            jobs,
            pending,
            is_blocked,
        };
        Ok(Box::new(pairs))
    }

    /// If memory is short, the connection that needs it will be the one to say so.
    fn add_spares(&mut self) {
        while self.spares_begun < SPARES
            && let Ok(pairs) = self.create()
        {
            self.spares_begun += 1;
            self.jobs.push_back(Job::Spare(pairs));
        }
    }

    fn discard_spare(&mut self, QueuePairs { sending, receiving, .. }: QueuePairs) {
        [sending.into_pair(), receiving].into_iter().for_each(|pair| self.discard(pair));
    }

    /// [`JobDone::Connected`] follows.
    pub(crate) fn connect(&mut self, id: AssociationId, end: &RemoteEnd, our_psn: u32) {
        let RemoteEnd { port: address, qpns: [sending, receiving], mtu, log_reads_served, .. } =
            *end;
        let (its_psn, our_psn) = (Psn::new(end.psn), Psn::new(our_psn));
        let route = Remote { address, qpn: receiving, mtu, log_reads_served, its_psn, our_psn };
        let pairs = self.pairs(id);
        pairs.route = Some(route);
        pairs.sending.pair_mut().begin_connect(&route);
        pairs.receiving.begin_connect(&Remote { qpn: sending, ..route });
        self.add_job(id, Goal::Connect);
        // Only now, so that this connection does not wait behind them.
        self.add_spares();
    }

    fn route_to(&mut self, id: AssociationId, qpn: u32, psn: u32) -> Remote {
        let route = self.pairs(id).route.expect("the connection is up");
        Remote { qpn, its_psn: Psn::new(psn), our_psn: Psn::new(psn), ..route }
    }

    /// [`JobDone::RequesterCreated`] follows. This and the next two need the connection to be up.
    pub(crate) fn open_requester(&mut self, id: AssociationId) -> Result<(), Error> {
        let queue =
            SendQueue::new(&self.nic, || QueuePair::begin_requester(&self.cq, SEND_BLOCKS))?;
        self.pairs(id).requester = Some(Box::new(queue));
        self.add_job(id, Goal::CreateRequester);
        Ok(())
    }

    /// [`JobDone::RequesterConnected`] follows.
    pub(crate) fn connect_requester(&mut self, id: AssociationId, qpn: u32, psn: u32) {
        let remote = self.route_to(id, qpn, psn);
        if let Some(requester) = &mut self.pairs(id).requester {
            requester.pair_mut().begin_connect(&remote);
            self.add_job(id, Goal::ConnectRequester);
        }
    }

    /// Makes a queue pair for the peer's requester, in place of any earlier one.
    /// [`JobDone::ResponderCreated`] follows.
    pub(crate) fn open_responder(
        &mut self,
        id: AssociationId,
        qpn: u32,
        psn: u32,
    ) -> Result<(), Error> {
        if let Some(earlier) = self.pairs(id).responder.take() {
            self.discard(*earlier);
        }
        let mut pair =
            QueuePair::begin_responder(&self.cq, self.protection.pd(), self.remote_rights)?;
        pair.begin_connect(&self.route_to(id, qpn, psn));
        self.pairs(id).responder = Some(Box::new(pair));
        self.add_job(id, Goal::CreateResponder);
        Ok(())
    }

    /// It must have no request outstanding, and no job.
    pub(crate) fn close_requester(&mut self, id: AssociationId) {
        self.has_destroyed = true;
        if let Some(requester) = self.pairs(id).requester.take() {
            self.directory.remove(requester.pair().number(), id);
            self.discard(requester.into_pair());
        }
    }

    fn discard(&mut self, mut pair: QueuePair) {
        pair.begin_destroy();
        self.jobs.push_back(Job::Discard(Box::new(pair)));
    }

    /// [`JobDone::Destroyed`] follows, even if there is no connection, and no other job of it does.
    pub(crate) fn destroy(&mut self, id: AssociationId) {
        self.has_destroyed = true;
        if let Some(pairs) = &mut self.outlets[id].pairs {
            pairs.all().for_each(QueuePair::begin_destroy);
            if std::mem::replace(&mut pairs.jobs, 1) > 0 {
                self.jobs.retain(|job| !matches!(job, Job::Connection(other, _) if *other == id));
            }
        }
        // Its operations fail only once it is gone, so it goes ahead of all but its like.
        let behind =
            self.jobs.partition_point(|job| matches!(job, Job::Connection(_, Goal::Destroy)));
        self.jobs.insert(behind, Job::Connection(id, Goal::Destroy));
    }

    /// Frees a connection that has been destroyed, and says what its unfinished requests were for.
    pub(crate) fn release(&mut self, id: AssociationId) -> Vec<WrContext> {
        self.outlets[id].outbox.shrink_to_fit();
        let Some(mut pairs) = self.outlets[id].pairs.take() else { return Vec::new() };
        pairs.all().for_each(|pair| self.directory.remove(pair.number(), id));
        let mut unfinished = Vec::new();
        for queue in std::iter::once(&mut pairs.sending).chain(pairs.requester.as_deref_mut()) {
            unfinished.extend(std::iter::from_fn(|| queue.retire(&mut self.pools)));
        }
        unfinished.iter().for_each(|&context| self.on_unfinished(context));
        unfinished
    }

    /// Destroys every connection's queue pairs and all keys, and waits for that, so that no peer reaches memory.
    pub(crate) fn shut_down(&mut self) {
        self.jobs.clear();
        (self.outlets, self.spares) = Default::default();
        self.keys.shut_down();
    }

    #[inline]
    pub(crate) fn has_jobs(&self) -> bool {
        !self.jobs.is_empty()
    }

    /// Takes firmware's answers and posts further commands, until a job ends or would have to wait.
    /// Firmware runs one command at a time, so only the oldest job is looked at.
    pub(crate) fn advance_jobs(&mut self) -> Option<(AssociationId, JobDone)> {
        loop {
            let (id, goal) = match self.jobs.front_mut()? {
                &mut Job::Connection(id, goal) => (id, goal),
                Job::Spare(pairs) => {
                    let Poll::Ready(outcome) = pairs.advance(Goal::Create) else { return None };
                    self.finish_spare(outcome);
                    continue;
                }
                Job::Discard(pair) => {
                    pair.advance().is_ready().then(|| self.jobs.pop_front())?;
                    continue;
                }
                Job::Key(pending) => {
                    let Poll::Ready(window) = pending.advance() else { return None };
                    self.jobs.pop_front();
                    self.keys.on_made(window);
                    self.make_key();
                    continue;
                }
            };
            let pairs = self.outlets[id].pairs.as_mut();
            let Poll::Ready(outcome) = pairs.map_or(Poll::Ready(Ok(())), |it| it.advance(goal))
            else {
                return None;
            };
            self.jobs.pop_front();
            if let Some(done) = self.finish_job(id, goal, outcome) {
                return Some((id, done));
            }
        }
    }

    fn finish_spare(&mut self, outcome: Result<(), Error>) {
        let Some(Job::Spare(pairs)) = self.jobs.pop_front() else { return };
        match outcome {
            Ok(()) => self.spares.push_back(pairs),
            Err(error) => {
                tagwire_hal::debug!("could not keep queue pairs ready: {error}");
                self.spares_begun -= 1;
                self.discard_spare(*pairs);
            }
        }
    }

    fn finish_job(
        &mut self,
        id: AssociationId,
        goal: Goal,
        outcome: Result<(), Error>,
    ) -> Option<JobDone> {
        let Some(pairs) = &mut self.outlets[id].pairs else { return Some(JobDone::Destroyed) };
        pairs.jobs -= 1;
        let mut listed =
            |pair: &QueuePair| (self.directory.insert(pair.number(), id), pair.number()).1;
        Some(match goal {
            Goal::Create => JobDone::Created(
                outcome.map(|()| [pairs.sending.pair(), &pairs.receiving].map(listed)),
            ),
            Goal::Connect => JobDone::Connected(outcome),
            Goal::CreateRequester => {
                let requester = pairs.requester.as_ref()?.pair();
                JobDone::RequesterCreated(outcome.map(|()| listed(requester)))
            }
            Goal::ConnectRequester => JobDone::RequesterConnected(outcome),
            Goal::CreateResponder => {
                let responder = pairs.responder.as_ref()?;
                JobDone::ResponderCreated(outcome.map(|()| responder.number()))
            }
            Goal::Destroy => JobDone::Destroyed,
        })
    }

    // Posting.

    /// Room for a message with `body`, if there is any. If not, the connection will be scheduled.
    #[inline(always)]
    pub(crate) fn reserve(&mut self, id: AssociationId, body: Body<'_>) -> Option<Slot<'_>> {
        let pairs = self.outlets[id].pairs.as_mut()?;
        if !(pairs.pending.is_empty() && pairs.sending.has_room(&self.pools, body)) {
            std::hint::cold_path();
            pairs.is_blocked = true;
            return None;
        }
        Some(Slot(&mut pairs.sending, &mut self.pools))
    }

    /// Room for so many `inline` messages and so many that are `bounced`, if there is plenty.
    pub(crate) fn reserve_many(
        &mut self,
        id: AssociationId,
        inline: usize,
        bounced: usize,
    ) -> Option<Slot<'_>> {
        let QueuePairs { sending, pending, .. } = self.outlets[id].pairs.as_deref_mut()?;
        let has_room = pending.is_empty() && sending.has_room_for(&self.pools, inline, bounced);
        has_room.then_some(Slot(sending, &mut self.pools))
    }

    /// Whether the shared send-queue slots run so low that it is time to look for completions.
    #[inline]
    pub(crate) fn is_short_of_slots(&self) -> bool {
        self.pools.need_reaping()
    }

    /// Like [`Transport::reserve`], for a one-sided transfer.
    pub(crate) fn reserve_transfer(
        &mut self,
        id: AssociationId,
        body: Body<'_>,
    ) -> Option<Slot<'_>> {
        let requester = self.outlets[id].pairs.as_mut()?.requester.as_deref_mut()?;
        requester.has_room(&self.pools, body).then_some(Slot(requester, &mut self.pools))
    }

    /// Starts all that has been posted on a connection.
    pub(crate) fn ring(&mut self, id: AssociationId) {
        let pairs = self.pairs(id);
        pairs.requester.iter_mut().for_each(|requester| requester.pair_mut().ring());
        pairs.sending.pair_mut().ring();
    }

    /// Queues a SEND of at most 24 bytes, which goes ahead of any message that has not started.
    /// It is about this connection, and ends with it.
    pub(crate) fn send_control(&mut self, id: AssociationId, message: &[u8], context: WrContext) {
        self.queue(id, PendingControl::send(message, context));
    }

    /// The same for one that is about the association. It waits for a connection that is ready.
    pub(crate) fn send_when_ready(
        &mut self,
        id: AssociationId,
        message: &[u8],
        context: WrContext,
    ) {
        self.outlets[id].outbox.push_back(PendingControl::send(message, context));
        self.schedule(id);
    }

    /// The same for a READ.
    pub(crate) fn read(
        &mut self,
        id: AssociationId,
        from: RemoteSegment,
        into: DataSegment,
        context: WrContext,
    ) {
        self.outlets[id].outbox.push_back(PendingControl::Read { from, into, context });
        self.schedule(id);
    }

    /// Has `context` reported once the peer's NIC has all that is posted or queued for it. Says
    /// whether there is any such thing; if not, nothing is reported.
    pub(crate) fn follow_messages(&mut self, id: AssociationId, context: WrContext) -> bool {
        let Outlet { pairs, outbox, .. } = &mut self.outlets[id];
        let is_busy = |it: &QueuePairs| it.sending.pair().outstanding() + it.pending.len() > 0;
        let has_any = !outbox.is_empty() || pairs.as_deref().is_some_and(is_busy);
        if has_any {
            outbox.push_back(PendingControl::Nop(context));
            self.schedule(id);
        }
        has_any
    }

    /// Whether anything waits for a connection that is ready.
    pub(crate) fn has_outbox(&self, id: AssociationId) -> bool {
        !self.outlets[id].outbox.is_empty()
    }

    /// Queues that for this connection.
    pub(crate) fn empty_outbox(&mut self, id: AssociationId) {
        if let Outlet { pairs: Some(pairs), outbox, .. } = &mut self.outlets[id] {
            while let Some(control) = outbox.pop_front() {
                pairs.pending.push_back(control);
            }
        }
    }

    /// Makes sure that a completion in error comes if the peer has died.
    pub(crate) fn keep_alive(&mut self, id: AssociationId) {
        if !self.pairs(id).sending.expects_completion() {
            self.queue(id, PendingControl::Keepalive);
        }
    }

    /// Whether a peer asks for more before it has been answered. There are four kinds of question.
    pub(crate) fn has_too_many_replies(&mut self, id: AssociationId) -> bool {
        let is_reply = |control: &&PendingControl| {
            matches!(control, PendingControl::Send { context: WrContext::Reply, .. })
        };
        self.pairs(id).pending.iter().filter(is_reply).count() >= 4
    }

    fn queue(&mut self, id: AssociationId, control: PendingControl) {
        self.outlets[id].pairs.iter_mut().for_each(|pairs| pairs.pending.push_back(control));
        self.schedule(id);
    }

    /// Posts what has been queued, as far as there is room.
    pub(crate) fn post_pending(&mut self, id: AssociationId) {
        let (Some(pairs), pools) = (&mut self.outlets[id].pairs, &mut self.pools) else { return };
        while let Some(mut control) =
            pairs.pending.pop_front_if(|_| pairs.sending.has_room(pools, NO_BODY))
        {
            // A READ may take long, and sends that have arrived should not wait for it.
            if matches!(control, PendingControl::Read { .. })
                && pairs.sending.has_unsignalled_send()
            {
                pairs.pending.push_front(std::mem::replace(
                    &mut control,
                    PendingControl::Nop(WrContext::None),
                ));
            }
            let (operation, header, body, context) = match &control {
                PendingControl::Send { bytes, len, context } => {
                    (Operation::Send(None), &bytes[..usize::from(*len)], NO_BODY, *context)
                }
                &PendingControl::Read { from, into, context } => {
                    (Operation::Read(from), &[][..], Body::Registered(into), context)
                }
                PendingControl::Keepalive => {
                    (Operation::Write(RemoteSegment::new(0, 0)), &[][..], NO_BODY, WrContext::None)
                }
                &PendingControl::Nop(context) => (Operation::Nop, &[][..], NO_BODY, context),
            };
            pairs.sending.post(pools, operation, header, body, context);
        }
        pairs.is_blocked |= !pairs.pending.is_empty();
    }

    /// Has a connection served before the call ends, so that a batch shares one doorbell.
    pub(crate) fn schedule(&mut self, id: AssociationId) {
        if !std::mem::replace(&mut self.outlets[id].is_scheduled, true) {
            self.scheduled.push(id);
        }
    }

    /// Whether any connection is scheduled, or any job unfinished.
    #[inline]
    pub(crate) fn has_work(&self) -> bool {
        !self.scheduled.is_empty() | self.has_jobs()
    }

    pub(crate) fn next_scheduled(&mut self) -> Option<AssociationId> {
        self.scheduled.pop().inspect(|&id| self.outlets[id].is_scheduled = false)
    }

    // Completions.

    #[inline]
    pub(crate) fn has_completion(&self) -> bool {
        self.cq.is_ready()
    }

    #[inline]
    pub(crate) fn poll(&mut self) -> Option<RawCqe> {
        self.cq.poll().inspect(|_| self.completions_read += 1)
    }

    /// The most completions that can be waiting.
    pub(crate) fn capacity(&self) -> usize {
        self.cq.capacity()
    }

    /// Asks for an interrupt with the next completion.
    pub(crate) fn arm(&mut self) {
        self.cq.arm();
    }

    #[inline]
    pub(crate) fn association_of(&self, qpn: u32) -> Option<AssociationId> {
        self.directory.get(qpn)
    }

    /// Checks the shared buffer and the length that a completion names.
    #[inline]
    pub(crate) fn check_buffer(&self, buffer: u16, len: u32) -> Result<(), Error> {
        self.shared.check(buffer, len)
    }

    #[inline]
    pub(crate) fn buffer(&self, buffer: u16) -> Span<'_> {
        self.shared.buffer(buffer)
    }

    #[inline]
    pub(crate) fn repost(&mut self, buffer: u16) {
        self.shared.give_back(buffer);
    }

    /// How many requests a completion ends, if it is one of the connection's sending queue pair.
    #[inline]
    pub(crate) fn ended_by(
        &self,
        id: AssociationId,
        qpn: u32,
        counter: u16,
    ) -> Option<Result<usize, Error>> {
        let pair = self.outlets[id].pairs.as_ref()?.sending.pair();
        (pair.number() == qpn).then(|| pair.ended_by(counter))
    }

    /// Retires the sending queue pair's oldest requests, `count` in all, and stops after each that
    /// is awaited. In the end it schedules the connection, if something waits for that room.
    #[inline]
    pub(crate) fn retire(&mut self, id: AssociationId, count: &mut usize) -> Option<WrContext> {
        let pairs = self.outlets[id].pairs.as_mut()?;
        while *count > 0 {
            *count -= 1;
            if let Some(context) =
                pairs.sending.retire(&mut self.pools).filter(|it| it.is_awaited())
            {
                return Some(context);
            }
        }
        if pairs.is_blocked | pairs.sending.has_unsignalled_send() {
            self.use_freed_room(id);
        }
        None
    }

    #[inline(never)]
    fn use_freed_room(&mut self, id: AssociationId) {
        let QueuePairs { sending, pending, is_blocked, .. } = self.pairs(id);
        *is_blocked = false;
        // The burst of sends has ended, so no later request will ask for their completion.
        if sending.has_unsignalled_send() && !sending.expects_completion() {
            pending.push_back(PendingControl::Nop(WrContext::None));
        }
        self.schedule(id);
    }

    /// Retires the sending queue pair's oldest request, which has failed.
    pub(crate) fn retire_failed(&mut self, id: AssociationId) -> Option<WrContext> {
        let context = self.outlets[id].pairs.as_mut()?.sending.retire(&mut self.pools)?;
        self.on_unfinished(context);
        Some(context)
    }

    fn requester(&self, id: AssociationId) -> Option<&QueuePair> {
        Some(self.outlets[id].pairs.as_ref()?.requester.as_ref()?.pair())
    }

    /// Whether `qpn` is the connection's requester.
    pub(crate) fn is_requester(&self, id: AssociationId, qpn: u32) -> bool {
        self.requester(id).is_some_and(|requester| requester.number() == qpn)
    }

    pub(crate) fn transfers_outstanding(&self, id: AssociationId) -> usize {
        self.requester(id).map_or(0, QueuePair::outstanding)
    }

    /// Retires the requester's oldest request, each of which has a completion. `inspect` sees what
    /// it was for, and its bounce buffer.
    pub(crate) fn retire_transfer(
        &mut self,
        id: AssociationId,
        counter: u16,
        inspect: impl FnOnce(WrContext, Option<Span<'_>>),
    ) -> Result<(), Error> {
        let requester = self.outlets[id].pairs.as_mut().and_then(|it| it.requester.as_mut());
        let Some(requester) = requester else { return Ok(()) };
        if requester.pair().ended_by(counter)? != 1 {
            return Err(self.nic.stop("it left out the completion of a one-sided transfer".into()));
        }
        if let Some((context, bounce)) = requester.oldest(&self.pools) {
            inspect(context, bounce);
        }
        requester.retire(&mut self.pools);
        self.schedule(id);
        Ok(())
    }

    // Keys for offers.

    /// Whether there is a key for a peer that has `held` already. It has more made ahead of need.
    pub(crate) fn has_key(&mut self, held: usize) -> bool {
        let is_making = self.keys.wants_more();
        let has_key = self.keys.ask(held);
        if !is_making {
            self.make_key();
        }
        has_key
    }

    fn make_key(&mut self) {
        match self.keys.wants_more().then(|| Window::begin(&self.nic)) {
            Some(Ok(pending)) => self.jobs.push_back(Job::Key(pending)),
            Some(Err(error)) => self.keys.on_made(Err(error)),
            None => {}
        }
    }

    /// Lends `holder` a key to `len` bytes at `iova`, and posts the message that `offer` makes of
    /// it. [`Transport::has_key`] comes first. Without room, it does as [`Transport::reserve`] does.
    pub(crate) fn post_with_key<const LEN: usize>(
        &mut self,
        id: AssociationId,
        (holder, iova, len): (SendId, u64, usize),
        offer: impl FnOnce(RemoteSegment) -> [u8; LEN],
    ) -> Option<KeyId> {
        let pairs = self.outlets[id].pairs.as_mut()?;
        if !(pairs.pending.is_empty() && pairs.sending.has_room_for_binding(&self.pools)) {
            pairs.is_blocked = true;
            return None;
        }
        let (key, binding) = self.keys.lend(holder, iova, len);
        let data = Data { header: &offer(binding.remote()), ..Data::default() };
        pairs.sending.post_binding(&mut self.pools, &binding, data, WrContext::Offer(key));
        Some(key)
    }

    /// The request with [`WrContext::Offer`] has succeeded.
    pub(crate) fn on_offer_sent(&mut self, key: KeyId) {
        self.keys.on_binding_ended(key);
    }

    /// A request has failed, or its queue pair is gone.
    fn on_unfinished(&mut self, context: WrContext) {
        if let WrContext::Offer(key) = context {
            self.keys.on_binding_ended(key);
        }
    }

    /// Has a lent key revoked. A completion for [`Transport::on_revoked`] follows.
    pub(crate) fn recall_key(&mut self, key: KeyId) {
        self.keys.recall(key);
    }

    pub(crate) fn lent_keys(&self) -> usize {
        self.keys.lent()
    }

    pub(crate) fn revocation_qpn(&self) -> u32 {
        self.keys.qpn()
    }

    pub(crate) fn is_revoking(&self) -> bool {
        self.keys.is_revoking()
    }

    /// Takes the completion of a revocation, and says whose key that was.
    pub(crate) fn on_revoked(&mut self, counter: u16) -> Result<SendId, Error> {
        self.keys.on_revoked(counter)
    }

    /// The same for the next one that is under way, once the NIC has been stopped.
    pub(crate) fn abandon_revocation(&mut self) -> Option<SendId> {
        self.keys.abandon()
    }

    /// Fails if the NIC has left revocations undone for too long.
    pub(crate) fn check_revocations(&mut self, now: Duration) -> Result<(), Error> {
        if self.has_completion() { Ok(()) } else { self.keys.check_deadline(now) }
    }

    // Datagrams.

    pub(crate) fn datagram_qpn(&self) -> u32 {
        self.datagrams.qpn()
    }

    pub(crate) fn datagram_room(&self) -> usize {
        self.datagrams.room()
    }

    pub(crate) fn has_datagrams(&self) -> bool {
        !self.datagrams.is_idle()
    }

    pub(crate) fn send_datagram(&mut self, to: Destination, qpn: u32, bytes: &[u8]) {
        self.datagrams.send(to, qpn, bytes);
    }

    /// Takes one of the datagram queue pair's completions, and gives the datagram if it is one.
    pub(crate) fn complete_datagram(&mut self, outcome: Outcome) -> Result<Option<Vec<u8>>, Error> {
        self.datagrams.complete(outcome)
    }
}

/// What becomes of the connection to `peer` by a completion in error, if anything. Errors that are
/// not mere silence are worth a log line.
pub(crate) fn failure_in(cqe: &RawCqe, peer: Peer) -> Option<PeerFailure> {
    let (why, vendor_code) = cqe.error()?;
    match (why, Cqe::parse(cqe).map(|cqe| cqe.outcome)) {
        // An aborted receive only spends a buffer. Its message comes again.
        (syndrome::REMOTE_ABORTED_ERR, Ok(Outcome::ReceiveFailed { .. })) => None,
        (syndrome::TRANSPORT_RETRY_EXC_ERR | syndrome::WR_FLUSH_ERR, _) => Some(PeerFailure::Lost),
        _ => {
            let (peer, why) = (peer.index(), syndrome::name(why));
            tagwire_hal::warn!(
                "the NIC reports {why}, vendor code {vendor_code:#x}, on the connection to peer {peer}"
            );
            Some(PeerFailure::Protocol)
        }
    }
}

impl QueuePairs {
    fn all(&mut self) -> impl Iterator<Item = &mut QueuePair> {
        let requester = self.requester.as_deref_mut().map(SendQueue::pair_mut);
        let one_sided = requester.into_iter().chain(self.responder.as_deref_mut());
        [self.sending.pair_mut(), &mut self.receiving].into_iter().chain(one_sided)
    }

    fn advance(&mut self, goal: Goal) -> Poll<Result<(), Error>> {
        let requester = self.requester.as_deref_mut().map(SendQueue::pair_mut);
        let pairs: Vec<_> = match goal {
            Goal::Create | Goal::Connect => vec![self.sending.pair_mut(), &mut self.receiving],
            Goal::CreateRequester | Goal::ConnectRequester => requester.into_iter().collect(),
            Goal::CreateResponder => self.responder.as_deref_mut().into_iter().collect(),
            Goal::Destroy => self.all().collect(),
        };
        for pair in pairs {
            ready!(pair.advance())?;
        }
        Poll::Ready(Ok(()))
    }
}
