//! Cycles in a graph of waits.

/// Whom one party waits for, by their numbers.
pub(super) enum Waits {
    /// It is stuck if any one of them is.
    Each(Vec<usize>),
    /// It is stuck only if all of them are.
    Any(Vec<usize>),
}

/// Cycles that share no party, in time linear in the waits.
pub(super) fn find(parties: &[Waits]) -> Vec<Vec<usize>> {
    let targets = |party: usize| match &parties[party] {
        Waits::Each(targets) | Waits::Any(targets) => targets.iter().copied(),
    };
    let mut waiters = vec![Vec::new(); parties.len()];
    (0..parties.len()).for_each(|party| targets(party).for_each(|it| waiters[it].push(party)));

    // How many more of its targets must turn out free for each to be so.
    let mut lacking = Vec::from_iter(parties.iter().map(|waits| match waits {
        Waits::Each(targets) => targets.len(),
        Waits::Any(targets) => targets.len().min(1),
    }));
    let mut free = Vec::from_iter((0..parties.len()).filter(|&party| lacking[party] == 0));
    while let Some(party) = free.pop() {
        for &waiter in &waiters[party] {
            free.extend((lacking[waiter] == 1).then_some(waiter));
            lacking[waiter] = lacking[waiter].saturating_sub(1);
        }
    }

    // Each that is left waits for another that is, so every walk ends in a cycle.
    let (mut is_seen, mut cycles) = (vec![false; parties.len()], Vec::new());
    for start in (0..parties.len()).filter(|&party| lacking[party] > 0) {
        let (mut walk, mut next) = (Vec::new(), Some(start));
        while let Some(party) = next.filter(|&party| !std::mem::replace(&mut is_seen[party], true))
        {
            walk.push(party);
            next = targets(party).find(|&target| lacking[target] > 0);
        }
        let entry = walk.iter().position(|&party| Some(party) == next);
        cycles.extend(entry.map(|entry| walk.split_off(entry)));
    }
    cycles
}

#[cfg(test)]
mod tests {
    use super::Waits::{Any, Each};
    use super::*;

    #[test]
    fn only_parties_that_nobody_can_free_are_in_a_cycle() {
        let with = |second| find(&[Each(vec![1]), second, Each(vec![3, 1]), Each(vec![])]);
        assert_eq!(with(Each(vec![3, 2])), [[1, 2]]);
        assert_eq!(with(Any(vec![2, 0])), [[1, 2]]);
        assert!(with(Any(vec![2, 3])).is_empty() && with(Each(vec![3])).is_empty());
        assert_eq!(find(&[Each(vec![0]), Each(vec![2]), Each(vec![1])]), [vec![0], vec![1, 2]]);
    }
}
