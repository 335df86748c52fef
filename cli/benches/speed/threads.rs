//! Two threads against one, each exchanging with itself.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, ensure};
use tagwire::{Buffer, Context, Endpoint, Peer, Selector};

use crate::report::{Report, Target};

const ROUNDS: usize = 15;
const WINDOW: u64 = 16;
const RUN: Duration = Duration::from_millis(60);

/// A context, and itself as a peer.
type Loop<'a> = (&'a Context, Peer);

/// Millions of 8-byte messages a second.
fn exchange((context, own): Loop<'_>) -> Result<f64> {
    let mut buffers = Vec::from_iter((0..WINDOW).map(|_| Buffer::from(vec![0; 8])));
    let (start, mut sent) = (Instant::now(), 0);
    while start.elapsed() < RUN {
        for (tag, buffer) in (sent..).zip(buffers.drain(..)) {
            context.receive(Selector::tag(tag), buffer, tag)?;
        }
        (sent..sent + WINDOW).try_for_each(|tag| context.inject(own, tag, &tag.to_ne_bytes()))?;
        while buffers.len() < WINDOW as usize {
            let Some(done) = context.poll() else { continue };
            ensure!(done.number::<u64>()? == done.token, "message {} is wrong", done.token);
            buffers.push(done.buffer);
        }
        sent += WINDOW;
    }
    Ok(sent as f64 / start.elapsed().as_secs_f64() / 1e6)
}

fn rate(loops: &[Loop<'_>]) -> Result<f64> {
    std::thread::scope(|scope| {
        let threads = Vec::from_iter(loops.iter().map(|&it| scope.spawn(move || exchange(it))));
        threads.into_iter().map(|thread| thread.join().expect("no thread panics")).sum()
    })
}

fn two_and_one(loops: [Loop<'_>; 2]) -> Result<Vec<[f64; 2]>> {
    (0..ROUNDS).map(|_| Ok([rate(&loops)?, rate(&loops[..1])?])).collect()
}

fn named(endpoint: &Endpoint, number: usize) -> Result<Loop<'_>> {
    let own = endpoint.insert(&endpoint.address())?.at(number);
    Ok((endpoint.named(number).context("there is no such context")?, own))
}

pub fn measure(_: &Path, report: &mut Report) -> Result<()> {
    let open = |device: &str| {
        anyhow::Ok(Endpoint::builder().device(device.parse()?).named_contexts(2).open()?)
    };
    let first = open("emu")?;
    let pairs = two_and_one([named(&first, 0)?, named(&first, 1)?])?;
    report.ratio("M/s on named contexts: two threads / one", &pairs, Target::AtLeast(1.4));
    report.aim(Target::AtLeast(1.8));

    // Another setting is another NIC, and so another lock.
    let second = open("emu:tags=126")?;
    let pairs = two_and_one([named(&first, 0)?, named(&second, 0)?])?;
    report.ratio("the same, with an emulated NIC for each thread", &pairs, Target::None);
    Ok(())
}
