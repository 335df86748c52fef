//! Queue pairs.
//!
//! Making, connecting and destroying one each take several firmware commands. The `begin_` calls
//! start those, and [`QueuePair::advance`] goes on with them. The other calls begin and then wait.

use std::sync::Arc;
use std::task::Poll;

use tagwire_hal::{Device, DmaRing};
use tagwire_ring::wqe::{BLOCK, SEGMENT};

use super::context::{QpContext, Receives, Remote};
use super::send::SendRing;
use super::transitions::Transitions;
use super::{CompletionQueue, SharedQueue};
use crate::{Error, Nic, ProtectionDomain, Rights};

/// What work requests and doorbells need of a queue pair's object in firmware.
pub(super) struct QpObject<D: Device> {
    pub(super) nic: Arc<Nic<D>>,
    pub(super) number: u32,
}

/// What only firmware commands need.
struct Control {
    context: QpContext,
    transitions: Transitions,
}

/// A queue pair, with a note of type `T` for each request in flight.
/// Drop it before its completion queue and shared queue.
pub struct QueuePair<D: Device, T> {
    pub(super) object: QpObject<D>,
    /// The receive ring if any, the send ring, and the doorbell record.
    pub(super) memory: DmaRing<D, BLOCK>,
    pub(super) send: SendRing<T>,
    control: Box<Control>,
}

impl<D: Device, T> QueuePair<D, T> {
    /// Begins a reliable queue pair that receives into `shared`, and lets its peer use remote keys.
    ///
    /// With no `blocks` of send ring, and a tag list, the NIC uses the send side for rendezvous.
    pub fn begin_reliable<const LEN: usize>(
        cq: &CompletionQueue<D>,
        shared: &SharedQueue<D, LEN>,
        blocks: u32,
    ) -> Result<Self, Error> {
        let rendezvous = blocks == 0 && shared.tags() > 0;
        let receives = Receives::Shared { queue: shared.number(), rendezvous };
        let domain = cq.nic().resources.domain;
        Self::begin(cq, QpContext::new(cq, receives, domain, Some(Rights::ReadWrite)), blocks)
    }

    /// Begins a reliable queue pair that receives nothing, and issues READs and WRITEs.
    pub fn begin_requester(cq: &CompletionQueue<D>, blocks: u32) -> Result<Self, Error> {
        let domain = cq.nic().resources.domain;
        Self::begin(cq, QpContext::new(cq, Receives::Nothing, domain, None), blocks)
    }

    /// Begins one that only serves its peer's READs and WRITEs, with the keys of `domain`, as far
    /// as `rights` allow.
    pub fn begin_responder(
        cq: &CompletionQueue<D>,
        domain: &ProtectionDomain<D>,
        rights: Option<Rights>,
    ) -> Result<Self, Error> {
        Self::begin(cq, QpContext::new(cq, Receives::Nothing, domain.number(), rights), 0)
    }

    fn begin(cq: &CompletionQueue<D>, context: QpContext, blocks: u32) -> Result<Self, Error> {
        let nic = cq.nic();
        Error::unless_within("a send queue", blocks.into(), nic.capabilities().max_send_blocks)?;
        let blocks = if blocks == 0 { 0 } else { blocks.next_power_of_two() };
        let (receive_ring, event_room) = match context.receives() {
            Receives::Nothing => (0, None),
            Receives::Shared { .. } => (0, Some(cq.number())),
            Receives::Datagrams { buffers, .. } => (buffers as usize * SEGMENT, None),
        };
        let memory = DmaRing::new(nic.device(), receive_ring, blocks)?;
        let commands =
            [context.create(nic, &memory, blocks), context.initialise(memory.record_iova())];
        let transitions = Transitions::new(nic, commands, cq.path().pkey(), event_room);
        let mut pair = Self {
            object: QpObject { nic: Arc::clone(nic), number: 0 },
            memory,
            send: SendRing::new(blocks, nic.device().counter_origin()),
            control: Box::new(Control { context, transitions }),
        };
        pair.run_transitions();
        Ok(pair)
    }

    /// Begins to connect to `remote`, ready to receive and to send. It follows creation.
    pub fn begin_connect(&mut self, remote: &Remote) {
        let commands = self.control.context.connect(&self.object.nic, remote);
        self.control.transitions.modify(commands);
        self.run_transitions();
    }

    /// Begins to end the queue pair's DMA and completions, and gives up whatever else was begun.
    /// Completions already written can still be retired, but nothing more may be posted.
    pub fn begin_destroy(&mut self) {
        self.control.transitions.end(&self.object.nic);
        self.run_transitions();
    }

    /// Goes on with what was begun as far as it can without waiting, and is ready once nothing is
    /// left to do.
    ///
    /// A step that fails drops those after it, and is reported once. Destruction reports no error:
    /// if it fails, the NIC is stopped. On a stopped NIC, everything ends at once.
    pub fn advance(&mut self) -> Poll<Result<(), Error>> {
        self.run_transitions();
        self.control.transitions.outcome()
    }

    fn run_transitions(&mut self) {
        self.control.transitions.advance(&self.object.nic);
        self.object.number = self.control.transitions.number();
    }

    fn wait(&mut self) -> Result<(), Error> {
        let nic = Arc::clone(&self.object.nic);
        nic.firmware().wait(|| self.advance())
    }

    fn created(mut self) -> Result<Self, Error> {
        self.wait().map(|()| self)
    }

    /// Does [`QueuePair::begin_reliable`], and waits.
    pub fn reliable<const LEN: usize>(
        cq: &CompletionQueue<D>,
        shared: &SharedQueue<D, LEN>,
        blocks: u32,
    ) -> Result<Self, Error> {
        Self::begin_reliable(cq, shared, blocks)?.created()
    }

    /// Does [`QueuePair::begin_requester`], and waits. With no `blocks` of send ring, it serves its
    /// peer's READs and WRITEs instead.
    pub fn one_sided(cq: &CompletionQueue<D>, blocks: u32) -> Result<Self, Error> {
        let serves = (blocks == 0).then_some(Rights::ReadWrite);
        let context = QpContext::new(cq, Receives::Nothing, cq.nic().resources.domain, serves);
        Self::begin(cq, context, blocks)?.created()
    }

    /// Does [`QueuePair::begin_responder`], and waits.
    pub fn responder(
        cq: &CompletionQueue<D>,
        domain: &ProtectionDomain<D>,
        rights: Option<Rights>,
    ) -> Result<Self, Error> {
        Self::begin_responder(cq, domain, rights)?.created()
    }

    /// Does [`QueuePair::begin_connect`], and waits.
    pub fn connect(&mut self, remote: &Remote) -> Result<(), Error> {
        self.begin_connect(remote);
        self.wait()
    }

    /// Does [`QueuePair::begin_destroy`], and waits.
    pub fn destroy(&mut self) {
        self.begin_destroy();
        let outcome = self.wait();
        debug_assert!(outcome.is_ok(), "destruction reports no error");
    }

    /// A datagram queue pair in the init state, with a ring for so many receive `buffers`.
    pub(super) fn datagram(
        cq: &CompletionQueue<D>,
        qkey: u32,
        buffers: u32,
        blocks: u32,
    ) -> Result<Self, Error> {
        let (receives, domain) = (Receives::Datagrams { qkey, buffers }, cq.nic().resources.domain);
        Self::begin(cq, QpContext::new(cq, receives, domain, None), blocks)?.created()
    }

    /// Makes a datagram queue pair ready to receive and to send.
    pub(super) fn start_datagrams(&mut self) -> Result<(), Error> {
        self.control.transitions.modify(self.control.context.start_datagrams());
        self.wait()
    }

    /// The number that peers and completions know it by, from its creation on.
    #[inline]
    pub fn number(&self) -> u32 {
        self.object.number
    }

    pub(super) fn nic(&self) -> &Nic<D> {
        &self.object.nic
    }

    pub(super) fn memory(&self) -> &DmaRing<D, BLOCK> {
        &self.memory
    }
}

impl<D: Device, T> Drop for QueuePair<D, T> {
    fn drop(&mut self) {
        self.destroy();
    }
}
