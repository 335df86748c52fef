//! A queue for the data path. With a power of two of slots it takes half of `VecDeque`'s instructions.

/// A queue of plain values, which grows and never shrinks.
#[derive(Debug)]
pub(super) struct Fifo<T> {
    slots: Box<[T]>,
    /// These count for ever, and their low bits choose a slot.
    first: usize,
    end: usize,
}

impl<T> Default for Fifo<T> {
    fn default() -> Self {
        Self { slots: Box::default(), first: 0, end: 0 }
    }
}

impl<T: Copy> Fifo<T> {
    const FIRST_SIZE: usize = 256;

    /// How many values it holds.
    #[inline]
    pub(super) fn len(&self) -> usize {
        self.end - self.first
    }

    /// Whether it holds none.
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.first == self.end
    }

    #[inline]
    fn slot(&self, count: usize) -> usize {
        count & self.slots.len().wrapping_sub(1)
    }

    /// Adds the newest value.
    #[inline(always)]
    pub(super) fn push_back(&mut self, value: T) {
        if self.len() == self.slots.len() {
            self.grow(&{ value });
        }
        self.slots[self.slot(self.end)] = value;
        self.end += 1;
    }

    #[cold]
    #[inline(never)]
    fn grow(&mut self, filler: &T) {
        // Two copies of a full ring have each value wherever one more bit of its count may point.
        self.slots = match self.slots.len() {
            0 => vec![*filler; Self::FIRST_SIZE].into(),
            _ => self.slots.repeat(2).into(),
        };
    }

    /// The oldest value.
    #[inline]
    pub(super) fn front(&self) -> Option<&T> {
        (!self.is_empty()).then(|| &self.slots[self.slot(self.first)])
    }

    /// The value that has `position` older ones before it.
    #[inline]
    pub(super) fn get_mut(&mut self, position: usize) -> Option<&mut T> {
        (position < self.len()).then(|| &mut self.slots[self.slot(self.first + position)])
    }

    /// Takes the oldest value, if it is `wanted`.
    #[inline]
    pub(super) fn pop_front_if(&mut self, wanted: impl FnOnce(&T) -> bool) -> Option<T> {
        let value = *self.front().filter(|value| wanted(value))?;
        self.first += 1;
        Some(value)
    }

    /// Keeps only the oldest `len` values.
    pub(super) fn truncate(&mut self, len: usize) {
        self.end = self.first + len.min(self.len());
    }

    /// The values, oldest first.
    #[inline]
    pub(super) fn iter(&self) -> impl Iterator<Item = &T> {
        (self.first..self.end).map(|count| &self.slots[self.slot(count)])
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn order_survives_growth_at_any_offset() {
        for taken in [0, 1, 255, 256, 700] {
            let mut fifo = super::Fifo::default();
            for value in 0..taken {
                fifo.push_back(value);
                assert_eq!(fifo.pop_front_if(|_| true), Some(value));
            }
            (0..2000).for_each(|value| fifo.push_back(value));
            assert!(
                std::iter::from_fn(|| fifo.pop_front_if(|_| true)).eq(0..2000),
                "after {taken}"
            );
        }
    }
}
