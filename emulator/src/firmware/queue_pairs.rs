//! Creating, describing and destroying queue pairs.

use std::collections::VecDeque;

use tagwire_ring::Field;
use tagwire_ring::codes::{qp as code, rq_type, timestamp};
use tagwire_ring::counter::Psn;
use tagwire_ring::ifc::{
    create_qp_in, create_qp_out, destroy_qp_in, qpc, query_qp_in, query_qp_out,
};
use tagwire_ring::wqe::{BLOCK, SEGMENT, Service};

use super::capabilities::{LOG_MAX_WORK, MAX_RECEIVE_STRIDE};
use super::placement::Place;
use super::{
    Failure, Reply, at_least, below_limit, clear, created, emulated, known, not_emulated, parameter,
};
use crate::host::Accessor;
use crate::nic::Nic;
use crate::transport::{
    Buffers, Inbox, Order, Qp, ReceiveQueue, SendQueue, Settings, Source, State,
};

pub(super) const MISSING: &str = "the queue pair does not exist";
/// With this user index, completions carry the number of the shared queue instead.
const NO_USER_INDEX: u32 = 0xff_ffff;

impl Nic {
    pub(super) fn create_qp(&mut self, input: &[u8]) -> Reply {
        at_least(input, create_qp_in::BYTES)?;
        let context = create_qp_in::QPC.of(input);
        let byte = |field: Field| field.get(context) as u8;
        let service = match byte(qpc::ST) {
            code::ST_RC => Service::Connected,
            code::ST_XRC => Service::Extended,
            // The management queue pairs can send, but nothing is addressed to them.
            code::ST_UD | code::ST_QP0 | code::ST_QP1 => Service::Datagram,
            code::ST_REG_UMR => Service::Keys,
            _ => return Err(not_emulated("a queue pair of this type")),
        };
        let special =
            [qpc::WQ_SIGNATURE, qpc::CD_MASTER, qpc::CD_SLAVE_SEND, qpc::CD_SLAVE_RECEIVE];
        emulated(clear(context, &special), "a signed or cross-channel queue pair")?;
        emulated(byte(qpc::PM_STATE) == code::PM_STATE_MIGRATED, "path migration")?;
        parameter(byte(qpc::TS_FORMAT) <= timestamp::DEFAULT, "the NIC has no real-time clock")?;

        // Linux gives no domain to its queue pair for keys, and no UAR to XRC's receiving end.
        let domain =
            if service == Service::Keys { 0 } else { self.known_domain(qpc::PD, context)? };
        let is_target = service == Service::Extended && qpc::NO_SQ.is_set(context);
        let uar = if is_target { 0 } else { self.known_uar(qpc::UAR_PAGE, context)? };
        let (buffers, source) = self.work_queues(input, service, domain)?;
        let (label, inbox) = self.inbox(context, &buffers)?;
        let qp = Qp {
            number: self.qps.next_number(),
            service,
            state: State::Reset,
            uar,
            send_cq: self.known_cq(qpc::CQN_SND, context)?,
            label,
            inbox,
            xrc_domain: is_target.then(|| self.known_xrc_domain(qpc::XRCD, context)).transpose()?,
            serves_rendezvous: self.serves_rendezvous(context, &buffers)?,
            accessor: Accessor::new(domain),
            context: context.into(),
            settings: Settings::default(),
            send: SendQueue::new(source),
            link: None,
            has_lost_link: false,
            epoch: self.transport.new_epoch(),
            scheduled: false,
            backing_off: false,
            retries_used: 0,
            buffers,
            expected: Psn::default(),
            landing: None,
            written: 0,
            solicited: false,
            responses: VecDeque::new(),
        };
        below_limit(self.qps.len(), self.firmware.choices.log_max_qps)?;
        self.make_room()?;
        created(create_qp_out::QPN, self.qps.insert(qp))
    }

    /// The label of a queue pair's sends, and where its receives are reported.
    fn inbox(&self, context: &[u8], buffers: &Buffers) -> Result<(u32, Inbox), Failure> {
        let (cqn, index) = (self.known_cq(qpc::CQN_RCV, context)?, qpc::USER_INDEX.get32(context));
        let queue =
            buffers.shared_queue().and_then(|number| self.transport.shared_queues.get(number));
        let inbox = queue.and_then(|queue| queue.inbox).unwrap_or(Inbox { cqn, label: index });
        Ok(match (index, buffers.shared_queue().unwrap_or(0)) {
            (NO_USER_INDEX, label) => (label, Inbox { label, ..inbox }),
            _ => (index, inbox),
        })
    }

    fn serves_rendezvous(&self, context: &[u8], buffers: &Buffers) -> Result<bool, Failure> {
        let asked = qpc::OFFLOAD_TYPE.get(context) == u64::from(code::OFFLOAD_TYPE_RNDV);
        let queue =
            buffers.shared_queue().and_then(|number| self.transport.shared_queues.get(number));
        let able = queue.is_some_and(|queue| queue.list.is_some()) && qpc::NO_SQ.is_set(context);
        parameter(able || !asked, "rendezvous offload needs an XRQ and no send queue")?;
        Ok(asked)
    }

    /// The receive ring comes first in a queue pair's pages, and the send ring follows.
    fn work_queues(
        &self,
        input: &[u8],
        service: Service,
        domain: u32,
    ) -> Result<(Buffers, Source), Failure> {
        let context = create_qp_in::QPC.of(input);
        let (log_entries, log_blocks) =
            (qpc::LOG_RQ_SIZE.get32(context), qpc::LOG_SQ_SIZE.get32(context));
        let stride = SEGMENT << qpc::LOG_RQ_STRIDE.get(context);
        parameter(log_entries.max(log_blocks) <= LOG_MAX_WORK, "a ring is too long")?;
        parameter(stride <= MAX_RECEIVE_STRIDE as usize, "its receive stride is too large")?;
        let kind = qpc::RQ_TYPE.get(context) as u8;
        let start = if kind == rq_type::NON_ZERO_RQ { stride << log_entries } else { 0 };
        let blocks = if qpc::NO_SQ.is_set(context) { 0 } else { 1 << log_blocks };
        parameter(blocks == 0 || start.is_multiple_of(BLOCK), "its send ring is misaligned")?;

        let ring = self.ring(input, &Place::of_qp(), start + blocks as usize * BLOCK)?;
        let buffers = match kind {
            // Each XRC message names its own queue.
            _ if service == Service::Extended => Buffers::None,
            rq_type::ZERO_LEN_RQ => Buffers::None,
            rq_type::NON_ZERO_RQ => {
                let queue =
                    ReceiveQueue::new(ring.clone(), 1 << log_entries, stride, domain, Order::Plain);
                Buffers::Own(Box::new(queue))
            }
            rq_type::SRQ_RQ => {
                let number = qpc::SRQN_RMPN_XRQN.get32(context);
                let queue = self.transport.shared_queues.get(number);
                known(
                    queue.filter(|queue| queue.xrc_domain.is_none()),
                    "its shared receive queue does not exist",
                )?;
                Buffers::Shared(number)
            }
            _ => return Err(not_emulated("this kind of receive queue")),
        };
        let source = match blocks {
            0 => Source::Own(VecDeque::new()),
            _ => Source::Host { ring, start, blocks },
        };
        Ok((buffers, source))
    }

    pub(super) fn query_qp(&mut self, input: &[u8]) -> Reply {
        let qp = known(self.qps.get(query_qp_in::QPN.get32(input)), MISSING)?;
        let mut bytes = vec![0; query_qp_out::QPC.byte() + qpc::BYTES];
        let context = query_qp_out::QPC.of_mut(&mut bytes);
        context.copy_from_slice(&qp.context);
        qpc::STATE.set(context, qp.state as u8);
        qpc::NEXT_SEND_PSN.set(context, qp.send.psn.get());
        qpc::NEXT_RCV_PSN.set(context, qp.expected.get());
        Ok(bytes)
    }

    pub(super) fn destroy_qp(&mut self, input: &[u8]) -> Reply {
        known(self.remove_qp(destroy_qp_in::QPN.get32(input)), MISSING)?;
        self.offer_spare_pages()
    }
}
