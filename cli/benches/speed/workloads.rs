//! What this program does when it has started itself to be measured.

use std::hint::black_box;
use std::time::Duration;

use anyhow::{Result, bail};
use tagwire::{Buffer, Completion, Endpoint, Peer, Selector};

use crate::engine::{Kind, Queue};
use crate::puppet::resident;

pub const FLAG: &str = "workload";
pub const MESSAGES: usize = 32_768;
pub const WARM_UP: usize = 16_384;

/// Callgrind counts only what runs inside this.
#[expect(unsafe_code, reason = "callgrind finds it by its name")]
// SAFETY: nothing else in the program has this name.
#[unsafe(no_mangle)]
#[inline(never)]
fn counted(work: &mut dyn FnMut()) {
    work();
    // Or the call would become a jump.
    black_box(());
}

pub fn run(arguments: &[String]) -> Result<()> {
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["match", kind, depth] => {
            let mut queue = Queue::new(Kind::ALL[kind.parse::<usize>()?], depth.parse()?);
            counted(&mut || queue.turn_over());
        }
        ["size", kind] => {
            let before = resident("VmRSS:");
            let _queue = Queue::new(Kind::ALL[kind.parse::<usize>()?], 1_000_000);
            println!("{}", (resident("VmRSS:") - before) as f64 / 1e6);
        }
        [part, window] => println!("{}", pass_messages(part, window.parse()?)?),
        _ => bail!("there is no workload {arguments:?}"),
    }
    Ok(())
}

/// A call's cost is all that runs in one of these. The compiler knows none of their arguments.
mod calls {
    use super::*;

    #[inline(never)]
    pub fn inject(endpoint: &Endpoint, to: Peer, tag: u64, bytes: &[u8]) {
        endpoint.inject(to, tag, bytes).unwrap();
    }

    #[inline(never)]
    pub fn send(endpoint: &Endpoint, to: Peer, tag: u64, buffer: Buffer, token: u64) {
        endpoint.send(to, tag, buffer, token).unwrap();
    }

    #[inline(never)]
    pub fn receive(endpoint: &Endpoint, from: Peer, tag: u64, buffer: Buffer, token: u64) {
        endpoint.receive(Selector::tag(tag).from(from), buffer, token).unwrap();
    }

    #[inline(never)]
    pub fn poll(endpoint: &Endpoint) -> Option<Completion> {
        endpoint.poll()
    }
}

fn next(endpoint: &Endpoint) -> Completion {
    loop {
        if let Some(completion) = calls::poll(endpoint) {
            return completion;
        }
    }
}

/// Two endpoints, and how they know each other.
fn connected() -> Result<([Endpoint; 2], [Peer; 2])> {
    let [sender, receiver] = [Endpoint::open()?, Endpoint::open()?];
    let peers = [sender.insert(&receiver.address())?, receiver.insert(&sender.address())?];
    sender.inject(peers[0], 0, &[])?;
    receiver.receive(Selector::tag(0), Vec::new(), 0)?;
    while receiver.wait(Duration::from_secs(1)).is_none() {}
    // Valgrind is so slow that the helper would take over, and its work would go uncounted.
    [&sender, &receiver].iter().for_each(|side| side.set_background_progress(false));
    Ok(([sender, receiver], peers))
}

/// Passes windows of 8-byte messages from one endpoint to another, of which `part` is counted.
/// Gives the number of completions that the NIC wrote for the counted side.
fn pass_messages(part: &str, window: usize) -> Result<u64> {
    let ([sender, receiver], [to, from]) = connected()?;
    let [mut full, mut empty] = [1, 0].map(|byte| {
        std::iter::repeat_with(|| Buffer::from(vec![byte; 8])).take(window).collect::<Vec<_>>()
    });
    let completions =
        || if part == "receive" { &receiver } else { &sender }.stats().nic_completions;
    let mut before = 0;
    for first in (0..WARM_UP + MESSAGES).step_by(window) {
        before = if first == WARM_UP { completions() } else { before };
        let step = |name, work: &mut dyn FnMut()| match first >= WARM_UP && name == part {
            true => counted(work),
            false => work(),
        };
        step("receive", &mut || {
            while let Some(buffer) = empty.pop() {
                calls::receive(&receiver, from, black_box(7), buffer, black_box(0));
            }
        });
        // A receiver polls in vain while it waits, which no message is charged for.
        assert!(receiver.poll().is_none() && (part != "send" || sender.poll().is_none()));
        if part == "send" {
            step("send", &mut || {
                while let Some(buffer) = full.pop() {
                    calls::send(&sender, to, black_box(7), buffer, black_box(0));
                }
            });
        } else {
            step("inject", &mut || {
                full.iter().for_each(|bytes| calls::inject(&sender, to, black_box(7), bytes));
            });
        }
        step("receive", &mut || (0..window).for_each(|_| empty.push(next(&receiver).buffer)));
        step("send", &mut || (full.len()..window).for_each(|_| full.push(next(&sender).buffer)));
        assert!(empty.iter().all(|buffer| **buffer == [1; 8]));
        empty.iter_mut().for_each(|buffer| buffer.fill(0));
    }
    Ok(completions() - before)
}
