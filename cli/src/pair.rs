//! Two processes, each with an endpoint, that know each other.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tagwire::{Device, Endpoint, Offload, Peer};

use crate::line::{Line, SECOND};
use crate::patience::Patience;
use crate::report::Report;

/// In the middle of a job, a short timeout for connecting is stretched to this.
const LEAST_PATIENCE: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
#[group(skip)]
pub struct Arguments {
    /// auto, emu, emu:tags=N, emu:net=INTERFACE, emu:faults=PLAN or a PCI address [default: TAGWIRE_DEVICE, or auto]
    #[arg(long, value_name = "D")]
    device: Option<Device>,
    /// The second process's device [default: the same emulator, or another free card]
    #[arg(long, value_name = "D", conflicts_with_all = ["listen", "connect"])]
    peer_device: Option<Device>,
    /// Which receives go to the NIC: auto, always or off [default: TAGWIRE_OFFLOAD, or auto]
    #[arg(long, value_name = "P")]
    offload: Option<Offload>,
    /// Start no second process, but wait at HOST:PORT for a run with --connect. A bare PORT is on loopback
    #[arg(long, value_name = "ADDR", conflicts_with = "connect")]
    listen: Option<String>,
    /// Start no second process, but join the run that listens at HOST:PORT
    #[arg(long, value_name = "ADDR")]
    connect: Option<String>,
}

/// Set in the second process of a pair, to its device.
#[derive(clap::Args)]
pub struct Second {
    #[arg(long = SECOND, hide = true)]
    pub device_as_second: Option<Device>,
}

#[derive(Serialize, Deserialize)]
struct Greeting {
    address: String,
    device: String,
    job: Value,
}

pub struct Pair {
    pub endpoint: Endpoint,
    pub peer: Peer,
    /// 0 or 1.
    pub rank: usize,
    line: Line,
    limit: Option<Duration>,
    peer_device: String,
}

impl Arguments {
    /// Whether both processes are on this host.
    pub fn is_local(&self) -> bool {
        self.listen.is_none() && self.connect.is_none()
    }

    /// Runs `work` on both sides, which must agree on the `job`.
    pub fn run(
        &self,
        second: &Second,
        job: Value,
        work: impl FnOnce(&mut Pair) -> Result<Report>,
    ) -> Result<Report> {
        let Some(device) = &second.device_as_second else {
            let endpoint = self.open(self.device.clone())?;
            let (line, rank) = self.reach_other(&endpoint)?;
            return Pair::run(endpoint, line, rank, job, work);
        };
        // The first process prints for both, failures included.
        let line = Line::to_parent()?;
        match self.open(Some(device.clone())) {
            Ok(endpoint) => drop(Pair::run(endpoint, line, 1, job, work)),
            Err(error) => drop(line.give_up(error)),
        }
        Ok(Report::default())
    }

    fn open(&self, device: Option<Device>) -> Result<Endpoint> {
        let is_inherited = device.is_none()
            && std::env::var("TAGWIRE_DEVICE").is_ok_and(|text| !text.trim().is_empty());
        let builder = device.into_iter().fold(Endpoint::builder(), tagwire::Builder::device);
        match self.offload.into_iter().fold(builder, tagwire::Builder::offload).open() {
            Err(error @ tagwire::Error::Device(_)) if is_inherited => {
                Err(error).context("TAGWIRE_DEVICE")
            }
            opened => Ok(opened?),
        }
    }

    fn reach_other(&self, endpoint: &Endpoint) -> Result<(Line, usize)> {
        let limit = endpoint.connect_timeout();
        Ok(match (&self.listen, &self.connect) {
            (Some(address), _) => (Line::listen(address, limit)?, 0),
            (_, Some(address)) => (Line::connect(address, limit)?, 1),
            (None, None) => {
                let alike = Some(endpoint.device()).filter(Device::is_emulated);
                (
                    Line::to_child(
                        &self.peer_device.clone().or(alike).unwrap_or_else(Device::auto),
                    )?,
                    0,
                )
            }
        })
    }
}

impl Pair {
    fn run(
        endpoint: Endpoint,
        mut line: Line,
        rank: usize,
        job: Value,
        work: impl FnOnce(&mut Self) -> Result<Report>,
    ) -> Result<Report> {
        let (peer, peer_device) = match greet(&endpoint, &mut line, job) {
            Ok(greeted) => greeted,
            Err(error) => return Err(line.give_up(error)),
        };
        let limit = endpoint.connect_timeout().map(|limit| limit.max(LEAST_PATIENCE));
        let mut pair = Self { endpoint, peer, rank, line, limit, peer_device };
        let outcome = work(&mut pair);
        let Self { endpoint, mut line, .. } = pair;
        // The reason goes out while the endpoint is open, or the other side would see only that it closed.
        let report = match outcome {
            Ok(report) => report,
            Err(error) => return Err(line.give_up(error)),
        };
        if let Err(error) = endpoint.close() {
            return Err(line.give_up(error.into()));
        }
        line.swap(&(), limit)?;
        line.finish().map(|()| report)
    }

    /// Gives the other side `ours`, and gets its value. That makes it a barrier too.
    pub fn swap<T: Serialize + DeserializeOwned>(&mut self, ours: &T) -> Result<T> {
        self.line.swap(ours, self.limit)
    }

    /// Repeats `attempt` until it gives something, as long as the other process is there.
    pub fn until<T>(&self, mut attempt: impl FnMut() -> Result<Option<T>>) -> Result<T> {
        let mut patience = Patience::new(self.limit);
        loop {
            if let Some(found) = attempt()? {
                return Ok(found);
            }
            self.line.check()?;
            patience.check()?;
        }
    }

    /// A report that begins with the devices.
    pub fn report(&self) -> Report {
        Report::default().row("device", "device", self.endpoint.device().to_string()).row(
            "peer_device",
            "peer's device",
            self.peer_device.clone(),
        )
    }
}

fn greet(endpoint: &Endpoint, line: &mut Line, job: Value) -> Result<(Peer, String)> {
    let ours = Greeting {
        address: endpoint.address().to_string(),
        device: endpoint.device().to_string(),
        job,
    };
    let theirs = line.swap(&ours, endpoint.connect_timeout())?;
    let peer = endpoint.insert(&theirs.address.parse()?)?;
    ensure!(
        theirs.job == ours.job,
        "this side runs {} and the other {}; give both the same command and options",
        ours.job,
        theirs.job
    );
    Ok((peer, theirs.device))
}
