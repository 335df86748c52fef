//! `loom` models. Each compiles a file of the product against loom's atomics, and then again
//! with each of its barriers taken out, which must fail.

#![allow(clippy::duplicate_mod, reason = "each file is checked with and without its barriers")]

/// One thread fills two entries of a ring, while another reads them.
macro_rules! ring_model {
    ($name:ident, to_device: $to:expr, from_device: $from:expr $(, #[$fails:meta])?) => {
        #[path = "../../hal/src"]
        mod $name {
            use loom::sync::Arc;
            use loom::sync::atomic::{AtomicU32, Ordering::Relaxed};

            mod hand_over;

            mod barrier {
                use loom::sync::atomic::{Ordering, fence};

                pub fn to_device() {
                    $to.then(|| fence(Ordering::Release));
                }

                pub fn from_device() {
                    $from.then(|| fence(Ordering::Acquire));
                }
            }

            #[test]
            $(#[$fails])?
            fn a_reader_sees_the_body_that_goes_with_the_flag() {
                loom::model(|| {
                    let ring = Arc::new([(); 2].map(|()| [(); 3].map(|()| AtomicU32::new(0))));
                    let theirs = Arc::clone(&ring);
                    let writer = loom::thread::spawn(move || {
                        for [head, tail, flag] in theirs.iter() {
                            let body = || [head, tail].iter().for_each(|word| word.store(7, Relaxed));
                            hand_over::give(body, || flag.store(1, Relaxed));
                        }
                    });
                    for [head, tail, flag] in ring.iter() {
                        let body = || [head, tail].map(|word| word.load(Relaxed));
                        let body = hand_over::take(flag.load(Relaxed) == 1, body);
                        assert!(body.is_none_or(|body| body == [7; 2]), "a stale body");
                    }
                    writer.join().unwrap();
                });
            }
        }
    };
}

ring_model!(ring, to_device: true, from_device: true);
ring_model!(ring_without_the_writers_barrier, to_device: false, from_device: true,
    #[should_panic(expected = "a stale body")]);
ring_model!(ring_without_the_readers_barrier, to_device: true, from_device: false,
    #[should_panic(expected = "a stale body")]);

/// The helper's loop and `Runner::wait`, against `Domain::hand_over` and `Runner::wake`. The
/// eventfd is a mutex here. A helper that ends up asleep with work to do has lost its wake-up.
macro_rules! helper_model {
    ($name:ident, release: $release:ident, acquire: $acquire:ident $(, #[$fails:meta])?) => {
        #[path = "../../emulator/src/front"]
        mod $name {
            use loom::sync::atomic::{AtomicBool, Ordering::Relaxed};
            use loom::sync::{Arc, Mutex};

            mod latch;

            #[allow(non_snake_case, non_upper_case_globals)]
            mod atomic {
                pub use loom::sync::atomic::AtomicBool;

                pub mod Ordering {
                    use loom::sync::atomic::Ordering;

                    pub const Release: Ordering = Ordering::$release;
                    pub const Acquire: Ordering = Ordering::$acquire;
                }
            }

            #[test]
            $(#[$fails])?
            fn a_sleeping_helper_takes_over_when_it_is_woken() {
                loom::model(|| {
                    let shared = Arc::new((AtomicBool::new(false), latch::Latch::default(), Mutex::new(false)));
                    let theirs = Arc::clone(&shared);
                    let mut application = Some(loom::thread::spawn(move || {
                        let (handed_over, latch, signal) = &*theirs;
                        handed_over.store(true, Relaxed);
                        latch.set();
                        *signal.lock().unwrap() = true;
                    }));
                    let (handed_over, latch, signal) = &*shared;
                    while !handed_over.load(Relaxed) {
                        while !latch.take() {
                            if !std::mem::take(&mut *signal.lock().unwrap()) {
                                application.take().expect("a lost wake-up").join().unwrap();
                            }
                        }
                    }
                    application.into_iter().for_each(|thread| thread.join().unwrap());
                });
            }
        }
    };
}

helper_model!(helper, release: Release, acquire: Acquire);
helper_model!(helper_without_the_wakers_barrier, release: Relaxed, acquire: Acquire,
    #[should_panic(expected = "a lost wake-up")]);
helper_model!(helper_without_the_sleepers_barrier, release: Release, acquire: Relaxed,
    #[should_panic(expected = "a lost wake-up")]);

/// Two producers write to parked links and ring, while their NIC answers the bell and goes to sleep.
/// Each packet must be taken, or its producer must know that the NIC has to be woken.
macro_rules! bell_model {
    ($name:ident, release: $release:ident, acquire: $acquire:ident, fence: $fence:ident $(, #[$fails:meta])?) => {
        #[path = "../../emulator/src/shared_memory"]
        mod $name {
            use loom::sync::Arc;
            use loom::sync::atomic::{AtomicU64, Ordering::Relaxed};

            mod bell;

            #[allow(non_snake_case, non_upper_case_globals)]
            mod atomic {
                pub use loom::sync::atomic::{AtomicU64, fence};

                pub mod Ordering {
                    use loom::sync::atomic::Ordering;

                    pub const Relaxed: Ordering = Ordering::Relaxed;
                    pub const Release: Ordering = Ordering::$release;
                    pub const Acquire: Ordering = Ordering::$acquire;
                    pub const SeqCst: Ordering = Ordering::$fence;
                }
            }

            struct Memory {
                flags: [AtomicU64; 2],
                words: Box<[AtomicU64; 64]>,
                packets: [AtomicU64; 2],
            }

            impl Memory {
                fn bell(&self) -> bell::Bell<'_> {
                    let [summary, asleep] = &self.flags;
                    bell::Bell { summary, asleep, words: &self.words }
                }
            }

            #[test]
            $(#[$fails])?
            fn no_packet_stays_on_a_parked_link() {
                let mut model = loom::model::Builder::new();
                model.preemption_bound = Some(2);
                model.check(|| {
                    let words: Box<[_]> = (0..64).map(|_| AtomicU64::new(0)).collect();
                    let (flags, packets) = Default::default();
                    let memory = Arc::new(Memory { flags, words: words.try_into().unwrap(), packets });
                    let producers = [0, 1].map(|link| {
                        let memory = Arc::clone(&memory);
                        loom::thread::spawn(move || {
                            memory.packets[link].store(1, Relaxed);
                            memory.bell().ring(link as u32)
                        })
                    });
                    let (bell, mut seen) = (memory.bell(), [None; 2]);
                    for asleep in [false, true] {
                        bell.set_asleep(asleep);
                        if bell.has_rung() {
                            let packet = |link| Some(memory.packets[link as usize].load(Relaxed));
                            bell.take(|link| seen[link as usize] = packet(link));
                        }
                    }
                    let wakes = producers.map(|producer| producer.join().unwrap());
                    assert!(!seen.contains(&Some(0)), "a stale link");
                    assert!((0..2).all(|link| seen[link].is_some() || wakes[link]), "a lost wake-up");
                });
            }
        }
    };
}

bell_model!(bell, release: Release, acquire: Acquire, fence: SeqCst);
bell_model!(bell_without_the_ringers_barrier, release: Relaxed, acquire: Acquire, fence: SeqCst,
    #[should_panic(expected = "a stale link")]);
bell_model!(bell_without_the_listeners_barrier, release: Release, acquire: Relaxed, fence: SeqCst,
    #[should_panic(expected = "a stale link")]);
bell_model!(bell_without_full_fences, release: Release, acquire: Acquire, fence: AcqRel,
    #[should_panic(expected = "a lost wake-up")]);

/// Threads take a biased lock, and earn its bias with every turn. The system call that ends a bias
/// has the effect of a full fence on both sides, which is how it is modelled.
macro_rules! lock_model {
    ($name:ident, light: $light:expr, heavy: $heavy:expr $(, #[$fails:meta])?) => {
        #[path = "../../hal/src/lock"]
        mod $name {
            // After a failure, loom's own would panic again as it is dropped.
            use std::sync::Arc;

            use loom::cell::UnsafeCell;

            #[expect(dead_code, reason = "`seems_free` promises nothing that could be checked")]
            mod bias;

            mod sync {
                use loom::sync::atomic::fence;
                pub use loom::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
                pub use loom::sync::{Mutex, MutexGuard};
                pub use loom::thread::yield_now as pause;

                pub const STREAK: u32 = 1;

                loom::thread_local!(pub static THREAD: std::cell::Cell<usize> = 16.into());

                pub fn this_thread() -> usize {
                    THREAD.with(std::cell::Cell::get)
                }

                pub fn can_bias() -> bool {
                    true
                }

                pub fn light_fence() {
                    $light.then(|| fence(Ordering::SeqCst));
                }

                pub fn heavy_fence() {
                    $heavy.then(|| fence(Ordering::SeqCst));
                }
            }

            /// One turn, in which loom checks that the cell is this thread's alone. A holder
            /// that `panics` gives the bias up from inside.
            fn turn((bias, cell): &(bias::Bias, UnsafeCell<()>), panics: bool) {
                let act = || (cell.with_mut(|_| ()), panics.then(|| bias.renounce()));
                if let Some(inside) = bias.enter_as_owner() {
                    act();
                    assert!(panics || bias.enter_as_owner().is_none() && bias.enter().is_none());
                    bias::Bias::leave_as_owner(inside);
                } else {
                    let streak = bias.enter().expect("this thread is outside");
                    act();
                    bias.leave(streak, !panics);
                }
            }

            #[test]
            $(#[$fails])?
            fn one_thread_at_a_time_is_inside_while_the_bias_changes_hands() {
                for panics in [false, true] {
                    let mut model = loom::model::Builder::new();
                    model.preemption_bound = Some(3);
                    model.check(move || {
                        let lock = Arc::new((bias::Bias::default(), UnsafeCell::new(())));
                        turn(&lock, false);
                        let theirs = Arc::clone(&lock);
                        let other = loom::thread::spawn(move || {
                            sync::THREAD.with(|thread| thread.set(32));
                            (0..2).for_each(|_| turn(&theirs, false));
                        });
                        turn(&lock, panics);
                        turn(&lock, false);
                        other.join().unwrap();
                    });
                }
            }
        }
    };
}

lock_model!(lock, light: true, heavy: true);
lock_model!(lock_without_the_owners_fence, light: false, heavy: true,
    #[should_panic(expected = "Causality violation")]);
lock_model!(lock_without_the_system_call, light: true, heavy: false,
    #[should_panic(expected = "Causality violation")]);
