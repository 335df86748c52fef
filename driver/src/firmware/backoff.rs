//! Pauses between looks at something that a thread waits for.

use std::time::Duration;

use tagwire_hal::Device;

/// Pauses that grow, so that a quick answer is seen soon and a slow one costs few looks.
pub(super) struct Backoff(Duration);

impl Backoff {
    pub(super) fn new() -> Self {
        Self(Duration::from_micros(2))
    }

    pub(super) fn pause(&mut self, device: &impl Device) {
        device.pause(self.0);
        self.0 = (self.0 * 5 / 4).min(Duration::from_millis(20));
    }
}

/// Paces a wait that has a deadline.
pub(crate) struct TimedWait {
    deadline: Duration,
    backoff: Backoff,
}

impl TimedWait {
    pub(crate) fn new(device: &impl Device, limit: Duration) -> Self {
        Self { deadline: device.now() + limit, backoff: Backoff::new() }
    }

    /// Pauses, and says whether to look again.
    pub(crate) fn pause(&mut self, device: &impl Device) -> bool {
        // Judged before the pause, so that a process that was itself stopped looks once more.
        let in_time = device.now() < self.deadline;
        self.backoff.pause(device);
        in_time
    }
}
