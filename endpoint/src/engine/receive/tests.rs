//! Reports that the emulator never makes, and that a card may.

use super::*;
use crate::tests::World;
use crate::{Completion, Selector};

/// Posts a receive in the NIC's first slot, and runs `test` with the peer that it names.
fn with_a_listed_receive(
    test: impl FnOnce(&mut Receiver, &mut Lower, AssociationId),
) -> Option<Completion> {
    let world = World::pair(Offload::Always);
    let (endpoint, peer) = (&world.endpoints[0], world.peer(0, 1));
    endpoint.receive(Selector::tag(1).from(peer), vec![0; 64], 0).unwrap();
    endpoint.domain().with(|engine| {
        let from = engine.parts.lower.peers.find(peer).unwrap().association;
        test(&mut engine.parts.receiver, &mut engine.parts.lower, from);
        engine.parts.lower.completions.pop(0.into(), |it| it)
    })
}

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
        let done = with_a_listed_receive(|receiver, lower, from| {
            stages.iter().for_each(|&stage| receiver.on_match(lower, from, 0, stage).unwrap());
            let state = receiver.receives.iter().next().map(|(_, receive)| receive.state);
            assert_eq!(state == Some(State::Pulling { received: 0 }), pulls, "{stages:?}");
        });
        let has_failed = done.is_some_and(|done| matches!(done.result, Err(Error::Peer { .. })));
        assert_eq!(has_failed, !pulls, "{stages:?}");
    }
}

#[test]
fn a_matched_rendezvous_and_its_remote_data_may_be_reported_in_either_order() {
    let offer = OfferId::new(3.into(), true);
    let header = TagHeader { opcode: header_op::RNDV, tag: 1.into(), ..offer.fin() };
    let stages = [Stage::Consumed(header), Stage::Landed(Payload { len: 32, immediate: None })];
    for reports_before_data in 0..=2 {
        let done = with_a_listed_receive(|receiver, lower, from| {
            let (before, after) = stages.split_at(reports_before_data);
            before.iter().for_each(|&stage| receiver.on_match(lower, from, 0, stage).unwrap());
            assert!(lower.completions.is_empty(0.into()));
            assert!(receiver.on_remote_data(lower, from, offer, 77).is_ok());
            after.iter().for_each(|&stage| receiver.on_match(lower, from, 0, stage).unwrap());
        });
        assert_eq!(done.unwrap().result.unwrap().data, Some(77));
    }
}
