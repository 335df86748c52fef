//! Copies of payload, each for where its bytes come from and go to.
//!
//! The C library is tuned for memory that one core owns. It moves short runs with masked
//! stores, which later loads must wait for, and long ones with a string instruction, which
//! fetches lines from another core or from memory a few at a time.

#![allow(unsafe_code)]

use std::arch::asm;
use std::ptr;

const WORD: usize = 8;
const LINE: usize = 64;
/// From this length on, the lines are fetched ahead of the copy, by this much.
const LONG: usize = 2048;
const AHEAD: usize = 2048;
/// Below this, the detour through memory adds more to the latency than it saves.
#[cfg(target_arch = "x86_64")]
const STREAMED: usize = 16 << 10;

/// A word at any address. A volatile access to it is neither split nor joined to its neighbours.
#[derive(Clone, Copy)]
#[repr(C, packed)]
pub(crate) struct Unaligned(pub(crate) u64);

/// Starts to fetch a cache line, to be read or to be `written`. Any address will do.
#[inline(always)]
pub(crate) fn prefetch(line: *const u8, written: bool) {
    macro_rules! hint {
        ($instruction:literal) => {
            // SAFETY: a prefetch changes no register and no memory, and never faults.
            unsafe { asm!($instruction, in(reg) line, options(nostack, readonly, preserves_flags)) }
        };
    }
    #[cfg(target_arch = "x86_64")]
    if written {
        hint!("prefetchw [{}]")
    } else {
        hint!("prefetcht0 [{}]")
    }
    #[cfg(target_arch = "aarch64")]
    if written { hint!("prfm pstl1keep, [{}]") } else { hint!("prfm pldl1keep, [{}]") }
}

/// # Safety
/// As for [`ptr::copy`]. If the two overlap, the bytes that result are not specified.
#[inline(always)]
pub(crate) unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: each piece lies within the `len` bytes.
    unsafe {
        match len.wrapping_sub(WORD) {
            ..=8 => copy_both_ends::<u64>(from, to, len),
            9..=24 => copy_both_ends::<u128>(from, to, len),
            25..=56 => copy_both_ends::<[u128; 2]>(from, to, len),
            _ => copy_any(from, to, len),
        }
    }
}

/// Like [`copy`]. From two words to four, it loads a word at a time.
///
/// # Safety
/// As for [`copy`].
#[inline(always)]
pub(crate) unsafe fn copy_words(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: each piece lies within the `len` bytes, and needs no alignment.
    unsafe {
        if !(2 * WORD..=4 * WORD).contains(&len) {
            return copy(from, to, len);
        }
        for offset in [0, WORD, len - 2 * WORD, len - WORD] {
            to.add(offset)
                .cast::<Unaligned>()
                .write(from.add(offset).cast::<Unaligned>().read_volatile());
        }
    }
}

/// # Safety
/// As for [`copy`], and `len` is from one `T` to two.
#[inline(always)]
unsafe fn copy_both_ends<T>(from: *const u8, to: *mut u8, len: usize) {
    for offset in [0, len - size_of::<T>()] {
        // SAFETY: as the caller promises.
        unsafe {
            to.add(offset)
                .cast::<T>()
                .write_unaligned(from.add(offset).cast::<T>().read_unaligned())
        };
    }
}

/// # Safety
/// As for [`copy`].
unsafe fn copy_any(from: *const u8, to: *mut u8, len: usize) {
    let whole = if len < LONG { 0 } else { len - len % LINE };
    let fetch = |offset| {
        prefetch(from.wrapping_add(offset), false);
        prefetch(to.wrapping_add(offset), true);
    };
    (0..whole.min(AHEAD)).step_by(LINE).for_each(fetch);
    // SAFETY: each piece lies within the `len` bytes.
    unsafe {
        for offset in (0..whole).step_by(LINE) {
            if offset + AHEAD < whole {
                fetch(offset + AHEAD);
            }
            ptr::copy(from.add(offset), to.add(offset), LINE);
        }
        ptr::copy(from.add(whole), to.add(whole), len - whole);
    }
}

/// Like [`copy`], for bytes that another core reads next. A long run goes past the caches,
/// because that core gets it sooner from memory than from this one's.
///
/// # Safety
/// As for [`copy`].
#[inline(always)]
pub(crate) unsafe fn copy_away(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: as the caller promises.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        if len >= STREAMED {
            return stream(from, to, len);
        }
        copy(from, to, len);
    }
}

/// # Safety
/// As for [`copy`], and `len` is a line at least.
#[cfg(target_arch = "x86_64")]
unsafe fn stream(from: *const u8, to: *mut u8, len: usize) {
    use std::arch::x86_64::{__m128i, _mm_sfence, _mm_stream_si128};

    let first = to.addr().wrapping_neg() % LINE;
    let end = len - (len - first) % LINE;
    // SAFETY: each piece lies within the `len` bytes, and those that are streamed to are
    // aligned. The fence orders them before whatever this thread does next.
    unsafe {
        ptr::copy(from, to, first);
        ptr::copy(from.add(end), to.add(end), len - end);
        for line in (first..end).step_by(LINE) {
            prefetch(from.wrapping_add(line + AHEAD), false);
            let parts = from.add(line).cast::<[__m128i; 4]>().read_unaligned();
            for (number, part) in parts.into_iter().enumerate() {
                _mm_stream_si128(to.add(line).cast::<__m128i>().add(number), part);
            }
        }
        _mm_sfence();
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_copy_of_any_length_and_alignment_moves_its_bytes_and_no_others() {
        let source: Vec<u8> = (0..17_000).map(|at| (at % 251 + 1) as u8).collect();
        let lens = (0..=70).chain([2047, 2048, 2111, 4159, 16_383, 16_384, 16_447]);
        for (len, offset) in lens.flat_map(|len| (0..=64).map(move |offset| (len, offset))) {
            for copy in [super::copy, super::copy_away, super::copy_words] {
                let (mut seen, mut wanted) = (vec![0; len + 130], vec![0; len + 130]);
                // SAFETY: both have the bytes.
                unsafe { copy(source[3..].as_ptr(), seen[offset..].as_mut_ptr(), len) };
                wanted[offset..][..len].copy_from_slice(&source[3..][..len]);
                assert!(seen == wanted, "{len} bytes at {offset}");
            }
        }
    }
}
