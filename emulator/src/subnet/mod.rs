//! How NICs of one host find each other, and hand over the memory of their links.

mod memory;
mod neighbours;
mod private;
mod sockets;

use std::io;

pub(crate) use self::private::{PrivateSubnet, Switch};
pub(crate) use self::sockets::SocketSubnet;
use crate::shared_memory::{BellPage, Channel};

const UNICAST_LIDS: u16 = 0xbfff;

/// One NIC's membership of a subnet. Packets do not pass through here.
pub(crate) trait Subnet: Send {
    fn lid(&self) -> u16;
    /// Takes another LID, and gives up the old one.
    fn renumber(&mut self) -> io::Result<()>;
    /// Equal for NICs that can reach each other.
    fn identity(&self) -> u32;
    /// Whether its packets are as small as the path's MTU, which gives a seed more to interleave.
    fn sends_mtu_packets(&self) -> bool {
        false
    }
    /// This NIC's bell, which it gives to all that open a link to it.
    fn bell(&self) -> BellPage;
    /// Offers a link to another NIC. Packets may be put in it at once.
    fn connect(&mut self, lid: u16) -> io::Result<Channel>;
    /// Stops waiting for the answer to that offer, if it still is.
    fn withdraw(&mut self, lid: u16);
    /// What has happened since the last call.
    fn events(&mut self) -> Vec<SubnetEvent>;
}

/// Something that the NIC with a LID has done.
#[derive(Debug)]
pub(crate) enum SubnetEvent {
    /// It has opened a link to us.
    Opened(u16, Channel),
    /// It has taken our link, and given us its bell unless a descriptor could not be passed.
    Answered(u16, Option<BellPage>),
    /// It has gone without taking our link, or would not have it.
    Refused(u16),
    /// It may have closed a link with us. The link's memory says whether it has.
    Closed(u16),
}
