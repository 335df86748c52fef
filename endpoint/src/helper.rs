//! The thread that keeps a device's endpoints going while nobody polls them.
//!
//! An application never says that it has stopped polling. So while it polls,
//! the helper looks at a counter once a tick. After a quiet tick it does the
//! work itself, arms the completion queue, and sleeps until an interrupt.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;
use std::time::Duration;

use tagwire_hal::Device;

use crate::backend::Nic;
use crate::domain::Domain;
use crate::engine::Engine;

const TICK: Duration = Duration::from_millis(1);
/// Timers and health need a look this often, interrupt or not.
const LONGEST_SLEEP: Duration = Duration::from_millis(100);

struct Charge {
    domain: Arc<Domain>,
    polls: u64,
    /// When `polls` was last seen to change.
    polled_at: Duration,
}

struct Shared {
    nic: Arc<Nic>,
    charges: Mutex<Vec<Charge>>,
    stop: AtomicBool,
}

pub(crate) struct Helper {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

impl Helper {
    pub(crate) fn spawn(nic: &Arc<Nic>) -> io::Result<Self> {
        let shared = Arc::new(Shared {
            nic: Arc::clone(nic),
            charges: Mutex::default(),
            stop: false.into(),
        });
        let theirs = Arc::clone(&shared);
        let thread = std::thread::Builder::new()
            .name("tagwire-helper".into())
            .spawn(move || theirs.run())?;
        Ok(Self { shared, thread: Some(thread) })
    }

    pub(crate) fn attend(&self, domain: &Arc<Domain>) {
        self.shared.charges().push(Charge {
            domain: Arc::clone(domain),
            polls: 0,
            polled_at: Duration::ZERO,
        });
        self.wake();
    }

    /// Has it look at its charges now.
    pub(crate) fn wake(&self) {
        self.shared.nic.device().wake();
        self.thread.iter().for_each(|thread| thread.thread().unpark());
    }

    /// On return, the helper no longer serves `domain`.
    pub(crate) fn dismiss(&self, domain: &Arc<Domain>) {
        self.shared.charges().retain(|charge| !Arc::ptr_eq(&charge.domain, domain));
    }
}

impl Drop for Helper {
    fn drop(&mut self) {
        self.shared.stop.store(true, Ordering::Release);
        self.wake();
        // A task that it ran may have held the last use of the device.
        let other = self.thread.take_if(|other| other.thread().id() != std::thread::current().id());
        if other.is_some_and(|thread| thread.join().is_err()) {
            log::error!("the helper thread had panicked");
        }
    }
}

impl Shared {
    fn charges(&self) -> MutexGuard<'_, Vec<Charge>> {
        self.charges.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn run(&self) {
        tagwire_hal::ask_for_prompt_turns();
        let device = self.nic.device();
        let mut with_tasks = Vec::new();
        while !self.stop.load(Ordering::Acquire) {
            // Each endpoint learns of a failure from its own timer.
            let _ = self.nic.serve();
            let now = device.now();
            let look = |charge: &mut Charge| charge.look(now, &mut with_tasks);
            let soonest = match &mut self.charges()[..] {
                [] => Some(LONGEST_SLEEP),
                charges => charges.iter_mut().filter_map(look).min(),
            };
            // Callbacks may open and close endpoints, so they run without the list's lock.
            match with_tasks.drain(..).map(|domain| run_tasks(&domain)).chain(soonest).min() {
                Some(sleep) => device.wait_interrupt(sleep),
                None => std::thread::park_timeout(LONGEST_SLEEP),
            }
        }
    }
}

impl Charge {
    /// Serves the domain if nobody else does, and says how soon to look again, unless it is not to.
    fn look(&mut self, now: Duration, with_tasks: &mut Vec<Arc<Domain>>) -> Option<Duration> {
        let polls = self.domain.polls();
        if std::mem::replace(&mut self.polls, polls) != polls {
            self.polled_at = now;
        }
        if !self.domain.is_handed_over() {
            if !self.domain.background.load(Ordering::Acquire) {
                return None;
            }
            if now < self.polled_at + TICK {
                return Some(TICK);
            }
        }
        let serve = |engine: &mut Engine| (engine.serve_unattended(), engine.tasks_due());
        let (more, tasks_due) = self.domain.unless_poisoned(serve).unwrap_or_default();
        if tasks_due > 0 {
            with_tasks.push(Arc::clone(&self.domain));
        }
        Some(if more { Duration::ZERO } else { LONGEST_SLEEP })
    }
}

/// Runs the tasks that are due, and says how soon to look again.
fn run_tasks(domain: &Arc<Domain>) -> Duration {
    let before = domain.with(|engine| engine.receives_posted());
    domain.run_tasks();
    // A new receive may have found its message at once. Other tasks that are due only try again.
    let only_trying =
        domain.with(|engine| engine.tasks_due() > 0 && engine.receives_posted() == before);
    if only_trying { TICK } else { Duration::ZERO }
}
