//! A slow walk over all links of one direction, for what nobody would tell the port of.

use std::ops::Range;
use std::time::Duration;

/// How long one pass takes.
const PERIOD: Duration = Duration::from_secs(1);
/// With more links than this, each new one hurries the walk. So the links that are no longer
/// needed stay in proportion to the others, however fast they come.
pub(super) const CROWD: usize = 256;
const STEPS_PER_NEW_LINK: usize = 4;

/// Where the walk stands, among the links' numbers.
#[derive(Debug, Default)]
pub(super) struct Sweep {
    /// One more than the highest number that a link has had.
    end: usize,
    next: usize,
    began: Duration,
    /// How far new links have put it ahead of its time.
    lead: usize,
}

impl Sweep {
    /// Takes note of a new link, with which there are `links`.
    pub(super) fn add(&mut self, number: usize, links: usize) {
        self.end = self.end.max(number + 1);
        self.lead += if links > CROWD { STEPS_PER_NEW_LINK } else { 0 };
    }

    /// The numbers whose turn has come.
    pub(super) fn advance(&mut self, now: Duration) -> Range<usize> {
        let share = now.saturating_sub(self.began).div_duration_f32(PERIOD).min(1.0);
        let reached = ((self.end as f32 * share) as usize + self.lead).clamp(self.next, self.end);
        let due = std::mem::replace(&mut self.next, reached)..reached;
        if reached == self.end {
            (self.next, self.began, self.lead) = (0, now, 0);
        }
        due
    }
}
