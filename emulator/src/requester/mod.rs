//! The requester: it turns work requests into packets, and their acknowledgements and responses
//! into completions.

mod burst;
mod datagram;
mod fifo;
mod retransmitter;
mod send_queue;

use std::hint::cold_path;
use std::time::Duration;

use tagwire_hal::Span;
use tagwire_ring::codes::{header_op, syndrome, work};
use tagwire_ring::counter::{Psn, WorkCounter};
use tagwire_ring::cqe::Outcome;
use tagwire_ring::tag_header::TagHeader;
use tagwire_ring::wqe::{
    Atomic, DataSegment, Heading, KeyChange, ListAction, Operation, Piece, PieceList,
    RemoteSegment, Request, Service, Width, Wqe, Writer,
};
use zerocopy::IntoBytes;

pub(crate) use self::burst::Burst;
use self::datagram::Datagram;
use self::fifo::Fifo;
pub(crate) use self::retransmitter::{Retransmitter, Retry};
use self::send_queue::{Fetched, SendQueue};
pub(crate) use self::send_queue::{Scratch, SendRing, WqeError};
use crate::host::Host;
use crate::link::{AckStatus, Flags, Flow, Opcode, Outgoing, Packet, Reth};
use crate::qp_context::{Path, QpContext};
use crate::tag_list::Rendezvous;
use crate::translation::{Accessor, Iommu, Translation};
use crate::way::Way;

const RNR_RETRY_FOR_EVER: u8 = 7;

/// What came of the request at the head of the send queue.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Step {
    /// A packet of it has left.
    Sent,
    /// The link is full.
    Blocked,
    /// It waits for earlier READs, or for room in its window.
    Waiting,
    /// It needs no answer from the peer. The caller carries it out, and then calls
    /// [`Requester::finish_local`].
    Local { heading: Heading, signalled: bool, operation: LocalOperation },
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum LocalOperation {
    Nop,
    /// A datagram has left, and there is nothing more to do.
    Datagram,
    List {
        action: ListAction,
        handled: Option<u16>,
        buffer: DataSegment,
    },
    ChangeKey(KeyChange),
}

/// A request to the peer: its opcode, its immediate, the peer's memory and an atomic's operands.
type Message = (Opcode, Option<u32>, Option<RemoteSegment>, Option<Atomic>);

/// What a requester wants after a packet that was not accepted.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Recovery {
    /// The packet's request has ended already.
    None,
    /// It has gone back to that packet, and is to be resumed after this time.
    RetryAfter(Duration),
    /// Its queue pair is to fail with this syndrome.
    Fail(u8),
}

/// What a request in flight completes on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Awaits {
    Ack,
    Response,
    Nothing,
}

/// A request whose last packet has left. On a network, each part of a long READ is one.
#[derive(Clone, Copy, Debug)]
struct InFlight {
    counter: u16,
    opcode: u8,
    signalled: bool,
    awaits: Awaits,
    /// How many of its sequence numbers, which are its last ones, still await a response.
    unanswered: u8,
    /// The sequence number after that of its last packet.
    end: Psn,
    /// How many packets it has, or for a READ or an atomic operation how many bytes have come back.
    amount: u32,
}

impl InFlight {
    fn packets(&self) -> u32 {
        match self.awaits {
            Awaits::Ack => self.amount,
            Awaits::Response => self.unanswered.into(),
            Awaits::Nothing => 0,
        }
    }
}

/// The sending half of a queue pair.
#[derive(Debug)]
pub(crate) struct Requester {
    queue: SendQueue,
    accessor: Accessor,
    /// The request being sent, and how many sequence numbers it has taken.
    next: WorkCounter,
    packets_sent: u32,
    /// The sequence number of the next packet.
    psn: Psn,
    /// That of the oldest packet that has not been acknowledged.
    unacked: Psn,
    in_flight: Fifo<InFlight>,
    /// How many of those await a response.
    reads: u32,
    /// See [`Flow::epoch`].
    epoch: u32,
    /// Whether it is waiting to send again.
    is_backing_off: bool,
    retries_used: u8,
    /// Changes to keys and to the tag list that it has carried out, and then gone back past.
    changes_done: usize,
}

impl Requester {
    /// A requester whose count of blocks starts at `origin`.
    pub(crate) fn new(ring: Option<SendRing>, domain: u32, origin: u32) -> Self {
        Self {
            queue: SendQueue::new(ring, WorkCounter::new(origin)),
            accessor: Accessor::new(domain),
            next: WorkCounter::new(origin),
            packets_sent: 0,
            psn: Psn::default(),
            unacked: Psn::default(),
            in_flight: Fifo::default(),
            reads: 0,
            epoch: 0,
            is_backing_off: false,
            retries_used: 0,
            changes_done: 0,
        }
    }

    pub(crate) fn psn(&self) -> Psn {
        self.psn
    }

    pub(crate) fn set_psn(&mut self, psn: Psn) {
        (self.psn, self.unacked) = (psn, psn);
    }

    #[inline]
    pub(crate) fn epoch(&self) -> u32 {
        self.epoch
    }

    /// Makes the packets in flight, and any timer, cease to matter.
    pub(crate) fn set_epoch(&mut self, epoch: u32) {
        self.epoch = epoch;
    }

    #[inline]
    pub(crate) fn has_unsent(&self) -> bool {
        self.next != self.queue.announced()
    }

    #[inline]
    pub(crate) fn may_send(&self) -> bool {
        self.has_unsent() && !self.is_backing_off
    }

    /// Whether requests before the one being sent have yet to complete.
    pub(crate) fn has_requests_in_flight(&self) -> bool {
        !self.in_flight.is_empty()
    }

    /// Whether any request has begun and not completed.
    pub(crate) fn is_busy(&self) -> bool {
        self.has_requests_in_flight() || self.packets_sent > 0
    }

    pub(crate) fn awaits_response(&self) -> bool {
        self.reads > 0
    }

    /// Ends the wait that [`Recovery::RetryAfter`] asked for.
    pub(crate) fn resume(&mut self) {
        self.is_backing_off = false;
    }

    /// The first block that the NIC may still read.
    #[inline]
    fn oldest(&self) -> WorkCounter {
        self.in_flight.front().map_or(self.next, |request| WorkCounter::new(request.counter.into()))
    }

    /// Takes note of a doorbell for the request at `counter`.
    #[inline]
    pub(crate) fn announce(&mut self, iommu: &Iommu, counter: u16) -> Result<(), WqeError> {
        self.queue.announce(iommu, counter, self.oldest())
    }

    /// Sends the next packet of the request at the head of the send queue.
    #[inline]
    pub(crate) fn send_next(
        &mut self,
        qp: &QpContext,
        host: &Host,
        way: (&mut Path, &mut impl Way),
        scratch: &mut Scratch,
    ) -> Result<Step, WqeError> {
        let translation = host.translation();
        let (spare, list) = scratch.split();
        let request = self.queue.fetch(translation.iommu(), self.next, spare)?;
        let Fetched { first, bytes } = request;
        if !matches!(first.heading.opcode(), work::SEND | work::SEND_IMM)
            || qp.service != Service::Connected
        {
            cold_path();
            return self.execute(qp, host, way, (Fetched { first, bytes }, list));
        }
        let wqe = Wqe::parse_send(first, &request, list)?;
        if self.is_fenced(qp, &wqe)? {
            return Ok(Step::Waiting);
        }
        let message = (Opcode::Send, first.send_immediate(), None, None);
        self.transmit(qp, translation, way, (&wqe, bytes), message)
    }

    /// Checks whose the request is, and says whether it has to wait for earlier READs.
    #[inline]
    fn is_fenced(&self, qp: &QpContext, wqe: &Wqe<'_>) -> Result<bool, WqeError> {
        if wqe.heading.qpn() != qp.number {
            return Err(WqeError::Invalid("a request has another queue pair's number"));
        }
        Ok(wqe.request.fenced && self.reads > 0)
    }

    /// Goes on with a request that is not RC's SEND, and may have segments before its data.
    #[inline(never)]
    fn execute(
        &mut self,
        qp: &QpContext,
        host: &Host,
        way: (&mut Path, &mut impl Way),
        (request, list): (Fetched<'_>, &mut PieceList),
    ) -> Result<Step, WqeError> {
        let translation = host.translation();
        let wqe = Wqe::parse(request.first, &request, qp.service, list)?;
        if self.is_fenced(qp, &wqe)? {
            return Ok(Step::Waiting);
        }
        let Wqe { heading, request: Request { signalled, .. }, solicited, pieces, len, .. } = wqe;
        let local = |operation| Ok(Step::Local { heading, signalled, operation });
        let message = match wqe.request.operation {
            Operation::Send(immediate) => (Opcode::Send, immediate, None, None),
            Operation::Write(to) => (Opcode::Write, None, Some(to), None),
            Operation::WriteAndTell(to, immediate) => {
                (Opcode::Write, Some(immediate), Some(to), None)
            }
            Operation::Read(from) => (Opcode::Read, None, Some(from), None),
            Operation::Atomic(at, atomic) => {
                (Opcode::of_atomic(&atomic), None, Some(at), Some(atomic))
            }
            Operation::SendTo(vector, immediate) => {
                let datagram = Datagram { vector, immediate, solicited, len };
                datagram::send(qp, (host.vport(), way.1.links()), datagram, |to| {
                    self.accessor.gather(translation, (pieces, request.bytes), 0, to)
                })?;
                return local(LocalOperation::Datagram);
            }
            // Its completion, if it asks for one, went with the list's messages the first time.
            Operation::List(..) if self.changes_done > 0 => {
                self.changes_done -= 1;
                let operation = LocalOperation::Nop;
                return Ok(Step::Local { heading, signalled: false, operation });
            }
            Operation::List(action, handled) => {
                return local(LocalOperation::List { action, handled, buffer: pointer(pieces, 0) });
            }
            Operation::ChangeKey(_) if self.changes_done > 0 => {
                self.changes_done -= 1;
                return local(LocalOperation::Nop);
            }
            Operation::ChangeKey(change) => {
                if qp.service == Service::Connected {
                    self.queue.check_fence(host.iommu(), self.next.plus(heading.blocks()))?;
                }
                return local(LocalOperation::ChangeKey(change));
            }
            Operation::Nop => return local(LocalOperation::Nop),
        };
        self.transmit(qp, translation, way, (&wqe, request.bytes), message)
    }

    /// Sends the next packet of any request to the peer.
    #[inline(always)]
    fn transmit<W: Way>(
        &mut self,
        qp: &QpContext,
        translation: &Translation,
        (path, way): (&mut Path, &mut W),
        (wqe, bytes): (&Wqe<'_>, Span<'_>),
        (opcode, immediate, remote, atomic): Message,
    ) -> Result<Step, WqeError> {
        let (signalled, accessor) = (wqe.request.signalled, &self.accessor);
        let is_read = opcode.awaits_response();
        if is_read && self.reads >= qp.attributes.reads_issued {
            return Ok(Step::Waiting);
        }
        if wqe.len > qp.attributes.max_message
            || atomic.is_some_and(|atomic| wqe.len != atomic.width().size() as u64)
        {
            return Err(WqeError::Length);
        }
        let operands = atomic.map(|atomic| atomic.encode());

        let max_payload = way.open(qp, path).ok_or(WqeError::Unreachable)?;
        let offset = self.packets_sent * max_payload;
        let left = (wqe.len as u32).checked_sub(offset);
        let mut left = left.ok_or(WqeError::Invalid("a request was overwritten"))?;
        let len = match is_read {
            false => max_payload.min(left) as usize,
            true => operands.map_or(0, |(_, len)| len),
        };
        let is_last = is_read || len == left as usize;
        let (mut psns, mut ends_request) = (1, is_last);
        if W::IS_NETWORK {
            let packets = left.div_ceil(max_payload).max(1);
            psns = way.allowance(is_read.then_some((self.packets_sent, packets)));
            if psns == 0 {
                return Ok(Step::Waiting);
            }
            if is_read && psns < packets {
                (left, ends_request) = (psns * max_payload, false);
            }
        }
        let reth = (remote.is_some() || wqe.queue.is_some()).then(|| {
            let RemoteSegment { address, key, .. } = remote.unwrap_or(RemoteSegment::new(0, 0));
            let (address, queue) = (address.get().wrapping_add(offset.into()), wqe.queue);
            Reth { address, key: key.get(), len: left, queue: queue.unwrap_or(0), reserved: 0 }
        });
        let flags = Flags::new(offset == 0 || W::IS_NETWORK && is_read, is_last, wqe.solicited);
        let packet = Outgoing {
            header: qp.header(opcode, flags, self.psn).with_immediate(immediate),
            reth,
            len,
            flow: Flow { qpn: qp.number, epoch: self.epoch },
            ack_request: signalled || is_read,
        };
        let has_left = way.send(
            path,
            packet,
            #[inline(always)]
            |payload| match operands {
                None => accessor.gather(translation, (wqe.pieces, bytes), offset, payload),
                Some((operands, len)) => {
                    payload.write(0, &operands[..len]);
                    Ok(())
                }
            },
        );
        if !has_left.ok_or(WqeError::Unreachable)?? {
            return Ok(Step::Blocked);
        }
        (self.psn, self.packets_sent) = (self.psn.plus(psns), self.packets_sent + psns);
        if is_read {
            self.reads += 1;
            self.track(
                wqe.heading,
                signalled && ends_request,
                Awaits::Response,
                (psns as u8, offset),
            );
        } else if is_last {
            self.track(wqe.heading, signalled, Awaits::Ack, (0, self.packets_sent));
        }
        if ends_request {
            self.advance(wqe.heading);
        }
        Ok(Step::Sent)
    }

    /// Moves past the request that [`Step::Local`] was about.
    pub(crate) fn finish_local(&mut self, heading: Heading, signalled: bool) {
        self.track(heading, signalled, Awaits::Nothing, (0, 0));
        self.advance(heading);
    }

    /// Adds the request at the head of the send queue to those in flight.
    #[inline(always)]
    fn track(
        &mut self,
        heading: Heading,
        signalled: bool,
        awaits: Awaits,
        (unanswered, amount): (u8, u32),
    ) {
        let (counter, opcode, end) = (self.next.get() as u16, heading.opcode(), self.psn);
        self.in_flight.push_back(InFlight {
            counter,
            opcode,
            signalled,
            awaits,
            unanswered,
            end,
            amount,
        });
    }

    #[inline(always)]
    fn advance(&mut self, heading: Heading) {
        (self.next, self.packets_sent) = (self.next.plus(heading.blocks()), 0);
    }

    /// The first sequence number that is not acknowledged, nor on a network answered.
    pub(crate) fn unacked(&self) -> Psn {
        self.unacked
    }

    /// Takes note that the peer has taken all packets before `end`, which may lie beyond those that
    /// have been sent again. Says whether a missing response keeps it from getting there.
    pub(crate) fn acknowledge_before(&mut self, end: Psn) -> bool {
        let taken = end.since(self.unacked).min(self.psn.since(self.unacked));
        let mut awaiting = self.in_flight.iter().take_while(|_| self.reads > 0);
        let read = awaiting.find(|request| request.awaits == Awaits::Response);
        let answered = read.map_or(taken, |read| read.end.since(self.unacked) - read.packets());
        drop(awaiting);
        self.unacked = self.unacked.plus(taken.min(answered));
        answered < taken
    }

    /// Takes note that the peer has accepted all packets up to the one with `psn`.
    #[inline]
    pub(crate) fn acknowledge(&mut self, psn: Psn) {
        if psn.since(self.unacked) < self.psn.since(self.unacked) {
            (self.unacked, self.retries_used) = (psn.plus(1), 0);
        }
    }

    /// Completes the finished requests at the front, so that completions keep their order. It stops
    /// at a rendezvous whose payload has come, posts its FIN, and gives it to the caller to report.
    #[inline]
    pub(crate) fn retire(&mut self, qp: &QpContext, host: &mut Host) -> Option<Rendezvous> {
        let (psn, outstanding) = (self.psn, self.psn.since(self.unacked));
        let is_done = |request: &InFlight| match request.awaits {
            Awaits::Ack => psn.since(request.end) >= outstanding,
            awaits => awaits == Awaits::Nothing,
        };
        while let Some(request) = self.in_flight.pop_front_if(is_done) {
            // The last part of an internal request is always signalled.
            if !request.signalled {
                continue;
            }
            if !self.queue.is_internal() {
                let InFlight { counter, opcode, awaits, amount, .. } = request;
                let len = if awaits == Awaits::Ack { 0 } else { amount };
                let sent = (qp.number, Outcome::Sent { counter, opcode });
                qp.send_cq.complete_with(host, sent, |entry| entry.len.set(len));
            } else if let Some(rendezvous) = self.queue.pop_internal() {
                self.post_fin(qp, &rendezvous);
                return Some(rendezvous);
            }
        }
        None
    }

    /// Posts the READ of a rendezvous that the responder has matched.
    pub(crate) fn begin_rendezvous(&mut self, qp: &QpContext, rendezvous: Rendezvous) {
        let Rendezvous { entry, source, .. } = rendezvous;
        let read = Operation::Read(RemoteSegment::new(source.address.get(), source.key.get()));
        let buffer = match source.len.get() {
            0 => DataSegment::END,
            _ => DataSegment { len: source.len, ..entry.buffer },
        };
        self.queue.post_internal(
            qp.number,
            read,
            |writer| writer.pointer(buffer),
            Some(rendezvous),
        );
    }

    #[cold]
    fn post_fin(&mut self, qp: &QpContext, Rendezvous { header, source, .. }: &Rendezvous) {
        let fin = TagHeader { opcode: header_op::FIN, ..*header };
        let add_fin =
            |writer: &mut Writer<&mut _>| writer.inline(fin.as_bytes(), source.as_bytes());
        self.queue.post_internal(qp.number, Operation::Send(None), add_fin, None);
    }

    /// Decides what to do about a packet that was not accepted. To retry, it goes back to that
    /// packet, because the peer drops all that followed it as out of sequence.
    #[cold]
    pub(crate) fn recover(
        &mut self,
        qp: &QpContext,
        path: &Path,
        psn: Psn,
        status: AckStatus,
    ) -> Recovery {
        let Some(place) = self.find_packet(psn) else { return Recovery::None };
        let attributes = &qp.attributes;
        let (delay, allowed, syndrome) = match status {
            AckStatus::Nak(syndrome) => return Recovery::Fail(syndrome),
            AckStatus::RnrNak(code) => {
                let allowed = Some(attributes.rnr_retries).filter(|&it| it != RNR_RETRY_FOR_EVER);
                (rnr_delay(code), allowed, syndrome::RNR_RETRY_EXC_ERR)
            }
            // The peer's NIC has gone, and another has its LID. No retry could succeed.
            AckStatus::UnknownQp if path.has_lost_link() => {
                return Recovery::Fail(syndrome::TRANSPORT_RETRY_EXC_ERR);
            }
            AckStatus::Ack | AckStatus::Dropped | AckStatus::UnknownQp => (
                attributes.ack_timeout(),
                Some(attributes.retries),
                syndrome::TRANSPORT_RETRY_EXC_ERR,
            ),
        };
        if allowed.is_some_and(|allowed| self.retries_used >= allowed) {
            return Recovery::Fail(syndrome);
        }
        self.retries_used += u8::from(allowed.is_some());
        self.rewind(psn, place);
        self.is_backing_off = true;
        Recovery::RetryAfter(delay)
    }

    /// On a network, goes back to the oldest packet that is neither acknowledged nor answered. Says
    /// how many sequence numbers that is.
    pub(crate) fn go_back(&mut self, qp: &QpContext) -> u32 {
        let count = self.psn.since(self.unacked);
        if let Some((index, mut before)) = self.find_packet(self.unacked) {
            if let Some(InFlight { awaits: Awaits::Response, amount, .. }) =
                self.in_flight.get_mut(index)
            {
                before = *amount / qp.attributes.mtu as u32;
            }
            self.rewind(self.unacked, (index, before));
        }
        count
    }

    /// Sends nothing until it is resumed, and gives the time that an RNR NAK's `code` asks for.
    pub(crate) fn pause(&mut self, code: u8) -> Duration {
        self.is_backing_off = true;
        rnr_delay(code)
    }

    pub(crate) fn is_paused(&self) -> bool {
        self.is_backing_off
    }

    /// Makes `psn` the next to be sent, from the place that [`Requester::find_packet`] gave for it.
    fn rewind(&mut self, psn: Psn, (index, packets_before): (usize, u32)) {
        if let Some(request) = self.in_flight.get_mut(index) {
            self.next = WorkCounter::new(request.counter.into());
        }
        let undone = self.in_flight.iter().skip(index);
        self.changes_done +=
            undone.filter(|it| matches!(it.opcode, work::UMR | work::TAG_MATCHING)).count();
        self.in_flight.truncate(index);
        self.reads =
            self.in_flight.iter().filter(|it| it.awaits == Awaits::Response).count() as u32;
        self.set_psn(psn);
        self.packets_sent = packets_before;
    }

    /// The position of the request that a packet belongs to, and how many of its packets came
    /// before. The request that is being sent follows those in flight.
    fn find_packet(&self, psn: Psn) -> Option<(usize, u32)> {
        let requests = self.in_flight.iter().map(|request| (request.end, request.packets()));
        let mut all = requests.chain([(self.psn, self.packets_sent)]).enumerate();
        all.find_map(|(index, (end, packets))| {
            let from_end = end.since(psn);
            (1..=packets).contains(&from_end).then(|| (index, packets - from_end))
        })
    }

    /// Takes in part of the response to a READ or an atomic operation. Says whether it was awaited,
    /// or gives the syndrome that the queue pair is to fail with.
    pub(crate) fn accept_response(
        &mut self,
        qp: &QpContext,
        host: &mut Host,
        packet: &Packet<'_>,
        scratch: &mut Scratch,
    ) -> Result<bool, u8> {
        let header = packet.header;
        let index = self.in_flight.iter().position(|request| request.awaits == Awaits::Response);
        let request = index.and_then(|index| self.in_flight.get_mut(index));
        let is_next = |request: &&mut InFlight| request.end == header.psn().plus(request.packets());
        let Some(request) = request.filter(is_next) else { return Ok(false) };
        if header.opcode == Opcode::ReadAborted {
            return Err(header.immediate().unwrap_or(0) as u8);
        }
        let is_on_network = qp.attributes.station.is_some();
        let (at, skip) = (WorkCounter::new(request.counter.into()), request.amount);
        let (mut found, mut end) = ([0; 8], 0);
        let (spare, list) = scratch.split();
        let placed = self.queue.fetch(host.iommu(), at, spare).and_then(|request| {
            let Wqe { pieces, len, request: Request { operation, .. }, .. } =
                Wqe::parse(request.first, &request, qp.service, list)?;
            let payload = match (operation, header.opcode, packet.payload.size()) {
                (Operation::Atomic(_, atomic), Opcode::AtomicResponse, 8) => {
                    packet.payload.read(0, &mut found);
                    as_delivered(&mut found, atomic.width()).into()
                }
                (Operation::Read(_), Opcode::ReadResponse, _) => packet.payload,
                _ => return Ok(false),
            };
            end = u64::from(skip) + payload.size() as u64;
            let fits = match is_on_network {
                // A response that was asked for again may begin with any opcode.
                true => end == len.min(u64::from(skip) + qp.attributes.mtu as u64),
                false => end <= len && header.is_last() == (end == len),
            };
            if fits {
                let rest = |number| Ok(pointer(pieces, number));
                self.accessor.scatter(
                    host.translation(),
                    pointer(pieces, 0),
                    rest,
                    skip,
                    payload,
                )?;
            }
            Ok(fits)
        });
        match placed {
            Ok(true) => request.amount = end as u32,
            Ok(false) => return Err(syndrome::BAD_RESP_ERR),
            Err(error) => {
                host.breach(format_args!("a READ of queue pair {:#x}: {error}", qp.number));
                return Err(syndrome::LOCAL_PROT_ERR);
            }
        }
        if is_on_network {
            self.unacked = header.psn().plus(1);
        }
        request.unanswered -= u8::from(is_on_network || header.is_last());
        if request.unanswered == 0 {
            (request.awaits, self.reads) = (Awaits::Nothing, self.reads - 1);
        }
        Ok(true)
    }

    /// Ends every announced request with an error, signalled or not: the oldest with `why`, and the
    /// rest as flushed. Gives the rendezvous that it has thereby abandoned.
    pub(crate) fn flush(
        &mut self,
        qp: &QpContext,
        host: &mut Host,
        mut why: u8,
    ) -> Vec<Rendezvous> {
        let (mut at, end) = (self.oldest(), self.queue.announced());
        while at != end && !self.queue.is_internal() {
            let syndrome = std::mem::replace(&mut why, syndrome::WR_FLUSH_ERR);
            let outcome = Outcome::SendFailed { counter: at.get() as u16, syndrome };
            at = at.plus(self.queue.blocks_at(host.iommu(), at));
            qp.send_cq.complete(host, qp.number, outcome);
        }
        self.in_flight.truncate(0);
        (self.next, self.packets_sent, self.reads) = (end, 0, 0);
        self.queue.drain_internal()
    }

    /// Forgets every request, and starts again from the first block.
    pub(crate) fn reset(&mut self) {
        self.queue.rewind();
        self.changes_done = 0;
        self.in_flight.truncate(0);
        self.set_psn(Psn::default());
        (self.next, self.packets_sent, self.reads, self.is_backing_off, self.retries_used) =
            Default::default();
    }
}

/// What an atomic operation found, from the wire's big-endian form to the one that the host gets.
/// Only a number of eight bytes is put in the host's order.
fn as_delivered(found: &mut [u8; 8], width: Width) -> &mut [u8] {
    if width == Width::Eight {
        *found = u64::from_be_bytes(*found).to_ne_bytes();
    }
    &mut found[8 - width.size()..]
}

/// The data segment with this number, or the one that ends a list.
fn pointer(pieces: &[Piece], number: usize) -> DataSegment {
    match pieces.get(number) {
        Some(&Piece::Pointer(segment)) => segment,
        _ => DataSegment::END,
    }
}

/// InfiniBand's table of RNR delays: 0.01 ms for code 1, doubling every two codes. 0 stands for 32.
fn rnr_delay(code: u8) -> Duration {
    let code = code.wrapping_sub(1) % 32 + 1;
    Duration::from_micros(if code.is_multiple_of(2) || code == 1 { 10 } else { 15 } << (code / 2))
}

#[cfg(test)]
mod tests {
    #[test]
    fn rnr_delays_follow_the_table() {
        let micros = [0, 1, 2, 3, 6, 12, 31].map(|code| super::rnr_delay(code).as_micros());
        assert_eq!(micros, [655_360, 10, 20, 30, 80, 640, 491_520]);
    }
}
