//! The host's picture of the slots in a NIC's tag list.

use std::collections::VecDeque;

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Slot {
    /// The receive that a match would be for.
    pub(crate) receive: Option<u32>,
    /// Whether the NIC has reported a match.
    pub(crate) matched: bool,
    /// Whether the NIC has yet to answer a removal.
    pub(crate) removing: bool,
}

#[derive(Debug)]
pub(crate) struct Slots {
    slots: Vec<Slot>,
    /// An append names the slot after its own, so one always stays here.
    free: VecDeque<u16>,
}

impl Slots {
    pub(crate) fn new(tags: u16) -> Self {
        Self { slots: vec![Slot::default(); usize::from(tags) + 1], free: (0..=tags).collect() }
    }

    #[inline]
    pub(crate) fn has_room(&self) -> bool {
        self.free.len() > 1
    }

    /// The slot that the NIC will fill next.
    pub(crate) fn upcoming(&self) -> u16 {
        self.free[0]
    }

    /// Gives the upcoming slot to `receive`. There must be room.
    pub(crate) fn fill(&mut self, receive: u32) {
        let slot = self.upcoming();
        self.free.pop_front();
        self.slots[usize::from(slot)] = Slot { receive: Some(receive), ..Slot::default() };
    }

    pub(crate) fn get(&self, slot: u16) -> Option<&Slot> {
        self.slots.get(usize::from(slot))
    }

    pub(crate) fn get_mut(&mut self, slot: u16) -> Option<&mut Slot> {
        self.slots.get_mut(usize::from(slot))
    }

    /// Frees a slot that was in use, if no further completion can name it.
    pub(crate) fn free_if_settled(&mut self, slot: u16) {
        if matches!(self.slots[usize::from(slot)], Slot { receive: None, removing: false, .. }) {
            self.free.push_back(slot);
        }
    }
}
