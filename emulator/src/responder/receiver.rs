//! Placing SENDs and datagrams in receive buffers, or in those of a tag list.

use std::hint::cold_path;

use tagwire_hal::Span;
use tagwire_ring::ROUTING_HEADER;
use tagwire_ring::codes::{event, roce_header, syndrome};
use tagwire_ring::cqe::{Outcome, Payload, RawCqe, Route, Stage};
use tagwire_ring::tag_header::{Headers, MAX_RENDEZVOUS_REQUEST, RendezvousHeader, TagHeader};

use super::{Accepted, Env, Rejection};
use crate::ethernet::IpHeader;
use crate::host::{Gid, Host};
use crate::link::{Opcode, Packet};
use crate::qp_context::{CqBinding, LinkLayer, QpContext};
use crate::receive_queue::ReceiveQueue;
use crate::shared_queues::SharedQueues;
use crate::tag_list::{Match, Rendezvous, TagList};
use crate::translation::AccessError;

/// Where a queue pair's receive buffers are posted.
#[derive(Debug)]
pub(crate) enum Buffers {
    None,
    Own(Box<ReceiveQueue>),
    Shared(u32),
}

impl Buffers {
    pub(crate) fn shared_queue(&self) -> Option<u32> {
        if let Self::Shared(number) = *self { Some(number) } else { None }
    }

    #[inline]
    fn resolve<'a>(&'a mut self, queues: &'a mut SharedQueues) -> Option<&'a mut ReceiveQueue> {
        match self {
            Self::Shared(number) => queues.buffers(*number),
            Self::Own(queue) => Some(queue),
            Self::None => None,
        }
    }
}

/// The SEND that is half in, with the `len` that has come.
#[derive(Clone, Copy, Debug)]
enum Inbound {
    Buffer { counter: u16, route: Route, len: u32 },
    Tagged { entry: Match, len: u32 },
}

/// The part of a responder that spends receive buffers, and reports on them.
#[derive(Debug)]
pub(crate) struct Receiver {
    buffers: Buffers,
    cq: CqBinding,
    inbound: Option<Inbound>,
    /// Whether the last message that matched a tag asked for an event.
    solicited: bool,
}

impl Receiver {
    pub(super) fn new(buffers: Buffers, cq: CqBinding) -> Self {
        Self { buffers, cq, inbound: None, solicited: false }
    }

    pub(crate) fn cq(&self) -> CqBinding {
        self.cq
    }

    pub(super) fn shared_queue(&self) -> Option<u32> {
        self.buffers.shared_queue()
    }

    /// The tag list that it receives through.
    pub(crate) fn tag_list<'a>(
        &'a mut self,
        queues: &'a mut SharedQueues,
    ) -> Option<&'a mut TagList> {
        self.buffers.resolve(queues)?.tag_list_mut()
    }

    #[inline]
    pub(super) fn is_in_a_message(&self) -> bool {
        self.inbound.is_some()
    }

    /// Takes the next packet of a SEND.
    #[inline]
    pub(super) fn accept_send(
        &mut self,
        env: &mut Env<'_>,
        packet: &Packet<'_>,
    ) -> Result<Accepted, Rejection> {
        let queue = self.buffers.resolve(env.queues).ok_or(Rejection::NotReady)?;
        let (counter, route, skip) = match self.inbound {
            None => {
                let mut route = Route::Plain;
                if let Some(list) = queue.tag_list_mut() {
                    route = Route::NoTag;
                    if let Some((header, source)) = tag_headers(packet) {
                        if let Some(entry) = list.consume(header.tag.get()) {
                            cold_path();
                            return self.accept_match(env, packet, (entry, header, source));
                        }
                        route = Route::Unexpected;
                    }
                }
                let counter = match queue.take(env.host.iommu()) {
                    Ok(counter) => counter.ok_or(Rejection::NotReady)?,
                    Err(error) => return Err(self.fail(env, error)),
                };
                if route == Route::Unexpected
                    && let Some(list) = queue.tag_list_mut()
                {
                    list.count_unexpected();
                }
                (counter, route, 0)
            }
            Some(Inbound::Buffer { counter, route, len }) => (counter, route, len),
            Some(Inbound::Tagged { entry, len }) => {
                cold_path();
                self.place_tagged(env, (entry, len), packet.payload)?;
                return Ok(self.finish_tagged(env, packet));
            }
        };
        let len = skip.saturating_add(packet.payload.size() as u32);
        if let Err(error) = queue.fill(env.host.translation(), counter, skip, packet.payload) {
            self.inbound = Some(Inbound::Buffer { counter, route, len });
            return Err(self.fail(env, error));
        }
        if packet.header.is_last() {
            self.inbound = None;
            self.report_arrival(env, packet, (counter, route, len), |_| ());
        } else {
            self.inbound = Some(Inbound::Buffer { counter, route, len });
        }
        Ok(Accepted::Done)
    }

    /// Takes the first packet of a message that has matched an entry of the tag list.
    #[inline(never)]
    fn accept_match(
        &mut self,
        env: &mut Env<'_>,
        packet: &Packet<'_>,
        (entry, header, source): (Match, TagHeader, Option<RendezvousHeader>),
    ) -> Result<Accepted, Rejection> {
        self.solicited = packet.header.is_solicited();
        let (whole, is_last) = (packet.payload, packet.header.is_last());
        // What goes into the buffer, and the report if one is enough for the whole message.
        let (bytes, only_report) = match source {
            None => {
                let len = whole.size() - size_of::<TagHeader>();
                let payload = Payload { len: len as u32, immediate: packet.header.immediate() };
                let is_one_packet = is_last && whole.size() <= env.qp.attributes.mtu;
                let report = is_one_packet.then_some(Stage::Whole(header, payload));
                (whole.part(size_of::<TagHeader>(), len), report)
            }
            Some(source) => {
                let is_offloaded = is_last
                    && env.qp.serves_rendezvous
                    && self.tag_list(env.queues).is_some_and(|list| list.serves_rendezvous())
                    && source.len.get() <= entry.buffer.effective_len()
                    && whole.size() <= MAX_RENDEZVOUS_REQUEST;
                if is_offloaded {
                    self.report_match(env, entry.slot, Stage::Consumed(header));
                    return Ok(Accepted::Rendezvous(Rendezvous { entry, header, source }));
                }
                (whole, is_last.then_some(Stage::LeftToHost { header, last: true }))
            }
        };
        let Some(report) = only_report else {
            let left_to_host = Stage::LeftToHost { header, last: false };
            let first = if source.is_some() { left_to_host } else { Stage::Consumed(header) };
            self.report_match(env, entry.slot, first);
            self.place_tagged(env, (entry, 0), bytes)?;
            return Ok(self.finish_tagged(env, packet));
        };
        let queue = self.buffers.resolve(env.queues).ok_or(Rejection::NotReady)?;
        if let Err(error) = queue.fill_tagged(env.host.translation(), entry.buffer, 0, bytes) {
            self.report_match(env, entry.slot, Stage::Consumed(header));
            self.inbound = Some(Inbound::Tagged { entry, len: 0 });
            return Err(self.fail(env, error));
        }
        self.report_match(env, entry.slot, report);
        Ok(Accepted::Done)
    }

    /// Places the next `bytes` of a matched message, after the `skip` that have come.
    #[inline(never)]
    fn place_tagged(
        &mut self,
        env: &mut Env<'_>,
        (entry, skip): (Match, u32),
        bytes: Span<'_>,
    ) -> Result<(), Rejection> {
        self.inbound =
            Some(Inbound::Tagged { entry, len: skip.saturating_add(bytes.size() as u32) });
        let queue = self.buffers.resolve(env.queues).ok_or(Rejection::NotReady)?;
        let placed = queue.fill_tagged(env.host.translation(), entry.buffer, skip, bytes);
        placed.map_err(|error| self.fail(env, error))
    }

    /// Completes the matched message, if `packet` was its last.
    #[inline(never)]
    fn finish_tagged(&mut self, env: &mut Env<'_>, packet: &Packet<'_>) -> Accepted {
        if let Some(Inbound::Tagged { entry, len }) =
            self.inbound.take_if(|_| packet.header.is_last())
        {
            let payload = Payload { len, immediate: packet.header.immediate() };
            self.report_match(env, entry.slot, Stage::Landed(payload));
        }
        Accepted::Done
    }

    /// Takes a packet to a datagram queue pair.
    #[inline(never)]
    pub(crate) fn accept_datagram(
        &mut self,
        env: &mut Env<'_>,
        packet: &Packet<'_>,
    ) -> Result<(), Rejection> {
        let (header, attributes) = (&packet.header, &env.qp.attributes);
        let (skip, flag) = match header.opcode {
            Opcode::Datagram => (ROUTING_HEADER, 0),
            Opcode::RoutedDatagram => (0, RawCqe::ROUTED),
            _ => return Err(Rejection::Dropped),
        };
        let len = skip + packet.payload.size();
        let fits = (ROUTING_HEADER..=ROUTING_HEADER + attributes.mtu).contains(&len);
        let has_keys = header.psn_or_qkey == attributes.qkey && attributes.pkey.admits(header.pkey);
        if !(env.qp.is_receiving() && has_keys && fits) {
            return Err(Rejection::Dropped);
        }
        let listener = match env.qp.link_layer {
            LinkLayer::InfiniBand { .. } => None,
            LinkLayer::Ethernet if skip > 0 => return Err(Rejection::Dropped),
            LinkLayer::Ethernet => {
                let mut header = [0; ROUTING_HEADER];
                packet.payload.read(0, &mut header);
                let listener = env.host.vport().listener(IpHeader::destination_in(header));
                Some(listener.ok_or(Rejection::Dropped)?)
            }
        };
        let (counter, route, len) = (self.take_buffer(env)?, Route::Plain, len as u32);
        let queue = self.buffers.resolve(env.queues).ok_or(Rejection::NotReady)?;
        if let Err(error) = queue.fill(env.host.translation(), counter, skip as u32, packet.payload)
        {
            self.inbound = Some(Inbound::Buffer { counter, route, len });
            return Err(self.fail(env, error));
        }
        self.report_arrival(env, packet, (counter, route, len), |cqe| {
            cqe.source_qpn |= flag;
            listener.inspect(|gid| describe_frame(cqe, gid));
        });
        Ok(())
    }

    /// Spends a buffer on the immediate of a request of `len` bytes that went elsewhere.
    pub(super) fn notify(
        &mut self,
        env: &mut Env<'_>,
        packet: &Packet<'_>,
        (opcode, len): (u8, u32),
    ) -> Result<(), Rejection> {
        let message = (self.take_buffer(env)?, Route::Plain, len);
        self.report_arrival(env, packet, message, |cqe| cqe.ownership.set_opcode(opcode));
        Ok(())
    }

    /// Spends a shared buffer on a message that is to be sent again, as a card does when the
    /// sender starts over.
    pub(crate) fn abort(&mut self, env: &mut Env<'_>) -> Result<(), Rejection> {
        if !env.qp.is_receiving() || self.is_in_a_message() || self.shared_queue().is_none() {
            return Err(Rejection::Dropped);
        }
        let (counter, syndrome) = (self.take_buffer(env)?, syndrome::REMOTE_ABORTED_ERR);
        self.cq.complete(env.host, env.qp.number, Outcome::ReceiveFailed { counter, syndrome });
        Ok(())
    }

    fn take_buffer(&mut self, env: &mut Env<'_>) -> Result<u16, Rejection> {
        let taken =
            self.buffers.resolve(env.queues).map_or(Ok(None), |queue| queue.take(env.host.iommu()));
        taken.map_err(|error| self.fail(env, error))?.ok_or(Rejection::NotReady)
    }

    /// Completes the buffer `counter`, with the message whose last packet is `packet`.
    #[inline(always)]
    fn report_arrival(
        &self,
        env: &mut Env<'_>,
        packet: &Packet<'_>,
        (counter, route, len): (u16, Route, u32),
        adjust: impl FnOnce(&mut RawCqe),
    ) {
        let payload = Payload { len, immediate: packet.header.immediate() };
        let received = (env.qp.number, Outcome::Received { counter, payload, route });
        self.cq.complete_with(env.host, received, |entry| {
            entry.source_lid.set(packet.source_lid);
            entry.source_qpn.set(packet.header.source_qpn & 0xff_ffff);
            entry.ownership.set_solicited(packet.header.is_solicited());
            adjust(entry);
        });
    }

    /// Reports on a matched entry, and frees its slot if that was the last word on it.
    pub(crate) fn report_match(&mut self, env: &mut Env<'_>, slot: u16, stage: Stage) {
        let Some(list) = self.tag_list(env.queues) else { return };
        if !matches!(stage, Stage::Consumed(_) | Stage::LeftToHost { last: false, .. }) {
            list.release(slot);
        }
        let matched = (env.qp.number, Outcome::Matched { slot, stage });
        self.cq.complete_with(env.host, matched, |entry| {
            entry.ownership.set_solicited(self.solicited)
        });
    }

    /// This host's buffer could not take the message.
    #[cold]
    fn fail(&mut self, env: &mut Env<'_>, error: AccessError) -> Rejection {
        env.host.breach(format_args!("a receive of queue pair {:#x}: {error}", env.qp.number));
        let (here, there) = match error {
            AccessError::TooShort => (syndrome::LOCAL_LENGTH_ERR, syndrome::REMOTE_INVAL_REQ_ERR),
            _ => (syndrome::LOCAL_PROT_ERR, syndrome::REMOTE_OP_ERR),
        };
        self.abandon(env, here);
        Rejection::Fatal { event: event::WQ_CATAS_ERROR, syndrome: there }
    }

    /// Gives up on the message that is half in.
    pub(crate) fn abandon(&mut self, env: &mut Env<'_>, syndrome: u8) {
        match self.inbound.take() {
            None => {}
            Some(Inbound::Tagged { entry, .. }) => {
                self.report_match(env, entry.slot, Stage::Abandoned);
            }
            Some(Inbound::Buffer { counter, route, .. }) => {
                if route == Route::Unexpected
                    && let Some(list) = self.tag_list(env.queues)
                {
                    list.uncount_unexpected();
                }
                self.cq.complete(
                    env.host,
                    env.qp.number,
                    Outcome::ReceiveFailed { counter, syndrome },
                );
            }
        }
    }

    /// Returns the buffers in a failed queue pair's own ring, and says whether it has one.
    pub(crate) fn flush(&mut self, qp: &QpContext, host: &mut Host) -> bool {
        let Buffers::Own(queue) = &mut self.buffers else { return false };
        for _ in 0..1 << 16 {
            let Ok(Some(counter)) = queue.take(host.iommu()) else { break };
            let outcome = Outcome::ReceiveFailed { counter, syndrome: syndrome::WR_FLUSH_ERR };
            self.cq.complete(host, qp.number, outcome);
        }
        true
    }

    /// Forgets the message that is half in, and starts its own ring again.
    pub(crate) fn reset(&mut self) {
        self.inbound = None;
        if let Buffers::Own(queue) = &mut self.buffers {
            queue.rewind();
        }
    }
}

/// The headers of a message that is to be matched. Only a rendezvous has the second.
#[inline]
fn tag_headers(packet: &Packet<'_>) -> Option<(TagHeader, Option<RendezvousHeader>)> {
    match packet.tag_headers()? {
        Headers::Eager(header) => Some((header, None)),
        Headers::Rendezvous(header, source) => Some((header, Some(source))),
        Headers::NoTag | Headers::Fin(_) => None,
    }
}

/// Says in a datagram's completion which header it had, and which VLAN. It has no source LID.
fn describe_frame(cqe: &mut RawCqe, to: &Gid) {
    let header = if to.interface.ip.is_ipv4() { roce_header::IPV4 } else { roce_header::IPV6 };
    cqe.source_qpn |= u32::from(header) << RawCqe::ROCE_HEADER_SHIFT;
    cqe.source_lid.set(0);
    if let Some([high, low]) = to.vlan.map(u16::to_be_bytes) {
        cqe.packet_info = [0, 1, high, low];
    }
}
