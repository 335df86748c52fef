//! The settings that people type, as flags or as environment variables.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use tagwire_emulator::Config;
use tagwire_hal::PciAddress;
use tagwire_ring::Pkey;

use crate::SettingError;
use crate::emulator_options::EmulatorOptions;

const PEER_TIMEOUTS: &str = "a number of seconds from 0.001 to 3600";
const PKEYS: &str = "auto, or a hexadecimal P_Key such as 0x8001 whose low 15 bits are not all 0";

/// Which NIC to use.
///
/// It parses from `auto`, `emu`, or a PCI address with or without its domain. The emulator
/// takes options, as in `emu:tags=4`, `emu:link=ethernet`, `emu:net=eth0` and
/// `emu:tags=0,faults=loss=1%,vanish@2s,seed=7`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Device(pub(crate) Choice);

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) enum Choice {
    #[default]
    Auto,
    Emulated(Box<EmulatorOptions>),
    Pci(PciAddress),
}

impl Choice {
    /// The make-up of an emulated NIC.
    pub(crate) fn config(&self) -> Option<Config> {
        if let Self::Emulated(options) = self { Some(options.config()) } else { None }
    }
}

/// What the emulator is started with, if `device` is an emulator.
pub fn emulator_config(device: &Device) -> Option<Config> {
    device.0.config()
}

impl Device {
    /// A free ConnectX function that is bound to vfio-pci, or the emulator if none is bound.
    pub fn auto() -> Self {
        Self(Choice::Auto)
    }

    /// The emulator, with a list of 127 tags.
    pub fn emulated() -> Self {
        Self(Choice::Emulated(Box::default()))
    }

    /// Whether this is an emulator in this process.
    pub fn is_emulated(&self) -> bool {
        matches!(self.0, Choice::Emulated(_))
    }
}

impl FromStr for Device {
    type Err = SettingError;

    fn from_str(text: &str) -> Result<Self, SettingError> {
        let compact: String = text.to_ascii_lowercase().split_whitespace().collect();
        // The names of interfaces and files keep their case.
        let options = text.split_once(':').unwrap_or_default().1;
        let device = match compact.split_once(':').unwrap_or((&compact, "")) {
            ("auto", "") => Some(Self::auto()),
            ("emu" | "emulator", _) => {
                EmulatorOptions::parse(options)?.map(|it| Self(Choice::Emulated(it.into())))
            }
            _ => PciAddress::parse(&compact).map(|address| Self(Choice::Pci(address))),
        };
        let accepts = "auto, emu, emu:tags=N with N from 0 to 4095, emu:link=ethernet, emu:net=INTERFACE, \
             emu:capture=FILE, emu:faults=PLAN, or a PCI address such as 0000:3b:00.0";
        device.ok_or_else(|| SettingError::new("the device", text, accepts))
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Choice::Auto => f.write_str("auto"),
            Choice::Emulated(_) if *self == Self::emulated() => f.write_str("emu"),
            Choice::Emulated(options) => write!(f, "emu:{options}"),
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

/// A number of MiB, or of the unit that follows it, or `off`.
pub(crate) fn parse_cache_size(text: &str) -> Result<usize, SettingError> {
    let lower = text.trim().to_ascii_lowercase();
    let (number, unit) =
        lower.split_at(lower.find(|it: char| it.is_alphabetic()).unwrap_or(lower.len()));
    let bytes = |shift: u32| number.trim().parse::<usize>().ok()?.checked_mul(1 << shift);
    let size = match unit {
        "off" | "no" | "none" | "false" if number.is_empty() => Some(0),
        "k" | "kb" | "kib" => bytes(10),
        "" | "m" | "mb" | "mib" => bytes(20),
        "g" | "gb" | "gib" => bytes(30),
        _ => None,
    };
    let accepts = "a whole number of MiB, a size such as 512K or 2G, or off";
    size.ok_or_else(|| SettingError::new("the mapping cache", text, accepts))
}

/// A NIC cannot retry for ever, and below a millisecond it would give up on a healthy peer.
pub(crate) fn check_peer_timeout(timeout: Duration) -> Result<Duration, SettingError> {
    let is_possible = (Duration::from_millis(1)..=Duration::from_secs(3600)).contains(&timeout);
    let refusal =
        || SettingError::new("the peer timeout", &timeout.as_secs_f64().to_string(), PEER_TIMEOUTS);
    is_possible.then_some(timeout).ok_or_else(refusal)
}

pub(crate) fn parse_peer_timeout(text: &str) -> Result<Duration, SettingError> {
    let timeout = parse_seconds(text).and_then(check_peer_timeout);
    timeout.map_err(|_| SettingError::new("the peer timeout", text, PEER_TIMEOUTS))
}

/// The partition of a P_Key. The port's table decides the membership, so that bit is ignored.
pub(crate) fn partition_of(pkey: u16) -> Result<u16, SettingError> {
    match Pkey::new(pkey).partition() {
        0 => Err(SettingError::new("the P_Key", &format!("{pkey:#06x}"), PKEYS)),
        partition => Ok(partition),
    }
}

/// Gives no partition for `auto`.
pub(crate) fn parse_partition(text: &str) -> Result<Option<u16>, SettingError> {
    let lower = text.trim().to_ascii_lowercase();
    if lower == "auto" {
        return Ok(None);
    }
    let pkey = u16::from_str_radix(lower.strip_prefix("0x").unwrap_or(&lower), 16).ok();
    let partition = pkey.and_then(|pkey| partition_of(pkey).ok());
    partition.map(Some).ok_or_else(|| SettingError::new("the P_Key", text, PKEYS))
}

pub(crate) fn parse_switch(text: &str) -> Result<bool, SettingError> {
    match text.trim().to_ascii_lowercase().as_str() {
        "1" | "on" | "yes" | "y" | "true" => Ok(true),
        "0" | "off" | "no" | "n" | "false" => Ok(false),
        _ => Err(SettingError::new("a switch", text, "1 or 0")),
    }
}

/// The one seed that `TAGWIRE_SEED` asks simulations to run.
pub(crate) fn chosen_seed() -> Result<Option<u64>, SettingError> {
    let parse = |text: &str| {
        let refusal = |_| SettingError::new("the seed", text, "the number that a failure printed");
        text.parse().map_err(refusal)
    };
    or_variable(None, "TAGWIRE_SEED", parse)
}

/// How much `TAGWIRE_LOG` asks to be logged.
pub fn log_level() -> Result<log::LevelFilter, SettingError> {
    let parse = |text: &str| match text.to_lowercase().as_str() {
        "warning" => Ok(log::LevelFilter::Warn),
        name => (name.parse()).map_err(|_| {
            SettingError::new("the log", text, "off, error, warn, info, debug or trace")
        }),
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
            ("emu:Faults = loss=1%, seed=7, tags=0", "emu:tags=0,faults=loss=1%,seed=7"),
            ("emu:faults=vanish@2s", "emu:tags=127,faults=vanish@2s,seed=0"),
            ("emu:faults=", "emu"),
            ("emu:faults=rnr, Link=Eth", "emu:tags=127,link=ethernet,faults=rnr=1%,seed=0"),
            ("emu:link=IB", "emu"),
            ("EMU: Net = enP1s0 , link=eth", "emu:tags=127,net=enP1s0"),
            (
                "emu:faults=loss,SHM=no,net=10.0.0.1,seed=1",
                "emu:tags=127,net=10.0.0.1,shm=off,faults=loss=1%,seed=1",
            ),
            (
                "emu:silence=1.5 min,net=lo,capture=/tmp/A b.pcap",
                "emu:tags=127,net=lo,silence=90s,capture=/tmp/A b.pcap",
            ),
            ("Auto", "auto"),
            ("3B:00.1", "0000:3b:00.1"),
        ];
        for (typed, meant) in cases {
            assert_eq!(typed.parse::<Device>().unwrap().to_string(), meant);
        }
        for typed in
            ["", "mlx5_0", "emu:tags=4096", "emu:tags=-1", "emu:tag=1", "emu:loss", "auto:1"]
        {
            let message = typed.parse::<Device>().unwrap_err().to_string();
            assert!(
                message.contains(&format!("{typed:?}")) && message.contains("emu:tags=N"),
                "{message}"
            );
        }
    }

    #[test]
    fn an_option_of_the_network_needs_one() {
        for typed in ["shm=off", "silence=5", "net=lo,silence=0", "net=lo,shm=2", "net=lo,link=ib"]
        {
            let message = format!("emu:{typed}").parse::<Device>().unwrap_err().to_string();
            assert!(message.contains("beside net="), "{message}");
        }
    }

    #[test]
    fn a_cache_size_is_in_mib_unless_it_has_a_unit() {
        for (text, bytes) in
            [("64", 64 << 20), (" 2 GiB", 2 << 30), ("512k", 512 << 10), ("OFF", 0)]
        {
            assert_eq!(parse_cache_size(text).ok(), Some(bytes), "{text}");
        }
        assert!(["", "-1", "1 off", "3 T"].into_iter().all(|it| parse_cache_size(it).is_err()));
    }

    #[test]
    fn a_bad_fault_plan_names_its_mistake() {
        let message = "emu:faults=rnr,loss=200%".parse::<Device>().unwrap_err().to_string();
        assert!(message.contains("=loss=200%\"") && message.contains("to 100%"), "{message}");
    }

    #[test]
    fn a_pkey_is_hexadecimal_with_or_without_its_membership() {
        for typed in ["0x8012", " 0X12 ", "8012", "0012"] {
            assert_eq!(parse_partition(typed), Ok(Some(0x12)), "{typed}");
        }
        assert_eq!(parse_partition("Auto"), Ok(None));
        assert!(
            ["0", "0x8000", "10000", "-1", "default"].iter().all(|it| parse_partition(it).is_err())
        );
    }

    #[test]
    fn a_peer_timeout_is_neither_nothing_nor_endless() {
        assert_eq!(parse_peer_timeout("30s"), Ok(Duration::from_secs(30)));
        for typed in ["0", "3601", "soon"] {
            assert!(parse_peer_timeout(typed).unwrap_err().to_string().contains("0.001 to 3600"));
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
