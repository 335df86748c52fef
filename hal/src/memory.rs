//! Memory that a device or another process may change at any moment.
//!
//! It is never seen through a Rust reference: values are copied in and out, by atomic words or by
//! the copies of [`crate::copy`]. So threads that use it at once get stale bytes, but no data race.

#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::copy::{copy, copy_past_caches, copy_words, prefetch, store_word};
use crate::hand_over;

const WORD: usize = size_of::<u64>();

/// A window on shared memory.
///
/// Every method panics if it would reach outside the window, or if a word is
/// misaligned. Callers check offsets that a device or a peer chose.
#[derive(Clone, Copy, Debug)]
pub struct Span<'a> {
    start: NonNull<u8>,
    len: usize,
    owner: PhantomData<&'a ()>,
}

impl<'a> From<&'a mut [u8]> for Span<'a> {
    #[inline]
    fn from(bytes: &'a mut [u8]) -> Self {
        Self { len: bytes.len(), start: NonNull::from(bytes).cast(), owner: PhantomData }
    }
}

impl<'a> Span<'a> {
    /// A window on `len` bytes at `start`.
    ///
    /// # Safety
    /// The bytes stay mapped for the span's lifetime. They are writable, and
    /// under no reference, wherever the span is used to write.
    #[inline]
    pub unsafe fn from_raw(start: NonNull<u8>, len: usize) -> Self {
        Self { start, len, owner: PhantomData }
    }

    /// The window's size.
    #[inline]
    pub fn size(self) -> usize {
        self.len
    }

    /// The window's first byte.
    #[inline]
    pub fn start(self) -> NonNull<u8> {
        self.start
    }

    /// A part of the window.
    #[inline]
    #[must_use]
    pub fn part(self, offset: usize, len: usize) -> Self {
        assert!(len <= self.len && offset <= self.len - len, "outside the span");
        // SAFETY: the offset is within the window, as just checked.
        Self { start: unsafe { self.start.add(offset) }, len, owner: PhantomData }
    }

    #[inline]
    fn atomics<A>(&self, offset: usize, len: usize) -> &[A] {
        let start = self.part(offset, len).start.cast::<A>();
        assert!(start.is_aligned() && len.is_multiple_of(size_of::<A>()), "a misaligned word");
        // SAFETY: the words are mapped and aligned, and `A` is an atomic
        // integer, which others may change under a shared reference.
        unsafe { std::slice::from_raw_parts(start.as_ptr(), len / size_of::<A>()) }
    }

    /// `N` words, for atomic operations.
    #[inline]
    pub fn words<const N: usize>(self, offset: usize) -> &'a [AtomicU64; N] {
        let words = self.atomics::<AtomicU64>(offset, N * WORD);
        // SAFETY: there are `N` of them, and they stay mapped for the span's lifetime.
        unsafe { &*words.as_ptr().cast() }
    }

    /// Reads a big-endian word.
    #[inline]
    pub fn load_be32(self, offset: usize) -> u32 {
        u32::from_be(self.atomics::<AtomicU32>(offset, 4)[0].load(Ordering::Relaxed))
    }

    /// Writes a big-endian word.
    #[inline]
    pub fn store_be32(self, offset: usize, value: u32) {
        self.atomics::<AtomicU32>(offset, 4)[0].store(value.to_be(), Ordering::Relaxed);
    }

    /// Copies out a descriptor of whole 64-bit words, reading each exactly once.
    #[inline]
    pub fn load<T: FromBytes + IntoBytes>(self, offset: usize) -> T {
        let mut value = T::new_zeroed();
        self.load_into(offset, value.as_mut_bytes());
        value
    }

    /// Like [`Span::load`], into the caller's bytes.
    #[inline]
    fn load_into(self, offset: usize, bytes: &mut [u8]) {
        let words = self.atomics::<AtomicU64>(offset, bytes.len());
        for (place, word) in bytes.as_chunks_mut::<WORD>().0.iter_mut().zip(words) {
            *place = word.load(Ordering::Relaxed).to_ne_bytes();
        }
    }

    /// Copies in a descriptor of whole 64-bit words.
    #[inline]
    pub fn store<T: IntoBytes + Immutable + ?Sized>(self, offset: usize, value: &T) {
        let bytes = value.as_bytes();
        let words = self.atomics::<AtomicU64>(offset, bytes.len());
        for (value, word) in bytes.as_chunks::<WORD>().0.iter().zip(words) {
            word.store(u64::from_ne_bytes(*value), Ordering::Relaxed);
        }
    }

    /// Copies in a ring entry whose last word hands it to the other side.
    #[inline(always)]
    pub fn publish<T: IntoBytes + Immutable>(self, offset: usize, entry: &T) {
        let place = self.part(offset, size_of::<T>());
        let (body, last) = entry.as_bytes().split_at(size_of::<T>() - WORD);
        hand_over::give(
            #[inline(always)]
            || place.store(0, body),
            #[inline(always)]
            || place.store(body.len(), last),
        );
    }

    /// Copies out a ring entry, if its last word says that it is `ready`.
    #[inline]
    pub fn acquire<T: FromBytes + IntoBytes>(
        self,
        offset: usize,
        ready: impl FnOnce([u8; WORD]) -> bool,
    ) -> Option<T> {
        let place = self.part(offset, size_of::<T>());
        let last: [u8; WORD] = place.load(size_of::<T>() - WORD);
        hand_over::take(ready(last), || {
            let mut entry = T::new_zeroed();
            let (body, end) = entry.as_mut_bytes().split_at_mut(size_of::<T>() - WORD);
            place.load_into(0, body);
            end.copy_from_slice(&last);
            entry
        })
    }

    /// Starts to fetch the cache line at `offset`, to be read or to be `written`.
    #[inline]
    pub fn prefetch(self, offset: usize, written: bool) {
        prefetch(self.start.as_ptr().wrapping_add(offset), written);
    }

    /// Copies out payload.
    #[inline]
    pub fn read(self, offset: usize, bytes: &mut [u8]) {
        let source = self.part(offset, bytes.len());
        // SAFETY: the source is mapped, the destination is ours, and any bytes are valid.
        unsafe { copy(source.start.as_ptr(), bytes.as_mut_ptr(), bytes.len()) }
    }

    /// Copies in payload.
    #[inline]
    pub fn write(self, offset: usize, bytes: &[u8]) {
        let target = self.part(offset, bytes.len());
        // SAFETY: the target is writable by `from_raw`'s contract.
        unsafe { copy(bytes.as_ptr(), target.start.as_ptr(), bytes.len()) }
    }

    /// Copies in payload with one store, which a load of the same bytes then need not wait for.
    #[inline]
    pub fn write_word(self, offset: usize, word: [u8; WORD]) {
        let target = self.part(offset, WORD);
        // SAFETY: the target is writable, and needs no alignment.
        unsafe { store_word(target.start.as_ptr(), u64::from_ne_bytes(word)) }
    }

    /// Copies in the whole of `source`.
    #[inline(always)]
    pub fn copy_from(self, offset: usize, source: Span<'_>) {
        let target = self.part(offset, source.len);
        // SAFETY: both are mapped, and the target is writable.
        unsafe { copy(source.start.as_ptr(), target.start.as_ptr(), source.len) }
    }

    /// Like [`Span::copy_from`], for a few bytes that were just written. A load that is wider
    /// than their stores would wait for all earlier ones, cache misses included.
    #[inline(always)]
    pub fn copy_words_from(self, source: Span<'_>) {
        let target = self.part(0, source.len);
        // SAFETY: both are mapped, and the target is writable.
        unsafe { copy_words(source.start.as_ptr(), target.start.as_ptr(), source.len) }
    }

    /// Like [`Span::copy_from`], with stores that go past the caches.
    #[inline]
    pub(crate) fn stream_from(self, source: Span<'_>) {
        let target = self.part(0, source.len);
        // SAFETY: both are mapped, and the target is writable.
        unsafe { copy_past_caches(source.start.as_ptr(), target.start.as_ptr(), source.len) }
    }
}

#[cfg(test)]
mod tests {
    use crate::Pages;

    #[test]
    fn an_entry_is_acquired_only_once_it_is_published() {
        let pages = Pages::zeroed(1).unwrap();
        let ready = |last: [u8; 8]| last[7] == 7;
        assert_eq!(pages.span().acquire::<[u8; 64]>(64, ready), None);
        pages.span().publish(64, &[7u8; 64]);
        assert_eq!(pages.span().acquire(64, ready), Some([7u8; 64]));
    }

    #[test]
    #[should_panic(expected = "outside the span")]
    fn an_offset_that_wraps_is_caught() {
        let _ = Pages::zeroed(1).unwrap().span().part(8, usize::MAX);
    }
}
