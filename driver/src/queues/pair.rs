//! Queue pairs.
//!
//! Making, connecting and destroying one each take several firmware commands. The `begin_` calls
//! start those, and [`QueuePair::advance`] goes on with them. The other calls begin and then wait.

use std::sync::Arc;
use std::task::Poll;

use tagwire_hal::{Device, DmaRing, barrier};
use tagwire_ring::codes::doorbell;
use tagwire_ring::wqe::{BLOCK, Request, SEGMENT};

use super::context::{QpContext, Receives, Remote};
use super::send::{Data, SendRing};
use super::transitions::Transitions;
use super::{CompletionQueue, SharedQueue};
use crate::{Binding, Error, Nic, ProtectionDomain, Rights};

/// What only firmware commands need.
struct Control {
    context: QpContext,
    transitions: Transitions,
}

/// A queue pair, with a note of type `T` for each request in flight.
/// Drop it before its completion queue and shared queue.
pub struct QueuePair<D: Device, T: Copy + Default> {
    nic: Arc<Nic<D>>,
    number: u32,
    /// The receive ring if any, the send ring, and the doorbell record.
    memory: DmaRing<D, BLOCK>,
    send: SendRing<T>,
    control: Box<Control>,
}

impl<D: Device, T: Copy + Default> QueuePair<D, T> {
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
            Receives::Nothing | Receives::NoPeer => (0, None),
            Receives::Shared { .. } => (0, Some(cq.number())),
            Receives::Datagrams { buffers, .. } => (buffers as usize * SEGMENT, None),
        };
        let memory = DmaRing::new(nic.device(), receive_ring, blocks)?;
        let commands =
            [context.create(nic, &memory, blocks), context.initialise(memory.record_iova())];
        let transitions = Transitions::new(nic, commands, cq.path().pkey(), event_room);
        let mut pair = Self {
            nic: Arc::clone(nic),
            number: 0,
            memory,
            send: SendRing::new(blocks, nic.device().counter_origin()),
            control: Box::new(Control { context, transitions }),
        };
        pair.run_transitions();
        Ok(pair)
    }

    /// Begins to connect to `remote`, ready to receive and to send. It follows creation.
    pub fn begin_connect(&mut self, remote: &Remote) {
        let commands = self.control.context.connect(&self.nic, self.number, remote);
        self.control.transitions.modify(commands);
        self.run_transitions();
    }

    /// Begins to end the queue pair's DMA and completions, and gives up whatever else was begun.
    /// Completions already written can still be retired, but nothing more may be posted.
    pub fn begin_destroy(&mut self) {
        self.control.transitions.end(&self.nic);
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
        self.control.transitions.advance(&self.nic);
        self.number = self.control.transitions.number();
    }

    fn wait(&mut self) -> Result<(), Error> {
        let nic = Arc::clone(&self.nic);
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

    /// A queue pair in the init state that only changes keys.
    pub(super) fn for_keys(cq: &CompletionQueue<D>, blocks: u32) -> Result<Self, Error> {
        let domain = cq.nic().resources.domain;
        Self::begin(cq, QpContext::new(cq, Receives::NoPeer, domain, None), blocks)?.created()
    }

    /// Makes either of those ready to receive and to send.
    pub(super) fn start_unconnected(&mut self) -> Result<(), Error> {
        self.control.transitions.modify(self.control.context.start_unconnected());
        self.wait()
    }

    /// The number that peers and completions know it by, from its creation on.
    #[inline]
    pub fn number(&self) -> u32 {
        self.number
    }

    /// Whether any one request would fit.
    #[inline]
    pub fn has_room(&self) -> bool {
        self.send.has_room()
    }

    /// Whether so many would.
    pub fn has_room_for(&self, requests: usize) -> bool {
        self.send.has_room_for(requests)
    }

    /// How many requests have not been retired.
    #[inline]
    pub fn outstanding(&self) -> usize {
        self.send.outstanding()
    }

    /// Writes a request, which [`QueuePair::ring`] then starts. `note` comes
    /// back when it is retired.
    ///
    /// # Panics
    /// Without [`QueuePair::has_room`], or with too many inline bytes.
    #[inline(always)]
    pub fn post(&mut self, request: &Request, data: Data<'_>, note: T) {
        self.send.post((&self.memory, self.number), request, data, note);
    }

    /// Whether [`QueuePair::post_binding`] would fit.
    pub fn has_room_for_binding(&self) -> bool {
        self.send.has_room_for_binding()
    }

    /// Writes two requests: one that opens a window and asks for no completion, and `request`, which
    /// waits until the window is open. The first is retired with the default note.
    ///
    /// # Panics
    /// Without [`QueuePair::has_room_for_binding`], or with too many inline bytes.
    pub fn post_binding(&mut self, binding: &Binding, request: &Request, data: Data<'_>, note: T) {
        self.send.post_binding((&self.memory, self.number), binding, request, data, note);
    }

    /// Tells the NIC of all requests posted since the last call, with one doorbell.
    #[inline(always)]
    pub fn ring(&mut self) {
        if let Some((blocks, newest)) = self.send.take_unannounced() {
            barrier::to_device();
            self.memory.record().store_be32(4 * doorbell::SND_DBR, blocks);
            self.nic.ring(doorbell::BF_OFFSET, newest.into_bits().get());
        }
    }

    /// How many requests a completion for `counter` ends: that one and all before it.
    #[inline]
    pub fn ended_by(&self, counter: u16) -> Result<usize, Error> {
        self.send.ended_by(counter)
    }

    /// The note of the oldest request that has not been retired.
    pub fn oldest(&self) -> Option<&T> {
        self.send.oldest()
    }

    /// Frees the oldest request's place, which the NIC must have finished with.
    #[inline]
    pub fn retire(&mut self) -> Option<T> {
        self.send.retire()
    }

    pub(super) fn nic(&self) -> &Nic<D> {
        &self.nic
    }

    pub(super) fn memory(&self) -> &DmaRing<D, BLOCK> {
        &self.memory
    }
}

impl<D: Device, T: Copy + Default> Drop for QueuePair<D, T> {
    fn drop(&mut self) {
        self.destroy();
    }
}
