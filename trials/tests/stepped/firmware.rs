//! Firmware that is slow, old, fickle or asked for much, as Linux expects a card's to be.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tagwire::{Endpoint, Selector};
use tagwire_driver::{
    CompletionQueue, Data, Destination, Error, Nic, ProtectionDomain, QueuePair, Remote, RemoteKey,
    Rights, SharedQueue, SharedQueueShape,
};
use tagwire_emulator::{Audit, Config, EmulatedDevice, Fault, Inspector, Report, Simulation};
use tagwire_hal::{Device, DmaBuffer};
use tagwire_ring::command::delivery;
use tagwire_ring::counter::Psn;
use tagwire_ring::ifc::cmd_queue_entry;
use tagwire_ring::wqe::{Operation, RemoteSegment, Request};
use tagwire_trials::World;

use crate::{close, nic, pass, receive, world_of};

fn open(config: Config) -> (Arc<Nic<EmulatedDevice>>, Inspector, Simulation) {
    let simulation = Simulation::new(1);
    let device = simulation.add_nic(config).unwrap();
    let inspector = device.inspector();
    (Nic::open(device).unwrap(), inspector, simulation)
}

/// Enough keys to come and go that firmware asks for pages, and offers them back.
fn churn(nic: &Arc<Nic<EmulatedDevice>>) -> Result<(), Error> {
    let memory = DmaBuffer::new(nic.device(), 1)?;
    let keys = (0..40).map(|_| RemoteKey::new(nic, memory.iova(), 1, Rights::Read));
    keys.collect::<Result<Vec<_>, _>>().map(drop)
}

fn wait(world: &mut World, seconds: u64) {
    for _ in 0..10 * seconds {
        world.turn();
        world.simulation.pass(Duration::from_millis(100));
    }
}

#[test]
fn firmware_may_refuse_the_answer_to_its_own_request_for_pages() {
    let mut unnoticed = 0;
    for occasion in 1..150 {
        let config = nic(&format!("command-error@{occasion}"));
        let device = Simulation::new(occasion).add_nic(config).unwrap();
        let inspector = device.inspector();
        let struck = || inspector.injected(Fault::CommandError) > 0;
        let Some(nic) = Nic::open(device).ok().filter(|_| !struck()) else { continue };
        match churn(&nic).and_then(|()| nic.check()) {
            Ok(()) => unnoticed += u32::from(struck()),
            Err(error) => assert!(error.to_string().contains("_MKEY"), "{occasion}: {error}"),
        }
    }
    assert!(unnoticed >= 4, "only {unnoticed} commands about pages were refused");
}

#[test]
fn commands_about_pages_repeat_firmwares_number_for_the_function() {
    let mut config = nic("");
    config.function_id = 0x123;
    let (nic, inspector, _) = open(config);
    churn(&nic).unwrap();
    drop(nic);
    assert_eq!(inspector.audit(), Audit::default());
}

#[test]
fn a_command_that_firmware_could_not_take_fails_alone() {
    let (nic, inspector, _) = open(nic(""));
    let is_first = AtomicBool::new(true);
    inspector.tamper(move |report, bytes| {
        if report == Report::CommandEntry && is_first.swap(false, Ordering::Relaxed) {
            cmd_queue_entry::STATUS.set(bytes, delivery::FIRMWARE_ERROR);
        }
    });
    assert!(matches!(churn(&nic), Err(Error::Refused { command: "CREATE_MKEY", .. })));
    churn(&nic).unwrap();
}

#[test]
fn old_firmware_and_a_virtual_function_are_asked_for_nothing_that_they_need_not_grant() {
    let (mut old, mut virtual_function) = (nic(""), nic(""));
    (old.lists_events, old.command_timeout) = (false, None);
    virtual_function.virtual_function = true;
    for config in [old, virtual_function] {
        let mut world = world_of(1, [config], &Endpoint::builder());
        pass(&mut world, 0, 0, 1, 20_000);
        close(world);
    }
}

#[test]
fn the_most_connections_and_a_region_of_many_gibibytes_fit_in_their_commands() {
    let mut world = World::new(1);
    world.add(nic(""), Endpoint::builder().connections(1 << 15)).map_err(|it| it.0).unwrap();
    pass(&mut world, 0, 0, 1, 20_000);
    close(world);

    // The base is out of step with the IOVAs, so the key lists pages of 2 MiB.
    const LEN: usize = 5 << 30;
    let (nic, inspector, simulation) = open(nic(""));
    let memory = DmaBuffer::new(nic.device(), LEN).unwrap();
    let base = memory.iova() + RemoteKey::<EmulatedDevice>::ALIGNMENT;
    let domain = ProtectionDomain::new(&nic).unwrap();
    let key = RemoteKey::at(&domain, memory.iova(), LEN, Rights::Read, base).unwrap();
    let cq = CompletionQueue::new(&nic, 8).unwrap();
    let mut reader = QueuePair::one_sided(&cq, 64).unwrap();
    let mut server = QueuePair::<_, ()>::responder(&cq, &domain, Some(Rights::Read)).unwrap();
    reader.connect(&remote(nic.port().address, server.number())).unwrap();
    server.connect(&remote(nic.port().address, reader.number())).unwrap();
    memory.span().write(LEN - 8, b"the last");
    let operation = Operation::Read(RemoteSegment::new(base + LEN as u64 - 8, key.value()));
    let request = Request { operation, signalled: true, fenced: false };
    reader.post(&request, Data::at(nic.segment(memory.iova(), 8)), ());
    reader.ring();
    while simulation.step() {}
    assert_eq!((&memory.span().load::<[u8; 8]>(0), inspector.audit().breaches), (b"the last", 0));
}

fn remote(address: Destination, qpn: u32) -> Remote {
    let psn = Psn::default();
    Remote { address, qpn, mtu: 5, log_reads_served: 4, its_psn: psn, our_psn: psn }
}

#[test]
fn thousands_of_queue_pairs_may_fail_while_no_event_is_served() {
    let (nic, inspector, simulation) = open(nic(""));
    let cq = CompletionQueue::new(&nic, 8192).unwrap();
    let shared = SharedQueue::<_, 64>::new(&cq, SharedQueueShape { buffers: 64, tags: 0 }).unwrap();
    let nobody = Destination { lid: 999, ..nic.port().address };
    let mut pairs: Vec<_> =
        (0..4500).map(|_| QueuePair::reliable(&cq, &shared, 16).unwrap()).collect();
    pairs.iter_mut().for_each(|pair| pair.connect(&remote(nobody, 1)).unwrap());
    let request = Request { operation: Operation::Send(None), signalled: true, fenced: false };
    for pair in &mut pairs {
        pair.post(&request, Data::default(), ());
        pair.ring();
        while simulation.step() {}
    }
    assert_eq!(inspector.audit().breaches, 0);
    // Each would wait a second for an event that was lost.
    let before = nic.device().now();
    drop(pairs);
    assert!(nic.device().now() - before < Duration::from_secs(1) && nic.check().is_ok());
}

#[test]
fn traffic_and_new_connections_outlast_a_stall_of_firmware() {
    let mut world = world_of(1, [nic("stall@100s/30s"), nic(""), nic("")], &Endpoint::builder());
    pass(&mut world, 1, 0, 1, 8);
    wait(&mut world, 120);
    assert_eq!(world.nics[0].injected(Fault::Stall), 1);
    pass(&mut world, 1, 0, 2, 8);
    pass(&mut world, 2, 0, 3, 8);
    close(world);
}

#[test]
fn firmware_is_waited_for_as_long_as_it_says_and_no_longer() {
    for (stated, survives) in [(60, false), (300, true)] {
        let mut config = nic("stall@1s/200s");
        config.command_timeout = Some(Duration::from_secs(stated));
        let (nic, _, simulation) = open(config.clone());
        simulation.pass(Duration::from_secs(2));
        assert_eq!(churn(&nic).is_ok(), survives);

        // With no command under way, the health counter tells.
        let mut world = world_of(1, [config], &Endpoint::builder());
        let waiting = receive(&mut world, 0, Selector::any(), 8);
        wait(&mut world, 50);
        assert!(world.record(waiting).is_none());
        wait(&mut world, 20);
        assert_eq!(world.record(waiting).is_none(), survives);
        world.close();
    }
}

#[test]
fn firmware_that_asks_for_a_reset_gets_it_at_the_next_look() {
    let (nic, inspector, simulation) = open(nic(""));
    inspector.strike(Fault::Fatal);
    simulation.pass(Duration::from_secs(1));
    assert!(nic.serve().unwrap_err().to_string().contains("asks for a reset"));
}
