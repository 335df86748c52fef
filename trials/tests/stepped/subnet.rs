//! What a subnet manager does to a port: partitions, new routes and new addresses.

use std::time::Duration;

use tagwire::{Builder, Endpoint, Error, PeerFailure};
use tagwire_emulator::{Config, Fault};
use tagwire_trials::World;

use crate::{close, expect_loss, nic, pass, send, settle, world_of};

fn member_of(pkeys: &[u16]) -> Config {
    let mut config = nic("");
    config.pkeys = pkeys.into();
    config
}

fn can_talk(nics: [Config; 2], builder: &Builder) -> bool {
    let mut world = world_of(1, nics, builder);
    let sent = send(&mut world, 0, 1, 1, 8);
    match &world.finish(sent).result {
        Ok(_) => pass(&mut world, 1, 0, 2, 100_000),
        Err(Error::Peer { cause: PeerFailure::NoAnswer, .. }) => return false,
        Err(other) => panic!("{other}"),
    }
    close(world);
    true
}

#[test]
fn endpoints_find_the_partition_of_which_they_are_full_members() {
    for virtual_ports in [true, false] {
        let far_down = [&[0x7fff][..], &[0; 99], &[0x8005]].concat();
        let mut nics = [member_of(&[0x7fff, 0x8005]), member_of(&far_down)];
        nics.iter_mut().for_each(|config| config.virtual_ports = virtual_ports);
        assert!(can_talk(nics, &Endpoint::builder()));
    }
}

#[test]
fn a_limited_member_reaches_only_full_ones() {
    let builder = Endpoint::builder();
    assert!(can_talk([member_of(&[0x7fff]), member_of(&[0xffff])], &builder));
    assert!(!can_talk([member_of(&[0x7fff]), member_of(&[0x7fff])], &builder));
}

#[test]
fn the_setting_chooses_among_partitions_and_names_those_that_there_are() {
    let nics = [member_of(&[0x8001, 0x8003]), member_of(&[0x8002, 0x0003, 0x8003])];
    assert!(!can_talk(nics.clone(), &Endpoint::builder()));
    assert!(can_talk(nics, &Endpoint::builder().pkey(3)));

    let refusal =
        |pkeys, builder| World::new(1).add(member_of(pkeys), builder).unwrap_err().0.to_string();
    let message = refusal(&[0x7fff, 0x8001], Endpoint::builder().pkey(0x8004));
    assert!(message.contains("partition 0x0004") && message.contains("0x7fff 0x8001"), "{message}");
    assert!(refusal(&[0x8000], Endpoint::builder()).contains("in no partition"));
}

#[test]
fn an_open_endpoint_follows_its_partition_to_another_place_in_the_table() {
    let mut world = world_of(1, vec![member_of(&[0x8001]); 2], &Endpoint::builder());
    world.nics[0].set_pkeys(&[0x8002, 0x8001]);
    settle(&mut world);
    pass(&mut world, 0, 1, 1, 20_000);
    close(world);
}

#[test]
fn a_peer_is_lost_only_when_an_outage_outlasts_the_peer_timeout() {
    for (timeout, outage, survives) in
        [(None, 7, true), (None, 10, false), (Some(30), 25, true), (Some(1), 2, false)]
    {
        // The outage is at the sender, and then at the receiver.
        for sender in [0, 1] {
            let builder = timeout
                .into_iter()
                .map(Duration::from_secs)
                .fold(Endpoint::builder(), Builder::peer_timeout);
            let nics = [nic(&format!("link-down@9999/{outage}s")), nic("")];
            let mut world = world_of(1, nics, &builder);
            pass(&mut world, 0, 1, 1, 8);
            settle(&mut world);
            world.nics[0].strike(Fault::LinkDown);
            if survives {
                pass(&mut world, sender, 1 - sender, 2, 8);
            } else {
                let sent = send(&mut world, sender, 1 - sender, 2, 8);
                expect_loss(&mut world, sent);
            }
        }
    }
}

#[test]
fn an_endpoint_that_opens_after_a_renumbering_publishes_the_new_address() {
    let mut world = world_of(1, [nic(""), nic("")], &Endpoint::builder());
    world.nics[0].strike(Fault::Renumber);
    world.endpoints[0] =
        world.nodes[0].open_beside(Endpoint::builder(), &world.endpoints[0]).unwrap();
    pass(&mut world, 1, 0, 1, 20_000);
    pass(&mut world, 0, 0, 2, 20_000);
    close(world);
}
