//! The user's code, which runs only when no lock is held.
//!
//! Waking or dropping anything of the user's may call or drop an endpoint, or panic.

use std::task::Waker;

pub(crate) use tagwire_hal::logging::contain;

enum Item {
    Wake(Waker),
    Drop(Box<dyn Send>),
    TrimHeap,
}

/// What has fallen due under a lock.
#[derive(Default)]
#[must_use = "call `run` once the lock is released"]
pub(crate) struct Deferred(Vec<Item>);

impl Deferred {
    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn wake(&mut self, wakers: impl IntoIterator<Item = Waker>) {
        self.0.extend(wakers.into_iter().map(Item::Wake));
    }

    pub(crate) fn drop_later(&mut self, value: impl Send + 'static) {
        self.0.push(Item::Drop(Box::new(value)));
    }

    /// For what a flood has left. That takes milliseconds to give back, which nobody need wait for.
    pub(crate) fn free_later(&mut self, memory: impl Send + 'static) {
        self.drop_later(memory);
        self.0.push(Item::TrimHeap);
    }

    pub(crate) fn append(&mut self, mut other: Self) {
        self.0.append(&mut other.0);
    }

    #[cold]
    pub(crate) fn run(self) {
        for item in self.0 {
            contain(|| match item {
                Item::Wake(waker) => waker.wake(),
                Item::Drop(value) => drop(value),
                Item::TrimHeap => tagwire_hal::trim_heap(),
            });
        }
    }
}
