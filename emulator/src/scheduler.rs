//! Which queue pairs get a turn to send, now or at a later time.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::time::Duration;

use crate::clock::Clock;
use crate::link::Flow;

/// The queue pairs that may have something to send, and those that wait for a timer.
#[derive(Debug)]
pub(crate) struct Scheduler {
    ready: VecDeque<u32>,
    /// A timer lapses when its queue pair's epoch changes.
    timers: BinaryHeap<Reverse<(Duration, Flow)>>,
    epochs: u32,
    clock: Clock,
}

impl Scheduler {
    pub(crate) fn new(clock: Clock) -> Self {
        Self { ready: VecDeque::new(), timers: BinaryHeap::new(), epochs: 0, clock }
    }

    /// The caller knows that the queue pair is not among the ready ones yet.
    pub(crate) fn push_ready(&mut self, qpn: u32) {
        self.ready.push_back(qpn);
    }

    #[inline]
    pub(crate) fn ready(&self) -> usize {
        self.ready.len()
    }

    pub(crate) fn ready_pairs(&self) -> impl Iterator<Item = u32> {
        self.ready.iter().copied()
    }

    /// Takes the ready queue pair that has `position` others before it.
    pub(crate) fn take_ready(&mut self, position: usize) -> Option<u32> {
        self.ready.remove(position)
    }

    pub(crate) fn forget(&mut self, qpn: u32) {
        self.ready.retain(|&other| other != qpn);
    }

    /// An epoch that no timer and no packet in flight has, of any queue pair.
    pub(crate) fn new_epoch(&mut self) -> u32 {
        self.epochs = self.epochs.wrapping_add(1);
        self.epochs
    }

    pub(crate) fn set_timer(&mut self, flow: Flow, delay: Duration) {
        self.timers.push(Reverse((self.clock.now() + delay, flow)));
    }

    /// Sets a timer with an epoch of its own, and gives that.
    pub(crate) fn start_timer(&mut self, qpn: u32, delay: Duration) -> u32 {
        let epoch = self.new_epoch();
        self.set_timer(Flow { qpn, epoch }, delay);
        epoch
    }

    pub(crate) fn now(&self) -> Duration {
        self.clock.now()
    }

    #[inline]
    pub(crate) fn has_timers(&self) -> bool {
        !self.timers.is_empty()
    }

    /// Takes the timers that are due.
    pub(crate) fn take_due(&mut self) -> Vec<Flow> {
        let (now, mut due) = (self.clock.now(), Vec::new());
        while let Some(&Reverse((_, flow))) = self.timers.peek().filter(|timer| timer.0.0 <= now) {
            self.timers.pop();
            due.push(flow);
        }
        due
    }

    pub(crate) fn time_to_next_timer(&self) -> Option<Duration> {
        let Reverse((due, _)) = self.timers.peek()?;
        Some(due.saturating_sub(self.clock.now()))
    }
}
