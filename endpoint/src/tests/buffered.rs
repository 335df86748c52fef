//! Sends that complete once they are copied, in one piece or in fragments, and batches.

use tagwire_emulator::{Config, Traffic};

use super::{PATIENCE, World, buffer, bytes, contents, vectored};
use crate::{Buffer, Completion, Endpoint, Error, Header, Kind, Offload, Peer, Selector};

const LONGEST: usize = 65_535;
const LENS: [usize; 8] = [0, 220, 221, 8192, 8193, 16_384, 40_001, LONGEST];

/// Endpoint 0 sends, and endpoint 1 receives.
fn connected(offload: Offload) -> (World, Peer) {
    let mut world = World::pair(offload);
    let peer = world.peer(0, 1);
    world.deliver((0, peer), 1, 8);
    (world, peer)
}

/// Sends `payload`, and checks that the send is over before the NIC has done anything.
fn send_at_once(world: &World, peer: Peer, header: Header, payload: impl Into<Buffer>) {
    let before = world.endpoints[0].stats().unread_completions;
    world.endpoints[0].send(peer, header.buffered(), payload, 5).unwrap();
    assert_eq!(world.endpoints[0].stats().unread_completions, before + 1);
    let mut done = world.endpoints[0].poll().unwrap();
    assert!(done.kind == Kind::Send && done.token == 5 && done.result.is_ok(), "{done:?}");
    done.buffer[..].fill(0);
}

#[test]
fn a_buffered_send_frees_its_buffer_at_once_and_arrives_whole_whoever_matches_it() {
    for offload in [Offload::Off, Offload::Auto, Offload::Always] {
        let (mut world, peer) = connected(offload);
        for (id, len) in (0..8 * LENS.len() as u64).zip(LENS.into_iter().cycle()) {
            let [is_expected, is_registered, has_data] = [8, 16, 32].map(|bit| id & bit != 0);
            let post = |world: &mut World| {
                let room = buffer(&world.endpoints[1], vec![0; len], is_registered);
                world.endpoints[1].receive(Selector::tag(id), room, id).unwrap();
            };
            is_expected.then(|| post(&mut world));
            world.settle();
            let data = has_data.then_some(!id);
            let header = data.map_or(Header::tag(id), |data| Header::tag(id).wide_data(data));
            send_at_once(&world, peer, header, bytes(id, len));
            // So that the receive comes before the head, between fragments, or after all.
            world.run(&[1], (id * id % 40) as usize, |_| false);
            (!is_expected).then(|| post(&mut world));
            let received = world.next(1);
            assert!(received.bytes().unwrap() == bytes(id, len), "{offload:?}: message {id}");
            assert_eq!(received.result.unwrap().wide_data(), data);
        }
        let [sender, receiver] = [0, 1].map(|who| world.endpoints[who].stats());
        assert_eq!((sender.sent_announced + sender.sent_rendezvous, receiver.held_bytes), (0, 0));
        assert_eq!(receiver.matched_hardware > 0, offload != Offload::Off);
        world.finish("lengths");
    }
}

#[test]
fn fragments_can_be_probed_cut_short_gathered_and_untagged() {
    let (mut world, peer) = connected(Offload::Auto);
    send_at_once(&world, peer, Header::tag(1).data(9), bytes(1, 30_000));
    let found = world.until(|| world.endpoints[1].probe(Selector::any()).unwrap());
    assert_eq!((found.len, found.data), (30_000, Some(9)));
    world.endpoints[1].receive(Selector::any(), vec![0; 10_000], 0).unwrap();
    let Completion { result, buffer, .. } = world.next(1);
    assert!(matches!(result, Err(Error::Truncated { message, .. }) if message.len == 30_000));
    assert!(*buffer == bytes(1, 30_000)[..10_000]);

    world.settle();
    world.endpoints[1].receive(Selector::untagged(), vectored(&[0; 30_000]), 0).unwrap();
    send_at_once(&world, peer, Header::untagged(), vectored(&bytes(2, 30_000)));
    assert!(contents(&world.next(1).buffer) == bytes(2, 30_000));
    world.finish("kinds");
}

#[test]
fn a_send_that_is_too_long_or_synchronous_still_waits_for_its_receive() {
    let buffered = Header::tag(1).buffered();
    for (header, len) in [(buffered, LONGEST + 1), (buffered.synchronous(), 8)] {
        let (mut world, peer) = connected(Offload::Auto);
        world.endpoints[0].send(peer, header, bytes(1, len), 0).unwrap();
        world.settle();
        assert!(world.completions[0].is_empty());
        world.endpoints[1].receive(Selector::any(), vec![0; len], 0).unwrap();
        assert!(world.next(1).bytes().unwrap() == bytes(1, len) && world.next(0).result.is_ok());
    }
}

#[test]
fn fragments_keep_to_the_budget_and_to_the_order_of_their_messages() {
    const BUDGET: usize = 256 << 10;
    let builder = Endpoint::builder().unexpected_budget(BUDGET);
    let mut world = World::pair_of(&Config::default(), &builder);
    let (peer, len) = (world.peer(0, 1), |tag| [20_000, 8][tag as usize % 2]);
    for tag in 0..60 {
        let header = Header::tag(tag).buffered();
        world.endpoints[0].send(peer, header, bytes(tag, len(tag)), tag).unwrap();
        world.run_until(|world| world.endpoints[1].stats().unexpected > tag);
    }
    assert!((BUDGET / 2..=BUDGET).contains(&(world.endpoints[1].stats().held_bytes as usize)));
    for tag in 0..60 {
        world.endpoints[1].receive(Selector::any(), vec![0; 20_000], 0).unwrap();
        assert!(world.next(1).bytes().unwrap() == bytes(tag, len(tag)), "message {tag}");
    }
    world.finish("budget");
}

#[test]
fn a_buffered_send_that_is_lost_is_reported_once_like_an_inject() {
    for len in [100, 8192, LONGEST] {
        let (mut world, peer) = connected(Offload::Auto);
        world.kill(1);
        send_at_once(&world, peer, Header::tag(1), bytes(1, len));
        world.pass(&[0], std::time::Duration::from_secs(60));
        let [Completion { kind, result, .. }] = &world.completions[0][..] else {
            panic!("{len} bytes: {:?}", world.completions[0]);
        };
        assert!(*kind == Kind::Inject && matches!(result, Err(Error::Peer { .. })));
    }
}

#[test]
fn a_sender_that_dies_between_fragments_fails_the_receive_and_leaves_nothing_held() {
    let mut outcomes = [0, 0];
    for (steps, is_expected) in
        (0..12).map(|it| it * it * it).flat_map(|it| [(it, false), (it, true)])
    {
        let (mut world, peer) = connected(Offload::Off);
        let post = |world: &World| {
            world.endpoints[1].receive(Selector::any(), vec![0; LONGEST], 0).unwrap();
        };
        is_expected.then(|| post(&world));
        send_at_once(&world, peer, Header::tag(1), bytes(1, LONGEST));
        let has_head = |world: &World| {
            let stats = world.endpoints[1].stats();
            stats.unexpected + stats.matched_software > 1
        };
        assert!(world.run(&[1], PATIENCE, has_head));
        (0..steps).for_each(|_| _ = world.simulation.step());
        world.kill(0);
        world.pass(&[1], std::time::Duration::from_secs(20));
        (!is_expected).then(|| post(&world));
        assert!(world.run(&[1], PATIENCE, |world| !world.completions[1].is_empty()));
        match world.completions[1][0].bytes() {
            Ok(whole) => {
                assert!(whole == bytes(1, LONGEST));
                outcomes[0] += 1;
            }
            Err(error) => {
                assert!(matches!(error, Error::Peer { .. }));
                outcomes[1] += 1;
            }
        }
        assert_eq!(world.endpoints[1].stats().held_bytes, 0, "after {steps} steps");
    }
    assert!(!outcomes.contains(&0), "{outcomes:?} were whole and cut off");
}

fn traffic(world: &World) -> Traffic {
    world.inspectors[0].traffic()
}

#[test]
fn a_batch_has_one_doorbell_and_keeps_its_order() {
    let (mut world, peer) = connected(Offload::Auto);
    world.settle();
    let (before, batch) = (traffic(&world), world.endpoints[0].batch());
    for tag in 0..16 {
        match tag % 2 {
            0 => batch.inject(peer, tag, &bytes(tag, 8)).unwrap(),
            _ => batch.send(peer, tag, bytes(tag, 1000), tag).unwrap(),
        }
    }
    assert_eq!(traffic(&world).doorbells, before.doorbells);
    drop(batch);
    assert_eq!(traffic(&world).doorbells, before.doorbells + 1);
    for tag in 0..16 {
        world.endpoints[1].receive(Selector::any(), vec![0; 1000], 0).unwrap();
        assert_eq!(world.next(1).result.unwrap().tag, tag);
    }
    world.settle();
    let after = traffic(&world);
    assert_eq!(after.completions - before.completions, 8);
    assert!((8000 + 24 * 64..12_000).contains(&(after.dma_bytes - before.dma_bytes)), "{after:?}");
    world.finish("a batch");
}

#[test]
fn a_message_that_promises_more_leaves_with_the_next_poll() {
    let (mut world, peer) = connected(Offload::Auto);
    world.settle();
    for is_inject in [true, false, false] {
        world.endpoints[1].receive(Selector::any(), vec![0; 4], 0).unwrap();
        let (sender, header) = (&world.endpoints[0], Header::tag(1).more());
        match is_inject {
            true => sender.inject(peer, header, b"last").unwrap(),
            false => sender.send(peer, header.buffered(), b"last".to_vec(), 0).unwrap(),
        }
        assert!(!world.run(&[1], 1000, |world| !world.completions[1].is_empty()));
        assert_eq!(world.endpoints[0].poll().is_none(), is_inject);
        assert!(world.run(&[1], 1000, |world| !world.completions[1].is_empty()));
        world.completions[1].clear();
    }
}
