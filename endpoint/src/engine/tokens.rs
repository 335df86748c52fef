//! Finding an operation by its token, for callers who cancel without having kept a handle.

use hashbrown::HashMap;

use crate::engine::handles::{ContextId, Handle};
use crate::engine::table::Table;

/// A table this short is simply searched.
const SHORT: usize = 32;

pub(crate) type Token = (ContextId, u64);

/// The newest operation with each token, which may have ended since. The index exists only for a
/// while after a long table was searched, so callers who never cancel do not pay for it.
#[derive(Default)]
pub(crate) struct TokenIndex<H>(Option<Box<HashMap<Token, H>>>);

impl<H: Handle + From<u32>> TokenIndex<H> {
    /// To be called for each new operation in `table`.
    #[inline]
    pub(crate) fn note<T: Default>(&mut self, table: &Table<H, T>, token: Token, id: H) {
        if self.0.is_some() {
            self.add(table.capacity(), token, id);
        }
    }

    #[cold]
    fn add(&mut self, capacity: usize, token: Token, id: H) {
        self.0.take_if(|index| index.len() > 2 * capacity);
        self.0.iter_mut().for_each(|index| _ = index.insert(token, id));
    }

    /// An operation with `token`, among those that `token_of` gives one for.
    pub(crate) fn find<T: Default>(
        &mut self,
        table: &Table<H, T>,
        token: Token,
        token_of: impl Fn(&T) -> Option<Token>,
    ) -> Option<H> {
        let all = || table.iter().filter_map(|(id, record)| Some((token_of(record)?, id)));
        let search = || all().find(|&(its_token, _)| its_token == token).map(|(_, id)| id);
        if table.capacity() <= SHORT {
            return search();
        }
        let newest = *self.0.get_or_insert_with(|| Box::new(all().collect())).get(&token)?;
        // An older operation may have the same token.
        if table.get(newest).and_then(&token_of) == Some(token) { Some(newest) } else { search() }
    }
}
