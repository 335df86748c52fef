//! Each fault of a plan, and what users see of it.

use std::time::Duration;

use tagwire::{Endpoint, Error, Selector};
use tagwire_emulator::Fault;
use tagwire_trials::World;

use crate::{close, expect_loss, nic, pass, receive, send, settle, world_of};

/// Endpoint 0 has the plan, and endpoints 1 and 2 have none.
fn trio(plan: &str) -> World {
    world_of(1, [nic(plan), nic(""), nic("")], &Endpoint::builder())
}

#[test]
fn faults_that_rc_recovers_from_are_invisible() {
    for (fault, plan) in [
        (Fault::Delay, "delay=50%/20ms"),
        (Fault::Loss, "loss=10%"),
        (Fault::NotReady, "rnr=80%"),
        (Fault::Abort, "abort=50%"),
        (Fault::LinkDown, "link-down@30/7s"),
        (Fault::SlowCommand, "slow-command=100%"),
    ] {
        let mut world = trio(plan);
        for (tag, len) in (0..40).zip([8, 5000, 60_000].into_iter().cycle()) {
            pass(&mut world, tag as usize % 2, 1 - tag as usize % 2, tag, len);
        }
        assert!(world.nics[0].injected(fault) > 0, "{plan}");
        close(world);
    }
}

#[test]
fn a_link_that_stays_down_fails_what_is_under_way_at_both_ends_and_then_serves_new_peers() {
    let mut world = trio("link-down@8/30s");
    let received = receive(&mut world, 0, Selector::tag(1), 200_000);
    let sent = send(&mut world, 1, 0, 1, 200_000);
    world.patience = Duration::from_secs(11);
    [received, sent].into_iter().for_each(|token| expect_loss(&mut world, token));
    world.simulation.pass(Duration::from_secs(30));
    pass(&mut world, 2, 0, 2, 200_000);
    close(world);
}

#[test]
fn a_device_that_fails_completes_everything_with_the_reason_and_its_peers_carry_on() {
    for (plan, reason) in [
        ("cq-error@1s", "completion queue 0x40 failed"),
        ("fatal@1s", "firmware asks for a reset, with health syndrome 0x1"),
        ("vanish@1s", "vanished from the PCI bus"),
    ] {
        let mut world = trio(plan);
        let (towards, from) =
            (send(&mut world, 1, 0, 1, 20_000), send(&mut world, 0, 1, 2, 20_000));
        let waiting = receive(&mut world, 0, Selector::tag(3), 20_000);
        world.patience = Duration::from_secs(12);
        for token in [from, waiting] {
            let result = &world.finish(token).result;
            let says =
                matches!(result, Err(Error::Device(error)) if error.to_string().contains(reason));
            assert!(says, "{plan}: {result:?}");
        }
        expect_loss(&mut world, towards);
        pass(&mut world, 1, 2, 4, 20_000);
        world.close();
    }
}

/// Has `fault` strike at each of its occasions in turn, in the life of an endpoint that
/// talks to itself. Gives every error that the application saw.
fn at_every_occasion(fault: Fault) -> Vec<String> {
    let mut errors = Vec::new();
    for occasion in 1.. {
        let mut world = World::new(occasion);
        if let Err((error, nic)) =
            world.add(nic(&format!("{fault}@{occasion}")), Endpoint::builder())
        {
            assert_eq!((nic.audit().mappings, nic.audit().objects, nic.audit().pages), (0, 0, 0));
            errors.push(error.to_string());
            continue;
        }
        let own = world.peer(0, 0);
        let receive = world.receive(0, Selector::any().from(own), 300_000, false);
        let calls = [receive.map(|(token, _)| token), world.send(0, own, 1, 300_000, false)];
        if let [Ok(received), Ok(sent)] = calls {
            let results = [sent, received].map(|token| world.finish(token).result.clone());
            let is_whole = world.record(received).unwrap().bytes == World::contents(1, 300_000);
            assert!(is_whole || results[1].is_err(), "{fault}@{occasion}");
            errors.extend(
                results.iter().filter_map(|result| Some(result.as_ref().err()?.to_string())),
            );
        } else if let Ok(sent) = calls[1] {
            receive_whatever_is_left(&mut world, sent);
        }
        errors.extend(calls.iter().filter_map(|call| Some(call.as_ref().err()?.to_string())));
        world.close();
        if world.nics[0].injected(fault) == 0 {
            break;
        }
    }
    errors
}

fn receive_whatever_is_left(world: &mut World, sent: u64) {
    let _ = world.receive(0, Selector::any(), 300_000, false);
    world.finish(sent);
    settle(world);
}

#[test]
fn any_one_command_may_fail() {
    let errors = at_every_occasion(Fault::CommandError);
    for command in ["ENABLE_HCA", "CREATE_CQ", "CREATE_QP"] {
        assert!(
            errors.iter().any(|error| error.contains(&format!("refused {command}"))),
            "{errors:?}"
        );
    }
    assert_eq!(errors.iter().find(|error| !error.contains("refused")), None);
}

#[test]
fn any_one_command_may_never_end() {
    let errors = at_every_occasion(Fault::CommandHang);
    let names_the_command =
        |error: &String| error.contains("did not finish") && error.contains("within 60 s");
    assert!(errors.len() > 30);
    assert_eq!(errors.into_iter().find(|error| !names_the_command(error)), None);
}

#[test]
fn any_one_mapping_may_be_refused() {
    let errors = at_every_occasion(Fault::MapError);
    let names_the_limit = |error: &String| error.contains("KiB or more are needed");
    assert!(errors.len() > 10);
    assert_eq!(errors.into_iter().find(|error| !names_the_limit(error)), None);
}
