//! Credit: what bounds the memory that unexpected messages take.
//!
//! A sender spends credit on each eager message. Whenever its credit runs low,
//! as the receiver reckons it, the receiver answers with more, or with word
//! that there is none. So a sender that is short waits for that answer, and
//! after a no it announces its messages instead.

/// The most payload that fits in the record of a waiting message.
pub(crate) const IN_RECORD: usize = 22;
/// Longer payloads are stored in multiples of this.
pub(crate) const GRAIN: usize = 64;
/// What a waiting message takes besides its payload: its record, and its place in the indexes.
const RECORD: usize = 128;
/// A grant is none, or enough for an eager message of any length.
pub(crate) const LEAST_GRANT: usize = cost(8192);
const FIRST_WINDOW: usize = 64 << 10;
const MAX_WINDOW: usize = 1 << 20;

/// The bytes that a payload of `len` takes outside its record.
#[inline]
pub(crate) const fn stored_len(len: usize) -> usize {
    if len <= IN_RECORD { 0 } else { len.next_multiple_of(GRAIN) }
}

/// The credit that an eager message of `len` bytes needs.
#[inline]
pub(crate) const fn cost(len: usize) -> usize {
    RECORD + stored_len(len)
}

/// The receiver's budget, which all its peers draw on.
pub(crate) struct Budget {
    free: usize,
    /// The most that one peer may have, so that it cannot take the others' share.
    cap: usize,
}

impl Budget {
    pub(crate) fn new(bytes: usize) -> Self {
        Self { free: bytes, cap: bytes / 4 * 3 }
    }

    /// A message has left the receiver's memory, or never needed any.
    #[inline]
    pub(crate) fn refund(&mut self, amount: usize) {
        self.free += amount;
    }
}

/// What a receiver tells a sender.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Grant {
    pub(crate) amount: u32,
    /// No more is coming until the receiver has taken some messages.
    pub(crate) exhausted: bool,
}

/// The receiver's account of one sender.
#[derive(Debug)]
pub(crate) struct RxCredits {
    /// Granted, and not yet seen to be spent.
    granted: usize,
    /// Spent on messages that are still waiting.
    held: usize,
    /// Doubles with each grant, so that quiet peers tie up little.
    window: usize,
    exhausted: bool,
}

impl RxCredits {
    /// An account, and the credit that it starts with.
    pub(crate) fn open(budget: &mut Budget) -> (Self, u32) {
        let mut account = Self { granted: 0, held: 0, window: FIRST_WINDOW, exhausted: false };
        let first = account.grant(budget).map_or(0, |grant| grant.amount);
        (account, first)
    }

    /// Takes the cost of a message that has arrived, and says whether the sender had the credit.
    #[inline]
    pub(crate) fn charge(&mut self, cost: usize) -> bool {
        self.granted.checked_sub(cost).map(|left| self.granted = left).is_some()
    }

    /// A message that was charged `cost` has to wait.
    #[inline]
    pub(crate) fn hold(&mut self, cost: usize) {
        self.held += cost;
    }

    /// It has been received.
    #[inline]
    pub(crate) fn release(&mut self, cost: usize) {
        self.held -= cost;
    }

    /// Whether the sender is owed a [`RxCredits::grant`].
    #[inline]
    pub(crate) fn is_low(&self) -> bool {
        self.granted < self.window / 2
    }

    /// Gives a sender that is low what can be spared. It need not be told twice that there is none.
    pub(crate) fn grant(&mut self, budget: &mut Budget) -> Option<Grant> {
        let allowed = (budget.free / 4).min(budget.cap.saturating_sub(self.held + self.granted));
        let amount = Some(allowed.min(self.window - self.granted)).filter(|&it| it >= LEAST_GRANT);
        let amount = amount.unwrap_or(0);
        budget.free -= amount;
        self.granted += amount;
        if self.granted == self.window {
            self.window = (2 * self.window).min(MAX_WINDOW);
        }
        let was_exhausted = std::mem::replace(&mut self.exhausted, amount == 0);
        let grant = Grant { amount: amount as u32, exhausted: self.exhausted };
        (amount > 0 || !was_exhausted).then_some(grant)
    }

    /// Returns what the sender will now never spend.
    pub(crate) fn close(&self, budget: &mut Budget) {
        budget.refund(self.granted);
    }
}

/// The sender's side.
#[derive(Debug, Default)]
pub(crate) struct TxCredits {
    credit: usize,
    exhausted: bool,
}

impl TxCredits {
    pub(crate) fn add(&mut self, grant: Grant) {
        self.credit = self.credit.saturating_add(grant.amount as usize);
        self.exhausted = grant.exhausted;
    }

    /// Spends `cost`, and says whether there was that much.
    #[inline]
    pub(crate) fn spend(&mut self, cost: usize) -> bool {
        self.credit.checked_sub(cost).map(|left| self.credit = left).is_some()
    }

    /// Whether a message that costs `cost` has no credit, and none is on its way.
    pub(crate) fn is_denied(&self, cost: usize) -> bool {
        self.exhausted && self.credit < cost
    }

    pub(crate) fn is_exhausted(&self) -> bool {
        self.exhausted
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn senders_stay_within_the_budget_and_one_that_is_short_has_always_been_told() {
        const BUDGET: usize = 1 << 20;
        for seed in 0..50 {
            let (mut rng, mut budget) = (fastrand::Rng::with_seed(seed), Budget::new(BUDGET));
            let mut peers = [(); 6].map(|()| {
                let ((rx, amount), mut tx) = (RxCredits::open(&mut budget), TxCredits::default());
                tx.add(Grant { amount, exhausted: amount == 0 });
                (rx, tx, Vec::new())
            });
            for _ in 0..3000 {
                let (rx, tx, waiting) = &mut peers[rng.usize(..6)];
                let price = cost(rng.usize(..=8192));
                if let Some(price) = waiting.pop_if(|_| rng.u8(..4) == 0) {
                    rx.release(price);
                    budget.refund(price);
                } else if tx.spend(price) {
                    assert!(rx.charge(price), "seed {seed}");
                    rx.hold(price);
                    waiting.push(price);
                } else {
                    assert!(tx.is_denied(price), "seed {seed}: it would wait for ever");
                }
                rx.is_low().then(|| rx.grant(&mut budget).map(|grant| tx.add(grant)));
                assert!(rx.held + rx.granted <= BUDGET / 4 * 3, "seed {seed}");
                let taken: usize = peers.iter().map(|(rx, ..)| rx.held + rx.granted).sum();
                assert_eq!(taken + budget.free, BUDGET, "seed {seed}");
            }
        }
    }
}
