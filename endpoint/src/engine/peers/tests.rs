//! Sides with no NIC and no clock. The test is their network, their firmware and their engine.

use zerocopy::IntoBytes;

use super::*;

const TIMEOUT: Duration = Duration::from_secs(60);
const LIMIT: usize = 2;
const HARD_CAP: usize = LIMIT + 8;

fn address(side: usize) -> Address {
    Address::new(crate::address::Destination { lid: 1, gid: [7; 16] }, side as u32, [side as u8; 6])
}

/// Something that will happen to one side, sooner or later.
#[derive(Clone, Copy)]
enum Event {
    Created(AssociationId),
    Connected(AssociationId),
    Destroyed(AssociationId),
    Hello(Hello),
}

struct Net {
    sides: Vec<Peers>,
    pending: Vec<(usize, Event)>,
    /// Every Hello that was sent, so that any can come again, however late.
    history: Vec<(usize, Hello)>,
    keepalives: usize,
    /// Those that do nothing and hear nothing.
    stopped: Vec<usize>,
    loss: f32,
    rng: fastrand::Rng,
    now: Duration,
}

impl Net {
    fn new(seed: u64, max_tags: &[u64]) -> Self {
        let side = |(number, &max_tag)| {
            let config = Config {
                rank: None,
                context: 0,
                max_connections: LIMIT,
                hard_cap: HARD_CAP,
                connect_timeout: Some(TIMEOUT),
                max_tag,
                unexpected_budget: 1 << 20,
                max_offers: 4,
                seed: seed << 8 | number as u64,
            };
            Peers::new(config, Arc::new(AddressTable::new(address(number))))
        };
        let (pending, history, keepalives, stopped, loss, now) = Default::default();
        let (sides, rng) =
            (max_tags.iter().enumerate().map(side).collect(), fastrand::Rng::with_seed(seed));
        Self { sides, pending, history, keepalives, stopped, loss, rng, now }
    }

    fn peer(&self, who: usize, other: usize) -> Peer {
        self.sides[who].roster.addresses().insert(&address(other)).unwrap()
    }

    /// As a send does.
    fn call(&mut self, who: usize, other: usize) -> AssociationId {
        let peer = self.peer(who, other);
        let id = self.sides[who].contact(peer).unwrap().association;
        self.sides[who].begin_waiting(id);
        self.sides[who].want_connection(id);
        id
    }

    fn perform(&mut self, who: usize) {
        while let Some(action) = (self.sides[who].balance(), self.sides[who].poll_action()).1 {
            match action {
                Action::SendHello { to, hello } => {
                    let to = to.qpn() as usize;
                    self.history.push((to, hello));
                    let is_sent = self.rng.f32() >= self.loss && !self.stopped.contains(&to);
                    self.pending.extend(is_sent.then_some((to, Event::Hello(hello))));
                }
                Action::Create(id) => self.pending.push((who, Event::Created(id))),
                Action::Connect { id, .. } => self.pending.push((who, Event::Connected(id))),
                Action::TearDown(id) => {
                    let is_its = |event| matches!(event, Event::Created(it) | Event::Connected(it) if it == id);
                    self.pending.retain(|&(side, event)| side != who || !is_its(event));
                    self.pending.push((who, Event::Destroyed(id)));
                }
                Action::Resume(id) if self.sides[who].readiness(id) == Readiness::Unconnected => {
                    self.sides[who].is_awaited(id).then(|| self.sides[who].want_connection(id));
                }
                Action::Keepalive(_) => self.keepalives += 1,
                _ => {}
            }
        }
        assert!(self.sides[who].stats().connections <= LIMIT as u64);
    }

    /// Lets time pass, and then a few things happen, in any order.
    fn step(&mut self) {
        self.now += Duration::from_millis(10);
        for who in Vec::from_iter((0..self.sides.len()).filter(|it| !self.stopped.contains(it))) {
            self.sides[who].set_time(self.now);
            self.sides[who].on_timer(100);
            self.perform(who);
        }
        if let Some(&(to, hello)) = self.rng.choice(&self.history)
            && self.rng.f32() < self.loss
        {
            self.pending.push((to, Event::Hello(hello)));
        }
        for _ in 0..self.sides.len() {
            let Some(next) = self.rng.choice(0..self.pending.len()) else { return };
            let (who, event) = self.pending.swap_remove(next);
            let side = &mut self.sides[who];
            match event {
                Event::Created(id) => side.on_created(id, Terms::default()),
                Event::Connected(id) => side.on_connected(id),
                Event::Hello(hello) => side.on_datagram(hello.as_bytes()),
                Event::Destroyed(id) => {
                    side.on_destroyed(id).failure.into_iter().for_each(|cause| {
                        side.is_awaited(id).then(|| side.note_loss(id));
                        side.end(id, cause);
                        side.retire(id, false);
                    })
                }
            }
            self.perform(who);
        }
    }

    /// Says whether that came within `time`.
    fn run(&mut self, time: Duration, is_done: impl Fn(&Self) -> bool) -> bool {
        let end = self.now + time;
        while self.now < end && !is_done(self) {
            self.step();
        }
        is_done(self)
    }

    fn is_ready(&self, who: usize, other: usize) -> bool {
        let found = self.sides[who].find(self.peer(who, other));
        found.is_some_and(|it| self.sides[who].is_ready(it.association))
    }

    fn connects(&mut self, one: usize, other: usize) -> bool {
        self.run(TIMEOUT / 2, |net| net.is_ready(one, other) && net.is_ready(other, one))
    }

    fn failure(&self, who: usize, other: usize) -> Option<PeerFailure> {
        self.sides[who].roster.failure(self.peer(who, other)).map(|failure| failure.cause)
    }
}

#[test]
fn the_handshake_ends_whoever_starts_and_whatever_is_lost_repeated_or_late() {
    for seed in 0..300 {
        let mut net = Net { loss: 0.4, ..Net::new(seed, &[MAX_TAG; 2]) };
        (0..=seed as usize % 2).for_each(|who| _ = net.call(who, 1 - who));
        assert!(net.connects(0, 1), "seed {seed}");
    }
}

#[test]
fn silence_is_a_failure_at_the_deadline_and_the_failure_sticks() {
    let mut net = Net { stopped: vec![1], ..Net::new(0, &[MAX_TAG; 2]) };
    net.call(0, 1);
    assert!(!net.run(TIMEOUT, |net| net.failure(0, 1).is_some()));
    assert!(net.run(Duration::from_secs(2), |net| net.failure(0, 1).is_some()));
    let refusal = net.sides[0].check(net.peer(0, 1));
    assert!(matches!(refusal, Err(Error::Peer { cause: PeerFailure::NoAnswer, .. })));
}

#[test]
fn old_hellos_neither_lift_a_failure_nor_harm_the_association_that_follows_it() {
    for seed in 0..100 {
        let mut net = Net { loss: 0.3, ..Net::new(seed, &[MAX_TAG; 2]) };
        let id = net.call(0, 1);
        assert!(net.connects(0, 1), "seed {seed}");
        net.sides[0].fail(id, PeerFailure::Lost);
        // The other side has lost nothing, and may not have noticed.
        if seed % 2 == 0 {
            let theirs = net.sides[1].find(net.peer(1, 0)).unwrap().association;
            net.sides[1].fail(theirs, PeerFailure::Lost);
        }
        net.run(Duration::from_secs(5), |_| false);
        assert!(
            net.failure(0, 1).is_some() && (seed % 2 == 1 || net.failure(1, 0).is_some()),
            "seed {seed}"
        );

        let peer = net.peer(0, 1);
        net.sides[0].reconnect(peer).unwrap();
        net.call(0, 1);
        assert!(net.connects(0, 1), "seed {seed}");
        assert!(!net.run(Duration::from_secs(5), |net| !net.is_ready(0, 1) || !net.is_ready(1, 0)));
        assert_eq!((net.failure(0, 1), net.failure(1, 0)), (None, None), "seed {seed}");
    }
}

#[test]
fn a_side_that_has_lost_an_operation_keeps_the_caller_waiting_until_it_reconnects_too() {
    let mut net = Net::new(0, &[MAX_TAG; 2]);
    let ids = [net.call(0, 1), net.call(1, 0)];
    assert!(net.connects(0, 1));
    (0..2).for_each(|who| _ = net.sides[who].fail(ids[who], PeerFailure::Lost));
    for who in 0..2 {
        assert!(!net.run(Duration::from_secs(5), |net| net.is_ready(0, 1)));
        let peer = net.peer(who, 1 - who);
        net.sides[who].reconnect(peer).unwrap();
    }
    assert!(net.connects(0, 1));
}

#[test]
fn tags_of_another_width_are_refused() {
    let mut net = Net::new(0, &[MAX_TAG, u64::MAX]);
    net.call(0, 1);
    assert!(net.run(TIMEOUT / 2, |net| net.failure(0, 1) == Some(PeerFailure::TagWidth)));
    assert!(!net.sides[1].has_associations());
}

#[test]
fn an_awaited_peer_gets_a_keepalive_each_second_and_an_idle_one_every_five() {
    let mut net = Net::new(0, &[MAX_TAG; 2]);
    net.call(0, 1);
    assert!(net.connects(0, 1));
    net.run(Duration::from_millis(19_900), |_| false);
    assert_eq!(net.keepalives, 20 + 4);
}

#[test]
fn peers_that_never_answer_hold_up_a_live_one_for_a_moment_and_fail_together() {
    let dead = 2..100;
    let mut net = Net { stopped: dead.clone().collect(), ..Net::new(0, &[MAX_TAG; 100]) };
    dead.clone().chain([1]).for_each(|other| _ = (net.call(0, other), net.perform(0)));
    assert!(net.run(Duration::from_secs(2), |net| net.is_ready(0, 1)));
    let have_failed = |net: &Net| dead.clone().all(|other| net.failure(0, other).is_some());
    assert!(net.run(TIMEOUT + Duration::from_secs(2), have_failed));
}

#[test]
fn callers_that_vanish_take_no_more_than_the_budget_and_leave_no_trace() {
    let mut net = Net::new(0, &[MAX_TAG; 40]);
    for caller in 2..40 {
        let id = net.call(caller, 0);
        net.sides[caller].on_created(id, Terms::default());
        net.perform(caller);
        net.stopped.push(caller);
        net.pending.retain(|&(who, _)| who != caller);
        net.step();
        assert!(net.sides[0].pool.count(Standing::Answering) <= (HARD_CAP - LIMIT) / 4);
    }
    net.call(1, 0);
    assert!(net.run(Duration::from_secs(5), |net| net.is_ready(1, 0)));
    assert!(net.run(2 * TIMEOUT, |net| net.sides[0].stats().associations == 1));
    (0..2).for_each(|_| net.sides[0].forget_departed(|_| false));
    assert_eq!(net.sides[0].roster.addresses().len(), 1);
}

#[test]
fn the_time_that_our_own_firmware_takes_counts_towards_no_deadline() {
    let mut net = Net { stopped: vec![1], ..Net::new(0, &[MAX_TAG; 2]) };
    let id = net.call(0, 1);
    net.perform(0);
    net.pending.clear();
    assert!(!net.run(2 * TIMEOUT, |net| net.failure(0, 1).is_some()));
    net.pending.push((0, Event::Created(id)));
    assert!(!net.run(TIMEOUT / 2, |net| net.failure(0, 1).is_some()));
}

#[test]
fn the_named_contexts_of_one_peer_come_and_go_apart_and_no_handle_returns() {
    for gone in 0..3 {
        let mut net = Net::new(0, &[MAX_TAG; 2]);
        let (peer, peers) = (net.peer(0, 1), &mut net.sides[0]);
        let opened = [0, 1, 2].map(|context| peers.contact(peer.at(context)).unwrap().association);
        peers.end(opened[gone], PeerFailure::Lost);
        peers.retire(opened[gone], false);
        let successor = peers.contact(peer.at(3)).unwrap().association;
        assert!(successor != opened[gone] && !peers.is_live(opened[gone]));
        for (context, &expected) in opened.iter().chain([&successor]).enumerate() {
            let found = peers.find(peer.at(context)).map(|it| it.association);
            assert_eq!(found, Some(expected).filter(|_| context != gone));
        }
    }
}

#[test]
fn a_peer_cannot_have_more_offers_waiting_than_it_was_told() {
    let mut net = Net::new(0, &[MAX_TAG; 2]);
    let (id, theirs) = (net.call(0, 1), net.call(1, 0));
    assert!(net.connects(0, 1));
    let most = net.sides[1].terms_if_ready(theirs).unwrap().max_offers.get();
    assert!((0..most).all(|_| net.sides[0].admit_offer(id).is_ok()));
    assert!(net.sides[0].admit_offer(id).is_err());
    net.sides[0].on_offer_taken(id);
    assert!(net.sides[0].admit_offer(id).is_ok());
}
