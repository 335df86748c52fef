//! Which pages must be pinned for writing, so that a device which only reads them stays current.
//!
//! Before Linux 6.2, a read-only pin takes whichever page is there, such as the shared page of
//! zeros. The host's next write goes to a copy, and the device goes on reading the old one.

use std::ops::Range;

use crate::areas::Area;

/// Splits `pages` into runs, and says of each whether a write would copy it.
///
/// What lies in none of the `areas` counts as read-only.
pub(super) fn runs(areas: &[Area], pages: Range<usize>) -> Vec<(Range<usize>, bool)> {
    let (mut runs, mut next) = (Vec::new(), pages.start);
    for Area { range: area, .. } in areas.iter().filter(|it| it.is_private_and_writable) {
        let run = area.start.max(next)..area.end.min(pages.end);
        if !run.is_empty() {
            runs.push((next..run.start, false));
            next = run.end;
            runs.push((run, true));
        }
    }
    runs.push((next..pages.end, false));
    runs.retain(|(run, _)| !run.is_empty());
    runs
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Pages, areas};

    #[test]
    fn only_private_writable_pages_are_copied() {
        let maps = "1000-3000 rw-p 0\n3000-4000 r--p 0\n4000-5000 rw-s 0\n5000-9000 rwxp 0 /a b\n";
        assert_eq!(
            runs(&areas::parse(maps), 0x2000..0x6000),
            [(0x2000..0x3000, true), (0x3000..0x5000, false), (0x5000..0x6000, true)]
        );
        assert_eq!(runs(&[], 0x2000..0x6000), [(0x2000..0x6000, false)]);
    }

    #[test]
    fn the_kernels_own_list_tells_constants_from_fresh_memory() {
        let fresh = Pages::zeroed(1).unwrap();
        let maps = areas::current();
        for (at, is_copied) in
            [(fresh.span().start().addr().get(), true), ("constant".as_ptr().addr(), false)]
        {
            assert_eq!(runs(&maps, at..at + 1), [(at..at + 1, is_copied)]);
        }
    }
}
