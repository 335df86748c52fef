//! Translation: the only way from the model to host memory, through memory keys and the IOMMU.

mod accessor;
mod iommu;
mod mkey;
mod ring;

use tagwire_ring::wqe::{DataSegment, KeyChange};

pub(crate) use self::accessor::Accessor;
pub(crate) use self::iommu::{AccessError, Iommu};
pub(crate) use self::mkey::{Layout, Mkey, PageTable, Right};
pub(crate) use self::ring::{Placement, Ring};
use crate::table::{Parent, References, Table};

/// An indirect key that is not free.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OpenWindow {
    pub key: u32,
    pub address: u64,
    pub len: u64,
    /// Where its first byte lies in this process, if that is mapped.
    pub bytes: Option<usize>,
}

/// The NIC's memory keys, and the IOMMU behind them. Any change to either ends every cached
/// translation. Those through indirect keys, which change for each message, are never cached.
#[derive(Debug, Default)]
pub(crate) struct Translation {
    iommu: Iommu,
    keys: Table<Mkey, 0x10>,
    references: References,
}

impl Translation {
    #[inline]
    pub(crate) fn iommu(&self) -> &Iommu {
        &self.iommu
    }

    pub(crate) fn iommu_mut(&mut self) -> &mut Iommu {
        &mut self.iommu
    }

    pub(crate) fn keys(&self) -> &Table<Mkey, 0x10> {
        &self.keys
    }

    pub(crate) fn open_windows(&self) -> impl Iterator<Item = OpenWindow> {
        let open = self.keys.iter().filter(|(_, key)| key.is_indirect() && !key.is_free);
        open.map(|(index, found)| {
            let (key, address) = (index << 8 | u32::from(found.variant), found.start);
            let accessor = Accessor::new(found.domain);
            let first = accessor.find(self, (found, key, Right::RemoteRead), address, 1);
            let bytes = first.ok().map(|span| span.start().addr().get());
            OpenWindow { key, address, len: found.len, bytes }
        })
    }

    /// See [`Table::start_at`].
    pub(crate) fn number_keys_from(&mut self, random: u32) {
        self.keys.start_at(random);
    }

    /// Gives the new key's index.
    pub(crate) fn insert_key(&mut self, key: Mkey) -> u32 {
        self.references.add([Parent::Domain(key.domain)]);
        self.keys.insert(key)
    }

    /// Whether any key names `parent`.
    pub(crate) fn uses(&self, parent: Parent) -> bool {
        self.references.contains(parent)
    }

    pub(crate) fn remove_key(&mut self, index: u32) -> Option<Mkey> {
        self.iommu.invalidate();
        self.keys.remove(index).inspect(|key| self.references.remove([Parent::Domain(key.domain)]))
    }

    /// See [`Mkey::change`].
    pub(crate) fn change_key(
        &mut self,
        change: KeyChange,
        table: impl Iterator<Item = DataSegment>,
    ) -> Result<(), &'static str> {
        let key = self.keys.get_mut(change.key >> 8).ok_or("the key does not exist")?;
        let domain = key.domain;
        key.change(change, table)?;
        if !key.is_indirect() {
            self.iommu.invalidate();
        }
        if key.domain != domain {
            self.references.remove([Parent::Domain(domain)]);
            self.references.add([Parent::Domain(key.domain)]);
        }
        Ok(())
    }

    /// Forgets the keys. A function-level reset leaves the IOMMU's mappings alone.
    pub(crate) fn reset(&mut self) {
        self.iommu.invalidate();
        self.keys.clear();
        self.references = Default::default();
    }
}
