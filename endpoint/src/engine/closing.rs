//! How connections end, by farewell or by failure, with every operation completed once.

use super::connection::{Errand, Phase};
use super::links::Link;
use super::outbox::Meaning;
use super::progress::Fault;
use super::protocol::Control;
use super::receiving::Step;
use super::{Engine, sending};
use crate::{Error, Kind, PeerFailure};

impl Engine {
    /// Marks a connection for teardown, and gives the cause that stands: the first.
    #[cold]
    pub(super) fn doom(&mut self, index: usize, cause: PeerFailure) -> PeerFailure {
        let connection = &mut self.connections[index];
        if let Phase::Failed(first) = connection.phase {
            return first;
        }
        let cause =
            if connection.farewell.fins_promised.is_some() { PeerFailure::Closed } else { cause };
        connection.phase = Phase::Failed(cause);
        self.doomed.push(index as u16);
        cause
    }

    /// Tears down the doomed connections.
    pub(super) fn reap(&mut self) {
        while !self.doomed.is_empty() {
            self.merge_lane();
            let doomed = std::mem::take(&mut self.doomed);
            for &index in &doomed {
                let connection = &mut self.connections[index.into()];
                connection.outboxes().for_each(|outbox| outbox.pair.destroy());
                connection.gate = None;
                connection.receiving.destroy();
            }
            // What the NIC accepted for them is still delivered, and what it finished still succeeds.
            self.drain(self.cq.capacity());
            // A command may just have stopped the NIC, and then no peer is to blame.
            if self.failure.is_none()
                && let Err(error) = self.nic.check()
            {
                self.fail_device(error.into());
            }
            self.remove_connections(&doomed);
        }
    }

    /// Fails all that depends on these connections, whose queue pairs can do no more.
    fn remove_connections(&mut self, indexes: &[u16]) {
        let mut is_gone = vec![false; self.connections.capacity()];
        indexes.iter().for_each(|&index| is_gone[usize::from(index)] = true);
        let gone = |peer| self.links.connection(peer).filter(|&index| is_gone[index]);
        let sends: Vec<_> = self
            .sends
            .iter()
            .filter(|(_, send)| send.step != sending::Step::Done)
            .filter_map(|(id, send)| Some((id as u32, gone(send.peer)?)))
            .collect();
        let receives = self
            .receives
            .table
            .iter()
            .filter_map(|(id, receive)| Some((id as u32, gone(receive.peer?)?)));
        for (id, index) in receives.collect::<Vec<_>>() {
            self.abandon_receive(id, index);
        }
        for (id, index) in sends {
            let error = self.error_of(index);
            self.fail_send(id, index, error);
        }
        for &index in indexes {
            let cause = self.doom(index.into(), PeerFailure::Lost);
            let error = self.error_of(index.into());
            let mut connection = self.connections.remove(index.into());
            for outbox in connection.outboxes() {
                while let Some(meaning) = outbox.retire(&mut self.pools) {
                    if let Meaning::Injected(injector) = meaning {
                        self.fail_inject(injector, error.clone());
                    }
                }
                self.connection_of_qp.remove(outbox.pair.number());
            }
            self.connection_of_qp.remove(connection.receiving.number());
            connection.account.close(&mut self.budget);
            self.stale_numbers
                .extend(Some(connection.our_terms.number).filter(|&number| number != 0));
            self.links.set(connection.peer, Link::Failed(cause));
        }
    }

    pub(super) fn error_of(&mut self, index: usize) -> Error {
        let (peer, cause) = (self.connections[index].peer, self.doom(index, PeerFailure::Lost));
        self.failure.clone().unwrap_or(Error::Peer { peer, cause })
    }

    fn abandon_receive(&mut self, id: u32, index: usize) {
        match self.receives.table[id as usize].step {
            Step::Posted(_) => {
                let cause = self.doom(index, PeerFailure::Lost);
                return self.withdraw(id, Some(cause));
            }
            // A card need not report on a transfer whose queue pair was destroyed.
            Step::Landing { slot, .. } => drop(self.matcher.release(slot)),
            Step::Pulling { .. } | Step::Reading { .. } | Step::Unremarked => {}
            Step::Done => return,
        }
        let error = self.error_of(index);
        self.fail_receive(id, error);
    }

    /// Stops the NIC, and fails every operation. Every later call fails too.
    #[cold]
    pub(super) fn fail_device(&mut self, Fault(reason): Fault) {
        let error = Error::device(self.nic.stop(reason));
        (self.failure, self.refusal) = (Some(error.clone()), Some(error.clone()));
        self.hellos.clear();
        self.links.close();
        self.merge_lane();
        self.schedule_all();
        for id in self.unfinished_receives(|_| true) {
            self.fail_receive(id, error.clone());
        }
        for index in self.connection_indexes() {
            self.doom(index, PeerFailure::Lost);
        }
        self.reap();
    }

    pub(crate) fn stop(&mut self, reason: &str) {
        self.fail_device(Fault(reason.into()));
    }

    fn connection_indexes(&self) -> Vec<usize> {
        self.connections.iter().map(|(index, _)| index).collect()
    }

    pub(crate) fn begin_close(&mut self) {
        self.refusal.get_or_insert(Error::Closed);
        self.links.close();
        self.schedule_all();
        for id in self.unfinished_receives(|_| true) {
            self.withdraw(id, None);
        }
        self.settle_list();
    }

    /// Says Bye to each peer that has all our messages, and whether all have gone.
    pub(crate) fn advance_close(&mut self) -> bool {
        // A receive that the NIC still has may yet match, and need its sender.
        let withdrawing = self.matcher.has_removals_pending();
        for index in self.connection_indexes() {
            match self.connections[index].phase {
                _ if withdrawing || self.connections[index].awaited > 0 => {}
                Phase::Calling | Phase::Wired => drop(self.doom(index, PeerFailure::Closed)),
                Phase::Ready => self.say_bye(index),
                Phase::Parting | Phase::Failed(_) => {}
            }
        }
        self.tidy_up();
        // Nobody may poll later, to finish a receive that the NIC has yet to give up.
        let withdrawn = !self.matcher.has_removals_pending() || self.failure.is_some();
        self.connections.is_empty() && withdrawn
    }

    /// Gives up on the peers that are left, and counts the messages that may not have arrived.
    pub(crate) fn finish_close(&mut self) -> u64 {
        for index in self.connection_indexes() {
            self.doom(index, PeerFailure::Closed);
        }
        self.reap();
        let failed = |send: &sending::Send| send.kind != Kind::Read && send.error.is_some();
        self.undelivered + self.sends.iter().filter(|(_, send)| failed(send)).count() as u64
    }

    fn say_bye(&mut self, index: usize) {
        let connection = &mut self.connections[index];
        connection.phase = Phase::Parting;
        connection.farewell.said = true;
        let fins = connection.farewell.fins_sent;
        self.run_errand(index, Errand::Control(Control::Bye { fins }));
    }

    pub(super) fn accept_bye(&mut self, index: usize, fins: u64) {
        let connection = &mut self.connections[index];
        connection.farewell.fins_promised = Some(fins);
        if connection.phase == Phase::Ready {
            connection.phase = Phase::Parting;
        }
        self.confirm_sends(index, usize::MAX);
        self.advance_farewell(index);
    }

    /// A peer that closes keeps its queue pairs until we answer its Bye. We do
    /// so once the FINs that its NIC owes us are in, so that no send that it
    /// has received fails here.
    pub(super) fn advance_farewell(&mut self, index: usize) {
        let connection = &self.connections[index];
        let farewell = connection.farewell;
        if !connection.is_up()
            || farewell.fins_promised.is_none_or(|promised| farewell.fins_received < promised)
        {
            return;
        }
        if !farewell.said {
            self.say_bye(index);
        } else if farewell.acknowledged {
            self.doom(index, PeerFailure::Closed);
        }
    }
}
