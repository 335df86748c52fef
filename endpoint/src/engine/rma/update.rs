//! An atomic operation in progress: the requests that it needs, and what their results mean.

use std::collections::VecDeque;

use tagwire_ring::wqe::{Atomic as Request, Width};

use super::arithmetic::{compare_swap, in_one_step, looped, width_of};
use crate::{Atomic, AtomicOp};

/// A compare-and-swap for the number at `index`, which is right if it finds `guess`.
#[derive(Clone, Copy)]
struct Attempt {
    index: usize,
    guess: u64,
}

pub(super) struct Update {
    atomic: Atomic,
    is_loop: bool,
    /// The numbers that have had a request, and the requests that have had a result.
    begun: usize,
    results: usize,
    /// How many numbers are finished with.
    done: usize,
    /// A loop's attempts after the first for each number, oldest first, and how many are posted.
    retries: VecDeque<Attempt>,
    retries_posted: usize,
}

impl Update {
    pub(super) fn new(atomic: Atomic) -> Self {
        let is_loop = in_one_step(atomic.op(), atomic.datatype(), (0, 0)).is_none();
        let (begun, results, done, retries, retries_posted) = Default::default();
        Self { atomic, is_loop, begun, results, done, retries, retries_posted }
    }

    /// The same from its start, for one that has changed nothing.
    pub(super) fn restarted(self) -> Self {
        Self::new(self.atomic)
    }

    pub(super) fn width(&self) -> Width {
        width_of(self.atomic.datatype())
    }

    pub(super) fn size(&self) -> usize {
        self.atomic.size()
    }

    pub(super) fn is_read(&self) -> bool {
        self.atomic.op() == AtomicOp::Read
    }

    /// Whether it will need no further request. Until then nothing after it is posted, which keeps
    /// later operations from overtaking a loop.
    pub(super) fn is_wholly_posted(&self) -> bool {
        self.atomic.count() == if self.is_loop { self.done } else { self.begun }
    }

    pub(super) fn is_done(&self) -> bool {
        self.done == self.atomic.count()
    }

    /// Whether the peer's memory may have been changed.
    pub(super) fn may_have_run(&self) -> bool {
        self.done > 0 || self.begun + self.retries_posted > self.results.min(self.atomic.count())
    }

    fn new_value(&self, index: usize, old: u64) -> u64 {
        looped(self.atomic.op(), self.atomic.datatype(), self.atomic.pair(index), old)
    }

    /// The next request, if one is due, and its offset in bytes.
    pub(super) fn next(&self) -> Option<(usize, Request)> {
        let Attempt { index, guess } = match self.begun < self.atomic.count() {
            true => Attempt { index: self.begun, guess: 0 },
            false => *self.retries.get(self.retries_posted)?,
        };
        let request =
            in_one_step(self.atomic.op(), self.atomic.datatype(), self.atomic.pair(index))
                .unwrap_or_else(|| compare_swap(self.width(), guess, self.new_value(index, guess)));
        Some((index * self.width().size(), request))
    }

    /// That request has been posted.
    pub(super) fn on_posted(&mut self) {
        match self.begun < self.atomic.count() {
            true => self.begun += 1,
            false => self.retries_posted += 1,
        }
    }

    /// Ends its oldest request. Every number has had its first before any has another.
    fn retire(&mut self) -> Option<Attempt> {
        self.results += 1;
        if self.results <= self.atomic.count() {
            return Some(Attempt { index: self.results - 1, guess: 0 });
        }
        self.retries_posted = self.retries_posted.checked_sub(1)?;
        self.retries.pop_front()
    }

    /// Its oldest request has `found` this. If that finishes a number, gives its offset in bytes.
    pub(super) fn on_result(&mut self, found: u64) -> Option<usize> {
        let Attempt { index, guess } = self.retire()?;
        // A number that the operation would leave as it is needs no swap.
        if self.is_loop && found != guess && self.new_value(index, found) != found {
            self.retries.push_back(Attempt { index, guess: found });
            return None;
        }
        self.done += 1;
        Some(index * self.width().size())
    }

    /// The peer's NIC has refused its only request in flight.
    pub(super) fn on_refused(&mut self) {
        self.retire();
    }
}
