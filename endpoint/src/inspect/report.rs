//! The joined view of several processes.

use serde::{Deserialize, Serialize};

use super::{Sample, Snapshot, diagnosis};

/// What some processes wait for, and the likely causes. It prints as `tagwire inspect` does.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Report {
    /// The processes.
    pub processes: Vec<Process>,
    /// Why any others that were named could not be inspected.
    pub skipped: Vec<String>,
    /// The likeliest cause comes first. A wait counts only once it is a second old.
    pub findings: Vec<Finding>,
}

impl Report {
    /// Joins the views of `processes`, which may have come from many hosts.
    pub fn new(processes: Vec<Process>) -> Self {
        Self { findings: diagnosis::findings(&processes), processes, skipped: Vec::new() }
    }
}

/// One process, or one node of a simulation.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Process {
    /// Its program's name, or the node's.
    pub name: String,
    /// Its number, if it is a process of this host.
    pub pid: Option<u32>,
    /// Whether it has answered.
    pub state: ProcessState,
    /// Its endpoints, which are known even if it has not.
    pub endpoints: Vec<Identity>,
    /// One for each endpoint that could be looked at.
    pub snapshots: Vec<Snapshot>,
    /// The names that it is looking up, oldest first.
    pub lookups: Sample<PendingLookup>,
}

impl Process {
    /// A process that runs, and whose `snapshots` the caller has gathered by its own means.
    pub fn new(name: &str, snapshots: Vec<Snapshot>) -> Self {
        let identity = |it: &Snapshot| Identity { address: it.address.clone(), rank: it.rank };
        let endpoints = snapshots.iter().map(identity).collect();
        let (state, lookups) = (ProcessState::Running, Sample::default());
        Self { name: name.into(), pid: None, state, endpoints, snapshots, lookups }
    }
}

/// Whether a process has answered.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ProcessState {
    /// It has.
    Running,
    /// A signal or a debugger has stopped it.
    Stopped,
    /// One of its threads does not give an endpoint's lock up.
    Locked,
    /// It is not stopped, and has not answered.
    Silent,
    /// It has closed its endpoints, or ended, since it was asked.
    Ended,
}

/// An endpoint's names.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Identity {
    /// Its address.
    pub address: String,
    /// What [`crate::Builder::rank`] was given.
    pub rank: Option<u32>,
}

/// A [`crate::Lookup`], or the insertion of a name, that has had no answer yet.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct PendingLookup {
    /// The name, as `HOST:PORT`.
    pub name: String,
    /// The time since it began.
    pub age_seconds: f64,
}

/// One likely cause of a hang.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Finding {
    /// Its kind.
    pub cause: Cause,
    /// Who is involved, and what to do.
    pub text: String,
}

/// A kind of hang. They are in the order in which they are reported.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Cause {
    /// A process is stopped, or frozen.
    Stopped,
    /// A thread does not give an endpoint's lock up.
    LockHeld,
    /// A peer has died, has left, or does not answer.
    DeadPeer,
    /// A receiver has no room for more messages, so its senders wait for receives.
    FullBudget,
    /// A receive nearly fits a message that waits.
    NearMatch,
    /// Endpoints wait for each other.
    Cycle,
    /// None of those was found. This says where the waits end.
    Waiting,
}
