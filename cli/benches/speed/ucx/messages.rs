//! What one message costs either stack, counted in the guest.

use std::time::Duration;

use anyhow::{Result, ensure};

use super::stacks::{Side, Stack, Tagwire, Ucx};
use super::stepper::{instructions, system_calls};
use crate::report::Spread;

const SIZES: [usize; 3] = [8, 4096, 1 << 20];
const SAMPLES: usize = 5;
/// A multiple of the requests that either stack has one completion for.
const MESSAGES: usize = 128;
/// What the NICs count, in the files that `tagwire emulate --counters` keeps.
const COUNTED: [&str; 3] = ["doorbells", "completions", "dma_bytes"];
/// The NICs have done all that they can by then, and after several the files show it.
const PAUSE: Duration = Duration::from_millis(2);

/// Runs a call, and says what it has cost.
type Meter<'a, T> = &'a dyn Fn(&mut dyn FnMut()) -> T;

/// Passes one message, and gives the cost of its two posts and of each poll that finds something.
fn pass<T>(
    stack: &mut dyn Stack,
    (len, is_expected): (usize, bool),
    meter: Meter<'_, T>,
) -> Result<Vec<(Side, T)>> {
    let mut costs = Vec::new();
    stack.prepare(len);
    let order =
        if is_expected { [Side::Receiver, Side::Sender] } else { [Side::Sender, Side::Receiver] };
    for poster in order {
        costs.push((poster, meter(&mut || stack.post(poster))));
        let arrivals = stack.events(Side::Receiver);
        for round in 0.. {
            ensure!(round < 30_000, "a message of {len} bytes is stranded");
            std::thread::sleep(PAUSE);
            let steps = costs.len();
            for side in [Side::Receiver, Side::Sender] {
                let (before, cost) = (stack.events(side), meter(&mut || stack.poll(side)));
                costs.extend((stack.events(side) > before).then_some((side, cost)));
            }
            let is_over = match poster {
                _ if poster == order[1] => stack.has_finished(),
                Side::Sender => stack.events(Side::Receiver) > arrivals,
                Side::Receiver => true,
            };
            if is_over && costs.len() == steps {
                break;
            }
        }
    }
    ensure!(stack.is_intact(), "a message of {len} bytes is wrong");
    Ok(costs)
}

/// The sums over both NICs.
fn read_counters() -> [f64; 3] {
    std::thread::sleep(25 * PAUSE);
    let read = |nic| -> Option<serde_json::Value> {
        serde_json::from_slice(&std::fs::read(format!("/media/nic{nic}.json")).ok()?).ok()
    };
    let nics = [0, 1].map(|nic| read(nic).expect("each NIC keeps its counters in a file"));
    COUNTED.map(|name| nics.iter().filter_map(|nic| nic[name].as_f64()).sum())
}

fn on_the_bus(work: &mut dyn FnMut()) -> [f64; 3] {
    let (before, (), after) = (read_counters(), work(), read_counters());
    [0, 1, 2].map(|at| after[at] - before[at])
}

fn of_sender<T>(costs: Vec<(Side, T)>) -> impl Iterator<Item = T> {
    costs.into_iter().filter(|step| step.0 == Side::Sender).map(|step| step.1)
}

fn count(stack: &mut dyn Stack, case: (usize, bool)) -> Result<String> {
    let mut run = |count| (0..count).try_for_each(|_| pass(stack, case, &|call| call()).map(drop));
    run(16)?;
    let mut outcome = Ok(());
    let totals = on_the_bus(&mut || outcome = run(MESSAGES));
    outcome?;
    let each = COUNTED.iter().zip(totals);
    let mut words =
        Vec::from_iter(each.map(|(name, all)| format!("{name}={}", all / MESSAGES as f64)));

    let samples = (0..SAMPLES).map(|_| pass(stack, case, &instructions));
    let samples = samples.collect::<Result<Vec<_>>>()?;
    let sum = |costs: &Vec<(Side, f64)>| costs.iter().map(|step| step.1).sum::<f64>();
    words.extend(samples.iter().map(|costs| format!("instructions={}", sum(costs))));
    let sender = Spread::of(samples.into_iter().map(|costs| of_sender(costs).sum()));
    words.push(format!("sender={}", sender.median));
    let calls = pass(stack, case, &system_calls)?;
    words.push(format!("system_calls={}", sum(&calls)));
    if stack.has_revoked_a_key() {
        // After its post, the sender's polls give the NIC nothing to do but the revocation.
        let polls = Vec::from_iter(of_sender(pass(stack, case, &on_the_bus)?).skip(1));
        for (at, name) in COUNTED.iter().enumerate() {
            words.push(format!("key_{name}={}", polls.iter().map(|it| it[at]).sum::<f64>()));
        }
    }
    Ok(words.join(" "))
}

/// Prints a line for each case.
pub fn count_in_guest(name: &str, offload: bool) -> Result<()> {
    let mut stack: Box<dyn Stack> = match name {
        "ucx" => Box::new(Ucx::open(offload)?),
        _ => Box::new(Tagwire::open(offload)?),
    };
    let offload = if offload { "on" } else { "off" };
    for len in SIZES {
        for (order, is_expected) in [("expected", true), ("unexpected", false)] {
            let counts = count(&mut *stack, (len, is_expected))?;
            println!("stack={name} offload={offload} bytes={len} order={order} {counts}");
        }
    }
    Ok(())
}
