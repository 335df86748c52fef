//! Serving a peer's WRITEs, READs and atomic operations.

use tagwire_ring::codes::{completion, event, syndrome};
use tagwire_ring::cqe::{Outcome, Payload, Route};
use tagwire_ring::wqe::AtomicSegment;
use zerocopy::{FromZeros, IntoBytes};

use super::qp::{Answer, Response};
use super::requester::link_to_peer;
use super::{Note, Qp, Transport, Turn};
use crate::host::{Accessor, Fault, Right};
use crate::wire::{Header, Kind, Packet, Port, Target, Verdict};

impl Transport {
    #[inline(never)]
    pub(super) fn accept_write(&mut self, qp: &mut Qp, packet: &Packet<'_>) -> Verdict {
        let (header, target, payload) = (&packet.header, packet.target(), packet.payload());
        if !qp.settings.allows_write || payload.size() > target.len as usize {
            return self.refuse_request(qp);
        }
        // An empty WRITE touches nothing, so its key is not looked at.
        let (accessor, right) = (&qp.accessor, Right::RemoteWrite);
        if target.len > 0
            && let Err(fault) = accessor
                .check(&self.host, target.key, right, target.address, target.len.into())
                .and_then(|_| accessor.copy(&self.host, target.key, right, target.address, payload))
        {
            return self.refuse_access(qp, fault);
        }
        let len = if header.first { 0 } else { qp.written }.saturating_add(payload.size() as u32);
        if header.last && header.immediate.is_some() {
            let counter = match self.take_buffer(qp) {
                Ok(counter) => counter,
                Err(verdict) => return verdict,
            };
            let payload = Payload { len, immediate: header.immediate };
            let mut entry =
                qp.arrival(packet, Outcome::Received { counter, payload, route: Route::Plain });
            entry.ownership.set_opcode(completion::RESP_WR_IMM);
            self.host.complete(qp.inbox.cqn, entry);
        }
        qp.written = len;
        Verdict::Accepted
    }

    #[inline(never)]
    pub(super) fn accept_read(&mut self, qp: &mut Qp, packet: &Packet<'_>) -> Verdict {
        let rest = packet.target();
        if !qp.settings.allows_read || qp.responses.len() >= qp.settings.reads_served {
            return self.refuse_request(qp);
        }
        if rest.len > 0
            && let Err(fault) = qp.accessor.check(
                &self.host,
                rest.key,
                Right::RemoteRead,
                rest.address,
                rest.len.into(),
            )
        {
            return self.refuse_access(qp, fault);
        }
        self.owe(qp, packet, Answer::Read(rest, qp.accessor.domain))
    }

    #[inline(never)]
    pub(super) fn accept_atomic(&mut self, qp: &mut Qp, packet: &Packet<'_>) -> Verdict {
        let (target, mut operands) = (packet.target(), AtomicSegment::new_zeroed());
        let allowed = qp.settings.allows_atomic && qp.responses.len() < qp.settings.reads_served;
        if !allowed
            || !target.address.is_multiple_of(8)
            || packet.payload().size() != size_of_val(&operands)
        {
            return self.refuse_request(qp);
        }
        packet.payload().read(0, operands.as_mut_bytes());
        let change = |old: u64| match packet.header.kind {
            Kind::FetchAdd => old.wrapping_add(operands.value.get()),
            _ if old == operands.expected.get() => operands.value.get(),
            _ => old,
        };
        match qp.accessor.update(&self.host, target.key, target.address, change) {
            Ok(old) => self.owe(qp, packet, Answer::Atomic(old)),
            Err(fault) => self.refuse_access(qp, fault),
        }
    }

    fn owe(&mut self, qp: &mut Qp, packet: &Packet<'_>, answer: Answer) -> Verdict {
        qp.responses.push_back(Response { psn: packet.header.psn(), answer });
        self.schedule(qp);
        Verdict::Accepted
    }

    /// Sends the next part of the oldest answer that the peer is owed.
    pub(super) fn answer(&mut self, qp: &mut Qp, port: &mut Port<Note>) -> Turn {
        let Some(&Response { psn, answer }) = qp.responses.front() else { return Turn::Idle };
        let left = match answer {
            Answer::Read(rest, _) => rest.len as usize,
            Answer::Atomic(old) => size_of_val(&old),
        };
        let len = self.packet_size(qp).min(left);
        let Some(link) = link_to_peer(qp, port) else {
            qp.responses.clear();
            return Turn::Progress;
        };
        let Some(room) = link.reserve(len, None) else { return Turn::Blocked };
        match answer {
            Answer::Atomic(old) => link.payload(room).write(0, old.as_bytes()),
            Answer::Read(_, _) if len == 0 => {}
            Answer::Read(rest @ Target { address, key, .. }, domain) => {
                let (accessor, right) = (Accessor::new(domain), Right::RemoteRead);
                if let Err(fault) =
                    accessor.copy(&self.host, key, right, address, link.payload(room))
                {
                    self.refuse_access(qp, fault);
                    return Turn::Progress;
                }
                let address = address.wrapping_add(len as u64);
                qp.responses[0].answer =
                    Answer::Read(Target { address, len: (left - len) as u32, ..rest }, domain);
            }
        }
        let last = len == left;
        link.commit(room, &Header { last, ..qp.header(Kind::ReadData, psn) }, None, false);
        if last {
            qp.responses.pop_front();
        }
        Turn::Progress
    }

    /// The peer asked for memory that it may not have.
    #[cold]
    fn refuse_access(&mut self, qp: &mut Qp, fault: Fault) -> Verdict {
        log::warn!("queue pair {:#x} refuses a remote access: {fault}", qp.number);
        self.abort_responses(qp, syndrome::REMOTE_ACCESS_ERR);
        self.fail_unprompted(qp, event::WQ_ACCESS_ERROR);
        Verdict::Refused(syndrome::REMOTE_ACCESS_ERR)
    }
}
