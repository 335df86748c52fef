//! Creating and destroying memory keys.

use tagwire_ring::PAGE_SHIFT;
use tagwire_ring::codes::{access_mode, page_right};
use tagwire_ring::ifc::{create_mkey_in, create_mkey_out, destroy_mkey_in, mkc};
use tagwire_ring::wqe::KeyChange;

use super::capabilities::LOG_MAX_OBJECTS;
use super::reply::{
    Failure, Reply, at_least, below_limit, clear, created, emulated, known, not_emulated, parameter,
};
use super::resources::Resources;
use crate::translation::{Layout, Mkey, PageTable};

pub(super) fn create_key(nic: &mut Resources<'_>, input: &[u8]) -> Reply {
    at_least(input, create_mkey_in::BYTES)?;
    let context = create_mkey_in::MEMORY_KEY_MKEY_ENTRY.of(input);
    let plain = clear(context, &[mkc::BSF_EN])
        && mkc::QPN.get32(context) == KeyChange::ANY_QP
        && !create_mkey_in::MKEY_UMEM_VALID.is_set(input);
    emulated(plain, "a key that is bound, signed or in a registered region")?;
    let mode = (mkc::ACCESS_MODE_4_2.get(context) << 2 | mkc::ACCESS_MODE_1_0.get(context)) as u8;
    let (start, len) = match mkc::LENGTH64.is_set(context) {
        true => (0, u64::MAX),
        false => (mkc::START_ADDR.get(context), mkc::LEN.get(context)),
    };
    parameter(start.checked_add(len).is_some(), "its range wraps")?;
    let is_free = mkc::FREE.is_set(context);
    let layout = match (mode, is_free) {
        (access_mode::PA, false) => Layout::Physical,
        (access_mode::MTT, false) => Layout::Paged(page_table(input, start, len)?),
        (access_mode::KLMS, true) => {
            let room = mkc::TRANSLATIONS_OCTWORD_SIZE.get32(context);
            let is_padded = room.is_multiple_of(KeyChange::ENTRY_GROUP.into());
            parameter(is_padded, "its table is not of whole blocks")?;
            Layout::Indirect { room, entries: Vec::new() }
        }
        _ => return Err(not_emulated("a key of this mode that starts free, or in use")),
    };
    let key = Mkey {
        variant: mkc::MKEY_7_0.get(context) as u8,
        domain: nic.handles.known_domain(mkc::PD, context)?,
        rights: context[mkc::LR.byte()],
        changeable: mkc::UMR_EN.is_set(context),
        start,
        len,
        is_free,
        layout,
    };
    below_limit(nic.host.translation().keys().len(), LOG_MAX_OBJECTS)?;
    nic.make_room()?;
    created(create_mkey_out::MKEY_INDEX, nic.host.translation_mut().insert_key(key))
}

pub(super) fn destroy_key(nic: &mut Resources<'_>, input: &[u8]) -> Reply {
    known(
        nic.host.translation_mut().remove_key(destroy_mkey_in::MKEY_INDEX.get32(input)),
        "the key does not exist",
    )?;
    nic.offer_spare_pages()
}

fn page_table(input: &[u8], start: u64, len: u64) -> Result<PageTable, Failure> {
    let context = create_mkey_in::MEMORY_KEY_MKEY_ENTRY.of(input);
    let shift = mkc::LOG_PAGE_SIZE.get32(context);
    parameter((PAGE_SHIFT..32).contains(&shift), "its page size is out of range")?;
    let pages = (start + len).div_ceil(1 << shift) - (start >> shift);
    let given = 2 * create_mkey_in::TRANSLATIONS_OCTWORD_ACTUAL_SIZE.get(input);
    let room = 2 * mkc::TRANSLATIONS_OCTWORD_SIZE.get(context);
    parameter(pages <= given && given <= room, "its page table does not cover its range")?;
    at_least(input, create_mkey_in::BYTES + 8 * given as usize)?;
    let all_rights = page_right::READ | page_right::WRITE;
    let implied = if create_mkey_in::PG_ACCESS.is_set(input) { 0 } else { all_rights };
    let entries: Vec<u64> = create_mkey_in::KLM_PAS_MTT
        .entries(input)
        .take(pages as usize)
        .map(|entry| entry | implied)
        .collect();
    parameter(
        entries.iter().all(|entry| (entry & !all_rights).is_multiple_of(1 << shift)),
        "a page is misaligned",
    )?;
    Ok(PageTable { shift, entries })
}
