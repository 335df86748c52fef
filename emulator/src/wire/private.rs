//! A subnet that exists only inside one simulation.

use std::collections::BTreeMap;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tagwire_hal::{Pages, Window};

use super::link::{Channel, LINK_BYTES};
use super::{News, Subnet};

#[derive(Debug, Default)]
pub(crate) struct Switch {
    joined: u16,
    /// Unread news for each NIC that is present.
    mailboxes: BTreeMap<u16, Vec<News>>,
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

    fn switch(&self) -> MutexGuard<'_, Switch> {
        self.switch.lock().unwrap_or_else(PoisonError::into_inner)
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

    fn connect(&mut self, lid: u16) -> io::Result<Channel> {
        let mut switch = self.switch();
        let pages = Window::new(Pages::zeroed(LINK_BYTES)?);
        let channel = Channel { id: switch.links.len(), pages, socket: None };
        let mailbox = switch.mailboxes.get_mut(&lid).ok_or(io::ErrorKind::ConnectionRefused)?;
        mailbox.push(News::Opened(channel.clone(), self.lid));
        switch.links.push([self.lid, lid]);
        Ok(channel)
    }

    fn news(&mut self) -> Vec<News> {
        self.switch().mailboxes.get_mut(&self.lid).map(std::mem::take).unwrap_or_default()
    }

    fn close(&mut self, id: usize) {
        let mut switch = self.switch();
        let Some(ends) = switch.links.get_mut(id).filter(|ends| ends.contains(&self.lid)) else {
            return;
        };
        for other in std::mem::take(ends).into_iter().filter(|&end| end != self.lid) {
            switch.mailboxes.entry(other).and_modify(|news| news.push(News::Closed(id)));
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
