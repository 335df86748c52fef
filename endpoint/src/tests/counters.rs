//! Counting one-sided operations at their target.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::{Wake, Waker};
use std::time::Duration;

use super::World;
use super::atomics::{nic, region, word};
use crate::{Atomic, AtomicOp, Endpoint, Error, Key, Kind, Offload, Region, Rights};

fn counted(endpoint: &Endpoint) -> Region {
    endpoint.expose_counted(endpoint.allocate(8).unwrap(), Rights::ReadWrite).unwrap()
}

/// The region's count, and its endpoint's of reads and of writes.
fn counts(endpoint: &Endpoint, region: &Region) -> [u64; 3] {
    [region.counter().unwrap(), &endpoint.remote_reads(), &endpoint.remote_writes()]
        .map(|counter| counter.read())
}

#[test]
fn each_kind_of_access_counts_where_it_should() {
    let mut world = World::pair(Offload::Auto);
    let (plain, region) = (region(&world.endpoints[1], 8), counted(&world.endpoints[1]));
    let (peer, key, of) = (world.peer(0, 1), region.key(), |op| Atomic::new(op, 1u64));
    let mut check = |start: &dyn Fn(&Endpoint), expected: [u64; 3]| {
        let before = counts(&world.endpoints[1], &region);
        start(&world.endpoints[0]);
        let done = world.next(0);
        world.idle();
        let after = counts(&world.endpoints[1], &region);
        assert_eq!([0, 1, 2].map(|at| after[at] - before[at]), expected, "{done:?}");
        done.result
    };
    let room = || vec![0; 8];
    check(&|it| it.write(peer, key, 0, room(), 0).unwrap(), [1, 0, 1]).unwrap();
    check(&|it| it.write_with_notice(peer, key, 0, room(), 7, 0).unwrap(), [1, 0, 1]).unwrap();
    check(&|it| it.read(peer, key, 0, room(), 0).unwrap(), [0, 1, 0]).unwrap();
    check(&|it| it.atomic(peer, key, 0, of(AtomicOp::Max), 0).unwrap(), [1, 0, 1]).unwrap();
    for (op, changes) in [(AtomicOp::Add, 1), (AtomicOp::Read, 0)] {
        let fetch = |it: &Endpoint| it.fetch_atomic(peer, key, 0, of(op), room(), 0).unwrap();
        check(&fetch, [changes, 1, 0]).unwrap();
    }
    check(&|it| it.write(peer, plain.key(), 0, room(), 0).unwrap(), [0; 3]).unwrap();
    // Neither a place outside it, nor its key without the mark of being counted, gets in.
    for (key, offset) in [(key, 8), (Key::from(u64::from(key) << 1 >> 1), 0)] {
        let refused = check(&|it| it.write(peer, key, offset, room(), 0).unwrap(), [0; 3]);
        assert!(matches!(refused, Err(Error::AccessDenied(_))), "{refused:?}");
    }
    assert!(plain.counter().is_none());
    world.endpoints[1].take_notices(0);
    assert_eq!(world.next(1).kind, Kind::Notice);
    drop((plain, region));
    world.finish("counted");
}

#[test]
fn a_count_is_exact_and_never_ahead_of_the_data_under_loss_and_eviction() {
    for seed in 0..30 {
        let plan = format!("loss=3%,duplicate=5%,reorder=5%/30us,seed={seed}");
        let builder = Endpoint::builder().peer_timeout(Duration::from_millis(8)).connections(1);
        let mut world = World::new(seed);
        (0..3).for_each(|_| world.add(nic(seed % 2 == 1, &plan), builder.clone()).unwrap());
        let region = counted(&world.endpoints[0]);
        let counter = region.counter().unwrap().clone();
        for from in [1, 2].repeat(20) {
            let (peer, one) = (world.peer(from, 0), Atomic::new(AtomicOp::Add, 1u64));
            world.endpoints[from].atomic(peer, region.key(), 0, one, 0).unwrap();
            world.turn();
        }
        world.run_until(|world| {
            assert!(counter.read() <= word(&region, 0), "seed {seed}");
            world.completions.iter().flatten().filter(|it| it.result.is_ok()).count() == 40
        });
        world.idle();
        assert_eq!(counts(&world.endpoints[0], &region), [40, 0, 40], "seed {seed}");
        drop(region);
        world.finish(&format!("seed {seed}"));
    }
}

#[test]
fn a_counter_that_nobody_reads_holds_no_writer_up_and_wakes_its_future() {
    struct Wakes(AtomicUsize);
    impl Wake for Wakes {
        fn wake(self: Arc<Self>) {
            self.0.fetch_add(1, Ordering::Relaxed);
        }
    }
    let world = World::pair(Offload::Auto);
    let (writer, owner, peer) = (&world.endpoints[0], &world.endpoints[1], world.peer(0, 1));
    let (region, wakes) = (counted(owner), Arc::new(Wakes(0.into())));
    let (counter, waker) = (region.counter().unwrap(), Waker::from(Arc::clone(&wakes)));
    let mut future = std::pin::pin!(owner.count_reached(counter, 5000));
    let mut is_ready =
        || future.as_mut().poll(&mut std::task::Context::from_waker(&waker)).is_ready();
    assert!(!is_ready() && !is_ready());
    (0..5000).for_each(|_| writer.write(peer, region.key(), 0, vec![1], 0).unwrap());
    (0..5000).for_each(|_| assert!(world.until(|| writer.poll()).result.is_ok()));
    assert!(owner.wait_for_count(counter, 5000, Duration::from_secs(1)));
    assert!(!owner.wait_for_count(counter, 5001, Duration::from_millis(1)));
    assert!(wakes.0.load(Ordering::Relaxed) == 1 && is_ready());
}
