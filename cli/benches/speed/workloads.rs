//! What this program does when it has started itself to be measured.

use std::hint::black_box;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use tagwire::{Buffer, Completion, Endpoint, Peer, Selector};

use crate::engine::{Kind, Queue};
use crate::puppet::resident;

pub const FLAG: &str = "workload";
pub const MESSAGES: usize = 32_768;
pub const WARM_UP: usize = 16_384;

/// One endpoint is counted, and it deals with this many others in turn.
const PEERS: usize = 8;

/// What the counted endpoint does with each message.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Case {
    Inject,
    Send,
    /// The receives are posted first.
    InOrder,
    /// The same, and the messages come in the reverse order.
    OutOfOrder,
    /// The messages come first.
    Unexpected,
}

impl Case {
    pub const ALL: [Self; 5] =
        [Self::Inject, Self::Send, Self::InOrder, Self::OutOfOrder, Self::Unexpected];
}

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
        ["peers", ref role @ ..] => crate::peers::play(role)?,
        ["guest", stack, offload] => crate::ucx::count_in_guest(stack, offload == "on")?,
        ["long"] => println!("{}", pass_long_messages(true)?.keys),
        ["region", client] => crate::atomics::serve(client)?,
        ["match", kind, depth] => {
            let mut queue = Queue::new(Kind::ALL[kind.parse::<usize>()?], depth.parse()?);
            counted(&mut || queue.turn_over());
        }
        ["size", kind] => {
            let before = resident("VmRSS:");
            let _queue = Queue::new(Kind::ALL[kind.parse::<usize>()?], 1_000_000);
            println!("{}", (resident("VmRSS:") - before) as f64 / 1e6);
        }
        [case, window, len] => {
            let case = Case::ALL[case.parse::<usize>()?];
            println!("{}", pass_messages(case, window.parse()?, len.parse()?)?);
        }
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

/// An endpoint, and the counted one as it knows it.
struct Other {
    endpoint: Endpoint,
    hub: Peer,
    /// What the counted one knows it as.
    peer: Peer,
}

fn open() -> Result<Endpoint> {
    Ok(Endpoint::builder().device(tagwire::Device::emulated()).open()?)
}

fn connect(hub: &Endpoint) -> Result<Other> {
    let endpoint = open()?;
    let (peer, to_hub) = (hub.insert(&endpoint.address())?, endpoint.insert(&hub.address())?);
    hub.inject(peer, 0, &[])?;
    endpoint.receive(Selector::tag(0), Vec::new(), 0)?;
    while endpoint.wait(Duration::from_secs(1)).is_none() {}
    // Valgrind is so slow that the helper would take over, and its work would go uncounted.
    endpoint.set_background_progress(false);
    Ok(Other { endpoint, hub: to_hub, peer })
}

pub struct LongMessages {
    /// At both ends, from the first message on.
    pub commands_each: f64,
    keys: u64,
}

/// Passes messages of 1 MiB, with four in flight.
pub fn pass_long_messages(registered: bool) -> Result<LongMessages> {
    const LEN: usize = 1 << 20;
    const ROUNDS: u64 = 64;
    let hub = open()?;
    let Other { endpoint: other, peer, .. } = connect(&hub)?;
    other.set_background_progress(true);
    // Queue pairs are still being made for the next peer.
    std::thread::sleep(Duration::from_millis(100));
    let buffer =
        |of: &Endpoint| if registered { of.allocate(LEN) } else { Ok(vec![0; LEN].into()) };
    let commands = || hub.stats().firmware_commands + other.stats().firmware_commands;
    let before = commands();
    for _ in 0..ROUNDS {
        for tag in 0..4 {
            other.receive(Selector::tag(tag), buffer(&other)?, 0)?;
            hub.send(peer, tag, buffer(&hub)?, 0)?;
        }
        for endpoint in [&other, &hub].repeat(4) {
            next(endpoint).result?;
        }
    }
    let keys = hub.stats().sent_rendezvous;
    ensure!(keys > 0, "no message was offered with a key");
    Ok(LongMessages { commands_each: (commands() - before) as f64 / (4 * ROUNDS) as f64, keys })
}

/// Passes windows of 8-byte messages, each with a new tag, into buffers of `len` bytes.
/// Gives the number of completions that the NIC wrote for the counted endpoint.
fn pass_messages(case: Case, window: usize, len: usize) -> Result<u64> {
    let hub = open()?;
    let others = (0..PEERS).map(|_| connect(&hub)).collect::<Result<Vec<_>>>()?;
    hub.set_background_progress(false);
    let other = |tag: u64| &others[tag as usize % PEERS];
    let [mut full, mut empty] = [vec![1; 8], vec![0; len]]
        .map(|bytes| Vec::from_iter((0..window).map(|_| Buffer::from(bytes.clone()))));
    let mut before = 0;
    for first in (0..WARM_UP + MESSAGES).step_by(window) {
        before = if first == WARM_UP { hub.stats().nic_completions } else { before };
        let count = |work: &mut dyn FnMut()| if first >= WARM_UP { counted(work) } else { work() };
        let tags = || first as u64..(first + window) as u64;
        if matches!(case, Case::Inject | Case::Send) {
            for (tag, buffer) in tags().zip(empty.drain(..)) {
                other(tag).endpoint.receive(Selector::tag(tag), buffer, 0)?;
            }
            // A sender polls in vain while it waits, which no message is charged for.
            assert!(case == Case::Inject || hub.poll().is_none());
            count(&mut || match case {
                Case::Inject => tags()
                    .for_each(|tag| calls::inject(&hub, other(tag).peer, tag, black_box(&[1; 8]))),
                _ => tags()
                    .zip(full.drain(..))
                    .for_each(|(tag, buffer)| calls::send(&hub, other(tag).peer, tag, buffer, tag)),
            });
            empty.extend(tags().map(|tag| next(&other(tag).endpoint).buffer));
            count(&mut || (full.len()..window).for_each(|_| full.push(next(&hub).buffer)));
        } else {
            let mut post = || {
                let mut buffers = tags().zip(empty.drain(..));
                count(&mut || {
                    buffers.by_ref().for_each(|(tag, buffer)| {
                        calls::receive(&hub, other(tag).peer, tag, buffer, tag)
                    })
                });
            };
            (case != Case::Unexpected).then(&mut post);
            // So does a receiver.
            assert!(hub.poll().is_none());
            let inject = |tag| other(tag).endpoint.inject(other(tag).hub, tag, &[1; 8]);
            match case {
                Case::OutOfOrder => tags().rev().try_for_each(inject)?,
                _ => tags().try_for_each(inject)?,
            }
            while case == Case::Unexpected && hub.stats().waiting_messages < window as u64 {
                count(&mut || assert!(calls::poll(&hub).is_none()));
            }
            (case == Case::Unexpected).then(post);
            count(&mut || (0..window).for_each(|_| empty.push(next(&hub).buffer)));
        }
        assert!(empty.len() == window && empty.iter().all(|buffer| buffer[..8] == [1; 8]));
        empty.iter_mut().for_each(|buffer| buffer[..8].fill(0));
    }
    // Each will have to answer another's disconnect.
    others.iter().for_each(|other| other.endpoint.set_background_progress(true));
    hub.set_background_progress(true);
    Ok(hub.stats().nic_completions - before)
}
