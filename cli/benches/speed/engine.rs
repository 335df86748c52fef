//! The matching engine by itself, with a queue that keeps its depth.

use std::convert::identity;
use std::fmt;

use tagwire_matching::{Arrival, Label, ListOp, Matcher, Offloader, Pattern};

/// In each, one entry is matched, and a new one takes its place.
pub const STEPS: usize = 50_000;

#[derive(Clone, Copy)]
pub struct Kind {
    /// Whether messages wait for receives, and not the other way round.
    unexpected: bool,
    /// Whether every second receive takes any source.
    wildcards: bool,
}

impl Kind {
    pub const ALL: [Self; 4] = [
        Self { unexpected: false, wildcards: false },
        Self { unexpected: false, wildcards: true },
        Self { unexpected: true, wildcards: false },
        Self { unexpected: true, wildcards: true },
    ];
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let queue = if self.unexpected { "waiting messages" } else { "posted receives" };
        write!(f, "{queue}, {}", if self.wildcards { "half any-source" } else { "exact" })
    }
}

struct NoList;

impl Offloader for NoList {
    type Entry = ();

    fn prepare(&mut self, _: u32, _: &Pattern, _: u16) -> Option<()> {
        None
    }

    fn submit(&mut self, _: ListOp<()>, _: u16) {}
}

pub struct Queue {
    kind: Kind,
    /// A message's record is as large as an endpoint's.
    matcher: Matcher<[u64; 4]>,
    /// The entries to match, drawn at random from the whole queue.
    picks: Vec<u32>,
}

impl Queue {
    pub fn new(kind: Kind, depth: u32) -> Self {
        let mut rng = fastrand::Rng::with_seed(1);
        let picks = (0..STEPS).map(|_| rng.u32(..depth)).collect();
        let mut queue = Self { kind, matcher: Matcher::new(0), picks };
        (0..depth).for_each(|number| assert!(!queue.offer(number, kind.unexpected)));
        // This builds whatever indexes the searches need.
        queue.turn_over();
        queue
    }

    /// Brings a message or a receive for the tag `number`, and says whether it found its partner.
    #[inline(always)]
    fn offer(&mut self, number: u32, is_message: bool) -> bool {
        let label = Label { tag: number.into(), source: 1 };
        if is_message {
            let arrival = self.matcher.arrive(label, [label.tag; 4], false, identity, &mut NoList);
            return matches!(arrival, Arrival::Matched(receive, _) if receive == number);
        }
        let any_source = self.kind.wildcards && number % 2 == 1;
        let pattern = Pattern::new(label.tag, 0, (!any_source).then_some(label.source));
        let taken = self.matcher.take(&pattern);
        if taken.is_none() {
            self.matcher.post(number, pattern, false, &mut NoList);
        }
        taken.is_some_and(|(_, message)| message[0] == label.tag)
    }

    pub fn turn_over(&mut self) {
        for step in 0..STEPS {
            let (number, unexpected) = (self.picks[step], self.kind.unexpected);
            assert!(self.offer(number, !unexpected) && !self.offer(number, unexpected));
        }
    }
}
