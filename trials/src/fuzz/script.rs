//! A fuzzer's input, read as a series of choices. Past its end, all are zero.

pub(super) struct Script<'a>(pub(super) &'a [u8]);

impl<'a> Script<'a> {
    pub(super) fn is_over(&self) -> bool {
        self.0.is_empty()
    }

    /// Up to `len` bytes.
    pub(super) fn bytes(&mut self, len: usize) -> &'a [u8] {
        self.0.split_off(..len.min(self.0.len())).unwrap_or_default()
    }

    pub(super) fn byte(&mut self) -> u8 {
        self.bytes(1).first().copied().unwrap_or(0)
    }

    pub(super) fn flag(&mut self) -> bool {
        self.byte() % 2 == 1
    }

    /// A number below `bound`, which is at most 65,536.
    pub(super) fn below(&mut self, bound: usize) -> usize {
        let high = if bound > 256 { self.byte() } else { 0 };
        usize::from(u16::from_be_bytes([high, self.byte()])) % bound
    }

    pub(super) fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    /// Any number, but mostly a small one.
    pub(super) fn number(&mut self) -> u64 {
        match self.byte() {
            byte @ ..0xf0 => (byte % 8).into(),
            0xff => u64::MAX,
            byte => {
                let digits = self.bytes(usize::from(byte % 8) + 1);
                digits.iter().fold(0, |number, &digit| number << 8 | u64::from(digit))
            }
        }
    }

    /// Changes some of `bytes`, or half the time none.
    pub(super) fn damage(&mut self, bytes: &mut [u8]) {
        for _ in 0..self.pick(&[0, 0, 0, 0, 1, 1, 2, 8]) {
            let (at, value) = (self.below(bytes.len().clamp(1, 1 << 16)), self.byte());
            bytes.get_mut(at).into_iter().for_each(|byte| *byte = value);
        }
    }
}
