//! What the application has been doing lately, for a snapshot. It is sampled on the engine's ticks.

use crate::Selector;
use crate::engine::stamp::Stamp;

/// Seconds without a poll, or without a probe, after which the application has stopped making them.
const PAUSE: f64 = 1.0;

/// A count, and when it last changed.
struct Sampled(u64, Stamp);

impl Sampled {
    fn note(&mut self, count: u64, now: Stamp) {
        if count != self.0 {
            *self = Self(count, now);
        }
    }
}

/// Probes that have found nothing, one after the other.
struct Probing {
    latest: Selector,
    began: Stamp,
    seen: Stamp,
}

pub(super) struct Activity {
    traffic: Sampled,
    polls: Sampled,
    /// The last probe since the last sample, if it found nothing.
    missed: Option<Selector>,
    probing: Option<Probing>,
}

impl Activity {
    pub(super) fn new(now: Stamp) -> Self {
        Self { traffic: Sampled(0, now), polls: Sampled(0, now), missed: None, probing: None }
    }

    #[inline]
    pub(super) fn note_miss(&mut self, selector: Selector) {
        self.missed = Some(selector);
    }

    /// Takes the counts of messages and of polls so far.
    pub(super) fn sample(&mut self, traffic: u64, polls: u64, now: Stamp) {
        self.traffic.note(traffic, now);
        self.polls.note(polls, now);
        self.probing.take_if(|it| it.seen.age(now) > PAUSE);
        if let Some(latest) = self.missed.take() {
            let began = self.probing.as_ref().map_or(now, |it| it.began);
            self.probing = Some(Probing { latest, began, seen: now });
        }
    }

    pub(super) fn quiet_seconds(&self, now: Stamp) -> f64 {
        self.traffic.1.age(now)
    }

    pub(super) fn is_polling(&self, now: Stamp) -> bool {
        self.polls.1.age(now) <= PAUSE
    }

    /// What a loop of probes looks for, and for how many seconds nothing else has happened.
    pub(super) fn probing(&self, now: Stamp) -> Option<(Selector, f64)> {
        let probing = self.probing.as_ref().filter(|it| it.began.age(it.seen) >= PAUSE / 2.0)?;
        Some((probing.latest, probing.began.age(now).min(self.quiet_seconds(now))))
    }
}
