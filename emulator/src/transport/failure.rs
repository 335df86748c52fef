//! Taking a queue pair to the error state, with nothing left unanswered.

use std::time::Duration;

use tagwire_ring::codes::syndrome;
use tagwire_ring::cqe::{Outcome, Route, Stage};
use tagwire_ring::eqe::Event;

use super::qp::Landing;
use super::{Buffers, Qp, Source, State, Timer, Transport};
use crate::wire::{Header, Kind};

const FLUSH_EVERY: Duration = Duration::from_millis(10);

impl Transport {
    /// Fails a queue pair. Its oldest unfinished request gets `why`, and all else is flushed.
    #[cold]
    pub(crate) fn fail(&mut self, qp: &mut Qp, why: u8) {
        if std::mem::replace(&mut qp.state, State::Failed) == State::Failed {
            return;
        }
        qp.epoch = self.new_epoch();
        self.flush_requests(qp, why);
        self.abandon_landing(qp, syndrome::WR_FLUSH_ERR);
        self.abort_responses(qp, syndrome::TRANSPORT_RETRY_EXC_ERR);
        if qp.shared_queue().is_some() {
            self.host.raise(Event::LastWqe(qp.number));
        }
        self.flush_receives(qp);
    }

    /// Returns the buffers in a failed queue pair's own ring. No doorbell
    /// announces more of them, so it looks again after a while.
    pub(crate) fn flush_receives(&mut self, qp: &mut Qp) {
        let Buffers::Own(queue) = &mut qp.buffers else { return };
        let posted = std::iter::from_fn(|| queue.take(&self.host.memory).ok().flatten());
        for counter in posted.take(1 << 16).collect::<Vec<_>>() {
            let outcome = Outcome::ReceiveFailed { counter, syndrome: syndrome::WR_FLUSH_ERR };
            self.host.complete(qp.inbox.cqn, qp.cqe(outcome));
        }
        let due = self.clock.now() + FLUSH_EVERY;
        self.timers.push(Timer { due, qpn: qp.number, epoch: qp.epoch });
    }

    /// Takes a queue pair back to the reset state. What it was doing gets no completions.
    pub(crate) fn reset(&mut self, qp: &mut Qp) {
        self.abort_responses(qp, syndrome::TRANSPORT_RETRY_EXC_ERR);
        qp.send.rewind();
        if let Buffers::Own(queue) = &mut qp.buffers {
            queue.rewind();
        }
        (qp.state, qp.epoch) = (State::Reset, self.new_epoch());
        (qp.link, qp.landing, qp.backing_off, qp.retries_used) = Default::default();
        qp.has_lost_link = false;
    }

    /// Fails a queue pair for a reason that no request is to blame for, so an event reports it.
    #[cold]
    pub(super) fn fail_unprompted(&mut self, qp: &mut Qp, kind: u8) {
        self.host.raise(Event::QpError { kind, qpn: qp.number });
        self.fail(qp, syndrome::WR_FLUSH_ERR);
    }

    /// Ends every announced request with an error, signalled or not.
    pub(super) fn flush_requests(&mut self, qp: &mut Qp, mut why: u8) {
        let mut counter = qp.send.oldest();
        if let Source::Own(requests) = &mut qp.send.source {
            for rendezvous in std::mem::take(requests).into_iter().filter_map(|request| request.1) {
                self.report_match(qp, rendezvous.slot, Stage::Abandoned);
            }
            counter = qp.send.announced;
        }
        while counter != qp.send.announced {
            let syndrome = std::mem::replace(&mut why, syndrome::WR_FLUSH_ERR);
            let next = counter.plus(qp.send.blocks_at(&self.host.memory, counter));
            self.host.complete(
                qp.send_cq,
                qp.cqe(Outcome::SendFailed { counter: counter.get() as u16, syndrome }),
            );
            counter = next;
        }
        qp.send.in_flight.truncate(0);
        (qp.send.next, qp.send.sent, qp.send.reads) = (counter, 0, 0);
    }

    /// Gives up on the message that is half in.
    pub(super) fn abandon_landing(&mut self, qp: &mut Qp, why: u8) {
        match qp.landing.take() {
            None => {}
            Some((Landing::Tag { slot, .. }, _)) => self.report_match(qp, slot, Stage::Abandoned),
            Some((Landing::Buffer { counter, route }, _)) => {
                if route == Route::Unexpected
                    && let Some(list) = self.list_of(qp)
                {
                    list.delivered = list.delivered.wrapping_sub(1);
                }
                let outcome = Outcome::ReceiveFailed { counter, syndrome: why };
                self.host.complete(qp.inbox.cqn, qp.cqe(outcome));
            }
        }
    }

    /// Tells the peer that its READs will go unanswered. From a card it would time out.
    pub(crate) fn abort_responses(&mut self, qp: &mut Qp, why: u8) {
        if let Some(oldest) = qp.responses.front() {
            let header =
                Header { immediate: Some(why.into()), ..qp.header(Kind::ReadAborted, oldest.psn) };
            self.aborts.push_back((qp.settings.remote_lid, header));
        }
        qp.responses.clear();
    }
}
