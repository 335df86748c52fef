//! A host whose read-only pins miss later writes, as those of Linux before 6.2 can.

use tagwire::{Buffer, Endpoint, Rights};
use tagwire_trials::World;

use crate::{close, expect, nic, receive, world_of};

fn old_hosts() -> World {
    let mut config = nic("");
    config.stale_pins = true;
    world_of(1, vec![config; 2], &Endpoint::builder())
}

#[test]
fn peers_read_what_was_written_after_a_region_was_exposed() {
    const LEN: usize = 100_000;
    let mut world = old_hosts();
    let mut region = world.endpoints[0].expose(vec![0; LEN], Rights::Read).unwrap();
    region.write(0, World::contents(1, LEN));
    let (peer, key) = (world.peer(1, 0), region.key());
    let read = |reader: &Endpoint, buffer: Buffer, token| reader.read(peer, key, 0, buffer, token);
    let (token, ()) = world.post(1, &[0; LEN], true, read).unwrap();
    assert!(world.finish(token).bytes == World::contents(1, LEN));
    drop(region);
    close(world);
}

#[test]
fn a_send_is_pinned_only_once_its_bytes_are_final() {
    let mut world = old_hosts();
    let received = receive(&mut world, 0, tagwire::Selector::tag(1), 400_000);
    let sent = world.send(1, world.peer(1, 0), 1, 400_000, false).unwrap();
    expect(&mut world, received, 1, 400_000);
    world.finish(sent);
    assert_eq!(world.endpoints[1].stats().mappings, 1);
    close(world);
}
