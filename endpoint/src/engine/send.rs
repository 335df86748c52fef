//! Sends and injects, from their posting to their completion.
//!
//! Messages to one peer start in order. One that cannot start yet, for want of a connection, of
//! credit or of room in the send queue, waits in that peer's backlog with all that follow it.

use std::collections::VecDeque;

use tagwire_ring::wqe::Operation;
use zerocopy::IntoBytes;

use crate::buffer::{Body, Loan, Purpose};
use crate::engine::completions::{Ending, Place, Ticket};
use crate::engine::handles::{
    AssociationId, ConnectionId, ContextId, ReceiveId, SendId, WeakContext, WrContext,
};
use crate::engine::lower::Lower;
use crate::engine::peers::{PeerRef, Peers};
use crate::engine::protocol::{
    Control, EAGER_MAX, Eager, HEADER, Offer, OfferId, Violation, require,
};
use crate::engine::table::{SideTable, Table};
use crate::engine::tokens::{Token, TokenIndex};
use crate::engine::transport::{Slot, Transport};
use crate::{Buffer, Error, Header, Kind, Limit, MAX_INJECT, Stats};

/// Injects that may wait at the sender for one peer.
pub(crate) const MAX_KEPT_INJECTS: usize = 65_536;
const SEND: Operation = Operation::Send(None);
const NO_BODY: Body<'_> = Body::Inline(&[]);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum State {
    /// It is in the backlog.
    #[default]
    Waiting,
    /// It is first in the backlog, and its remote data has gone ahead of its offer.
    RemoteDataSent,
    /// The receiver will pull the payload, or if it is `readable` may read it and send a FIN.
    Offered { readable: bool },
    /// The payload is going to the peer's `receive`.
    Pushing { receive: ReceiveId, sent: usize, wanted: usize },
    /// Its last work request has been posted.
    Posted,
}

#[derive(Clone, Copy)]
enum Origin {
    Send(Ticket),
    /// An inject that could not start at once. The buffer is our copy.
    Inject(WeakContext),
}

struct Send {
    loan: Loan,
    origin: Origin,
    to: PeerRef,
    header: Header,
    state: State,
    /// Whether the application has asked to take it back.
    is_cancelled: bool,
}

// With the table's slack and a short payload, 65,536 kept injects stay within 16 MiB.
const _: () = assert!(size_of::<Send>() <= 160);

impl Default for Send {
    fn default() -> Self {
        let (loan, to, state, is_cancelled) = Default::default();
        let (origin, header) = (Origin::Send(Ticket::default()), Header::untagged());
        Self { loan, origin, to, header, state, is_cancelled }
    }
}

impl Send {
    fn ticket(&self) -> Option<Ticket> {
        if let Origin::Send(ticket) = self.origin { Some(ticket) } else { None }
    }

    fn is_of(&self, context: ContextId) -> bool {
        self.ticket().is_some_and(|ticket| ticket.context() == context)
    }
}

/// The sends to one association that wait for something, each in order.
#[derive(Default)]
struct Queues {
    backlog: VecDeque<SendId>,
    kept_injects: usize,
    /// Those whose payload the peer has asked for.
    pushes: VecDeque<SendId>,
    /// Those that the peer's NIC has and the peer is to confirm, and how many it has been asked for.
    unconfirmed: VecDeque<SendId>,
    confirming: usize,
}

#[derive(Default)]
pub(crate) struct Sender {
    sends: Table<SendId, Send>,
    queues: SideTable<AssociationId, Queues>,
    tokens: TokenIndex<SendId>,
    /// Whether the log has said that too many injects wait.
    has_warned: bool,
    stats: Stats,
}

/// Posts an eager message if there is credit and room, and gives what rings its doorbell.
#[inline(always)]
fn post_eager<'a>(
    (peers, transport): (&mut Peers, &'a mut Transport),
    connection: ConnectionId,
    header: Header,
    (body, len): (Body<'_>, usize),
    context: WrContext,
) -> Option<Slot<'a>> {
    let mut slot = transport.reserve(connection, body)?;
    let (immediate, head) = Eager::encode(header, peers.spend_credit(connection, len)?);
    slot.post(Operation::Send(immediate), head.as_bytes(), body, context);
    Some(slot)
}

impl Sender {
    pub(crate) fn stats(&self) -> Stats {
        self.stats
    }

    pub(crate) fn add_association(&mut self, id: AssociationId) {
        self.queues.insert(id, Queues::default());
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
        let posted = post_eager(below, to.connection, header, body, WrContext::Inject(context));
        posted.inspect(|_| self.stats.sent_eager += 1).map(Slot::ring).is_some()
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
        if *kept == MAX_KEPT_INJECTS {
            if !std::mem::replace(&mut self.has_warned, true) {
                tagwire_hal::warn!("peer {}: {}", to.peer.index(), Limit::Injects);
            }
            return Err(lower.completions.try_again(Limit::Injects));
        }
        *kept += 1;
        let id = self.add(lower, to, header, &mut bytes.to_vec().into(), Origin::Inject(context));
        self.queues[to.association].backlog.push_back(id);
        lower.transport.schedule(to.connection);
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
        lower.completions.admit(ticket.context(), Place::Send(to.association))?;
        let id = self.add(lower, to, header, buffer, Origin::Send(ticket));
        ticket.token().into_iter().for_each(|token| self.tokens.note(&self.sends, token, id));
        if self.queues[to.association].backlog.is_empty()
            && let Some(slot) = self.start_eager(lower, id)
        {
            slot.ring();
        } else {
            self.queues[to.association].backlog.push_back(id);
            lower.transport.schedule(to.connection);
        }
        Ok(())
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
        (send.state, send.is_cancelled) = (State::Waiting, false);
        id
    }

    /// Posts a send whole, if it is short enough and there is credit and room.
    #[inline(always)]
    fn start_eager<'a>(&mut self, lower: &'a mut Lower, id: SendId) -> Option<Slot<'a>> {
        let send = &mut self.sends[id];
        let len = send.loan.buffer.size();
        if len > EAGER_MAX || send.header.synchronous || send.state != State::Waiting {
            return None;
        }
        let body = (lower.memory.gather(&send.loan, 0..len, HEADER), len);
        let below = (&mut lower.peers, &mut lower.transport);
        let slot = post_eager(below, send.to.connection, send.header, body, WrContext::Send(id))?;
        send.state = State::Posted;
        self.stats.sent_eager += 1;
        Some(slot)
    }

    /// Posts what waits for a peer, as far as there is credit and room. The caller rings.
    pub(crate) fn pump(&mut self, lower: &mut Lower, to: PeerRef) {
        while let Some(&id) = self.queues[to.association].backlog.front()
            && (self.start_eager(lower, id).is_some() || self.start_offer(lower, id).is_some())
        {
            self.queues[to.association].backlog.pop_front();
            if self.sends[id].is_cancelled {
                self.cancel(lower, id);
            }
        }
        while let Some(&id) = self.queues[to.association].pushes.front()
            && self.push_piece(lower, id).is_some()
        {
            self.queues[to.association]
                .pushes
                .pop_front_if(|_| self.sends[id].state == State::Posted);
        }
    }

    /// Tells the peer of a message whose payload stays here until it is matched, unless it can
    /// still go eagerly.
    fn start_offer(&mut self, lower: &mut Lower, id: SendId) -> Option<()> {
        let Send { loan, header, state, to: PeerRef { connection, .. }, .. } = &mut self.sends[id];
        let (connection, len, offer_id) =
            (*connection, loan.buffer.size(), OfferId::new(id, header.has_data));
        let must_offer = len > EAGER_MAX || header.synchronous || *state == State::RemoteDataSent;
        let number = lower.peers.number_if_ready(connection)?;
        if !(must_offer || lower.peers.is_denied_credit(connection, len)) {
            return None;
        }
        // A match in the NIC shows the host only the tag header, which has no room for both.
        if header.has_data && *state == State::Waiting {
            let data = Control::RemoteData { offer: offer_id, data: header.data }.encode();
            lower.transport.reserve(connection, NO_BODY)?.post(
                SEND,
                &data,
                NO_BODY,
                WrContext::None,
            );
            *state = State::RemoteDataSent;
        }
        let mut slot = lower.transport.reserve(connection, NO_BODY)?;
        let place = match (EAGER_MAX + 1..=lower.memory.max_message()).contains(&len) {
            // A peer that is far behind may leave the pages pinned for long.
            true if lower.peers.is_far_behind(connection) => lower.memory.registration(loan),
            true => lower.memory.reach_if_it_pays(loan, Purpose::Offer, len),
            false => None,
        };
        let offer = match place {
            Some(place) => {
                self.stats.sent_rendezvous += 1;
                Offer::Rendezvous {
                    id: offer_id,
                    len: len as u32,
                    key: place.key,
                    address: place.iova,
                }
            }
            None => {
                self.stats.sent_announced += 1;
                Offer::Announced { id: offer_id, len: len as u64 }
            }
        };
        let room = &mut [0; _];
        let (immediate, head, rest) = offer.encode(*header, number, room);
        slot.post(Operation::Send(immediate), head.as_bytes(), Body::Inline(rest), WrContext::None);
        *state = State::Offered { readable: place.is_some() };
        Some(())
    }

    /// Sends the next piece of a payload that the peer has pulled.
    fn push_piece(&mut self, lower: &mut Lower, id: SendId) -> Option<()> {
        let send = &mut self.sends[id];
        let State::Pushing { receive, sent, wanted } = send.state else { return None };
        let (end, total) = (wanted.min(sent + EAGER_MAX), send.loan.buffer.size() as u64);
        let body = lower.memory.gather(&send.loan, sent..end, Control::LEN);
        let (context, state) = match end == wanted {
            true => (WrContext::Send(id), State::Posted),
            false => (WrContext::None, State::Pushing { receive, sent: end, wanted }),
        };
        let header = Control::Data { receive, offset: sent as u64, total }.encode();
        lower.transport.reserve(send.to.connection, body)?.post(SEND, &header, body, context);
        send.state = state;
        Some(())
    }

    /// The peer's NIC has a send's last work request.
    #[inline]
    pub(crate) fn on_sent(&mut self, lower: &mut Lower, id: SendId) {
        if self.sends[id].header.confirmed {
            return self.await_confirmation(lower, id);
        }
        self.finish(lower, id, None);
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
        }
    }

    /// [`Sender::finish`], out of line.
    #[inline(never)]
    fn end(&mut self, lower: &mut Lower, id: SendId, error: Option<Error>) {
        self.finish(lower, id, error.map(Box::new));
    }

    // The peer's answers to offers.

    /// The send that a peer names, if it is one that was offered to that peer.
    fn offered(&mut self, from: PeerRef, offer: OfferId) -> Result<&mut Send, Violation> {
        let send = self.sends.get_mut(offer.send());
        send.filter(|send| send.to == from && matches!(send.state, State::Offered { .. }))
            .ok_or(Violation("it names a message that it was not offered"))
    }

    pub(crate) fn on_pull(
        &mut self,
        lower: &mut Lower,
        from: PeerRef,
        offer: OfferId,
        receive: ReceiveId,
        capacity: u64,
    ) -> Result<(), Violation> {
        let send = self.offered(from, offer)?;
        let wanted = send.loan.buffer.size().min(capacity as usize);
        send.state = State::Pushing { receive, sent: 0, wanted };
        self.queues[from.association].pushes.push_back(offer.send());
        lower.transport.schedule(from.connection);
        Ok(())
    }

    pub(crate) fn on_fin(
        &mut self,
        lower: &mut Lower,
        from: PeerRef,
        offer: OfferId,
    ) -> Result<(), Violation> {
        let was_readable = self.offered(from, offer)?.state == State::Offered { readable: true };
        require(was_readable, "it claims to have read a message that it could not")?;
        self.end(lower, offer.send(), None);
        lower.peers.on_fin_received(from.connection);
        Ok(())
    }

    pub(crate) fn on_retracted(
        &mut self,
        lower: &mut Lower,
        from: PeerRef,
        offer: OfferId,
    ) -> Result<(), Violation> {
        let was_asked = self.offered(from, offer)?.is_cancelled;
        require(was_asked, "it gives back a message that was not asked for")?;
        self.end(lower, offer.send(), Some(Error::Cancelled));
        Ok(())
    }

    // Sends that the peer's endpoint confirms.

    #[cold]
    fn await_confirmation(&mut self, lower: &mut Lower, id: SendId) {
        let to = self.sends[id].to;
        self.queues[to.association].unconfirmed.push_back(id);
        self.confirm(lower, to, 0);
    }

    /// The peer has dealt with the sends that it was last asked about.
    pub(crate) fn on_ack(&mut self, lower: &mut Lower, from: PeerRef) {
        let count = std::mem::take(&mut self.queues[from.association].confirming);
        self.confirm(lower, from, count);
    }

    /// Completes the oldest `count` that wait, and asks about the rest, one question at a time.
    /// A peer that is closing has no receive left that a message could be on its way to.
    pub(crate) fn confirm(&mut self, lower: &mut Lower, to: PeerRef, count: usize) {
        let count = if lower.peers.is_closing(to.connection) { usize::MAX } else { count };
        for _ in 0..count {
            let Some(id) = self.queues[to.association].unconfirmed.pop_front() else { return };
            self.end(lower, id, None);
        }
        let queues = &mut self.queues[to.association];
        if queues.confirming == 0 && !queues.unconfirmed.is_empty() {
            queues.confirming = queues.unconfirmed.len();
            lower.transport.send_control(
                to.connection,
                &Control::AckRequest.encode(),
                WrContext::None,
            );
        }
    }

    // Ending sends early.

    /// Says whether there was such a send.
    pub(crate) fn cancel_token(&mut self, lower: &mut Lower, token: Token) -> bool {
        let token_of = |send: &Send| send.ticket().filter(|_| !send.is_cancelled)?.token();
        self.tokens.find(&self.sends, token, token_of).map(|id| self.cancel(lower, id)).is_some()
    }

    pub(crate) fn cancel_all_of(&mut self, lower: &mut Lower, context: ContextId) {
        for id in self.sends.select(|send| send.is_of(context) && !send.is_cancelled) {
            self.cancel(lower, id);
        }
    }

    /// Ends a send that has not started, or asks its peer to give an offer back.
    fn cancel(&mut self, lower: &mut Lower, id: SendId) {
        let send = &mut self.sends[id];
        let (to, header) = (send.to, send.header);
        send.is_cancelled = true;
        match send.state {
            State::Waiting => {
                let backlog = &mut self.queues[to.association].backlog;
                backlog.iter().position(|&other| other == id).map(|at| backlog.remove(at));
                self.end(lower, id, Some(Error::Cancelled));
                lower.transport.schedule(to.connection);
            }
            State::Offered { .. } => {
                let (offer, tag) =
                    (OfferId::new(id, header.has_data), header.tagged.then_some(header.tag));
                let retract = Control::Retract { offer, tag }.encode();
                lower.transport.send_control(to.connection, &retract, WrContext::None);
            }
            // The first is retracted once it has been offered, and the others are about to end.
            State::RemoteDataSent | State::Pushing { .. } | State::Posted => {}
        }
    }

    /// The connections over which a context's buffers are being sent.
    pub(crate) fn connections_of(&self, context: ContextId) -> impl Iterator<Item = ConnectionId> {
        self.sends
            .iter()
            .filter(move |(_, send)| send.is_of(context))
            .map(|(_, send)| send.to.connection)
    }

    /// Fails the sends to associations that have `ended`, whose queue pairs are gone.
    pub(crate) fn fail_all(&mut self, lower: &mut Lower, ended: &SideTable<AssociationId, Error>) {
        for id in self.sends.select(|send| ended.get(send.to.association).is_some()) {
            let error = ended[self.sends[id].to.association].clone();
            self.end(lower, id, Some(error));
        }
    }
}
