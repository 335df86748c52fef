//! Counters that endpoints add 1 to, and what they must have come to.

use std::collections::{BTreeMap, HashSet};

use tagwire::{Atomic, AtomicOp, Endpoint, Error, Region, Rights};

use crate::World;

pub(super) struct Addition {
    pub(super) owner: usize,
    pub(super) target: usize,
    pub(super) token: u64,
    is_loop: bool,
}

/// Each endpoint's region has an integer, and after it floating point, which takes a loop.
#[derive(Default)]
pub(super) struct Counters {
    regions: BTreeMap<usize, Region>,
    additions: Vec<Addition>,
}

fn value(bytes: &[u8], is_loop: bool) -> u64 {
    let bits = u64::from_ne_bytes(bytes.try_into().expect("a counter has eight bytes"));
    if is_loop { f64::from_bits(bits) as u64 } else { bits }
}

impl Counters {
    pub(super) fn additions(&self) -> &[Addition] {
        &self.additions
    }

    /// It adds nothing if the target's NIC does not let it have counters.
    pub(super) fn add(
        &mut self,
        world: &mut World,
        owner: usize,
        target: usize,
        is_loop: bool,
    ) -> Result<(), Error> {
        if !self.regions.contains_key(&target) {
            let region = world.endpoints[target].expose(vec![0; 16], Rights::ReadWrite);
            self.regions.extend(region.map(|region| (target, region)));
        }
        let Some(key) = self.regions.get(&target).map(Region::key) else { return Ok(()) };
        let (peer, offset) = (world.peer(owner, target), 8 * u64::from(is_loop));
        let one = if is_loop {
            Atomic::new(AtomicOp::Add, 1f64)
        } else {
            Atomic::new(AtomicOp::Add, 1u64)
        };
        let start = |endpoint: &Endpoint, buffer, token| {
            endpoint.fetch_atomic(peer, key, offset, one, buffer, token)
        };
        let (token, ()) = world.post(owner, &[0; 8], false, start)?;
        self.additions.push(Addition { owner, target, token, is_loop });
        Ok(())
    }

    /// Checks that no addition was applied twice, or against what its completion said. Gives those
    /// that have failed.
    pub(super) fn check<'a>(&'a self, world: &'a World) -> Vec<(&'a Addition, &'a Error)> {
        let mut failures = Vec::new();
        for (&target, region) in &self.regions {
            for is_loop in [false, true] {
                let (mut bytes, mut found, mut in_doubt) = ([0; 8], HashSet::new(), 0);
                region.read(8 * usize::from(is_loop), &mut bytes);
                let sum = value(&bytes, is_loop);
                for it in
                    self.additions.iter().filter(|it| (it.target, it.is_loop) == (target, is_loop))
                {
                    let record = world.record(it.token).expect("all have completed");
                    if let Err(error) = &record.result {
                        in_doubt += u64::from(matches!(error, Error::InDoubt(_)));
                        failures.push((it, error));
                    } else {
                        let old = value(&record.bytes, is_loop);
                        assert!(
                            old < sum && found.insert(old),
                            "addition {} found {old}",
                            it.token
                        );
                    }
                }
                let most = found.len() as u64 + in_doubt;
                assert!(sum <= most, "a counter of {target} is {sum}, and can be {most} at most");
            }
        }
        failures
    }

    pub(super) fn revoke(&mut self) {
        self.regions.clear();
    }
}
