//! The memory monitor: it tells when the pages behind some addresses may have been replaced.
//!
//! A DMA mapping keeps the pages that it pinned, whatever the process maps there later. So whoever
//! keeps one past its operation asks here before each use.
//!
//! A thread that unmaps, moves or discards watched memory waits until the monitor's thread has read
//! the kernel's event, and it may hold the allocator's locks meanwhile. So that thread takes no lock
//! and never allocates.

mod log;
#[cfg(test)]
mod tests;
mod userfaultfd;

use std::io;
use std::ops::Range;
use std::os::fd::AsFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, Weak};
use std::thread::JoinHandle;

use rustix::event::{PollFd, PollFlags, poll};

use self::log::Log;
use self::userfaultfd::{Standing, Userfaultfd};
use crate::areas::{self, Area};
use crate::{Locked, Pages, PerProcess, Signal, ask_for_prompt_turns, spawn_without_signals};

/// Memory that is added beside a registered area stays an area of its own. Linux allows 65,530 by
/// default, and `malloc` fails past that, so a process with this many gets no more registered.
const MAX_AREAS: usize = 16_384;

/// What the monitor's thread shares with the others.
struct Shared {
    events: Userfaultfd,
    stop: Signal,
    has_started: AtomicBool,
    /// A read of the closed `events` can swallow `stop`, which has taken their number.
    is_stopping: AtomicBool,
    /// Set from before an event is read until it is in the log.
    is_reading: AtomicBool,
    changes: Log,
    /// Areas that were registered anew. Whatever ended an earlier registration there, such as a
    /// `shmat` over it, raised no event. Its writers hold [`Monitor::registering`].
    renewals: Log,
}

impl Shared {
    fn run(&self) {
        ask_for_prompt_turns();
        self.has_started.store(true, SeqCst);
        while !self.is_stopping.load(SeqCst) {
            let mut watched = [self.events.as_fd(), self.stop.as_fd()]
                .map(|descriptor| PollFd::from_borrowed_fd(descriptor, PollFlags::IN));
            _ = poll(&mut watched, None);
            if !watched[1].revents().is_empty() || watched[0].revents().contains(PollFlags::NVAL) {
                return;
            }
            self.is_reading.store(true, SeqCst);
            while let Some(range) = self.events.read() {
                self.changes.push(range);
            }
            self.is_reading.store(false, SeqCst);
        }
    }
}

/// An area can be registered with only one userfaultfd, so a process has one of these.
struct Monitor {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
    registering: Mutex<()>,
}

impl Monitor {
    fn start() -> io::Result<Self> {
        let (events, unwatched) = (Userfaultfd::open()?, Pages::zeroed(1)?);
        let start = unwatched.span().start().addr().get();
        // A kernel that calls every such question invalid would seem to vouch for everything.
        if events.standing(&(start..start + unwatched.span().size())) != Standing::Unregistered {
            return Err(io::ErrorKind::Unsupported.into());
        }
        let (has_started, is_stopping, is_reading, changes, renewals) = Default::default();
        let stop = Signal::new()?;
        let shared =
            Shared { events, stop, has_started, is_stopping, is_reading, changes, renewals };
        let shared = Arc::new(shared);
        let theirs = Arc::clone(&shared);
        let thread = spawn_without_signals("tagwire-monitor", move || theirs.run())?;
        // A thread allocates while it starts, so nothing is registered before that.
        while !(shared.has_started.load(SeqCst) || thread.is_finished()) {
            std::thread::sleep(std::time::Duration::from_micros(20));
        }
        Ok(Self { shared, thread: Some(thread), registering: Mutex::default() })
    }

    fn check_ours(&self, pages: &Range<usize>) -> Result<(), Unwatched> {
        match self.shared.events.standing(pages) {
            // Another userfaultfd may be the one that has them.
            Standing::Settled => self.shared.events.register(pages).map_err(|_| Unwatched::Unfit),
            Standing::Unregistered => Err(Unwatched::Unfit),
            Standing::Unknown => Err(Unwatched::Busy),
        }
    }

    /// Registers each of the process's `areas` that has a part of `pages`.
    fn register_each(&self, areas: &[Area], pages: &Range<usize>) -> Result<Watched, Unwatched> {
        let (mut pieces, mut next) = (Vec::new(), pages.start);
        for (place, area) in areas.iter().enumerate() {
            if next < pages.end && area.range.contains(&next) {
                let piece = next..area.range.end.min(pages.end);
                match areas.len() < MAX_AREAS {
                    true => self.register(area, areas.get(place + 1), &piece)?,
                    false => self.check_ours(&piece)?,
                }
                next = piece.end;
                pieces.push(piece);
            }
        }
        (next == pages.end).then_some(Watched(pieces)).ok_or(Unwatched::Unfit)
    }

    /// Registers all of `area`. To register a part would split it, and `mremap` would then fail.
    fn register(
        &self,
        area: &Area,
        next: Option<&Area>,
        part: &Range<usize>,
    ) -> Result<(), Unwatched> {
        // Another process could take the pages of a file away, and no event would say so.
        if !(area.is_anonymous && area.is_private_and_writable) {
            return Err(Unwatched::Unfit);
        }
        let _alone = Locked::new(&self.registering);
        let Shared { events, renewals, .. } = &*self.shared;
        if events.standing(part) == Standing::Unregistered {
            renewals.push(area.range.clone());
            events.register(&area.range).map_err(|_| Unwatched::Unfit)?;
            // A thread's heap grows into its reserve, and each step merges only if both are registered.
            let is_reserve =
                |it: &&Area| it.is_anonymous && it.is_reserved && it.range.start == area.range.end;
            if let Some(Area { range, .. }) = next.filter(is_reserve) {
                renewals.push(range.clone());
                _ = events.register(range);
            }
        }
        // It may have been busy at the first look, and so still be unregistered.
        self.check_ours(part).map_err(|why| match events.standing(part) {
            Standing::Settled => why,
            _ => Unwatched::Busy,
        })
    }
}

impl Drop for Monitor {
    fn drop(&mut self) {
        let Shared { events, stop, is_stopping, .. } = &*self.shared;
        // A child that was made without `fork`'s handlers keeps the descriptor, and so its areas.
        for Area { range, is_anonymous, .. } in areas::current() {
            if is_anonymous && self.check_ours(&range).is_ok() {
                _ = events.unregister(&range);
            }
        }
        // No event may be left waiting for a thread that has stopped reading.
        events.replace_with(stop.as_fd());
        is_stopping.store(true, SeqCst);
        stop.raise();
        _ = self.thread.take().map(JoinHandle::join);
    }
}

/// Whole pages that are watched, in one piece for each area that they lie in.
#[derive(Debug)]
pub struct Watched(Vec<Range<usize>>);

/// Why some pages are not watched.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unwatched {
    /// They are not private anonymous memory, another userfaultfd has them, or the process has
    /// too many memory areas.
    Unfit,
    /// Another thread is changing some watched memory, so a later try may work.
    Busy,
}

/// One user's view of this process's memory monitor, which runs while there is any.
pub struct Watcher {
    monitor: Arc<Monitor>,
    /// How far it has read the monitor's two logs.
    positions: [u64; 2],
}

impl Watcher {
    /// It fails before Linux 5.18, and where a sandbox forbids `userfaultfd`.
    pub fn new() -> io::Result<Self> {
        static RUNNING: PerProcess<Mutex<Weak<Monitor>>> = PerProcess::new();
        let mut running = Locked::new(RUNNING.get());
        let monitor = running.upgrade().map_or_else(|| Monitor::start().map(Arc::new), Ok)?;
        *running = Arc::downgrade(&monitor);
        Ok(Self {
            positions: [monitor.shared.changes.end(), monitor.shared.renewals.end()],
            monitor,
        })
    }

    /// Watches `pages`, which the caller is using, if they are private anonymous memory. Call
    /// [`Watcher::take_changes`] before relying on that, as it reports their areas once.
    pub fn watch(&self, pages: Range<usize>) -> Result<Watched, Unwatched> {
        match self.monitor.check_ours(&pages) {
            Err(Unwatched::Unfit) => self.monitor.register_each(&areas::current(), &pages),
            known => known.map(|()| Watched(vec![pages])),
        }
    }

    /// Whether [`Watcher::take_changes`] will now report all that has ever happened to `watched`.
    /// If not, it may be that they are still watched, and another thread is changing something.
    pub fn is_current(&self, watched: &Watched) -> bool {
        let Shared { events, is_reading, .. } = &*self.monitor.shared;
        // In this order: the flag goes up before the kernel's count goes down.
        watched.0.iter().all(|piece| events.standing(piece) == Standing::Settled)
            && !is_reading.load(SeqCst)
    }

    /// Gives `changed` each range whose pages may have been replaced since the last call.
    pub fn take_changes(&mut self, mut changed: impl FnMut(Range<usize>)) {
        let Shared { changes, renewals, .. } = &*self.monitor.shared;
        changes.read(&mut self.positions[0], &mut changed);
        renewals.read(&mut self.positions[1], changed);
    }
}
