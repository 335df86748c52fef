//! The `tagwire` program.

mod bench;
mod buffers;
mod card;
mod emulate;
mod exchange;
mod help;
mod inspect;
mod line;
mod pair;
mod patience;
mod report;
mod run;

use std::io::Write;
use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};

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
    /// Run an MPI job, or any libfabric program, on tagwire
    Run(run::Arguments),
    /// Show what running processes wait for, and name the likely cause of a hang
    ///
    /// It lists each endpoint's posted receives, unexpected messages, sends in flight, sessions and
    /// counters, but no payload. The processes need no preparation, and are not held up. Only their
    /// own user and root can ask them.
    Inspect(inspect::Arguments),
    /// Serve one emulated NIC over vfio-user, for a virtual machine to attach
    Emulate(Box<emulate::Arguments>),
    /// Show this host's ConnectX functions, and whether each can be used
    List,
    /// Hand functions to vfio-pci
    Bind(card::binding::Bind),
    /// Give functions back to the drivers that they had
    Unbind(card::binding::Unbind),
    /// Find what keeps this user from using a card, and the commands that cure it
    Doctor(card::doctor::Arguments),
    /// Show a NIC's firmware, port and limits, and whether it matches tags
    Info(card::Choice),
    /// Check traffic in loopback, then observe how the NIC's tag list behaves
    Selftest(Box<card::selftest::Arguments>),
    /// Print the completions for a shell
    ///
    /// For bash, add this to ~/.bashrc: source <(tagwire completions bash)
    Completions(help::Completions),
    /// Write the manual pages
    ManPages(help::ManPages),
}

fn main() -> ExitCode {
    let Arguments { command, json, second } = Arguments::try_parse().unwrap_or_else(|error| {
        if error.use_stderr() && std::env::args_os().any(|argument| argument == "--json") {
            println!("{}", serde_json::json!({ "error": error.render().to_string() }));
        }
        error.exit()
    });
    let outcome = start_logging().and_then(|()| match command {
        Command::Exchange(arguments) => exchange::run(&arguments, &second, json),
        Command::Bench(arguments) => bench::run(&arguments, &second),
        Command::Emulate(arguments) => emulate::run(&arguments, json),
        Command::Run(arguments) => run::run(&arguments),
        Command::Inspect(arguments) => inspect::run(&arguments),
        Command::Completions(arguments) => help::completions(&arguments, Arguments::command()),
        Command::ManPages(arguments) => help::man_pages(&arguments, Arguments::command()),
        Command::List => Ok(card::list::run()),
        Command::Bind(arguments) => card::binding::bind(&arguments),
        Command::Unbind(arguments) => card::binding::unbind(&arguments),
        Command::Doctor(arguments) => card::doctor::run(&arguments, json),
        Command::Info(choice) => card::info::run(&choice, json),
        Command::Selftest(arguments) => card::selftest::run(&arguments, json),
    });
    outcome.unwrap_or_else(|error| Report::fatal(&error)).print(json)
}

fn start_logging() -> Result<()> {
    env_logger::Builder::new()
        .filter_level(tagwire::plumbing::log_level()?)
        .format(|out, record| writeln!(out, "tagwire: {}", record.args()))
        .init();
    Ok(())
}
