//! The driver, and the endpoint above it, against a NIC that lies.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use fastrand::Rng;
use tagwire_emulator::{Fault, Inspector, Report};

use super::script::Script;
use crate::World;
use crate::traffic::{Traffic, any_setup};

const REPORTS: [Report; 8] = [
    Report::Completion,
    Report::Completion,
    Report::Completion,
    Report::Event,
    Report::Reply,
    Report::Reply,
    Report::CommandEntry,
    Report::Register,
];
const MAX_LIES: usize = 32;

/// A change to one report, known by its kind and its number among those of that kind.
struct Lie {
    report: Report,
    number: usize,
    /// Without one, the report is replaced by the last of its kind.
    patch: Option<(usize, u8)>,
}

/// About how many reports of a kind one run has.
fn usual_count(report: Report) -> usize {
    match report {
        Report::Event | Report::Register => 24,
        Report::Completion => 80,
        Report::Reply | Report::CommandEntry => 128,
    }
}

impl Lie {
    fn read(script: &mut Script<'_>) -> Self {
        let (kind, number, at, value) =
            (script.byte(), script.byte(), script.byte(), script.byte());
        let patch = (kind < 0xe0).then_some((at.into(), value));
        let report = REPORTS[usize::from(kind) % REPORTS.len()];
        Self { report, number: usize::from(number) % usual_count(report), patch }
    }
}

fn liar(lies: Vec<Lie>, told: Arc<AtomicUsize>) -> impl FnMut(Report, &mut [u8]) {
    let mut history = std::collections::HashMap::<Report, (usize, Vec<u8>)>::new();
    move |report, bytes| {
        let (count, last) = history.entry(report).or_default();
        for lie in lies.iter().filter(|lie| (lie.report, lie.number) == (report, *count)) {
            match lie.patch {
                Some((at, value)) => bytes[at % bytes.len()] = value,
                None => bytes.iter_mut().zip(&*last).for_each(|(byte, old)| *byte = *old),
            }
            told.fetch_add(1, Ordering::Relaxed);
        }
        (*count, *last) = (*count + 1, bytes.to_vec());
    }
}

/// The first byte chooses the NIC and the traffic, and each four after it corrupt one report.
///
/// Data that passes such a NIC is worthless. But nothing panics or waits for ever, no operation
/// completes twice, all complete once the NIC is gone, and no memory stays mapped.
pub fn faulty_device(input: &[u8]) -> usize {
    let mut script = Script(input);
    let seed = script.byte().into();
    let lies = std::iter::from_fn(|| (!script.is_over()).then(|| Lie::read(&mut script)));
    let (lies, told) = (lies.take(MAX_LIES).collect(), Arc::<AtomicUsize>::default());

    let (mut rng, mut world) = (Rng::with_seed(seed), World::new(seed));
    world.may_lie = true;
    world.patience = Duration::from_secs(3);
    let (mut config, builder) = any_setup(&mut rng);
    (config.pin_limit, config.virtual_ports) = (24 << 20, seed % 8 > 0);
    let lie = |nic: &Inspector| nic.tamper(liar(lies, Arc::clone(&told)));
    match world.add_prepared(config, builder, lie) {
        Err((_, nic)) => assert_eq!(nic.audit().mappings, 0, "memory stays mapped"),
        Ok(_) => converse(Traffic::new(world, rng)),
    }
    told.load(Ordering::Relaxed)
}

/// The endpoint talks to itself, so its NIC reports on both ends of every message.
fn converse(mut traffic: Traffic) {
    traffic.interleave(60);
    traffic.take_the_rest();
    traffic.finish_sending();
    traffic.revoke_regions();
    let world = &mut traffic.world;
    world.begin_close(0, usize::MAX);
    // A completion that was spoilt cannot be told from one that is yet to come.
    if !world.run_until(World::has_closed) {
        world.nics[0].strike(Fault::Vanish);
    }
    world.patience = Duration::from_secs(200);
    world.close_in_any_state();
}
