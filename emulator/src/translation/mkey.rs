//! A memory key: a range of addresses, the rights to it, and where it lies.

use tagwire_hal::Access;
use tagwire_ring::codes::{key_flag, key_mask, key_right, page_right};
use tagwire_ring::wqe::{DataSegment, KeyChange};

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

    /// What an indirect key needs of the key beneath it, whose own remote rights play no part.
    pub(super) fn local(self) -> Self {
        if self.access() == Access::Read { Self::LocalRead } else { Self::LocalWrite }
    }
}

/// Each right, and the bit for it in the mask of a change.
const RIGHTS: [(u64, Right); 5] = [
    (key_mask::LR, Right::LocalRead),
    (key_mask::LW, Right::LocalWrite),
    (key_mask::RR, Right::RemoteRead),
    (key_mask::RW, Right::RemoteWrite),
    (key_mask::A, Right::Atomic),
];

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
    /// A free key opens nothing.
    pub(crate) is_free: bool,
    pub(crate) start: u64,
    pub(crate) len: u64,
    pub(crate) layout: Layout,
}

/// Where a key's bytes lie.
#[derive(Debug)]
pub(crate) enum Layout {
    /// Its addresses are IOVAs.
    Physical,
    Paged(PageTable),
    /// In ranges of other keys, one after the other (KLM). There is `room` for so many.
    Indirect {
        room: u32,
        entries: Vec<DataSegment>,
    },
}

/// A key's memory translation table (MTT).
#[derive(Debug)]
pub(crate) struct PageTable {
    pub(crate) shift: u32,
    /// One for each page of the key's range, with the page's rights in its low bits.
    pub(crate) entries: Vec<u64>,
}

impl Mkey {
    /// The part of the key that lies in a row with `address`, if its page allows `access`. An
    /// indirect key has no pages of its own.
    pub(super) fn extent(&self, address: u64, access: Access) -> Option<Extent> {
        let Self { start, len, .. } = *self;
        let PageTable { shift, entries } = match &self.layout {
            Layout::Physical => return Some(Extent { start, len, iova: start }),
            Layout::Paged(table) => table,
            Layout::Indirect { .. } => return None,
        };
        let entry = *entries.get(((address >> shift) - (start >> shift)) as usize)?;
        let needed = if access == Access::Read { page_right::READ } else { page_right::WRITE };
        let within = (1u64 << shift) - 1;
        let (first, last) = (start.max(address & !within), (start + len - 1).min(address | within));
        let iova = entry & !within | first & within;
        (entry & needed != 0).then_some(Extent { start: first, len: last - first + 1, iova })
    }

    pub(super) fn is_indirect(&self) -> bool {
        matches!(self.layout, Layout::Indirect { .. })
    }

    /// What is left of an indirect key's entry from `address` on.
    pub(super) fn entry_at(&self, address: u64) -> Option<DataSegment> {
        let Layout::Indirect { entries, .. } = &self.layout else { return None };
        let mut offset = address - self.start;
        entries.iter().find_map(|entry| match entry.len.get().into() {
            len if offset < len => {
                let address = entry.address.get().checked_add(offset)?;
                Some(DataSegment::new(address, (len - offset) as u32, entry.key.get()))
            }
            len => (offset -= len, None).1,
        })
    }

    /// Carries out a work request that comes with this `table`, or says why not.
    pub(super) fn change(
        &mut self,
        change: KeyChange,
        table: impl Iterator<Item = DataSegment>,
    ) -> Result<(), &'static str> {
        self.check_change(&change)?;
        let has = |bit| change.mask & bit != 0;
        let start = if has(key_mask::START_ADDR) { change.start } else { self.start };
        let len = if has(key_mask::LEN) { change.len } else { self.len };
        start.checked_add(len).ok_or("the key's range would wrap")?;
        (self.start, self.len) = (start, len);
        let chosen = RIGHTS.iter().filter(|(bit, _)| has(*bit));
        let chosen = chosen.fold(0, |bits, (_, right)| bits | *right as u8);
        self.rights = self.rights & !chosen | change.rights & chosen;
        self.domain = if has(key_mask::PD) { change.domain } else { self.domain };
        self.variant = if has(key_mask::KEY) { change.variant } else { self.variant };
        self.is_free = if has(key_mask::FREE) { change.is_free } else { self.is_free };
        if let Layout::Indirect { entries, .. } = &mut self.layout
            && change.entries > 0
        {
            entries.clear();
            entries.extend(table);
        }
        Ok(())
    }

    fn check_change(&self, change: &KeyChange) -> Result<(), &'static str> {
        use key_flag::{CHECK_FREE, CHECK_QPN, INLINE, TRNSLATION_OFFSET};
        use key_mask::{FREE, KEY, LEN, PD, QPN, START_ADDR};
        /// The other value of the field that has [`CHECK_FREE`].
        const CHECK_IN_USE: u8 = CHECK_FREE << 1;
        let require = |holds: bool, otherwise| if holds { Ok(()) } else { Err(otherwise) };
        // Linux names a free key by the variant that it is to get, and libmlx5 by the one that it has.
        let is_named = self.is_free || self.variant == change.key as u8;
        require(is_named && self.changeable, "the key does not exist, or may not be changed")?;
        require(self.is_free || change.flags & CHECK_FREE == 0, "the key is not free")?;
        require(!self.is_free || change.flags & CHECK_IN_USE == 0, "the key is free")?;

        let (room, range) = match self.layout {
            Layout::Indirect { room, .. } => (room, LEN | START_ADDR),
            Layout::Physical | Layout::Paged(_) => (0, 0),
        };
        let known = RIGHTS.iter().fold(range | FREE | KEY | PD | QPN, |all, (bit, _)| all | bit);
        let flags = CHECK_FREE | CHECK_IN_USE | CHECK_QPN | INLINE | TRNSLATION_OFFSET;
        let is_unbound = change.mask & QPN == 0 || change.qpn == KeyChange::ANY_QP;
        require(
            change.mask & !known == 0 && change.flags & !flags == 0 && is_unbound,
            "this change to a key is not emulated",
        )?;
        require(u32::from(change.entries) <= room, "the key has no room for that table")
    }
}
