//! Handing a buffer out to the messages of a receive for many.

use super::Buffer;

/// Cuts a buffer into pieces that each have their bytes to themselves.
pub(crate) struct Cutter {
    /// Only its bytes from `used` on are still its own, and they are never read through it.
    whole: Buffer,
    used: usize,
}

impl Cutter {
    /// Pieces begin at multiples of this, and take at least as much.
    const GRAIN: usize = 8;

    pub(crate) fn new(whole: Buffer) -> Self {
        // A piece that is posted is a whole of its own, so that `Buffer::reclaim` gives it back.
        Self { whole: whole.into_sole_piece(), used: 0 }
    }

    pub(crate) fn is_unused(&self) -> bool {
        self.used == 0
    }

    pub(crate) fn left(&self) -> usize {
        self.whole.size() - self.used
    }

    /// A piece of no bytes, which takes no room.
    pub(crate) fn stub(&mut self) -> Buffer {
        self.whole.view(self.used..self.used)
    }

    /// The next `len` bytes, or as many as are left.
    pub(crate) fn cut(&mut self, len: usize) -> Buffer {
        let len = len.min(self.left());
        let piece = self.whole.view(self.used..self.used + len);
        self.used += len.max(1).next_multiple_of(Self::GRAIN).min(self.left());
        piece
    }
}
