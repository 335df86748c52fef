//! The partitions that a port belongs to.

use std::fmt;

use tagwire_ring::Pkey;

/// A port's P_Key table, which its subnet manager fills.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PkeyTable([Pkey; Pkey::TABLE_SIZE]);

impl PkeyTable {
    /// The entry for `partition`, or for any. The first that makes a full member is preferred.
    pub fn choose(&self, partition: Option<u16>) -> Option<Pkey> {
        let wanted = |pkey: &Pkey| partition.is_none_or(|wanted| pkey.partition() == wanted);
        self.in_use().filter(wanted).min_by_key(|pkey| !pkey.is_full())
    }

    /// Where the best entry for the partition of `pkey` is.
    pub(crate) fn index_of(&self, pkey: Pkey) -> Option<u16> {
        let best = self.choose(Some(pkey.partition()))?;
        self.0.iter().position(|&entry| entry == best).map(|index| index as u16)
    }

    fn in_use(&self) -> impl Iterator<Item = Pkey> {
        self.0.into_iter().filter(|pkey| pkey.partition() != 0)
    }
}

impl FromIterator<u16> for PkeyTable {
    fn from_iter<I: IntoIterator<Item = u16>>(entries: I) -> Self {
        let mut entries = entries.into_iter().fuse();
        Self(std::array::from_fn(|_| Pkey::new(entries.next().unwrap_or(0))))
    }
}

/// The entries that are in use, or `none`.
impl fmt::Display for PkeyTable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let entries: Vec<_> = self.in_use().map(|pkey| pkey.to_string()).collect();
        if entries.is_empty() { f.write_str("none") } else { f.write_str(&entries.join(" ")) }
    }
}
