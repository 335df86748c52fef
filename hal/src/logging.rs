//! Calling the program's logger only while this thread holds none of our locks.
//!
//! A logger is the user's code: it may panic, call an endpoint, or take a lock that a caller of ours
//! holds. So the library logs through this crate's macros, which keep each record until its thread
//! has left its last [`crate::BiasedLock`] and dropped its last [`Locked`].

use std::cell::{Cell, RefCell};
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

pub use log::{Level, log as log_through};
use log::{Log, Metadata, Record};

/// How many threads have kept records. The data path reads this instead of a thread-local.
static KEEPERS: AtomicUsize = AtomicUsize::new(0);

// Neither has a destructor, so both still work in the destructors of other thread-locals.
thread_local! {
    static KEPT: RefCell<ManuallyDrop<Vec<Kept>>> =
        const { RefCell::new(ManuallyDrop::new(Vec::new())) };
    static HOLDS: Cell<usize> = const { Cell::new(0) };
}

/// Like [`log::log!`], but the logger is called once this thread holds none of our locks.
#[macro_export]
macro_rules! log {
    ($level:expr, $($message:tt)+) => {
        $crate::logging::log_through!(logger: $crate::logging::Deferring, $level, $($message)+)
    };
}

/// [`log!`](crate::log!) at the level `Error`.
#[macro_export]
macro_rules! error {
    ($($message:tt)+) => { $crate::log!($crate::logging::Level::Error, $($message)+) };
}

/// [`log!`](crate::log!) at the level `Warn`.
#[macro_export]
macro_rules! warn {
    ($($message:tt)+) => { $crate::log!($crate::logging::Level::Warn, $($message)+) };
}

/// [`log!`](crate::log!) at the level `Info`.
#[macro_export]
macro_rules! info {
    ($($message:tt)+) => { $crate::log!($crate::logging::Level::Info, $($message)+) };
}

/// [`log!`](crate::log!) at the level `Debug`.
#[macro_export]
macro_rules! debug {
    ($($message:tt)+) => { $crate::log!($crate::logging::Level::Debug, $($message)+) };
}

/// The logger behind the macros.
pub struct Deferring;

impl Log for Deferring {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.level() <= log::max_level()
    }

    #[cold]
    fn log(&self, record: &Record<'_>) {
        let record = Kept::new(record);
        KEPT.with_borrow_mut(|kept| {
            KEEPERS.fetch_add(kept.is_empty().into(), Ordering::Relaxed);
            kept.push(record);
        });
        deliver_if_unlocked();
    }

    fn flush(&self) {}
}

struct Kept {
    level: Level,
    message: String,
    module: Option<&'static str>,
    file: Option<&'static str>,
    line: Option<u32>,
}

impl Kept {
    fn new(record: &Record<'_>) -> Self {
        Self {
            level: record.level(),
            message: record.args().to_string(),
            module: record.module_path_static(),
            file: record.file_static(),
            line: record.line(),
        }
    }

    fn deliver(&self) {
        log::logger().log(
            &Record::builder()
                .level(self.level)
                .args(format_args!("{}", self.message))
                .target(self.module.unwrap_or_default())
                .module_path_static(self.module)
                .file_static(self.file)
                .line(self.line)
                .build(),
        );
    }
}

/// To be called after each lock is released.
#[inline(always)]
pub(crate) fn after_unlock() {
    if KEEPERS.load(Ordering::Relaxed) != 0 {
        deliver_if_unlocked();
    }
}

// The C ABI tells callers that this never unwinds, so they need no code for that.
#[cold]
#[inline(never)]
extern "C" fn deliver_if_unlocked() {
    while HOLDS.get() == 0
        && KEPT.with_borrow(|kept| !kept.is_empty())
        && !crate::lock::is_inside_any()
    {
        let records = KEPT.with_borrow_mut(|kept| std::mem::take(&mut **kept));
        KEEPERS.fetch_sub(1, Ordering::Relaxed);
        // The logger may hold a lock of its own, so records that its calls make wait until it returns.
        HOLDS.set(1);
        records.iter().for_each(|record| _ = contain(|| record.deliver()));
        HOLDS.set(0);
    }
}

/// To be called in a forked child, which has only the thread that forked.
pub(crate) fn forget_other_threads() {
    let has_records = KEPT.with_borrow(|kept| !kept.is_empty());
    KEEPERS.store(has_records.into(), Ordering::Relaxed);
}

/// Runs the user's code. Its panic ends here, as this thread may hold another's completion.
pub fn contain<R>(foreign: impl FnOnce() -> R) -> Option<R> {
    let payload = match catch_unwind(AssertUnwindSafe(foreign)) {
        Ok(result) => return Some(result),
        Err(payload) => payload,
    };
    // The payload's destructor may panic too.
    catch_unwind(AssertUnwindSafe(|| drop(payload))).unwrap_or_else(std::mem::forget);
    None
}

/// Keeps this thread's records back while it lasts. It cannot move to another thread.
struct Hold(PhantomData<*const ()>);

impl Hold {
    fn new() -> Self {
        HOLDS.set(HOLDS.get() + 1);
        Self(PhantomData)
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        HOLDS.set(HOLDS.get() - 1);
        after_unlock();
    }
}

/// The guard of a mutex under which something may be logged.
pub struct Locked<'a, T> {
    // Fields drop in order: the mutex is free before the logger runs.
    guard: MutexGuard<'a, T>,
    _hold: Hold,
}

impl<'a, T> Locked<'a, T> {
    /// Locks `mutex`, even if it is poisoned.
    pub fn new(mutex: &'a Mutex<T>) -> Self {
        Self { guard: mutex.lock().unwrap_or_else(PoisonError::into_inner), _hold: Hold::new() }
    }
}

impl<T> Deref for Locked<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.guard
    }
}

impl<T> DerefMut for Locked<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.guard
    }
}
