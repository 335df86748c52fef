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
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize, Ordering, compiler_fence};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use rustix::thread::{MembarrierCommand, membarrier};

/// Turns in a row that earn the bias. They pay for the system call that will end it.
const STREAK: u32 = 512;
/// Threads that can ever have the bias. Each keeps its seat for good, because a
/// thread that has lost the bias may write to its seat once more before it notices.
const SEATS: usize = 16;

/// A thread's flag. It holds [`this_thread`] while that is outside the lock.
type Seat = AtomicUsize;
/// No thread has these numbers.
const INSIDE: usize = 0;
const EMPTY: usize = 1;
static NOBODY: Seat = Seat::new(EMPTY);

/// Where the kernel forbids `membarrier`, no lock is ever biased.
static CAN_BIAS: LazyLock<bool> =
    LazyLock::new(|| membarrier(MembarrierCommand::RegisterPrivateExpedited).is_ok());

/// A number that no other live thread has.
///
/// It is the thread pointer: in a shared library, a thread-local costs a call.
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
    pointer
}

#[derive(Default)]
struct Lobby {
    last: usize,
    streak: u32,
    seated: [usize; SEATS],
}

/// Guards a `T` that one thread uses far more than any other.
pub struct BiasedLock<T> {
    /// One of `seats`, or [`NOBODY`]. It changes only under `lobby`.
    favourite: AtomicPtr<Seat>,
    /// Unlike a box, this may be moved while there are pointers into it.
    seats: Arc<[Seat; SEATS]>,
    poisoned: AtomicBool,
    /// Whether the panic that is under way has left the value whole.
    excused: AtomicBool,
    lobby: Mutex<Lobby>,
    value: UnsafeCell<T>,
}

// SAFETY: the value is given to one thread at a time.
unsafe impl<T: Send> Sync for BiasedLock<T> {}

/// Ends a turn whose action has panicked. Only a favourite has a seat.
struct Poison<'a, T>(&'a BiasedLock<T>, Option<&'a Seat>);

impl<T> Drop for Poison<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.note_panic(self.1);
    }
}

impl<T> BiasedLock<T> {
    /// A lock with no favourite yet.
    pub fn new(value: T) -> Self {
        // Registering is quick only while a process has one thread.
        LazyLock::force(&CAN_BIAS);
        let (seats, poisoned, excused, lobby) = Default::default();
        let (favourite, value) = (AtomicPtr::new(pointer_to(&NOBODY)), UnsafeCell::new(value));
        Self { favourite, seats, poisoned, excused, lobby, value }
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
        let seat = self.enter_as_favourite();
        let lobby = seat.is_none().then(|| self.enter_by_lobby());
        // With nothing to drop on a panic, the result can stay in registers.
        let result = ManuallyDrop::new(self.act(seat, action));
        seat.into_iter().for_each(leave);
        lobby.into_iter().for_each(|lobby| self.reward(lobby));
        ManuallyDrop::into_inner(result)
    }

    /// Like [`BiasedLock::with`], but only for the favourite, and for an `action` that mostly
    /// succeeds. A poisoned lock has no favourite.
    #[inline(always)]
    pub fn with_bias<R>(&self, action: impl FnOnce(&mut T) -> Option<R>) -> Option<R> {
        // A call of its own keeps the two ways out apart, so that a success is not tested again.
        #[cold]
        #[inline(never)]
        extern "C" fn give_up(seat: &Seat) {
            leave(seat);
        }
        let seat = self.enter_as_favourite()?;
        let Some(result) = self.act(Some(seat), action) else {
            give_up(seat);
            return None;
        };
        leave(seat);
        Some(result)
    }

    /// The caller has entered, with a `seat` or by the lobby.
    #[inline(always)]
    fn act<R>(&self, seat: Option<&Seat>, action: impl FnOnce(&mut T) -> R) -> R {
        let poison = Poison(self, seat);
        // SAFETY: a favourite has set its flag and then seen that it still is one, so any other
        // will wait until the flag is clear. A guest holds the lobby, and the favourite has left.
        let result = action(unsafe { &mut *self.value.get() });
        std::mem::forget(poison);
        result
    }

    #[cold]
    #[inline(never)]
    fn note_panic(&self, seat: Option<&Seat>) {
        if !self.excused.swap(false, Ordering::Relaxed) {
            self.poisoned.store(true, Ordering::Relaxed);
        }
        // Its thread has to come by the lobby again.
        seat.into_iter().for_each(|seat| seat.store(EMPTY, Ordering::Release));
    }

    #[inline(always)]
    fn favourite(&self) -> &Seat {
        // SAFETY: it points to a static, or to a seat that lives as long as the lock.
        unsafe { &*self.favourite.load(Ordering::Acquire) }
    }

    #[inline(always)]
    fn enter_as_favourite(&self) -> Option<&Seat> {
        let seat = self.favourite();
        if seat.load(Ordering::Relaxed) != this_thread() {
            std::hint::cold_path();
            return None;
        }
        seat.store(INSIDE, Ordering::Relaxed);
        compiler_fence(Ordering::SeqCst);
        if std::ptr::eq(self.favourite(), seat) {
            return Some(seat);
        }
        std::hint::cold_path();
        leave(seat);
        None
    }

    #[cold]
    #[inline(never)]
    fn enter_by_lobby(&self) -> MutexGuard<'_, Lobby> {
        let lobby = self.lobby.lock().unwrap_or_else(PoisonError::into_inner);
        let seat = self.favourite();
        if !std::ptr::eq(seat, &NOBODY) {
            self.favourite.store(pointer_to(&NOBODY), Ordering::SeqCst);
            // After this, the favourite has either seen the change or shown us its flag.
            membarrier(MembarrierCommand::PrivateExpedited)
                .expect("the process has registered for it");
            while seat.load(Ordering::Acquire) == INSIDE {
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
            && !self.is_poisoned()
            && let Some(place) = lobby.seated.iter().position(|&it| it == thread || it == 0)
        {
            lobby.seated[place] = thread;
            self.seats[place].store(thread, Ordering::Relaxed);
            self.favourite.store(pointer_to(&self.seats[place]), Ordering::Release);
        }
    }
}

#[inline(always)]
fn leave(seat: &Seat) {
    seat.store(this_thread(), Ordering::Release);
}

fn pointer_to(seat: &Seat) -> *mut Seat {
    std::ptr::from_ref(seat).cast_mut()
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
                while std::ptr::eq(lock.favourite(), &NOBODY) && *CAN_BIAS {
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
        assert_eq!(lock.with_bias(|()| Some(lock.is_poisoned())), CAN_BIAS.then_some(false));
        std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| lock.with(|()| panic!("inside"))))
            .unwrap_err();
        for _ in 0..2 * STREAK {
            assert_eq!(lock.with_bias(|()| Some(())), None);
            assert!(lock.with(|()| lock.is_poisoned()));
        }
    }
}
