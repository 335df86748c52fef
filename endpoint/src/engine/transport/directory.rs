//! The connection that each queue pair belongs to.

use crate::engine::handles::ConnectionId;

const PAGE: usize = 1 << 10;
const NONE: u16 = u16::MAX;

/// Firmware gives out numbers close together, so few pages exist.
#[derive(Default)]
pub(super) struct QpDirectory(Vec<Option<Box<[u16; PAGE]>>>);

impl QpDirectory {
    #[inline]
    pub(super) fn get(&self, qpn: u32) -> Option<ConnectionId> {
        let found = self.0.get(qpn as usize / PAGE)?.as_ref()?[qpn as usize % PAGE];
        (found != NONE).then(|| u32::from(found).into())
    }

    pub(super) fn insert(&mut self, qpn: u32, id: ConnectionId) {
        *self.entry(qpn) = u32::from(id) as u16;
    }

    /// Firmware may have given the number to a newer connection, which then keeps it.
    pub(super) fn remove(&mut self, qpn: u32, id: ConnectionId) {
        if self.get(qpn) == Some(id) {
            *self.entry(qpn) = NONE;
        }
    }

    fn entry(&mut self, qpn: u32) -> &mut u16 {
        let page = qpn as usize / PAGE;
        self.0.resize_with(self.0.len().max(page + 1), || None);
        &mut self.0[page].get_or_insert_with(|| Box::new([NONE; PAGE]))[qpn as usize % PAGE]
    }
}
