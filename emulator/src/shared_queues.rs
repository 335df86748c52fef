//! The receive queues that queue pairs share, and their limits.

use tagwire_ring::eqe::Event;

use crate::host::Host;
use crate::qp_context::CqBinding;
use crate::receive_queue::ReceiveQueue;
use crate::table::{Parent, References, Table};

/// An RMP; with a tag list an XRQ; with an XRC domain an XRC SRQ.
#[derive(Debug)]
pub(crate) struct SharedQueue {
    pub(crate) buffers: ReceiveQueue,
    pub(crate) xrc_domain: Option<u32>,
    /// An RMP has none: each of its queue pairs has its own.
    pub(crate) cq: Option<CqBinding>,
    /// As it was created.
    pub(crate) context: Box<[u8]>,
}

impl SharedQueue {
    fn parents(&self) -> impl Iterator<Item = Parent> + use<> {
        self.cq
            .map(|cq| Parent::Cq(cq.cqn))
            .into_iter()
            .chain([Parent::Domain(self.buffers.domain())])
    }
}

/// Every shared receive queue of a NIC, by its number.
#[derive(Debug, Default)]
pub(crate) struct SharedQueues {
    queues: Table<SharedQueue, 0x80>,
    references: References,
    /// The queues that are to raise an event when they have fewer buffers than this.
    limits: Vec<(u32, u32)>,
}

impl SharedQueues {
    pub(crate) fn table(&self) -> &Table<SharedQueue, 0x80> {
        &self.queues
    }

    pub(crate) fn get(&self, number: u32) -> Option<&SharedQueue> {
        self.queues.get(number)
    }

    #[inline]
    pub(crate) fn buffers(&mut self, number: u32) -> Option<&mut ReceiveQueue> {
        self.queues.get_mut(number).map(|queue| &mut queue.buffers)
    }

    pub(crate) fn insert(&mut self, queue: SharedQueue) -> u32 {
        self.references.add(queue.parents());
        self.queues.insert(queue)
    }

    pub(crate) fn uses(&self, parent: Parent) -> bool {
        self.references.contains(parent)
    }

    pub(crate) fn remove(&mut self, number: u32) -> Option<SharedQueue> {
        self.set_limit(number, 0);
        self.queues.remove(number).inspect(|queue| self.references.remove(queue.parents()))
    }

    /// Arms a queue's limit, or with 0 disarms it.
    pub(crate) fn set_limit(&mut self, number: u32, limit: u32) {
        self.limits.retain(|armed| armed.0 != number);
        self.limits.extend((limit > 0).then_some((number, limit)));
    }

    pub(crate) fn limit(&self, number: u32) -> u32 {
        self.limits.iter().find(|armed| armed.0 == number).map_or(0, |armed| armed.1)
    }

    #[inline]
    pub(crate) fn has_limits(&self) -> bool {
        !self.limits.is_empty()
    }

    /// Raises an event for each limit that arrivals have passed, and disarms it.
    #[cold]
    pub(crate) fn check_limits(&mut self, host: &mut Host) {
        self.limits.retain(|&(number, limit)| {
            let queue = self.queues.get_mut(number);
            let passed = queue.is_some_and(|it| it.buffers.has_fallen_below(host.iommu(), limit));
            if passed {
                host.raise(Event::BelowLimit(number));
            }
            !passed
        });
    }
}
