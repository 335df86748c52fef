//! Handing functions to vfio-pci and back, as a plan whose steps can each be undone.

use std::collections::BTreeSet;
use std::io::Write;
use std::os::unix::fs::{MetadataExt, chown};
use std::path::PathBuf;
use std::process::Command;
use std::{fmt, fs, io};

use super::{Function, PciAddress, Sysfs, VFIO_PCI, joined, text};
use crate::Error;

/// Where a function goes back to if `bind` left no record of it.
const KERNEL_DRIVER: &str = "mlx5_core";
/// Bindings do not outlast a boot, so nor must their records.
const RECORDS: &str = "run/tagwire";

/// Who has a function. An empty name stands for none.
#[derive(Clone, Debug, PartialEq, Eq)]
struct Holder {
    driver: String,
    driver_override: String,
}

impl Holder {
    fn of(function: &Function<'_>) -> Self {
        let forced = text(&function.path("driver_override")).filter(|name| name != "(null)");
        Self {
            driver: function.driver().unwrap_or_default(),
            driver_override: forced.unwrap_or_default(),
        }
    }

    fn parse(record: &str) -> Option<Self> {
        let (driver, forced) = record.strip_prefix("driver=")?.split_once(" override=")?;
        Some(Self { driver: driver.into(), driver_override: forced.into() })
    }

    fn record(&self) -> String {
        format!("driver={} override={}", self.driver, self.driver_override)
    }
}

/// One change to the host. It displays as the shell command that would make it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Step {
    Load(String),
    /// Writes a line to an attribute of sysfs.
    Write(PathBuf, String),
    /// Has the driver with this folder take a function.
    Bind(PathBuf, PciAddress),
    Remember(PathBuf, String),
    Forget(PathBuf),
    Give(PathBuf, u32),
}

impl Step {
    pub(super) fn take(&self) -> io::Result<()> {
        match self {
            Self::Load(module) => {
                // A root shell that came from plain `su` has no sbin in its path.
                let path = std::env::var("PATH").unwrap_or_default() + ":/usr/sbin:/sbin";
                let mut modprobe = Command::new("modprobe");
                modprobe.env("PATH", path.trim_start_matches(':')).args(["--", module]);
                let output = modprobe.output()?;
                let complaint = String::from_utf8_lossy(&output.stderr);
                output.status.success().then_some(()).ok_or(io::Error::other(complaint.trim()))
            }
            Self::Write(attribute, line) => {
                let mut file = fs::File::options().write(true).truncate(true).open(attribute)?;
                file.write_all(format!("{line}\n").as_bytes())
            }
            // A module that has just been loaded takes whatever free function names it.
            Self::Bind(driver, address) if driver.join(address.to_string()).exists() => Ok(()),
            Self::Bind(driver, address) => {
                Self::Write(driver.join("bind"), address.to_string()).take()
            }
            Self::Remember(file, line) => {
                file.parent().map_or(Ok(()), fs::create_dir_all)?;
                fs::write(file, format!("{line}\n"))
            }
            Self::Forget(file) => fs::remove_file(file),
            Self::Give(node, user) => chown(node, Some(*user), None),
        }
    }
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let quoted =
            |word: &str| match word.chars().all(|c| c.is_alphanumeric() || "-_:.".contains(c)) {
                true if !word.is_empty() => word.to_owned(),
                _ => format!("'{}'", word.replace('\'', r"'\''")),
            };
        match self {
            Self::Load(module) => write!(f, "modprobe {}", quoted(module)),
            Self::Write(file, line) => write!(f, "echo {} > {}", quoted(line), file.display()),
            Self::Bind(driver, address) => write!(f, "echo {address} > {}/bind", driver.display()),
            Self::Remember(file, line) => {
                write!(f, "mkdir -p /{RECORDS} && echo {} > {}", quoted(line), file.display())
            }
            Self::Forget(file) => write!(f, "rm {}", file.display()),
            Self::Give(node, user) => write!(f, "chown {user} {}", node.display()),
        }
    }
}

/// Changes to the host that have not been made yet.
#[derive(Debug, Default)]
#[must_use]
pub struct Plan {
    /// Each step, and the one that undoes it.
    steps: Vec<(Step, Option<Step>)>,
}

impl Plan {
    /// How to hand `addresses` to vfio-pci, and their groups to `user`.
    ///
    /// `force` takes functions that the host uses. Nothing makes an unviable group usable.
    pub fn bind(
        sysfs: &Sysfs,
        addresses: &[PciAddress],
        user: Option<u32>,
        force: bool,
    ) -> Result<Self, Error> {
        let functions = distinct(sysfs, addresses)?;
        let mut plan = Self::default();
        for module in sysfs.missing_modules() {
            plan.add_once(Step::Load(module.into()), None);
        }
        for function in &functions {
            function.check_model()?;
            function.group()?;
            function.check_group_without(addresses)?;
            if function.is_bound() {
                continue;
            }
            let uses = function.uses();
            if !uses.is_empty() && !force {
                return Err(Error::Busy { address: function.address, uses: joined(uses, ", ") });
            }
            let (now, file) = (Holder::of(function), record_file(function));
            // After a run that was killed half-way, only the record knows the old driver.
            if !(now.driver.is_empty() && file.exists()) {
                plan.steps
                    .push((Step::Remember(file.clone(), now.record()), Some(Step::Forget(file))));
            }
            let vfio = Holder { driver: VFIO_PCI.into(), driver_override: VFIO_PCI.into() };
            plan.hand_over(function, &now, &vfio);
        }
        if let Some(user) = user {
            for function in &functions {
                let node = function.group_node()?;
                let undo = fs::metadata(&node).ok().map(|old| Step::Give(node.clone(), old.uid()));
                plan.add_once(Step::Give(node, user), undo);
            }
        }
        Ok(plan)
    }

    /// How to give `addresses` back to the drivers that they had.
    ///
    /// `force` takes functions that a process has open, for which the kernel then waits.
    pub fn unbind(sysfs: &Sysfs, addresses: &[PciAddress], force: bool) -> Result<Self, Error> {
        let mut plan = Self::default();
        for function in &distinct(sysfs, addresses)? {
            let (now, file) = (Holder::of(function), record_file(function));
            let record = text(&file);
            let stranded =
                now.driver.is_empty() && (record.is_some() || now.driver_override == VFIO_PCI);
            if !function.is_bound() && !stranded {
                continue;
            }
            if !force && let Err(Error::InUse { address, group }) = function.check_free() {
                return Err(Error::StillOpen { address, group });
            }
            let before = record
                .as_deref()
                .and_then(Holder::parse)
                .unwrap_or(Holder { driver: KERNEL_DRIVER.into(), driver_override: String::new() });
            if !before.driver.is_empty() && !sysfs.driver_folder(&before.driver).exists() {
                plan.add_once(Step::Load(before.driver.clone()), None);
            }
            plan.hand_over(function, &now, &before);
            plan.steps.extend(
                record.map(|line| (Step::Forget(file.clone()), Some(Step::Remember(file, line)))),
            );
        }
        Ok(plan)
    }

    /// The steps, as shell commands.
    pub fn steps(&self) -> Vec<String> {
        self.steps.iter().map(|(step, _)| step.to_string()).collect()
    }

    /// Takes the steps. If one fails, those before it are undone.
    pub fn carry_out(&self) -> Result<(), Error> {
        self.carry_out_with(Step::take)
    }

    pub(super) fn carry_out_with(
        &self,
        mut take: impl FnMut(&Step) -> io::Result<()>,
    ) -> Result<(), Error> {
        for (done, (step, _)) in self.steps.iter().enumerate() {
            let Err(cause) = take(step) else { continue };
            let undoing = self.steps[..done].iter().rev().filter_map(|(_, undo)| undo.as_ref());
            // Going on past a failure would delete the record that `unbind` needs to recover.
            let left: Vec<_> = undoing.skip_while(|undo| take(undo).is_ok()).collect();
            let step = step.to_string();
            return Err(match left.is_empty() {
                true => Error::Undone { step, cause },
                false => Error::HalfDone { step, cause, left: joined(left, "; ") },
            });
        }
        Ok(())
    }

    fn add_once(&mut self, step: Step, undo: Option<Step>) {
        if self.steps.iter().all(|(other, _)| *other != step) {
            self.steps.push((step, undo));
        }
    }

    /// In this order, the steps undo each other backwards too. A driver's own
    /// `bind` reports a failed probe, which `drivers_probe` does not.
    fn hand_over(&mut self, function: &Function<'_>, from: &Holder, to: &Holder) {
        let folder = |holder: &Holder| function.sysfs.driver_folder(&holder.driver);
        let bind = |holder| Step::Bind(folder(holder), function.address);
        let unbind =
            |holder| Step::Write(folder(holder).join("unbind"), function.address.to_string());
        let force = |holder: &Holder| {
            Step::Write(function.path("driver_override"), holder.driver_override.clone())
        };
        if !from.driver.is_empty() {
            self.steps.push((unbind(from), Some(bind(from))));
        }
        // vfio-pci skips its own reset if a process closes the function during the unbinding.
        // The next driver would meet running firmware, which still writes to the old addresses.
        let reset = function.path("reset");
        if to.driver != VFIO_PCI && reset.exists() {
            self.steps.push((Step::Write(reset, "1".into()), None));
        }
        self.steps.push((force(to), Some(force(from))));
        if !to.driver.is_empty() {
            self.steps.push((bind(to), Some(unbind(to))));
        }
    }
}

fn distinct<'a>(sysfs: &'a Sysfs, addresses: &[PciAddress]) -> Result<Vec<Function<'a>>, Error> {
    BTreeSet::from_iter(addresses).into_iter().map(|&address| sysfs.function(address)).collect()
}

fn record_file(function: &Function<'_>) -> PathBuf {
    function.sysfs.root.join(RECORDS).join(function.address.to_string())
}
