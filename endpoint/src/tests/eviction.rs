//! More peers than connections, and more than there is credit for.

use std::time::Duration;

use super::{PATIENCE, World, buffer, bytes};
use crate::{Endpoint, Error, Header, Kind, Offload, Rights, Selector};

const SECOND: Duration = Duration::from_secs(1);

#[test]
fn an_all_to_all_of_every_kind_ends_on_one_or_two_connections() {
    const COUNT: usize = 6;
    const SIZES: [usize; 4] = [8, 20_000, 3000, 100_000];
    for seed in 0..12 {
        let (limit, offload) =
            (1 + seed % 2, [Offload::Auto, Offload::Always, Offload::Off][seed % 3]);
        let mut world =
            World::of(seed as u64, COUNT, &Endpoint::builder().connections(limit).offload(offload));
        let regions = Vec::from_iter((0..COUNT).map(|who| {
            world.endpoints[who].expose(bytes(who as u64, 9000), Rights::ReadWrite).unwrap()
        }));
        let id = |from: usize, to: usize, number: usize| ((from * COUNT + to) * 8 + number) as u64;
        for (who, other) in (0..COUNT * COUNT).map(|pair| (pair / COUNT, pair % COUNT)) {
            let (endpoint, peer) = (&world.endpoints[who], world.peer(who, other));
            endpoint.take_notices(u64::MAX / 2);
            for (number, len) in SIZES.into_iter().enumerate() {
                let (room, registered) = (vec![0; len], (seed + number) % 4 < 2);
                endpoint
                    .receive(
                        Selector::tag(1).from(peer),
                        buffer(endpoint, room, registered),
                        id(other, who, number),
                    )
                    .unwrap();
                let header =
                    if number == 2 { Header::tag(1).confirmed() } else { Header::tag(1).data(9) };
                endpoint
                    .send(
                        peer,
                        header,
                        buffer(endpoint, bytes(id(who, other, number), len), registered),
                        0,
                    )
                    .unwrap();
            }
            endpoint.read(peer, regions[other].key(), 0, vec![0; 9000], other as u64).unwrap();
            endpoint.write_with_notice(peer, regions[other].key(), 0, vec![], 0, 0).unwrap();
        }
        world.run_until(|world| {
            assert!(world.endpoints.iter().all(|it| it.stats().connections <= limit as u64));
            world.completions.iter().all(|done| done.len() == COUNT * (2 * SIZES.len() + 3))
        });
        for done in world.completions.iter().flatten() {
            let got = done.bytes().unwrap_or_else(|error| panic!("seed {seed}: {error}"));
            let is_checked = matches!(done.kind, Kind::Receive | Kind::Read);
            assert!(!is_checked || got == bytes(done.token, got.len()), "seed {seed}");
        }
        assert!(world.endpoints.iter().any(|it| it.stats().evictions > 0));
        drop(regions);
        world.finish(&format!("seed {seed}"));
    }
}

#[test]
fn listed_receives_waiting_messages_and_offers_outlast_their_connection() {
    let mut world = World::of(1, 4, &Endpoint::builder().connections(1).offload(Offload::Always));
    let (first, server) = (world.peer(0, 1), world.peer(1, 0));
    world.endpoints[0].receive(Selector::tag(1).from(first), vec![0; 8], 1).unwrap();
    world.endpoints[1].inject(server, 2, b"waiting").unwrap();
    for tag in [3, 4] {
        world.endpoints[1]
            .send(server, tag, buffer(&world.endpoints[1], bytes(tag, 50_000), true), tag)
            .unwrap();
    }
    world.pass(&[0, 1], SECOND);
    // Had the first peer's number been given to one of these, its message would take the receive.
    for other in [2, 3] {
        world.deliver((other, world.peer(other, 0)), 0, 8);
        world.endpoints[other].inject(world.peer(other, 0), 1, b"another").unwrap();
        world.pass(&[0, 1, 2, 3], SECOND);
    }
    assert!(world.endpoints[1].stats().connections == 0 && world.completions[0].is_empty());

    assert!(world.endpoints[1].cancel_send(4));
    assert!(matches!(world.next(1).result, Err(Error::Cancelled)));
    world.endpoints[1].inject(server, 1, b"first").unwrap();
    assert_eq!(world.next(0).bytes().unwrap(), b"first");
    world.deliver((2, world.peer(2, 0)), 0, 8);
    for expected in [b"waiting".to_vec(), bytes(3, 50_000)] {
        world.endpoints[0].receive(Selector::any().from(first), vec![0; 50_000], 0).unwrap();
        assert!(world.next(0).bytes().unwrap() == expected);
    }
    world.finish("outlasted");
}

#[test]
fn a_transfer_that_starts_during_an_eviction_waits_for_the_next_connection() {
    let mut world = World::of(1, 3, &Endpoint::builder().connections(1));
    let region = world.endpoints[1].expose(bytes(1, 100), Rights::Read).unwrap();
    world.deliver((0, world.peer(0, 1)), 1, 8);
    world.deliver((2, world.peer(2, 0)), 0, 8);
    world.pass(&[0], SECOND);
    let objects = world.inspectors[0].audit().objects;
    world.endpoints[0].read(world.peer(0, 1), region.key(), 0, vec![0; 100], 0).unwrap();
    world.pass(&[0], SECOND);
    assert_eq!(world.inspectors[0].audit().objects, objects, "it has made a requester");
    assert!(world.next(0).bytes().unwrap() == bytes(1, 100));
}

#[test]
fn a_busy_connection_is_not_evicted_while_there_is_an_idle_one() {
    let mut world = World::of(1, 12, &Endpoint::builder().connections(3));
    for visitor in 2..12 {
        world.deliver((1, world.peer(1, 0)), 0, 8);
        world.deliver((visitor, world.peer(visitor, 0)), 0, 8);
        world.settle();
    }
    // Eight visitors go. So does the busy one, once: the first look finds all of them new.
    assert_eq!(
        (world.endpoints[0].stats().evictions, world.endpoints[1].stats().connections),
        (8 + 1, 1)
    );
    world.finish("busy");
}

#[test]
fn stopped_peers_block_nobody_up_to_the_hard_cap_and_lose_nothing() {
    const HARD_CAP: usize = 2 + 32;
    let builder = Endpoint::builder().connections(2).connect_timeout(5 * SECOND);
    let mut world = World::of(1, HARD_CAP + 3, &builder);
    // Each stops after its message, and so never agrees to anything.
    for client in 1..=HARD_CAP {
        world.deliver((client, world.peer(client, 0)), 0, 8);
    }
    world.endpoints[0].send(world.peer(0, 1), 1, vec![1], 0).unwrap();
    world.endpoints[0].send(world.peer(0, HARD_CAP + 1), 1, vec![2], 0).unwrap();
    world.pass(&[0, HARD_CAP + 1], 20 * SECOND);
    let refusal = world.endpoints[0].inject(world.peer(0, HARD_CAP + 2), 1, &[]);
    assert!(
        world.completions[0].is_empty()
            && matches!(refusal, Err(Error::TooManyConnections(HARD_CAP)))
    );

    world.pass(&Vec::from_iter(0..HARD_CAP + 2), SECOND);
    assert_eq!(world.completions[0].iter().filter(|it| it.result.is_ok()).count(), 2);
    world.deliver((0, world.peer(0, HARD_CAP + 2)), HARD_CAP + 2, 8);
    world.finish("stopped");
}

#[test]
fn at_the_hard_cap_the_places_that_stopped_peers_leave_go_round() {
    const STOPPED: usize = 32;
    let mut world = World::of(1, STOPPED + 6, &Endpoint::builder().connections(2));
    let live = Vec::from_iter(STOPPED + 1..STOPPED + 6);
    for client in 1..STOPPED + 3 {
        world.deliver((client, world.peer(client, 0)), 0, 8);
    }
    for &other in &live {
        world.endpoints[0].send(world.peer(0, other), 1, vec![], 0).unwrap();
        world.endpoints[other].send(world.peer(other, 0), 1, vec![], 0).unwrap();
    }
    world.pass(&[&[0], &live[..]].concat(), 5 * SECOND);
    let sent = world.completions.iter().flatten().filter(|it| it.result.is_ok());
    assert_eq!(sent.count(), 2 * live.len());
}

#[test]
fn with_nothing_unreceived_a_send_completes_whatever_went_before() {
    const PEERS: usize = 40;
    // Each context has 256 KiB, which is less than one full message for each peer.
    let mut world = World::of(1, PEERS, &Endpoint::builder());
    let builder = Endpoint::builder().unexpected_budget(1 << 20).named_contexts(4);
    world.add(Default::default(), builder).unwrap();
    let flood = |world: &mut World, from: usize, count: usize| {
        let peer = world.peer(from, PEERS);
        (0..count).for_each(|_| world.endpoints[from].send(peer, 1, vec![1; 4096], 0).unwrap());
        world.run(&[from, PEERS], 300, |_| false);
        (0..count).for_each(|_| {
            _ = world.endpoints[PEERS].receive(Selector::any(), vec![0; 4096], 0).unwrap()
        });
        let has_ended =
            |world: &World| [from, PEERS].iter().all(|&who| world.completions[who].len() == count);
        assert!(world.run(&[from, PEERS], PATIENCE, has_ended));
        world.completions.iter_mut().for_each(Vec::clear);
    };
    // The others do not run meanwhile, so none of their credit can be recalled.
    (0..PEERS).for_each(|from| flood(&mut world, from, if from % 8 == 0 { 100 } else { 4 }));
    assert!(world.endpoints[0].stats().sent_announced > 0, "the budget was never full");
    for (from, len) in (0..PEERS).flat_map(|from| [(from, 8), (from, 8192)]) {
        world.endpoints[from].send(world.peer(from, PEERS), 1, vec![0; len], 0).unwrap();
        let is_sent = world.run(&[from, PEERS], 5000, |world| !world.completions[from].is_empty());
        assert!(is_sent, "{len} bytes from peer {from} wait for their receive");
        world.endpoints[PEERS].receive(Selector::any(), vec![0; len], 0).unwrap();
        assert!(world.run(&[PEERS], 5000, |world| !world.completions[PEERS].is_empty()));
        world.completions.iter_mut().for_each(Vec::clear);
    }
    assert!(world.endpoints[PEERS].stats().held_bytes_peak <= 1 << 18);
    world.finish("credit");
}

#[test]
fn credit_comes_back_from_idle_peers_so_that_one_sender_can_fill_most_of_the_budget() {
    const PEERS: usize = 20;
    let mut world = World::of(1, PEERS + 1, &Endpoint::builder().unexpected_budget(1 << 20));
    for from in 1..=PEERS {
        world.deliver((from, world.peer(from, 0)), 0, 8);
    }
    world.pass(&Vec::from_iter(0..=PEERS), SECOND);
    (0..200).for_each(|_| world.endpoints[1].send(world.peer(1, 0), 1, vec![0; 4096], 0).unwrap());
    world.pass(&[0, 1], SECOND);
    assert!(world.endpoints[0].stats().held_bytes > 700 << 10, "{:?}", world.endpoints[0].stats());
}
