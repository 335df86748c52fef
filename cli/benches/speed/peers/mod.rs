//! Peers that come and go, by the ten thousand.

mod calls;
mod roles;

use std::io::{BufRead, BufReader, Lines, Write};
use std::path::Path;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;

pub use self::roles::play;
use self::roles::{Footprint, VISITORS};
use crate::puppet::{Order, Puppet, Setup};
use crate::report::Report;
use crate::report::Target::{self, AtLeast, AtMost};
use crate::workloads::FLAG;

const CONNECTIONS: usize = 256;
const MIB: f64 = (1 << 20) as f64;
const PATIENCE: Duration = Duration::from_secs(120);

pub fn measure(_: &Path, report: &mut Report) -> Result<()> {
    clients_in_turn(report)?;
    live_peers(report)?;
    inserted(report);
    idle_poll(report)?;
    calls::measure(report)
}

/// This program in one of its [`roles`], under the usual limit on descriptors. Dropping it kills it.
struct Player {
    child: Child,
    says: Lines<BufReader<ChildStdout>>,
}

impl Player {
    fn start(role: &str) -> Result<Self> {
        let mut command = Command::new(std::env::current_exe()?);
        command.args([FLAG, "peers"]).args(role.split(' '));
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let says = BufReader::new(child.stdout.take().context("it has no output")?).lines();
        Ok(Self { child, says })
    }

    /// A server, and its address.
    fn server(connections: usize) -> Result<(Self, String)> {
        let mut server = Self::start(&format!("server {connections}"))?;
        server.hear().map(|address| (server, address))
    }

    fn tell(&self, order: &str) -> Result<()> {
        Ok(writeln!(self.child.stdin.as_ref().context("it has no input")?, "{order}")?)
    }

    fn hear<T: DeserializeOwned>(&mut self) -> Result<T> {
        Ok(serde_json::from_str(&self.says.next().context("a process has failed")??)?)
    }

    fn ask<T: DeserializeOwned>(&mut self, order: &str) -> Result<T> {
        self.tell(order)?;
        self.hear()
    }

    /// A server's footprint, once it has let go of all its clients.
    fn footprint_when_alone(&mut self) -> Result<Footprint> {
        let start = Instant::now();
        loop {
            let now: Footprint = self.ask("footprint")?;
            if now.associations + now.connections + now.links == 0 {
                return Ok(now);
            }
            ensure!(start.elapsed() < PATIENCE, "the server still holds {now:?}");
            std::thread::sleep(Duration::from_millis(100));
        }
    }
}

impl Drop for Player {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// A table is emptiest just after it has grown, so this takes the worst of several sizes.
fn inserted(report: &mut Report) {
    let mut puppet = Puppet::start(Setup::default());
    let mut resident = |peers| {
        puppet.have(Order::MeetStrangers(peers));
        puppet.ask::<[f64; 2]>(Order::Memory)[0]
    };
    let before = resident(1);
    let each = (10..=20).map(|step| (resident(step * 10_000) - before) / f64::from(step * 10_000));
    report.value("an inserted peer, resident bytes, at worst", each.reduce(f64::max), AtMost(64.0));
    report.aim(AtMost(32.0));
}

/// Processes with so many NICs each, and so many endpoints on each NIC.
fn crowds(server: &str, processes: usize, nics: usize, endpoints: usize) -> Result<Vec<Player>> {
    (0..processes).map(|_| Player::start(&format!("crowd {server} {nics} {endpoints}"))).collect()
}

/// Has every endpoint of the crowds exchange a message with its server. Gives how many did.
fn exchange(crowds: &mut [Player]) -> Result<usize> {
    crowds.iter().try_for_each(|crowd| crowd.tell("exchange"))?;
    crowds.iter_mut().map(Player::hear::<usize>).sum()
}

fn idle_poll(report: &mut Report) -> Result<()> {
    let star = |processes, nics| -> Result<_> {
        let (mut server, address) = Player::server(1024)?;
        let mut crowds = crowds(&address, processes, nics, 1)?;
        crowds.iter_mut().try_for_each(|crowd| crowd.hear::<f64>().map(drop))?;
        exchange(&mut crowds)?;
        let connections = server.ask::<Footprint>("footprint")?.connections;
        ensure!(connections == processes * nics, "the server has {connections} connections");
        Ok((server, crowds))
    };
    let (mut many, mut two) = (star(10, 100)?, star(1, 2)?);
    // Together the runs are longer than the time between two keepalives.
    let pair = |_| Ok([many.0.ask("idle-poll")?, two.0.ask("idle-poll")?]);
    let times = (0..31).map(pair).collect::<Result<Vec<_>>>()?;
    report.ratio("idle poll, ns: connections to 1,000 NICs / 2", &times, AtMost(2.0));
    report.aim(AtMost(1.2));
    Ok(())
}

fn live_peers(report: &mut Report) -> Result<()> {
    const ROUNDS: usize = 2;
    let (mut server, address) = Player::server(CONNECTIONS)?;
    let before: Footprint = server.ask("footprint")?;
    let mut crowds = crowds(&address, 10, 25, 40)?;
    let sizes = crowds.iter_mut().map(Player::hear).collect::<Result<Vec<f64>>>()?;
    let start = Instant::now();
    let served = (0..ROUNDS).map(|_| exchange(&mut crowds)).collect::<Result<Vec<_>>>()?;
    let (seconds, after) = (start.elapsed().as_secs_f64(), server.ask::<Footprint>("footprint")?);
    let peers = served.into_iter().fold(after.associations, usize::min) as f64;
    report.value("live peers that exchange on 256 connections", [peers], AtLeast(10_000.0));
    report.value("  connections at the end", [after.connections as f64], Target::None);
    report.value("  exchanges a second", [ROUNDS as f64 * peers / seconds], Target::None);
    let growth = (after.resident - before.resident) / MIB;
    report.value("  growth of the server, MiB", [growth], Target::None);
    report.value("  descriptors of the server", [after.descriptors as f64], Target::None);
    let sizes = sizes.into_iter().map(|bytes| bytes / 1024.0);
    report.value("  a peer's own endpoint, resident KiB", sizes, Target::None);
    Ok(())
}

/// Runs processes of visitors, two at a time, and gives how many clients were served. Every other
/// process is killed, and the rest exit. The server is looked at in between.
fn visit(
    server: &mut Player,
    address: &str,
    clients: usize,
    seen: &mut Vec<Footprint>,
) -> Result<usize> {
    let mut served = 0;
    for _ in 0..clients / (2 * VISITORS) {
        let role = format!("visitors {address}");
        let (mut killed, mut exiting) = (Player::start(&role)?, Player::start(&role)?);
        served += killed.hear::<usize>()?;
        drop(killed);
        served += exiting.hear::<usize>()?;
        // This closes its input first.
        ensure!(exiting.child.wait()?.success(), "a process has failed");
        seen.push(server.ask("footprint")?);
    }
    Ok(served)
}

fn clients_in_turn(report: &mut Report) -> Result<()> {
    let ((mut server, address), mut seen) = (Player::server(CONNECTIONS)?, Vec::new());
    let first = visit(&mut server, &address, 1000, &mut seen)?;
    let (before, start) = (server.footprint_when_alone()?, Instant::now());
    let rest = visit(&mut server, &address, 99_000, &mut seen)?;
    let (seconds, after) = (start.elapsed().as_secs_f64(), server.footprint_when_alone()?);
    let name = "clients in turn, a NIC each, half of them unclosed";
    report.value(name, [(first + rest) as f64], AtLeast(100_000.0));
    report.value("  clients a second", [rest as f64 / seconds], Target::None);
    let mut growth = |name: &str, of: fn(&Footprint) -> f64, most| {
        let name = format!("  growth after the first thousand: {name}");
        report.value(&name, [of(&after) - of(&before)], AtMost(most));
        let peak = seen.iter().map(of).reduce(f64::max);
        report.value("    the most that the server had", peak, Target::None);
    };
    // The slack is for the allocator. A leak of 48 bytes for each client is more.
    growth("resident MiB", |it| it.resident / MIB, 4.0);
    growth("descriptors", |it| it.descriptors as f64, 0.0);
    growth("mappings", |it| it.mappings as f64, 64.0);
    Ok(())
}
