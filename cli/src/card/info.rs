//! `tagwire info`.

use std::net::Ipv6Addr;

use anyhow::Result;
use tagwire_driver::{Error, Nic, Port, Survey};
use tagwire_hal::{Device, Sysfs, Vfio};
use tagwire_ring::codes::port_state;
use tagwire_ring::ifc::cmd_hca_cap as cap;

use super::{Choice, Target, open_emulator, spinner};
use crate::report::Report;

pub fn run(choice: &Choice, json: bool) -> Result<Report> {
    let (device, target) = choice.resolve()?;
    let report = identify(&device, &target)?;
    let _spinner = spinner(json).with_message("waiting for the port");
    match target {
        Target::Card(address) => describe(report, || Vfio::open(address)),
        Target::Emulator(config) => describe(report, || open_emulator(&config)),
    }
}

/// The rows that can be had without opening the NIC.
pub(super) fn identify(device: &tagwire::Device, target: &Target) -> Result<Report> {
    let model = match target {
        Target::Card(address) => Sysfs::default().function(*address)?.model(),
        Target::Emulator(_) => "emulator".into(),
    };
    Ok(Report::default().row("device", "device", device.to_string()).row("model", "model", model))
}

/// Adds what any function tells, even one that the driver cannot use.
pub(super) fn add_survey(report: Report, survey: &Survey) -> Report {
    let [major, minor, subminor] = survey.firmware;
    report.row("firmware", "firmware", format!("{major}.{minor}.{subminor:04}")).row(
        "link_type",
        "link type",
        if survey.is_ethernet() { "Ethernet" } else { "InfiniBand" },
    )
}

pub(super) fn describe<D: Device>(
    report: Report,
    open: impl Fn() -> Result<D, tagwire_hal::Error>,
) -> Result<Report> {
    let survey = Survey::take(open()?)?;
    let limit = |field| 1u64 << survey.capability(field).min(63);
    let report = add_survey(report, &survey)
        .row("max_queue_pairs", "queue pairs", limit(cap::LOG_MAX_QP))
        .row("max_send_queue", "entries in a send queue", limit(cap::LOG_MAX_QP_SZ))
        .row("max_completion_queue", "entries in a completion queue", limit(cap::LOG_MAX_CQ_SZ))
        .row("max_keys", "memory keys", limit(cap::LOG_MAX_MKEY))
        .row("max_message", "bytes in a message", limit(cap::LOG_MAX_MSG));

    let bring_up = |device| Nic::open_in_any_state(device, Port::ACTIVE_LIMIT);
    let nic = match open().map_err(Error::Host).and_then(bring_up) {
        Ok(nic) => nic,
        Err(error) => return Ok(report.cut_short(&error.into())),
    };
    let (port, tags) = (nic.port(), nic.capabilities().tags);
    let active = Some(port).filter(|port| port.check_active().is_ok());
    let report = report
        .row("tag_matching", "matches tags", tags > 0)
        .row("tags", "entries in a tag list", tags)
        .row("port_state", "port", port_state::name(port.state));
    if let Some(address) = port.address.ethernet() {
        let address = Some(address).filter(|address| address.mac.is_unicast());
        let report = report
            .row("mac", "MAC", address.map(|address| address.mac.to_string()))
            .row("gid", "GID by default", address.map(|address| address.gid().to_string()))
            .row("mtu", "path MTU by default", 128 << port.mtu);
        return Ok(match port.check_active() {
            Ok(()) => report,
            Err(error) => report.cut_short(&error.into()),
        });
    }
    Ok(report
        .row("lid", "LID", active.map(|port| port.address.lid))
        .row("gid", "GID", active.map(|port| Ipv6Addr::from(port.address.gid).to_string()))
        .row("pkeys", "P_Keys", active.map(|port| port.pkeys.to_string()))
        .row(
            "default_pkey",
            "P_Key by default",
            active.and_then(|port| port.pkeys.choose(None)).map(|pkey| pkey.to_string()),
        )
        .row("mtu", "MTU", active.map(|port| 128 << port.mtu)))
}
