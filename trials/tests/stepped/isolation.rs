//! What a peer can reach, with a key or through the wire.

use std::collections::BTreeSet;
use std::time::Duration;

use fastrand::Rng;
use tagwire::{Offload, Selector};
use tagwire_driver::{CompletionQueue, Data, Nic, QueuePair, Remote, RemoteKey, Rights};
use tagwire_emulator::{Config, Fault, Simulation};
use tagwire_hal::{Device, DmaBuffer, Span};
use tagwire_ring::PAGE;
use tagwire_ring::counter::Psn;
use tagwire_ring::cqe::{Cqe, Outcome};
use tagwire_ring::wqe::{Operation, RemoteSegment, Request};
use tagwire_trials::World;

use crate::{POLICIES, expect, expect_loss, pass, receive, send, star};

/// It tries every key that the NIC has on every page that is mapped: the command
/// queue, firmware's pages, the event queue and the rings among them.
#[test]
fn no_key_lets_a_peer_reach_firmware_pages_or_rings() {
    let device = Simulation::new(1).add_nic(Config::default()).unwrap();
    let nic = Nic::open(device).unwrap();
    let cq = &mut CompletionQueue::new(&nic, 16).unwrap();
    let [exposed, own] = [(); 2].map(|()| DmaBuffer::new(nic.device(), PAGE).unwrap());
    let key = RemoteKey::new(&nic, exposed.iova(), PAGE, Rights::ReadWrite).unwrap();
    let landing = nic.segment(own.iova(), 8);
    let keys = [key.value(), landing.key.get()];

    let mut reached = BTreeSet::new();
    // Addresses are handed out upwards from 4 GiB, and the queue pairs below get the next ones.
    for page in (1 << 32..own.iova() + 8 * PAGE as u64).step_by(PAGE) {
        for (key, writes) in keys.into_iter().flat_map(|key| [(key, false), (key, true)]) {
            let mut pairs = [8, 0].map(|blocks| QueuePair::<_, ()>::one_sided(cq, blocks).unwrap());
            let (address, psn) = (nic.port().address, Psn::default());
            for (own, other) in [(0, 1), (1, 0)] {
                let qpn = pairs[other].number();
                let remote = Remote {
                    address,
                    qpn,
                    mtu: 5,
                    log_reads_served: 4,
                    its_psn: psn,
                    our_psn: psn,
                };
                pairs[own].connect(&remote).unwrap();
            }
            let far = RemoteSegment::new(page, key);
            let operation = if writes { Operation::Write(far) } else { Operation::Read(far) };
            pairs[0].post(
                &Request { operation, signalled: true, fenced: false },
                Data::at(landing),
                (),
            );
            pairs[0].ring();
            let raw = (0..100).find_map(|_| (nic.device().pause(Duration::ZERO), cq.poll()).1);
            if let Outcome::Sent { .. } = Cqe::parse(&raw.unwrap()).unwrap().outcome {
                reached.insert((page, key, writes));
            }
        }
    }
    assert_eq!(reached, [false, true].map(|writes| (exposed.iova(), key.value(), writes)).into());
}

/// Endpoint 1 writes into the memory of its links, while it and endpoint 2 talk to endpoint 0.
#[test]
fn a_peer_that_writes_garbage_into_the_wire_breaks_only_its_own_link() {
    let mut broken = 0;
    for seed in 0..200 {
        let (mut world, mut rng) =
            (star(seed, 3, POLICIES[seed as usize % 2]), Rng::with_seed(seed));
        let mut receives = Vec::new();
        for (tag, (from, to)) in (0..).zip([(1, 0), (0, 1), (2, 0), (0, 2)].repeat(3)) {
            let len = [8, 5000, 40_000][tag as usize / 4];
            let selector = Selector::tag(tag).from(world.peer(to, from));
            receives.push((receive(&mut world, to, selector, len), tag, len, from + to == 2));
            send(&mut world, from, to, tag, len);
        }
        for _ in 0..20 {
            world.nics[1].scribble(|_, link| {
                for _ in 0..2 {
                    // The indexes and verdicts come first, and then the packets' headers.
                    let (at, len) = match rng.u8(..40) {
                        0 => (0, link.size()),
                        1..4 => (rng.usize(..1200), 4),
                        _ => (4096 + 128 * rng.usize(..40) + rng.usize(..28), 1),
                    };
                    link.write(at, World::contents(rng.u64(..1000), len));
                }
            });
            world.simulation.pass(Duration::ZERO);
            (0..3).for_each(|who| _ = world.poll(who));
        }
        for &(token, tag, len, _) in receives.iter().filter(|receive| receive.3) {
            expect(&mut world, token, tag, len);
        }
        world.nics[1].strike(Fault::Vanish);
        broken +=
            usize::from(receives.iter().any(|receive| world.finish(receive.0).result.is_err()));
        pass(&mut world, 2, 0, 99, 40_000);
        world.close();
    }
    assert!(broken > 50, "the garbage broke only {broken} links");
}

#[test]
fn a_read_fails_when_the_link_that_was_to_bring_its_answer_is_garbled() {
    let mut world = star(1, 2, Offload::Always);
    let received = receive(&mut world, 0, Selector::any(), 400_000);
    send(&mut world, 1, 0, 1, 400_000);
    (0..2).for_each(|_| _ = world.turn());
    for _ in 0..50 {
        // No packet is of this kind.
        let spoil =
            |link: Span<'_>| (0..256).for_each(|slot| link.write(4096 + 128 * slot + 24, &[0xff]));
        world.nics[1].scribble(|outgoing, link| {
            if outgoing {
                spoil(link)
            }
        });
        world.simulation.step();
    }
    world.patience = Duration::from_secs(5);
    expect_loss(&mut world, received);
}
