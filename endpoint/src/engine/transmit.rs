//! Posting what a connection has queued, as far as there is room.

use std::ops::Range;
use std::sync::Arc;

use tagwire_ring::codes::header_op;
use tagwire_ring::tag_header::{RendezvousHeader, TagHeader};
use tagwire_ring::wqe::{Operation, RemoteSegment};
use zerocopy::IntoBytes;

use super::Engine;
use super::connection::{Errand, Phase};
use super::outbox::{Body, Meaning};
use super::protocol::{
    Control, EAGER_MAX, LONG_LENGTH, REMARKED, RawControl, WITH_DATA, eager, wire_header,
};
use super::sending::Step;
use crate::backend::Nic;
use crate::buffer::{Loan, Purpose};

const SEND: Operation = Operation::Send(None);

/// The cheapest way to send part of a buffer after a header of type `H`.
#[inline]
pub(super) fn body<'a, H>(
    nic: &Arc<Nic>,
    loan: &'a Loan,
    part: Range<usize>,
    scratch: &'a mut Vec<u8>,
) -> Body<'a> {
    if size_of::<H>() + part.len() <= tagwire_driver::Data::MAX_INLINE {
        return Body::Inline(loan.buffer.stretch(part, scratch));
    }
    match loan.registration(nic) {
        Some(place) => Body::Registered(nic.segment(place.iova + part.start as u64, part.len())),
        None => Body::Copied(loan.buffer.stretch(part, scratch)),
    }
}

impl Engine {
    /// Has a connection pumped before the lock is released, so that a batch shares one doorbell.
    #[inline]
    pub(super) fn flag(&mut self, index: usize) {
        if !std::mem::replace(&mut self.connections[index].flagged, true) {
            self.flagged.push(index as u16);
        }
    }

    pub(super) fn run_errand(&mut self, index: usize, errand: Errand) {
        self.connections[index].errands.push_back(errand);
        self.flag(index);
    }

    #[inline]
    pub(super) fn pump_flagged(&mut self) {
        while let Some(index) = self.flagged.pop() {
            if let Some(connection) = self.connections.get_mut(index.into()) {
                connection.flagged = false;
                self.pump(index.into());
            }
        }
    }

    pub(super) fn pump(&mut self, index: usize) {
        if !self.connections[index].is_up() {
            return;
        }
        if self.connections[index].channel.is_some() {
            self.pump_channel(index);
        }
        while self.connections[index].outbox.has_room(&self.pools)
            && (self.post_errand(index) || self.post_message(index) || self.post_piece(index))
        {
        }
        self.connections[index].outbox.pair.ring();
    }

    #[inline]
    fn post_errand(&mut self, index: usize) -> bool {
        let connection = &mut self.connections[index];
        let Some(mut errand) = connection.errands.pop_front() else { return false };
        // A READ may take long, and sends that have arrived should not wait for it.
        if matches!(errand, Errand::Read { .. }) && connection.outbox.send_is_unsignalled {
            connection.errands.push_front(errand);
            errand = Errand::Signal;
        }
        let mut post = |operation, header: &[u8], body, meaning| {
            connection.outbox.post(&mut self.pools, operation, header, body, meaning);
        };
        let empty = Body::Inline(&[]);
        match errand {
            Errand::Control(control) => {
                let meaning = if matches!(control, Control::Bye { .. }) {
                    Meaning::Parted
                } else {
                    Meaning::Nothing
                };
                post(SEND, control.encode().as_bytes(), empty, meaning);
            }
            Errand::Fin { send } => post(
                SEND,
                TagHeader::new(header_op::FIN, send, 0).as_bytes(),
                empty,
                Meaning::Nothing,
            ),
            Errand::Read { receive, from, into } => {
                post(Operation::Read(from), &[], Body::Registered(into), Meaning::Read(receive));
            }
            Errand::Notice { send: id } => {
                let send = &self.sends[id as usize];
                let notice =
                    Control::Notice { data: send.header.data, len: send.loan.buffer.size() as u64 };
                post(SEND, notice.encode().as_bytes(), empty, Meaning::Sent(id));
            }
            Errand::Signal => post(Operation::Nop, &[], empty, Meaning::Nothing),
            Errand::Knock => {
                post(Operation::Write(RemoteSegment::new(0, 0)), &[], empty, Meaning::Nothing)
            }
        }
        true
    }

    /// Starts the oldest send of the backlog, if it can start.
    #[inline]
    fn post_message(&mut self, index: usize) -> bool {
        let connection = &mut self.connections[index];
        let Some(&id) = connection.backlog.front().filter(|_| connection.phase == Phase::Ready)
        else {
            return false;
        };
        let send = &self.sends[id as usize];
        let len = send.loan.buffer.size();
        let must_offer = len > EAGER_MAX || send.header.synchronous || send.step == Step::Remarked;
        if !must_offer && connection.purse.covers(len) {
            let body = body::<TagHeader>(&self.nic, &send.loan, 0..len, &mut self.scratch);
            if !connection.outbox.can_carry(&self.pools, body) {
                return false;
            }
            let (immediate, header) = eager(send.header, connection.our_number);
            connection.outbox.post(
                &mut self.pools,
                Operation::Send(immediate),
                header.as_bytes(),
                body,
                Meaning::Sent(id),
            );
            connection.purse.spend(len);
            connection.backlog.pop_front();
            self.stats.sent_eager += 1;
        } else if must_offer || connection.purse.dry {
            self.offer(index, id);
        } else {
            // Word of more credit, or of none, is on its way.
            return false;
        }
        true
    }

    /// Tells the peer of a message whose payload stays here until it is matched.
    fn offer(&mut self, index: usize, id: u32) {
        let (connection, send) = (&mut self.connections[index], &mut self.sends[id as usize]);
        if send.header.has_data && send.step != Step::Remarked {
            send.step = Step::Remarked;
            let remark = Control::Remark { send: id | REMARKED, data: send.header.data };
            return connection.errands.push_back(Errand::Control(remark));
        }
        connection.backlog.pop_front();
        let len = send.loan.buffer.size();
        let one_read =
            (EAGER_MAX + 1..=self.nic.capabilities().max_message as usize).contains(&len);
        // A peer with no room is far behind, and may leave the pages pinned for long.
        let place = match one_read {
            true if connection.purse.dry => send.loan.registration(&self.nic),
            true => self.receives.pins.reach_if_it_pays(&mut send.loan, Purpose::Offer, len),
            false => None,
        };
        send.step = Step::Offered { readable: place.is_some() };

        let (context, cancelled) = (send.context(id), send.cancelled);
        let mut post = |operation, opcode, rest: &[u8]| {
            let header = wire_header(opcode, context, send.header, connection.our_number);
            connection.outbox.post(
                &mut self.pools,
                operation,
                header.as_bytes(),
                Body::Inline(rest),
                Meaning::Nothing,
            );
        };
        if let Some(place) = place {
            let source = RendezvousHeader {
                address: place.iova.into(),
                key: place.key.into(),
                len: (len as u32).into(),
            };
            post(SEND, header_op::RNDV, source.as_bytes());
            self.stats.sent_rendezvous += 1;
        } else {
            // If the NIC matches it, a long length lands where the payload will overwrite it.
            let short = if len < WITH_DATA as usize { len as u32 } else { LONG_LENGTH };
            let long = (len as u64).to_be_bytes();
            post(
                Operation::Send(Some(short)),
                header_op::EAGER,
                if short == LONG_LENGTH { &long } else { &[] },
            );
            self.stats.sent_announced += 1;
        }
        if cancelled {
            self.recall(id);
        }
    }

    /// Sends the next piece of the oldest payload that the peer has pulled.
    #[inline]
    fn post_piece(&mut self, index: usize) -> bool {
        let connection = &mut self.connections[index];
        let Some(&id) = connection.pushes.front() else { return false };
        let send = &mut self.sends[id as usize];
        let Step::Pushing { receive, sent, wanted } = send.step else { return false };
        let end = wanted.min(sent + EAGER_MAX);
        let body = body::<RawControl>(&self.nic, &send.loan, sent..end, &mut self.scratch);
        if !connection.outbox.can_carry(&self.pools, body) {
            return false;
        }
        let header =
            Control::Data { receive, offset: sent as u64, total: send.loan.buffer.size() as u64 }
                .encode();
        let meaning = if end == wanted { Meaning::Sent(id) } else { Meaning::Nothing };
        connection.outbox.post(&mut self.pools, SEND, header.as_bytes(), body, meaning);
        send.step =
            if end == wanted { Step::Ours } else { Step::Pushing { receive, sent: end, wanted } };
        connection.pushes.pop_front_if(|_| end == wanted);
        true
    }
}
