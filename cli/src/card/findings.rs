//! What keeps a user from a function, and the command that cures it. Nothing here opens one.

use serde::Serialize;
use tagwire_driver::PkeyTable;
use tagwire_hal::{Error, Function, Sysfs};
use tagwire_ring::codes::port_state;
use tagwire_ring::ethernet::Mac;

/// An endpoint takes most of this, and a card's firmware more.
const LEAST_MEMLOCK: u64 = 8 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Ok,
    /// It cannot be told until something else is cured.
    Unknown,
    Warning,
    Problem,
}

#[derive(Debug, Serialize)]
pub struct Finding {
    /// Nothing, if it is about the whole host.
    pub address: Option<String>,
    pub check: &'static str,
    pub status: Status,
    pub detail: String,
    pub cure: Option<String>,
}

impl Finding {
    pub fn new(check: &'static str, status: Status, detail: impl ToString) -> Self {
        Self { address: None, check, status, detail: detail.to_string(), cure: None }
    }

    fn ok(check: &'static str, detail: impl ToString) -> Self {
        Self::new(check, Status::Ok, detail)
    }

    pub fn problem(check: &'static str, detail: impl ToString, cure: impl ToString) -> Self {
        Self { cure: Some(cure.to_string()), ..Self::new(check, Status::Problem, detail) }
    }

    pub fn about(self, function: &Function<'_>) -> Self {
        Self { address: Some(function.address().to_string()), ..self }
    }
}

pub fn modules(sysfs: &Sysfs) -> Finding {
    match sysfs.missing_modules().join(" ") {
        none if none.is_empty() => Finding::ok("modules", "VFIO is loaded"),
        missing => Finding::problem(
            "modules",
            format!("not loaded: {missing}"),
            format!("sudo modprobe -a {missing}"),
        ),
    }
}

/// Judges a `limit` on locked memory, in bytes.
pub fn memlock(limit: Option<u64>) -> Finding {
    let Some(limit) = limit else { return Finding::ok("memlock", "unlimited") };
    let (status, verdict) = match limit {
        ..LEAST_MEMLOCK => (Status::Problem, "too little for an endpoint and the firmware"),
        _ => (Status::Warning, "for firmware, queues and registered buffers together"),
    };
    Finding { status, ..low_memlock(format!("{} KiB, {verdict}", limit / 1024)) }
}

pub fn low_memlock(detail: String) -> Finding {
    let cure = "sudo prlimit --memlock=unlimited --pid $$  \
                # for this shell; for good, set memlock in /etc/security/limits.conf";
    Finding::problem("memlock", detail, cure)
}

/// All that sysfs tells, in the order in which it is best cured.
pub fn of_function(function: &Function<'_>) -> Vec<Finding> {
    let ethernet = function.kernel_port().map_or(function.is_ethernet(), |port| port.ethernet);
    let link_type = Finding::ok("link_type", if ethernet { "Ethernet" } else { "InfiniBand" });
    let mut findings = vec![model(function), link_type, iommu(function)];
    if function.group().is_ok() {
        findings.extend([group(function), driver(function)]);
        if function.is_bound() {
            findings.extend([permissions(function), owner(function)]);
        }
    }
    findings.into_iter().map(|finding| finding.about(function)).collect()
}

fn model(function: &Function<'_>) -> Finding {
    let model = function.model();
    match function.check_model() {
        Ok(()) => Finding::ok("model", model),
        Err(_) => Finding::problem(
            "model",
            format!("a {model} is too old: tagwire needs a ConnectX-5 or later"),
            "export TAGWIRE_DEVICE=emu  # until there is one",
        ),
    }
}

fn iommu(function: &Function<'_>) -> Finding {
    match function.group() {
        Ok(group) => Finding::ok("iommu", format!("group {group}")),
        Err(_) => Finding::problem(
            "iommu",
            "it has no IOMMU group: VT-d or AMD-Vi is off in the host's firmware, or in the kernel",
            "sudoedit /etc/default/grub  # add intel_iommu=on, run update-grub and reboot",
        ),
    }
}

fn group(function: &Function<'_>) -> Finding {
    match function.check_group() {
        Err(Error::GroupNotViable { blockers, cure, .. }) => {
            Finding::problem("group", format!("its IOMMU group also holds {blockers}"), cure)
        }
        _ => Finding::ok("group", "no other driver holds a part of it"),
    }
}

fn driver(function: &Function<'_>) -> Finding {
    if function.is_bound() {
        return Finding::ok("driver", "vfio-pci");
    }
    let mut detail = match function.driver() {
        Some(driver) => format!("it is bound to {driver}"),
        None => "it has no driver".into(),
    };
    let uses = function.uses();
    if !uses.is_empty() {
        detail += &format!(", and in use ({})", uses.join(", "));
    }
    Finding::problem("driver", detail, bind_for_this_user(function))
}

fn permissions(function: &Function<'_>) -> Finding {
    let denied = |node: &str, cure: &str| {
        Finding::problem("permissions", format!("this user may not open /dev/vfio/{node}"), cure)
    };
    match function.check_permissions() {
        Ok(()) => Finding::ok("permissions", "this user may open it"),
        Err(Error::Forbidden { group, .. }) => {
            denied(&group.to_string(), &bind_for_this_user(function))
        }
        Err(Error::NodeMissing { group }) => Finding::problem(
            "permissions",
            "its files are missing from /dev/vfio, as in a container that was not given them",
            format!("docker run --device /dev/vfio/vfio --device /dev/vfio/{group} ..."),
        ),
        Err(_) => denied("vfio", "sudo chmod 666 /dev/vfio/vfio"),
    }
}

fn owner(function: &Function<'_>) -> Finding {
    match function.check_free() {
        Err(Error::InUse { group, .. }) => Finding::problem(
            "free",
            "another process has it open",
            format!("sudo fuser -v /dev/vfio/{group}  # names it; each process needs a function"),
        ),
        _ => Finding::ok("free", "no process has it open"),
    }
}

fn bind_for_this_user(function: &Function<'_>) -> String {
    let user = rustix::process::geteuid();
    let flag = if user.is_root() { String::new() } else { format!(" --user {}", user.as_raw()) };
    format!("sudo tagwire bind {}{flag}", function.address())
}

pub fn port(function: &Function<'_>, state: u8) -> Finding {
    let name = port_state::name(state);
    match state {
        port_state::ACTIVE => Finding::ok("port_state", name),
        port_state::INIT | port_state::ARMED => Finding::problem(
            "port_state",
            format!("{name}: the link is up, but no subnet manager has set the port up"),
            "sudo opensm --daemon  # on a port that keeps the kernel's driver, or use a switch's",
        ),
        _ => Finding::problem(
            "port_state",
            format!("{name}: check the cable and its other end, or a virtual function's policy"),
            format!("sudo mstlink -d {}  # says why a link is down", function.physical_function()),
        ),
    }
}

/// An Ethernet port's function may have to be set up through its physical function.
pub fn ethernet_link(function: &Function<'_>, state: u8) -> Finding {
    let card = function.physical_function();
    if state == port_state::ACTIVE || card == function.address() {
        return port(function, state);
    }
    Finding::problem(
        "port_state",
        "DOWN: check the cable, and that the interface of the physical function is up",
        format!("sudo ip link set {} up && sudo mstlink -d {card}", physical_interface(function)),
    )
}

pub fn mac(function: &Function<'_>, mac: Mac) -> Finding {
    if mac.is_unicast() {
        return Finding::ok("mac", mac);
    }
    let number = function.virtual_number().map_or("N".into(), |number| number.to_string());
    Finding::problem(
        "mac",
        "the port has no MAC address, as a virtual function has none until it is given one",
        format!(
            "sudo ip link set {} vf {number} mac 02:00:00:00:00:01  # any that no other port has",
            physical_interface(function)
        ),
    )
}

pub fn roce_off(function: &Function<'_>) -> Finding {
    let card = function.physical_function();
    let cure = if card == function.address() {
        format!("sudo mstconfig -d {card} set ROCE_CONTROL=2  # then reboot")
    } else {
        format!("sudo devlink port function set pci/{card}/PORT roce enable  # see `devlink port`")
    };
    Finding::problem("roce", "RoCE is switched off in firmware", cure)
}

/// Shell text that gives the network interface of the physical function.
fn physical_interface(function: &Function<'_>) -> String {
    format!("$(ls /sys/bus/pci/devices/{}/net)", function.physical_function())
}

/// Judges the partition that endpoints take by default.
pub fn partition(table: &PkeyTable) -> Finding {
    let cure = "sudoedit /etc/opensm/partitions.conf  \
                # on the subnet manager's host; make this port a full member";
    match table.choose(None) {
        Some(pkey) if pkey.is_full() => {
            Finding::ok("partition", format!("P_Key {pkey}, of {table}"))
        }
        Some(_) => Finding::problem(
            "partition",
            format!(
                "the port is only a limited member ({table}), and those cannot reach each other"
            ),
            cure,
        ),
        None => Finding::problem("partition", "the port is in no partition", cure),
    }
}
