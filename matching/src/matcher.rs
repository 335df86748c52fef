//! Matching, with a NIC's tag list kept in step.
//!
//! Two rules make the pairing independent of what the NIC holds:
//!
//! 1. A receive goes to the NIC only if no older receive that is not there
//!    could take its message.
//! 2. The count of unexpected messages that the NIC is told includes a message
//!    only once it is queued, or the removal of the receive that took it is on
//!    its way. Until the counts agree, the NIC does not use new entries, so a
//!    receive posted while its message was in flight cannot match twice.

use std::collections::VecDeque;

use crate::chain::Chain;
use crate::posted::Posted;
use crate::slots::{Slot, Slots};
use crate::unexpected::Unexpected;
use crate::{Label, Pattern};

/// The NIC's count has 16 bits, and must be answered long before it wraps.
const MAX_UNREPORTED: u16 = 16384;

/// A change that the NIC must make to its list. The NIC must get them in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ListOp<E> {
    /// Add an entry.
    Append {
        /// The slot that the append after this one will fill.
        next: u16,
        /// What [`Offloader::prepare`] gave.
        entry: E,
    },
    /// Take out the entry in this slot, and answer through [`Matcher::removal_done`].
    Remove(u16),
    /// Only take note of the count, and answer through [`Matcher::sync_done`].
    Sync,
}

/// The way to a NIC's list.
pub trait Offloader {
    /// What the NIC needs to know of a receive.
    type Entry;

    /// Makes `receive` ready for `slot`. If it cannot, it stays in software for good.
    fn prepare(&mut self, receive: u32, pattern: &Pattern, slot: u16) -> Option<Self::Entry>;

    /// Gives the NIC `op`, with the count of unexpected messages that are dealt with.
    fn submit(&mut self, op: ListOp<Self::Entry>, handled: u16);
}

/// What became of a message that the NIC did not match.
#[derive(Debug)]
pub enum Arrival<T> {
    /// It is for this receive, and the message is handed back.
    Matched(u32, T),
    /// It waits for a receive, under this number.
    Queued(u32),
}

/// What became of an attempt to cancel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cancel {
    /// The receive is withdrawn.
    Done,
    /// The NIC has it. Either a match or [`Matcher::removal_done`] will name it.
    Pending,
    /// It is not posted: it has a message, or is being cancelled already.
    TooLate,
}

/// Receives that could have gone to the NIC but had to wait, by reason.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Declines {
    /// The list had no free slot.
    pub list_full: u64,
    /// An older receive in software could have taken their message.
    pub order: u64,
}

/// The NIC reported something that its list cannot have done.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OutOfStep;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Place {
    /// In software for good, or not posted.
    Elsewhere,
    /// In software, until it can move up.
    Candidate,
    Nic(u16),
}

/// Both queues of one matching domain, holding messages of type `M`.
///
/// Receives go by numbers that the caller chooses. Memory grows with the
/// largest, and one may be reused once its receive is matched or withdrawn.
#[derive(Debug)]
pub struct Matcher<M> {
    unexpected: Unexpected<M>,
    in_software: Posted,
    /// Keyed by slot.
    in_nic: Posted,
    candidates: Chain,
    places: Vec<Place>,
    slots: Slots,
    /// The NIC answers removals in order, without naming the slot.
    removals: VecDeque<u16>,
    handled: u16,
    reported: u16,
    syncing: bool,
    declines: Declines,
}

impl<M> Matcher<M> {
    /// Empty queues, beside a list of `tags` entries.
    pub fn new(tags: u16) -> Self {
        Self {
            unexpected: Unexpected::new(),
            in_software: Posted::default(),
            in_nic: Posted::default(),
            candidates: Chain::default(),
            places: Vec::new(),
            slots: Slots::new(tags),
            removals: VecDeque::with_capacity(tags.into()),
            handled: 0,
            reported: 0,
            syncing: false,
            declines: Declines::default(),
        }
    }

    /// The same, beside a list whose count of unexpected messages starts at `origin`.
    #[must_use]
    pub fn counting_from(self, origin: u16) -> Self {
        Self { handled: origin, reported: origin, ..self }
    }

    /// How many receives had to wait for the NIC, and why.
    pub fn declines(&self) -> Declines {
        self.declines
    }

    /// How many receives are posted.
    #[inline]
    pub fn posted(&self) -> usize {
        self.in_software.len() + self.in_nic.len()
    }

    /// How many messages are waiting.
    #[inline]
    pub fn waiting(&self) -> usize {
        self.unexpected.len()
    }

    /// The posted receives: those in the NIC, and then the others, each oldest first.
    pub fn receives(&self) -> impl Iterator<Item = (u32, Pattern)> {
        let receive_in = |slot: u32| self.slots.get(slot as u16)?.receive;
        let in_nic = self.in_nic.iter().filter_map(move |(slot, it)| Some((receive_in(slot)?, it)));
        in_nic.chain(self.in_software.iter())
    }

    /// The waiting messages, oldest first.
    pub fn messages(&self) -> impl Iterator<Item = &(Label, M)> {
        self.unexpected.iter()
    }

    /// The oldest receive in software that fits, which stays posted.
    pub fn oldest_in_software(&mut self, label: Label) -> Option<u32> {
        self.in_software.find(label)
    }

    /// The oldest waiting message that fits.
    #[inline]
    pub fn peek(&mut self, pattern: &Pattern) -> Option<(Label, &M)> {
        self.unexpected.peek(pattern)
    }

    /// Takes the oldest waiting message that fits.
    #[inline(always)]
    pub fn take(&mut self, pattern: &Pattern) -> Option<(Label, M)> {
        self.unexpected.take(pattern)
    }

    /// Takes out the message that waits under this `number`.
    pub fn retract(&mut self, number: u32) -> M {
        self.unexpected.remove(number).1
    }

    /// Frees the room that a flood of messages took, if far less is `needed` now, and says whether
    /// it did. Each message that waits is `moved` to a new number.
    pub fn compact(&mut self, needed: usize, moved: impl FnMut(&M, u32)) -> bool {
        self.unexpected.compact(needed, moved)
    }

    /// Posts a receive for which [`Matcher::take`] has just found nothing.
    /// If `offload`, it goes to the NIC as soon as it can.
    #[inline(always)]
    pub fn post(
        &mut self,
        receive: u32,
        pattern: Pattern,
        offload: bool,
        nic: &mut impl Offloader,
    ) {
        self.in_software.push(receive, pattern);
        if offload {
            self.offload(receive, nic);
        }
    }

    #[inline(never)]
    fn offload(&mut self, receive: u32, nic: &mut impl Offloader) {
        if self.places.len() <= receive as usize {
            self.places.resize(receive as usize + 1, Place::Elsewhere);
        }
        if !self.slots.has_room() {
            self.declines.list_full += 1;
        } else if self.is_shadowed(receive) {
            self.declines.order += 1;
        } else {
            return self.append(receive, nic);
        }
        self.places[receive as usize] = Place::Candidate;
        self.candidates.push(receive);
    }

    /// Rule 1.
    fn is_shadowed(&mut self, receive: u32) -> bool {
        self.in_software.is_shadowed(receive)
    }

    fn append(&mut self, receive: u32, nic: &mut impl Offloader) {
        let (pattern, slot) = (self.in_software.pattern(receive), self.slots.upcoming());
        let Some(entry) = nic.prepare(receive, &pattern, slot) else { return };
        self.in_software.remove(receive);
        self.in_nic.push(slot.into(), pattern);
        self.places[receive as usize] = Place::Nic(slot);
        self.slots.fill(receive);
        self.submit(ListOp::Append { next: self.slots.upcoming(), entry }, nic);
    }

    fn submit<O: Offloader>(&mut self, op: ListOp<O::Entry>, nic: &mut O) {
        self.reported = self.handled;
        nic.submit(op, self.handled);
    }

    /// Matches a message that the NIC did not, or queues what `keep` makes of it.
    /// It is `counted` if the NIC delivered it as unexpected.
    #[inline(always)]
    pub fn arrive<T>(
        &mut self,
        label: Label,
        message: T,
        counted: bool,
        keep: impl FnOnce(T) -> M,
        nic: &mut impl Offloader,
    ) -> Arrival<T> {
        // Rule 2 holds because the next operation, if any, is this message's removal.
        self.pass(counted);
        let next = if self.offloads_nothing() { self.in_software.take_next(label) } else { None };
        let search = || (self.posted() > 0).then(|| self.take_receive(label, nic))?;
        if let Some(receive) = next.or_else(search) {
            return Arrival::Matched(receive, message);
        }
        Arrival::Queued(self.queue(label, message, keep))
    }

    #[inline(never)]
    fn take_receive(&mut self, label: Label, nic: &mut impl Offloader) -> Option<u32> {
        // By rule 1, a receive in the NIC is older than any in software that fits too.
        if let Some(slot) = self.in_nic.find(label) {
            // The NIC passed this entry over, so it will not use it before the removal.
            let receive = self.remove_from_nic(slot as u16, nic).receive.take();
            return Some(receive.expect("a listed slot has a receive"));
        }
        self.in_software.take(label).inspect(|&receive| self.end_candidacy(receive))
    }

    #[inline(never)]
    fn queue<T>(&mut self, label: Label, message: T, keep: impl FnOnce(T) -> M) -> u32 {
        self.unexpected.push(label, keep(message))
    }

    /// Whether no receive is in the NIC, or waits to go there.
    #[inline(always)]
    fn offloads_nothing(&self) -> bool {
        self.in_nic.is_empty() && self.candidates.len() == 0
    }

    /// Takes note of a message. [`Matcher::arrive`] does so for those that it is given.
    /// It is `counted` if the NIC delivered it as unexpected.
    #[inline(always)]
    pub fn pass(&mut self, counted: bool) {
        self.handled = self.handled.wrapping_add(counted.into());
    }

    #[inline]
    fn end_candidacy(&mut self, receive: u32) {
        if let Some(place @ Place::Candidate) = self.places.get_mut(receive as usize) {
            *place = Place::Elsewhere;
            self.candidates.remove(receive);
        }
    }

    fn remove_from_nic(&mut self, slot: u16, nic: &mut impl Offloader) -> &mut Slot {
        self.in_nic.remove(slot.into());
        self.removals.push_back(slot);
        self.submit(ListOp::Remove(slot), nic);
        let state = self.slots.get_mut(slot).expect("a listed slot exists");
        state.removing = true;
        if let Some(receive) = state.receive {
            self.places[receive as usize] = Place::Elsewhere;
        }
        state
    }

    /// Tries to withdraw a receive.
    pub fn cancel(&mut self, receive: u32, nic: &mut impl Offloader) -> Cancel {
        if let Some(&Place::Nic(slot)) = self.places.get(receive as usize) {
            self.remove_from_nic(slot, nic);
            return Cancel::Pending;
        }
        self.end_candidacy(receive);
        if self.in_software.remove(receive) { Cancel::Done } else { Cancel::TooLate }
    }

    /// The NIC has matched the entry in `slot`. Gives its receive, which keeps
    /// the slot until [`Matcher::release`].
    pub fn consumed(&mut self, slot: u16) -> Result<u32, OutOfStep> {
        let state = self.slots.get_mut(slot).filter(|state| !state.matched).ok_or(OutOfStep)?;
        let receive = state.receive.ok_or(OutOfStep)?;
        state.matched = true;
        if !state.removing {
            self.in_nic.remove(slot.into());
            self.places[receive as usize] = Place::Elsewhere;
        }
        Ok(receive)
    }

    /// The receive of `slot`, between [`Matcher::consumed`] and [`Matcher::release`].
    pub fn consumer(&mut self, slot: u16) -> Option<u32> {
        self.slots.get_mut(slot).filter(|state| state.matched)?.receive
    }

    /// The NIC has finished with the consumed entry in `slot`. Gives its receive.
    pub fn release(&mut self, slot: u16) -> Result<u32, OutOfStep> {
        let state = self.slots.get_mut(slot).filter(|state| state.matched).ok_or(OutOfStep)?;
        let receive = state.receive.take().ok_or(OutOfStep)?;
        self.slots.free_if_settled(slot);
        Ok(receive)
    }

    /// The NIC has answered the oldest removal. Gives the receive that is now
    /// withdrawn, if the removal was a cancel and came in time.
    pub fn removal_done(&mut self, success: bool) -> Result<Option<u32>, OutOfStep> {
        let slot = self.removals.pop_front().ok_or(OutOfStep)?;
        let state = self.slots.get_mut(slot).ok_or(OutOfStep)?;
        let given_away = state.receive.is_none() && !state.matched;
        if (success && state.matched) || (!success && given_away) {
            return Err(OutOfStep);
        }
        state.removing = false;
        let withdrawn = state.receive.take_if(|_| success);
        self.slots.free_if_settled(slot);
        Ok(withdrawn)
    }

    /// Whether the NIC may still hold an entry that is no longer posted.
    pub fn has_removals_pending(&self) -> bool {
        !self.removals.is_empty()
    }

    /// The NIC has answered a sync.
    pub fn sync_done(&mut self) {
        self.syncing = false;
    }

    /// Moves waiting receives up, and reports the count if the NIC needs it.
    /// To be called after each batch of arrivals, matches and cancels.
    #[inline(always)]
    pub fn settle(&mut self, nic: &mut impl Offloader) {
        if self.candidates.len() > 0 {
            self.move_up(nic);
        }
        let unreported = self.handled.wrapping_sub(self.reported);
        let limit = if self.in_nic.is_empty() { MAX_UNREPORTED } else { 1 };
        if unreported >= limit && !self.syncing {
            self.syncing = true;
            self.submit(ListOp::Sync, nic);
        }
    }

    #[inline(never)]
    fn move_up(&mut self, nic: &mut impl Offloader) {
        while self.slots.has_room()
            && let Some(receive) = self.candidates.first()
            && !self.is_shadowed(receive)
        {
            self.end_candidacy(receive);
            self.append(receive, nic);
        }
    }
}
