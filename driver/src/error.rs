//! How the driver fails.

use std::time::Duration;

use tagwire_ring::Malformed;
use tagwire_ring::command::Refusal;

/// A failure of the NIC, or of the host to provide for it.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message is the variant's documentation")]
pub enum Error {
    #[error(transparent)]
    Host(#[from] tagwire_hal::Error),

    #[error("the NIC's firmware refused {command}: {refusal}")]
    Refused { command: &'static str, refusal: Refusal },

    #[error("the NIC has been stopped because {0}; open the device again, and check `dmesg`")]
    Stopped(String),

    #[error("the NIC did not finish {what} within {} s", limit.as_secs())]
    Timeout { what: &'static str, limit: Duration },

    #[error("the NIC wrote something impossible: {0}")]
    Malformed(#[from] Malformed),

    #[error("this NIC lacks {0}; tagwire needs a ConnectX-5 or later with current firmware")]
    Unsupported(&'static str),

    #[error("{what} would need {wanted}, and the NIC allows {limit}; ask for less")]
    TooLarge { what: &'static str, wanted: u64, limit: u64 },

    #[error(
        "RoCE is switched off on this Ethernet port; run `mstconfig -d ADDRESS set ROCE_CONTROL=2` \
         and reboot, or for a virtual function, run `devlink port function set PORT roce enable` \
         where its physical function is"
    )]
    RoceOff,

    #[error(
        "the Ethernet port has no MAC address; give the virtual function one with `ip link set \
         INTERFACE vf N mac 02:...`, where INTERFACE is that of its physical function"
    )]
    NoMac,

    #[error(
        "the Ethernet port has no link after {} s; check the cable and the switch's port, and for \
         a virtual function, run `ip link set INTERFACE up` for its physical function",
        waited.as_secs()
    )]
    LinkDown { waited: Duration },

    #[error(
        "the port is InfiniBand, and an IP address, a gateway, a VLAN, a DSCP, a priority and an \
         MTU are settings for Ethernet; leave them unset, or choose an Ethernet port"
    )]
    NotEthernet,

    #[error(
        "the port is {state} after {} s; check the cable, and that a subnet manager runs on \
         another host or on a switch",
        waited.as_secs()
    )]
    PortInactive { state: &'static str, waited: Duration },

    #[error("the queue pair was never created, or has been destroyed")]
    NoQueuePair,

    #[error("the port is in no partition; add it to one in the subnet manager's configuration")]
    NoPartition,

    #[error(
        "the port is not in partition {wanted:#06x}, and its P_Keys are: {has}; choose one of \
         those with TAGWIRE_PKEY, or add the port in the subnet manager's configuration"
    )]
    NotInPartition { wanted: u16, has: String },
}

impl Error {
    /// The device put a value in `field` that nothing it was asked could lead to.
    pub(crate) fn impossible(field: &'static str, value: impl Into<u64>) -> Self {
        Self::Malformed(Malformed::Value(field, value.into()))
    }

    /// Fails if `wanted` is above `limit`.
    pub(crate) fn unless_within(what: &'static str, wanted: u64, limit: u64) -> Result<(), Self> {
        if wanted > limit { Err(Self::TooLarge { what, wanted, limit }) } else { Ok(()) }
    }
}
