//! The pool of keys that each let a receiver read one message.
//!
//! A key is *lent* for an offer: it is bound on the connection, just ahead of the offer. It is
//! revoked on a queue pair of our own, which works when the connection no longer does. The two
//! queue pairs keep no order between them, so a revocation waits until the binding has ended.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use tagwire_driver::{Binding, CompletionQueue, Error, RevocationQueue, Window};

use crate::backend::{Backend, Nic};
use crate::engine::handles::{Handle, KeyId, SendId};

/// The keys that an endpoint starts with. It makes more ahead of need, whenever no more
/// than half so many are free.
const FIRST_KEYS: usize = 8;
const MAX_KEYS: usize = 1024;
/// The most that one peer may hold.
const SHARE: usize = 128;
/// Only peers with fewer than this get any of the last quarter, so that stopped ones leave some.
const MODEST_SHARE: usize = 4;
/// A NIC that completes no revocation for this long has failed.
const REVOCATION_LIMIT: Duration = Duration::from_secs(60);

pub(super) const MAX_COMPLETIONS: usize = RevocationQueue::<Backend, KeyId>::MAX_COMPLETIONS;

struct Key {
    window: Window<Backend>,
    holder: SendId,
    /// Whether the NIC may yet carry out its binding.
    is_binding: bool,
    is_recalled: bool,
}

pub(super) struct KeyPool {
    // Fields drop in order: the queue pair goes before the keys that it changes.
    queue: RevocationQueue<Backend, KeyId>,
    keys: Vec<Key>,
    free: Vec<KeyId>,
    /// Keys to be revoked, for which the queue had no room.
    waiting: VecDeque<KeyId>,
    /// How many more firmware is to make, and how many there may be.
    wanted: usize,
    limit: usize,
    ranges: fastrand::Rng,
    /// When a revocation was first seen to be outstanding, if none has completed since.
    stalled_since: Option<Duration>,
}

impl KeyPool {
    pub(super) fn new(nic: &Arc<Nic>, cq: &CompletionQueue<Backend>) -> Result<Self, Error> {
        let limit = if nic.capabilities().has_windows { MAX_KEYS } else { 0 };
        if limit == 0 {
            tagwire_hal::warn!("copying all long messages, as the NIC has no memory windows");
        }
        let seed = u64::from(nic.device().random()) << 32 | u64::from(nic.device().random());
        let (queue, ranges) = (RevocationQueue::new(cq)?, fastrand::Rng::with_seed(seed));
        let (keys, free, waiting, wanted, stalled_since) = Default::default();
        let mut pool = Self { queue, keys, free, waiting, wanted, limit, ranges, stalled_since };
        for _ in 0..FIRST_KEYS.min(limit) {
            pool.add(Window::new(nic)?);
        }
        Ok(pool)
    }

    fn add(&mut self, window: Window<Backend>) {
        self.free.push((self.keys.len() as u32).into());
        let (holder, is_binding, is_recalled) = Default::default();
        self.keys.push(Key { window, holder, is_binding, is_recalled });
    }

    /// How many keys are not free.
    pub(super) fn lent(&self) -> usize {
        self.keys.len() - self.free.len()
    }

    /// Whether there is a key for a peer that has `held` already. A shortage adds to those wanted.
    pub(super) fn ask(&mut self, held: usize) -> bool {
        if held >= if self.lent() < MAX_KEYS / 4 * 3 { SHARE } else { MODEST_SHARE } {
            return false;
        }
        if self.free.len() <= FIRST_KEYS / 2 {
            self.wanted = (self.wanted + 1).min(SHARE).min(self.limit - self.keys.len());
        }
        !self.free.is_empty()
    }

    /// Whether firmware is to make another key.
    pub(super) fn wants_more(&self) -> bool {
        self.wanted > 0
    }

    /// Takes what firmware has made. After a refusal, the pool makes do with what it has.
    pub(super) fn on_made(&mut self, window: Result<Window<Backend>, Error>) {
        match window {
            Ok(window) => (self.wanted -= 1, self.add(window)).1,
            Err(error) => {
                tagwire_hal::warn!("making do with {} keys for messages: {error}", self.keys.len());
                (self.wanted, self.limit) = (0, self.keys.len());
            }
        }
    }

    /// Lends a key that [`KeyPool::ask`] has just found. The caller posts the binding.
    // This, `revoke` and `on_revoked` are kept out of line, so that a profile shows what a key costs.
    #[inline(never)]
    pub(super) fn lend(&mut self, holder: SendId, iova: u64, len: usize) -> (KeyId, Binding) {
        let id = self.free.pop().expect("the caller has asked");
        let key = &mut self.keys[id.index()];
        (key.holder, key.is_binding, key.is_recalled) = (holder, true, false);
        // At random, so that the peers that have had this key cannot count their way to its next use.
        (id, key.window.bind(iova, len, self.ranges.u32(..)))
    }

    /// The NIC has carried out a key's binding, or never will.
    pub(super) fn on_binding_ended(&mut self, id: KeyId) {
        let key = &mut self.keys[id.index()];
        key.is_binding = false;
        if key.is_recalled {
            self.revoke(id);
        }
    }

    /// Has a key revoked, unless that has been asked for already.
    pub(super) fn recall(&mut self, id: KeyId) {
        let key = &mut self.keys[id.index()];
        if !std::mem::replace(&mut key.is_recalled, true) && !key.is_binding {
            self.revoke(id);
        }
    }

    #[inline(never)]
    fn revoke(&mut self, id: KeyId) {
        match self.queue.has_room() {
            true => self.queue.revoke(&self.keys[id.index()].window, id),
            false => self.waiting.push_back(id),
        }
    }

    pub(super) fn qpn(&self) -> u32 {
        self.queue.qpn()
    }

    pub(super) fn is_revoking(&self) -> bool {
        !self.queue.is_idle()
    }

    /// Takes the completion of a revocation, and says whose key that was.
    #[inline(never)]
    pub(super) fn on_revoked(&mut self, counter: u16) -> Result<SendId, Error> {
        let id = self.queue.complete(counter)?;
        self.stalled_since = None;
        self.waiting.pop_front().into_iter().for_each(|next| self.revoke(next));
        Ok(self.take_back(id))
    }

    /// The same for one that will have no completion, as the NIC has been stopped.
    pub(super) fn abandon(&mut self) -> Option<SendId> {
        self.queue.abandon().or_else(|| self.waiting.pop_front()).map(|id| self.take_back(id))
    }

    fn take_back(&mut self, id: KeyId) -> SendId {
        self.free.push(id);
        self.keys[id.index()].holder
    }

    /// Fails if the NIC has left revocations undone for too long.
    pub(super) fn check_deadline(&mut self, now: Duration) -> Result<(), Error> {
        if self.is_revoking() && now > *self.stalled_since.get_or_insert(now) + REVOCATION_LIMIT {
            return Err(Error::Timeout { what: "revoking a key", limit: REVOCATION_LIMIT });
        }
        Ok(())
    }

    /// Destroys all keys, and waits for that. Nothing is lent or revoked afterwards.
    pub(super) fn shut_down(&mut self) {
        self.queue.destroy();
        (self.keys, self.free, self.waiting, self.limit) = Default::default();
    }
}
