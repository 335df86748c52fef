//! Finding operations by their token, context or peer, when they are to end early.

use hashbrown::HashMap;

use crate::engine::handles::{AssociationId, ContextId, Handle};
use crate::engine::table::Table;

/// A table this short is simply searched.
const SHORT: usize = 32;
const END: u32 = u32::MAX;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Key {
    Token(ContextId, u64),
    Context(ContextId),
    Association(AssociationId),
}

pub(crate) trait Keyed: Default {
    /// What it can be found by now. If it gains a key, [`KeyIndex::note`] is told again.
    fn keys(&self) -> [Option<Key>; 3];
}

/// For each key, the operations that have had it, newest first.
#[derive(Default)]
struct Chains {
    newest: HashMap<Key, u32>,
    /// An operation's handle, and the next link.
    links: Vec<(u32, u32)>,
}

impl Chains {
    fn add(&mut self, id: u32, record: &impl Keyed) {
        for key in record.keys().into_iter().flatten() {
            let next = self.newest.insert(key, self.links.len() as u32).unwrap_or(END);
            self.links.push((id, next));
        }
    }

    /// Up to `most` handles that still have `key`. It unlinks those that it passes over.
    fn collect(&mut self, key: Key, most: usize, has_key: impl Fn(u32) -> bool) -> Vec<u32> {
        let Some(newest) = self.newest.get_mut(&key) else { return Vec::new() };
        let (mut found, mut at, mut kept) = (Vec::new(), *newest, None::<u32>);
        while at != END && found.len() < most {
            let (id, next) = self.links[at as usize];
            match kept {
                _ if has_key(id) => (kept, ()) = (Some(at), found.push(id)),
                Some(kept) => self.links[kept as usize].1 = next,
                None => *newest = next,
            }
            at = next;
        }
        found
    }
}

/// It exists only for a while after a long table was searched, so that traffic which ends nothing
/// early does not pay for it.
#[derive(Default)]
pub(crate) struct KeyIndex(Option<Box<Chains>>);

impl KeyIndex {
    /// To be called for each new operation in `table`.
    #[inline]
    pub(crate) fn note<H: Handle + From<u32>>(&mut self, table: &Table<H, impl Keyed>, id: H) {
        if self.0.is_some() {
            self.add(table, id);
        }
    }

    #[cold]
    #[inline(never)]
    fn add<H: Handle + From<u32>>(&mut self, table: &Table<H, impl Keyed>, id: H) {
        self.0.take_if(|chains| chains.links.len() > 6 * table.capacity());
        self.0.iter_mut().for_each(|chains| chains.add(id.index() as u32, &table[id]));
    }

    /// One of the operations with `key`.
    pub(crate) fn find<H: Handle + From<u32>>(
        &mut self,
        table: &Table<H, impl Keyed>,
        key: Key,
    ) -> Option<H> {
        self.search(table, key, 1).pop()
    }

    /// All of them.
    pub(crate) fn select<H: Handle + From<u32>>(
        &mut self,
        table: &Table<H, impl Keyed>,
        key: Key,
    ) -> Vec<H> {
        self.search(table, key, usize::MAX)
    }

    fn search<H: Handle + From<u32>>(
        &mut self,
        table: &Table<H, impl Keyed>,
        key: Key,
        most: usize,
    ) -> Vec<H> {
        let has_key =
            |id: u32| table.get(id.into()).is_some_and(|it| it.keys().contains(&Some(key)));
        if table.capacity() <= SHORT {
            let all = 0..table.capacity() as u32;
            return all.filter(|&id| has_key(id)).take(most).map(H::from).collect();
        }
        let chains = self.0.get_or_insert_with(|| {
            let mut chains = Box::<Chains>::default();
            table.iter().for_each(|(id, record)| chains.add(id.index() as u32, record));
            chains
        });
        // A handle that was used again is in the chain twice.
        let mut found = chains.collect(key, most, has_key);
        found.sort_unstable();
        found.dedup();
        found.into_iter().map(H::from).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engine::handles::SendId;

    impl Keyed for u64 {
        fn keys(&self) -> [Option<Key>; 3] {
            [Some(Key::Token(0.into(), *self)), None, None]
        }
    }

    #[test]
    fn it_finds_what_a_scan_finds() {
        for seed in 0..20 {
            let (mut rng, mut index) = (fastrand::Rng::with_seed(seed), KeyIndex::default());
            let mut table = Table::<SendId, u64>::default();
            for _ in 0..5000 {
                let token = rng.u64(..8);
                let (key, all) = (Key::Token(0.into(), token), table.select(|&it| it == token));
                match rng.u8(..20) {
                    0 => assert_eq!(index.select(&table, key), all, "seed {seed}"),
                    1..9 => match index.find(&table, key) {
                        Some(id) => assert_eq!(*table.vacate(id), token, "seed {seed}"),
                        None => assert!(all.is_empty(), "seed {seed}"),
                    },
                    _ => {
                        let (id, record) = table.occupy();
                        *record = token;
                        index.note(&table, id);
                    }
                }
            }
        }
    }
}
