//! A caller's memory as buffers.

use std::ffi::c_void;

use tagwire::{Buffer, MAX_INJECT};

use crate::boundary::array;
use crate::errno::{Result, require};
use crate::info::{MAX_MESSAGE, MAX_PARTS};
use crate::sys::*;

/// # Safety
/// That of [`Buffer::from_raw_parts`].
#[inline]
pub unsafe fn single(start: *const c_void, len: usize) -> Result<Buffer> {
    let mut start = start.cast_mut().cast::<u8>();
    if start.is_null() || len > u32::MAX as usize {
        std::hint::cold_path();
        require(len <= MAX_MESSAGE, FI_EMSGSIZE, "a buffer is longer than max_msg_size")?;
        require(len == 0 || !start.is_null(), FI_EINVAL, "a buffer is a null pointer")?;
        start = if len == 0 { std::ptr::dangling_mut() } else { start };
    }
    // SAFETY: as the caller promises. It is not null by now, and saying so spares a check.
    unsafe {
        std::hint::assert_unchecked(!start.is_null());
        Ok(Buffer::from_raw_parts(start, len))
    }
}

/// # Safety
/// There are `count` parts, each as [`Buffer::from_raw_parts`] needs it.
#[inline]
pub unsafe fn vector(parts: *const iovec, count: usize) -> Result<Buffer> {
    require(count <= MAX_PARTS, FI_EINVAL, "a vector has at most 1,024 parts")?;
    // SAFETY: as the caller promises.
    unsafe {
        let one = |part: &iovec| single(part.iov_base, part.iov_len);
        match array(parts, count) {
            [] => Ok(Buffer::default()),
            [only] => one(only),
            many => Ok(Buffer::vectored(many.iter().map(one).collect::<Result<Vec<_>>>()?)),
        }
    }
}

/// # Safety
/// `start` is null, or has `len` bytes that outlast the result.
#[inline]
pub unsafe fn slice<'a>(start: *const c_void, len: usize) -> Result<&'a [u8]> {
    require(len == 0 || !start.is_null(), FI_EINVAL, "a buffer is a null pointer")?;
    // SAFETY: as the caller promises.
    Ok(unsafe { array(start.cast(), len) })
}

pub fn len(buffer: &Buffer) -> usize {
    buffer.parts().iter().map(|part| part.len()).sum()
}

fn require_injectable(len: usize) -> Result {
    require(len <= MAX_INJECT, FI_EMSGSIZE, "an inject takes at most inject_size bytes; send it")
}

/// A copy, so that the caller has its memory back at once.
#[cold]
pub fn injected(buffer: Buffer) -> Result<Buffer> {
    require_injectable(len(&buffer)).map(|()| buffer.into_vec().into())
}

/// Like [`injected`], for a slice.
pub fn copy_of(bytes: &[u8]) -> Result<Buffer> {
    require_injectable(bytes.len()).map(|()| bytes.to_vec().into())
}
