//! `tagwire list`.

use serde_json::{Value, json};
use tagwire_hal::{Function, Sysfs};

use super::findings::{self, Status};
use crate::report::{Report, cell, columns};

pub fn run() -> Report {
    describe(Report::default(), &Sysfs::default().functions())
}

/// Adds `functions`, as they are now, to `report`.
pub(super) fn describe(report: Report, functions: &[Function<'_>]) -> Report {
    let entries: Vec<_> = functions.iter().map(entry).collect();
    let heading = ["address", "model", "driver", "IOMMU group", "NUMA node", "usable"];
    let rows = entries.iter().map(|entry| {
        let mut row = ["address", "model", "driver", "iommu_group", "numa_node", "usable"]
            .map(|key| cell(&entry[key]));
        if let Some(reason) = entry["reason"].as_str() {
            row[5] += &format!(": {reason}");
        }
        row
    });
    let text = match entries.is_empty() {
        true => "this host has no ConnectX function; `--device emu` needs none\n".into(),
        false => columns([heading.map(String::from)].into_iter().chain(rows)),
    };
    report.paragraph("functions", entries, text)
}

fn entry(function: &Function<'_>) -> Value {
    let findings = findings::of_function(function);
    let problem = findings.into_iter().find(|finding| finding.status == Status::Problem);
    json!({
        "address": function.address().to_string(),
        "model": function.model(),
        "driver": function.driver(),
        "iommu_group": function.group().ok(),
        "numa_node": function.numa_node(),
        "usable": problem.is_none(),
        "reason": problem.map(|problem| problem.detail),
    })
}
