//! Peers that arrive, leave, fail, and are disconnected, reconnected and removed.

use std::time::Duration;

use super::{World, buffer, bytes};
use crate::{Completion, Endpoint, Error, Kind, Peer, PeerFailure, Selector};

const SECOND: Duration = Duration::from_secs(1);
const EVENT: u64 = 1000;

fn cause<T>(result: &Result<T, Error>) -> Option<PeerFailure> {
    if let Err(Error::Peer { cause, .. }) = *result { Some(cause) } else { None }
}

/// Who has arrived, or has left and why.
fn events(world: &mut World, who: usize) -> Vec<(Peer, Option<PeerFailure>)> {
    let event = |it: Completion| match (it.kind, it.result) {
        (Kind::Arrival, Ok(envelope)) => (envelope.peer, None),
        (Kind::Departure, Err(Error::Peer { peer, cause, .. })) => (peer, Some(cause)),
        other => panic!("{other:?}"),
    };
    world.completions[who].extract_if(.., |it| it.token == EVENT).map(event).collect()
}

fn holdings(endpoint: &Endpoint) -> [u64; 4] {
    let stats = endpoint.stats();
    [stats.peers, stats.associations, stats.connections, stats.waiting_messages]
}

#[test]
fn an_idle_peer_that_dies_is_noticed_and_is_forgotten_once_its_messages_are_read() {
    let mut world = World::of(1, 2, &Endpoint::builder());
    world.endpoints[0].watch_peers(EVENT);
    let server = world.peer(1, 0);
    world.endpoints[1].inject(server, 1, b"whole").unwrap();
    world.endpoints[1].send(server, 2, bytes(0, 100_000), 0).unwrap();
    world.pass(&[0, 1], SECOND);
    let [(client, None)] = events(&mut world, 0)[..] else { panic!("no arrival") };

    world.kill(1);
    world.pass(&[0], 15 * SECOND);
    assert_eq!(events(&mut world, 0), [(client, Some(PeerFailure::Lost))]);
    world.pass(&[0], 5 * SECOND);
    assert_eq!(holdings(&world.endpoints[0]), [1, 0, 0, 2]);

    // Its completion keeps it known, however long that lies unread, and for a moment afterwards.
    world.endpoints[0].receive(Selector::tag(1).from(client), vec![0; 8], 0).unwrap();
    world.pass(&[0], 5 * SECOND);
    assert_eq!(world.completions[0].remove(0).bytes().unwrap(), b"whole");
    world.pass(&[0], SECOND * 9 / 10);
    assert_eq!(world.endpoints[0].address_of(client).unwrap(), world.endpoints[1].address());
    world.pass(&[0], 2 * SECOND);
    assert_eq!(holdings(&world.endpoints[0]), [0; 4]);
    assert!(matches!(world.endpoints[0].inject(client, 0, &[]), Err(Error::UnknownPeer)));
}

#[test]
fn a_whole_message_is_not_received_in_the_place_of_one_that_was_lost() {
    let mut world = World::of(1, 2, &Endpoint::builder());
    let server = world.peer(1, 0);
    world.endpoints[1].send(server, 1, bytes(0, 100_000), 0).unwrap();
    world.endpoints[1].inject(server, 1, b"behind").unwrap();
    world.pass(&[0, 1], SECOND);
    world.kill(1);
    world.pass(&[0], 20 * SECOND);
    let [lost, behind] = [(); 2].map(|()| {
        world.endpoints[0].receive(Selector::tag(1), vec![0; 100_000], 0).unwrap();
        world.endpoints[0].poll().unwrap()
    });
    assert_eq!(cause(&lost.result), Some(PeerFailure::Lost));
    assert_eq!(behind.bytes().unwrap(), b"behind");
}

#[test]
fn an_evicted_peer_is_missed_within_one_and_a_half_connect_timeouts_unless_it_answers() {
    let builder = Endpoint::builder().connections(1).connect_timeout(10 * SECOND);
    let mut world = World::of(1, 5, &builder);
    world.endpoints[0].watch_peers(EVENT);
    let peers = [1, 2, 3, 4].map(|client| {
        (world.deliver((client, world.peer(client, 0)), 0, 8), world.pass(&[0, 1, 2, 3, 4], SECOND))
            .0
    });
    assert_eq!((events(&mut world, 0).len(), holdings(&world.endpoints[0])), (4, [4, 4, 1, 0]));
    world.kill(1);
    world.endpoints[2].begin_close();
    world.until(|| world.endpoints[2].advance_close().then_some(()));
    world.pass(&[0, 3, 4], SECOND);
    assert_eq!(events(&mut world, 0), [(peers[1], Some(PeerFailure::Closed))]);
    world.pass(&[0, 3, 4], 15 * SECOND);
    assert_eq!(events(&mut world, 0), [(peers[0], Some(PeerFailure::NoAnswer))]);
    world.pass(&[0, 3, 4], 60 * SECOND);
    assert_eq!((events(&mut world, 0), holdings(&world.endpoints[0])), (vec![], [2, 2, 1, 0]));
}

#[test]
fn a_handshake_that_timed_out_bans_nobody_once_the_program_has_asked() {
    for (removes, first) in [(false, 0), (false, 1), (true, 0), (true, 1)] {
        let mut world = World::of(1, 2, &Endpoint::builder().connect_timeout(2 * SECOND));
        let peer = world.peer(0, 1);
        world.endpoints[0].send(peer, 1, vec![1], 0).unwrap();
        world.pass(&[0], 4 * SECOND);
        assert_eq!(cause(&world.completions[0].remove(0).result), Some(PeerFailure::NoAnswer));
        world.pass(&[0, 1], 4 * SECOND);
        assert_eq!(cause(&world.endpoints[0].inject(peer, 1, &[])), Some(PeerFailure::NoAnswer));

        if removes { world.endpoints[0].remove(peer) } else { world.endpoints[0].reconnect(peer) }
            .unwrap();
        for from in [first, 1 - first] {
            world.deliver((from, world.peer(from, 1 - from)), 1 - from, 20_000);
        }
        assert_eq!(world.endpoints[1].probe(Selector::any()).unwrap(), None);
        world.finish("after a stall");
    }
}

#[test]
fn a_disconnect_delivers_what_was_accepted_and_keeps_the_peer_out_until_reconnect() {
    let mut world = World::of(1, 2, &Endpoint::builder().connect_timeout(5 * SECOND));
    let peers = [world.peer(0, 1), world.peer(1, 0)];
    world.endpoints[0].receive(Selector::any().from(peers[0]), vec![], 0).unwrap();
    world.endpoints[0].send(peers[0], 1, bytes(1, 50_000), 1).unwrap();
    world.endpoints[0].disconnect(peers[0]).unwrap();
    assert_eq!(cause(&world.next(0).result), Some(PeerFailure::Disconnected));
    assert_eq!(
        cause(&world.endpoints[0].inject(peers[0], 1, &[])),
        Some(PeerFailure::Disconnected)
    );

    world.pass(&[0, 1], 3 * SECOND);
    world.endpoints[1].receive(Selector::any(), vec![0; 50_000], 0).unwrap();
    assert!(world.next(1).bytes().unwrap() == bytes(1, 50_000) && world.next(0).result.is_ok());
    world.pass(&[0, 1], SECOND);
    assert!(world.endpoints.iter().all(|endpoint| holdings(endpoint) == [1, 0, 0, 0]));
    assert_eq!(
        cause(&world.endpoints[1].inject(peers[1], 1, &[])),
        Some(PeerFailure::Disconnected)
    );

    world.endpoints[1].reconnect(peers[1]).unwrap();
    world.endpoints[1].send(peers[1], 1, vec![], 0).unwrap();
    world.pass(&[0, 1], 7 * SECOND);
    assert_eq!(cause(&world.completions[1].remove(0).result), Some(PeerFailure::Refused));
    (0..2).for_each(|who| world.endpoints[who].reconnect(peers[who]).unwrap());
    world.deliver((1, peers[1]), 0, 8);
    world.finish("disconnected");
}

#[test]
fn a_disconnect_gives_up_on_a_stopped_peer_and_no_old_offer_reaches_the_next_association() {
    let mut world = World::of(1, 2, &Endpoint::builder().close_timeout(SECOND));
    let peer = world.peer(0, 1);
    world.peer(1, 0);
    let old = buffer(&world.endpoints[0], bytes(1, 50_000), true);
    world.endpoints[0].send(peer, 77, old, 0).unwrap();
    world.pass(&[0, 1], SECOND);
    world.endpoints[0].disconnect(peer).unwrap();
    world.pass(&[0], 2 * SECOND);
    assert_eq!(cause(&world.completions[0].remove(0).result), Some(PeerFailure::Disconnected));

    // The other side has lost nothing of its own, so it need not ask.
    world.endpoints[0].reconnect(peer).unwrap();
    world.pass(&[0, 1], SECOND);
    world.deliver((0, peer), 1, 50_000);
    world.deliver((1, world.peer(1, 0)), 0, 8);
    world.finish("reconnected");
}

#[test]
fn a_reconnect_straight_after_a_disconnect_loses_nothing() {
    for seed in 0..20 {
        let mut world = World::of(seed, 2, &Endpoint::builder());
        let peer = world.peer(0, 1);
        world.deliver((0, peer), 1, 8);
        for tag in 0..60 {
            world.endpoints[0].inject(peer, tag, &[]).unwrap();
            if tag % 20 == 19 {
                world.endpoints[0].disconnect(peer).unwrap();
                world.endpoints[0].reconnect(peer).unwrap();
            }
        }
        for tag in 0..60 {
            world.endpoints[1].receive(Selector::any(), vec![], 0).unwrap();
            assert_eq!(world.next(1).result.unwrap().tag, tag, "seed {seed}");
        }
        world.finish(&format!("seed {seed}"));
    }
}

#[test]
fn a_peer_that_is_inserted_again_arrives_again_and_has_no_failure_from_in_between() {
    let mut world = World::of(1, 3, &Endpoint::builder().connect_timeout(SECOND));
    world.endpoints[0].watch_peers(EVENT);
    let old = [1, 2].map(|other| world.peer(0, other));
    old.iter().for_each(|&peer| world.endpoints[0].send(peer, 1, bytes(0, 50_000), 0).unwrap());
    world.pass(&[0, 1], SECOND / 2);
    old.iter().for_each(|&peer| world.endpoints[0].remove(peer).unwrap());
    let new = world.peer(0, 1);
    world.pass(&[0, 1], SECOND);
    assert_eq!(
        events(&mut world, 0),
        [(old[0], None), (old[0], Some(PeerFailure::Removed)), (new, None)]
    );
    assert_eq!(cause(&world.completions[0].remove(0).result), Some(PeerFailure::NoAnswer));
    world.deliver((0, world.peer(0, 2)), 2, 8);
}

#[test]
fn a_removed_peer_gets_what_was_accepted_and_can_send_again() {
    let mut world = World::of(1, 2, &Endpoint::builder());
    (0..2).for_each(|who| world.endpoints[who].watch_peers(EVENT));
    let (peer, back) = (world.peer(0, 1), world.peer(1, 0));
    world.deliver((0, peer), 1, 8);
    world.endpoints[0].receive(Selector::any().from(peer), vec![], 0).unwrap();
    world.endpoints[0].send(peer, 1, bytes(1, 50_000), 1).unwrap();
    world.endpoints[0].remove(peer).unwrap();
    world.pass(&[0, 1], 30 * SECOND);
    assert_eq!(events(&mut world, 0), [(peer, None), (peer, Some(PeerFailure::Removed))]);
    assert_eq!(cause(&world.completions[0].remove(0).result), Some(PeerFailure::Removed));

    world.endpoints[1].receive(Selector::any(), vec![0; 50_000], 0).unwrap();
    world.pass(&[0, 1], 4 * SECOND);
    assert_eq!(events(&mut world, 1), [(back, None), (back, Some(PeerFailure::Removed))]);
    assert!(world.next(1).bytes().unwrap() == bytes(1, 50_000));
    assert_eq!(world.next(0).result.unwrap().peer, peer);
    world.pass(&[0, 1], 4 * SECOND);
    assert_eq!([0, 1].map(|who| holdings(&world.endpoints[who])), [[0; 4], [1, 0, 0, 0]]);
    assert_ne!(world.deliver((1, back), 0, 20_000), peer);
    world.finish("removed");
}

#[test]
fn a_peer_that_is_removed_without_a_connection_is_let_go_too() {
    let mut world = World::of(1, 3, &Endpoint::builder().connections(1));
    for other in [1, 2] {
        world.deliver((0, world.peer(0, other)), other, 8);
        world.pass(&[0, 1, 2], SECOND);
    }
    world.endpoints[0].remove(world.peer(0, 1)).unwrap();
    world.endpoints[0].watch_peers(EVENT);
    world.pass(&[0, 1, 2], SECOND * 3 / 2);
    let present = world.peer(0, 2);
    assert_eq!(events(&mut world, 0), [(present, None)]);
    assert_eq!(world.endpoints[1].stats().associations, 0);
    world.pass(&[0, 1, 2], 3 * SECOND);
    assert_eq!(holdings(&world.endpoints[0])[..2], [1, 1]);
    assert_eq!(holdings(&world.endpoints[1]), [0; 4]);
    world.finish("let go");
}

#[test]
fn every_call_refuses_a_stale_peer_whose_index_is_another_s() {
    let world = World::of(1, 3, &Endpoint::builder());
    let (endpoint, stale) = (&world.endpoints[0], world.peer(0, 1));
    endpoint.remove(stale).unwrap();
    let (next, present) = (world.peer(0, 2), Peer::from_index(stale.index()).unwrap());
    assert!(next.index() == stale.index() && next != stale && next == present);
    world.endpoints[2].inject(world.peer(2, 0), 1, b"mine").unwrap();
    world.until(|| endpoint.probe(Selector::any().from(present)).unwrap());

    let from_stale = Selector::any().from(stale);
    let refusals = [
        endpoint.inject(stale, 1, &[]).err(),
        endpoint.send(stale, 1, vec![], 0).err().map(Error::from),
        endpoint.read(stale, 0.into(), 0, vec![], 0).err().map(Error::from),
        endpoint.receive(from_stale, vec![0; 8], 0).err().map(Error::from),
        endpoint.probe(from_stale).err(),
        endpoint.probe(from_stale.passive()).err(),
        endpoint.claim(from_stale).err(),
        endpoint.address_of(stale).err(),
        endpoint.disconnect(stale).err(),
        endpoint.reconnect(stale).err(),
        endpoint.remove(stale).err(),
    ];
    assert!(refusals.iter().all(|it| matches!(it, Some(Error::UnknownPeer))), "{refusals:?}");
    endpoint.receive(Selector::any().from(present), vec![0; 8], 0).unwrap();
    assert_eq!(endpoint.poll().unwrap().result.unwrap().peer, next);
    world.finish("stale");
}

#[test]
fn an_arrival_comes_before_the_first_message_and_a_late_watcher_hears_who_is_there() {
    for seed in 0..40 {
        let mut world = World::of(seed, 2, &Endpoint::builder());
        world.endpoints[0].watch_peers(EVENT);
        world.endpoints[0].receive(Selector::any(), vec![], 0).unwrap();
        world.endpoints[1].inject(world.peer(1, 0), 1, &[]).unwrap();
        // Whichever side is ready first, its message may outrun its last Hello.
        (seed % 2 == 0).then(|| world.endpoints[0].reconnect(world.peer(0, 1)).unwrap());
        assert_eq!(
            [(); 2].map(|()| world.next(0).kind),
            [Kind::Arrival, Kind::Receive],
            "seed {seed}"
        );
        let late = world.endpoints[0].share();
        late.watch_peers(5);
        let heard = late.poll().map(|it| (it.token, it.result.unwrap().peer));
        assert!(heard == Some((5, world.peer(0, 1))) && late.poll().is_none());
    }
}

#[test]
fn a_failed_inject_keeps_its_peer_known_until_it_is_read() {
    let mut world = World::of(1, 2, &Endpoint::builder().connect_timeout(SECOND));
    let peer = world.peer(0, 1);
    world.kill(1);
    world.endpoints[0].inject(peer, 0, b"lost").unwrap();
    world.endpoints[0].remove(peer).unwrap();
    world.pass(&[0], 10 * SECOND);
    let Err(Error::Peer { peer, .. }) = world.completions[0].remove(0).result else { panic!() };
    assert_eq!(world.endpoints[0].address_of(peer).unwrap(), world.endpoints[1].address());
}
