//! `tagwire doctor`.

use anyhow::Result;
use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};
use serde_json::json;
use tagwire_driver::{Error, Nic, Port};
use tagwire_hal::{Device, Function, PciAddress, Sysfs, Vfio};

use super::findings::{self, Finding, Status};
use super::{parse_address, spinner};
use crate::report::{Report, cell, columns};

#[derive(clap::Args)]
pub struct Arguments {
    /// The function to examine [default: all of them]
    #[arg(value_name = "ADDR", value_parser = parse_address)]
    named: Option<PciAddress>,
    /// The same, as a flag
    #[arg(long, value_name = "ADDR", value_parser = parse_address, conflicts_with = "named")]
    device: Option<PciAddress>,
}

pub fn run(arguments: &Arguments, json: bool) -> Result<Report> {
    let sysfs = Sysfs::default();
    let functions = match arguments.named.or(arguments.device) {
        Some(address) => vec![sysfs.function(address)?],
        None => sysfs.functions(),
    };
    let exempt = capabilities(None)?.effective.contains(CapabilitySet::IPC_LOCK);
    let memlock = getrlimit(Resource::Memlock).current.filter(|_| !exempt);
    let spinner = spinner(json);
    let open = |address| {
        spinner.set_message(format!("waiting for the port of {address}"));
        Vfio::open(address)
    };
    Ok(report(&examine(&sysfs, &functions, memlock, open)))
}

pub(super) fn examine<D: Device>(
    sysfs: &Sysfs,
    functions: &[Function<'_>],
    memlock: Option<u64>,
    open: impl Fn(PciAddress) -> Result<D, tagwire_hal::Error>,
) -> Vec<Finding> {
    if functions.is_empty() {
        let cure = "export TAGWIRE_DEVICE=emu  # the emulator needs none";
        return vec![Finding::problem("card", "this host has no ConnectX function", cure)];
    }
    let mut all = vec![findings::modules(sysfs), findings::memlock(memlock)];
    for function in functions {
        let found = findings::of_function(function);
        let is_ready = found.iter().all(|finding| finding.status == Status::Ok);
        let port = match function.kernel_port() {
            _ if is_ready => bring_up(function, open(function.address())),
            // The kernel's Ethernet port is down whenever its interface is, which says nothing.
            Some(port) if !port.ethernet => vec![findings::port(function, port.state)],
            _ => vec![Finding::new("port_state", Status::Unknown, "cure the rest first")],
        };
        all.extend(found.into_iter().chain(port.into_iter().map(|it| it.about(function))));
    }
    all
}

/// Under vfio-pci, only firmware knows the port's state and its partitions.
fn bring_up(
    function: &Function<'_>,
    device: Result<impl Device, tagwire_hal::Error>,
) -> Vec<Finding> {
    let open = |device| Nic::open_in_any_state(device, Port::ACTIVE_LIMIT);
    let finding = match device.map_err(Error::Host).and_then(open).map(|nic| nic.port()) {
        Ok(port) => return of_port(function, &port),
        Err(Error::RoceOff) => findings::roce_off(function),
        Err(Error::Host(tagwire_hal::Error::Memlock { needed, .. })) => findings::low_memlock(
            format!("the firmware alone needs {} KiB or more", needed.div_ceil(1024)),
        ),
        Err(Error::Host(tagwire_hal::Error::TooManyMappings)) => Finding::problem(
            "mappings",
            "VFIO allows too few DMA mappings even for the firmware",
            "echo 65535 | sudo tee /sys/module/vfio_iommu_type1/parameters/dma_entry_limit",
        ),
        Err(other) => Finding::problem("bring_up", other, "sudo dmesg | tail  # may say why"),
    };
    vec![finding]
}

fn of_port(function: &Function<'_>, port: &Port) -> Vec<Finding> {
    match port.address.ethernet() {
        Some(address) => {
            vec![
                findings::mac(function, address.mac),
                findings::ethernet_link(function, port.state),
            ]
        }
        None if port.check_active().is_ok() => {
            vec![findings::port(function, port.state), findings::partition(&port.pkeys)]
        }
        None => vec![findings::port(function, port.state)],
    }
}

pub(super) fn report(findings: &[Finding]) -> Report {
    let mut rows = Vec::new();
    for finding in findings {
        let subject = finding.address.clone().unwrap_or_else(|| "host".into());
        let status = cell(&json!(finding.status));
        rows.push([subject, finding.check.replace('_', " "), status, finding.detail.clone()]);
        rows.extend(finding.cure.iter().map(|cure| ["", "", "cure", cure].map(String::from)));
    }
    let problems = findings.iter().filter(|finding| finding.status == Status::Problem).count();
    let failure = match problems {
        0 => None,
        1 => Some("1 problem was found".into()),
        _ => Some(format!("{problems} problems were found")),
    };
    Report::default()
        .paragraph("findings", json!(findings), columns(rows))
        .paragraph("problems", problems, String::new())
        .failing(failure)
}
