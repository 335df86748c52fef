//! The thread that keeps a device's endpoints going while nobody polls them.
//!
//! An application never says that it has stopped polling. So while it polls,
//! the helper looks at a counter once a tick. After a quiet tick it does the
//! work itself, arms the completion queue, and sleeps until an interrupt.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::Duration;

use tagwire_hal::{Device, Locked};

use crate::backend::Nic;
use crate::buffer::MappingCache;
use crate::deferred::{Deferred, contain};
use crate::domain::Domain;
use crate::engine::{Engine, NextTurn};

const TICK: Duration = Duration::from_millis(1);
/// Timers and health need a look this often, interrupt or not.
const LONGEST_SLEEP: Duration = Duration::from_millis(100);
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);

struct Attended {
    domain: Arc<Domain>,
    polls: u64,
    /// When `polls` was last seen to change.
    polled_at: Duration,
}

struct Shared {
    nic: Arc<Nic>,
    /// It may outlast every endpoint, so it is swept from here.
    cache: Option<Arc<MappingCache>>,
    attended: Mutex<Vec<Attended>>,
    stop: AtomicBool,
    /// Dropped after the NIC.
    _listing: Arc<dyn Send + Sync>,
}

pub(crate) struct Helper {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

impl Helper {
    pub(crate) fn spawn(
        nic: &Arc<Nic>,
        cache: Option<Arc<MappingCache>>,
        listing: Arc<impl Send + Sync + 'static>,
    ) -> io::Result<Self> {
        let shared = Arc::new(Shared {
            nic: Arc::clone(nic),
            cache,
            attended: Mutex::default(),
            stop: false.into(),
            _listing: listing,
        });
        let theirs = Arc::clone(&shared);
        let thread = tagwire_hal::spawn_without_signals("tagwire-helper", move || theirs.run())?;
        Ok(Self { shared, thread: Some(thread) })
    }

    pub(crate) fn attend(&self, domain: &Arc<Domain>) {
        self.shared.attended().push(Attended {
            domain: Arc::clone(domain),
            polls: 0,
            polled_at: Duration::ZERO,
        });
        self.wake();
    }

    /// Has it look at its domains now.
    pub(crate) fn wake(&self) {
        self.shared.nic.device().wake();
        self.thread.iter().for_each(|thread| thread.thread().unpark());
    }

    /// If this is the helper's own thread, it does a round of its work and says so. A callback
    /// that waits on this thread would otherwise wait for itself.
    pub(crate) fn serve_if_current(&self) -> bool {
        let is_current = self.is_current();
        if is_current {
            let sleep = self.shared.serve().unwrap_or(TICK).min(TICK);
            self.shared.nic.device().wait_interrupt(sleep);
        }
        is_current
    }

    fn is_current(&self) -> bool {
        self.thread.as_ref().is_some_and(|own| own.thread().id() == std::thread::current().id())
    }

    /// On return, the helper no longer serves `domain`.
    pub(crate) fn dismiss(&self, domain: &Arc<Domain>) {
        self.shared.attended().retain(|it| !Arc::ptr_eq(&it.domain, domain));
    }
}

impl Drop for Helper {
    fn drop(&mut self) {
        self.shared.stop.store(true, Ordering::Release);
        self.wake();
        // A task that it ran may have held the last use of the device.
        if !self.is_current() && self.thread.take().is_some_and(|thread| thread.join().is_err()) {
            tagwire_hal::error!("the helper thread had panicked");
        }
    }
}

impl Shared {
    fn attended(&self) -> Locked<'_, Vec<Attended>> {
        Locked::new(&self.attended)
    }

    fn run(&self) {
        tagwire_hal::ask_for_prompt_turns();
        let mut next_sweep = Duration::ZERO;
        while !self.stop.load(Ordering::Acquire) {
            let now = self.nic.device().now();
            if now >= next_sweep {
                next_sweep = now + SWEEP_INTERVAL;
                self.cache.iter().for_each(|cache| cache.sweep());
            }
            match self.serve() {
                Some(sleep) => self.nic.device().wait_interrupt(sleep),
                None => std::thread::park_timeout(LONGEST_SLEEP),
            }
        }
    }

    /// Looks at each domain once, and says how soon to do so again, unless none wants that.
    fn serve(&self) -> Option<Duration> {
        // Each endpoint learns of a failure from its own timer.
        let _ = self.nic.serve();
        let (now, mut due) = (self.nic.device().now(), Due::default());
        let soonest = match &mut self.attended()[..] {
            [] => Some(LONGEST_SLEEP),
            attended => attended.iter_mut().filter_map(|it| it.look(now, &mut due)).min(),
        };
        // Firmware raises no interrupt when it has answered a command about pages.
        let firmware = self.nic.has_commands_pending().then_some(TICK);
        // The user's code may open and close endpoints, so it runs without the list's lock. It
        // may also have used up a wake-up in a wait of its own, so the next round follows at once.
        let ran = (!due.deferred.is_empty()).then_some(Duration::ZERO);
        due.deferred.run();
        let run = |domain| contain(move || run_tasks(&domain));
        due.with_tasks.into_iter().filter_map(run).chain(soonest).chain(ran).chain(firmware).min()
    }
}

/// The user's code that a round has found to be due.
#[derive(Default)]
struct Due {
    deferred: Deferred,
    with_tasks: Vec<Arc<Domain>>,
}

impl Attended {
    /// Serves the domain if nobody else does, and says how soon to look again, unless it is not to.
    fn look(&mut self, now: Duration, due: &mut Due) -> Option<Duration> {
        let polls = self.domain.polls();
        if std::mem::replace(&mut self.polls, polls) != polls {
            self.polled_at = now;
        }
        if !self.domain.is_handed_over() {
            if !self.domain.has_background_progress() {
                return None;
            }
            if now < self.polled_at + TICK {
                return Some(TICK);
            }
        }
        let serve = |engine: &mut Engine| {
            (engine.serve_unattended(self.domain.polls()), engine.completions().tasks_due())
        };
        let ((next, tasks_due), deferred) = self.domain.deferring(serve).unwrap_or_default();
        due.deferred.append(deferred);
        if tasks_due > 0 {
            due.with_tasks.push(Arc::clone(&self.domain));
        }
        Some(match next {
            NextTurn::Now => Duration::ZERO,
            NextTurn::Soon => TICK,
            NextTurn::OnInterrupt => LONGEST_SLEEP,
        })
    }
}

/// Runs the tasks that are due, and says how soon to look again.
fn run_tasks(domain: &Arc<Domain>) -> Duration {
    let before = domain.with(|engine| engine.receives_posted());
    domain.run_tasks();
    // A new receive may have found its message at once. Other tasks that are due only try again.
    let only_trying = domain
        .with(|engine| engine.completions().tasks_due() > 0 && engine.receives_posted() == before);
    if only_trying { TICK } else { Duration::ZERO }
}
