//! Seeded sequences of posts, arrivals, probes and cancels, against the linear model.
//!
//! The append race needs a NIC, so the endpoint's schedule tests cover it.

use fastrand::Rng;
use tagwire_matching::model::Linear;
use tagwire_matching::{Arrival, Cancel, Label, ListOp, Matcher, Offloader, OutOfStep, Pattern};

/// A list that only records what it is told.
#[derive(Default)]
struct Recorder(Vec<(ListOp<u32>, u16)>);

impl Offloader for Recorder {
    type Entry = u32;

    fn prepare(&mut self, receive: u32, _: &Pattern, _: u16) -> Option<u32> {
        Some(receive)
    }

    fn submit(&mut self, op: ListOp<u32>, handled: u16) {
        self.0.push((op, handled));
    }
}

fn arrive(matcher: &mut Matcher<u32>, id: u32, label: Label, nic: &mut Recorder) -> Option<u32> {
    match matcher.arrive(label, id, true, |id| id, nic) {
        Arrival::Matched(receive, _) => Some(receive),
        Arrival::Queued(_) => None,
    }
}

fn exact(tag: u64) -> Pattern {
    Pattern::new(tag, 0, None)
}

fn run(seed: u64) {
    let mut rng = Rng::with_seed(seed);
    let (tags, masks) = (1 << rng.u32(1..9), rng.choice([1, 3, 40]).unwrap());
    let masks: Vec<u64> =
        (0..masks).map(|n| if n == 0 { 0 } else { rng.u64(..) & rng.u64(..) }).collect();
    let (mut matcher, mut model, mut nic) =
        (Matcher::new(4), Linear::default(), Recorder::default());
    let mut post_share = 0;
    for id in 0..1500 {
        // Each queue in turn grows long enough to be indexed.
        if id % 250 == 0 {
            post_share = rng.u8(..100);
        }
        let label = Label { tag: rng.u64(..tags), source: rng.u32(..3) };
        let pattern = Pattern::new(
            label.tag,
            *rng.choice(&masks).unwrap(),
            rng.bool().then_some(label.source),
        );
        if rng.u8(..10) == 0 {
            let expected = model.clone().post(id, pattern);
            assert_eq!(matcher.peek(&pattern).map(|found| *found.1), expected, "seed {seed}");
            let victim = rng.u32(..=id);
            let posted = model.receives.iter().position(|receive| receive.0 == victim);
            assert_eq!(
                matcher.cancel(victim, &mut nic) != Cancel::TooLate,
                posted.is_some(),
                "seed {seed}"
            );
            posted.map(|position| model.receives.remove(position));
        } else if rng.u8(..100) < post_share {
            let taken = matcher.take(&pattern).map(|found| found.1);
            assert_eq!(taken, model.post(id, pattern), "seed {seed}");
            if taken.is_none() {
                matcher.post(id, pattern, rng.bool(), &mut nic);
            }
        } else {
            assert_eq!(
                arrive(&mut matcher, id, label, &mut nic),
                model.arrive(id, label),
                "seed {seed}"
            );
        }
        matcher.settle(&mut nic);
        for (op, _) in nic.0.drain(..) {
            match op {
                ListOp::Remove(_) => drop(matcher.removal_done(true).unwrap()),
                ListOp::Sync => matcher.sync_done(),
                ListOp::Append { .. } => {}
            }
        }
    }
}

#[test]
fn every_pairing_is_the_linear_models() {
    (0..600).for_each(run);
}

#[test]
fn a_receive_waits_for_an_older_one_in_software_and_then_moves_up() {
    let (mut matcher, mut nic) = (Matcher::new(4), Recorder::default());
    matcher.post(0, Pattern::new(0, 0xf, None), false, &mut nic);
    matcher.post(1, exact(5), true, &mut nic);
    matcher.post(2, exact(0x15), true, &mut nic);
    assert_eq!(nic.0, [(ListOp::Append { next: 1, entry: 2 }, 0)]);
    assert_eq!(matcher.declines().order, 1);

    assert_eq!(arrive(&mut matcher, 9, Label { tag: 5, source: 0 }, &mut nic), Some(0));
    matcher.settle(&mut nic);
    assert_eq!(nic.0[1..], [(ListOp::Append { next: 2, entry: 1 }, 1)]);
}

#[test]
fn thousands_of_unrelated_software_receives_do_not_block_offload() {
    let (mut matcher, mut nic) = (Matcher::<u32>::new(4), Recorder::default());
    for id in 0..5000 {
        matcher.post(
            id,
            Pattern::new(u64::from(id) * 2, 0, (id % 2 == 0).then_some(1)),
            false,
            &mut nic,
        );
    }
    matcher.post(5000, Pattern::new(2000, 0, Some(1)), true, &mut nic);
    matcher.post(5001, Pattern::new(2001, 0, Some(1)), true, &mut nic);
    assert_eq!(nic.0, [(ListOp::Append { next: 1, entry: 5001 }, 0)]);
}

#[test]
fn the_count_is_reported_long_before_it_wraps() {
    let (mut matcher, mut nic) = (Matcher::new(4), Recorder::default());
    for id in 0..70_000 {
        arrive(&mut matcher, id, Label { tag: 0, source: 0 }, &mut nic);
        matcher.settle(&mut nic);
        matcher.sync_done();
    }
    assert_eq!(nic.0, [16384, 32768, 49152, 0].map(|count| (ListOp::Sync, count)));
}

#[test]
fn a_cancel_that_loses_to_a_match_keeps_the_slot_until_both_are_answered() {
    let (mut matcher, mut nic) = (Matcher::<u32>::new(1), Recorder::default());
    matcher.post(0, exact(1), true, &mut nic);
    matcher.post(1, exact(2), true, &mut nic);
    assert_eq!(matcher.cancel(0, &mut nic), Cancel::Pending);
    assert_eq!((matcher.consumed(0), matcher.release(0)), (Ok(0), Ok(0)));
    matcher.settle(&mut nic);
    assert_eq!(nic.0.len(), 2);
    assert_eq!(matcher.removal_done(false), Ok(None));
    matcher.settle(&mut nic);
    assert_eq!(nic.0[2], (ListOp::Append { next: 0, entry: 1 }, 0));
}

#[test]
fn reports_that_no_list_could_make_are_refused() {
    let (mut matcher, mut nic) = (Matcher::<u32>::new(2), Recorder::default());
    matcher.post(0, exact(1), true, &mut nic);
    assert_eq!(matcher.consumed(1), Err(OutOfStep));
    assert_eq!(matcher.consumed(900), Err(OutOfStep));
    assert_eq!(matcher.release(0), Err(OutOfStep));
    assert_eq!(matcher.removal_done(true), Err(OutOfStep));
    assert_eq!(matcher.consumed(0), Ok(0));
    assert_eq!(matcher.consumed(0), Err(OutOfStep));
}
