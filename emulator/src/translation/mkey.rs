//! A memory key: a range of addresses, the rights to it, and where it lies.

use tagwire_hal::Access;
use tagwire_ring::codes::{key_mask, key_right, page_right};
use tagwire_ring::wqe::KeyChange;

use super::iommu::Extent;

/// What an access needs a key to allow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub(crate) enum Right {
    LocalRead = key_right::LOCAL_READ,
    LocalWrite = key_right::LOCAL_WRITE,
    RemoteRead = key_right::REMOTE_READ,
    RemoteWrite = key_right::REMOTE_WRITE,
    Atomic = key_right::ATOMIC,
}

impl Right {
    #[inline]
    pub(super) fn access(self) -> Access {
        match self {
            Self::LocalRead | Self::RemoteRead => Access::Read,
            Self::LocalWrite | Self::RemoteWrite | Self::Atomic => Access::ReadWrite,
        }
    }

    /// The bits of the rights that the `mask` of a change to a key names.
    pub(super) fn chosen_by(mask: u64) -> Result<u8, &'static str> {
        const RIGHTS: [(u64, Right); 5] = [
            (key_mask::LR, Right::LocalRead),
            (key_mask::LW, Right::LocalWrite),
            (key_mask::RR, Right::RemoteRead),
            (key_mask::RW, Right::RemoteWrite),
            (key_mask::A, Right::Atomic),
        ];
        if RIGHTS.iter().fold(mask & !key_mask::PD, |left, (bit, _)| left & !bit) != 0 {
            return Err("only a key's rights and domain can be changed");
        }
        let chosen = RIGHTS.iter().filter(|(bit, _)| mask & bit != 0);
        Ok(chosen.fold(0, |bits, (_, right)| bits | *right as u8))
    }
}

/// A key as firmware describes it. Once [`super::Translation`] has it, others can only read it.
#[derive(Debug)]
pub(crate) struct Mkey {
    /// The low byte of the key's value, which the driver chooses.
    pub(crate) variant: u8,
    pub(crate) domain: u32,
    /// A bit for each [`Right`].
    pub(crate) rights: u8,
    /// Whether a work request may change it.
    pub(crate) changeable: bool,
    pub(crate) start: u64,
    pub(crate) len: u64,
    /// Without a table, addresses are IOVAs.
    pub(crate) table: Option<PageTable>,
}

/// A key's memory translation table (MTT).
#[derive(Debug)]
pub(crate) struct PageTable {
    pub(crate) shift: u32,
    /// One for each page of the key's range, with the page's rights in its low bits.
    pub(crate) entries: Vec<u64>,
}

impl Mkey {
    /// The part of the key that lies in a row with `address`, if its page allows `access`.
    pub(super) fn extent(&self, address: u64, access: Access) -> Option<Extent> {
        let Self { start, len, .. } = *self;
        let Some(PageTable { shift, entries }) = &self.table else {
            return Some(Extent { start, len, iova: start });
        };
        let entry = *entries.get(((address >> shift) - (start >> shift)) as usize)?;
        let needed = if access == Access::Read { page_right::READ } else { page_right::WRITE };
        let within = (1u64 << shift) - 1;
        let (first, last) = (start.max(address & !within), (start + len - 1).min(address | within));
        let iova = entry & !within | first & within;
        (entry & needed != 0).then_some(Extent { start: first, len: last - first + 1, iova })
    }

    pub(super) fn change(&mut self, chosen_rights: u8, change: KeyChange) {
        self.rights = self.rights & !chosen_rights | change.rights & chosen_rights;
        if change.mask & key_mask::PD != 0 {
            self.domain = change.domain;
        }
    }
}
