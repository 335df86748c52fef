//! A subnet that exists only inside one simulation.

use std::collections::BTreeMap;
use std::io;
use std::sync::{Arc, Mutex};

use tagwire_hal::{Locked, Pages};

use super::{Subnet, SubnetEvent};
use crate::shared_memory::{Channel, LINK_BYTES};

#[derive(Debug, Default)]
pub(crate) struct Switch {
    joined: u16,
    /// Unread events for each NIC that is present.
    mailboxes: BTreeMap<u16, Vec<SubnetEvent>>,
    /// The two ends of each link, by its id.
    links: Vec<[u16; 2]>,
}

pub(crate) struct PrivateSubnet {
    lid: u16,
    switch: Arc<Mutex<Switch>>,
}

impl PrivateSubnet {
    pub(crate) fn join(switch: &Arc<Mutex<Switch>>) -> Self {
        let mut subnet = Self { lid: 0, switch: Arc::clone(switch) };
        let mut switch = subnet.switch();
        switch.joined += 1;
        let lid = switch.joined;
        switch.mailboxes.insert(lid, Vec::new());
        drop(switch);
        subnet.lid = lid;
        subnet
    }

    fn switch(&self) -> Locked<'_, Switch> {
        Locked::new(&self.switch)
    }
}

impl Subnet for PrivateSubnet {
    fn lid(&self) -> u16 {
        self.lid
    }

    fn renumber(&mut self) -> io::Result<()> {
        *self = Self::join(&self.switch);
        Ok(())
    }

    fn identity(&self) -> u32 {
        0
    }

    fn sends_mtu_packets(&self) -> bool {
        true
    }

    fn connect(&mut self, lid: u16) -> io::Result<Channel> {
        let mut switch = self.switch();
        let channel = Channel::new(switch.links.len(), Pages::zeroed(LINK_BYTES)?, None);
        let mailbox = switch.mailboxes.get_mut(&lid).ok_or(io::ErrorKind::ConnectionRefused)?;
        mailbox.push(SubnetEvent::Opened(channel.clone(), self.lid));
        switch.links.push([self.lid, lid]);
        Ok(channel)
    }

    fn events(&mut self) -> Vec<SubnetEvent> {
        self.switch().mailboxes.get_mut(&self.lid).map(std::mem::take).unwrap_or_default()
    }

    fn close(&mut self, id: usize) {
        let mut switch = self.switch();
        let Some(ends) = switch.links.get_mut(id).filter(|ends| ends.contains(&self.lid)) else {
            return;
        };
        for other in std::mem::take(ends).into_iter().filter(|&end| end != self.lid) {
            switch.mailboxes.entry(other).and_modify(|events| events.push(SubnetEvent::Closed(id)));
        }
    }
}

impl Drop for PrivateSubnet {
    fn drop(&mut self) {
        let links = self.switch().links.len();
        (0..links).for_each(|id| self.close(id));
        self.switch().mailboxes.remove(&self.lid);
    }
}
