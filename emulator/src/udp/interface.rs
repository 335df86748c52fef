//! Finding the address and the MTU of a network interface of this host.

#![allow(unsafe_code)]

use std::io;
use std::net::Ipv4Addr;
use std::os::fd::AsRawFd;

use nix::ifaddrs::{InterfaceAddress, getifaddrs};
use nix::net::if_::InterfaceFlags;

/// An IPv4 address of this host, on an interface that is up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct HostInterface {
    pub(crate) ip: Ipv4Addr,
    /// The longest IP packet that the interface carries.
    pub(crate) mtu: usize,
}

impl HostInterface {
    /// The interface with this name or this IPv4 address. The error lists those that there are.
    pub(crate) fn find(wanted: &str) -> io::Result<Self> {
        let is_up = |entry: &InterfaceAddress| entry.flags.contains(InterfaceFlags::IFF_UP);
        let with_ip =
            |entry: InterfaceAddress| Some((entry.address?.as_sockaddr_in()?.ip(), entry));
        let all: Vec<_> = getifaddrs()?.filter(is_up).filter_map(with_ip).collect();
        let given = wanted.parse::<Ipv4Addr>().ok();
        let found = all.iter().find(|(ip, entry)| match given {
            // The loopback interface has every address of its network.
            Some(given) => given == *ip || given.is_loopback() && ip.is_loopback(),
            None => entry.interface_name == wanted,
        });
        let Some((ip, entry)) = found else {
            let names = all.iter().map(|(ip, entry)| format!("{} ({ip})", entry.interface_name));
            let names =
                if all.is_empty() { "none".into() } else { Vec::from_iter(names).join(", ") };
            let why = format!(
                "net={wanted} is no interface of this host that is up and has an IPv4 address; \
                 it has {names}"
            );
            return Err(io::Error::new(io::ErrorKind::NotFound, why));
        };
        Ok(Self { ip: given.unwrap_or(*ip), mtu: mtu_of(&entry.interface_name)? })
    }
}

/// It asks a socket, because `/sys` may show another network namespace.
fn mtu_of(name: &str) -> io::Result<usize> {
    use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};
    let socket = socket_with(AddressFamily::INET, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
    let mut request = libc::ifreq {
        ifr_name: [0; _],
        ifr_ifru: libc::__c_anonymous_ifr_ifru { ifru_data: std::ptr::null_mut() },
    };
    let name = name.bytes().take(request.ifr_name.len() - 1);
    request.ifr_name.iter_mut().zip(name).for_each(|(place, byte)| *place = byte as _);
    // SAFETY: the request is the `ifreq` that this command takes, and its name ends in a zero.
    if unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCGIFMTU as _, &raw mut request) } < 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: the kernel has written this member.
    Ok(unsafe { request.ifr_ifru.ifru_mtu } as usize)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_interface_is_found_by_name_or_address_and_a_wrong_one_lists_the_rest() {
        let loopback = HostInterface::find("lo").unwrap();
        assert!(loopback.ip == Ipv4Addr::LOCALHOST && loopback.mtu >= 1500, "{loopback:?}");
        assert_eq!(HostInterface::find("127.1.2.3").unwrap().ip, Ipv4Addr::new(127, 1, 2, 3));
        for wrong in ["no-such0", "0.0.0.0", "255.255.255.255", ""] {
            let message = HostInterface::find(wrong).unwrap_err().to_string();
            assert!(message.contains("lo (127.0.0.1)"), "{message}");
        }
    }
}
