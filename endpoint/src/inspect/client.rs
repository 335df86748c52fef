//! Asking other processes for their snapshots.

use std::collections::BTreeSet;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, Instant};

use super::mailbox::{RemoteMailbox, Reply};
use super::{Identity, Process, ProcessState, Report};

/// A process that runs answers well within this, even about a lock that is not given up.
const PATIENCE: Duration = Duration::from_secs(10);
/// A tracer stops a process for moments, so one counts as stopped only after this.
const STOPPED_PATIENCE: Duration = Duration::from_millis(300);
const LOOK_EVERY: Duration = Duration::from_millis(10);

/// Why a process cannot be inspected.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum InspectError {
    /// No process has this number.
    #[error("there is no process {0}; it has ended, or runs on another host")]
    NoSuchProcess(u32),
    /// The kernel does not let this user see its descriptors.
    #[error(
        "process {0} is another user's, or has privileges of its own; ask as its user or as root"
    )]
    NotAllowed(u32),
    /// It has no endpoint.
    #[error(
        "process {0} has no tagwire endpoint open; name a rank and not its launcher, or give \
         --all to find the ranks"
    )]
    NoEndpoint(u32),
    /// Its release answers in another format.
    #[error("process {0} runs another release of tagwire; inspect it with that release's program")]
    OtherRelease(u32),
    /// `/proc` could not be read.
    #[error("cannot read /proc, which inspection needs: {0}")]
    System(#[source] io::Error),
}

/// Asks the processes with these numbers what they wait for, and joins their answers.
///
/// They need no preparation, and are not held up. One that does not answer is reported as such,
/// after ten seconds at most. It fails only if none of them can be asked.
pub fn processes(pids: &[u32]) -> Result<Report, InspectError> {
    let mut seen = BTreeSet::new();
    ask_each(pids.iter().filter(|&&pid| seen.insert(pid)).map(|&pid| Question::ask(pid)))
}

/// Like [`processes`], for all of this user's on this host that have an endpoint open.
pub fn all_processes() -> Result<Report, InspectError> {
    let own = |entry: io::Result<std::fs::DirEntry>| {
        let entry = entry.ok()?;
        let is_own = entry.metadata().ok()?.uid() == rustix::process::geteuid().as_raw();
        entry.file_name().to_str()?.parse().ok().filter(|_| is_own)
    };
    let pids = std::fs::read_dir("/proc").map_err(InspectError::System)?.filter_map(own);
    let is_ours = |it: &Result<_, _>| matches!(it, Ok(_) | Err(InspectError::OtherRelease(_)));
    ask_each(pids.map(Question::ask).filter(is_ours))
}

fn ask_each(
    all: impl Iterator<Item = Result<Question, InspectError>>,
) -> Result<Report, InspectError> {
    let (mut questions, mut errors) = (Vec::new(), Vec::new());
    all.for_each(|it| it.map_or_else(|error| errors.push(error), |it| questions.push(it)));
    if questions.is_empty() && !errors.is_empty() {
        return Err(errors.swap_remove(0));
    }
    let began = Instant::now();
    while questions.iter_mut().map(|it| it.is_settled(began.elapsed())).filter(|it| !it).count() > 0
    {
        std::thread::sleep(LOOK_EVERY);
    }
    let report = Report::new(questions.into_iter().map(|question| question.process).collect());
    Ok(Report { skipped: errors.iter().map(InspectError::to_string).collect(), ..report })
}

/// One process that has been asked.
struct Question {
    pid: u32,
    /// Those that have yet to answer, each with the number of its last reply before that.
    mailboxes: Vec<(RemoteMailbox, u64)>,
    process: Process,
}

impl Question {
    fn ask(pid: u32) -> Result<Self, InspectError> {
        let explain = |error: io::Error| match error.kind() {
            io::ErrorKind::NotFound => InspectError::NoSuchProcess(pid),
            io::ErrorKind::PermissionDenied => InspectError::NotAllowed(pid),
            _ => InspectError::System(error),
        };
        let (mut mailboxes, mut endpoints) = (Vec::new(), Vec::<Identity>::new());
        for mailbox in RemoteMailbox::all_of(pid).map_err(explain)? {
            if !mailbox.is_of_this_version() {
                return Err(InspectError::OtherRelease(pid));
            }
            endpoints.extend(mailbox.endpoints().map_err(explain)?);
            let last = mailbox.reply().map_err(explain)?.map_or(0, |reply| reply.number);
            mailbox.request().map_err(explain)?;
            mailboxes.push((mailbox, last));
        }
        if mailboxes.is_empty() {
            return Err(InspectError::NoEndpoint(pid));
        }
        let name = std::fs::read(format!("/proc/{pid}/comm")).map_err(explain)?;
        let name = String::from_utf8_lossy(&name).trim().escape_debug().to_string();
        let process = Process { pid: Some(pid), endpoints, ..Process::new(&name, Vec::new()) };
        Ok(Self { pid, mailboxes, process })
    }

    /// Takes the answers that have come, and says whether no more will, after it has `waited`.
    fn is_settled(&mut self, waited: Duration) -> bool {
        let process = &mut self.process;
        self.mailboxes.retain(|(mailbox, last)| match mailbox.reply() {
            Ok(Some(Reply { number, snapshots, lookups, is_locked })) if number > *last => {
                process.snapshots.extend(snapshots);
                process.lookups.append(lookups);
                process.state = if is_locked { ProcessState::Locked } else { process.state };
                false
            }
            Ok(_) => true,
            Err(_) => {
                process.state = ProcessState::Ended;
                false
            }
        });
        if self.mailboxes.is_empty() {
            return true;
        }
        process.state = match () {
            () if waited >= STOPPED_PATIENCE && is_stopped(self.pid) => ProcessState::Stopped,
            () if waited >= PATIENCE => ProcessState::Silent,
            () => return false,
        };
        self.mailboxes.clear();
        true
    }
}

fn is_stopped(pid: u32) -> bool {
    let status = std::fs::read(format!("/proc/{pid}/stat")).unwrap_or_default();
    // The state follows the name, which is in brackets and may hold anything.
    let after_name = status.rsplit(|&byte| byte == b')').next().unwrap_or_default();
    matches!(after_name, [b' ', b'T' | b't', ..])
}
