//! A lock that costs its busiest thread no atomic instruction.
//!
//! An ordinary lock makes the CPU wait for all its earlier stores, and on the
//! data path those are cache misses on rings that another core is reading. This
//! one is *biased* to a thread that has taken it many times in a row. That
//! thread only sets and clears a flag. Any other first ends the bias, with a
//! `membarrier` system call that stands in for the fence which the flag lacks.

#![allow(unsafe_code)]

mod bias;
mod sync;

use std::cell::UnsafeCell;
use std::mem::ManuallyDrop;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use self::bias::{Bias, Streak};
use self::sync::{AtomicBool, MutexGuard, Ordering};
use crate::{PerProcess, Process, ProcessLocal, logging};

/// Every lock of this process. An owner notes its entry only in the lock, so logging searches these.
fn all_locks() -> MutexGuard<'static, Vec<Weak<Bias>>> {
    static ALL: PerProcess<Mutex<Vec<Weak<Bias>>>> = PerProcess::new();
    ALL.get().lock().unwrap_or_else(PoisonError::into_inner)
}

/// Whether this thread is inside any [`BiasedLock`].
pub(crate) fn is_inside_any() -> bool {
    all_locks().iter().filter_map(Weak::upgrade).any(|bias| bias.is_inside())
}

/// Why a [`BiasedLock`] cannot be taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LockError {
    /// It was made before a fork, and this is the child.
    Inherited,
    /// This thread holds it already.
    Reentered,
    /// An earlier holder panicked, and may have left the value half changed.
    Poisoned,
}

impl LockError {
    /// The cause and the remedy, for a user.
    pub fn explain(self) -> &'static str {
        match self {
            Self::Inherited => {
                "this endpoint belongs to the process that forked this one; open a new one in the \
                 child"
            }
            Self::Reentered => {
                "an endpoint was used from within one of its own calls, by a signal handler; \
                 move that use out of there"
            }
            Self::Poisoned => {
                "an earlier call panicked inside this endpoint, so messages may be lost; report \
                 that panic"
            }
        }
    }
}

/// Guards a `T` that one thread uses far more than any other. A forked child can
/// neither reach that value nor drop it.
pub struct BiasedLock<T> {
    bias: Arc<Bias>,
    poisoned: AtomicBool,
    process: Process,
    value: ProcessLocal<UnsafeCell<T>>,
}

// SAFETY: the value is given to one thread at a time.
unsafe impl<T: Send> Sync for BiasedLock<T> {}

/// How a thread has entered.
enum Turn<'a> {
    Owner(&'a AtomicBool),
    Slow(MutexGuard<'a, Streak>),
}

/// Ends a turn whose action has panicked.
struct Unwind<'a, T>(&'a BiasedLock<T>, ManuallyDrop<Turn<'a>>);

impl<T> Drop for Unwind<'_, T> {
    fn drop(&mut self) {
        // SAFETY: the turn is taken only here, or by a caller that then forgets this.
        self.0.poison(unsafe { ManuallyDrop::take(&mut self.1) });
    }
}

impl<T> BiasedLock<T> {
    /// A lock with no owner yet.
    pub fn new(value: T) -> Self {
        // Registering is quick only while a process has one thread.
        sync::can_bias();
        let (process, value) = (Process::current(), ProcessLocal::new(UnsafeCell::new(value)));
        let (bias, mut all) = (Arc::default(), all_locks());
        all.retain(|other| other.strong_count() > 0);
        all.push(Arc::downgrade(&bias));
        Self { bias, poisoned: false.into(), process, value }
    }

    /// Whether an action has panicked.
    #[inline]
    pub fn is_poisoned(&self) -> bool {
        self.poisoned.load(Ordering::Relaxed)
    }

    /// Whether no thread seems to be inside. It disturbs no holder, and may be out of date at once.
    pub fn seems_free(&self) -> bool {
        self.bias.seems_free()
    }

    /// Runs `action` on the value, alone, even if the lock is poisoned.
    ///
    /// # Panics
    /// In a forked child, or if this thread is inside already.
    #[inline(always)]
    pub fn with<R>(&self, action: impl FnOnce(&mut T) -> R) -> R {
        match self.enter(true) {
            Ok(turn) => self.act(turn, action),
            Err(error) => panic!("{}", error.explain()),
        }
    }

    /// Runs `action` on the value, alone, or else tells `refuse` why it cannot.
    #[inline(always)]
    pub fn with_or<R>(
        &self,
        action: impl FnOnce(&mut T) -> R,
        refuse: impl FnOnce(LockError) -> R,
    ) -> R {
        match self.enter(false) {
            Ok(turn) => self.act(turn, action),
            Err(error) => refuse(error),
        }
    }

    #[inline(always)]
    fn enter(&self, even_poisoned: bool) -> Result<Turn<'_>, LockError> {
        match self.bias.enter_as_owner() {
            Some(inside) => Ok(Turn::Owner(inside)),
            None => self.enter_slowly(even_poisoned).map(Turn::Slow),
        }
    }

    #[cold]
    #[inline(never)]
    fn enter_slowly(&self, even_poisoned: bool) -> Result<MutexGuard<'_, Streak>, LockError> {
        // In a child, the mutex may be held by a thread that was not copied.
        if !self.process.is_current() {
            return Err(LockError::Inherited);
        }
        let streak = self.bias.enter().ok_or(LockError::Reentered)?;
        if self.is_poisoned() && !even_poisoned {
            self.leave_slowly(streak);
            return Err(LockError::Poisoned);
        }
        Ok(streak)
    }

    #[inline(always)]
    fn act<R>(&self, turn: Turn<'_>, action: impl FnOnce(&mut T) -> R) -> R {
        let mut unwind = Unwind(self, ManuallyDrop::new(turn));
        // SAFETY: an owner has set its flag and then seen that it still is one, so any other will
        // wait until the flag is clear. Any other holds the mutex, and the owner has left.
        // With nothing to drop on a panic, the result can stay in registers.
        let result = ManuallyDrop::new(action(unsafe { &mut *self.value.get() }));
        // SAFETY: `unwind` is forgotten, so it does not take the turn too.
        let turn = unsafe { ManuallyDrop::take(&mut unwind.1) };
        std::mem::forget(unwind);
        self.leave(turn);
        ManuallyDrop::into_inner(result)
    }

    #[inline(always)]
    fn leave(&self, turn: Turn<'_>) {
        match turn {
            Turn::Owner(inside) => Bias::leave_as_owner(inside),
            Turn::Slow(streak) => self.leave_slowly(streak),
        }
        logging::after_unlock();
    }

    #[cold]
    #[inline(never)]
    fn leave_slowly(&self, streak: MutexGuard<'_, Streak>) {
        self.bias.leave(streak, !self.is_poisoned());
    }

    #[cold]
    #[inline(never)]
    fn poison(&self, turn: Turn<'_>) {
        self.poisoned.store(true, Ordering::Relaxed);
        self.bias.renounce();
        self.leave(turn);
    }
}

#[cfg(test)]
mod tests {
    use std::panic::{AssertUnwindSafe, catch_unwind};

    use super::sync::{STREAK, can_bias};
    use super::*;

    fn is_owned<T>(lock: &BiasedLock<T>) -> bool {
        lock.bias.enter_as_owner().map(Bias::leave_as_owner).is_some()
    }

    fn try_lock<T>(lock: &BiasedLock<T>) -> Result<(), LockError> {
        lock.with_or(|_| Ok(()), Err)
    }

    #[test]
    fn no_update_is_lost_when_the_bias_keeps_changing_hands() {
        const ROUNDS: u64 = 300;
        let (lock, done, owned) =
            (BiasedLock::new(0u64), AtomicBool::new(false), AtomicBool::new(false));
        // A slow read and write, so that two threads inside would lose a count.
        let bump = || {
            lock.with(|count| {
                let old = std::hint::black_box(*count);
                (0..8).for_each(|_| std::hint::spin_loop());
                *count = old + 1;
            });
        };
        let turns = std::thread::scope(|scope| {
            let busy = scope.spawn(|| {
                let turn = || (bump(), owned.store(is_owned(&lock), Ordering::Relaxed));
                std::iter::repeat_with(turn).take_while(|_| !done.load(Ordering::Relaxed)).count()
            });
            for _ in 0..ROUNDS {
                while !owned.swap(false, Ordering::Relaxed) && can_bias() {
                    std::thread::yield_now();
                }
                bump();
            }
            done.store(true, Ordering::Relaxed);
            busy.join().unwrap() as u64 + 1
        });
        assert_eq!(lock.with(|count| *count), turns + ROUNDS);
    }

    #[test]
    fn a_panic_inside_poisons_the_lock_and_frees_it() {
        let lock = BiasedLock::new(());
        (0..STREAK).for_each(|_| lock.with(|()| {}));
        assert_eq!(is_owned(&lock), can_bias());
        catch_unwind(AssertUnwindSafe(|| lock.with(|()| panic!("inside")))).unwrap_err();
        for _ in 0..2 * STREAK {
            assert_eq!(try_lock(&lock), Err(LockError::Poisoned));
            assert!(lock.with(|()| lock.is_poisoned()));
        }
    }

    #[test]
    fn reentry_is_refused_with_and_without_the_bias() {
        let lock = BiasedLock::new(());
        for _ in 0..2 * STREAK {
            assert_eq!(lock.with(|()| try_lock(&lock)), Err(LockError::Reentered));
            assert!(lock.seems_free() && !lock.with(|()| lock.seems_free()));
        }
        assert_eq!(is_owned(&lock), can_bias());
    }

    #[test]
    fn a_forked_child_is_refused_although_its_thread_had_the_bias() {
        let lock = BiasedLock::new(());
        (0..STREAK).for_each(|_| lock.with(|()| {}));
        assert!(crate::fork::holds_in_child(|| try_lock(&lock) == Err(LockError::Inherited)));
        assert_eq!(try_lock(&lock), Ok(()));
    }
}
