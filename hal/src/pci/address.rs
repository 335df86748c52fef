//! PCI addresses.

use std::fmt;

/// Where a function is on a host's PCI buses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PciAddress {
    domain: u32,
    bus: u8,
    device: u8,
    pub(super) function: u8,
}

impl PciAddress {
    /// Reads `0000:3b:00.1`, in either case, with or without its domain and leading zeros.
    pub fn parse(text: &str) -> Option<Self> {
        let hex = |digits: &str, limit: u32| {
            let value = u32::from_str_radix(digits, 16).ok()?;
            (value <= limit && !digits.starts_with('+')).then_some(value)
        };
        let (rest, function) = text.trim().rsplit_once('.')?;
        let (rest, device) = rest.rsplit_once(':')?;
        let (domain, bus) = rest.split_once(':').unwrap_or(("0", rest));
        Some(Self {
            domain: hex(domain, u32::MAX)?,
            bus: hex(bus, 0xff)? as u8,
            device: hex(device, 0x1f)? as u8,
            function: hex(function, 7)? as u8,
        })
    }
}

impl fmt::Display for PciAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:04x}:{:02x}:{:02x}.{}", self.domain, self.bus, self.device, self.function)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_are_read_as_people_type_them() {
        for text in ["0000:3b:00.1", "3B:00.1", " 3b:0.1\n", "0:3B:00.1"] {
            assert_eq!(PciAddress::parse(text).unwrap().to_string(), "0000:3b:00.1", "{text:?}");
        }
        for text in ["", "3b:00", "3b:20.0", "100:00.0", "3b:00.8", "+3b:00.1", "0:0:3b:00.1"] {
            assert_eq!(PciAddress::parse(text), None, "{text:?}");
        }
    }
}
