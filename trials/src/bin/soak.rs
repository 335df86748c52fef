//! `make soak`.

use std::process::ExitCode;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use clap::Parser;
use tagwire_emulator::Fault;
use tagwire_trials::soak::{self, Tally};

/// Seeded runs of three to eight endpoints under fault plans. It fails on any breach.
#[derive(Parser)]
struct Arguments {
    /// How many runs
    #[arg(long, default_value_t = 10_000)]
    runs: u64,
    /// The first run's seed; the others count up from it
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// How many threads share the runs [default: one for each core]
    #[arg(long)]
    threads: Option<std::num::NonZeroUsize>,
}

fn main() -> ExitCode {
    let Arguments { runs, seed, threads } = Arguments::parse();
    env_logger::Builder::from_env(env_logger::Env::new().filter_or("TAGWIRE_LOG", "off")).init();
    let (next, bar) = (AtomicU64::new(0), indicatif::ProgressBar::new(runs));
    let (total, breaches) = (Mutex::new(Tally::default()), Mutex::new(Vec::new()));
    let work = || {
        while let run = next.fetch_add(1, Ordering::Relaxed)
            && run < runs
        {
            let seed = seed.wrapping_add(run);
            let tell = |line: &str| {
                if runs == 1 {
                    println!("{line}")
                }
            };
            match std::panic::catch_unwind(|| soak::run(seed, tell)) {
                Ok(tally) => total.lock().unwrap().add(&tally),
                Err(_) => {
                    eprintln!("BREACH: replay it with `make soak ARGS='--seed {seed} --runs 1'`");
                    breaches.lock().unwrap().push(seed);
                }
            }
            bar.inc(1);
        }
    };
    let threads = threads.or(std::thread::available_parallelism().ok()).map_or(1, usize::from);
    std::thread::scope(|scope| (0..threads).for_each(|_| drop(scope.spawn(work))));
    bar.finish_and_clear();

    let (total, breaches) = (total.into_inner().unwrap(), breaches.into_inner().unwrap());
    println!("faults injected");
    Fault::ALL
        .iter()
        .zip(total.injected)
        .for_each(|(fault, count)| println!("  {fault:<16}{count:>10}"));
    for (name, count) in [
        ("runs", runs),
        ("  with no error", total.invisible),
        ("operations", total.operations),
        ("  failed", total.failures),
        ("evictions", total.evictions),
        ("partings", total.partings),
        ("restarts", total.restarts),
        ("breaches", breaches.len() as u64),
    ] {
        println!("{name:<18}{count:>10}");
    }
    if breaches.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
