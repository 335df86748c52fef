//! `make bench`: tagwire on the emulator beside Open MPI's ob1 on shared memory.
//!
//! The argument is the compiled `tests/mpi/mpi_probe.c`. Runs alternate, and
//! each ratio is the median over pairs of neighbouring runs, because a shared
//! machine drifts. It fails if a target is missed.

use std::process::{Command, ExitCode};

use anyhow::{Context, Result, ensure};

const PAIRS: usize = 41;

#[derive(Clone, Copy)]
enum Program {
    Tagwire(&'static str),
    Ob1(&'static str),
}

use Program::{Ob1, Tagwire};

/// A name, two programs with the keys of their figures, and the highest ratio allowed.
type Comparison = (&'static str, [(Program, &'static str); 2], Option<f64>);

const LATENCY: (Program, &str) = (Tagwire("latency"), "us");
const DEEP: Program = Tagwire("depth --depth 10000");
const OB1_BANDWIDTH: (Program, &str) = (Ob1("bandwidth"), "mib_per_s");
const COMPARISONS: [Comparison; 6] = [
    ("8-byte latency, us, against ob1", [LATENCY, (Ob1("latency"), "us")], Some(2.0)),
    ("behind 10,000 receives, against none", [(DEEP, "us"), LATENCY], Some(1.25)),
    ("the same, half of them any-source", [(DEEP, "mixed_us"), LATENCY], Some(1.25)),
    (
        "8-byte rate, M/s, against ob1",
        [(Tagwire("rate"), "mmsg_per_s"), (Ob1("rate"), "mmsg_per_s")],
        None,
    ),
    (
        "1 MiB registered, MiB/s, against ob1",
        [(Tagwire("bandwidth"), "mib_per_s"), OB1_BANDWIDTH],
        None,
    ),
    (
        "the same, unregistered",
        [(Tagwire("bandwidth --buffers unregistered"), "mib_per_s"), OB1_BANDWIDTH],
        None,
    ),
];

fn measure((program, key): (Program, &str), probe: &str) -> Result<f64> {
    let (executable, options, probe, case) = match program {
        Tagwire(case) => (env!("CARGO_BIN_EXE_tagwire"), "bench --json --device emu", None, case),
        Ob1(case) => (
            "mpirun",
            "--allow-run-as-root -n 2 --mca pml ob1 --mca btl self,vader",
            Some(probe),
            case,
        ),
    };
    let mut command = Command::new(executable);
    command.args(options.split(' ')).args(probe).args(case.split(' '));
    let output = command.output().with_context(|| format!("could not run {executable}"))?;
    ensure!(
        output.status.success(),
        "{command:?} failed: {}",
        String::from_utf8_lossy(&output.stderr)
    );
    let text = String::from_utf8(output.stdout)?;
    let figure = match program {
        Tagwire(_) => serde_json::from_str::<serde_json::Value>(&text)?[key].as_f64(),
        Ob1(_) => text
            .split_whitespace()
            .find_map(|word| word.strip_prefix(key)?.strip_prefix('=')?.parse().ok()),
    };
    figure.with_context(|| format!("{command:?} printed no {key}"))
}

/// The lower quartile, the median and the upper quartile.
fn quartiles(values: impl Iterator<Item = f64>) -> [f64; 3] {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    [1, 2, 3].map(|quarter| values[(values.len() - 1) * quarter / 4])
}

fn main() -> Result<ExitCode> {
    let probe = std::env::args()
        .skip(1)
        .find(|argument| argument != "--bench")
        .context("run this by `make bench`")?;
    println!(
        "{:38} {:>9} {:>9} {:>6}  {:11}  target",
        format!("medians of {PAIRS} pairs"),
        "ours",
        "other",
        "ratio",
        "quartiles"
    );
    let mut all_met = true;
    for (name, [ours, other], target) in COMPARISONS {
        let pair = |_| Ok([measure(ours, &probe)?, measure(other, &probe)?]);
        let pairs = (0..PAIRS).map(pair).collect::<Result<Vec<_>>>()?;
        let [ours, other] = [0, 1].map(|side| quartiles(pairs.iter().map(|pair| pair[side]))[1]);
        let [low, ratio, high] = quartiles(pairs.iter().map(|pair| pair[0] / pair[1]));
        let met = target.is_none_or(|most| ratio <= most);
        let verdict = target.map_or(String::new(), |most| {
            format!("{most:.2} {}", if met { "met" } else { "MISSED" })
        });
        println!("{name:38} {ours:9.3} {other:9.3} {ratio:6.2}  {low:.2} - {high:.2}  {verdict}");
        all_met &= met;
    }
    Ok(if all_met { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
