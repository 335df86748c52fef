//! Sends and injects, from their posting to their completion.
//!
//! Messages to one peer start in order. One that cannot start yet, for want of a connection, of
//! credit or of room in the send queue, waits in that peer's backlog with all that follow it.
//!
//! A send whose receiver may read the payload holds a key, and ends only once that is revoked.

use tagwire_ring::wqe::Operation;
use zerocopy::IntoBytes;

use crate::buffer::{Body, Loan, Purpose};
use crate::engine::completions::{Ending, Place, Ticket};
use crate::engine::handles::{
    AssociationId, ContextId, KeyId, ReceiveId, SendId, WeakContext, WrContext,
};
use crate::engine::index::{Key, KeyIndex, Keyed};
use crate::engine::list::{Links, List};
use crate::engine::lower::Lower;
use crate::engine::peers::{Counted, PeerRef, Peers};
use crate::engine::protocol::{
    Control, EAGER_MAX, Eager, Fragmented, HEADER, Offer, OfferId, Terms, Violation, require,
};
use crate::engine::stamp::Stamp;
use crate::engine::table::{SideTable, Table};
use crate::engine::transport::Transport;
use crate::inspect::{Outgoing, OutgoingKind, Wait};
use crate::{Buffer, Error, Header, Kind, Limit, MAX_INJECT, Stats};

/// Injects that may wait at the sender for one peer.
pub(crate) const MAX_KEPT_INJECTS: usize = 65_536;
/// Room for this many sends is kept when there are none.
const KEPT_ROOM: usize = 16_384;
const SEND: Operation = Operation::Send(None);
const NO_BODY: Body<'_> = Body::Inline(&[]);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum State {
    /// It is in the backlog.
    #[default]
    Waiting,
    /// It is first in the backlog, and its remote data has gone ahead of its offer.
    RemoteDataSent,
    /// The receiver will pull the payload, or if the send has a key may read it and send a FIN.
    Offered,
    /// The payload is going to the peer's `receive`.
    Pushing { receive: ReceiveId, sent: usize, wanted: usize },
    /// Its last work request has been posted.
    Posted,
    /// It ends once its key is revoked: as cancelled if it `was_retracted`, and otherwise well.
    Revoking { was_retracted: bool },
    /// It is no message, but holds back those behind it in the backlog.
    Fence,
}

#[derive(Clone, Copy)]
enum Origin {
    Send(Ticket),
    /// An inject that could not start at once. The buffer is our copy.
    Inject(WeakContext),
    Fence,
}

struct Send {
    loan: Loan,
    origin: Origin,
    to: PeerRef,
    header: Header,
    state: State,
    /// It has none when it ends, and so none when its record is used again.
    key: Option<KeyId>,
    /// Whether the application has asked to take it back.
    is_cancelled: bool,
    began: Stamp,
}

// With the table's slack and a short payload, 65,536 kept injects stay within 16 MiB.
const _: () = assert!(size_of::<Send>() <= 160);

impl Default for Send {
    fn default() -> Self {
        let (loan, to, state, key, is_cancelled, began) = Default::default();
        let (origin, header) = (Origin::Send(Ticket::default()), Header::untagged());
        Self { loan, origin, to, header, state, key, is_cancelled, began }
    }
}

impl Send {
    fn ticket(&self) -> Option<Ticket> {
        if let Origin::Send(ticket) = self.origin { Some(ticket) } else { None }
    }
}

impl Keyed for Send {
    fn keys(&self) -> [Option<Key>; 3] {
        let token = self.ticket().filter(|_| !self.is_cancelled).and_then(Ticket::token);
        let context = self.ticket().map(|ticket| Key::Context(ticket.context()));
        [token, context, Some(Key::Association(self.to.association))]
    }
}

/// The sends to one association that wait for something, each in order.
#[derive(Default)]
struct Queues {
    backlog: List,
    kept_injects: u32,
    /// Offers that the peer has not answered.
    offered: u32,
    /// Sends that have a key, and whether the end of the association waits for them.
    keys: u16,
    is_ending: bool,
    /// Those whose payload the peer has asked for.
    pushes: List,
    /// Those that the peer's NIC has and the peer is to confirm, and how many it has been asked for.
    unconfirmed: List,
    confirming: usize,
}

#[derive(Default)]
pub(crate) struct Sender {
    sends: Table<SendId, Send>,
    queues: SideTable<AssociationId, Queues>,
    links: Links<SendId>,
    index: KeyIndex,
    /// The number of the next fragmented message.
    fragmented: u32,
    /// Whether the log has said that too many injects wait.
    has_warned: bool,
    stats: Stats,
}

/// Posts an eager message if there is credit and room, and says whether it did. Unless `more`
/// follow, it rings the doorbell.
#[inline(always)]
fn post_eager(
    (peers, transport): (&mut Peers, &mut Transport),
    to: AssociationId,
    (header, more): (Header, bool),
    (body, len): (Body<'_>, usize),
    context: WrContext,
) -> bool {
    let slot = transport.reserve(to, body).filter(|_| Eager::can_carry(header));
    let Some(mut slot) = slot else { return false };
    let Some(number) = peers.spend_credit(to, [len]) else { return false };
    let (immediate, head) = Eager::encode(header, number);
    slot.post(Operation::Send(immediate), head.as_bytes(), body, context);
    if more {
        transport.schedule(to)
    } else {
        slot.ring()
    }
    true
}

impl Sender {
    pub(crate) fn stats(&self) -> Stats {
        self.stats
    }

    /// Each message that has not ended, and what it waits for.
    pub(crate) fn describe(&self, peers: &Peers) -> impl Iterator<Item = Outgoing> {
        let all = self.sends.sample();
        all.filter(|send| send.state != State::Fence).map(|send| {
            let (to, Send { header, .. }) = (send.to.association, send);
            let first = self.queues[to].backlog.first().map(|first| self.sends[first].state);
            Outgoing {
                kind: OutgoingKind::Send,
                peer: peers.party(to),
                tag: header.tagged.then_some(header.tag),
                len: send.loan.buffer.size(),
                age_seconds: send.began.age(peers.stamp()),
                waits_for: match send.state {
                    State::Offered => Wait::Receive,
                    State::Posted if header.confirmed => Wait::Confirmation,
                    State::Posted | State::Pushing { .. } => Wait::Acknowledgement,
                    State::Revoking { .. } => Wait::Revocation,
                    _ if first == Some(State::Fence) => Wait::Fence,
                    _ => peers.obstacle(to).unwrap_or(Wait::SendQueue),
                },
            }
        })
    }

    pub(crate) fn add_association(&mut self, id: AssociationId) {
        self.queues.reset(id);
    }

    #[inline]
    pub(crate) fn check_inject(header: Header, len: usize) -> Result<(), Box<Error>> {
        if len > MAX_INJECT {
            return Err(Error::TooLongToInject(len).boxed());
        }
        if header.synchronous || header.confirmed {
            return Err(Error::Invalid(
                "an inject has no completion to be synchronous or confirmed; use `send`",
            )
            .boxed());
        }
        Ok(())
    }

    /// Starts an inject, and says whether it could. It needs no record unless it has to wait.
    #[inline(always)]
    pub(crate) fn try_inject(
        &mut self,
        lower: &mut Lower,
        to: PeerRef,
        header: Header,
        bytes: &[u8],
        context: WeakContext,
    ) -> bool {
        if !self.queues[to.association].backlog.is_empty() {
            return false;
        }
        let (below, body) =
            ((&mut lower.peers, &mut lower.transport), (Body::Inline(bytes), bytes.len()));
        let context = WrContext::Inject(context);
        let is_posted = post_eager(below, to.association, (header, header.more), body, context);
        self.stats.sent_eager += u64::from(is_posted);
        is_posted
    }

    /// Keeps a copy of an inject that could not start.
    pub(crate) fn keep_inject(
        &mut self,
        lower: &mut Lower,
        to: PeerRef,
        header: Header,
        bytes: &[u8],
        context: WeakContext,
    ) -> Result<(), Box<Error>> {
        let kept = &mut self.queues[to.association].kept_injects;
        if *kept as usize == MAX_KEPT_INJECTS {
            if !std::mem::replace(&mut self.has_warned, true) {
                tagwire_hal::warn!("peer {}: {}", to.peer.index(), Limit::Injects);
            }
            return Err(lower.completions.try_again(Limit::Injects));
        }
        *kept += 1;
        let id = self.add(lower, to, header, &mut bytes.to_vec().into(), Origin::Inject(context));
        self.defer(lower, to.association, id);
        Ok(())
    }

    /// If it succeeds, it leaves `buffer` empty.
    #[inline(always)]
    pub(crate) fn send(
        &mut self,
        lower: &mut Lower,
        to: PeerRef,
        header: Header,
        buffer: &mut Buffer,
        ticket: Ticket,
    ) -> Result<(), Box<Error>> {
        let (place, len) = (Place::Send(to.association), buffer.size());
        lower.completions.admit(ticket.context(), place)?;
        let is_next = self.queues[to.association].backlog.is_empty();
        if is_next && header.buffered && self.start_buffered(lower, to, header, buffer, ticket) {
            let (kind, message) = (Kind::Send, header.envelope(to.peer, len));
            lower
                .completions
                .complete(ticket, Ending { kind, place, message, buffer, error: None });
            return Ok(());
        }
        let id = self.add(lower, to, header, buffer, Origin::Send(ticket));
        if !(is_next && self.start_eager(lower, id, header.more)) {
            self.defer(lower, to.association, id);
        }
        Ok(())
    }

    /// Starts a send as an inject, if its bytes would be copied anyway, and says whether it could.
    #[inline(always)]
    fn start_buffered(
        &mut self,
        lower: &mut Lower,
        to: PeerRef,
        header: Header,
        buffer: &Buffer,
        ticket: Ticket,
    ) -> bool {
        let len = buffer.size();
        if header.synchronous || header.confirmed {
            return false;
        }
        let context = WrContext::Inject(lower.completions.downgrade(ticket.context()));
        if len > EAGER_MAX {
            return self.start_fragmented(lower, to.association, header, buffer, context).is_some();
        }
        let body = (lower.memory.copy_of(buffer, 0..len, HEADER), len);
        let below = (&mut lower.peers, &mut lower.transport);
        let is_posted = post_eager(below, to.association, (header, header.more), body, context);
        self.stats.sent_eager += u64::from(is_posted);
        is_posted
    }

    /// Posts all fragments of a message, or none. The last has `context`.
    #[inline(never)]
    fn start_fragmented(
        &mut self,
        Lower { peers, transport, memory, .. }: &mut Lower,
        to: AssociationId,
        header: Header,
        buffer: &Buffer,
        context: WrContext,
    ) -> Option<()> {
        let message = Fragmented::new(self.fragmented, header, buffer.size());
        let message = message.filter(|_| !buffer.is_registered())?;
        let mut slot = transport.reserve_many(to, 1, message.fragments().len())?;
        let number = peers.spend_credit(to, message.fragments().map(|it| it.len()).chain([0]))?;
        let (immediate, head, rest) = message.encode_head(header, number);
        let (operation, body) = (Operation::Send(Some(immediate)), Body::Inline(rest.as_bytes()));
        slot.post(operation, head.as_bytes(), body, WrContext::None);
        for part in message.fragments() {
            let context = if part.end == message.len() { context } else { WrContext::None };
            let body = memory.copy_of(buffer, part, Control::LEN);
            slot.post(SEND, &Control::Fragment(message).encode(), body, context);
            // So the wire carries one while the next is copied.
            slot.ring();
        }
        self.fragmented = self.fragmented.wrapping_add(1);
        self.stats.sent_eager += 1;
        Some(())
    }

    #[inline(never)]
    fn defer(&mut self, lower: &mut Lower, to: AssociationId, id: SendId) {
        self.links.push(&mut self.queues[to].backlog, id);
        lower.transport.schedule(to);
    }

    #[inline]
    fn add(
        &mut self,
        lower: &mut Lower,
        to: PeerRef,
        header: Header,
        buffer: &mut Buffer,
        origin: Origin,
    ) -> SendId {
        lower.peers.begin_waiting(to.association);
        self.stats.unfinished_sends += 1;
        let (id, send) = self.sends.occupy();
        send.loan.begin(buffer);
        (send.origin, send.to, send.header) = (origin, to, header);
        (send.state, send.is_cancelled, send.began) = (State::Waiting, false, lower.peers.stamp());
        self.index.note(&self.sends, id);
        id
    }

    /// Posts a send whole, if it is short enough and there is credit and room.
    #[inline(always)]
    fn start_eager(&mut self, lower: &mut Lower, id: SendId, more: bool) -> bool {
        let send = &mut self.sends[id];
        let (to, len) = (send.to.association, send.loan.buffer.size());
        if len > EAGER_MAX || send.header.synchronous || send.state != State::Waiting {
            return false;
        }
        let body = (lower.memory.gather(&send.loan, 0..len, HEADER), len);
        let below = (&mut lower.peers, &mut lower.transport);
        let is_posted = post_eager(below, to, (send.header, more), body, WrContext::Send(id));
        if is_posted {
            send.state = State::Posted;
            self.stats.sent_eager += 1;
        }
        is_posted
    }

    /// Whether anything waits for a connection.
    pub(crate) fn has_work(&self, id: AssociationId) -> bool {
        !(self.queues[id].backlog.is_empty() && self.queues[id].pushes.is_empty())
    }

    /// Posts what waits for a peer, as far as there is credit and room. The caller rings.
    pub(crate) fn pump(&mut self, lower: &mut Lower, to: AssociationId) {
        while let Some(id) = self.queues[to].backlog.first()
            && self.sends[id].state != State::Fence
            && (self.start_eager(lower, id, true) || self.start_offer(lower, id).is_some())
        {
            self.links.remove(&mut self.queues[to].backlog, id);
            if self.sends[id].is_cancelled {
                self.cancel(lower, id);
            }
        }
        if self.queues[to].backlog.first().is_none_or(|id| self.sends[id].state == State::Fence) {
            lower.peers.on_backlog_empty(to);
        }
        while let Some(id) = self.queues[to].pushes.first()
            && self.push_piece(lower, id).is_some()
        {
            if self.sends[id].state == State::Posted {
                self.links.remove(&mut self.queues[to].pushes, id);
            }
        }
    }

    /// Tells the peer of a message whose payload stays here until it is matched, unless it can
    /// still go eagerly.
    #[inline(never)]
    fn start_offer(&mut self, lower: &mut Lower, id: SendId) -> Option<()> {
        let Send { loan, header, state, key, to, .. } = &mut self.sends[id];
        let (to, len, offer_id) =
            (to.association, loan.buffer.size(), OfferId::new(id, header.has_data));
        let must_offer = len > EAGER_MAX
            || header.synchronous
            || !Eager::can_carry(*header)
            || *state == State::RemoteDataSent;
        let Terms { number, max_offers, .. } = lower.peers.terms_if_ready(to)?;
        if !(must_offer || lower.peers.is_denied_credit(to, len))
            || self.queues[to].offered >= max_offers.get()
        {
            return None;
        }
        // A match in the NIC shows the host only the tag header, which has no room for both.
        if header.has_data && *state == State::Waiting {
            let data = Control::RemoteData { offer: offer_id, data: header.data }.encode();
            lower.transport.reserve(to, NO_BODY)?.post(SEND, &data, NO_BODY, WrContext::None);
            *state = State::RemoteDataSent;
        }
        lower.transport.reserve(to, NO_BODY)?;
        let may_be_read = (EAGER_MAX + 1..=lower.memory.max_message()).contains(&len)
            && lower.transport.has_key(self.queues[to].keys.into());
        let place = match may_be_read {
            // A peer that is far behind may leave the pages pinned for long.
            true if lower.peers.is_far_behind(to) => lower.memory.registration(loan),
            true => lower.memory.reach_if_it_pays(loan, Purpose::Source, len),
            false => None,
        };
        if let Some(place) = place {
            let offer = |at| Offer::encode_rendezvous(offer_id, (at, len as u32), *header, number);
            *key = Some(lower.transport.post_with_key(to, (id, place.iova, len), offer)?);
            self.queues[to].keys += 1;
            self.stats.sent_rendezvous += 1;
        } else {
            let len = (len as u64).into();
            let (immediate, head, rest) =
                Offer::encode_announcement(offer_id, &len, *header, number);
            let (operation, body) = (Operation::Send(Some(immediate)), Body::Inline(rest));
            let mut slot = lower.transport.reserve(to, body)?;
            slot.post(operation, head.as_bytes(), body, WrContext::None);
            self.stats.sent_announced += 1;
        }
        *state = State::Offered;
        self.queues[to].offered += 1;
        lower.peers.count(to, Counted::OfferSent);
        Some(())
    }

    /// Sends the next piece of a payload that the peer has pulled.
    #[inline(never)]
    fn push_piece(&mut self, lower: &mut Lower, id: SendId) -> Option<()> {
        let send = &mut self.sends[id];
        let State::Pushing { receive, sent, wanted } = send.state else { return None };
        let (end, total) = (wanted.min(sent + EAGER_MAX), send.loan.buffer.size() as u64);
        let body = lower.memory.gather(&send.loan, sent..end, Control::LEN);
        let (context, state) = match end == wanted {
            true => (WrContext::LastPiece(id), State::Posted),
            false => (WrContext::None, State::Pushing { receive, sent: end, wanted }),
        };
        let header = Control::Data { receive, offset: sent as u64, total }.encode();
        lower.transport.reserve(send.to.association, body)?.post(SEND, &header, body, context);
        send.state = state;
        Some(())
    }

    /// The peer's NIC has an eager send.
    #[inline]
    pub(crate) fn on_sent(&mut self, lower: &mut Lower, id: SendId) {
        if self.sends[id].header.confirmed {
            return self.await_confirmation(lower, id);
        }
        self.finish(lower, id, None);
    }

    /// The peer's NIC has all of a payload that was pulled.
    pub(crate) fn on_pushed(&mut self, lower: &mut Lower, id: SendId) {
        match self.sends[id].header.confirmed {
            true => self.await_confirmation(lower, id),
            false => self.end_once_revoked(lower, id, false),
        }
    }

    #[inline(always)]
    fn finish(&mut self, lower: &mut Lower, id: SendId, error: Option<Box<Error>>) {
        let send = self.sends.vacate(id);
        let len = send.loan.buffer.size();
        lower.memory.release(&mut send.loan, len);
        lower.peers.end_waiting(send.to.association);
        self.stats.unfinished_sends -= 1;
        let buffer = send.loan.end();
        match send.origin {
            Origin::Send(ticket) => {
                let (kind, place) = (Kind::Send, Place::Send(send.to.association));
                let message = send.header.envelope(send.to.peer, len);
                lower.completions.complete(ticket, Ending { kind, place, message, buffer, error });
            }
            Origin::Inject(context) => {
                std::hint::cold_path();
                drop(buffer.take());
                self.queues[send.to.association].kept_injects -= 1;
                error.into_iter().for_each(|error| lower.completions.fail_inject(context, *error));
            }
            Origin::Fence => {}
        }
    }

    /// [`Sender::finish`], out of line.
    #[inline(never)]
    fn end(&mut self, lower: &mut Lower, id: SendId, error: Option<Error>) {
        self.finish(lower, id, error.map(Box::new));
    }

    // Taking keys back.

    /// Ends a send that has gone well or `was_retracted`, as soon as no peer can read its buffer.
    fn end_once_revoked(&mut self, lower: &mut Lower, id: SendId, was_retracted: bool) {
        let send = &mut self.sends[id];
        let Some(key) = send.key else {
            return self.end(lower, id, was_retracted.then_some(Error::Cancelled));
        };
        send.state = State::Revoking { was_retracted };
        lower.transport.recall_key(key);
    }

    pub(crate) fn on_revoked(&mut self, lower: &mut Lower, id: SendId) {
        let send = &mut self.sends[id];
        let (to, queues) = (send.to.association, &mut self.queues[send.to.association]);
        (send.key, queues.keys) = (None, queues.keys - 1);
        if queues.keys == 0 && std::mem::take(&mut queues.is_ending) {
            lower.transport.destroy(to);
        }
        if let State::Revoking { was_retracted } = send.state {
            self.end_once_revoked(lower, id, was_retracted);
        }
        if self.is_at_fence(to) {
            lower.transport.schedule(to);
        }
    }

    /// Recalls the keys of an association whose queue pairs are gone, and says whether it has any.
    /// If so, the transport reports it as destroyed once more when they have been revoked.
    pub(crate) fn recall_keys(&mut self, lower: &mut Lower, ending: AssociationId) -> bool {
        self.queues[ending].is_ending = self.queues[ending].keys > 0;
        for id in self.index.select(&self.sends, Key::Association(ending)) {
            self.sends[id].key.into_iter().for_each(|key| lower.transport.recall_key(key));
        }
        self.queues[ending].is_ending
    }

    // Fences.

    /// Holds back later messages to a peer, until [`Sender::lift_fence`].
    pub(crate) fn add_fence(&mut self, lower: &mut Lower, to: PeerRef) {
        let id = self.add(lower, to, Header::untagged(), &mut Buffer::default(), Origin::Fence);
        self.sends[id].state = State::Fence;
        self.defer(lower, to.association, id);
    }

    /// Whether no message has been held back since the newest fence.
    pub(crate) fn ends_in_fence(&self, to: AssociationId) -> bool {
        self.queues[to].backlog.last().is_some_and(|id| self.sends[id].state == State::Fence)
    }

    /// Whether each send before the oldest fence has ended, or waits only for the peer's NIC.
    pub(crate) fn is_at_fence(&self, to: AssociationId) -> bool {
        let Queues { backlog, offered, keys, pushes, unconfirmed, .. } = &self.queues[to];
        backlog.first().is_some_and(|id| self.sends[id].state == State::Fence)
            && (*offered == 0 && *keys == 0 && pushes.is_empty() && unconfirmed.is_empty())
    }

    pub(crate) fn lift_fence(&mut self, lower: &mut Lower, to: AssociationId) {
        if let Some(id) = self.links.pop(&mut self.queues[to].backlog) {
            self.end(lower, id, None);
        }
    }

    // The peer's answers to offers.

    /// The send that a peer's answer names, if it was offered to that peer and the answer `fits`.
    fn answered(
        &mut self,
        lower: &mut Lower,
        from: AssociationId,
        offer: OfferId,
        fits: impl FnOnce(&Send) -> Result<(), Violation>,
    ) -> Result<&mut Send, Violation> {
        let is_offered = |it: &&mut Send| it.to.association == from && it.state == State::Offered;
        let send = self.sends.get_mut(offer.send()).filter(is_offered);
        let send = send.ok_or(Violation("it names a message that it was not offered"))?;
        fits(send)?;
        self.queues[from].offered -= 1;
        if !self.queues[from].backlog.is_empty() {
            lower.transport.schedule(from);
        }
        Ok(send)
    }

    pub(crate) fn on_pull(
        &mut self,
        lower: &mut Lower,
        from: AssociationId,
        offer: OfferId,
        receive: ReceiveId,
        capacity: u64,
    ) -> Result<(), Violation> {
        let send = self.answered(lower, from, offer, |_| Ok(()))?;
        let wanted = send.loan.buffer.size().min(capacity as usize);
        send.state = State::Pushing { receive, sent: 0, wanted };
        send.key.into_iter().for_each(|key| lower.transport.recall_key(key));
        self.links.push(&mut self.queues[from].pushes, offer.send());
        lower.transport.schedule(from);
        Ok(())
    }

    pub(crate) fn on_fin(
        &mut self,
        lower: &mut Lower,
        from: AssociationId,
        offer: OfferId,
    ) -> Result<(), Violation> {
        self.answered(lower, from, offer, |send| {
            require(send.key.is_some(), "it claims to have read a message that it could not")
        })?;
        self.end_once_revoked(lower, offer.send(), false);
        lower.peers.count(from, Counted::FinReceived);
        Ok(())
    }

    pub(crate) fn on_retracted(
        &mut self,
        lower: &mut Lower,
        from: AssociationId,
        offer: OfferId,
    ) -> Result<(), Violation> {
        self.answered(lower, from, offer, |send| {
            require(send.is_cancelled, "it gives back a message that was not asked for")
        })?;
        self.end_once_revoked(lower, offer.send(), true);
        Ok(())
    }

    // Sends that the peer's endpoint confirms.

    #[cold]
    fn await_confirmation(&mut self, lower: &mut Lower, id: SendId) {
        let to = self.sends[id].to.association;
        self.links.push(&mut self.queues[to].unconfirmed, id);
        self.confirm(lower, to, 0);
    }

    /// The peer has dealt with the sends that it was last asked about.
    pub(crate) fn on_ack(&mut self, lower: &mut Lower, from: AssociationId) {
        let count = std::mem::take(&mut self.queues[from].confirming);
        self.confirm(lower, from, count);
    }

    /// The peer has dealt with all that went over a connection, which is gone.
    pub(crate) fn on_drained(&mut self, lower: &mut Lower, to: AssociationId) {
        self.queues[to].confirming = 0;
        self.confirm(lower, to, usize::MAX);
    }

    /// Completes the oldest `count` that wait, and asks about the rest, one question at a time.
    /// A peer that is closing has no receive left that a message could be on its way to.
    pub(crate) fn confirm(&mut self, lower: &mut Lower, to: AssociationId, count: usize) {
        for _ in 0..if lower.peers.is_closing(to) { usize::MAX } else { count } {
            let Some(id) = self.links.pop(&mut self.queues[to].unconfirmed) else { return };
            self.end_once_revoked(lower, id, false);
            if self.is_at_fence(to) {
                lower.transport.schedule(to);
            }
        }
        let queues = &mut self.queues[to];
        if queues.confirming == 0 && !queues.unconfirmed.is_empty() {
            queues.confirming = queues.unconfirmed.len();
            lower.transport.send_control(to, &Control::AckRequest.encode(), WrContext::None);
        }
    }

    // Ending sends early.

    /// Says whether there was such a send.
    pub(crate) fn cancel_token(
        &mut self,
        lower: &mut Lower,
        context: ContextId,
        token: u64,
    ) -> bool {
        let found = self.index.find(&self.sends, Key::Token(context, token));
        found.map(|id| self.cancel(lower, id)).is_some()
    }

    pub(crate) fn cancel_all_of(&mut self, lower: &mut Lower, context: ContextId) {
        for id in self.index.select(&self.sends, Key::Context(context)) {
            if !self.sends[id].is_cancelled {
                self.cancel(lower, id);
            }
        }
    }

    /// Ends a send that has not started, or asks its peer to give an offer back.
    fn cancel(&mut self, lower: &mut Lower, id: SendId) {
        let send = &mut self.sends[id];
        let to = send.to.association;
        send.is_cancelled = true;
        match send.state {
            State::Waiting => {
                self.links.remove(&mut self.queues[to].backlog, id);
                self.end(lower, id, Some(Error::Cancelled));
                lower.transport.schedule(to);
            }
            State::Offered => {
                let retract = Control::Retract { offer: OfferId::new(id, send.header.has_data) };
                lower.transport.send_when_ready(to, &retract.encode(), WrContext::None);
            }
            // The first is retracted once it has been offered, and the others are about to end.
            State::RemoteDataSent
            | State::Pushing { .. }
            | State::Posted
            | State::Fence
            | State::Revoking { .. } => {}
        }
    }

    /// The associations over which a context's buffers are being sent.
    pub(crate) fn associations_of(&mut self, context: ContextId) -> Vec<AssociationId> {
        let own = self.index.select(&self.sends, Key::Context(context));
        own.into_iter().map(|id| self.sends[id].to.association).collect()
    }

    pub(crate) fn has_any_of(&mut self, context: ContextId) -> bool {
        self.index.find(&self.sends, Key::Context(context)).is_some()
    }

    /// Fails the sends of an association that has ended, whose queue pairs are gone. So are its
    /// keys: they have been revoked, or the NIC has been stopped.
    pub(crate) fn fail_all(&mut self, lower: &mut Lower, ended: AssociationId, error: &Error) {
        for id in self.index.select(&self.sends, Key::Association(ended)) {
            self.sends[id].key = None;
            self.end(lower, id, Some(error.clone()));
        }
    }

    /// Gives up the room that a flood of sends took, if none is left.
    pub(crate) fn take_surplus(&mut self) -> Option<impl std::marker::Send + use<>> {
        let is_surplus = self.stats.unfinished_sends == 0 && self.sends.capacity() > KEPT_ROOM;
        let Self { sends, links, index, .. } = self;
        is_surplus.then(|| (std::mem::take(sends), std::mem::take(links), std::mem::take(index)))
    }
}
