//! Creating, describing and destroying queue pairs.

use tagwire_ring::Field;
use tagwire_ring::codes::{qp as code, rq_type, timestamp};
use tagwire_ring::ifc::{
    create_qp_in, create_qp_out, destroy_qp_in, qpc, query_qp_in, query_qp_out,
};
use tagwire_ring::wqe::{BLOCK, SEGMENT, Service};

use super::capabilities::{LOG_MAX_WORK, MAX_RECEIVE_STRIDE};
use super::placement::Place;
use super::reply::{
    Failure, Reply, at_least, below_limit, clear, created, emulated, known, not_emulated, parameter,
};
use super::resources::Resources;
use crate::qp_context::{CqBinding, LinkLayer, QpAttributes, QpContext, QpState};
use crate::queue_pair::QueuePair;
use crate::receive_queue::{QueueType, ReceiveQueue};
use crate::requester::{Requester, SendRing};
use crate::responder::{Buffers, Responder};

pub(super) const MISSING: &str = "the queue pair does not exist";
/// With this user index, completions carry the number of the shared queue instead.
const NO_USER_INDEX: u32 = 0xff_ffff;

pub(super) fn create_qp(nic: &mut Resources<'_>, input: &[u8]) -> Reply {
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
    let special = [qpc::WQ_SIGNATURE, qpc::CD_MASTER, qpc::CD_SLAVE_SEND, qpc::CD_SLAVE_RECEIVE];
    emulated(clear(context, &special), "a signed or cross-channel queue pair")?;
    emulated(byte(qpc::PM_STATE) == code::PM_STATE_MIGRATED, "path migration")?;
    parameter(byte(qpc::TS_FORMAT) <= timestamp::DEFAULT, "the NIC has no real-time clock")?;

    // Linux gives no domain to its queue pair for keys, and no UAR to XRC's receiving end.
    let domain =
        if service == Service::Keys { 0 } else { nic.handles.known_domain(qpc::PD, context)? };
    let is_target = service == Service::Extended && qpc::NO_SQ.is_set(context);
    let uar = if is_target { 0 } else { nic.handles.known_uar(qpc::UAR_PAGE, context)? };
    let (buffers, send_ring) = work_queues(nic, input, service, domain)?;
    let (user_index, receive_cq) = receive_cq(nic, context, &buffers)?;
    let qp = QpContext {
        number: nic.transport.qps().next_number(),
        service,
        state: QpState::Reset,
        uar,
        send_cq: CqBinding { cqn: nic.known_cq(qpc::CQN_SND, context)?, user_index },
        xrc_domain: is_target
            .then(|| nic.handles.known_xrc_domain(qpc::XRCD, context))
            .transpose()?,
        serves_rendezvous: serves_rendezvous(nic, context, &buffers)?,
        link_layer: match nic.config.ethernet {
            Some(_) => LinkLayer::Ethernet,
            None => LinkLayer::InfiniBand { needs_routing_header: nic.config.virtual_function },
        },
        attributes: QpAttributes::default(),
        raw: context.into(),
    };
    below_limit(nic.transport.qps().len(), nic.log_max_qps)?;
    nic.make_room()?;
    let requester = Requester::new(send_ring, domain, nic.config.origin);
    let qp = QueuePair::new(qp, requester, Responder::new(buffers, receive_cq, domain));
    created(create_qp_out::QPN, nic.transport.insert_qp(qp))
}

/// The user index of a queue pair's sends, and where its receives are reported.
fn receive_cq(
    nic: &Resources<'_>,
    context: &[u8],
    buffers: &Buffers,
) -> Result<(u32, CqBinding), Failure> {
    let (cqn, index) = (nic.known_cq(qpc::CQN_RCV, context)?, qpc::USER_INDEX.get32(context));
    let queue = buffers.shared_queue().and_then(|number| nic.transport.shared_queues().get(number));
    let cq = queue.and_then(|queue| queue.cq).unwrap_or(CqBinding { cqn, user_index: index });
    Ok(match (index, buffers.shared_queue().unwrap_or(0)) {
        (NO_USER_INDEX, user_index) => (user_index, CqBinding { user_index, ..cq }),
        _ => (index, cq),
    })
}

fn serves_rendezvous(
    nic: &Resources<'_>,
    context: &[u8],
    buffers: &Buffers,
) -> Result<bool, Failure> {
    let asked = qpc::OFFLOAD_TYPE.get(context) == u64::from(code::OFFLOAD_TYPE_RNDV);
    let queue = buffers.shared_queue().and_then(|number| nic.transport.shared_queues().get(number));
    let able =
        queue.is_some_and(|queue| queue.buffers.tag_list().is_some()) && qpc::NO_SQ.is_set(context);
    parameter(able || !asked, "rendezvous offload needs an XRQ and no send queue")?;
    Ok(asked)
}

/// The receive ring comes first in a queue pair's pages, and the send ring follows.
fn work_queues(
    nic: &Resources<'_>,
    input: &[u8],
    service: Service,
    domain: u32,
) -> Result<(Buffers, Option<SendRing>), Failure> {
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

    let ring = nic.umems.ring(input, &Place::of_qp(), start + blocks as usize * BLOCK)?;
    let buffers = match kind {
        // Each XRC message names its own queue.
        _ if service == Service::Extended => Buffers::None,
        rq_type::ZERO_LEN_RQ => Buffers::None,
        rq_type::NON_ZERO_RQ => {
            let queue = ReceiveQueue::new(
                ring.clone(),
                (1 << log_entries, stride),
                QueueType::Plain,
                domain,
                nic.config.origin,
            );
            Buffers::Own(Box::new(queue))
        }
        rq_type::SRQ_RQ => {
            let number = qpc::SRQN_RMPN_XRQN.get32(context);
            let queue = nic.transport.shared_queues().get(number);
            known(
                queue.filter(|queue| queue.xrc_domain.is_none()),
                "its shared receive queue does not exist",
            )?;
            Buffers::Shared(number)
        }
        _ => return Err(not_emulated("this kind of receive queue")),
    };
    Ok((buffers, (blocks > 0).then_some(SendRing { ring, start, blocks })))
}

pub(super) fn query_qp(nic: &mut Resources<'_>, input: &[u8]) -> Reply {
    let qp = known(nic.transport.qps().get(query_qp_in::QPN.get32(input)), MISSING)?;
    let mut bytes = vec![0; query_qp_out::QPC.byte() + qpc::BYTES];
    let context = query_qp_out::QPC.of_mut(&mut bytes);
    context.copy_from_slice(&qp.context().raw);
    qpc::STATE.set(context, qp.context().state as u8);
    let [sent, expected] = qp.psns();
    qpc::NEXT_SEND_PSN.set(context, sent.get());
    qpc::NEXT_RCV_PSN.set(context, expected.get());
    Ok(bytes)
}

pub(super) fn destroy_qp(nic: &mut Resources<'_>, input: &[u8]) -> Reply {
    known(nic.transport.destroy_qp(destroy_qp_in::QPN.get32(input)), MISSING)?;
    nic.offer_spare_pages()
}
