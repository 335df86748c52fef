//! The times and sizes that the guarantees promise, between processes that use the Rust API.

use std::path::Path;
use std::time::Duration;

use anyhow::Result;

use crate::puppet::{self, Batch, FLOODS, Order, PROGRESS_SHAPES, Puppet, Setup};
use crate::report::Target::{self, AtLeast, AtMost};
use crate::report::{Report, percentile};

const MIB: f64 = (1 << 20) as f64;

pub fn measure(_: &Path, report: &mut Report) -> Result<()> {
    progress(report);
    helper_cost(report);
    floods(report);
    probes(report);
    many_peers(report);
    independence(report);
    named_contexts(report);
    Ok(())
}

fn on_a_core_each(setup: &Setup) -> [Setup; 2] {
    [0, 1].map(|core| Setup { core: Some(core), ..setup.clone() })
}

fn pinned_pair() -> [Puppet; 2] {
    Puppet::pair(on_a_core_each(&Setup::default()))
}

fn pairs(count: usize, pair: impl FnMut() -> [f64; 2]) -> Vec<[f64; 2]> {
    std::iter::repeat_with(pair).take(count).collect()
}

/// Resident bytes, now and at most.
fn memory(puppet: &mut Puppet) -> [f64; 2] {
    puppet.ask(Order::Memory)
}

/// Sends `count` words, and waits until they have been received.
fn deliver(sender: &mut Puppet, peer: usize, receiver: &mut Puppet, count: usize) {
    sender.have(Order::Send(Batch { peer, len: 8, count }));
    receiver.have(Order::Receive(Batch { peer: 0, len: 8, count }));
    [receiver, sender].into_iter().for_each(|side| side.have(Order::Finish));
}

fn progress(report: &mut Report) {
    for (situation, device, reopens) in [
        ("connected", "emu", false),
        ("first message", "emu", true),
        ("no list", "emu:tags=0", false),
    ] {
        let setups = on_a_core_each(&Setup { device: device.into(), ..Setup::default() });
        let mut pair = Puppet::pair(setups.clone());
        for (side, sender_is_away) in [("sender", true), ("receiver", false)] {
            for (activity, computes) in [("sleeps", false), ("computes", true)] {
                let mut trial = |shape| {
                    if reopens {
                        Puppet::reopen(&mut pair, setups.clone());
                    }
                    1e3 * puppet::transfer_with_one_away(&mut pair, shape, sender_is_away, computes)
                };
                let waits = PROGRESS_SHAPES.map(|shape| [(); 100].map(|()| trial(shape)));
                let slowest = waits.map(|mut waits| percentile(&mut waits, 95));
                let name = format!("wait, ms, 95th percentile: {situation}, {side} {activity}");
                report.value(&name, slowest.into_iter().reduce(f64::max), AtMost(5.0));
            }
        }
    }
}

fn helper_cost(report: &mut Report) {
    let mut pair = pinned_pair();
    let mut latency = |background| {
        const ROUNDS: usize = 20_000;
        pair.iter_mut().for_each(|side| side.have(Order::Background(background)));
        pair[1].tell(Order::PingPong { rounds: ROUNDS, serves: false });
        let seconds: f64 = pair[0].ask(Order::PingPong { rounds: ROUNDS, serves: true });
        pair[1].answer::<f64>();
        seconds / ROUNDS as f64 / 2.0 * 1e6
    };
    let mut latencies = pairs(101, || [false, true].map(&mut latency));
    latencies.iter_mut().for_each(|pair| pair.reverse());
    report.ratio("polled latency, us: with the helper / without", &latencies, AtMost(1.05));

    let idle_share = |_| {
        let before: f64 = pair[0].ask(Order::Effort);
        std::thread::sleep(Duration::from_secs(1));
        100.0 * (pair[0].ask::<f64>(Order::Effort) - before)
    };
    report.value("an idle process, % of a core", (0..3).map(idle_share), AtMost(1.0));
}

fn floods(report: &mut Report) {
    let mut pair = pinned_pair();
    let before = pair.each_mut().map(|side| memory(side)[0]);
    FLOODS.into_iter().for_each(|(len, count)| puppet::flood(&mut pair, len, count));
    for (side, name, most) in [(1, "receiver", 80.0), (0, "sender", 16.0)] {
        let growth = (memory(&mut pair[side])[1] - before[side]) / MIB;
        report.value(&format!("growth of a flood's {name}, MiB"), [growth], AtMost(most));
    }
}

fn probes(report: &mut Report) {
    let mut growth = 0.0;
    let mut probers = [(10, 0), (100_000, 0), (10, 99_998)].map(|(messages, strangers)| {
        let [mut sender, mut prober] = pinned_pair();
        prober.have(Order::MeetStrangers(1));
        let before = memory(&mut prober)[0];
        prober.have(Order::MeetStrangers(1 + strangers));
        growth = (memory(&mut prober)[0] - before) / f64::from(strangers);
        sender.have(Order::Scatter(messages));
        [sender, prober]
    });
    let mut probe = |which: usize| probers[which][1].ask::<[f64; 2]>(Order::Probe);
    let runs = [(); 31].map(|()| [1, 0, 2].map(&mut probe));
    for (large, sizes) in [(0, "100,000 messages / 10"), (2, "100,000 addresses / 2")] {
        for (outcome, name) in ["hit", "miss"].into_iter().enumerate() {
            let times = runs.map(|run| [large, 1].map(|which| 1e9 * run[which][outcome]));
            report.ratio(&format!("probe {name}, ns: {sizes}"), &times, AtMost(2.0));
        }
    }
    report.value("an idle peer, resident bytes", [growth], AtMost(64.0));
}

fn many_peers(report: &mut Report) {
    let mut growth = 0.0;
    let mut stars = [2, 64].map(|count| {
        let (mut hub, mut before) = (Puppet::start(Setup::default()), 0.0);
        let connect = |number| {
            before = if number == 1 { memory(&mut hub)[0] } else { before };
            let mut peer = Puppet::start(Setup::default());
            peer.meet(&hub);
            let index = hub.meet(&peer);
            deliver(&mut hub, index, &mut peer, 1);
            peer
        };
        let peers: Vec<_> = (0..count).map(connect).collect();
        growth = (memory(&mut hub)[0] - before) / f64::from(count - 1);
        (hub, peers)
    });
    report.value(
        "a connected peer, resident KiB, emulator included",
        [growth / 1024.0],
        Target::None,
    );
    let mut poll = |which: usize| 1e9 * stars[which].0.ask::<f64>(Order::IdlePoll);
    let times = pairs(31, || [1, 0].map(&mut poll));
    report.ratio("idle poll, ns: 64 connected peers / 2", &times, Target::None);
}

/// Millions of words a second, on each of the pair's contexts.
fn rate([sender, receiver]: &mut [Puppet; 2]) -> f64 {
    const COUNT: usize = 100_000;
    sender.tell(Order::StreamOnEachContext { count: COUNT, sends: true });
    let seconds: f64 = receiver.ask(Order::StreamOnEachContext { count: COUNT, sends: false });
    sender.answer::<f64>();
    COUNT as f64 / seconds / 1e6
}

fn independence(report: &mut Report) {
    const LIMIT: usize = 3000;
    let setups = on_a_core_each(&Setup { send_limit: LIMIT, ..Setup::default() });
    let [mut held_up, mut free] = [(); 2].map(|()| Puppet::pair(setups.clone()));
    let mut stopped = Puppet::start(Setup::default());
    stopped.meet(&held_up[0]);
    let peer = held_up[0].meet(&stopped);
    deliver(&mut held_up[0], peer, &mut stopped, 1);
    stopped.stop();
    held_up[0].have(Order::Send(Batch { peer, len: 4096, count: LIMIT }));
    let rates = pairs(41, || [rate(&mut held_up), rate(&mut free)]);
    report.ratio("rate, M/s: beside a stopped peer at its limit / alone", &rates, AtLeast(0.9));
}

fn named_contexts(report: &mut Report) {
    let [mut two, mut one] = [2, 1].map(|named_contexts| {
        Puppet::pair([(); 2].map(|()| Setup { named_contexts, ..Setup::default() }))
    });
    let rates = pairs(15, || [2.0 * rate(&mut two), rate(&mut one)]);
    report.ratio("rate, M/s: two threads on a named context each / one", &rates, Target::None);
}
