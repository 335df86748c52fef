//! How NICs of one host find each other, and hand over the memory of their links.

mod private;
mod sockets;

use std::io;

pub(crate) use self::private::{PrivateSubnet, Switch};
pub(crate) use self::sockets::SocketSubnet;
use crate::shared_memory::Channel;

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
    /// Opens a link from this NIC to another.
    fn connect(&mut self, lid: u16) -> io::Result<Channel>;
    /// What has happened since the last call.
    fn events(&mut self) -> Vec<SubnetEvent>;
    /// Ends a link, in either direction.
    fn close(&mut self, id: usize);
}

#[derive(Debug)]
pub(crate) enum SubnetEvent {
    /// The NIC with this LID has opened a link to us.
    Opened(Channel, u16),
    /// The other end of the link with this id has gone.
    Closed(usize),
}
