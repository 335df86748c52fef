//! Which receives go to the NIC's tag list, and how one is put there.

use std::sync::Arc;

use tagwire_driver::TagList;
use tagwire_hal::{DmaBuffer, Span};
use tagwire_matching::{ListOp, Offloader, Pattern};
use tagwire_ring::wqe::{DataSegment, ListAction};

use super::record::Receive;
use crate::backend::{Backend, Nic};
use crate::buffer::{Buffer, Loan, Purpose};
use crate::engine::handles::ReceiveId;
use crate::engine::memory::Memory;
use crate::engine::peers::Peers;
use crate::engine::protocol::{EAGER_MAX, wire_tag};
use crate::engine::table::Table;
use crate::{Offload, Stats};

pub(super) struct NicList {
    list: Option<TagList<Backend>>,
    /// An eager message that overflowed its buffer would break the connection,
    /// so a shorter receive stands in the list with its slot's part of this.
    bounce: Option<DmaBuffer<Backend>>,
    nic: Arc<Nic>,
    policy: Offload,
    /// No shorter receive goes to the NIC.
    shortest: usize,
    too_short: u64,
    stats: Stats,
}

impl NicList {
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
        let shortest = match policy {
            _ if list.is_none() => usize::MAX,
            Offload::Auto => EAGER_MAX,
            _ => 0,
        };
        let (nic, stats) = (Arc::clone(nic), Stats::default());
        Ok(Self { list, bounce, nic, policy, shortest, too_short: 0, stats })
    }

    pub(super) fn stats(&self) -> Stats {
        match self.list {
            Some(_) => Stats { declined_small: self.too_short, ..self.stats },
            None => Stats { declined_no_list: self.too_short, ..self.stats },
        }
    }

    /// Whether a receive should go to the NIC. If not, the reason is counted.
    #[inline(always)]
    pub(super) fn wants(
        &mut self,
        loan: &Loan,
        memory: &mut Memory,
        knows_source: impl FnOnce() -> bool,
    ) -> bool {
        let (len, is_choosy) = (loan.buffer.size(), self.policy == Offload::Auto);
        let declined = if len < self.shortest {
            &mut self.too_short
        } else if (len >= EAGER_MAX && loan.buffer.is_vectored())
            || loan.buffer.is_unsized()
            || (is_choosy && memory.registration(loan).is_none() && !memory.pays_to_list(len))
        {
            &mut self.stats.declined_unregistered
        } else if !knows_source() {
            &mut self.stats.declined_source
        } else {
            return true;
        };
        *declined += 1;
        false
    }

    /// Finishes placing `len` bytes that the NIC has delivered for `slot`.
    /// Says whether the entry could have taken that many.
    pub(super) fn accept_landed(&self, buffer: &mut Buffer, slot: u16, len: usize) -> bool {
        if len > buffer.size().max(EAGER_MAX) {
            return false;
        }
        if let Some(bounce) = self.bounce.as_ref().filter(|_| buffer.size() < EAGER_MAX) {
            buffer.fill(0, part_for(bounce, slot).0.part(0, len));
        }
        true
    }

    /// Starts the list operations that have been posted.
    #[inline]
    pub(super) fn ring(&mut self) {
        if let Some(list) = &mut self.list {
            list.ring();
        }
    }

    /// Takes note of a completion for `op`, and says whether there is a list for it to be about.
    pub(super) fn done(&mut self, op: u8) -> Result<bool, tagwire_driver::Error> {
        self.list.as_mut().map_or(Ok(false), |list| list.done(op).map(|()| true))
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

/// All that the matcher needs in order to change the NIC's list.
pub(super) struct ListWriter<'a>(
    pub(super) &'a mut NicList,
    pub(super) &'a mut Table<ReceiveId, Receive>,
    pub(super) &'a mut Memory,
    pub(super) &'a Peers,
);

impl Offloader for ListWriter<'_> {
    type Entry = Entry;

    fn prepare(&mut self, id: u32, pattern: &Pattern, slot: u16) -> Option<Entry> {
        let Self(list, receives, memory, peers) = self;
        let Receive { loan, waits_for, .. } = &mut receives[id.into()];
        let len = loan.buffer.size();
        let buffer = if len < EAGER_MAX {
            list.nic.segment(part_for(list.bounce.as_ref()?, slot).1, EAGER_MAX)
        } else {
            let place = memory.reach(loan, Purpose::Listing, len);
            list.stats.declined_mapping += u64::from(place.is_none());
            memory.segment(place?, 0, len.min(memory.max_message()))
        };
        let number = waits_for.map(|source| peers.number_given(source));
        let source_mask = if pattern.source().is_some() { u8::MAX } else { 0 };
        let tag = wire_tag(pattern.tag(), number.unwrap_or(0));
        Some(Entry { tag, mask: wire_tag(pattern.mask(), source_mask), buffer })
    }

    fn submit(&mut self, op: ListOp<Entry>, handled: u16) {
        let (action, buffer) = match op {
            ListOp::Append { next, entry: Entry { tag, mask, buffer } } => {
                (ListAction::Append { next, tag, mask }, Some(buffer))
            }
            ListOp::Remove(slot) => (ListAction::Remove(slot), None),
            ListOp::Sync => (ListAction::Sync, None),
        };
        if let Some(list) = &mut self.0.list {
            list.post(action, handled, buffer);
        }
    }
}
