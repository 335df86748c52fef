//! Messages from an endpoint to itself, through the library as a runtime uses it.

use anyhow::{Result, bail, ensure};
use tagwire::plumbing::running_time;
use tagwire::{Completion, Device, Endpoint, Offload, Selector};

use super::{LIMIT, Observation, Verdict};
use crate::buffers::Pool;

/// Empty, inline, around a packet, around the eager limit, and rendezvous.
const SIZES: [usize; 8] = [0, 8, 200, 4080, 4097, 8192, 8193, 1 << 18];

pub(super) fn run(device: &Device, offload: Offload) -> Result<Observation> {
    let endpoint = Endpoint::builder().device(device.clone()).offload(offload).open()?;
    let itself = endpoint.insert(&endpoint.address())?;
    let (mut pool, mut tag) = (Pool::default(), 0);
    for len in SIZES {
        for (registered, expected) in [(true, true), (true, false), (false, true), (false, false)] {
            tag += 1;
            let selector = Selector::tag(tag).from(itself);
            let mut message = pool.take(&endpoint, len, registered)?;
            fastrand::Rng::with_seed(tag).fill(&mut message);
            let mut room = pool.take(&endpoint, len, registered)?;
            room.fill(0);
            if expected {
                endpoint.receive(selector, room, tag)?;
                endpoint.send(itself, tag, message, tag)?;
            } else {
                endpoint.send(itself, tag, message, tag)?;
                until("did not arrive", len, || Ok(endpoint.probe(selector)?))?;
                endpoint.receive(selector, room, tag)?;
            }
            let [one, other] = [next(&endpoint, len)?, next(&endpoint, len)?];
            ensure!(one.bytes()? == other.bytes()?, "a message of {len} bytes was corrupted");
            [one, other].into_iter().for_each(|done| pool.give_back(done.buffer));
        }
    }
    let matched = endpoint.stats().matched_hardware;
    endpoint.close()?;
    Ok((Verdict::Passed, format!("{tag} messages intact, {matched} of them matched by the NIC")))
}

fn next(endpoint: &Endpoint, len: usize) -> Result<Completion> {
    until("did not complete", len, || Ok(endpoint.wait(LIMIT / 20)))
}

fn until<T>(failure: &str, len: usize, mut look: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    let began = running_time();
    loop {
        let is_late = running_time() - began > LIMIT;
        match look()? {
            Some(found) => return Ok(found),
            None if is_late => bail!("a message of {len} bytes {failure} in {} s", LIMIT.as_secs()),
            None => std::thread::yield_now(),
        }
    }
}
