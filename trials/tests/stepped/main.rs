//! Faults and failures on stepped NICs, where every run is the same.

mod ethernet;
mod field_failures;
mod firmware;
mod isolation;
mod pinning;
mod plans;
mod posted_commands;
mod seeded;
mod subnet;

use tagwire::{Builder, Endpoint, Error, Offload, PeerFailure, Selector};
use tagwire_emulator::Config;
use tagwire_trials::World;

const POLICIES: [Offload; 2] = [Offload::Always, Offload::Off];

fn nic(plan: &str) -> Config {
    let mut config = Config::default();
    config.faults = plan.parse().unwrap();
    config
}

fn world_of(seed: u64, nics: impl IntoIterator<Item = Config>, builder: &Builder) -> World {
    let mut world = World::new(seed);
    for config in nics {
        world.add(config, builder.clone().connections(8)).map_err(|(error, _)| error).unwrap();
    }
    world
}

/// `count` endpoints without faults, all connected to endpoint 0.
fn star(seed: u64, count: usize, offload: Offload) -> World {
    let mut world = world_of(seed, vec![nic(""); count], &Endpoint::builder().offload(offload));
    for other in 1..count {
        world.endpoints[0].probe(Selector::any().from(world.peer(0, other))).unwrap();
    }
    settle(&mut world);
    world
}

/// Lets all happen that can without time passing.
fn settle(world: &mut World) {
    while world.turn() | world.turn() {}
}

fn receive(world: &mut World, who: usize, selector: Selector, capacity: usize) -> u64 {
    world.receive(who, selector, capacity, true).unwrap().0
}

fn send(world: &mut World, from: usize, to: usize, tag: u64, len: usize) -> u64 {
    world.send(from, world.peer(from, to), tag, len, true).unwrap()
}

/// Waits for a receive, and checks that it has all of the message with this tag.
#[track_caller]
fn expect(world: &mut World, receive: u64, tag: u64, len: usize) {
    let record = world.finish(receive);
    let message = record.result.as_ref().unwrap();
    assert_eq!((message.tag, message.len), (tag, len));
    assert!(record.bytes[..len] == *World::contents(tag, len), "message {tag} is damaged");
}

/// One message, there and whole.
#[track_caller]
fn pass(world: &mut World, from: usize, to: usize, tag: u64, len: usize) {
    let received = receive(world, to, Selector::tag(tag), len);
    let sent = send(world, from, to, tag, len);
    expect(world, received, tag, len);
    world.finish(sent).result.as_ref().unwrap();
}

#[track_caller]
fn expect_loss(world: &mut World, token: u64) {
    let result = &world.finish(token).result;
    assert!(matches!(result, Err(Error::Peer { cause: PeerFailure::Lost, .. })), "{result:?}");
}

/// Closes a world in which nothing is undelivered, and no driver broke a rule.
#[track_caller]
fn close(mut world: World) {
    world.close().into_iter().for_each(Result::unwrap);
    assert!(world.nics.iter().all(|nic| nic.audit().breaches == 0));
}
