//! Queue pairs that are made, connected and destroyed while nobody waits for firmware.

use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use tagwire_driver::{
    CompletionQueue, Data, Error, Nic, ProtectionDomain, QueuePair, Remote, Rights, SharedQueue,
    SharedQueueShape,
};
use tagwire_emulator::{Audit, EmulatedDevice, Fault, Inspector, Simulation};
use tagwire_hal::Device;
use tagwire_ring::counter::Psn;
use tagwire_ring::cqe::{Cqe, Outcome};
use tagwire_ring::wqe::{Operation, Request};

use crate::nic;

type Pair = QueuePair<EmulatedDevice, ()>;

const COMMAND: Duration = Duration::from_millis(5);
const TICK: Duration = Duration::from_millis(1);

/// A NIC whose every command takes [`COMMAND`].
struct Rig {
    shared: SharedQueue<EmulatedDevice, 64>,
    cq: CompletionQueue<EmulatedDevice>,
    nic: Arc<Nic<EmulatedDevice>>,
    inspector: Inspector,
    simulation: Simulation,
}

impl Rig {
    fn new(more_faults: &str) -> Self {
        let simulation = Simulation::new(1);
        let mut config = nic(&format!("slow-command=100%/5ms{more_faults}"));
        config.pkeys = vec![0x8001];
        let device = simulation.add_nic(config).unwrap();
        let inspector = device.inspector();
        let nic = Nic::open(device).unwrap();
        let cq = CompletionQueue::new(&nic, 256).unwrap();
        let shared = SharedQueue::new(&cq, SharedQueueShape { buffers: 64, tags: 0 }).unwrap();
        Self { shared, cq, nic, inspector, simulation }
    }

    fn now(&self) -> Duration {
        self.nic.device().now()
    }

    fn commands(&self) -> u64 {
        self.inspector.injected(Fault::SlowCommand)
    }

    /// Makes a call that must let no time pass.
    #[track_caller]
    fn at_once<T>(&self, call: impl FnOnce() -> T) -> T {
        let before = self.now();
        let outcome = call();
        assert_eq!(self.now(), before, "the call waited");
        outcome
    }

    fn begin(&self) -> Pair {
        self.at_once(|| Pair::begin_reliable(&self.cq, &self.shared, 16).unwrap())
    }

    fn begin_loopback(&self, pair: &mut Pair) {
        self.begin_connect(pair, pair.number());
    }

    fn begin_connect(&self, pair: &mut Pair, qpn: u32) {
        let (address, psn) = (self.nic.port().address, Psn::default());
        let remote =
            Remote { address, qpn, mtu: 5, log_reads_served: 4, its_psn: psn, our_psn: psn };
        self.at_once(|| pair.begin_connect(&remote));
    }

    fn tick(&self) {
        self.simulation.pass(TICK);
        let _ = self.at_once(|| self.nic.serve());
    }

    /// Advances `pair` until it is ready.
    fn finish(&self, pair: &mut Pair) -> Result<(), Error> {
        for _ in 0..100_000 {
            match self.at_once(|| pair.advance()) {
                Poll::Ready(outcome) => return outcome,
                Poll::Pending => self.tick(),
            }
        }
        panic!("the queue pair is never ready");
    }

    fn destroy(&self, pair: &mut Pair) {
        self.at_once(|| pair.begin_destroy());
        self.finish(pair).unwrap();
    }

    /// Checks that a message gets from `pair` to the shared queue.
    fn send(&mut self, pair: &mut Pair) {
        let request = Request { operation: Operation::Send(None), signalled: false, fenced: false };
        pair.post(&request, Data { inline: b"posted", ..Data::default() }, ());
        pair.ring();
        while self.simulation.step() {}
        let outcome = Cqe::parse(&self.cq.poll().unwrap()).unwrap().outcome;
        assert!(matches!(outcome, Outcome::Received { payload, .. } if payload.len == 6));
    }

    #[track_caller]
    fn close(self) {
        let Self { shared, cq, nic, inspector, .. } = self;
        drop((shared, cq, nic));
        assert_eq!(inspector.audit(), Audit::default());
    }
}

#[test]
fn a_queue_pair_is_made_connected_and_destroyed_without_a_wait() {
    let mut rig = Rig::new("");
    let objects = rig.inspector.audit().objects;
    let mut receiver = rig.begin();
    assert!(rig.nic.has_commands_pending() && receiver.advance().is_pending());
    rig.finish(&mut receiver).unwrap();

    // The connection is asked for before the queue pair exists.
    let (start, mut sender) = (rig.now(), rig.begin());
    rig.begin_connect(&mut sender, receiver.number());
    rig.finish(&mut sender).unwrap();
    assert!(rig.now() - start >= 4 * COMMAND);
    rig.begin_connect(&mut receiver, sender.number());
    rig.finish(&mut receiver).unwrap();
    rig.send(&mut sender);

    for mut pair in [sender, receiver] {
        let (start, number) = (rig.now(), pair.number());
        rig.destroy(&mut pair);
        assert!((2 * COMMAND..10 * COMMAND).contains(&(rig.now() - start)));
        pair.begin_destroy();
        assert!(matches!(pair.advance(), Poll::Ready(Ok(()))) && pair.number() == number);
        rig.begin_loopback(&mut pair);
        assert!(matches!(pair.advance(), Poll::Ready(Err(Error::NoQueuePair))));
    }
    assert_eq!(rig.inspector.audit().objects, objects);
    assert!(!rig.nic.has_commands_pending());
    rig.close();
}

#[test]
fn pages_come_and_go_and_the_event_queue_grows_without_a_wait() {
    let rig = Rig::new("");
    let domain = ProtectionDomain::new(&rig.nic).unwrap();
    let pages = rig.inspector.audit().pages;
    let mut pairs: Vec<_> = (0..200).map(|_| rig.begin()).collect();
    pairs.push(rig.at_once(|| Pair::begin_requester(&rig.cq, 16).unwrap()));
    pairs
        .push(rig.at_once(|| Pair::begin_responder(&rig.cq, &domain, Some(Rights::Read)).unwrap()));
    pairs.iter_mut().for_each(|pair| rig.finish(pair).unwrap());
    assert!(rig.inspector.audit().pages >= pages + 48);

    // Each would wait a second for an event that was lost.
    for pair in &mut pairs {
        let start = rig.now();
        rig.destroy(pair);
        assert!(rig.now() - start < 10 * COMMAND);
    }
    (0..20).for_each(|_| rig.tick());
    assert!(rig.inspector.audit().pages < pages + 12 && !rig.nic.has_commands_pending());
    drop((pairs, domain));
    rig.close();
}

#[test]
fn a_reservation_spares_queue_pairs_the_growth_of_the_event_queue() {
    let commands = [0, 200].map(|reserved| {
        let mut rig = Rig::new("");
        assert!(matches!(rig.cq.reserve_queue_pairs(usize::MAX), Err(Error::TooLarge { .. })));
        rig.cq.reserve_queue_pairs(reserved).unwrap();
        let before = rig.commands();
        let pairs: Vec<_> =
            (0..200).map(|_| Pair::reliable(&rig.cq, &rig.shared, 16).unwrap()).collect();
        let commands = rig.commands() - before;
        drop(pairs);
        rig.close();
        commands
    });
    assert_eq!(commands[0], commands[1] + 2, "growth destroys one queue and creates another");
}

#[test]
fn a_thread_that_waits_goes_ahead_of_posted_commands() {
    let rig = Rig::new("");
    let pairs: Vec<_> = (0..100).map(|_| rig.begin()).collect();
    let start = rig.now();
    let domain = ProtectionDomain::new(&rig.nic).unwrap();
    assert!(rig.now() - start < 6 * COMMAND);
    drop((pairs, domain));
    rig.close();
}

#[test]
fn a_changed_partition_table_is_read_without_a_wait() {
    let mut rig = Rig::new("");
    rig.inspector.set_pkeys(&[0x8002, 0x8001]);
    rig.tick();
    let mut pair = rig.begin();
    rig.finish(&mut pair).unwrap();
    assert_eq!(rig.nic.port().pkeys.to_string(), "0x8002 0x8001");
    rig.begin_loopback(&mut pair);
    rig.finish(&mut pair).unwrap();
    rig.send(&mut pair);

    rig.inspector.set_pkeys(&[0x8002]);
    rig.tick();
    let mut outsider = rig.begin();
    assert!(matches!(rig.finish(&mut outsider), Err(Error::NotInPartition { wanted: 1, .. })));
    drop((pair, outsider));
    rig.close();
}

#[test]
fn a_failure_at_any_step_is_reported_once_and_leaks_nothing() {
    let opening = Rig::new("").commands();
    let (mut refused, mut stops) = (Vec::new(), 0);
    for step in 1.. {
        let rig = Rig::new(&format!(",command-error@{}", opening + step));
        rig.inspector.set_pkeys(&[0x8002, 0x8001]);
        rig.tick();
        let mut pair = rig.begin();
        rig.begin_connect(&mut pair, 1);
        match rig.finish(&mut pair) {
            Ok(()) => {}
            Err(Error::Refused { command, .. }) => refused.push(command),
            Err(other) => panic!("{other}"),
        }
        assert!(matches!(pair.advance(), Poll::Ready(Ok(()))));
        rig.destroy(&mut pair);
        drop(pair);
        if rig.inspector.injected(Fault::CommandError) == 0 {
            break;
        }
        stops += u32::from(rig.nic.check().is_err());
        rig.close();
    }
    for command in ["CREATE_QP", "QUERY_HCA_VPORT_PKEY", "RST2INIT_QP", "INIT2RTR_QP", "RTR2RTS_QP"]
    {
        assert!(refused.contains(&command), "{command} is not among {refused:?}");
    }
    assert_eq!(stops, 1, "only a failure to destroy stops the NIC");
}

/// Reading the port and growing the event queue go on when those who asked for them have left.
#[test]
fn a_failure_that_nobody_waited_for_does_not_fail_the_next_queue_pair() {
    let (opening, mut tried) = (Rig::new("").commands(), 0);
    let moments = (1..12).flat_map(|step| (0..40).step_by(4).map(move |ticks| (step, ticks)));
    for (crowd, (step, ticks)) in moments.flat_map(|moment| [(1, moment), (200, moment)]) {
        let rig = Rig::new(&format!(",command-error@{}", opening + step));
        rig.inspector.set_pkeys(&[0x8002, 0x8001]);
        let mut pairs: Vec<_> = (0..crowd).map(|_| rig.begin()).collect();
        for _ in 0..ticks {
            rig.tick();
            pairs.iter_mut().for_each(|pair| _ = pair.advance());
        }
        pairs.iter_mut().for_each(Pair::begin_destroy);
        pairs.iter_mut().for_each(|pair| _ = rig.finish(pair));
        drop(pairs);
        (0..100).for_each(|_| rig.tick());
        if rig.inspector.injected(Fault::CommandError) == 1 && rig.nic.check().is_ok() {
            tried += 1;
            let outcome = rig.finish(&mut rig.begin());
            assert!(outcome.is_ok(), "{crowd} left at {ticks} ms, command {step}: {outcome:?}");
        }
    }
    assert!(tried >= 50, "only {tried} failures left the NIC running");
}

#[test]
fn a_queue_pair_may_be_dropped_at_any_moment() {
    for is_destroying in [false, true] {
        for ticks in 0..60 {
            let rig = Rig::new("");
            let objects = rig.inspector.audit().objects;
            rig.inspector.set_pkeys(&[0x8002, 0x8001]);
            let mut pairs = [rig.begin(), rig.begin()];
            pairs.iter_mut().for_each(|pair| rig.begin_connect(pair, 1));
            if is_destroying {
                pairs.iter_mut().for_each(|pair| rig.finish(pair).unwrap());
                pairs.iter_mut().for_each(Pair::begin_destroy);
            }
            for _ in 0..ticks {
                rig.tick();
                pairs.iter_mut().for_each(|pair| _ = pair.advance());
            }
            drop(pairs);
            assert_eq!(rig.inspector.audit().objects, objects, "after {ticks} ms");
            rig.nic.check().unwrap();
            rig.close();
        }
    }
}

#[test]
fn a_posted_command_has_a_deadline_and_a_stopped_nic_ends_everything() {
    let rig = Rig::new(&format!(",command-hang@{}", Rig::new("").commands() + 1));
    let (start, [mut hung, mut queued, mut unwanted]) = (rig.now(), [(); 3].map(|()| rig.begin()));
    let message = rig.finish(&mut hung).unwrap_err().to_string();
    assert!(message.contains("did not finish CREATE_QP"), "{message}");
    assert_eq!((rig.now() - start).as_secs(), 60);
    assert!(matches!(queued.advance(), Poll::Ready(Err(Error::Stopped(_)))));
    unwanted.begin_destroy();
    assert!(matches!(unwanted.advance(), Poll::Ready(Ok(()))) && !rig.nic.has_commands_pending());
    rig.at_once(|| drop((hung, queued, unwanted)));
    rig.close();
}

#[test]
fn a_command_is_not_blamed_for_the_time_that_nobody_served_its_pages() {
    let rig = Rig::new("");
    let pages = rig.inspector.audit().pages;
    let mut pairs = Vec::new();
    while rig.inspector.audit().pages == pages {
        let mut pair = rig.begin();
        (0..100).for_each(|_| rig.simulation.pass(Duration::from_secs(1)));
        rig.finish(&mut pair).unwrap();
        pairs.push(pair);
    }
    drop(pairs);
    rig.close();
}

/// This one needs real threads, and so real time.
#[test]
fn a_thread_that_waits_for_a_command_holds_up_no_other() {
    let device = EmulatedDevice::new(nic("stall@9999/1s")).unwrap();
    let inspector = device.inspector();
    let nic = Nic::open(device).unwrap();
    inspector.strike(Fault::Stall);
    std::thread::scope(|scope| {
        let waiter = scope.spawn(|| ProtectionDomain::new(&nic).unwrap());
        let mut served_meanwhile = 0;
        while !waiter.is_finished() {
            nic.serve().unwrap();
            served_meanwhile += u32::from(nic.has_commands_pending());
            std::thread::sleep(TICK);
        }
        assert!(served_meanwhile >= 3, "served {served_meanwhile} times");
    });
}
