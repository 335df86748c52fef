//! The driver against the emulator, without an endpoint: what each does when
//! the other is asked for something wrong. Neither crate may know the other.

use std::sync::Arc;

use tagwire_driver::{
    CompletionQueue, Data, Error, Nic, QueuePair, Remote, RemoteKey, Rights, SharedQueue,
    SharedQueueShape,
};
use tagwire_emulator::{Audit, Config, EmulatedDevice, Inspector, Simulation};
use tagwire_hal::{Device, DmaBuffer};
use tagwire_ring::codes::syndrome;
use tagwire_ring::counter::Psn;
use tagwire_ring::cqe::{Cqe, Outcome};
use tagwire_ring::wqe::{DataSegment, Operation, RemoteSegment, Request};

const LEN: usize = 20_000;

fn open(config: Config) -> (Arc<Nic<EmulatedDevice>>, Inspector) {
    let device = Simulation::new(1).add_nic(config).unwrap();
    let inspector = device.inspector();
    (Nic::open(device).unwrap(), inspector)
}

/// A queue pair connected to itself, with a source full of ones and a target of zeros.
struct Loop {
    pair: QueuePair<EmulatedDevice, ()>,
    _shared: SharedQueue<EmulatedDevice, 64>,
    cq: CompletionQueue<EmulatedDevice>,
    source: DmaBuffer<EmulatedDevice>,
    target: DmaBuffer<EmulatedDevice>,
    nic: Arc<Nic<EmulatedDevice>>,
    inspector: Inspector,
}

impl Loop {
    fn new(completions: usize) -> Self {
        Self::on(open(Config::default()), completions)
    }

    fn on((nic, inspector): (Arc<Nic<EmulatedDevice>>, Inspector), completions: usize) -> Self {
        let cq = CompletionQueue::new(&nic, completions).unwrap();
        let shared = SharedQueue::new(&cq, SharedQueueShape { buffers: 64, tags: 0 }).unwrap();
        let mut pair = QueuePair::reliable(&cq, &shared, 64).unwrap();
        // The sequence number wraps within the first message.
        let (address, qpn, psn) = (nic.port().address, pair.number(), Psn::new(0xff_fffe));
        pair.connect(&Remote {
            address,
            qpn,
            mtu: 5,
            log_reads_served: 4,
            its_psn: psn,
            our_psn: psn,
        })
        .unwrap();
        let [source, target] = [(); 2].map(|()| DmaBuffer::new(nic.device(), LEN).unwrap());
        source.span().write(0, &[1; LEN]);
        Self { pair, _shared: shared, cq, source, target, nic, inspector }
    }

    fn post(&mut self, operation: Operation, data: DataSegment) {
        self.pair.post(&Request { operation, signalled: true, fenced: false }, Data::at(data), ());
        self.pair.ring();
    }

    /// Runs one request, and gives its syndrome if it fails.
    fn run(&mut self, operation: Operation, data: DataSegment) -> Option<u8> {
        self.post(operation, data);
        (0..800).for_each(|_| _ = self.nic.device().idle());
        std::iter::from_fn(|| self.cq.poll())
            .map(|raw| Cqe::parse(&raw).unwrap())
            .find_map(|cqe| match cqe.outcome {
                Outcome::Sent { .. } => Some(None),
                Outcome::SendFailed { syndrome, .. } => Some(Some(syndrome)),
                _ => None,
            })
            .expect("the request completes")
    }

    fn ones_in_target(&self) -> usize {
        let mut bytes = [0; LEN];
        self.target.span().read(0, &mut bytes);
        bytes.iter().filter(|&&byte| byte == 1).count()
    }
}

#[test]
fn write_and_read_move_exactly_their_bytes() {
    let mut test = Loop::new(64);
    let key = RemoteKey::new(&test.nic, test.target.iova(), LEN, Rights::ReadWrite).unwrap();
    let write = Operation::Write(RemoteSegment::new(test.target.iova() + 1, key.value()));
    assert_eq!(test.run(write, test.nic.segment(test.source.iova(), 9000)), None);
    assert_eq!(test.ones_in_target(), 9000);

    let key = RemoteKey::new(&test.nic, test.source.iova(), LEN, Rights::Read).unwrap();
    let read = Operation::Read(RemoteSegment::new(test.source.iova(), key.value()));
    assert_eq!(test.run(read, test.nic.segment(test.target.iova() + 10_000, 9000)), None);
    assert_eq!((test.ones_in_target(), test.inspector.audit().breaches), (18_000, 0));
}

#[test]
fn a_key_that_is_stale_too_short_read_only_or_local_is_refused() {
    for case in ["stale", "too short", "read-only", "local"] {
        let mut test = Loop::new(64);
        let (iova, data) = (test.target.iova(), test.nic.segment(test.source.iova(), LEN));
        let new_key = |len, rights| RemoteKey::new(&test.nic, iova, len, rights).unwrap();
        let stale = new_key(LEN, Rights::ReadWrite).value();
        let keys = [
            new_key(LEN, Rights::ReadWrite),
            new_key(LEN - 1, Rights::ReadWrite),
            new_key(LEN, Rights::Read),
        ];
        let key = match case {
            "stale" => stale,
            "too short" => keys[1].value(),
            "read-only" => keys[2].value(),
            _ => data.key.get(),
        };
        let outcome = test.run(Operation::Write(RemoteSegment::new(iova, key)), data);
        assert!(outcome.is_some(), "{case}");
        assert_eq!(test.ones_in_target(), 0, "{case}");
    }
}

#[test]
fn a_send_from_unmapped_memory_fails_as_on_a_card_and_flushes_what_follows() {
    let mut test = Loop::new(64);
    assert_eq!(
        test.run(Operation::Send(None), test.nic.segment(0x1000, 8)),
        Some(syndrome::LOCAL_PROT_ERR)
    );
    assert_eq!(test.inspector.audit().breaches, 1);
    let good = test.nic.segment(test.source.iova(), 8);
    assert_eq!(test.run(Operation::Send(None), good), Some(syndrome::WR_FLUSH_ERR));
}

/// A free-running NIC looks for an acknowledgement only when something waits for it.
#[test]
fn a_request_that_sends_nothing_completes_behind_an_unsignalled_send() {
    for (operation, outcome) in
        [(Operation::Nop, None), (Operation::Send(None), Some(syndrome::LOCAL_PROT_ERR))]
    {
        let device = EmulatedDevice::new(Config::default()).unwrap();
        let inspector = device.inspector();
        let mut test = Loop::on((Nic::open(device).unwrap(), inspector), 64);
        let quiet = Request { operation: Operation::Send(None), signalled: false, fenced: false };
        test.pair.post(&quiet, Data::at(test.nic.segment(test.source.iova(), 8)), ());
        assert_eq!(test.run(operation, test.nic.segment(0x1000, 8)), outcome);
    }
}

#[test]
fn an_overrun_completion_queue_stops_the_nic() {
    let mut test = Loop::new(3);
    (0..=test.cq.capacity()).for_each(|_| test.post(Operation::Nop, DataSegment::END));
    (0..800).for_each(|_| _ = test.nic.device().idle());
    assert!(test.nic.serve().unwrap_err().to_string().contains("CQ_OVERRUN"));
    assert!(matches!(CompletionQueue::new(&test.nic, 1), Err(Error::Stopped(_))));
}

#[test]
fn firmware_gets_pages_while_commands_wait_and_all_come_back() {
    let (nic, inspector) = open(Config::default());
    let (memory, at_start) = (DmaBuffer::new(nic.device(), 1).unwrap(), inspector.audit().pages);
    let keys: Vec<_> =
        (0..200).map(|_| RemoteKey::new(&nic, memory.iova(), 1, Rights::Read).unwrap()).collect();
    assert!(inspector.audit().pages >= at_start + 50);
    drop(keys);
    assert!(inspector.audit().pages < at_start + 16);
    drop((memory, nic));
    assert_eq!(inspector.audit(), Audit::default());
}

#[test]
fn a_command_that_never_ends_has_a_deadline_and_later_calls_fail_at_once() {
    let (nic, _) = open(Config::default());
    // After a reset the NIC no longer knows where the command queue is.
    nic.device().reset().unwrap();
    let message = CompletionQueue::new(&nic, 1).err().unwrap().to_string();
    assert!(message.contains("did not finish CREATE_CQ within 60 s"), "{message}");
    let before = nic.device().now();
    assert!(matches!(CompletionQueue::new(&nic, 1), Err(Error::Stopped(_))));
    assert_eq!(nic.device().now(), before);
}

#[test]
fn a_completion_names_only_the_start_of_a_request_in_flight() {
    let mut test = Loop::new(64);
    let request = Request { operation: Operation::Send(None), signalled: false, fenced: false };
    // The requests begin at blocks 0, 1, 4 and 5.
    for len in [16, 150, 16, 16] {
        test.pair.post(&request, Data { inline: &[0; 150][..len], ..Data::default() }, ());
    }
    let ended = [0, 1, 2, 3, 4, 5, 6, u16::MAX].map(|counter| test.pair.ended_by(counter).ok());
    assert_eq!(ended, [Some(1), Some(2), None, None, Some(3), Some(4), None, None]);
    assert_eq!(
        (test.pair.outstanding(), std::iter::from_fn(|| test.pair.retire()).count()),
        (4, 4)
    );
    assert!(test.pair.ended_by(5).is_err());
}

#[test]
fn a_device_that_vanishes_under_any_command_is_missed_within_seconds() {
    let mut failures = 0;
    for (seed, microseconds) in (0..400).map(|seed| (seed, seed / 4 + 1)) {
        let mut config = Config::default();
        config.faults = format!("vanish@{microseconds}us").parse().unwrap();
        let simulation = Simulation::new(seed);
        let (device, clock) =
            [config, Config::default()].map(|it| simulation.add_nic(it).unwrap()).into();
        // Bring-up, the pages that firmware then asks for, and teardown.
        let life = Nic::open(device).and_then(|nic| CompletionQueue::new(&nic, 64).map(drop));
        failures += u32::from(life.is_err());
        assert!(clock.now().as_secs() < 3, "seed {seed}: {life:?} after {:?}", clock.now());
    }
    assert!(failures > 0, "the device never vanished in time");
}

#[test]
fn an_object_cannot_be_destroyed_while_another_names_it() {
    // The order in which the queue pair, the shared queue and the completion queue go.
    for (tags, order, is_refused) in [
        (0, [0, 1, 2], false),
        (0, [0, 2, 1], false),
        (7, [0, 2, 1], true),
        (0, [1, 0, 2], true),
        (0, [2, 0, 1], true),
    ] {
        let (nic, inspector) = open(Config::default());
        let cq = CompletionQueue::new(&nic, 64).unwrap();
        let shared =
            SharedQueue::<_, 64>::new(&cq, SharedQueueShape { buffers: 64, tags }).unwrap();
        let [first, pair] =
            [(); 2].map(|()| QueuePair::<_, ()>::reliable(&cq, &shared, 64).unwrap());
        drop(first);
        let mut objects: [Option<Box<dyn std::any::Any>>; 3] =
            [Some(Box::new(pair)), Some(Box::new(shared)), Some(Box::new(cq))];
        order.into_iter().for_each(|which| objects[which] = None);
        assert_eq!(inspector.audit().breaches > 0, is_refused, "{tags} tags, {order:?}");
    }
}
