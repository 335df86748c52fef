//! The peer that says anything. It is the bare driver, and encodes the protocol by itself.

use std::sync::Arc;

use tagwire::Address;
use tagwire_driver::{
    CompletionQueue, Data, DatagramQueue, Destination, Nic, QueuePair, Remote, RemoteKey, Rights,
    SharedQueue, SharedQueueShape,
};
use tagwire_emulator::{Config, EmulatedDevice, Fault, Inspector};
use tagwire_hal::DmaBuffer;
use tagwire_ring::counter::Psn;
use tagwire_ring::cqe::{Cqe, Outcome};
use tagwire_ring::tag_header::RendezvousHeader;
use tagwire_ring::wqe::{self, Operation, RemoteSegment};

use super::speech::{self, Speech, Told};
use super::{SIZES, VICTIM};
use crate::World;
use crate::fuzz::script::Script;
use crate::ledger::has_leaked;

const QKEY: u32 = 0x7461_6777;
/// Where a link's memory has its packets.
const FIRST_PACKET: usize = 4096;
/// The impostor sends from so many bytes, and reads into as many after them.
const HALF: usize = 32 << 10;

// Where a Hello has its parts.
const HELLO_STAGE: usize = 41;
const HELLO_EPOCHS: usize = 42;
const HELLO_NUMBER: usize = 74;
const HELLO_WORDS: usize = 77;
const HELLO_LEN: usize = 101;
/// The stage that lets the victim send, and the last of the stages that have queue pairs.
const COMMITTED: u8 = 2;
const READY: u8 = 3;
const STAGES: usize = 16;

pub(super) struct Impostor {
    sending: QueuePair<EmulatedDevice, ()>,
    receiving: QueuePair<EmulatedDevice, ()>,
    datagrams: DatagramQueue<EmulatedDevice>,
    shared: SharedQueue<EmulatedDevice, 8256>,
    cq: CompletionQueue<EmulatedDevice>,
    key: RemoteKey<EmulatedDevice>,
    memory: DmaBuffer<EmulatedDevice>,
    nic: Arc<Nic<EmulatedDevice>>,
    inspector: Inspector,
    victim: [u8; Address::LEN],
    /// What the victim calls it, once that has answered.
    number: Option<u8>,
    /// The victim's epochs, from its last Hello.
    epochs: [u8; 16],
    /// What the victim has sent that asks for an answer.
    told: Vec<Told>,
    /// Messages that the victim's NIC has taken.
    heard: usize,
}

impl Impostor {
    pub(super) fn new(world: &World) -> Result<Self, tagwire_driver::Error> {
        let device = world.simulation.nics().add_nic(Config::default()).expect("an eventfd");
        let inspector = device.inspector();
        let nic = Nic::open(device)?;
        let cq = CompletionQueue::new(&nic, 1000)?;
        let shared = SharedQueue::new(&cq, SharedQueueShape { buffers: 64, tags: 0 })?;
        let memory = DmaBuffer::new(nic.device(), 2 * HALF)?;
        Ok(Self {
            sending: QueuePair::reliable(&cq, &shared, 256)?,
            receiving: QueuePair::reliable(&cq, &shared, 0)?,
            datagrams: DatagramQueue::new(&cq, QKEY)?,
            key: RemoteKey::new(&nic, memory.iova(), HALF, Rights::Read)?,
            victim: world.endpoints[VICTIM].address().to_bytes(),
            number: None,
            epochs: [0; 16],
            told: Vec::new(),
            heard: 0,
            shared,
            cq,
            memory,
            nic,
            inspector,
        })
    }

    pub(super) fn address(&self, nonce: u8) -> [u8; Address::LEN] {
        let (port, qpn) = (self.nic.port().address, self.datagrams.qpn().to_be_bytes());
        let fields =
            [&self.victim[..1], &qpn[1..], &port.lid.to_be_bytes(), &[nonce; 6], &port.gid]
                .concat();
        let address = [&fields[..], &crc32fast::hash(&fields).to_be_bytes()].concat();
        address.try_into().expect("32 bytes")
    }

    fn victims_port(&self) -> Destination {
        let gid = self.victim[12..28].try_into().expect("16 bytes");
        Destination { lid: u16::from_be_bytes([self.victim[4], self.victim[5]]), gid }
    }

    pub(super) fn say_hello(&mut self, script: &mut Script<'_>) {
        let (stage, nonce) = (script.below(2 * STAGES), script.number() as u8 / 6);
        let usual = if self.number.is_some() { COMMITTED } else { 0 };
        let stage = stage.checked_sub(STAGES).map_or(usual, |any| any as u8);
        // Mostly it keeps to one association and one connection.
        let epochs: [u64; 2] = script.pick(&[[1, 1], [1, 1], [1, 1], [1, 2], [2, 2], [0, 0]]);
        let (credit, max_offers) = script.pick(&[(1 << 20, 1000), (300, 1000), (0, 1), (0, 0)]);
        let words = [self.sending.number(), self.receiving.number(), 0, credit, max_offers, 1];
        let mut hello = [
            &self.address(nonce)[..],
            &self.victim[6..12],
            &[0, 0, 56, stage],
            epochs.map(u64::to_be_bytes).as_flattened(),
            &script.pick(&[self.epochs, self.epochs, self.epochs, [0; 16]]),
            &[1, 5, 4],
            words.map(u32::to_be_bytes).as_flattened(),
        ]
        .concat();
        script.damage(&mut hello[Address::LEN..]);
        script.damage(&mut hello);
        hello.resize(script.pick(&[HELLO_LEN, HELLO_LEN, HELLO_LEN, 0, HELLO_LEN - 1, 200]), 0);
        let qpn = u32::from_be_bytes([0, self.victim[1], self.victim[2], self.victim[3]]);
        self.datagrams.send(self.victims_port(), qpn, &hello);
    }

    fn connect(&mut self, hello: &[u8]) {
        let word =
            |n: usize| u32::from_be_bytes(hello[HELLO_WORDS + 4 * n..][..4].try_into().unwrap());
        let (address, its_psn, our_psn) = (self.victims_port(), Psn::new(word(2)), Psn::default());
        let remote = |qpn| Remote { address, qpn, mtu: 5, log_reads_served: 4, its_psn, our_psn };
        self.sending.connect(&remote(word(1))).expect("a sound NIC connects");
        self.receiving.connect(&remote(word(0))).expect("a sound NIC connects");
        self.number = Some(hello[HELLO_NUMBER]);
        self.say_hello(&mut Script(&[]));
    }

    pub(super) fn listen(&mut self) {
        while let Some(raw) = self.cq.poll() {
            let Cqe { qpn, outcome } = Cqe::parse(&raw).expect("a sound NIC");
            match outcome {
                _ if qpn == self.datagrams.qpn() => {
                    let hello = self.datagrams.complete(outcome).expect("a sound NIC");
                    if let Some(hello) = hello.filter(|hello| hello[HELLO_STAGE] <= READY) {
                        self.epochs.copy_from_slice(&hello[HELLO_EPOCHS..][..16]);
                        self.number.is_none().then(|| self.connect(&hello));
                    }
                }
                Outcome::Received { counter, .. } | Outcome::ReceiveFailed { counter, .. } => {
                    self.shared.check(counter, 0).expect("a sound NIC");
                    if let Outcome::Received { payload, .. } = outcome {
                        let head = self.shared.buffer(counter).load(0);
                        self.told.extend(Told::parse(head, payload.immediate));
                    }
                    self.shared.give_back(counter);
                }
                _ => {
                    self.heard += usize::from(matches!(outcome, Outcome::Sent { .. }));
                    self.sending.retire();
                }
            }
        }
    }

    /// Changes the packets that its NIC has just put on the wire.
    pub(super) fn scribble(&self, world: &mut World, script: &mut Script<'_>) {
        (0..script.below(4)).for_each(|_| _ = world.simulation.step());
        self.inspector.scribble(|outgoing, link| {
            let (at, mut header) = (FIRST_PACKET + 128 * script.below(16), [0; 56]);
            link.read(at, &mut header);
            script.damage(&mut header);
            link.write(at, if outgoing { &header } else { &[] });
        });
    }

    fn post(&mut self, operation: Operation, data: Data<'_>) {
        self.sending.post(&wqe::Request { operation, signalled: true, fenced: false }, data, ());
        self.sending.ring();
    }

    /// Uses the key of an offer, answered or not: as it was meant, past the message's end, or to write.
    pub(super) fn trespass(&mut self, script: &mut Script<'_>) {
        let sources = self.told.iter().filter_map(|told| match told {
            Told::Offer { source, .. } => *source,
            _ => None,
        });
        let sources = Vec::from_iter(sources);
        if !sources.is_empty() && self.sending.has_room() {
            let RendezvousHeader { address, key, len } = script.pick(&sources);
            let far = RemoteSegment::new(address.get(), key.get());
            let (read, write) = (Operation::Read(far), Operation::Write(far));
            let (operation, more) = script.pick(&[(read, 0), (read, 16), (write, 0)]);
            let len = HALF.min(len.get() as usize + more);
            self.post(operation, Data::at(self.nic.segment(self.memory.iova() + HALF as u64, len)));
        }
    }

    pub(super) fn has_read_too_much(&self) -> bool {
        let mut bytes = vec![0; HALF];
        self.memory.span().read(HALF, &mut bytes);
        has_leaked(&bytes)
    }

    /// The first mistake ends a connection, so most of what it says is right, or right but repeated.
    pub(super) fn say(&mut self, script: &mut Script<'_>) {
        let Some(number) = self.number.filter(|_| self.sending.has_room()) else { return };
        let source = RendezvousHeader {
            address: self.memory.iova().into(),
            key: self.key.value().into(),
            len: (script.pick(&SIZES) as u32).into(),
        };
        let recent = self.told.iter().rev().nth(script.number() as usize % self.told.len().max(1));
        let manner = script.below(16);
        let Speech { mut head, immediate, mut len } = match (manner, recent) {
            (0..=6, Some(told)) => speech::answer(told, script),
            (..=12 | 15, _) => speech::message(number, source, script),
            _ => speech::any_control(script),
        };
        if matches!(manner, 6 | 12) {
            script.damage(&mut head);
            head.truncate(script.pick(&[usize::MAX, usize::MAX, 23, 15, 1, 0]));
            len = script.pick(&SIZES);
        }
        let pointer = (len > 0).then(|| self.nic.segment(self.memory.iova(), len));
        let (operation, header) = match manner {
            15 if script.flag() => {
                let far = RemoteSegment::new(script.number(), script.number() as u32);
                (script.pick(&[Operation::Write(far), Operation::Read(far)]), &[][..])
            }
            _ => (Operation::Send(immediate), &head[..]),
        };
        self.post(operation, Data { header, inline: &[], pointer });
    }

    pub(super) fn vanish(&self) {
        self.inspector.strike(Fault::Vanish);
    }

    pub(super) fn heard(&self) -> usize {
        self.heard
    }
}
