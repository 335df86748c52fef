//! The receives in flight, and how one is put into the NIC's tag list.

use std::sync::Arc;

use tagwire_driver::TagList;
use tagwire_hal::{DmaBuffer, Span};
use tagwire_matching::{ListOp, Offloader, Pattern};
use tagwire_ring::wqe::{DataSegment, ListAction};

use super::pins::Pins;
use super::protocol::{EAGER_MAX, wire_tag};
use super::receiving::Receive;
use super::table::Table;
use crate::backend::{Backend, Nic};
use crate::buffer::Purpose;
use crate::{Offload, Stats};

pub(super) struct Receives {
    pub(super) list: Option<TagList<Backend>>,
    pub(super) table: Table<Receive>,
    /// An eager message that overflowed its buffer would break the connection,
    /// so a shorter receive stands in the list with its slot's part of this.
    bounce: Option<DmaBuffer<Backend>>,
    pub(super) pins: Pins,
    nic: Arc<Nic>,
    policy: Offload,
    /// No shorter receive goes to the NIC.
    shortest: usize,
    too_short: u64,
    /// The serial number of the newest receive.
    pub(super) posted: u64,
    pub(super) unmappable: u64,
}

impl Receives {
    pub(super) fn new(
        nic: &Arc<Nic>,
        list: Option<TagList<Backend>>,
        tags: u16,
        policy: Offload,
    ) -> Result<Self, tagwire_hal::Error> {
        let bounces = list.is_some() && policy == Offload::Always;
        let bounce = bounces
            .then(|| DmaBuffer::new(nic.device(), (usize::from(tags) + 1) * EAGER_MAX))
            .transpose()?;
        let (pins, nic) = (Pins::new(nic), Arc::clone(nic));
        // A request of another domain is then not taken for one of ours.
        let posted = fastrand::u64(..1 << 62);
        let shortest = match policy {
            _ if list.is_none() => usize::MAX,
            Offload::Auto => EAGER_MAX,
            _ => 0,
        };
        let (table, too_short, unmappable) = (Table::new(), 0, 0);
        Ok(Self { list, table, bounce, pins, nic, policy, shortest, too_short, posted, unmappable })
    }

    /// Whether a receive of `len` bytes stays in software for that alone.
    #[inline(always)]
    pub(super) fn is_too_short(&self, len: usize) -> bool {
        len < self.shortest
    }

    /// How many were declined as small, and how many for want of a list, given those of the lane.
    pub(super) fn declined_at_once(&self, in_lane: u64) -> (u64, u64) {
        let all = self.too_short + in_lane;
        if self.list.is_some() { (all, 0) } else { (0, all) }
    }

    /// Whether a receive should go to the NIC. If not, the reason is counted.
    pub(super) fn wants_offload(&mut self, id: u32, stats: &mut Stats) -> bool {
        let receive = &self.table[id as usize];
        let (len, choosy) = (receive.loan.buffer.size(), self.policy == Offload::Auto);
        let declined = if self.is_too_short(len) {
            &mut self.too_short
        } else if (len >= EAGER_MAX && receive.loan.buffer.is_vectored())
            || (choosy
                && receive.loan.registration(&self.nic).is_none()
                && !self.pins.pays(Purpose::Landing, len))
        {
            &mut stats.declined_unregistered
        } else if receive.peer.is_some() && receive.number == 0 {
            &mut stats.declined_source
        } else {
            return true;
        };
        *declined += 1;
        false
    }

    /// Finishes placing `len` bytes that the NIC delivered for `id` in `slot`.
    /// Says whether the entry could have taken that many.
    pub(super) fn accept_landed(&mut self, id: u32, slot: u16, len: usize) -> bool {
        let buffer = &mut self.table[id as usize].loan.buffer;
        if len > buffer.size().max(EAGER_MAX) {
            return false;
        }
        if let Some(bounce) = self.bounce.as_ref().filter(|_| buffer.size() < EAGER_MAX) {
            buffer.fill(0, part_for(bounce, slot).0.part(0, len));
        }
        true
    }

    /// Starts the list operations that have been posted.
    #[inline(always)]
    pub(super) fn ring(&mut self) {
        if let Some(list) = &mut self.list {
            list.ring();
        }
    }
}

fn part_for(bounce: &DmaBuffer<Backend>, slot: u16) -> (Span<'_>, u64) {
    let offset = usize::from(slot) * EAGER_MAX;
    (bounce.span().part(offset, EAGER_MAX), bounce.iova() + offset as u64)
}

/// An entry of the NIC's list.
pub(super) struct Entry {
    tag: u64,
    mask: u64,
    buffer: DataSegment,
}

impl Offloader for Receives {
    type Entry = Entry;

    fn prepare(&mut self, id: u32, pattern: &Pattern, slot: u16) -> Option<Entry> {
        let receive = &mut self.table[id as usize];
        let len = receive.loan.buffer.size();
        let buffer = if len < EAGER_MAX {
            self.nic.segment(part_for(self.bounce.as_ref()?, slot).1, EAGER_MAX)
        } else {
            let place = self.pins.reach(&mut receive.loan, Purpose::Landing, len);
            self.unmappable += u64::from(place.is_none());
            self.nic.segment(place?.iova, len.min(self.nic.capabilities().max_message as usize))
        };
        let source_mask = if pattern.source().is_some() { u8::MAX } else { 0 };
        Some(Entry {
            tag: wire_tag(pattern.tag(), receive.number),
            mask: wire_tag(pattern.mask(), source_mask),
            buffer,
        })
    }

    fn submit(&mut self, op: ListOp<Entry>, handled: u16) {
        let (action, buffer) = match op {
            ListOp::Append { next, entry: Entry { tag, mask, buffer } } => {
                (ListAction::Append { next, tag, mask }, Some(buffer))
            }
            ListOp::Remove(slot) => (ListAction::Remove(slot), None),
            ListOp::Sync => (ListAction::Sync, None),
        };
        if let Some(list) = &mut self.list {
            list.post(action, handled, buffer);
        }
    }
}
