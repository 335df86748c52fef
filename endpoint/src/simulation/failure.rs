//! Why a run has failed.

use std::fmt;
use std::time::Duration;

use crate::inspect::Report;

/// A run that has failed. Its text says why, and how to replay it.
#[non_exhaustive]
pub struct Failure {
    /// The seed that gives the same run again.
    pub seed: u64,
    /// The virtual time at which it failed.
    pub time: Duration,
    /// Why.
    pub reason: Reason,
}

/// What has ended a run.
#[derive(Debug)]
#[non_exhaustive]
pub enum Reason {
    /// A program has returned an error, or has panicked.
    Program {
        /// Its node.
        node: String,
        /// The text of the error or of the panic.
        message: String,
    },
    /// Programs wait, and nothing is left that could wake them.
    Deadlock {
        /// Their nodes.
        waiting: Vec<String>,
        /// What each endpoint waits for.
        report: Box<Report>,
    },
    /// Programs had not ended by the time limit, and something still ran.
    TimeLimit {
        /// Their nodes.
        waiting: Vec<String>,
        /// What each endpoint waits for.
        report: Box<Report>,
    },
}

pub(super) fn how_to_replay(seed: u64) -> String {
    format!(
        "The simulation had the seed {seed}. Replay it with TAGWIRE_SEED={seed}, or `Simulation::new({seed})`."
    )
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let time = self.time;
        match &self.reason {
            Reason::Program { node, message } => {
                writeln!(f, "{node} failed at {time:.3?}: {message}")
            }
            Reason::Deadlock { waiting, report } => {
                writeln!(f, "deadlock: nothing can wake {}\n\n{report}", waiting.join(", "))
            }
            Reason::TimeLimit { waiting, report } => writeln!(
                f,
                "{} had not ended after {time:.0?}; if that is right, raise \
                 `Simulation::set_time_limit`\n\n{report}",
                waiting.join(", ")
            ),
        }?;
        f.write_str(&how_to_replay(self.seed))
    }
}

/// The same text, as that is what `unwrap` and a test's `Err` print.
impl fmt::Debug for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Failure {}
