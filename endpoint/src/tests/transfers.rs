//! One-sided reads and writes.

use super::{World, buffer, bytes, contents, vectored};
use crate::{Error, Key, Kind, Offload, PeerFailure, Region, Rights, Selector};

fn seen(region: &Region) -> Vec<u8> {
    let mut bytes = vec![0; region.size()];
    region.read(0, &mut bytes);
    bytes
}

#[test]
fn every_size_is_written_and_read_back_from_every_kind_of_buffer() {
    let mut world = World::pair(Offload::Auto);
    for (owner, registered) in [(1, true), (1, false), (0, false)] {
        let memory = buffer(&world.endpoints[owner], vec![0; 400_000], registered);
        let region = world.endpoints[owner].expose(memory, Rights::ReadWrite).unwrap();
        let (peer, key) = (world.peer(0, owner), Key::from(u64::from(region.key())));
        let mut expected = vec![0; 400_000];
        for (id, len) in (0..).zip([0, 8, 1000, 8192, 50_000, 300_000].repeat(3)) {
            let shape = |world: &World, contents: Vec<u8>| match id / 6 {
                0 => vectored(&contents),
                kind => buffer(&world.endpoints[0], contents, kind == 1),
            };
            let offset = 400_000 - len - id as usize;
            expected[offset..][..len].copy_from_slice(&bytes(id, len));
            let source = shape(&world, bytes(id, len));
            world.endpoints[0].write(peer, key, offset as u64, source, id).unwrap();
            let done = world.next(0);
            assert_eq!((done.kind, done.token, done.result.unwrap().len), (Kind::Write, id, len));
            assert!(seen(&region) == expected, "write {id}");

            let sink = shape(&world, vec![0; len]);
            world.endpoints[0].read(peer, key, offset as u64, sink, id).unwrap();
            let done = world.next(0);
            assert!(done.kind == Kind::Read && done.result.is_ok());
            assert!(contents(&done.buffer) == bytes(id, len), "read {id}");
        }
        assert!(*region.revoke() == expected);
    }
    world.finish("transfers");
}

#[test]
fn a_refused_access_fails_alone_among_good_transfers_and_messages() {
    const LEN: usize = 20_000;
    for seed in 0..100 {
        let (mut rng, mut world) = (fastrand::Rng::with_seed(seed), World::new(seed));
        (0..2).for_each(|_| world.add(Default::default(), crate::Endpoint::builder()).unwrap());
        let expose = |rights| world.endpoints[1].expose(bytes(1, LEN), rights).unwrap();
        let revoked = expose(Rights::ReadWrite).key();
        let regions = [Rights::Read, Rights::Write].map(expose);
        let [readable, writable] = regions.each_ref().map(Region::key);
        // Whether it writes, its key and offset, and whether it is allowed.
        let cases = [
            (false, readable, 0, true),
            (true, writable, 0, true),
            (true, readable, 0, false),
            (false, writable, 0, false),
            (false, revoked, 0, false),
            (true, revoked, 0, false),
            (false, readable, 1, false),
            (true, writable, 1 << 40, false),
        ];
        let (sender, peer, mut allowed) = (&world.endpoints[0], world.peer(0, 1), Vec::new());
        for token in 0..12 {
            let among = if rng.bool() { 2 } else { cases.len() };
            let (writes, key, offset, good) = cases[rng.usize(..among)];
            let payload = buffer(sender, bytes(2, LEN), rng.bool());
            let start = if writes { crate::Context::write } else { crate::Context::read };
            start(sender, peer, key, offset, payload, token).unwrap();
            allowed.push(good);
            sender.inject(peer, token, &[]).unwrap();
            (0..rng.usize(..20)).for_each(|_| world.turn());
        }
        for _ in 0..12 {
            let done = world.next(0);
            match (allowed[done.token as usize], &done.result) {
                (true, Ok(_)) => {
                    let id = if done.kind == Kind::Read { 1 } else { 2 };
                    assert!(*done.buffer == bytes(id, LEN), "seed {seed}");
                }
                (false, Err(Error::AccessDenied(by))) => assert_eq!(*by, peer),
                other => panic!("seed {seed}, transfer {}: {other:?}", done.token),
            }
        }
        for tag in 0..12 {
            world.endpoints[1].receive(Selector::any(), vec![], 0).unwrap();
            assert_eq!(world.next(1).result.unwrap().tag, tag, "seed {seed}");
        }
        assert!(seen(&regions[0]) == bytes(1, LEN), "seed {seed}");
    }
}

#[test]
fn a_revoked_key_stays_dead_when_the_nic_hands_its_number_out_again() {
    let mut world = World::pair(Offload::Off);
    let expose = |world: &World| world.endpoints[1].expose(vec![0; 8], Rights::Write).unwrap();
    let revoked = expose(&world).key();
    let is_twin = |region: &Region| u64::from(region.key()) as u32 == u64::from(revoked) as u32;
    let twin = (0..1000).map(|_| expose(&world)).find(is_twin).expect("the NIC reuses numbers");
    world.endpoints[0].write(world.peer(0, 1), revoked, 0, vec![1; 8], 0).unwrap();
    assert!(matches!(world.next(0).result, Err(Error::AccessDenied(_))));
    assert_eq!(seen(&twin), [0; 8]);
}

#[test]
fn transfers_to_a_peer_that_dies_fail_and_bad_arguments_are_refused() {
    let mut world = World::pair(Offload::Auto);
    let region = world.endpoints[1].expose(vec![0; 100_000], Rights::Read).unwrap();
    let (peer, key) = (world.peer(0, 1), region.key());
    let refused = world.endpoints[0].read(peer, key, u64::MAX, vec![0; 8], 0).unwrap_err();
    assert!(matches!(refused.error, Error::Invalid(_)) && refused.buffer.len() == 8);
    assert!(world.endpoints[1].expose(vec![], Rights::Read).is_err());
    world.endpoints[0].read(peer, key, 0, vec![0; 8], 0).unwrap();
    world.next(0).result.unwrap();

    tagwire_hal::Device::reset(&**world.endpoints[1].host().nic.device()).unwrap();
    (0..3).for_each(|_| world.endpoints[0].read(peer, key, 0, vec![0; 100_000], 0).unwrap());
    assert!(world.run(&[0], super::PATIENCE, |world| world.completions[0].len() == 3));
    let lost = |error| matches!(error, Error::Peer { cause: PeerFailure::Lost, .. });
    assert!(world.completions[0].drain(..).all(|done| lost(done.result.unwrap_err())));
}

#[test]
fn a_region_begins_at_its_origin() {
    let builder = crate::Endpoint::builder().device(crate::Device::emulated());
    for origin in [1, 4096 + 7, (1 << 47) - 12_345] {
        let region = builder.expose(bytes(1, 5000), Rights::Read, origin).unwrap();
        let endpoint = builder.clone().open().unwrap();
        let read = |offset, len| {
            let peer = endpoint.insert(&endpoint.address()).unwrap();
            endpoint.read(peer, region.key(), offset, vec![0; len], 0).unwrap();
            let done = endpoint.wait(std::time::Duration::from_secs(60)).unwrap();
            done.bytes().map(<[u8]>::to_vec).ok()
        };
        assert_eq!(read(origin, 5000), Some(bytes(1, 5000)));
        assert_eq!([read(origin - 1, 1), read(origin + 5000, 1)], [None, None]);
    }
    assert!(builder.expose(vec![0; 8], Rights::Read, 1 << 48).is_err());
}

#[test]
fn a_notice_follows_its_bytes_and_a_refused_write_has_none() {
    let mut world = World::pair(Offload::Auto);
    let region = world.endpoints[1].expose(vec![0; 50_000], Rights::Write).unwrap();
    let (peer, key) = (world.peer(0, 1), region.key());
    world.endpoints[1].take_notices(9);
    world.endpoints[0].write_with_notice(peer, key, 1, bytes(1, 50_000), 1, 1).unwrap();
    world.endpoints[0].write_with_notice(peer, key, 0, bytes(2, 50_000), 2, 2).unwrap();
    let done = world.next(1);
    assert!(seen(&region) == bytes(2, 50_000));
    let notice = done.result.unwrap();
    assert_eq!((done.kind, done.token), (Kind::Notice, 9));
    assert_eq!((notice.peer, notice.len, notice.data), (world.peer(1, 0), 50_000, Some(2)));
    assert!(world.next(0).result.is_err() && world.next(0).result.is_ok());
    drop(region);
    world.finish("notice");
}

#[test]
fn unread_notices_hold_back_only_further_notices() {
    let mut world = World::pair(Offload::Auto);
    let region = world.endpoints[1].expose(vec![0; 8], Rights::Write).unwrap();
    let (peer, key) = (world.peer(0, 1), region.key());
    for data in 0..10_000 {
        world.endpoints[0].write_with_notice(peer, key, 0, vec![1], data, 0).unwrap();
    }
    world.run_until(|world| world.completions[0].len() == 4096);
    world.settle();
    assert_eq!(world.completions[0].len(), 4096);
    world.endpoints[1].receive(Selector::any(), vec![0; 1], 7).unwrap();
    world.endpoints[0].inject(peer, 0, b"x").unwrap();
    assert_eq!(world.next(1).token, 7);

    world.endpoints[1].take_notices(0);
    world.run_until(|world| world.completions.iter().all(|own| own.len() == 10_000));
    let data = world.completions[1].iter().map(|done| done.result.as_ref().unwrap().data);
    assert!(data.eq((0..10_000).map(Some)));
    drop(region);
    world.finish("notices");
}

#[test]
fn where_a_child_would_lose_mapped_pages_no_shared_page_is_mapped() {
    let old_kernel = super::config(|config| config.hides_pages = true);
    for offload in [Offload::Auto, Offload::Always] {
        let mut world = World::pair_of(&old_kernel, &crate::Endpoint::builder().offload(offload));
        let len = 1 << 20;
        world.endpoints[0].receive(crate::Selector::any(), vec![0; len], 0).unwrap();
        world.endpoints[1].send(world.peer(1, 0), 0, bytes(0, len), 0).unwrap();
        for who in 0..2 {
            world.next(who).result.unwrap();
            assert_eq!(world.endpoints[who].stats().mappings, 0);
        }
        let endpoint = &world.endpoints[0];
        let refused = endpoint.expose(vec![0; 100], Rights::Read).unwrap_err();
        assert!(refused.error.to_string().contains("Context::allocate"));
        endpoint.expose(endpoint.allocate(100).unwrap(), Rights::Read).unwrap();
        world.finish("old kernel");
    }
}
