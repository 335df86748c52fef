//! The matcher, beside a tag list that obeys it, against the linear model.

use std::collections::VecDeque;

use tagwire_matching::model::Linear;
use tagwire_matching::{Arrival, Cancel, Label, ListOp, Matcher, Offloader, Pattern};

use super::script::Script;

const MAX_OPERATIONS: u32 = 600;

/// A NIC's list, which takes each operation at once and answers when it is asked to.
#[derive(Default)]
struct List {
    entries: Vec<(u16, Pattern)>,
    /// Whether each removal found its entry. A sync has no such answer.
    answers: VecDeque<Option<bool>>,
}

impl Offloader for List {
    type Entry = (u16, Pattern);

    fn prepare(&mut self, receive: u32, pattern: &Pattern, slot: u16) -> Option<Self::Entry> {
        // Some buffers cannot be mapped.
        (receive % 11 != 10).then_some((slot, *pattern))
    }

    fn submit(&mut self, op: ListOp<Self::Entry>, _: u16) {
        match op {
            ListOp::Append { entry, .. } => {
                assert!(self.entries.iter().all(|other| other.0 != entry.0), "a slot is in use");
                self.entries.push(entry);
            }
            ListOp::Remove(slot) => {
                let found = self.entries.extract_if(.., |entry| entry.0 == slot).count();
                self.answers.push_back(Some(found > 0));
            }
            ListOp::Sync => self.answers.push_back(None),
        }
    }
}

struct Contest {
    matcher: Matcher<u32>,
    list: List,
    model: Linear,
    /// Receives that the list has been asked to give up.
    cancelled: VecDeque<u32>,
    /// Each number that a receive has had, and whether it still has it. They are reused, as an endpoint's are.
    numbers: Vec<bool>,
    next: u32,
    pairs: usize,
}

impl Contest {
    fn post(&mut self, pattern: Pattern, offload: bool) {
        let receive = self.numbers.iter().position(|used| !used).unwrap_or(self.numbers.len());
        self.numbers.resize(self.numbers.len().max(receive + 1), false);
        let waits = self.matcher.peek(&pattern).is_some();
        let taken = self.matcher.take(&pattern).map(|(_, message)| message);
        self.numbers[receive] = taken.is_none();
        assert_eq!(waits, taken.is_some());
        assert_eq!(
            taken,
            self.model.post(receive as u32, pattern),
            "a receive took the wrong message"
        );
        if taken.is_none() {
            self.matcher.post(receive as u32, pattern, offload, &mut self.list);
        }
        self.pairs += usize::from(taken.is_some());
    }

    /// A list that is `behind` on unexpected messages matches nothing.
    fn arrive(&mut self, label: Label, behind: bool) {
        let listed = self.list.entries.iter().position(|entry| !behind && entry.1.fits(label));
        let taken = if let Some(position) = listed {
            let (slot, _) = self.list.entries.remove(position);
            assert_eq!(self.matcher.consumed(slot).ok(), self.matcher.consumer(slot));
            Some(self.matcher.release(slot).expect("the slot was listed"))
        } else {
            match self.matcher.arrive(label, self.next, true, |id| id, &mut self.list) {
                Arrival::Matched(receive, _) => Some(receive),
                Arrival::Queued(_) => None,
            }
        };
        assert_eq!(taken, self.model.arrive(self.next, label), "a message took the wrong receive");
        taken.inspect(|&receive| self.numbers[receive as usize] = false);
        self.pairs += usize::from(taken.is_some());
    }

    fn probe(&mut self, pattern: Pattern) {
        let oldest = self.model.messages.iter().find(|(_, label)| pattern.fits(*label));
        let found = self.matcher.peek(&pattern).map(|(label, &id)| (id, label));
        assert_eq!(found, oldest.copied(), "a probe found the wrong message");
    }

    fn cancel(&mut self, receive: u32) {
        let posted = self.model.receives.extract_if(.., |posted| posted.0 == receive).count();
        let outcome = self.matcher.cancel(receive, &mut self.list);
        assert_eq!(outcome == Cancel::TooLate, posted == 0, "a cancel gave {outcome:?}");
        match outcome {
            Cancel::Done => self.numbers[receive as usize] = false,
            Cancel::Pending => self.cancelled.push_back(receive),
            Cancel::TooLate => {}
        }
    }

    fn answer(&mut self) {
        match self.list.answers.pop_front() {
            None => {}
            Some(None) => self.matcher.sync_done(),
            Some(Some(found)) => {
                if let Some(receive) = self.matcher.removal_done(found).expect("it was asked for") {
                    assert_eq!(self.cancelled.pop_front(), Some(receive));
                    self.numbers[receive as usize] = false;
                }
            }
        }
    }
}

/// Posts, arrivals, probes and cancels, singly and in runs. Gives the number of pairs made.
pub fn matching(input: &[u8]) -> usize {
    let mut script = Script(input);
    let matcher = Matcher::new(script.pick(&[4, 0, 1, 127]));
    let (list, model, cancelled, numbers) = Default::default();
    let mut contest = Contest { matcher, list, model, cancelled, numbers, next: 0, pairs: 0 };
    while !script.is_over() && contest.next < MAX_OPERATIONS {
        let (action, choice) = (script.below(8), script.flag());
        let (first, ignore, source) = (script.number(), script.number(), script.below(8) as u32);
        // Only long queues are indexed, and only so many masks.
        let (count, tag_step, mask_step) =
            script.pick(&[(1, 0, 0), (1, 0, 0), (1, 0, 0), (20, 0, 0), (40, 1, 0), (40, 1, 1)]);
        for step in 0..count {
            let tag = first.wrapping_add(step * tag_step);
            let (sender, named) = (source % 3, (source < 4).then_some(source % 3));
            let (label, pattern) = match source {
                3 | 7 => {
                    (Label { tag: 0, source: sender | Label::UNTAGGED }, Pattern::untagged(named))
                }
                _ => {
                    let ignore = ignore.wrapping_add(step * mask_step);
                    (Label { tag, source: sender }, Pattern::new(tag, ignore, named))
                }
            };
            match action {
                0 | 1 => contest.post(pattern, choice),
                2 | 3 => contest.arrive(label, choice),
                4 => contest.probe(pattern),
                5 => contest.cancel(tag as u32 % (contest.numbers.len() as u32 + 1)),
                _ => contest.answer(),
            }
            contest.matcher.settle(&mut contest.list);
            contest.next += 1;
        }
        let Contest { matcher, model, .. } = &contest;
        assert_eq!(
            (matcher.posted(), matcher.waiting()),
            (model.receives.len(), model.messages.len())
        );
    }
    while !contest.list.answers.is_empty() {
        contest.answer();
    }
    assert!(contest.cancelled.is_empty(), "a cancel was never answered");
    contest.pairs
}
