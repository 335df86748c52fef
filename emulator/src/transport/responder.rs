//! What a queue pair does with a packet from its peer.

use tagwire_hal::Span;
use tagwire_ring::codes::{event, syndrome};
use tagwire_ring::cqe::{Outcome, Payload, Route, Stage};
use tagwire_ring::tag_header::{Headers, MAX_RENDEZVOUS_REQUEST, RendezvousHeader, TagHeader};
use tagwire_ring::wqe::{DataSegment, Operation, RemoteSegment, Service, Writer};

use super::qp::Landing;
use super::send_queue::Rendezvous;
use super::tag_list::TagEntry;
use super::{Buffers, Qp, ReceiveQueue, Scratch, SharedQueue, Transport};
use crate::host::Fault;
use crate::table::Table;
use crate::wire::{Kind, Packet, Verdict};

/// A queue pair's receive buffers.
#[inline(always)]
pub(super) fn buffers_of<'a>(
    own: &'a mut Buffers,
    shared: &'a mut Table<SharedQueue, 0x80>,
) -> Option<&'a mut ReceiveQueue> {
    match own {
        Buffers::None => None,
        Buffers::Own(queue) => Some(queue),
        Buffers::Shared(number) => Some(&mut shared.get_mut(*number)?.buffers),
    }
}

impl Transport {
    pub(crate) fn receive(
        &mut self,
        qp: &mut Qp,
        packet: &Packet<'_>,
        scratch: &mut Scratch,
    ) -> Verdict {
        if qp.service != Service::Connected
            && let Some(verdict) = self.intercept(qp, packet)
        {
            return verdict;
        }
        let header = &packet.header;
        if !qp.listens_to(packet) {
            return Verdict::Unknown;
        }
        let verdict = match header.kind {
            Kind::ReadData | Kind::ReadAborted => {
                self.accept_read_data(qp, packet, scratch);
                return Verdict::Accepted;
            }
            Kind::Datagram | Kind::RoutedDatagram => Verdict::Dropped,
            _ if header.psn() != qp.expected => Verdict::Dropped,
            kind if qp.landing.is_some() != (kind == Kind::Send && !header.first) => {
                self.refuse_request(qp)
            }
            Kind::Write => self.accept_write(qp, packet),
            Kind::Read => self.accept_read(qp, packet),
            Kind::CompareSwap | Kind::FetchAdd => self.accept_atomic(qp, packet),
            Kind::Send => self.accept_send(qp, packet),
        };
        qp.expected = qp.expected.plus((verdict == Verdict::Accepted).into());
        verdict
    }

    /// What services other than RC do with a packet. Without a verdict, RC's rules go on.
    fn intercept(&mut self, qp: &mut Qp, packet: &Packet<'_>) -> Option<Verdict> {
        match (qp.service, packet.header.kind) {
            (Service::Datagram, _) => {
                self.accept_datagram(qp, packet);
                Some(Verdict::Accepted)
            }
            (Service::Keys, _) => Some(Verdict::Dropped),
            (_, Kind::ReadData | Kind::ReadAborted) => None,
            _ => self.turn_to_queue(qp, packet),
        }
    }

    /// An XRC request is served with the buffers, domain and inbox of the queue that it names.
    fn turn_to_queue(&mut self, qp: &mut Qp, packet: &Packet<'_>) -> Option<Verdict> {
        let begins =
            packet.header.first && packet.header.psn() == qp.expected && qp.landing.is_none();
        if !(begins && qp.listens_to(packet)) {
            return None;
        }
        let number = packet.target().queue;
        match self.shared_queues.get(number) {
            Some(SharedQueue { buffers, xrc_domain: Some(domain), inbox: Some(inbox), .. })
                if qp.xrc_domain == Some(*domain) =>
            {
                (qp.buffers, qp.inbox) = (Buffers::Shared(number), *inbox);
                qp.accessor.domain = buffers.accessor.domain;
                None
            }
            _ => Some(self.refuse_request(qp)),
        }
    }

    /// Takes the next receive buffer, or gives the verdict on the packet that needed one.
    pub(super) fn take_buffer(&mut self, qp: &mut Qp) -> Result<u16, Verdict> {
        let queue = buffers_of(&mut qp.buffers, &mut self.shared_queues);
        match queue.map_or(Ok(None), |queue| queue.take(&self.host.memory)) {
            Ok(Some(counter)) => Ok(counter),
            Ok(None) => Err(Verdict::NotReady(qp.settings.rnr_delay)),
            Err(fault) => Err(self.refuse_for_own_fault(qp, fault)),
        }
    }

    /// Spends a shared buffer on a message that is to be sent again, as a card does when the
    /// sender starts over. The queue pair stays up. Says whether there was a buffer to spend.
    pub(crate) fn abort_receive(&mut self, qp: &mut Qp) -> bool {
        let can_begin = qp.is_receiving() && qp.landing.is_none() && qp.shared_queue().is_some();
        let Some(counter) = can_begin.then(|| self.take_buffer(qp).ok()).flatten() else {
            return false;
        };
        let outcome = Outcome::ReceiveFailed { counter, syndrome: syndrome::REMOTE_ABORTED_ERR };
        self.host.complete(qp.inbox.cqn, qp.cqe(outcome));
        true
    }

    fn accept_send(&mut self, qp: &mut Qp, packet: &Packet<'_>) -> Verdict {
        if let Some((landing, landed)) = qp.landing {
            return self.land(qp, packet, landing, landed, packet.payload());
        }
        let mut route = Route::Plain;
        if let Some(list) = self.list_of(qp) {
            let (head, len) = packet.head();
            route = Route::NoTag;
            if let Ok(Headers::Eager(header) | Headers::Rendezvous(header, _)) =
                Headers::parse(&head[..len])
            {
                if let Some(entry) = list.consume(header.tag.get()) {
                    let served = list.serves_rendezvous && qp.serves_rendezvous;
                    return self.begin_matched(qp, packet, entry, &head[..len], served);
                }
                route = Route::Unexpected;
            }
        }
        self.begin_in_buffer(qp, packet, route)
    }

    fn begin_matched(
        &mut self,
        qp: &mut Qp,
        packet: &Packet<'_>,
        entry: TagEntry,
        head: &[u8],
        served: bool,
    ) -> Verdict {
        qp.solicited = packet.header.solicited;
        match Headers::parse(head) {
            Ok(Headers::Eager(header)) => self.begin_eager(qp, packet, entry, header),
            Ok(Headers::Rendezvous(header, source)) => {
                self.begin_rendezvous(qp, packet, entry, header, source, served)
            }
            _ => unreachable!("these bytes have matched"),
        }
    }

    fn begin_in_buffer(&mut self, qp: &mut Qp, packet: &Packet<'_>, route: Route) -> Verdict {
        let counter = match self.take_buffer(qp) {
            Ok(counter) => counter,
            Err(verdict) => return verdict,
        };
        // Counted from its first packet, so that no entry appended meanwhile goes live.
        if route == Route::Unexpected
            && let Some(list) = self.list_of(qp)
        {
            list.delivered = list.delivered.wrapping_add(1);
        }
        self.land_in_buffer(qp, packet, counter, route, 0)
    }

    fn begin_eager(
        &mut self,
        qp: &mut Qp,
        packet: &Packet<'_>,
        entry: TagEntry,
        header: TagHeader,
    ) -> Verdict {
        let whole = packet.payload();
        let payload = whole.part(size_of::<TagHeader>(), whole.size() - size_of::<TagHeader>());
        let landing = Landing::Tag { slot: entry.slot, buffer: entry.buffer };
        if !packet.header.last || whole.size() > qp.settings.mtu {
            self.report_match(qp, entry.slot, Stage::Consumed(header));
            return self.land(qp, packet, landing, 0, payload);
        }
        let landed = Payload { len: payload.size() as u32, immediate: packet.header.immediate };
        self.land_at_once(qp, entry, header, payload, Stage::Whole(header, landed))
    }

    fn begin_rendezvous(
        &mut self,
        qp: &mut Qp,
        packet: &Packet<'_>,
        entry: TagEntry,
        header: TagHeader,
        source: RendezvousHeader,
        served: bool,
    ) -> Verdict {
        let (request, len, slot) = (packet.payload(), source.len.get(), entry.slot);
        if !packet.header.last {
            self.report_match(qp, slot, Stage::LeftToHost { header, last: false });
            return self.land(qp, packet, Landing::Tag { slot, buffer: entry.buffer }, 0, request);
        }
        if !served || len > entry.buffer.effective_len() || request.size() > MAX_RENDEZVOUS_REQUEST
        {
            return self.land_at_once(
                qp,
                entry,
                header,
                request,
                Stage::LeftToHost { header, last: true },
            );
        }
        self.report_match(qp, slot, Stage::Consumed(header));
        let read = Operation::Read(RemoteSegment::new(source.address.get(), source.key.get()));
        let buffer = if len == 0 {
            DataSegment::END
        } else {
            DataSegment { len: source.len, ..entry.buffer }
        };
        let add_buffer = |writer: &mut Writer<&mut _>| writer.pointer(buffer);
        qp.send.post_own(qp.number, read, add_buffer, Some(Rendezvous { slot, header, source }));
        self.schedule(qp);
        Verdict::Accepted
    }

    /// Places a matched message of one packet, which gets one completion.
    fn land_at_once(
        &mut self,
        qp: &mut Qp,
        entry: TagEntry,
        header: TagHeader,
        bytes: Span<'_>,
        stage: Stage,
    ) -> Verdict {
        match self.fill_tagged(qp, entry.buffer, 0, bytes) {
            Ok(()) => {
                self.report_match(qp, entry.slot, stage);
                Verdict::Accepted
            }
            Err(fault) => {
                self.report_match(qp, entry.slot, Stage::Consumed(header));
                self.await_more(
                    qp,
                    Landing::Tag { slot: entry.slot, buffer: entry.buffer },
                    0,
                    Err(fault),
                )
            }
        }
    }

    fn fill_tagged(
        &mut self,
        qp: &mut Qp,
        buffer: DataSegment,
        skip: u32,
        bytes: Span<'_>,
    ) -> Result<(), Fault> {
        let queue = buffers_of(&mut qp.buffers, &mut self.shared_queues).ok_or(Fault::TooShort)?;
        queue.accessor.scatter(&self.host, [Ok(buffer)], skip.into(), bytes)
    }

    /// Places the next `bytes` of a message, and completes it if they are the last.
    fn land(
        &mut self,
        qp: &mut Qp,
        packet: &Packet<'_>,
        landing: Landing,
        landed: u32,
        bytes: Span<'_>,
    ) -> Verdict {
        let (slot, buffer) = match landing {
            Landing::Buffer { counter, route } => {
                return self.land_in_buffer(qp, packet, counter, route, landed);
            }
            Landing::Tag { slot, buffer } => (slot, buffer),
        };
        let len = landed.saturating_add(bytes.size() as u32);
        let placed = self.fill_tagged(qp, buffer, landed, bytes);
        if placed.is_err() || !packet.header.last {
            return self.await_more(qp, landing, len, placed);
        }
        qp.landing = None;
        self.report_match(
            qp,
            slot,
            Stage::Landed(Payload { len, immediate: packet.header.immediate }),
        );
        Verdict::Accepted
    }

    fn land_in_buffer(
        &mut self,
        qp: &mut Qp,
        packet: &Packet<'_>,
        counter: u16,
        route: Route,
        landed: u32,
    ) -> Verdict {
        let len = landed.saturating_add(packet.payload().size() as u32);
        let Some(queue) = buffers_of(&mut qp.buffers, &mut self.shared_queues) else {
            return Verdict::Dropped;
        };
        let placed = queue.fill(&self.host, counter, landed.into(), packet.payload());
        if placed.is_err() || !packet.header.last {
            return self.await_more(qp, Landing::Buffer { counter, route }, len, placed);
        }
        qp.landing = None;
        let payload = Payload { len, immediate: packet.header.immediate };
        let entry = qp.arrival(packet, Outcome::Received { counter, payload, route });
        self.host.complete(qp.inbox.cqn, entry);
        Verdict::Accepted
    }

    /// Records a message that is not whole. If its last part could not be `placed`, it never will be.
    #[cold]
    pub(super) fn await_more(
        &mut self,
        qp: &mut Qp,
        landing: Landing,
        landed: u32,
        placed: Result<(), Fault>,
    ) -> Verdict {
        qp.landing = Some((landing, landed));
        placed.map_or_else(|fault| self.refuse_for_own_fault(qp, fault), |()| Verdict::Accepted)
    }

    /// Reports on a matched entry, and frees its slot if that was the last word on it.
    pub(super) fn report_match(&mut self, qp: &Qp, slot: u16, stage: Stage) {
        let Some(list) = self.list_of(qp) else { return };
        if !matches!(stage, Stage::Consumed(_) | Stage::LeftToHost { last: false, .. }) {
            list.release(slot);
        }
        let mut entry = qp.cqe(Outcome::Matched { slot, stage });
        entry.ownership.set_solicited(qp.solicited);
        self.host.complete(qp.inbox.cqn, entry);
    }

    /// The peer asked for something that this queue pair does not do.
    #[cold]
    pub(super) fn refuse_request(&mut self, qp: &mut Qp) -> Verdict {
        log::warn!("queue pair {:#x} refuses a request that it does not allow", qp.number);
        self.fail_unprompted(qp, event::WQ_INVAL_REQ_ERROR);
        Verdict::Refused(syndrome::REMOTE_INVAL_REQ_ERR)
    }

    /// This host's buffer could not take the message.
    #[cold]
    fn refuse_for_own_fault(&mut self, qp: &mut Qp, fault: Fault) -> Verdict {
        self.host.breach(format_args!("a receive of queue pair {:#x}: {fault}", qp.number));
        let (here, there) = match fault {
            Fault::TooShort => (syndrome::LOCAL_LENGTH_ERR, syndrome::REMOTE_INVAL_REQ_ERR),
            _ => (syndrome::LOCAL_PROT_ERR, syndrome::REMOTE_OP_ERR),
        };
        self.abandon_landing(qp, here);
        self.fail_unprompted(qp, event::WQ_CATAS_ERROR);
        Verdict::Refused(there)
    }
}
