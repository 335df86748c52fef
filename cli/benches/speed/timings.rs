//! The timed comparisons with other MPI transports. Runs alternate.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};

use crate::mpi::{Transport, output_of};
use crate::report::Target::{self, AtLeast, AtMost};
use crate::report::{Report, Spread, percentile};

const ROUNDS: usize = 15;

fn rounds<T>(count: usize, round: impl FnMut() -> Result<T>) -> Result<Vec<T>> {
    std::iter::repeat_with(round).take(count).collect()
}

#[derive(Clone, Copy, PartialEq)]
enum Ratio {
    /// Our time over theirs.
    Time,
    /// Our rate over theirs.
    Rate,
    /// Their time over ours.
    SpeedUp,
}

pub fn through_mpi(folder: &Path, report: &mut Report) -> Result<()> {
    for (name, case, key, ratio, [target, aim]) in [
        ("8-byte latency, us", "latency", "us", Ratio::Time, [2.0, 1.0].map(AtMost)),
        ("8-byte rate, M/s", "rate", "mmsg_per_s", Ratio::Rate, [0.5, 1.0].map(AtLeast)),
        ("1 MiB bandwidth, MiB/s", "bandwidth", "mib_per_s", Ratio::Rate, [1.2, 1.6].map(AtLeast)),
        (
            "latency behind 10,000 receives, us",
            "depth 10000",
            "us",
            Ratio::SpeedUp,
            [50.0, 200.0].map(AtLeast),
        ),
        (
            "probe miss behind 10,000 messages, us",
            "unexpected 10000",
            "iprobe_miss_us",
            Ratio::SpeedUp,
            [100.0, 500.0].map(AtLeast),
        ),
    ] {
        // The last line of `depth` is the one with half of the receives any-source.
        let once =
            |transport: Transport| transport.run(folder, &format!("mpi_probe {case}"))?.last(key);
        let runs = rounds(ROUNDS, || {
            Ok([once(Transport::Ob1)?, once(Transport::Tagwire)?, once(Transport::Ucx)?])
        })?;
        let [ob1, ucx] = [0, 2].map(|side| Spread::of(runs.iter().map(|run| run[side])).median);
        let (best, peer) = match (ob1 > ucx) == (ratio == Ratio::Rate) {
            true => (0, Transport::Ob1.name()),
            false => (2, Transport::Ucx.name()),
        };
        let (order, terms) = match ratio {
            Ratio::SpeedUp => ([best, 1], format!("{peer} / ours")),
            Ratio::Time | Ratio::Rate => ([1, best], format!("ours / {peer}")),
        };
        let pairs: Vec<_> = runs.iter().map(|run| order.map(|side| run[side])).collect();
        report.ratio(&format!("{name}: {terms}"), &pairs, target);
        report.aim(aim);
    }
    Ok(())
}

pub fn through_rust(folder: &Path, report: &mut Report) -> Result<()> {
    let ours = |shape: &str, key: &str| {
        let mut command = Command::new(folder.join("bin/tagwire"));
        command.args(["bench", "--json", "--device", "emu"]).args(shape.split(' '));
        let figures: serde_json::Value = serde_json::from_str(&output_of(&mut command)?.0)?;
        figures[key].as_f64().with_context(|| format!("{command:?} printed no {key}"))
    };
    for (name, shape, key, target) in [
        ("8-byte latency, us", "latency", "us", AtMost(2.0)),
        ("8-byte rate, M/s", "rate", "mmsg_per_s", Target::None),
        ("1 MiB bandwidth, registered, MiB/s", "bandwidth", "mib_per_s", Target::None),
    ] {
        let ob1 = || Transport::Ob1.run(folder, &format!("mpi_probe {shape}"))?.last(key);
        let pairs = rounds(ROUNDS, || Ok([ours(shape, key)?, ob1()?]))?;
        report.ratio(&format!("{name}: ours / ob1"), &pairs, target);
    }
    for (name, key) in [("all exact", "us"), ("half any-source", "mixed_us")] {
        let pair = || Ok([ours("depth --depth 10000", key)?, ours("latency", "us")?]);
        let name = format!("latency, us: behind 10,000 receives, {name} / none");
        report.ratio(&name, &rounds(2 * ROUNDS + 1, pair)?, AtMost(1.25));
    }
    Ok(())
}

pub fn guarantees_through_mpi(folder: &Path, report: &mut Report) -> Result<()> {
    let probe = |case| Transport::Tagwire.run(folder, &format!("mpi_probe {case}"));
    let mut waits = rounds(8, || probe("progress")?.all("wait_ms"))?.concat();
    let name = format!("wait for a rank that sleeps, ms: 95th percentile of {}", waits.len());
    report.value(&name, [percentile(&mut waits, 95)], AtMost(5.0));

    for peer in [Transport::Ob1, Transport::Ucx] {
        let mut waits = peer.run(folder, "mpi_probe progress")?.all("wait_ms")?;
        let name = format!("  the longest with {}, where the sleep is 300", peer.name());
        report.value(&name, [percentile(&mut waits, 100)], Target::None);
    }

    let floods = rounds(3, || probe("flood"))?;
    for (side, most) in [("receiver", 80.0), ("sender", 16.0)] {
        let growths = floods.iter().map(|flood| flood.last(&format!("{side}_growth_mib")));
        let growths = growths.collect::<Result<Vec<_>>>()?;
        report.value(&format!("growth of a flood's {side}, MiB"), growths, AtMost(most));
    }
    Ok(())
}
