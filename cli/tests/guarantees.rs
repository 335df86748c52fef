//! The guarantees that take several processes, shown by events and counts. `make bench` times them.

use crate::puppet::{Batch, FLOODS, Order, PROGRESS_SHAPES, Puppet, Setup};

mod puppet;

/// `tests/network/hosts.sh` sets it to the network namespace of its second host.
const FAR_HOST: &str = "TAGWIRE_TEST_FAR_HOST";

/// The setups of a sender and of its peers. Given two hosts, they cross the network between them.
fn setups() -> Vec<[Setup; 2]> {
    let of = |device: &str, offload: &str, host: &Option<String>| {
        let near = Setup { device: device.into(), offload: offload.into(), ..Setup::default() };
        [near.clone(), Setup { host: host.clone(), ..near }]
    };
    match std::env::var(FAR_HOST).ok() {
        None => [("emu", "auto"), ("emu", "always"), ("emu:tags=0", "auto")]
            .map(|(device, offload)| of(device, offload, &None))
            .into(),
        far => {
            ["emu:net=eth0", "emu:net=eth0,faults=loss=1%"].map(|it| of(it, "auto", &far)).into()
        }
    }
}

/// Those, and one that sends UDP to its own host and loses packets.
fn on_either_link() -> impl Iterator<Item = [Setup; 2]> {
    let device = "emu:net=127.0.0.1,shm=off,faults=loss=1%".into();
    let setup = Setup { device, ..Setup::default() };
    setups().into_iter().chain([[setup.clone(), setup]])
}

fn assert_link(puppet: &mut Puppet, setup: &Setup) {
    let links = ["packets_udp", "packets_shared_memory"].map(|link| puppet.counter(link) > 0);
    assert_eq!(links, [true, false].map(|is_udp| is_udp == setup.device.contains("net=")));
}

#[test]
fn either_side_finishes_while_the_other_sleeps_or_computes_on_its_one_core() {
    for setups in on_either_link() {
        for (sender_is_away, computes) in
            [(true, false), (true, true), (false, false), (false, true)]
        {
            for shape in PROGRESS_SHAPES {
                let on = |core: usize| Setup { core: Some(core), ..setups[core].clone() };
                let mut pair = Puppet::pair([on(0), on(1)]);
                // The first has to connect as well. The side that is away stays so until it returns.
                for _ in 0..2 {
                    puppet::transfer_with_one_away(&mut pair, shape, sender_is_away, computes);
                }
                let matched =
                    ["matched_hardware", "matched_software"].map(|by| pair[1].counter(by));
                assert_eq!(matched[0] + matched[1], 2 * shape.1 as u64);
                assert_link(&mut pair[1], &setups[1]);
            }
        }
    }
}

#[test]
fn a_flood_fills_the_budget_and_no_more_and_arrives_in_order() {
    let floods = |setups: [Setup; 2]| FLOODS.map(|flood| (setups.clone(), flood));
    for (setups, (len, count)) in setups().into_iter().flat_map(floods) {
        let mut pair = Puppet::pair(setups.clone());
        puppet::flood(&mut pair, len, count);
        let receiver = &mut pair[1];
        assert_link(receiver, &setups[1]);
        assert!((32 << 20..=64 << 20).contains(&receiver.counter("held_bytes_peak")));
        assert_eq!((receiver.counter("held_bytes"), receiver.counter("waiting_messages")), (0, 0));
    }
}

#[test]
fn sends_that_are_never_tested_arrive_and_a_stopped_peer_holds_up_no_other() {
    const LIMIT: usize = 3000;
    for [near, far] in on_either_link() {
        let mut sender = Puppet::start(Setup { send_limit: LIMIT, ..near });
        let mut peers = [(); 4].map(|()| Puppet::start(far.clone()));
        peers.iter().for_each(|peer| _ = sender.meet(peer));
        let collect = |peer: &mut Puppet, len, count| {
            peer.have(Order::Meet(peer.address.clone()));
            peer.have(Order::Receive(Batch { peer: 0, len, count }));
            peer.have(Order::Finish);
        };
        let mut send = |peer, len, count| {
            sender.ask::<(f64, usize)>(Order::Send(Batch { peer, len, count })).1
        };

        // The sender reads no completion before the end.
        let shapes = [(8, 400), (4096, 100), (64 << 10, 20), (1 << 20, 2)];
        let each: usize = shapes.iter().map(|shape| shape.1).sum();
        for (len, count) in shapes {
            (0..4).for_each(|peer| assert_eq!(send(peer, len, count), count));
            peers.iter_mut().for_each(|peer| collect(peer, len, count));
        }

        let [others @ .., stopped] = &mut peers;
        stopped.stop();
        assert_eq!(send(3, 4096, LIMIT), LIMIT - each);
        assert_eq!(send(3, 8, 1), 0);
        for (len, count) in shapes {
            (0..3).for_each(|peer| assert_eq!(send(peer, len, count), count));
            others.iter_mut().for_each(|peer| collect(peer, len, count));
        }
        stopped.resume();
        collect(stopped, 4096, LIMIT - each);
        sender.have(Order::Finish);
        assert_link(&mut sender, &far);
    }
}

#[test]
fn each_named_context_gets_its_own_stream_in_order_and_a_probe_sees_past_a_long_queue() {
    const COUNT: usize = 10_000;
    for setups in on_either_link() {
        let [mut sender, mut receiver] =
            Puppet::pair(setups.clone().map(|setup| Setup { named_contexts: 2, ..setup }));
        sender.tell(Order::StreamOnEachContext { count: COUNT, sends: true });
        receiver.have(Order::StreamOnEachContext { count: COUNT, sends: false });
        sender.answer::<f64>();

        sender.have(Order::Scatter(COUNT as u64));
        receiver.have(Order::Probe);
        assert_eq!(receiver.counter("waiting_messages"), COUNT as u64);
        // A first context passes handshakes on to the second within their NIC, so that is no guide.
        assert_eq!(
            receiver.counter("packets_udp") >= COUNT as u64,
            setups[1].device.contains("net=")
        );
    }
}
