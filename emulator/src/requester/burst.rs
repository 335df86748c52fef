//! Which doorbells share a system call on a network.
//!
//! A call costs ten times as much as the packet in it. So in a run of doorbells that follow each
//! other closely, most leave their packets to a later one, or to the NIC's next turn.

use std::time::Duration;

/// A host that takes longer than this between two sends is doing something else.
const GAP: Duration = Duration::from_micros(2);
/// So few messages never wait, whatever the host does next.
const PROMPT: u32 = 4;
const PER_CALL: u32 = 32;

#[derive(Debug, Default)]
pub(crate) struct Burst {
    /// When the NIC last gave the thread back.
    last: Duration,
    doorbells: u32,
}

impl Burst {
    /// Takes note of a doorbell, and says whether its packets can wait for company.
    pub(crate) fn defers(&mut self, now: Duration) -> bool {
        let is_close = now.saturating_sub(std::mem::replace(&mut self.last, now)) < GAP;
        self.doorbells = if is_close { self.doorbells.wrapping_add(1) } else { 1 };
        self.doorbells > PROMPT && !self.doorbells.is_multiple_of(PER_CALL)
    }

    /// The time that sending took is no pause of the host's.
    pub(crate) fn on_sent(&mut self, now: Duration) {
        self.last = now;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The doorbells, of a hundred that are `apart`, at which packets leave.
    fn calls(apart: Duration) -> Vec<u32> {
        let (mut burst, mut now) = (Burst::default(), Duration::from_secs(1));
        let mut ring = || {
            now += apart;
            let sends = !burst.defers(now);
            if sends {
                now += 5 * GAP;
                burst.on_sent(now);
            }
            sends
        };
        (1..=100).filter(|_| ring()).collect()
    }

    #[test]
    fn only_a_long_run_of_close_doorbells_shares_calls() {
        assert_eq!(calls(GAP / 2), [1, 2, 3, 4, 32, 64, 96]);
        assert_eq!(calls(GAP).len(), 100);
    }
}
