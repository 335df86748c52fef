//! What each kind of call costs for one item, among few items and among ten times as many.
//!
//! One thread runs every endpoint, and only the processor time of the hub's calls is counted. That
//! includes the hub's emulated NIC.

use std::time::Instant;

use anyhow::{Result, ensure};
use tagwire::{Completion, Endpoint, Error, Kind, Peer, Selector};

use super::PATIENCE;
use super::roles::{small_endpoint, thread_time};
use crate::puppet::stranger;
use crate::report::Report;
use crate::report::Target::AtMost;

const RUNS: usize = 7;
/// How many peers the hub deals with at once.
const WINDOW: usize = 10;
const PEERS_PER_NIC: usize = 10;
/// How many receives each peer or context has.
const RECEIVES: usize = 4;
const TOKEN: u64 = 7;

/// Names, with the nanoseconds for one item.
type Costs = Vec<(&'static str, f64)>;
type Case = fn(usize) -> Result<Costs>;

pub fn measure(report: &mut Report) -> Result<()> {
    let cases: [(Case, usize); 5] =
        [(addresses, 10_000), (peers, 100), (contexts, 1000), (receives, 1000), (sends, 1000)];
    for (case, few) in cases {
        let run = |_| Ok([case(10 * few)?, case(few)?]);
        let runs = (0..RUNS).map(run).collect::<Result<Vec<_>>>()?;
        for (index, (name, _)) in runs[0][0].iter().enumerate() {
            let pairs: Vec<_> =
                runs.iter().map(|run| run.each_ref().map(|it| it[index].1)).collect();
            report.ratio(&format!("{name}, ns: {} / {few}", 10 * few), &pairs, AtMost(1.5));
        }
    }
    Ok(())
}

/// Adds up processor time.
#[derive(Default)]
struct Meter(f64);

impl Meter {
    fn time<R>(&mut self, work: impl FnOnce() -> R) -> R {
        let (start, result) = (thread_time(), work());
        self.0 += thread_time() - start;
        result
    }

    /// The nanoseconds for each of `items`. It starts again.
    fn take(&mut self, items: usize) -> f64 {
        1e9 * std::mem::take(&mut self.0) / items as f64
    }

    /// Polls the hub, and in between has `others` take a turn, until `count` completions have come.
    fn collect(
        &mut self,
        hub: &Endpoint,
        count: usize,
        is_right: impl Fn(&Completion) -> bool,
        mut others: impl FnMut(),
    ) -> Result<()> {
        let (start, mut left) = (Instant::now(), count);
        while left > 0 {
            others();
            self.time(|| -> Result<()> {
                while let Some(done) = hub.poll() {
                    ensure!(left > 0 && is_right(&done), "the hub got {done:?}");
                    left -= 1;
                }
                Ok(())
            })?;
            ensure!(start.elapsed() < PATIENCE, "{left} of {count} operations hang");
        }
        Ok(())
    }
}

fn polled(endpoint: Endpoint) -> Endpoint {
    endpoint.set_background_progress(false);
    endpoint
}

fn hub() -> Result<Endpoint> {
    Ok(polled(Endpoint::builder().device("emu".parse()?).open()?))
}

fn is_cancelled(done: &Completion) -> bool {
    matches!(done.result, Err(Error::Cancelled))
}

fn addresses(count: usize) -> Result<Costs> {
    let (hub, mut meter) = (hub()?, Meter::default());
    let all: Vec<_> = (0..count as u32).map(|number| stranger(hub.address(), number)).collect();
    let peers: Result<Vec<_>, _> = meter.time(|| all.iter().map(|it| hub.insert(it)).collect());
    let (peers, insert) = (peers?, meter.take(count));
    meter.time(|| peers.into_iter().try_for_each(|peer| hub.remove(peer)))?;
    Ok(vec![("insert", insert), ("remove", meter.take(count))])
}

/// An endpoint that sends every message back.
struct Spoke {
    endpoint: Endpoint,
    hub: Peer,
    /// What the hub knows it as.
    peer: Peer,
}

impl Spoke {
    fn open(hub: &Endpoint, nic: usize) -> Result<Self> {
        let endpoint = polled(small_endpoint(nic)?);
        endpoint.receive(Selector::any(), vec![0; 8], 0)?;
        let (peer, hub) = (hub.insert(&endpoint.address())?, endpoint.insert(&hub.address())?);
        Ok(Self { endpoint, hub, peer })
    }

    /// The first poll may only have the NIC take what has come.
    fn take_turn(&self) {
        for done in (0..4).filter_map(|_| self.endpoint.poll()) {
            self.endpoint.inject(self.hub, 0, done.bytes().unwrap()).unwrap();
            self.endpoint.receive(Selector::any(), done.buffer, 0).unwrap();
        }
    }
}

/// One message to each spoke, and back.
fn exchange(hub: &Endpoint, spokes: &[Spoke], meter: &mut Meter) -> Result<()> {
    for window in spokes.chunks(WINDOW) {
        meter.time(|| {
            window.iter().try_for_each(|spoke| -> Result<()> {
                hub.receive(Selector::tag(0).from(spoke.peer), vec![0; 8], 0)?;
                Ok(hub.inject(spoke.peer, 0, &[1; 8])?)
            })
        })?;
        let is_echo = |done: &Completion| done.bytes().is_ok_and(|bytes| bytes == [1; 8]);
        meter.collect(hub, window.len(), is_echo, || window.iter().for_each(Spoke::take_turn))?;
    }
    Ok(())
}

fn peers(count: usize) -> Result<Costs> {
    let hub = hub()?;
    let open = |number| Spoke::open(&hub, number % (count / PEERS_PER_NIC));
    let spokes = (0..count).map(open).collect::<Result<Vec<_>>>()?;
    let costs = meet_and_part(&hub, &spokes);
    // Closing needs the other side's answers.
    let all = spokes.iter().map(|spoke| &spoke.endpoint).chain([&hub]);
    all.for_each(|endpoint| endpoint.set_background_progress(true));
    costs
}

fn meet_and_part(hub: &Endpoint, spokes: &[Spoke]) -> Result<Costs> {
    const EXCHANGES: usize = 20_000;
    let (count, mut meter) = (spokes.len(), Meter::default());
    exchange(hub, spokes, &mut meter)?;
    let contact = meter.take(count);

    // Each peer goes round its rings once, so that no page of them is new.
    (0..64).try_for_each(|_| exchange(hub, spokes, &mut Meter::default()))?;
    (0..EXCHANGES / count).try_for_each(|_| exchange(hub, spokes, &mut meter))?;
    let message = meter.take(EXCHANGES);

    for spoke in spokes.iter().flat_map(|spoke| [spoke; RECEIVES]) {
        hub.receive(Selector::any().from(spoke.peer), vec![0; 8], 0)?;
    }
    hub.watch_peers(TOKEN);
    Meter::default().collect(hub, count, |done| done.kind == Kind::Arrival, || ())?;
    for window in spokes.chunks(WINDOW) {
        window.iter().try_for_each(|spoke| spoke.endpoint.disconnect(spoke.hub))?;
        let is_ending = |done: &Completion| {
            matches!(done.kind, Kind::Receive | Kind::Departure) && done.result.is_err()
        };
        let turns = || window.iter().for_each(Spoke::take_turn);
        meter.collect(hub, window.len() * (RECEIVES + 1), is_ending, turns)?;
    }
    Ok(vec![
        ("first contact", contact),
        ("a send and a receive, to peers in turn", message),
        ("departure of a peer with receives", meter.take(count)),
    ])
}

fn contexts(count: usize) -> Result<Costs> {
    let (hub, mut meter) = (hub()?, Meter::default());
    let contexts: Vec<_> = meter.time(|| (0..count).map(|_| hub.share()).collect());
    let share = meter.take(count);
    for (tag, context) in (0..).zip(contexts.iter().flat_map(|context| [context; RECEIVES])) {
        context.receive(Selector::tag(tag), vec![0; 8], 0)?;
    }
    meter.time(|| drop(contexts));
    Ok(vec![("sharing a context", share), ("dropping a context with receives", meter.take(count))])
}

fn receives(count: usize) -> Result<Costs> {
    let (hub, mut meter) = (hub()?, Meter::default());
    for tag in 0..count as u64 {
        hub.receive(Selector::tag(tag), vec![0; 8], TOKEN)?;
    }
    ensure!(meter.time(|| (0..count).all(|_| hub.cancel_token(TOKEN))), "a receive is missing");
    meter.collect(&hub, count, is_cancelled, || ())?;
    Ok(vec![("cancelling receives that share a token", meter.take(count))])
}

/// Sends that are too long to leave unasked, to a peer that posts no receive for them.
fn sends(count: usize) -> Result<Costs> {
    let (hub, mut meter) = (hub()?, Meter::default());
    let other = polled(small_endpoint(0)?);
    let (peer, start) = (hub.insert(&other.address())?, Instant::now());
    let mut cost = |are_offered| -> Result<f64> {
        for tag in 0..count as u64 {
            hub.send(peer, tag, vec![0; 9000], TOKEN)?;
        }
        let take_turn = || (0..4).for_each(|_| assert!(other.poll().is_none()));
        while are_offered && other.stats().waiting_messages < count as u64 {
            take_turn();
            ensure!(hub.poll().is_none() && start.elapsed() < PATIENCE, "the offers do not arrive");
        }
        ensure!(meter.time(|| (0..count).all(|_| hub.cancel_send(TOKEN))), "a send is missing");
        meter.collect(&hub, count, is_cancelled, take_turn)?;
        Ok(meter.take(count))
    };
    let costs = vec![
        ("cancelling queued sends that share a token", cost(false)?),
        ("cancelling offered sends that share a token", cost(true)?),
    ];
    [&hub, &other].into_iter().for_each(|endpoint| endpoint.set_background_progress(true));
    Ok(costs)
}
