//! One-sided reads, writes and atomic operations, and their order.
//!
//! A NIC fails both queue pairs when it refuses an access. So transfers have a *requester* queue
//! pair of their own, and a *responder* at the peer, made on first use and again after each
//! refusal. Messages never notice. The notice of a write follows its completion, as a message.
//!
//! A peer's transfers are posted in order on that one queue pair, and its NIC carries them out in
//! order, except that a READ may see later requests. Reads and writes that a failure has cut short
//! are posted again, unless that could break their order. An atomic operation never is.

mod arithmetic;
mod counts;
mod notify;
mod update;

use std::collections::{BTreeSet, VecDeque};

use tagwire_driver::Atomics;
use tagwire_hal::Span;
use tagwire_ring::codes::syndrome;
use tagwire_ring::wqe::{Operation, Width};

pub(crate) use self::counts::RemoteCounts;
use self::notify::NotifyWindow;
use self::update::Update;
use crate::buffer::{Body, Loan, Purpose};
use crate::counter::RegionCounters;
use crate::engine::completions::{Ending, Place, Ticket};
use crate::engine::handles::{AssociationId, ContextId, TransferId, WrContext};
use crate::engine::index::{self, KeyIndex, Keyed};
use crate::engine::lower::Lower;
use crate::engine::peers::{PeerRef, Peers};
use crate::engine::protocol::{Control, Violation, require};
use crate::engine::stamp::Stamp;
use crate::engine::table::{SideTable, Table};
use crate::engine::transport::BOUNCE_LEN;
use crate::inspect::{Outgoing, OutgoingKind, Wait};
use crate::{Atomic, Buffer, Envelope, Error, Key, Kind, PeerFailure, Stats};

/// What a caller asks to be moved.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Access {
    pub(crate) kind: Kind,
    pub(crate) key: Key,
    pub(crate) offset: u64,
    /// The data of a write's notice.
    pub(crate) notice: Option<u64>,
}

impl Access {
    pub(crate) const FENCE: Self =
        Self { kind: Kind::Flush, key: Key::NONE, offset: 0, notice: None };

    pub(crate) fn check(&self, len: usize) -> Result<(), Box<Error>> {
        let why = "no region is that long; count offsets from its start";
        if Key::can_reach(self.offset, len) { Ok(()) } else { Err(Error::Invalid(why).boxed()) }
    }
}

/// How far the messages before a fence are known to have come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Messages {
    #[default]
    Unknown,
    /// A request follows them, whose completion will tell.
    Followed,
    Arrived,
}

/// A read, a write, an atomic operation, or a fence that holds back those behind it.
struct Transfer {
    loan: Loan,
    /// A fence may have none.
    ticket: Option<Ticket>,
    to: PeerRef,
    access: Access,
    /// Its bytes that have been posted, and that are in place.
    posted: usize,
    done: usize,
    /// An atomic operation keeps count here instead.
    update: Option<Update>,
    /// Only for a fence.
    messages: Messages,
    began: Stamp,
}

impl Transfer {
    fn is_fence(&self) -> bool {
        self.access.kind == Kind::Flush
    }

    fn is_wholly_posted(&self) -> bool {
        self.update
            .as_ref()
            .map_or(self.posted == self.loan.buffer.size(), Update::is_wholly_posted)
    }

    /// Posts its next request, if it has one and there is room.
    fn post_next(&mut self, lower: &mut Lower) -> Option<()> {
        let Self { loan, access, posted, update, to, .. } = self;
        if let Some(update) = update {
            let ((offset, request), body) = (update.next()?, Body::Bounced(update.width().size()));
            let operation =
                Operation::Atomic(access.key.at(access.offset + offset as u64), request);
            let mut slot = lower.transport.reserve_transfer(to.association, body)?;
            slot.post(operation, &[], body, WrContext::Transfer(0));
            update.on_posted();
            return Some(());
        }
        let (place, size) = (lower.memory.registration(loan), loan.buffer.size());
        let len = place.map_or(BOUNCE_LEN, |_| lower.memory.max_message()).min(size - *posted);
        let remote = access.key.at(access.offset + *posted as u64);
        let (operation, body) = match (access.kind, place) {
            (Kind::Flush, _) => return None,
            (Kind::Read, _) if len == 0 => (Operation::Read(remote), Body::Inline(&[])),
            (Kind::Read, None) => (Operation::Read(remote), Body::Bounced(len)),
            (Kind::Read, Some(place)) => (
                Operation::Read(remote),
                Body::Registered(lower.memory.segment(place, *posted, len)),
            ),
            _ => (Operation::Write(remote), lower.memory.gather(loan, *posted..*posted + len, 0)),
        };
        let mut slot = lower.transport.reserve_transfer(to.association, body)?;
        slot.post(operation, &[], body, WrContext::Transfer(len as u32));
        *posted += len;
        Some(())
    }

    /// Its oldest request, for `len` bytes, has succeeded. Says whether that was its last.
    fn on_success(
        &mut self,
        atomics: Option<Atomics>,
        len: usize,
        bounce: Option<Span<'_>>,
    ) -> bool {
        let Self { loan, access, done, update, .. } = self;
        if let (Some(update), Some(atomics), Some(result)) = (update, atomics, bounce) {
            let found = atomics.found(update.width(), result);
            let (mut four, mut eight) = ((found as u32).to_ne_bytes(), found.to_ne_bytes());
            let bytes = if update.width() == Width::Four { &mut four[..] } else { &mut eight };
            if let Some(offset) = update.on_result(found) {
                loan.buffer.fill(offset, bytes.into());
            }
            return update.is_done();
        }
        if let Some(bounce) = bounce.filter(|_| access.kind == Kind::Read) {
            loan.buffer.fill(*done, bounce.part(0, len));
        }
        *done += len;
        *done == loan.buffer.size()
    }

    /// Gives its completion, if it is to have one. It owns nothing afterwards.
    fn complete(&mut self, lower: &mut Lower, error: Option<Error>) {
        let Self { loan, ticket, to, access, update, .. } = self;
        let Some(ticket) = ticket.take() else { return };
        let update = update.take();
        let is_in_doubt = update.as_ref().is_some_and(Update::may_have_run);
        let error = error.map(|error| if is_in_doubt { Error::InDoubt(to.peer) } else { error });
        let len = update.map_or(loan.buffer.size(), |update| update.size());
        lower.memory.release(loan, loan.buffer.size());
        let (buffer, place) = (loan.end(), Place::Send(to.association));
        let message = Envelope { peer: to.peer, len, ..Envelope::BLANK }.with_data(access.notice);
        let ending =
            Ending { kind: access.kind, place, message, buffer, error: error.map(Box::new) };
        lower.completions.complete(ticket, ending);
    }

    /// Whether a request of it that changes the peer's memory may have been carried out.
    fn may_have_changed(&self) -> bool {
        let is_begun_write = self.access.kind == Kind::Write && self.posted > 0;
        is_begun_write || self.update.as_ref().is_some_and(Update::may_have_run)
    }
}

impl Default for Transfer {
    fn default() -> Self {
        let (loan, ticket, to, posted, done, update, messages, began) = Default::default();
        Self { loan, ticket, to, access: Access::FENCE, posted, done, update, messages, began }
    }
}

impl Keyed for Transfer {
    fn keys(&self) -> [Option<index::Key>; 3] {
        let context = self.ticket.map(|ticket| index::Key::Context(ticket.context()));
        [context, Some(index::Key::Association(self.to.association)), None]
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Requester {
    #[default]
    Down,
    /// Firmware is making it, or connecting it.
    InFirmware,
    /// The peer has been asked for a responder, which will expect this sequence number.
    Calling(u32),
    Up,
    /// A request has failed, and the others are being flushed. After a timeout, any of them may have
    /// been carried out long ago.
    Broken {
        has_timed_out: bool,
    },
}

/// One association's transfers, in both directions.
#[derive(Default)]
struct Channel {
    requester: Requester,
    is_making_responder: bool,
    /// The transfers that are not in place, oldest first.
    transfers: VecDeque<TransferId>,
    /// How many of them are wholly posted.
    posted: usize,
    /// A NIC may report a refusal on an earlier request than the one refused.
    /// So this many are tried again one at a time, to find the right one.
    suspects: usize,
    /// While the connection is draining, how many of them are still to end on it. To make a
    /// requester takes long, so without that a busy pool might never let one through.
    quota: Option<usize>,
    notices: NotifyWindow,
}

impl Channel {
    fn is_due(&self, position: usize) -> bool {
        position < self.quota.unwrap_or(self.transfers.len())
    }

    fn pop(&mut self) -> Option<TransferId> {
        self.remove(0)
    }

    fn remove(&mut self, position: usize) -> Option<TransferId> {
        self.quota = self.quota.map(|quota| quota - usize::from(position < quota));
        self.transfers.remove(position)
    }
}

/// Each is made on first use.
#[derive(Default)]
struct Channels(SideTable<AssociationId, Option<Box<Channel>>>);

impl Channels {
    fn of(&mut self, peer: PeerRef) -> &mut Channel {
        self.0[peer.association].get_or_insert_default()
    }

    fn get(&mut self, id: AssociationId) -> Option<&mut Channel> {
        self.0[id].as_deref_mut()
    }
}

#[derive(Default)]
pub(crate) struct Rma {
    transfers: Table<TransferId, Transfer>,
    index: KeyIndex,
    channels: Channels,
    atomics: Option<Atomics>,
    remote_counts: RemoteCounts,
    stats: Stats,
}

fn send_control(lower: &mut Lower, to: PeerRef, control: Control, context: WrContext) {
    lower.transport.send_control(to.association, &control.encode(), context);
}

impl Rma {
    /// For a NIC with these atomic operations and counted regions.
    pub(crate) fn new(atomics: Option<Atomics>, regions: RegionCounters) -> Self {
        Self { atomics, remote_counts: RemoteCounts::new(regions), ..Self::default() }
    }

    pub(crate) fn remote_counts(&self) -> &RemoteCounts {
        &self.remote_counts
    }

    pub(crate) fn stats(&self) -> Stats {
        self.stats
    }

    /// Each transfer that has not ended, and what it waits for.
    pub(crate) fn describe(&self, peers: &Peers) -> impl Iterator<Item = Outgoing> {
        self.transfers.sample().map(|transfer| {
            let to = transfer.to.association;
            let channel = self.channels.0[to].as_deref();
            let first = channel.and_then(|channel| channel.transfers.front());
            let is_in_place = transfer.done == transfer.loan.buffer.size();
            Outgoing {
                kind: match transfer.access.kind {
                    Kind::Read => OutgoingKind::Read,
                    Kind::Write => OutgoingKind::Write,
                    Kind::Flush => OutgoingKind::Fence,
                    _ => OutgoingKind::Atomic,
                },
                peer: peers.party(to),
                tag: None,
                len: transfer.update.as_ref().map_or(transfer.loan.buffer.size(), Update::size),
                age_seconds: transfer.began.age(peers.stamp()),
                waits_for: match channel {
                    Some(it)
                        if is_in_place
                            && transfer.access.notice.is_some()
                            && it.notices.has_waiting() =>
                    {
                        Wait::Notices
                    }
                    _ if first.is_some_and(|&first| self.transfers[first].is_fence()) => {
                        Wait::Fence
                    }
                    Some(Channel { requester: Requester::Up, .. }) => Wait::Acknowledgement,
                    _ => Wait::Connection,
                },
            }
        })
    }

    pub(crate) fn add_association(&mut self, id: AssociationId) {
        self.channels.0.reset(id);
    }

    /// `room` is the size of the buffer for what it fetches.
    pub(crate) fn check_atomic(
        &self,
        access: Access,
        atomic: &Atomic,
        room: usize,
    ) -> Result<(), Box<Error>> {
        let refuse = |why| Err(Error::Invalid(why).boxed());
        if self.atomics.is_none() {
            return refuse("this NIC lacks atomic operations, or the masked ones; use messages");
        }
        if access.kind == Kind::FetchAtomic && room < atomic.size() {
            return refuse("the buffer is too short for what is fetched; give it `Atomic::size`");
        }
        access.check(atomic.size())?;
        atomic.check(access.key.at(access.offset).address.get()).map_err(Error::boxed)
    }

    /// If it succeeds, it leaves `buffer` empty.
    pub(crate) fn start(
        &mut self,
        lower: &mut Lower,
        to: PeerRef,
        (access, atomic): (Access, Option<Atomic>),
        buffer: &mut Buffer,
        ticket: Option<Ticket>,
    ) -> Result<(), Box<Error>> {
        if let Some(ticket) = ticket {
            lower.completions.admit(ticket.context(), Place::Send(to.association))?;
        }
        lower.peers.begin_waiting(to.association);
        self.stats.unfinished_sends += 1;
        let ((id, transfer), len) = (self.transfers.occupy(), buffer.size());
        let (update, began) = (atomic.map(Update::new), lower.peers.stamp());
        *transfer = Transfer { ticket, to, access, update, began, ..Transfer::default() };
        transfer.loan.begin(buffer);
        match access.kind {
            Kind::Read => {
                self.stats.reads += 1;
                lower.memory.reach_if_it_pays(&mut transfer.loan, Purpose::Landing, len);
            }
            Kind::Write => {
                self.stats.writes += 1;
                lower.memory.reach_if_it_pays(&mut transfer.loan, Purpose::Source, len);
            }
            Kind::Flush => {}
            _ => self.stats.atomics += 1,
        }
        self.index.note(&self.transfers, id);
        self.channels.of(to).transfers.push_back(id);
        lower.transport.schedule(to.association);
        Ok(())
    }

    /// Whether any transfer has yet to end, on this connection if it is draining.
    pub(crate) fn has_work(&mut self, id: AssociationId) -> bool {
        self.channels.get(id).is_some_and(|channel| channel.is_due(0))
    }

    /// Whether any of the peer's notices has yet to be read.
    pub(crate) fn has_notices(&mut self, id: AssociationId) -> bool {
        self.channels.get(id).is_some_and(|channel| !channel.notices.is_read())
    }

    /// Posts what waits for a peer whose connection is up. The caller rings.
    pub(crate) fn pump(&mut self, lower: &mut Lower, to: PeerRef) {
        if !lower.peers.is_ready(to.association) {
            let channel = self.channels.of(to);
            // A fence may wait for messages, which cannot start on this connection any more.
            let unfenced =
                channel.transfers.iter().take_while(|&&id| !self.transfers[id].is_fence());
            channel.quota.get_or_insert_with(|| unfenced.count());
        }
        let Some(channel) = self.channels.get(to.association) else { return };
        let is_flushed = lower.transport.transfers_outstanding(to.association) == 0;
        if matches!(channel.requester, Requester::Broken { .. }) && is_flushed {
            self.close_requester(lower, to);
        }
        let channel = self.channels.of(to);
        match channel.requester {
            Requester::Down
                if channel.is_due(0) && !self.transfers[channel.transfers[0]].is_fence() =>
            {
                channel.requester = Requester::InFirmware;
                if let Err(error) = lower.transport.open_requester(to.association) {
                    self.fail_waiting(lower, to, &Error::device(error));
                }
            }
            Requester::Up => while self.post_next(lower, to).is_some() {},
            _ => {}
        }
    }

    /// Posts the next request of the oldest transfer that has one, if there is room.
    fn post_next(&mut self, lower: &mut Lower, to: PeerRef) -> Option<()> {
        let channel = self.channels.of(to);
        let id = channel.is_due(channel.posted).then(|| channel.transfers[channel.posted])?;
        if channel.suspects > 0 && lower.transport.transfers_outstanding(to.association) > 0 {
            return None;
        }
        self.transfers[id].post_next(lower)?;
        channel.posted += usize::from(self.transfers[id].is_wholly_posted());
        Some(())
    }

    /// Whether no transfer has been held back since the newest fence.
    pub(crate) fn ends_in_fence(&mut self, to: PeerRef) -> bool {
        let last = self.channels.get(to.association).and_then(|channel| channel.transfers.back());
        last.is_some_and(|&id| self.transfers[id].is_fence())
    }

    /// Ends the oldest fence if all before it has ended, and says whether it did. The caller knows
    /// that the messages before it wait for nothing but the peer's NIC.
    pub(crate) fn try_lift_fence(&mut self, lower: &mut Lower, to: AssociationId) -> bool {
        let Some(channel) = self.channels.get(to) else { return false };
        let oldest = channel.transfers.front().filter(|_| !channel.notices.has_waiting());
        let Some(&id) = oldest.filter(|&&id| self.transfers[id].is_fence()) else { return false };
        let messages = &mut self.transfers[id].messages;
        if *messages == Messages::Unknown {
            let is_followed = lower.transport.follow_messages(to, WrContext::Fence);
            *messages = if is_followed { Messages::Followed } else { Messages::Arrived };
        }
        let has_ended = *messages == Messages::Arrived;
        if has_ended {
            channel.pop();
            self.finish(lower, id, None);
        }
        has_ended
    }

    /// The peer's NIC has the messages before the oldest fence.
    pub(crate) fn on_messages_followed(&mut self, lower: &mut Lower, to: AssociationId) {
        if let Some(&id) = self.channels.get(to).and_then(|channel| channel.transfers.front()) {
            self.transfers[id].messages = Messages::Arrived;
            lower.transport.schedule(to);
        }
    }

    /// Handles the end of the requester's oldest request. Says whether an `error` is one that the
    /// whole connection must fail for.
    pub(crate) fn on_completion(
        &mut self,
        lower: &mut Lower,
        to: PeerRef,
        counter: u16,
        error: Option<u8>,
    ) -> Result<bool, tagwire_driver::Error> {
        let (channel, mut is_in_place) = (self.channels.of(to), false);
        let outstanding = lower.transport.transfers_outstanding(to.association);
        let is_up = channel.requester == Requester::Up;
        lower.transport.retire_transfer(to.association, counter, |context, bounce| {
            if let (true, None, WrContext::Transfer(len), Some(&id)) =
                (is_up, error, context, channel.transfers.front())
            {
                is_in_place = self.transfers[id].on_success(self.atomics, len as usize, bounce);
                channel.suspects = channel.suspects.saturating_sub(1);
            }
        })?;
        if is_in_place && let Some(id) = channel.pop() {
            // A loop has never counted as posted, and then neither has anything behind it.
            channel.posted = channel.posted.saturating_sub(1);
            self.finish_or_notify(lower, id);
        }
        Ok(error.filter(|_| is_up).is_some_and(|why| !self.recover(lower, to, why, outstanding)))
    }

    /// Says whether a new requester can go on where the one with `outstanding` requests has failed.
    #[cold]
    fn recover(&mut self, lower: &mut Lower, to: PeerRef, why: u8, outstanding: usize) -> bool {
        let channel = self.channels.of(to);
        let has_timed_out = why == syndrome::TRANSPORT_RETRY_EXC_ERR;
        channel.requester = Requester::Broken { has_timed_out };
        let is_refusal =
            matches!(why, syndrome::REMOTE_ACCESS_ERR | syndrome::REMOTE_INVAL_REQ_ERR);
        if is_refusal && outstanding == 1 {
            channel.suspects = 0;
            if let Some(id) = channel.pop() {
                self.transfers[id].update.iter_mut().for_each(Update::on_refused);
                self.finish(lower, id, Some(Error::AccessDenied(to.peer)));
            }
            return true;
        }
        channel.suspects = outstanding;
        // The responder's refusal may have been lost. If the peer is dead, its connection will tell.
        is_refusal || has_timed_out
    }

    /// What was not done will be posted again, unless it may have been done and must not be again.
    fn close_requester(&mut self, lower: &mut Lower, to: PeerRef) {
        lower.transport.close_requester(to.association);
        let channel = self.channels.of(to);
        let begun = channel.transfers.len().min(channel.posted + 1);
        // A write that came again would land behind those that it had gone before.
        let changes =
            channel.transfers.range(..begun).filter(|&&id| self.transfers[id].may_have_changed());
        let would_reorder =
            channel.requester == Requester::Broken { has_timed_out: true } && changes.count() > 1;
        (channel.requester, channel.posted) = (Requester::Down, 0);
        let mut position = 0;
        for _ in 0..begun {
            let channel = self.channels.of(to);
            let (id, transfer) =
                (channel.transfers[position], &mut self.transfers[channel.transfers[position]]);
            if transfer.may_have_changed() && (transfer.update.is_some() || would_reorder) {
                channel.remove(position);
                self.finish(lower, id, Some(Error::InDoubt(to.peer)));
            } else {
                transfer.posted = transfer.done;
                transfer.update = transfer.update.take().map(Update::restarted);
                position += 1;
            }
        }
    }

    fn fail_waiting(&mut self, lower: &mut Lower, to: PeerRef, error: &Error) {
        self.close_requester(lower, to);
        // Those behind a fence will ask for a requester again.
        while let Some(&id) = self.channels.of(to).transfers.front()
            && !self.transfers[id].is_fence()
        {
            self.channels.of(to).pop();
            self.finish(lower, id, Some(error.clone()));
        }
        lower.transport.schedule(to.association);
    }

    /// The last step of a transfer is done, or has failed.
    pub(crate) fn finish(&mut self, lower: &mut Lower, id: TransferId, error: Option<Error>) {
        let transfer = self.transfers.vacate(id);
        lower.peers.end_waiting(transfer.to.association);
        self.stats.unfinished_sends -= 1;
        transfer.complete(lower, error);
    }

    // Making the requester and the responder.

    pub(crate) fn on_requester_created(
        &mut self,
        lower: &mut Lower,
        to: PeerRef,
        qpn: Result<u32, Error>,
    ) {
        match qpn {
            Ok(qpn) => {
                let psn = lower.transport.first_psn();
                self.channels.of(to).requester = Requester::Calling(psn);
                send_control(lower, to, Control::RmaRequest { qpn, psn }, WrContext::None);
            }
            Err(error) => self.fail_waiting(lower, to, &error),
        }
    }

    pub(crate) fn on_request(
        &mut self,
        lower: &mut Lower,
        from: PeerRef,
        qpn: u32,
        psn: u32,
    ) -> Result<(), Violation> {
        if !lower.peers.is_up(from.association) {
            return Ok(());
        }
        let is_making = &mut self.channels.of(from).is_making_responder;
        require(!std::mem::replace(is_making, true), "it asks for two responders at once")?;
        if let Err(error) = lower.transport.open_responder(from.association, qpn, psn) {
            self.on_responder_created(lower, from, Err(Error::device(error)));
        }
        Ok(())
    }

    pub(crate) fn on_responder_created(
        &mut self,
        lower: &mut Lower,
        to: PeerRef,
        qpn: Result<u32, Error>,
    ) {
        self.channels.of(to).is_making_responder = false;
        let qpn =
            qpn.inspect_err(|error| tagwire_hal::warn!("refusing one-sided access: {error}")).ok();
        send_control(lower, to, Control::RmaReply { qpn }, WrContext::Reply);
    }

    pub(crate) fn on_reply(
        &mut self,
        lower: &mut Lower,
        from: PeerRef,
        qpn: Option<u32>,
    ) -> Result<(), Violation> {
        let requester = &mut self.channels.of(from).requester;
        let Requester::Calling(psn) = *requester else {
            return Err(Violation("it offers a responder that was not asked for"));
        };
        *requester = Requester::InFirmware;
        match qpn {
            _ if !lower.peers.is_up(from.association) => {}
            Some(qpn) => lower.transport.connect_requester(from.association, qpn, psn),
            None => {
                let error =
                    lower.peers.peer_error(from.association, from.peer, PeerFailure::Refused);
                self.fail_waiting(lower, from, &error);
            }
        }
        Ok(())
    }

    pub(crate) fn on_requester_connected(
        &mut self,
        lower: &mut Lower,
        to: PeerRef,
        outcome: Result<(), Error>,
    ) {
        match outcome {
            Ok(()) => self.channels.of(to).requester = Requester::Up,
            Err(error) => self.fail_waiting(lower, to, &error),
        }
        lower.transport.schedule(to.association);
    }

    // Notices.

    /// Ends a transfer whose bytes are in place, after any notice and any word to a counter.
    fn finish_or_notify(&mut self, lower: &mut Lower, id: TransferId) {
        let Transfer { to, access, ref update, .. } = self.transfers[id];
        if access.key.is_counted() {
            let fetches = matches!(access.kind, Kind::Read | Kind::FetchAtomic);
            let changes =
                access.kind != Kind::Read && !update.as_ref().is_some_and(Update::is_read);
            let word = Control::Accessed { key: access.key.into(), fetches, changes }.encode();
            let context = access.notice.map_or(WrContext::Notice(id), |_| WrContext::None);
            lower.transport.send_when_ready(to.association, &word, context);
        }
        if access.notice.is_some() {
            self.channels.of(to).notices.push(id);
            self.send_notices(lower, to);
        } else if !access.key.is_counted() {
            self.finish(lower, id, None);
        }
    }

    fn send_notices(&mut self, lower: &mut Lower, to: PeerRef) {
        while let Some(id) = self.channels.of(to).notices.pop() {
            let Transfer { loan, access, .. } = &self.transfers[id];
            let (data, len) = (access.notice.unwrap_or(0), loan.buffer.size() as u64);
            let notice = Control::WriteNotify { data, len }.encode();
            lower.transport.send_when_ready(to.association, &notice, WrContext::Notice(id));
        }
    }

    pub(crate) fn on_notify_ack(
        &mut self,
        lower: &mut Lower,
        from: PeerRef,
    ) -> Result<(), Violation> {
        self.channels.of(from).notices.on_ack().map(|()| self.send_notices(lower, from))
    }

    pub(crate) fn on_write_notify(
        &mut self,
        lower: &mut Lower,
        from: PeerRef,
        data: u64,
        len: u64,
    ) -> Result<(), Violation> {
        self.channels.of(from).notices.on_received()?;
        let (peer, len, data) = (from.peer, len as usize, Some(data));
        lower.completions.add_notice(
            from.association,
            Envelope { peer, len, ..Envelope::BLANK }.with_data(data),
        );
        Ok(())
    }

    /// The application has read one of a peer's notices. Their association may have gone since.
    pub(crate) fn on_notice_read(&mut self, lower: &mut Lower, from: AssociationId) {
        if lower.peers.is_live(from)
            && self.channels.get(from).is_some_and(|channel| channel.notices.on_read())
        {
            lower.transport.send_when_ready(from, &Control::NotifyAck.encode(), WrContext::None);
        }
    }

    /// The requester and the responder have gone with their connection. If the association
    /// `is_released`, so have the counts of notices.
    pub(crate) fn on_disconnected(&mut self, id: AssociationId, is_released: bool) {
        let Some(old) = self.channels.0[id].take() else { return };
        let notices = if is_released { NotifyWindow::default() } else { old.notices };
        if !old.transfers.is_empty() || notices != NotifyWindow::default() {
            let channel = Channel { transfers: old.transfers, notices, ..Channel::default() };
            self.channels.0[id] = Some(Box::new(channel));
        }
    }

    // Ending transfers early.

    /// The associations over which a context's buffers are being read or written.
    pub(crate) fn associations_of(&mut self, context: ContextId) -> Vec<AssociationId> {
        let own = self.index.select(&self.transfers, index::Key::Context(context));
        own.into_iter().map(|id| self.transfers[id].to.association).collect()
    }

    /// Cancels a context's flushes, and its transfers that a fence holds back. They may be waiting
    /// for another context's send. The fences stay, for those who came after them.
    pub(crate) fn cancel_fenced_of(&mut self, lower: &mut Lower, context: ContextId) {
        for to in BTreeSet::from_iter(self.associations_of(context).into_iter().map(u32::from)) {
            let Some(channel) = self.channels.get(to.into()) else { continue };
            let (mut is_fenced, mut cancelled) = (false, Vec::new());
            channel.transfers.retain(|&id| {
                let transfer = &mut self.transfers[id];
                is_fenced |= transfer.is_fence();
                let is_own = is_fenced && transfer.ticket.is_some_and(|it| it.context() == context);
                match is_own {
                    true if transfer.is_fence() => transfer.complete(lower, Some(Error::Cancelled)),
                    true => cancelled.push(id),
                    false => {}
                }
                !is_own || transfer.is_fence()
            });
            cancelled.into_iter().for_each(|id| self.finish(lower, id, Some(Error::Cancelled)));
        }
    }

    pub(crate) fn has_any_of(&mut self, context: ContextId) -> bool {
        self.index.find(&self.transfers, index::Key::Context(context)).is_some()
    }

    /// Fails the transfers of an association that has ended, whose queue pairs are gone.
    pub(crate) fn fail_all(&mut self, lower: &mut Lower, ended: AssociationId, error: &Error) {
        for id in self.index.select(&self.transfers, index::Key::Association(ended)) {
            self.finish(lower, id, Some(error.clone()));
        }
    }
}
