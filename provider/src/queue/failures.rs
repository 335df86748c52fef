//! Error entries, as `fi_cq_readerr` gives them.

use std::ffi::c_char;
use std::ptr::null_mut;

use tagwire::{Address, Error};

use crate::addresses::NOBODY;
use crate::boundary::give_text;
use crate::errno::{Errno, explanation};
use crate::info::MAX_ERROR_TEXT;
use crate::report::{Entry, Failure, Report};
use crate::sys::*;

const VERSION_WITH_ERROR_SIZE: u32 = 1 << 16 | 5;
const VERSION_WITH_ERROR_SOURCE: u32 = 1 << 16 | 20;

/// Writes error entries as one version of libfabric lays them out.
pub struct ErrorWriter {
    version: u32,
    /// The data of the last failure, for a caller who gave no room for it.
    data: Box<[c_char; MAX_ERROR_TEXT]>,
}

impl ErrorWriter {
    pub fn new(version: u32) -> Self {
        Self { version, data: Box::new([0; MAX_ERROR_TEXT]) }
    }

    /// # Safety
    /// `place` is an error entry of the writer's version.
    #[inline]
    pub unsafe fn write(&mut self, report: &Report, place: *mut fi_cq_err_entry) {
        // SAFETY: an error entry begins as `Entry` does, and has the fields of its version.
        unsafe {
            place.cast::<Entry>().write(report.entry);
            ((*place).olen, (*place).err, (*place).prov_errno) = (0, FI_ENOMSG, FI_ENOMSG);
            if self.version >= VERSION_WITH_ERROR_SOURCE {
                place.add(1).cast::<fi_addr_t>().write(NOBODY);
            }
            let has_size = self.version >= VERSION_WITH_ERROR_SIZE;
            let room = if has_size { (*place).err_data_size } else { 0 };
            if room == 0 {
                (*place).err_data = null_mut();
            }
            let size = match &report.failure {
                Some(Failure::Other(error)) => self.describe(error, place, room),
                Some(Failure::UnknownSender(address)) => self.give_sender(address, place, room),
                _ => 0,
            };
            if has_size {
                (*place).err_data_size = size;
            }
        }
    }

    /// Fills in the fields that tell of `error`, and gives the size of its text.
    ///
    /// # Safety
    /// `place` is an error entry, whose `err_data` is null or has `room` bytes.
    #[cold]
    unsafe fn describe(
        &mut self,
        error: &Error,
        place: *mut fi_cq_err_entry,
        room: usize,
    ) -> usize {
        let Errno(number) = Errno::of(error);
        // An MPI turns the entry into "internal error", and drops its text.
        if !matches!(number, FI_ECANCELED | FI_ETRUNC) {
            log::info!("an operation failed: {}", explanation(error));
        }
        // SAFETY: as the caller promises.
        unsafe {
            ((*place).err, (*place).prov_errno) = (number, number);
            if let Error::Truncated { message, capacity, .. } = error {
                (*place).olen = message.len - capacity;
            }
            let room = self.make_room(place, room);
            give_text(explanation(error).as_bytes(), (*place).err_data.cast(), room)
        }
    }

    /// Like [`ErrorWriter::describe`], for `FI_SOURCE_ERR`, whose data is the sender's address.
    ///
    /// # Safety
    /// The same.
    #[cold]
    unsafe fn give_sender(
        &mut self,
        address: &Address,
        place: *mut fi_cq_err_entry,
        room: usize,
    ) -> usize {
        // SAFETY: as the caller promises.
        unsafe {
            ((*place).err, (*place).prov_errno) = (FI_EADDRNOTAVAIL, FI_EADDRNOTAVAIL);
            let size = self.make_room(place, room).min(Address::LEN);
            (*place).err_data.copy_from(address.to_bytes().as_ptr().cast(), size);
            size
        }
    }

    /// Lends the entry a place for its data unless it has one, and gives the room there.
    ///
    /// # Safety
    /// `place` is an error entry.
    unsafe fn make_room(&mut self, place: *mut fi_cq_err_entry, room: usize) -> usize {
        // SAFETY: as the caller promises.
        unsafe {
            if !(*place).err_data.is_null() {
                return room;
            }
            (*place).err_data = self.data.as_mut_ptr().cast();
        }
        MAX_ERROR_TEXT
    }
}
