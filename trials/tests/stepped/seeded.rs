//! A short soak, and the fuzz targets on their seeds and on some noise.

use std::path::Path;

use tagwire_emulator::Fault;
use tagwire_trials::fuzz;
use tagwire_trials::soak::{self, Tally};

fn soak(seed: u64) -> Tally {
    let run = std::panic::catch_unwind(|| soak::run(seed, |_| ()));
    run.unwrap_or_else(|_| panic!("replay it with `make soak ARGS='--seed {seed} --runs 1'`"))
}

#[test]
fn under_any_plan_every_operation_completes_exactly_once() {
    let mut total = Tally::default();
    (0..300).for_each(|seed| total.add(&soak(seed)));
    let Tally { failures, invisible, evictions, partings, restarts, .. } = total;
    assert!(![failures, invisible, evictions, partings, restarts].contains(&0), "{total:?}");
    for (fault, count) in Fault::ALL.iter().zip(total.injected) {
        assert!(count > 0, "no run had a {fault}");
    }
}

#[test]
fn a_seed_replays_the_same_run() {
    (0..20).for_each(|seed| assert_eq!(soak(seed), soak(seed), "seed {seed}"));
    assert_ne!(soak(0).digest, soak(1).digest);
}

/// Runs a target on each of its seeds, and then on `noise` inputs of random bytes.
fn replay(name: &str, target: fn(&[u8]) -> usize, noise: u64) {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../fuzz/seeds").join(name);
    let run = |what: String, input: &[u8]| {
        std::panic::catch_unwind(|| target(input)).unwrap_or_else(|_| panic!("{what} fails"))
    };
    let seeds: Vec<_> = folder.read_dir().unwrap().map(|entry| entry.unwrap().path()).collect();
    let effects: usize = seeds
        .iter()
        .map(|path| run(path.display().to_string(), &std::fs::read(path).unwrap()))
        .sum();
    assert!(!seeds.is_empty() && effects >= seeds.len(), "the seeds of {name} have gone stale");
    for seed in 0..noise {
        let mut rng = fastrand::Rng::with_seed(seed);
        let input: Vec<u8> = (0..rng.usize(..1024) >> rng.u8(..6)).map(|_| rng.u8(..)).collect();
        run(format!("noise of seed {seed}"), &input);
    }
}

#[test]
fn descriptors_survive_a_round_trip() {
    replay("descriptors", fuzz::descriptors, 1000);
}

#[test]
fn the_driver_survives_a_faulty_device() {
    replay("faulty_device", fuzz::faulty_device, 200);
}

#[test]
fn the_emulator_survives_a_faulty_driver() {
    replay("faulty_driver", fuzz::faulty_driver, 1000);
}

#[test]
fn the_emulator_survives_a_faulty_network() {
    replay("faulty_network", fuzz::faulty_network, 500);
}

#[test]
fn an_endpoint_survives_a_faulty_peer() {
    replay("faulty_peer", fuzz::faulty_peer, 300);
}

#[test]
fn matching_follows_the_linear_model() {
    replay("matching", fuzz::matching, 1000);
}
