//! What crosses to and from C: results, arrays and text.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::errno::{Errno, Result, refuse};
use crate::sys::*;

/// Runs a call that returns a count. No panic leaves it.
#[inline(always)]
pub fn counted(call: impl FnOnce() -> Result<usize>) -> isize {
    // The result passes through memory, where a value of several fields would stall its reader.
    let call = || call().map_or_else(|Errno(number)| -(number as isize), |count| count as isize);
    catch_unwind(AssertUnwindSafe(call)).unwrap_or(-(FI_EOTHER as isize))
}

/// Runs a call that returns only whether it worked. No panic leaves it.
pub fn status(call: impl FnOnce() -> Result) -> c_int {
    counted(|| call().map(|()| 0)) as c_int
}

/// Where the library that holds `address` is loaded, or null.
pub fn library_of(address: *const c_void) -> *mut c_void {
    // SAFETY: all zeros are a valid `Dl_info`, and `dladdr` takes any address.
    unsafe {
        let mut found: libc::Dl_info = std::mem::zeroed();
        libc::dladdr(address, &raw mut found);
        found.dli_fbase
    }
}

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// # Safety
/// Unless `count` is 0, that many values lie at `start`.
#[inline]
pub unsafe fn array<'a, T>(start: *const T, count: usize) -> &'a [T] {
    // SAFETY: as the caller promises.
    if count == 0 { &[] } else { unsafe { std::slice::from_raw_parts(start, count) } }
}

/// # Safety
/// `pointer` is null or valid.
pub unsafe fn given<'a, T>(pointer: *const T) -> Result<&'a T> {
    // SAFETY: as the caller promises.
    unsafe { pointer.as_ref() }.ok_or_else(|| refuse(FI_EINVAL, "an argument is a null pointer"))
}

/// Copies as much of `bytes` as there is `room` for, and sets that to their whole length.
///
/// # Safety
/// `place` is null, or has `*room` bytes.
pub unsafe fn give_bytes(bytes: &[u8], place: *mut u8, room: *mut usize) -> Result {
    // SAFETY: as the caller promises.
    unsafe {
        let room_given = *given(room)?;
        let fit = if place.is_null() { 0 } else { bytes.len().min(room_given) };
        place.copy_from(bytes.as_ptr(), fit);
        room.write(bytes.len());
        if fit == bytes.len() { Ok(()) } else { Err(Errno(FI_ETOOSMALL)) }
    }
}

/// Copies as much of `text` as fits before a NUL, and says how many bytes that took.
///
/// # Safety
/// `place` is null, or has `room` bytes.
pub unsafe fn give_text(text: &[u8], place: *mut c_char, room: usize) -> usize {
    if place.is_null() || room == 0 {
        return 0;
    }
    let fit = text.len().min(room - 1);
    // SAFETY: that is within `room`.
    unsafe {
        place.copy_from(text.as_ptr().cast(), fit);
        place.add(fit).write(0);
    }
    fit + 1
}

/// `fi_cq_strerror` and `fi_eq_strerror`. An error's data is its text, unless it is a sender's
/// address.
pub unsafe extern "C" fn explain<Handle>(
    _: *mut Handle,
    number: c_int,
    data: *const c_void,
    place: *mut c_char,
    room: usize,
) -> *const c_char {
    // SAFETY: by the contract, `data` is null or what an error entry gave.
    unsafe {
        let has_text = !data.is_null() && !matches!(number, FI_ENOMSG | FI_EADDRNOTAVAIL);
        let text = if has_text { data.cast() } else { fi_strerror(number) };
        if give_text(CStr::from_ptr(text).to_bytes(), place, room) > 0 { place } else { text }
    }
}

/// Fills a slot of a table with a call that is not supported. It takes a `_` for each argument.
macro_rules! unsupported {
    ($($argument:tt)*) => {{
        extern "C" fn answer() -> isize {
            -($crate::sys::FI_ENOSYS as isize)
        }
        // SAFETY: only C calls it. There a caller clears its own arguments away, and finds an
        // `int` in the low half of the register that this sets.
        Some(unsafe {
            std::mem::transmute::<extern "C" fn() -> isize, unsafe extern "C" fn($($argument),*) -> _>(answer)
        })
    }};
}
pub(crate) use unsupported;
