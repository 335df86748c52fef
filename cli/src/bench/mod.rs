//! `tagwire bench`.

mod shapes;

use anyhow::{Context, Result};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use self::shapes::Bench;
use crate::buffers::Buffers;
use crate::pair::{self, Second};
use crate::report::Report;

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum, serde::Serialize)]
#[serde(rename_all = "lowercase")]
enum Shape {
    /// Half a round trip of 8 bytes
    Latency,
    /// Messages of 8 bytes, 64 at a time
    Rate,
    /// Messages of 1 MiB, 8 at a time
    Bandwidth,
    /// Latency behind posted receives that name the peer, and again with half of them any-source
    Depth,
}

#[derive(clap::Args)]
pub struct Arguments {
    #[arg(ignore_case = true)]
    shape: Shape,
    /// Other receives that stay posted meanwhile [default: 1000 for depth, otherwise 0]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(..=1_000_000))]
    depth: Option<u64>,
    /// The kind of buffer, for rate and bandwidth
    #[arg(long, value_name = "KIND", ignore_case = true, default_value = "registered")]
    buffers: Buffers,
    #[command(flatten)]
    pair: pair::Arguments,
}

pub fn run(arguments: &Arguments, second: &Second) -> Result<Report> {
    let Arguments { shape, buffers, .. } = *arguments;
    let depth = arguments.depth.unwrap_or(if shape == Shape::Depth { 1000 } else { 0 });
    let job = serde_json::json!({ "command": "bench", "shape": shape, "depth": depth });
    arguments.pair.run(second, job, |pair| {
        if arguments.pair.is_local() {
            take_core(pair.rank).context("could not bind the process to a core")?;
        }
        let report = pair.report().row("depth", "receives posted", depth);
        let mut bench = Bench::new(pair);
        let mut latency =
            |mixed| bench.behind(depth, mixed, |bench| bench.ping_pong(mixed)).map(rounded);
        Ok(match shape {
            Shape::Latency => report.row("us", "half a round trip, us", latency(false)?),
            Shape::Depth => report.row("us", "half a round trip, us", latency(false)?).row(
                "mixed_us",
                "the same, any-source, us",
                latency(true)?,
            ),
            Shape::Rate => {
                let rate = bench.behind(depth, false, |bench| bench.stream(64, 8, buffers))?;
                report.row("mmsg_per_s", "million messages/s", rounded(rate / 1e6))
            }
            Shape::Bandwidth => {
                let rate = bench.behind(depth, false, |bench| bench.stream(8, 1 << 20, buffers))?;
                report.row("mib_per_s", "MiB/s", rounded(rate))
            }
        })
    })
}

fn rounded(figure: f64) -> f64 {
    (figure * 1e4).round() / 1e4
}

/// Binds every thread of this process to a core of its own, as `mpirun` does a rank.
fn take_core(rank: usize) -> Result<()> {
    let allowed = sched_getaffinity(None)?;
    let cores: Vec<_> = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)).collect();
    let mut own = CpuSet::new();
    own.set(cores[rank % cores.len()]);
    for thread in std::fs::read_dir("/proc/self/task")? {
        let id = thread?.file_name().to_string_lossy().parse()?;
        sched_setaffinity(rustix::process::Pid::from_raw(id), &own)?;
    }
    Ok(())
}
