//! Messages that the NIC has matched, as it reports on them.

use tagwire_matching::OutOfStep;
use tagwire_ring::codes::header_op;
use tagwire_ring::cqe::{Payload, Stage};
use tagwire_ring::tag_header::TagHeader;

use super::Engine;
use super::arrivals::{Violation, require, take_pair};
use super::connection::Phase;
use super::credit::cost;
use super::protocol::{REMARKED, WITH_DATA};
use super::receiving::{Landing, Step};
use crate::{Envelope, Error, PeerFailure};

impl Engine {
    /// Handles the NIC's word on the entry in `slot`, which a message of this connection has matched.
    #[inline(never)]
    pub(super) fn accept_match(
        &mut self,
        index: usize,
        slot: u16,
        stage: Stage,
    ) -> Result<(), OutOfStep> {
        let kind = |header: TagHeader| {
            if header.opcode == header_op::RNDV { Landing::Rendezvous } else { Landing::Eager }
        };
        match stage {
            Stage::Consumed(header) => self.begin_landing(index, slot, header, kind(header)),
            Stage::Landed(payload) => self.end_landing(index, slot, payload),
            Stage::Whole(header, payload) => {
                self.begin_landing(index, slot, header, kind(header))?;
                self.end_landing(index, slot, payload)
            }
            Stage::LeftToHost { header, last } => {
                self.continue_landing(index, slot, header, Landing::LeftToHost)?;
                if !last {
                    return Ok(());
                }
                let (id, send, _) = self.release_slot(index, slot)?;
                self.find_remark(id, index, send);
                self.pull(id, index, send);
                Ok(())
            }
            Stage::Abandoned => {
                self.continue_landing(index, slot, TagHeader::new(0, 0, 0), Landing::Eager)?;
                let (id, ..) = self.release_slot(index, slot)?;
                let (peer, cause) =
                    (self.connections[index].peer, self.doom(index, PeerFailure::Lost));
                self.fail_receive(id, Error::Peer { peer, cause });
                Ok(())
            }
        }
    }

    fn begin_landing(
        &mut self,
        index: usize,
        slot: u16,
        header: TagHeader,
        how: Landing,
    ) -> Result<(), OutOfStep> {
        let id = self.matcher.consumed(slot)?;
        self.stats.matched_hardware += 1;
        let (receive, peer) = (&mut self.receives.table[id as usize], self.connections[index].peer);
        receive.step = Step::Landing { slot, send: header.context.get(), how };
        if let Some(named) = receive.peer.take_if(|named| *named != peer) {
            if let Some(other) = self.links.connection(named) {
                self.connections[other].awaited -= 1;
            }
            self.blame(index, Violation("a message bears another peer's number"));
        }
        let tag = header.tag.get() & self.options.max_tag;
        self.bind(id, index, Envelope { peer, tag, tagged: true, ..Envelope::BLANK });
        Ok(())
    }

    /// For a report that a card may make with or without an earlier one of the match.
    fn continue_landing(
        &mut self,
        index: usize,
        slot: u16,
        header: TagHeader,
        now: Landing,
    ) -> Result<(), OutOfStep> {
        let Some(id) = self.matcher.consumer(slot) else {
            return self.begin_landing(index, slot, header, now);
        };
        if let Step::Landing { how, .. } = &mut self.receives.table[id as usize].step {
            *how = now;
        }
        Ok(())
    }

    /// Gives the receive that was landing in `slot`, the sender's number for it, and how it landed.
    fn release_slot(&mut self, index: usize, slot: u16) -> Result<(u32, u32, Landing), OutOfStep> {
        let id = self.matcher.release(slot)?;
        let receive = &self.receives.table[id as usize];
        match receive.step {
            Step::Landing { send, how, .. }
                if receive.peer == Some(self.connections[index].peer) =>
            {
                Ok((id, send, how))
            }
            _ => Err(OutOfStep),
        }
    }

    fn end_landing(&mut self, index: usize, slot: u16, payload: Payload) -> Result<(), OutOfStep> {
        let (id, send, how) = self.release_slot(index, slot)?;
        let (len, peer) = (payload.len as usize, self.connections[index].peer);
        let eager = how == Landing::Eager && matches!(payload.immediate, None | Some(WITH_DATA));
        let whole = eager || how == Landing::Rendezvous;
        if whole && !self.receives.accept_landed(id, slot, len) {
            return Err(OutOfStep);
        }
        if eager {
            self.receives.table[id as usize].message.data = payload.immediate.map(|_| send);
            match self.charge(index, len) {
                Ok(()) => self.budget.refund(cost(len)),
                Err(violation) => self.blame(index, violation),
            }
        } else {
            self.connections[index].farewell.fins_sent += u64::from(whole);
            self.find_remark(id, index, send);
        }
        self.receives.table[id as usize].message.len = len;
        match self.connections[index].phase {
            Phase::Failed(cause @ PeerFailure::Protocol) => {
                self.fail_receive(id, Error::Peer { peer, cause });
            }
            _ if whole => self.finish_if_remarked(id, index),
            _ => self.pull(id, index, send),
        }
        self.top_up(index);
        Ok(())
    }

    /// Gives a receive the remote data of the offer that it matched, or has it wait for that.
    fn find_remark(&mut self, id: u32, index: usize, send: u32) {
        if send & REMARKED != 0 {
            let connection = &mut self.connections[index];
            match take_pair(&mut connection.remarks, send) {
                Some(data) => self.receives.table[id as usize].message.data = Some(data),
                None => connection.unremarked.push_back((send, id)),
            }
        }
    }

    /// Completes a receive that has its payload, unless its remote data is yet to come.
    pub(super) fn finish_if_remarked(&mut self, id: u32, index: usize) {
        if self.connections[index].unremarked.iter().any(|pair| pair.1 == id) {
            self.receives.table[id as usize].step = Step::Unremarked;
        } else {
            self.finish_receive(id);
        }
    }

    pub(super) fn accept_remark(
        &mut self,
        index: usize,
        send: u32,
        data: u32,
    ) -> Result<(), Violation> {
        let connection = &mut self.connections[index];
        let Some(id) = take_pair(&mut connection.unremarked, send) else {
            // Each but the newest is for an offer that is landing in a slot of the list.
            let expected = connection.remarks.len() <= usize::from(self.shared.tags()) + 1;
            require(expected && send & REMARKED != 0, "remote data comes for no message")?;
            connection.remarks.push_back((send, data));
            return Ok(());
        };
        let receive = &mut self.receives.table[id as usize];
        receive.message.data = Some(data);
        if receive.step == Step::Unremarked {
            self.finish_receive(id);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tests::World;
    use crate::{Offload, Selector};

    /// Reports that the emulator never makes, and that a card may.
    #[test]
    fn every_order_of_reports_on_a_rendezvous_that_a_card_gives_up_is_understood() {
        let header = TagHeader::new(header_op::RNDV, 0, 1);
        let [first, last] = [false, true].map(|last| Stage::LeftToHost { header, last });
        let (consumed, landed) =
            (Stage::Consumed(header), Stage::Landed(Payload { len: 32, immediate: None }));
        let cases: [(&[Stage], bool); 5] = [
            (&[first, landed], true),
            (&[consumed, first, landed], true),
            (&[consumed, last], true),
            (&[Stage::Abandoned], false),
            (&[consumed, first, Stage::Abandoned], false),
        ];
        for (stages, pulls) in cases {
            let world = World::pair(Offload::Always);
            world.endpoints[0]
                .receive(Selector::tag(1).from(world.peer(0, 1)), vec![0; 64], 0)
                .unwrap();
            world.endpoints[0].domain.with(|engine| {
                stages.iter().for_each(|&stage| engine.accept_match(0, 0, stage).unwrap());
                let (_, receive) = engine.receives.table.iter().next().unwrap();
                assert_eq!(receive.step == Step::Pulling { received: 0 }, pulls, "{stages:?}");
                assert_eq!(
                    matches!(receive.error.as_deref(), Some(Error::Peer { .. })),
                    !pulls,
                    "{stages:?}"
                );
            });
        }
    }

    #[test]
    fn a_matched_rendezvous_and_its_remote_data_may_be_reported_in_either_order() {
        let header = TagHeader::new(header_op::RNDV, 3 | REMARKED, 1);
        let stages = [Stage::Consumed(header), Stage::Landed(Payload { len: 32, immediate: None })];
        for reports_before_remark in 0..=2 {
            let world = World::pair(Offload::Always);
            let receiver = &world.endpoints[0];
            receiver.receive(Selector::tag(1).from(world.peer(0, 1)), vec![0; 64], 0).unwrap();
            let done = receiver.domain.with(|engine| {
                let (before, after) = stages.split_at(reports_before_remark);
                before.iter().for_each(|&stage| engine.accept_match(0, 0, stage).unwrap());
                assert!(engine.next_completion(0).is_none());
                assert!(engine.accept_remark(0, 3 | REMARKED, 77).is_ok());
                after.iter().for_each(|&stage| engine.accept_match(0, 0, stage).unwrap());
                engine.next_completion(0)
            });
            assert_eq!(done.unwrap().result.unwrap().data, Some(77));
        }
    }
}
