//! The responder: what a queue pair does with its peer's requests.

mod acknowledger;
mod atomic;
mod receiver;
mod remote_access;

use tagwire_ring::codes::{completion, event, syndrome};
use tagwire_ring::counter::Psn;

pub(crate) use self::acknowledger::Acknowledger;
use self::acknowledger::Sequence;
pub(crate) use self::receiver::{Buffers, Receiver};
pub(crate) use self::remote_access::RemoteAccess;
use crate::host::Host;
use crate::link::{AckStatus, Arrival, Opcode, Packet};
use crate::qp_context::{CqBinding, QpContext};
use crate::shared_queues::{SharedQueue, SharedQueues};
use crate::tag_list::Rendezvous;
use crate::translation::AccessError;

/// What a responder is handed, to take a packet or to report on one.
pub(crate) struct Env<'a> {
    pub(crate) qp: &'a QpContext,
    pub(crate) host: &'a mut Host,
    pub(crate) queues: &'a mut SharedQueues,
}

/// What an accepted packet leaves its queue pair to do.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Accepted {
    Done,
    /// The peer is owed a response.
    ResponseOwed,
    /// The requester is to fetch the payload.
    Rendezvous(Rendezvous),
}

/// Why a packet was not accepted.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Rejection {
    /// It is out of sequence, or not for this kind of queue pair.
    Dropped,
    /// Its sequence number shows that it is of another connection.
    Stray,
    /// No buffer is posted.
    NotReady,
    /// The queue pair is to fail with an event of this type, and the peer's request with the syndrome.
    Fatal { event: u8, syndrome: u8 },
}

impl Rejection {
    /// The peer asked for something that this queue pair does not do.
    #[cold]
    fn invalid_request(qp: &QpContext) -> Self {
        tagwire_hal::warn!("queue pair {:#x} refuses a request that it does not allow", qp.number);
        Self::Fatal { event: event::WQ_INVAL_REQ_ERROR, syndrome: syndrome::REMOTE_INVAL_REQ_ERR }
    }

    /// The peer asked for memory that it may not have.
    #[cold]
    fn remote_access(qp: &QpContext, error: AccessError) -> Self {
        tagwire_hal::warn!("queue pair {:#x} refuses a remote access: {error}", qp.number);
        Self::Fatal { event: event::WQ_ACCESS_ERROR, syndrome: syndrome::REMOTE_ACCESS_ERR }
    }
}

/// The receiving half of a queue pair. It keeps the peer's packets in sequence, and passes each
/// to its [`Receiver`] or its [`RemoteAccess`].
#[derive(Debug)]
pub(crate) struct Responder {
    expected: Psn,
    receiver: Receiver,
    remote_access: RemoteAccess,
}

impl Responder {
    pub(crate) fn new(buffers: Buffers, cq: CqBinding, domain: u32) -> Self {
        let (receiver, remote_access) = (Receiver::new(buffers, cq), RemoteAccess::new(domain));
        Self { expected: Psn::default(), receiver, remote_access }
    }

    pub(crate) fn expected(&self) -> Psn {
        self.expected
    }

    pub(crate) fn set_expected(&mut self, psn: Psn) {
        self.expected = psn;
    }

    pub(crate) fn shared_queue(&self) -> Option<u32> {
        self.receiver.shared_queue()
    }

    pub(crate) fn receiver(&mut self) -> &mut Receiver {
        &mut self.receiver
    }

    #[inline]
    pub(crate) fn remote_access(&mut self) -> &mut RemoteAccess {
        &mut self.remote_access
    }

    /// Takes a packet of a request from the connected peer.
    #[inline]
    pub(crate) fn receive(
        &mut self,
        env: &mut Env<'_>,
        packet: &Packet<'_>,
    ) -> Result<Accepted, Rejection> {
        let header = &packet.header;
        if header.psn() != self.expected {
            return Err(Rejection::Dropped);
        }
        let accepted = match header.opcode {
            Opcode::Send if header.is_first() != self.receiver.is_in_a_message() => {
                self.receiver.accept_send(env, packet)?
            }
            _ => {
                std::hint::cold_path();
                self.receive_other(env, packet)?
            }
        };
        self.expected = self.expected.plus(1);
        Ok(accepted)
    }

    /// Takes a packet of a request that a network has brought, which may be late, early or a
    /// duplicate. Unless it is rejected, `answers` learns what the peer is owed for it.
    pub(crate) fn receive_from_network(
        &mut self,
        env: &mut Env<'_>,
        answers: &mut Acknowledger,
        &Arrival { ref packet, ack_request, .. }: &Arrival<'_>,
    ) -> Result<Accepted, Rejection> {
        let (qp, header, attributes) = (env.qp, &packet.header, &env.qp.attributes);
        let (psn, is_emulated) =
            (header.psn(), attributes.station.is_some_and(|it| it.is_emulated()));
        let wanted = if header.opcode == Opcode::Read { packet.reth().len } else { 0 };
        let (psns, size) = (attributes.packets_for(wanted), packet.payload.size());
        let is_sound = u64::from(wanted) <= attributes.max_message
            && if header.is_last() { size <= attributes.mtu } else { size == attributes.mtu };
        match Sequence::of(psn, self.expected, is_emulated) {
            Sequence::Stray => return Err(Rejection::Stray),
            Sequence::Ahead => answers.on_gap(psn, self.expected),
            Sequence::Expected if !is_sound => return Err(Rejection::invalid_request(qp)),
            // Repeats may have filled the queue, so this is no fault of the peer's. It will ask again.
            Sequence::Expected
                if header.opcode.awaits_response() && self.remote_access.is_full(qp) => {}
            Sequence::Expected => {
                let accepted = self.receive(env, packet)?;
                self.expected = psn.plus(psns);
                answers.on_accepted(header, ack_request);
                return Ok(accepted);
            }
            Sequence::Duplicate if !header.opcode.awaits_response() => {
                answers.on_duplicate(psn, is_emulated)
            }
            Sequence::Duplicate if !is_sound => {}
            Sequence::Duplicate
                if self.remote_access.repeat(qp, env.host.translation(), packet) =>
            {
                // A READ that is asked for again may reach further than it did.
                if psns > self.expected.since(psn) {
                    self.expected = psn.plus(psns);
                    answers.on_accepted(header, false);
                }
                return Ok(Accepted::ResponseOwed);
            }
            // Its key may have gone because the READ is over. If not, this fails the peer's end.
            Sequence::Duplicate => {
                answers.on_refused(psn, AckStatus::Nak(syndrome::REMOTE_ACCESS_ERR))
            }
        }
        Ok(Accepted::Done)
    }

    #[inline(never)]
    fn receive_other(
        &mut self,
        env: &mut Env<'_>,
        packet: &Packet<'_>,
    ) -> Result<Accepted, Rejection> {
        let (header, translation) = (&packet.header, env.host.translation());
        match header.opcode {
            Opcode::Datagram | Opcode::RoutedDatagram => Err(Rejection::Dropped),
            _ if self.receiver.is_in_a_message() => Err(Rejection::invalid_request(env.qp)),
            Opcode::Write => {
                let write = self.remote_access.accept_write(env.qp, translation, packet)?;
                if header.is_last() && header.immediate().is_some() {
                    self.receiver.notify(env, packet, (completion::RESP_WR_IMM, write.written))?;
                }
                self.remote_access.set_write(write);
                Ok(Accepted::Done)
            }
            Opcode::Read => self.remote_access.accept_read(env.qp, translation, packet),
            opcode if opcode.is_atomic() => {
                self.remote_access.accept_atomic(env.qp, translation, packet)
            }
            _ => Err(Rejection::invalid_request(env.qp)),
        }
    }

    /// An XRC request is served with the buffers, the protection domain and the completion queue
    /// of the shared queue that it names. This turns to that queue, if `packet` begins a request.
    #[cold]
    pub(crate) fn select_xrc_queue(
        &mut self,
        qp: &QpContext,
        queues: &SharedQueues,
        packet: &Packet<'_>,
    ) -> Result<(), Rejection> {
        let header = &packet.header;
        if !header.is_first() || header.psn() != self.expected || self.receiver.is_in_a_message() {
            return Ok(());
        }
        let number = packet.reth().queue;
        match queues.get(number) {
            Some(SharedQueue { buffers, xrc_domain: Some(domain), cq: Some(cq), .. })
                if qp.xrc_domain == Some(*domain) =>
            {
                self.receiver = Receiver::new(Buffers::Shared(number), *cq);
                self.remote_access.set_domain(buffers.domain());
                Ok(())
            }
            _ => Err(Rejection::invalid_request(qp)),
        }
    }
}
