//! How long one process of a pair waits for the other.

use std::time::Duration;

use anyhow::{Result, ensure};
use tagwire::plumbing::running_time;

pub struct Patience {
    /// Nothing, if it never ends.
    left: Option<Duration>,
    last_look: Option<Duration>,
}

impl Patience {
    pub fn new(limit: Option<Duration>) -> Self {
        Self { left: limit, last_look: None }
    }

    /// Fails once the time is up. Call it several times a second.
    pub fn check(&mut self) -> Result<()> {
        let now = running_time();
        let gap = self.last_look.replace(now).map_or(Duration::ZERO, |last| now - last);
        self.left = self.left.map(|left| left.saturating_sub(gap));
        ensure!(
            self.left != Some(Duration::ZERO),
            "the other side never answered; check that it runs and is not stopped, or raise TAGWIRE_CONNECT_TIMEOUT"
        );
        Ok(())
    }
}
