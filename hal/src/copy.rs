//! Copies of payload, each for where its bytes come from and go to.
//!
//! The C library is tuned for memory that one core owns. It moves short runs with masked
//! stores, which later loads must wait for, and long ones with a string instruction, which is
//! several times slower on lines that another core has, or that are not aligned.
//!
//! A device, a peer or another thread may touch either end meanwhile. In Rust that would be a data
//! race, and Rust has no atomic copy. So every access here is made in assembly, where it is as
//! good as a relaxed atomic access to each byte.

#![allow(unsafe_code)]

use std::arch::asm;

const WORD: usize = 8;
const LINE: usize = 64;
/// From this length on, the C library may use its string instruction.
#[cfg(target_arch = "x86_64")]
const LONG: usize = 2048;
/// How far ahead a long copy fetches its source. The processor stops at the end of each page.
#[cfg(target_arch = "x86_64")]
const AHEAD: usize = 2048;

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
/// The word at `to`, which needs no alignment, can be written.
#[inline]
pub(crate) unsafe fn store_word(to: *mut u8, word: u64) {
    // SAFETY: as the caller promises.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("mov [{}], {}", in(reg) to, in(reg) word, options(nostack, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        asm!("str {1}, [{0}]", in(reg) to, in(reg) word, options(nostack, preserves_flags));
    }
}

/// Copies one register of the given class, from `$from` to `$to`, each plus `$index + $offset`.
macro_rules! copy_register {
    ($from:expr, $to:expr, $index:expr, $offset:expr, $x86:literal $x86_class:ident, $arm:literal $arm_class:ident) => {{
        #[cfg(target_arch = "x86_64")]
        asm!(
            concat!($x86, " {value}, [{from} + {index} + {offset}]"),
            concat!($x86, " [{to} + {index} + {offset}], {value}"),
            from = in(reg) $from, to = in(reg) $to, index = in(reg) $index, offset = const $offset,
            value = out($x86_class) _, options(nostack, preserves_flags),
        );
        #[cfg(target_arch = "aarch64")]
        asm!(
            concat!("ldr {value", $arm, "}, [{from}]"),
            concat!("str {value", $arm, "}, [{to}]"),
            from = in(reg) $from.add($index).offset($offset),
            to = in(reg) $to.add($index).offset($offset),
            value = out($arm_class) _, options(nostack, preserves_flags),
        );
    }};
}

/// # Safety
/// As for [`copy`], for the word at `index + OFFSET`.
#[inline]
unsafe fn copy_word<const OFFSET: isize>(from: *const u8, to: *mut u8, index: usize) {
    // SAFETY: as the caller promises.
    unsafe { copy_register!(from, to, index, OFFSET, "mov" reg, ":x" reg) }
}

/// # Safety
/// As for [`copy`], for the 16 bytes at `index + OFFSET`.
#[inline]
unsafe fn copy_vector<const OFFSET: isize>(from: *const u8, to: *mut u8, index: usize) {
    // SAFETY: as the caller promises.
    unsafe { copy_register!(from, to, index, OFFSET, "movups" xmm_reg, ":q" vreg) }
}

/// The C library's copy, called where the compiler cannot see it.
///
/// # Safety
/// As for [`copy`].
#[inline]
unsafe fn memmove(from: *const u8, to: *mut u8, len: usize) {
    let function = libc::memmove as *const ();
    // SAFETY: this is a call by the C convention, with the arguments that the caller answers for.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("call {}", in(reg) function, in("rdi") to, in("rsi") from, in("rdx") len, clobber_abi("C"));
        #[cfg(target_arch = "aarch64")]
        asm!("blr {}", in(reg) function, in("x0") to, in("x1") from, in("x2") len, clobber_abi("C"));
    }
}

/// # Safety
/// `len` bytes at `from` can be read, and as many at `to` written. If the two overlap, the bytes
/// that result are not specified.
#[inline(always)]
pub(crate) unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: each piece lies within the `len` bytes.
    unsafe {
        match len.wrapping_sub(WORD) {
            ..=8 => {
                copy_word::<0>(from, to, 0);
                copy_word::<-8>(from, to, len);
            }
            9..=24 => {
                copy_vector::<0>(from, to, 0);
                copy_vector::<-16>(from, to, len);
            }
            25..=56 => copy_ends_of_line(from, to, 0, len),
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
    // SAFETY: each piece lies within the `len` bytes.
    unsafe {
        if !(2 * WORD..=4 * WORD).contains(&len) {
            return copy(from, to, len);
        }
        copy_word::<0>(from, to, 0);
        copy_word::<8>(from, to, 0);
        copy_word::<-16>(from, to, len);
        copy_word::<-8>(from, to, len);
    }
}

/// # Safety
/// As for [`copy`], for the bytes from `start` to `end`, which are from half a line to a whole one.
#[inline]
unsafe fn copy_ends_of_line(from: *const u8, to: *mut u8, start: usize, end: usize) {
    // SAFETY: as the caller promises.
    unsafe {
        copy_vector::<0>(from, to, start);
        copy_vector::<16>(from, to, start);
        copy_vector::<-32>(from, to, end);
        copy_vector::<-16>(from, to, end);
    }
}

/// # Safety
/// As for [`copy`].
unsafe fn copy_any(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: as the caller promises, and the processor has been asked.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        if len >= LONG && is_x86_feature_detected!("avx") {
            // After a short source come lines that another core may be about to write.
            return match len < 8 * AHEAD {
                true => copy_by_avx::<0>(from, to, len),
                false => copy_by_avx::<AHEAD>(from, to, len),
            };
        }
        memmove(from, to, len);
    }
}

/// It fetches the source `DISTANCE` bytes ahead, unless that is 0.
///
/// # Safety
/// As for [`copy`], `len` is [`LONG`] at least, and the processor has AVX.
#[cfg(target_arch = "x86_64")]
unsafe fn copy_by_avx<const DISTANCE: usize>(from: *const u8, to: *mut u8, len: usize) {
    const STEP: usize = 4 * LINE;
    let first = to.addr().wrapping_neg() % LINE;
    let end = len - (len - first) % STEP;
    // SAFETY: each piece lies within the `len` bytes, and those of the loop are stored aligned.
    unsafe {
        copy_ends_of_line(from, to, 0, LINE);
        asm!(
            "2:",
            ".if {ahead}",
            "prefetcht0 [rsi + rdx + {ahead}]", "prefetcht0 [rsi + rdx + {ahead} + 64]",
            "prefetcht0 [rsi + rdx + {ahead} + 128]", "prefetcht0 [rsi + rdx + {ahead} + 192]",
            ".endif",
            "vmovups ymm0, [rsi + rdx]", "vmovups ymm1, [rsi + rdx + 32]",
            "vmovups ymm2, [rsi + rdx + 64]", "vmovups ymm3, [rsi + rdx + 96]",
            "vmovaps [rdi + rdx], ymm0", "vmovaps [rdi + rdx + 32], ymm1",
            "vmovaps [rdi + rdx + 64], ymm2", "vmovaps [rdi + rdx + 96], ymm3",
            "vmovups ymm0, [rsi + rdx + 128]", "vmovups ymm1, [rsi + rdx + 160]",
            "vmovups ymm2, [rsi + rdx + 192]", "vmovups ymm3, [rsi + rdx + 224]",
            "vmovaps [rdi + rdx + 128], ymm0", "vmovaps [rdi + rdx + 160], ymm1",
            "vmovaps [rdi + rdx + 192], ymm2", "vmovaps [rdi + rdx + 224], ymm3",
            "add rdx, {step}", "jnz 2b", "vzeroupper",
            ahead = const DISTANCE, step = const STEP, in("rsi") from.add(end), in("rdi") to.add(end),
            in("rdx") first.wrapping_sub(end), clobber_abi("C"), options(nostack),
        );
        for done in (end..len).step_by(LINE) {
            let stop = len.min(done + LINE);
            copy_ends_of_line(from, to, stop - LINE, stop);
        }
    }
}

/// Like [`copy`], with streaming stores where the processor has them.
///
/// # Safety
/// As for [`copy`].
#[inline(always)]
pub(crate) unsafe fn copy_past_caches(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: as the caller promises.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        if len >= LINE {
            return stream(from, to, len);
        }
        copy(from, to, len);
    }
}

/// # Safety
/// As for [`copy`], and `len` is a line at least.
#[cfg(target_arch = "x86_64")]
unsafe fn stream(from: *const u8, to: *mut u8, len: usize) {
    let first = to.addr().wrapping_neg() % LINE;
    let end = len - (len - first) % LINE;
    // SAFETY: each piece lies within the `len` bytes, and those that are streamed to are
    // aligned. The fence orders them before whatever this thread does next.
    unsafe {
        memmove(from, to, first);
        memmove(from.add(end), to.add(end), len - end);
        for line in (first..end).step_by(LINE) {
            prefetch(from.wrapping_add(line + AHEAD), false);
            asm!(
                "movups {a}, [{from}]", "movups {b}, [{from} + 16]",
                "movups {c}, [{from} + 32]", "movups {d}, [{from} + 48]",
                "movntps [{to}], {a}", "movntps [{to} + 16], {b}",
                "movntps [{to} + 32], {c}", "movntps [{to} + 48], {d}",
                from = in(reg) from.add(line), to = in(reg) to.add(line),
                a = out(xmm_reg) _, b = out(xmm_reg) _, c = out(xmm_reg) _, d = out(xmm_reg) _,
                options(nostack, preserves_flags),
            );
        }
        std::arch::x86_64::_mm_sfence();
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_copy_of_any_length_and_alignment_moves_its_bytes_and_no_others() {
        let source: Vec<u8> = (0..17_000).map(|at| (at % 251 + 1) as u8).collect();
        let lens = (0..=70).chain([2047, 2048, 2111, 4159, 16_383, 16_384, 16_447]);
        for (len, offset) in lens.flat_map(|len| (0..=64).map(move |offset| (len, offset))) {
            for copy in [super::copy, super::copy_past_caches, super::copy_words] {
                let (mut seen, mut wanted) = (vec![0; len + 130], vec![0; len + 130]);
                // SAFETY: both have the bytes.
                unsafe { copy(source[3..].as_ptr(), seen[offset..].as_mut_ptr(), len) };
                wanted[offset..][..len].copy_from_slice(&source[3..][..len]);
                assert!(seen == wanted, "{len} bytes at {offset}");
            }
        }
    }
}
