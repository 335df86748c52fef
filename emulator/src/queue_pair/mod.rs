//! A queue pair: its states, and what passes between its requester and its responder.

pub(crate) mod network;

use std::collections::VecDeque;
use std::hint::cold_path;
use std::net::SocketAddrV4;
use std::time::Duration;

use tagwire_ring::codes::{event, syndrome, tag_op};
use tagwire_ring::counter::Psn;
use tagwire_ring::cqe::{Outcome, Payload, Stage};
use tagwire_ring::eqe::Event;
use tagwire_ring::ifc::qpc;
use tagwire_ring::wqe::{ListAction, Service};

use self::network::Roce;
use crate::host::Host;
use crate::link::{Ack, AckStatus, Flow, Header, LinkId, Links, Packet};
use crate::qp_context::{Path, QpAttributes, QpContext, QpState};
use crate::requester::{LocalOperation, Recovery, Requester, Scratch, Step, WqeError};
use crate::responder::{Accepted, Env, Rejection, Responder};
use crate::scheduler::Scheduler;
use crate::shared_queues::SharedQueues;
use crate::table::Parent;
use crate::way::Way;

/// No doorbell announces a failed queue pair's new receive buffers, so it looks for them this often.
const FLUSH_EVERY: Duration = Duration::from_millis(10);
/// What the queue pairs of one NIC have in common, which each is handed when it acts.
#[derive(Debug)]
pub(crate) struct Common {
    pub(crate) queues: SharedQueues,
    pub(crate) scheduler: Scheduler,
    pub(crate) scratch: Scratch,
    /// Packets that tell peers, by LID, of READs that will get no response. They may outlast
    /// their queue pairs.
    pub(crate) aborts: VecDeque<(u16, Header)>,
    /// Answers for a network that no queue pair is left to send.
    pub(crate) last_answers: Vec<(SocketAddrV4, Header)>,
    /// How many sequence numbers have been gone back over, on a network.
    pub(crate) retransmitted: u64,
}

impl Common {
    #[inline]
    fn env<'a>(&'a mut self, qp: &'a QpContext, host: &'a mut Host) -> Env<'a> {
        Env { qp, host, queues: &mut self.queues }
    }
}

/// What one turn of a queue pair came to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Turn {
    Progress,
    /// Its link is full.
    Blocked,
    /// It has nothing to do until something schedules it again.
    Idle,
}

/// Why a queue pair gets to send.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Occasion {
    Doorbell,
    Scheduled,
}

/// A queue pair of any service.
#[derive(Debug)]
pub(crate) struct QueuePair {
    context: QpContext,
    path: Path,
    requester: Requester,
    responder: Responder,
    roce: Option<Box<Roce>>,
    /// Whether it is among the scheduler's ready ones.
    is_scheduled: bool,
}

impl QueuePair {
    pub(crate) fn new(context: QpContext, requester: Requester, responder: Responder) -> Self {
        Self {
            context,
            path: Path::default(),
            requester,
            responder,
            roce: None,
            is_scheduled: false,
        }
    }

    #[inline]
    pub(crate) fn context(&self) -> &QpContext {
        &self.context
    }

    #[inline]
    pub(crate) fn link(&self) -> Option<LinkId> {
        self.path.link()
    }

    fn shared_queue(&self) -> Option<u32> {
        self.responder.shared_queue()
    }

    /// The objects that it names, which stay the same for all its life.
    pub(crate) fn parents(&self) -> impl Iterator<Item = Parent> + use<> {
        let QpContext { raw, send_cq, xrc_domain, .. } = &self.context;
        // An XRC queue pair is not attached to the queue that it last received into.
        let queue = self.shared_queue().filter(|_| xrc_domain.is_none());
        let cqs = [send_cq.cqn, qpc::CQN_RCV.get32(raw)].map(Parent::Cq);
        cqs.into_iter()
            .chain([Parent::Domain(qpc::PD.get32(raw))])
            .chain(queue.map(Parent::SharedQueue))
    }

    /// The sequence numbers of the next packet that it sends, and of the next that it expects.
    pub(crate) fn psns(&self) -> [Psn; 2] {
        [self.requester.psn(), self.responder.expected()]
    }

    fn flow(&self) -> Flow {
        Flow { qpn: self.context.number, epoch: self.requester.epoch() }
    }

    #[inline]
    pub(crate) fn schedule(&mut self, common: &mut Common) {
        if !std::mem::replace(&mut self.is_scheduled, true) {
            common.scheduler.push_ready(self.context.number);
        }
    }

    pub(crate) fn is_scheduled(&self) -> bool {
        self.is_scheduled
    }

    /// Takes note that the scheduler has given it its turn.
    pub(crate) fn unschedule(&mut self) {
        self.is_scheduled = false;
    }

    /// Makes a transition that firmware has checked, to any state but reset and error.
    pub(crate) fn modify(
        &mut self,
        common: &mut Common,
        to: QpState,
        attributes: QpAttributes,
        raw: Box<[u8]>,
    ) {
        let is_starting = self.context.state != to && to != QpState::Init;
        match (self.context.state, to) {
            (_, QpState::Rtr) => {
                self.responder.set_expected(Psn::new(qpc::NEXT_RCV_PSN.get32(&raw)))
            }
            (QpState::Rtr, _) => {
                self.requester.set_psn(Psn::new(qpc::NEXT_SEND_PSN.get32(&raw)));
                self.requester.set_epoch(common.scheduler.new_epoch());
            }
            _ => {}
        }
        let is_rc = self.context.service == Service::Connected;
        if let Some(peer) = attributes.station.filter(|_| is_rc && is_starting) {
            self.roce = Some(Roce::new(self.roce.take(), peer, self.requester.psn()));
        }
        (self.context.state, self.context.attributes, self.context.raw) = (to, attributes, raw);
        if to == QpState::Rts {
            self.schedule(common);
        }
    }

    /// Takes note of a send doorbell for the request at `counter`.
    #[inline]
    pub(crate) fn ring(&mut self, host: &mut Host, common: &mut Common, counter: u16) {
        let announced = match self.context.state {
            QpState::Rts | QpState::Error => self.requester.announce(host.iommu(), counter),
            _ => Err(WqeError::Invalid("its doorbell rang before it was ready to send")),
        };
        if let Err(error) = announced {
            self.refuse_doorbell(host, common, error);
        } else if self.context.state == QpState::Error {
            self.flush_requests(host, common, syndrome::WR_FLUSH_ERR);
        }
    }

    #[cold]
    fn refuse_doorbell(&mut self, host: &mut Host, common: &mut Common, error: WqeError) {
        host.breach(format_args!("queue pair {:#x}: {error}", self.context.number));
        self.fail_with_event(host, common, event::WQ_CATAS_ERROR);
    }

    /// Takes up to `budget` turns, and has itself scheduled if it could go on. Says whether any
    /// came to something, and how the last went.
    #[inline]
    pub(crate) fn send(
        &mut self,
        host: &mut Host,
        common: &mut Common,
        links: &mut impl Links,
        (occasion, budget): (Occasion, u32),
    ) -> (bool, Turn) {
        if self.roce.is_some() {
            cold_path();
            return (network::send(self, host, common, links, (occasion, budget)), Turn::Idle);
        }
        let (mut progress, mut turn) = (false, Turn::Idle);
        for _ in 0..budget {
            turn = self.take_turn(host, common, links);
            if turn != Turn::Progress {
                break;
            }
            if !(self.requester.has_unsent() || self.responder.remote_access().owes_response()) {
                return (true, Turn::Idle);
            }
            progress = true;
        }
        if turn != Turn::Idle {
            self.schedule(common);
        }
        (progress, turn)
    }

    /// Sends one packet, or carries out one request that needs none. Requests go before responses.
    #[inline(never)]
    fn take_turn(&mut self, host: &mut Host, common: &mut Common, way: &mut impl Way) -> Turn {
        if self.context.state != QpState::Rts || !self.requester.may_send() {
            return self.respond(host, common, way, Turn::Idle);
        }
        let (qp, exit) = (&self.context, (&mut self.path, &mut *way));
        let step = self.requester.send_next(qp, host, exit, &mut common.scratch);
        if let Ok(Step::Sent) = step {
            return Turn::Progress;
        }
        cold_path();
        match step.and_then(|step| self.finish_step(host, common, way, step)) {
            Ok(Turn::Progress) => Turn::Progress,
            Ok(turn) => self.respond(host, common, way, turn),
            Err(error) => self.give_up(host, common, way, error),
        }
    }

    /// Sends a packet of a response if one is owed, and `otherwise` ends the turn so.
    #[inline(never)]
    fn respond(
        &mut self,
        host: &mut Host,
        common: &mut Common,
        way: &mut impl Way,
        otherwise: Turn,
    ) -> Turn {
        let remote_access = self.responder.remote_access();
        if !remote_access.owes_response() {
            return otherwise;
        }
        match remote_access.respond(&self.context, host.translation(), (&mut self.path, way)) {
            Ok(false) => return Turn::Blocked,
            Ok(true) => {}
            Err(rejection) => _ = self.reject(host, common, rejection),
        }
        Turn::Progress
    }

    /// Carries out the request, if `step` has found that it needs no answer from the peer.
    #[inline(never)]
    fn finish_step(
        &mut self,
        host: &mut Host,
        common: &mut Common,
        way: &mut impl Way,
        step: Step,
    ) -> Result<Turn, WqeError> {
        let (heading, mut signalled, operation) = match step {
            Step::Sent => return Ok(Turn::Progress),
            Step::Blocked => return Ok(Turn::Blocked),
            Step::Waiting => return Ok(Turn::Idle),
            Step::Local { heading, signalled, operation } => (heading, signalled, operation),
        };
        match operation {
            LocalOperation::Datagram => {}
            // It completes only after the requests before it, which may be unsignalled.
            LocalOperation::Nop => self.request_ack(way),
            LocalOperation::ChangeKey(change) => {
                let table = common.scratch.pieces().table_of(&change);
                host.translation_mut().change_key(change, table).map_err(WqeError::Invalid)?;
                signalled.then(|| self.request_ack(way));
            }
            LocalOperation::List { action, handled, buffer } => {
                let receiver = self.responder.receiver();
                let (cq, list) = (receiver.cq(), receiver.tag_list(&mut common.queues));
                let missing = WqeError::Invalid("a list operation is on a queue pair with no XRQ");
                let list = list.ok_or(missing)?;
                let success = list.apply(action, handled, buffer).map_err(WqeError::Invalid)?;
                // Its completion goes where the list's messages do.
                if std::mem::take(&mut signalled) {
                    let op = match action {
                        ListAction::Append { .. } => tag_op::APPEND,
                        ListAction::Remove(_) => tag_op::REMOVE,
                        ListAction::Sync => tag_op::NOOP,
                    };
                    let outcome =
                        Outcome::ListDone { op, success, unexpected: list.unexpected().0 };
                    cq.complete(host, self.context.number, outcome);
                }
            }
        }
        self.requester.finish_local(heading, signalled);
        self.retire(host, common);
        Ok(Turn::Progress)
    }

    fn request_ack(&self, way: &mut impl Way) {
        self.path.link().into_iter().for_each(|link| way.links().request_ack(link));
    }

    /// The request at the head of the send queue cannot be carried out.
    #[cold]
    fn give_up(
        &mut self,
        host: &mut Host,
        common: &mut Common,
        way: &mut impl Way,
        error: WqeError,
    ) -> Turn {
        // Earlier requests complete first, and the last of them schedules this one again.
        if self.requester.has_requests_in_flight() {
            self.request_ack(way);
            return self.respond(host, common, way, Turn::Idle);
        }
        if !matches!(error, WqeError::Unreachable) {
            host.breach(format_args!("queue pair {:#x}: {error}", self.context.number));
        }
        self.fail(host, common, error.syndrome());
        Turn::Progress
    }

    /// Acts on the answer to one of its packets.
    #[inline]
    pub(crate) fn acknowledge(&mut self, host: &mut Host, common: &mut Common, ack: Ack) {
        if ack.flow.epoch != self.requester.epoch() {
            return;
        }
        if ack.status != AckStatus::Ack {
            return self.recover(host, common, ack.psn, ack.status);
        }
        self.requester.acknowledge(ack.psn);
        self.retire(host, common);
    }

    #[cold]
    fn recover(&mut self, host: &mut Host, common: &mut Common, psn: Psn, status: AckStatus) {
        match self.requester.recover(&self.context, &self.path, psn, status) {
            Recovery::None => {}
            Recovery::Fail(syndrome) => self.fail(host, common, syndrome),
            Recovery::RetryAfter(delay) => {
                self.requester.set_epoch(common.scheduler.new_epoch());
                common.scheduler.set_timer(self.flow(), delay);
            }
        }
    }

    /// Completes the requests that have finished, which may let others begin.
    fn retire(&mut self, host: &mut Host, common: &mut Common) {
        // The host hears of a rendezvous before its FIN has left, which is the harder order for it.
        while let Some(rendezvous) = self.requester.retire(&self.context, host) {
            let payload = Payload { len: rendezvous.source.len.get(), immediate: None };
            self.report_match(host, common, rendezvous.entry.slot, Stage::Landed(payload));
        }
        if self.requester.has_unsent() {
            self.schedule(common);
        }
    }

    fn report_match(&mut self, host: &mut Host, common: &mut Common, slot: u16, stage: Stage) {
        self.responder.receiver().report_match(&mut common.env(&self.context, host), slot, stage);
    }

    /// Acts on a timer that was set in `epoch`. Says whether the queue pair may send again.
    pub(crate) fn handle_timeout(
        &mut self,
        host: &mut Host,
        common: &mut Common,
        epoch: u32,
    ) -> bool {
        if epoch != self.requester.epoch() {
            return network::handle_timeout(self, host, common, epoch);
        }
        if self.context.state == QpState::Error {
            self.flush_receives(host, common);
            return false;
        }
        self.requester.resume();
        self.schedule(common);
        true
    }

    /// Takes a packet that is addressed to it.
    #[inline]
    pub(crate) fn receive(
        &mut self,
        host: &mut Host,
        common: &mut Common,
        packet: &Packet<'_>,
    ) -> AckStatus {
        if self.context.service != Service::Connected
            && let Some(status) = self.receive_unless_rc(host, common, packet)
        {
            return status;
        }
        if !self.context.listens_to(packet) {
            return AckStatus::UnknownQp;
        }
        if packet.header.opcode.is_response() {
            cold_path();
            self.accept_response(host, common, packet);
            return AckStatus::Ack;
        }
        let outcome = self.responder.receive(&mut common.env(&self.context, host), packet);
        self.follow_request(host, common, outcome)
    }

    /// Does what the responder has left to do after a packet, and gives the peer's answer.
    #[inline(always)]
    fn follow_request(
        &mut self,
        host: &mut Host,
        common: &mut Common,
        outcome: Result<Accepted, Rejection>,
    ) -> AckStatus {
        match outcome {
            Ok(Accepted::Done) => {}
            Ok(Accepted::ResponseOwed) => self.schedule(common),
            Ok(Accepted::Rendezvous(rendezvous)) => {
                self.requester.begin_rendezvous(&self.context, rendezvous);
                self.schedule(common);
            }
            Err(rejection) => return self.reject(host, common, rejection),
        }
        AckStatus::Ack
    }

    /// What services other than RC do with a packet. Without a status, RC's rules go on.
    #[cold]
    fn receive_unless_rc(
        &mut self,
        host: &mut Host,
        common: &mut Common,
        packet: &Packet<'_>,
    ) -> Option<AckStatus> {
        let qp = &self.context;
        match qp.service {
            // Nobody waits for a datagram's answer, whatever became of it.
            Service::Datagram => {
                let accepted =
                    self.responder.receiver().accept_datagram(&mut common.env(qp, host), packet);
                _ = accepted.map_err(|rejection| self.reject(host, common, rejection));
                Some(AckStatus::Ack)
            }
            Service::Keys => Some(AckStatus::Dropped),
            _ if packet.header.opcode.is_response() || !qp.listens_to(packet) => None,
            _ => {
                let rejection =
                    self.responder.select_xrc_queue(qp, &common.queues, packet).err()?;
                Some(self.reject(host, common, rejection))
            }
        }
    }

    #[inline(never)]
    fn accept_response(&mut self, host: &mut Host, common: &mut Common, packet: &Packet<'_>) {
        match self.requester.accept_response(&self.context, host, packet, &mut common.scratch) {
            Ok(false) => {}
            Ok(true) => self.retire(host, common),
            Err(syndrome) => self.fail(host, common, syndrome),
        }
    }

    /// Spends a receive buffer on an aborted completion, and says whether it had one to spend.
    pub(crate) fn abort_receive(&mut self, host: &mut Host, common: &mut Common) -> bool {
        let aborted = self.responder.receiver().abort(&mut common.env(&self.context, host));
        aborted.map_err(|rejection| self.reject(host, common, rejection)).is_ok()
    }

    /// Does what the responder's `rejection` calls for, and gives the peer's answer.
    #[cold]
    fn reject(&mut self, host: &mut Host, common: &mut Common, rejection: Rejection) -> AckStatus {
        match rejection {
            Rejection::Dropped => AckStatus::Dropped,
            Rejection::Stray => AckStatus::UnknownQp,
            Rejection::NotReady => AckStatus::RnrNak(self.context.attributes.rnr_delay),
            Rejection::Fatal { event, syndrome } => {
                if event == event::WQ_ACCESS_ERROR {
                    self.abort_responses(common, syndrome);
                }
                self.fail_with_event(host, common, event);
                AckStatus::Nak(syndrome)
            }
        }
    }

    /// Its link to the peer has ended, and with it whatever was under way.
    pub(crate) fn lose_outgoing_link(&mut self, host: &mut Host, common: &mut Common) {
        self.path.lose_link();
        // There is nobody to tell.
        self.responder.remote_access().abort(&self.context, syndrome::TRANSPORT_RETRY_EXC_ERR);
        if self.requester.is_busy() {
            self.fail(host, common, syndrome::TRANSPORT_RETRY_EXC_ERR);
        }
    }

    /// The link that was to bring its responses has ended. On a card their requests would time out.
    pub(crate) fn lose_incoming_link(&mut self, host: &mut Host, common: &mut Common) {
        if self.requester.awaits_response() {
            self.fail(host, common, syndrome::TRANSPORT_RETRY_EXC_ERR);
        }
    }

    /// Goes to the error state. Its oldest unfinished request gets `why`, and all else is flushed.
    #[cold]
    pub(crate) fn fail(&mut self, host: &mut Host, common: &mut Common, why: u8) {
        if std::mem::replace(&mut self.context.state, QpState::Error) == QpState::Error {
            return;
        }
        self.requester.set_epoch(common.scheduler.new_epoch());
        self.flush_requests(host, common, why);
        let receiver = self.responder.receiver();
        receiver.abandon(&mut common.env(&self.context, host), syndrome::WR_FLUSH_ERR);
        self.abort_responses(common, syndrome::TRANSPORT_RETRY_EXC_ERR);
        if self.shared_queue().is_some() {
            host.raise(Event::LastWqe(self.context.number));
        }
        self.flush_receives(host, common);
    }

    /// Fails for a reason that none of its requests is to blame for, so an event reports it.
    fn fail_with_event(&mut self, host: &mut Host, common: &mut Common, kind: u8) {
        host.raise(Event::QpError { kind, qpn: self.context.number });
        self.fail(host, common, syndrome::WR_FLUSH_ERR);
    }

    #[cold]
    fn flush_requests(&mut self, host: &mut Host, common: &mut Common, why: u8) {
        for rendezvous in self.requester.flush(&self.context, host, why) {
            self.report_match(host, common, rendezvous.entry.slot, Stage::Abandoned);
        }
    }

    fn flush_receives(&mut self, host: &mut Host, common: &mut Common) {
        if self.responder.receiver().flush(&self.context, host) {
            common.scheduler.set_timer(self.flow(), FLUSH_EVERY);
        }
    }

    fn abort_responses(&mut self, common: &mut Common, why: u8) {
        let header = self.responder.remote_access().abort(&self.context, why);
        match (header, &mut self.roce) {
            (None, _) => {}
            (Some(header), None) => {
                common.aborts.push_back((self.context.attributes.remote_lid, header))
            }
            // The peer will ask again, and be told that there is no such queue pair.
            (Some(_), Some(_)) if why == syndrome::TRANSPORT_RETRY_EXC_ERR => {}
            (Some(header), Some(roce)) => {
                roce.refuse(header.psn(), why);
                self.schedule(common);
            }
        }
    }

    /// Goes back to the reset state. What it was doing gets no completions.
    pub(crate) fn reset(&mut self, common: &mut Common) {
        self.abort_responses(common, syndrome::TRANSPORT_RETRY_EXC_ERR);
        // A card would have sent it by now.
        if let Some(mut roce) = self.roce.take() {
            common.last_answers.extend(roce.last_answer(&self.context, self.responder.expected()));
        }
        self.requester.reset();
        self.requester.set_epoch(common.scheduler.new_epoch());
        self.responder.receiver().reset();
        (self.context.state, self.path) = (QpState::Reset, Path::default());
    }
}
