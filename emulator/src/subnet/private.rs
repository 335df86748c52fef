//! A subnet that exists only inside one simulation.

use std::collections::BTreeMap;
use std::io;
use std::sync::{Arc, Mutex, Weak};

use tagwire_hal::{Locked, Pages};

use super::{Subnet, SubnetEvent, UNICAST_LIDS};
use crate::shared_memory::{BELL_BYTES, BellPage, Channel, LINK_BYTES, Neighbours, NicId};

#[derive(Debug)]
struct Member {
    id: NicId,
    bell: BellPage,
    unread: Vec<SubnetEvent>,
}

#[derive(Debug, Default)]
pub(crate) struct Switch {
    joined: u64,
    /// The NICs that are present, by LID.
    members: BTreeMap<u16, Member>,
}

impl Switch {
    /// LIDs are given in turn, and a NIC's id is the number of its turn.
    fn lid_of(NicId(turn): NicId) -> u16 {
        (turn.wrapping_sub(1) % u64::from(UNICAST_LIDS)) as u16 + 1
    }

    fn admit(&mut self, bell: BellPage) -> io::Result<NicId> {
        let mut turns = (1..=UNICAST_LIDS).map(|step| NicId(self.joined + u64::from(step)));
        let id = turns.find(|&id| !self.members.contains_key(&Self::lid_of(id)));
        let id = id.ok_or(io::ErrorKind::AddrInUse)?;
        self.joined = id.0;
        self.members.insert(Self::lid_of(id), Member { id, bell, unread: Vec::new() });
        Ok(id)
    }

    fn member(&mut self, id: NicId) -> Option<&mut Member> {
        self.members.get_mut(&Self::lid_of(id)).filter(|member| member.id == id)
    }

    fn tell(&mut self, lid: u16, event: SubnetEvent) {
        if let Some(member) = self.members.get_mut(&lid) {
            member.unread.push(event);
        }
    }
}

/// It is weak, because the switch holds channels that nobody has taken yet.
impl Neighbours for Weak<Mutex<Switch>> {
    /// A stepped NIC never sleeps.
    fn wake(&self, _: NicId) {}

    fn tell_of_closing(&self, nic: NicId, lid: u16) {
        if let Some(switch) = self.upgrade() {
            Locked::new(&switch).tell(Switch::lid_of(nic), SubnetEvent::Closed(lid));
        }
    }

    fn is_alive(&self, nic: NicId) -> bool {
        self.upgrade().is_some_and(|switch| Locked::new(&switch).member(nic).is_some())
    }
}

pub(crate) struct PrivateSubnet {
    id: NicId,
    bell: BellPage,
    switch: Arc<Mutex<Switch>>,
}

impl PrivateSubnet {
    pub(crate) fn join(switch: &Arc<Mutex<Switch>>) -> io::Result<Self> {
        Self::join_with(switch, BellPage::new(Pages::zeroed(BELL_BYTES)?))
    }

    fn join_with(switch: &Arc<Mutex<Switch>>, bell: BellPage) -> io::Result<Self> {
        let id = Locked::new(switch).admit(bell.clone())?;
        Ok(Self { id, bell, switch: Arc::clone(switch) })
    }

    fn switch(&self) -> Locked<'_, Switch> {
        Locked::new(&self.switch)
    }
}

impl Subnet for PrivateSubnet {
    fn lid(&self) -> u16 {
        Switch::lid_of(self.id)
    }

    fn renumber(&mut self) -> io::Result<()> {
        *self = Self::join_with(&self.switch, self.bell())?;
        Ok(())
    }

    fn identity(&self) -> u32 {
        0
    }

    fn sends_mtu_packets(&self) -> bool {
        true
    }

    fn bell(&self) -> BellPage {
        self.bell.clone()
    }

    fn connect(&mut self, lid: u16) -> io::Result<Channel> {
        let mut switch = self.switch();
        let other = switch.members.get_mut(&lid).ok_or(io::ErrorKind::ConnectionRefused)?;
        let neighbours = Arc::new(Arc::downgrade(&self.switch));
        let channel = Channel::new(Pages::zeroed(LINK_BYTES)?, Some(neighbours));
        let theirs = channel.clone().accepted(other.id, self.id);
        other.unread.push(SubnetEvent::Opened(self.lid(), theirs));
        let answer = SubnetEvent::Answered(lid, Some(other.bell.clone()));
        switch.tell(self.lid(), answer);
        Ok(channel)
    }

    fn withdraw(&mut self, lid: u16) {
        use SubnetEvent::{Answered, Refused};
        if let Some(own) = self.switch().member(self.id) {
            own.unread.retain(|it| !matches!(it, Answered(by, _) | Refused(by) if *by == lid));
        }
    }

    fn events(&mut self) -> Vec<SubnetEvent> {
        self.switch().member(self.id).map(|own| std::mem::take(&mut own.unread)).unwrap_or_default()
    }
}

impl Drop for PrivateSubnet {
    fn drop(&mut self) {
        let mut switch = self.switch();
        for event in switch.members.remove(&self.lid()).into_iter().flat_map(|own| own.unread) {
            if let SubnetEvent::Opened(lid, _) = event {
                switch.tell(lid, SubnetEvent::Refused(self.lid()));
            }
        }
    }
}
