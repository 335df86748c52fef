//! Each way in which a device, an address or a peer fails, and what the user is told.

use std::time::Duration;

use tagwire_driver::Destination;
use tagwire_emulator::{Audit, Config};
use tagwire_hal::Device;

use super::{World, buffer, bytes, config};
use crate::{Address, AddressError, Completion, Endpoint, Error, Offload, PeerFailure, Selector};

fn assert_says(error: &impl std::fmt::Display, cause: &str, remedy: &str) {
    let message = error.to_string();
    assert!(message.contains(cause) && message.contains(remedy), "{message}");
}

fn cause(completion: &Completion) -> Option<PeerFailure> {
    if let Err(Error::Peer { cause, .. }) = completion.result { Some(cause) } else { None }
}

impl World {
    /// A pair whose endpoint 1 has a send that endpoint 0 never takes, and receives that it never feeds.
    fn with_work_for_endpoint_0() -> Self {
        let mut world = Self::pair(Offload::Auto);
        let (endpoint, peer) = (&world.endpoints[1], world.peer(1, 0));
        endpoint.send(peer, 1, bytes(0, 300_000), 0).unwrap();
        endpoint.receive(Selector::tag(1).from(peer), vec![0; 300_000], 0).unwrap();
        endpoint.receive(Selector::tag(2).from(peer), vec![0; 8], 0).unwrap();
        world.endpoints[0].inject(world.peer(0, 1), 3, b"last words").unwrap();
        world.settle();
        world
    }

    /// Checks that the three operations fail with `expected`, and that the delivered message is kept.
    fn expect_the_loss_of_endpoint_0(&mut self, expected: PeerFailure) {
        assert!(self.run(&[1], 200_000, |world| world.completions[1].len() == 3));
        assert!(self.completions[1].iter().all(|completion| cause(completion) == Some(expected)));
        let (endpoint, peer) = (&self.endpoints[1], self.peer(1, 0));
        assert!(
            matches!(endpoint.inject(peer, 0, &[]), Err(Error::Peer { cause, .. }) if cause == expected)
        );
        assert!(endpoint.probe(Selector::tag(9).from(peer)).is_err());
        endpoint.receive(Selector::any().from(peer), vec![0; 16], 0).unwrap();
        assert_eq!(endpoint.poll().unwrap().bytes().unwrap(), b"last words");
    }
}

#[test]
fn a_nic_that_cannot_be_used_is_refused_and_left_clean() {
    let cases = [
        (config(|nic| nic.managed = false), "the port is INIT", "subnet manager"),
        (config(|nic| nic.max_mappings = 6), "DMA mappings", "dma_entry_limit"),
    ];
    let memlocks = (0..64).map(|step| {
        (config(|nic| nic.pin_limit = step << 16), "locked memory is too low", "ulimit -l")
    });
    for (config, cause, remedy) in cases.into_iter().chain(memlocks) {
        let mut world = World::new(1);
        assert_says(&world.add(config.clone(), Endpoint::builder()).unwrap_err(), cause, remedy);
        assert_eq!(world.inspectors[0].audit(), Audit::default(), "{config:?}");
    }
}

#[test]
fn any_damage_to_an_address_is_noticed() {
    let world = World::pair(Offload::Auto);
    let address = world.endpoints[0].address();
    assert_eq!(format!(" {address}\n").to_uppercase().parse(), Ok(address));
    for bit in 0..8 * Address::LEN {
        let mut bytes = address.to_bytes();
        bytes[bit / 8] ^= 1 << (bit % 8);
        assert_eq!(Address::from_bytes(&bytes), Err(AddressError::Damaged));
    }
    assert_says(
        &Address::from_bytes(&address.to_bytes()[1..]).unwrap_err(),
        "damaged",
        "all 32 bytes",
    );
    assert_eq!(Address::from_bytes(&[0; 32]), Err(AddressError::Damaged));
    assert_eq!("née".parse::<Address>(), Err(AddressError::Damaged));
    world.finish("damage");
}

#[test]
fn an_address_from_a_card_or_another_hosts_emulator_is_refused_at_once() {
    let world = World::pair(Offload::Auto);
    let (endpoint, own) = (&world.endpoints[0], world.endpoints[0].address());
    let with_prefix = |change: fn(&mut [u8; 16])| {
        let mut gid = own.port().gid;
        change(&mut gid);
        Address::new(Destination { lid: 9, gid }, 9, [0; 6])
    };
    let card = with_prefix(|gid| gid[..8].copy_from_slice(&[0xfe, 0x80, 0, 0, 0, 0, 0, 0]));
    assert_says(&endpoint.insert(&card).unwrap_err(), "that of a card", "vfio-pci");
    assert_says(
        &endpoint.insert(&with_prefix(|gid| gid[7] ^= 1)).unwrap_err(),
        "another host",
        "emu:net=INTERFACE",
    );
    assert_eq!(card.check_reach(&own), Err(AddressError::EmulatorFromCard));
    world.finish("foreign addresses");
}

#[test]
fn a_stale_address_never_reaches_the_endpoint_in_its_place() {
    let mut world = World::pair(Offload::Auto);
    let current = world.endpoints[0].address();
    let earlier = Address::new(current.port(), current.qpn(), current.nonce().map(|byte| !byte));
    let peer = world.endpoints[1].insert(&earlier).unwrap();
    world.endpoints[1].send(peer, 0, vec![1], 0).unwrap();
    assert_says(&world.next(1).result.unwrap_err(), "stale address", "swap addresses again");
    assert_eq!(world.endpoints[0].probe(Selector::any()).unwrap(), None);
    world.finish("stale");
}

#[test]
fn a_peer_that_never_answers_fails_at_the_deadline_or_is_waited_for_without_one() {
    for timeout in [Duration::from_secs(60), Duration::ZERO] {
        let mut world =
            World::pair_of(&Config::default(), &Endpoint::builder().connect_timeout(timeout));
        let peer = world.peer(1, 0);
        world.endpoints[1].send(peer, 0, vec![1], 0).unwrap();
        let wait = |world: &mut World, seconds| {
            for _ in 0..seconds {
                world.simulation.pass(Duration::from_secs(1));
                world.run(&[1], 300, |_| false);
            }
        };
        wait(&mut world, 55);
        assert!(world.completions[1].is_empty());
        wait(&mut world, 200);
        match world.next(1).result {
            Ok(_) => assert!(timeout.is_zero()),
            Err(error) => {
                assert!(!timeout.is_zero());
                assert_says(&error, "never answered", "TAGWIRE_CONNECT_TIMEOUT");
            }
        }
        world.finish("silence");
    }
}

#[test]
fn the_handshake_survives_lost_datagrams_and_a_simultaneous_start() {
    // More callers at once than the listener has buffers for, while it calls them too.
    const CALLERS: usize = 80;
    let mut world = World::new(1);
    (0..=CALLERS).for_each(|_| world.add(Config::default(), Endpoint::builder()).unwrap());
    for caller in 1..=CALLERS {
        world.endpoints[caller].inject(world.peer(caller, 0), 0, &[]).unwrap();
        world.endpoints[0].receive(Selector::any().from(world.peer(0, caller)), vec![], 0).unwrap();
    }
    while world.simulation.step() {}
    (0..CALLERS).for_each(|_| _ = world.next(0).result.unwrap());
    world.finish("a crowd");
}

#[test]
fn calls_to_many_silent_peers_do_not_starve_one_to_a_healthy_peer() {
    let mut world = World::pair(Offload::Auto);
    let (endpoint, port) = (&world.endpoints[0], world.endpoints[1].address().port());
    for qpn in 0x10_0000..0x10_0100 {
        let silent = endpoint.insert(&Address::new(port, qpn, [0; 6])).unwrap();
        endpoint.probe(Selector::any().from(silent)).unwrap();
    }
    // Its first Hello finds the ring full, and all the repeats then fall due together.
    endpoint.send(world.peer(0, 1), 0, vec![], 0).unwrap();
    for _ in 0..20 {
        world.simulation.pass(Duration::from_secs(2));
        world.run(&[0, 1], 600, |_| false);
    }
    assert!(world.completions[0].pop().is_some_and(|sent| sent.result.is_ok()));
    world.finish("silent peers");
}

#[test]
fn what_waits_for_a_peer_that_closes_fails_and_what_it_sent_is_kept() {
    let mut world = World::with_work_for_endpoint_0();
    world.endpoints[0].domain().with(crate::engine::Engine::begin_close);
    world.run_until(|world| world.endpoints[0].domain().with(crate::engine::Engine::advance_close));
    world.expect_the_loss_of_endpoint_0(PeerFailure::Closed);
    world.finish("closed");
}

#[test]
fn what_waits_for_a_peer_that_falls_silent_fails_within_eleven_seconds() {
    let mut world = World::with_work_for_endpoint_0();
    let device = std::sync::Arc::clone(world.endpoints[0].host().nic.device());
    device.reset().unwrap();
    let died = device.now();
    world.expect_the_loss_of_endpoint_0(PeerFailure::Lost);
    assert!(device.now() - died < Duration::from_secs(11));
}

#[test]
fn a_failed_device_completes_everything_and_refuses_more() {
    let mut world = World::with_work_for_endpoint_0();
    let request = world.endpoints[1].receive(Selector::tag(4), vec![0; 8], 0).unwrap();
    world.endpoints[1].host().nic.stop("the test says so".into());
    world.idle();
    world.endpoints[1].cancel(request);
    assert!(world.run(&[1], 10_000, |world| world.completions[1].len() == 4));
    assert!(
        world.completions[1]
            .iter()
            .all(|completion| matches!(completion.result, Err(Error::Device(_))))
    );
    assert!(world.endpoints[1].poll().is_none());
    let refused = world.endpoints[1].receive(Selector::any(), vec![], 0).unwrap_err();
    assert_says(&refused, "the test says so", "open the device again");
}

#[test]
fn closing_reports_messages_that_were_never_delivered() {
    let builder = Endpoint::builder().close_timeout(Duration::from_millis(100));
    let mut world = World::pair_of(&Config::default(), &builder);
    let (sender, peer) = (&world.endpoints[1], world.peer(1, 0));
    sender.send(peer, 0, buffer(sender, bytes(0, 20_000), true), 0).unwrap();
    sender.inject(peer, 1, b"this one arrives").unwrap();
    world.settle();
    assert!(matches!(world.endpoints.remove(1).close(), Err(Error::Undelivered(1))));

    world.endpoints[0].receive(Selector::tag(0), vec![0; 20_000], 0).unwrap();
    assert_eq!(cause(&world.next(0)), Some(PeerFailure::Lost));
}
