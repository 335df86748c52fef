//! What the two ends of a link have in common: its memory, and a way to reach the other NIC.

use std::fmt::Debug;
use std::sync::Arc;

use tagwire_hal::barrier;

use super::*;

/// Tells a NIC from all others, also from those that have its LID before or after it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct NicId(pub(crate) u64);

/// The other NICs of a subnet. No call waits, and a message may be lost.
pub(crate) trait Neighbours: Debug + Send + Sync {
    /// Ends its sleep.
    fn wake(&self, nic: NicId);
    /// Has it look at its links with the NIC that has `lid`, which has closed one.
    fn tell_of_closing(&self, nic: NicId, lid: u16);
    /// A stopped one is alive.
    fn is_alive(&self, nic: NicId) -> bool;
}

/// How one end has left a link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Closing {
    /// No queue pair needs it. The producer opens another when it has more to send.
    Released = 1,
    /// What was under way on it has failed.
    Broken = 2,
}

/// The memory of one NIC's [`Bell`].
#[derive(Clone, Debug)]
pub(crate) struct BellPage(Window<BELL_BYTES>);

impl BellPage {
    pub(crate) fn new(pages: Pages) -> Self {
        Self(Window::new(pages))
    }

    #[inline]
    pub(crate) fn bell(&self) -> Bell<'_> {
        let span = self.0.span();
        let ([summary], [asleep]) = (span.words(0), span.words(2 * LINE));
        Bell { summary, asleep, words: span.words(4 * LINE) }
    }
}

/// The memory of a link, and the way to its other end. It holds no descriptor.
#[derive(Clone, Debug)]
pub(crate) struct Channel {
    pages: Window<LINK_BYTES>,
    /// A link from a NIC to itself has none.
    neighbours: Option<Arc<dyn Neighbours>>,
    /// A producer does not know it until the consumer has answered.
    other: Option<NicId>,
}

impl Channel {
    /// A channel in [`LINK_BYTES`] of `pages`, for the NIC that opens the link.
    pub(crate) fn new(pages: Pages, neighbours: Option<Arc<dyn Neighbours>>) -> Self {
        Self { pages: Window::new(pages), neighbours, other: None }
    }

    /// The same channel, for the NIC `own` that takes it from `producer`.
    pub(crate) fn accepted(self, own: NicId, producer: NicId) -> Self {
        self.span().store(CONSUMER_ID_AT, &own.0);
        barrier::to_device();
        Self { other: Some(producer), ..self }
    }

    #[inline]
    pub(crate) fn span(&self) -> Span<'_> {
        self.pages.span()
    }

    pub(crate) fn is_loopback(&self) -> bool {
        self.neighbours.is_none()
    }

    fn other(&self) -> NicId {
        barrier::from_device();
        self.other.unwrap_or_else(|| NicId(self.span().load(CONSUMER_ID_AT)))
    }

    /// Takes note of who the consumer is, which has answered.
    pub(super) fn note_answer(&mut self) {
        self.other = Some(self.other());
    }

    /// Whether the other NIC is known to have gone. It takes a system call.
    pub(crate) fn has_lost_other_end(&self) -> bool {
        self.neighbours.as_ref().zip(self.other).is_some_and(|(all, nic)| !all.is_alive(nic))
    }

    pub(super) fn wake_other_end(&self) {
        self.neighbours.iter().for_each(|all| all.wake(self.other()));
    }

    pub(super) fn tell_of_closing(&self, own_lid: u16) {
        self.neighbours.iter().for_each(|all| all.tell_of_closing(self.other(), own_lid));
    }

    /// Says that our end has closed, after all else that it has written.
    pub(super) fn close(&self, word: usize, how: Closing) {
        barrier::to_device();
        self.span().store_be32(word, how as u32);
    }

    /// How the other end has closed. If it has, all that it wrote can be seen.
    pub(super) fn closing(&self, word: usize) -> Option<Closing> {
        let word = self.span().load_be32(word);
        barrier::from_device();
        match word {
            0 => None,
            _ if word == Closing::Released as u32 => Some(Closing::Released),
            _ => Some(Closing::Broken),
        }
    }

    /// Starts to fetch the slots from `next` on.
    #[inline]
    pub(super) fn fetch_ahead(&self, next: u32, written: bool) {
        for step in 0..AHEAD {
            self.span().prefetch(slot_at(next.wrapping_add(step)), written);
        }
    }

    /// Sets our own flag, and says whether that changed it.
    pub(super) fn set_flag(&self, flag: usize, value: u32) -> bool {
        let changed = self.span().load_be32(flag) != value;
        if changed {
            self.span().store_be32(flag, value);
        }
        changed
    }
}
