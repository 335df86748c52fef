//! Sparing a receive queue the look at its key and the IOMMU, until either changes.

use tagwire_hal::Span;
use tagwire_ring::wqe::DataSegment;

use super::{Accessor, Grant, Host, Key, Right};

/// The memory that a receive queue's last buffer lay in, as far as its key allows writing there.
#[derive(Debug, Default)]
pub(crate) struct LastBuffer {
    key: u32,
    start: u64,
    grant: Grant,
}

impl LastBuffer {
    /// Where `len` bytes for `segment` go, if they lie in that memory too.
    #[inline(always)]
    pub(crate) fn place<'a>(
        &self,
        host: &'a Host,
        segment: DataSegment,
        len: usize,
    ) -> Option<Span<'a>> {
        let offset = segment.address.get().wrapping_sub(self.start);
        host.memory.granted(&self.grant, offset, len).filter(|_| segment.key.get() == self.key)
    }

    /// Becomes the memory around `segment`, if `accessor` may write there.
    #[cold]
    pub(crate) fn move_to(&mut self, host: &Host, accessor: &Accessor, segment: DataSegment) {
        let (key, address) = (segment.key.get(), segment.address.get());
        if let Ok(found @ Key { table: None, .. }) =
            accessor.check(host, key, Right::LocalWrite, address, 1)
            && let range = (found.start..found.start.saturating_add(found.len))
            && let Some(start) = host.memory.grant(&self.grant, range, address)
        {
            (self.key, self.start) = (key, start);
        }
    }
}

#[cfg(test)]
#[allow(unsafe_code)]
mod tests {
    use tagwire_hal::{Access, Pages};
    use tagwire_ring::PAGE;
    use tagwire_ring::codes::key_mask;
    use tagwire_ring::wqe::KeyChange;

    use super::*;

    const START: u64 = 0x10100;

    #[test]
    fn the_last_buffer_allows_only_what_its_key_and_its_mapping_still_do() {
        type Change = fn(&mut Host, u32);
        let changes: [Change; 4] = [
            |host, key| drop(host.remove_key(key >> 8)),
            |host, key| {
                host.change_key(KeyChange { key, mask: key_mask::LW, rights: 0, domain: 0 })
                    .unwrap()
            },
            |host, _| host.memory.unmap(0x10000, PAGE as u64),
            |host, _| host.memory.set_bus_master(false),
        ];
        for change in changes {
            let (pages, mut host) = (Pages::zeroed(PAGE).unwrap(), Host::default());
            // SAFETY: the pages outlive every use of `host`.
            unsafe { host.memory.map(0x10000, pages.span().part(0, PAGE), Access::ReadWrite) };
            host.memory.set_bus_master(true);
            let (rights, table) = (Right::LocalWrite as u8, None);
            let key = Key {
                variant: 0,
                domain: 1,
                rights,
                changeable: true,
                start: START,
                len: 100,
                table,
            };
            let (key, mut last) = (host.keys.insert(key) << 8, LastBuffer::default());
            let mut allows = |host: &Host, key, address, len| {
                let segment = DataSegment::new(address, 4096, key);
                let before = last.place(host, segment, len).is_some();
                last.move_to(host, &Accessor::new(1), segment);
                before || last.place(host, segment, len).is_some()
            };
            assert!(allows(&host, key, START + 50, 50) && allows(&host, key, START, 100));
            assert!(!allows(&host, key, START, 101) && !allows(&host, key, START - 1, 1));
            assert!(!allows(&host, key + 1, START, 1));
            change(&mut host, key);
            assert!(!allows(&host, key, START, 1));
        }
    }
}
