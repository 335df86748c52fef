//! Open MPI between two network namespaces: tagwire over UDP against `ob1` over TCP.

use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};
use serde_json::Value;

use crate::mpi::{Output, output_of};
use crate::report::Report;
use crate::report::Target::{AtLeast, AtMost};

const HOSTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/network/hosts.sh");
const ROUNDS: usize = 7;
pub const UDP: Option<&str> = Some("emu:net=eth0");
const LOSSY: Option<&str> = Some("emu:net=eth0,faults=loss=1%");
pub const TCP: Option<&str> = None;

/// Runs a case of `mpi_probe` with a rank on each host, and each host on a core of its own.
fn run(folder: &Path, device: Option<&str>, case: &str) -> Result<Output> {
    let (mut command, mpirun) = (Command::new(HOSTS), folder.join("openmpi/bin/mpirun"));
    command.args(["taskset", "--cpu-list", "0"]).env("SECOND_CORE", "1").env("TAGWIRE_STATS", "1");
    match device {
        Some(it) => {
            command.arg(folder.join("bin/tagwire")).args(["run", "--device", it]).arg(mpirun)
        }
        None => command.arg(mpirun).args("--mca pml ob1 --mca btl self,tcp".split(' ')),
    };
    command.args(["--allow-run-as-root", "-n", "2"]).arg(folder.join("mpi_probe")).arg(case);
    let (text, log) = output_of(&mut command)?;
    let endpoints = log.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
    // A rank's few operations on its own window stay within its NIC.
    let on_udp = endpoints.filter(|it| {
        it["packets_udp"] != 0 && it["packets_shared_memory"].as_u64().is_some_and(|own| own < 100)
    });
    // Each of the two ranks has an endpoint for messages, and one for windows.
    ensure!(on_udp.count() == device.map_or(0, |_| 4), "{command:?} took another way:\n{log}");
    Ok(Output(text))
}

/// If not, it says so.
pub fn is_possible() -> bool {
    let is_root = rustix::process::geteuid().is_root();
    if !is_root {
        println!("  not measured, because network namespaces need root");
    }
    is_root
}

/// The figure with this `key`, from runs of a `case` on each of two devices in turn.
pub fn pairs(
    folder: &Path,
    (case, key): (&str, &str),
    sides: [Option<&str>; 2],
) -> Result<Vec<[f64; 2]>> {
    let once = |device| run(folder, device, case)?.last(key);
    (0..ROUNDS).map(|_| Ok([once(sides[0])?, once(sides[1])?])).collect()
}

pub fn measure(folder: &Path, report: &mut Report) -> Result<()> {
    if !is_possible() {
        return Ok(());
    }
    for (name, case, key, sides, target) in [
        ("8-byte latency, us: ours / TCP", "latency", "us", [UDP, TCP], AtMost(1.0)),
        ("8-byte rate, M/s: ours / TCP", "rate", "mmsg_per_s", [UDP, TCP], AtLeast(1.0)),
        ("1 MiB bandwidth, MiB/s: ours / TCP", "bandwidth", "mib_per_s", [UDP, TCP], AtLeast(0.5)),
        ("the same: with 1% loss / without", "bandwidth", "mib_per_s", [LOSSY, UDP], AtLeast(0.1)),
    ] {
        report.ratio(name, &pairs(folder, (case, key), sides)?, target);
    }
    Ok(())
}
