//! Showing a tag as the program that made it knows it.

use std::ops::Range;

use serde::{Deserialize, Serialize};

/// Some bits of a tag, and what a runtime calls them. See [`crate::Builder::tag_fields`].
///
/// ```
/// use tagwire::inspect::TagField;
///
/// let builder = tagwire::Endpoint::builder().tag_fields([
///     TagField::new("channel", 32..40).naming(0, "control"),
///     TagField::new("step", 0..32),
/// ]);
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[must_use]
pub struct TagField {
    name: String,
    mask: u64,
    is_signed: bool,
    /// An empty name leaves the field out.
    names: Vec<(i64, String)>,
}

impl TagField {
    /// An unsigned number in these `bits`, counted from the lowest.
    pub fn new(name: &str, bits: Range<u32>) -> Self {
        let mask = (0..u64::BITS).filter(|bit| bits.contains(bit)).map(|bit| 1 << bit).sum();
        Self { name: name.into(), mask, is_signed: false, names: Vec::new() }
    }

    /// Its top bit is a sign.
    pub fn signed(self) -> Self {
        Self { is_signed: true, ..self }
    }

    /// Shows this `value` as `name`.
    pub fn naming(mut self, value: i64, name: &str) -> Self {
        self.names.push((value, name.into()));
        self
    }

    /// Leaves the field out where it is 0.
    pub fn unless_zero(self) -> Self {
        self.naming(0, "")
    }

    pub(super) fn name(&self) -> &str {
        &self.name
    }

    pub(super) fn mask(&self) -> u64 {
        self.mask
    }

    /// Whether tags that differ in these `bits` are for different purposes, such as a program's
    /// own messages and those of a collective.
    pub(super) fn sets_apart(&self, bits: u64) -> bool {
        let sign = self.mask & !(self.mask >> 1);
        (self.is_signed && bits & sign != 0) || self.names.iter().any(|(_, name)| name.is_empty())
    }

    /// The field of a `tag` whose `ignored` bits may be anything, unless it is left out.
    pub(super) fn show(&self, tag: u64, ignored: u64) -> Option<String> {
        let (above, below) = (self.mask.leading_zeros(), self.mask.trailing_zeros());
        let top = (tag & self.mask).unbounded_shl(above);
        let value = match self.is_signed {
            true => i128::from((top as i64).unbounded_shr(above + below)),
            false => top.unbounded_shr(above + below).into(),
        };
        match self.names.iter().find(|(named, _)| i128::from(*named) == value) {
            Some((_, name)) if name.is_empty() => None,
            _ if ignored & self.mask != 0 => Some(format!("any {}", self.name)),
            Some((_, name)) => Some(format!("{} {name}", self.name)),
            None => Some(format!("{} {value}", self.name)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fields_of_any_width_show_their_own_bits() {
        let show = |field: TagField, tag, ignored| field.show(tag, ignored).unwrap_or_default();
        let step = || TagField::new("step", 4..12);
        assert_eq!(show(step(), 0xf_fef, 0), "step 254");
        assert_eq!(show(step().signed(), 0xfe0, 0), "step -2");
        assert_eq!(show(step().signed().naming(-2, "last"), 0xfe0, 0xf), "step last");
        assert_eq!(show(step(), 0, 0x10), "any step");
        assert_eq!(show(step().unless_zero(), 0xf00f, 0), "");
        assert_eq!(show(TagField::new("all", 0..99), u64::MAX, 0), format!("all {}", u64::MAX));
        assert_eq!(show(TagField::new("none", 70..80).signed(), u64::MAX, 0), "none 0");
    }
}
