//! Big-endian bit fields at fixed offsets.

use core::ops::Range;

/// A run of bits in a layout. Bit 0 is the top bit of byte 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Field {
    /// Bits before the field.
    pub offset: usize,
    /// Bits in the field; 0 for an array that runs to the end of the layout.
    pub width: usize,
}

impl Field {
    /// The offset of the field's first byte.
    pub const fn byte(self) -> usize {
        self.offset / 8
    }

    /// This field of a structure that is itself the field `outer`.
    pub const fn within(self, outer: Self) -> Self {
        Self { offset: outer.offset + self.offset, width: self.width }
    }

    /// The offset of the 32-bit register that holds the field.
    pub const fn register(self) -> usize {
        self.offset / 32 * 4
    }

    /// The field's value, given that of its register.
    pub fn extract(self, register: u32) -> u32 {
        self.in_register().get32(&register.to_be_bytes())
    }

    /// A register with `value` in this field and zeros elsewhere.
    pub fn place(self, value: u32) -> u32 {
        let mut register = [0; 4];
        self.in_register().set(&mut register, value);
        u32::from_be_bytes(register)
    }

    /// Reads a field of up to 64 bits. Bytes past the end of `layout` read as zero.
    pub fn get(self, layout: &[u8]) -> u64 {
        ((self.window(layout) & self.mask()) >> self.shift()) as u64
    }

    /// Reads a field of up to 32 bits.
    pub fn get32(self, layout: &[u8]) -> u32 {
        debug_assert!(self.width <= 32);
        self.get(layout) as u32
    }

    /// Whether any bit of the field is set.
    pub fn is_set(self, layout: &[u8]) -> bool {
        self.get(layout) != 0
    }

    /// Writes a field of up to 64 bits, dropping the bits that it has no room for.
    ///
    /// # Panics
    /// If `layout`, which is the caller's own, is too short.
    pub fn set(self, layout: &mut [u8], value: impl Into<u64>) {
        let value = (u128::from(value.into()) << self.shift()) & self.mask();
        let window = (self.window(layout) & !self.mask() | value).to_be_bytes();
        layout[self.bytes()].copy_from_slice(&window[window.len() - self.bytes().len()..]);
    }

    /// The bytes of a nested structure or array, as far as `layout` has them.
    pub fn of(self, layout: &[u8]) -> &[u8] {
        layout.get(self.clipped(layout.len())).unwrap_or_default()
    }

    /// Like [`Field::of`], for writing.
    pub fn of_mut(self, layout: &mut [u8]) -> &mut [u8] {
        layout.get_mut(self.clipped(layout.len())).unwrap_or_default()
    }

    /// The 64-bit entries of an array field, such as a page list.
    pub fn entries(self, layout: &[u8]) -> impl ExactSizeIterator<Item = u64> {
        self.of(layout).as_chunks().0.iter().map(|entry| u64::from_be_bytes(*entry))
    }

    /// Fills an array field with as many 64-bit entries as `layout` has room for.
    pub fn set_entries(self, layout: &mut [u8], entries: impl IntoIterator<Item = u64>) {
        for (place, entry) in self.of_mut(layout).as_chunks_mut().0.iter_mut().zip(entries) {
            *place = entry.to_be_bytes();
        }
    }

    fn in_register(self) -> Self {
        Self { offset: self.offset % 32, width: self.width }
    }

    fn bytes(self) -> Range<usize> {
        self.byte()..(self.offset + self.width).div_ceil(8)
    }

    fn clipped(self, len: usize) -> Range<usize> {
        self.byte()..if self.width == 0 { len } else { self.bytes().end.min(len) }
    }

    fn window(self, layout: &[u8]) -> u128 {
        self.bytes().fold(0, |bits, at| bits << 8 | u128::from(*layout.get(at).unwrap_or(&0)))
    }

    fn shift(self) -> usize {
        self.bytes().end * 8 - self.offset - self.width
    }

    fn mask(self) -> u128 {
        debug_assert!(self.width <= 64);
        ((1 << self.width) - 1) << self.shift()
    }
}

#[cfg(test)]
mod tests {
    use super::Field;

    #[test]
    fn a_field_changes_its_own_bits_and_no_others() {
        for offset in 0..64 {
            for width in 1..=64 {
                let field = Field { offset, width };
                let mut layout = [0xff; 16];
                field.set(&mut layout, 1u8);
                let cleared = ((1u128 << width) - 2) << (128 - offset - width);
                assert_eq!(u128::from_be_bytes(layout), !cleared, "{field:?}");
                assert_eq!(field.get(&layout), 1, "{field:?}");
            }
        }
    }

    #[test]
    fn reading_past_the_end_gives_nothing() {
        assert_eq!(Field { offset: 8, width: 16 }.get(&[1, 2]), 0x200);
        assert_eq!(Field { offset: 64, width: 0 }.entries(&[1, 2]).len(), 0);
    }
}
