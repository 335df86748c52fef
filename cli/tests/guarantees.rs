//! The guarantees that take several processes, shown by events and counts. `make bench` times them.

use crate::puppet::{Batch, FLOODS, Order, PROGRESS_SHAPES, Puppet, Setup};

mod puppet;

fn with_and_without_offload() -> [Setup; 3] {
    [("emu", "auto"), ("emu", "always"), ("emu:tags=0", "auto")].map(|(device, offload)| Setup {
        device: device.into(),
        offload: offload.into(),
        ..Setup::default()
    })
}

/// Those, and one with a network between its processes, which loses packets.
fn on_either_link() -> impl Iterator<Item = Setup> {
    let device = "emu:net=127.0.0.1,shm=off,faults=loss=1%".into();
    with_and_without_offload().into_iter().chain([Setup { device, ..Setup::default() }])
}

#[test]
fn either_side_finishes_while_the_other_sleeps_or_computes_on_its_one_core() {
    for setup in on_either_link() {
        for (sender_is_away, computes) in
            [(true, false), (true, true), (false, false), (false, true)]
        {
            for shape in PROGRESS_SHAPES {
                let on = |core| Setup { core: Some(core), ..setup.clone() };
                let mut pair = Puppet::pair([on(0), on(1)]);
                // The first has to connect as well. The side that is away stays so until it returns.
                for _ in 0..2 {
                    puppet::transfer_with_one_away(&mut pair, shape, sender_is_away, computes);
                }
                let matched =
                    ["matched_hardware", "matched_software"].map(|by| pair[1].counter(by));
                assert_eq!(matched[0] + matched[1], 2 * shape.1 as u64);
                assert_eq!(pair[1].counter("packets_udp") > 0, setup.device.contains("net="));
            }
        }
    }
}

#[test]
fn a_flood_fills_the_budget_and_no_more_and_arrives_in_order() {
    let floods = |setup: Setup| FLOODS.map(|flood| (setup.clone(), flood));
    for (setup, (len, count)) in with_and_without_offload().into_iter().flat_map(floods) {
        let mut pair = Puppet::pair([setup.clone(), setup]);
        puppet::flood(&mut pair, len, count);
        let receiver = &mut pair[1];
        assert!((32 << 20..=64 << 20).contains(&receiver.counter("held_bytes_peak")));
        assert_eq!((receiver.counter("held_bytes"), receiver.counter("waiting_messages")), (0, 0));
    }
}

#[test]
fn sends_that_are_never_tested_arrive_and_a_stopped_peer_holds_up_no_other() {
    const LIMIT: usize = 3000;
    for setup in on_either_link() {
        let mut sender = Puppet::start(Setup { send_limit: LIMIT, ..setup.clone() });
        let mut peers = [(); 4].map(|()| Puppet::start(setup.clone()));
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
    }
}
