//! Streams of short messages between warm endpoints.

use rustix::event::{PollFd, PollFlags};
use tagwire_emulator::{Config, Fault};

use super::{World, buffer, bytes};
use crate::engine::Engine;
use crate::{
    Context, Endpoint, Error, Header, Kind, Limit, Offload, PeerFailure, Request, Selector,
};

/// Messages until a sender has all the credit that it will get.
const WARM_UP: u64 = 8;

/// Endpoint 1 sends, and endpoint 0 receives.
impl World {
    /// A pair that has passed some messages.
    fn warm(config: &Config, builder: &crate::Builder) -> Self {
        let mut world = Self::pair_of(config, builder);
        (0..WARM_UP).for_each(|_| world.pass_one(0));
        world
    }

    fn plain() -> Self {
        Self::warm(&Config::default(), &Endpoint::builder().offload(Offload::Auto))
    }

    fn post(&self, tag: u64, token: u64) -> Request {
        self.endpoints[0]
            .receive(Selector::tag(tag).from(self.peer(0, 1)), vec![0; 8], token)
            .unwrap()
    }

    fn say(&self, tag: u64) {
        self.endpoints[1].inject(self.peer(1, 0), tag, &tag.to_le_bytes()).unwrap();
    }

    fn pass_one(&mut self, tag: u64) {
        self.post(tag, tag);
        self.say(tag);
        assert_eq!(self.next(0).bytes().unwrap(), tag.to_le_bytes());
    }
}

#[test]
fn every_short_length_arrives_whole_wherever_the_rings_wrap() {
    let mut world = World::plain();
    let to = world.peer(1, 0);
    for (turn, len) in (0..=300).chain([8191]).cycle().take(1200).enumerate() {
        let (sent, data) = (bytes(turn as u64, len), (len % 2 == 0).then_some(len as u32));
        let header = data.map_or(Header::tag(5), |data| Header::tag(5).data(data));
        world.endpoints[0].receive(Selector::any(), vec![0; len], 0).unwrap();
        if len <= crate::MAX_INJECT && turn % 3 > 0 {
            world.endpoints[1].inject(to, header, &sent).unwrap();
        } else {
            world.endpoints[1].send(to, header, sent.clone(), 7).unwrap();
            let done = world.next(1);
            assert_eq!((done.kind, done.token, done.bytes().unwrap()), (Kind::Send, 7, &sent[..]));
        }
        let received = world.next(0);
        assert_eq!(received.bytes().unwrap(), sent);
        assert_eq!(received.result.map(|it| (it.tag, it.data)).unwrap(), (5, data));
    }
    world.finish("lengths");
}

#[test]
fn a_request_cancels_its_own_receive_and_no_later_one() {
    let mut world = World::plain();
    let stale = world.post(1, 0);
    world.say(1);
    world.next(0).result.unwrap();
    // One of these has the stale request's number.
    let requests: Vec<_> = (0..300).map(|token| world.post(2, token)).collect();
    for request in [stale, requests[299], requests[3]] {
        world.endpoints[0].cancel(request);
    }
    world.settle();
    let cancelled = world.completions[0]
        .iter()
        .map(|it| (it.token, matches!(it.result, Err(Error::Cancelled))));
    assert_eq!(Vec::from_iter(cancelled), [(299, true), (3, true)]);
    world.finish("cancels");
}

#[test]
fn the_limit_and_the_counters_are_exact() {
    for limit in [5, 128, 200] {
        let mut world = World::warm(
            &Config::default(),
            &Endpoint::builder().offload(Offload::Auto).receive_limit(limit),
        );
        for _ in 0..3 {
            let post = || world.endpoints[0].receive(Selector::tag(1), vec![0; 8], 0);
            (0..limit).for_each(|_| _ = post().unwrap());
            assert!(matches!(post().unwrap_err().error, Error::TryAgain(Limit::Receives)));
            (0..limit).for_each(|_| world.say(1));
            (0..limit).for_each(|_| _ = world.next(0).result.unwrap());
        }
        let (stats, all) = (world.endpoints[0].stats(), WARM_UP + 3 * limit as u64);
        assert_eq!((stats.matched_software, stats.declined_small), (all, all));
        assert_eq!((stats.posted_receives, stats.posted_receives_peak), (0, limit as u64));
    }
}

#[test]
fn an_older_receive_takes_a_message_whose_like_has_passed_it_by() {
    for registered in [false, true] {
        let mut world = World::plain();
        let post_long = |world: &World, tag, token| {
            let long = buffer(&world.endpoints[0], vec![0; 9000], registered);
            world.endpoints[0].receive(Selector::tag(tag), long, token).unwrap();
        };
        post_long(&world, 9, 100);
        (0..20).for_each(|_| world.pass_one(1));
        post_long(&world, 1, 101);
        world.post(1, 102);
        world.post(9, 103);
        [1, 1, 9, 9].into_iter().for_each(|tag| world.say(tag));
        assert_eq!([(); 4].map(|()| world.next(0).token), [101, 102, 100, 103]);
        world.finish("order");
    }
}

#[test]
fn the_nics_list_stays_in_step_past_the_wrap_of_its_count() {
    let mut world = World::plain();
    for _ in 0..1100 {
        (0..64).for_each(|token| _ = world.post(1, token));
        (0..64).for_each(|_| world.say(1));
        (0..64).for_each(|token| assert_eq!(world.next(0).token, token));
    }
    let long = world.endpoints[0].allocate(9000).unwrap();
    world.endpoints[0].receive(Selector::tag(2), long, 0).unwrap();
    world.settle();
    world.say(2);
    world.next(0).result.unwrap();
    assert_eq!(world.endpoints[0].stats().matched_hardware, 1);
    world.finish("wrap");
}

#[test]
fn a_completion_comes_only_on_the_context_of_its_operation() {
    let mut world = World::plain();
    let (others, (from, to)) =
        ([0, 1].map(|who| world.endpoints[who].share()), (world.peer(0, 1), world.peer(1, 0)));
    for token in 0..50 {
        let (receiver, sender): (&Context, &Context) = match token % 3 {
            0 => (&others[0], &others[1]),
            _ => (&world.endpoints[0], &world.endpoints[1]),
        };
        receiver.receive(Selector::tag(1).from(from), vec![0; 8], token).unwrap();
        sender.send(to, 1, vec![0; 8], token).unwrap();
        world.run(&[0, 1], 20, |_| false);
    }
    world.settle();
    for (own, other) in world.completions.iter().zip(&others) {
        assert!(own.iter().map(|it| it.token).eq((0..50).filter(|token| token % 3 != 0)));
        assert!(std::iter::from_fn(|| other.poll()).map(|it| it.token).eq((0..50).step_by(3)));
    }
}

#[test]
fn a_short_receive_ends_with_its_peer() {
    let mut world = World::plain();
    world.post(1, 7);
    world.inspectors[1].strike(Fault::Fatal);
    assert!(world.run(&[0], 2_000_000, |world| !world.completions[0].is_empty()));
    let ended = world.completions[0].remove(0);
    assert!(matches!(
        (ended.token, ended.result),
        (7, Err(Error::Peer { cause: PeerFailure::Lost, .. }))
    ));
}

#[test]
fn a_closing_endpoint_starts_no_message() {
    let world = World::plain();
    world.endpoints[1].domain().with(Engine::begin_close);
    let (endpoint, to) = (&world.endpoints[1], world.peer(1, 0));
    assert!(matches!(endpoint.inject(to, 0, &[]), Err(Error::Closed)));
    assert!(matches!(endpoint.send(to, 0, vec![0; 8], 0).unwrap_err().error, Error::Closed));
}

#[test]
fn a_long_send_counts_as_a_poll_but_ends_no_hand_over() {
    let world = World::plain();
    let (endpoint, to) = (&world.endpoints[1], world.peer(1, 0));
    let before = endpoint.domain().polls();
    endpoint.send(to, 0, vec![0; 9000], 0).unwrap();
    assert_eq!(endpoint.domain().polls(), before + 1);
    endpoint.hand_over();
    endpoint.send(to, 0, vec![0; 9000], 0).unwrap();
    assert!(endpoint.domain().is_handed_over());
}

#[test]
fn a_tasks_own_polls_end_no_hand_over() {
    let world = World::plain();
    let endpoint = &world.endpoints[0];
    endpoint.hand_over();
    let task = |own: &Context| {
        own.poll_each(|_| true);
        assert!(own.poll().is_none() && own.probe(Selector::any())?.is_none());
        std::task::Poll::Ready(Ok(vec![1].into()))
    };
    endpoint.start(task, 0).unwrap();
    assert!(endpoint.domain().is_handed_over());
    assert_eq!(endpoint.poll().unwrap().bytes().unwrap(), [1]);
}

#[test]
fn closing_ends_receives_in_the_same_order_in_every_run() {
    let order = || {
        let world = World::plain();
        (0..100).for_each(|token| _ = world.post(1, token));
        world.endpoints[0].domain().with(Engine::begin_close);
        Vec::from_iter(std::iter::from_fn(|| world.endpoints[0].poll()).map(|it| it.token))
    };
    let first = order();
    assert!(first.len() == 100 && (0..3).all(|_| order() == first));
}

#[test]
fn one_poll_lets_a_descriptor_show_all_that_has_arrived() {
    let world = World::plain();
    let endpoint = &world.endpoints[0];
    let descriptor = endpoint.descriptor().unwrap();
    (0..2).for_each(|token| _ = world.post(1, token));
    (0..2).for_each(|_| world.say(1));
    while world.simulation.step() {}
    assert_eq!(endpoint.poll().unwrap().token, 0);
    let mut watched = [PollFd::new(&descriptor, PollFlags::IN)];
    assert_eq!(rustix::event::poll(&mut watched, Some(&Default::default())), Ok(1));
}
