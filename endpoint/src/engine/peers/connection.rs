//! One connection's life, from the handshake to the disconnect, and its credit.
//!
//! Each side repeats its Hello until it knows that both are connected, and answers any Hello from
//! a peer that does not know that yet. So it makes no difference who starts, whether both do, or
//! which datagrams are lost.

use std::collections::VecDeque;
use std::time::Duration;

use zerocopy::FromZeros;

use super::{Action, Identity, PeerRef};
use crate::engine::credit::{Budget, Grant, RxCredits, TxCredits};
use crate::engine::handles::WrContext;
use crate::engine::protocol::{Control, Hello, Stage, Terms};
use crate::{Address, PeerFailure};

const FIRST_REPEAT: Duration = Duration::from_millis(50);
const SLOWEST_REPEAT: Duration = Duration::from_secs(1);
/// A card gives no notice of a death, so a peer that we wait for gets a keepalive this often.
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(1);

type Actions = VecDeque<Action>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    Ready,
    /// Firmware is making our queue pairs.
    Creating,
    /// We have not heard from the peer.
    Calling,
    /// Firmware is connecting our queue pairs.
    Connecting,
    /// Ours are connected, but the peer's may not be.
    Connected,
    /// One side has said that it disconnects. No new message starts.
    Disconnecting,
    /// Its queue pairs are being destroyed.
    Failed,
}

/// A side that closes keeps its queue pairs until the other answers with a Disconnect of its own.
/// That one does so once it has the FINs that it is owed, so that no send that arrived fails.
#[derive(Default)]
struct Disconnect {
    /// FINs that we or our NIC have sent, and that we have received.
    fins_sent: u64,
    fins_received: u64,
    /// The FINs that the peer's Disconnect says are coming.
    fins_promised: Option<u64>,
    sent: bool,
    acknowledged: bool,
}

pub(super) struct Connection {
    peer: PeerRef,
    address: Address,
    phase: Phase,
    failure: Option<PeerFailure>,
    local: Terms,
    /// All zeros until the peer has been `heard`.
    remote: Terms,
    heard: bool,
    peer_is_connected: bool,
    waiting_since: Duration,
    /// When to repeat the Hello, or to send a keepalive.
    next_timer: Duration,
    tx: TxCredits,
    rx: RxCredits,
    disconnect: Disconnect,
}

impl Connection {
    pub(super) fn new(peer: PeerRef, address: Address, local: Terms, budget: &mut Budget) -> Self {
        let (rx, credit) = RxCredits::open(budget);
        Self {
            peer,
            address,
            phase: Phase::Creating,
            failure: None,
            local: Terms { credit: credit.into(), ..local },
            remote: Terms::new_zeroed(),
            heard: false,
            peer_is_connected: false,
            waiting_since: Duration::ZERO,
            next_timer: Duration::ZERO,
            tx: TxCredits::default(),
            rx,
            disconnect: Disconnect::default(),
        }
    }

    #[inline]
    pub(super) fn peer(&self) -> PeerRef {
        self.peer
    }

    /// What the peer puts on top of its tags.
    pub(super) fn number_given(&self) -> u8 {
        self.local.number
    }

    /// What we put on top of ours, if new messages may start.
    #[inline]
    pub(super) fn number_if_ready(&self) -> Option<u8> {
        self.is_ready().then_some(self.remote.number)
    }

    #[inline]
    pub(super) fn is_ready(&self) -> bool {
        self.phase == Phase::Ready
    }

    /// Whether work requests may be posted.
    pub(super) fn is_up(&self) -> bool {
        matches!(self.phase, Phase::Ready | Phase::Disconnecting)
    }

    /// Why it takes no new sends, if so.
    #[inline]
    pub(super) fn refusal(&self) -> Option<PeerFailure> {
        if self.is_ready() {
            return None;
        }
        std::hint::cold_path();
        match self.phase {
            Phase::Disconnecting => Some(PeerFailure::Closed),
            Phase::Failed => self.failure,
            _ => None,
        }
    }

    pub(super) fn failure(&self) -> Option<PeerFailure> {
        self.failure
    }

    pub(super) fn peer_is_closing(&self) -> bool {
        self.disconnect.fins_promised.is_some()
    }

    #[inline]
    pub(super) fn tx(&mut self) -> &mut TxCredits {
        &mut self.tx
    }

    #[inline]
    pub(super) fn rx(&mut self) -> &mut RxCredits {
        &mut self.rx
    }

    /// Has it torn down, and gives the cause that stands: the first.
    pub(super) fn fail(&mut self, cause: PeerFailure, actions: &mut Actions) -> PeerFailure {
        let cause = if self.peer_is_closing() { PeerFailure::Closed } else { cause };
        if std::mem::replace(&mut self.phase, Phase::Failed) != Phase::Failed {
            actions.push_back(Action::TearDown(self.peer.connection));
        }
        *self.failure.get_or_insert(cause)
    }

    /// Firmware would not make or connect our queue pairs. A peer that waits for them is told.
    pub(super) fn give_up(&mut self, own: &Identity, actions: &mut Actions) {
        if self.heard && self.failure.is_none() {
            self.send_hello(Stage::Refused, own, actions);
        }
        self.fail(PeerFailure::Unconnectable, actions);
    }

    pub(super) fn on_created(
        &mut self,
        qpns: [u32; 2],
        now: Duration,
        own: &Identity,
        actions: &mut Actions,
    ) {
        [self.local.sending_qpn, self.local.receiving_qpn] = qpns.map(Into::into);
        if self.phase == Phase::Creating {
            self.await_peer(Phase::Calling, now);
            self.connect_if_heard(actions);
            self.say_hello(own, actions);
        }
    }

    /// The deadline is the peer's, so it starts only when our firmware is done.
    fn await_peer(&mut self, phase: Phase, now: Duration) {
        (self.phase, self.waiting_since, self.next_timer) = (phase, now, now + FIRST_REPEAT);
    }

    fn connect_if_heard(&mut self, actions: &mut Actions) {
        if self.phase == Phase::Calling && self.heard {
            self.phase = Phase::Connecting;
            let (connection, address) = (self.peer.connection, self.address);
            let (remote, psn) = (self.remote, self.local.psn.get());
            actions.push_back(Action::Connect { connection, address, remote, psn });
        }
    }

    pub(super) fn on_connected(&mut self, now: Duration, own: &Identity, actions: &mut Actions) {
        if self.phase == Phase::Connecting {
            let amount = self.remote.credit.get();
            self.tx.add(Grant { amount, exhausted: amount == 0 });
            self.await_peer(Phase::Connected, now);
            if self.peer_is_connected {
                self.confirm(actions);
            }
            self.say_hello(own, actions);
        }
    }

    pub(super) fn on_hello(&mut self, hello: &Hello, own: &Identity, actions: &mut Actions) {
        if !std::mem::replace(&mut self.heard, true) {
            self.remote = hello.terms;
            self.connect_if_heard(actions);
        }
        if hello.stage != Stage::Calling {
            self.confirm(actions);
        }
        if hello.stage != Stage::Ready {
            self.say_hello(own, actions);
        }
    }

    /// Takes note that the peer is connected too, as its Hello or any message from it shows.
    pub(super) fn confirm(&mut self, actions: &mut Actions) {
        self.peer_is_connected = true;
        if self.phase == Phase::Connected {
            self.phase = Phase::Ready;
            actions.push_back(Action::Resume(self.peer.connection));
            self.advance_disconnect(actions);
        }
    }

    /// While firmware is at work there is nothing to say yet.
    fn say_hello(&self, own: &Identity, actions: &mut Actions) {
        match self.phase {
            Phase::Calling => self.send_hello(Stage::Calling, own, actions),
            Phase::Connected => self.send_hello(Stage::Connected, own, actions),
            Phase::Ready | Phase::Disconnecting => self.send_hello(Stage::Ready, own, actions),
            Phase::Creating | Phase::Connecting | Phase::Failed => {}
        }
    }

    fn send_hello(&self, stage: Stage, own: &Identity, actions: &mut Actions) {
        let hello = Hello {
            from: own.address.to_bytes(),
            to: self.address.nonce(),
            from_context: own.context,
            to_context: self.peer.peer.context() as u8,
            tag_bits: own.tag_bits,
            stage,
            terms: self.local,
        };
        actions.push_back(Action::SendHello { to: self.address, hello });
    }

    /// Repeats an unanswered Hello, ever more slowly, if the caller `has_room` for one, and fails
    /// at the `deadline`. Says whether it used that room.
    pub(super) fn retry_handshake(
        &mut self,
        (now, deadline): (Duration, Option<Duration>),
        has_room: bool,
        own: &Identity,
        actions: &mut Actions,
    ) -> bool {
        if !matches!(self.phase, Phase::Calling | Phase::Connected) {
            return false;
        }
        let waited = now - self.waiting_since;
        if deadline.is_some_and(|deadline| waited >= deadline) {
            self.fail(PeerFailure::NoAnswer, actions);
        } else if has_room && now >= self.next_timer {
            self.next_timer = now + (waited / 4).clamp(FIRST_REPEAT, SLOWEST_REPEAT);
            self.say_hello(own, actions);
            return true;
        }
        false
    }

    /// Now and then asks whether the peer `is_awaited`, and if so has it sent a keepalive.
    pub(super) fn keep_alive(
        &mut self,
        now: Duration,
        is_awaited: impl FnOnce() -> bool,
        actions: &mut Actions,
    ) {
        if now >= self.next_timer {
            self.next_timer = now + KEEPALIVE_INTERVAL;
            if is_awaited() || self.phase == Phase::Disconnecting {
                actions.push_back(Action::Keepalive(self.peer.connection));
            }
        }
    }

    /// Our endpoint is closing, and waits for nothing from this peer.
    pub(super) fn close(&mut self, actions: &mut Actions) {
        match self.phase {
            Phase::Ready => self.send_disconnect(actions),
            Phase::Disconnecting => {}
            _ => _ = self.fail(PeerFailure::Closed, actions),
        }
    }

    fn send_disconnect(&mut self, actions: &mut Actions) {
        (self.phase, self.disconnect.sent) = (Phase::Disconnecting, true);
        let control = Control::Disconnect { fins: self.disconnect.fins_sent };
        actions.push_back(Action::Send(self.peer.connection, control, WrContext::Disconnect));
    }

    pub(super) fn on_fin_sent(&mut self) {
        self.disconnect.fins_sent += 1;
    }

    pub(super) fn on_fin_received(&mut self, actions: &mut Actions) {
        self.disconnect.fins_received += 1;
        self.advance_disconnect(actions);
    }

    pub(super) fn on_disconnect(&mut self, fins: u64, actions: &mut Actions) {
        self.disconnect.fins_promised = Some(fins);
        self.advance_disconnect(actions);
    }

    /// The peer's NIC has our Disconnect.
    pub(super) fn on_disconnect_acknowledged(&mut self, actions: &mut Actions) {
        self.disconnect.acknowledged = true;
        self.advance_disconnect(actions);
    }

    fn advance_disconnect(&mut self, actions: &mut Actions) {
        let Some(promised) = self.disconnect.fins_promised.filter(|_| self.is_up()) else { return };
        self.phase = Phase::Disconnecting;
        if self.disconnect.fins_received < promised {
            return;
        }
        if !self.disconnect.sent {
            self.send_disconnect(actions);
        } else if self.disconnect.acknowledged {
            self.fail(PeerFailure::Closed, actions);
        }
    }
}
