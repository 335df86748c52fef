//! The order of one-sided operations, and fences between them and messages.

use std::time::Duration;

use tagwire_emulator::Fault;

use super::atomics::{nic, region, word};
use super::{PATIENCE, World, bytes};
use crate::{Atomic, AtomicOp, Context, Endpoint, Error, Header, Kind, Offload, Selector};

/// Three endpoints with room for one connection or two, on a link that mistreats packets.
fn world(seed: u64) -> World {
    let plan = format!("loss=3%,duplicate=5%,reorder=5%/30us,seed={seed}");
    let builder = Endpoint::builder()
        .peer_timeout(Duration::from_millis(8))
        .connections(1 + seed as usize / 2 % 2);
    let mut world = World::new(seed);
    (0..3).for_each(|_| world.add(nic(seed % 2 == 1, &plan), builder.clone()).unwrap());
    world
}

#[test]
fn writes_and_atomics_take_effect_in_order_and_nothing_overtakes_a_loop() {
    for seed in 0..60 {
        let (mut rng, mut world) = (fastrand::Rng::with_seed(seed), world(seed));
        let regions = [1, 2].map(|owner| region(&world.endpoints[owner], 8));
        let (mut values, mut expected) = ([0u64; 2], Vec::new());
        for token in 0..40 {
            let (which, operand) = (rng.usize(..2), rng.u64(2..100));
            let (endpoint, value) = (&world.endpoints[0], &mut values[which]);
            let (peer, key) = (world.peer(0, 1 + which), regions[which].key());
            let fetch = |op| {
                let atomic = Atomic::new(op, operand);
                endpoint.fetch_atomic(peer, key, 0, atomic, vec![0; 8], token).unwrap();
            };
            let old = *value;
            let (found, new) = match rng.u8(..6) {
                0 => {
                    endpoint.write(peer, key, 0, operand.to_ne_bytes().to_vec(), token).unwrap();
                    (operand, operand)
                }
                // A read may see what follows it, unless that is fenced.
                1 => {
                    endpoint.read(peer, key, 0, vec![0; 8], token).unwrap();
                    endpoint.fence(peer).map(|()| (old, old)).unwrap()
                }
                2 => (fetch(AtomicOp::Product), (old, old.wrapping_mul(operand))).1,
                3 => (fetch(AtomicOp::Add), (old, old.wrapping_add(operand))).1,
                4 => (fetch(AtomicOp::Xor), (old, old ^ operand)).1,
                _ => (fetch(AtomicOp::Read), (old, old)).1,
            };
            *value = new;
            expected.push(found);
            (0..rng.usize(..4)).for_each(|_| world.turn());
        }
        for _ in 0..expected.len() {
            let done = world.next(0);
            assert_eq!(done.number::<u64>().unwrap(), expected[done.token as usize], "seed {seed}");
        }
        assert_eq!(regions.map(|region| word(&region, 0)), values, "seed {seed}");
        world.finish(&format!("seed {seed}"));
    }
}

#[test]
fn a_message_behind_a_fence_finds_the_write_in_place() {
    const LEN: usize = 50_000;
    for seed in 0..40 {
        let mut world = world(seed);
        let regions = [1, 2].map(|owner| region(&world.endpoints[owner], LEN));
        for round in 0..3 {
            for (owner, region) in (1..).zip(&regions) {
                let (endpoint, peer) = (&world.endpoints[0], world.peer(0, owner));
                world.endpoints[owner].receive(Selector::any(), vec![], 0).unwrap();
                endpoint.write(peer, region.key(), 0, bytes(round, LEN), 0).unwrap();
                endpoint.fence(peer).unwrap();
                endpoint.inject(peer, 0, &[]).unwrap();
            }
            for (owner, region) in (1..).zip(&regions) {
                world.next(owner).result.unwrap();
                let mut seen = vec![0; LEN];
                region.read(0, &mut seen);
                assert!(seen == bytes(round, LEN), "seed {seed}");
            }
        }
        drop(regions);
        world.finish(&format!("seed {seed}"));
    }
}

#[test]
fn a_flush_waits_for_every_kind_of_send_and_holds_back_only_its_own_peer() {
    let plain = Header::tag(1);
    // The last is mapped, and so has a key to be revoked.
    for (header, len) in
        [(plain, 20_000), (plain.synchronous(), 8), (plain.confirmed(), 20_000), (plain, 200_000)]
    {
        let mut world = World::of(1, 3, &Endpoint::builder());
        let (counter, peer) = (region(&world.endpoints[1], 8), world.peer(0, 1));
        let endpoint = &world.endpoints[0];
        endpoint.send(peer, header, bytes(1, len), 1).unwrap();
        endpoint.flush(peer, 2).unwrap();
        endpoint.atomic(peer, counter.key(), 0, Atomic::new(AtomicOp::Add, 1u64), 3).unwrap();
        endpoint.inject(peer, 2, &[]).unwrap();
        world.deliver((0, world.peer(0, 2)), 2, 8);
        world.settle();
        assert!(world.completions[0].is_empty() && word(&counter, 0) == 0);
        assert_eq!(world.endpoints[1].probe(Selector::tag(2)).unwrap(), None);

        world.endpoints[1].receive(Selector::tag(1), vec![0; len], 0).unwrap();
        let ended =
            [(); 3].map(|()| world.next(0)).map(|it| (it.kind, it.token, it.result.is_ok()));
        assert_eq!(ended, [(Kind::Send, 1, true), (Kind::Flush, 2, true), (Kind::Atomic, 3, true)]);
        world.until(|| world.endpoints[1].probe(Selector::tag(2)).unwrap());
        drop(counter);
        world.finish("flush");
    }
}

#[test]
fn a_flush_comes_behind_short_sends_and_notices_and_needs_no_call_of_the_peer() {
    for seed in 0..40 {
        let mut world = world(seed);
        let (region, peer) = (region(&world.endpoints[1], 8), world.peer(0, 1));
        world.endpoints[0].write(peer, region.key(), 0, vec![1], 0).unwrap();
        world.next(0).result.unwrap();
        world.deliver((0, peer), 1, 8);
        world.settle();
        let endpoint = &world.endpoints[0];
        (0..5).for_each(|_| endpoint.send(peer, 0, vec![0; 8], 0).unwrap());
        endpoint.write_with_notice(peer, region.key(), 0, vec![2], 0, 0).unwrap();
        endpoint.flush(peer, 0).unwrap();
        assert!(world.run(&[0], PATIENCE, |world| world.completions[0].len() == 7), "seed {seed}");
        assert_eq!(world.completions[0][6].kind, Kind::Flush, "seed {seed}");
    }
}

#[test]
fn a_fence_fails_with_its_peer_and_so_does_all_behind_it() {
    let mut world = World::pair(Offload::Auto);
    let (counter, peer) = (region(&world.endpoints[1], 8), world.peer(0, 1));
    let endpoint = &world.endpoints[0];
    endpoint.send(peer, 0, vec![0; 20_000], 0).unwrap();
    endpoint.fence(peer).unwrap();
    endpoint.atomic(peer, counter.key(), 0, Atomic::read::<u64>(), 0).unwrap();
    endpoint.flush(peer, 0).unwrap();
    world.settle();
    world.kill(1);
    world.pass(&[0], Duration::from_secs(15));
    let ended = &world.completions[0];
    assert!(
        ended.len() == 3 && ended.iter().all(|it| matches!(it.result, Err(Error::Peer { .. })))
    );
    assert_eq!(world.endpoints[0].stats().unfinished_sends, 0);
}

#[test]
fn a_fence_takes_no_place_and_a_run_of_them_is_one() {
    let mut world = World::of(1, 2, &Endpoint::builder().send_limit(3));
    let (endpoint, peer) = (&world.endpoints[0], world.peer(0, 1));
    for _ in 0..3 {
        endpoint.send(peer, 0, vec![0; 20_000], 0).unwrap();
        (0..100).for_each(|_| endpoint.fence(peer).unwrap());
    }
    assert!(endpoint.stats().unfinished_sends <= 3 + 2 * 3);
    (0..3).for_each(|_| _ = world.endpoints[1].receive(Selector::any(), vec![0; 20_000], 0));
    (0..3).for_each(|_| assert!(world.next(0).result.is_ok()));
    world.finish("fences");
}

#[test]
fn closing_a_context_behind_a_fence_leaves_the_others_their_connection_and_their_order() {
    let builder = Endpoint::builder().close_timeout(Duration::from_millis(1));
    let mut world = World::of(1, 2, &builder);
    let (counter, peer) = (region(&world.endpoints[1], 8), world.peer(0, 1));
    let (endpoint, closing) = (&world.endpoints[0], world.endpoints[0].share());
    let add =
        |on: &Context, n: u64| on.atomic(peer, counter.key(), 0, Atomic::new(AtomicOp::Add, n), n);
    endpoint.send(peer, 0, vec![0; 20_000], 0).unwrap();
    closing.flush(peer, 0).unwrap();
    add(&closing, 1).and(add(endpoint, 2)).unwrap();
    world.idle();
    closing.close();
    for kind in [Kind::Flush, Kind::Atomic] {
        let done = closing.poll().unwrap();
        assert!(done.kind == kind && matches!(done.result, Err(Error::Cancelled)), "{done:?}");
    }
    world.idle();
    assert_eq!(word(&counter, 0), 0);
    world.endpoints[1].receive(Selector::any(), vec![0; 20_000], 0).unwrap();
    (0..2).for_each(|_| assert!(world.next(0).result.is_ok()));
    assert_eq!(word(&counter, 0), 2);
}

#[test]
fn after_an_outage_no_write_lands_again_behind_a_later_one() {
    let mut applied_in_doubt = 0;
    for seed in 0..60 {
        let (mut world, plan) = (World::new(seed), format!("link-down=0/{}ms", 50 + seed));
        for _ in 0..2 {
            let mut nic = nic(true, &plan);
            nic.net.iter_mut().for_each(|net| net.max_silence = Duration::from_millis(50));
            world.add(nic, Endpoint::builder().peer_timeout(Duration::from_millis(8))).unwrap();
        }
        let (mut region, peer) = (region(&world.endpoints[1], 16), world.peer(0, 1));
        world.endpoints[0].read(peer, region.key(), 0, vec![0], 0).unwrap();
        world.next(0).result.unwrap();
        for offset in [0, 8] {
            world.endpoints[0].write(peer, region.key(), offset, vec![1], 0).unwrap();
        }
        // The owner sees the flag and takes the data, and its acknowledgements are lost.
        world.until(|| (word(&region, 8) == 1).then_some(()));
        world.inspectors[0].strike(Fault::LinkDown);
        region.write(0, &[0]);
        let turn = |_| {
            world.simulation.pass(Duration::from_micros(200));
            world.run(&[0, 1], 20, |world| world.completions[0].len() == 2)
        };
        assert!((0..PATIENCE).any(turn) && word(&region, 0) == 0, "seed {seed}");
        applied_in_doubt += u64::from(matches!(world.next(0).result, Err(Error::InDoubt(_))));
    }
    assert!(applied_in_doubt > 0, "no outage cut the acknowledgements off");
}
