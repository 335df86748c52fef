//! Turning work requests into packets.

use tagwire_ring::codes::{syndrome, tag_op};
use tagwire_ring::cqe::Outcome;
use tagwire_ring::wqe::{DataSegment, Heading, ListAction, Operation, Piece, RemoteSegment, Wqe};
use zerocopy::IntoBytes;

use super::send_queue::{BadRequest, Work};
use super::{Note, Qp, Scratch, Sent, State, Transport, Turn};
use crate::host::Fault;
use crate::wire::{Header, Kind, Port, Producer, Room, Target};

/// Why the request at the head of a send queue cannot be carried out.
pub(super) enum Trouble {
    Bad(BadRequest),
    Memory(Fault),
    Length,
    Unreachable,
}

impl From<BadRequest> for Trouble {
    fn from(bad: BadRequest) -> Self {
        Self::Bad(bad)
    }
}

impl From<Fault> for Trouble {
    fn from(fault: Fault) -> Self {
        Self::Memory(fault)
    }
}

pub(super) fn invalid(what: &'static str) -> Trouble {
    Trouble::Bad(BadRequest::Invalid(what))
}

impl Transport {
    #[inline(always)]
    pub(crate) fn ring_send_queue(&mut self, qp: &mut Qp, heading: Heading) {
        let announced = match qp.state {
            State::ReadyToSend | State::Failed => {
                qp.send.announce(&self.host.memory, heading.counter())
            }
            _ => Err(BadRequest::Invalid("its doorbell rang before it was ready to send")),
        };
        if let Err(bad) = announced {
            self.host.breach(format_args!("queue pair {:#x}: {bad}", qp.number));
            self.fail_unprompted(qp, tagwire_ring::codes::event::WQ_CATAS_ERROR);
        } else if qp.state == State::Failed {
            self.flush_requests(qp, syndrome::WR_FLUSH_ERR);
        }
    }

    /// Lets a queue pair send one packet, or carry out one request that needs none.
    #[inline(never)]
    pub(crate) fn take_turn(
        &mut self,
        qp: &mut Qp,
        port: &mut Port<Note>,
        scratch: &mut Scratch,
    ) -> Turn {
        let requested = if qp.may_send() {
            self.request(qp, port, scratch)
                .unwrap_or_else(|trouble| self.give_up(qp, port, trouble))
        } else {
            Turn::Idle
        };
        match requested {
            _ if qp.responses.is_empty() => requested,
            Turn::Progress => requested,
            _ => self.answer(qp, port),
        }
    }

    #[cold]
    fn give_up(&mut self, qp: &mut Qp, port: &mut Port<Note>, trouble: Trouble) -> Turn {
        // Earlier requests complete first, and the last of them schedules this one again.
        if qp.send.oldest() != qp.send.next {
            port.await_verdicts(qp.link);
            return Turn::Idle;
        }
        let mut breach = |why: &dyn std::fmt::Display, syndrome| {
            self.host.breach(format_args!("queue pair {:#x}: {why}", qp.number));
            syndrome
        };
        let syndrome = match trouble {
            Trouble::Bad(bad) => breach(&bad, syndrome::LOCAL_QP_OP_ERR),
            Trouble::Memory(fault) => breach(&fault, syndrome::LOCAL_PROT_ERR),
            Trouble::Length => {
                breach(&"a request has the wrong length", syndrome::LOCAL_LENGTH_ERR)
            }
            Trouble::Unreachable => syndrome::TRANSPORT_RETRY_EXC_ERR,
        };
        self.fail(qp, syndrome);
        Turn::Progress
    }

    fn request(
        &mut self,
        qp: &mut Qp,
        port: &mut Port<Note>,
        scratch: &mut Scratch,
    ) -> Result<Turn, Trouble> {
        let wqe = qp.send.fetch(&self.host.memory, qp.send.next, qp.service, scratch)?;
        if wqe.heading.qpn() != qp.number {
            return Err(invalid("a request has another queue pair's number"));
        }
        if wqe.request.fenced && qp.send.reads > 0 {
            return Ok(Turn::Idle);
        }
        let mut operands = None;
        let (kind, immediate, remote) = match wqe.request.operation {
            Operation::Send(immediate) => (Kind::Send, immediate, None),
            Operation::Write(remote) => (Kind::Write, None, Some(remote)),
            Operation::WriteAndTell(remote, immediate) => {
                (Kind::Write, Some(immediate), Some(remote))
            }
            Operation::Read(remote) => (Kind::Read, None, Some(remote)),
            Operation::CompareSwap(remote, given) => {
                operands = Some(given);
                (Kind::CompareSwap, None, Some(remote))
            }
            Operation::FetchAdd(remote, given) => {
                operands = Some(given);
                (Kind::FetchAdd, None, Some(remote))
            }
            Operation::SendTo(vector, immediate) => {
                self.send_datagram(qp, port, &wqe, &vector, immediate)?;
                return Ok(self.finish_at_once(qp, &wqe, wqe.request.signalled));
            }
            Operation::List(action, handled) => {
                return self.edit_list(qp, &wqe, action, handled);
            }
            Operation::ChangeKey(change) => {
                self.host.change_key(change).map_err(invalid)?;
                return Ok(self.finish_at_once(qp, &wqe, wqe.request.signalled));
            }
            Operation::Nop => {
                // It completes only after the requests before it, which may be unsignalled.
                port.await_verdicts(qp.link);
                return Ok(self.finish_at_once(qp, &wqe, wqe.request.signalled));
            }
        };
        if kind.is_answered() && qp.send.reads >= qp.settings.reads_issued {
            return Ok(Turn::Idle);
        }
        if wqe.len > qp.settings.max_message || operands.is_some() && wqe.len != 8 {
            return Err(Trouble::Length);
        }

        let offset = qp.send.sent;
        let left =
            (wqe.len as u32).checked_sub(offset).ok_or(invalid("a request was overwritten"))?;
        let len = match operands {
            Some(operands) => size_of_val(&operands),
            None if kind == Kind::Read => 0,
            None => self.packet_size(qp).min(left as usize),
        };
        let last = kind.is_answered() || len == left as usize;
        let target = (remote.is_some() || wqe.queue.is_some()).then(|| {
            let remote = remote.unwrap_or(RemoteSegment::new(0, 0));
            let address = remote.address.get().wrapping_add(offset.into());
            Target {
                address,
                key: remote.key.get(),
                len: left,
                queue: wqe.queue.unwrap_or(0),
                reserved: 0,
            }
        });
        let link = link_to_peer(qp, port).ok_or(Trouble::Unreachable)?;
        let Some(room) = link.reserve(len, target) else { return Ok(Turn::Blocked) };
        match operands {
            Some(operands) => link.payload(room).write(0, operands.as_bytes()),
            None => {
                qp.accessor.gather(&self.host, wqe.pieces, offset.into(), link.payload(room))?
            }
        }

        let header = Header {
            first: offset == 0,
            last,
            solicited: wqe.solicited,
            immediate,
            ..qp.header(kind, qp.send.psn)
        };
        dispatch(
            qp,
            link,
            room,
            &header,
            (wqe.heading, wqe.heading.blocks()),
            wqe.request.signalled,
        );
        Ok(Turn::Progress)
    }

    fn finish_at_once(&mut self, qp: &mut Qp, wqe: &Wqe<'_>, signalled: bool) -> Turn {
        qp.send.in_flight.push_back(Work { done: true, ..begin(qp, wqe.heading, signalled) });
        qp.send.next = qp.send.next.plus(wqe.heading.blocks());
        self.complete_requests(qp);
        Turn::Progress
    }

    fn edit_list(
        &mut self,
        qp: &mut Qp,
        wqe: &Wqe<'_>,
        action: ListAction,
        handled: Option<u16>,
    ) -> Result<Turn, Trouble> {
        let buffer = match { wqe.pieces }.next() {
            Some(Piece::Pointer(buffer)) => buffer,
            _ => DataSegment::END,
        };
        let list =
            self.list_of(qp).ok_or(invalid("a list operation is on a queue pair with no XRQ"))?;
        let success = list.apply(action, handled, buffer).map_err(invalid)?;
        if wqe.request.signalled {
            let op = match action {
                ListAction::Append { .. } => tag_op::APPEND,
                ListAction::Remove(_) => tag_op::REMOVE,
                ListAction::Sync => tag_op::NOOP,
            };
            let unexpected = list.delivered;
            self.host.complete(qp.inbox.cqn, qp.cqe(Outcome::ListDone { op, success, unexpected }));
        }
        Ok(self.finish_at_once(qp, wqe, false))
    }
}

/// Sends the packet whose payload is in `room`, and moves the send queue on.
#[inline(always)]
pub(super) fn dispatch(
    qp: &mut Qp,
    link: &mut Producer<Note>,
    room: Room,
    header: &Header,
    (heading, blocks): (Heading, u32),
    signalled: bool,
) {
    let (offset, psn, is_read) = (qp.send.sent, qp.send.psn, header.kind.is_answered());
    let work =
        qp.send.finished.wrapping_add(qp.send.in_flight.len() as u32 - u32::from(!header.first));
    let note = Sent {
        qpn: qp.number,
        epoch: qp.epoch,
        work,
        offset,
        psn,
        completes: header.last && !is_read,
    };
    link.commit(room, header, Some(note), signalled || is_read);
    if header.first {
        qp.send.reads += u32::from(is_read);
        qp.send
            .in_flight
            .push_back(Work { read: is_read.then_some(0), ..begin(qp, heading, signalled) });
    }
    qp.send.psn = psn.plus(1);
    qp.send.sent = if header.last { 0 } else { offset + room.len() as u32 };
    qp.send.next = qp.send.next.plus(if header.last { blocks } else { 0 });
}

#[inline(always)]
fn begin(qp: &Qp, heading: Heading, signalled: bool) -> Work {
    Work {
        counter: qp.send.next,
        opcode: heading.opcode(),
        signalled,
        done: false,
        psn: qp.send.psn,
        read: None,
    }
}

#[inline]
pub(super) fn link_to_peer<'a>(
    qp: &mut Qp,
    port: &'a mut Port<Note>,
) -> Option<&'a mut Producer<Note>> {
    if qp.link.is_none() {
        qp.link = port.route(qp.settings.remote_lid);
    }
    port.outgoing.get_mut(qp.link?)
}
