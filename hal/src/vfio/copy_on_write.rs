//! Which pages must be pinned for writing, so that a device which only reads them stays current.
//!
//! Before Linux 6.2, a read-only pin takes whichever page is there, such as the shared page of
//! zeros. The host's next write goes to a copy, and the device goes on reading the old one.

use std::ops::Range;

/// Splits `pages` into runs, and says of each whether a write would copy it.
///
/// `maps` is the text of `/proc/self/maps`. What it does not list counts as read-only.
pub(super) fn runs(maps: &str, pages: Range<usize>) -> Vec<(Range<usize>, bool)> {
    let (mut runs, mut next) = (Vec::new(), pages.start);
    for area in maps.lines().filter_map(private_and_writable) {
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

fn private_and_writable(line: &str) -> Option<Range<usize>> {
    let mut words = line.split(' ');
    let (start, end) = words.next()?.split_once('-')?;
    let address = |text| usize::from_str_radix(text, 16).ok();
    let is_copied = matches!(words.next()?.as_bytes(), [_, b'w', _, b'p']);
    is_copied.then_some(address(start)?..address(end)?)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Pages;

    #[test]
    fn only_private_writable_pages_are_copied() {
        let maps = "1000-3000 rw-p 0\n3000-4000 r--p 0\n4000-5000 rw-s 0\n5000-9000 rwxp 0 /a b\n";
        assert_eq!(
            runs(maps, 0x2000..0x6000),
            [(0x2000..0x3000, true), (0x3000..0x5000, false), (0x5000..0x6000, true)]
        );
        assert_eq!(runs("", 0x2000..0x6000), [(0x2000..0x6000, false)]);
    }

    #[test]
    fn the_kernels_own_list_tells_constants_from_fresh_memory() {
        let fresh = Pages::zeroed(1).unwrap();
        let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
        for (at, is_copied) in
            [(fresh.span().start().addr().get(), true), ("constant".as_ptr().addr(), false)]
        {
            assert_eq!(runs(&maps, at..at + 1), [(at..at + 1, is_copied)]);
        }
    }
}
