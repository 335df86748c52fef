//! When each association is next to be looked at.

use std::collections::BTreeSet;
use std::time::Duration;

use crate::engine::handles::AssociationId;
use crate::engine::table::SideTable;

#[derive(Default)]
pub(super) struct Timers {
    order: BTreeSet<(Duration, AssociationId)>,
    due: SideTable<AssociationId, Option<Duration>>,
}

impl Timers {
    pub(super) fn add(&mut self, id: AssociationId) {
        self.due.reset(id);
    }

    pub(super) fn set(&mut self, id: AssociationId, due: Option<Duration>) {
        let before = std::mem::replace(&mut self.due[id], due);
        if before != due {
            before.inspect(|&before| _ = self.order.remove(&(before, id)));
            self.order.extend(due.map(|due| (due, id)));
        }
    }

    pub(super) fn first_due(&self, now: Duration) -> Option<AssociationId> {
        self.order.first().filter(|(due, _)| *due <= now).map(|&(_, id)| id)
    }
}
