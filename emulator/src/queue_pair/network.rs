//! What a queue pair does on a network, which may lose and reorder packets: RoCE's windows,
//! answers and retries.

use std::net::SocketAddrV4;

use tagwire_ring::codes::syndrome;
use tagwire_ring::counter::Psn;
use tagwire_ring::wqe::Service;

use super::{Common, Occasion, QueuePair, Turn};
use crate::host::Host;
use crate::link::{AckStatus, Aeth, Arrival, Header, Links, Network, Opcode, Packet, Station};
use crate::qp_context::{QpContext, QpState};
use crate::requester::{Burst, Retransmitter, Retry};
use crate::responder::Acknowledger;
use crate::way::NetworkWay;

/// A network's packets are small and leave many to a call, so a turn is worth this many more.
const NETWORK_TURNS: u32 = 4;

/// What a queue pair has while it is connected over a network.
#[derive(Debug)]
pub(super) struct Roce {
    peer: Station,
    retransmitter: Retransmitter,
    acknowledger: Acknowledger,
    burst: Burst,
}

impl Roce {
    /// Sending starts at `psn`. What it has received in an `earlier` state still counts.
    pub(super) fn new(earlier: Option<Box<Self>>, peer: Station, psn: Psn) -> Box<Self> {
        let acknowledger = earlier.map(|it| it.acknowledger).unwrap_or_default();
        let retransmitter = Retransmitter::new(psn, peer.patience);
        Box::new(Self { peer, retransmitter, acknowledger, burst: Burst::default() })
    }

    /// Has the request at `psn` answered with the syndrome `why`.
    pub(super) fn refuse(&mut self, psn: Psn, why: u8) {
        self.acknowledger.on_fatal(psn, why);
    }

    /// The answer that is still owed, if any, and where it goes.
    pub(super) fn last_answer(
        &mut self,
        qp: &QpContext,
        expected: Psn,
    ) -> Option<(SocketAddrV4, Header)> {
        self.acknowledger.take(qp, expected).map(|header| (self.peer.socket, header))
    }
}

/// Sends what the window has room for, the responses that are owed, and then any answer. Says
/// whether there was any.
#[inline(never)]
pub(super) fn send(
    pair: &mut QueuePair,
    host: &mut Host,
    common: &mut Common,
    links: &mut impl Links,
    (occasion, budget): (Occasion, u32),
) -> bool {
    let (Some(roce), Some(network)) = (&mut pair.roce, links.network()) else { return false };
    if occasion == Occasion::Doorbell
        && roce.burst.defers(common.scheduler.now())
        && network.is_watched()
    {
        pair.schedule(common);
        return false;
    }
    roce.retransmitter.limit(network.max_window(pair.context.attributes.mtu));
    let (budget, mut turns) = (if budget > 1 { NETWORK_TURNS * budget } else { 1 }, 0);
    while let Some(roce) = pair.roce.as_ref().filter(|_| turns < budget) {
        let window = roce.retransmitter.window(pair.requester.psn());
        let way = &mut NetworkWay::new(links, roce.peer, window, roce.acknowledger.msn());
        if pair.take_turn(host, common, way) != Turn::Progress {
            break;
        }
        if window.is_accepted {
            catch_up(pair, host, common);
        }
        turns += 1;
    }
    if turns == budget {
        pair.schedule(common);
    }
    let (Some(roce), Some(network)) = (&mut pair.roce, links.network()) else { return false };
    // To a requester, an answer that overtakes a response means that the response is lost.
    let answers = roce.acknowledger.is_due() && !pair.responder.remote_access().owes_response();
    if answers
        && let Some(header) = roce.acknowledger.take(&pair.context, pair.responder.expected())
    {
        network.send_answer(roce.peer.socket, header);
    }
    network.flush();
    roce.burst.on_sent(common.scheduler.now());
    if pair.context.state == QpState::Rts {
        roce.retransmitter.on_sent(pair.requester.psn(), || common.scheduler.now());
    }
    arm_timers(pair, common);
    turns > 0 || answers
}

/// Takes a packet that a network has brought. Gives `false` if it is not the other end of the
/// packet's connection.
pub(crate) fn receive(
    pair: &mut QueuePair,
    host: &mut Host,
    common: &mut Common,
    arrival: &Arrival<'_>,
) -> bool {
    let (qp, header) = (&pair.context, &arrival.packet.header);
    if qp.service == Service::Datagram {
        pair.receive_unless_rc(host, common, &arrival.packet);
        return false;
    }
    let Some(roce) = pair.roce.as_mut().filter(|it| it.peer.sends_from(arrival.from)) else {
        return false;
    };
    if !qp.attributes.pkey.admits(header.pkey) {
        return false;
    }
    if !header.opcode.is_request() {
        if qp.state == QpState::Rts && header.opcode != Opcode::RoutedDatagram {
            take_answer(pair, host, common, &arrival.packet);
        }
        return true;
    }
    if qp.state == QpState::Error {
        let has_nak = roce.acknowledger.on_late_request(header, pair.responder.expected());
        arm_timers(pair, common);
        return has_nak;
    }
    let env = &mut common.env(qp, host);
    let outcome = pair.responder.receive_from_network(env, &mut roce.acknowledger, arrival);
    match (pair.follow_request(host, common, outcome), &mut pair.roce) {
        (AckStatus::UnknownQp, _) => return false,
        (AckStatus::Nak(why), Some(roce)) => roce.acknowledger.on_fatal(header.psn(), why),
        (status @ AckStatus::RnrNak(_), Some(roce)) => {
            roce.acknowledger.on_refused(header.psn(), status)
        }
        _ => {}
    }
    arm_timers(pair, common);
    true
}

/// Takes an ACK, a NAK or a response from a network. Each stands for all packets before its own.
fn take_answer(pair: &mut QueuePair, host: &mut Host, common: &mut Common, packet: &Packet<'_>) {
    let (header, psn) = (&packet.header, packet.header.psn());
    let Some(roce) = pair.roce.as_mut().filter(|it| it.retransmitter.awaits(psn)) else {
        return;
    };
    let status = match header.opcode {
        Opcode::Acknowledge => match Aeth(header.immediate).status() {
            None => return,
            status => status,
        },
        _ => None,
    };
    roce.retransmitter.on_accepted(psn.plus((status == Some(AckStatus::Ack)).into()));
    if status.is_none() {
        catch_up(pair, host, common);
        pair.accept_response(host, common, packet);
    }
    let lacks_response = catch_up(pair, host, common);
    let (Some(roce), QpState::Rts) = (&mut pair.roce, pair.context.state) else { return };
    let (retransmitter, attributes) = (&mut roce.retransmitter, &pair.context.attributes);
    let is_oldest = psn == pair.requester.unacked();
    let retry = match status {
        Some(AckStatus::Nak(why)) if is_oldest || lacks_response => {
            return pair.fail(host, common, why);
        }
        _ if lacks_response && retransmitter.awaits(psn) && !is_oldest => {
            retransmitter.on_gap(attributes, psn)
        }
        // It has gone back already, or the answer is about a later packet.
        _ if !is_oldest || psn == pair.requester.psn() => Retry::No,
        Some(AckStatus::Ack | AckStatus::Dropped) => retransmitter.on_nak(attributes),
        Some(AckStatus::RnrNak(code)) if retransmitter.on_rnr(attributes) => {
            retransmitter.disarm();
            let delay = pair.requester.pause(code);
            common.scheduler.set_timer(pair.flow(), delay);
            Retry::GoBack
        }
        Some(AckStatus::RnrNak(_)) => {
            return pair.fail(host, common, syndrome::RNR_RETRY_EXC_ERR);
        }
        _ => Retry::No,
    };
    act_on(pair, host, common, retry);
}

/// Completes what the peer is known to have taken. Says whether a missing response holds that up.
fn catch_up(pair: &mut QueuePair, host: &mut Host, common: &mut Common) -> bool {
    let (Some(roce), QpState::Rts) = (&mut pair.roce, pair.context.state) else { return false };
    let retransmitter = &mut roce.retransmitter;
    retransmitter.on_progress(pair.requester.unacked(), || common.scheduler.now());
    let lacks_response = pair.requester.acknowledge_before(retransmitter.accepted());
    retransmitter.on_progress(pair.requester.unacked(), || common.scheduler.now());
    pair.retire(host, common);
    lacks_response
}

fn act_on(pair: &mut QueuePair, host: &mut Host, common: &mut Common, retry: Retry) {
    match retry {
        Retry::No => {}
        Retry::GiveUp => pair.fail(host, common, syndrome::TRANSPORT_RETRY_EXC_ERR),
        Retry::GoBack => {
            tagwire_hal::debug!(
                "queue pair {:#x} sends again from PSN {:#x}",
                pair.context.number,
                pair.requester.unacked().get()
            );
            common.retransmitted += u64::from(pair.requester.go_back(&pair.context));
            pair.schedule(common);
        }
    }
    arm_timers(pair, common);
}

/// Starts the timers that a network needs, and has itself scheduled if an answer is due.
fn arm_timers(pair: &mut QueuePair, common: &mut Common) {
    let (Some(roce), qp) = (&mut pair.roce, &pair.context) else { return };
    let mut start = |delay| common.scheduler.start_timer(qp.number, delay);
    roce.acknowledger.arm(&mut start);
    if qp.state == QpState::Rts && !pair.requester.is_paused() {
        roce.retransmitter.arm(&qp.attributes, start);
    }
    if roce.acknowledger.is_due() {
        pair.schedule(common);
    }
}

pub(super) fn handle_timeout(
    pair: &mut QueuePair,
    host: &mut Host,
    common: &mut Common,
    epoch: u32,
) -> bool {
    let Some(roce) = &mut pair.roce else { return false };
    roce.acknowledger.on_timer(epoch);
    let retry = match pair.context.state {
        QpState::Rts => roce.retransmitter.on_timer(&pair.context.attributes, epoch),
        _ => Retry::No,
    };
    act_on(pair, host, common, retry);
    retry != Retry::No || pair.is_scheduled
}

/// Whether an answer of [`AckStatus::UnknownQp`] is about a packet that it waits for.
pub(crate) fn is_refused_by(pair: &QueuePair, Arrival { from, packet, .. }: &Arrival<'_>) -> bool {
    let is_awaited = |roce: &Roce| roce.retransmitter.awaits(packet.header.psn());
    pair.context.attributes.remote_qpn == packet.header.dest_qpn
        && pair.roce.as_ref().is_some_and(|roce| roce.peer.socket == *from && is_awaited(roce))
}

/// Takes an answer that [`is_refused_by`].
pub(crate) fn take_refusal(
    pair: &mut QueuePair,
    host: &mut Host,
    common: &mut Common,
    arrival: &Arrival<'_>,
) {
    match &mut pair.roce {
        Some(roce) if !arrival.is_port_closed => roce.retransmitter.on_unknown_qp(),
        _ => pair.fail(host, common, syndrome::TRANSPORT_RETRY_EXC_ERR),
    }
}

/// The port no longer reaches its network.
pub(crate) fn lose(pair: &mut QueuePair, host: &mut Host, common: &mut Common) {
    if pair.roce.is_some() && pair.requester.is_busy() {
        pair.fail(host, common, syndrome::TRANSPORT_RETRY_EXC_ERR);
    }
}
