//! How long one process of a pair waits for the other.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

/// A longer gap between two looks means that this process was itself stopped.
const LONGEST_GAP: Duration = Duration::from_secs(1);

pub struct Patience {
    /// Nothing, if it never ends.
    left: Option<Duration>,
    last_look: Option<Instant>,
}

impl Patience {
    pub fn new(limit: Option<Duration>) -> Self {
        Self { left: limit, last_look: None }
    }

    /// Fails once the time is up. Call it several times a second.
    pub fn check(&mut self) -> Result<()> {
        let now = Instant::now();
        let gap = self.last_look.replace(now).map_or(Duration::ZERO, |last| now - last);
        self.left = self.left.map(|left| left.saturating_sub(gap.min(LONGEST_GAP)));
        ensure!(
            self.left != Some(Duration::ZERO),
            "the other side never answered; check that it runs and is not stopped, or raise TAGWIRE_CONNECT_TIMEOUT"
        );
        Ok(())
    }
}
