//! One connection: how far its handshake has come, and its credit.
//!
//! Each side repeats its Hello until it is ready, and answers any Hello from a peer that is not.
//! So it makes no difference who starts, whether both do, or which datagrams are lost. Nobody
//! sends a message before both have committed, so until then either can withdraw without a loss.

use std::time::Duration;

use super::drain::Drain;
use crate::engine::credit::{Grant, RxCredits, TxCredits};
use crate::engine::protocol::{Epochs, Hello, Parting, Stage, Terms};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Phase {
    Ready,
    /// Firmware is making our queue pairs.
    Creating,
    Calling,
    /// Firmware is connecting our queue pairs.
    Connecting,
    Connected,
    Committed,
    /// It is being taken down by agreement. No new message starts.
    Draining,
    /// Firmware is destroying our queue pairs.
    Ending,
}

pub(super) struct Connection {
    phase: Phase,
    /// When it began to wait for the peer.
    since: Duration,
    /// Whether the peer called first.
    is_answer: bool,
    epoch: u64,
    local: Terms,
    /// These three are as the peer has said them, once it has been heard.
    remote_stage: Option<Stage>,
    remote_epochs: Epochs,
    remote: Terms,
    tx: TxCredits,
    rx: RxCredits,
    drain: Drain,
    /// The credit on both sides at the last look for an idle connection, unless it has been used
    /// in some other way since.
    last_seen: Option<[usize; 2]>,
}

impl Connection {
    pub(super) fn new(epoch: u64, local: Terms, rx: RxCredits, is_answer: bool) -> Self {
        let (since, remote_stage, remote_epochs, remote, tx, drain, last_seen) = Default::default();
        Self {
            phase: Phase::Creating,
            since,
            is_answer,
            epoch,
            local,
            remote_stage,
            remote_epochs,
            remote,
            tx,
            rx,
            drain,
            last_seen,
        }
    }

    #[inline]
    pub(super) fn phase(&self) -> Phase {
        self.phase
    }

    pub(super) fn since(&self) -> Duration {
        self.since
    }

    pub(super) fn is_answer(&self) -> bool {
        self.is_answer
    }

    pub(super) fn epoch(&self) -> u64 {
        self.epoch
    }

    pub(super) fn local(&self) -> Terms {
        self.local
    }

    #[inline]
    pub(super) fn remote(&self) -> &Terms {
        &self.remote
    }

    pub(super) fn remote_epochs(&self) -> Epochs {
        self.remote_epochs
    }

    #[inline]
    pub(super) fn tx(&mut self) -> &mut TxCredits {
        &mut self.tx
    }

    #[inline]
    pub(super) fn rx(&mut self) -> &mut RxCredits {
        &mut self.rx
    }

    pub(super) fn credits(&self) -> (&TxCredits, &RxCredits) {
        (&self.tx, &self.rx)
    }

    pub(super) fn drain(&mut self) -> &mut Drain {
        &mut self.drain
    }

    /// What its Hello says. While firmware is at work there is nothing to say.
    pub(super) fn stage(&self) -> Option<Stage> {
        match self.phase {
            Phase::Calling => Some(Stage::Calling),
            Phase::Connected => Some(Stage::Connected),
            Phase::Committed => Some(Stage::Committed),
            Phase::Ready | Phase::Draining => Some(Stage::Ready),
            Phase::Creating | Phase::Connecting | Phase::Ending => None,
        }
    }

    /// `terms` has what the queue pairs are like.
    pub(super) fn on_created(&mut self, terms: Terms, now: Duration) {
        let Terms { number, credit, max_offers, rank, .. } = self.local;
        self.local = Terms { number, credit, max_offers, rank, ..terms };
        self.end_firmware_wait(Phase::Creating, Phase::Calling, now);
    }

    pub(super) fn on_connected(&mut self, now: Duration) {
        self.tx.add(Grant { amount: self.remote.credit.get(), answer: None });
        self.end_firmware_wait(Phase::Connecting, Phase::Connected, now);
    }

    fn end_firmware_wait(&mut self, expected: Phase, next: Phase, now: Duration) {
        if self.phase == expected {
            (self.phase, self.since) = (next, now);
        }
    }

    /// Says whether the Hello is about this connection. If not, one of the two is out of date.
    pub(super) fn hear(&mut self, hello: &Hello) -> bool {
        if self.remote_stage.is_none() {
            (self.remote, self.remote_epochs) = (hello.terms, hello.from_epochs);
        }
        let is_same = hello.from_epochs.connection == self.remote_epochs.connection;
        self.remote_stage = self.remote_stage.max(is_same.then_some(hello.stage));
        is_same
    }

    /// A message says as much as the last Hello would.
    pub(super) fn hear_message(&mut self) {
        self.remote_stage = self.remote_stage.map(|_| Stage::Ready);
    }

    /// Goes as far as what the peer has said allows, and gives the new phase if there is one.
    pub(super) fn advance(&mut self) -> Option<Phase> {
        self.phase = match (self.phase, self.remote_stage?) {
            (Phase::Calling, _) => Phase::Connecting,
            (Phase::Connected, Stage::Connected) => Phase::Committed,
            (Phase::Connected | Phase::Committed, Stage::Committed | Stage::Ready) => Phase::Ready,
            _ => return None,
        };
        Some(self.phase)
    }

    /// It must be ready or draining.
    pub(super) fn begin_drain(&mut self, why: Parting) {
        self.phase = Phase::Draining;
        self.drain.begin(why);
    }

    /// Says whether it was not ending already.
    pub(super) fn end(&mut self) -> bool {
        std::mem::replace(&mut self.phase, Phase::Ending) != Phase::Ending
    }

    /// Eager messages need no such note, as they show in the credit.
    pub(super) fn note_use(&mut self) {
        self.last_seen = None;
    }

    /// Whether it has carried nothing since the last call.
    pub(super) fn stayed_idle(&mut self) -> bool {
        let credit = [self.tx.credit(), self.rx.granted()];
        self.last_seen.replace(credit) == Some(credit)
    }
}
