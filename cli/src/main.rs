//! The `tagwire` program.

mod bench;
mod buffers;
mod emulate;
mod exchange;
mod line;
mod pair;
mod report;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

use crate::report::Report;

/// Tagged messaging on ConnectX NICs through VFIO, or on an emulated NIC.
#[derive(Parser)]
#[command(name = "tagwire", version, infer_subcommands = true)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    /// Print one JSON object instead of a table
    #[arg(long, global = true)]
    json: bool,
    #[command(flatten)]
    second: pair::Second,
}

#[derive(Subcommand)]
enum Command {
    /// Trade tagged messages of all sizes between two processes, and check every byte
    Exchange(exchange::Arguments),
    /// Measure latency, message rate or bandwidth between two processes
    Bench(bench::Arguments),
    /// Serve one emulated NIC over vfio-user, for a virtual machine to attach
    Emulate(emulate::Arguments),
}

fn main() -> ExitCode {
    let Arguments { command, json, second } = Arguments::parse();
    env_logger::init_from_env(env_logger::Env::new().filter_or("TAGWIRE_LOG", "warn"));
    let outcome = match command {
        Command::Exchange(arguments) => exchange::run(&arguments, &second, json),
        Command::Bench(arguments) => bench::run(&arguments, &second),
        Command::Emulate(arguments) => emulate::run(&arguments, json),
    };
    outcome.unwrap_or_else(|error| Report::fatal(&error)).print(json)
}
