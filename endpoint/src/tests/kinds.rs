//! Untagged, vectored and synchronous messages, remote data, wide tags, and buffers for many.

use tagwire_emulator::Config;

use super::{World, buffer, bytes, contents, vectored};
use crate::{Buffer, Endpoint, Error, Header, Kind, MAX_TAG, Offload, PeerFailure, Selector};

const SIZES: [usize; 6] = [0, 8, 1000, 8192, 50_000, 300_000];

#[test]
fn remote_data_shows_in_a_probe_and_tagged_and_untagged_messages_keep_apart() {
    let mut world = World::pair(Offload::Always);
    let (to, from) = (world.peer(1, 0), world.peer(0, 1));
    for (len, registered) in SIZES.into_iter().flat_map(|len| [(len, false), (len, true)]) {
        let kinds = [
            (Header::tag(0).data(u32::MAX), Selector::any(), Some(u32::MAX)),
            (Header::untagged().data(0), Selector::untagged(), Some(0)),
            (Header::untagged(), Selector::untagged().from(from), None),
        ];
        for (id, (header, ..)) in (0..).zip(kinds) {
            let sender = &world.endpoints[1];
            sender.send(to, header, buffer(sender, bytes(id, len), registered), 0).unwrap();
        }
        world.idle();
        for id in [1, 2, 0] {
            let (receiver, (_, selector, data)) = (&world.endpoints[0], kinds[id]);
            let probed = receiver.probe(selector).unwrap().unwrap();
            assert_eq!((probed.data, probed.len, probed.tagged), (data, len, id == 0));
            receiver.receive(selector, buffer(receiver, vec![0; len], registered), 0).unwrap();
            let done = world.next(0);
            assert!(done.bytes().unwrap() == bytes(id as u64, len));
            assert_eq!(done.result.unwrap(), probed);
        }
    }
    world.finish("remote data");
}

#[test]
fn wide_remote_data_arrives_whole_whoever_matches_and_nothing_past_the_message_is_written() {
    // The third would pass for an announcement's immediate.
    const VALUES: [u64; 4] = [0x1_0000_0007, u64::MAX, 0xa7c3_5e18_0000_0001, 5];
    for (offload, is_expected) in
        [(Offload::Always, true), (Offload::Always, false), (Offload::Off, true)]
    {
        let mut world = World::pair(offload);
        world.deliver((1, world.peer(1, 0)), 0, 8);
        let (to, before) = (world.peer(1, 0), world.endpoints[0].stats().matched_hardware);
        let lens = [0, 7, 8, 1000, 50_000];
        for (len, data) in lens.into_iter().flat_map(|len| VALUES.map(|data| (len, data))) {
            let [receiver, sender] = &world.endpoints[..] else { unreachable!() };
            let receive = || {
                receiver
                    .receive(Selector::tag(1), buffer(receiver, vec![9; 60_000], true), 0)
                    .unwrap()
            };
            is_expected.then(receive);
            world.idle();
            let header = Header::tag(1).wide_data(data);
            match len {
                ..=8 => sender.inject(to, header, &bytes(data, len)).unwrap(),
                _ => sender.send(to, header, buffer(sender, bytes(data, len), true), 0).unwrap(),
            }
            if !is_expected {
                let probed = world.until(|| receiver.probe(Selector::any()).unwrap());
                assert_eq!((probed.wide_data(), probed.len), (Some(data), len));
                receive();
            }
            let done = world.next(0);
            let message = done.result.unwrap();
            assert_eq!((message.wide_data(), message.data), (Some(data), Some(data as u32)));
            assert!(
                message.len == len
                    && *done.buffer == [bytes(data, len), vec![9; 60_000 - len]].concat()
            );
        }
        let by_nic = world.endpoints[0].stats().matched_hardware - before;
        assert_eq!(by_nic, if is_expected && offload == Offload::Always { 20 } else { 0 });
        world.finish("wide remote data");
    }
}

#[test]
fn a_synchronous_send_completes_only_once_it_is_received() {
    for offload in [Offload::Always, Offload::Off] {
        let mut world = World::pair(offload);
        let (peer, header) = (world.peer(1, 0), Header::tag(1).synchronous());
        for len in SIZES {
            world.endpoints[1].send(peer, header, bytes(1, len), 0).unwrap();
            world.idle();
            assert_eq!(world.endpoints[0].probe(Selector::any()).unwrap().unwrap().len, len);
            assert!(world.endpoints[1].poll().is_none());
            world.endpoints[0].receive(Selector::any(), vec![0; len], 0).unwrap();
            world.next(1).result.unwrap();
            assert!(world.next(0).bytes().unwrap() == bytes(1, len));
        }
        assert!(matches!(world.endpoints[1].inject(peer, header, &[]), Err(Error::Invalid(_))));
        world.finish("synchronous");
    }
}

#[test]
fn a_vectored_message_is_its_parts_end_to_end_however_the_receiver_divides_it() {
    let mut world = World::pair(Offload::Always);
    for len in SIZES {
        let nested = Buffer::vectored([vectored(&vec![0; len / 2]), vec![0; len / 2 + 5].into()]);
        world.endpoints[0].receive(Selector::any(), nested, 0).unwrap();
        world.endpoints[1].send(world.peer(1, 0), 0, vectored(&bytes(3, len)), 0).unwrap();
        let done = world.next(0);
        assert_eq!(done.result.as_ref().unwrap().len, len);
        assert!(len == 0 || matches!(done.bytes(), Err(Error::Invalid(_))));
        assert!(contents(&done.buffer) == [bytes(3, len), vec![0; 5]].concat());
        assert!(world.next(1).buffer.into_vec() == bytes(3, len));
    }
    world.finish("vectored");
}

#[test]
fn wide_tags_keep_all_64_bits_and_narrow_endpoints_refuse_them() {
    let builder = Endpoint::builder().offload(Offload::Always);
    let mut world = World::pair_of(&Config::default(), &builder.clone().wide_tags(true));
    let (to, from) = (world.peer(1, 0), world.peer(0, 1));
    let tags = [5, 5 | 1 << 63, 5 | 1 << 56, u64::MAX];
    for (n, tag) in (0..).zip(tags) {
        let selector = if n < 2 { Selector::tag(tag) } else { Selector::tag(tag).from(from) };
        world.endpoints[0].receive(selector, vec![0; 8], tag).unwrap();
    }
    world.idle();
    for tag in tags.into_iter().rev() {
        world.endpoints[1].inject(to, tag, &[]).unwrap();
        let done = world.next(0);
        assert_eq!((done.token, done.result.unwrap().tag), (tag, tag));
        world.idle();
    }
    let stats = world.endpoints[0].stats();
    assert_eq!((stats.matched_hardware, stats.declined_source), (2, 2));

    world.add(Config::default(), builder).unwrap();
    let (narrow, wide) = (&world.endpoints[2], world.peer(2, 0));
    assert_eq!((narrow.limits().tag, world.endpoints[0].limits().tag), (MAX_TAG, u64::MAX));
    assert!(matches!(narrow.inject(wide, MAX_TAG + 1, &[]), Err(Error::TagTooWide(_))));
    narrow.send(wide, 5, vec![], 0).unwrap();
    let error = world.next(2).result.unwrap_err();
    assert!(matches!(error, Error::Peer { cause: PeerFailure::TagWidth, .. }));
    world.finish("wide tags");
}

#[test]
fn a_buffer_for_many_is_filled_in_order_and_released_after_its_last_message() {
    const ROOM: usize = 64 << 10;
    for seed in 0..200 {
        let (mut rng, mut world) = (fastrand::Rng::with_seed(seed), World::pair(Offload::Auto));
        let (least, peer) = ([0, 100, 20_000][rng.usize(..3)], world.peer(1, 0));
        let lens: Vec<_> = (0..30).map(|_| [0, 5, 999, 9000, 30_000][rng.usize(..5)]).collect();
        // What goes where, by the rules alone.
        let (mut places, mut current, mut used) = (Vec::new(), 0, 0);
        for &len in &lens {
            if used + len > ROOM || ROOM - used < least.max(1) {
                (current, used) = (current + 1, 0);
            }
            places.push((current, used));
            used += len.max(1).next_multiple_of(8);
        }

        let (mut sent, mut starts, mut last) = (0, Vec::new(), None);
        while sent < lens.len() || starts.len() <= current {
            if rng.u8(..4) == 0 && starts.len() <= current {
                let whole = buffer(&world.endpoints[0], vec![0; ROOM], rng.bool());
                let token = starts.len() as u64;
                starts.push(whole.as_ptr());
                last = Some(world.endpoints[0].receive_many(whole, least, token).unwrap());
            } else if let Some(&len) = lens.get(sent) {
                let payload = buffer(&world.endpoints[1], bytes(sent as u64, len), rng.bool());
                let header = Header::untagged().data(sent as u32);
                world.endpoints[1].send(peer, header, payload, 0).unwrap();
                sent += 1;
            }
            (0..rng.usize(..30)).for_each(|_| world.turn());
        }
        world.until(|| (world.endpoints[0].stats().matched_software == 30).then_some(()));
        world.endpoints[0].cancel(last.unwrap());

        let mut pieces = 0;
        for _ in 0..=30 + current {
            let done = world.next(0);
            let start = starts[done.token as usize];
            if done.kind == Kind::Release {
                let whole = done.buffer.reclaim().expect("its pieces came before, and are dropped");
                assert_eq!((whole.as_ptr(), whole.len()), (start, ROOM), "seed {seed}");
                continue;
            }
            let id = done.result.as_ref().unwrap().data.unwrap() as usize;
            let place = (done.token as usize, done.buffer.as_ptr().addr() - start.addr());
            assert_eq!(place, places[id], "seed {seed}");
            assert!(*done.buffer == bytes(id as u64, lens[id]), "seed {seed}");
            assert!(done.buffer.reclaim().is_err());
            pieces += 1;
        }
        assert_eq!((pieces, world.endpoints[0].receive_room()), (30, 1 << 20), "seed {seed}");
        world.finish(&format!("seed {seed}"));
    }
}

#[test]
fn a_message_longer_than_a_whole_buffer_for_many_is_cut_and_says_so() {
    let mut world = World::pair(Offload::Auto);
    world.endpoints[0].receive_many(vec![0; 100], 0, 0).unwrap();
    world.endpoints[1].send(world.peer(1, 0), Header::untagged(), bytes(1, 500), 0).unwrap();
    let [piece, release] = [(); 2].map(|()| world.next(0));
    assert!(matches!(piece.result, Err(Error::Truncated { capacity: 100, .. })));
    assert!(*piece.buffer == bytes(1, 500)[..100] && release.kind == Kind::Release);
    world.finish("cut");
}
