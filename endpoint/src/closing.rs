//! An endpoint's last steps: delivering what it has accepted, and parting from its peers.

use std::io::Write;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{self, Poll, Waker};
use std::thread::JoinHandle;
use std::time::Duration;

use tagwire_hal::{Device as _, Locked, spawn_without_signals};

use crate::domain::Domain;
use crate::engine::Engine;
use crate::host::Host;
use crate::inspect::Subject;

/// How many messages may not have arrived, once that is known, and who waits to hear it.
type Ending = Mutex<(Option<u64>, Option<Waker>)>;

/// A close that is under way.
#[derive(Clone)]
pub(crate) struct Closing {
    endpoint: Arc<Subject>,
    /// When it gives up on the peers that are left, until it has.
    deadline: Option<Duration>,
    prints_stats: bool,
    ending: Arc<Ending>,
}

impl Closing {
    pub(crate) fn begin(endpoint: &Arc<Subject>, timeout: Duration, prints_stats: bool) -> Self {
        endpoint.domains().iter().for_each(|domain| domain.with(Engine::begin_close));
        let deadline = Some(endpoint.host().nic.device().now().saturating_add(timeout));
        Self { endpoint: Arc::clone(endpoint), deadline, prints_stats, ending: Arc::default() }
    }

    pub(crate) fn endpoint(&self) -> &Arc<Subject> {
        &self.endpoint
    }

    /// Acts on the progress that has been made, and makes none. At the end it counts the messages that
    /// may not have arrived.
    pub(crate) fn advance(&mut self) -> Option<u64> {
        let (host, domains) = (self.endpoint.host(), self.endpoint.domains());
        if let Some(deadline) = self.deadline {
            // Domains may be each other's peers, so each gets its turn.
            let is_open = domains.iter().filter(|domain| !domain.advance_close()).count() > 0;
            if is_open && host.nic.device().now() < deadline {
                return None;
            }
            domains.iter().for_each(|domain| domain.with(Engine::abandon_peers));
            self.deadline = None;
        }
        // No new connection can begin, and commands and revocations have deadlines, so this ends.
        if domains.iter().any(|domain| domain.with(|engine| engine.awaits_nic())) {
            return None;
        }
        let count = |domain: &Arc<Domain>| domain.with(|it| it.completions().undelivered());
        let undelivered = domains.iter().map(count).sum();
        self.prints_stats.then(|| self.print_stats(host));
        host.dismiss(domains);
        let (_, waker) =
            std::mem::replace(&mut *Locked::new(&self.ending), (Some(undelivered), None));
        waker.into_iter().for_each(Waker::wake);
        Some(undelivered)
    }

    /// Blocks until it has ended.
    pub(crate) fn wait(mut self) -> u64 {
        let (endpoint, mut undelivered) = (Arc::clone(&self.endpoint), None);
        endpoint.host().wait_until(endpoint.domains(), Duration::MAX, || {
            endpoint.domains().iter().for_each(|domain| domain.poll(|_| ()));
            undelivered = self.advance();
            undelivered.is_some()
        });
        undelivered.expect("the wait has no timeout")
    }

    /// Has a thread do the waiting, or the simulation that the endpoint is in.
    pub(crate) fn in_background(self) -> impl Future<Output = u64> {
        let (ending, mut thread) = (Arc::clone(&self.ending), None);
        if self.endpoint.host().simulation.is_none() {
            let theirs = self.clone();
            thread = spawn_without_signals("tagwire-close", move || _ = theirs.wait()).ok();
        }
        if thread.is_none() {
            self.unless_simulated().map(Self::wait);
        }
        Closed { ending, thread }
    }

    /// A simulation has one thread, so it takes over the close of one of its programs.
    pub(crate) fn unless_simulated(self) -> Option<Self> {
        match self.endpoint.host().simulation {
            Some(simulation) => simulation.take_over(self),
            None => Some(self),
        }
    }

    fn print_stats(&self, host: &Host) {
        let mut line = serde_json::json!(self.endpoint.stats());
        line["device"] = host.device.to_string().into();
        // One write, so that the lines of several ranks do not mix.
        let _ = std::io::stderr().write_all(format!("{line}\n").as_bytes());
    }
}

struct Closed {
    ending: Arc<Ending>,
    thread: Option<JoinHandle<()>>,
}

impl Future for Closed {
    type Output = u64;

    fn poll(self: Pin<&mut Self>, task: &mut task::Context<'_>) -> Poll<u64> {
        let mut waker = Some(task.waker().clone());
        let ending = &mut *Locked::new(&self.ending);
        std::mem::swap(&mut ending.1, &mut waker);
        ending.0.map_or(Poll::Pending, Poll::Ready)
    }
}

impl Drop for Closed {
    /// The process may be about to end, and its messages must not end with it.
    fn drop(&mut self) {
        let is_other = |it: &JoinHandle<()>| it.thread().id() != std::thread::current().id();
        _ = self.thread.take().filter(is_other).map(JoinHandle::join);
    }
}
