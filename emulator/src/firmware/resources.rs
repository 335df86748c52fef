//! What a command about an object is handed.

use tagwire_ring::Field;

use super::handles::Handles;
use super::netdev::Netdev;
use super::pages::{self, Pages};
use super::placement::Umems;
use super::reply::{Failure, Reply, done, known};
use crate::config::Config;
use crate::host::Host;
use crate::port::Port;
use crate::transport::Transport;

/// The parts that hold a NIC's objects, borrowed for one command.
pub(super) struct Resources<'a> {
    pub(super) config: &'a Config,
    pub(super) host: &'a mut Host,
    pub(super) transport: &'a mut Transport,
    pub(super) port: &'a mut Port,
    pub(super) handles: &'a mut Handles,
    pub(super) netdev: &'a mut Netdev,
    pub(super) umems: &'a mut Umems,
    pub(super) pages: &'a mut Pages,
    pub(super) log_max_qps: u32,
}

impl Resources<'_> {
    pub(super) fn known_cq(&self, field: Field, context: &[u8]) -> Result<u32, Failure> {
        let cqn = field.get32(context);
        known(self.host.cqs().get(cqn), "its completion queue does not exist").map(|_| cqn)
    }

    /// Succeeds if firmware has the pages for one more object.
    pub(super) fn make_room(&mut self) -> Result<(), Failure> {
        let needed = pages::needed(pages::objects_in_pages(self.host, self.transport) + 1);
        self.pages.require(self.host, self.config.function_id, needed)
    }

    /// Ends a command that destroyed an object.
    pub(super) fn offer_spare_pages(&mut self) -> Reply {
        let needed = pages::needed(pages::objects_in_pages(self.host, self.transport));
        self.pages.offer_spare(self.host, self.config.function_id, needed);
        done()
    }
}
