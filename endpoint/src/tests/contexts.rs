//! Shared and named contexts.

use tagwire_emulator::Config;

use super::{World, bytes};
use crate::{Endpoint, Error, Header, Limit, Offload, PeerFailure, Selector};

const POLICIES: [Offload; 3] = [Offload::Auto, Offload::Always, Offload::Off];

#[test]
fn each_completion_comes_where_it_was_posted_though_other_contexts_are_never_polled() {
    for (offload, len) in POLICIES.into_iter().flat_map(|it| [(it, 8), (it, 300_000)]) {
        let world = World::pair(offload);
        let contexts: Vec<_> = (0..4).map(|_| world.endpoints[0].share()).collect();
        for tag in 0..12 {
            contexts[tag as usize % 4].receive(Selector::tag(tag), vec![0; len], tag).unwrap();
        }
        let (sender, peer) = (&world.endpoints[1], world.peer(1, 0));
        (0..12).rev().for_each(|tag| sender.send(peer, tag, bytes(tag, len), tag).unwrap());
        // Only the last context makes progress at the receiver, until all sends are done.
        let (mut sent, mut last) = (0, Vec::new());
        assert!((0..super::PATIENCE).any(|_| {
            sent += sender.poll_many(&mut Vec::new(), 12);
            contexts[3].poll_many(&mut last, 3);
            (sent, last.len()) == (12, 3)
        }));
        world.idle();
        for (number, context) in (0..).zip(&contexts) {
            let mut batch = if number == 3 { std::mem::take(&mut last) } else { Vec::new() };
            context.poll_many(&mut batch, usize::MAX);
            batch.sort_by_key(|done| done.token);
            assert!(batch.iter().map(|done| done.token).eq([number, number + 4, number + 8]));
            assert!(batch.iter().all(|done| done.bytes().unwrap() == bytes(done.token, len)));
        }
        assert!(world.endpoints[0].poll().is_none());
        drop(contexts);
        world.finish("shared contexts");
    }
}

#[test]
fn an_untagged_message_takes_the_oldest_receive_of_any_context() {
    let world = World::pair(Offload::Always);
    let contexts = [(); 3].map(|()| world.endpoints[0].share());
    let order = [2, 0, 2, 1, 0];
    contexts[1].receive(Selector::any(), vec![0; 1], 99).unwrap();
    for (n, context) in (0..).zip(order) {
        contexts[context].receive(Selector::untagged(), vec![0; 1], n).unwrap();
    }
    for (n, context) in (0..).zip(order) {
        world.endpoints[1].inject(world.peer(1, 0), Header::untagged(), &[n]).unwrap();
        let done = world.until(|| contexts[context].poll());
        assert_eq!((done.token, done.bytes().unwrap()), (n.into(), &[n][..]));
    }
    drop(contexts);
    world.finish("untagged");
}

#[test]
fn each_context_has_its_own_receive_limit_and_reports_the_room_left() {
    let builder = Endpoint::builder().receive_limit(2).send_limit(3);
    let world = World::pair_of(&Config::default(), &builder);
    let (first, peer) = (&world.endpoints[0], world.peer(0, 1));
    let second = first.share();
    assert_eq!((second.limits().receives, second.limits().sends), (2, 3));
    for context in [first, &second] {
        for room in (0..2).rev() {
            context.receive(Selector::any(), vec![], 0).unwrap();
            assert_eq!(context.receive_room(), room);
        }
        let refused = context.receive(Selector::any(), vec![], 0).unwrap_err();
        assert!(matches!(refused.error, Error::TryAgain(Limit::Receives)));
    }
    for (context, room) in [(&second, 2), (first, 1), (&second, 0)] {
        context.send(peer, 0, vec![], 0).unwrap();
        assert_eq!(first.send_room(peer), room);
    }
    assert!(first.send(peer, 0, vec![], 0).is_err());
    world.idle();
    let stats = first.stats();
    assert_eq!((stats.again_receives, stats.again_sends), (2, 1));
    assert_eq!((stats.posted_receives, stats.unread_completions, stats.connections), (4, 3, 1));
    let theirs = world.endpoints[1].stats();
    assert_eq!((theirs.waiting_messages, theirs.held_bytes), (3, 3 * 128));
    drop(second);
    assert_eq!((first.send_room(peer), first.stats().posted_receives_peak), (2, 4));
    world.finish("room");
}

#[test]
fn a_dropped_context_gives_up_its_receives_and_its_sends_go_on() {
    for offload in POLICIES {
        let mut world = World::pair(offload);
        let context = world.endpoints[0].share();
        context.receive(Selector::any(), vec![0; 300_000], 1).unwrap();
        context.send(world.peer(0, 1), 5, bytes(5, 300_000), 2).unwrap();
        drop(context);
        world.endpoints[0].receive(Selector::any(), vec![0; 8], 3).unwrap();
        world.endpoints[1].inject(world.peer(1, 0), 0, b"for 3").unwrap();
        assert_eq!(world.next(0).token, 3);
        world.endpoints[1].receive(Selector::any(), vec![0; 300_000], 4).unwrap();
        assert!(world.next(1).bytes().unwrap() == bytes(5, 300_000));
        world.finish("dropped");
    }
}

#[test]
fn a_context_that_outlasts_its_endpoint_gets_its_completions_and_accepts_no_more() {
    let mut world = World::pair(Offload::Always);
    let (context, peer) = (world.endpoints[1].share(), world.peer(1, 0));
    let request = context.receive(Selector::any(), vec![7; 20_000], 1).unwrap();
    world.endpoints.remove(1).close().unwrap();
    context.cancel(request);
    let done = context.poll().unwrap();
    assert!(matches!(done.result, Err(Error::Closed)) && *done.buffer == [7; 20_000]);
    assert!(context.poll().is_none());
    assert!(matches!(context.inject(peer, 0, &[]), Err(Error::Closed)));
    assert!(matches!(context.probe(Selector::any()), Err(Error::Closed)));
}

#[test]
fn senders_choose_among_named_contexts_and_are_told_apart_by_theirs() {
    for offload in POLICIES {
        let builder = Endpoint::builder().offload(offload).named_contexts(3);
        let world = World::pair_of(&Config::default(), &builder);
        let named = |who: usize, number| world.endpoints[who].named(number).unwrap();
        assert!(world.endpoints[0].named(3).is_none());
        // Each context of endpoint 1 hears from each of both endpoints, itself included.
        for (sender, from, to) in (0..18).map(|n| (n / 9, n / 3 % 3, n % 3)) {
            let (source, id) = (world.peer(1, sender).at(from), (from * 3 + to) as u64);
            named(sender, from).send(world.peer(sender, 1).at(to), 1, bytes(id, 9000), 0).unwrap();
            let selector = if to == 1 { Selector::any() } else { Selector::any().from(source) };
            let reader = named(1, to).share();
            reader.receive(selector, vec![0; 9000], 0).unwrap();
            let done = world.until(|| reader.poll());
            assert!(done.bytes().unwrap() == bytes(id, 9000));
            assert_eq!(done.result.unwrap().peer, source);
            world.until(|| named(sender, from).poll()).result.unwrap();
        }
        let stats = world.endpoints[1].stats();
        assert_eq!(stats.matched_hardware + stats.matched_software, 18);

        named(0, 2).send(world.peer(0, 1).at(3), 0, vec![], 0).unwrap();
        let error = world.until(|| named(0, 2).poll()).result.unwrap_err();
        assert!(matches!(error, Error::Peer { cause: PeerFailure::NoSuchContext, .. }));
        world.finish("named contexts");
    }
}

#[test]
fn a_token_cancels_one_receive_of_its_own_context() {
    for (offload, depth) in [(Offload::Off, 3), (Offload::Off, 500), (Offload::Always, 500)] {
        let mut world = World::pair(offload);
        let other = world.endpoints[0].share();
        other.receive(Selector::tag(1), vec![0; 8], depth).unwrap();
        for round in 0..4 {
            let tokens = (0..depth).map(|token| token + round * 1000);
            for token in tokens.clone().chain(tokens.clone()) {
                world.endpoints[0].receive(Selector::tag(token), vec![0; 8], token).unwrap();
            }
            assert!(!world.endpoints[0].cancel_token(depth));
            for token in tokens.rev() {
                for _ in 0..2 {
                    assert!(world.endpoints[0].cancel_token(token));
                    let done = world.next(0);
                    assert!(done.token == token && matches!(done.result, Err(Error::Cancelled)));
                }
                assert!(!world.endpoints[0].cancel_token(token));
            }
        }
        drop(other);
        world.finish("tokens");
    }
}

#[test]
fn completions_are_given_until_the_reader_has_enough() {
    let world = World::pair(Offload::Off);
    let endpoint = &world.endpoints[0];
    for token in 0..5 {
        endpoint.cancel(endpoint.receive(Selector::any(), vec![], token).unwrap());
    }
    for expected in [&[0, 1, 2][..], &[3, 4], &[]] {
        let mut tokens = Vec::new();
        endpoint.poll_each(|done| (tokens.push(done.token), tokens.len() < 3).1);
        assert_eq!(tokens, expected);
    }
    world.finish("each");
}

#[test]
fn a_reader_that_panics_loses_only_the_completion_that_it_had() {
    let world = World::pair(Offload::Off);
    let endpoint = &world.endpoints[0];
    for token in 0..2 {
        endpoint.cancel(endpoint.receive(Selector::any(), vec![], token).unwrap());
    }
    let read = std::panic::AssertUnwindSafe(|| endpoint.poll_each(|_| panic!("in the reader")));
    assert!(std::panic::catch_unwind(read).is_err());
    assert_eq!(endpoint.poll().unwrap().token, 1);
    world.finish("panic");
}
