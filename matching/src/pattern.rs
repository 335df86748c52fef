//! What a message is matched by, and what a receive asks for.

/// The part of a message that matching looks at.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Label {
    /// The sender's tag.
    pub tag: u64,
    /// The sender, and in the top bit [`Label::UNTAGGED`].
    pub source: u32,
}

impl Label {
    /// Marks a message that only a [`Pattern::untagged`] fits.
    pub const UNTAGGED: u32 = 1 << 31;

    #[inline]
    pub(crate) fn and(self, other: Self) -> Self {
        Self { tag: self.tag & other.tag, source: self.source & other.source }
    }

    /// The bits in which two labels are equal.
    #[inline]
    fn same_bits(self, other: Self) -> Self {
        Self { tag: !(self.tag ^ other.tag), source: !(self.source ^ other.source) }
    }
}

/// The messages that a receive can take: those equal to a value under a mask.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pattern {
    /// Zero outside the mask.
    pub(crate) value: Label,
    pub(crate) mask: Label,
}

impl Pattern {
    /// Messages with `tag` in all but the `ignore` bits, from `source` or anyone.
    #[inline]
    pub fn new(tag: u64, ignore: u64, source: Option<u32>) -> Self {
        let mask = Label { tag: !ignore, source: source.map_or(Label::UNTAGGED, |_| u32::MAX) };
        Self { value: Label { tag, source: source.unwrap_or(0) }.and(mask), mask }
    }

    /// Untagged messages, from `source` or anyone.
    #[inline]
    pub fn untagged(source: Option<u32>) -> Self {
        let mut pattern = Self::new(0, u64::MAX, source);
        pattern.value.source |= Label::UNTAGGED;
        pattern
    }

    /// The tag, with its ignored bits clear.
    pub fn tag(&self) -> u64 {
        self.value.tag
    }

    /// The bits of a tag that count.
    pub fn mask(&self) -> u64 {
        self.mask.tag
    }

    /// Whether it is for messages that have a tag.
    pub fn is_tagged(&self) -> bool {
        self.value.source & Label::UNTAGGED == 0
    }

    /// The one sender that will do, if there is one.
    #[inline]
    pub fn source(&self) -> Option<u32> {
        (self.mask.source == u32::MAX).then_some(self.value.source & !Label::UNTAGGED)
    }

    /// Whether a message with `label` fits.
    #[inline]
    pub fn fits(&self, label: Label) -> bool {
        label.and(self.mask) == self.value
    }

    /// Whether some message fits both.
    #[inline]
    pub(crate) fn overlaps(&self, other: &Self) -> bool {
        self.value.and(other.mask) == other.value.and(self.mask)
    }

    /// The narrowest pattern that fits whatever fits either.
    #[inline]
    pub(crate) fn widened(&self, other: &Self) -> Self {
        let mask = self.mask.and(other.mask).and(self.value.same_bits(other.value));
        Self { value: self.value.and(mask), mask }
    }
}
