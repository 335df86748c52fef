//! The work request that changes a memory key (UMR).

use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::Malformed;
use crate::codes::{key_flag, key_state};

/// New settings for a memory key. Only those in `mask` count.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct KeyChange {
    /// The key.
    pub key: u32,
    /// Of [`crate::codes::key_flag`].
    pub flags: u8,
    /// Of [`crate::codes::key_mask`].
    pub mask: u64,
    /// Whether the key opens nothing.
    pub is_free: bool,
    /// Of [`crate::codes::key_right`].
    pub rights: u8,
    /// The only queue pair that may use it, or [`KeyChange::ANY_QP`].
    pub qpn: u32,
    /// The low byte of its value.
    pub variant: u8,
    /// The protection domain.
    pub domain: u32,
    /// Its first address.
    pub start: u64,
    /// Its length.
    pub len: u64,
    /// How many entries of a new table follow: a multiple of [`KeyChange::ENTRY_GROUP`].
    pub entries: u8,
}

impl KeyChange {
    /// In place of a queue pair's number, for a key that is bound to none.
    pub const ANY_QP: u32 = 0xff_ffff;
    /// A table is padded with zeros to a multiple of this many entries.
    pub const ENTRY_GROUP: u8 = 4;
}

/// What follows the control segment: three segments that say what changes, and a key's context.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct KeySegments {
    flags: u8,
    reserved: [u8; 3],
    table_segments: U16,
    table_offset: U16,
    mask: U64,
    padding: [u8; 32],
    state: u8,
    unchanged: u8,
    rights: u8,
    signature: u8,
    qpn_and_variant: U32,
    unused: U32,
    domain: U32,
    start: U64,
    len: U64,
    translation: [u8; 32],
}

impl KeySegments {
    pub(super) fn new(change: KeyChange) -> Self {
        Self {
            flags: change.flags,
            table_segments: u16::from(change.entries).into(),
            mask: change.mask.into(),
            state: if change.is_free { key_state::FREE } else { 0 },
            rights: change.rights,
            qpn_and_variant: (change.qpn << 8 | u32::from(change.variant)).into(),
            domain: change.domain.into(),
            start: change.start.into(),
            len: change.len.into(),
            ..Self::new_zeroed()
        }
    }

    /// The change to `key`, in a request that goes on for so many `entries`. It takes only a whole
    /// table that lies in the request.
    pub(super) fn parse(self, key: u32, entries: usize) -> Result<KeyChange, Malformed> {
        let is_inline = entries == 0 || self.flags & key_flag::INLINE != 0;
        let is_padded = entries.is_multiple_of(KeyChange::ENTRY_GROUP.into());
        if !(is_inline && is_padded) || entries != usize::from(self.table_segments.get()) {
            return Err(Malformed::value("the size of a key's table", self.table_segments.get()));
        }
        if self.table_offset != 0 {
            return Err(Malformed::value("the offset of a key's table", self.table_offset.get()));
        }
        Ok(KeyChange {
            key,
            flags: self.flags,
            mask: self.mask.get(),
            is_free: self.state & key_state::FREE != 0,
            rights: self.rights,
            qpn: self.qpn_and_variant.get() >> 8,
            variant: self.qpn_and_variant.get() as u8,
            domain: self.domain.get() & 0xff_ffff,
            start: self.start.get(),
            len: self.len.get(),
            entries: entries as u8,
        })
    }
}
