//! The processes that the figures are taken from: a server, and its clients. Each takes orders on
//! its standard input, and answers with lines of JSON.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};
use serde_json::json;
use tagwire::{Address, Endpoint, Kind, Peer, Selector};

use super::PATIENCE;
use crate::puppet::resident;

/// The clients of one process of visitors.
pub const VISITORS: usize = 50;
const REQUEST: u64 = 1;
const REPLY: u64 = 2;
/// How many endpoints of a crowd have a request under way at once.
const WINDOW: usize = 20;

/// What a server holds.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Footprint {
    pub resident: f64,
    pub descriptors: usize,
    pub mappings: usize,
    pub links: usize,
    pub associations: usize,
    pub connections: usize,
}

pub fn play(role: &[&str]) -> Result<()> {
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: limit.current.min(Some(1024)), ..limit })?;
    // Hundreds of helper threads at the highest priority would starve the programs that they serve.
    let mut rights = capabilities(None)?;
    rights.effective.remove(CapabilitySet::SYS_NICE);
    set_capabilities(None, rights)?;
    match role {
        ["server", connections] => serve(connections.parse()?),
        ["crowd", server, nics, each] => crowd(&server.parse()?, nics.parse()?, each.parse()?),
        ["visitors", server] => visit(&server.parse()?),
        _ => bail!("there is no role {role:?}"),
    }
}

/// The seconds of processor time that this thread has used.
pub fn thread_time() -> f64 {
    let time = clock_gettime(ClockId::ThreadCPUTime);
    time.tv_sec as f64 + time.tv_nsec as f64 / 1e9
}

/// An endpoint with one connection. Those with the same `nic` share one, and no others do.
pub fn small_endpoint(nic: usize) -> Result<Endpoint> {
    let device = format!("emu:tags={}", 1 + nic).parse()?;
    Ok(Endpoint::builder().device(device).connections(1).open()?)
}

fn footprint(endpoint: &Endpoint) -> Result<Footprint> {
    let (maps, stats) = (std::fs::read_to_string("/proc/self/maps")?, endpoint.stats());
    Ok(Footprint {
        resident: resident("VmRSS:") as f64,
        descriptors: std::fs::read_dir("/proc/self/fd")?.count(),
        mappings: maps.lines().count(),
        links: maps.matches("tagwire-link").count(),
        associations: stats.associations as usize,
        connections: stats.connections as usize,
    })
}

/// The nanoseconds of a poll that finds nothing, with all that the endpoint does meanwhile.
fn idle_poll(endpoint: &Endpoint) -> f64 {
    let (start, mut polls) = (thread_time(), 0.0);
    while thread_time() - start < 0.1 {
        (0..10_000).for_each(|_| assert!(endpoint.poll().is_none()));
        polls += 10_000.0;
    }
    1e9 * (thread_time() - start) / polls
}

/// Sends each request back. It inserts nobody.
fn serve(connections: usize) -> Result<()> {
    let endpoint = Endpoint::builder().device("emu".parse()?).connections(connections).open()?;
    println!("{}", json!(endpoint.address().to_string()));
    let (sender, orders) = std::sync::mpsc::channel();
    std::thread::spawn(move || {
        std::io::stdin().lines().map_while(Result::ok).for_each(|order| _ = sender.send(order));
        std::process::exit(0);
    });
    for _ in 0..256 {
        endpoint.receive(Selector::tag(REQUEST), vec![0; 8], 0)?;
    }
    loop {
        if let Some(done) = endpoint.wait(Duration::from_millis(5))
            && done.kind == Kind::Receive
        {
            // A request that was cut off by its sender's death has no answer.
            if let (Ok(request), Ok(bytes)) = (&done.result, done.bytes()) {
                endpoint.send(request.peer, REPLY, bytes.to_vec(), 0)?;
            }
            endpoint.receive(Selector::tag(REQUEST), done.buffer, 0)?;
        }
        match orders.try_recv().as_deref() {
            Ok("footprint") => println!("{}", json!(footprint(&endpoint)?)),
            Ok("idle-poll") => println!("{}", idle_poll(&endpoint)),
            Ok(other) => bail!("there is no order {other:?}"),
            Err(_) => {}
        }
    }
}

struct Client {
    endpoint: Endpoint,
    server: Peer,
    request: [u8; 8],
}

impl Client {
    fn open(nic: usize, server: &Address) -> Result<Self> {
        let endpoint = small_endpoint(nic)?;
        Ok(Self { server: endpoint.insert(server)?, endpoint, request: [0; 8] })
    }

    fn ask(&mut self) -> Result<()> {
        self.request = fastrand::u64(..).to_le_bytes();
        self.endpoint.receive(Selector::tag(REPLY).from(self.server), vec![0; 8], 0)?;
        Ok(self.endpoint.inject(self.server, REQUEST, &self.request)?)
    }

    fn check_reply(&self) -> Result<()> {
        let reply = self.endpoint.wait(PATIENCE).context("the server does not answer")?;
        ensure!(reply.bytes().is_ok_and(|bytes| bytes == self.request), "it got {reply:?}");
        Ok(())
    }
}

/// Clients that stay. It first answers with the resident bytes of one.
fn crowd(server: &Address, nics: usize, each: usize) -> Result<()> {
    let before = resident("VmRSS:");
    let open = |number| Client::open(number % nics, server);
    let mut clients = (0..nics * each).map(open).collect::<Result<Vec<_>>>()?;
    println!("{}", (resident("VmRSS:") - before) as f64 / clients.len() as f64);
    for _ in std::io::stdin().lines() {
        for window in clients.chunks_mut(WINDOW) {
            window.iter_mut().try_for_each(Client::ask)?;
            window.iter().try_for_each(Client::check_reply)?;
        }
        println!("{}", clients.len());
    }
    std::process::exit(0)
}

/// Clients in turn, each on a NIC of its own. Every other one closes, and the rest end with the
/// process.
fn visit(server: &Address) -> Result<()> {
    for number in 0..VISITORS {
        let mut client = Client::open(number, server)?;
        client.ask()?;
        client.check_reply()?;
        if number % 2 == 0 { client.endpoint.close()? } else { std::mem::forget(client) }
    }
    println!("{VISITORS}");
    std::io::stdin().lines().for_each(drop);
    std::process::exit(0)
}
