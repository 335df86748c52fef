//! `tagwire bind` and `tagwire unbind`.

use std::sync::Arc;

use anyhow::{Result, ensure};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use tagwire_hal::{PciAddress, Plan, Sysfs};

use super::{list, parse_address};
use crate::report::Report;

#[derive(clap::Args)]
pub struct Bind {
    #[command(flatten)]
    change: Change,
    /// Let this user, by name or number, open the functions
    #[arg(long, value_name = "USER", value_parser = parse_user)]
    user: Option<u32>,
    /// Take a function even if the host is using it
    #[arg(long)]
    force: bool,
}

#[derive(clap::Args)]
pub struct Unbind {
    #[command(flatten)]
    change: Change,
    /// If a process has a function open, wait until it lets go
    #[arg(long)]
    force: bool,
}

#[derive(clap::Args)]
struct Change {
    /// PCI addresses, as `tagwire list` shows them
    #[arg(required = true, value_name = "ADDR", value_parser = parse_address)]
    addresses: Vec<PciAddress>,
    /// Show the steps, and take none
    #[arg(long)]
    dry_run: bool,
}

pub fn bind(Bind { change, user, force }: &Bind) -> Result<Report> {
    let sysfs = Sysfs::default();
    change.make(&sysfs, &Plan::bind(&sysfs, &change.addresses, *user, *force)?)
}

pub fn unbind(Unbind { change, force }: &Unbind) -> Result<Report> {
    let sysfs = Sysfs::default();
    change.make(&sysfs, &Plan::unbind(&sysfs, &change.addresses, *force)?)
}

impl Change {
    fn make(&self, sysfs: &Sysfs, plan: &Plan) -> Result<Report> {
        let steps = plan.steps();
        if !self.dry_run && !steps.is_empty() {
            ensure!(
                rustix::process::geteuid().is_root(),
                "only root may move a function between drivers; run this with sudo, or add \
                 --dry-run to see the steps"
            );
            // Dying between two steps would leave a function with no driver. A forced bind
            // can itself cause the hang-up, by cutting off the terminal's connection.
            for signal in [SIGHUP, SIGINT, SIGTERM] {
                signal_hook::flag::register(signal, Arc::default())?;
            }
            plan.carry_out()?;
        }
        let heading = match (steps.is_empty(), self.dry_run) {
            (true, _) => "nothing needs to change",
            (false, true) => "would run:",
            (false, false) => "ran:",
        };
        let text =
            steps.iter().fold(format!("{heading}\n"), |text, step| text + "  " + step + "\n");
        let report = Report::default()
            .paragraph("dry_run", self.dry_run, String::new())
            .paragraph("steps", steps, text);
        let mut functions = sysfs.functions();
        functions.retain(|function| self.addresses.contains(&function.address()));
        Ok(list::describe(report, &functions))
    }
}

fn parse_user(text: &str) -> Result<u32, &'static str> {
    let named = uzers::get_user_by_name(text.trim()).map(|user| user.uid());
    // To `chown`, the highest number means "leave the owner alone".
    let numbered = || text.trim().parse().ok().filter(|&id| id != u32::MAX);
    named.or_else(numbered).ok_or("this host has no such user; give a login name or a user ID")
}
