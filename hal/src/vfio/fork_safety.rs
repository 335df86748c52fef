//! Keeping mapped pages with the parent across a fork, on kernels that do not do so themselves.
//!
//! Before Linux 5.9, a fork shares pinned pages with the child. The parent's next write then gives
//! it a copy, while the device keeps the original. So there, a child gets no page that is mapped.

#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ops::Range;

use rustix::mm::{Advice, madvise};

use crate::fork::without_forks;

const COPIES_PINNED_PAGES: (u32, u32) = (5, 9);

/// The mapped addresses, by IOVA. Mappings may share pages.
#[derive(Default)]
pub(super) struct ForkSafety(BTreeMap<u64, Range<usize>>);

impl ForkSafety {
    /// One for a kernel of this `release`, if that needs it.
    pub(super) fn for_kernel(release: &str) -> Option<Self> {
        let mut numbers =
            release.split(|next: char| !next.is_ascii_digit()).map_while(|it| it.parse().ok());
        (numbers.next().zip(numbers.next()) < Some(COPIES_PINNED_PAGES)).then(Self::default)
    }

    /// To be called before the pages are pinned.
    pub(super) fn add(&mut self, iova: u64, pages: Range<usize>) -> std::io::Result<()> {
        advise(&pages, Advice::LinuxDontFork)?;
        self.0.insert(iova, pages);
        Ok(())
    }

    pub(super) fn remove(&mut self, iova: u64) {
        let Some(freed) = self.0.remove(&iova) else { return };
        let shared = self.0.values().filter(|it| it.start < freed.end && freed.start < it.end);
        // The advice only fails for pages that are gone.
        without_forks(|| {
            _ = advise(&freed, Advice::LinuxDoFork);
            shared.for_each(|pages| _ = advise(pages, Advice::LinuxDontFork));
        });
    }
}

fn advise(pages: &Range<usize>, on_forks: Advice) -> std::io::Result<()> {
    // SAFETY: advice about forks changes no byte and no mapping of this process.
    Ok(unsafe { madvise(std::ptr::without_provenance_mut(pages.start), pages.len(), on_forks) }?)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Pages;

    #[test]
    fn on_an_old_kernel_a_child_lacks_a_page_until_its_last_mapping_ends() {
        assert!(
            ["5.9.0", "5.14.0-70.el9", "6.1.0"]
                .map(ForkSafety::for_kernel)
                .iter()
                .all(Option::is_none)
        );
        let mut safety = ForkSafety::for_kernel("4.18.0-553.el8").unwrap();
        let page = rustix::param::page_size();
        let memory = Pages::zeroed(2 * page).unwrap().inheritable().unwrap();
        let at = |number| memory.span().start().addr().get() + number * page;
        let child_has = |expected: [bool; 2]| {
            let is_mapped = |number| advise(&(at(number)..at(number + 1)), Advice::Normal).is_ok();
            crate::fork::holds_in_child(|| [0, 1].map(is_mapped) == expected)
        };
        safety.add(1, at(0)..at(2)).unwrap();
        safety.add(2, at(1)..at(2)).unwrap();
        assert!(child_has([false, false]));
        safety.remove(1);
        assert!(child_has([true, false]));
        safety.remove(2);
        assert!(child_has([true, true]));
    }
}
