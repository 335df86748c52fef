//! Ways in which other tagged-messaging stacks have failed their users.

use std::time::Duration;

use tagwire::{Buffer, Endpoint, Error, Header, Limit, Offload, Selector};
use tagwire_emulator::{Fault, Race};
use tagwire_trials::World;

use crate::{
    POLICIES, close, expect, expect_loss, nic, pass, receive, send, settle, star, world_of,
};

/// Runs `case` with the NICs stopped after each number of steps in turn.
fn at_each_step(steps: u64, offload: Offload, case: impl Fn(&mut World, &dyn Fn(&mut World))) {
    // With no steps the seed alone decides a race, so that case gets several.
    for (seed, count) in (0..).zip([0; 8].into_iter().chain(1..steps)) {
        let mut world = star(seed, 2, offload);
        case(&mut world, &|world| (0..count).for_each(|_| _ = world.simulation.step()));
        close(world);
    }
}

#[test]
fn receives_posted_between_the_packets_of_an_unexpected_message_each_match_once() {
    at_each_step(16, Offload::Always, |world, advance| {
        let peer = world.peer(1, 0);
        // Registering a buffer would let the NICs run on.
        world.send(1, peer, 0x101, 8192, false).unwrap();
        advance(world);
        let selector = Selector::tag(1).ignore(0xf00);
        let [first, second] = [(); 2].map(|()| world.receive(0, selector, 8192, false).unwrap().0);
        world.send(1, peer, 0x201, 8192, false).unwrap();
        expect(world, first, 0x101, 8192);
        expect(world, second, 0x201, 8192);
    });
}

#[test]
fn a_listed_receive_that_software_must_finish_stays_mapped_until_it_has() {
    let mut world = star(1, 2, Offload::Always);
    let before = world.nics[0].audit().mappings;
    let (token, _) = world.receive(0, Selector::tag(1), 300_000, false).unwrap();
    settle(&mut world);
    assert_eq!(world.nics[0].audit().mappings, before + 1);
    // The NIC leaves a message that does not fit to the host.
    send(&mut world, 1, 0, 1, 300_001);
    let record = world.finish(token);
    assert!(matches!(record.result, Err(Error::Truncated { .. })));
    assert!(record.bytes == World::contents(1, 300_000));
    let stats = world.endpoints[0].stats();
    assert_eq!((stats.matched_hardware, stats.pinned_bytes), (1, 0));
    assert_eq!(world.nics[0].audit().mappings, before);
    close(world);
}

#[test]
fn a_small_message_into_a_large_listed_buffer_brings_exactly_its_bytes() {
    let mut world = star(1, 2, Offload::Always);
    for len in 0..=128 {
        let token = receive(&mut world, 0, Selector::any(), 64 << 10);
        settle(&mut world);
        send(&mut world, 1, 0, len as u64, len);
        expect(&mut world, token, len as u64, len);
        assert!(world.record(token).unwrap().bytes[len..].iter().all(|&byte| byte == 0));
    }
    assert_eq!(world.endpoints[0].stats().matched_hardware, 129);
    close(world);
}

#[test]
fn all_to_all_pairs_alike_with_lists_of_0_1_and_127_tags() {
    const SIZES: [usize; 5] = [20_000, 0, 8192, 100, 300_000];
    for (tags, race) in [0, 1, 127]
        .into_iter()
        .flat_map(|tags| [(tags, Race::ParkNewEntries), (tags, Race::SuspendWholeList)])
    {
        let mut config = nic("");
        (config.tags, config.race) = (tags, race);
        let mut world = world_of(1, vec![config; 4], &Endpoint::builder().offload(Offload::Always));
        let mut awaited = Vec::new();
        for (tag, len) in (0..).zip(SIZES) {
            for (from, to) in (0..16).map(|pair| (pair / 4, pair % 4)) {
                send(&mut world, from, to, tag, len);
                let selector = Selector::any().from(world.peer(from, to));
                awaited.push((receive(&mut world, from, selector, len), tag, len));
            }
        }
        awaited.into_iter().for_each(|(token, tag, len)| expect(&mut world, token, tag, len));
        close(world);
    }
}

#[test]
fn a_strangers_first_message_may_be_large_and_unexpected() {
    let mut world = world_of(1, [nic(""), nic("")], &Endpoint::builder());
    send(&mut world, 1, 0, 1, 400_000);
    assert!(world.run_until(|world| world.endpoints[0].stats().unexpected == 1));
    let token = receive(&mut world, 0, Selector::any(), 400_000);
    expect(&mut world, token, 1, 400_000);
    close(world);
}

#[test]
fn a_cancel_before_during_or_after_the_match_gives_one_completion_and_loses_no_message() {
    for (offload, len) in POLICIES.into_iter().flat_map(|offload| [(offload, 8), (offload, 40_000)])
    {
        let outcomes = std::cell::Cell::new([0; 2]);
        at_each_step(40, offload, |world, advance| {
            let (token, request) = world.receive(0, Selector::any(), len, true).unwrap();
            settle(world);
            send(world, 1, 0, 1, len);
            advance(world);
            world.poll(0);
            // It is asked twice, and also of an endpoint that does not know the receive.
            [1, 0, 0].into_iter().for_each(|who| world.endpoints[who].cancel(request));
            let cancelled = matches!(world.finish(token).result, Err(Error::Cancelled));
            let taker = if cancelled { receive(world, 0, Selector::any(), len) } else { token };
            expect(world, taker, 1, len);
            let mut counts = outcomes.get();
            counts[usize::from(cancelled)] += 1;
            outcomes.set(counts);
        });
        assert!(!outcomes.get().contains(&0), "{offload}, {len} bytes: {outcomes:?}");
    }
}

#[test]
fn a_cancel_during_a_stalled_read_leaves_one_normal_completion_and_no_late_write() {
    for offload in POLICIES {
        let nics = [nic("link-down@12/1s"), nic("")];
        let mut world = world_of(1, nics, &Endpoint::builder().offload(offload));
        let (token, request) = world.receive(0, Selector::any(), 200_000, true).unwrap();
        send(&mut world, 1, 0, 1, 200_000);
        assert!(world.run_until(|world| world.nics[0].injected(Fault::LinkDown) == 1));
        settle(&mut world);
        world.endpoints[0].cancel(request);
        settle(&mut world);
        assert!(world.record(token).is_none());
        expect(&mut world, token, 1, 200_000);
        close(world);
    }
}

#[test]
fn an_empty_send_matches_by_its_tag_with_no_vector_or_an_empty_one() {
    for offload in POLICIES {
        let mut world = star(1, 2, offload);
        let empties = [
            Buffer::vectored([[0u8; 0]; 0].map(Vec::from)),
            Buffer::vectored([vec![]]),
            Buffer::default(),
        ];
        for (tag, empty) in (0..).zip(empties) {
            let token = receive(&mut world, 0, Selector::tag(tag), 9000);
            let (peer, header) = (world.peer(1, 0), Header::tag(tag));
            world
                .post(1, &[], false, |sender, _, token| sender.send(peer, header, empty, token))
                .unwrap();
            expect(&mut world, token, tag, 0);
        }
        close(world);
    }
}

#[test]
fn a_probe_of_an_empty_message_says_all_that_its_receive_will() {
    let mut world = star(1, 2, Offload::Always);
    world.endpoints[1].inject(world.peer(1, 0), Header::tag(5).data(77), &[]).unwrap();
    settle(&mut world);
    let probed = world.endpoints[0].probe(Selector::any()).unwrap().unwrap();
    assert_eq!(
        (probed.peer, probed.tag, probed.len, probed.data),
        (world.peer(0, 1), 5, 0, Some(77))
    );
    let token = receive(&mut world, 0, Selector::any(), 8);
    assert_eq!(*world.finish(token).result.as_ref().unwrap(), probed);
    close(world);
}

#[test]
fn a_loop_of_probes_finds_a_late_message_though_completions_are_always_waiting() {
    let mut world = world_of(1, [nic("delay=100%/5ms"), nic("")], &Endpoint::builder());
    send(&mut world, 1, 0, 1, 8);
    let found = (0..5000).any(|_| {
        let (_, request) = world.receive(0, Selector::tag(2), 0, false).unwrap();
        world.endpoints[0].cancel(request);
        let found = world.endpoints[0].probe(Selector::tag(1)).unwrap();
        assert!(world.poll(0));
        world.poll(1);
        found.is_some()
    });
    assert!(found);
    close(world);
}

#[test]
fn a_wildcard_posted_after_a_claim_gets_the_next_message() {
    for (offload, len) in POLICIES.into_iter().flat_map(|offload| [(offload, 8), (offload, 40_000)])
    {
        let mut world = star(1, 2, offload);
        send(&mut world, 1, 0, 1, len);
        settle(&mut world);
        let claim = world.endpoints[0].claim(Selector::any()).unwrap().unwrap();
        let wildcard = receive(&mut world, 0, Selector::any(), len);
        send(&mut world, 1, 0, 2, len);
        expect(&mut world, wildcard, 2, len);
        let take = |_: &Endpoint, buffer, token| {
            claim.receive(buffer, token);
            Ok(())
        };
        let (claimed, ()) = world.post(0, &vec![0; len], false, take).unwrap();
        expect(&mut world, claimed, 1, len);
        close(world);
    }
}

#[test]
fn a_receive_from_anyone_still_minds_the_tag() {
    for offload in POLICIES {
        let mut world = star(1, 2, offload);
        let token = receive(&mut world, 0, Selector::tag(1), 8);
        [2, 1].into_iter().for_each(|tag| _ = send(&mut world, 1, 0, tag, 8));
        expect(&mut world, token, 1, 8);
        close(world);
    }
}

#[test]
fn two_hundred_thousand_messages_keep_their_order_from_just_below_every_wrap() {
    const BURST: u64 = 100;
    let mut config = nic("");
    config.origin = 5u32.wrapping_neg();
    let world = world_of(1, vec![config; 2], &Endpoint::builder().offload(Offload::Always));
    let ([receiver, sender], peer) = ([0, 1].map(|who| &world.endpoints[who]), world.peer(1, 0));
    let until = |done: &mut dyn FnMut() -> bool| {
        assert!((0..100_000).any(|_| (sender.poll(), done()).1), "the messages have stalled");
    };
    for burst in 0..200_000 / BURST {
        let mut numbers = burst * BURST..(burst + 1) * BURST;
        let post = || {
            numbers
                .clone()
                .for_each(|n| _ = receiver.receive(Selector::tag(1), vec![0; 8], n).unwrap())
        };
        if burst % 2 == 0 {
            post();
            while world.simulation.step() {}
        }
        numbers.clone().for_each(|n| sender.inject(peer, 1, &n.to_le_bytes()).unwrap());
        if burst % 2 == 1 {
            until(&mut || (receiver.poll(), receiver.stats().waiting_messages == BURST).1);
            post();
        }
        until(&mut || {
            if let Some(done) = receiver.poll() {
                assert_eq!(done.bytes().unwrap(), done.token.to_le_bytes());
                numbers.next();
            }
            numbers.is_empty()
        });
    }
    let stats = receiver.stats();
    assert!(stats.unexpected == 100_000 && stats.matched_hardware > 1 << 16, "{stats:?}");
    close(world);
}

#[test]
fn a_thousand_sends_that_nobody_reads_are_refused_or_complete_once_each() {
    for (limit, expected) in [(16, 16), (1 << 20, 1000)] {
        let mut world = world_of(1, [nic(""), nic("")], &Endpoint::builder().send_limit(limit));
        let (peer, mut accepted) = (world.peer(1, 0), Vec::new());
        for tag in 0..1000 {
            match world.send(1, peer, tag, 8, false) {
                Ok(token) => accepted.push(token),
                Err(error) => assert!(matches!(error, Error::TryAgain(Limit::Sends))),
            }
            // Probing makes progress, and reads nothing.
            world.endpoints.iter().for_each(|endpoint| _ = endpoint.probe(Selector::untagged()));
        }
        assert_eq!(accepted.len(), expected);
        accepted.into_iter().for_each(|token| assert!(world.finish(token).result.is_ok()));
        close(world);
    }
}

#[test]
fn a_rendezvous_whose_receiver_dies_after_acknowledging_it_fails_within_eleven_seconds() {
    let mut world = star(1, 2, Offload::Auto);
    let sent = send(&mut world, 1, 0, 1, 40_000);
    settle(&mut world);
    assert_eq!(world.endpoints[0].stats().waiting_messages, 1);
    world.nics[0].strike(Fault::Vanish);
    world.patience = Duration::from_secs(11);
    expect_loss(&mut world, sent);
}

#[test]
fn a_peer_that_dies_in_mid_transfer_fails_only_its_own_operations() {
    for (offload, turns) in
        POLICIES.into_iter().flat_map(|offload| (0..6).map(move |turns| (offload, turns)))
    {
        let mut world = star(turns, 3, offload);
        let [doomed, spared] = [1, 2].map(|other| {
            let selectors = [Selector::any().from(world.peer(0, other)), Selector::any()];
            let receives = [(0, selectors[0]), (other, selectors[1])];
            receives.map(|(who, selector)| receive(&mut world, who, selector, 500_000))
        });
        let pairs = [(0, 1), (1, 0), (0, 2), (2, 0)];
        let sends = pairs.map(|(from, to)| send(&mut world, from, to, 1, 500_000));
        (0..turns).for_each(|_| _ = world.turn());
        world.nics[1].strike(Fault::Vanish);
        [doomed[0], sends[0]].into_iter().for_each(|token| expect_loss(&mut world, token));
        spared.into_iter().for_each(|token| expect(&mut world, token, 1, 500_000));
        pass(&mut world, 2, 0, 2, 8);
        world.close();
    }
}
