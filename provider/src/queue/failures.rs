//! Error entries, as `fi_cq_readerr` gives them.

use std::ffi::{c_char, c_int};
use std::ptr::null_mut;

use tagwire::Error;

use super::{Queue, State};
use crate::addresses::NOBODY;
use crate::boundary::{Errno, Result, give_text};
use crate::info::MAX_ERROR_TEXT;
use crate::source::{Entry, Failure, Report, bare};
use crate::sys::*;

const VERSION_WITH_ERROR_SIZE: u32 = 1 << 16 | 5;
const VERSION_WITH_ERROR_SOURCE: u32 = 1 << 16 | 20;

impl Queue {
    /// Like [`Queue::read_failure`], if a peek that found nothing is next.
    ///
    /// # Safety
    /// As for that.
    #[inline(always)]
    pub(super) unsafe fn read_miss(
        &self,
        state: &mut State,
        place: *mut fi_cq_err_entry,
    ) -> Option<usize> {
        let Report { entry, failure: Some(Failure::NoMessage), .. } = state.backlog.front()? else {
            return None;
        };
        // SAFETY: as the caller promises.
        unsafe {
            self.describe(place, (bare(entry.op_context, entry.flags), NOBODY), FI_ENOMSG, 0);
            if self.give_room(place, null_mut()).is_some() {
                (*place).err_data_size = 0;
            }
        }
        // It owns nothing.
        std::mem::forget(self.pop(state, true));
        Some(1)
    }

    /// Fills in all of an error entry but its text.
    ///
    /// # Safety
    /// As for [`Queue::read_failure`].
    #[inline(always)]
    unsafe fn describe(
        &self,
        place: *mut fi_cq_err_entry,
        (entry, sender): (Entry, fi_addr_t),
        number: c_int,
        overflow: usize,
    ) {
        // SAFETY: an error entry begins as `Entry` does, and has the fields of its version.
        unsafe {
            place.cast::<Entry>().write(entry);
            ((*place).olen, (*place).err, (*place).prov_errno) = (overflow, number, number);
            if self.domain.fabric.version >= VERSION_WITH_ERROR_SOURCE {
                place.add(1).cast::<fi_addr_t>().write(sender);
            }
        }
    }

    /// Points an error entry at `own` text, unless the caller gave it room.
    /// Says how much room there is, if the entry has a field for the text's size.
    ///
    /// # Safety
    /// As for [`Queue::read_failure`].
    #[inline(always)]
    unsafe fn give_room(&self, place: *mut fi_cq_err_entry, own: *mut c_char) -> Option<usize> {
        let has_size = self.domain.fabric.version >= VERSION_WITH_ERROR_SIZE;
        // SAFETY: it has the fields of its version.
        unsafe {
            if has_size && (*place).err_data_size > 0 && !(*place).err_data.is_null() {
                return Some((*place).err_data_size);
            }
            (*place).err_data = own.cast();
        }
        has_size.then_some(MAX_ERROR_TEXT)
    }

    /// # Safety
    /// `place` is an error entry of the caller's version.
    #[inline(never)]
    pub(super) unsafe fn read_any_failure(&self, place: *mut fi_cq_err_entry) -> Result<usize> {
        // SAFETY: as the caller promises.
        self.state.with(|state| unsafe { self.read_failure(state, place) })
    }

    /// # Safety
    /// `place` is an error entry of the caller's version.
    unsafe fn read_failure(&self, state: &mut State, place: *mut fi_cq_err_entry) -> Result<usize> {
        if state.backlog.is_empty() {
            self.has_entry(state, None);
        }
        let Some(Report { entry, sender, failure: Some(failure) }) = self.pop(state, true) else {
            return Err(Errno(FI_EAGAIN));
        };
        let Errno(number) = failure.number();
        let error = if let Failure::Other(error) = &failure { Some(&**error) } else { None };
        let overflow = match error {
            Some(Error::Truncated { message, capacity, .. }) => message.len - capacity,
            _ => 0,
        };
        // SAFETY: as the caller promises.
        unsafe {
            self.describe(place, (entry, sender), number, overflow);
            let room = self.give_room(place, error.map_or(null_mut(), |_| state.text.as_mut_ptr()));
            let give = |error: &Error| {
                give_text(
                    error.to_string().as_bytes(),
                    (*place).err_data.cast(),
                    room.unwrap_or(MAX_ERROR_TEXT),
                )
            };
            let size = error.map_or(0, give);
            if room.is_some() {
                (*place).err_data_size = size;
            }
        }
        Ok(1)
    }
}
