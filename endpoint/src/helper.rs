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
        self.shared.nic.device().wake();
    }

    /// On return, the helper no longer touches `domain`.
    pub(crate) fn dismiss(&self, domain: &Arc<Domain>) {
        self.shared.charges().retain(|charge| !Arc::ptr_eq(&charge.domain, domain));
    }
}

impl Drop for Helper {
    fn drop(&mut self) {
        self.shared.stop.store(true, Ordering::Release);
        self.shared.nic.device().wake();
        if self.thread.take().is_some_and(|thread| thread.join().is_err()) {
            log::error!("the helper thread had panicked");
        }
    }
}

impl Shared {
    fn charges(&self) -> MutexGuard<'_, Vec<Charge>> {
        self.charges.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn run(&self) {
        let device = self.nic.device();
        while !self.stop.load(Ordering::Acquire) {
            // Each endpoint learns of a failure from its own timer.
            let _ = self.nic.serve();
            let now = device.now();
            let sleep = self.charges().iter_mut().map(|charge| charge.look(now)).min();
            device.wait_interrupt(sleep.unwrap_or(LONGEST_SLEEP));
        }
    }
}

impl Charge {
    /// Serves the domain if nobody else does, and says how soon to look again.
    fn look(&mut self, now: Duration) -> Duration {
        let polls = self.domain.polls();
        if std::mem::replace(&mut self.polls, polls) != polls {
            self.polled_at = now;
        }
        if now < self.polled_at + TICK && !self.domain.has_sleepers() {
            return TICK;
        }
        let more = !self.domain.is_poisoned() && self.domain.with(Engine::serve_unattended);
        if more { Duration::ZERO } else { LONGEST_SLEEP }
    }
}
