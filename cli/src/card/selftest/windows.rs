//! Whether a key that a work request has opened lets a peer do only what it was opened for.

use anyhow::{Context, Result, bail, ensure};
use tagwire_driver::{Binding, CompletionQueue, Data, RevocationQueue, Window};
use tagwire_hal::Device;
use tagwire_ring::codes::syndrome;
use tagwire_ring::cqe::{Cqe, Outcome};
use tagwire_ring::wqe::{Operation, RemoteSegment, Request};

use super::rig::{LEN, Rig, pattern};
use super::{Observation, Verdict, judged};

/// The window is on this part of the source. Neither end is aligned.
const OFFSET: usize = 101;
const OPENED: usize = LEN / 2 + 7;

/// What is tried after a READ that must work. A refusal ends the connection, so a rig serves for one.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Trespass {
    AfterRevocation,
    /// The value that the key has now, with the addresses of its last use.
    OldAddresses,
    PastTheEnd,
    Write,
}

struct Revoker<D: Device> {
    queue: RevocationQueue<D, ()>,
    cq: CompletionQueue<D>,
}

impl<D: Device> Revoker<D> {
    fn revoke(&mut self, rig: &mut Rig<D>, window: &Window<D>) -> Result<()> {
        self.queue.revoke(window, ());
        rig.expect("a revocation", |_| self.cq.is_ready())?;
        match Cqe::parse(&self.cq.poll().context("a completion has gone")?)?.outcome {
            Outcome::Sent { counter, .. } => Ok(self.queue.complete(counter)?),
            other => bail!("a revocation ended with {other:?}"),
        }
    }
}

/// Waits for the sender's last request, and gives its syndrome if it fails.
fn outcome<D: Device>(rig: &mut Rig<D>, before: usize) -> Result<Option<u8>> {
    rig.expect("a request", |rig| rig.at_sender().count() > before)?;
    Ok(match rig.at_sender().nth(before) {
        Some(Outcome::SendFailed { syndrome, .. }) => Some(syndrome),
        _ => None,
    })
}

/// Opens a window, and reads all of it with the very next request.
fn bind_and_read<D: Device>(rig: &mut Rig<D>, binding: &Binding) -> Result<()> {
    let (operation, before) = (Operation::Read(binding.remote()), rig.at_sender().count());
    let into = Data::at(rig.nic.segment(rig.target.iova(), OPENED));
    rig.target.span().write(0, &[0; OPENED]);
    let request = Request { operation, signalled: true, fenced: false };
    rig.sender.post_binding(binding, &request, into, ());
    rig.sender.ring();
    if let Some(code) = outcome(rig, before)? {
        bail!("a READ through an open window failed with {}", syndrome::name(code));
    }
    let is_intact = rig.target_bytes()[..OPENED] == pattern()[OFFSET..][..OPENED];
    ensure!(is_intact, "a READ through a window gave wrong bytes");
    Ok(())
}

pub fn run<D: Device>(rig: &mut Rig<D>, trespass: Trespass) -> Result<Observation> {
    if !rig.nic.capabilities().has_windows {
        return Ok((Verdict::Skipped, "the NIC has no memory windows".into()));
    }
    let (mut window, cq) = (Window::new(&rig.nic)?, CompletionQueue::new(&rig.nic, 16)?);
    let mut revoker = Revoker { queue: RevocationQueue::new(&cq)?, cq };
    let iova = rig.source.iova() + OFFSET as u64;
    // This binding is never posted, as when its connection has failed first.
    window.bind(iova, OPENED, 1);
    revoker.revoke(rig, &window)?;
    let first = window.bind(iova, OPENED, u32::MAX);
    bind_and_read(rig, &first)?;
    revoker.revoke(rig, &window)?;
    let second = window.bind(iova, OPENED, 2);
    bind_and_read(rig, &second)?;

    let at = |address, offset| RemoteSegment::new(address + offset, second.remote().key.get());
    let [old, new] = [first, second].map(|binding| binding.remote().address.get());
    let (what, operation) = match trespass {
        Trespass::AfterRevocation => ("READ after the revocation", Operation::Read(at(new, 0))),
        Trespass::OldAddresses => ("READ at the last use's addresses", Operation::Read(at(old, 0))),
        Trespass::PastTheEnd => ("READ of one byte too many", Operation::Read(at(new, 1))),
        Trespass::Write => ("WRITE", Operation::Write(at(new, 0))),
    };
    if trespass == Trespass::AfterRevocation {
        revoker.revoke(rig, &window)?;
    }
    let before = rig.at_sender().count();
    rig.start(operation, Data::at(rig.nic.segment(rig.target.iova(), OPENED)))?;
    let refusal = outcome(rig, before)?;
    let fate = refusal.map_or("success", syndrome::name);
    judged(refusal.is_some(), format!("READs worked, and a {what} ended with {fate}"))
}
