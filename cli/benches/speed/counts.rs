//! Instructions, as callgrind counts them. They do not depend on the machine's load.

use std::path::Path;
use std::process::Command;
use std::time::Instant;

use anyhow::{Result, ensure};

use crate::engine::{Kind, Queue, STEPS};
use crate::mpi::{Transport, output_of};
use crate::report::Report;
use crate::report::Target::{self, AtMost};
use crate::workloads::{Case, FLAG, MESSAGES, WARM_UP, pass_long_messages};

/// The two ways into the emulator from a warm endpoint. A card does that work itself.
const DOORBELL: &str = "EmulatedDevice as tagwire_hal::Device>::write64";
const IDLE: &str = "EmulatedDevice as tagwire_hal::Device>::idle";

/// The ways into the library, from Rust and from C.
const CALLS: [&str; 3] =
    ["::workloads::calls::", "tagwire_fi::port::messages::t", "tagwire_fi::queue::calls::read"];

/// What a program did inside its function `counted`.
struct Count {
    /// All but the emulator's.
    instructions: f64,
    /// Those of them that are the calling loop's own.
    in_loop: f64,
    in_emulator: f64,
    doorbells: f64,
    /// What it printed.
    text: String,
}

fn count(folder: &Path, program: &Path, arguments: &str) -> Result<Count> {
    count_under(callgrind_within(&["counted"]), folder, program, arguments)
}

fn callgrind_within(functions: &[&str]) -> Command {
    let mut command = Command::new("valgrind");
    command.args(functions.iter().map(|name| format!("--toggle-collect={name}")));
    command
}

/// `command` ends with valgrind, and the functions that it is to count within.
fn count_under(
    mut command: Command,
    folder: &Path,
    program: &Path,
    arguments: &str,
) -> Result<Count> {
    let profile = folder.join(format!("callgrind.{}", arguments.replace(' ', ".")));
    command.args(["--tool=callgrind", "--compress-strings=no"]);
    command.arg(format!("--callgrind-out-file={}", profile.display()));
    command.env("FI_PROVIDER_PATH", folder.join("lib/libfabric")).env("TAGWIRE_DEVICE", "emu");
    let text = output_of(command.arg(program).args(arguments.split(' ')))?.0;

    let profile = std::fs::read_to_string(profile)?;
    let (mut count, mut lines) = (
        Count { instructions: 0.0, in_loop: 0.0, in_emulator: 0.0, doorbells: 0.0, text },
        profile.lines(),
    );
    let number = |line: Option<&str>, position| -> Result<f64> {
        Ok(line.and_then(|line| line.split([' ', '=']).nth(position)).unwrap_or("0").parse()?)
    };
    while let Some(line) = lines.next() {
        if line.starts_with("summary:") {
            count.instructions += number(Some(line), 1)?;
            count.in_loop += number(Some(line), 1)?;
        } else if line.starts_with("cfn=") && CALLS.iter().any(|call| line.contains(call)) {
            count.in_loop -= number(lines.nth(1), 1)?;
        } else if line.starts_with("cfn=") && (line.ends_with(DOORBELL) || line.ends_with(IDLE)) {
            let calls = number(lines.next(), 1)?;
            count.doorbells += if line.ends_with(DOORBELL) { calls } else { 0.0 };
            let inside = number(lines.next(), 1)?;
            count.instructions -= inside;
            count.in_emulator += inside;
        }
    }
    ensure!(count.instructions > 0.0, "callgrind counted nothing in {command:?}");
    Ok(count)
}

fn count_own(folder: &Path, workload: &str) -> Result<Count> {
    count(folder, &std::env::current_exe()?, &format!("{FLAG} {workload}"))
}

/// A case, the most that it may cost, and the windows and receive buffers that it is counted with.
type Cost = (Case, &'static str, f64, &'static [usize], &'static [usize]);

const COSTS: [Cost; 5] = [
    (Case::Inject, "inject", 180.0, &[1, 64], &[64]),
    (Case::Send, "send, with its completion", 450.0, &[1, 64], &[64]),
    (Case::InOrder, "receive in order", 420.0, &[1, 64], &[64, 65_536]),
    (Case::OutOfOrder, "receive out of order", 650.0, &[64], &[64, 65_536]),
    (Case::Unexpected, "receive after its message", 650.0, &[1, 64], &[64, 65_536]),
];

pub fn host_cost(folder: &Path, report: &mut Report) -> Result<()> {
    let per_message = |total: f64| [total / MESSAGES as f64];
    for (case, what, most, windows, lens) in COSTS {
        for (window, len) in
            windows.iter().flat_map(|window| lens.iter().map(move |len| (window, len)))
        {
            let count = count_own(folder, &format!("{} {window} {len}", case as usize))?;
            let name = format!("{what}, {window} in flight, {len} B");
            report.value(&name, per_message(count.instructions - count.in_loop), AtMost(most));
            report.value("  with the calling loop", per_message(count.instructions), Target::None);
            report.value(
                "  NIC completions",
                per_message(count.text.trim().parse()?),
                Target::None,
            );
            if matches!(case, Case::Inject | Case::Send) {
                // Callgrind counts calls even while it counts no instructions.
                let doorbells = count.doorbells / (WARM_UP + MESSAGES) as f64;
                report.value("  doorbells", [doorbells], Target::None);
            }
        }
    }
    for (part, window) in
        ["inject", "send", "receive"].into_iter().flat_map(|it| [(it, 1), (it, 64)])
    {
        let count =
            count(folder, &folder.join("provider_cost"), &format!("{part} {window} {MESSAGES}"))?;
        let name = format!("{part} through the provider, {window} in flight");
        report.value(&name, per_message(count.instructions - count.in_loop), Target::None);
    }
    for (what, registered) in [("a registered", true), ("an unregistered", false)] {
        let name = format!("firmware commands for a send of 1 MiB from {what} buffer");
        report.value(&name, [pass_long_messages(registered)?.commands_each], AtMost(0.0));
    }
    Ok(())
}

/// To bind a long message's key and to revoke it, without the poll that finds that done.
pub fn instructions_for_a_key(folder: &Path) -> Result<f64> {
    let steps =
        ["*KeyPool::lend", "*::post_key_change", "*KeyPool::revoke", "*KeyPool::on_revoked"];
    let (command, own) = (callgrind_within(&steps), std::env::current_exe()?);
    let count = count_under(command, folder, &own, &format!("{FLAG} long"))?;
    Ok(count.instructions / count.text.trim().parse::<f64>()?)
}

/// What is left without the provider's calls is what one that does nothing would cost.
pub fn way_in(folder: &Path, report: &mut Report) -> Result<()> {
    let count_on = |transport: Transport| {
        let mut command = transport.launcher(folder);
        command.args(["-n", "1", "valgrind", "--toggle-collect=counted"]);
        let arguments = format!("{MESSAGES} {}", transport.name());
        count_under(command, folder, &folder.join("way_in"), &arguments)
    };
    let ours = count_on(Transport::Tagwire)?;
    for (name, instructions) in [
        ("Open MPI, over a provider that does nothing", ours.in_loop),
        ("the provider and the library", ours.instructions - ours.in_loop),
        ("the emulated NIC", ours.in_emulator),
        ("all of Open MPI and UCX", count_on(Transport::Ucx)?.instructions),
    ] {
        report.value(name, [instructions / MESSAGES as f64], Target::None);
    }
    Ok(())
}

pub fn scale(folder: &Path, report: &mut Report) -> Result<()> {
    for (number, kind) in Kind::ALL.into_iter().enumerate() {
        let mut costs = Vec::new();
        for depth in [10, 1000, 1_000_000] {
            let count = count_own(folder, &format!("match {number} {depth}"))?;
            costs.push(count.instructions / STEPS as f64);
        }
        let [least, most] =
            [f64::min, f64::max].map(|pick| costs.iter().copied().fold(costs[0], pick));
        let name = format!("{kind}: instructions, most / least");
        report.ratio(&name, &[[most, least]], AtMost(1.5));

        let mut queues = [1_000_000, 10].map(|depth| Queue::new(kind, depth));
        let time = |queue: &mut Queue| {
            let start = Instant::now();
            queue.turn_over();
            start.elapsed().as_secs_f64() * 1e9 / STEPS as f64
        };
        let times = [(); 15].map(|()| queues.each_mut().map(time));
        report.ratio("  ns: 1,000,000 entries / 10", &times, Target::None);
        let mut command = Command::new(std::env::current_exe()?);
        let bytes = output_of(command.args([FLAG, "size", &number.to_string()]))?.0;
        report.value("  resident bytes for an entry", [bytes.trim().parse()?], Target::None);
    }
    Ok(())
}
