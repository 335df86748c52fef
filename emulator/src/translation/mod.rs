//! Translation: the only way from the model to host memory, through memory keys and the IOMMU.

mod accessor;
mod iommu;
mod mkey;
mod ring;

use tagwire_ring::wqe::KeyChange;

pub(crate) use self::accessor::Accessor;
pub(crate) use self::iommu::{AccessError, Iommu};
pub(crate) use self::mkey::{Mkey, PageTable, Right};
pub(crate) use self::ring::{Placement, Ring};
use crate::table::{Parent, References, Table};

/// The NIC's memory keys, and the IOMMU behind them. Any change to either ends every cached
/// translation.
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

    /// Gives a key other rights or another protection domain, or says why not.
    pub(crate) fn change_key(&mut self, change: KeyChange) -> Result<(), &'static str> {
        let rights = Right::chosen_by(change.mask)?;
        self.iommu.invalidate();
        let key = self.keys.get_mut(change.key >> 8);
        let key = key.filter(|key| key.variant == change.key as u8 && key.changeable);
        let key = key.ok_or("the key does not exist, or may not be changed")?;
        self.references.remove([Parent::Domain(key.domain)]);
        key.change(rights, change);
        self.references.add([Parent::Domain(key.domain)]);
        Ok(())
    }

    /// Forgets the keys. A function-level reset leaves the IOMMU's mappings alone.
    pub(crate) fn reset(&mut self) {
        self.iommu.invalidate();
        self.keys.clear();
        self.references = Default::default();
    }
}
