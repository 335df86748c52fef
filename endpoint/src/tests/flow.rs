//! Limits, credit, and long runs.

use tagwire_emulator::Config;
use tagwire_hal::Device;

use super::{World, bytes, config};
use crate::{Endpoint, Error, Limit, Offload, Selector};

#[test]
fn exactly_the_limit_is_accepted_until_a_completion_is_read() {
    let mut world =
        World::pair_of(&Config::default(), &Endpoint::builder().send_limit(3).receive_limit(2));
    let peer = world.peer(0, 1);
    let send = |world: &World| world.endpoints[0].send(peer, 0, vec![1], 0).map_err(Error::from);
    let receive = |world: &World| {
        world.endpoints[1].receive(Selector::any(), vec![0], 0).map_err(Error::from)
    };
    (0..3).for_each(|_| send(&world).unwrap());
    (0..2).for_each(|_| _ = receive(&world).unwrap());
    // Probing makes progress and reads nothing, so all five finish and keep their places.
    for endpoint in world.endpoints.iter().cycle().take(2000) {
        endpoint.probe(Selector::tag(9)).unwrap();
    }
    assert!(matches!(send(&world), Err(Error::TryAgain(Limit::Sends))));
    assert!(matches!(receive(&world), Err(Error::TryAgain(Limit::Receives))));

    (0..2).for_each(|who| world.poll(who));
    assert!(send(&world).is_ok() && receive(&world).is_ok());
    assert!(send(&world).is_err() && receive(&world).is_err());
    world.finish("limits");
}

#[test]
fn past_the_budget_senders_keep_their_messages_and_the_last_can_be_asked_for_first() {
    const COUNT: u64 = 500;
    let builder = Endpoint::builder().unexpected_budget(256 << 10);
    let mut world = World::pair_of(&Config::default(), &builder);
    let peer = world.peer(1, 0);
    (0..COUNT).for_each(|tag| world.endpoints[1].send(peer, tag, bytes(tag, 4096), tag).unwrap());
    world.run_until(|world| world.endpoints[0].stats().unexpected == COUNT);
    let eager = world.endpoints[1].stats().sent_eager;
    assert!(
        (32..=64).contains(&eager),
        "{eager} messages of 4 KiB were sent into a budget of 256 KiB"
    );

    for tag in (0..COUNT).rev() {
        world.endpoints[0].receive(Selector::tag(tag), vec![0; 4096], tag).unwrap();
        assert_eq!(world.next(0).bytes().unwrap(), bytes(tag, 4096));
    }
    world.settle();
    world.endpoints[1].inject(peer, 0, b"the credit is back").unwrap();
    assert_eq!(world.endpoints[1].stats().sent_eager, eager + 1);
    world.finish("budget");
}

#[test]
fn with_the_budget_full_a_send_or_inject_to_a_posted_receive_still_completes() {
    for offload in [Offload::Always, Offload::Off] {
        let builder = Endpoint::builder().offload(offload).unexpected_budget(256 << 10);
        let mut world = World::pair_of(&Config::default(), &builder);
        let (sender, peer) = (world.endpoints[1].share(), world.peer(1, 0));
        (0..5000).for_each(|_| sender.inject(peer, 0, &[0; 8]).unwrap());
        world.until(|| (world.endpoints[0].stats().waiting_messages == 5000).then_some(()));
        assert!(world.endpoints[0].stats().held_bytes_peak <= 256 << 10);
        assert!(world.endpoints[1].stats().unfinished_sends > 3000);

        (1..=2).for_each(|n| _ = world.endpoints[0].receive(Selector::tag(n), vec![0; 4], n));
        sender.inject(peer, 1, b"fast").unwrap();
        sender.send(peer, 2, b"lane".to_vec(), 0).unwrap();
        assert_eq!([(); 2].map(|()| world.next(0).buffer.into_vec()), [b"fast", b"lane"]);
        world.until(|| sender.poll()).result.unwrap();
    }
}

#[test]
fn order_holds_while_every_16_bit_counter_wraps() {
    let mut world = World::pair(Offload::Always);
    let (sender, receiver) = (world.peer(0, 1), world.peer(1, 0));
    // Half the bursts are expected, so both the list's queue and the unexpected count pass 65,536.
    for burst in 0..1500u64 {
        let numbers = || (0..100).map(|n| burst * 100 + n);
        let post = |world: &World| {
            numbers().for_each(|n| {
                _ = world.endpoints[0]
                    .receive(Selector::tag(1).from(sender), vec![0; 8], n)
                    .unwrap()
            });
        };
        if burst % 2 == 0 {
            post(&world);
            while world.simulation.step() {}
        }
        numbers().for_each(|n| world.endpoints[1].inject(receiver, 1, &n.to_le_bytes()).unwrap());
        if burst % 2 == 1 {
            world.run_until(|world| world.endpoints[0].stats().unexpected == (burst / 2 + 1) * 100);
            post(&world);
        }
        world.run_until(|world| world.completions[0].len() == 100);
        for completion in world.completions[0].drain(..) {
            assert_eq!(completion.bytes().unwrap(), completion.token.to_le_bytes());
        }
    }
    let stats = world.endpoints[0].stats();
    assert!(stats.matched_hardware > 1 << 16 && stats.unexpected > 1 << 16, "{stats:?}");
    world.finish("wraps");
}

#[test]
fn a_peer_that_does_not_poll_delays_no_other_and_later_gets_everything_in_order() {
    const COUNT: u64 = 3000;
    let mut world = World::pair(Offload::Auto);
    world.add(Config::default(), Endpoint::builder()).unwrap();
    let (slow, quick) = (world.peer(0, 1), world.peer(0, 2));
    world.endpoints[0].probe(Selector::any().from(slow)).unwrap();
    world.settle();

    // Its NIC runs out of buffers, and answers receiver-not-ready from then on.
    (0..COUNT).for_each(|n| world.endpoints[0].send(slow, n, bytes(n, 8), n).unwrap());
    world.endpoints[0].send(quick, 0, bytes(0, 100_000), COUNT).unwrap();
    world.endpoints[2].receive(Selector::any(), vec![0; 100_000], 0).unwrap();
    assert!(
        world.run(&[0, 2], 20_000, |world| world.completions[0]
            .iter()
            .any(|sent| sent.token == COUNT))
    );
    world.run(&[0, 2], 5000, |_| false);
    assert!(world.completions[0].len() < 300);

    for n in 0..COUNT {
        world.endpoints[1].receive(Selector::any(), vec![0; 8], 0).unwrap();
        assert_eq!(world.next(1).result.unwrap().tag, n);
    }
    world.finish("a slow peer");
}

#[test]
fn directed_receives_tell_300_peers_apart_though_the_nic_knows_only_255() {
    const PEERS: usize = 300;
    let mut world = World::new(1);
    let config = config(|config| config.tags = 511);
    for _ in 0..=PEERS {
        let builder = Endpoint::builder().offload(Offload::Always).connections(PEERS);
        world.add(config.clone(), builder).unwrap();
    }
    for sender in 1..=PEERS {
        let selector = Selector::tag(1).from(world.peer(0, sender));
        world.endpoints[0].receive(selector, vec![0; 8], sender as u64).unwrap();
        world.run(&[0, sender], 20, |_| false);
    }
    for sender in (1..=PEERS).rev() {
        world.endpoints[sender].inject(world.peer(sender, 0), 1, &sender.to_le_bytes()).unwrap();
        assert!(world.run(&[0, sender], 5000, |world| !world.completions[0].is_empty()));
        let done = world.completions[0].remove(0);
        assert_eq!((done.token, done.bytes().unwrap()), (sender as u64, &sender.to_le_bytes()[..]));
        assert_eq!(done.result.unwrap().peer, world.peer(0, sender));
        world.run(&[0], 10, |_| false);
    }
    let stats = world.endpoints[0].stats();
    assert_eq!(
        (stats.matched_hardware, stats.matched_software, stats.declined_source),
        (255, 45, 45)
    );
    world.finish("many peers");
}

#[test]
fn a_burst_of_short_sends_shares_completions_and_its_last_needs_no_follower() {
    let mut world = World::pair(Offload::Off);
    let peer = world.peer(0, 1);
    world.endpoints[0].inject(peer, 0, &[]).unwrap();
    world.settle();
    let now = |world: &World| world.endpoints[0].host().nic.device().now();
    let (before, began) = (world.endpoints[0].stats().nic_completions, now(&world));
    for count in [1, 2, 31, 32, 33, 101] {
        (0..count).for_each(|token| world.endpoints[0].send(peer, 1, vec![1; 8], token).unwrap());
        (0..count).for_each(|token| assert_eq!(world.next(0).token, token));
    }
    let entries = world.endpoints[0].stats().nic_completions - before;
    assert!(entries <= 25, "{entries} entries for 200 sends");
    // On the simulation's clock. A keepalive would close each burst too, but a second later.
    assert!((now(&world) - began).as_secs() < 1, "the bursts took {:?}", now(&world) - began);
    world.finish("bursts");
}

#[test]
fn no_more_of_a_buffer_is_mapped_than_its_message_fills() {
    const LEN: usize = 200_000;
    let mut world = World::pair(Offload::Off);
    world.endpoints[0].send(world.peer(0, 1), 1, bytes(1, LEN), 0).unwrap();
    world.run_until(|world| world.endpoints[1].stats().unexpected == 1);
    world.endpoints[1].receive(Selector::any(), vec![0; 16 << 20], 0).unwrap();
    assert_eq!(world.endpoints[1].stats().pinned_bytes, LEN as u64);
    assert!(world.next(1).bytes().unwrap() == bytes(1, LEN));
    assert!(world.next(0).result.is_ok());
    world.finish("part");
}
