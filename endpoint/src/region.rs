//! Memory that peers read and write by themselves.

#![allow(unsafe_code)]

use std::fmt;

use tagwire_driver::RemoteKey;
use tagwire_hal::{Access, Device as _, Mapping, ProcessLocal, Span};
use tagwire_ring::wqe::RemoteSegment;

use crate::backend::Backend;
use crate::counter::RegionCounter;
use crate::{Buffer, Counter, Error, ProtectionDomain, Rejected};

const ALIGNMENT: u64 = RemoteKey::<Backend>::ALIGNMENT;
/// A NIC's key has only 8 bits that tell it from an earlier one. So each region
/// also gets one of this many ranges of addresses, where a stale key finds nothing.
const GENERATIONS: u64 = (1 << 31) / ALIGNMENT;
const GENERATION_SPAN: u64 = 1 << 48;

/// What peers may do with a [`Region`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Rights {
    /// Read it.
    Read,
    /// Write it.
    Write,
    /// Read and write it, and change it by [`crate::Context::atomic`].
    ReadWrite,
}

impl Rights {
    pub(crate) fn for_driver(self) -> tagwire_driver::Rights {
        match self {
            Self::Read => tagwire_driver::Rights::Read,
            Self::Write => tagwire_driver::Rights::Write,
            Self::ReadWrite => tagwire_driver::Rights::ReadWrite,
        }
    }
}

/// What a peer needs to reach a [`Region`]. It travels as a `u64`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Key(u64);

impl Key {
    /// For an operation that reaches no region.
    pub(crate) const NONE: Self = Self(0);

    /// Whether the region's owner is to be told of each access. Such regions have the upper half of
    /// the ranges, so the NIC refuses a key from which this bit was taken.
    pub(crate) fn is_counted(self) -> bool {
        self.0 >> 63 == 1
    }

    /// Whether any region could have `len` bytes at `offset`.
    pub(crate) fn can_reach(offset: u64, len: usize) -> bool {
        offset.saturating_add(len as u64) <= GENERATION_SPAN - ALIGNMENT
    }

    pub(crate) fn at(self, offset: u64) -> RemoteSegment {
        let (generation, start) = ((self.0 >> 32) / ALIGNMENT, (self.0 >> 32) % ALIGNMENT);
        RemoteSegment::new(generation * GENERATION_SPAN + start + offset, self.0 as u32)
    }
}

impl From<u64> for Key {
    fn from(bits: u64) -> Self {
        Self(bits)
    }
}

impl From<Key> for u64 {
    fn from(key: Key) -> Self {
        key.0
    }
}

/// A buffer that peers with its [`Key`] can reach, through any endpoint of its [`ProtectionDomain`].
///
/// They may write it at any time, so its owner copies bytes in and out. Dropping it revokes the key.
pub struct Region {
    // Fields drop in order: the key goes before the mapping, and both before the memory and the device.
    _grant: ProcessLocal<(RemoteKey<Backend>, Option<Mapping<Backend>>)>,
    counter: ProcessLocal<Option<RegionCounter>>,
    buffer: Buffer,
    key: Key,
    _domain: ProtectionDomain,
}

impl Region {
    pub(crate) fn new(
        domain: &ProtectionDomain,
        buffer: Buffer,
        rights: Rights,
        origin: u64,
        is_counted: bool,
    ) -> Result<Self, Rejected> {
        let (host, buffer) = (domain.host(), Buffer::writable(buffer));
        if let Err(error) = host.check_process() {
            return Err(Rejected { error, buffer });
        }
        if buffer.is_vectored() || buffer.size() == 0 {
            let error = Error::Invalid("a region cannot be empty or vectored; expose one buffer");
            return Err(Rejected { error, buffer });
        }
        if !Key::can_reach(origin, buffer.size()) {
            let error = Error::Invalid("a region must end below offset 2^48; lower its origin");
            return Err(Rejected { error, buffer });
        }
        let is_aligned = |at: usize| at.is_multiple_of(rustix::param::page_size());
        if !(is_aligned(buffer.start().addr().get()) && is_aligned(buffer.size()))
            && buffer.registration(&host.nic).is_none()
            && host.nic.device().hides_pages_from_children()
        {
            let error = Error::Invalid(
                "before Linux 5.9 a region must be whole pages, or a forked child would lose what \
                 shares them; align its start and size, or get it from `Context::allocate`",
            );
            return Err(Rejected { error, buffer });
        }
        let access = if rights == Rights::Read { Access::ReadLive } else { Access::ReadWrite };
        let rights = rights.for_driver();
        let grant = || -> Result<_, tagwire_driver::Error> {
            let (mapping, iova) = match buffer.registration(&host.nic) {
                Some(place) => (None, place.iova),
                None => {
                    // SAFETY: the region owns the bytes, drops the mapping first and reaches
                    // them only through spans. The key covers exactly them.
                    let mapping = unsafe {
                        Mapping::new(host.nic.device(), buffer.start(), buffer.size(), access)
                    }?;
                    let iova = mapping.iova();
                    (Some(mapping), iova)
                }
            };
            let generation = host.number_region() % GENERATIONS;
            let generation = generation + if is_counted { GENERATIONS } else { 0 };
            // The NIC's address for a byte lies as far into a page as the byte does.
            let skew = iova.wrapping_sub(origin) % ALIGNMENT;
            let base = generation * GENERATION_SPAN + (origin + skew) / ALIGNMENT * ALIGNMENT;
            let grant = RemoteKey::at(domain.pd(), iova, buffer.size(), rights, base)?;
            let place = generation * ALIGNMENT + skew;
            Ok((Key(place << 32 | u64::from(grant.value())), grant, mapping))
        };
        match grant() {
            Ok((key, grant, mapping)) => {
                let _grant = ProcessLocal::new((grant, mapping));
                let counter = ProcessLocal::new(is_counted.then(|| host.counters.add(key)));
                Ok(Self { _grant, counter, buffer, key, _domain: domain.clone() })
            }
            Err(error) => Err(Rejected { error: Error::device(error), buffer }),
        }
    }

    /// What peers give to [`crate::Context::read`] and [`crate::Context::write`].
    pub fn key(&self) -> Key {
        self.key
    }

    /// The count of peers' writes to it and of their atomic operations other than reads, if it is
    /// from [`crate::Context::expose_counted`].
    pub fn counter(&self) -> Option<&Counter> {
        self.counter.as_ref().map(RegionCounter::counter)
    }

    /// Its length in bytes.
    pub fn size(&self) -> usize {
        self.buffer.size()
    }

    fn span(&self) -> Span<'_> {
        // SAFETY: the region owns the bytes, and makes no reference to them.
        unsafe { Span::from_raw(self.buffer.start(), self.size()) }
    }

    /// Copies out the bytes at `offset`. Those that a peer is writing may be old or new.
    ///
    /// # Panics
    /// If they are not all in the region.
    pub fn read(&self, offset: usize, bytes: &mut [u8]) {
        self.span().read(offset, bytes);
    }

    /// Copies `bytes` in at `offset`.
    ///
    /// # Panics
    /// If they are not all in the region.
    pub fn write(&mut self, offset: usize, bytes: &[u8]) {
        self.span().write(offset, bytes);
    }

    /// Ends all access by peers, and gives the buffer back. Their transfers
    /// then fail with [`Error::AccessDenied`].
    pub fn revoke(self) -> Buffer {
        self.buffer
    }
}

impl fmt::Debug for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Region").field("key", &self.key).field("size", &self.size()).finish()
    }
}
