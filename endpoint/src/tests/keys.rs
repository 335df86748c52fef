//! The keys of offers. [`World::poll`] checks in every test that none outlives its send.

use std::collections::HashSet;
use std::time::Duration;

use tagwire_emulator::{Config, OpenWindow};

use super::{World, buffer, bytes, config};
use crate::{Endpoint, Error, Header, Offload, Selector};

const SENDER: usize = 0;
const RECEIVER: usize = 1;
/// Long enough for an unregistered buffer to be mapped.
const LEN: usize = 300_000;

fn connected(mut world: World) -> World {
    for to in 1..world.endpoints.len() {
        world.deliver((SENDER, world.peer(SENDER, to)), to, 8);
    }
    world.settle();
    world
}

/// Sends to a receiver that has no receive yet, and gives the one window that is open then.
fn offer(world: &mut World, header: Header, len: usize, registered: bool) -> OpenWindow {
    let mut message = buffer(&world.endpoints[SENDER], bytes(1, 2 * len), registered);
    message.resize(len);
    let start = message.as_ptr().addr();
    world.endpoints[SENDER].send(world.peer(SENDER, RECEIVER), header, message, 1).unwrap();
    world.run_until(|world| world.endpoints[RECEIVER].stats().waiting_messages == 1);
    let [window] = world.inspectors[SENDER].open_windows()[..] else { panic!("not one window") };
    assert_eq!((window.bytes, window.len), (Some(start), len as u64));
    window
}

fn receive(world: &World, who: usize, capacity: usize, registered: bool) {
    let room = buffer(&world.endpoints[who], vec![0; capacity], registered);
    world.endpoints[who].receive(Selector::any(), room, 2).unwrap();
}

#[test]
fn a_key_covers_its_message_alone_and_is_revoked_before_the_send_ends_in_any_way() {
    type Ending = (fn(&mut World), fn(&Result<crate::Envelope, Error>) -> bool);
    let is_peers = |result: &Result<_, _>| matches!(result, Err(Error::Peer { .. }));
    let endings: [Ending; _] = [
        (|world| receive(world, RECEIVER, LEN, true), Result::is_ok),
        // A short, unregistered buffer has the payload pulled.
        (|world| receive(world, RECEIVER, 100, false), Result::is_ok),
        (
            |world| assert!(world.endpoints[SENDER].cancel_send(1)),
            |result| matches!(result, Err(Error::Cancelled)),
        ),
        (|world| world.endpoints[RECEIVER].begin_close(), is_peers),
        (|world| world.kill(RECEIVER), is_peers),
    ];
    for (end, is_expected) in endings {
        for (header, registered) in [(Header::tag(1), true), (Header::tag(1).confirmed(), false)] {
            let mut world = connected(World::pair(Offload::Auto));
            offer(&mut world, header, LEN, registered);
            end(&mut world);
            // Each poll is one chance to see the completion come too early.
            while !world.run(&[SENDER, RECEIVER], 300, |it| !it.completions[SENDER].is_empty()) {
                world.simulation.pass(Duration::from_millis(200));
            }
            let sent = world.next(SENDER);
            assert!(is_expected(&sent.result), "{sent:?}");
            assert_eq!(world.inspectors[SENDER].open_windows(), []);
            assert_eq!(world.endpoints[SENDER].stats().lent_keys, 0);
        }
    }
}

#[test]
fn a_key_whose_value_comes_round_again_has_other_addresses() {
    let mut world = connected(World::pair(Offload::Auto));
    let (mut values, mut ranges) = (HashSet::new(), HashSet::new());
    for _ in 0..300 {
        let window = offer(&mut world, Header::tag(1), 9000, true);
        values.insert(window.key);
        assert!(ranges.insert(window.address >> 32), "{window:?} has been given out before");
        receive(&world, RECEIVER, 9000, true);
        assert!(world.next(RECEIVER).result.is_ok() && world.next(SENDER).result.is_ok());
    }
    assert_eq!(values.len(), 256);
    world.finish("300 uses of one key");
}

#[test]
fn a_long_message_takes_no_firmware_command_from_any_buffer() {
    for (offload, registered) in
        [Offload::Always, Offload::Off].into_iter().flat_map(|it| [(it, true), (it, false)])
    {
        let mut world = connected(World::pair(offload));
        let commands =
            |world: &World| [0, 1].map(|it| world.endpoints[it].stats().firmware_commands);
        let before = commands(&world);
        for id in 0..3 {
            receive(&world, RECEIVER, LEN, registered);
            let message = buffer(&world.endpoints[SENDER], bytes(id, LEN), registered);
            world.endpoints[SENDER].send(world.peer(SENDER, RECEIVER), id, message, id).unwrap();
            assert!(world.next(RECEIVER).bytes().unwrap() == bytes(id, LEN));
            world.next(SENDER).result.unwrap();
        }
        assert!(before[SENDER] > 0 && commands(&world) == before);
        assert_eq!(world.endpoints[SENDER].stats().sent_rendezvous, 3);
        world.finish("no commands");
    }
}

/// Sends `count` messages that are not received, and says how many of them got a key.
fn keys_given(world: &mut World, to: usize, count: u64) -> u64 {
    let before = world.endpoints[SENDER].stats().sent_rendezvous;
    for id in 0..count {
        let message = buffer(&world.endpoints[SENDER], bytes(id, 9000), true);
        world.endpoints[SENDER].send(world.peer(SENDER, to), id, message, id).unwrap();
        world.run(&[SENDER, to], 30, |_| false);
    }
    world.endpoints[SENDER].stats().sent_rendezvous - before
}

#[test]
fn a_peer_has_a_share_of_the_keys_and_past_it_messages_are_announced() {
    let mut world = connected(World::of(1, 9, &Endpoint::builder()));
    let given = Vec::from_iter((1..9).map(|to| keys_given(&mut world, to, 140)));
    assert_eq!(given, [128, 128, 128, 128, 128, 128, 4, 4]);
    assert_eq!(world.endpoints[SENDER].stats().sent_announced, 8 * 140 - 776);
    for (to, id) in (1..9).flat_map(|to| (0..140).map(move |id| (to, id))) {
        receive(&world, to, 9000, true);
        assert!(world.run(&[SENDER, to], 10_000, |world| !world.completions[to].is_empty()));
        assert!(world.completions[to].remove(0).bytes().unwrap() == bytes(id, 9000));
    }
    world.run_until(|world| world.completions[SENDER].len() == 8 * 140);
    assert_eq!(world.endpoints[SENDER].stats().lent_keys, 0);
    // The peer's death has more revoked at once than the queue for that holds.
    assert_eq!(keys_given(&mut world, 8, 100), 100);
    world.kill(8);
    world.pass(&[SENDER], Duration::from_secs(12));
    assert_eq!(world.completions[SENDER].iter().filter(|it| it.result.is_err()).count(), 100);
    assert_eq!(world.inspectors[SENDER].open_windows(), []);
}

#[test]
fn no_send_waits_for_firmware_to_make_a_key() {
    let mut world = World::new(1);
    let slow = config(|nic| nic.faults = "slow-command=100%/50ms".parse().unwrap());
    [slow, Config::default()]
        .into_iter()
        .for_each(|it| world.add(it, Endpoint::builder()).unwrap());
    let mut world = connected(world);
    world.pass(&[SENDER], Duration::from_secs(1));
    let (sender, peer) = (&world.endpoints[SENDER], world.peer(SENDER, RECEIVER));
    (0..20)
        .for_each(|id| sender.send(peer, id, buffer(sender, bytes(id, 9000), true), id).unwrap());
    assert_eq!((sender.stats().sent_rendezvous, sender.stats().sent_announced), (8, 12));
    (0..20).for_each(|_| receive(&world, RECEIVER, 9000, true));
    world.run_until(|world| world.completions[SENDER].len() == 20);
    // It closes while firmware is still making more.
    world.finish("slow keys");
}
