//! `make bench`: every figure of `docs/reference/performance.md`, as a table, as JSON and as plots.
//!
//! The first argument is the folder with the C programs, Open MPI and the provider, which
//! also takes the results. Any others choose sections. It fails if a target is missed.

mod atomics;
mod counts;
mod curves;
mod engine;
mod guarantees;
mod heat_map;
mod mpi;
mod network;
mod patterns;
mod peers;
#[path = "../../tests/puppet/mod.rs"]
mod puppet;
mod report;
mod threads;
mod timings;
mod ucx;
mod workloads;

use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};

use self::report::Report;

type Section = fn(&Path, &mut Report) -> Result<()>;

const SECTIONS: [(&str, &str, Section); 14] = [
    ("cost", "Host cost, by callgrind, without the emulator", counts::host_cost),
    ("ucx", "Against UCX on the same emulated NICs, in the guest", ucx::measure),
    ("way-in", "Instructions for a message through Open MPI, by layer", counts::way_in),
    ("scale", "The matching engine alone", counts::scale),
    ("mpi", "Open MPI on tagwire, against the better of ob1 and UCX", timings::through_mpi),
    ("patterns", "Applications' patterns, against the better of ob1 and UCX", patterns::measure),
    ("network", "Open MPI between two hosts, against ob1 on TCP", network::measure),
    ("atomics", "Atomic operations", atomics::measure),
    ("rust", "The Rust API", timings::through_rust),
    ("threads", "Threads that each exchange with themselves", threads::measure),
    ("guarantees", "The guarantees, in Rust", guarantees::measure),
    ("peers", "Peers that come and go", peers::measure),
    ("mpi-guarantees", "The guarantees, through Open MPI", timings::guarantees_through_mpi),
    ("curves", "Open MPI by size and by depth", curves::measure),
];

fn main() -> Result<ExitCode> {
    puppet::obey_if_puppet();
    let arguments: Vec<_> = std::env::args().skip(1).filter(|word| word != "--bench").collect();
    let (first, rest) = arguments.split_first().context("run this by `make bench`")?;
    if first == workloads::FLAG {
        workloads::run(rest)?;
        return Ok(ExitCode::SUCCESS);
    }
    let (folder, names) = (Path::new(first), SECTIONS.map(|section| section.0));
    let chosen: Vec<_> = rest.iter().map(|name| name.to_lowercase()).collect();
    for name in &chosen {
        ensure!(names.contains(&&**name), "there is no section {name:?}; choose from {names:?}");
    }

    let mut report = Report::default();
    for (name, title, measure) in SECTIONS {
        if chosen.is_empty() || chosen.iter().any(|wanted| wanted == name) {
            report.begin(name, title);
            measure(folder, &mut report)?;
        }
    }
    let path = folder.join("figures.json");
    std::fs::write(&path, serde_json::to_string_pretty(&report)?)?;
    println!("\n{} targets missed; the figures are in {}", report.misses(), path.display());
    Ok(if report.misses() == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
