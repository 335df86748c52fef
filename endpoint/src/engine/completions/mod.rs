//! Operations that have ended, until the application reads them: each context's queue, the
//! futures and the tasks. An operation holds its place under the limits for that long.
//!
//! Wakers and destructors are the user's code. They are only collected here, for whoever holds
//! the lock to run after leaving it.

mod queue;
mod tasks;

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::Waker;

use hashbrown::{HashMap, HashSet};
use slab::Slab;
use tagwire_hal::Signal;

use self::queue::FinishedQueue;
pub(crate) use self::tasks::{Callback, Turn};
use self::tasks::{Outcome, Tasks};
use crate::deferred::Deferred;
use crate::engine::handles::{AssociationId, ContextId, FutureId, Handle, TaskId, WeakContext};
use crate::engine::index::Key;
use crate::engine::table::{SideTable, Table};
use crate::wakers::Wakers;
use crate::{Buffer, Completion, Envelope, Error, Kind, Limit, Limits, Peer, Stats};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Reader {
    Queue,
    /// The token is its [`FutureId`].
    Future,
    /// It is a claim that was dropped.
    #[default]
    Nobody,
}

/// Where an operation's completion goes.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Ticket {
    token: u64,
    context: ContextId,
    reader: Reader,
}

impl Ticket {
    #[inline]
    pub(crate) fn new(context: ContextId, token: u64) -> Self {
        Self { token, context, reader: Reader::Queue }
    }

    pub(crate) fn for_nobody(context: ContextId) -> Self {
        Self { token: 0, context, reader: Reader::Nobody }
    }

    #[inline]
    pub(crate) fn context(self) -> ContextId {
        self.context
    }

    pub(crate) fn is_future(self) -> bool {
        self.reader == Reader::Future
    }

    /// What the caller can cancel it by, if it has a token of the caller's.
    pub(crate) fn token(self) -> Option<Key> {
        (self.reader == Reader::Queue).then_some(Key::Token(self.context, self.token))
    }
}

/// The limit that an operation counts under.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Place {
    /// None, though it keeps its context's queue in being.
    #[default]
    Unlimited,
    Receive,
    Send(AssociationId),
    /// The window of the peer that wrote it.
    Notice(AssociationId),
}

/// How an operation has ended.
pub(crate) struct Ending<'a> {
    pub(crate) kind: Kind,
    pub(crate) place: Place,
    pub(crate) message: Envelope,
    /// It is left empty.
    pub(crate) buffer: &'a mut Buffer,
    pub(crate) error: Option<Box<Error>>,
}

/// A completion that has not been read.
struct Finished {
    token: u64,
    kind: Kind,
    place: Place,
    message: Envelope,
    buffer: Buffer,
    error: Option<Box<Error>>,
}

impl Default for Finished {
    fn default() -> Self {
        let (token, place, buffer, error) = Default::default();
        Self { token, kind: Kind::Send, place, message: Envelope::BLANK, buffer, error }
    }
}

impl Finished {
    /// It must own nothing.
    #[inline]
    fn fill(&mut self, token: u64, Ending { kind, place, message, buffer, error }: Ending<'_>) {
        let filled = Self { token, kind, place, message, buffer: buffer.take(), error };
        std::mem::forget(std::mem::replace(self, filled));
    }

    /// It owns nothing afterwards.
    #[inline]
    fn take(&mut self) -> Completion {
        let Envelope { peer, tag, len, data, data_high, tagged } = self.message;
        let result = match self.error.take() {
            None => Ok(Envelope { peer, tag, len, data, data_high, tagged }),
            Some(error) => Err(*error),
        };
        Completion { kind: self.kind, token: self.token, result, buffer: self.buffer.take() }
    }

    /// Whom it names. An inject or a receive that has failed has no message to say so.
    fn peer(&self) -> Peer {
        match self.error.as_deref() {
            Some(&Error::Peer { peer, .. }) => peer,
            _ => self.message.peer,
        }
    }

    /// The error by which a message of the application's may not have arrived.
    fn loss(&self) -> Option<&Error> {
        self.error.as_deref().filter(|error| match self.kind {
            Kind::Send | Kind::Write | Kind::Inject | Kind::Atomic | Kind::FetchAtomic => true,
            Kind::Task => {
                matches!(error, Error::Peer { .. } | Error::AccessDenied(_) | Error::InDoubt(_))
            }
            _ => false,
        })
    }
}

/// A context's operations whose completions have not been read.
#[derive(Default)]
struct Held {
    /// Claims count too.
    receives: usize,
    others: usize,
}

impl Held {
    #[inline]
    fn release(&mut self, place: Place, unread: &mut SideTable<AssociationId, Unread>) {
        match place {
            Place::Receive => return self.receives -= 1,
            Place::Unlimited => {}
            Place::Send(association) => unread[association].sends -= 1,
            Place::Notice(association) => unread[association].notices -= 1,
        }
        self.others -= 1;
    }
}

#[derive(Default)]
struct ContextState {
    generation: u32,
    queue: FinishedQueue,
    held: Held,
    /// Whether a completion may need more than to be queued.
    is_watched: bool,
    /// The application has dropped it. It stays until its operations have ended.
    is_retired: bool,
    /// The task whose own context this is.
    task: Option<TaskId>,
    wakers: Wakers,
    signal: Option<Arc<Signal>>,
    is_raised: bool,
    /// Whether it is in line for notices.
    takes_notices: bool,
}

impl ContextState {
    fn is_idle(&self) -> bool {
        self.held.receives == 0 && self.held.others == 0
    }

    fn set_signal(&mut self, raised: bool) {
        if let Some(signal) = &self.signal
            && std::mem::replace(&mut self.is_raised, raised) != raised
        {
            if raised { signal.raise() } else { signal.lower() }
        }
    }
}

enum FutureSlot {
    Awaited(Option<Waker>),
    Ready(Finished, ContextId),
    Dropped,
}

/// An association's completions that have not been read, or that are yet to come.
#[derive(Default)]
struct Unread {
    sends: usize,
    notices: usize,
}

pub(crate) struct Completions {
    limits: Limits,
    contexts: Table<ContextId, ContextState>,
    generation: u32,
    unread: SideTable<AssociationId, Unread>,
    futures: Slab<FutureSlot>,
    tasks: Tasks,
    /// Who takes peers' notices of writes. The first does, and the others stand in line.
    notice_readers: VecDeque<(WeakContext, u64)>,
    /// Those that came while there was none.
    early_notices: Vec<(AssociationId, Envelope)>,
    /// The writers of those that this call has handed out.
    writers: Vec<AssociationId>,
    /// The contexts that hear of peers that come and go, with their tokens.
    peer_watchers: HashMap<ContextId, u64>,
    deferred: Deferred,
    /// Whether there is user's code to run, a task has fallen due, or a notice has been read.
    needs_follow_up: bool,
    /// Messages that failed with no completion that anybody will read.
    undelivered: u64,
    stats: Stats,
}

impl Completions {
    pub(crate) fn new(limits: Limits) -> Self {
        Self {
            limits,
            contexts: Table::default(),
            generation: 0,
            unread: SideTable::default(),
            futures: Slab::new(),
            tasks: Tasks::default(),
            notice_readers: VecDeque::new(),
            early_notices: Vec::new(),
            writers: Vec::new(),
            peer_watchers: HashMap::new(),
            deferred: Deferred::default(),
            needs_follow_up: false,
            undelivered: 0,
            stats: Stats::default(),
        }
    }

    pub(crate) fn stats(&self) -> Stats {
        let unread = self.contexts.iter().map(|(_, context)| context.queue.len() as u64);
        Stats { unread_completions: unread.sum(), ..self.stats }
    }

    fn all_unread(&self) -> impl Iterator<Item = &Finished> {
        let queued = self.contexts.iter().flat_map(|(_, context)| context.queue.iter());
        queued.chain(self.futures.iter().filter_map(|(_, slot)| match slot {
            FutureSlot::Ready(finished, _) => Some(finished),
            _ => None,
        }))
    }

    /// Messages that may not have arrived, and of which no completion that was read has said so.
    pub(crate) fn undelivered(&self) -> u64 {
        let messages = self.all_unread().filter(|finished| finished.kind != Kind::Task);
        self.undelivered + messages.filter_map(Finished::loss).count() as u64
    }

    /// The indexes of the peers that unread completions name.
    pub(crate) fn named_peers(&self) -> HashSet<usize> {
        self.all_unread().map(|finished| finished.peer().index()).collect()
    }

    #[inline]
    pub(crate) fn needs_follow_up(&self) -> bool {
        self.needs_follow_up
    }

    /// The user's code that has fallen due.
    pub(crate) fn take_deferred(&mut self) -> Deferred {
        self.needs_follow_up = false;
        std::mem::take(&mut self.deferred)
    }

    pub(crate) fn defer(&mut self) -> &mut Deferred {
        self.needs_follow_up = true;
        &mut self.deferred
    }

    // Limits.

    pub(crate) fn add_association(&mut self, id: AssociationId) {
        self.unread.reset(id);
    }

    /// Whether any completion still counts under this association.
    pub(crate) fn has_unread_of(&self, id: AssociationId) -> bool {
        self.unread[id].sends > 0 || self.has_notices_of(id)
    }

    pub(crate) fn has_notices_of(&self, id: AssociationId) -> bool {
        self.unread[id].notices > 0
    }

    pub(crate) fn send_room(&self, id: Option<AssociationId>) -> usize {
        self.limits.sends - id.map_or(0, |id| self.unread[id].sends)
    }

    pub(crate) fn receive_room(&self, context: ContextId) -> usize {
        self.limits.receives - self.contexts[context].held.receives
    }

    /// Gives an operation its place, which it keeps until its completion is read.
    #[inline]
    pub(crate) fn admit(&mut self, context: ContextId, place: Place) -> Result<(), Box<Error>> {
        let state = &mut self.contexts[context];
        match place {
            Place::Receive if state.held.receives == self.limits.receives => {
                return Err(self.try_again(Limit::Receives));
            }
            Place::Receive => state.held.receives += 1,
            Place::Send(association) => {
                let unread = &mut self.unread[association].sends;
                if *unread == self.limits.sends {
                    return Err(self.try_again(Limit::Sends));
                }
                *unread += 1;
                state.held.others += 1;
            }
            Place::Unlimited | Place::Notice(_) => state.held.others += 1,
        }
        Ok(())
    }

    /// Gives a place back.
    #[inline]
    pub(crate) fn release(&mut self, context: ContextId, place: Place) {
        self.contexts[context].held.release(place, &mut self.unread);
    }

    #[cold]
    pub(crate) fn try_again(&mut self, limit: Limit) -> Box<Error> {
        *match limit {
            Limit::Sends => &mut self.stats.again_sends,
            Limit::Receives => &mut self.stats.again_receives,
            Limit::Injects => &mut self.stats.again_injects,
        } += 1;
        self.tasks.note_miss();
        Error::TryAgain(limit).boxed()
    }

    // Completing.

    /// Ends an operation that has been admitted.
    #[inline(always)]
    pub(crate) fn complete(&mut self, ticket: Ticket, ending: Ending<'_>) {
        let state = &mut self.contexts[ticket.context];
        if ticket.reader == Reader::Queue && !state.is_watched {
            return state.queue.push().fill(ticket.token, ending);
        }
        let mut finished = Finished::default();
        finished.fill(ticket.token, ending);
        self.deliver(ticket, finished);
    }

    #[inline(never)]
    fn deliver(&mut self, ticket: Ticket, finished: Finished) {
        match ticket.reader {
            Reader::Queue => self.announce(ticket.context, finished),
            Reader::Nobody => self.discard(ticket.context, finished),
            Reader::Future => {
                let (id, ready) = (
                    FutureId::from(ticket.token as u32),
                    FutureSlot::Ready(finished, ticket.context),
                );
                match std::mem::replace(&mut self.futures[id.index()], ready) {
                    FutureSlot::Awaited(waker) => self.defer().wake(waker),
                    FutureSlot::Ready(..) | FutureSlot::Dropped => _ = self.drop_future(id),
                }
            }
        }
    }

    /// Queues a completion, and tells whoever waits for one.
    fn announce(&mut self, context: ContextId, finished: Finished) {
        let state = &mut self.contexts[context];
        if state.is_retired {
            return self.discard(context, finished);
        }
        *state.queue.push() = finished;
        state.set_signal(true);
        state.is_watched = state.task.is_some() || state.signal.is_some();
        self.needs_follow_up |= !state.wakers.is_empty();
        self.deferred.wake(state.wakers.drain());
        state.task.into_iter().for_each(|task| self.schedule(task));
    }

    /// Ends an operation whose completion nobody will read. A failure to deliver is still told.
    fn discard(&mut self, context: ContextId, finished: Finished) {
        self.release(context, finished.place);
        match (finished.loss(), self.contexts[context].task) {
            (Some(error), Some(task)) => self.set_outcome(task, Err(error.clone())),
            (Some(_), None) => self.undelivered += 1,
            (None, _) => {}
        }
        self.defer().drop_later(finished);
        self.remove_if_unused(context);
    }

    /// Adds a completion that no operation has held a place for.
    fn report(&mut self, context: ContextId, finished: Finished) {
        self.contexts[context].held.others += 1;
        self.announce(context, finished);
    }

    /// A name for `context` that may outlast it.
    #[inline]
    pub(crate) fn downgrade(&self, context: ContextId) -> WeakContext {
        WeakContext::new(context, self.contexts[context].generation)
    }

    fn state_of(&self, context: WeakContext) -> Option<&ContextState> {
        let state = self.contexts.get(context.id());
        state.filter(|state| WeakContext::new(context.id(), state.generation) == context)
    }

    /// Gives an inject the completion that it has only if it fails.
    #[cold]
    pub(crate) fn fail_inject(&mut self, context: WeakContext, error: Error) {
        if self.state_of(context).is_none() {
            return self.undelivered += 1;
        }
        let (token, error) = (Completion::INJECTED, Some(Box::new(error)));
        self.report(
            context.id(),
            Finished { token, kind: Kind::Inject, error, ..Finished::default() },
        );
    }

    /// A peer has written to our memory.
    pub(crate) fn add_notice(&mut self, from: AssociationId, message: Envelope) {
        self.unread[from].notices += 1;
        let Some(&(reader, token)) = self.notice_readers.front() else {
            return self.early_notices.push((from, message));
        };
        let (kind, place) = (Kind::Notice, Place::Notice(from));
        self.report(reader.id(), Finished { token, kind, place, message, ..Finished::default() });
    }

    pub(crate) fn take_notices(&mut self, context: WeakContext, token: u64) {
        if !std::mem::replace(&mut self.contexts[context.id()].takes_notices, true) {
            self.notice_readers.push_back((context, token));
        }
        for (from, notice) in std::mem::take(&mut self.early_notices) {
            self.unread[from].notices -= 1;
            self.add_notice(from, notice);
        }
    }

    /// Passes a context's notices, the unread ones too, to the next in line.
    pub(crate) fn give_up_notices(&mut self, context: ContextId) {
        if !std::mem::take(&mut self.contexts[context].takes_notices) {
            return;
        }
        // Those that have left the line are taken out when they reach its front, or fill it.
        let mut line = std::mem::take(&mut self.notice_readers);
        let stands = |&(reader, _): &_| self.state_of(reader).is_some_and(|it| it.takes_notices);
        while line.pop_front_if(|reader| !stands(reader)).is_some() {}
        if line.len() > 2 * self.contexts.capacity() {
            line.retain(stands);
        }
        self.notice_readers = line;
        for _ in 0..self.contexts[context].queue.len() {
            let queue = &mut self.contexts[context].queue;
            let finished = queue.pop().map(std::mem::take).unwrap_or_default();
            if let Place::Notice(from) = finished.place {
                self.release(context, finished.place);
                self.add_notice(from, finished.message);
            } else {
                *queue.push() = finished;
            }
        }
    }

    /// Has a context hear of arrivals and departures. A new one first hears who is `present`.
    pub(crate) fn watch_peers(&mut self, ticket: Ticket, present: impl Iterator<Item = Peer>) {
        if self.peer_watchers.insert(ticket.context, ticket.token).is_none() {
            present
                .for_each(|peer| self.report_peer_to((ticket.context, ticket.token), peer, None));
        }
    }

    /// A peer has arrived, or has left with a `departure`.
    pub(crate) fn report_peer(&mut self, peer: Peer, departure: Option<&Error>) {
        for watcher in Vec::from_iter(self.peer_watchers.iter().map(|(&id, &token)| (id, token))) {
            self.report_peer_to(watcher, peer, departure);
        }
    }

    fn report_peer_to(&mut self, (id, token): (ContextId, u64), peer: Peer, why: Option<&Error>) {
        let kind = if why.is_some() { Kind::Departure } else { Kind::Arrival };
        let (message, error) = (Envelope { peer, ..Envelope::BLANK }, why.cloned().map(Box::new));
        self.report(id, Finished { token, kind, message, error, ..Finished::default() });
    }

    // Contexts.

    pub(crate) fn add_context(&mut self) -> WeakContext {
        self.generation = self.generation.wrapping_add(1);
        let (id, state) = self.contexts.occupy();
        state.generation = self.generation;
        WeakContext::new(id, self.generation)
    }

    /// Throws a context's completions away from now on.
    pub(crate) fn retire_context(&mut self, context: ContextId) {
        self.give_up_notices(context);
        self.peer_watchers.remove(&context);
        let state = &mut self.contexts[context];
        let (mut queue, mut wakers) =
            (std::mem::take(&mut state.queue), std::mem::take(&mut state.wakers));
        self.defer().wake(wakers.drain());
        while let Some(finished) = queue.pop() {
            self.discard(context, std::mem::take(finished));
        }
        let state = &mut self.contexts[context];
        (state.is_retired, state.is_watched, state.signal) = (true, true, None);
        self.remove_if_unused(context);
    }

    /// A task completes once its own context has gone.
    fn remove_if_unused(&mut self, context: ContextId) {
        let state = &self.contexts[context];
        if state.is_retired
            && state.is_idle()
            && let Some(task) = std::mem::take(self.contexts.vacate(context)).task
        {
            let (ticket, outcome) = self.tasks.remove(task);
            let (mut buffer, error) = match outcome {
                Ok(buffer) => (buffer, None),
                Err(error) => (Buffer::default(), Some(Box::new(error))),
            };
            let (message, buffer) =
                (Envelope { len: buffer.size(), ..Envelope::BLANK }, &mut buffer);
            self.complete(
                ticket,
                Ending { kind: Kind::Task, place: Place::Unlimited, message, buffer, error },
            );
        }
    }

    pub(crate) fn has_receives(&self, context: ContextId) -> bool {
        self.contexts[context].held.receives > 0
    }

    #[inline]
    pub(crate) fn is_empty(&self, context: ContextId) -> bool {
        self.contexts[context].queue.is_empty()
    }

    /// Hands a context's oldest completion to `reader`.
    #[inline(always)]
    pub(crate) fn pop<R>(
        &mut self,
        context: ContextId,
        reader: impl FnOnce(Completion) -> R,
    ) -> Option<R> {
        let state = &mut self.contexts[context];
        let Some(finished) = state.queue.pop() else {
            if state.is_raised {
                state.set_signal(false);
            }
            return None;
        };
        if let Place::Notice(writer) = finished.place {
            std::hint::cold_path();
            self.writers.push(writer);
            self.needs_follow_up = true;
        }
        state.held.release(finished.place, &mut self.unread);
        Some(reader(finished.take()))
    }

    /// Hands them to `reader`, for as long as it says to go on.
    #[inline(always)]
    pub(crate) fn pop_while(&mut self, context: ContextId, reader: impl FnMut(Completion) -> bool) {
        // Most polls find nothing, and are spared what the loop has to set up.
        #[inline(never)]
        fn pop_all(
            this: &mut Completions,
            id: ContextId,
            mut reader: impl FnMut(Completion) -> bool,
        ) {
            while this.pop(id, &mut reader) == Some(true) {}
        }
        let state = &self.contexts[context];
        if !state.queue.is_empty() || state.is_raised {
            pop_all(self, context, reader);
        }
    }

    /// The writer of each notice that has been read since the last call.
    pub(crate) fn take_writers(&mut self) -> Vec<AssociationId> {
        std::mem::take(&mut self.writers)
    }

    /// Whether a thread, a future or a task may be asleep until something completes.
    pub(crate) fn is_awaited(&self) -> bool {
        let is_watched = |it: &ContextState| !it.wakers.is_empty() || it.signal.is_some();
        !self.futures.is_empty()
            || self.has_tasks()
            || self.contexts.iter().any(|it| is_watched(it.1))
    }

    /// Has `signal` raised whenever the context has completions.
    pub(crate) fn watch_with_signal(&mut self, context: ContextId, signal: Arc<Signal>) {
        let state = &mut self.contexts[context];
        (state.signal, state.is_watched) = (Some(signal), true);
        if !state.queue.is_empty() {
            state.set_signal(true);
        }
    }

    /// Takes `waker`, to be woken by the context's next completion, unless it has its like.
    pub(crate) fn watch(&mut self, context: ContextId, waker: &mut Option<Waker>) {
        let state = &mut self.contexts[context];
        state.wakers.add(waker);
        state.is_watched = true;
    }

    /// Gives a waker back if it has not been woken.
    pub(crate) fn unwatch(&mut self, context: ContextId, waker: &Waker) -> Option<Waker> {
        self.contexts[context].wakers.remove(waker)
    }

    // Futures.

    /// A future, and the ticket of the operation that it is to be for.
    pub(crate) fn add_future(&mut self, context: ContextId) -> (FutureId, Ticket) {
        let index = self.futures.insert(FutureSlot::Awaited(None));
        ((index as u32).into(), Ticket { token: index as u64, context, reader: Reader::Future })
    }

    /// Its operation was refused.
    pub(crate) fn remove_future(&mut self, id: FutureId) {
        self.futures.remove(id.index());
    }

    /// Gives the completion and ends the future, or else swaps `waker` with the one that it has.
    pub(crate) fn poll_future(
        &mut self,
        id: FutureId,
        waker: &mut Option<Waker>,
    ) -> Option<Completion> {
        if let FutureSlot::Awaited(old) = &mut self.futures[id.index()] {
            std::mem::swap(old, waker);
            return None;
        }
        let FutureSlot::Ready(mut finished, context) = self.futures.remove(id.index()) else {
            return None;
        };
        self.release(context, finished.place);
        self.remove_if_unused(context);
        Some(Completion { token: 0, ..finished.take() })
    }

    /// Nobody waits any more. If a receive has taken a message, that goes to its context.
    pub(crate) fn drop_future(&mut self, id: FutureId) -> Option<Waker> {
        match std::mem::replace(&mut self.futures[id.index()], FutureSlot::Dropped) {
            FutureSlot::Awaited(waker) => return waker,
            FutureSlot::Ready(finished, context) => {
                self.futures.remove(id.index());
                if finished.kind == Kind::Receive && finished.message.peer != Peer::NOBODY {
                    self.announce(context, Finished { token: Completion::ABANDONED, ..finished });
                } else {
                    self.discard(context, finished);
                }
            }
            FutureSlot::Dropped => {}
        }
        None
    }

    // Tasks.

    pub(crate) fn start_task(&mut self, callback: Callback, ticket: Ticket) {
        let own = self.add_context();
        let task = self.tasks.insert(callback, ticket, own);
        let state = &mut self.contexts[own.id()];
        (state.task, state.is_watched) = (Some(task), true);
        self.contexts[ticket.context].held.others += 1;
        self.schedule(task);
    }

    fn schedule(&mut self, task: TaskId) {
        self.tasks.schedule(task);
        self.needs_follow_up = true;
    }

    pub(crate) fn schedule_all_tasks(&mut self) {
        self.tasks.parked().into_iter().for_each(|task| self.schedule(task));
    }

    #[inline]
    pub(crate) fn tasks_due(&self) -> usize {
        self.tasks.due()
    }

    /// Whether any task's callback still exists.
    pub(crate) fn has_tasks(&self) -> bool {
        self.tasks.alive() > 0
    }

    /// A probe has found nothing, so a task that made it is to be called again.
    #[inline]
    pub(crate) fn note_miss(&mut self) {
        self.tasks.note_miss();
    }

    pub(crate) fn begin_turn(&mut self) -> Option<Turn> {
        self.tasks.begin_turn()
    }

    /// Takes back the callback of a task that goes on, or that `must_end` in its next turn.
    pub(crate) fn end_turn(&mut self, task: TaskId, callback: Callback, must_end: bool) {
        let has_missed = self.tasks.end_turn(task, callback);
        let own = &self.contexts[self.tasks.context_of(task).id()];
        // Unless a completion is what it waits for, only trying again can tell.
        if own.is_idle() || !own.queue.is_empty() || has_missed || must_end {
            self.schedule(task);
        }
    }

    /// A task's callback is gone. Gives its context, which the caller is to drop.
    pub(crate) fn end_task(&mut self, task: TaskId, outcome: Outcome) -> ContextId {
        self.tasks.end();
        self.set_outcome(task, outcome);
        self.tasks.context_of(task).id()
    }

    fn set_outcome(&mut self, task: TaskId, outcome: Outcome) {
        let displaced = self.tasks.set_outcome(task, outcome);
        self.defer().drop_later(displaced);
    }
}
