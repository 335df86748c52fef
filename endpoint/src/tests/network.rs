//! Endpoints whose emulated NICs are on a network.

use std::time::Duration;

use tagwire_emulator::{Config, Fault, Net};
use tagwire_hal::Device;

use super::{World, buffer, bytes, config};
use crate::{Endpoint, Error, Peer, PeerFailure, Selector};

fn host(number: u8, plan: &str, change: impl FnOnce(&mut Net)) -> Config {
    config(|nic| {
        change(nic.net.insert(Net::on(format!("10.0.0.{number}"))));
        nic.faults = plan.parse().unwrap();
    })
}

fn world_of(nics: impl IntoIterator<Item = Config>) -> World {
    let mut world = World::new(1);
    nics.into_iter().for_each(|nic| world.add(nic, Endpoint::builder()).unwrap());
    world
}

fn transfer(world: &mut World, from: usize, to: usize, len: usize) {
    let (sender, receiver) = (&world.endpoints[from], &world.endpoints[to]);
    receiver.receive(Selector::tag(7), buffer(receiver, vec![0; len], true), 0).unwrap();
    sender.send(world.peer(from, to), 7, buffer(sender, bytes(1, len), true), 0).unwrap();
    assert!(world.next(to).bytes().unwrap() == bytes(1, len));
    world.next(from).result.unwrap();
}

/// Sends from endpoint 0 to a peer that never answers, and gives the time until that fails.
fn time_to_fail(world: &mut World, peer: Peer) -> Duration {
    let now = |world: &World| world.endpoints[0].host().nic.device().now();
    let began = now(world);
    world.endpoints[0].send(peer, 7, vec![0; 4000], 0).unwrap();
    while world.completions[0].is_empty() && now(world) - began < Duration::from_secs(60) {
        world.poll(0);
        world.simulation.pass(Duration::from_millis(1));
    }
    let result = world.completions[0].pop().map(|done| done.result);
    assert!(
        matches!(result, Some(Err(Error::Peer { cause: PeerFailure::Lost, .. }))),
        "{result:?}"
    );
    now(world) - began
}

#[test]
fn only_nics_of_one_address_share_memory_and_only_if_both_will() {
    for (other, shares, expected) in
        [(1, [true; 2], true), (2, [true; 2], false), (1, [true, false], false)]
    {
        let nics = [(1, shares[0]), (other, shares[1])];
        let mut world =
            world_of(nics.map(|(ip, shares)| host(ip, "", |net| net.shares_memory = shares)));
        for len in [0, 8, 1024, 1025, 8192, 300_000] {
            transfer(&mut world, 0, 1, len);
            transfer(&mut world, 1, 0, len);
        }
        for stats in world.endpoints.iter().map(Endpoint::stats) {
            assert_eq!(
                (stats.packets_shared_memory > 0, stats.packets_udp == 0),
                (expected, expected)
            );
        }
        world.finish("");
    }
}

#[test]
fn many_senders_overflow_one_socket_and_back_off() {
    const SENDERS: usize = 16;
    const LEN: usize = 512 << 10;
    let mut world = world_of((0..=SENDERS).map(|ip| host(ip as u8 + 1, "", |_| ())));
    (1..=SENDERS).for_each(|from| transfer(&mut world, from, 0, 8));
    let receiver = &world.endpoints[0];
    for from in 1..=SENDERS {
        let (sender, tag) = (&world.endpoints[from], from as u64);
        receiver.receive(Selector::tag(tag), buffer(receiver, vec![0; LEN], true), tag).unwrap();
        sender.send(world.peer(from, 0), tag, buffer(sender, bytes(tag, LEN), true), 0).unwrap();
    }
    for _ in 0..SENDERS {
        let done = world.next(0);
        assert!(done.bytes().unwrap() == bytes(done.token, LEN));
    }
    let (again, needed) = (world.endpoints[0].stats().packets_retransmitted, SENDERS * LEN / 1024);
    assert!((1..needed as u64).contains(&again), "{again} packets again, for {needed}");
    world.settle();
    world.finish("");
}

#[test]
fn a_dead_peer_fails_at_once_and_soon_if_another_nic_has_its_port() {
    for (has_successor, limit) in [(false, 0.05), (true, 3.0)] {
        let mut world = world_of([1, 2].map(|ip| host(ip, "", |_| ())));
        transfer(&mut world, 0, 1, 8);
        let peer = world.peer(0, 1);
        // It says nothing more as it goes.
        world.inspectors.remove(1).strike(Fault::Vanish);
        world.endpoints.truncate(1);
        let successor =
            has_successor.then(|| world.simulation.nics().add_nic(host(2, "", |_| ())).unwrap());
        let waited = time_to_fail(&mut world, peer);
        assert!(waited.as_secs_f64() < limit, "{waited:?}");
        assert!(successor.is_none_or(|nic| nic.traffic().udp > 0));
    }
}

#[test]
fn a_silent_peer_is_slow_until_its_time_is_up() {
    let patient = |net: &mut Net| net.max_silence = Duration::from_secs(20);
    // A port that is down takes nothing and says nothing, like a process that is stopped.
    let mut world = world_of([host(1, "", patient)]);
    let builder = Endpoint::builder().peer_timeout(Duration::from_secs(3600));
    world.add(host(2, "link-down=0/100s", patient), builder).unwrap();
    transfer(&mut world, 0, 1, 8);
    let peer = world.peer(0, 1);
    world.inspectors[1].strike(Fault::LinkDown);
    let waited = time_to_fail(&mut world, peer);
    assert!((19.0..25.0).contains(&waited.as_secs_f64()), "{waited:?}");
}

#[test]
fn the_numbers_of_queue_pairs_differ_from_one_nic_to_the_next() {
    let world = world_of([1, 2].map(|ip| host(ip, "", |_| ())));
    let [first, second] = [0, 1].map(|who| world.endpoints[who].address().qpn());
    assert!(first.abs_diff(second) > 1000, "{first:#x} and {second:#x}");
}
