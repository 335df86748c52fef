//! Credit: what bounds the memory that unexpected messages take.
//!
//! A sender spends credit on each eager message. Whenever its credit runs low,
//! as the receiver reckons it, the receiver answers with more, or with word
//! that there is none. So a sender that is short waits for that answer, and
//! after a no it announces its messages instead.

use super::protocol::{Control, EAGER_MAX};
use super::waiting::stored_len;

/// What a waiting message takes besides its payload: its record, and its place in the indexes.
const RECORD: usize = 128;
const FIRST_WINDOW: usize = 64 << 10;
const MAX_WINDOW: usize = 1 << 20;

/// The credit that an eager message of `len` bytes needs.
#[inline]
pub(super) const fn cost(len: usize) -> usize {
    RECORD + stored_len(len)
}

/// The receiver's budget, which all its peers draw on.
pub(super) struct Budget {
    free: usize,
    /// The most that one peer may have, so that it cannot take the others' share.
    cap: usize,
}

impl Budget {
    pub(super) fn new(bytes: usize) -> Self {
        Self { free: bytes, cap: bytes / 4 * 3 }
    }

    /// A message has left the receiver's memory, or never needed any.
    #[inline]
    pub(super) fn refund(&mut self, amount: usize) {
        self.free += amount;
    }
}

/// The receiver's account of one sender.
#[derive(Debug)]
pub(super) struct Account {
    /// Granted, and not yet seen to be spent.
    granted: usize,
    /// Spent on messages that are still waiting.
    pub(super) held: usize,
    /// Doubles with each grant, so that quiet peers tie up little.
    window: usize,
    /// Half of that. With less granted, the sender is owed word of more.
    low: usize,
    dry: bool,
}

impl Account {
    /// An account, and the credit that it starts with. That is none, or enough for any message.
    pub(super) fn open(budget: &mut Budget) -> (Self, u32) {
        let mut account =
            Self { granted: 0, held: 0, window: FIRST_WINDOW, low: FIRST_WINDOW / 2, dry: false };
        account.top_up(budget);
        let credit = account.granted as u32;
        (account, credit)
    }

    /// Takes the cost of a message that has arrived, and says whether the sender had the credit.
    #[inline]
    pub(super) fn charge(&mut self, cost: usize) -> bool {
        self.granted.checked_sub(cost).map(|left| self.granted = left).is_some()
    }

    /// Whether the sender can be charged `cost`, and need not be told anything afterwards.
    #[inline(always)]
    pub(super) fn is_ample(&self, cost: usize) -> bool {
        self.granted >= self.low + cost
    }

    /// Like [`Account::charge`], for one that [is ample](Account::is_ample).
    #[inline(always)]
    pub(super) fn spend(&mut self, cost: usize) {
        self.granted -= cost;
    }

    /// What the sender must now be told, if anything.
    #[inline]
    pub(super) fn top_up(&mut self, budget: &mut Budget) -> Option<Control> {
        if self.granted >= self.low {
            return None;
        }
        let allowed = (budget.free / 4).min(budget.cap.saturating_sub(self.held + self.granted));
        let amount = Some(allowed.min(self.window - self.granted))
            .filter(|&amount| amount >= cost(EAGER_MAX));
        let amount = amount.unwrap_or(0);
        budget.free -= amount;
        self.granted += amount;
        if self.granted == self.window {
            self.window = (2 * self.window).min(MAX_WINDOW);
            self.low = self.window / 2;
        }
        let was_dry = std::mem::replace(&mut self.dry, amount == 0);
        (amount > 0 || !was_dry).then_some(Control::Credit { amount: amount as u32, dry: self.dry })
    }

    /// Returns what the sender will now never spend.
    pub(super) fn close(&self, budget: &mut Budget) {
        budget.refund(self.granted);
    }
}

/// The sender's side.
#[derive(Debug, Default)]
pub(super) struct Purse {
    credit: usize,
    pub(super) dry: bool,
}

impl Purse {
    pub(super) fn add(&mut self, amount: u32, dry: bool) {
        self.credit = self.credit.saturating_add(amount as usize);
        self.dry = dry;
    }

    #[inline]
    pub(super) fn covers(&self, len: usize) -> bool {
        len <= EAGER_MAX && cost(len) <= self.credit
    }

    /// Spends the credit for `len` bytes, at most [`EAGER_MAX`], if there is that much.
    #[inline(always)]
    pub(super) fn pay(&mut self, len: usize) -> Option<()> {
        self.credit = self.credit.checked_sub(cost(len))?;
        Some(())
    }

    #[inline]
    pub(super) fn spend(&mut self, len: usize) {
        self.credit -= cost(len);
    }
}
