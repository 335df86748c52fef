//! What an atomic operation costs: against a read, and through Open MPI against TCP.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use tagwire::{Atomic, AtomicOp, Buffer, Device, Endpoint, Key, Rejected, Rights, Selector};

use crate::report::Report;
use crate::report::Target::AtMost;
use crate::{network, workloads};

const ROUNDS: usize = 31;
const CALLS: u64 = 20_000;

fn open() -> Result<Endpoint> {
    Ok(Endpoint::builder().device(Device::emulated()).open()?)
}

/// The other process. It polls, because an emulated NIC runs on its host's core.
pub fn serve(client: &str) -> Result<()> {
    let endpoint = open()?;
    let region = endpoint.expose(endpoint.allocate(8)?, Rights::ReadWrite)?;
    println!("{} {}", endpoint.address(), u64::from(region.key()));
    // It ends with the client's message, or with its death.
    endpoint.receive(Selector::any().from(endpoint.insert(&client.parse()?)?), Vec::new(), 0)?;
    while endpoint.poll().is_none() {}
    Ok(())
}

/// Microseconds for each of a run of operations, one at a time, and the number that the last gave.
fn time(endpoint: &Endpoint, start: impl Fn(Buffer) -> Result<(), Rejected>) -> Result<(f64, u64)> {
    let (mut buffer, mut last, began) = (Buffer::from(vec![0; 8]), 0, Instant::now());
    for _ in 0..CALLS {
        start(buffer)?;
        let done =
            std::iter::repeat_with(|| endpoint.poll()).flatten().next().context("endless")?;
        (last, buffer) = (done.number()?, done.buffer);
    }
    Ok((began.elapsed().as_secs_f64() * 1e6 / CALLS as f64, last))
}

fn against_reads() -> Result<Vec<[f64; 2]>> {
    let (endpoint, mut line) = (open()?, String::new());
    let mut server = Command::new(std::env::current_exe()?)
        .args([workloads::FLAG, "region", &endpoint.address().to_string()])
        .stdout(Stdio::piped())
        .spawn()?;
    BufReader::new(server.stdout.take().context("no pipe")?).read_line(&mut line)?;
    let (address, key) = line.trim().split_once(' ').context("the server did not start")?;
    let (peer, key) = (endpoint.insert(&address.parse()?)?, Key::from(key.parse::<u64>()?));
    let one = || Atomic::new(AtomicOp::Add, 1u64);
    let pair = |round| {
        let (add, _) = time(&endpoint, |it| endpoint.fetch_atomic(peer, key, 0, one(), it, 0))?;
        let (read, sum) = time(&endpoint, |it| endpoint.read(peer, key, 0, it, 0))?;
        ensure!(sum == round * CALLS, "the counter is {sum} after {round} rounds of {CALLS}");
        Ok([add, read])
    };
    let pairs = (1..=ROUNDS as u64).map(pair).collect();
    endpoint.inject(peer, 0, &[])?;
    while server.try_wait()?.is_none() {
        endpoint.poll();
    }
    pairs
}

pub fn measure(folder: &Path, report: &mut Report) -> Result<()> {
    report.ratio("8 bytes, us: fetch-and-add / read", &against_reads()?, AtMost(1.2));
    report.aim(AtMost(1.0));
    if network::is_possible() {
        let pairs = network::pairs(folder, ("fetch-and-op", "us"), [network::UDP, network::TCP])?;
        report.ratio("fetch-and-op and flush, two hosts, us: ours / TCP", &pairs, AtMost(1.0));
        report.aim(AtMost(0.5));
    }
    Ok(())
}
