//! Two sides with no NIC and no clock. The test is their network and their firmware.

use zerocopy::IntoBytes;

use super::*;

const TIMEOUT: Duration = Duration::from_secs(60);

fn address(side: usize) -> Address {
    Address::new(crate::address::Destination { lid: 1, gid: [7; 16] }, side as u32, [side as u8; 6])
}

fn side(number: usize, max_tag: u64) -> Peers {
    let (connect_timeout, unexpected_budget) = (Some(TIMEOUT), 1 << 20);
    let config = Config {
        context: 0,
        max_connections: 4,
        max_connections_held: 5,
        connect_timeout,
        max_tag,
        unexpected_budget,
    };
    Peers::new(config, Arc::new(AddressTable::new(address(number))))
}

fn open(peers: &mut Peers, peer: Peer, connection: u32) -> PeerRef {
    let address = peers.admit(peer).unwrap();
    peers.open((peer, address), connection.into(), Terms::default())
}

/// Something that will happen to one side, sooner or later.
enum Event {
    Created,
    Connected,
    Hello(Hello),
}

struct Pair {
    sides: [Peers; 2],
    pending: Vec<(usize, Event)>,
    rng: fastrand::Rng,
    now: Duration,
}

impl Pair {
    fn new(seed: u64, max_tags: [u64; 2]) -> Self {
        let (sides, rng) =
            ([0, 1].map(|it| side(it, max_tags[it])), fastrand::Rng::with_seed(seed));
        Self { sides, pending: Vec::new(), rng, now: Duration::ZERO }
    }

    fn other(&self, who: usize) -> Peer {
        self.sides[who].addresses.insert(&address(1 - who)).unwrap()
    }

    fn call(&mut self, who: usize) -> PeerRef {
        self.pending.push((who, Event::Created));
        let peer = self.other(who);
        open(&mut self.sides[who], peer, 0)
    }

    /// Lets one thing happen, in any order. Each Hello is lost, or repeated, with the chance `loss`.
    fn step(&mut self, loss: f32) {
        let id = ConnectionId::from(0);
        self.now += Duration::from_millis(10);
        for who in 0..2 {
            self.sides[who].on_timer(self.now, 1);
            while let Some(action) = self.sides[who].poll_action() {
                match action {
                    Action::SendHello { hello, .. } => {
                        let copies = [self.rng.f32() >= loss, self.rng.f32() < loss];
                        let copies = copies.into_iter().filter(|&is_sent| is_sent);
                        self.pending.extend(copies.map(|_| (1 - who, Event::Hello(hello))));
                    }
                    Action::Connect { .. } => self.pending.push((who, Event::Connected)),
                    Action::TearDown(id) => self.sides[who].remove(id),
                    _ => {}
                }
            }
        }
        let Some(next) = self.rng.choice(0..self.pending.len()) else { return };
        match self.pending.swap_remove(next) {
            (who, Event::Created) => self.sides[who].on_created(id, [1, 2], Duration::ZERO),
            (who, Event::Connected) => self.sides[who].on_connected(id, self.now),
            (who, Event::Hello(hello)) => {
                if let Some(call) = self.sides[who].on_datagram(hello.as_bytes()) {
                    let opened =
                        self.sides[who].admit(self.other(who)).ok().map(|_| self.call(who));
                    self.sides[who].accept(&call, opened);
                }
            }
        }
    }

    fn is_ready(&self, who: usize) -> bool {
        let peer = self.sides[who].find(self.other(who));
        peer.is_some_and(|peer| self.sides[who].number_if_ready(peer.connection) == Some(1))
    }

    fn failure(&self, who: usize) -> Option<PeerFailure> {
        self.sides[who].failures.get(&self.other(who)).copied()
    }
}

fn actions(peers: &mut Peers) -> Vec<Action> {
    std::iter::from_fn(|| peers.poll_action()).collect()
}

#[test]
fn the_handshake_ends_whoever_starts_and_whatever_is_lost_repeated_or_late() {
    for seed in 0..300 {
        let mut pair = Pair::new(seed, [MAX_TAG; 2]);
        (0..=seed as usize % 2).for_each(|who| _ = pair.call(who));
        let is_done = |_| (pair.step(0.4), pair.is_ready(0) && pair.is_ready(1)).1;
        assert!((0..5000).any(is_done), "seed {seed}");
    }
}

#[test]
fn silence_is_a_failure_at_the_deadline_and_the_failure_sticks() {
    let mut pair = Pair::new(0, [MAX_TAG; 2]);
    let peer = pair.call(0);
    pair.sides[0].on_created(peer.connection, [1, 2], Duration::ZERO);
    pair.sides[0].on_timer(TIMEOUT - Duration::from_millis(1), 1);
    assert!(actions(&mut pair.sides[0]).iter().all(|it| matches!(it, Action::SendHello { .. })));
    pair.sides[0].on_timer(TIMEOUT, 1);
    assert!(matches!(actions(&mut pair.sides[0])[..], [Action::TearDown(_)]));
    pair.sides[0].remove(peer.connection);
    let refusal = pair.sides[0].admit(peer.peer);
    assert!(matches!(refusal, Err(Error::Peer { cause: PeerFailure::NoAnswer, .. })));
}

#[test]
fn tags_of_another_width_are_refused() {
    let mut pair = Pair::new(0, [MAX_TAG, u64::MAX]);
    pair.call(0);
    (0..10).for_each(|_| pair.step(0.0));
    assert_eq!((pair.failure(0), pair.sides[1].len()), (Some(PeerFailure::TagWidth), 0));
}

#[test]
fn only_an_awaited_peer_gets_keepalives_and_a_disconnect_waits_for_its_fins() {
    let mut pair = Pair::new(0, [MAX_TAG; 2]);
    let PeerRef { association, connection, .. } = pair.call(0);
    (0..50).for_each(|_| pair.step(0.0));
    let [peers, _] = &mut pair.sides;
    peers.on_timer(Duration::from_secs(10), 1);
    assert!(actions(peers).is_empty());
    peers.begin_waiting(association);
    peers.on_timer(Duration::from_secs(20), 1);
    assert!(matches!(actions(peers)[..], [Action::Keepalive(_)]));

    peers.on_disconnect(connection, 1);
    assert!(actions(peers).is_empty() && peers.number_if_ready(connection).is_none());
    peers.on_fin_received(connection);
    assert!(matches!(actions(peers)[..], [Action::Send(_, Control::Disconnect { fins: 0 }, _)]));
    peers.on_disconnect_acknowledged(connection);
    pair.step(0.0);
    assert_eq!(pair.failure(0), Some(PeerFailure::Closed));
}

#[test]
fn the_named_contexts_of_one_peer_come_and_go_apart_and_no_handle_returns() {
    for gone in 0..3 {
        let mut peers = side(0, MAX_TAG);
        let peer = peers.addresses.insert(&address(1)).unwrap();
        let opened = [0, 1, 2].map(|context| open(&mut peers, peer.at(context), context as u32));
        peers.remove(opened[gone].connection);
        let successor = open(&mut peers, peer.at(3), gone as u32);
        assert_eq!(successor.association.index(), opened[gone].association.index());
        assert_ne!(successor.association, opened[gone].association);
        for (context, &expected) in opened.iter().chain([&successor]).enumerate() {
            assert_eq!(peers.find(peer.at(context)), Some(expected).filter(|_| context != gone));
        }
    }
}

#[test]
fn a_connection_that_is_being_torn_down_turns_no_caller_away() {
    let mut pair = Pair::new(0, [MAX_TAG; 2]);
    let peers = &mut pair.sides[0];
    let known = [2, 3, 4, 5, 6].map(|other| peers.addresses.insert(&address(other)).unwrap());
    let opened = [0, 1, 2, 3].map(|at| open(peers, known[at], at as u32 + 1));
    assert!(matches!(peers.admit(known[4]), Err(Error::TooManyConnections(4))));
    opened[..2].iter().for_each(|gone| _ = peers.fail(gone.connection, PeerFailure::Lost));
    open(peers, known[4], 5);

    // There is no room even among those that are ending, so a Hello is neither accepted nor refused.
    let caller = pair.call(1);
    pair.sides[1].on_created(caller.connection, [1, 2], Duration::ZERO);
    let [Action::SendHello { hello, .. }] = actions(&mut pair.sides[1])[..] else { panic!() };
    assert!(pair.sides[0].on_datagram(hello.as_bytes()).is_none());
    assert!(actions(&mut pair.sides[0]).iter().all(|it| matches!(it, Action::TearDown(_))));
    pair.sides[0].remove(opened[0].connection);
    assert!(pair.sides[0].on_datagram(hello.as_bytes()).is_some());
}

#[test]
fn the_time_that_our_own_firmware_takes_counts_towards_no_deadline() {
    let mut pair = Pair::new(0, [MAX_TAG; 2]);
    let (peer, peers) = (pair.call(0), &mut pair.sides[0]);
    peers.on_timer(2 * TIMEOUT, 1);
    peers.on_created(peer.connection, [1, 2], 2 * TIMEOUT);
    peers.on_timer(2 * TIMEOUT + TIMEOUT / 2, 1);
    assert!(actions(peers).iter().all(|it| matches!(it, Action::SendHello { .. })));
}
