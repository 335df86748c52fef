//! The transport: it finds the queue pair that a doorbell, a packet, an acknowledgement or a timer
//! is for. It reaches the wire only through [`Links`].

use std::collections::{BTreeSet, VecDeque};
use std::io;
use std::time::Duration;

use tagwire_ring::codes::syndrome;
use tagwire_ring::wqe::Heading;

use crate::clock::Clock;
use crate::host::Host;
use crate::link::{
    AckStatus, Aeth, Arrival, Ended, LinkId, LinkTx, Links, Network, Opcode, Outgoing, Packet,
};
use crate::qp_context::{QpAttributes, QpState};
use crate::queue_pair::{Common, Occasion, QueuePair, Turn, network};
use crate::requester::Scratch;
use crate::scheduler::Scheduler;
use crate::shared_queues::SharedQueues;
use crate::table::{Parent, References, Table};

/// Packets that one link or queue pair handles before the others, and the host, get a turn.
pub(crate) const BATCH: u32 = 32;

type Qps = Table<QueuePair, 0x100>;

/// The queue pairs of one NIC, and what they share.
#[derive(Debug)]
pub(crate) struct Transport {
    qps: Qps,
    /// The remote LID and the number of each queue pair that has been given one.
    by_remote_lid: BTreeSet<(u16, u32)>,
    references: References,
    common: Common,
}

impl Transport {
    pub(crate) fn new(clock: Clock) -> io::Result<Self> {
        let common = Common {
            queues: SharedQueues::default(),
            scheduler: Scheduler::new(clock),
            scratch: Scratch::new()?,
            aborts: VecDeque::new(),
            last_answers: Vec::new(),
            retransmitted: 0,
        };
        Ok(Self {
            qps: Table::default(),
            by_remote_lid: BTreeSet::new(),
            references: References::default(),
            common,
        })
    }

    /// See [`Table::start_at`].
    pub(crate) fn number_qps_from(&mut self, random: u32) {
        self.qps.start_at(random);
    }

    pub(crate) fn qps(&self) -> &Qps {
        &self.qps
    }

    pub(crate) fn shared_queues(&self) -> &SharedQueues {
        &self.common.queues
    }

    pub(crate) fn shared_queues_mut(&mut self) -> &mut SharedQueues {
        &mut self.common.queues
    }

    /// Adds a queue pair, which has the next number of [`Transport::qps`].
    pub(crate) fn insert_qp(&mut self, qp: QueuePair) -> u32 {
        self.references.add(qp.parents());
        self.qps.insert(qp)
    }

    /// Whether any queue pair or shared queue names `parent`.
    pub(crate) fn uses(&self, parent: Parent) -> bool {
        self.references.contains(parent) || self.common.queues.uses(parent)
    }

    /// See [`QueuePair::modify`].
    pub(crate) fn modify_qp(
        &mut self,
        qpn: u32,
        to: QpState,
        attributes: QpAttributes,
        raw: Box<[u8]>,
    ) -> Option<()> {
        let qp = self.qps.get_mut(qpn)?;
        self.by_remote_lid.remove(&(qp.context().attributes.remote_lid, qpn));
        self.by_remote_lid.insert((attributes.remote_lid, qpn));
        qp.modify(&mut self.common, to, attributes, raw);
        Some(())
    }

    /// Whether any queue pair has `lid` at its other end.
    pub(crate) fn is_connected_to(&self, lid: u16) -> bool {
        self.by_remote_lid.range((lid, 0)..=(lid, u32::MAX)).next().is_some()
    }

    /// Takes a queue pair to the error state, after the acknowledgements that are waiting, which a
    /// card would have heard.
    pub(crate) fn fail_qp(
        &mut self,
        host: &mut Host,
        links: &mut impl Links,
        qpn: u32,
    ) -> Option<()> {
        if let Some(link) = self.qps.get(qpn)?.link() {
            self.poll_acks(host, links, link, u32::MAX);
        }
        self.qps.get_mut(qpn).map(|qp| qp.fail(host, &mut self.common, syndrome::WR_FLUSH_ERR))
    }

    pub(crate) fn reset_qp(&mut self, qpn: u32) -> Option<()> {
        self.qps.get_mut(qpn).map(|qp| qp.reset(&mut self.common))
    }

    pub(crate) fn destroy_qp(&mut self, qpn: u32) -> Option<()> {
        let mut qp = self.qps.remove(qpn)?;
        self.references.remove(qp.parents());
        self.by_remote_lid.remove(&(qp.context().attributes.remote_lid, qpn));
        qp.reset(&mut self.common);
        if qp.is_scheduled() {
            self.common.scheduler.forget(qpn);
        }
        Some(())
    }

    /// Destroys every queue pair and shared queue.
    pub(crate) fn clear(&mut self) {
        for qpn in self.qps.iter().map(|(qpn, _)| qpn).collect::<Vec<_>>() {
            self.destroy_qp(qpn);
        }
        self.common.queues = SharedQueues::default();
    }

    /// Takes a send doorbell and, if `at_once`, sends what the link has room for.
    #[inline]
    pub(crate) fn ring(
        &mut self,
        host: &mut Host,
        links: &mut impl Links,
        (uar, heading): (u32, Heading),
        at_once: bool,
    ) {
        let (qpn, common) = (heading.qpn(), &mut self.common);
        let Some(qp) = self.qps.get_mut(qpn).filter(|qp| qp.context().uar == uar) else {
            return host.discard_frames(uar, heading);
        };
        if let Some(tx) = qp.link().and_then(|link| links.tx(link)) {
            tx.prefetch();
        }
        qp.ring(host, common, heading.counter());
        if !at_once {
            qp.schedule(common);
        } else if qp.send(host, common, links, (Occasion::Doorbell, BATCH)).1 == Turn::Blocked {
            self.unblock(host, links, qpn);
        }
    }

    /// A host that only sends never polls, so its acknowledgements are collected here.
    #[cold]
    fn unblock(&mut self, host: &mut Host, links: &mut impl Links, qpn: u32) {
        if let Some(link) = self.qps.get(qpn).and_then(QueuePair::link) {
            self.poll_acks(host, links, link, u32::MAX);
        }
        if let Some(qp) = self.qps.get_mut(qpn) {
            qp.send(host, &mut self.common, links, (Occasion::Scheduled, BATCH));
        }
    }

    /// How many queue pairs may have something to send.
    #[inline]
    pub(crate) fn ready(&self) -> usize {
        self.common.scheduler.ready()
    }

    pub(crate) fn ready_pairs(&self) -> impl Iterator<Item = u32> {
        self.common.scheduler.ready_pairs()
    }

    /// Gives the ready queue pair at `position` up to `budget` turns, and says whether it used any.
    #[inline(never)]
    pub(crate) fn send_ready(
        &mut self,
        host: &mut Host,
        links: &mut impl Links,
        position: usize,
        budget: u32,
    ) -> bool {
        let qpn = self.common.scheduler.take_ready(position);
        let Some(qp) = qpn.and_then(|qpn| self.qps.get_mut(qpn)) else { return false };
        qp.unschedule();
        qp.send(host, &mut self.common, links, (Occasion::Scheduled, budget)).0
    }

    /// Takes a packet, and gives the answer for its sender.
    #[inline]
    pub(crate) fn receive(&mut self, host: &mut Host, packet: &Packet<'_>) -> AckStatus {
        match self.qps.get_mut(packet.header.dest_qpn) {
            Some(qp) => qp.receive(host, &mut self.common, packet),
            None => AckStatus::UnknownQp,
        }
    }

    /// Takes a packet that a network has brought. Says whether a queue pair is connected to its sender.
    pub(crate) fn receive_from_network(&mut self, host: &mut Host, arrival: &Arrival<'_>) -> bool {
        let (header, common) = (arrival.packet.header, &mut self.common);
        if header.opcode == Opcode::Acknowledge
            && Aeth(header.immediate).status() == Some(AckStatus::UnknownQp)
        {
            let refused = self.qps.values_mut().filter(|qp| network::is_refused_by(qp, arrival));
            refused.for_each(|qp| network::take_refusal(qp, host, common, arrival));
            return true;
        }
        self.qps
            .get_mut(header.dest_qpn)
            .is_some_and(|qp| network::receive(qp, host, common, arrival))
    }

    /// Fails what was under way on a network, which the port no longer reaches.
    pub(crate) fn lose_network(&mut self, host: &mut Host) {
        self.qps.values_mut().for_each(|qp| network::lose(qp, host, &mut self.common));
    }

    /// Sends the answers that queue pairs still owed when they were reset or destroyed.
    pub(crate) fn send_last_answers(&mut self, links: &mut impl Links) {
        if let Some(network) = links.network() {
            self.common
                .last_answers
                .drain(..)
                .for_each(|(to, header)| network.send_answer(to, header));
            network.flush();
        }
    }

    /// How many packets have been sent or asked for again, on a network.
    pub(crate) fn retransmitted(&self) -> u64 {
        self.common.retransmitted
    }

    /// Raises the events for the shared queues that arrivals have left short of buffers.
    #[inline]
    pub(crate) fn check_limits(&mut self, host: &mut Host) {
        if self.common.queues.has_limits() {
            self.common.queues.check_limits(host);
        }
    }

    /// See [`QueuePair::abort_receive`].
    pub(crate) fn abort_receive(&mut self, host: &mut Host, qpn: u32) -> bool {
        self.qps.get_mut(qpn).is_some_and(|qp| qp.abort_receive(host, &mut self.common))
    }

    /// Acts on the answers to up to `most` of a link's packets, and says whether any had come.
    #[inline(never)]
    pub(crate) fn poll_acks(
        &mut self,
        host: &mut Host,
        links: &mut impl Links,
        link: LinkId,
        most: u32,
    ) -> bool {
        let Some(tx) = links.tx(link) else { return false };
        let polled = tx.poll_acks(most, |ack| {
            if let Some(qp) = self.qps.get_mut(ack.flow.qpn) {
                qp.acknowledge(host, &mut self.common, ack);
            }
        });
        polled.unwrap_or_else(|_| {
            tagwire_hal::warn!("dropping a link whose receiver wrote garbage");
            links.close(link);
            self.follow_ended_links(host, links);
            true
        })
    }

    /// Fails what was under way on the links that have ended. Whoever ends a link calls this next.
    #[cold]
    pub(crate) fn follow_ended_links(&mut self, host: &mut Host, links: &mut impl Links) {
        while let Some(ended @ (Ended::Outgoing(lid) | Ended::Incoming(lid))) = links.take_ended() {
            for &(_, qpn) in self.by_remote_lid.range((lid, 0)..=(lid, u32::MAX)) {
                let Some(qp) = self.qps.get_mut(qpn) else { continue };
                match ended {
                    Ended::Outgoing(_) => qp.lose_outgoing_link(host, &mut self.common),
                    Ended::Incoming(_) => qp.lose_incoming_link(host, &mut self.common),
                }
            }
        }
    }

    /// Whether [`Transport::run_deferred`] has anything to wait for.
    #[inline]
    pub(crate) fn has_deferred(&self) -> bool {
        self.common.scheduler.has_timers() || !self.common.aborts.is_empty()
    }

    /// Runs the timers that are due, and sends the aborts that there is room for. Says whether
    /// either came to anything.
    #[inline(never)]
    pub(crate) fn run_deferred(&mut self, host: &mut Host, links: &mut impl Links) -> bool {
        let mut progress = false;
        for flow in self.common.scheduler.take_due() {
            let qp = self.qps.get_mut(flow.qpn);
            progress |= qp.is_some_and(|qp| qp.handle_timeout(host, &mut self.common, flow.epoch));
        }
        let waiting = self.common.aborts.len();
        self.common.aborts.retain(|&(lid, header)| {
            let Some(tx) = links.route(lid).and_then(|link| links.tx(link)) else { return false };
            tx.send(Outgoing::unacknowledged(header, 0), |_| Ok::<_, ()>(())) == Ok(false)
        });
        progress || self.common.aborts.len() < waiting
    }

    pub(crate) fn time_to_next_timer(&self) -> Option<Duration> {
        self.common.scheduler.time_to_next_timer()
    }

    /// How long the least patient queue pair goes on retrying, if any retries.
    pub(crate) fn retry_span(&self) -> Option<Duration> {
        let senders =
            self.qps.iter().map(|(_, qp)| qp.context()).filter(|qp| qp.state == QpState::Rts);
        let timed = senders.map(|qp| qp.attributes).filter(|it| it.log_ack_timeout > 0);
        timed.map(|it| it.retry_span()).min()
    }
}
