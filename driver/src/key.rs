//! Memory keys.
//!
//! Local access goes through one key that takes IOVAs as they are. That key
//! reaches rings and firmware pages too, so it has no remote rights: a peer
//! gets a key of its own for exactly the bytes that it may touch.

use std::sync::Arc;

use tagwire_hal::Device;
use tagwire_ring::Field;
use tagwire_ring::codes::{access_mode, opcode};
use tagwire_ring::ifc::{create_mkey_in, mkc};
use tagwire_ring::wqe::KeyChange;

use crate::firmware::{Command, Kind};
use crate::object::Object;
use crate::{Error, Nic, ProtectionDomain};

/// A mapping's IOVAs are contiguous, so its key can pretend to huge pages.
const LOG_PAGE: u32 = 30;
const LOG_SMALL_PAGE: u32 = 21;

/// What a peer may do with a region.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rights {
    /// READ it.
    Read,
    /// WRITE it.
    Write,
    /// READ and WRITE it, and use atomic operations, which do both.
    ReadWrite,
}

/// Lets peers reach one range of IOVAs. Drop it before the mapping.
pub struct RemoteKey<D: Device> {
    object: Object<D>,
    variant: u8,
}

fn context(field: Field) -> Field {
    field.within(create_mkey_in::MEMORY_KEY_MKEY_ENTRY)
}

fn create(domain: u32, mode: u8) -> Command {
    Command::new(opcode::CREATE_MKEY, create_mkey_in::BYTES)
        .with(context(mkc::ACCESS_MODE_1_0), mode)
        .with(context(mkc::PD), domain)
        .with(context(mkc::QPN), KeyChange::ANY_QP)
        .with(context(mkc::LR), true)
}

/// The command that creates the local key.
pub(crate) fn all_memory(domain: u32) -> Command {
    create(domain, access_mode::PA).with(context(mkc::LW), true).with(context(mkc::LENGTH64), true)
}

/// The command that creates a window, as Linux does for `ibv_alloc_mw`.
pub(crate) fn free_window(domain: u32) -> Command {
    create(domain, access_mode::KLMS)
        .with(context(mkc::FREE), true)
        .with(context(mkc::UMR_EN), true)
        .with(context(mkc::TRANSLATIONS_OCTWORD_SIZE), KeyChange::ENTRY_GROUP)
}

impl<D: Device> RemoteKey<D> {
    /// See [`RemoteKey::at`].
    pub const ALIGNMENT: u64 = 1 << LOG_SMALL_PAGE;

    /// A key for `len` mapped bytes at `iova`, under those same addresses.
    pub fn new(nic: &Arc<Nic<D>>, iova: u64, len: usize, rights: Rights) -> Result<Self, Error> {
        Self::create((nic, nic.resources.domain), iova, len, rights, iova, LOG_PAGE)
    }

    /// Like [`RemoteKey::new`], but peers find the bytes at `base + iova % ALIGNMENT`.
    /// `base` is a multiple of that too. Only queue pairs of `domain` serve it.
    pub fn at(
        domain: &ProtectionDomain<D>,
        iova: u64,
        len: usize,
        rights: Rights,
        base: u64,
    ) -> Result<Self, Error> {
        let address = base + iova % Self::ALIGNMENT;
        let in_step = (iova ^ address).is_multiple_of(1 << LOG_PAGE);
        Self::create(
            (domain.nic(), domain.number()),
            iova,
            len,
            rights,
            address,
            if in_step { LOG_PAGE } else { LOG_SMALL_PAGE },
        )
    }

    fn create(
        (nic, domain): (&Arc<Nic<D>>, u32),
        iova: u64,
        len: usize,
        rights: Rights,
        address: u64,
        log_page: u32,
    ) -> Result<Self, Error> {
        let writable = rights != Rights::Read;
        let pages = iova >> log_page..=(iova + len.saturating_sub(1) as u64) >> log_page;
        let mut entries: Vec<u64> = pages.map(|page| page << log_page).collect();
        entries.resize(entries.len().next_multiple_of(2), 0);
        let octwords = entries.len() as u64 / 2;
        let variant = nic.next_key_variant();
        let command = create(domain, access_mode::MTT)
            .with(context(mkc::RR), rights != Rights::Write)
            .with(context(mkc::RW), writable)
            .with(context(mkc::LW), writable)
            .with(
                context(mkc::A),
                rights == Rights::ReadWrite && nic.capabilities().atomics.is_some(),
            )
            .with(context(mkc::MKEY_7_0), variant)
            .with(context(mkc::START_ADDR), address)
            .with(context(mkc::LEN), len as u64)
            .with(context(mkc::LOG_PAGE_SIZE), log_page)
            .with(context(mkc::TRANSLATIONS_OCTWORD_SIZE), octwords)
            .with(create_mkey_in::TRANSLATIONS_OCTWORD_ACTUAL_SIZE, octwords)
            .with_list(create_mkey_in::KLM_PAS_MTT, entries);
        Ok(Self { object: Object::create(nic, &Kind::KEY, command)?, variant })
    }

    /// What a peer puts in its work request.
    #[inline]
    pub fn value(&self) -> u32 {
        self.object.number << 8 | u32::from(self.variant)
    }
}
