//! How threads enter and leave a biased lock. `trials/tests/models.rs` checks this very file.

use std::sync::PoisonError;

use super::sync::{
    AtomicBool, AtomicUsize, Mutex, MutexGuard, Ordering, STREAK, can_bias, heavy_fence,
    light_fence, pause, this_thread,
};

/// Threads that can ever own the bias. Each keeps its slot for good, because a thread that
/// has lost the bias may set its flag once more before it notices.
const SLOTS: usize = 16;
const NOBODY: usize = 0;

/// The last thread to take the slow path, and how many turns in a row it has had.
#[derive(Default)]
pub(super) struct Streak {
    thread: usize,
    turns: u32,
}

#[derive(Default)]
pub(super) struct Bias {
    /// The owner's thread number, with its slot in the low bits. Only a holder of `slow` sets it.
    owner: AtomicUsize,
    /// Whether each slot's thread is inside.
    inside: [AtomicBool; SLOTS],
    threads: [AtomicUsize; SLOTS],
    slow: Mutex<Streak>,
    /// The thread that holds `slow`.
    holder: AtomicUsize,
}

impl Bias {
    /// Enters, if this thread owns the bias and is not inside already. Gives its flag.
    #[inline]
    pub(super) fn enter_as_owner(&self) -> Option<&AtomicBool> {
        let owner = self.owner.load(Ordering::Relaxed);
        let inside = self.inside.get(owner ^ this_thread())?;
        if inside.load(Ordering::Relaxed) {
            return None;
        }
        inside.store(true, Ordering::Relaxed);
        light_fence();
        if self.owner.load(Ordering::Relaxed) == owner {
            return Some(inside);
        }
        Self::leave_as_owner(inside);
        None
    }

    #[inline]
    pub(super) fn leave_as_owner(inside: &AtomicBool) {
        inside.store(false, Ordering::Release);
    }

    /// Whether this thread is inside, by either path.
    pub(super) fn is_inside(&self) -> bool {
        let thread = this_thread();
        let has_flag = |slot: usize| self.inside[slot].load(Ordering::Relaxed);
        self.holder.load(Ordering::Relaxed) == thread || self.slot_of(thread).is_some_and(has_flag)
    }

    /// Whether no thread seems to be inside. That may change at once.
    pub(super) fn seems_free(&self) -> bool {
        self.holder.load(Ordering::Relaxed) == NOBODY
            && !self.inside.iter().any(|inside| inside.load(Ordering::Relaxed))
    }

    /// Enters by the slow path, which ends any bias. It fails if this thread is inside already.
    pub(super) fn enter(&self) -> Option<MutexGuard<'_, Streak>> {
        if self.is_inside() {
            return None;
        }
        let streak = self.slow.lock().unwrap_or_else(PoisonError::into_inner);
        self.holder.store(this_thread(), Ordering::Relaxed);
        let owner = self.owner.load(Ordering::Acquire);
        if owner != NOBODY {
            self.owner.store(NOBODY, Ordering::Relaxed);
            // After this, the owner has either seen the change or shown us its flag.
            heavy_fence();
            while self.inside[owner % SLOTS].load(Ordering::Acquire) {
                pause();
            }
        }
        Some(streak)
    }

    /// Leaves the slow path. If the thread `may_own` the bias and has earned it, it gets it.
    pub(super) fn leave(&self, mut streak: MutexGuard<'_, Streak>, may_own: bool) {
        let thread = this_thread();
        streak.turns = if streak.thread == thread { streak.turns.saturating_add(1) } else { 1 };
        streak.thread = thread;
        if streak.turns >= STREAK
            && may_own
            && can_bias()
            && let Some(slot) = self.slot_of(thread).or_else(|| self.slot_of(NOBODY))
        {
            self.threads[slot].store(thread, Ordering::Relaxed);
            self.owner.store(thread | slot, Ordering::Relaxed);
        }
        self.holder.store(NOBODY, Ordering::Relaxed);
    }

    /// Ends the bias from inside. The caller touches the value no more.
    pub(super) fn renounce(&self) {
        self.owner.store(NOBODY, Ordering::Release);
    }

    /// Slots are given out in order, so the search ends at the first that is free.
    fn slot_of(&self, thread: usize) -> Option<usize> {
        let threads = self.threads.iter().map(|slot| slot.load(Ordering::Relaxed));
        let (slot, found) = threads.enumerate().find(|&(_, it)| it == thread || it == NOBODY)?;
        (found == thread).then_some(slot)
    }
}
