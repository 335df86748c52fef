//! Endpoints on Ethernet ports.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddrV4};

use tagwire_driver::EthernetAddress;
use tagwire_emulator::{Audit, Config, Ethernet};
use tagwire_ring::Field;
use tagwire_ring::codes::qp;
use tagwire_ring::ethernet::Mac;
use tagwire_ring::ifc::{ads, qpc};

use super::{World, buffer, bytes, config};
use crate::{Address, AddressError, Builder, Endpoint, Offload, Selector};

fn port(change: impl FnOnce(&mut Ethernet)) -> Config {
    config(|nic| change(nic.ethernet.insert(Ethernet::default())))
}

fn at(host: u8) -> Builder {
    Endpoint::builder().ipv4([10, 1, 2, host].into(), 24)
}

fn address_of(endpoint: &Endpoint) -> EthernetAddress {
    endpoint.address().port().ethernet().unwrap()
}

fn world_of(ends: [(Config, Builder); 2]) -> World {
    let mut world = World::new(1);
    ends.into_iter().for_each(|(config, builder)| world.add(config, builder).unwrap());
    world
}

/// Eager and rendezvous messages in both directions.
fn trade(world: &mut World) {
    for (from, to) in [(0, 1), (1, 0)] {
        for len in [0, 8, 1025, 5000, 100_000] {
            let (sender, receiver) = (&world.endpoints[from], &world.endpoints[to]);
            let selector = Selector::tag(7).from(world.peer(to, from));
            receiver.receive(selector, buffer(receiver, vec![0; len], true), 0).unwrap();
            world.idle();
            sender.send(world.peer(from, to), 7, buffer(sender, bytes(1, len), true), 0).unwrap();
            assert_eq!(world.next(to).bytes().unwrap(), bytes(1, len));
            world.next(from).result.unwrap();
        }
    }
}

/// The contexts of the queue pairs of NIC `who` that are connected to another NIC.
fn connections(world: &World, who: usize) -> Vec<Vec<u8>> {
    let own = address_of(&world.endpoints[who]).mac;
    let mut contexts = world.inspectors[who].qp_contexts();
    contexts.retain(|context| {
        let to = Mac::read(ads::RMAC_47_32, qpc::PRIMARY_ADDRESS_PATH.of(context));
        qpc::ST.get(context) == u64::from(qp::ST_RC) && to.is_unicast() && to != own
    });
    assert!(!contexts.is_empty());
    contexts
}

fn assert_paths(world: &World, who: usize, gid: Ipv6Addr, fields: &[(Field, u64)]) {
    for context in connections(world, who) {
        let path = qpc::PRIMARY_ADDRESS_PATH.of(&context);
        assert_eq!(ads::RGID_RIP.of(path), gid.octets());
        fields.iter().for_each(|(field, value)| assert_eq!(field.get(path), *value, "{field:?}"));
    }
}

#[test]
fn two_ports_talk_with_no_setting_and_match_tags_if_they_can() {
    let kinds: [fn(&mut Config); 4] = [
        |_| (),
        |nic| nic.tags = 0,
        |nic| nic.virtual_function = true,
        |nic| nic.ethernet.as_mut().unwrap().manages_switch = true,
    ];
    for change in kinds {
        let mut nic = port(|_| ());
        change(&mut nic);
        let mut world = World::pair_of(&nic, &Endpoint::builder().offload(Offload::Always));
        trade(&mut world);
        assert_eq!(world.endpoints[1].stats().matched_hardware > 0, nic.tags > 0);
        assert_paths(&world, 0, address_of(&world.endpoints[1]).mac.link_local(), &[]);
        world.finish("no setting");
    }
}

#[test]
fn the_settings_reach_each_path() {
    let end = |host| (port(|_| ()), at(host).vlan(100).dscp(26).priority(3));
    let mut world = world_of([end(3), end(4)]);
    trade(&mut world);
    let fields = [(ads::DSCP, 26), (ads::ETH_PRIO, 3), (ads::SRC_ADDR_INDEX, 1)];
    assert_paths(&world, 0, Ipv4Addr::new(10, 1, 2, 4).to_ipv6_mapped(), &fields);
    world.finish("settings");
}

#[test]
fn both_ends_take_the_smaller_path_mtu() {
    let plain = || port(|_| ());
    let virtual_function =
        config(|nic| (nic.ethernet, nic.virtual_function) = (plain().ethernet, true));
    for (other, mtu, expected) in [
        (plain(), 9000, 4096),
        (plain(), 1500, 1024),
        (plain(), 700, 512),
        (port(|port| port.max_mtu = 4000), 9000, 2048),
        (virtual_function, 9000, 1024),
    ] {
        let mut world = world_of([(plain(), at(1).mtu(9000)), (other, at(2).mtu(mtu))]);
        trade(&mut world);
        for context in [0, 1].into_iter().flat_map(|who| connections(&world, who)) {
            assert_eq!(128 << qpc::MTU.get(&context), expected);
        }
        world.finish("MTUs");
    }
}

#[test]
fn a_nic_on_a_network_has_its_sockets_address_whatever_is_set() {
    let host = Ipv4Addr::new(192, 0, 2, 9);
    let nic = |udp| port(|port| port.socket = Some(SocketAddrV4::new(host, udp)));
    let mut world =
        world_of([(nic(4791), Endpoint::builder()), (nic(40_000), at(1).gateway_mac([2; 6]))]);
    trade(&mut world);
    assert!(world.endpoints.iter().all(|endpoint| address_of(endpoint).ipv4 == Some(host)));
    assert_eq!(128 << qpc::MTU.get(&connections(&world, 0)[0]), 4096);
    world.finish("a network");
}

#[test]
fn ends_that_cannot_reach_each_other_say_why() {
    let ethernet = || (port(|_| ()), Endpoint::builder());
    for (other, refusal) in [
        ((Config::default(), Endpoint::builder()), AddressError::OtherLinkLayer),
        ((port(|_| ()), at(1)), AddressError::OtherIpVersion),
    ] {
        let world = world_of([ethernet(), other]);
        for (own, peer) in [(0, 1), (1, 0)] {
            let error = world.endpoints[own].insert(&world.endpoints[peer].address()).unwrap_err();
            assert_eq!(error.to_string(), refusal.to_string());
        }
        let mut elsewhere = address_of(&world.endpoints[0]);
        elsewhere.mac.0[3] ^= 1;
        let elsewhere = Address::new(elsewhere.into(), 9, [0; 6]);
        assert_eq!(
            world.endpoints[0].address().check_reach(&elsewhere),
            Err(AddressError::OtherEmulator)
        );
        world.finish("refusals");
    }
}

#[test]
fn a_port_or_a_setting_that_cannot_be_used_names_its_cure() {
    let plain = Endpoint::builder;
    for (nic, builder, words) in [
        (port(|port| port.has_link = false), plain(), ["no link", "cable"]),
        (port(|port| port.has_mac = false), plain(), ["no MAC", "vf N mac"]),
        (port(|port| port.has_roce = false), plain(), ["RoCE is switched off", "ROCE_CONTROL=2"]),
        (Config::default(), plain().vlan(5), ["is InfiniBand", "leave them unset"]),
        (port(|_| ()), plain().vlan(4095), ["VLAN", "0 to 4094"]),
        (port(|_| ()), plain().priority(8), ["priority", "0 to 7"]),
        (port(|_| ()), plain().gateway_mac([2; 6]), ["gateway", "TAGWIRE_IP"]),
    ] {
        let mut world = World::new(1);
        let message = world.add(nic, builder).unwrap_err().to_string();
        assert!(words.iter().all(|word| message.contains(word)), "{message}");
        assert_eq!(world.inspectors[0].audit(), Audit::default(), "{message}");
    }
}
