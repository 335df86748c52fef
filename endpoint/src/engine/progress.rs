//! Reading the completion queue.

use tagwire_hal::{Device, Idle};
use tagwire_matching::OutOfStep;
use tagwire_ring::codes::{syndrome, tag_op};
use tagwire_ring::cqe::{Cqe, Outcome};

use super::Engine;
use super::connection::Errand;
use super::outbox::Meaning;
use crate::{Completion, PeerFailure};

/// Completions that one call handles, so that it returns soon.
const BATCH: usize = 64;
/// An application that always has a completion to read still makes progress this often.
const POLLS_PER_PROGRESS: u64 = 16;
pub(crate) const POLLS_PER_CLOCK: u64 = 256;

/// The NIC reported something impossible, or has failed.
pub(super) struct Fault(pub(super) String);

impl From<tagwire_driver::Error> for Fault {
    #[cold]
    fn from(error: tagwire_driver::Error) -> Self {
        Self(error.to_string())
    }
}

impl From<OutOfStep> for Fault {
    #[cold]
    fn from(_: OutOfStep) -> Self {
        Self("it reported something that its tag list cannot have done".into())
    }
}

impl Engine {
    /// The application's turn, which is its `polls`th.
    #[inline(always)]
    pub(crate) fn poll(&mut self, polls: u64) -> Idle {
        let idle = self.let_device_work(polls);
        self.device_had_turn = true;
        if self.cq.is_ready() {
            self.progress();
        }
        if polls.is_multiple_of(POLLS_PER_CLOCK) {
            self.run_timers();
        }
        idle
    }

    #[inline(always)]
    fn let_device_work(&mut self, polls: u64) -> Idle {
        if std::mem::replace(&mut self.owed, Idle::Poll) == Idle::Yield {
            return Idle::Yield;
        }
        let can_wait = !polls.is_multiple_of(POLLS_PER_PROGRESS) && self.cq.is_ready();
        if can_wait { Idle::Poll } else { self.nic.device().idle() }
    }

    /// A turn that gives a queue's completions to `each`, while that says to go on. If there are
    /// some already, it is mostly spared the work. The lane need not have been merged.
    #[inline(always)]
    pub(crate) fn read(
        &mut self,
        polls: u64,
        queue: u32,
        mut each: impl FnMut(Completion) -> bool,
    ) -> Idle {
        let mut idle = Idle::Poll;
        let overdue = polls.is_multiple_of(POLLS_PER_PROGRESS);
        if polls.is_multiple_of(POLLS_PER_CLOCK) {
            self.run_timers();
        }
        let own = &self.queues[queue as usize];
        let (has_none, has_descriptor) = (own.completions.is_empty(), own.has_descriptor());
        if has_none || overdue {
            // After news or a probe, callers read until they find nothing before they act.
            // The device has just had its turn then, so one such poll is kept short.
            if !std::mem::take(&mut self.device_had_turn) || overdue {
                idle = self.let_device_work(polls);
            }
            while let Some(raw) = self.cq.glance() {
                self.device_had_turn = true;
                let direct = has_none && !has_descriptor && self.failure.is_none();
                let goes_on = match raw.as_sent() {
                    Some(counter) if direct => {
                        self.hand_out_sent(raw.origin.qpn(), counter, queue, &mut each)
                    }
                    None if direct && self.lane.queue == queue => {
                        self.take_from_lane(&raw).map(&mut each)
                    }
                    _ => None,
                };
                match goes_on {
                    Some(true) if self.queues[queue as usize].completions.is_empty() => {}
                    Some(true) => break,
                    Some(false) => return idle,
                    None => {
                        self.progress();
                        break;
                    }
                }
            }
        }
        self.hand_out(queue, each);
        idle
    }

    /// Makes progress on behalf of a call that has run out of room.
    pub(super) fn catch_up(&mut self) {
        self.poll(1);
    }

    /// The helper's turn. Says whether there is more to do; if not, an interrupt will announce it.
    pub(crate) fn serve_unattended(&mut self) -> bool {
        self.helper_awaits_interrupt = false;
        self.progress();
        self.run_timers();
        self.helper_awaits_interrupt = self.tasks_due() == 0;
        if self.failure.is_none() && !self.cq.is_ready() {
            self.cq.arm();
        }
        self.failure.is_none() && self.cq.is_ready()
    }

    #[inline(never)]
    fn progress(&mut self) {
        self.drain(BATCH);
        self.tidy_up();
    }

    #[inline(always)]
    pub(super) fn drain(&mut self, most: usize) {
        if self.failure.is_none()
            && let Err(fault) = self.try_drain(most)
        {
            self.fail_device(fault);
        }
    }

    #[inline(always)]
    fn try_drain(&mut self, most: usize) -> Result<(), Fault> {
        for handled in 0..most {
            let Some(raw) = self.cq.glance() else { break };
            if !self.lane.is_empty() && raw.as_sent().is_none() {
                // The next poll may hand it straight out.
                if handled > 0 && !self.queues[self.lane.queue as usize].has_descriptor() {
                    break;
                }
                self.merge_lane();
            }
            self.stats.nic_completions += 1;
            let connection = self.connection_of_qp.get(raw.origin.qpn());
            if let Some(index) = connection
                && let Some((buffer, payload, route)) = raw.as_received()
            {
                self.cq.pass();
                self.shared.check(buffer, payload.len)?;
                if !self.accept_express(index, buffer, payload, route) {
                    self.accept_buffer(index, buffer, payload, route);
                }
                self.shared.give_back(buffer);
            } else if let Some(index) = connection
                && let Some(counter) = raw.as_sent()
                && let pair = &self.connections[index].outbox.pair
                && pair.number() == raw.origin.qpn()
            {
                self.cq.pass();
                self.retire(index, pair.ended_by(counter)?);
            } else {
                self.complete_rarer()?;
            }
        }
        Ok(())
    }

    /// Does what a batch of completions has left to be done.
    #[inline(always)]
    pub(super) fn tidy_up(&mut self) {
        if !(self.doomed.is_empty() && self.hellos.is_empty()) {
            self.change_connections();
        }
        self.pump_flagged();
        self.settle_list();
    }

    #[cold]
    fn change_connections(&mut self) {
        loop {
            self.reap();
            if self.hellos.is_empty() {
                return;
            }
            for hello in std::mem::take(&mut self.hellos) {
                self.accept_hello(&hello);
            }
        }
    }

    #[inline(always)]
    pub(super) fn settle_list(&mut self) {
        if self.failure.is_none() {
            self.matcher.settle(&mut self.receives);
            self.receives.ring();
        }
    }

    #[inline(never)]
    fn complete_rarer(&mut self) -> Result<(), Fault> {
        self.merge_lane();
        let raw = self.cq.poll().ok_or_else(|| Fault("it took a completion back".into()))?;
        let cqe = Cqe::parse(&raw).map_err(tagwire_driver::Error::from)?;
        let connection = self.connection_of_qp.get(cqe.qpn);
        let Some(index) = connection else { return self.complete_elsewhere(cqe) };
        if let Outcome::Sent { counter, .. } | Outcome::SendFailed { counter, .. } = cqe.outcome
            && self.connections[index].outboxes().skip(1).any(|own| own.pair.number() == cqe.qpn)
        {
            return self.complete_transfer(index, counter, raw.error());
        }
        // An aborted receive only spends a buffer. Its message comes again.
        let is_aborted = matches!(
            cqe.outcome,
            Outcome::ReceiveFailed { syndrome: syndrome::REMOTE_ABORTED_ERR, .. }
        );
        if let Some((why, vendor_code)) = raw.error().filter(|_| !is_aborted) {
            self.note_error(index, why, vendor_code);
        }
        match cqe.outcome {
            Outcome::Matched { slot, stage } => {
                self.confirm(index);
                self.accept_match(index, slot, stage)?;
            }
            Outcome::ReceiveFailed { counter, .. } => {
                self.shared.check(counter, 0)?;
                self.shared.give_back(counter);
            }
            Outcome::SendFailed { counter, .. } => {
                // The NIC's own requests, for rendezvous, are in no ring of ours.
                if cqe.qpn == self.connections[index].outbox.pair.number() {
                    self.fail_request(index, counter)?;
                }
            }
            _ => self.complete_elsewhere(cqe)?,
        }
        Ok(())
    }

    /// Any error ends its connection. Those that are not mere silence are worth a log line.
    pub(super) fn note_error(&mut self, index: usize, why: u8, vendor_code: u8) {
        let silent = matches!(why, syndrome::TRANSPORT_RETRY_EXC_ERR | syndrome::WR_FLUSH_ERR);
        if !silent {
            let (peer, why) = (self.connections[index].peer.index(), syndrome::name(why));
            log::warn!(
                "the NIC reports {why}, vendor code {vendor_code:#x}, on the connection to peer {peer}"
            );
        }
        self.doom(index, if silent { PeerFailure::Lost } else { PeerFailure::Protocol });
    }

    /// Acts on the success of a connection's oldest `count` requests.
    #[inline(never)]
    fn retire(&mut self, index: usize, mut count: usize) {
        while count > 0 {
            let outbox = &mut self.connections[index].outbox;
            if outbox.pair.oldest().is_none() {
                count -= outbox.retire_unawaited(&mut self.pools, count);
                continue;
            }
            count -= 1;
            match outbox.retire(&mut self.pools) {
                Some(Meaning::Sent(send)) => self.finish_or_confirm(send, index),
                Some(Meaning::Read(receive)) => self.finish_read(receive, index),
                Some(Meaning::Parted) => {
                    self.connections[index].farewell.acknowledged = true;
                    self.advance_farewell(index);
                }
                Some(Meaning::Nothing | Meaning::Injected(_) | Meaning::Moved(_)) | None => {}
            }
        }
        self.use_freed_room(index);
    }

    #[inline(always)]
    pub(super) fn use_freed_room(&mut self, index: usize) {
        let connection = &mut self.connections[index];
        if connection.outbox.lacks_a_signal() {
            connection.errands.push_back(Errand::Signal);
        }
        if connection.has_work() {
            self.flag(index);
        }
    }

    /// Every failed request gets a completion, so those before it that got none have succeeded.
    #[cold]
    fn fail_request(&mut self, index: usize, counter: u16) -> Result<(), Fault> {
        self.retire(index, self.connections[index].outbox.pair.ended_by(counter)? - 1);
        // The operation that it was for fails with the connection.
        let meaning = self.connections[index].outbox.retire(&mut self.pools);
        if let Some(Meaning::Injected(injector)) = meaning {
            let error = self.error_of(index);
            self.fail_inject(injector, error);
        }
        Ok(())
    }

    /// Handles a completion of the tag list or of the handshake's queue pair.
    fn complete_elsewhere(&mut self, cqe: Cqe) -> Result<(), Fault> {
        match (cqe.outcome, &mut self.receives.list) {
            (Outcome::ListDone { op, success, .. }, Some(list)) => {
                list.done(op)?;
                if op == tag_op::NOOP {
                    self.matcher.sync_done();
                } else if op == tag_op::REMOVE
                    && let Some(receive) = self.matcher.removal_done(success)?
                {
                    self.finish_withdrawn(receive);
                }
            }
            (outcome, _) if cqe.qpn == self.datagrams.qpn() => {
                self.hellos.extend(self.datagrams.complete(outcome)?)
            }
            _ => {
                return Err(Fault(format!("it wrote a completion that nothing explains: {cqe:?}")));
            }
        }
        Ok(())
    }
}
