//! The thread that answers `tagwire inspect`, for as long as the process has an endpoint open.
//!
//! It sleeps until it is asked. The helper could not do this: it may be what is stuck.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::thread::JoinHandle;
use std::time::Duration;

use slab::Slab;
use tagwire_hal::{Locked, PerProcess, running_time, spawn_without_signals};

use super::mailbox::{Mailbox, Reply};
use super::{PendingLookup, Sample, Subject};
use crate::deferred::contain;
use crate::names;

/// How long an endpoint's lock may be held before that is reported.
const LOCK_PATIENCE: Duration = Duration::from_secs(2);

struct Desk {
    mailbox: Mailbox,
    /// By their slots in the mailbox's directory.
    subjects: Mutex<Slab<Weak<Subject>>>,
    is_closed: AtomicBool,
}

impl Desk {
    fn serve(&self) {
        for number in 1.. {
            if self.mailbox.await_request().is_err() || self.is_closed.load(Ordering::Acquire) {
                return;
            }
            let subjects = Locked::new(&self.subjects).clone();
            let mut reply = Reply { number, lookups: lookups(), ..Reply::default() };
            let mut deadline = running_time() + LOCK_PATIENCE;
            for subject in subjects.iter().filter_map(|(_, subject)| subject.upgrade()) {
                match subject.becomes_free(deadline) {
                    true => reply.snapshots.extend(contain(|| subject.snapshot())),
                    false => reply.is_locked = true,
                }
                deadline = deadline.max(running_time() + LOCK_PATIENCE / 20);
            }
            if let Err(error) = self.mailbox.reply(&reply) {
                tagwire_hal::debug!("could not answer `tagwire inspect`: {error}");
            }
        }
    }
}

fn lookups() -> Sample<PendingLookup> {
    let all = names::pending();
    let each = all.iter().map(|(name, age)| PendingLookup {
        name: name.to_string(),
        age_seconds: age.as_secs_f64(),
    });
    Sample::of(all.len(), each)
}

struct Service {
    desk: Arc<Desk>,
    thread: Option<JoinHandle<()>>,
}

impl Service {
    fn share() -> io::Result<Arc<Self>> {
        static RUNNING: PerProcess<Mutex<Weak<Service>>> = PerProcess::new();
        let mut running = Locked::new(RUNNING.get());
        if let Some(service) = running.upgrade() {
            return Ok(service);
        }
        let (subjects, is_closed) = Default::default();
        let desk = Arc::new(Desk { mailbox: Mailbox::new()?, subjects, is_closed });
        let theirs = Arc::clone(&desk);
        let thread = Some(spawn_without_signals("tagwire-inspect", move || theirs.serve())?);
        let service = Arc::new(Self { desk, thread });
        *running = Arc::downgrade(&service);
        Ok(service)
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        self.desk.is_closed.store(true, Ordering::Release);
        self.desk.mailbox.wake();
        // The thread may have dropped the last use of an endpoint, and so something of the user's.
        let is_other =
            |thread: &JoinHandle<()>| thread.thread().id() != std::thread::current().id();
        _ = self.thread.take().filter(is_other).map(JoinHandle::join);
    }
}

/// An endpoint's place among those that can be inspected. A forked child must not drop it.
pub(crate) struct Registration {
    service: Arc<Service>,
    slot: usize,
}

impl Registration {
    /// An endpoint works without one, so a failure is only logged.
    pub(crate) fn new(subject: &Arc<Subject>) -> Option<Self> {
        let register = || {
            let service = Service::share()?;
            let slot = Locked::new(&service.desk.subjects).insert(Arc::downgrade(subject));
            let this = Self { service, slot };
            let entry = (subject.address(), subject.rank());
            this.service.desk.mailbox.list(slot, Some(entry)).map(|()| this)
        };
        let complain = |error: &io::Error| {
            tagwire_hal::info!("`tagwire inspect` will not find this endpoint: {error}");
        };
        register().inspect_err(complain).ok()
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        _ = self.service.desk.mailbox.list(self.slot, None);
        Locked::new(&self.service.desk.subjects).remove(self.slot);
    }
}
