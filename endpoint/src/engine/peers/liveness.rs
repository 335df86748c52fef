//! When to ask a peer whether it is there, and when its silence is a failure.
//!
//! A connected peer's NIC answers for it, so it is waited for without limit. Any other can answer
//! only through its software, and has the connect timeout for that.

use std::time::Duration;

use crate::PeerFailure;

const FIRST_REPEAT: Duration = Duration::from_millis(50);
const SLOWEST_REPEAT: Duration = Duration::from_secs(1);
/// However long we did not look, a peer is asked this often before it has failed.
const LEAST_QUESTIONS: u8 = 4;
/// A card gives no notice of a death, so a peer that we wait for gets a keepalive this often.
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(1);
/// Any other gets one after so many of those intervals.
const IDLE_INTERVALS: u8 = 5;
const LONGEST_PROBE_INTERVAL: Duration = Duration::from_secs(30);

#[derive(Default)]
pub(super) struct Liveness {
    due: Option<Duration>,
    unanswered_since: Option<Duration>,
    /// Questions since then, or intervals since the last keepalive.
    count: u8,
    /// Whether the peer has said that it will not connect.
    is_held: bool,
}

impl Liveness {
    pub(super) fn due(&self) -> Option<Duration> {
        self.due
    }

    pub(super) fn is_in_doubt(&self) -> bool {
        self.unanswered_since.is_some()
    }

    pub(super) fn unanswered_since(&self) -> Option<Duration> {
        self.unanswered_since
    }

    /// For a time when there is nothing to ask, such as while our own firmware is at work.
    pub(super) fn pause(&mut self) {
        self.due = None;
    }

    /// A question has just been sent.
    pub(super) fn expect_answer(&mut self, now: Duration) {
        self.due = Some(now + FIRST_REPEAT);
    }

    pub(super) fn on_heard(&mut self) {
        *self = Self { due: self.due, ..Self::default() };
    }

    pub(super) fn on_held(&mut self) {
        self.is_held = true;
    }

    /// A peer with no connection is asked seldom, and each `number` at another time.
    pub(super) fn rest(&mut self, now: Duration, timeout: Option<Duration>, number: usize) {
        let longest = timeout.map_or(Duration::MAX, |timeout| timeout / 2);
        let half = longest.clamp(2 * FIRST_REPEAT, LONGEST_PROBE_INTERVAL) / 2;
        self.due = Some(now + half + half * (number * 157 % 256) as u32 / 256);
    }

    /// Plans the question after the one that is now to be sent, unless the peer has failed. They
    /// get slower, counted from `since` or else from the first.
    pub(super) fn ask(
        &mut self,
        now: Duration,
        timeout: Option<Duration>,
        since: Option<Duration>,
    ) -> Result<(), PeerFailure> {
        let first = *self.unanswered_since.get_or_insert(now);
        if self.count >= LEAST_QUESTIONS && timeout.is_some_and(|timeout| now - first >= timeout) {
            return Err(if self.is_held { PeerFailure::Refused } else { PeerFailure::NoAnswer });
        }
        self.count = self.count.saturating_add(1);
        let waited = now.saturating_sub(since.unwrap_or(first));
        self.due = Some(now + (waited / 4).clamp(FIRST_REPEAT, SLOWEST_REPEAT));
        Ok(())
    }

    /// Says whether a connected peer is to get a keepalive now.
    pub(super) fn keep_alive(&mut self, now: Duration, is_awaited: bool) -> bool {
        self.due = Some(now + KEEPALIVE_INTERVAL);
        self.count = if is_awaited { 0 } else { (self.count + 1) % IDLE_INTERVALS };
        self.count == 0
    }
}
