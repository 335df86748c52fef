//! The settings that people type, as flags or as environment variables.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use tagwire_emulator::Config;
use tagwire_hal::PciAddress;

use crate::SettingError;

/// Which NIC to use.
///
/// It parses from `auto`, `emu`, `emu:tags=N`, or a PCI address with or without its domain.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Device(pub(crate) Choice);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Choice {
    #[default]
    Auto,
    Emulated {
        tags: u16,
    },
    Pci(PciAddress),
}

impl Device {
    /// A free ConnectX function that is bound to vfio-pci, or the emulator if none is bound.
    pub fn auto() -> Self {
        Self(Choice::Auto)
    }

    /// The emulator, with a list of 127 tags.
    pub fn emulated() -> Self {
        Self(Choice::Emulated { tags: Config::default().tags })
    }

    /// Whether this is an emulator in this process.
    pub fn is_emulated(&self) -> bool {
        matches!(self.0, Choice::Emulated { .. })
    }
}

impl FromStr for Device {
    type Err = SettingError;

    fn from_str(text: &str) -> Result<Self, SettingError> {
        let compact: String = text.to_ascii_lowercase().split_whitespace().collect();
        let device = match compact.split_once(':').unwrap_or((&compact, "")) {
            ("auto", "") => Some(Self::auto()),
            ("emu" | "emulator", "") => Some(Self::emulated()),
            ("emu" | "emulator", option) => option
                .strip_prefix("tags=")
                .and_then(|tags| tags.parse().ok())
                .filter(|&tags| tags <= Config::MAX_TAGS)
                .map(|tags| Self(Choice::Emulated { tags })),
            _ => PciAddress::parse(&compact).map(|address| Self(Choice::Pci(address))),
        };
        let accepts =
            "auto, emu, emu:tags=N with N from 0 to 4095, or a PCI address such as 0000:3b:00.0";
        device.ok_or_else(|| SettingError::new("the device", text, accepts))
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            Choice::Auto => f.write_str("auto"),
            Choice::Emulated { .. } if *self == Self::emulated() => f.write_str("emu"),
            Choice::Emulated { tags } => write!(f, "emu:tags={tags}"),
            Choice::Pci(address) => address.fmt(f),
        }
    }
}

/// Which receives go to the NIC's tag list. The pairing is the same under all three.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Offload {
    /// Those large enough to gain.
    #[default]
    Auto,
    /// Every one that can.
    Always,
    /// None.
    Off,
}

impl FromStr for Offload {
    type Err = SettingError;

    fn from_str(text: &str) -> Result<Self, SettingError> {
        match text.trim().to_ascii_lowercase().as_str() {
            "auto" => Ok(Self::Auto),
            "always" => Ok(Self::Always),
            "off" | "never" | "none" => Ok(Self::Off),
            _ => Err(SettingError::new("offload", text, "auto, always or off")),
        }
    }
}

impl fmt::Display for Offload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Auto => "auto",
            Self::Always => "always",
            Self::Off => "off",
        })
    }
}

pub(crate) fn parse_seconds(text: &str) -> Result<Duration, SettingError> {
    let number = text.trim().trim_end_matches(['s', 'S']).trim_end().parse().ok();
    let accepts = "a number of seconds, or 0 to wait for ever";
    number
        .and_then(|seconds| Duration::try_from_secs_f64(seconds).ok())
        .ok_or_else(|| SettingError::new("a timeout", text, accepts))
}

pub(crate) fn parse_switch(text: &str) -> Result<bool, SettingError> {
    match text.trim().to_ascii_lowercase().as_str() {
        "1" | "on" | "yes" | "y" | "true" => Ok(true),
        "0" | "off" | "no" | "n" | "false" => Ok(false),
        _ => Err(SettingError::new("a switch", text, "1 or 0")),
    }
}

/// How much `TAGWIRE_LOG` asks to be logged.
pub fn log_level() -> Result<log::LevelFilter, SettingError> {
    let parse = |text: &str| match text.to_lowercase().as_str() {
        "warning" => Ok(log::LevelFilter::Warn),
        name => (name.parse())
            .map_err(|_| SettingError::new("the log", text, "off, error, warn, info or debug")),
    };
    Ok(or_variable(None, "TAGWIRE_LOG", parse)?.unwrap_or(log::LevelFilter::Warn))
}

/// The value that the program chose, or else that of the variable `name` unless it is blank.
pub(crate) fn or_variable<T>(
    chosen: Option<T>,
    name: &'static str,
    parse: fn(&str) -> Result<T, SettingError>,
) -> Result<Option<T>, SettingError> {
    let text = std::env::var_os(name).unwrap_or_default();
    match text.to_string_lossy().trim() {
        text if chosen.is_some() || text.is_empty() => Ok(chosen),
        text => parse(text).map(Some).map_err(|error| error.of(name)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn devices_are_read_as_people_type_them() {
        let cases = [
            (" EMU ", "emu"),
            ("emu: Tags = 4", "emu:tags=4"),
            ("emu:tags=127", "emu"),
            ("Auto", "auto"),
            ("3B:00.1", "0000:3b:00.1"),
        ];
        for (typed, meant) in cases {
            assert_eq!(typed.parse::<Device>().unwrap().to_string(), meant);
        }
        for typed in ["", "mlx5_0", "emu:tags=4096", "emu:tags=-1", "emu:tag=1", "auto:1"] {
            let message = typed.parse::<Device>().unwrap_err().to_string();
            assert!(
                message.contains(&format!("{typed:?}")) && message.contains("emu:tags=N"),
                "{message}"
            );
        }
    }

    #[test]
    fn timeouts_are_seconds_that_are_not_negative() {
        assert_eq!(parse_seconds(" 1.5 s"), Ok(Duration::from_millis(1500)));
        assert!(
            ["-1", "nan", "inf", "soon", "5ms"].iter().all(|text| parse_seconds(text).is_err())
        );
    }
}
