//! What a requester does with the answers to its packets.

use std::time::Duration;

use tagwire_ring::codes::{header_op, syndrome};
use tagwire_ring::cqe::{Outcome, Payload, Stage};
use tagwire_ring::tag_header::TagHeader;
use tagwire_ring::wqe::{Operation, Piece, Writer};
use zerocopy::IntoBytes;

use super::send_queue::Rendezvous;
use super::{Note, Qp, Scratch, Sent, Source, Timer, Transport};
use crate::wire::{Kind, Packet, Producer, Verdict};

const RNR_RETRY_FOR_EVER: u8 = 7;

/// InfiniBand's table of RNR delays: 0.01 ms for code 1, doubling every two codes. 0 stands for 32.
fn rnr_delay(code: u8) -> Duration {
    let code = code.wrapping_sub(1) % 32 + 1;
    Duration::from_micros(if code.is_multiple_of(2) || code == 1 { 10 } else { 15 } << (code / 2))
}

impl Transport {
    #[inline(always)]
    pub(crate) fn judge(&mut self, qp: &mut Qp, sent: Sent, verdict: Verdict) {
        let index = sent.work.wrapping_sub(qp.send.finished) as usize;
        let Some(work) = qp.send.in_flight.get_mut(index).filter(|_| sent.epoch == qp.epoch) else {
            return;
        };
        if verdict != Verdict::Accepted {
            return self.retry_or_fail(qp, sent, index, verdict);
        }
        qp.retries_used = 0;
        if sent.completes {
            work.done = true;
            self.complete_requests(qp);
        }
    }

    /// Acts on the acceptance of a link's oldest packets, while they are `qp`'s.
    #[inline(always)]
    pub(crate) fn judge_accepted(&mut self, qp: &mut Qp, link: &mut Producer<Note>) {
        let Qp { number, epoch, send, retries_used, .. } = qp;
        link.take_accepted(|note| {
            let own = note.filter(|sent| (sent.qpn, sent.epoch) == (*number, *epoch));
            let Some(sent) = own else { return false };
            if let Some(work) =
                send.in_flight.get_mut(sent.work.wrapping_sub(send.finished) as usize)
            {
                (work.done, *retries_used) = (work.done | sent.completes, 0);
            }
            true
        });
        self.complete_requests(qp);
    }

    #[cold]
    fn retry_or_fail(&mut self, qp: &mut Qp, sent: Sent, index: usize, verdict: Verdict) {
        let settings = &qp.settings;
        let (delay, allowed, syndrome) = match verdict {
            Verdict::Refused(syndrome) => return self.fail(qp, syndrome),
            Verdict::NotReady(code) => {
                let allowed =
                    Some(settings.rnr_retries).filter(|&count| count != RNR_RETRY_FOR_EVER);
                (rnr_delay(code), allowed, syndrome::RNR_RETRY_EXC_ERR)
            }
            // The peer's NIC has gone, and another has its LID. No retry could succeed.
            Verdict::Unknown if qp.has_lost_link => {
                return self.fail(qp, syndrome::TRANSPORT_RETRY_EXC_ERR);
            }
            Verdict::Accepted | Verdict::Dropped | Verdict::Unknown => {
                (settings.ack_timeout(), Some(settings.retries), syndrome::TRANSPORT_RETRY_EXC_ERR)
            }
        };
        if allowed.is_some_and(|allowed| qp.retries_used >= allowed) {
            return self.fail(qp, syndrome);
        }
        qp.retries_used += u8::from(allowed.is_some());

        // Go back to this packet. The peer drops all that followed it, as out of sequence.
        let send = &mut qp.send;
        (send.next, send.sent, send.psn) = (send.in_flight[index].counter, sent.offset, sent.psn);
        send.in_flight.truncate(index + usize::from(sent.offset > 0));
        send.reads =
            send.in_flight.iter().filter(|work| work.read.is_some() && !work.done).count() as u32;
        qp.epoch = self.new_epoch();
        qp.backing_off = true;
        self.timers.push(Timer { due: self.clock.now() + delay, qpn: qp.number, epoch: qp.epoch });
    }

    /// Completes the finished requests at the front, so that completions keep their order.
    #[inline(always)]
    pub(super) fn complete_requests(&mut self, qp: &mut Qp) {
        while let Some(work) = qp.send.in_flight.pop_front_if(|work| work.done) {
            qp.send.finished = qp.send.finished.wrapping_add(1);
            if let Source::Own(requests) = &mut qp.send.source {
                if let Some((_, Some(rendezvous))) = requests.pop_front() {
                    self.finish_rendezvous(qp, rendezvous);
                }
            } else if work.signalled {
                let outcome =
                    Outcome::Sent { counter: work.counter.get() as u16, opcode: work.opcode };
                let mut entry = qp.cqe(outcome);
                entry.len.set(work.read.unwrap_or(0));
                self.host.complete(qp.send_cq, entry);
            }
        }
        if qp.send.has_unsent() {
            self.schedule(qp);
        }
    }

    /// The host hears of the payload before the FIN has left, which is the order that is harder on it.
    #[inline(never)]
    fn finish_rendezvous(&mut self, qp: &mut Qp, Rendezvous { slot, header, source }: Rendezvous) {
        let fin = TagHeader { opcode: header_op::FIN, ..header };
        let add_fin =
            |writer: &mut Writer<&mut _>| writer.inline(fin.as_bytes(), source.as_bytes());
        qp.send.post_own(qp.number, Operation::Send(None), add_fin, None);
        self.report_match(
            qp,
            slot,
            Stage::Landed(Payload { len: source.len.get(), immediate: None }),
        );
    }

    /// Takes in part of the answer to a READ.
    #[inline(never)]
    pub(super) fn accept_read_data(
        &mut self,
        qp: &mut Qp,
        packet: &Packet<'_>,
        scratch: &mut Scratch,
    ) {
        let awaited = qp.send.in_flight.iter().position(|work| work.read.is_some() && !work.done);
        let Some(index) =
            awaited.filter(|&index| qp.send.in_flight[index].psn == packet.header.psn())
        else {
            return;
        };
        if packet.header.kind == Kind::ReadAborted {
            return self.fail(qp, packet.header.immediate.unwrap_or(0) as u8);
        }
        let work = qp.send.in_flight[index];
        let (skip, payload) = (u64::from(work.read.unwrap_or(0)), packet.payload());
        let end = skip + payload.size() as u64;
        let placed =
            qp.send.fetch(&self.host.memory, work.counter, qp.service, scratch).and_then(|wqe| {
                if end > wqe.len || packet.header.last != (end == wqe.len) {
                    return Ok(false);
                }
                let segments = wqe.pieces.filter_map(|piece| match piece {
                    Piece::Pointer(segment) => Some(Ok(segment)),
                    Piece::Inline(_) => None,
                });
                qp.accessor.scatter(&self.host, segments, skip, payload)?;
                Ok(true)
            });
        match placed {
            Ok(true) => {
                let Some(work) = qp.send.in_flight.get_mut(index) else { return };
                (work.read, work.done) = (Some(end as u32), packet.header.last);
                qp.send.reads -= u32::from(work.done);
                self.complete_requests(qp);
            }
            Ok(false) => self.fail(qp, syndrome::BAD_RESP_ERR),
            Err(bad) => {
                self.host.breach(format_args!("a READ of queue pair {:#x}: {bad}", qp.number));
                self.fail(qp, syndrome::LOCAL_PROT_ERR);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn rnr_delays_follow_the_table() {
        let micros = [0, 1, 2, 3, 6, 12, 31].map(|code| super::rnr_delay(code).as_micros());
        assert_eq!(micros, [655_360, 10, 20, 30, 80, 640, 491_520]);
    }
}
