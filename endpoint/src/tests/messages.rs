//! What happens to one message, by each of its routes.

use super::{World, buffer, bytes, config};
use crate::{Endpoint, Error, MAX_INJECT, MAX_TAG, Offload, Selector};

const POLICIES: [Offload; 3] = [Offload::Auto, Offload::Always, Offload::Off];
const SIZES: [usize; 10] = [0, 1, 23, 221, 4081, 8192, 8193, 40_000, 256 << 10, 300_000];

/// Whether the receive is posted first, and whether each side's buffer is registered.
fn routes() -> impl Iterator<Item = [bool; 3]> {
    (0..8).map(|bits| [bits & 1 != 0, bits & 2 != 0, bits & 4 != 0])
}

/// Sends `len` bytes from 1 into `capacity` at 0, and checks both completions and every byte.
fn transfer(world: &mut World, len: usize, capacity: usize, [expected, source, sink]: [bool; 3]) {
    let context =
        format!("{len} into {capacity}, expected {expected}, registered {source} and {sink}");
    let (sender, receiver) = (world.peer(0, 1), world.peer(1, 0));
    // The bytes past the buffer's length show an overrun.
    let mut target = buffer(&world.endpoints[0], vec![7; capacity + 64], sink);
    target.resize(capacity);
    let mut target = Some(target);
    let mut post = |world: &World| {
        world.endpoints[0].receive(Selector::tag(5).from(sender), target.take().unwrap(), 1)
    };
    if expected {
        post(world).unwrap();
        world.run(&[0, 1], 50, |_| false);
    }
    world.endpoints[1]
        .send(receiver, 5, buffer(&world.endpoints[1], bytes(3, len), source), 2)
        .unwrap();
    if !expected {
        world.run_until(|world| {
            world.endpoints[0].probe(Selector::any()).unwrap().is_some_and(|seen| seen.len == len)
        });
        post(world).unwrap();
    }

    let (mut received, sent) = (world.next(0), world.next(1));
    assert_eq!((sent.token, sent.bytes().unwrap().len()), (2, len), "{context}");
    match received.result {
        Ok(message) => assert!(
            len <= capacity && (message.peer, message.tag, message.len) == (sender, 5, len),
            "{context}"
        ),
        Err(Error::Truncated { message, .. }) => {
            assert!(len > capacity && message.len == len, "{context}")
        }
        Err(error) => panic!("{context}: {error}"),
    }
    let mut wanted = bytes(3, len);
    wanted.truncate(capacity);
    // A vector's spare room is zeroed as it is regained, so only a registered buffer shows its own.
    let visible = if sink { capacity + 64 } else { capacity };
    wanted.resize(visible, 7);
    received.buffer.resize(visible);
    assert!(*received.buffer == *wanted, "{context}");
}

#[test]
fn every_size_arrives_whole_by_every_route() {
    for offload in POLICIES {
        let mut world = World::pair(offload);
        for (len, route) in
            SIZES.into_iter().flat_map(|len| routes().map(move |route| (len, route)))
        {
            transfer(&mut world, len, len, route);
            transfer(&mut world, len, 300_000, route);
        }
        let (receiver, sender) = (world.endpoints[0].stats(), world.endpoints[1].stats());
        assert_eq!(receiver.matched_hardware > 0, offload != Offload::Off);
        assert!(sender.sent_eager > 0 && sender.sent_rendezvous > 0 && sender.sent_announced > 0);
        world.finish(&format!("{offload}"));
    }
}

#[test]
fn a_truncated_message_fills_its_buffer_and_breaks_nothing() {
    for offload in POLICIES {
        let mut world = World::pair(offload);
        for (len, capacity) in [
            (8, 4),
            (8, 0),
            (8192, 8191),
            (9000, 8),
            (9000, 0),
            (300_000, 8192),
            (300_000, 299_999),
        ] {
            routes().for_each(|route| transfer(&mut world, len, capacity, route));
        }
        world.finish(&format!("{offload}"));
    }
}

#[test]
fn a_virtual_function_and_a_card_without_virtual_ports_work_too() {
    for config in
        [config(|nic| nic.virtual_function = true), config(|nic| nic.virtual_ports = false)]
    {
        let mut world = World::pair_of(&config, &Endpoint::builder());
        transfer(&mut world, 40_000, 40_000, [true; 3]);
        assert_eq!(world.endpoints[0].stats().matched_hardware, 1);
        world.finish(&format!("{config:?}"));
    }
}

#[test]
fn a_nic_that_refuses_its_list_means_software_matching() {
    let mut world = World::pair_of(&config(|nic| nic.refuses_lists = true), &Endpoint::builder());
    transfer(&mut world, 40_000, 40_000, [true; 3]);
    let stats = world.endpoints[0].stats();
    assert_eq!((stats.matched_hardware, stats.matched_software, stats.declined_no_list), (0, 1, 1));
    world.finish("no list");
}

#[test]
fn a_buffer_that_cannot_be_mapped_is_copied() {
    let mut world = World::pair_of(&config(|nic| nic.pin_limit = 6 << 20), &Endpoint::builder());
    transfer(&mut world, 4 << 20, 4 << 20, [true, false, false]);
    assert_eq!(
        (world.endpoints[0].stats().declined_mapping, world.endpoints[1].stats().sent_announced),
        (1, 1)
    );
    world.finish("low memlock");
}

#[test]
fn a_cancelled_receive_completes_once_and_takes_nothing() {
    for offload in POLICIES {
        let mut world = World::pair(offload);
        let request = world.endpoints[0].receive(Selector::any(), vec![0; 300_000], 9).unwrap();
        world.endpoints[0].cancel(request);
        world.endpoints[0].cancel(request);
        assert!(matches!(
            world.next(0),
            crate::Completion { token: 9, result: Err(Error::Cancelled), .. }
        ));

        // The handle is stale now, and the next receive has its index.
        world.endpoints[0].receive(Selector::any(), vec![0; 8], 10).unwrap();
        world.endpoints[0].cancel(request);
        world.endpoints[1].inject(world.peer(1, 0), 1, b"next").unwrap();
        assert_eq!(world.next(0).bytes().unwrap(), b"next");
        world.settle();
        assert!(world.completions[0].is_empty());
        world.finish(&format!("{offload}"));
    }
}

#[test]
fn a_claimed_message_is_hidden_from_receives_and_a_dropped_claim_frees_its_sender() {
    let mut world = World::pair(Offload::Always);
    let peer = world.peer(1, 0);
    for (token, len) in [20_000, 30_000, 3].into_iter().enumerate() {
        world.endpoints[1].send(peer, 1, bytes(0, len), token as u64).unwrap();
    }
    world.run_until(|world| world.endpoints[0].stats().unexpected == 3);
    let receiver = &world.endpoints[0];
    let [kept, dropped] = [(); 2].map(|()| receiver.claim(Selector::any()).unwrap().unwrap());
    assert_eq!((kept.envelope().len, dropped.envelope().len), (20_000, 30_000));
    receiver.receive(Selector::any(), vec![0; 40_000], 0).unwrap();
    kept.receive(vec![0; 40_000], 1);
    drop(dropped);

    assert_eq!(world.next(0).bytes().unwrap(), bytes(0, 3));
    assert_eq!(world.next(0).bytes().unwrap(), bytes(0, 20_000));
    (0..3).for_each(|_| _ = world.next(1).result.unwrap());
    assert!(world.completions[0].is_empty());
    world.finish("claims");
}

#[test]
fn a_sender_that_was_never_inserted_is_heard_and_is_the_same_peer_later() {
    let mut world = World::pair(Offload::Always);
    world.endpoints[1].inject(world.peer(1, 0), MAX_TAG, b"early").unwrap();
    world.run_until(|world| world.endpoints[0].stats().unexpected == 1);
    let seen = world.endpoints[0].probe(Selector::any()).unwrap().unwrap();
    assert_eq!(world.endpoints[0].address_of(seen.peer).unwrap(), world.endpoints[1].address());
    world.endpoints[0]
        .receive(Selector::tag(MAX_TAG).from(world.peer(0, 1)), vec![0; 8], 0)
        .unwrap();
    assert_eq!(world.next(0).bytes().unwrap(), b"early");
    world.finish("not inserted");
}

#[test]
fn bad_arguments_are_refused_and_the_buffer_comes_back() {
    let world = World::pair(Offload::Auto);
    let (endpoint, peer) = (&world.endpoints[0], world.peer(0, 1));
    let rejected = endpoint.send(peer, MAX_TAG + 1, vec![1, 2], 0).unwrap_err();
    assert!(matches!(rejected.error, Error::TagTooWide(_)) && rejected.buffer.into_vec() == [1, 2]);
    assert!(matches!(endpoint.probe(Selector::tag(1 << 63)), Err(Error::TagTooWide(_))));
    assert!(matches!(
        endpoint.inject(peer, 0, &[0; MAX_INJECT + 1]),
        Err(Error::TooLongToInject(_))
    ));
    assert!(matches!(world.endpoints[1].inject(peer, 0, &[]), Err(Error::UnknownPeer)));
    world.finish("bad arguments");
}

#[test]
fn roomy_receives_that_get_short_messages_are_soon_not_mapped_but_long_messages_still_are() {
    const ROOM: usize = 1 << 20;
    let mut world = World::pair(Offload::Auto);
    let receiver = world.peer(0, 1);
    let mut mappings_for = |len| {
        let before = world.endpoints[1].stats().mappings;
        world.endpoints[1].receive(Selector::tag(1), vec![0; ROOM], 0).unwrap();
        world.idle();
        world.endpoints[0].send(receiver, 1, bytes(1, len), 0).unwrap();
        world.next(0).result.unwrap();
        assert_eq!(world.next(1).buffer[..len], bytes(1, len));
        world.endpoints[1].stats().mappings - before
    };
    assert_eq!([8, 8, 8, 8, 8, ROOM].map(&mut mappings_for), [1, 1, 1, 0, 0, 1]);
    world.finish("");
}
