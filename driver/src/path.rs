//! What all queue pairs of one endpoint have in common on the network.

use std::time::Duration;

use tagwire_hal::Device;
use tagwire_ring::Pkey;
use tagwire_ring::ifc::ads;
use tagwire_ring::wqe::AddressVector;

use crate::roce::Route;
use crate::{Destination, Error, Nic, Port, RoceSettings};

/// The most that a queue pair's context can ask for.
pub(crate) const RETRIES: u8 = 7;
/// The unit of a queue pair's timeout.
const TICK: Duration = Duration::from_nanos(4096);

/// A port's address at one time, a partition or a route, and how long a silent peer is tried.
#[derive(Clone, Copy, Debug)]
pub struct Path {
    port: Port,
    pkey: Pkey,
    log_ack_timeout: u8,
    /// Only a path from an Ethernet port has one.
    route: Option<Route>,
}

impl Path {
    /// Long enough for a subnet manager to route round a failed link. UCX allows as much.
    pub const PEER_TIMEOUT: Duration = Duration::from_secs(8);

    /// A path from `port` in `partition`, or else in the first of which it is a full member.
    ///
    /// `peer_timeout` is rounded up to what a queue pair can have, which is less than twice that.
    pub fn new(port: Port, partition: Option<u16>, peer_timeout: Duration) -> Result<Self, Error> {
        let Some(pkey) = port.pkeys.choose(partition) else {
            let has = port.pkeys.to_string();
            return Err(match partition {
                Some(wanted) => Error::NotInPartition { wanted, has },
                None => Error::NoPartition,
            });
        };
        if !pkey.is_full() {
            tagwire_hal::warn!(
                "the port's P_Key {pkey} makes it a limited member, which reaches only full \
                 members; to reach others, make it a full one in the subnet manager"
            );
        }
        Ok(Self { pkey, log_ack_timeout: log_ack_timeout(peer_timeout), ..Self::usual(port) })
    }

    /// The same path with `settings`, which may give it another address and MTU. It waits for
    /// firmware. An InfiniBand port takes only the default settings.
    pub fn with_roce(self, nic: &Nic<impl Device>, settings: RoceSettings) -> Result<Self, Error> {
        if settings == RoceSettings::default() && self.route.is_none() {
            return Ok(self);
        }
        let (route, port) = nic.apply_roce(settings, self.port)?;
        Ok(Self { port, route: Some(route), ..self })
    }

    /// The path with the default settings. On a port that is in no partition, it reaches nobody.
    pub(crate) fn usual(port: Port) -> Self {
        let pkey = port.pkeys.choose(None).unwrap_or_default();
        let route = port.address.ethernet().map(|_| Route::default());
        Self { port, pkey, log_ack_timeout: log_ack_timeout(Self::PEER_TIMEOUT), route }
    }

    /// The port, as it was when the path was made.
    pub fn port(&self) -> &Port {
        &self.port
    }

    pub(crate) fn pkey(&self) -> Pkey {
        self.pkey
    }

    /// How its packets are addressed.
    pub(crate) fn addressing(&self) -> Addressing {
        self.route.map_or(Addressing::InfiniBand { routed: self.port.routed }, Addressing::Roce)
    }

    pub(crate) fn log_ack_timeout(&self) -> u8 {
        self.log_ack_timeout
    }
}

/// The part of a path that turns a peer's address into the NIC's terms. In both methods, `qpns`
/// are the numbers of the own queue pair and of the peer's.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Addressing {
    InfiniBand { routed: bool },
    Roce(Route),
}

impl Addressing {
    /// Fills in the address `path` of a reliable queue pair.
    pub(crate) fn write_path(&self, path: &mut [u8], to: Destination, qpns: [u32; 2]) {
        match *self {
            Self::Roce(route) => route.write_path(path, to, qpns),
            Self::InfiniBand { routed } => {
                ads::RLID.set(path, to.lid);
                if routed {
                    ads::GRH.set(path, true);
                    ads::HOP_LIMIT.set(path, 1u8);
                    ads::RGID_RIP.of_mut(path).copy_from_slice(&to.gid);
                }
            }
        }
    }

    /// The address vector of a datagram.
    pub(crate) fn vector(&self, to: Destination, qpns: [u32; 2], qkey: u32) -> AddressVector {
        match *self {
            Self::Roce(route) => route.vector(to, qpns, qkey),
            Self::InfiniBand { routed } => {
                AddressVector::new(to.lid, routed.then_some(to.gid), qpns[1], qkey)
            }
        }
    }
}

/// The value 0 would mean that a lost packet is never sent again.
fn log_ack_timeout(peer_timeout: Duration) -> u8 {
    let one_try = peer_timeout / (u32::from(RETRIES) + 1);
    (1..31).find(|&log| TICK * (1 << log) >= one_try).unwrap_or(31)
}
