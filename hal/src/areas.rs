//! This process's memory areas, as the kernel lists them.

use std::ops::Range;

/// One line of `/proc/self/maps`.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Area {
    pub(crate) range: Range<usize>,
    /// Whether it may be written, and a write goes to this process's own copy of a page.
    pub(crate) is_private_and_writable: bool,
    /// Whether it is private and has no rights at all, as the room that a heap will grow into.
    pub(crate) is_reserved: bool,
    /// Whether no file, and no shared memory, lies behind it.
    pub(crate) is_anonymous: bool,
}

/// All of them, in order, or none if `/proc` cannot be read.
pub(crate) fn current() -> Vec<Area> {
    parse(&String::from_utf8_lossy(&std::fs::read("/proc/self/maps").unwrap_or_default()))
}

pub(crate) fn parse(maps: &str) -> Vec<Area> {
    let area = |line: &str| {
        let mut words = line.split(' ');
        let (start, end) = words.next()?.split_once('-')?;
        let address = |text| usize::from_str_radix(text, 16).ok();
        let rights = words.next()?;
        Some(Area {
            range: address(start)?..address(end)?,
            is_private_and_writable: matches!(rights.as_bytes(), [_, b'w', _, b'p']),
            is_reserved: rights == "---p",
            is_anonymous: words.nth(1) == Some("00:00") && words.next() == Some("0"),
        })
    };
    maps.lines().filter_map(area).collect()
}
