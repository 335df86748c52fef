//! Atomic operations, standard and masked, and their order among writes.

use anyhow::{Context, Result};
use tagwire::{Atomic, AtomicOp, Device, Endpoint, Rights};

use super::{LIMIT, Observation, judged};

const FIRST: u64 = 0x0102_0304_ffff_fffe;
const OPERAND: u64 = 0x00ff_00f0_0f0f_0103;
const ROUNDS: u64 = 32;

type Change = fn(u64) -> u64;

/// The operations that are a request each, and what they make of a number with [`OPERAND`].
const STEPS: [(AtomicOp, Change); 7] = [
    (AtomicOp::Add, |old| old.wrapping_add(OPERAND)),
    (AtomicOp::Xor, |old| old ^ OPERAND),
    (AtomicOp::Or, |old| old | OPERAND),
    (AtomicOp::CompareSwap, |_| OPERAND),
    (AtomicOp::Add, |old| old.wrapping_add(OPERAND)),
    (AtomicOp::And, |old| old & OPERAND),
    (AtomicOp::Read, |old| old),
];

/// Each round writes a number and then changes it, and all are in flight together.
pub(super) fn run(device: &Device, size: usize) -> Result<Observation> {
    let endpoint = Endpoint::builder().device(device.clone()).open()?;
    let itself = endpoint.insert(&endpoint.address())?;
    let region = endpoint.expose(endpoint.allocate(size)?, Rights::ReadWrite)?;
    let bytes = |number: u64| match size {
        4 => (number as u32).to_ne_bytes().to_vec(),
        _ => number.to_ne_bytes().to_vec(),
    };
    let mut expected = Vec::new();
    for round in 0..ROUNDS {
        let mut number = FIRST + round;
        endpoint.write(itself, region.key(), 0, bytes(number), expected.len() as u64)?;
        expected.push(("a write".to_owned(), bytes(number)));
        for (op, change) in STEPS {
            let atomic = match size {
                4 => Atomic::comparing(op, number as u32, OPERAND as u32),
                _ => Atomic::comparing(op, number, OPERAND),
            };
            let token = expected.len() as u64;
            endpoint.fetch_atomic(itself, region.key(), 0, atomic, vec![0; size], token)?;
            expected.push((format!("{op:?}"), bytes(number)));
            number = change(number);
        }
    }
    for _ in &expected {
        let done = endpoint.wait(LIMIT).context("an atomic operation did not complete")?;
        let ((what, wanted), found) = (&expected[done.token as usize], done.bytes()?);
        if found != wanted {
            return judged(false, format!("{what} found {found:02x?}, and not {wanted:02x?}"));
        }
    }
    drop(region);
    endpoint.close()?;
    judged(true, format!("operations on {size} bytes are right, and keep their order with writes"))
}
