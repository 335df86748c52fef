//! A sender and a tag list on one NIC, with nothing between them and an
//! experiment: it may break the rules, and it sees every completion.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use serde::Serialize;
use tagwire_driver::{
    CompletionQueue, Data, Nic, QueuePair, Remote, SharedQueue, SharedQueueShape,
};
use tagwire_hal::{Device, DmaBuffer};
use tagwire_ring::codes::{app, completion, header_op, syndrome, tag_op};
use tagwire_ring::counter::Psn;
use tagwire_ring::cqe::{Cqe, Outcome, RawCqe, Route, Stage};
use tagwire_ring::tag_header::TagHeader;
use tagwire_ring::wqe::{DataSegment, ListAction, Operation, Request};
use zerocopy::IntoBytes;

use super::{Check, LIMIT, Observation, Verdict};

/// The length of the source, and of the target that tags point into.
pub const LEN: usize = 16 << 10;
/// Untagged buffers. One of them stays back from the NIC.
pub const BUFFERS: usize = 64;
const BLOCKS: u32 = 64;
const MAX_TAGS: u16 = 127;
/// How long to listen for completions that nothing is known to owe us.
const AFTERWARDS: Duration = Duration::from_millis(50);

pub type Experiment<D> = fn(&mut Rig<D>) -> Result<Observation>;

/// A completion that an experiment saw.
#[derive(Debug, Serialize)]
pub struct Entry {
    pub meaning: String,
    /// Its 64 bytes, in hexadecimal.
    pub raw: String,
    #[serde(skip)]
    pub at_sender: bool,
    /// Nothing, if the driver would not understand it.
    #[serde(skip)]
    pub outcome: Option<Outcome>,
}

/// Fields drop in order: queue pairs, then what they use.
pub struct Rig<D: Device> {
    pub sender: QueuePair<D, ()>,
    _receiver: QueuePair<D, ()>,
    commands: QueuePair<D, ()>,
    /// The sender's buffers, in which a FIN lands.
    pub replies: SharedQueue<D, 256>,
    pub untagged: SharedQueue<D, 256>,
    sender_cq: CompletionQueue<D>,
    list_cq: CompletionQueue<D>,
    pub source: DmaBuffer<D>,
    pub target: DmaBuffer<D>,
    pub nic: Arc<Nic<D>>,
    next_slot: u16,
    /// Unexpected messages that the NIC has delivered.
    pub unexpected: u16,
    /// Whether untagged buffers go back to the NIC.
    pub refills: bool,
    pub seen: Vec<Entry>,
}

impl<D: Device> Rig<D> {
    /// Runs `experiment` on a rig of its own, if the NIC's list is long enough for it.
    pub fn try_out(
        nic: &Arc<Nic<D>>,
        name: &'static str,
        tags_needed: u16,
        experiment: Experiment<D>,
    ) -> Check {
        let tags = nic.capabilities().tags;
        if tags < tags_needed {
            let why = if tags == 0 { "the NIC has no tag list" } else { "the list is too short" };
            return Check::new(name, Ok((Verdict::Skipped, why.into())), Vec::new());
        }
        // The errors that an experiment provokes are its result, and no cause for a warning.
        let level = log::max_level();
        if level == log::LevelFilter::Warn {
            log::set_max_level(log::LevelFilter::Error);
        }
        let check = match Self::new(nic, if tags_needed == 0 { 0 } else { tags.min(MAX_TAGS) }) {
            Ok(mut rig) => Check::new(name, experiment(&mut rig), std::mem::take(&mut rig.seen)),
            Err(error) => Check::new(name, Err(error), Vec::new()),
        };
        log::set_max_level(level);
        check
    }

    fn new(nic: &Arc<Nic<D>>, tags: u16) -> Result<Self> {
        let (source, target) =
            (DmaBuffer::new(nic.device(), LEN)?, DmaBuffer::new(nic.device(), LEN)?);
        source.span().write(0, &pattern());
        let (sender_cq, list_cq) =
            (CompletionQueue::new(nic, 511)?, CompletionQueue::new(nic, 511)?);
        let shape = |tags| SharedQueueShape { buffers: BUFFERS, tags };
        let replies = SharedQueue::new(&sender_cq, shape(0))?;
        let untagged = SharedQueue::new(&list_cq, shape(tags))?;
        let mut sender = QueuePair::reliable(&sender_cq, &replies, BLOCKS)?;
        let mut receiver = QueuePair::reliable(&list_cq, &untagged, 0)?;
        let mut commands = QueuePair::reliable(&list_cq, &untagged, BLOCKS)?;
        let remote = |qpn| Remote {
            address: nic.port().address,
            qpn,
            mtu: nic.port().mtu,
            log_reads_served: nic.capabilities().log_reads_served,
            its_psn: Psn::default(),
            our_psn: Psn::default(),
        };
        sender.connect(&remote(receiver.number()))?;
        receiver.connect(&remote(sender.number()))?;
        commands.connect(&remote(commands.number()))?;
        Ok(Self {
            sender,
            _receiver: receiver,
            commands,
            replies,
            untagged,
            sender_cq,
            list_cq,
            source,
            target,
            nic: Arc::clone(nic),
            next_slot: 0,
            unexpected: 0,
            refills: true,
            seen: Vec::new(),
        })
    }

    /// Starts a request of the sender's.
    pub fn start(&mut self, operation: Operation, data: Data<'_>) -> Result<()> {
        start(&mut self.sender, operation, data)
    }

    /// Starts to send `body` behind a tag header, whose context is the tag.
    pub fn send(&mut self, opcode: u8, tag: u32, body: &[u8]) -> Result<()> {
        let header = TagHeader::new(opcode, tag, tag.into());
        let data = Data { header: header.as_bytes(), inline: body, pointer: None };
        self.start(Operation::Send(None), data)
    }

    /// Sends a short eager message, and says whether the NIC matched it.
    pub fn matches(&mut self, tag: u32) -> Result<bool> {
        let from = self.seen.len();
        self.send(header_op::EAGER, tag, &[1; 8])?;
        self.expect("a message", |rig| rig.is_idle() && rig.fate(from).is_some())?;
        Ok(self.fate(from) == Some(true))
    }

    /// Whether the NIC matched the first message to end since entry `from`.
    pub fn fate(&self, from: usize) -> Option<bool> {
        self.at_list().skip_while(|&(at, _)| at < from).find_map(|(_, outcome)| match outcome {
            Outcome::Received { route: Route::Unexpected, .. } => Some(false),
            Outcome::Matched { stage: Stage::Whole(..) | Stage::Landed(_), .. } => Some(true),
            _ => None,
        })
    }

    /// Starts an operation on the list, which claims that `handled` unexpected messages are.
    pub fn start_edit(
        &mut self,
        action: ListAction,
        handled: u16,
        buffer: Option<DataSegment>,
    ) -> Result<()> {
        let data = Data { pointer: buffer, ..Data::default() };
        start(&mut self.commands, Operation::List(action, Some(handled)), data)
    }

    /// Lists `tag` with the first `len` bytes of the target, and gives its slot.
    pub fn append(&mut self, tag: u32, len: usize, handled: u16) -> Result<u16> {
        let next = (self.next_slot + 1) % (self.untagged.tags() + 1);
        let action = ListAction::Append { next, tag: tag.into(), mask: u64::MAX };
        self.start_edit(action, handled, Some(self.nic.segment(self.target.iova(), len)))?;
        self.expect("an APPEND", Self::is_idle)?;
        Ok(std::mem::replace(&mut self.next_slot, next))
    }

    /// The success bit and the count in the newest answer to an operation on the list.
    pub fn last_answer(&self) -> Option<(bool, u16)> {
        self.at_list().rev().find_map(|(_, outcome)| match outcome {
            Outcome::ListDone { success, unexpected, .. } => Some((success, unexpected)),
            _ => None,
        })
    }

    /// What the list's side has seen and the driver understands, with each entry's place.
    pub fn at_list(&self) -> impl DoubleEndedIterator<Item = (usize, Outcome)> {
        let entries = self.seen.iter().enumerate().filter(|(_, entry)| !entry.at_sender);
        entries.filter_map(|(at, entry)| Some((at, entry.outcome?)))
    }

    /// The same for the sender's side.
    pub fn at_sender(&self) -> impl Iterator<Item = Outcome> {
        self.seen.iter().filter(|entry| entry.at_sender).filter_map(|entry| entry.outcome)
    }

    /// Whether every request has been answered.
    pub fn is_idle(&self) -> bool {
        self.sender.outstanding() + self.commands.outstanding() == 0
    }

    pub fn target_bytes(&self) -> Vec<u8> {
        let mut bytes = vec![0; LEN];
        self.target.span().read(0, &mut bytes);
        bytes
    }

    /// Like [`Rig::watch`], for what must happen.
    pub fn expect(&mut self, what: &str, done: impl Fn(&Self) -> bool) -> Result<()> {
        ensure!(self.watch(LIMIT, done)?, "{what} did not complete in {} s", LIMIT.as_secs());
        Ok(())
    }

    /// Takes whatever else the NIC has to say.
    pub fn linger(&mut self) -> Result<()> {
        self.watch(AFTERWARDS, |_| false).map(drop)
    }

    /// Takes completions until `done`, and says whether that came within `limit`.
    pub fn watch(&mut self, limit: Duration, done: impl Fn(&Self) -> bool) -> Result<bool> {
        let device = Arc::clone(self.nic.device());
        let (deadline, mut pause) = (device.now() + limit, Duration::from_micros(1));
        loop {
            let is_late = device.now() > deadline;
            self.nic.serve()?;
            while let Some(raw) = self.list_cq.poll() {
                self.record(&raw, false)?;
            }
            while let Some(raw) = self.sender_cq.poll() {
                self.record(&raw, true)?;
            }
            if done(self) || is_late {
                return Ok(done(self));
            }
            device.idle();
            device.pause(pause);
            pause = (pause * 5 / 4).min(Duration::from_millis(5));
        }
    }

    fn record(&mut self, raw: &RawCqe, at_sender: bool) -> Result<()> {
        ensure!(self.seen.len() < 2 * BUFFERS, "the NIC writes completions that nothing caused");
        let outcome = Cqe::parse(raw).ok().map(|cqe| cqe.outcome);
        let side = if at_sender { "sender" } else { "receiver" };
        let meaning = format!("{side}: {}", describe(raw, outcome));
        self.seen.push(Entry { meaning, raw: hex::encode(raw.as_bytes()), at_sender, outcome });
        match outcome {
            Some(Outcome::Sent { .. } | Outcome::SendFailed { .. }) if at_sender => {
                self.sender.retire();
            }
            Some(Outcome::ListDone { .. }) => drop(self.commands.retire()),
            Some(Outcome::Received { counter, payload, route }) if !at_sender => {
                self.unexpected = self.unexpected.wrapping_add((route == Route::Unexpected).into());
                self.untagged.check(counter, payload.len)?;
                if self.refills {
                    self.untagged.give_back(counter);
                }
            }
            _ => {}
        }
        Ok(())
    }
}

fn start(
    pair: &mut QueuePair<impl Device, ()>,
    operation: Operation,
    data: Data<'_>,
) -> Result<()> {
    ensure!(pair.has_room(), "the NIC has stopped completing requests");
    pair.post(&Request { operation, signalled: true, fenced: false }, data, ());
    pair.ring();
    Ok(())
}

/// What the source holds. No byte is zero, as all of a new target's are.
pub fn pattern() -> Vec<u8> {
    (0..LEN).map(|at| (at % 251) as u8 + 1).collect()
}

/// An entry in the vendor's terms, whether or not the driver would accept it.
fn describe(raw: &RawCqe, outcome: Option<Outcome>) -> String {
    let opcode = raw.ownership.opcode();
    let mut parts = vec![completion::name(opcode).to_owned()];
    if raw.app == app::TAG_MATCHING {
        parts.push(format!("{} ({:#x})", tag_op::name(raw.app_op), raw.app_op));
    }
    if let Some((code, vendor)) = raw.error() {
        parts.push(format!("{} ({code:#x}), vendor code {vendor:#x}", syndrome::name(code)));
    }
    if matches!(opcode, completion::RESP_SEND | completion::RESP_SEND_IMM) {
        parts.push(format!("{} bytes", raw.len));
    }
    match outcome {
        Some(Outcome::Matched { slot, .. }) => parts.push(format!("slot {slot}")),
        Some(Outcome::ListDone { success, unexpected, .. }) => {
            parts.push(format!("success {}, count {unexpected}", u8::from(success)));
        }
        None => parts.push("which the driver does not understand".into()),
        Some(_) => {}
    }
    parts.join(", ")
}
