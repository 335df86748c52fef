//! The emulator against a driver that gives any commands, doorbells and work requests.
//!
//! Its memory is an [`Arena`], so one access outside what is mapped ends the process.

mod bring_up;
mod network;

use std::time::Duration;

use tagwire_emulator::{Config, Ethernet, Race, Simulation};
use tagwire_hal::{Access, Device};
use tagwire_ring::PAGE;
use tagwire_ring::codes::{self, doorbell, header_op, key_flag, key_mask};
use tagwire_ring::command::{Entry, INLINE, MAILBOX_ALIGN, MAILBOX_DATA, MailboxLink, Message};
use tagwire_ring::ethernet::Mac;
use tagwire_ring::ifc::{initial_seg, nop_in};
use tagwire_ring::registers::{CqDoorbell, EqDoorbell};
use tagwire_ring::tag_header::TagHeader;
use tagwire_ring::wqe::{
    AddressVector, Atomic, BLOCK, DataSegment, Heading, KeyChange, ListAction, MAX_BYTES,
    Operation, RemoteSegment, Request, SEGMENT, Width, Writer,
};
use zerocopy::IntoBytes;

use self::bring_up::{LID, MAC, Objects, QKEY, RECORD, RING_BLOCKS, SEND_RING, ethernet_vector};
pub use self::network::{capture_any_requests, faulty_network};
use super::arena::Arena;
use super::script::Script;

const MAX_ACTIONS: usize = 100;
/// Mailboxes in each direction.
const CHAIN: usize = 10;
const SIZES: [u32; 8] = [8, 1, 100, 256, 600, 4096, 9000, 0];

struct Driver {
    arena: Arena,
    simulation: Simulation,
    /// The command queue's page, and then the mailboxes.
    queue: u64,
    /// The commands of bring-up, for the script to vary.
    commands: Vec<Vec<u8>>,
    objects: Objects,
    /// Where the next request goes, on each queue pair.
    heads: [u16; 16],
    /// On Ethernet, its own MAC and the one that it sends to.
    macs: Option<[Mac; 2]>,
    /// Not into a capture, because no outside tool knows their packets.
    posts_masked: bool,
}

impl Driver {
    fn start(seed: u64, config: Config, macs: Option<[Mac; 2]>) -> Self {
        let (simulation, posts_masked) = (Simulation::new(seed), config.capture.is_none());
        let mut arena = Arena::new(simulation.add_nic(config).expect("an eventfd"));
        let queue = arena.map(PAGE + 2 * CHAIN * MAILBOX_ALIGN, Access::ReadWrite);
        let (commands, objects, heads) = Default::default();
        let mut driver =
            Self { arena, simulation, queue, commands, objects, heads, macs, posts_masked };
        bring_up::bring_up(&mut driver);
        driver
    }

    fn run(&self, steps: usize) {
        (0..steps).take_while(|_| self.simulation.step()).for_each(drop);
    }

    fn chain(&self, start: u64, bytes: &[u8]) -> Message {
        let place = |number: usize| start + (number * MAILBOX_ALIGN) as u64;
        let (mut inline, split) = ([0; INLINE], bytes.len().min(INLINE));
        inline[..split].copy_from_slice(&bytes[..split]);
        for (number, data) in bytes[split..].chunks(MAILBOX_DATA).enumerate() {
            let link = MailboxLink { next: place(number + 1), number: number as u32, token: 1 };
            self.arena.write(place(number), &link.encode(data));
        }
        Message { len: bytes.len() as u32, inline, mailbox: start }
    }

    /// Gives the start of the reply, if the command succeeds. The script may damage its entry.
    fn command(&self, bytes: &[u8], room: usize, script: &mut Script<'_>) -> Option<[u8; INLINE]> {
        let mailboxes = self.queue + PAGE as u64;
        let input = self.chain(mailboxes, bytes);
        let output = self.chain(mailboxes + (CHAIN * MAILBOX_ALIGN) as u64, &vec![0; room]);
        let mut entry = Entry { input, output, token: 1, delivery: 0, device_owns: true }.encode();
        if script.below(8) == 7 {
            // Without a signature, damage is not noticed at once.
            tagwire_ring::ifc::cmd_queue_entry::SIGNATURE.set(&mut entry, 0u8);
            script.damage(&mut entry);
        }
        self.arena.write(self.queue, &entry);
        self.arena.device.write32(initial_seg::COMMAND_DOORBELL_VECTOR.register(), 1);
        let answer =
            || Entry::parse(&self.arena.read(self.queue)?).ok().filter(|entry| !entry.device_owns);
        let entry = (0..32).find_map(|_| (self.simulation.step(), answer()).1)?;
        Some(entry.output.inline).filter(|reply| entry.delivery == 0 && reply[0] == 0)
    }

    /// A command of bring-up, perhaps under another opcode and for another object.
    fn any_command(&self, script: &mut Script<'_>) -> bool {
        let mut bytes = self.commands[script.below(self.commands.len())].clone();
        if script.flag() {
            // The first group has those that are emulated. Moving to error or reset has no such name.
            let opcodes = codes::ALL[0].iter().map(|code| code.value).chain([0x507, 0x50a]);
            nop_in::OPCODE.set(&mut bytes, script.pick(&opcodes.collect::<Vec<_>>()));
            nop_in::OP_MOD.set(&mut bytes, script.number());
            let object =
                script.pick(&[0x100, 0x80, 0x40, 0x20, 0x10, 4, 0]) + script.below(16) as u32;
            bytes[8..12].copy_from_slice(&object.to_be_bytes());
        }
        bytes.resize(script.pick(&[bytes.len(), bytes.len(), bytes.len(), 8, 16, 400, 4200]), 0);
        script.damage(&mut bytes);
        script.damage(&mut bytes);
        self.command(&bytes, script.pick(&[600, 600, 4200, 16, 8]), script).is_some()
    }

    /// An address in or just beside some plot, mostly the one for data, and a key.
    fn any_place(&self, script: &mut Script<'_>) -> (u64, u32) {
        let (start, len) =
            if script.below(4) < 3 { self.objects.data } else { self.arena.plot(script.below(32)) };
        let offset = script.pick(&[0, 0, 0, 1, 4000, len - 600, len - 8, len]);
        (start + offset as u64, script.pick(&self.objects.keys))
    }

    fn any_operation(&self, script: &mut Script<'_>) -> Operation {
        let (address, key) = self.any_place(script);
        let (far, small) = (RemoteSegment::new(address, key), script.number());
        let immediate = script.flag().then_some(small as u32);
        let (width, swap, compare) =
            (if small % 2 == 0 { Width::Four } else { Width::Eight }, small, 0);
        let atomic = |standard, masked| {
            Operation::Atomic(
                far,
                if immediate.is_some() && self.posts_masked { masked } else { standard },
            )
        };
        let list = |action| Operation::List(action, immediate.map(|count| count as u16));
        match script.below(14) {
            0..=2 => Operation::Send(immediate),
            3 => Operation::Write(far),
            4 => Operation::Read(far),
            5 => Operation::WriteAndTell(far, 1),
            6 => atomic(
                Atomic::CompareSwap { swap, compare },
                Atomic::MaskedCompareSwap {
                    width,
                    swap,
                    compare,
                    swap_mask: !0xf0,
                    compare_mask: 1,
                },
            ),
            7 => atomic(
                Atomic::FetchAdd(small),
                Atomic::MaskedFetchAdd { width, add: small, boundaries: 4 },
            ),
            8 if let Some([_, mac]) = self.macs => Operation::SendTo(
                ethernet_vector(mac, script.pick(&self.objects.pairs).0),
                immediate,
            ),
            8 => {
                let (gid, qpn) =
                    (script.flag().then_some([1; 16]), script.pick(&self.objects.pairs).0);
                Operation::SendTo(AddressVector::new(LID, gid, qpn, QKEY), immediate)
            }
            9 | 10 => list(ListAction::Append {
                next: script.number() as u16,
                tag: 0,
                mask: script.number(),
            }),
            11 => list(script.pick(&[ListAction::Sync, ListAction::Remove(small as u16)])),
            12 => {
                use key_mask::{FREE, LEN, PD, RR, RW, START_ADDR};
                let window = FREE | LEN | START_ADDR | RR | RW;
                let (mask, entries) =
                    script.pick(&[(PD, 0), (RW | RR, 0), (u64::MAX, 0), (FREE, 0), (window, 4)]);
                let rights = script.byte();
                Operation::ChangeKey(KeyChange {
                    key,
                    flags: key_flag::INLINE,
                    mask,
                    is_free: rights & 3 == 3,
                    rights,
                    domain: 0x20,
                    start: address,
                    len: small,
                    entries,
                    ..KeyChange::default()
                })
            }
            _ => Operation::Nop,
        }
    }

    fn post(&mut self, script: &mut Script<'_>) {
        let which = script.below(self.objects.pairs.len());
        let (qpn, head) = (self.objects.pairs[which].0, self.heads[which]);
        let (operation, flags) = (self.any_operation(script), script.byte());
        let (signalled, fenced) = (flags & 1 == 0, flags & 6 == 6);
        let mut scratch = [0; MAX_BYTES];
        let mut writer = Writer::new(&mut scratch, &Request { operation, signalled, fenced });
        if matches!(operation, Operation::Send(_)) && script.flag() {
            let header = TagHeader::new(
                script.pick(&[header_op::EAGER, header_op::RNDV]),
                0,
                script.number(),
            );
            let ((address, key), len) = (self.any_place(script), script.pick(&SIZES));
            let source =
                [&address.to_be_bytes()[..], &key.to_be_bytes(), &len.to_be_bytes()].concat();
            writer.inline(header.as_bytes(), &source[..script.pick(&[16, 0])]);
        }
        let table = if let Operation::ChangeKey(it) = operation { Some(it.entries) } else { None };
        for _ in 0..table.unwrap_or_else(|| script.pick(&[1, 1, 0, 2])) {
            let (address, key) = self.any_place(script);
            writer.pointer(DataSegment::new(address, script.pick(&SIZES), key));
        }
        let (heading, blocks) = writer.finish(qpn, head);
        let mut bytes = scratch[..blocks * BLOCK].to_vec();
        if flags & 0x30 == 0x30 {
            // An XRC request names a shared queue after its first segment.
            let queue = [&(0x80 + script.number() as u32 % 4).to_be_bytes()[..], &[0; 12]].concat();
            bytes.splice(SEGMENT..SEGMENT, queue);
            bytes[7] += 1;
            bytes.resize((usize::from(bytes[7]) * SEGMENT).next_multiple_of(BLOCK), 0);
        }
        script.damage(&mut bytes);
        self.ring(which, heading, &bytes);
    }

    /// Puts a request in a queue pair's send ring, and rings for it.
    fn ring(&mut self, which: usize, heading: Heading, bytes: &[u8]) {
        let memory = self.objects.pairs[which].1;
        for block in bytes.chunks(BLOCK) {
            let place = SEND_RING + usize::from(self.heads[which] % RING_BLOCKS) * BLOCK;
            self.arena.write(memory + place as u64, block);
            self.heads[which] = self.heads[which].wrapping_add(1);
        }
        let record = memory + (RECORD + 4 * doorbell::SND_DBR) as u64;
        self.arena.write(record, &u32::from(self.heads[which]).to_be_bytes());
        self.arena
            .device
            .write64(self.objects.uar + doorbell::BF_OFFSET, heading.into_bits().get());
    }

    fn ring_a_report_queue(&self, script: &mut Script<'_>) {
        let (Objects { uar, cq: (cqn, memory), .. }, consumed) =
            (&self.objects, script.number() as u32 & 0xff_ffff);
        if script.flag() {
            let request = CqDoorbell::new().with_cqn(*cqn).with_consumed(consumed);
            let request =
                request.with_sequence(script.byte() % 4).with_solicited_only(script.flag());
            let record = [consumed, (request.into_bits() >> 32) as u32].map(u32::to_be_bytes);
            self.arena.write(memory + RECORD as u64, record.as_flattened());
            self.arena.device.write64(uar + doorbell::CQ_DOORBELL, request.into_bits());
        } else {
            let request = EqDoorbell::new().with_eqn(script.number() as u8).with_consumed(consumed);
            self.arena.device.write32(
                uar + doorbell::EQ_DOORBEL_OFFSET + 8 * script.below(2),
                request.into_bits(),
            );
        }
    }

    fn touch_a_register(&self, script: &mut Script<'_>) {
        let page = script.pick(&[0, self.objects.uar, self.arena.device.bar_len() - PAGE]);
        let (offset, value) = (page + script.below(2 * PAGE), script.number());
        match script.below(3) {
            0 => self.arena.device.write32(offset, value as u32),
            1 => self.arena.device.write64(offset, value),
            _ => drop(self.arena.device.read32(offset)),
        }
    }

    fn poke(&self, script: &mut Script<'_>) {
        let ((start, len), count) = (self.arena.plot(script.below(32)), script.below(9));
        let offset =
            if script.flag() { RECORD + script.below(8) } else { script.below(len.min(PAGE)) };
        self.arena.write(start + offset as u64, script.bytes(count));
    }
}

/// Brings a NIC up with one object of each kind, and then follows the script.
/// Gives the number of its commands that succeeded.
pub fn faulty_driver(input: &[u8]) -> usize {
    let mut script = Script(input);
    let (seed, mut config) = (script.byte(), Config::default());
    config.race = if seed % 2 == 0 { Race::ParkNewEntries } else { Race::SuspendWholeList };
    let macs = (seed % 8 >= 6).then_some([MAC; 2]);
    config.ethernet = macs.map(|_| Ethernet::default());
    let mut driver = Driver::start(seed.into(), config, macs);

    let mut successes = 0;
    for _ in 0..MAX_ACTIONS {
        if script.is_over() {
            break;
        }
        match script.below(32) {
            0..=13 => driver.post(&mut script),
            14..=19 => successes += usize::from(driver.any_command(&mut script)),
            20..=24 => driver.run(script.pick(&[1, 2, 5, 100])),
            25 => driver.simulation.pass(Duration::from_millis(script.pick(&[1, 20]))),
            26 => driver.ring_a_report_queue(&mut script),
            27 => driver.touch_a_register(&mut script),
            28..=30 => driver.poke(&mut script),
            _ if script.below(8) == 0 => driver.arena.device.reset().expect("it cannot fail"),
            _ => driver.arena.unmap(script.below(32)),
        }
    }
    driver.run(300);
    successes
}
