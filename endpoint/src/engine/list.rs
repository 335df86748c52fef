//! Queues of handles that a member can leave in constant time, and that take no memory when empty.

use crate::engine::handles::Handle;
use crate::engine::table::SideTable;

const NONE: u32 = u32::MAX;

/// Its members are linked by the [`Links`] that it is used with.
#[derive(Debug)]
pub(crate) struct List {
    first: u32,
    last: u32,
    len: u32,
}

impl Default for List {
    fn default() -> Self {
        Self { first: NONE, last: NONE, len: 0 }
    }
}

impl List {
    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.len as usize
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.len == 0
    }

    #[inline]
    pub(crate) fn first<H: From<u32>>(&self) -> Option<H> {
        (self.first != NONE).then(|| self.first.into())
    }

    pub(crate) fn last<H: From<u32>>(&self) -> Option<H> {
        (!self.is_empty()).then(|| self.last.into())
    }
}

#[derive(Default)]
struct Link {
    previous: u32,
    next: u32,
}

/// The links of any number of lists that share no member.
pub(crate) struct Links<H>(SideTable<H, Link>);

impl<H> Default for Links<H> {
    fn default() -> Self {
        Self(SideTable::default())
    }
}

impl<H: Handle + From<u32> + Into<u32>> Links<H> {
    pub(crate) fn push(&mut self, list: &mut List, id: H) {
        let previous = std::mem::replace(&mut list.last, id.into());
        *self.0.reset(id) = Link { previous, next: NONE };
        *if previous == NONE { &mut list.first } else { &mut self.0[previous.into()].next } =
            id.into();
        list.len += 1;
    }

    /// It must be a member.
    pub(crate) fn remove(&mut self, list: &mut List, id: H) {
        let Link { previous, next } = self.0[id];
        *if previous == NONE { &mut list.first } else { &mut self.0[previous.into()].next } = next;
        *if next == NONE { &mut list.last } else { &mut self.0[next.into()].previous } = previous;
        list.len -= 1;
    }

    pub(crate) fn pop(&mut self, list: &mut List) -> Option<H> {
        list.first().inspect(|&first| self.remove(list, first))
    }

    pub(crate) fn iter(&self, list: &List) -> impl Iterator<Item = H> {
        let next = |&id: &H| Some(self.0[id].next).filter(|&next| next != NONE).map(H::from);
        std::iter::successors(list.first(), next)
    }
}
