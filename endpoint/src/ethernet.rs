//! The settings of an endpoint on an Ethernet port.

use std::net::Ipv4Addr;
use std::ops::RangeInclusive;

use tagwire_driver::RoceSettings;
use tagwire_ring::ethernet::Mac;

use crate::SettingError;
use crate::backend::Backend;
use crate::settings::or_variable;

const ADDRESSES: &str = "a host's IPv4 address, alone or with its prefix as in 10.0.0.5/24";
const GATEWAYS: &str = "a router's MAC address, such as 0c:42:a1:00:00:01, which `ip neigh` shows";

/// A setting that is a number: its name, its range, and that range in words.
struct Number(&'static str, RangeInclusive<u16>, &'static str);

/// The VLAN 0 is a tag that carries only a priority.
const VLAN: Number = Number("the VLAN", 0..=4094, "0 to 4094");
const DSCP: Number = Number("the DSCP", 0..=63, "0 to 63, which is a traffic class divided by 4");
const PRIORITY: Number = Number("the priority", 0..=7, "0 to 7");
const MTU: Number = Number("the MTU", 576..=16_000, "the network's IP MTU, from 576 to 16000");

impl Number {
    fn parse(&self, text: &str) -> Result<u16, SettingError> {
        let lower = text.trim().to_ascii_lowercase();
        let (digits, radix) = lower.strip_prefix("0x").map_or((&*lower, 10), |hex| (hex, 16));
        let value = u16::from_str_radix(digits, radix).ok().filter(|value| self.1.contains(value));
        value.ok_or_else(|| SettingError::new(self.0, text, self.2))
    }
}

/// What the program has set.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Chosen {
    pub(crate) ipv4: Option<(Ipv4Addr, u8)>,
    pub(crate) gateway: Option<[u8; 6]>,
    pub(crate) vlan: Option<u16>,
    pub(crate) dscp: Option<u8>,
    pub(crate) priority: Option<u8>,
    pub(crate) mtu: Option<u16>,
}

impl Chosen {
    /// Checks it, and takes the rest from the environment.
    pub(crate) fn settings(self) -> Result<RoceSettings, SettingError> {
        let ipv4 = self.ipv4.map(|(address, prefix)| format!("{address}/{prefix}"));
        let settings = RoceSettings {
            ipv4: setting(ipv4, "TAGWIRE_IP", parse_ipv4)?,
            gateway: setting(self.gateway.map(Mac), "TAGWIRE_GATEWAY_MAC", parse_gateway)?,
            vlan: setting(self.vlan, "TAGWIRE_VLAN", |text| VLAN.parse(text))?,
            dscp: setting(self.dscp, "TAGWIRE_DSCP", |text| DSCP.parse(text))?.unwrap_or(0) as u8,
            priority: setting(self.priority, "TAGWIRE_PRIORITY", |text| PRIORITY.parse(text))?
                .unwrap_or(0) as u8,
            mtu: setting(self.mtu, "TAGWIRE_MTU", |text| MTU.parse(text))?,
        };
        match settings {
            RoceSettings { ipv4: None, gateway: Some(mac), .. } => {
                let accepts = "one only together with an IPv4 address, from TAGWIRE_IP";
                Err(SettingError::new("the gateway", &mac.to_string(), accepts))
            }
            _ => Ok(settings),
        }
    }
}

/// The program's value passes the same checks as the variable's.
fn setting<T>(
    chosen: Option<impl ToString>,
    name: &'static str,
    parse: fn(&str) -> Result<T, SettingError>,
) -> Result<Option<T>, SettingError> {
    or_variable(chosen.map(|value| parse(&value.to_string())).transpose()?, name, parse)
}

/// An emulated NIC on a network has its host's address and MTU, and the host's kernel routes for it.
pub(crate) fn fit_to_device(settings: RoceSettings, device: &Backend) -> RoceSettings {
    let Some(device) = device.emulated() else { return settings };
    let Some((port, socket)) = device.ethernet().and_then(|port| Some((port, port.socket?))) else {
        return settings;
    };
    let mtu = Some(settings.mtu.unwrap_or(u16::MAX).min(port.max_mtu));
    RoceSettings { ipv4: Some((*socket.ip(), 32)), gateway: None, mtu, ..settings }
}

fn parse_ipv4(text: &str) -> Result<(Ipv4Addr, u8), SettingError> {
    let (address, prefix) = text.split_once('/').unwrap_or((text, "32"));
    let is_a_hosts =
        |it: &Ipv4Addr| !(it.is_unspecified() || it.is_multicast() || it.is_broadcast());
    let address = address.trim().parse().ok().filter(is_a_hosts);
    let prefix = prefix.trim().parse().ok().filter(|&bits| bits <= 32);
    address.zip(prefix).ok_or_else(|| SettingError::new("the IP address", text, ADDRESSES))
}

fn parse_gateway(text: &str) -> Result<Mac, SettingError> {
    Mac::parse(text).ok_or_else(|| SettingError::new("the gateway", text, GATEWAYS))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_and_numbers_are_read_as_people_type_them() {
        assert_eq!(parse_ipv4(" 10.0.0.5 / 24"), Ok(([10, 0, 0, 5].into(), 24)));
        assert_eq!(parse_ipv4("10.0.0.5"), Ok(([10, 0, 0, 5].into(), 32)));
        for typed in ["0.0.0.0", "224.0.0.1", "10.0.0.5/33", "10.0.0", "eth0", "fe80::1"] {
            assert!(parse_ipv4(typed).unwrap_err().to_string().contains("10.0.0.5/24"), "{typed}");
        }
        for typed in ["0c:42:a1:00:00:01", " 0C-42-A1-00-00-01", "0c42.a100.0001"] {
            assert_eq!(parse_gateway(typed), Ok(Mac([0x0c, 0x42, 0xa1, 0, 0, 1])), "{typed}");
        }
        for typed in ["100.100.100.254", "00:00:00:00:00:00", "ff:ff:ff:ff:ff:ff", "0c:42:a1"] {
            assert!(parse_gateway(typed).unwrap_err().to_string().contains("ip neigh"), "{typed}");
        }
        assert_eq!([" 26", "0x1A"].map(|typed| DSCP.parse(typed)), [Ok(26), Ok(26)]);
        assert!(DSCP.parse("106").unwrap_err().to_string().contains("divided by 4"));
    }
}
