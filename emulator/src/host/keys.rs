//! Memory keys, and payload moved through them.

use tagwire_hal::{Access, Span};
use tagwire_ring::codes::{key_mask, key_right, page_right};
use tagwire_ring::wqe::{DataSegment, KeyChange, Piece, Pieces};

use super::{Fault, Host, Tlb};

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
    fn access(self) -> Access {
        match self {
            Self::LocalRead | Self::RemoteRead => Access::Read,
            Self::LocalWrite | Self::RemoteWrite | Self::Atomic => Access::ReadWrite,
        }
    }

    /// Copies between two spans of one size, in the direction that this right is for.
    #[inline(always)]
    fn copy(self, memory: Span<'_>, wire: Span<'_>) {
        match self.access() {
            Access::Read | Access::ReadLive => wire.copy_for_another_core(memory),
            Access::ReadWrite => memory.copy_from(0, wire),
        }
    }
}

#[derive(Debug)]
pub(crate) struct Key {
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

#[derive(Debug)]
pub(crate) struct PageTable {
    pub(crate) shift: u32,
    /// One for each page of the key's range, with the page's rights in its low bits.
    pub(crate) entries: Vec<u64>,
}

impl Key {
    /// The IOVA of `address`, and how many bytes are contiguous from there.
    #[inline]
    fn translate(&self, address: u64, access: Access) -> Option<(u64, usize)> {
        let Some(table) = &self.table else { return Some((address, usize::MAX)) };
        let page = 1u64 << table.shift;
        let entry = *table
            .entries
            .get(((address >> table.shift) - (self.start >> table.shift)) as usize)?;
        let needed = if access == Access::Read { page_right::READ } else { page_right::WRITE };
        let offset = address % page;
        (entry & needed != 0).then_some(((entry & !(page - 1)) + offset, (page - offset) as usize))
    }
}

impl Host {
    pub(crate) fn remove_key(&mut self, index: u32) -> Option<Key> {
        self.memory.revoke_grants();
        self.keys.remove(index)
    }

    /// Gives a key other rights or another domain, or says why not.
    pub(crate) fn change_key(&mut self, change: KeyChange) -> Result<(), &'static str> {
        const RIGHTS: [(u64, Right); 5] = [
            (key_mask::LR, Right::LocalRead),
            (key_mask::LW, Right::LocalWrite),
            (key_mask::RR, Right::RemoteRead),
            (key_mask::RW, Right::RemoteWrite),
            (key_mask::A, Right::Atomic),
        ];
        if RIGHTS.iter().fold(change.mask & !key_mask::PD, |left, (bit, _)| left & !bit) != 0 {
            return Err("only a key's rights and domain can be changed");
        }
        self.memory.revoke_grants();
        let key = self.keys.get_mut(change.key >> 8);
        let key = key.filter(|key| key.variant == change.key as u8 && key.changeable);
        let key = key.ok_or("the key does not exist, or may not be changed")?;
        let chosen = RIGHTS.iter().filter(|(bit, _)| change.mask & bit != 0);
        let bits = chosen.fold(0, |bits, (_, right)| bits | *right as u8);
        key.rights = key.rights & !bits | change.rights & bits;
        if change.mask & key_mask::PD != 0 {
            key.domain = change.domain;
        }
        Ok(())
    }
}

/// One user of keys: a queue, in its protection domain.
#[derive(Clone, Debug)]
pub(crate) struct Accessor {
    pub(crate) domain: u32,
    tlb: Tlb,
}

impl Accessor {
    pub(crate) fn new(domain: u32) -> Self {
        Self { domain, tlb: Tlb::default() }
    }

    /// The key, if it allows `right` on all of `len` bytes at `address`.
    #[inline(always)]
    pub(crate) fn check<'a>(
        &self,
        host: &'a Host,
        key: u32,
        right: Right,
        address: u64,
        len: u64,
    ) -> Result<&'a Key, Fault> {
        let found = host.keys.get(key >> 8).filter(|found| found.variant == key as u8);
        let found = found.ok_or(Fault::Key(key, "does not exist"))?;
        let end = address.checked_sub(found.start).and_then(|offset| offset.checked_add(len));
        if found.domain != self.domain {
            Err(Fault::Key(key, "belongs to another protection domain"))
        } else if found.rights & right as u8 == 0 {
            Err(Fault::Key(key, "lacks the right"))
        } else if end.is_none_or(|end| end > found.len) {
            Err(Fault::Key(key, "does not cover the bytes"))
        } else {
            Ok(found)
        }
    }

    /// Copies between `wire` and the bytes at `address`, in the direction that `right` implies.
    #[inline(always)]
    pub(crate) fn copy(
        &self,
        host: &Host,
        key: u32,
        right: Right,
        address: u64,
        wire: Span<'_>,
    ) -> Result<(), Fault> {
        let found = self.check(host, key, right, address, wire.size() as u64)?;
        if found.table.is_none()
            && let Some(memory) =
                host.memory.cached(&self.tlb, address, wire.size(), right.access())
        {
            right.copy(memory, wire);
            return Ok(());
        }
        self.copy_by_pages(host, (key, found), right, address, wire)
    }

    #[inline(never)]
    fn copy_by_pages(
        &self,
        host: &Host,
        (key, found): (u32, &Key),
        right: Right,
        address: u64,
        wire: Span<'_>,
    ) -> Result<(), Fault> {
        let mut done = 0;
        while done < wire.size() {
            let run = found.translate(address + done as u64, right.access());
            let (iova, run) = run.ok_or(Fault::Key(key, "has a page without the right"))?;
            let memory =
                host.memory.window(&self.tlb, iova, run.min(wire.size() - done), right.access())?;
            right.copy(memory, wire.part(done, memory.size()));
            done += memory.size();
        }
        Ok(())
    }

    /// Replaces the aligned word at `address` with `change` of it, and gives the old one.
    pub(crate) fn update(
        &self,
        host: &Host,
        key: u32,
        address: u64,
        change: impl FnOnce(u64) -> u64,
    ) -> Result<u64, Fault> {
        let found = self.check(host, key, Right::Atomic, address, 8)?;
        let run = found.translate(address, Access::ReadWrite);
        let (iova, _) = run.ok_or(Fault::Key(key, "has a page without the right"))?;
        let word = host.memory.exact(&self.tlb, iova, 8, Access::ReadWrite)?;
        let old = word.load(0);
        word.store(0, &change(old));
        Ok(old)
    }

    /// Fills `wire` from a work request's pieces, `skip` bytes in.
    pub(crate) fn gather(
        &self,
        host: &Host,
        pieces: Pieces<'_>,
        skip: u64,
        wire: Span<'_>,
    ) -> Result<(), Fault> {
        let mut cursor = Cursor { skip, wire };
        for piece in pieces {
            match (cursor.advance(piece.size()), piece) {
                (None, _) => {}
                (Some((skip, part)), Piece::Inline(bytes)) => {
                    part.write(0, &bytes[skip as usize..][..part.size()]);
                }
                (Some((skip, part)), Piece::Pointer(segment)) => {
                    self.copy_segment(host, segment, Right::LocalRead, skip, part)?;
                }
            }
        }
        Ok(())
    }

    /// Empties `wire` into a scatter list, `skip` bytes in.
    pub(crate) fn scatter(
        &self,
        host: &Host,
        segments: impl IntoIterator<Item = Result<DataSegment, Fault>>,
        skip: u64,
        wire: Span<'_>,
    ) -> Result<(), Fault> {
        let (mut cursor, mut segments) = (Cursor { skip, wire }, segments.into_iter());
        while cursor.wire.size() > 0 {
            let segment = segments.next().transpose()?.filter(|segment| !segment.is_end());
            let segment = segment.ok_or(Fault::TooShort)?;
            if let Some((skip, part)) = cursor.advance(segment.effective_len()) {
                self.copy_segment(host, segment, Right::LocalWrite, skip, part)?;
            }
        }
        Ok(())
    }

    #[inline(always)]
    pub(crate) fn copy_segment(
        &self,
        host: &Host,
        segment: DataSegment,
        right: Right,
        skip: u64,
        wire: Span<'_>,
    ) -> Result<(), Fault> {
        self.copy(host, segment.key.get(), right, segment.address.get().saturating_add(skip), wire)
    }
}

/// Lines a packet's payload up with the pieces of its message.
struct Cursor<'a> {
    skip: u64,
    wire: Span<'a>,
}

impl<'a> Cursor<'a> {
    /// Passes a piece of `size` bytes. Gives the part of the payload that lies
    /// in it, if any, and how far into the piece that is.
    #[inline]
    fn advance(&mut self, size: u32) -> Option<(u64, Span<'a>)> {
        let skip = self.skip;
        self.skip = skip.saturating_sub(size.into());
        let len = (u64::from(size).saturating_sub(skip) as usize).min(self.wire.size());
        let part = self.wire.part(0, len);
        self.wire = self.wire.part(len, self.wire.size() - len);
        (len > 0).then_some((skip, part))
    }
}
