//! `tagwire selftest`.

mod atomics;
mod experiments;
mod regions;
mod rig;
pub(super) mod roce;
mod traffic;
mod windows;

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use indicatif::ProgressBar;
use serde::Serialize;
use serde_json::json;
use tagwire::Offload;
use tagwire_driver::{Nic, RoceSettings, Survey};
use tagwire_hal::{Device, Vfio};
use tagwire_ring::ifc::cmd_hca_cap as cap;

use self::rig::{Entry, Rig};
use super::{Choice, Target, info, open_emulator, spinner};
use crate::report::{Report, cell, columns};

/// How long something that should happen at once may take.
const LIMIT: Duration = Duration::from_secs(20);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Verdict {
    /// The NIC does what tagwire relies on.
    Passed,
    Failed,
    /// Nothing relies on the answer.
    Noted,
    /// The question does not arise on this NIC.
    Skipped,
}

/// A verdict, and what was observed.
type Observation = (Verdict, String);

fn judged(holds: bool, observed: String) -> Result<Observation> {
    Ok((if holds { Verdict::Passed } else { Verdict::Failed }, observed))
}

#[derive(Debug, Serialize)]
pub(super) struct Check {
    pub(super) name: &'static str,
    pub(super) verdict: Verdict,
    pub(super) observed: String,
    completions: Vec<Entry>,
}

impl Check {
    fn new(name: &'static str, outcome: Result<Observation>, completions: Vec<Entry>) -> Self {
        let (verdict, observed) =
            outcome.unwrap_or_else(|error| (Verdict::Failed, format!("{error:#}")));
        Self { name, verdict, observed, completions }
    }
}

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    choice: Choice,
    /// A second Ethernet port of this host, so that the roce_ checks cross the network
    #[arg(long, value_name = "D")]
    peer_device: Option<tagwire::Device>,
    /// For each of the two ports, its IPv4 address and its router's MAC, to check a routed network
    #[arg(long, num_args = 2, value_name = "IP@MAC", requires = "peer_device")]
    #[arg(value_parser = roce::parse_route, action = clap::ArgAction::Set)]
    routes: Vec<RoceSettings>,
}

pub fn run(arguments: &Arguments, json: bool) -> Result<Report> {
    let (device, target) = arguments.choice.resolve()?;
    let peer = arguments.peer_device.as_ref().map(Target::of).transpose()?;
    let report = info::identify(&device, &target)?
        .row("version", "tagwire", env!("CARGO_PKG_VERSION"))
        .row("kernel", "kernel", kernel());
    let routes = arguments.routes.first_chunk().copied();
    match (target, peer) {
        (Target::Card(own), None) => {
            test(report, &device, (own, None, routes), |it| Vfio::open(*it), json)
        }
        (Target::Card(own), Some(Target::Card(peer))) if own != peer => {
            test(report, &device, (own, Some(peer), routes), |it| Vfio::open(*it), json)
        }
        (Target::Emulator(own), None) => {
            test(report, &device, (*own, None, routes), open_emulator, json)
        }
        (Target::Emulator(own), Some(Target::Emulator(peer))) => {
            test(report, &device, (*own, Some(*peer), routes), open_emulator, json)
        }
        _ => bail!("--peer-device must be another function for a card, and an emulator for one"),
    }
}

fn kernel() -> String {
    let release = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
    format!("{} {}", release.trim(), std::env::consts::ARCH)
}

fn test<D: Device, T>(
    report: Report,
    device: &tagwire::Device,
    (own, peer, routes): (T, Option<T>, Option<[RoceSettings; 2]>),
    open_any: impl Fn(&T) -> Result<D, tagwire_hal::Error>,
    json: bool,
) -> Result<Report> {
    let open = || open_any(&own);
    let progress = spinner(json).with_message("waiting for the port");
    let survey = Survey::take(open()?)?;
    let is_ethernet = survey.is_ethernet();
    ensure!(
        is_ethernet || peer.is_none(),
        "--peer-device is only for Ethernet ports; leave it out"
    );
    let mut checks = vec![capability_bits(&survey)];
    let finished = observe(&mut checks, open, &progress, || {
        let traffic = [("traffic_software", Offload::Off), ("traffic_offloaded", Offload::Always)]
            .map(|(name, offload)| {
                progress.set_message(name);
                Check::new(name, traffic::run(device, offload), Vec::new())
            });
        let regions = Check::new("read_only_regions", regions::run(device), Vec::new());
        let atomics = [("atomics_8", 8), ("atomics_4", 4)]
            .map(|(name, size)| Check::new(name, atomics::run(device, size), Vec::new()));
        traffic.into_iter().chain([regions]).chain(atomics).collect()
    });
    let finished = finished.and_then(|()| {
        if is_ethernet {
            progress.set_message("roce");
            let nic = Nic::open(open()?)?;
            let peer = peer.map(|peer| Nic::open(open_any(&peer)?)).transpose()?;
            let is_alike = peer.iter().all(|peer| peer.port().address.ethernet().is_some());
            ensure!(is_alike, "the port of --peer-device is InfiniBand; choose an Ethernet one");
            let nics = [&nic, peer.as_ref().unwrap_or(&nic)];
            checks.extend(roce::checks(nics));
            checks.push(roce::through_routers(nics, routes));
        }
        Ok(())
    });
    let report = add_checks(info::add_survey(report, &survey), &checks);
    Ok(match finished {
        Ok(()) => report,
        Err(error) => report.cut_short(&error),
    })
}

fn capability_bits(survey: &Survey) -> Check {
    let bits = [
        ("tag_matching", cap::TAG_MATCHING),
        ("rndv_offload_rc", cap::RNDV_OFFLOAD_RC),
        ("log_tag_matching_list_sz", cap::LOG_TAG_MATCHING_LIST_SZ),
        ("log_max_xrq", cap::LOG_MAX_XRQ),
        ("ib_virt", cap::IB_VIRT),
        ("roce", cap::ROCE),
        ("eswitch_manager", cap::ESWITCH_MANAGER),
    ];
    let observed = bits.map(|(name, field)| format!("{name}={}", survey.capability(field)));
    Check::new("capabilities", Ok((Verdict::Noted, observed.join(" "))), Vec::new())
}

/// Adds to `checks` for as long as the NIC can be opened. It is closed during `traffic`.
pub(super) fn observe<D: Device>(
    checks: &mut Vec<Check>,
    open: impl Fn() -> Result<D, tagwire_hal::Error>,
    progress: &ProgressBar,
    traffic: impl FnOnce() -> Vec<Check>,
) -> Result<()> {
    // Straight after a reset is the only time that a healthy port is not active.
    let early = Nic::open_in_any_state(open()?, Duration::ZERO)?;
    checks.push(experiments::list_before_active(&early));
    drop(early);

    // One wait for a port that stays down is enough.
    drop(Nic::open(open()?)?);
    checks.extend(traffic());

    let mut kept: Option<Arc<Nic<D>>> = None;
    for (name, tags_needed, experiment) in experiments::all() {
        progress.set_message(name);
        // A card may answer an experiment by failing as a whole.
        let nic = match kept.take().filter(|nic| nic.serve().is_ok()) {
            Some(nic) => nic,
            None => Nic::open(open()?)?,
        };
        checks.push(Rig::try_out(&nic, name, tags_needed, experiment));
        kept = Some(nic);
    }
    Ok(())
}

pub(super) fn add_checks(report: Report, checks: &[Check]) -> Report {
    let mut rows = Vec::new();
    for check in checks {
        rows.push([check.name.into(), cell(&json!(check.verdict)), check.observed.clone()]);
        for entry in &check.completions {
            let raw = (check.verdict == Verdict::Failed).then_some(&entry.raw);
            let lines = [&entry.meaning].into_iter().chain(raw);
            rows.extend(lines.map(|line| [String::new(), String::new(), format!("  {line}")]));
        }
    }
    let failed = checks.iter().filter(|check| check.verdict == Verdict::Failed);
    let failed: Vec<_> = failed.map(|check| check.name).collect();
    let failure = format!("{} failed; please put this output in a bug report", failed.join(", "));
    report
        .paragraph("checks", json!(checks), columns(rows))
        .paragraph("failed", failed.len(), String::new())
        .failing((!failed.is_empty()).then_some(failure))
}
