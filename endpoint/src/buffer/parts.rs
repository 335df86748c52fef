//! Copying into and out of a vectored buffer.

use std::ops::Range;

use super::Buffer;

pub(super) struct Parts {
    /// None of them is vectored.
    pub(super) buffers: Vec<Buffer>,
    /// Where each ends in the whole, so that a long message of many parts needs no scan.
    ends: Vec<usize>,
}

impl Parts {
    pub(super) fn new(buffers: impl Iterator<Item = Buffer>) -> Self {
        let mut end = 0;
        let ended = |buffer: Buffer| {
            end += buffer.len;
            (buffer, end)
        };
        let (buffers, ends) = buffers.map(ended).unzip();
        Self { buffers, ends }
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.ends.last().copied().unwrap_or(0)
    }

    /// The number of each part that `range` covers, and which of its bytes.
    fn locate(ends: &[usize], range: Range<usize>) -> impl Iterator<Item = (usize, Range<usize>)> {
        (ends.partition_point(|&end| end <= range.start)..ends.len()).map_while(move |part| {
            let begin = part.checked_sub(1).map_or(0, |before| ends[before]);
            (begin < range.end).then(|| {
                (part, range.start.saturating_sub(begin)..range.end.min(ends[part]) - begin)
            })
        })
    }

    #[cold]
    pub(super) fn scatter(&mut self, offset: usize, len: usize, copy: &dyn Fn(usize, &mut [u8])) {
        let mut done = 0;
        for (part, range) in Self::locate(&self.ends, offset..offset + len) {
            copy(done, &mut self.buffers[part][range.clone()]);
            done += range.len();
        }
    }

    #[cold]
    pub(super) fn gather<'a>(&self, range: Range<usize>, scratch: &'a mut Vec<u8>) -> &'a [u8] {
        scratch.clear();
        for (part, range) in Self::locate(&self.ends, range) {
            scratch.extend_from_slice(&self.buffers[part][range]);
        }
        scratch
    }
}
