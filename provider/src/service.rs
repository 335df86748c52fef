//! libfabric's `node` and `service`, as addresses.

use std::ffi::{CStr, c_char, c_void};
use std::fmt::Display;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use tagwire::{Address, HostPort};

use crate::boundary::array;
use crate::errno::{Errno, Result};
use crate::sys::*;

/// What `fi_av_straddr` puts before an address.
pub const SCHEME: &str = "tagwire://";

/// The source of an endpoint that opens no port. Callers expect there always to be one.
pub const ANY_ADDRESS: [u8; Address::LEN] = [0; _];

/// An address, or why there is none. `fi_getinfo` logs nothing, as another provider may suit.
type Parsed = std::result::Result<Address, String>;

/// A node and a service. An empty one was not given.
pub struct Service {
    node: String,
    service: String,
}

impl Service {
    /// # Safety
    /// Each is null or a C string.
    pub unsafe fn read(node: *const c_char, service: *const c_char) -> Self {
        let [node, service] = [node, service].map(|text| {
            // SAFETY: as the caller promises.
            let text = if text.is_null() { c"" } else { unsafe { CStr::from_ptr(text) } };
            text.to_string_lossy().trim().to_owned()
        });
        Self { node, service }
    }

    pub fn is_empty(&self) -> bool {
        self.node.is_empty() && self.service.is_empty()
    }

    /// Whether there is a host and no port.
    pub fn is_host_alone(&self) -> bool {
        self.service.is_empty() && (!self.node.contains(':') || self.node.parse::<IpAddr>().is_ok())
    }

    /// Whether the host, if it stands by itself, is what `FI_NUMERICHOST` promises.
    pub fn is_numeric(&self) -> bool {
        let ip = self.node.split('%').next().unwrap_or_default();
        ip.is_empty() || ip.parse::<IpAddr>().is_ok() || self.service.is_empty()
    }

    fn fault(&self, reason: impl Display) -> String {
        format!("node {:?}, service {:?}: {reason}", self.node, self.service)
    }

    /// With no node it is on loopback. With no service, the node is a whole address as text.
    pub fn address(&self) -> Parsed {
        if !self.service.is_empty() || self.is_host_alone() {
            return self.address_at(0, 0);
        }
        let text = self.node.strip_prefix(SCHEME).unwrap_or(&self.node);
        text.parse().map_err(|error| self.fault(error))
    }

    /// The name that is so many nodes and ports further on, as `fi_av_insertsym` counts.
    pub fn address_at(&self, nodes: usize, ports: usize) -> Parsed {
        let port = self.service.parse::<u16>().ok();
        let port = port.and_then(|port| port.checked_add(ports.try_into().ok()?));
        let port = port.ok_or_else(|| self.fault("a service is a port's number, up to 65535"))?;
        let node = later_node(&self.node, nodes)
            .ok_or_else(|| self.fault("to count nodes from it, it must end in a number"))?;
        HostPort::new(&node, port).map(Address::from).map_err(|error| self.fault(error))
    }
}

fn later_node(node: &str, steps: usize) -> Option<String> {
    if steps == 0 {
        return Some(node.into());
    }
    Some(match node.parse() {
        Ok(IpAddr::V4(ip)) => {
            Ipv4Addr::from_bits(ip.to_bits().checked_add(steps.try_into().ok()?)?).to_string()
        }
        Ok(IpAddr::V6(ip)) => {
            Ipv6Addr::from_bits(ip.to_bits().checked_add(steps as u128)?).to_string()
        }
        Err(_) => {
            let stem = node.trim_end_matches(|last: char| last.is_ascii_digit());
            let digits = &node[stem.len()..];
            format!("{stem}{:01$}", digits.parse::<usize>().ok()?.checked_add(steps)?, digits.len())
        }
    })
}

/// The address in a field of an `fi_info`, if it has one.
///
/// # Safety
/// `start` is null or has `len` bytes.
pub unsafe fn address_in(start: *const c_void, len: usize) -> Result<Option<Address>> {
    if start.is_null() {
        return Ok(None);
    }
    // SAFETY: as the caller promises.
    let bytes = unsafe { array(start.cast(), len) };
    (bytes != ANY_ADDRESS)
        .then(|| Address::from_bytes(bytes))
        .transpose()
        .map_err(|_| Errno(FI_EINVAL))
}
