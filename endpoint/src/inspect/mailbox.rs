//! How a process is asked for its snapshots.
//!
//! It has no socket and no file name. It keeps three anonymous files open, which another process
//! opens through `/proc/PID/fd`. The kernel allows that to the same user and to root alone, from
//! any network namespace, and nothing is left behind when the process dies.
//!
//! - The *directory* lists its endpoints, and can be read while the process is stopped. Its name
//!   says where the other two are.
//! - A byte in the *request* pipe asks for a new answer.
//! - The *answer* is a checksum, and then JSON.

use std::fs::{File, OpenOptions};
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{MemfdFlags, OFlags, memfd_create};
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::process::{Resource, getrlimit};
use serde::{Deserialize, Serialize};
use tagwire_hal::CloseOnFork;

use super::{Identity, PendingLookup, Sample, Snapshot};
use crate::Address;

/// The start of a directory's name.
const PREFIX: &str = "tagwire-inspect-";
/// It follows that, and changes with the format of any of the three.
const VERSION: u64 = 1;
/// An entry of the directory: an address, and then one more than the rank, or 0.
const ENTRY: usize = Address::LEN + 4;
/// No more than this is read of either file.
const LONGEST: u64 = 1 << 30;

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Reply {
    /// Counts from 1.
    pub(super) number: u64,
    /// An endpoint whose lock was not given up has none.
    pub(super) snapshots: Vec<Snapshot>,
    pub(super) lookups: Sample<PendingLookup>,
    pub(super) is_locked: bool,
}

/// The side of the process that is looked at.
pub(super) struct Mailbox {
    directory: CloseOnFork,
    answer: CloseOnFork,
    requests: CloseOnFork,
    /// It wakes the reader, and keeps the pipe from ending.
    own_writer: CloseOnFork,
}

impl Mailbox {
    pub(super) fn new() -> io::Result<Self> {
        // Past this limit, a write to even an anonymous file kills the process.
        if getrlimit(Resource::Fsize).current.is_some_and(|limit| limit < 1 << 20) {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        let memory = |name: &str| CloseOnFork::open(|| memfd_create(name, MemfdFlags::CLOEXEC));
        let (reader, writer) = pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)?;
        let keep = |end: OwnedFd| CloseOnFork::open(|| io::Result::Ok(end));
        let (requests, own_writer, answer) =
            (keep(reader)?, keep(writer)?, memory("tagwire-answer")?);
        let mut name = format!("{PREFIX}{VERSION}");
        for file in [&requests, &answer] {
            name += &format!("-{}-{}", file.as_raw_fd(), rustix::fs::fstat(file)?.st_ino);
        }
        Ok(Self { directory: memory(&name)?, answer, requests, own_writer })
    }

    /// Fills a `slot` of the directory, or empties it.
    pub(super) fn list(
        &self,
        slot: usize,
        entry: Option<(Address, Option<u32>)>,
    ) -> io::Result<()> {
        let bytes = entry.map_or(vec![0; ENTRY], |(address, rank)| {
            let rank = rank.map_or(0, |rank| rank.wrapping_add(1));
            [&address.to_bytes()[..], &rank.to_le_bytes()].concat()
        });
        Ok(rustix::io::pwrite(&self.directory, &bytes, (slot * ENTRY) as u64).map(drop)?)
    }

    /// Blocks until there is a request, or [`Mailbox::wake`] is called. It fails if the program
    /// has closed the pipe.
    pub(super) fn await_request(&self) -> io::Result<()> {
        loop {
            rustix::io::retry_on_intr(|| {
                poll(&mut [PollFd::new(&self.requests, PollFlags::IN)], None)
            })?;
            match rustix::io::read(&self.requests, &mut [0; 512]) {
                Ok(0) => return Err(io::ErrorKind::BrokenPipe.into()),
                Err(rustix::io::Errno::AGAIN) => {}
                outcome => return Ok(outcome.map(drop)?),
            }
        }
    }

    pub(super) fn wake(&self) {
        // A full pipe wakes the reader too.
        _ = rustix::io::write(&self.own_writer, &[0]);
    }

    pub(super) fn reply(&self, reply: &Reply) -> io::Result<()> {
        let json = serde_json::to_vec(reply)?;
        let bytes = [&crc32fast::hash(&json).to_le_bytes()[..], &json].concat();
        // It opens no descriptor, as the process may hang for lack of them.
        rustix::io::pwrite(&self.answer, &bytes, 0)?;
        Ok(rustix::fs::ftruncate(&self.answer, bytes.len() as u64)?)
    }
}

/// The side of the one who looks. It holds no descriptor, as there may be thousands.
pub(super) struct RemoteMailbox {
    directory: PathBuf,
    /// The path and the inode of each, unless the process has another version.
    others: Option<[(PathBuf, u64); 2]>,
}

impl RemoteMailbox {
    /// Those of a process: one for each copy of the library in it that has an endpoint open.
    pub(super) fn all_of(pid: u32) -> io::Result<Vec<Self>> {
        let folder = PathBuf::from(format!("/proc/{pid}/fd"));
        let recognise = |directory: PathBuf| {
            let link = directory.read_link().ok()?;
            let name = link.to_str()?.strip_prefix("/memfd:")?.strip_prefix(PREFIX)?;
            let numbers = name.split(['-', ' ']).map_while(|number| number.parse::<u64>().ok());
            let place = |descriptor: u64, inode| (folder.join(descriptor.to_string()), inode);
            let others = match Vec::from_iter(numbers)[..] {
                [VERSION, pipe, pipes_inode, answer, answers_inode] => {
                    Some([place(pipe, pipes_inode), place(answer, answers_inode)])
                }
                _ => None,
            };
            Some(Self { directory, others })
        };
        Ok(folder.read_dir()?.filter_map(|entry| recognise(entry.ok()?.path())).collect())
    }

    pub(super) fn is_of_this_version(&self) -> bool {
        self.others.is_some()
    }

    pub(super) fn endpoints(&self) -> io::Result<Vec<Identity>> {
        let identity = |entry: &[u8; ENTRY]| {
            let (address, rank) = entry.split_last_chunk()?;
            let address = Address::from_bytes(address).ok()?.to_string();
            Some(Identity { address, rank: u32::from_le_bytes(*rank).checked_sub(1) })
        };
        let bytes = read(open(&self.directory, |file| file.is_file(), false)?)?;
        Ok(bytes.as_chunks().0.iter().filter_map(identity).collect())
    }

    pub(super) fn request(&self) -> io::Result<()> {
        match self.open_other(0, true)?.write(&[0]) {
            Err(error) if error.kind() != io::ErrorKind::WouldBlock => Err(error),
            _ => Ok(()),
        }
    }

    /// The last reply, unless there is none or it is being written.
    pub(super) fn reply(&self) -> io::Result<Option<Reply>> {
        let bytes = read(self.open_other(1, false)?)?;
        let whole = bytes.split_first_chunk();
        let whole = whole.filter(|(sum, json)| **sum == crc32fast::hash(json).to_le_bytes());
        Ok(whole.and_then(|(_, json)| serde_json::from_slice(json).ok()))
    }

    fn open_other(&self, which: usize, is_written: bool) -> io::Result<File> {
        let (path, inode) = &self.others.as_ref().ok_or(io::ErrorKind::Unsupported)?[which];
        open(path, |file| file.ino() == *inode && file.is_file() != is_written, is_written)
    }
}

/// Opens a descriptor of another process. That may have become a file of the user's, so it is not
/// touched unless it `is_right`.
fn open(
    path: &Path,
    is_right: impl FnOnce(std::fs::Metadata) -> bool,
    is_written: bool,
) -> io::Result<File> {
    let with =
        |flags: OFlags| OpenOptions::new().read(true).custom_flags(flags.bits() as i32).clone();
    let handle = with(OFlags::PATH).open(path)?;
    if !is_right(handle.metadata()?) {
        return Err(io::ErrorKind::NotFound.into());
    }
    with(OFlags::NONBLOCK).write(is_written).open(format!("/proc/self/fd/{}", handle.as_raw_fd()))
}

fn read(file: File) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    file.take(LONGEST).read_to_end(&mut bytes).map(|_| bytes)
}
