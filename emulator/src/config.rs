//! What sort of NIC to emulate.

use std::net::SocketAddrV4;
use std::path::PathBuf;
use std::time::Duration;

use tagwire_ring::Pkey;

use crate::fault_plan::FaultPlan;

/// The two readings of how a card keeps its tag list safe while the host has
/// unexpected messages to catch up on. The vendor's rule is not public.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Race {
    /// Entries appended with a stale count wait; older ones go on matching.
    ParkNewEntries,
    /// Nothing matches until the counts agree.
    SuspendWholeList,
}

/// The make-up of an Ethernet port. Start from the default and change fields.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Ethernet {
    /// Where [`Config::net`] has put the port, which the NIC fills in. Its MAC then carries the UDP
    /// port. Without this it reaches the NICs of its own host that are on no network either,
    /// whatever their IP addresses.
    pub socket: Option<SocketAddrV4>,
    /// The largest IP MTU that a driver can set. The port starts with 1500.
    pub max_mtu: u16,
    /// Whether a cable leads to a switch.
    pub has_link: bool,
    /// Whether it has a MAC. A virtual function has none until it is given one.
    pub has_mac: bool,
    /// Whether firmware offers RoCE.
    pub has_roce: bool,
    /// Whether the function manages the card's own switch, which must then be told of its MAC.
    pub manages_switch: bool,
}

impl Default for Ethernet {
    fn default() -> Self {
        let (has_link, has_mac, has_roce) = (true, true, true);
        Self { socket: None, max_mtu: 9978, has_link, has_mac, has_roce, manages_switch: false }
    }
}

/// How a NIC joins a real network, on which it speaks RoCEv2 from a UDP socket.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Net {
    /// The name of an interface, or an IPv4 address of this host. A simulation takes any address.
    pub interface: String,
    /// Whether it reaches the NICs that have its own address through shared memory.
    pub shares_memory: bool,
    /// How long another emulated NIC may be silent, as it is while its process is stopped.
    pub max_silence: Duration,
}

impl Net {
    /// The default settings on `interface`.
    pub fn on(interface: impl Into<String>) -> Self {
        Self {
            interface: interface.into(),
            shares_memory: true,
            max_silence: Duration::from_secs(600),
        }
    }
}

/// The make-up of one emulated NIC. Start from the default and change fields.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Config {
    /// Entries in a tag list, at least; the capability can only say one less
    /// than a power of two. With 0 the NIC matches no tags.
    pub tags: u16,
    /// How the tag list behaves while the host is behind.
    pub race: Race,
    /// Advertise a tag list, but have no resources to create one.
    pub refuses_lists: bool,
    /// The port, if it is Ethernet and not InfiniBand.
    pub ethernet: Option<Ethernet>,
    /// The network that it joins. Its port is then Ethernet, with that interface's address and MTU.
    pub net: Option<Net>,
    /// A pcap file for its packets. `%p` in the name stands for the process's number.
    pub capture: Option<PathBuf>,
    /// Whether a subnet manager has made the port active.
    pub managed: bool,
    /// The start of the port's P_Key table, as its subnet manager has filled it.
    pub pkeys: Vec<u16>,
    /// Whether the port answers virtual-port commands, or only its management agent does.
    pub virtual_ports: bool,
    /// Behave as a virtual function: on InfiniBand demand routing headers, and keep the port's
    /// state and MTU and the host's byte order.
    pub virtual_function: bool,
    /// Firmware's number for the function, which each command about pages must repeat.
    pub function_id: u16,
    /// How long firmware says that a command may take. Old firmware states no timeouts.
    pub command_timeout: Option<Duration>,
    /// Whether firmware lists the events that it has. Old firmware does not, and lacks XRQ errors.
    pub lists_events: bool,
    /// In this process, the most bytes that may be mapped, as under a memlock limit.
    pub pin_limit: usize,
    /// In this process, the most mappings, as under VFIO.
    pub max_mappings: usize,
    /// In this process, whether a mapping for [`tagwire_hal::Access::Read`] keeps the bytes that
    /// it began with, as it can before Linux 6.2.
    pub stale_pins: bool,
    /// In this process, whether to report that a forked child lacks mapped pages, as before Linux 5.9.
    pub hides_pages: bool,
    /// What is to go wrong.
    pub faults: FaultPlan,
    /// In this process, see [`tagwire_hal::Device::counter_origin`].
    #[doc(hidden)]
    pub origin: u32,
}

impl Config {
    /// The longest tag list.
    pub const MAX_TAGS: u16 = 4095;

    /// An entry of the port's P_Key table.
    pub(crate) fn pkey(&self, index: usize) -> Pkey {
        let table = if self.ethernet.is_some() { &[0xffff][..] } else { &self.pkeys };
        Pkey::new(table.get(index).copied().unwrap_or(0))
    }

    /// The base-2 logarithm of the slots in a list, which has one to spare.
    pub(crate) fn log_list_slots(&self) -> u32 {
        self.tags.min(Self::MAX_TAGS).checked_ilog2().map_or(0, |log| log + 1)
    }
}

impl Default for Config {
    fn default() -> Self {
        Self {
            tags: 127,
            race: Race::ParkNewEntries,
            refuses_lists: false,
            ethernet: None,
            net: None,
            capture: None,
            managed: true,
            pkeys: vec![0xffff],
            virtual_ports: true,
            virtual_function: false,
            function_id: 0,
            command_timeout: Some(Duration::from_secs(60)),
            lists_events: true,
            pin_limit: usize::MAX,
            max_mappings: 65_535,
            stale_pins: false,
            hides_pages: false,
            faults: FaultPlan::default(),
            origin: 0,
        }
    }
}
