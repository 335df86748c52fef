//! The memory that a flood of unexpected messages took. It has a process to itself.

mod common;

use std::time::{Duration, Instant};

use common::{LONG, bytes, pair};
use tagwire::{Offload, Selector};

fn resident_mib() -> usize {
    let pages = std::fs::read_to_string("/proc/self/statm").unwrap();
    (pages.split(' ').nth(1).unwrap().parse::<usize>().unwrap() * rustix::param::page_size()) >> 20
}

#[test]
fn a_floods_storage_goes_back_to_the_system_though_one_message_is_left() {
    let [(sender, peer), (receiver, _)] = pair([0, 1], Offload::Auto);
    let before = resident_mib();
    let flood = || (0..5000).map(|_| 4096).chain((0..150_000).map(|_| 8));
    for len in flood() {
        sender.send(peer, 1, bytes(len), 0).unwrap();
        while sender.poll().is_none() {
            assert!(receiver.poll().is_none());
        }
    }
    sender.inject(peer, 2, &bytes(100)).unwrap();
    while receiver.probe(Selector::tag(2)).unwrap().is_none() {}
    let peak = resident_mib();
    assert!(peak >= before + 25, "the flood took only {} MiB", peak - before);

    for len in flood() {
        receiver.receive(Selector::tag(1), vec![0; len], 0).unwrap();
        receiver.wait(LONG).unwrap().result.unwrap();
    }
    let start = Instant::now();
    while resident_mib() > before + (peak - before) / 3 {
        assert!(
            start.elapsed() < LONG,
            "{before} MiB rose to {peak}, and stay at {}",
            resident_mib()
        );
        std::thread::sleep(Duration::from_millis(100));
    }
    receiver.receive(Selector::tag(2), vec![0; 100], 0).unwrap();
    assert_eq!(receiver.wait(LONG).unwrap().bytes().unwrap(), bytes(100));
}
