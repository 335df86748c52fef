//! Receives, from their posting to their completion, and the messages that wait for one.
//!
//! The matcher decides which receive gets which message, and keeps the NIC's list in state. This
//! part gets the payload into the buffer: it copies an eager one, READs or pulls an offered one,
//! and follows the NIC's reports on those that the NIC has matched itself.

mod describe;
mod offload;
mod reassembly;
mod record;
mod remote_data;
mod storage;
#[cfg(test)]
mod tests;
mod unexpected;

use std::convert::identity;
use std::sync::Arc;

use hashbrown::HashMap;
use tagwire_driver::TagList;
use tagwire_hal::{Device, Span};
use tagwire_matching::{Arrival, Cancel, Label, Matcher, OutOfStep, Pattern, Posted};
use tagwire_ring::codes::{header_op, tag_op};
use tagwire_ring::cqe::{Payload, Stage};
use tagwire_ring::tag_header::TagHeader;
use tagwire_ring::wqe::RemoteSegment;
use zerocopy::IntoBytes;

use self::offload::{ListWriter, NicList};
use self::reassembly::Reassembly;
use self::record::{HardwareMatch, Receive, Role, State};
use self::remote_data::RemoteData;
use self::storage::Storage;
use self::unexpected::Unexpected;
use crate::backend::{Backend, Nic};
use crate::buffer::{Cutter, Purpose};
use crate::engine::completions::{Ending, Place, Ticket};
use crate::engine::handles::{AssemblyId, AssociationId, ContextId, ReceiveId, WrContext};
use crate::engine::index::{Key, KeyIndex};
use crate::engine::lower::Lower;
use crate::engine::peers::{Counted, PeerRef, Peers};
use crate::engine::protocol::{
    Control, Eager, Fragmented, HEADER, Offer, OfferId, Violation, require,
};
use crate::engine::table::{SEARCHED, SideTable, Table};
use crate::inspect::{PostedReceive, Sample, WaitingMessage};
use crate::{Buffer, Envelope, Error, Kind, Offload, Peer, Request, Selector, Stats};

/// Room for this many waiting offers of one peer is kept.
const KEPT_OFFERS: usize = 1024;

/// One peer's offers. It is made on first use.
#[derive(Default)]
struct Offers {
    remote_data: RemoteData,
    /// The numbers that the matcher has given to those that wait.
    waiting: HashMap<OfferId, u32>,
}

/// The rest of a receive with [`Role::Multi`].
struct MultiReceive {
    cutter: Cutter,
    /// With less room than this, it takes no more.
    least: usize,
    unfinished: usize,
}

/// A message that has left the queue of waiting ones.
pub(crate) struct Claimed(Label, Unexpected);

impl Claimed {
    pub(crate) fn envelope(&self, peers: &Peers) -> Envelope {
        self.1.envelope(peers.peer_of(self.1.sender()).peer, self.0)
    }
}

/// A message in one of the shared receive buffers.
#[derive(Clone, Copy)]
pub(crate) struct Incoming {
    pub(crate) from: AssociationId,
    pub(crate) buffer: u16,
    /// Whether the NIC counted it as unexpected.
    pub(crate) counted: bool,
}

pub(crate) struct Receiver {
    // Fields drop in order: the list goes before the buffers that are in it.
    list: NicList,
    receives: Table<ReceiveId, Receive>,
    matcher: Matcher<Unexpected>,
    /// Those with [`Role::Probe`]. It is made on first use.
    probes: Option<Box<Posted>>,
    storage: Storage,
    reassembly: Reassembly,
    multi: HashMap<ReceiveId, MultiReceive>,
    offers: SideTable<AssociationId, Option<Box<Offers>>>,
    index: KeyIndex,
    max_tag: u64,
    /// The serial number of the newest receive.
    serial: u64,
    /// The most messages that have waited at once since the last look for a surplus.
    recent_peak: usize,
    stats: Stats,
}

/// Borrows all but the matcher, so that the matcher can be called with it.
macro_rules! list {
    ($self:ident, $lower:ident) => {
        &mut ListWriter(&mut $self.list, &mut $self.receives, &mut $lower.memory, &$lower.peers)
    };
}

impl Receiver {
    pub(crate) fn new(
        nic: &Arc<Nic>,
        (list, tags): (Option<TagList<Backend>>, u16),
        policy: Offload,
        max_tag: u64,
    ) -> Result<Self, tagwire_hal::Error> {
        Ok(Self {
            list: NicList::new(nic, list, tags, policy)?,
            receives: Table::default(),
            matcher: Matcher::new(tags).counting_from(nic.device().counter_origin() as u16),
            probes: None,
            storage: Storage::new(),
            reassembly: Reassembly::default(),
            multi: HashMap::new(),
            offers: SideTable::default(),
            index: KeyIndex::default(),
            max_tag,
            // A request of another domain is then not taken for one of ours.
            serial: u64::from(nic.device().random()) << 30,
            recent_peak: 0,
            stats: Stats::default(),
        })
    }

    pub(crate) fn stats(&self) -> Stats {
        let declines = self.matcher.declines();
        let own = Stats {
            declined_list_full: declines.list_full,
            declined_order: declines.order,
            posted_receives: self.matcher.posted() as u64,
            waiting_messages: self.matcher.waiting() as u64,
            waiting_messages_peak: self.stats.waiting_messages_peak.max(self.recent_peak as u64),
            ..self.stats
        };
        own.plus(self.list.stats())
    }

    pub(crate) fn describe_receives(
        &self,
        peers: &Peers,
        probing: Option<(Selector, f64)>,
    ) -> Sample<PostedReceive> {
        let polled = probing.and_then(|it| describe::polled(it, self.max_tag, peers));
        let probes = || self.probes.iter().flat_map(|probes| probes.iter());
        let posted = probes().chain(self.matcher.receives());
        // Once the NIC has failed, the matcher names receives that have ended.
        let posted = posted.take(SEARCHED).filter_map(|(id, it)| {
            Some(describe::posted(self.receives.get(id.into())?, it, self.max_tag, peers))
        });
        let matched = self.receives.sample().filter(|it| it.state != State::Posted);
        let total = self.matcher.posted()
            + probes().count()
            + matched.clone().count()
            + polled.iter().len();
        Sample::of(
            total,
            matched.map(|it| describe::matched(it, peers)).chain(polled).chain(posted),
        )
    }

    pub(crate) fn describe_messages(&self, peers: &Peers) -> Sample<WaitingMessage> {
        let messages = self.matcher.messages().map(|it| describe::waiting(it, peers));
        Sample::of(self.matcher.waiting(), messages)
    }

    /// Changes whenever a receive is posted.
    pub(crate) fn serial(&self) -> u64 {
        self.serial
    }

    pub(crate) fn add_association(&mut self, id: AssociationId) {
        self.offers.reset(id);
        self.reassembly.add_association(id);
    }

    fn offers(&mut self, from: AssociationId) -> &mut Offers {
        self.offers[from].get_or_insert_default()
    }

    // The application's calls. Each receive has been admitted, and `buffer` is left empty.

    /// The oldest waiting message that fits.
    #[inline]
    pub(crate) fn peek(&mut self, peers: &Peers, pattern: &Pattern) -> Option<Envelope> {
        let (label, message) = self.matcher.peek(pattern)?;
        Some(message.envelope(peers.peer_of(message.sender()).peer, label))
    }

    #[inline]
    pub(crate) fn has_waiting(&self) -> bool {
        self.matcher.waiting() > 0
    }

    /// Takes that message, for [`Receiver::receive_claimed`].
    #[inline(always)]
    pub(crate) fn claim(&mut self, pattern: &Pattern) -> Option<Claimed> {
        let (label, message) = self.matcher.take(pattern)?;
        self.stats.matched_software += 1;
        if let Some(offer) = message.offer() {
            self.forget_offer(message.sender(), offer.id());
        }
        Some(Claimed(label, message))
    }

    /// Gives the matcher's number for it, if it was waiting.
    #[inline(never)]
    fn forget_offer(&mut self, from: AssociationId, offer: OfferId) -> Option<u32> {
        let waiting = &mut self.offers[from].as_mut()?.waiting;
        let number = waiting.remove(&offer);
        if waiting.capacity() > KEPT_OFFERS.max(8 * waiting.len()) {
            waiting.shrink_to_fit();
        }
        number
    }

    #[inline(always)]
    pub(crate) fn receive_claimed(
        &mut self,
        lower: &mut Lower,
        claimed: Claimed,
        buffer: &mut Buffer,
        ticket: Ticket,
    ) -> Request {
        let id = self.add(lower, buffer, ticket, Role::Single, None);
        self.give(lower, id, claimed);
        Request { index: id.into(), serial: self.serial }
    }

    /// Posts a receive for which [`Receiver::claim`] has just found nothing.
    #[inline(always)]
    pub(crate) fn post(
        &mut self,
        lower: &mut Lower,
        (pattern, tagged): (Pattern, bool),
        source: Option<PeerRef>,
        buffer: &mut Buffer,
        ticket: Ticket,
    ) -> Request {
        source.into_iter().for_each(|source| lower.peers.begin_waiting(source.association));
        let id = self.add(lower, buffer, ticket, Role::Single, source);
        let knows_source = || source.is_none_or(|it| lower.peers.give_number(it.association));
        let offload =
            tagged && self.list.wants(&self.receives[id].loan, &mut lower.memory, knows_source);
        self.matcher.post(id.into(), pattern, offload, list!(self, lower));
        if offload {
            self.list.ring();
        }
        self.note_posted(id)
    }

    /// Starts a probe that has been admitted, and that has `found` its message or waits for one.
    pub(crate) fn post_probe(
        &mut self,
        lower: &mut Lower,
        (pattern, found): (Pattern, Option<Envelope>),
        source: Option<PeerRef>,
        ticket: Ticket,
    ) -> Request {
        source.into_iter().for_each(|source| lower.peers.begin_waiting(source.association));
        let id = self.add(lower, &mut Buffer::default(), ticket, Role::Probe, source);
        match found {
            Some(message) => self.end_probe(lower, id, message),
            None => self.probes.get_or_insert_default().push(id.into(), pattern),
        }
        Request { index: id.into(), serial: self.serial }
    }

    /// Ends the probes that a message fits which has begun to wait.
    #[inline(never)]
    fn answer_probes(&mut self, lower: &mut Lower, label: Label, message: Envelope) {
        while let Some(id) = self.probes.as_mut().and_then(|probes| probes.take(label)) {
            self.end_probe(lower, id.into(), message);
        }
    }

    fn end_probe(&mut self, lower: &mut Lower, id: ReceiveId, message: Envelope) {
        self.receives[id].message = message;
        self.end(lower, id);
    }

    #[inline]
    fn add(
        &mut self,
        lower: &Lower,
        buffer: &mut Buffer,
        ticket: Ticket,
        role: Role,
        source: Option<PeerRef>,
    ) -> ReceiveId {
        self.serial += 1;
        let (id, receive) = self.receives.occupy();
        receive.loan.begin(buffer);
        (receive.ticket, receive.serial, receive.state, receive.role) =
            (ticket, self.serial, State::Posted, role);
        receive.source = source.map(|source| source.peer.source());
        receive.waits_for = source.map(|source| source.association);
        receive.began = lower.peers.stamp();
        self.index.note(&self.receives, id);
        id
    }

    #[inline]
    fn note_posted(&mut self, id: ReceiveId) -> Request {
        let peak = &mut self.stats.posted_receives_peak;
        *peak = (self.matcher.posted() as u64).max(*peak);
        Request { index: id.into(), serial: self.serial }
    }

    // Getting a message's payload.

    /// Gives a message that has waited to its receive.
    #[inline(always)]
    fn give(&mut self, lower: &mut Lower, id: ReceiveId, Claimed(label, message): Claimed) {
        if let Some(offer) = message.offer() {
            return self.fetch(lower, id, Claimed(label, message), offer);
        }
        if let Some(assembly) = message.assembly() {
            let peer = lower.peers.on_released(message.sender(), 0);
            self.receives[id].message = message.envelope(peer, label);
            return self.assemble(lower, id, (assembly, message.sender()));
        }
        message.unload(&mut self.storage, &mut self.receives[id].loan.buffer);
        let peer = lower.peers.on_released(message.sender(), message.len());
        self.finish(lower, id, message.envelope(peer, label));
    }

    /// Starts to get a payload that its sender still holds.
    #[inline(never)]
    fn fetch(&mut self, lower: &mut Lower, id: ReceiveId, claimed: Claimed, offer: Offer) {
        let (from, message) = (claimed.1.sender(), claimed.envelope(&lower.peers));
        self.receives[id].message = message;
        lower.peers.on_offer_taken(from);
        if lower.peers.has_ended(from) {
            let error = lower.peers.error_of(from);
            return self.fail(lower, id, error);
        }
        self.wait_for(lower, id, from);
        let receive = &mut self.receives[id];
        receive.loan.buffer.size_for(message.len);
        let wanted = message.len.min(receive.loan.buffer.size());
        if let Offer::Rendezvous { key, address, .. } = offer
            && (wanted > 0 && message.len <= lower.memory.max_message())
            && let Some(place) =
                lower.memory.reach_if_it_pays(&mut receive.loan, Purpose::Landing, wanted)
        {
            receive.state = State::Reading(offer.id());
            let (source, into) =
                (RemoteSegment::new(address, key), lower.memory.segment(place, 0, wanted));
            lower.transport.read(from, source, into, WrContext::Read(id));
        } else {
            self.pull(lower, id, from, offer.id());
        }
    }

    /// Records that only `sender` can finish a receive now.
    fn wait_for(&mut self, lower: &mut Lower, id: ReceiveId, sender: AssociationId) {
        lower.peers.begin_waiting(sender);
        let earlier = self.receives[id].waits_for.replace(sender);
        self.index.note(&self.receives, id);
        earlier.into_iter().for_each(|earlier| lower.peers.end_waiting(earlier));
    }

    fn pull(&mut self, lower: &mut Lower, id: ReceiveId, from: AssociationId, offer: OfferId) {
        let receive = &mut self.receives[id];
        receive.state = State::Pulling { received: 0 };
        let pull =
            Control::Pull { offer, receive: id, capacity: receive.loan.buffer.size() as u64 };
        lower.transport.send_when_ready(from, &pull.encode(), WrContext::None);
    }

    /// A piece of `len` bytes has come, of a payload that was pulled.
    pub(crate) fn on_data(
        &mut self,
        lower: &mut Lower,
        Incoming { from, buffer, .. }: Incoming,
        id: ReceiveId,
        (offset, len, total): (u64, usize, u64),
    ) -> Result<(), Violation> {
        let is_next = |receive: &&mut Receive| {
            receive.waits_for == Some(from) && receive.state == State::Pulling { received: offset }
        };
        let receive = self.receives.get_mut(id).filter(is_next);
        let receive = receive.ok_or(Violation("data comes that was not asked for"))?;
        let (received, wanted) =
            (offset + len as u64, total.min(receive.loan.buffer.size() as u64));
        require(received <= wanted, "more data comes than was asked for")?;
        receive
            .loan
            .buffer
            .fill(offset as usize, lower.transport.buffer(buffer).part(Control::LEN, len));
        (receive.state, receive.message.len) = (State::Pulling { received }, total as usize);
        if received == wanted {
            self.finish_with_data(lower, id, from);
        }
        Ok(())
    }

    /// Our READ of a payload is done.
    pub(crate) fn on_read(&mut self, lower: &mut Lower, id: ReceiveId, from: AssociationId) {
        if let State::Reading(offer) = self.receives[id].state {
            lower.peers.count(from, Counted::FinSent);
            lower.transport.send_control(from, offer.fin().as_bytes(), WrContext::None);
            self.end(lower, id);
        }
    }

    /// Gives a receive the fragments of its message that have come. It waits for any others.
    #[inline(never)]
    fn assemble(&mut self, lower: &mut Lower, id: ReceiveId, of: (AssemblyId, AssociationId)) {
        let (receive, from) = (&mut self.receives[id], of.1);
        receive.loan.buffer.size_for(receive.message.len);
        let (below, into) = ((&mut lower.peers, &mut self.storage), (id, &mut receive.loan.buffer));
        if let Some(message) = self.reassembly.bind(below, of, into) {
            self.end_assembled(lower, id, message);
        } else if lower.peers.has_ended(from) {
            let error = lower.peers.error_of(from);
            self.fail(lower, id, error);
        } else {
            receive.state = State::Assembling;
            self.wait_for(lower, id, from);
        }
    }

    /// A fragment of `len` bytes has come.
    pub(crate) fn on_fragment(
        &mut self,
        lower: &mut Lower,
        Incoming { from, buffer, .. }: Incoming,
        (message, len): (Fragmented, usize),
    ) -> Result<(), Violation> {
        let payload = lower.transport.buffer(buffer).part(Control::LEN, len);
        let (below, tags) = ((&mut lower.peers, &mut self.storage), lower.transport.tags());
        if let Some((id, offset, whole)) =
            self.reassembly.on_fragment(below, from, (message, payload), tags)?
        {
            self.receives[id].loan.buffer.fill(offset, payload);
            whole.into_iter().for_each(|message| self.end_assembled(lower, id, message));
        }
        Ok(())
    }

    fn end_assembled(&mut self, lower: &mut Lower, id: ReceiveId, whole: Fragmented) {
        let message = &mut self.receives[id].message;
        *message = Envelope { len: whole.len(), ..message.with_data(whole.data()) };
        self.end(lower, id);
    }

    /// Forgets the fragments of an association that ends, where no receive can have them now.
    pub(crate) fn abandon_fragments(&mut self, peers: &mut Peers, from: AssociationId) {
        self.reassembly.abandon(peers, &mut self.storage, from);
    }

    // Messages that the NIC has not matched.

    /// A message's label, and if it is for a receive of many, the receive for its piece.
    #[inline]
    fn identify(
        &mut self,
        lower: &mut Lower,
        from: Peer,
        tag: Option<u64>,
        len: usize,
    ) -> (Label, Option<ReceiveId>) {
        let Some(tag) = tag else {
            let label = Label { tag: 0, source: from.source() | Label::UNTAGGED };
            return (label, self.piece_for(lower, label, len));
        };
        (Label { tag: tag & self.max_tag, source: from.source() }, None)
    }

    #[inline(always)]
    pub(crate) fn on_eager(
        &mut self,
        lower: &mut Lower,
        incoming: Incoming,
        eager: Eager,
    ) -> Result<(), Violation> {
        let (Incoming { from, buffer, counted }, Eager { tag, data, len }) = (incoming, eager);
        let peer = lower.peers.charge(from, len)?;
        let (label, piece) = self.identify(lower, peer, tag, len);
        let payload = lower.transport.buffer(buffer).part(HEADER, len);
        let (peers, storage) = (&lower.peers, &mut self.storage);
        let keep = |it: Span<'_>| Unexpected::eager((from, peers.stamp()), (it, data), storage);
        let arrival = match piece {
            Some(id) => Arrival::Matched(id.into(), payload),
            None => self.matcher.arrive(label, payload, counted, keep, list!(self, lower)),
        };
        if let Arrival::Matched(id, payload) = arrival {
            self.receives[id.into()].loan.buffer.fill(0, payload);
            self.stats.matched_software += 1;
            lower.peers.on_delivered(len);
            self.finish(lower, id.into(), Envelope::new(peer, label, len, data));
        } else {
            lower.peers.on_stored(from, len);
            self.note_unexpected(lower, label, || Envelope::new(peer, label, len, data));
        }
        Ok(())
    }

    /// The head of a fragmented message, which is charged as an empty one.
    pub(crate) fn on_head(
        &mut self,
        lower: &mut Lower,
        Incoming { from, counted, .. }: Incoming,
        tag: Option<u64>,
        message: Fragmented,
    ) -> Result<(), Violation> {
        let (head, tags) = ((message.id(), Some(message)), lower.transport.tags());
        let (peer, assembly) = self.reassembly.on_head(&mut lower.peers, from, head, tags)?;
        let (label, piece) = self.identify(lower, peer, tag, message.len());
        let waiting = Unexpected::fragmented((from, lower.peers.stamp()), assembly, message);
        let arrival = match piece {
            Some(id) => Arrival::Matched(id.into(), waiting),
            None => self.matcher.arrive(label, waiting, counted, identity, list!(self, lower)),
        };
        if let Arrival::Matched(id, waiting) = arrival {
            self.stats.matched_software += 1;
            lower.peers.on_delivered(0);
            self.receives[id.into()].message = waiting.envelope(peer, label);
            self.assemble(lower, id.into(), (assembly, from));
        } else {
            lower.peers.on_stored(from, 0);
            self.note_unexpected(lower, label, || waiting.envelope(peer, label));
        }
        Ok(())
    }

    pub(crate) fn on_offer(
        &mut self,
        lower: &mut Lower,
        incoming: Incoming,
        tag: Option<u64>,
        offer: Offer,
    ) -> Result<(), Violation> {
        let Incoming { from, counted, .. } = incoming;
        let (peer, offers) = (lower.peers.peer_of(from).peer, self.offers(from));
        let data = offers.remote_data.take(offer.id());
        require(data.is_some() == offer.id().has_data(), "an offer lacks its remote data")?;
        require(!offers.waiting.contains_key(&offer.id()), "it makes an offer twice")?;
        lower.peers.admit_offer(from)?;
        lower.peers.count(from, Counted::OfferSettled);
        let message = Unexpected::offered((from, lower.peers.stamp()), offer, data);
        let (label, piece) = self.identify(lower, peer, tag, offer.len());
        let arrival = match piece {
            Some(id) => Arrival::Matched(id.into(), message),
            None => self.matcher.arrive(label, message, counted, identity, list!(self, lower)),
        };
        match arrival {
            Arrival::Matched(id, message) => {
                self.stats.matched_software += 1;
                self.fetch(lower, id.into(), Claimed(label, message), offer);
            }
            Arrival::Queued(number) => {
                self.offers(from).waiting.insert(offer.id(), number);
                self.note_unexpected(lower, label, || message.envelope(peer, label));
            }
        }
        // A sender that had no credit may have announced this, and there may be some by now.
        lower.peers.top_up(from);
        Ok(())
    }

    /// A message has been thrown away, and the NIC may have `counted` it.
    pub(crate) fn on_dropped(&mut self, counted: bool) {
        self.matcher.pass(counted);
    }

    #[inline]
    fn note_unexpected(&mut self, lower: &mut Lower, label: Label, message: impl Fn() -> Envelope) {
        self.stats.unexpected += 1;
        self.recent_peak = self.recent_peak.max(self.matcher.waiting());
        if self.probes.is_some() {
            self.answer_probes(lower, label, message());
        }
    }

    /// The sender wants an offer back.
    pub(crate) fn on_retract(&mut self, lower: &mut Lower, from: AssociationId, offer: OfferId) {
        if let Some(number) = self.forget_offer(from, offer) {
            self.matcher.retract(number);
            lower.peers.on_offer_taken(from);
            let answer = Control::Retracted { offer }.encode();
            lower.transport.send_when_ready(from, &answer, WrContext::None);
        }
    }

    /// Throws away the waiting offers of an association that has ended.
    pub(crate) fn drop_offers(&mut self, peers: &mut Peers, from: AssociationId) {
        for number in self.offers[from].take().into_iter().flat_map(|it| it.waiting.into_values()) {
            self.matcher.retract(number);
            peers.on_offer_taken(from);
        }
    }

    /// Frees the queue that a flood of messages took, and gives up its storage, if there has been
    /// little use for them since the last call.
    pub(crate) fn take_surplus(&mut self) -> Option<impl Send + use<>> {
        let peak = std::mem::replace(&mut self.recent_peak, self.matcher.waiting());
        self.stats.waiting_messages_peak = self.stats.waiting_messages_peak.max(peak as u64);
        let has_shrunk = self.matcher.compact(peak, |message, number| {
            if let (Some(offer), Some(offers)) =
                (message.offer(), &mut self.offers[message.sender()])
            {
                offers.waiting.insert(offer.id(), number);
            }
        });
        Some(self.storage.take_surplus()).filter(|chunks| has_shrunk || !chunks.is_empty())
    }

    // Messages that the NIC has matched.

    /// Handles the NIC's word on the entry in `slot`. A card may leave out the report of the match
    /// itself before a later one.
    pub(crate) fn on_match(
        &mut self,
        lower: &mut Lower,
        from: AssociationId,
        slot: u16,
        stage: Stage,
    ) -> Result<(), OutOfStep> {
        let (header, is_first) = match stage {
            Stage::Consumed(header) | Stage::Whole(header, _) => (header, true),
            Stage::LeftToHost { header, .. } => (header, self.matcher.consumer(slot).is_none()),
            Stage::Abandoned => (TagHeader::new(0, 0, 0), self.matcher.consumer(slot).is_none()),
            Stage::Landed(_) => (TagHeader::new(0, 0, 0), false),
        };
        if is_first {
            self.begin_match(lower, from, slot, header)?;
        }
        let id = ReceiveId::from(self.matcher.consumer(slot).ok_or(OutOfStep)?);
        let Receive { state: State::Matched { header, how, .. }, waits_for, .. } =
            &mut self.receives[id]
        else {
            return Err(OutOfStep);
        };
        if *waits_for != Some(from) {
            return Err(OutOfStep);
        }
        if matches!(stage, Stage::LeftToHost { .. }) {
            *how = HardwareMatch::LeftToHost;
        }
        let (header, how) = (*header, *how);
        let payload = match stage {
            Stage::Consumed(_) | Stage::LeftToHost { last: false, .. } => return Ok(()),
            Stage::Landed(payload) | Stage::Whole(_, payload) => Some(payload),
            Stage::LeftToHost { last: true, .. } => Some(Payload { len: 0, immediate: None }),
            Stage::Abandoned => None,
        };
        self.matcher.release(slot)?;
        match payload {
            Some(payload) => self.end_match(lower, (id, from), (slot, header, how), payload)?,
            None => {
                let error = lower.peers.error_of(from);
                self.fail(lower, id, error);
            }
        }
        Ok(())
    }

    fn begin_match(
        &mut self,
        lower: &mut Lower,
        from: AssociationId,
        slot: u16,
        header: TagHeader,
    ) -> Result<(), OutOfStep> {
        let id = ReceiveId::from(self.matcher.consumed(slot)?);
        self.stats.matched_hardware += 1;
        self.wait_for(lower, id, from);
        let receive = &mut self.receives[id];
        let how = if header.opcode == header_op::RNDV {
            HardwareMatch::Rendezvous
        } else {
            HardwareMatch::Eager
        };
        // The message has come before the NIC could give the receive up.
        (receive.state, receive.error) = (State::Matched { slot, header, how }, None);
        let (peer, tag) = (lower.peers.peer_of(from).peer, header.tag.get() & self.max_tag);
        receive.message = Envelope { peer, tag, tagged: true, ..Envelope::BLANK };
        if receive.source.is_some_and(|source| source != peer.source()) {
            lower.peers.blame(from, Violation("a message bears another peer's number"));
        }
        Ok(())
    }

    fn end_match(
        &mut self,
        lower: &mut Lower,
        (id, from): (ReceiveId, AssociationId),
        (slot, header, how): (u16, TagHeader, HardwareMatch),
        payload: Payload,
    ) -> Result<(), OutOfStep> {
        let (receive, len, offer) =
            (&mut self.receives[id], payload.len as usize, OfferId::of(header));
        // To the NIC, an announcement is an eager message like any other.
        let eager = Eager::data(header, payload.immediate).filter(|_| how == HardwareMatch::Eager);
        let is_whole = eager.is_some() || how == HardwareMatch::Rendezvous;
        if is_whole && !self.list.accept_landed(&mut receive.loan.buffer, slot, len) {
            return Err(OutOfStep);
        }
        receive.message.len = len;
        if let Some(data) = eager {
            receive.message = receive.message.with_data(data);
            match lower.peers.charge(from, len) {
                Ok(_) => lower.peers.on_delivered(len),
                Err(violation) => lower.peers.blame(from, violation),
            }
        } else if offer.is_fragmented() && !is_whole {
            match self.reassembly.on_head(
                &mut lower.peers,
                from,
                (offer, None),
                lower.transport.tags(),
            ) {
                Ok((_, assembly)) => {
                    lower.peers.on_delivered(0);
                    self.assemble(lower, id, (assembly, from));
                    return Ok(());
                }
                Err(violation) => lower.peers.blame(from, violation),
            }
        } else {
            if offer.has_data() {
                let offers = self.offers[from].get_or_insert_default();
                let data = offers.remote_data.take_or_await(offer, id);
                receive.message = receive.message.with_data(data);
            }
            is_whole.then(|| lower.peers.count(from, Counted::FinSent));
            lower.peers.count(from, Counted::OfferSettled);
            lower.peers.top_up(from);
        }
        if lower.peers.has_broken_protocol(from) {
            let error = lower.peers.error_of(from);
            self.fail(lower, id, error);
        } else if is_whole {
            self.finish_with_data(lower, id, from);
        } else {
            self.pull(lower, id, from, offer);
        }
        Ok(())
    }

    /// Completes a receive that has its payload, unless its remote data is yet to come.
    fn finish_with_data(&mut self, lower: &mut Lower, id: ReceiveId, from: AssociationId) {
        match self.offers[from].as_ref().is_some_and(|it| it.remote_data.is_awaited_by(id)) {
            true => self.receives[id].state = State::Finishing,
            false => self.end(lower, id),
        }
    }

    pub(crate) fn on_remote_data(
        &mut self,
        lower: &mut Lower,
        from: AssociationId,
        offer: OfferId,
        data: u64,
    ) -> Result<(), Violation> {
        if let Some(id) = self.offers(from).remote_data.add(offer, data, lower.transport.tags())? {
            self.receives[id].message = self.receives[id].message.with_data(Some(data));
            if self.receives[id].state == State::Finishing {
                self.end(lower, id);
            }
        }
        Ok(())
    }

    /// The NIC has answered an operation on its list. Says whether there is a list.
    pub(crate) fn on_list_done(
        &mut self,
        lower: &mut Lower,
        op: u8,
        success: bool,
    ) -> Result<Result<(), OutOfStep>, tagwire_driver::Error> {
        Ok(match op {
            _ if !self.list.done(op)? => Err(OutOfStep),
            tag_op::NOOP => {
                self.matcher.sync_done();
                Ok(())
            }
            tag_op::REMOVE => self.matcher.removal_done(success).map(|withdrawn| {
                withdrawn.into_iter().for_each(|id| self.end_without_message(lower, id.into()));
            }),
            _ => Ok(()),
        })
    }

    /// Moves waiting receives up into the NIC's list, and tells the NIC what it must know.
    /// To be called after each batch of arrivals, matches and cancels.
    #[inline(always)]
    pub(crate) fn settle(&mut self, lower: &mut Lower) {
        self.matcher.settle(list!(self, lower));
        self.list.ring();
    }

    /// Whether the NIC may still hold an entry that is no longer posted.
    pub(crate) fn is_withdrawing(&self) -> bool {
        self.matcher.has_removals_pending()
    }

    // Completing.

    /// Ends a receive whose buffer the NIC has finished with.
    #[inline(always)]
    fn finish(&mut self, lower: &mut Lower, id: ReceiveId, message: Envelope) {
        let receive = self.receives.vacate(id);
        receive.waits_for.into_iter().for_each(|source| lower.peers.end_waiting(source));
        lower.memory.release(&mut receive.loan, message.len);
        let (role, buffer, mut error) = (receive.role, receive.loan.end(), receive.error.take());
        if message.len > buffer.size() && role != Role::Probe {
            error = error.or_else(|| Some(truncation(message, buffer.size())));
        }
        let (kind, place) = match role {
            Role::Single => (Kind::Receive, Place::Receive),
            Role::Multi => (Kind::Release, Place::Receive),
            Role::PieceOf(_) => (Kind::Receive, Place::Unlimited),
            Role::Probe => (Kind::Probe, Place::Receive),
        };
        lower.completions.complete(receive.ticket, Ending { kind, place, message, buffer, error });
        if let Role::PieceOf(whole) = role {
            self.end_piece(lower, whole);
        }
    }

    /// [`Receiver::finish`] out of line, for a receive whose record has its message.
    #[inline(never)]
    fn end(&mut self, lower: &mut Lower, id: ReceiveId) {
        self.finish(lower, id, self.receives[id].message);
    }

    #[cold]
    fn fail(&mut self, lower: &mut Lower, id: ReceiveId, error: Error) {
        self.receives[id].error = Some(Box::new(error));
        self.end(lower, id);
    }

    /// Ends a receive that has left the matcher. One for many messages waits for those that it has.
    fn end_without_message(&mut self, lower: &mut Lower, id: ReceiveId) {
        (self.receives[id].message, self.receives[id].state) = (Envelope::BLANK, State::Finishing);
        if self.multi.get(&id).is_none_or(|multi| multi.unfinished == 0) {
            self.multi.remove(&id);
            self.end(lower, id);
        }
    }

    // Receives for many messages.

    pub(crate) fn post_multi(
        &mut self,
        lower: &mut Lower,
        buffer: &mut Buffer,
        least: usize,
        ticket: Ticket,
    ) -> Request {
        let (mut cutter, pattern) = (Cutter::new(buffer.take()), Pattern::untagged(None));
        let id = self.add(lower, &mut cutter.stub(), ticket, Role::Multi, None);
        self.multi.insert(id, MultiReceive { cutter, least: least.max(1), unfinished: 0 });
        self.matcher.post(id.into(), pattern, false, list!(self, lower));
        let request = self.note_posted(id);
        // A message that is waiting fits no older receive, so `piece_for` finds this one or none.
        while let Some((label, len)) =
            self.matcher.peek(&pattern).map(|(label, it)| (label, it.len()))
            && let Some(piece) = self.piece_for(lower, label, len)
            && let Some(claimed) = self.claim(&pattern)
        {
            self.give(lower, piece, claimed);
        }
        request
    }

    /// A receive for an untagged message, if the oldest that fits it is one for many.
    #[inline(never)]
    fn piece_for(&mut self, lower: &mut Lower, label: Label, len: usize) -> Option<ReceiveId> {
        loop {
            let id = ReceiveId::from(self.matcher.oldest_in_software(label)?);
            let (multi, ticket) = (self.multi.get_mut(&id)?, self.receives[id].ticket);
            // Only a message that would not fit the whole buffer either is cut short.
            let fits = len <= multi.cutter.left() || multi.cutter.is_unused();
            let buffer = fits.then(|| multi.cutter.cut(len));
            multi.unfinished += usize::from(fits);
            let is_full = !fits || multi.cutter.left() < multi.least;
            let piece = buffer.map(|mut buffer| {
                _ = lower.completions.admit(ticket.context(), Place::Unlimited);
                self.add(lower, &mut buffer, ticket, Role::PieceOf(id), None)
            });
            if is_full {
                self.matcher.cancel(id.into(), list!(self, lower));
                self.end_without_message(lower, id);
            }
            if piece.is_some() {
                return piece;
            }
        }
    }

    #[cold]
    fn end_piece(&mut self, lower: &mut Lower, whole: ReceiveId) {
        self.multi.entry(whole).and_modify(|multi| multi.unfinished -= 1);
        if self.receives[whole].state == State::Finishing {
            self.end_without_message(lower, whole);
        }
    }

    // Ending receives early.

    pub(crate) fn cancel(&mut self, lower: &mut Lower, Request { index, serial }: Request) {
        if self.receives.get(index.into()).is_some_and(|receive| receive.serial == serial) {
            self.withdraw(lower, index.into(), Error::Cancelled);
        }
    }

    /// Says whether there was such a receive with no message yet.
    pub(crate) fn cancel_token(
        &mut self,
        lower: &mut Lower,
        context: ContextId,
        token: u64,
    ) -> bool {
        let found = self.index.find(&self.receives, Key::Token(context, token));
        found.map(|id| self.withdraw(lower, id, Error::Cancelled)).is_some()
    }

    /// Withdraws the receives that have `key`, if any is given, and whose tickets are `wanted`.
    pub(crate) fn withdraw_all(
        &mut self,
        lower: &mut Lower,
        key: Option<Key>,
        wanted: fn(Ticket) -> bool,
        error: &Error,
    ) {
        let found = key.map(|key| self.index.select(&self.receives, key));
        for id in found.unwrap_or_else(|| self.receives.select(|_| true)) {
            if self
                .receives
                .get(id)
                .is_some_and(|it| it.state == State::Posted && wanted(it.ticket))
            {
                self.withdraw(lower, id, error.clone());
            }
        }
    }

    /// Takes back a receive unless it has a message. It then fails with `error`.
    fn withdraw(&mut self, lower: &mut Lower, id: ReceiveId, error: Error) {
        let is_probe = self.probes.as_mut().is_some_and(|probes| probes.remove(id.into()));
        let outcome = if is_probe {
            Cancel::Done
        } else {
            self.matcher.cancel(id.into(), list!(self, lower))
        };
        if outcome != Cancel::TooLate {
            self.receives[id].error = Some(Box::new(error));
        }
        if outcome == Cancel::Done {
            self.end_without_message(lower, id);
        }
    }

    /// Whether any receive has a buffer of this context's.
    pub(crate) fn has_any_of(&mut self, context: ContextId) -> bool {
        self.index.find(&self.receives, Key::Context(context)).is_some()
    }

    /// The associations over which a context's buffers are being filled.
    pub(crate) fn associations_of(&mut self, context: ContextId) -> Vec<AssociationId> {
        let own = self.index.select(&self.receives, Key::Context(context)).into_iter();
        let filling = own.map(|id| &self.receives[id]).filter(|it| it.state != State::Posted);
        filling.filter_map(|receive| receive.waits_for).collect()
    }

    /// Fails the receives that wait for an association that has ended, whose queue pairs are gone.
    pub(crate) fn fail_all(&mut self, lower: &mut Lower, ended: AssociationId, error: &Error) {
        for id in self.index.select(&self.receives, Key::Association(ended)) {
            let error = error.clone();
            match self.receives[id].state {
                State::Posted => {
                    // While the NIC gives it up, it outlasts the association.
                    self.receives[id].waits_for = None;
                    self.withdraw(lower, id, error);
                    continue;
                }
                // A card need not report on a transfer whose queue pair was destroyed.
                State::Matched { slot, .. } => _ = self.matcher.release(slot),
                State::Assembling
                | State::Pulling { .. }
                | State::Reading(_)
                | State::Finishing => {}
            }
            self.fail(lower, id, error);
        }
    }

    /// Fails every receive, once the NIC has been stopped. The matcher's receives mean nothing
    /// afterwards, but its messages can still be looked at.
    pub(crate) fn fail_with_device(&mut self, lower: &mut Lower, error: &Error) {
        self.probes = None;
        for id in self.receives.select(|receive| receive.state == State::Posted) {
            self.receives[id].error = Some(Box::new(error.clone()));
            self.end_without_message(lower, id);
        }
        for id in self.receives.select(|receive| receive.role != Role::Multi) {
            self.fail(lower, id, error.clone());
        }
    }
}

#[cold]
fn truncation(message: Envelope, capacity: usize) -> Box<Error> {
    Box::new(Error::Truncated { message, capacity })
}
