//! Who we talk to. Time and datagrams go in and [`Action`]s come out: it does no I/O.
//!
//! - A *peer* is an address in the [`AddressTable`], from its insertion or its first message until
//!   it is removed or forgotten.
//! - An *association* lasts from first contact until a failure, a disconnect or a close.
//!   Operations belong to it.
//! - A *connection* is the queue pairs and the credit that an association has while it is in use.
//!
//! A failure ends the association and sticks to the peer, so that no later message is delivered
//! behind a lost one.

mod addresses;
mod association;
mod connection;
mod drain;
mod liveness;
mod local;
mod pool;
mod roster;
#[cfg(test)]
mod tests;
mod timers;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use zerocopy::TryFromBytes;

pub(crate) use self::addresses::AddressTable;
pub(crate) use self::association::Aftermath;
use self::association::Association;
use self::connection::{Connection, Phase};
pub(crate) use self::drain::{Counted, Unfinished};
use self::local::Local;
pub(crate) use self::local::{Action, Config, PeerRef};
use self::pool::{Pool, Standing};
use self::roster::{Failure, Roster};
use self::timers::Timers;
use crate::engine::credit::{Budget, Grant, Shortage, cost};
use crate::engine::handles::{AssociationId, WrContext};
use crate::engine::protocol::{
    Control, EAGER_MAX, Hello, Parting, Stage, Step, Terms, Violation, require,
};
use crate::engine::stamp::Stamp;
use crate::inspect::{Departure, Party, Sample, Session, Wait};
use crate::{Address, Error, MAX_NAMED_CONTEXTS, MAX_TAG, Peer, PeerFailure, Stats};

/// A program that removes all its peers mostly closes next, and then needs no connection to them.
const RELEASE_DELAY: Duration = Duration::from_secs(1);
/// A snapshot shows so many of the peers that have left.
const REMEMBERED_DEPARTURES: usize = 16;

/// What an association's connection is good for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Readiness {
    Ready,
    /// Only for what has started on it.
    Draining,
    /// There is none, and there could be.
    Unconnected,
    Unusable,
}

pub(crate) struct Peers {
    local: Local,
    /// An address names the first context, which passes Hellos on to these queue pairs of the others.
    siblings: Vec<u32>,
    roster: Roster,
    pool: Pool,
    timers: Timers,
    /// Why nothing new may start with anybody.
    refusal: Option<Error>,
    /// Numbers that the NIC can tell a new peer by.
    free_numbers: Vec<u8>,
    /// Those that are spare, until their entries have left the NIC's list.
    stale_numbers: Vec<u8>,
    /// Associations that the application has asked to end.
    parting: VecDeque<AssociationId>,
    /// Those that have ended, and that a message or a completion still names.
    lingering: Vec<AssociationId>,
    departures: VecDeque<(Party, PeerFailure, Stamp)>,
    stamp: Stamp,
    stats: Stats,
}

impl Peers {
    pub(crate) fn new(config: Config, addresses: Arc<AddressTable>) -> Self {
        let numbers = if config.max_tag == MAX_TAG { u8::MAX } else { 0 };
        Self {
            pool: Pool::new(config.max_connections, config.hard_cap),
            local: Local {
                address: addresses.own(),
                now: Duration::ZERO,
                epochs: fastrand::Rng::with_seed(config.seed),
                budget: Budget::new(config.unexpected_budget),
                actions: VecDeque::new(),
                config,
            },
            siblings: Vec::new(),
            roster: Roster::new(addresses),
            timers: Timers::default(),
            refusal: None,
            free_numbers: (1..=numbers).rev().collect(),
            stale_numbers: Vec::new(),
            parting: VecDeque::new(),
            lingering: Vec::new(),
            departures: VecDeque::new(),
            stamp: Stamp::default(),
            stats: Stats::default(),
        }
    }

    pub(crate) fn add_sibling(&mut self, qpn: u32) {
        self.siblings.push(qpn);
    }

    pub(crate) fn stats(&self) -> Stats {
        let (connections, held) = (self.pool.count(Standing::InUse), self.local.budget.held());
        Stats { connections: connections as u64, held_bytes: held as u64, ..self.stats }
    }

    pub(crate) fn has_associations(&self) -> bool {
        self.stats.associations > 0
    }

    /// To be called before anything that is not done for every message.
    pub(crate) fn set_time(&mut self, now: Duration) {
        (self.local.now, self.stamp) = (now, Stamp::at(now));
    }

    /// The time that was last set.
    #[inline]
    pub(crate) fn stamp(&self) -> Stamp {
        self.stamp
    }

    #[inline]
    pub(crate) fn has_actions(&self) -> bool {
        !self.local.actions.is_empty()
    }

    pub(crate) fn poll_action(&mut self) -> Option<Action> {
        self.local.actions.pop_front()
    }

    /// Hands an event to an association, and then brings all that depends on its state up to date.
    fn tell<R>(
        &mut self,
        id: AssociationId,
        event: impl FnOnce(&mut Association, &mut Local) -> R,
    ) -> R {
        let was_established = self.roster[id].is_established();
        let outcome = event(&mut self.roster[id], &mut self.local);
        self.review(id, was_established);
        outcome
    }

    fn review(&mut self, id: AssociationId, was_established: bool) {
        let association = &mut self.roster[id];
        self.pool.place(id, association.standing(), self.local.now);
        self.timers.set(id, association.due());
        self.stale_numbers.extend(association.spare_number());
        if self.pool.next_to_call() == Some(id) {
            // The engine calls `balance` only if it has something to do.
            self.local.actions.push_back(Action::Resume(id));
        }
        let peer = association.peer().peer;
        if association.failure().is_some() && !association.matters() {
            self.roster.hide(id);
        } else if !was_established
            && association.is_established()
            && self.roster.failure(peer).is_some_and(|failure| !failure.is_ours)
        {
            // Only now is it sure that the call was no late copy of an old one.
            self.roster.set_failure(peer, None);
            self.roster.show(id);
        }
    }

    // What a snapshot shows.

    /// Which of its endpoint's named contexts this is.
    pub(crate) fn context(&self) -> usize {
        self.local.config.context.into()
    }

    pub(crate) fn party(&self, id: AssociationId) -> Party {
        self.roster[id].party()
    }

    /// The same for a peer that may never have been contacted, unless it is stale.
    pub(crate) fn party_of(&self, peer: Peer) -> Option<Party> {
        self.roster
            .find(peer)
            .map(Association::party)
            .or_else(|| Some(Party::new(peer, &self.addresses().resolve(peer).ok()?.1, None)))
    }

    pub(crate) fn addresses(&self) -> &AddressTable {
        self.roster.addresses()
    }

    /// What keeps a message to this peer from starting, if it is the connection or the credit.
    pub(crate) fn obstacle(&self, id: AssociationId) -> Option<Wait> {
        match self.is_ready(id) {
            true => self.roster[id].is_asking_for_credit().then_some(Wait::Credit),
            false => Some(Wait::Connection),
        }
    }

    /// Those that something waits for come first.
    pub(crate) fn sessions(&self) -> Sample<Session> {
        let those = |is_involved| {
            self.roster.all().filter(move |it| !it.has_ended() && it.is_involved() == is_involved)
        };
        let sessions = those(true).chain(those(false)).map(|it| it.session(self.local.now));
        Sample::of(self.stats.associations as usize, sessions)
    }

    pub(crate) fn departures(&self) -> impl Iterator<Item = Departure> {
        self.departures.iter().map(|(peer, cause, when)| Departure {
            peer: peer.clone(),
            cause: *cause,
            age_seconds: when.age(self.stamp),
        })
    }

    // Looking peers up.

    #[inline]
    pub(crate) fn find(&self, peer: Peer) -> Option<PeerRef> {
        self.roster.find(peer).map(Association::peer)
    }

    /// The same, unless the association is ending.
    #[inline]
    pub(crate) fn find_sendable(&self, peer: Peer) -> Option<PeerRef> {
        self.roster.find(peer).filter(|it| it.refusal().is_none()).map(Association::peer)
    }

    #[inline]
    pub(crate) fn peer_of(&self, id: AssociationId) -> PeerRef {
        self.roster[id].peer()
    }

    /// The peers that have arrived and not left.
    pub(crate) fn present(&self) -> impl Iterator<Item = Peer> {
        let present = self.roster.all().filter(|it| it.has_arrived());
        present.map(|association| association.peer().peer)
    }

    /// Fails if `peer` is stale, or nothing can be sent to it. Gives it with its address otherwise.
    pub(crate) fn check(&self, peer: Peer) -> Result<(Peer, Address), Error> {
        self.refusal.clone().map_or(Ok(()), Err)?;
        let (peer, address) = self.roster.addresses().resolve(peer)?;
        let ending = self.roster.find(peer).and_then(|it| Some((it.refusal()?, it.rank())));
        match ending.or(self.roster.failure(peer).map(|it| (it.cause, it.rank))) {
            Some((cause, rank)) => Err(Error::of_peer(peer, &address, rank, cause)),
            None => Ok((peer, address)),
        }
    }

    /// Why nothing new may start: the endpoint is closing, or its device has failed.
    #[inline]
    pub(crate) fn refusal(&self) -> Option<&Error> {
        self.refusal.as_ref()
    }

    pub(crate) fn refuse_all(&mut self, error: Error) {
        self.refusal = Some(error);
    }

    #[inline]
    pub(crate) fn is_ready(&self, id: AssociationId) -> bool {
        self.roster[id].phase() == Some(Phase::Ready)
    }

    /// The association may have gone.
    pub(crate) fn readiness(&self, id: AssociationId) -> Readiness {
        match self.roster.get(id).filter(|it| it.failure().is_none()).map(Association::phase) {
            Some(Some(Phase::Ready)) => Readiness::Ready,
            Some(Some(Phase::Draining)) => Readiness::Draining,
            Some(None) => Readiness::Unconnected,
            _ => Readiness::Unusable,
        }
    }

    /// Whether it still exists, and has not failed.
    pub(crate) fn is_live(&self, id: AssociationId) -> bool {
        self.roster.get(id).is_some_and(|association| association.failure().is_none())
    }

    /// Whether work requests may be posted.
    pub(crate) fn is_up(&self, id: AssociationId) -> bool {
        matches!(self.readiness(id), Readiness::Ready | Readiness::Draining)
    }

    pub(crate) fn is_closing(&mut self, id: AssociationId) -> bool {
        self.roster[id].connection().is_some_and(|it| it.drain().is_peer_closing())
    }

    pub(crate) fn has_ended(&self, id: AssociationId) -> bool {
        self.roster[id].has_ended()
    }

    pub(crate) fn has_broken_protocol(&self, id: AssociationId) -> bool {
        self.roster[id].failure() == Some(PeerFailure::Protocol)
    }

    /// What the NIC can tell this peer's messages by, or 0.
    pub(crate) fn number_given(&self, id: AssociationId) -> u8 {
        self.roster[id].number()
    }

    /// Says whether it has one, which it keeps while it is awaited.
    pub(crate) fn give_number(&mut self, id: AssociationId) -> bool {
        self.roster[id].take_number(&mut self.free_numbers) != 0
    }

    /// What the peer has asked of us, if new messages may start.
    pub(crate) fn terms_if_ready(&mut self, id: AssociationId) -> Option<Terms> {
        self.ready(id).map(|connection| *connection.remote())
    }

    #[inline(always)]
    fn ready(&mut self, id: AssociationId) -> Option<&mut Connection> {
        self.roster[id].connection().filter(|connection| connection.phase() == Phase::Ready)
    }

    // Operations that wait for a peer. It gets more keepalives while there are any.

    #[inline]
    pub(crate) fn begin_waiting(&mut self, id: AssociationId) {
        *self.roster[id].awaited() += 1;
    }

    #[inline]
    pub(crate) fn end_waiting(&mut self, id: AssociationId) {
        *self.roster[id].awaited() -= 1;
    }

    pub(crate) fn is_awaited(&mut self, id: AssociationId) -> bool {
        *self.roster[id].awaited() > 0
    }

    #[inline]
    pub(crate) fn note_probe(&mut self, id: AssociationId) {
        self.roster[id].note_probe();
    }

    /// A connection has carried something other than an eager message.
    pub(crate) fn note_use(&mut self, id: AssociationId) {
        self.roster[id].connection().into_iter().for_each(Connection::note_use);
    }

    pub(crate) fn count(&mut self, id: AssociationId, what: Counted) {
        let Some(connection) = self.roster[id].connection() else { return };
        connection.drain().count(what);
        connection.note_use();
        if connection.phase() == Phase::Draining {
            self.local.actions.push_back(Action::Resume(id));
        }
    }

    /// An offer has come that may have to wait. [`Peers::on_offer_taken`] follows.
    pub(crate) fn admit_offer(&mut self, id: AssociationId) -> Result<(), Violation> {
        let offers = self.roster[id].offers();
        require(*offers < self.local.config.max_offers, "too many of its offers wait")?;
        *offers += 1;
        Ok(())
    }

    pub(crate) fn on_offer_taken(&mut self, id: AssociationId) {
        *self.roster[id].offers() -= 1;
    }

    // Credit, as a sender.

    /// Spends the credit for eager messages of these `lens`, if all may start. Gives the number
    /// for their tags.
    #[inline(always)]
    pub(crate) fn spend_credit(
        &mut self,
        id: AssociationId,
        lens: impl IntoIterator<Item = usize>,
    ) -> Option<u8> {
        let connection = self.ready(id)?;
        connection.tx().spend(lens.into_iter().map(cost).sum()).then(|| connection.remote().number)
    }

    /// Whether an eager message of `len` bytes would wait for credit in vain. If that is not
    /// known yet, the peer is asked.
    pub(crate) fn is_denied_credit(&mut self, id: AssociationId, len: usize) -> bool {
        let shortage = self.ready(id).map(|connection| connection.tx().shortage(cost(len)));
        if shortage == Some(Shortage::Ask) {
            self.send(id, Control::CreditRequest { len: len as u32 }, WrContext::None);
        }
        shortage == Some(Shortage::Announce)
    }

    pub(crate) fn on_backlog_empty(&mut self, id: AssociationId) {
        self.ready(id).into_iter().for_each(|connection| connection.tx().forget_denial());
    }

    /// Whether the peer's budget for unexpected messages was full when we last heard.
    pub(crate) fn is_far_behind(&mut self, id: AssociationId) -> bool {
        self.ready(id).is_some_and(|connection| connection.tx().was_denied())
    }

    pub(crate) fn on_credit(&mut self, id: AssociationId, grant: Grant) {
        self.ready(id).into_iter().for_each(|connection| connection.tx().add(grant));
        self.local.actions.push_back(Action::Resume(id));
    }

    pub(crate) fn on_credit_recall(&mut self, id: AssociationId, share: u32) {
        if let Some(amount) = self.ready(id).map(|it| it.tx().give_back(share as usize)) {
            self.send(id, Control::CreditReturn { amount }, WrContext::Reply);
        }
    }

    fn send(&mut self, id: AssociationId, control: Control, context: WrContext) {
        self.local.actions.push_back(Action::Send(id, control, context));
    }

    // Credit, as a receiver.

    /// Charges for an eager message, and says whose it is. [`Peers::on_delivered`] or
    /// [`Peers::on_stored`] follows.
    #[inline]
    pub(crate) fn charge(&mut self, id: AssociationId, len: usize) -> Result<Peer, Violation> {
        const UNPAID: Violation = Violation("an eager message is too long, or has no credit");
        let association = &mut self.roster[id];
        let (peer, rx) = (association.peer().peer, association.connection().ok_or(UNPAID)?.rx());
        require(len <= EAGER_MAX && rx.charge(cost(len)), UNPAID.0)?;
        if rx.is_low() {
            self.resume(id);
        }
        Ok(peer)
    }

    #[cold]
    #[inline(never)]
    fn resume(&mut self, id: AssociationId) {
        self.local.actions.push_back(Action::Resume(id));
    }

    /// An eager message has gone straight to its receive.
    #[inline]
    pub(crate) fn on_delivered(&mut self, len: usize) {
        self.local.budget.refund(cost(len));
    }

    /// An eager message has to wait for its receive.
    #[inline]
    pub(crate) fn on_stored(&mut self, id: AssociationId, len: usize) {
        *self.roster[id].held() += cost(len);
        self.local.budget.hold(cost(len));
        let peak = &mut self.stats.held_bytes_peak;
        *peak = (self.local.budget.held() as u64).max(*peak);
    }

    /// It has been received. Says whose it was.
    #[inline]
    pub(crate) fn on_released(&mut self, id: AssociationId, len: usize) -> Peer {
        self.local.budget.release(cost(len));
        let association = &mut self.roster[id];
        *association.held() -= cost(len);
        association.peer().peer
    }

    /// Gives a sender whose credit is low what can be spared.
    pub(crate) fn top_up(&mut self, id: AssociationId) {
        let (association, budget) = (&mut self.roster[id], &mut self.local.budget);
        let held = *association.held();
        let grant = association.connection().and_then(|it| it.rx().top_up(budget, held));
        if let Some(Grant { amount, answer }) = grant {
            self.send(id, Control::Credit { amount, answer }, WrContext::None);
        }
    }

    pub(crate) fn on_credit_request(&mut self, id: AssociationId, len: u32) {
        let (association, budget) = (&mut self.roster[id], &mut self.local.budget);
        let (held, cost) = (*association.held(), cost(EAGER_MAX.min(len as usize)));
        let grant = association.connection().map(|it| it.rx().answer(budget, held, cost));
        if let Some(Grant { amount, answer }) = grant {
            self.send(id, Control::Credit { amount, answer }, WrContext::Reply);
        }
    }

    pub(crate) fn on_credit_return(
        &mut self,
        id: AssociationId,
        amount: u32,
    ) -> Result<(), Violation> {
        let (connection, budget) = (self.roster[id].connection(), &mut self.local.budget);
        let is_right = connection.is_some_and(|it| it.rx().take_back(budget, amount as usize));
        require(is_right, "it gives back credit that was not recalled")
    }

    fn recall_credit(&mut self) {
        let senders = self.pool.count(Standing::InUse);
        let Some(share) = self.local.budget.idle_share(senders) else { return };
        let recall = Control::CreditRecall { share: share as u32 };
        for id in self.pool.in_use() {
            if self.roster[id].connection().is_some_and(|it| it.rx().recall_if_idle(share)) {
                self.local.actions.push_back(Action::Send(id, recall, WrContext::None));
            }
        }
    }

    // Beginning an association, and making its connections.

    /// The association with `peer`, for which [`Peers::find_sendable`] has found none.
    pub(crate) fn contact(&mut self, peer: Peer) -> Result<PeerRef, Error> {
        let (peer, address) = self.check(peer)?;
        let id = match self.resume_association(peer) {
            Some(id) => id,
            None => self.check_room().and_then(|()| self.begin(&address, peer.context()))?,
        };
        let may_connect = self.pool.has_spare_place();
        self.tell(id, |association, local| association.name(may_connect, local));
        self.roster.rename(id, peer);
        self.roster.show(id);
        Ok(self.peer_of(id))
    }

    /// The association that there is, if it can go on. If not, it ends unseen.
    fn resume_association(&mut self, peer: Peer) -> Option<AssociationId> {
        let id = self.roster.newest(peer)?;
        let goes_on = self.roster[id].resume();
        (!goes_on).then(|| self.roster.hide(id));
        goes_on.then_some(id)
    }

    /// Only peers that are stopped keep the pool at its hard cap for so long.
    fn check_room(&self) -> Result<(), Error> {
        let Config { connect_timeout, hard_cap, .. } = self.local.config;
        match self.pool.full_for(self.local.now).zip(connect_timeout) {
            Some((full_for, timeout)) if full_for >= timeout => {
                Err(Error::TooManyConnections(hard_cap))
            }
            _ => Ok(()),
        }
    }

    fn begin(&mut self, address: &Address, context: usize) -> Result<AssociationId, Error> {
        let new = |peer, waits| Association::new(peer, *address, waits, &mut self.local);
        let id = self.roster.add((address, context), new)?;
        self.pool.add(id);
        self.timers.add(id);
        self.stats.associations += 1;
        Ok(id)
    }

    /// Something waits to be sent, and there is no connection.
    pub(crate) fn want_connection(&mut self, id: AssociationId) {
        let can_call = self.pool.can_call();
        self.tell(id, |association, local| association.want_connection(can_call, local));
    }

    /// Evicts the connections that are over the limit, and lets those who wait call. It comes
    /// after sending, so that no connection goes before it has carried anything.
    #[inline]
    pub(crate) fn balance(&mut self) {
        while let Some(id) = self.pool.victim(self.local.now, |id| {
            self.roster[id].connection().is_none_or(Connection::stayed_idle)
        }) {
            self.stats.evictions += 1;
            self.tell(id, |association, local| association.begin_drain(Parting::Evict, local));
        }
        while let Some(id) = self.pool.next_to_call() {
            self.open(id, false);
        }
    }

    fn open(&mut self, id: AssociationId, is_answer: bool) {
        self.roster[id].open(is_answer, &mut self.free_numbers, &mut self.local);
        self.review(id, true);
    }

    /// `terms` has the queue pairs, the MTU, the limit of READs and the first sequence number.
    pub(crate) fn on_created(&mut self, id: AssociationId, terms: Terms) {
        self.tell(id, |association, local| association.on_firmware_done(Some(terms), local));
    }

    pub(crate) fn on_connected(&mut self, id: AssociationId) {
        self.tell(id, |association, local| association.on_firmware_done(None, local));
    }

    /// Our NIC could not make its queue pairs, or could not connect them.
    pub(crate) fn on_unconnectable(&mut self, id: AssociationId) {
        self.tell(id, Association::give_up);
    }

    /// Takes note of a message on a connection that is not ready.
    pub(crate) fn on_early_message(&mut self, id: AssociationId) -> Result<(), Violation> {
        self.tell(id, Association::on_early_message);
        require(!self.has_broken_protocol(id), "it goes on after an earlier mistake")
    }

    /// Handles a datagram. Anybody on the subnet can send one, so what makes no sense is ignored.
    pub(crate) fn on_datagram(&mut self, datagram: &[u8]) {
        _ = self.try_datagram(datagram);
    }

    fn try_datagram(&mut self, datagram: &[u8]) -> Option<()> {
        let (hello, own) = (Hello::try_read_from_bytes(datagram).ok()?, self.local.address);
        let context = Some(hello.from_context.into()).filter(|&it| it < MAX_NAMED_CONTEXTS)?;
        let from = Address::from_bytes(&hello.from)
            .ok()
            .filter(|it| it.name().is_none() && own.check_reach(it).is_ok())?;
        let peer = self.roster.addresses().find(&from).map(|peer| peer.at(context));
        let answer = if hello.to != own.nonce() {
            Some(Stage::Stale)
        } else if hello.to_context != self.local.config.context {
            self.pass_to_sibling(&hello)
        } else if hello.stage.is_answer() {
            let id = self.roster.oldest(peer?)?;
            self.tell(id, |association, local| association.on_answer(&hello, local));
            None
        } else if u32::from(hello.tag_bits) != self.local.config.max_tag.count_ones() {
            Some(Stage::TagWidth)
        } else {
            self.on_question(&hello, &from, peer)
        };
        let hello = hello.answer(&from, &own, answer.filter(|_| !hello.stage.is_answer())?);
        self.local.actions.push_back(Action::SendHello { to: from, hello });
        Some(())
    }

    fn pass_to_sibling(&mut self, hello: &Hello) -> Option<Stage> {
        let (own, sibling) = (self.local.address, usize::from(hello.to_context).checked_sub(1));
        let Some(&qpn) = sibling.and_then(|sibling| self.siblings.get(sibling)) else {
            return Some(Stage::NoSuchContext);
        };
        let to = Address::new(own.port(), qpn, own.nonce());
        self.local.actions.push_back(Action::SendHello { to, hello: *hello });
        None
    }

    /// Gives the answer, unless an association gives its own.
    fn on_question(&mut self, hello: &Hello, from: &Address, peer: Option<Peer>) -> Option<Stage> {
        let (current, named) = (
            peer.and_then(|peer| self.roster.oldest(peer)).map(|id| &self.roster[id]),
            hello.to_epochs,
        );
        let Some(known) = current.filter(|association| association.failure().is_none()) else {
            let failure = peer.and_then(|peer| self.roster.failure(peer));
            return match () {
                () if self.refusal.is_some() => Some(Stage::Closed),
                () if named.association != 0 => Some(Stage::Gone),
                () if named.connection != 0 => Some(Stage::Withdrawn),
                () if current.is_some() || failure.is_some_and(|it| it.is_ours) => {
                    Some(Stage::Held)
                }
                () => self.on_first_question(hello, from, failure.is_none()),
            };
        };
        let id = known.peer().association;
        if let Some(denial) = known.denial(named) {
            return Some(denial);
        }
        if known.is_called(hello) && self.pool.admit_caller(self.local.now) {
            self.open(id, true);
        }
        (!self.tell(id, |it, local| it.on_question(hello, local))).then_some(Stage::Alive)
    }

    /// A caller gets an association only with a connection, so the budget of those bounds both.
    fn on_first_question(&mut self, hello: &Hello, from: &Address, show: bool) -> Option<Stage> {
        let is_call = hello.stage == Stage::Calling && hello.from_epochs.association != 0;
        if !(is_call && self.pool.admit_caller(self.local.now)) {
            return Some(Stage::Alive);
        }
        let Ok(id) = self.begin(from, hello.from_context.into()) else {
            return Some(Stage::Refused);
        };
        show.then(|| self.roster.show(id));
        self.open(id, true);
        self.tell(id, |association, local| association.on_question(hello, local));
        None
    }

    /// Serves the associations whose time has come, as far as there is `room` for datagrams.
    pub(crate) fn on_timer(&mut self, room: usize) {
        let now = self.local.now;
        for _ in 0..room {
            let Some(id) = self.timers.first_due(now) else { break };
            let is_contended = self.pool.is_contended(id, now);
            self.tell(id, |association, local| association.on_timer(is_contended, local));
        }
        self.recall_credit();
        self.balance();
    }

    // Taking connections down.

    pub(crate) fn on_drain(
        &mut self,
        id: AssociationId,
        step: (Parting, Step, u64),
    ) -> Result<(), Violation> {
        self.tell(id, |association, local| association.on_drain(step, local))
    }

    /// The peer's NIC has our last step.
    pub(crate) fn on_drain_acknowledged(&mut self, id: AssociationId) {
        self.roster[id].connection().into_iter().for_each(|it| it.drain().on_acknowledged());
        self.resume(id);
    }

    /// To be called whenever a connection that is draining has been resumed.
    pub(crate) fn advance_drain(&mut self, id: AssociationId, unfinished: Unfinished) {
        self.tell(id, |association, local| association.advance_drain(unfinished, local));
    }

    /// The NIC has reported an error on the connection.
    #[cold]
    pub(crate) fn on_error(&mut self, id: AssociationId, cause: PeerFailure) {
        self.tell(id, |association, local| association.on_error(cause, local));
    }

    /// If that has ended the association, [`Peers::end`] follows.
    pub(crate) fn on_destroyed(&mut self, id: AssociationId) -> Aftermath {
        self.tell(id, Association::on_destroyed)
    }

    // What the application asks for.

    /// Ends the association with `peer` once its sends have ended, or else at the `deadline`. Gives
    /// that association, whose receives are to be withdrawn.
    pub(crate) fn disconnect(
        &mut self,
        peer: Peer,
        deadline: Duration,
    ) -> Result<Option<PeerRef>, Error> {
        let (peer, _) = self.roster.addresses().resolve(peer)?;
        let first = (PeerFailure::Disconnected, self.roster.find(peer).and_then(Association::rank));
        let (cause, rank) = self.roster.failure(peer).map_or(first, |it| (it.cause, it.rank));
        self.roster
            .set_failure(peer, Some(Failure { cause, rank, is_ours: true, ends_on_insert: false }));
        let current = self.roster.newest(peer).map(|id| self.peer_of(id));
        Ok(current.inspect(|current| {
            self.roster.hide(current.association);
            self.part(current.association, Parting::Disconnect, deadline);
        }))
    }

    /// Lifts a failure, and calls the peer so that it can send again too.
    pub(crate) fn reconnect(&mut self, peer: Peer) -> Result<(), Error> {
        let (peer, _) = self.roster.addresses().resolve(peer)?;
        self.roster.set_failure(peer, None);
        self.resume_association(peer);
        let (id, can_call) = (self.contact(peer)?.association, self.pool.can_call());
        self.tell(id, |association, local| association.introduce(can_call, local));
        Ok(())
    }

    /// An endpoint has been removed from the address table, and is now `peer` there. Gives its
    /// associations, whose receives are to be withdrawn.
    pub(crate) fn on_removed(&mut self, peer: Peer) -> Vec<PeerRef> {
        let all = self.roster.rename_all(peer);
        for &PeerRef { association: id, .. } in &all {
            match self.roster[id].refusal() {
                Some(_) => _ = self.roster.hide(id),
                None => self.part(id, Parting::Release, self.local.now + RELEASE_DELAY),
            }
        }
        all
    }

    /// Our endpoint is closing.
    pub(crate) fn part_from_all(&mut self) {
        for id in self.unended() {
            self.part(id, Parting::Close, Duration::MAX);
        }
    }

    fn part(&mut self, id: AssociationId, how: Parting, time: Duration) {
        if self.roster[id].part(how, time) {
            self.parting.push_back(id);
        }
    }

    /// Lets an association that is parting go on with that, and says whether it still is.
    pub(crate) fn advance_parting(&mut self, id: AssociationId) -> bool {
        let Some(peer) = self.roster.get(id).map(|it| it.peer().peer) else { return false };
        let facts = (self.pool.can_call(), self.roster.addresses().is_inserted(peer));
        self.tell(id, |association, local| association.advance_parting(facts, local))
    }

    /// The same for the next in turn. Each may send a datagram.
    pub(crate) fn advance_partings(&mut self, most: usize) {
        for _ in 0..most.min(self.parting.len()) {
            let still = self.parting.pop_front().filter(|&id| self.advance_parting(id));
            self.parting.extend(still);
        }
    }

    // Ending associations.

    fn unended(&self) -> Vec<AssociationId> {
        self.roster.all().filter(|it| !it.has_ended()).map(|it| it.peer().association).collect()
    }

    /// Has an association torn down, and gives the cause that stands: the first.
    #[cold]
    pub(crate) fn fail(&mut self, id: AssociationId, cause: PeerFailure) -> PeerFailure {
        self.tell(id, |association, local| association.fail(cause, local))
    }

    pub(crate) fn fail_all(&mut self, cause: PeerFailure) {
        self.unended().into_iter().for_each(|id| _ = self.fail(id, cause));
    }

    /// A peer's mistake fails that peer alone.
    #[cold]
    pub(crate) fn blame(&mut self, id: AssociationId, Violation(what): Violation) {
        crate::warn!("peer {} broke the protocol: {what}", self.peer_of(id).peer.index());
        self.fail(id, PeerFailure::Protocol);
    }

    /// What an operation of an association that has failed, or now fails, ends with.
    #[cold]
    pub(crate) fn error_of(&mut self, id: AssociationId) -> Error {
        let cause = self.roster[id].failure().unwrap_or_else(|| self.fail(id, PeerFailure::Lost));
        self.error(id, cause)
    }

    pub(crate) fn error(&self, id: AssociationId, cause: PeerFailure) -> Error {
        match &self.refusal {
            Some(error @ Error::Device(_)) => error.clone(),
            _ => self.peer_error(id, self.peer_of(id).peer, cause),
        }
    }

    /// The error about an association whose peer the application knows as `peer`.
    pub(crate) fn peer_error(&self, id: AssociationId, peer: Peer, cause: PeerFailure) -> Error {
        self.roster[id].error(peer, cause)
    }

    /// One of our operations fails with the association.
    pub(crate) fn note_loss(&mut self, id: AssociationId) {
        self.roster[id].note_loss();
    }

    /// Ends an association whose operations have failed. [`Peers::retire`] follows.
    pub(crate) fn end(&mut self, id: AssociationId, cause: PeerFailure) {
        let peer = self.peer_of(id).peer;
        if self.roster.hide(id) && self.roster[id].matters() {
            let (ended, is_inserted) =
                (&self.roster[id], self.roster.addresses().is_inserted(peer));
            let (is_ours, ends_on_insert) = (ended.has_loss(), ended.is_removed() && !is_inserted);
            let failure = Failure { cause, rank: ended.rank(), is_ours, ends_on_insert };
            self.roster.set_failure(peer, Some(failure));
        }
        if self.roster[id].matters() {
            self.departures.truncate(REMEMBERED_DEPARTURES - 1);
            self.departures.push_front((self.party(id), cause, self.stamp));
        }
        self.tell(id, |association, _| association.end(cause));
        self.roster.unlink(id);
        if let Some(next) = self.roster.oldest(peer) {
            self.tell(next, Association::on_predecessor_ended);
        }
        self.stats.associations -= 1;
    }

    /// Says whether the application has heard of the peer's arrival, and so is to hear that it leaves.
    pub(crate) fn take_arrival(&mut self, id: AssociationId) -> bool {
        self.roster[id].take_arrival()
    }

    /// Whether any message that came whole from this association waits for its receive.
    pub(crate) fn has_whole_messages(&mut self, id: AssociationId) -> bool {
        *self.roster[id].held() > 0
    }

    /// Frees an association that has ended, unless a message of it waits or it `is_unread`.
    pub(crate) fn retire(&mut self, id: AssociationId, is_unread: bool) {
        match is_unread || self.has_whole_messages(id) || *self.roster[id].offers() > 0 {
            true => self.lingering.push(id),
            false => self.roster.remove(id),
        }
    }

    /// Those that [`Peers::retire`] has kept, to be given to it again.
    pub(crate) fn take_lingering(&mut self) -> Vec<AssociationId> {
        std::mem::take(&mut self.lingering)
    }

    pub(crate) fn has_departed(&self) -> bool {
        self.roster.has_departed()
    }

    /// Forgets the peers that have left and were never inserted, once no completion `is_unread`.
    pub(crate) fn forget_departed(&mut self, is_unread: impl Fn(Peer) -> bool) {
        self.roster.forget_departed(is_unread);
    }

    /// To be called when no entry in the NIC's list bears a spare number.
    pub(crate) fn reuse_numbers(&mut self) {
        self.free_numbers.append(&mut self.stale_numbers);
    }
}
