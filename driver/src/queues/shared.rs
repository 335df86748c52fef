//! Receive buffers that many queue pairs share: an XRQ if there is a tag list,
//! and otherwise an RMP.

use tagwire_hal::{Device, DmaRing, Span, barrier};
use tagwire_ring::Field;
use tagwire_ring::codes::{opcode, shared_queue};
use tagwire_ring::ifc::{
    create_rmp_in, create_xrq_in, rmpc, tag_matching_topology_context, wq, xrqc,
};
use tagwire_ring::wqe::{LinkSegment, SEGMENT};
use zerocopy::IntoBytes;

use super::CompletionQueue;
use crate::Error;
use crate::firmware::{Command, Kind};
use crate::object::Object;

/// A link segment and a data segment.
const ENTRY: usize = 2 * SEGMENT;
/// A card with a tag list wants 33 buffers posted at least.
const MIN_BUFFERS: usize = 64;
/// The NIC is told of this many buffers at a time.
const REFILL: u16 = 16;

/// The size of a [`SharedQueue`].
#[derive(Clone, Copy, Debug)]
pub struct SharedQueueShape {
    /// Buffers, at least. One always stays back from the NIC.
    pub buffers: usize,
    /// Entries in the tag list, or 0 for none.
    pub tags: u16,
}

/// A ring of buffers of `LEN` bytes, linked in the order in which the host gives them back.
pub struct SharedQueue<D: Device, const LEN: usize> {
    object: Object<D>,
    ring: DmaRing<D, ENTRY>,
    buffers: DmaRing<D, LEN>,
    shape: SharedQueueShape,
    /// The entry that stays back, so that the NIC never reads an unset link.
    tail: u16,
    count: u16,
}

impl<D: Device, const LEN: usize> SharedQueue<D, LEN> {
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
        let buffers = DmaRing::new(nic.device(), 0, count as u32)?;
        for index in 0..count {
            let iova = buffers.memory().iova() + (index * LEN) as u64;
            ring.entry(index as u32).store(SEGMENT, &nic.segment(iova, LEN));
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
        let count = nic.device().counter_origin() as u16;
        let mut queue = Self { object, ring, buffers, shape, tail: 0, count };
        (1..shape.buffers).for_each(|index| queue.give_back(index as u16));
        queue.announce();
        Ok(queue)
    }

    /// Entries in the tag list.
    pub fn tags(&self) -> u16 {
        self.shape.tags
    }

    /// Whether the buffer `index` is in the NIC's list, given that each was given back once it was read.
    #[inline]
    pub fn is_posted(&self, index: u16) -> bool {
        usize::from(index) < self.shape.buffers && index != self.tail
    }

    /// Checks the buffer and the length that a completion names.
    #[inline]
    pub fn check(&self, index: u16, len: u32) -> Result<(), Error> {
        if len as usize > LEN {
            Err(Error::impossible("a received length", len))
        } else if !self.is_posted(index) {
            Err(Error::impossible("the buffer that a completion names", index))
        } else {
            Ok(())
        }
    }

    /// A buffer that a completion has named.
    #[inline]
    pub fn buffer(&self, index: u16) -> Span<'_> {
        self.buffers.entry(index.into())
    }

    /// Makes a buffer that has been read the tail, which soon frees the old tail for the NIC.
    #[inline]
    pub fn give_back(&mut self, index: u16) {
        let freed = std::mem::replace(&mut self.tail, index);
        // The rest of the segment is reserved, and stays zero.
        self.ring.entry(freed.into()).store(0, &LinkSegment::to(index).as_bytes()[..8]);
        self.count = self.count.wrapping_add(1);
        if self.count.is_multiple_of(REFILL) {
            self.announce();
        }
    }

    #[inline]
    fn announce(&self) {
        barrier::from_device();
        barrier::to_device();
        self.ring.record().store_be32(0, self.count.into());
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
