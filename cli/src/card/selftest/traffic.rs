//! Messages between two endpoints on one NIC, through the library as a runtime uses it.

use std::time::Instant;

use anyhow::{Result, bail, ensure};
use tagwire::{Completion, Device, Endpoint, Offload, Selector};

use super::{LIMIT, Observation, Verdict};
use crate::buffers::Pool;

/// Empty, inline, around a packet, around the eager limit, and rendezvous.
const SIZES: [usize; 8] = [0, 8, 200, 4080, 4097, 8192, 8193, 300_001];

pub(super) fn run(device: &Device, offload: Offload) -> Result<Observation> {
    let open = || Endpoint::builder().device(device.clone()).offload(offload).open();
    let (sender, receiver) = (open()?, open()?);
    let (to, from) = (sender.insert(&receiver.address())?, receiver.insert(&sender.address())?);
    let (mut pool, mut tag) = (Pool::default(), 0);
    for len in SIZES {
        for (registered, expected) in [(true, true), (true, false), (false, true), (false, false)] {
            tag += 1;
            let selector = Selector::tag(tag).from(from);
            let mut message = pool.take(&sender, len, registered)?;
            fastrand::Rng::with_seed(tag).fill(&mut message);
            let mut room = pool.take(&receiver, len, registered)?;
            room.fill(0);
            if expected {
                receiver.receive(selector, room, tag)?;
                sender.send(to, tag, message, tag)?;
            } else {
                sender.send(to, tag, message, tag)?;
                until("did not arrive", len, || Ok(receiver.probe(selector)?))?;
                receiver.receive(selector, room, tag)?;
            }
            let (received, sent) = (next(&receiver, len)?, next(&sender, len)?);
            ensure!(received.bytes()? == sent.bytes()?, "a message of {len} bytes was corrupted");
            [received, sent].into_iter().for_each(|done| pool.give_back(done.buffer));
        }
    }
    let matched = receiver.stats().matched_hardware;
    sender.close()?;
    receiver.close()?;
    Ok((Verdict::Passed, format!("{tag} messages intact, {matched} of them matched by the NIC")))
}

fn next(endpoint: &Endpoint, len: usize) -> Result<Completion> {
    until("did not complete", len, || Ok(endpoint.wait(LIMIT / 20)))
}

fn until<T>(failure: &str, len: usize, mut look: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    let began = Instant::now();
    loop {
        let is_late = began.elapsed() > LIMIT;
        match look()? {
            Some(found) => return Ok(found),
            None if is_late => bail!("a message of {len} bytes {failure} in {} s", LIMIT.as_secs()),
            None => std::thread::yield_now(),
        }
    }
}
