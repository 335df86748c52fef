//! Credit: what bounds the memory that unexpected messages take.
//!
//! A sender spends credit on each eager message. The receiver grants it *ahead* of need from half
//! of its budget at most, and recalls it from senders that have gone idle. A sender that is short
//! asks, and the other half serves that. So the answer is no only while messages lie unreceived,
//! and the sender then announces those that were waiting for it.

/// The most payload that fits in the record of a waiting message.
pub(crate) const IN_RECORD: usize = 22;
/// Longer payloads are stored in multiples of this.
pub(crate) const GRAIN: usize = 64;
/// What a waiting message takes besides its payload: its record, and its place in the indexes.
const RECORD: usize = 128;
/// A sender is topped up at half of this, which then still pays for a fragmented message.
const FIRST_WINDOW: usize = 128 << 10;
const MAX_WINDOW: usize = 1 << 20;
/// A smaller grant is not worth a message.
const LEAST_AHEAD: usize = 1024;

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
    size: usize,
    free: usize,
    /// Taken by messages that wait. The rest has been granted.
    held: usize,
}

impl Budget {
    pub(crate) fn new(size: usize) -> Self {
        Self { size, free: size, held: 0 }
    }

    /// Credit has come back unspent, or its message needed no memory.
    #[inline]
    pub(crate) fn refund(&mut self, amount: usize) {
        self.free += amount;
    }

    /// A message that cost this much has to wait.
    #[inline]
    pub(crate) fn hold(&mut self, amount: usize) {
        self.held += amount;
    }

    /// It has been received.
    #[inline]
    pub(crate) fn release(&mut self, amount: usize) {
        self.held -= amount;
        self.free += amount;
    }

    #[inline]
    pub(crate) fn held(&self) -> usize {
        self.held
    }

    fn granted(&self) -> usize {
        self.size - self.free - self.held
    }

    /// What an idle one of so many `senders` may keep, if it is time to recall the rest.
    pub(crate) fn idle_share(&self, senders: usize) -> Option<usize> {
        let quarter = self.size / 4;
        (self.granted() > quarter).then(|| (quarter / senders.max(1)).min(FIRST_WINDOW))
    }

    /// What more a sender that has `taken` this much may have. It cannot take the others' share.
    fn room_for(&self, taken: usize) -> usize {
        self.free.min((self.size / 4 * 3).saturating_sub(taken))
    }

    /// Each grant takes a part of what is left, so that late senders get some too.
    fn room_ahead(&self) -> usize {
        self.free.min((self.size / 2).saturating_sub(self.granted())) / 4
    }
}

/// What a receiver tells a sender.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Grant {
    pub(crate) amount: u32,
    /// If the sender had asked, whether it now has what it asked for.
    pub(crate) answer: Option<bool>,
}

/// The receiver's account of one sender. Where a call takes `held`, that is what the sender's
/// waiting messages take.
#[derive(Debug, Default)]
pub(crate) struct RxCredits {
    /// Granted, and not yet seen to be spent.
    granted: usize,
    /// Below this, the sender gets more unasked.
    low_mark: usize,
    /// Doubles with each grant, so that quiet peers tie up little.
    window: usize,
    /// What `granted` was at the last look for idle senders.
    last_seen: Option<usize>,
    is_recalled: bool,
    is_denied: bool,
}

impl RxCredits {
    /// An account, and the credit that it starts with.
    pub(crate) fn open(budget: &mut Budget, held: usize) -> (Self, u32) {
        let mut account = Self { window: FIRST_WINDOW, ..Self::default() };
        let first = account.grant_ahead(budget, held).amount;
        (account, first)
    }

    /// Takes the cost of a message that has arrived, and says whether the sender had the credit.
    #[inline]
    pub(crate) fn charge(&mut self, cost: usize) -> bool {
        self.granted.checked_sub(cost).map(|left| self.granted = left).is_some()
    }

    pub(crate) fn granted(&self) -> usize {
        self.granted
    }

    /// Whether the sender has asked for credit that the budget had no room for.
    pub(crate) fn is_denied(&self) -> bool {
        self.is_denied
    }

    /// Whether it is time for [`RxCredits::top_up`].
    #[inline]
    pub(crate) fn is_low(&self) -> bool {
        self.granted < self.low_mark
    }

    /// More for a sender that is low or was denied, if any can be spared.
    pub(crate) fn top_up(&mut self, budget: &mut Budget, held: usize) -> Option<Grant> {
        let grant = (self.is_low() || self.is_denied).then(|| self.grant_ahead(budget, held));
        grant.filter(|grant| grant.amount > 0).inspect(|_| self.is_denied = false)
    }

    fn grant_ahead(&mut self, budget: &mut Budget, held: usize) -> Grant {
        let room = budget.room_ahead().min(budget.room_for(held + self.granted));
        let amount = room.min(self.window.saturating_sub(self.granted));
        let amount = if amount < LEAST_AHEAD { 0 } else { amount };
        self.take(budget, amount);
        if self.granted >= self.window {
            self.window = (2 * self.window).min(MAX_WINDOW);
        }
        Grant { amount: amount as u32, answer: None }
    }

    /// Answers a sender that asks for the credit to send one message of this `cost`.
    pub(crate) fn answer(&mut self, budget: &mut Budget, held: usize, cost: usize) -> Grant {
        let (ahead, lacking) = (self.grant_ahead(budget, held), cost.saturating_sub(self.granted));
        let is_granted = lacking <= budget.room_for(held + self.granted);
        let more = if is_granted { lacking } else { 0 };
        self.take(budget, more);
        self.is_denied = !is_granted;
        Grant { amount: ahead.amount + more as u32, answer: Some(is_granted) }
    }

    fn take(&mut self, budget: &mut Budget, amount: usize) {
        budget.free -= amount;
        self.granted += amount;
        (self.low_mark, self.last_seen) = (self.granted / 2, None);
    }

    /// Says whether to recall all but `share`, as nothing has changed since the last call.
    pub(crate) fn recall_if_idle(&mut self, share: usize) -> bool {
        let is_idle = self.last_seen.replace(self.granted) == Some(self.granted);
        is_idle && self.granted > share && !std::mem::replace(&mut self.is_recalled, true)
    }

    /// Takes what was recalled, and says whether the sender had that much to give.
    pub(crate) fn take_back(&mut self, budget: &mut Budget, amount: usize) -> bool {
        let is_right = std::mem::take(&mut self.is_recalled) && self.charge(amount);
        if is_right {
            budget.refund(amount);
            (self.low_mark, self.window) = (self.granted / 2, FIRST_WINDOW);
        }
        is_right
    }
}

/// What a sender is to do with a message that it could not send eagerly.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Shortage {
    Wait,
    /// Ask for the credit, and wait for the answer.
    Ask,
    Announce,
}

/// The sender's side.
#[derive(Debug, Default)]
pub(crate) struct TxCredits {
    credit: usize,
    is_asking: bool,
    /// Whether the last answer was no.
    was_denied: bool,
    /// Whether that still holds: it does for the messages that were waiting for it.
    is_denied: bool,
}

impl TxCredits {
    pub(crate) fn add(&mut self, Grant { amount, answer }: Grant) {
        self.credit = self.credit.saturating_add(amount as usize);
        self.is_asking &= answer.is_none();
        (self.was_denied, self.is_denied) = (answer == Some(false), answer == Some(false));
    }

    pub(crate) fn credit(&self) -> usize {
        self.credit
    }

    /// Spends `cost`, and says whether there was that much.
    #[inline]
    pub(crate) fn spend(&mut self, cost: usize) -> bool {
        self.credit.checked_sub(cost).map(|left| self.credit = left).is_some()
    }

    pub(crate) fn shortage(&mut self, cost: usize) -> Shortage {
        match () {
            () if self.credit >= cost => Shortage::Wait,
            () if self.is_denied => Shortage::Announce,
            () if std::mem::replace(&mut self.is_asking, true) => Shortage::Wait,
            () => Shortage::Ask,
        }
    }

    /// No message waits. The receiver may have caught up before the next, so that one asks again.
    pub(crate) fn forget_denial(&mut self) {
        self.is_denied = false;
    }

    pub(crate) fn is_asking(&self) -> bool {
        self.is_asking
    }

    pub(crate) fn was_denied(&self) -> bool {
        self.was_denied
    }

    /// Gives up all but `share`, and says how much that was.
    pub(crate) fn give_back(&mut self, share: usize) -> u32 {
        let amount = self.credit.saturating_sub(share).min(u32::MAX as usize);
        self.credit -= amount;
        amount as u32
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BUDGET: usize = 1 << 20;

    #[derive(Debug)]
    struct Sender {
        rx: RxCredits,
        tx: TxCredits,
        waiting: Vec<usize>,
    }

    impl Sender {
        fn new(budget: &mut Budget) -> Self {
            let ((rx, amount), mut tx) = (RxCredits::open(budget, 0), TxCredits::default());
            tx.add(Grant { amount, answer: None });
            Self { rx, tx, waiting: Vec::new() }
        }

        fn held(&self) -> usize {
            self.waiting.iter().sum()
        }

        /// Says whether it went eagerly.
        fn send(&mut self, budget: &mut Budget, price: usize) -> bool {
            if self.tx.shortage(price) == Shortage::Ask {
                self.tx.add(self.rx.answer(budget, self.held(), price));
            }
            let is_sent = self.tx.spend(price);
            if is_sent {
                assert!(self.rx.charge(price));
                budget.hold(price);
                self.waiting.push(price);
            } else {
                assert_eq!(self.tx.shortage(price), Shortage::Announce);
            }
            self.tx.forget_denial();
            self.rx.top_up(budget, self.held()).into_iter().for_each(|grant| self.tx.add(grant));
            is_sent
        }

        fn receive_all(&mut self, budget: &mut Budget) {
            self.waiting.drain(..).for_each(|price| budget.release(price));
        }
    }

    #[test]
    fn senders_stay_within_the_budget_and_are_denied_only_while_much_is_unreceived() {
        for seed in 0..30 {
            let (mut rng, mut budget) = (fastrand::Rng::with_seed(seed), Budget::new(BUDGET));
            let count = [2, 6, 300][seed as usize % 3];
            let mut senders = Vec::from_iter((0..count).map(|_| Sender::new(&mut budget)));
            let mut denials = 0;
            for _ in 0..4000 {
                let (sender, price) = (&mut senders[rng.usize(..count)], cost(rng.usize(..=8192)));
                if rng.u16(..400) == 0 {
                    senders.iter_mut().for_each(|sender| sender.receive_all(&mut budget));
                } else if !sender.send(&mut budget, price) {
                    denials += 1;
                    assert!(budget.held() > BUDGET / 2 - price, "seed {seed}");
                }
                let taken = senders.iter().map(|it| it.held() + it.rx.granted);
                assert!(taken.clone().all(|taken| taken <= BUDGET / 4 * 3), "seed {seed}");
                assert_eq!(taken.sum::<usize>() + budget.free, BUDGET, "seed {seed}");
            }
            assert!(denials > 0, "seed {seed}");
        }
    }

    #[test]
    fn idle_senders_give_back_all_but_their_share() {
        let mut budget = Budget::new(BUDGET);
        let mut senders = Vec::from_iter((0..64).map(|_| Sender::new(&mut budget)));
        let share = budget.idle_share(64).expect("much has been granted");
        for Sender { rx, tx, .. } in senders.iter_mut().filter(|it| it.rx.granted > share) {
            assert!(!rx.take_back(&mut budget, 1), "nothing was recalled");
            assert_eq!([(); 3].map(|()| rx.recall_if_idle(share)), [false, true, false]);
            assert!(rx.take_back(&mut budget, tx.give_back(share) as usize));
        }
        assert_eq!(budget.idle_share(64), None);
    }
}
