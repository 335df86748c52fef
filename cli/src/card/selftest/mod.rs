//! `tagwire selftest`.

mod experiments;
mod regions;
mod rig;
mod traffic;

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use indicatif::ProgressBar;
use serde::Serialize;
use serde_json::json;
use tagwire::Offload;
use tagwire_driver::{Nic, Survey};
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

pub fn run(choice: &Choice, json: bool) -> Result<Report> {
    let (device, target) = choice.resolve()?;
    let report = info::identify(&device, &target)?
        .row("version", "tagwire", env!("CARGO_PKG_VERSION"))
        .row("kernel", "kernel", kernel());
    match target {
        Target::Card(address) => test(report, &device, || Vfio::open(address), json),
        Target::Emulator(config) => test(report, &device, || open_emulator(&config), json),
    }
}

fn kernel() -> String {
    let release = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
    format!("{} {}", release.trim(), std::env::consts::ARCH)
}

fn test<D: Device>(
    report: Report,
    device: &tagwire::Device,
    open: impl Fn() -> Result<D, tagwire_hal::Error>,
    json: bool,
) -> Result<Report> {
    let progress = spinner(json).with_message("waiting for the port");
    let survey = Survey::take(open()?)?;
    let mut checks = vec![capability_bits(&survey)];
    let finished = observe(&mut checks, open, &progress, || {
        let traffic = [("traffic_software", Offload::Off), ("traffic_offloaded", Offload::Always)]
            .map(|(name, offload)| {
                progress.set_message(name);
                Check::new(name, traffic::run(device, offload), Vec::new())
            });
        let regions = Check::new("read_only_regions", regions::run(device), Vec::new());
        traffic.into_iter().chain([regions]).collect()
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
