//! The association that each queue pair belongs to.

use crate::engine::handles::AssociationId;

const PAGE: usize = 1 << 10;

struct Page {
    owners: [Option<AssociationId>; PAGE],
    len: usize,
}

/// Firmware gives out numbers close together, so few pages exist at a time.
#[derive(Default)]
pub(super) struct QpDirectory(Vec<Option<Box<Page>>>);

impl QpDirectory {
    #[inline]
    pub(super) fn get(&self, qpn: u32) -> Option<AssociationId> {
        self.0.get(qpn as usize / PAGE)?.as_ref()?.owners[qpn as usize % PAGE]
    }

    pub(super) fn insert(&mut self, qpn: u32, id: AssociationId) {
        let at = qpn as usize / PAGE;
        self.0.resize_with(self.0.len().max(at + 1), || None);
        let page = self.0[at].get_or_insert_with(|| Box::new(Page { owners: [None; _], len: 0 }));
        page.len += usize::from(page.owners[qpn as usize % PAGE].replace(id).is_none());
    }

    /// Firmware may have given the number to a newer connection, which then keeps it.
    pub(super) fn remove(&mut self, qpn: u32, id: AssociationId) {
        if self.get(qpn) == Some(id) {
            self.0[qpn as usize / PAGE].take_if(|page| {
                page.owners[qpn as usize % PAGE] = None;
                page.len -= 1;
                page.len == 0
            });
        }
    }
}
