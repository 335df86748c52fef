//! A lock that costs its busiest thread no atomic instruction.
//!
//! An ordinary lock makes the CPU wait for all its earlier stores, and on the
//! data path those are cache misses on rings that another core is reading. This
//! one is *biased* to a thread that has taken it many times in a row. That
//! thread only sets and clears a flag. Any other first ends the bias, with a
//! `membarrier` system call that stands in for the fence which the flag lacks.

#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::mem::ManuallyDrop;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering, compiler_fence};
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use rustix::thread::{MembarrierCommand, membarrier};

/// Turns in a row that earn the bias. They pay for the system call that will end it.
const STREAK: u32 = 512;
/// Threads that can ever have the bias. Each keeps its flag for good, because a
/// thread that has lost the bias may set its flag once more before it notices.
const SEATS: usize = 16;
const NOBODY: usize = 0;

/// Where the kernel forbids `membarrier`, no lock is ever biased.
static CAN_BIAS: LazyLock<bool> =
    LazyLock::new(|| membarrier(MembarrierCommand::RegisterPrivateExpedited).is_ok());

/// A number that no other live thread has, with room for a seat in its low bits.
///
/// It comes from the thread pointer: in a shared library, a thread-local costs a call.
#[inline(always)]
fn this_thread() -> usize {
    let pointer: usize;
    // SAFETY: this only reads the thread pointer, where the platform's ABI keeps it.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!("mov {}, fs:0", out(reg) pointer, options(pure, readonly, nostack));
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("mrs {}, tpidr_el0", out(reg) pointer, options(pure, nomem, nostack));
    }
    pointer * SEATS
}

#[derive(Default)]
struct Lobby {
    last: usize,
    streak: u32,
    seated: [usize; SEATS],
}

/// Guards a `T` that one thread uses far more than any other.
pub struct BiasedLock<T> {
    /// A thread and its seat, or [`NOBODY`]. It changes only under `lobby`.
    favourite: AtomicUsize,
    inside: [AtomicBool; SEATS],
    poisoned: AtomicBool,
    /// Whether the panic that is under way has left the value whole.
    excused: AtomicBool,
    lobby: Mutex<Lobby>,
    value: UnsafeCell<T>,
}

// SAFETY: `with` gives the value to one thread at a time.
unsafe impl<T: Send> Sync for BiasedLock<T> {}

/// A thread's stay inside the lock.
enum Turn<'a> {
    Favourite(&'a AtomicBool),
    Guest(MutexGuard<'a, Lobby>),
}

/// Ends a turn whose action has panicked.
struct Poison<'a, T>(&'a BiasedLock<T>, Option<Turn<'a>>);

impl<T> Drop for Poison<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        if let Some(turn) = self.1.take() {
            if !self.0.excused.swap(false, Ordering::Relaxed) {
                self.0.poisoned.store(true, Ordering::Relaxed);
            }
            self.0.leave(turn);
        }
    }
}

impl<T> BiasedLock<T> {
    /// A lock with no favourite yet.
    pub fn new(value: T) -> Self {
        // Registering is quick only while a process has one thread.
        LazyLock::force(&CAN_BIAS);
        let (favourite, inside, poisoned, excused, lobby) = Default::default();
        Self { favourite, inside, poisoned, excused, lobby, value: UnsafeCell::new(value) }
    }

    /// Whether an `action` has panicked, and may have left the value half changed.
    #[inline]
    pub fn is_poisoned(&self) -> bool {
        self.poisoned.load(Ordering::Relaxed)
    }

    /// For use within an action, while the value is whole: a panic in `foreign` poisons nothing.
    #[inline(always)]
    pub fn excusing<R>(&self, foreign: impl FnOnce() -> R) -> R {
        struct Excuse<'a>(&'a AtomicBool);
        impl Drop for Excuse<'_> {
            #[inline(always)]
            fn drop(&mut self) {
                self.0.store(true, Ordering::Relaxed);
            }
        }
        let excuse = Excuse(&self.excused);
        let result = foreign();
        std::mem::forget(excuse);
        result
    }

    /// Runs `action` on the value, alone. Calling this from within `action` deadlocks.
    #[inline(always)]
    pub fn with<R>(&self, action: impl FnOnce(&mut T) -> R) -> R {
        let turn = match self.enter_as_favourite() {
            Some(seat) => Turn::Favourite(seat),
            None => Turn::Guest(self.enter_by_lobby()),
        };
        let mut poison = Poison(self, Some(turn));
        // SAFETY: a favourite has set its flag and then seen that it still is one, so any other
        // will wait until the flag is clear. A guest holds the lobby, and the favourite has left.
        let value = unsafe { &mut *self.value.get() };
        // With nothing to drop on a panic, the result can stay in registers.
        let result = ManuallyDrop::new(action(value));
        if let Some(turn) = poison.1.take() {
            self.leave(turn);
        }
        ManuallyDrop::into_inner(result)
    }

    #[inline(always)]
    fn leave(&self, turn: Turn<'_>) {
        match turn {
            Turn::Favourite(seat) => seat.store(false, Ordering::Release),
            Turn::Guest(lobby) => self.reward(lobby),
        }
    }

    #[inline(always)]
    fn enter_as_favourite(&self) -> Option<&AtomicBool> {
        let favourite = self.favourite.load(Ordering::Relaxed);
        let seat = self.inside.get(favourite ^ this_thread())?;
        if seat.load(Ordering::Relaxed) {
            return None;
        }
        seat.store(true, Ordering::Relaxed);
        compiler_fence(Ordering::SeqCst);
        if self.favourite.load(Ordering::Acquire) == favourite {
            return Some(seat);
        }
        seat.store(false, Ordering::Release);
        None
    }

    #[cold]
    #[inline(never)]
    fn enter_by_lobby(&self) -> MutexGuard<'_, Lobby> {
        let lobby = self.lobby.lock().unwrap_or_else(PoisonError::into_inner);
        let favourite = self.favourite.swap(NOBODY, Ordering::SeqCst);
        if favourite != NOBODY {
            // After this, the favourite has either seen the change or shown us its flag.
            membarrier(MembarrierCommand::PrivateExpedited)
                .expect("the process has registered for it");
            while self.inside[favourite % SEATS].load(Ordering::Acquire) {
                std::thread::sleep(Duration::from_micros(10));
            }
        }
        lobby
    }

    /// Counts a turn that is ending, and makes its thread the favourite if it has earned that.
    #[cold]
    #[inline(never)]
    fn reward(&self, mut lobby: MutexGuard<'_, Lobby>) {
        let thread = this_thread();
        lobby.streak = if lobby.last == thread { lobby.streak.saturating_add(1) } else { 0 };
        lobby.last = thread;
        if lobby.streak >= STREAK
            && *CAN_BIAS
            && let Some(seat) =
                lobby.seated.iter().position(|&seated| seated == thread || seated == NOBODY)
        {
            lobby.seated[seat] = thread;
            self.favourite.store(thread | seat, Ordering::Release);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_update_is_lost_when_the_bias_keeps_changing_hands() {
        const ROUNDS: u64 = 300;
        let (lock, done) = (BiasedLock::new(0u64), AtomicBool::new(false));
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
                std::iter::repeat_with(bump).take_while(|()| !done.load(Ordering::Relaxed)).count()
            });
            for _ in 0..ROUNDS {
                while lock.favourite.load(Ordering::Relaxed) == NOBODY && *CAN_BIAS {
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
        (0..=STREAK).for_each(|_| lock.with(|()| {}));
        assert!(!lock.is_poisoned());
        std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| lock.with(|()| panic!("inside"))))
            .unwrap_err();
        assert!(lock.with(|()| lock.is_poisoned()));
    }
}
