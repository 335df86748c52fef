//! A completion queue. It has no size: completions stay in their contexts until they are read.

mod calls;
mod failures;
mod output;
mod signals;

use std::collections::VecDeque;
use std::ffi::{c_int, c_void};
use std::pin::pin;
use std::ptr::null_mut;
use std::sync::Arc;
use std::task::{Poll, Waker};

use tagwire::plumbing::BiasedLock;

pub use self::calls::open;
use self::failures::ErrorWriter;
use self::output::Output;
use self::signals::Signals;
use crate::domain::Domain;
use crate::errno::{Errno, Result, explanation};
use crate::job::{end_rank, open_mpi};
use crate::object::{Head, Object};
use crate::report::{Failure, Report};
use crate::source::Source;
use crate::sys::*;
use crate::wait::{OnSignal, WaitObject};

struct State {
    sources: Vec<Arc<Source>>,
    /// The source that was read last, so that a busy one starves no other.
    last: usize,
    /// Failures, the results of peeks, and whatever had to leave its context before it was read.
    backlog: VecDeque<Report>,
    /// The backlog has had only peeks since it was empty, and the sources no turn. They get the
    /// next, or a loop of peeks would starve them.
    sources_due: bool,
    errors: ErrorWriter,
}

#[repr(C)]
pub struct Queue {
    head: Head<fid_cq>,
    state: BiasedLock<State>,
    wait: WaitObject,
    signals: Signals,
    /// It stands in where an endpoint was given none, so nobody will read it.
    unread: bool,
    /// Open MPI follows the context of every failure, and an inject's has none.
    needs_contexts: bool,
    _domain: Arc<Domain>,
}

// SAFETY: it begins with its header.
unsafe impl Object for Queue {
    type Header = fid_cq;

    unsafe fn control(&self, command: c_int, argument: *mut c_void) -> Result {
        // SAFETY: as the caller promises.
        unsafe { self.wait.control(command, argument) }
    }
}

impl Queue {
    fn new(domain: Arc<Domain>, head: fid_cq, wait: fi_wait_obj) -> Result<Self> {
        let state = State {
            sources: Vec::new(),
            last: 0,
            backlog: VecDeque::new(),
            sources_due: false,
            errors: ErrorWriter::new(domain.api_version()),
        };
        Ok(Self {
            head: Head::new(head),
            state: BiasedLock::new(state),
            wait: WaitObject::new(wait)?,
            signals: Signals::default(),
            unread: head.ops.is_null(),
            needs_contexts: open_mpi::is_starting(),
            _domain: domain,
        })
    }

    /// A queue for operations that are only counted.
    pub fn unread(domain: &Arc<Domain>) -> Result<Self> {
        let head = fid_cq { fid: Self::fid(FI_CLASS_CQ, null_mut()), ops: null_mut() };
        Self::new(Arc::clone(domain), head, FI_WAIT_NONE)
    }

    pub fn attach(&self, source: &Arc<Source>) -> Result {
        self.wait.watch(source.context())?;
        self.state.with(|state| state.sources.push(Arc::clone(source)));
        self.wait.notify();
        Ok(())
    }

    pub fn detach(&self, source: &Arc<Source>) {
        self.state.with(|state| state.sources.retain(|other| !Arc::ptr_eq(other, source)));
    }

    /// Adds an entry that no context has.
    #[inline]
    pub fn push(&self, report: Report) {
        self.state.with(|state| self.keep(&mut state.backlog, report));
    }

    #[inline]
    fn keep(&self, backlog: &mut VecDeque<Report>, report: Report) {
        if self.unread {
            return log_unread(report);
        }
        backlog.push_back(report);
        self.wait.notify();
    }

    /// Makes progress, and moves all of a source's completions to the backlog.
    /// Its next one will wake `waker`.
    pub fn collect(&self, source: &Source, waker: Option<&Waker>) {
        self.state.with(|state| {
            state.sources_due = false;
            while self.collect_one(&mut state.backlog, source, waker) {}
        });
    }

    fn collect_one(
        &self,
        backlog: &mut VecDeque<Report>,
        source: &Source,
        waker: Option<&Waker>,
    ) -> bool {
        let next = match waker.map(std::task::Context::from_waker) {
            Some(mut task) => pin!(source.context().next()).poll(&mut task),
            None => source.context().poll().map_or(Poll::Pending, Poll::Ready),
        };
        let Poll::Ready(completion) = next else { return false };
        source.report(completion).into_iter().for_each(|report| self.keep(backlog, report));
        true
    }

    /// Whether there is an entry to read. If not, the next will wake `waker`.
    #[inline(never)]
    fn has_entry(&self, state: &mut State, waker: Option<&Waker>) -> bool {
        let State { sources, backlog, sources_due, .. } = state;
        *sources_due &= !backlog.is_empty();
        for source in sources {
            while backlog.is_empty() && self.collect_one(backlog, source, waker) {}
        }
        !backlog.is_empty()
    }

    /// Says whether the caller may sleep on the descriptor.
    pub fn prepare_to_sleep(&self) -> bool {
        self.state.with(|state| {
            if state.backlog.is_empty() {
                self.wait.reset();
            }
            let idle = !self.has_entry(state, None) && !self.signals.take(self.signals.count());
            state.sources.iter().filter(|_| idle).for_each(|source| source.context().hand_over());
            idle
        })
    }

    fn signal(&self) {
        self.signals.send();
        self.wait.notify();
    }

    #[inline(always)]
    fn read<F: Copy>(&self, output: &mut Output<F>) -> Result<usize> {
        self.state.with(
            #[inline(always)]
            |state| {
                if output.is_full() {
                    self.has_entry(state, None);
                } else if std::mem::take(&mut state.sources_due) || state.backlog.is_empty() {
                    self.read_sources(state, output);
                }
                if !state.backlog.is_empty() {
                    self.read_backlog(state, output);
                }
                match state.backlog.front() {
                    _ if output.filled() > 0 => Ok(output.filled()),
                    None => {
                        self.wait.reset();
                        Err(Errno(FI_EAGAIN))
                    }
                    Some(Report { failure: Some(_), .. }) => Err(Errno(FI_EAVAIL)),
                    Some(_) => Ok(0),
                }
            },
        )
    }

    /// Gives the caller the successes at the front of the backlog.
    #[inline(never)]
    fn read_backlog<F: Copy>(&self, state: &mut State, output: &mut Output<F>) {
        while !output.is_full()
            && let Some(report) = state.backlog.front_mut()
            && let sender = report.identify(output.wants_senders())
            && report.failure.is_none()
        {
            output.push(report.entry, sender);
            self.pop(state);
        }
    }

    /// Gives the caller the sources' successes, until it has no room or one must wait, as a
    /// failure does.
    #[inline(always)]
    fn read_sources<F: Copy>(&self, state: &mut State, output: &mut Output<F>) {
        let State { sources, last, backlog, .. } = state;
        let held = backlog.len();
        for _ in 0..sources.len() {
            *last = if *last + 1 < sources.len() { *last + 1 } else { 0 };
            let source = &*sources[*last];
            source.context().poll_under_lock(
                #[inline(always)]
                |completion| {
                    let succeed = |entry, peer| match source.number_of(peer, output.wants_senders())
                    {
                        Some(sender) => {
                            output.push(entry, sender);
                            None
                        }
                        None => Some(source.success(entry, peer)),
                    };
                    let Some(report) = source.translate(completion, succeed) else {
                        return !output.is_full();
                    };
                    self.keep(backlog, report);
                    false
                },
            );
            if output.is_full() || backlog.len() > held {
                break;
            }
        }
    }

    /// # Safety
    /// `place` is an error entry of the caller's version.
    #[inline]
    unsafe fn read_failure(&self, place: *mut fi_cq_err_entry) -> Result<usize> {
        self.state.with(|state| {
            if state.backlog.is_empty() {
                self.has_entry(state, None);
            }
            state.backlog.front_mut().map(|next| next.identify(false));
            let next = state.backlog.front().filter(|next| next.failure.is_some());
            let next = next.ok_or(Errno(FI_EAGAIN))?;
            if let Some(Failure::Other(error)) = &next.failure
                && (self.needs_contexts && next.entry.op_context.is_null())
            {
                log::error!("a message was not delivered: {}", explanation(error));
                end_rank("crash on that");
            }
            // SAFETY: as the caller promises.
            unsafe { state.errors.write(next, place) };
            self.pop(state);
            Ok(1)
        })
    }

    /// Drops the oldest of the backlog.
    #[inline]
    fn pop(&self, state: &mut State) {
        state.backlog.pop_front();
        if state.backlog.is_empty() {
            state.sources_due = true;
            self.wait.reset();
        }
    }

    fn wait<F: Copy>(&self, output: &mut Output<F>, timeout: c_int) -> Result<usize> {
        let signals = self.signals.count();
        let look = |waker: Option<&Waker>| {
            let ready = waker.is_none() || self.state.with(|state| self.has_entry(state, waker));
            match if ready { self.read(output) } else { Err(Errno(FI_EAGAIN)) } {
                Err(Errno(FI_EAGAIN)) if !self.signals.take(signals) => {
                    // Another thread took the entry, so nothing is set to wake this one.
                    if ready && waker.is_some() {
                        self.wait.notify();
                    }
                    None
                }
                outcome => Some(outcome),
            }
        };
        self.wait.wait(timeout, OnSignal::Return, look)?.unwrap_or(Err(Errno(FI_EAGAIN)))
    }
}

/// Logs what an entry that nobody will read says, if a counter does not say it too.
#[cold]
fn log_unread(report: Report) {
    let remedy = "bind a completion queue to the endpoint to be told";
    match report.failure {
        Some(Failure::Other(error)) => log::warn!("an operation failed ({remedy}): {error}"),
        None if report.entry.flags & FI_REMOTE_CQ_DATA != 0 => {
            log::warn!("a peer sent remote data, which only an entry can hold; {remedy}");
        }
        _ => {}
    }
}
