//! `tagwire inspect`: what running processes wait for.

use std::num::ParseIntError;

use anyhow::{Result, ensure};
use tagwire::inspect;

use crate::report::Report;

#[derive(clap::Args)]
pub struct Arguments {
    /// The processes, such as: 4711 4712, or "$(pgrep app)"
    #[arg(value_name = "PID", value_parser = parse_pids, required_unless_present = "all")]
    pids: Vec<Pids>,
    /// Every process of this user on this host that has an endpoint open
    #[arg(long, short, conflicts_with = "pids")]
    all: bool,
}

/// One argument may be a whole list, as `pgrep` and `pidof` print it.
#[derive(Clone)]
struct Pids(Vec<u32>);

fn parse_pids(text: &str) -> Result<Pids, String> {
    let numbers =
        text.split(|it: char| it == ',' || it.is_whitespace()).filter(|it| !it.is_empty());
    let pids: Result<_, ParseIntError> = numbers.map(str::parse).collect();
    pids.map(Pids).map_err(|_| "give process numbers, as `pgrep NAME` prints them, or --all".into())
}

pub fn run(Arguments { pids, all }: &Arguments) -> Result<Report> {
    let pids = Vec::from_iter(pids.iter().flat_map(|pids| &pids.0).copied());
    ensure!(*all || !pids.is_empty(), "no process is named; give a PID, or --all");
    let report = if *all { inspect::all_processes() } else { inspect::processes(&pids) }?;
    ensure!(
        !report.processes.is_empty(),
        "no process of this user on this host has a tagwire endpoint open; run this where the \
         job's ranks run, as their user"
    );
    Ok(Report::of(serde_json::to_value(&report)?, report.to_string()))
}
