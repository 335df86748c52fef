//! Operations that end early, late or badly: cancelled and confirmed sends, failed injects, and
//! contexts that close.

use std::time::Duration;

use tagwire_emulator::Config;
use tagwire_hal::Device;

use super::{World, buffer, bytes};
use crate::{Completion, Endpoint, Error, Header, Kind, Offload, PeerFailure, Rights, Selector};

const POLICIES: [Offload; 3] = [Offload::Auto, Offload::Always, Offload::Off];

impl World {
    fn connected(builder: &crate::Builder) -> Self {
        let mut world = Self::pair_of(&Config::default(), builder);
        world.endpoints[0].receive(Selector::tag(99), vec![], 0).unwrap();
        world.endpoints[1].inject(world.peer(1, 0), 99, &[]).unwrap();
        world.next(0).result.unwrap();
        world.settle();
        world
    }
}

#[test]
fn a_cancelled_send_is_never_received_and_its_neighbours_are() {
    let headers = [Header::tag(5), Header::tag(5).data(7), Header::untagged()];
    for (header, registered) in headers.into_iter().flat_map(|it| [(it, false), (it, true)]) {
        // Before the connection is up, the sends are still in the backlog.
        for offered in [false, true] {
            let mut world = World::pair(Offload::Auto);
            let peer = world.peer(1, 0);
            for token in 0..3 {
                let payload = buffer(&world.endpoints[1], bytes(token, 20_000), registered);
                world.endpoints[1].send(peer, header, payload, token).unwrap();
            }
            if offered {
                world.settle();
            }
            assert!(world.endpoints[1].cancel_send(1));
            assert!(!world.endpoints[1].cancel_send(1) && !world.endpoints[1].cancel_send(3));
            let Completion { token, result, .. } = world.next(1);
            assert!(matches!((token, result), (1, Err(Error::Cancelled))));

            let selector = if header.tagged { Selector::any() } else { Selector::untagged() };
            for token in [0, 2] {
                world.endpoints[0].receive(selector, vec![0; 20_000], 0).unwrap();
                assert!(world.next(0).bytes().unwrap() == bytes(token, 20_000));
                world.next(1).result.unwrap();
            }
            assert_eq!(world.endpoints[0].probe(selector).unwrap(), None);
            world.finish("cancelled");
        }
    }
}

#[test]
fn a_cancel_that_races_a_receive_either_wins_or_loses_on_both_sides() {
    let mut outcomes = [0; 2];
    for seed in 0..120 {
        let (mut world, mut rng) = (World::new(seed), fastrand::Rng::with_seed(seed));
        let builder = Endpoint::builder().offload(POLICIES[seed as usize % 3]);
        (0..2).for_each(|_| world.add(Config::default(), builder.clone()).unwrap());
        let payload = buffer(&world.endpoints[1], bytes(seed, 9000), rng.bool());
        let header = if rng.bool() { Header::tag(1).data(2) } else { Header::tag(1) };
        world.endpoints[1].send(world.peer(1, 0), header, payload, 0).unwrap();
        let (cancel_at, receive_at) = (rng.u32(..60), rng.u32(..60));
        for turn in 0..60 {
            if turn == cancel_at {
                world.endpoints[1].cancel_send(0);
            }
            if turn == receive_at {
                world.endpoints[0].receive(Selector::any(), vec![0; 9000], 0).unwrap();
            }
            world.turn();
        }
        let sent = world.next(1).result;
        world.settle();
        match (&sent, &world.completions[0][..]) {
            (Ok(_), [received]) => assert!(received.bytes().unwrap() == bytes(seed, 9000)),
            (Err(Error::Cancelled), []) => {}
            other => panic!("seed {seed}: {other:?}"),
        }
        outcomes[usize::from(sent.is_ok())] += 1;
        world.finish(&format!("seed {seed}"));
    }
    assert!(outcomes.iter().all(|&count| count > 10), "{outcomes:?}");
}

#[test]
fn a_confirmed_send_completes_only_once_a_posted_receive_has_its_bytes() {
    for (offload, len) in POLICIES.into_iter().flat_map(|it| [8, 4000, 30_000].map(|len| (it, len)))
    {
        let mut world = World::connected(&Endpoint::builder().offload(offload));
        let peer = world.peer(1, 0);
        for token in 0..3 {
            world.endpoints[0].receive(Selector::any(), vec![0; len], token).unwrap();
            world.endpoints[1]
                .send(peer, Header::tag(1).confirmed(), bytes(token, len), 0)
                .unwrap();
        }
        // The peer's NIC takes the messages, but its endpoint has not looked.
        assert!(!world.run(&[1], 3000, |world| !world.completions[1].is_empty()));
        for done in 1..=3 {
            world.until(|| world.endpoints[1].poll()).result.unwrap();
            assert!(world.endpoints[0].stats().unread_completions >= done);
        }
        world.finish("confirmed");
    }
}

#[test]
fn a_confirmed_send_succeeds_although_its_peer_closes_as_soon_as_it_has_it() {
    let mut world = World::connected(&Endpoint::builder());
    world.endpoints[0].receive(Selector::any(), vec![0; 8], 0).unwrap();
    world.endpoints[1].send(world.peer(1, 0), Header::tag(1).confirmed(), vec![1], 0).unwrap();
    assert!(world.run(&[0], 3000, |world| !world.completions[0].is_empty()));
    world.endpoints[0].begin_close();
    (0..1000).for_each(|_| _ = world.endpoints[0].advance_close());
    world.next(1).result.unwrap();
    world.finish("confirmed and closed");
}

#[test]
fn each_inject_that_is_lost_fails_on_its_own_context_and_none_that_arrived() {
    // With no connection they wait at the sender, and with one they are in the send queue.
    for connected in [false, true] {
        let builder = Endpoint::builder().connect_timeout(Duration::from_millis(200));
        let mut world = match connected {
            true => World::connected(&builder),
            false => World::pair_of(&Config::default(), &builder),
        };
        let (peer, other) = (world.peer(1, 0), world.endpoints[1].share());
        world.endpoints[0].host().nic.device().reset().unwrap();
        let gone = world.endpoints[1].share();
        for context in [&*world.endpoints[1], &other, &other, &gone] {
            context.inject(peer, 1, b"lost").unwrap();
        }
        drop(gone);
        let successor = world.endpoints[1].share();
        assert!(world.run(&[1], 400_000, |world| !world.completions[1].is_empty()));
        world.run(&[1], 2000, |_| false);

        let cause = if connected { PeerFailure::Lost } else { PeerFailure::NoAnswer };
        let others = Vec::from_iter(std::iter::from_fn(|| other.poll()));
        assert_eq!((world.completions[1].len(), others.len()), (1, 2));
        for failed in world.completions[1].iter().chain(&others) {
            assert_eq!((failed.kind, failed.token), (Kind::Inject, Completion::INJECTED));
            assert!(matches!(failed.result, Err(Error::Peer { peer: who, cause: why, .. })
                if (who, why) == (peer, cause)));
        }
        assert!(successor.poll().is_none());
        assert!(matches!(world.endpoints.remove(1).close(), Err(Error::Undelivered(1))));
    }
}

#[test]
fn a_closed_context_has_all_its_buffers_back_even_from_a_peer_that_does_not_answer() {
    for offload in POLICIES {
        let builder = Endpoint::builder().offload(offload).close_timeout(Duration::from_millis(50));
        let world = World::connected(&builder);
        let (context, peer) = (world.endpoints[1].share(), world.peer(1, 0));
        let large = || buffer(&world.endpoints[1], bytes(0, 100_000), true);
        context.receive(Selector::any(), large(), 0).unwrap();
        context.send(peer, 1, vec![1], 1).unwrap();
        context.send(peer, 2, large(), 2).unwrap();
        world.nodes[0].stop();
        context.close();
        assert_eq!(world.endpoints[1].stats().unread_completions, 3);
        let mut ended = Vec::from_iter(std::iter::from_fn(|| context.poll()));
        ended.sort_by_key(|completion| completion.token);
        assert!(matches!(
            [&ended[0].result, &ended[1].result, &ended[2].result],
            [Err(Error::Cancelled), Ok(_), Err(Error::Peer { .. })]
        ));
    }
}

#[test]
fn closing_a_context_stops_a_nic_that_does_not_give_up_a_receive() {
    let builder =
        Endpoint::builder().offload(Offload::Always).close_timeout(Duration::from_millis(50));
    let world = World::pair_of(&Config::default(), &builder);
    let context = world.endpoints[0].share();
    context.receive(Selector::tag(1), context.allocate(100_000).unwrap(), 0).unwrap();
    world.idle();
    // Behind its driver's back, so that the NIC only falls silent.
    world.endpoints[0].host().nic.device().reset().unwrap();
    context.close();
    let error = context.poll().expect("the buffer is still lent").result.unwrap_err();
    assert!(error.to_string().contains("does not give up the receives"), "{error}");
}

#[test]
fn notices_pass_to_the_next_context_in_line_with_those_that_were_unread() {
    let mut world = World::pair(Offload::Auto);
    let region = world.endpoints[0].expose(vec![0; 8], Rights::Write).unwrap();
    let (first, second) = (world.endpoints[0].share(), world.endpoints[0].share());
    first.take_notices(1);
    second.take_notices(2);
    let write = |world: &mut World, data| {
        let (writer, peer) = (&world.endpoints[1], world.peer(1, 0));
        writer.write_with_notice(peer, region.key(), 0, vec![1], data, 0).unwrap();
        world.next(1).result.unwrap();
        world.idle();
    };
    write(&mut world, 10);
    assert!(second.poll().is_none());
    drop(first);
    write(&mut world, 11);
    let seen = std::iter::from_fn(|| second.poll()).map(|it| (it.token, it.result.unwrap().data));
    assert_eq!(Vec::from_iter(seen), [(2, Some(10)), (2, Some(11))]);
}

#[test]
fn a_passive_probe_takes_no_connection() {
    let world = World::pair_of(&Config::default(), &Endpoint::builder().connections(1));
    for other in 0..2 {
        let selector = Selector::any().from(world.peer(0, other)).passive();
        assert_eq!(world.endpoints[0].probe(selector).unwrap(), None);
        assert!(world.endpoints[0].claim(selector).unwrap().is_none());
    }
    assert_eq!(world.endpoints[0].stats().connections, 0);
    world.finish("passive");
}

#[test]
fn a_dropped_future_still_tells_of_a_message_that_it_took_and_lost() {
    let mut world = World::connected(&Endpoint::builder().offload(Offload::Off));
    world.endpoints[0].send(world.peer(0, 1), 1, bytes(0, 30_000), 0).unwrap();
    world.settle();
    world.endpoints[0].host().nic.device().reset().unwrap();
    drop(world.endpoints[1].receive_async(Selector::any(), vec![0; 30_000]).unwrap());
    assert!(world.run(&[1], 400_000, |world| !world.completions[1].is_empty()));
    let lost = &world.completions[1][0];
    assert!(lost.token == Completion::ABANDONED && matches!(lost.result, Err(Error::Peer { .. })));
}
