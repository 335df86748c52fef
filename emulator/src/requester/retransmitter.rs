//! What a requester needs on a network: a window that shrinks on loss, and a timer.
//!
//! It is told what was sent and what was heard, and says when to go back and when to give up.

use std::time::Duration;

use tagwire_ring::counter::Psn;

use super::RNR_RETRY_FOR_EVER;
use crate::qp_context::QpAttributes;
use crate::way::SendWindow;

const FIRST_WINDOW: u32 = 16;
/// The least that a NAK leaves of the window.
const LEAST_THRESHOLD: u32 = 8;
/// What a timeout leaves. Many senders may share one receiver's buffer.
const LEAST_WINDOW: u32 = 2;
/// After a loss, the window grows by this many packets in each round trip.
const GROWTH: u32 = 2;
/// The bounds of the time after which an emulated NIC is asked again.
const SHORTEST_WAIT: Duration = Duration::from_micros(500);
const LONGEST_WAIT: Duration = Duration::from_millis(200);
const FIRST_ROUND_TRIP: Duration = Duration::from_millis(1);
/// A queue pair that has answered, and is then said not to exist, is gone. This is for a late refusal.
const GRACE: Duration = Duration::from_secs(1);

/// What is to follow a sign of loss.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Retry {
    No,
    /// Send again from the oldest packet that is not acknowledged.
    GoBack,
    GiveUp,
}

#[derive(Debug)]
pub(crate) struct Retransmitter {
    /// The first sequence number that is neither acknowledged nor answered.
    unacked: Psn,
    /// The first that the peer is not known to have taken. A lost response, or going back for
    /// nothing, leaves `unacked` behind it.
    accepted: Psn,
    /// The first that has never been sent.
    unsent: Psn,
    window: u32,
    /// Up to here the window doubles in each round trip.
    threshold: u32,
    /// The packets that count towards its next step beyond that.
    credit: u32,
    /// The latest answer that came ahead of a missing response.
    ahead: Option<Psn>,
    /// The end of the packets whose round trip is being timed, and when they left.
    timed: Option<(Psn, Duration)>,
    round_trip: Duration,
    /// How often the wait has been doubled.
    doublings: u32,
    /// The running timer's epoch and length.
    timer: Option<(u32, Duration)>,
    /// Whether anything was heard since that timer was set.
    has_heard: bool,
    /// The sum of the timeouts since anything was heard. Time in which this process was stopped
    /// is not in it.
    silence: Duration,
    /// How much of that an emulated peer is allowed. Any other gets RC's count of retries.
    patience: Option<Duration>,
    /// Whether the peer has since said that it has no such queue pair. Then it is not just slow.
    is_refused: bool,
    /// Whether any packet has ever got through.
    has_progressed: bool,
    retries: u8,
    rnr_retries: u8,
}

impl Retransmitter {
    pub(crate) fn new(psn: Psn, patience: Option<Duration>) -> Self {
        Self {
            unacked: psn,
            accepted: psn,
            unsent: psn,
            window: FIRST_WINDOW,
            threshold: u32::MAX,
            credit: 0,
            ahead: None,
            timed: None,
            round_trip: FIRST_ROUND_TRIP,
            doublings: 0,
            timer: None,
            has_heard: false,
            silence: Duration::ZERO,
            patience,
            is_refused: false,
            has_progressed: false,
            retries: 0,
            rnr_retries: 0,
        }
    }

    /// Keeps the window within what the network allows.
    pub(crate) fn limit(&mut self, max_window: u32) {
        self.window = self.window.min(max_window).max(LEAST_WINDOW);
    }

    /// The window of a requester whose next packet has `psn`.
    pub(crate) fn window(&self, psn: Psn) -> SendWindow {
        let used = psn.since(self.unacked);
        SendWindow {
            size: self.window,
            used,
            is_accepted: used < self.accepted.since(self.unacked),
        }
    }

    /// Whether the packet with `psn` has been sent, and is still to be acknowledged or answered.
    pub(crate) fn awaits(&self, psn: Psn) -> bool {
        psn.since(self.unacked) < self.unsent.since(self.unacked)
    }

    pub(crate) fn accepted(&self) -> Psn {
        self.accepted
    }

    /// Takes note that all packets before `end` have been sent.
    pub(crate) fn on_sent(&mut self, end: Psn, now: impl FnOnce() -> Duration) {
        if end.since(self.unacked) > self.unsent.since(self.unacked) {
            self.timed.get_or_insert_with(|| (self.unsent.plus(1), now()));
            self.unsent = end;
        }
    }

    /// Takes note that the peer has taken all packets before `end`, which were sent.
    pub(crate) fn on_accepted(&mut self, end: Psn) {
        if end.since(self.unacked) > self.accepted.since(self.unacked) {
            self.accepted = end;
        }
    }

    /// Takes note that nothing before `unacked` need ever be sent again.
    pub(crate) fn on_progress(&mut self, unacked: Psn, now: impl FnOnce() -> Duration) {
        let count = unacked.since(self.unacked);
        if count == 0 {
            return;
        }
        self.on_accepted(unacked);
        if self.doublings > 0 {
            (self.doublings, self.timer) = (self.doublings - 1, None);
        }
        if let Some((_, start)) = self.timed.take_if(|(end, _)| end.since(self.unacked) <= count) {
            let sample = now().saturating_sub(start).min(LONGEST_WAIT);
            (self.round_trip, self.doublings) = ((3 * self.round_trip + sample) / 4, 0);
        }
        self.credit +=
            if self.window < self.threshold { count * self.window } else { count * GROWTH };
        (self.window, self.credit) =
            (self.window + self.credit / self.window, self.credit % self.window);
        self.window = self.window.min(u16::MAX.into());
        (self.unacked, self.ahead, self.retries, self.rnr_retries) = (unacked, None, 0, 0);
        self.has_progressed = true;
        self.hear();
    }

    fn hear(&mut self) {
        (self.has_heard, self.silence, self.is_refused) = (true, Duration::ZERO, false);
    }

    /// The peer has no such queue pair. If it may yet connect one, it gets the time that a card would.
    pub(crate) fn on_unknown_qp(&mut self) {
        if !std::mem::replace(&mut self.is_refused, true) {
            self.silence = Duration::ZERO;
        }
    }

    /// The peer has missed a packet.
    pub(crate) fn on_nak(&mut self, attributes: &QpAttributes) -> Retry {
        self.hear();
        self.threshold = (self.window / 2).max(LEAST_THRESHOLD);
        self.window = self.window.min(self.threshold);
        self.retry(attributes)
    }

    /// An answer to `psn` has come, but not a response that was due before it. All answers on their
    /// way will show the same gap, so only the first counts, and one that begins a new series.
    pub(crate) fn on_gap(&mut self, attributes: &QpAttributes, psn: Psn) -> Retry {
        match self.ahead.replace(psn) {
            Some(last) if last.since(self.unacked) <= psn.since(self.unacked) => Retry::No,
            _ => self.on_nak(attributes),
        }
    }

    /// The peer has no buffer. Says whether it may be tried again.
    pub(crate) fn on_rnr(&mut self, attributes: &QpAttributes) -> bool {
        self.hear();
        (self.window, self.timed) = (LEAST_WINDOW, None);
        self.rnr_retries = self.rnr_retries.saturating_add(1);
        attributes.rnr_retries == RNR_RETRY_FOR_EVER || self.rnr_retries <= attributes.rnr_retries
    }

    fn retry(&mut self, attributes: &QpAttributes) -> Retry {
        (self.timed, self.retries) = (None, self.retries.saturating_add(1));
        let is_spent = match self.patience {
            Some(patience) => {
                let span = attributes.retry_span();
                self.silence
                    >= match self.is_refused {
                        true if self.has_progressed => patience.min(span).min(GRACE),
                        true if attributes.log_ack_timeout > 0 => patience.min(span),
                        _ => patience,
                    }
            }
            None => self.retries > attributes.retries,
        };
        if is_spent { Retry::GiveUp } else { Retry::GoBack }
    }

    /// Has `set` start a timer and give its epoch, if packets are waited for and none runs.
    pub(crate) fn arm(&mut self, attributes: &QpAttributes, set: impl FnOnce(Duration) -> u32) {
        if self.timer.is_some() || self.unsent == self.unacked {
            return;
        }
        let wait = match self.patience {
            None if attributes.log_ack_timeout == 0 => return,
            None => attributes.ack_timeout(),
            Some(_) => {
                ((3 * self.round_trip).max(SHORTEST_WAIT) * (1 << self.doublings)).min(LONGEST_WAIT)
            }
        };
        (self.timer, self.has_heard) = (Some((set(wait), wait)), false);
    }

    /// Acts on a timer that has run out, if it is this one's.
    pub(crate) fn on_timer(&mut self, attributes: &QpAttributes, epoch: u32) -> Retry {
        let Some((_, wait)) = self.timer.take_if(|timer| timer.0 == epoch) else {
            return Retry::No;
        };
        if self.has_heard || self.unsent == self.unacked {
            return Retry::No;
        }
        if self.window > LEAST_WINDOW {
            self.threshold = (self.window / 2).max(LEAST_THRESHOLD);
        }
        (self.window, self.ahead, self.silence) = (LEAST_WINDOW, None, self.silence + wait);
        self.doublings += u32::from(wait < LONGEST_WAIT && self.patience.is_some());
        self.retry(attributes)
    }

    /// Stops the timer, for a requester that has been told to wait.
    pub(crate) fn disarm(&mut self) {
        self.timer = None;
    }
}
