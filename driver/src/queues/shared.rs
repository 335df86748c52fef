//! Receive buffers that many queue pairs share: an XRQ if there is a tag list,
//! and otherwise an RMP.

use tagwire_hal::{Device, DmaBuffer, DmaRing, Span, barrier};
use tagwire_ring::Field;
use tagwire_ring::codes::{opcode, shared_queue};
use tagwire_ring::counter::WorkCounter;
use tagwire_ring::ifc::{
    create_rmp_in, create_xrq_in, rmpc, tag_matching_topology_context, wq, xrqc,
};
use tagwire_ring::wqe::{LinkSegment, SEGMENT};

use super::CompletionQueue;
use crate::Error;
use crate::firmware::Command;
use crate::object::{Kind, Object};

/// A link segment and a data segment.
const ENTRY: usize = 2 * SEGMENT;
/// A card with a tag list wants 33 buffers posted at least.
const MIN_BUFFERS: usize = 64;

/// The size of a [`SharedQueue`].
#[derive(Clone, Copy, Debug)]
pub struct SharedQueueShape {
    /// Buffers, at least. One always stays back from the NIC.
    pub buffers: usize,
    /// Bytes in each, a multiple of 8.
    pub buffer_len: usize,
    /// Entries in the tag list, or 0 for none.
    pub tags: u16,
}

/// A ring of buffers, linked in the order in which the host gives them back.
pub struct SharedQueue<D: Device> {
    object: Object<D>,
    ring: DmaRing<D, ENTRY>,
    buffers: DmaBuffer<D>,
    shape: SharedQueueShape,
    /// Whether the NIC may fill each buffer.
    posted: Vec<bool>,
    /// The entry that stays back, so that the NIC never reads an unset link.
    tail: u16,
    count: WorkCounter,
}

impl<D: Device> SharedQueue<D> {
    /// A queue with all its buffers posted.
    pub fn new(cq: &CompletionQueue<D>, shape: SharedQueueShape) -> Result<Self, Error> {
        let nic = cq.nic();
        let count = shape.buffers.max(MIN_BUFFERS).next_power_of_two();
        Error::unless_within(
            "a shared receive queue",
            count as u64,
            nic.capabilities().max_shared_buffers,
        )?;
        Error::unless_within("a tag list", shape.tags.into(), nic.capabilities().tags.into())?;
        let ring = DmaRing::new(nic.device(), 0, count as u32)?;
        let buffers = DmaBuffer::new(nic.device(), count * shape.buffer_len)?;
        for index in 0..count {
            let iova = buffers.iova() + (index * shape.buffer_len) as u64;
            ring.entry(index as u32).store(SEGMENT, &nic.segment(iova, shape.buffer_len));
        }

        let (kind, command, work_queue) =
            if shape.tags == 0 { plain() } else { tagged(cq, shape.tags) };
        let context = |field: Field| field.within(work_queue);
        let command = command
            .with(context(wq::WQ_TYPE), shared_queue::WQ_TYPE_LINKED_LIST)
            .with(context(wq::PD), nic.resources.domain)
            .with(context(wq::DBR_ADDR), ring.record_iova())
            .with(context(wq::LOG_WQ_STRIDE), ENTRY.ilog2())
            .with(context(wq::LOG_WQ_SZ), count.ilog2())
            .with_ring(context(wq::PAS), ring.memory(), ring.size());
        let object = Object::create(nic, kind, command)?;

        let shape = SharedQueueShape { buffers: count, ..shape };
        let (posted, count) = (vec![false; count], WorkCounter::new(nic.device().counter_origin()));
        let mut queue = Self { object, ring, buffers, shape, posted, tail: 0, count };
        (1..shape.buffers).for_each(|index| queue.give_back(index as u16));
        Ok(queue)
    }

    /// Entries in the tag list.
    pub fn tags(&self) -> u16 {
        self.shape.tags
    }

    /// Takes the buffer that a completion names from the NIC, until [`SharedQueue::give_back`].
    #[inline(always)]
    pub fn take(&mut self, index: u16, len: u32) -> Result<(), Error> {
        if len as usize > self.shape.buffer_len {
            return Err(Error::impossible("a received length", len));
        }
        match self.posted.get_mut(usize::from(index)).map(std::mem::take) {
            Some(true) => Ok(()),
            _ => Err(Error::impossible("the buffer that a completion names", index)),
        }
    }

    /// A buffer that has been taken.
    #[inline]
    pub fn buffer(&self, index: u16) -> Span<'_> {
        self.buffers.span().part(usize::from(index) * self.shape.buffer_len, self.shape.buffer_len)
    }

    /// Makes a taken buffer the tail, which frees the old tail for the NIC.
    #[inline(always)]
    pub fn give_back(&mut self, index: u16) {
        let freed = std::mem::replace(&mut self.tail, index);
        self.ring.entry(freed.into()).store(0, &LinkSegment::to(index));
        self.posted[usize::from(freed)] = true;
        self.count = self.count.plus(1);
        barrier::from_device();
        barrier::to_device();
        self.ring.record().store_be32(0, self.count.get());
    }

    pub(super) fn number(&self) -> u32 {
        self.object.number
    }
}

/// What to create, the start of its command, and where the work queue lies in that.
type Flavour = (&'static Kind, Command, Field);

fn plain() -> Flavour {
    let command = Command::new(opcode::CREATE_RMP, create_rmp_in::BYTES)
        .with(rmpc::STATE.within(create_rmp_in::CTX), shared_queue::RMPC_STATE_RDY);
    (&Kind::RMP, command, rmpc::WQ.within(create_rmp_in::CTX))
}

fn tagged(cq: &CompletionQueue<impl Device>, tags: u16) -> Flavour {
    let context = |field: Field| field.within(create_xrq_in::XRQ_CONTEXT);
    let list_size = tag_matching_topology_context::LOG_MATCHING_LIST_SZ;
    let command = Command::new(opcode::CREATE_XRQ, create_xrq_in::BYTES)
        .with(context(xrqc::TOPOLOGY), shared_queue::XRQC_TOPOLOGY_TAG_MATCHING)
        .with(context(xrqc::OFFLOAD), shared_queue::XRQC_OFFLOAD_RNDV)
        .with(context(xrqc::CQN), cq.number())
        .with(context(list_size.within(xrqc::TAG_MATCHING_TOPOLOGY_CONTEXT)), tags.ilog2() + 1);
    (&Kind::XRQ, command, context(xrqc::WQ))
}
