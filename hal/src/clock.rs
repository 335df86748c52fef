//! The time that this process has been running.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

const MILLISECOND: u64 = 1_000_000;
/// Whoever waits reads the clock more often than this, so a longer gap was a suspension.
const LONGEST_GAP: u64 = 250 * MILLISECOND;

/// All figures are nanoseconds.
struct RunningClock {
    /// Real time that is left out.
    skipped: AtomicU64,
    /// No reading is earlier than one before it, on any thread.
    latest: AtomicU64,
}

impl RunningClock {
    const fn new() -> Self {
        Self { skipped: AtomicU64::new(0), latest: AtomicU64::new(0) }
    }

    fn read(&self, real_time: impl Fn() -> u64) -> u64 {
        loop {
            let (skipped, real) = (self.skipped.load(Ordering::Acquire), real_time());
            let (now, latest) = (real - skipped, self.latest.load(Ordering::Acquire));
            if now > latest + LONGEST_GAP {
                // Half a gap is counted, which leaves room for the reading that follows.
                let all = real - latest - LONGEST_GAP / 2;
                _ = self.skipped.compare_exchange(
                    skipped,
                    all,
                    Ordering::AcqRel,
                    Ordering::Relaxed,
                );
            } else {
                return self.latest.fetch_max(now, Ordering::AcqRel).max(now);
            }
        }
    }
}

/// The time from an arbitrary start, without any for which a scheduler, a debugger or a signal
/// had stopped this process. It only keeps pace while some thread reads it every 200 ms.
pub fn running_time() -> Duration {
    static CLOCK: RunningClock = RunningClock::new();
    Duration::from_nanos(CLOCK.read(|| {
        let now = clock_gettime(ClockId::Monotonic);
        now.tv_sec as u64 * 1000 * MILLISECOND + now.tv_nsec as u64
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_keeps_pace_while_it_is_read_and_skips_a_suspension() {
        let clock = RunningClock::new();
        let at = |milliseconds| clock.read(|| milliseconds * MILLISECOND) / MILLISECOND;
        let start = at(1_000_000);
        (1..=50).for_each(|step| assert_eq!(at(1_000_000 + 200 * step), start + 200 * step));
        assert_eq!(at(1_075_000), start + 10_000 + 125);
        assert_eq!(at(1_075_100), start + 10_000 + 225);
    }
}
