//! Atomic operations: their results, and that none is applied twice.

use std::time::Duration;

use tagwire_emulator::{Config, Fault, Net};

use super::{PATIENCE, World, config};
use crate::AtomicOp::*;
use crate::{Atomic, AtomicOp, Endpoint, Error, Key, Kind, Number, Region, Rights};

/// A NIC with this fault `plan`, which is reached through shared memory or over UDP.
pub(super) fn nic(is_on_network: bool, plan: &str) -> Config {
    config(|nic| {
        if is_on_network {
            nic.net.insert(Net::on("10.0.0.1")).shares_memory = false;
        }
        nic.faults = plan.parse().unwrap();
    })
}

/// `len` aligned zeros.
pub(super) fn region(endpoint: &Endpoint, len: usize) -> Region {
    endpoint.expose(endpoint.allocate(len).unwrap(), Rights::ReadWrite).unwrap()
}

pub(super) fn word(region: &Region, offset: usize) -> u64 {
    let mut bytes = [0; 8];
    region.read(offset, &mut bytes);
    u64::from_ne_bytes(bytes)
}

fn bytes_of<T: Number>(number: T) -> Vec<u8> {
    match T::DATATYPE.size() {
        4 => (number.into_bits() as u32).to_ne_bytes().into(),
        _ => number.into_bits().to_ne_bytes().into(),
    }
}

/// An operation, the number before it, its comparand and operand, and the number after it.
type Case<T> = (AtomicOp, T, T, T, T);

/// Each number lies between two others, which must not change.
fn check<T: Number>(world: &mut World, owner: usize, cases: impl IntoIterator<Item = Case<T>>) {
    let (mut region, size) = (region(&world.endpoints[owner], 24), T::DATATYPE.size());
    let among = |number| [vec![0xa5; size], bytes_of(number), vec![0xa5; size]].concat();
    for (op, old, comparand, operand, new) in cases {
        region.write(0, &among(old));
        let (peer, atomic) = (world.peer(0, owner), Atomic::comparing(op, comparand, operand));
        let (key, room) = (region.key(), vec![0; size]);
        world.endpoints[0].fetch_atomic(peer, key, size as u64, atomic, room, 7).unwrap();
        let (done, mut after) = (world.next(0), vec![0; 3 * size]);
        assert_eq!((done.kind, done.token), (Kind::FetchAtomic, 7));
        region.read(0, &mut after);
        let found = done.number::<T>().unwrap().into_bits();
        assert_eq!((found, after), (old.into_bits(), among(new)), "{op:?} on {:?}", T::DATATYPE);
    }
}

const ARITHMETIC: [Case<u8>; 27] = [
    (Read, 5, 0, 9, 5),
    (Swap, 5, 0, 9, 9),
    (Add, 5, 0, 9, 14),
    (Add, 0, 0, 9, 9),
    (Product, 5, 0, 9, 45),
    (Min, 5, 0, 9, 5),
    (Min, 9, 0, 5, 5),
    (Max, 5, 0, 9, 9),
    (Max, 9, 0, 5, 9),
    (CompareSwap, 5, 5, 9, 9),
    (CompareSwap, 5, 4, 9, 5),
    (LogicalAnd, 4, 0, 2, 1),
    (LogicalAnd, 4, 0, 0, 0),
    (LogicalOr, 0, 0, 2, 1),
    (LogicalOr, 0, 0, 0, 0),
    (LogicalXor, 4, 0, 2, 0),
    (LogicalXor, 4, 0, 0, 1),
    (SwapIfNotEqual, 5, 5, 9, 5),
    (SwapIfNotEqual, 5, 4, 9, 9),
    (SwapIfLess, 5, 5, 9, 5),
    (SwapIfLess, 5, 6, 9, 9),
    (SwapIfAtMost, 5, 4, 9, 5),
    (SwapIfAtMost, 5, 5, 9, 9),
    (SwapIfGreater, 5, 5, 9, 5),
    (SwapIfGreater, 5, 4, 9, 9),
    (SwapIfAtLeast, 5, 6, 9, 5),
    (SwapIfAtLeast, 5, 5, 9, 9),
];
const BITWISE: [Case<u8>; 4] = [
    (And, 0b1100, 0, 0b1010, 0b1000),
    (Or, 0b1100, 0, 0b1010, 0b1110),
    (Xor, 0b1100, 0, 0b1010, 0b0110),
    (MaskedSwap, 0b1100, 0b0110, 0b0011, 0b1010),
];

fn converted<T>(cases: &[Case<u8>], to: impl Fn(u8) -> T) -> impl Iterator<Item = Case<T>> {
    cases.iter().map(move |&(op, a, b, c, d)| (op, to(a), to(b), to(c), to(d)))
}

#[test]
fn every_operation_is_right_for_every_type_on_both_links_and_on_our_own_memory() {
    for (is_on_network, owner) in [(false, 1), (true, 1), (false, 0)] {
        let world = &mut World::pair_of(&nic(is_on_network, ""), &Endpoint::builder());
        check(world, owner, converted(&ARITHMETIC, i32::from));
        check(world, owner, converted(&ARITHMETIC, u32::from));
        check(world, owner, converted(&ARITHMETIC, i64::from));
        check(world, owner, converted(&ARITHMETIC, u64::from));
        check(world, owner, converted(&ARITHMETIC, f32::from));
        check(world, owner, converted(&ARITHMETIC, f64::from));
        check(world, owner, converted(&BITWISE, |bits| u32::from(bits) * 0x1001_0001));
        check(world, owner, converted(&BITWISE, |bits| u64::from(bits) * 0x1000_0001_0001_0001));
        check(world, owner, [(Add, -1i32, 0, 3, 2), (Min, 1, 0, -1, -1), (Product, -2, 0, 3, -6)]);
        check(world, owner, [(Add, 0xffff_ffffi64, 0, 1, 1 << 32), (Max, -1, 0, 1, 1)]);
        check(world, owner, [(Max, u32::MAX, 0, 1, u32::MAX), (Product, 1 << 31, 0, 2, 0)]);
        // A loop that compared values would never end on the first.
        check(world, owner, [(Swap, f64::NAN, 0., 1., 1.), (SwapIfNotEqual, f64::NAN, 0., 1., 1.)]);
        check(world, owner, [(CompareSwap, -0f32, 0., 1., -0.), (Add, -0., 0., 1.5, 1.5)]);
        assert_eq!(world.endpoints[0].stats().atomics, 6 * 27 + 2 * 4 + 11);
    }
}

#[test]
fn an_array_is_changed_number_by_number_and_fetched_into_any_buffer() {
    const COUNT: u32 = 300;
    let mut world = World::pair_of(&Config::default(), &Endpoint::builder());
    let (region, peer) = (region(&world.endpoints[1], 4 * COUNT as usize), world.peer(0, 1));
    let numbers = |each: fn(u32) -> u32| Vec::from_iter((0..COUNT).map(each));
    let (endpoint, key) = (&world.endpoints[0], region.key());
    endpoint.atomic(peer, key, 0, Atomic::array(Add, &numbers(|at| at % 3)), 0).unwrap();
    let room = || super::vectored(&[0; 4 * COUNT as usize]);
    for op in [Product, Read] {
        let atomic = Atomic::array(op, &numbers(|at| at));
        endpoint.fetch_atomic(peer, key, 0, atomic, room(), 0).unwrap();
    }
    let done = world.next(0);
    assert_eq!((done.kind, done.result.unwrap().len), (Kind::Atomic, region.size()));
    for expected in [numbers(|at| at % 3), numbers(|at| at % 3 * at)] {
        let expected = Vec::from_iter(expected.into_iter().flat_map(u32::to_ne_bytes));
        assert_eq!(super::contents(&world.next(0).buffer), expected);
    }
    drop(region);
    world.finish("arrays");
}

#[test]
fn bad_arguments_are_refused_and_a_region_needs_both_rights() {
    let mut world = World::pair_of(&Config::default(), &Endpoint::builder());
    let (region, peer) = (region(&world.endpoints[1], 16), world.peer(0, 1));
    let one = || Atomic::new(Add, 1u64);
    for (offset, atomic, room, why) in [
        (4, one(), 8, "aligned"),
        (0, one(), 7, "too short"),
        (0, Atomic::new(Xor, 1f64), 8, "bitwise"),
        (0, Atomic::array::<u64>(Add, &[]), 8, "at least one"),
        (u64::MAX - 7, one(), 8, "that long"),
    ] {
        let (endpoint, room) = (&world.endpoints[0], vec![0; room]);
        let refused = endpoint.fetch_atomic(peer, region.key(), offset, atomic, room, 0);
        assert!(refused.unwrap_err().to_string().contains(why), "{why}");
    }
    let owner = &world.endpoints[1];
    let lesser = [Rights::Read, Rights::Write]
        .map(|rights| owner.expose(owner.allocate(8).unwrap(), rights).unwrap());
    for (key, offset) in [(lesser[0].key(), 0), (lesser[1].key(), 0), (region.key(), 16)] {
        world.endpoints[0].atomic(peer, key, offset, one(), 0).unwrap();
        assert!(matches!(world.next(0).result, Err(Error::AccessDenied(_))));
    }
    assert_eq!([&lesser[0], &lesser[1], &region].map(|it| word(it, 0)), [0; 3]);
}

#[test]
fn a_refusal_in_flight_with_atomics_leaves_them_in_doubt_and_repeats_none() {
    let mut doubts = 0;
    for seed in 0..100 {
        let (mut rng, mut world) = (fastrand::Rng::with_seed(seed), World::new(seed));
        (0..2).for_each(|_| world.add(nic(seed % 2 == 1, ""), Endpoint::builder()).unwrap());
        let (region, peer) = (region(&world.endpoints[1], 8 * 12), world.peer(0, 1));
        let (key, wrong) = (region.key(), Key::from(u64::from(region.key()) ^ 0x80));
        for token in 0..12 {
            let endpoint = &world.endpoints[0];
            match rng.u8(..4) {
                0 => endpoint.write(peer, wrong, 0, vec![0; 8], token).unwrap(),
                _ => endpoint.atomic(peer, key, 8 * token, Atomic::new(Add, 1u64), token).unwrap(),
            }
            (0..rng.usize(..20)).for_each(|_| world.turn());
        }
        for done in [(); 12].map(|()| world.next(0)) {
            match (done.kind, done.result, word(&region, 8 * done.token as usize)) {
                (Kind::Write, Err(Error::AccessDenied(_)), 0) | (Kind::Atomic, Ok(_), 1) => {}
                (Kind::Atomic, Err(Error::InDoubt(_)), times @ 0..=1) => doubts += times,
                other => panic!("seed {seed}, operation {}: {other:?}", done.token),
            }
        }
    }
    assert!(doubts > 0, "no operation in doubt had been applied");
}

/// What became of additions of 1 to a counter.
#[derive(Debug, Default)]
struct Tally {
    sum: u64,
    /// What those that succeeded found.
    found: Vec<u64>,
    in_doubt: u64,
}

const ADDERS: usize = 8;
const ADDS: usize = 40;

/// Eight endpoints add to one counter of the first's, several at a time. With `is_loop` it is
/// floating point. `meanwhile` is called between rounds.
fn add_up(world: &mut World, is_loop: bool, mut meanwhile: impl FnMut(&World)) -> Tally {
    let (counter, mut tally) = (region(&world.endpoints[0], 8), Tally::default());
    let one = if is_loop { Atomic::new(Add, 1f64) } else { Atomic::new(Add, 1u64) };
    let value = |bits| if is_loop { f64::from_bits(bits) as u64 } else { bits };
    for _ in 0..ADDS / 4 {
        let mut posted = 0;
        for who in (0..ADDERS).cycle().take(4 * ADDERS) {
            let (endpoint, peer) = (&world.endpoints[who], world.peer(who, 0));
            match endpoint.fetch_atomic(peer, counter.key(), 0, one.clone(), vec![0; 8], 0) {
                Ok(()) => posted += 1,
                Err(_) => _ = endpoint.reconnect(peer),
            }
        }
        meanwhile(world);
        let everyone = Vec::from_iter(0..ADDERS);
        let has_ended =
            |world: &World| world.completions.iter().map(Vec::len).sum::<usize>() == posted;
        let turn = |_| {
            world.simulation.pass(Duration::from_micros(200));
            world.run(&everyone, 20, has_ended)
        };
        assert!((0..PATIENCE).any(turn), "an addition hangs");
        for done in world.completions.iter_mut().flat_map(|own| own.drain(..)) {
            match done.number::<u64>() {
                Ok(bits) => tally.found.push(value(bits)),
                Err(Error::InDoubt(_)) => tally.in_doubt += 1,
                Err(Error::Peer { .. }) => {}
                Err(error) => panic!("{error}"),
            }
        }
    }
    tally.found.sort_unstable();
    Tally { sum: value(word(&counter, 0)), ..tally }
}

fn adders(seed: u64, nic: impl Fn(usize) -> Config) -> World {
    let builder = Endpoint::builder()
        .peer_timeout(Duration::from_millis(8))
        .connect_timeout(Duration::from_secs(2));
    let mut world = World::new(seed);
    (0..ADDERS).for_each(|who| world.add(nic(who), builder.clone()).unwrap());
    world
}

#[test]
fn eight_endpoints_that_add_to_one_counter_get_the_exact_sum_under_loss() {
    for seed in 0..4 {
        let (is_on_network, is_loop) = (seed % 2 == 1, seed / 2 == 1);
        let plan = |who| format!("loss=5%,duplicate=10%,reorder=5%/30us,seed={seed}{who}");
        let mut world = adders(seed, |who| nic(is_on_network, &plan(who)));
        let Tally { sum, found, .. } = add_up(&mut world, is_loop, |_| ());
        assert_eq!(sum, (ADDERS * ADDS) as u64, "seed {seed}");
        assert!(found.into_iter().eq(0..sum), "seed {seed}");
        assert!(world.inspectors[0].injected(Fault::Loss) > 5, "seed {seed}");
    }
}

#[test]
fn under_worse_faults_the_sum_lies_between_the_successes_and_those_with_the_doubts() {
    let (mut applied_in_doubt, mut lost_in_doubt) = (0, 0);
    for seed in 0..12 {
        let (mut rng, is_on_network) = (fastrand::Rng::with_seed(seed), seed % 2 == 1);
        let mut world = adders(seed, |who| {
            let mut nic =
                nic(is_on_network, &format!("loss=2%,link-down=0/300ms,seed={seed}{who}"));
            nic.net.iter_mut().for_each(|net| net.max_silence = Duration::from_millis(50));
            nic
        });
        let Tally { sum, found, in_doubt } = add_up(&mut world, seed / 2 % 3 == 0, |world| {
            (0..rng.usize(..8)).for_each(|_| world.turn());
            if rng.u8(..3) == 0 {
                world.inspectors[rng.usize(..ADDERS)].strike(Fault::LinkDown);
            }
        });
        let successes = found.len() as u64;
        let context = format!("seed {seed}: {sum} of {successes} and {in_doubt} in doubt");
        assert!((successes..=successes + in_doubt).contains(&sum), "{context}");
        assert!(found.is_sorted_by(|a, b| a < b) && successes > 0, "{context}");
        applied_in_doubt += sum - successes;
        lost_in_doubt += successes + in_doubt - sum;
    }
    assert!(applied_in_doubt > 0 && lost_in_doubt > 0, "{applied_in_doubt}, {lost_in_doubt}");
}
