//! The commonest work, in straight lines: a SEND of inline bytes leaves, and one of one packet lands.
//!
//! Each makes every check of the general way. If one fails it changes nothing and says so, and
//! the general way then gives the error.

use tagwire_ring::codes::header_op;
use tagwire_ring::cqe::{Outcome, Payload, Route};
use tagwire_ring::tag_header::TagHeader;
use tagwire_ring::wqe::{BLOCK, SEGMENT, Service, ShortSend};

use super::requester::dispatch;
use super::{Note, Qp, Transport};
use crate::wire::{Header, Kind, Packet, Port};

const SMALLEST_MTU: usize = 256;

impl Transport {
    /// Sends the next request, if it is a [`ShortSend`] of up to `BLOCKS` that nothing stands in
    /// the way of.
    #[inline(always)]
    pub(crate) fn send_short<const BLOCKS: usize>(
        &mut self,
        qp: &mut Qp,
        port: &mut Port<Note>,
    ) -> Option<()> {
        let link = port.outgoing.get_mut(qp.link?)?;
        if !(qp.may_send() && qp.service == Service::Connected && qp.send.sent == 0) {
            return None;
        }
        const { assert!(BLOCKS * BLOCK <= SMALLEST_MTU, "it is one packet") };
        let first = qp.send.next_blocks_of_host(&self.host.memory, 1)?;
        let ShortSend { heading, signalled, immediate, len } = ShortSend::parse(
            first.load(0),
            first.load_be32(SEGMENT),
            BLOCKS * BLOCK - ShortSend::DATA,
        )?;
        let blocks = (ShortSend::DATA + len).div_ceil(BLOCK) as u32;
        let request = if BLOCKS == 1 {
            first
        } else {
            qp.send.next_blocks_of_host(&self.host.memory, blocks)?
        };
        let is_next =
            (heading.qpn(), u32::from(heading.counter())) == (qp.number, qp.send.next.get());
        if !is_next || len as u64 > qp.settings.max_message {
            return None;
        }
        let room = link.reserve(len, None)?;
        link.payload(room).copy_words_from(request.part(ShortSend::DATA, len));
        let header = Header { immediate, ..qp.header(Kind::Send, qp.send.psn) };
        dispatch(qp, link, room, &header, (heading, blocks), signalled);
        Some(())
    }

    /// Takes a SEND of one packet into a shared buffer, if no tag list has an entry for it.
    #[inline(always)]
    pub(crate) fn receive_whole(&mut self, qp: &mut Qp, packet: &Packet<'_>) -> Option<()> {
        let (header, len) = (&packet.header, packet.payload().size());
        if qp.service != Service::Connected || !qp.listens_to(packet) {
            return None;
        }
        if header.psn() != qp.expected || qp.landing.is_some() {
            return None;
        }
        let queue = self.shared_queues.get_mut(qp.shared_queue()?)?;
        let opcode = packet.first_byte();
        let (counter, route) = match &mut queue.list {
            Some(list) if opcode != header_op::NO_TAG => {
                let is_eager = opcode == header_op::EAGER && len >= size_of::<TagHeader>();
                if !is_eager || !list.matches_nothing() {
                    return None;
                }
                let counter = queue.buffers.take_and_fill(&self.host, packet.payload())?;
                list.delivered = list.delivered.wrapping_add(1);
                (counter, Route::Unexpected)
            }
            list => {
                let counter = queue.buffers.take_and_fill(&self.host, packet.payload())?;
                (counter, if list.is_some() { Route::NoTag } else { Route::Plain })
            }
        };
        qp.expected = qp.expected.plus(1);
        let payload = Payload { len: len as u32, immediate: header.immediate };
        let entry = qp.arrival(packet, Outcome::Received { counter, payload, route });
        self.host.complete(qp.inbox.cqn, entry);
        Some(())
    }
}
