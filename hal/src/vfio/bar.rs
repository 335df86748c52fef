//! A memory BAR, mapped uncached.

#![allow(unsafe_code)]

use volatile::VolatilePtr;

use crate::{Pages, barrier};

#[derive(Debug)]
pub(super) struct Bar(pub(super) Pages);

impl Bar {
    pub(super) fn len(&self) -> usize {
        self.0.span().size()
    }

    #[inline]
    pub(super) fn read32(&self, offset: usize) -> u32 {
        let value = self.register(offset).map_or(u32::MAX, VolatilePtr::read);
        barrier::from_device();
        u32::from_be(value)
    }

    /// Stores `value`, a `u32` or `u64` that is big-endian already.
    #[inline]
    pub(super) fn write<T: Copy>(&self, offset: usize, value: T) {
        barrier::to_device();
        if let Some(register) = self.register(offset) {
            register.write(value);
        }
    }

    #[inline]
    fn register<T>(&self, offset: usize) -> Option<VolatilePtr<'_, T>> {
        (offset < self.len() && offset.is_multiple_of(size_of::<T>())).then(|| {
            let place = self.0.span().part(offset, size_of::<T>()).start().cast();
            // SAFETY: the word is aligned, lies in the mapping that `self`
            // borrows, and is only ever reached by volatile accesses.
            unsafe { VolatilePtr::new(place) }
        })
    }
}
