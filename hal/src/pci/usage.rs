//! What would break if a function were taken from the kernel's driver.

use std::fs;
use std::path::Path;

use super::{Function, names_in, number, text};

const INTERFACE_UP: u32 = 1;

pub(super) fn of_interfaces(function: &Function<'_>) -> Vec<String> {
    let folder = function.path("net");
    let interfaces = names_in(&folder);
    // The folder exists only while it has entries, but shows just those of our namespace.
    if interfaces.is_empty() && folder.exists() {
        return vec!["its interface is in another network namespace".into()];
    }
    let mut uses = Vec::new();
    for name in interfaces {
        let interface = folder.join(&name);
        if number(&interface.join("flags")).is_some_and(|flags| flags & INTERFACE_UP != 0) {
            uses.push(format!("{name} is up"));
        }
        let entries = names_in(&interface);
        let stacked = entries.iter().filter_map(|entry| entry.strip_prefix("upper_"));
        uses.extend(stacked.map(|upper| format!("{name} is under {upper}")));
    }
    uses
}

/// An MPI job or a subnet manager needs no interface.
pub(super) fn of_verbs(function: &Function<'_>) -> Vec<String> {
    let nodes: Vec<_> = ["infiniband_verbs", "infiniband_mad"]
        .iter()
        .flat_map(|class| names_in(&function.path(class)))
        .map(|name| Path::new("/dev/infiniband").join(name))
        .collect();
    if nodes.is_empty() {
        return Vec::new();
    }
    let processes = function.sysfs.root.join("proc");
    let user = |id: u32| {
        let process = processes.join(id.to_string());
        let node = fs::read_dir(process.join("fd"))
            .ok()?
            .filter_map(|descriptor| fs::read_link(descriptor.ok()?.path()).ok())
            .find(|target| nodes.contains(target))?;
        let name = text(&process.join("comm"))?;
        Some(format!("process {id} ({}) has {} open", name.escape_debug(), node.display()))
    };
    names_in(&processes).iter().filter_map(|name| user(name.parse().ok()?)).collect()
}
