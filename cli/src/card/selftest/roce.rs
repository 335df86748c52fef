//! Whether an Ethernet port carries traffic under each kind of setting, to itself or to another.
//!
//! Only with another port do the packets cross a cable, and a switch.

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use tagwire_driver::{
    CompletionQueue, Data, DatagramQueue, Nic, Path, QueuePair, Remote, RemoteKey, Rights,
    RoceSettings,
};
use tagwire_hal::{Device, DmaBuffer};
use tagwire_ring::codes::syndrome;
use tagwire_ring::counter::Psn;
use tagwire_ring::cqe::{Cqe, Outcome};
use tagwire_ring::ethernet::Mac;
use tagwire_ring::wqe::{Operation, RemoteSegment, Request};

use super::rig::{LEN, pattern};
use super::{Check, LIMIT, Verdict};

const QKEY: u32 = 0x7465_7374;
const GREETING: &[u8] = b"tagwire selftest";
/// A network may lose a datagram, so one is sent this often until one arrives.
const RESEND: Duration = Duration::from_millis(500);

/// Runs each check from `nics[0]` to `nics[1]`, which may be the same.
pub fn checks<D: Device>(nics: [&Arc<Nic<D>>; 2]) -> Vec<Check> {
    let plain = RoceSettings::default();
    let marked = RoceSettings { vlan: Some(0), dscp: 26, priority: 3, ..plain };
    let way = if Arc::ptr_eq(nics[0], nics[1]) { "to itself" } else { "to the other port" };
    // A switch may refuse the last two with no fault of the card's.
    [
        ("roce_link_local", [plain; 2], Verdict::Passed),
        ("roce_ipv4", nics.map(|nic| RoceSettings { ipv4: ipv4(nic), ..plain }), Verdict::Passed),
        ("roce_priority", [marked; 2], Verdict::Noted),
        ("roce_jumbo", [RoceSettings { mtu: Some(9000), ..plain }; 2], Verdict::Noted),
    ]
    .into_iter()
    .map(|(name, settings, verdict)| {
        let outcome = match trade(nics, settings) {
            Ok(mtu) => {
                Ok((verdict, format!("a datagram, a WRITE and a READ {way}, path MTU {mtu}")))
            }
            Err(error) if verdict == Verdict::Noted => Ok((verdict, format!("{error:#}"))),
            Err(error) => Err(error),
        };
        Check::new(name, outcome, Vec::new())
    })
    .collect()
}

/// Reads a port's `IP@MAC`: its own address, and its router's.
pub fn parse_route(text: &str) -> Result<RoceSettings> {
    let parts =
        text.split_once('@').and_then(|(ip, mac)| ip.trim().parse().ok().zip(Mac::parse(mac)));
    let Some((ip, mac)) = parts else {
        bail!("give the port's IPv4 address and its router's MAC, as in 10.0.0.5@0c:42:a1:00:00:01")
    };
    Ok(RoceSettings { ipv4: Some((ip, 32)), gateway: Some(mac), ..RoceSettings::default() })
}

/// Runs from one port to another, with each frame addressed to a router.
pub fn through_routers<D: Device>(
    nics: [&Arc<Nic<D>>; 2],
    routes: Option<[RoceSettings; 2]>,
) -> Check {
    let outcome = match routes {
        Some(routes) => trade(nics, routes)
            .map(|_| (Verdict::Passed, "a datagram, a WRITE and a READ by way of routers".into())),
        None => Ok((Verdict::Skipped, "it needs --peer-device and --routes".into())),
    };
    Check::new("roce_gateway", outcome, Vec::new())
}

/// An address from the range that hosts choose for themselves, and that no router forwards.
fn ipv4(nic: &Nic<impl Device>) -> Option<(Ipv4Addr, u8)> {
    let [.., high, low] = nic.port().address.ethernet()?.mac.0;
    Some((Ipv4Addr::new(169, 254, high.clamp(1, 254), low), 16))
}

/// One side of a check. Fields drop in order: queue pairs, then what they use.
struct End<D: Device> {
    pair: QueuePair<D, ()>,
    datagrams: DatagramQueue<D>,
    cq: CompletionQueue<D>,
    memory: DmaBuffer<D>,
    nic: Arc<Nic<D>>,
    path: Path,
    is_greeted: bool,
}

impl<D: Device> End<D> {
    /// Without `blocks` of send ring, it serves the other side's requests.
    fn new(nic: &Arc<Nic<D>>, settings: RoceSettings, blocks: u32) -> Result<Self> {
        let path = Path::new(nic.port(), None, Path::PEER_TIMEOUT)?.with_roce(nic, settings)?;
        let cq = CompletionQueue::on_path(nic, 2 * DatagramQueue::<D>::MAX_COMPLETIONS, path)?;
        let (pair, datagrams) =
            (QueuePair::one_sided(&cq, blocks)?, DatagramQueue::new(&cq, QKEY)?);
        let (memory, nic) = (DmaBuffer::new(nic.device(), 2 * LEN)?, Arc::clone(nic));
        Ok(Self { pair, datagrams, cq, memory, nic, path, is_greeted: false })
    }

    fn as_remote(&self) -> Remote {
        Remote {
            address: self.path.port().address,
            qpn: self.pair.number(),
            mtu: self.path.port().mtu,
            log_reads_served: self.nic.capabilities().log_reads_served,
            its_psn: Psn::default(),
            our_psn: Psn::default(),
        }
    }

    fn poll(&mut self) -> Result<()> {
        self.nic.device().idle();
        self.nic.serve()?;
        while let Some(raw) = self.cq.poll() {
            match Cqe::parse(&raw)? {
                Cqe { qpn, outcome } if qpn == self.datagrams.qpn() => {
                    self.is_greeted |=
                        self.datagrams.complete(outcome)?.as_deref() == Some(GREETING);
                }
                Cqe { outcome: Outcome::Sent { .. }, .. } => drop(self.pair.retire()),
                Cqe { outcome: Outcome::SendFailed { syndrome: why, .. }, .. } => {
                    bail!("a datagram arrived, but a WRITE or a READ got {}", syndrome::name(why))
                }
                Cqe { outcome, .. } => bail!("nothing caused the completion {outcome:?}"),
            }
        }
        Ok(())
    }
}

/// Polls both ends until `done`, and says whether that came within `limit`.
fn watch<D: Device>(
    ends: &mut [End<D>; 2],
    limit: Duration,
    done: impl Fn(&[End<D>; 2]) -> bool,
) -> Result<bool> {
    let device = Arc::clone(ends[0].nic.device());
    let deadline = device.now() + limit;
    loop {
        let is_late = device.now() > deadline;
        ends.iter_mut().try_for_each(End::poll)?;
        if done(ends) || is_late {
            return Ok(done(ends));
        }
        device.pause(Duration::from_millis(1));
    }
}

/// Sends a datagram, writes to the other end and reads that back. Gives the path MTU in bytes.
fn trade<D: Device>(nics: [&Arc<Nic<D>>; 2], settings: [RoceSettings; 2]) -> Result<u32> {
    let mut ends = [End::new(nics[0], settings[0], 64)?, End::new(nics[1], settings[1], 0)?];
    let (remotes, listener) = (ends.each_ref().map(End::as_remote), ends[1].datagrams.qpn());
    for _ in 0..LIMIT.as_millis() / RESEND.as_millis() {
        ends[0].datagrams.send(remotes[1].address, listener, GREETING);
        if watch(&mut ends, RESEND, |ends| ends[1].is_greeted)? {
            break;
        }
    }
    ensure!(ends[1].is_greeted, "no datagram arrived in {} s", LIMIT.as_secs());

    let [near, far] = &mut ends;
    near.pair.connect(&remotes[1])?;
    far.pair.connect(&remotes[0])?;
    let key = RemoteKey::new(&far.nic, far.memory.iova(), LEN, Rights::ReadWrite)?;
    let there = RemoteSegment::new(far.memory.iova(), key.value());
    near.memory.span().write(0, &pattern());
    for (operation, offset) in [(Operation::Write(there), 0), (Operation::Read(there), LEN as u64)]
    {
        let data = Data::at(near.nic.segment(near.memory.iova() + offset, LEN));
        near.pair.post(&Request { operation, signalled: true, fenced: false }, data, ());
    }
    near.pair.ring();
    let is_done = watch(&mut ends, LIMIT, |ends| ends[0].pair.outstanding() == 0)?;
    ensure!(is_done, "a WRITE or a READ did not complete in {} s", LIMIT.as_secs());
    let mut returned = vec![0; LEN];
    ends[0].memory.span().read(LEN, &mut returned);
    ensure!(returned == pattern(), "a READ did not return what was written");
    Ok(128 << remotes[0].mtu.min(remotes[1].mtu))
}
