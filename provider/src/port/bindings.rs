//! The queues and counters that a port is bound to.

use std::sync::Arc;

use super::RX;
use crate::counter::{Counter, Counts};
use crate::errno::{Result, require};
use crate::queue::Queue;
use crate::source::COUNTED;
use crate::sys::*;

pub const REMOTE: u64 = FI_REMOTE_READ | FI_REMOTE_WRITE;

#[derive(Default)]
pub struct Bindings {
    /// By direction, each with whether its completions are selective.
    queues: [Option<(Arc<Queue>, bool)>; 2],
    counters: [Option<Arc<Counter>>; COUNTED.len()],
    /// For peers' reads, and for their writes. They are only kept from being closed.
    remote_counters: [Option<Arc<Counter>>; 2],
}

impl Bindings {
    pub fn bind_queue(&mut self, queue: Arc<Queue>, flags: u64) -> Result {
        let bound = (queue, flags & FI_SELECTIVE_COMPLETION != 0);
        fill(&mut self.queues, [FI_SEND, FI_RECV], flags & !FI_SELECTIVE_COMPLETION, &bound)
    }

    pub fn bind_counter(&mut self, counter: &Arc<Counter>, flags: u64) -> Result {
        if flags & !REMOTE != 0 || flags == 0 {
            fill(&mut self.counters, COUNTED, flags & !REMOTE, counter)?;
        }
        match flags & REMOTE {
            0 => Ok(()),
            own => fill(&mut self.remote_counters, [FI_REMOTE_READ, FI_REMOTE_WRITE], own, counter),
        }
    }

    /// The queue of a direction, and whether its completions are selective.
    pub fn queue(&self, direction: usize) -> Option<(Arc<Queue>, bool)> {
        self.queues[direction].clone()
    }

    pub fn counters(&self, direction: usize) -> impl Iterator<Item = &Arc<Counter>> {
        (self.counters.iter().zip(COUNTED))
            .filter(move |&(_, counted)| (counted == FI_RECV) == (direction == RX))
            .filter_map(|(counter, _)| counter.as_ref())
    }

    pub fn counts(&self) -> [Option<Arc<Counts>>; COUNTED.len()] {
        self.counters.each_ref().map(|counter| counter.as_ref().map(|counter| counter.counts()))
    }
}

/// Puts `value` in the place of each flag that is among `flags`.
fn fill<T: Clone, const N: usize>(
    places: &mut [Option<T>; N],
    meanings: [u64; N],
    flags: u64,
    value: &T,
) -> Result {
    let known = meanings.iter().fold(0, |all, flag| all | flag);
    require(
        flags != 0 && flags & !known == 0,
        FI_EBADFLAGS,
        "those flags do not go with that object",
    )?;
    let chosen = places.iter_mut().zip(meanings).filter(|(_, flag)| flags & flag != 0);
    let chosen: Vec<_> = chosen.map(|(place, _)| place).collect();
    let free = chosen.iter().all(|place| place.is_none());
    require(free, FI_EINVAL, "another object is bound for those operations already")?;
    chosen.into_iter().for_each(|place| *place = Some(value.clone()));
    Ok(())
}
