//! One association's life: its connections, which come and go, and its end.

use std::time::Duration;

use super::connection::{Connection, Phase};
use super::drain::Unfinished;
use super::liveness::Liveness;
use super::local::{Action, Local, PeerRef};
use super::pool::Standing;
use crate::engine::credit::RxCredits;
use crate::engine::handles::{AssociationId, Handle, WrContext};
use crate::engine::protocol::{Epochs, Hello, Parting, Stage, Step, Terms, Violation};
use crate::inspect::{Party, Session, SessionState};
use crate::{Address, Error, Peer, PeerFailure};

/// How long a silent peer's handshake keeps a place that another could use. For our own calls it
/// doubles each time, so that peers which are only slow get through.
const CALL_PATIENCE: Duration = Duration::from_millis(500);
const ANSWER_PATIENCE: Duration = Duration::from_secs(2);

/// Whether it needs a connection that it does not have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Demand {
    None,
    /// It does, and the peer has to answer a probe first. So the dead take no turn.
    Probing,
    Queued,
}

/// What has become of an association whose queue pairs are gone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Aftermath {
    /// The peer's endpoint has dealt with all that was sent.
    pub(crate) is_drained: bool,
    /// The two have let go of each other. Whatever has been posted since begins anew.
    pub(crate) is_released: bool,
    /// The association has to end.
    pub(crate) failure: Option<PeerFailure>,
}

pub(super) struct Association {
    peer: PeerRef,
    connection: Option<Box<Connection>>,
    /// Why it takes no new sends.
    refusal: Option<PeerFailure>,
    failure: Option<PeerFailure>,
    has_ended: bool,
    /// Whether the application has been told so, and not yet that the peer has left.
    has_arrived: bool,
    /// Whether an operation of ours has failed with it.
    has_loss: bool,
    /// Operations that only this peer can finish.
    awaited: usize,
    /// What its waiting messages take of the budget, and how many of its offers wait.
    held: usize,
    offers: u32,
    /// What the NIC can tell its messages by, or 0. It outlasts a connection while a receive that
    /// may be in the NIC's list bears it.
    number: u8,
    address: Address,
    rank: Option<u32>,
    epoch: u64,
    /// It is 0 until a connection has been ready, and the association is then *established*.
    remote_epoch: u64,
    /// Whether the application has asked for it.
    is_named: bool,
    /// Whether a probe has looked for its messages in vain since the last keepalive was due.
    is_probed: bool,
    /// It says nothing to the peer until an older association with it has ended.
    has_predecessor: bool,
    demand: Demand,
    /// Whether it is to get a connection even if there is nothing to send.
    must_connect: bool,
    withdrawals: u8,
    /// How the application wants it to end once nothing waits, and a time that goes with that.
    parting: Option<(Parting, Duration)>,
    liveness: Liveness,
}

impl Association {
    pub(super) fn new(
        peer: PeerRef,
        address: Address,
        has_predecessor: bool,
        local: &mut Local,
    ) -> Self {
        local.actions.push_back(Action::Begin(peer.association));
        Self {
            peer,
            connection: None,
            refusal: None,
            failure: None,
            has_ended: false,
            has_arrived: false,
            has_loss: false,
            awaited: 0,
            held: 0,
            offers: 0,
            number: 0,
            address,
            rank: None,
            epoch: local.epochs.u64(1..),
            remote_epoch: 0,
            is_named: false,
            is_probed: false,
            has_predecessor,
            demand: Demand::None,
            must_connect: false,
            withdrawals: 0,
            parting: None,
            liveness: Liveness::default(),
        }
    }

    #[inline]
    pub(super) fn peer(&self) -> PeerRef {
        self.peer
    }

    fn id(&self) -> AssociationId {
        self.peer.association
    }

    pub(super) fn rename(&mut self, peer: Peer) {
        self.peer.peer = peer;
    }

    #[inline]
    pub(super) fn connection(&mut self) -> Option<&mut Connection> {
        self.connection.as_deref_mut()
    }

    #[inline]
    pub(super) fn phase(&self) -> Option<Phase> {
        self.connection.as_ref().map(|connection| connection.phase())
    }

    #[inline]
    pub(super) fn refusal(&self) -> Option<PeerFailure> {
        self.refusal
    }

    pub(super) fn failure(&self) -> Option<PeerFailure> {
        self.failure
    }

    pub(super) fn has_ended(&self) -> bool {
        self.has_ended
    }

    pub(super) fn has_arrived(&self) -> bool {
        self.has_arrived
    }

    pub(super) fn take_arrival(&mut self) -> bool {
        std::mem::take(&mut self.has_arrived)
    }

    pub(super) fn is_established(&self) -> bool {
        self.remote_epoch != 0
    }

    /// Whether the application would miss it. If not, it comes and goes unseen.
    pub(super) fn matters(&self) -> bool {
        self.is_established() || self.is_named || self.awaited > 0 || self.has_loss
    }

    pub(super) fn note_loss(&mut self) {
        self.has_loss = true;
    }

    pub(super) fn has_loss(&self) -> bool {
        self.has_loss
    }

    pub(super) fn due(&self) -> Option<Duration> {
        self.liveness.due().filter(|_| self.may_speak())
    }

    fn may_speak(&self) -> bool {
        self.failure.is_none() && !self.has_predecessor
    }

    pub(super) fn standing(&self) -> Standing {
        let Some(connection) = &self.connection else {
            let is_queued = self.demand == Demand::Queued && self.may_speak();
            return if is_queued { Standing::Queued } else { Standing::Outside };
        };
        match connection.phase() {
            Phase::Ready => Standing::InUse,
            Phase::Committed | Phase::Draining | Phase::Ending => Standing::InTransit,
            _ if connection.is_answer() => Standing::Answering,
            _ => Standing::Calling,
        }
    }

    // What a snapshot or an error shows.

    pub(super) fn rank(&self) -> Option<u32> {
        self.rank
    }

    pub(super) fn error(&self, peer: Peer, cause: PeerFailure) -> Error {
        Error::of_peer(peer, &self.address, self.rank, cause)
    }

    pub(super) fn party(&self) -> Party {
        Party::new(self.peer.peer, &self.address, self.rank)
    }

    /// Whether anything waits for it, or any message of its own waits.
    pub(super) fn is_involved(&self) -> bool {
        self.awaited > 0 || self.is_probed || self.held > 0 || self.offers > 0
    }

    pub(super) fn is_asking_for_credit(&self) -> bool {
        self.connection.as_ref().is_some_and(|connection| connection.credits().0.is_asking())
    }

    pub(super) fn session(&self, now: Duration) -> Session {
        let credits = self.connection.as_deref().map(Connection::credits);
        let silence = self.liveness.unanswered_since().map(|since| now.saturating_sub(since));
        Session {
            peer: self.party(),
            state: match self.phase() {
                _ if self.failure.is_some() => SessionState::Failing,
                Some(Phase::Ready) => SessionState::Connected,
                Some(Phase::Draining | Phase::Ending) => SessionState::Disconnecting,
                None if self.demand == Demand::None => SessionState::Idle,
                _ => SessionState::Connecting,
            },
            silent_seconds: silence.map(|silence| silence.as_secs_f64()),
            awaited_by: self.awaited,
            is_probed: self.is_probed,
            send_credit: credits.map_or(0, |(tx, _)| tx.credit()),
            granted_credit: credits.map_or(0, |(_, rx)| rx.granted()),
            held_bytes: self.held,
            is_denied_credit: credits.is_some_and(|(tx, _)| tx.was_denied()),
            denies_credit: credits.is_some_and(|(_, rx)| rx.is_denied()),
        }
    }

    // What refers to it.

    #[inline]
    pub(super) fn awaited(&mut self) -> &mut usize {
        &mut self.awaited
    }

    #[inline]
    pub(super) fn held(&mut self) -> &mut usize {
        &mut self.held
    }

    pub(super) fn offers(&mut self) -> &mut u32 {
        &mut self.offers
    }

    #[inline]
    pub(super) fn note_probe(&mut self) {
        (self.is_probed, self.is_named) = (true, true);
    }

    pub(super) fn number(&self) -> u8 {
        self.number
    }

    /// It can take one only while no connection has told the peer that there is none.
    pub(super) fn take_number(&mut self, numbers: &mut Vec<u8>) -> u8 {
        if self.number == 0 && self.connection.is_none() {
            self.number = numbers.pop().unwrap_or(0);
        }
        self.number
    }

    /// Gives up its number, if it has one and no use for it.
    pub(super) fn spare_number(&mut self) -> Option<u8> {
        let is_spare = self.number != 0 && self.connection.is_none() && self.awaited == 0;
        is_spare.then(|| std::mem::take(&mut self.number))
    }

    // Getting a connection.

    /// The application names it. Unless it `may_connect` at no cost to others, probes will do.
    pub(super) fn name(&mut self, may_connect: bool, local: &mut Local) {
        self.is_named = true;
        if may_connect {
            self.want_connection(true, local);
        } else if self.connection.is_none() && self.liveness.due().is_none() {
            self.liveness.expect_answer(local.now);
        }
    }

    pub(super) fn want_connection(&mut self, can_call: bool, local: &mut Local) {
        if self.connection.is_some() || self.demand != Demand::None {
            return;
        }
        if self.has_predecessor || (can_call && !self.liveness.is_in_doubt()) {
            self.demand = Demand::Queued;
        } else {
            self.demand = Demand::Probing;
            self.say(Stage::Probe, local);
            self.liveness.expect_answer(local.now);
        }
    }

    /// Has it connect, so that the peer hears of it.
    pub(super) fn introduce(&mut self, can_call: bool, local: &mut Local) {
        if !self.is_established() {
            self.must_connect = true;
            self.want_connection(can_call, local);
        }
    }

    pub(super) fn on_predecessor_ended(&mut self, local: &mut Local) {
        if std::mem::take(&mut self.has_predecessor) {
            self.liveness.expect_answer(local.now);
        }
    }

    pub(super) fn open(&mut self, is_answer: bool, numbers: &mut Vec<u8>, local: &mut Local) {
        self.take_number(numbers);
        let (rx, credit) = RxCredits::open(&mut local.budget, self.held);
        let (credit, max_offers) = (credit.into(), local.config.max_offers.into());
        let rank = local.config.rank.map_or(0, |rank| rank.wrapping_add(1)).into();
        let terms = Terms { number: self.number, credit, max_offers, rank, ..Terms::default() };
        let connection = Connection::new(local.epochs.u64(1..), terms, rx, is_answer);
        (self.connection, self.demand) = (Some(Box::new(connection)), Demand::None);
        self.liveness = Liveness::default();
        local.actions.push_back(Action::Create(self.id()));
    }

    /// Firmware has made the queue pairs that `terms` tells of, or else has connected them.
    pub(super) fn on_firmware_done(&mut self, terms: Option<Terms>, local: &mut Local) {
        let Some(connection) = self.connection() else { return };
        match terms {
            Some(terms) => connection.on_created(terms, local.now),
            None => connection.on_connected(local.now),
        }
        self.liveness.expect_answer(local.now);
        self.advance_handshake(local);
        self.say_hello(local);
    }

    /// Firmware would not make or connect our queue pairs. A peer that waits for them is told.
    pub(super) fn give_up(&mut self, local: &mut Local) {
        self.leave(Stage::Refused, PeerFailure::Unconnectable, local);
    }

    /// Says whether the phase has changed.
    fn advance_handshake(&mut self, local: &mut Local) -> bool {
        let Some(connection) = self.connection.as_deref_mut() else { return false };
        let Some(phase) = connection.advance() else { return false };
        let id = self.peer.association;
        self.liveness.on_heard();
        if phase == Phase::Connecting {
            let (remote, psn) = (*connection.remote(), connection.local().psn.get());
            local.actions.push_back(Action::Connect { id, address: self.address, remote, psn });
        } else if phase == Phase::Ready {
            self.remote_epoch = connection.remote_epochs().association.get();
            self.rank = connection.remote().rank.get().checked_sub(1);
            (self.withdrawals, self.must_connect) = (0, false);
            self.announce(local);
            local.actions.push_back(Action::Resume(id));
        }
        true
    }

    fn announce(&mut self, local: &mut Local) {
        if self.is_established()
            && !self.is_removed()
            && !std::mem::replace(&mut self.has_arrived, true)
        {
            local.actions.push_back(Action::Announce(self.peer.peer));
        }
    }

    /// A message has come while the connection is not ready.
    pub(super) fn on_early_message(&mut self, local: &mut Local) {
        // The peer had used it after all, so what it withdrew was an association that had failed.
        if self
            .connection()
            .is_some_and(|it| it.phase() == Phase::Ending && it.drain().why().is_none())
        {
            self.fail(PeerFailure::Lost, local);
        }
        self.connection().into_iter().for_each(Connection::hear_message);
        self.advance_handshake(local);
    }

    // Datagrams.

    fn say(&self, stage: Stage, local: &mut Local) {
        let connection = self.connection.as_deref();
        let heard = connection.map(Connection::remote_epochs).unwrap_or_default();
        // Until it is established, the peer may drop its association and call with another.
        let association = match stage.is_answer() && !self.is_established() {
            true => heard.association,
            false => self.remote_epoch.into(),
        };
        let hello = Hello {
            from: local.address.to_bytes(),
            to: self.address.nonce(),
            from_context: local.config.context,
            to_context: self.peer.peer.context() as u8,
            tag_bits: local.config.max_tag.count_ones() as u8,
            stage,
            from_epochs: Epochs {
                association: self.epoch.into(),
                connection: connection.map_or(0, Connection::epoch).into(),
            },
            to_epochs: Epochs { association, ..heard },
            terms: connection.map(Connection::local).unwrap_or_default(),
        };
        local.actions.push_back(Action::SendHello { to: self.address, hello });
    }

    /// States what we believe, so that the peer can go on from there or deny it.
    fn say_hello(&self, local: &mut Local) {
        let stage = self.connection.as_deref().map_or(Some(Stage::Probe), Connection::stage);
        stage.into_iter().for_each(|stage| self.say(stage, local));
    }

    /// The denial that a question needs, if it names something of ours that is no more.
    pub(super) fn denial(&self, named: Epochs) -> Option<Stage> {
        let open = self.connection.as_deref().filter(|it| it.phase() != Phase::Ending);
        if ![0, self.epoch].contains(&named.association.get()) {
            Some(Stage::Gone)
        } else if ![0, open.map_or(0, Connection::epoch)].contains(&named.connection.get()) {
            Some(Stage::Withdrawn)
        } else {
            None
        }
    }

    fn is_from_partner(&self, hello: &Hello) -> bool {
        [0, hello.from_epochs.association.get()].contains(&self.remote_epoch)
    }

    /// Whether this is a call that needs new queue pairs.
    pub(super) fn is_called(&self, hello: &Hello) -> bool {
        hello.stage == Stage::Calling && self.connection.is_none() && self.is_from_partner(hello)
    }

    /// Says whether it is in hand. If not, the peer is to hear that we are alive, and try again.
    ///
    /// A question that disagrees with us may be late or forged, so it changes nothing. We state
    /// our side instead, and the peer's denial of that is proof.
    pub(super) fn on_question(&mut self, hello: &Hello, local: &mut Local) -> bool {
        if !self.is_from_partner(hello) {
            self.say_hello(local);
            return false;
        }
        // A question does not show that the peer hears us, so it puts off no deadline.
        if hello.stage == Stage::Probe {
            return false;
        }
        let open = self.connection().filter(|it| it.phase() != Phase::Ending);
        if open.is_some_and(|connection| connection.hear(hello)) {
            if self.advance_handshake(local) || hello.stage != Stage::Ready {
                self.say_hello(local);
            }
            return true;
        }
        if self.connection.is_some() {
            self.say_hello(local);
        }
        // We call back as soon as we can, which is sooner than the peer would try again.
        if self.is_established() && self.standing() != Standing::InUse {
            self.demand = Demand::Queued;
        }
        false
    }

    pub(super) fn on_answer(&mut self, hello: &Hello, local: &mut Local) {
        let (ours, theirs) = (hello.to_epochs, hello.from_epochs);
        let is_about_connection = self.connection.as_deref().is_some_and(|it| {
            ours.connection == it.epoch() && theirs.connection == it.remote_epochs().connection
        });
        let cause = match hello.stage {
            _ if ours.association != self.epoch => return,
            Stage::Alive => return self.on_heard(local),
            Stage::Held => return self.liveness.on_held(),
            Stage::Withdrawn if is_about_connection => return self.on_withdrawn(local),
            Stage::Gone if theirs.association == self.remote_epoch => {
                return self.on_error(PeerFailure::Disconnected, local);
            }
            Stage::Disconnected if self.is_from_partner(hello) => PeerFailure::Disconnected,
            Stage::Refused if self.is_from_partner(hello) => PeerFailure::Refused,
            Stage::Closed => PeerFailure::Closed,
            Stage::Stale => PeerFailure::Stale,
            Stage::NoSuchContext => PeerFailure::NoSuchContext,
            Stage::TagWidth => PeerFailure::TagWidth,
            _ => return,
        };
        self.fail(cause, local);
    }

    fn on_heard(&mut self, local: &mut Local) {
        self.liveness.on_heard();
        if self.connection.is_none() {
            self.liveness.rest(local.now, local.config.connect_timeout, self.id().index());
        }
        if self.demand == Demand::Probing {
            self.demand = Demand::Queued;
        }
    }

    fn on_withdrawn(&mut self, local: &mut Local) {
        self.liveness.on_heard();
        match self.phase() {
            Some(Phase::Ready | Phase::Draining) => self.on_error(PeerFailure::Lost, local),
            _ => self.end_connection(local),
        }
    }

    /// Its handshake `is_contended` if another association could use its place.
    pub(super) fn on_timer(&mut self, is_contended: bool, local: &mut Local) {
        let (id, now) = (self.id(), local.now);
        match self.phase() {
            Some(Phase::Creating | Phase::Connecting | Phase::Ending) => self.liveness.pause(),
            Some(phase @ (Phase::Ready | Phase::Draining)) => {
                let is_awaited = std::mem::take(&mut self.is_probed) || self.awaited > 0;
                if self.liveness.keep_alive(now, is_awaited || phase == Phase::Draining) {
                    local.actions.push_back(Action::Keepalive(id));
                }
                // The last acknowledgement may have gone down with the peer's queue pairs.
                if self.connection().is_some_and(|it| it.drain().is_agreed()) {
                    self.say_hello(local);
                }
            }
            _ => {
                let since = self.connection.as_deref().map(Connection::since);
                match self.liveness.ask(now, local.config.connect_timeout, since) {
                    Err(cause) => _ = self.fail(cause, local),
                    Ok(())
                        if is_contended && since.is_some_and(|it| now >= it + self.patience()) =>
                    {
                        self.withdrawals = (self.withdrawals + 1).min(5);
                        self.end_connection(local);
                    }
                    Ok(()) => self.say_hello(local),
                }
            }
        }
    }

    fn patience(&self) -> Duration {
        let first =
            if self.standing() == Standing::Calling { CALL_PATIENCE } else { ANSWER_PATIENCE };
        first * (1 << self.withdrawals)
    }

    // Taking a connection down.

    pub(super) fn begin_drain(&mut self, why: Parting, local: &mut Local) {
        if matches!(self.phase(), Some(Phase::Ready | Phase::Draining)) {
            self.connection().into_iter().for_each(|connection| connection.begin_drain(why));
            self.refusal = self.refusal.or(cause_of(why));
            local.actions.push_back(Action::Resume(self.id()));
        }
    }

    pub(super) fn on_drain(
        &mut self,
        (why, step, count): (Parting, Step, u64),
        local: &mut Local,
    ) -> Result<(), Violation> {
        self.begin_drain(why, local);
        self.connection().map_or(Ok(()), |connection| connection.drain().on_step(step, count))
    }

    pub(super) fn advance_drain(&mut self, others: Unfinished, local: &mut Local) {
        let (id, business) = (self.id(), others.business || self.awaited > 0 || self.offers > 0);
        let Some(drain) = self.connection().map(Connection::drain) else { return };
        if let Some(step) = drain.advance(Unfinished { business, ..others }) {
            local.actions.push_back(Action::Send(id, step, WrContext::Drain));
        } else if drain.is_over() {
            self.end_connection(local);
        }
    }

    fn end_connection(&mut self, local: &mut Local) {
        if self.connection().is_some_and(Connection::end) {
            local.actions.push_back(Action::TearDown(self.id()));
        }
    }

    /// The connection has broken, which is a failure unless nothing was left on it.
    pub(super) fn on_error(&mut self, cause: PeerFailure, local: &mut Local) {
        let is_done = |it: &mut Connection| it.phase() == Phase::Ending || it.drain().is_agreed();
        match self.connection().is_some_and(is_done) {
            true => self.end_connection(local),
            false => _ = self.fail(cause, local),
        }
    }

    pub(super) fn on_destroyed(&mut self, local: &mut Local) -> Aftermath {
        let (mut is_drained, mut is_released) = (false, false);
        if let Some(mut connection) = self.connection.take() {
            local.budget.refund(connection.rx().granted());
            is_drained = connection.drain().is_agreed();
            is_released = connection.drain().is_released() && self.failure.is_none();
            self.failure = self.failure.or(connection.drain().why().and_then(cause_of));
        }
        if is_released {
            (self.epoch, self.remote_epoch) = (local.epochs.u64(1..), 0);
            (self.is_named, self.demand) = (false, Demand::None);
        }
        if self.must_connect {
            self.demand = Demand::Probing;
        }
        match self.liveness.is_in_doubt() {
            true => self.liveness.expect_answer(local.now),
            false => self.on_heard(local),
        }
        local.actions.push_back(Action::Resume(self.id()));
        let failure = self.failure.or((!self.matters()).then_some(PeerFailure::Disconnected));
        Aftermath { is_drained, is_released, failure }
    }

    // Ending the association.

    /// Has it torn down, and gives the cause that stands: the first.
    pub(super) fn fail(&mut self, cause: PeerFailure, local: &mut Local) -> PeerFailure {
        if self.failure.is_none() && self.connection().is_none_or(Connection::end) {
            local.actions.push_back(Action::TearDown(self.id()));
        }
        *self.failure.insert(*self.refusal.get_or_insert(cause))
    }

    /// The same, with a word to the peer. If that is lost, its next question finds out.
    fn leave(&mut self, word: Stage, cause: PeerFailure, local: &mut Local) {
        if self.failure.is_none() {
            self.say(word, local);
            self.fail(cause, local);
        }
    }

    /// Its operations have failed, though a receive that the NIC has yet to give up may not know.
    pub(super) fn end(&mut self, cause: PeerFailure) {
        (self.has_ended, self.awaited, self.failure) = (true, 0, Some(cause));
    }

    /// Has it end once nothing waits for it, and says whether that is news. A disconnect waits no
    /// longer than until `time`, and a release makes a connection for itself no sooner.
    pub(super) fn part(&mut self, how: Parting, time: Duration) -> bool {
        (self.is_named, self.must_connect) = (false, false);
        let before = self.parting;
        self.parting = before.filter(|&(earlier, _)| earlier >= how).or(Some((how, time)));
        before.is_none()
    }

    /// Whether it waits to be released.
    pub(super) fn is_removed(&self) -> bool {
        matches!(self.parting, Some((Parting::Release, _))) && !self.is_named
    }

    /// Takes back a disconnect unless it is too late, and says whether the association goes on.
    pub(super) fn resume(&mut self) -> bool {
        if self.refusal.is_none() {
            // A release in its place does no harm, and keeps it on the list of those that part.
            self.parting = self.parting.map(|(_, time)| (Parting::Release, time));
        }
        self.refusal.is_none()
    }

    /// Says whether it is still parting. A peer that `is_inserted` again is not released.
    pub(super) fn advance_parting(
        &mut self,
        (can_call, is_inserted): (bool, bool),
        local: &mut Local,
    ) -> bool {
        let Some((how, time)) = self.parting.filter(|_| self.failure.is_none()) else {
            return false;
        };
        let is_time = local.now >= time;
        match (how, self.phase()) {
            (Parting::Disconnect, _) if is_time => {
                self.leave(Stage::Disconnected, PeerFailure::Disconnected, local);
            }
            (Parting::Release, _) if self.is_named || is_inserted => {
                self.parting = None;
                self.announce(local);
            }
            _ if self.awaited > 0 => {}
            (_, Some(Phase::Ready)) => {
                self.begin_drain(how, local);
                self.parting.take_if(|_| how == Parting::Release);
            }
            (_, Some(Phase::Draining | Phase::Ending)) => {}
            (Parting::Close, _) => self.leave(Stage::Closed, PeerFailure::Closed, local),
            (Parting::Disconnect, _) => {
                self.leave(Stage::Disconnected, PeerFailure::Disconnected, local);
            }
            // The peer may count on a handshake that is under way.
            (_, Some(_)) => {}
            _ if !self.is_established() => _ = self.fail(PeerFailure::Disconnected, local),
            _ if is_time => self.want_connection(can_call, local),
            _ => {}
        }
        self.parting.is_some()
    }
}

fn cause_of(parting: Parting) -> Option<PeerFailure> {
    match parting {
        Parting::Evict | Parting::Release => None,
        Parting::Disconnect => Some(PeerFailure::Disconnected),
        Parting::Close => Some(PeerFailure::Closed),
    }
}
