//! A link's life, on both kinds of subnet and a virtual clock.

use std::sync::Arc;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use tagwire_ring::Pkey;

use super::sweep::CROWD;
use super::*;
use crate::link::{AckStatus, Flags, Header, LinkTx, Opcode, Outgoing};
use crate::subnet::{PrivateSubnet, SocketSubnet};

const SECOND: Duration = Duration::from_secs(1);
const NOTHING: [u32; 0] = [];

/// A hub, and the other ports of its subnet.
struct Star<'a> {
    clock: Clock,
    join: &'a dyn Fn() -> Box<dyn Subnet>,
    hub: Port,
    spokes: Vec<Port>,
    /// Whether queue pairs are connected to every LID.
    is_used: bool,
}

fn on_both_subnets(test: impl Fn(Star<'_>)) {
    let switch = Arc::default();
    let sockets = || Box::new(SocketSubnet::join().unwrap()) as Box<dyn Subnet>;
    let private = || Box::new(PrivateSubnet::join(&switch).unwrap()) as Box<dyn Subnet>;
    [&sockets as &dyn Fn() -> _, &private].into_iter().for_each(|join| test(Star::new(join)));
}

fn send(from: &mut Port, lid: u16, number: u32) {
    let header = Header {
        source_qpn: 1,
        dest_qpn: 2,
        psn_or_qkey: number,
        immediate: 0,
        opcode: Opcode::Send,
        flags: Flags::ONLY,
        pkey: Pkey::new(0xffff),
    };
    let link = from.route(lid).unwrap();
    let sent =
        from.tx(link).unwrap().send(Outgoing::unacknowledged(header, 0), |_| Ok::<_, ()>(()));
    assert_eq!(sent, Ok(true));
}

/// One poll, which gives the numbers of the packets that it found.
fn receive(port: &mut Port) -> Vec<u32> {
    let mut numbers = Vec::new();
    port.answer_bell();
    for link in port.incoming.polled_mut() {
        while let Some(packet) = link.peek().unwrap() {
            numbers.push(packet.header.psn_or_qkey);
            link.acknowledge(AckStatus::Ack);
        }
        link.flush_acks();
    }
    for link in port.outgoing().to_vec() {
        if port.needs_acks(link) {
            port.tx(link).unwrap().poll_acks(u32::MAX, drop).unwrap();
        }
    }
    port.thin_out();
    numbers
}

fn tend(port: &mut Port, is_used: bool) -> Vec<u32> {
    port.poll_subnet().into_iter().for_each(|link| port.close(link));
    port.tend(|_| is_used).into_iter().for_each(|link| port.close(link));
    receive(port)
}

/// How many links it has, and how many of those a poll looks at.
fn links(port: &Port) -> (usize, usize) {
    (port.incoming.len() + port.outgoing.len(), port.incoming().len() + port.outgoing().len())
}

impl<'a> Star<'a> {
    fn new(join: &'a dyn Fn() -> Box<dyn Subnet>) -> Self {
        let clock = Clock::Virtual(Arc::default());
        let hub = Port::new(join(), clock.clone());
        Self { clock, join, hub, spokes: Vec::new(), is_used: true }
    }

    /// A port that has exchanged a packet with the hub.
    fn visitor(&mut self) -> Port {
        let mut port = Port::new((self.join)(), self.clock.clone());
        send(&mut port, self.hub.lid(), 1);
        assert_eq!(tend(&mut self.hub, self.is_used), [1]);
        send(&mut self.hub, port.lid(), 2);
        assert_eq!(tend(&mut port, self.is_used), [2]);
        port
    }

    fn add_parked_spokes(&mut self, count: usize) {
        self.spokes = (0..count).map(|_| self.visitor()).collect();
        assert_eq!(self.pass(8, ROUND), NOTHING);
        assert_eq!(links(&self.hub), (2 * count, 0));
    }

    /// Gives what the hub has received in some rounds.
    fn pass(&mut self, rounds: usize, each: Duration) -> Vec<u32> {
        let round = |_| {
            self.clock.pause(each);
            self.spokes.iter_mut().for_each(|spoke| _ = tend(spoke, self.is_used));
            tend(&mut self.hub, self.is_used)
        };
        (0..rounds).flat_map(round).collect()
    }
}

/// Ends a port as the death of its process does, which tells nobody.
fn kill(mut port: Port) {
    port.incoming = RxLinks::new(port.subnet.bell());
    port.outgoing = TxLinks::default();
}

#[test]
fn a_parked_link_delivers_its_next_packet_at_the_next_poll() {
    on_both_subnets(|mut star| {
        star.add_parked_spokes(20);
        // Packets come at every stage of a link's parking.
        let mut rng = fastrand::Rng::with_seed(1);
        for number in 0..300 {
            send(&mut star.spokes[rng.usize(17..20)], star.hub.lid(), number);
            assert_eq!(receive(&mut star.hub), [number]);
            assert!(links(&star.hub).1 <= 3);
            assert_eq!(star.pass(rng.usize(..3), ROUND), NOTHING);
        }
    });
}

#[test]
fn a_poll_looks_at_few_links_however_many_are_busy() {
    on_both_subnets(|mut star| {
        star.spokes = (0..4 * MANY).map(|_| star.visitor()).collect();
        for round in 0..20 {
            // Once, the producers find it asleep and lower their flags.
            star.hub.set_asleep(round == 10);
            for spoke in &mut star.spokes {
                send(&mut star.hub, spoke.lid(), round);
                assert_eq!(receive(spoke), [round]);
                send(spoke, star.hub.lid(), round);
                assert_eq!(receive(&mut star.hub), [round]);
                assert!(round % 10 < 5 || links(&star.hub).1 <= 2 * (MANY + 1), "round {round}");
            }
            assert_eq!(star.pass(1, ROUND), NOTHING);
        }
    });
}

#[test]
fn a_sleeper_is_woken_by_a_parked_link_however_many_wake_ups_lie_unread() {
    let subnet = SocketSubnet::join().unwrap();
    let readiness = subnet.readiness().try_clone_to_owned().unwrap();
    let is_woken =
        || poll(&mut [PollFd::new(&readiness, PollFlags::IN)], Some(&Timespec::default())) == Ok(1);
    let join = || Box::new(SocketSubnet::join().unwrap()) as Box<dyn Subnet>;
    let mut star = Star::new(&join);
    star.hub = Port::new(Box::new(subnet), star.clock.clone());
    star.add_parked_spokes(60);
    let (sender, stopped) = star.spokes.split_first_mut().unwrap();
    for other in stopped {
        send(sender, other.lid(), 0);
        assert_eq!(tend(other, true), [0]);
        for _ in 0..12 {
            other.set_asleep(true);
            send(sender, other.lid(), 0);
        }
    }
    star.hub.set_asleep(true);
    assert!(!is_woken());
    send(sender, star.hub.lid(), 7);
    assert!(is_woken());
    assert_eq!(receive(&mut star.hub), [7]);
}

#[test]
fn a_bit_that_another_producer_wipes_out_only_delays_a_packet() {
    on_both_subnets(|mut star| {
        star.add_parked_spokes(6);
        send(&mut star.spokes[3], star.hub.lid(), 7);
        star.hub.subnet.bell().bell().take(drop);
        assert_eq!(receive(&mut star.hub), NOTHING);
        assert_eq!(star.pass(2, SECOND), [7]);
    });
}

#[test]
fn links_end_with_their_nics_and_what_those_left_is_delivered() {
    on_both_subnets(|mut star| {
        star.add_parked_spokes(8);
        let ends = |star: &mut Star<'_>, lid| {
            let ended = star.hub.take_ended();
            assert!(matches!(ended, Some(Ended::Outgoing(it)) if it == lid), "{ended:?}");
            assert!(star.hub.take_ended().is_none());
        };
        let [mut closed, mut idle, awaited] = [(); 3].map(|()| star.spokes.pop().unwrap());
        let lids = [&closed, &idle, &awaited].map(Port::lid);

        send(&mut closed, star.hub.lid(), 7);
        drop(closed);
        assert_eq!(star.pass(2, ROUND), [7]);
        ends(&mut star, lids[0]);
        assert_eq!(links(&star.hub).0, 14);

        kill(awaited);
        send(&mut star.hub, lids[2], 0);
        star.pass(25, ROUND);
        ends(&mut star, lids[2]);

        send(&mut idle, star.hub.lid(), 8);
        kill(idle);
        assert_eq!(star.pass(3, SECOND), [8]);
        ends(&mut star, lids[1]);
        assert_eq!(links(&star.hub).0, 10);
    });
}

#[test]
fn a_nic_that_dies_before_it_takes_a_link_ends_it() {
    on_both_subnets(|mut star| {
        let doomed = (star.join)();
        send(&mut star.hub, doomed.lid(), 0);
        drop(doomed);
        star.pass(1, ROUND);
        assert!(matches!(star.hub.take_ended(), Some(Ended::Outgoing(_))));
    });
}

#[test]
fn links_that_no_queue_pair_uses_are_let_go_and_opened_again() {
    on_both_subnets(|mut star| {
        star.add_parked_spokes(6);
        star.pass(5, SECOND);
        assert_eq!(links(&star.hub), (12, 0));
        star.is_used = false;
        star.pass(4, SECOND);
        assert_eq!(links(&star.hub), (0, 0));
        assert!(star.spokes.iter_mut().chain([&mut star.hub]).all(|it| it.take_ended().is_none()));
        send(&mut star.spokes[0], star.hub.lid(), 7);
        assert_eq!(star.pass(1, ROUND), [7]);
    });
}

#[test]
fn links_to_the_dead_do_not_pile_up_while_no_time_passes() {
    on_both_subnets(|mut star| {
        for _ in 0..4 * CROWD {
            kill(star.visitor());
            assert!(star.hub.incoming.len().max(star.hub.outgoing.len()) <= CROWD + 2);
        }
    });
}
