//! A completion queue. It has no size: completions stay in their contexts until they are read.

mod calls;
mod failures;

use std::collections::VecDeque;
use std::ffi::{c_char, c_int, c_void};
use std::pin::pin;
use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Poll, Waker};

use tagwire::Completion;
use tagwire::plumbing::BiasedLock;

pub use self::calls::open;
use crate::addresses::NOBODY;
use crate::alarm::Alarm;
use crate::boundary::{Errno, Result};
use crate::domain::Domain;
use crate::info::MAX_ERROR_TEXT;
use crate::object::{Head, Object};
use crate::source::{Entry, Failure, Report, Source, bare};
use crate::sys::*;

struct State {
    sources: Vec<Arc<Source>>,
    /// The only source, if there is no descriptor to look after.
    plain: Option<Arc<Source>>,
    /// The source that is read first, so that a busy one starves no other.
    first: usize,
    /// Failures, the results of peeks, and whatever was taken from a context for a counter's sake.
    backlog: VecDeque<Report>,
    /// The backlog has had only peeks since it was empty, and the sources no turn. They get the
    /// next, or a loop of peeks would starve them.
    overdue: bool,
    /// That of the last failure, for a caller who gave no room for it.
    text: Box<[c_char; MAX_ERROR_TEXT]>,
}

#[repr(C)]
pub struct Queue {
    head: Head<fid_cq>,
    state: BiasedLock<State>,
    alarm: Alarm,
    signalled: AtomicBool,
    /// It stands in where an endpoint was given none, so nobody will read it.
    unread: bool,
    domain: Arc<Domain>,
}

// SAFETY: it begins with its header.
unsafe impl Object for Queue {
    unsafe fn control(&self, command: c_int, argument: *mut c_void) -> Result {
        // SAFETY: as the caller promises.
        unsafe { self.alarm.control(command, argument) }
    }
}

/// The caller's arrays, for entries of format `F`.
#[derive(Clone, Copy)]
struct Output<F> {
    entries: *mut F,
    senders: *mut fi_addr_t,
    room: usize,
    filled: usize,
}

impl<F: Copy> Output<F> {
    /// # Safety
    /// `entries` has `room` places, and so has `senders` unless it is null.
    #[inline(always)]
    unsafe fn new(entries: *mut c_void, senders: *mut fi_addr_t, room: usize) -> Self {
        Self { entries: entries.cast(), senders, room, filled: 0 }
    }

    #[inline(always)]
    fn is_full(&self) -> bool {
        self.filled == self.room
    }

    #[inline(always)]
    fn push(&mut self, entry: Entry, sender: impl FnOnce() -> fi_addr_t) {
        assert!(!self.is_full());
        // SAFETY: the arrays have this place, and every format is the beginning of `Entry`.
        unsafe {
            self.entries.add(self.filled).write(std::mem::transmute_copy(&entry));
            if !self.senders.is_null() {
                self.senders.add(self.filled).write(sender());
            }
        }
        self.filled += 1;
    }
}

impl Queue {
    fn new(domain: Arc<Domain>, head: fid_cq, wait: fi_wait_obj) -> Result<Self> {
        let (sources, backlog, text) = (Vec::new(), VecDeque::new(), Box::new([0; MAX_ERROR_TEXT]));
        Ok(Self {
            head: Head::new(head),
            state: BiasedLock::new(State {
                sources,
                plain: None,
                first: 0,
                backlog,
                overdue: false,
                text,
            }),
            alarm: Alarm::new(wait)?,
            signalled: false.into(),
            unread: head.ops.is_null(),
            domain,
        })
    }

    /// A queue for operations that are only counted.
    pub fn unread(domain: &Arc<Domain>) -> Result<Self> {
        let head = fid_cq { fid: Self::fid(FI_CLASS_CQ, null_mut()), ops: null_mut() };
        Self::new(Arc::clone(domain), head, FI_WAIT_NONE)
    }

    pub fn attach(&self, source: &Arc<Source>) -> Result {
        self.alarm.watch(&source.context)?;
        self.state.with(|state| {
            state.sources.push(Arc::clone(source));
            self.note_sources(state);
        });
        self.alarm.ring();
        Ok(())
    }

    pub fn detach(&self, source: &Arc<Source>) {
        self.state.with(|state| {
            state.sources.retain(|other| !Arc::ptr_eq(other, source));
            self.note_sources(state);
        });
    }

    fn note_sources(&self, state: &mut State) {
        let is_plain = state.sources.len() == 1 && !self.alarm.has_descriptor();
        (state.first, state.plain) = (0, is_plain.then(|| Arc::clone(&state.sources[0])));
    }

    /// Adds an entry that no context has.
    #[inline]
    pub fn push(&self, report: Report) {
        self.state.with(|state| self.keep(&mut state.backlog, report));
    }

    /// Adds the entry of a peek that found nothing. A loop of them is common, and copying
    /// an entry that has just been put together stalls, so this one starts as a constant.
    #[inline(always)]
    pub fn push_miss(&self, context: *mut c_void) {
        const MISS: Report = Report {
            entry: bare(null_mut(), FI_RECV | FI_TAGGED),
            sender: NOBODY,
            failure: Some(Failure::NoMessage),
        };
        if !self.unread {
            self.state.with(|state| {
                state.backlog.push_back_mut(MISS).entry.op_context = context;
                self.alarm.ring();
            });
        }
    }

    #[inline]
    fn keep(&self, backlog: &mut VecDeque<Report>, report: Report) {
        if !self.unread {
            backlog.push_back(report);
            self.alarm.ring();
        }
    }

    /// Makes progress, and moves all of a source's completions to the backlog.
    /// Its next one will wake `waker`.
    pub fn collect(&self, source: &Source, waker: Option<&Waker>) {
        self.state.with(|state| {
            state.overdue = false;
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
            Some(mut task) => pin!(source.context.next()).poll(&mut task),
            None => source.context.poll().map_or(Poll::Pending, Poll::Ready),
        };
        let Poll::Ready(completion) = next else { return false };
        source.report(completion).into_iter().for_each(|report| self.keep(backlog, report));
        true
    }

    /// Whether there is an entry to read. If not, the next will wake `waker`.
    fn has_entry(&self, state: &mut State, waker: Option<&Waker>) -> bool {
        let State { sources, backlog, overdue, .. } = state;
        *overdue &= !backlog.is_empty();
        for source in sources {
            while backlog.is_empty() && self.collect_one(backlog, source, waker) {}
        }
        !backlog.is_empty()
    }

    /// Says whether the caller may sleep on the descriptor.
    pub fn prepare_to_sleep(&self) -> bool {
        self.state.with(|state| {
            if state.backlog.is_empty() {
                self.alarm.quieten();
            }
            let idle =
                !self.has_entry(state, None) && !self.signalled.swap(false, Ordering::AcqRel);
            state.sources.iter().filter(|_| idle).for_each(|source| source.context.hand_over());
            idle
        })
    }

    /// Like [`Queue::read`], where there is one source, no backlog and nothing unusual.
    #[inline(always)]
    fn read_express<F: Copy>(&self, mut output: Output<F>) -> Option<Result<usize>> {
        self.state.with_bias(
            #[inline(always)]
            |state| {
                let source = state.plain.as_deref().filter(|_| output.room > 0)?;
                let done = state.backlog.is_empty()
                    && source.context.poll_each_express(
                        #[inline(always)]
                        |completion| self.put(source, completion, &mut state.backlog, &mut output),
                    );
                state.overdue &= !done;
                done.then_some(if output.filled > 0 {
                    Ok(output.filled)
                } else {
                    Err(Errno(FI_EAGAIN))
                })
            },
        )
    }

    #[inline(never)]
    fn read<F: Copy>(&self, output: &mut Output<F>) -> Result<usize> {
        // A loop of peeks comes here with each miss.
        let failure_is_next = self.state.with_bias(|state| {
            Some(!state.overdue && state.backlog.front().is_some_and(|next| next.failure.is_some()))
        });
        if failure_is_next == Some(true) { Err(Errno(FI_EAVAIL)) } else { self.read_any(output) }
    }

    #[inline(never)]
    fn read_any<F: Copy>(&self, output: &mut Output<F>) -> Result<usize> {
        self.state.with(
            #[inline(always)]
            |state| {
                self.read_all(state, output);
                match state.backlog.front() {
                    _ if output.filled > 0 => Ok(output.filled),
                    None => {
                        self.alarm.quieten();
                        Err(Errno(FI_EAGAIN))
                    }
                    Some(Report { failure: Some(_), .. }) => Err(Errno(FI_EAVAIL)),
                    Some(_) => Ok(0),
                }
            },
        )
    }

    /// Gives the caller a completion, or keeps it if it is a failure. Says whether to go on.
    #[inline(always)]
    fn put<F: Copy>(
        &self,
        source: &Source,
        completion: Completion,
        backlog: &mut VecDeque<Report>,
        output: &mut Output<F>,
    ) -> bool {
        let succeed = |entry, peer| output.push(entry, || source.number_of(peer));
        match source.translate(completion, succeed) {
            Some(failure) => {
                self.keep(backlog, failure);
                false
            }
            None => !output.is_full(),
        }
    }

    #[inline(always)]
    fn read_all<F: Copy>(&self, state: &mut State, output: &mut Output<F>) {
        if output.room == 0 {
            self.has_entry(state, None);
            return;
        }
        let held = state.backlog.len();
        if std::mem::take(&mut state.overdue) || held == 0 {
            for _ in 0..state.sources.len() {
                state.first =
                    if state.first + 1 < state.sources.len() { state.first + 1 } else { 0 };
                let source = &*state.sources[state.first];
                source.context.poll_each_general(
                    #[inline(always)]
                    |completion| self.put(source, completion, &mut state.backlog, output),
                );
                if output.is_full() || state.backlog.len() > held {
                    break;
                }
            }
        }
        while !output.is_full()
            && let Some(report) = self.pop(state, false)
        {
            output.push(report.entry, || report.sender);
        }
    }

    /// Takes the oldest of the backlog, if whether it has `failed` is as given.
    #[inline(always)]
    fn pop(&self, state: &mut State, failed: bool) -> Option<Report> {
        let report = state.backlog.pop_front_if(|next| next.failure.is_some() == failed)?;
        if state.backlog.is_empty() {
            state.overdue = true;
            self.alarm.quieten();
        }
        Some(report)
    }

    fn wait<F: Copy>(&self, output: &mut Output<F>, timeout: c_int) -> Result<usize> {
        let look = |waker: Option<&Waker>| {
            let ready = waker.is_none() || self.state.with(|state| self.has_entry(state, waker));
            match if ready { self.read(output) } else { Err(Errno(FI_EAGAIN)) } {
                Err(Errno(FI_EAGAIN)) if !self.signalled.swap(false, Ordering::AcqRel) => {
                    // Another thread took the entry, so nothing is set to wake this one.
                    if ready && waker.is_some() {
                        self.alarm.ring();
                    }
                    None
                }
                outcome => Some(outcome),
            }
        };
        self.alarm.wait(timeout, look)?.unwrap_or(Err(Errno(FI_EAGAIN)))
    }
}
