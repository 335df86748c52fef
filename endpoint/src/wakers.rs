//! Who waits for one event.
//!
//! Cloning, dropping and waking a waker are the user's code, and a list is used under a lock. So
//! it only moves wakers in and out.

use std::task::Waker;

#[derive(Default)]
pub(crate) struct Wakers(Vec<Waker>);

impl Wakers {
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Takes `waker`, unless it has its like.
    pub(crate) fn add(&mut self, waker: &mut Option<Waker>) {
        let new = waker.take_if(|new| self.position(new).is_none());
        self.0.extend(new);
    }

    pub(crate) fn remove(&mut self, waker: &Waker) -> Option<Waker> {
        self.position(waker).map(|at| self.0.swap_remove(at))
    }

    pub(crate) fn drain(&mut self) -> impl Iterator<Item = Waker> {
        self.0.drain(..)
    }

    fn position(&self, waker: &Waker) -> Option<usize> {
        self.0.iter().position(|old| old.will_wake(waker))
    }
}
