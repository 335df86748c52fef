//! The commands for someone with a card.

pub mod binding;
pub mod doctor;
mod findings;
pub mod info;
pub mod list;
pub mod selftest;
#[cfg(test)]
mod tests;

use std::time::Duration;

use anyhow::{Context, Result};
use indicatif::ProgressBar;
use tagwire::Device;
use tagwire_emulator::{Config, EmulatedDevice};
use tagwire_hal::{PciAddress, Sysfs};

/// Which NIC a command is about.
#[derive(clap::Args)]
pub struct Choice {
    /// auto, emu, emu:OPTIONS or a PCI address [default: TAGWIRE_DEVICE, or auto]
    #[arg(value_name = "DEVICE")]
    named: Option<Device>,
    /// The same, as a flag
    #[arg(long, value_name = "D", conflicts_with = "named")]
    device: Option<Device>,
}

/// A NIC that a command can open for itself, as often as it likes.
enum Target {
    Card(PciAddress),
    Emulator(Box<Config>),
}

impl Target {
    /// It fails for `auto`.
    fn of(device: &Device) -> Result<Self> {
        Ok(match tagwire::plumbing::emulator_config(device) {
            Some(config) => Self::Emulator(Box::new(config)),
            None => Self::Card(parse_address(&device.to_string()).map_err(anyhow::Error::msg)?),
        })
    }
}

impl Choice {
    /// The device, which is never `auto`, and the way to open it below the library.
    fn resolve(&self) -> Result<(Device, Target)> {
        let variable = std::env::var_os("TAGWIRE_DEVICE").unwrap_or_default();
        let mut device = match (self.named.as_ref().or(self.device.as_ref()), variable) {
            (Some(device), _) => device.clone(),
            (None, text) if text.to_string_lossy().trim().is_empty() => Device::auto(),
            (None, text) => text.to_string_lossy().parse().context("TAGWIRE_DEVICE")?,
        };
        if device == Device::auto() {
            device = automatic()?;
        }
        Target::of(&device).map(|target| (device, target))
    }
}

fn automatic() -> Result<Device> {
    let Some(&address) = Sysfs::default().bound_functions().first() else {
        log::warn!("using the emulator, as no ConnectX function is bound to vfio-pci");
        return Ok(Device::emulated());
    };
    Ok(address.to_string().parse()?)
}

fn open_emulator(config: &Config) -> Result<EmulatedDevice, tagwire_hal::Error> {
    EmulatedDevice::new(config.clone()).map_err(tagwire_hal::Error::system("start the emulator"))
}

fn parse_address(text: &str) -> Result<PciAddress, &'static str> {
    PciAddress::parse(text).ok_or("give a PCI address such as 0000:3b:00.0, from `tagwire list`")
}

/// Says what is going on, since a card may take most of a minute to bring its port up.
fn spinner(json: bool) -> ProgressBar {
    if json {
        return ProgressBar::hidden();
    }
    let spinner = ProgressBar::new_spinner().with_finish(indicatif::ProgressFinish::AndClear);
    spinner.enable_steady_tick(Duration::from_millis(200));
    spinner
}
