//! The three kinds of shared receive queue: RMPs, XRQs and XRC SRQs. One table numbers them all.

use tagwire_ring::Field;
use tagwire_ring::codes::{shared_queue, status};
use tagwire_ring::ifc::{
    arm_rq_in, arm_xrc_srq_in, create_rmp_in, create_rmp_out, create_xrc_srq_in,
    create_xrc_srq_out, create_xrq_in, create_xrq_out, destroy_rmp_in, destroy_xrc_srq_in,
    destroy_xrq_in, modify_rmp_in, query_rmp_in, query_rmp_out, query_xrc_srq_in,
    query_xrc_srq_out, query_xrq_in, query_xrq_out, rmp_bitmask, rmpc,
    tag_matching_topology_context as topology, wq, xrc_srqc, xrqc,
};
use tagwire_ring::wqe::SEGMENT;

use super::capabilities::{LOG_MAX_OBJECTS, LOG_MAX_WORK, MAX_RECEIVE_STRIDE};
use super::placement::Place;
use super::reply::{
    Failure, Reply, at_least, below_limit, clear, created, done, emulated, known, not_emulated,
    parameter, require, unused,
};
use super::resources::Resources;
use crate::qp_context::CqBinding;
use crate::receive_queue::{QueueType, ReceiveQueue};
use crate::shared_queues::SharedQueue;
use crate::table::Parent;
use crate::tag_list::TagList;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Flavour {
    Rmp,
    Xrq,
    Xrc,
}

impl Flavour {
    fn of(queue: &SharedQueue) -> Self {
        match queue {
            _ if queue.buffers.tag_list().is_some() => Self::Xrq,
            SharedQueue { xrc_domain: Some(_), .. } => Self::Xrc,
            _ => Self::Rmp,
        }
    }
}

pub(super) fn create_rmp(nic: &mut Resources<'_>, input: &[u8]) -> Reply {
    at_least(input, create_rmp_in::BYTES)?;
    let context = create_rmp_in::CTX.of(input);
    let ready = rmpc::STATE.get(context) == u64::from(shared_queue::RMPC_STATE_RDY);
    parameter(ready, "it is not created ready")?;
    emulated(!rmpc::BASIC_CYCLIC_RCV_WQE.is_set(context), "entries without links")?;
    let buffers = work_queue(nic, input, rmpc::WQ.within(create_rmp_in::CTX))?;
    let limit = wq::LWM.within(rmpc::WQ).get32(context);
    add_shared_queue(nic, create_rmp_out::RMPN, plain_queue(buffers, context), limit)
}

pub(super) fn create_xrq(nic: &mut Resources<'_>, input: &[u8]) -> Reply {
    require(nic.config.tags > 0, status::BAD_OP_ERR, "the NIC has no XRQs")?;
    at_least(input, create_xrq_in::BYTES)?;
    let context = create_xrq_in::XRQ_CONTEXT.of(input);
    let tagged = xrqc::TOPOLOGY.get(context) == u64::from(shared_queue::XRQC_TOPOLOGY_TAG_MATCHING);
    emulated(tagged, "an XRQ without a tag list")?;
    let log_slots =
        topology::LOG_MATCHING_LIST_SZ.get32(xrqc::TAG_MATCHING_TOPOLOGY_CONTEXT.of(context));
    parameter((1..=nic.config.log_list_slots()).contains(&log_slots), "its list is too long")?;
    if nic.config.refuses_lists {
        return Err(Failure::Denied(status::NO_RES_ERR));
    }
    let rendezvous = xrqc::OFFLOAD.get(context) == u64::from(shared_queue::XRQC_OFFLOAD_RNDV);
    let buffers = work_queue(nic, input, xrqc::WQ.within(create_xrq_in::XRQ_CONTEXT))?;
    let list = TagList::new(1 << log_slots, rendezvous, nic.config.race, nic.config.origin as u16);
    let buffers = buffers.with_tag_list(list);
    let queue = SharedQueue {
        cq: Some(CqBinding {
            cqn: nic.known_cq(xrqc::CQN, context)?,
            user_index: xrqc::USER_INDEX.get32(context),
        }),
        ..plain_queue(buffers, context)
    };
    add_shared_queue(nic, create_xrq_out::XRQN, queue, wq::LWM.within(xrqc::WQ).get32(context))
}

pub(super) fn create_xrc_queue(nic: &mut Resources<'_>, input: &[u8]) -> Reply {
    at_least(input, create_xrc_srq_in::BYTES)?;
    let context = create_xrc_srq_in::XRC_SRQ_CONTEXT_ENTRY.of(input);
    let plain = clear(context, &[xrc_srqc::WQ_SIGNATURE, xrc_srqc::DBR_UMEM_VALID])
        && !create_xrc_srq_in::XRC_SRQ_UMEM_VALID.is_set(input);
    emulated(plain, "an XRC queue that is signed, or in a registered region")?;
    let buffers = shared_buffers(
        nic,
        input,
        QueueType::Linked,
        &Place::of_xrc_queue(),
        xrc_srqc::LOG_XRC_SRQ_SIZE.get32(context),
        SEGMENT << xrc_srqc::LOG_RQ_STRIDE.get(context),
        nic.handles.known_domain(xrc_srqc::PD, context)?,
    )?;
    let queue = SharedQueue {
        xrc_domain: Some(nic.handles.known_xrc_domain(xrc_srqc::XRCD, context)?),
        cq: Some(CqBinding {
            cqn: nic.known_cq(xrc_srqc::CQN, context)?,
            user_index: xrc_srqc::USER_INDEX.get32(context),
        }),
        ..plain_queue(buffers, context)
    };
    add_shared_queue(nic, create_xrc_srq_out::XRC_SRQN, queue, xrc_srqc::LWM.get32(context))
}

fn plain_queue(buffers: ReceiveQueue, context: &[u8]) -> SharedQueue {
    SharedQueue { buffers, xrc_domain: None, cq: None, context: context.into() }
}

fn work_queue(
    nic: &Resources<'_>,
    input: &[u8],
    work_queue: Field,
) -> Result<ReceiveQueue, Failure> {
    let context = work_queue.of(input);
    emulated(!wq::WQ_SIGNATURE.is_set(context), "a signed queue")?;
    let kind = match wq::WQ_TYPE.get(context) as u8 {
        shared_queue::WQ_TYPE_LINKED_LIST => QueueType::Linked,
        shared_queue::WQ_TYPE_CYCLIC => QueueType::Cyclic,
        _ => return Err(not_emulated("a striding queue")),
    };
    shared_buffers(
        nic,
        input,
        kind,
        &Place::of_work_queue(work_queue),
        wq::LOG_WQ_SZ.get32(context),
        1 << wq::LOG_WQ_STRIDE.get(context),
        nic.handles.known_domain(wq::PD, context)?,
    )
}

fn shared_buffers(
    nic: &Resources<'_>,
    input: &[u8],
    kind: QueueType,
    place: &Place,
    log_entries: u32,
    stride: usize,
    domain: u32,
) -> Result<ReceiveQueue, Failure> {
    parameter(log_entries <= LOG_MAX_WORK, "its size is out of range")?;
    let strides = 2 * SEGMENT..=MAX_RECEIVE_STRIDE as usize;
    parameter(strides.contains(&stride), "its stride is out of range")?;
    let ring = nic.umems.ring(input, place, stride << log_entries)?;
    Ok(ReceiveQueue::new(ring, (1 << log_entries, stride), kind, domain, nic.config.origin))
}

fn add_shared_queue(
    nic: &mut Resources<'_>,
    reply: Field,
    queue: SharedQueue,
    limit: u32,
) -> Reply {
    below_limit(nic.transport.shared_queues().table().len(), LOG_MAX_OBJECTS)?;
    nic.make_room()?;
    let number = nic.transport.shared_queues_mut().insert(queue);
    nic.transport.shared_queues_mut().set_limit(number, limit);
    created(reply, number)
}

fn known_queue<'a>(
    nic: &'a Resources<'_>,
    flavour: Flavour,
    number: u32,
) -> Result<&'a SharedQueue, Failure> {
    let queue = nic.transport.shared_queues().get(number);
    known(queue.filter(|queue| Flavour::of(queue) == flavour), "the queue does not exist")
}

pub(super) fn arm_rmp(nic: &mut Resources<'_>, input: &[u8]) -> Reply {
    at_least(input, modify_rmp_in::BYTES)?;
    let ready = rmpc::STATE.within(modify_rmp_in::CTX).get(input)
        == u64::from(shared_queue::RMPC_STATE_RDY);
    let arms = rmp_bitmask::LWM.within(modify_rmp_in::BITMASK).is_set(input);
    emulated(ready && arms, "a change to an RMP other than its limit")?;
    let limit = wq::LWM.within(rmpc::WQ).within(modify_rmp_in::CTX);
    arm(nic, Flavour::Rmp, modify_rmp_in::RMPN.get32(input), limit.get32(input))
}

pub(super) fn arm_xrq(nic: &mut Resources<'_>, input: &[u8]) -> Reply {
    arm(nic, Flavour::Xrq, arm_rq_in::SRQ_NUMBER.get32(input), arm_rq_in::LWM.get32(input))
}

pub(super) fn arm_xrc_queue(nic: &mut Resources<'_>, input: &[u8]) -> Reply {
    arm(nic, Flavour::Xrc, arm_xrc_srq_in::XRC_SRQN.get32(input), arm_xrc_srq_in::LWM.get32(input))
}

fn arm(nic: &mut Resources<'_>, flavour: Flavour, number: u32, limit: u32) -> Reply {
    known_queue(nic, flavour, number)?;
    nic.transport.shared_queues_mut().set_limit(number, limit);
    done()
}

pub(super) fn query_rmp(nic: &mut Resources<'_>, input: &[u8]) -> Reply {
    let fields = [query_rmp_out::RMP_CONTEXT, wq::LWM.within(rmpc::WQ)];
    describe(nic, Flavour::Rmp, query_rmp_in::RMPN.get32(input), query_rmp_out::BYTES, fields)
}

pub(super) fn query_xrq(nic: &mut Resources<'_>, input: &[u8]) -> Reply {
    let (number, context) = (query_xrq_in::XRQN.get32(input), query_xrq_out::XRQ_CONTEXT);
    let fields = [context, wq::LWM.within(xrqc::WQ)];
    let mut bytes = describe(nic, Flavour::Xrq, number, query_xrq_out::BYTES, fields)?;
    if let Some(list) = known_queue(nic, Flavour::Xrq, number)?.buffers.tag_list() {
        let (delivered, handled) = list.unexpected();
        let state = xrqc::TAG_MATCHING_TOPOLOGY_CONTEXT.within(context).of_mut(&mut bytes);
        topology::APPEND_NEXT_INDEX.set(state, list.next_slot());
        topology::SW_PHASE_CNT.set(state, handled);
        topology::HW_PHASE_CNT.set(state, delivered);
    }
    Ok(bytes)
}

pub(super) fn query_xrc_queue(nic: &mut Resources<'_>, input: &[u8]) -> Reply {
    let number = query_xrc_srq_in::XRC_SRQN.get32(input);
    let fields = [query_xrc_srq_out::XRC_SRQ_CONTEXT_ENTRY, xrc_srqc::LWM];
    describe(nic, Flavour::Xrc, number, query_xrc_srq_out::BYTES, fields)
}

/// A reply of `len` bytes, with the queue's `context` and, within that, its `limit`.
fn describe(
    nic: &Resources<'_>,
    flavour: Flavour,
    number: u32,
    len: usize,
    [context, limit]: [Field; 2],
) -> Reply {
    let mut bytes = vec![0; len];
    context.of_mut(&mut bytes).copy_from_slice(&known_queue(nic, flavour, number)?.context);
    limit.within(context).set(&mut bytes, nic.transport.shared_queues().limit(number));
    Ok(bytes)
}

pub(super) fn destroy_rmp(nic: &mut Resources<'_>, input: &[u8]) -> Reply {
    destroy_shared_queue(nic, Flavour::Rmp, destroy_rmp_in::RMPN.get32(input))
}

pub(super) fn destroy_xrq(nic: &mut Resources<'_>, input: &[u8]) -> Reply {
    destroy_shared_queue(nic, Flavour::Xrq, destroy_xrq_in::XRQN.get32(input))
}

pub(super) fn destroy_xrc_queue(nic: &mut Resources<'_>, input: &[u8]) -> Reply {
    destroy_shared_queue(nic, Flavour::Xrc, destroy_xrc_srq_in::XRC_SRQN.get32(input))
}

fn destroy_shared_queue(nic: &mut Resources<'_>, flavour: Flavour, number: u32) -> Reply {
    known_queue(nic, flavour, number)?;
    unused(nic.transport.uses(Parent::SharedQueue(number)))?;
    let queue = nic.transport.shared_queues_mut().remove(number);
    if let Some(list) = queue.as_ref().and_then(|queue| queue.buffers.tag_list()) {
        tagwire_hal::info!("XRQ {number:#x}: {list}");
    }
    nic.offer_spare_pages()
}
