//! What all queue pairs of one endpoint have in common on the subnet.

use std::time::Duration;

use tagwire_ring::Pkey;

use crate::{Error, Port};

/// The most that a queue pair's context can ask for.
pub(crate) const RETRIES: u8 = 7;
/// The unit of a queue pair's timeout.
const TICK: Duration = Duration::from_nanos(4096);

/// A port's address at one time, a partition, and how long a silent peer is tried.
#[derive(Clone, Copy, Debug)]
pub struct Path {
    port: Port,
    pkey: Pkey,
    log_ack_timeout: u8,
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
        Ok(Self { port, pkey, log_ack_timeout: log_ack_timeout(peer_timeout) })
    }

    /// The path with the default settings. On a port that is in no partition, it reaches nobody.
    pub(crate) fn usual(port: Port) -> Self {
        let pkey = port.pkeys.choose(None).unwrap_or_default();
        Self { port, pkey, log_ack_timeout: log_ack_timeout(Self::PEER_TIMEOUT) }
    }

    /// The port, as it was when the path was made.
    pub fn port(&self) -> &Port {
        &self.port
    }

    pub(crate) fn pkey(&self) -> Pkey {
        self.pkey
    }

    pub(crate) fn log_ack_timeout(&self) -> u8 {
        self.log_ack_timeout
    }
}

/// The value 0 would mean that a lost packet is never sent again.
fn log_ack_timeout(peer_timeout: Duration) -> u8 {
    let one_try = peer_timeout / (u32::from(RETRIES) + 1);
    (1..31).find(|&log| TICK * (1 << log) >= one_try).unwrap_or(31)
}
