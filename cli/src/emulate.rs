//! `tagwire emulate`.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use tagwire_emulator::{Config, Ethernet, FaultPlan, Inspector, Net, Server, Traffic};

use crate::report::Report;

const COUNTERS_EVERY: Duration = Duration::from_millis(10);

#[derive(clap::Args)]
pub struct Arguments {
    /// The Unix socket to listen on
    #[arg(long, value_name = "PATH")]
    socket: PathBuf,
    /// Entries in the tag list, rounded up to one less than a power of two; 0 for no tag matching
    #[arg(long, value_name = "N", default_value_t = Config::default().tags)]
    #[arg(value_parser = clap::value_parser!(u16).range(..=i64::from(Config::MAX_TAGS)))]
    tags: u16,
    /// Give it an Ethernet port, which reaches this host's other emulated Ethernet ports
    #[arg(long)]
    ethernet: bool,
    /// Put that port on a real network, by the name of an interface or an IPv4 address of this host
    #[arg(long, value_name = "INTERFACE")]
    net: Option<String>,
    /// Write its packets to a pcap file
    #[arg(long, value_name = "FILE")]
    capture: Option<PathBuf>,
    /// Keep its counts of doorbells, completions and bytes of DMA in a file, as JSON
    #[arg(long, value_name = "FILE")]
    counters: Option<PathBuf>,
    /// What is to go wrong, such as loss=1%,link-down@2s/500ms,seed=7
    #[arg(long, value_name = "PLAN", default_value = "none")]
    faults: FaultPlan,
}

/// Says where it listens, and serves until it is interrupted.
pub fn run(arguments: &Arguments, json: bool) -> Result<Report> {
    let mut config = Config::default();
    (config.tags, config.faults) = (arguments.tags, arguments.faults);
    config.ethernet = arguments.ethernet.then(Ethernet::default);
    (config.net, config.capture) = (arguments.net.as_ref().map(Net::on), arguments.capture.clone());
    let mut signals = Signals::new([SIGINT, SIGTERM])?;
    let server = Server::bind(&arguments.socket, config)?;
    if let Some(path) = &arguments.counters {
        keep_counters(server.inspector(), path.clone())?;
    }
    let path = arguments.socket.clone();
    std::thread::spawn(move || {
        signals.forever().next();
        std::process::exit(std::fs::remove_file(path).is_err().into());
    });
    let socket = arguments.socket.display().to_string();
    let report = Report::default().row("socket", "listening on", socket);
    match server.mac() {
        Some(mac) => report.row("mac", "MAC", mac.to_string()).print(json),
        None => report.row("lid", "LID", server.lid()).print(json),
    };
    Ok(Report::default().failing(Some(server.serve().to_string())))
}

fn keep_counters(nic: Inspector, path: PathBuf) -> Result<()> {
    let mut written = nic.traffic();
    write_counters(written, &path)?;
    std::thread::spawn(move || {
        loop {
            std::thread::sleep(COUNTERS_EVERY);
            let traffic = nic.traffic();
            if std::mem::replace(&mut written, traffic) != traffic
                && let Err(error) = write_counters(traffic, &path)
            {
                return log::error!("{error:#}");
            }
        }
    });
    Ok(())
}

/// The file is replaced whole, so that a reader never finds a part.
fn write_counters(traffic: Traffic, path: &Path) -> Result<()> {
    let Traffic { doorbells, completions, dma_bytes, .. } = traffic;
    let counts = serde_json::json!({ "doorbells": doorbells, "completions": completions, "dma_bytes": dma_bytes });
    let draft = path.with_added_extension(format!("{}.new", std::process::id()));
    let written =
        std::fs::write(&draft, format!("{counts}\n")).and_then(|()| std::fs::rename(&draft, path));
    written.with_context(|| {
        format!("could not write {}; name a file in a folder that you can write to", path.display())
    })
}
