//! The public simulation, as a user's tests would use it.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use tagwire::inspect::{Cause, Report, TagField};
use tagwire::simulation::{Failure, Node, Outcome, Reason};
use tagwire::{Buffer, Endpoint, Error, Header, Peer, PeerFailure, Rights, Selector, Simulation};

const SECOND: Duration = Duration::from_secs(1);

async fn meet(node: &Node, other: &str) -> Result<(Endpoint, Peer), Error> {
    let endpoint = node.open()?;
    let peer = endpoint.insert(&node.find(other).await?)?;
    Ok((endpoint, peer))
}

async fn echo(node: Node) -> Outcome {
    let endpoint = node.open()?;
    loop {
        let question = endpoint.receive_whole(Selector::any()).await?;
        drop(endpoint.send_async(question.envelope.peer, 0, question.buffer));
    }
}

async fn ping(endpoint: &Endpoint, peer: Peer, len: usize) -> Result<(), Error> {
    endpoint.send_async(peer, 0, vec![7; len])?.await.result?;
    assert!(*endpoint.receive_whole(Selector::any().from(peer)).await?.buffer == vec![7; len]);
    Ok(())
}

/// How long ten round trips take, once `fault` has been given the server and the client.
fn time_with(fault: impl Fn(&Node, &Node) + 'static) -> Result<Duration, Error> {
    let (simulation, outcome) = (Simulation::new(1), Rc::new(RefCell::new(None)));
    let (server, result) = (simulation.spawn_server("server", echo), Rc::clone(&outcome));
    simulation.spawn("client", async move |node| {
        let (endpoint, peer) = meet(&node, "server").await?;
        ping(&endpoint, peer, 8).await?;
        fault(&server, &node);
        let (began, mut outcome) = (node.now(), Ok(()));
        for _ in 0..10 {
            outcome = outcome.and(ping(&endpoint, peer, 8).await);
        }
        result.replace(Some(outcome.map(|()| node.now() - began)));
        Ok(())
    });
    simulation.run().unwrap();
    outcome.take().unwrap()
}

fn later(node: &Node, time: Duration, action: impl FnOnce() + 'static) {
    let sleep = node.sleep(time);
    node.spawn(async move {
        sleep.await;
        action();
        Ok(())
    });
}

#[test]
fn a_seed_gives_the_same_addresses_keys_times_and_order_again() {
    let trace = |seed| {
        let (simulation, trace) = (Simulation::new(seed), Rc::new(RefCell::new(Vec::new())));
        simulation.set_loss(0.05);
        simulation.spawn_server("server", echo);
        for name in ["a", "b", "c"] {
            let trace = Rc::clone(&trace);
            let client = simulation.spawn(name, async move |node| {
                let (endpoint, peer) = meet(&node, "server").await?;
                let key = endpoint.expose(vec![0; 8], Rights::Read)?;
                for len in [0, 5000, 100_000] {
                    ping(&endpoint, peer, len).await?;
                    let key = u64::from(key.key()) as u32;
                    trace.borrow_mut().push((endpoint.address(), key, node.now()));
                }
                Ok(())
            });
            simulation.run_for(Duration::from_millis(simulation.random(0..9))).unwrap();
            client.restart();
        }
        simulation.run().unwrap();
        trace.take()
    };
    for seed in 0..10 {
        let elsewhere = std::thread::spawn(move || trace(seed)).join().unwrap();
        assert!(elsewhere.len() >= 9 && trace(seed) == elsewhere, "seed {seed}");
        assert_ne!(trace(seed + 1), elsewhere);
    }
}

#[test]
fn each_fault_has_its_effect() {
    let usual = time_with(|_, _| ()).unwrap();
    assert!(usual < SECOND / 10, "{usual:?}");
    let delayed = time_with(|server, _| server.set_delay(SECOND / 10..=SECOND / 10)).unwrap();
    assert!((SECOND..3 * SECOND).contains(&delayed), "{delayed:?}");
    assert!(time_with(|server, _| server.set_loss(0.4)).unwrap() > 2 * usual);

    let paused = time_with(|server, client| {
        let server = server.clone();
        server.stop();
        later(client, 200 * SECOND, move || server.resume());
    });
    assert!((200 * SECOND..201 * SECOND).contains(&paused.unwrap()));
    let healed = time_with(|server, client| {
        let (server, other) = (server.clone(), client.clone());
        server.partition(client);
        later(client, 2 * SECOND, move || server.heal(&other));
    });
    assert!((2 * SECOND..8 * SECOND).contains(&healed.unwrap()));

    let deadly: [fn(&Node, &Node); 3] =
        [Node::partition, |server, _| server.kill(), |server, _| server.restart()];
    for fault in deadly {
        let outcome = time_with(fault);
        assert!(
            matches!(outcome, Err(Error::Peer { cause: PeerFailure::Lost, .. })),
            "{outcome:?}"
        );
    }
}

#[test]
fn a_node_that_kills_itself_runs_no_further() {
    let simulation = Simulation::new(1);
    let node = simulation.spawn("a", async |node| {
        let _endpoint = node.open()?;
        if node.restarts() < 3 {
            node.restart();
            node.sleep(SECOND).await;
            return Err("it has outlived its death".into());
        }
        Ok(())
    });
    simulation.run().unwrap();
    assert_eq!(node.restarts(), 3);
}

/// Each rank sends to the last, which is late, and then ends with `close`.
fn close_early(
    ranks: u64,
    close: impl AsyncFn(Endpoint) -> Result<(), Error> + Copy + 'static,
) -> Result<(), Failure> {
    let simulation = Simulation::new(1);
    for rank in 0..ranks {
        simulation.spawn(&rank.to_string(), async move |node| {
            let (endpoint, last) = meet(&node, &(ranks - 1).to_string()).await?;
            endpoint.send(last, Header::tag(0).synchronous(), vec![], 0)?;
            if rank == ranks - 1 {
                node.sleep(SECOND).await;
                for _ in 0..ranks {
                    endpoint.receive_whole(Selector::any()).await?;
                }
            }
            Ok(close(endpoint).await?)
        });
    }
    simulation.run()
}

#[test]
fn other_programs_run_while_one_closes_unless_it_blocks() {
    close_early(100, Endpoint::close_async).unwrap();
    close_early(100, async |_| Ok(())).unwrap();
    let text = close_early(2, async |endpoint| endpoint.close()).unwrap_err().to_string();
    assert!(text.starts_with("0 failed") && text.contains("await `close_async`"), "{text}");
}

#[test]
fn a_fault_can_begin_and_end_during_a_close() {
    let simulation = Simulation::new(1);
    let a = simulation.spawn("a", async |node| {
        let (endpoint, peer) = meet(&node, "b").await?;
        endpoint.send_async(peer, 0, vec![])?.await.result?;
        node.sleep(SECOND).await;
        Ok(endpoint.inject(peer, 1, b"last words")?)
    });
    let b = simulation.spawn("b", async |node| {
        let (endpoint, peer) = meet(&node, "a").await?;
        Ok(endpoint.receive_whole(Selector::tag(1).from(peer)).await.map(drop)?)
    });
    simulation.run_for(SECOND / 2).unwrap();
    a.partition(&b);
    simulation.run_for(2 * SECOND).unwrap();
    assert!(simulation.now() < 3 * SECOND, "{simulation:?}");
    a.heal(&b);
    simulation.run().unwrap();
}

#[test]
fn the_time_for_which_a_node_is_stopped_counts_towards_none_of_its_timeouts() {
    Simulation::test(0..30, |simulation| {
        simulation.spawn("receiver", async |node| {
            Ok(node.open()?.receive_whole(Selector::any()).await.map(drop)?)
        });
        let sender = simulation.spawn("sender", async |node| {
            let (endpoint, peer) = meet(&node, "receiver").await?;
            endpoint.send(peer, 0, vec![1; 30_000], 0)?;
            Ok(endpoint.close_async().await?)
        });
        simulation.run_for(Duration::from_micros(simulation.random(0..40_000)))?;
        sender.stop();
        simulation.run_for(20 * SECOND)?;
        // Looking at a stopped node does not start its clock.
        simulation.report();
        sender.resume();
        Ok(simulation.run()?)
    });
}

#[test]
fn a_flood_to_a_stopped_node_is_a_deadlock_after_few_retries_and_loses_nothing() {
    let simulation = Simulation::new(1);
    let receiver = simulation.spawn("receiver", async |node| {
        let endpoint = node.open()?;
        for tag in 0..600 {
            assert_eq!(endpoint.receive_whole(Selector::any()).await?.envelope.tag, tag);
        }
        Ok(())
    });
    simulation.spawn("sender", async |node| {
        let (endpoint, peer) = meet(&node, "receiver").await?;
        for tag in 0..600 {
            endpoint.send_whole(peer, tag, vec![1; 30]).await?;
        }
        Ok(())
    });
    simulation.run_for(Duration::from_millis(40)).unwrap();
    receiver.stop();
    let failure = simulation.run().unwrap_err();
    let Reason::Deadlock { report, .. } = failure.reason else { panic!("{failure}") };
    let retries = report.processes[1].snapshots[0].counters.packets_retransmitted;
    assert!((1..10_000).contains(&retries), "{retries} retries");
    receiver.resume();
    simulation.run().unwrap();
}

#[test]
fn claims_keep_a_stopped_sender_from_holding_up_another() {
    let simulation = Simulation::new(1);
    simulation.spawn_server("server", async |node| {
        let endpoint = node.open()?;
        node.sleep(SECOND).await;
        loop {
            let claim = endpoint.claim_async(Selector::any()).await?;
            let received = claim.receive_async(Buffer::sized_on_arrival::<u8>());
            node.spawn(async { Ok(received.await.result.map(drop)?) });
        }
    });
    let client = async |node: Node| {
        let (endpoint, peer) = meet(&node, "server").await?;
        Ok(endpoint.send_whole(peer, 0, vec![0; 9000]).await.map(drop)?)
    };
    let stopped = simulation.spawn_server("stopped", client);
    simulation.run_for(SECOND / 2).unwrap();
    stopped.stop();
    simulation.spawn("healthy", client);
    simulation.run().unwrap();
}

#[test]
fn a_killed_node_is_found_at_its_last_address_or_is_named_in_the_report() {
    let outcome = |killed_at| {
        let simulation = Simulation::new(1);
        let server = simulation.spawn_server("server", echo);
        simulation.spawn("client", async |node| {
            node.sleep(2 * SECOND).await;
            let (endpoint, peer) = meet(&node, "server").await?;
            assert!(matches!(ping(&endpoint, peer, 8).await, Err(Error::Peer { .. })));
            Ok(())
        });
        simulation.run_for(killed_at).unwrap();
        server.kill();
        simulation.run()
    };
    outcome(SECOND).unwrap();
    let failure = outcome(Duration::ZERO).unwrap_err();
    let Reason::Deadlock { report, .. } = failure.reason else { panic!("{failure}") };
    assert_first(&report, Cause::DeadPeer, "`find` was called for server");
}

#[test]
fn a_stream_at_the_limit_of_receives_lets_other_tasks_make_room() {
    Simulation::test(0..5, |simulation| {
        simulation.spawn("a", async |node| {
            let endpoint = node.open_with(Endpoint::builder().receive_limit(1))?;
            let peer = endpoint.insert(&endpoint.address())?;
            let other = endpoint.receive_async(Selector::tag(0), vec![])?;
            node.spawn(async { Ok(other.await.result.map(drop)?) });
            (0..2).try_for_each(|tag| endpoint.inject(peer, tag, &[]))?;
            let mut stream = endpoint.messages(Selector::tag(1));
            for _ in 0..100_000 {
                match stream.recv().await.unwrap() {
                    Err(Error::TryAgain(_)) => {}
                    other => return Ok(other.map(drop)?),
                }
            }
            Err("there is never room".into())
        });
        Ok(simulation.run()?)
    });
}

#[test]
fn no_failure_goes_unreported() {
    let text_of = |test: fn(&Simulation) -> Outcome| {
        let panic = std::panic::catch_unwind(|| Simulation::test(0..1, test)).unwrap_err();
        *panic.downcast::<String>().unwrap()
    };
    let during_a_wait = text_of(|simulation| {
        simulation.spawn_server("server", async |_| Err("no good".into()));
        assert!(simulation.add_node("client").open()?.wait(SECOND).is_none());
        Ok(())
    });
    assert!(during_a_wait.starts_with("server failed"), "{during_a_wait}");
    let never_run = text_of(|simulation| {
        simulation.spawn("a", echo);
        Ok(())
    });
    assert!(never_run.contains("never run"), "{never_run}");
}

#[test]
fn a_slow_transfer_is_no_deadlock_and_a_deadlock_is_no_matter_of_time() {
    let simulation = Simulation::new(1);
    simulation.set_time_limit(100_000 * SECOND);
    simulation.spawn_server("server", echo);
    simulation.spawn("client", async |node| {
        let (endpoint, peer) = meet(&node, "server").await?;
        node.set_delay(SECOND..=SECOND);
        let began = node.now();
        endpoint.send_async(peer, 0, vec![0; 24 << 20])?.await.result?;
        assert!(node.now() - began > 200 * SECOND, "it took only {:?}", node.now() - began);
        Ok(())
    });
    simulation.run().unwrap();

    simulation.set_time_limit(10 * SECOND);
    simulation.spawn("stuck", async |_| std::future::pending().await);
    assert!(matches!(simulation.run().unwrap_err().reason, Reason::Deadlock { .. }));
}

#[test]
fn a_stream_ends_cleanly_long_after_a_stranger_has_closed() {
    let simulation = Simulation::new(1);
    simulation.spawn("client", async |node| {
        let (endpoint, peer) = meet(&node, "server").await?;
        endpoint.inject(peer, 0, b"first")?;
        Ok(endpoint.inject(peer, 0, b"last")?)
    });
    simulation.spawn("server", async |node| {
        let endpoint = node.open()?;
        let peer = endpoint.receive_whole(Selector::any()).await?.envelope.peer;
        let mut rest = endpoint.messages(Selector::any().from(peer));
        assert_eq!(*rest.recv().await.unwrap()?.buffer, *b"last");
        node.sleep(60 * SECOND).await;
        let end = rest.recv().await;
        assert!(end.is_none(), "{end:?}");
        Ok(endpoint.close_async().await?)
    });
    simulation.run().unwrap();
}

#[test]
fn a_failure_says_who_failed_and_which_seed_replays_it() {
    let text_of = |program: fn(&Endpoint) -> Outcome| {
        let run = |simulation: &Simulation| {
            let is_bad = simulation.seed() == 3;
            simulation
                .spawn("a", async move |node| if is_bad { program(&node.open()?) } else { Ok(()) });
            Ok(simulation.run()?)
        };
        let panic = std::panic::catch_unwind(|| Simulation::test(0..9, run)).unwrap_err();
        let text = *panic.downcast::<String>().unwrap();
        assert!(text.starts_with("a failed") && text.contains("TAGWIRE_SEED=3"), "{text}");
        text
    };
    assert!(text_of(|_| Err("no good".into())).contains("no good"));
    assert!(text_of(|_| panic!("worse")).contains("panicked: worse"));
    assert!(
        text_of(|endpoint| endpoint.wait(SECOND).map(drop).ok_or("late".into()))
            .contains("await `next`")
    );
    assert!(text_of(|endpoint| Ok(endpoint.listen("0").map(drop)?)).contains("Node::find"));
}

#[test]
fn a_test_can_call_its_endpoints_itself() {
    let simulation = Simulation::new(1);
    simulation.spawn_server("server", echo);
    simulation.run_for(SECOND).unwrap();
    let address = simulation.report().processes[0].endpoints[0].address.parse().unwrap();
    let endpoint = simulation.add_node("client").open().unwrap();
    endpoint.inject(endpoint.insert(&address).unwrap(), 0, b"hello").unwrap();
    endpoint.receive(Selector::any(), vec![0; 9], 0).unwrap();
    assert_eq!(endpoint.wait(SECOND).unwrap().bytes().unwrap(), b"hello");
    assert!(endpoint.wait(100 * SECOND).is_none());
    endpoint.close().unwrap();
}

#[test]
fn a_program_that_never_ends_meets_the_time_limit() {
    let simulation = Simulation::new(1);
    simulation.spawn("a", async |node| {
        loop {
            node.sleep(SECOND).await;
        }
    });
    let failure = simulation.run().unwrap_err();
    assert!(matches!(failure.reason, Reason::TimeLimit { ref waiting, .. } if waiting == &["a"]));
    assert!((600 * SECOND..602 * SECOND).contains(&failure.time));
}

/// The report of the deadlock that two programs come to. Each is given its number.
fn deadlock(
    program: impl AsyncFn(&Node, &Endpoint, Peer, usize) -> Outcome + Copy + 'static,
) -> Report {
    let simulation = Simulation::new(1);
    for (number, [name, other]) in [["a", "b"], ["b", "a"]].into_iter().enumerate() {
        simulation.spawn(name, async move |node| {
            let endpoint = node.open_with(Endpoint::builder().unexpected_budget(1 << 20))?;
            let peer = endpoint.insert(&node.find(other).await?)?;
            program(&node, &endpoint, peer, number).await
        });
    }
    let failure = simulation.run().unwrap_err();
    let Reason::Deadlock { report, .. } = failure.reason else { panic!("{failure}") };
    *report
}

#[track_caller]
fn assert_first(report: &Report, cause: Cause, text: &str) {
    let first = report.findings.first();
    assert!(first.is_some_and(|it| it.cause == cause && it.text.contains(text)), "{report}");
}

#[test]
fn a_deadlock_is_reported_with_its_cause() {
    let both_send = deadlock(async |_, endpoint, peer, _| {
        Ok(endpoint
            .send_async(peer, Header::tag(1).synchronous(), vec![])?
            .await
            .result
            .map(drop)?)
    });
    assert_first(&both_send, Cause::Cycle, "a waits with its send to b, tag 1, for a receive");
    assert!(both_send.to_string().contains("0 bytes still at the sender"), "{both_send}");

    let both_probe = deadlock(async |_, endpoint, peer, number| {
        let selector = [Selector::any(), Selector::tag(4).from(peer)][number];
        Ok(endpoint.probe_async(selector)?.await.result.map(drop)?)
    });
    assert_first(&both_probe, Cause::Cycle, "b waits for a message from a, tag 4");

    let behind_a_pool = deadlock(async |_, endpoint, peer, _| {
        for token in 0..1000 {
            endpoint.receive(Selector::tag(0xab_cdef_0000 + token).from(peer), vec![], token)?;
        }
        endpoint.inject(peer, 5, &[])?;
        Ok(endpoint.receive_whole(Selector::tag(4).from(peer)).await.map(drop)?)
    });
    assert_first(&behind_a_pool, Cause::NearMatch, "tag 4");

    let wrong_tag = deadlock(async |_, endpoint, peer, number| {
        endpoint.inject(peer, 1000 * number as u64 + 8, &[])?;
        Ok(endpoint.receive_whole(Selector::tag(7).from(peer)).await.map(drop)?)
    });
    assert_first(&wrong_tag, Cause::NearMatch, "b has a receive from a, tag 7, and a message");
    assert!(wrong_tag.to_string().contains("nearly matches would explain it"), "{wrong_tag}");
    assert_eq!(wrong_tag.findings.iter().filter(|it| it.cause == Cause::NearMatch).count(), 1);

    let died = deadlock(async |node, endpoint, peer, number| {
        endpoint.send_async(peer, 0, vec![])?.await.result?;
        node.sleep(SECOND).await;
        (number == 1).then(|| node.kill());
        Ok(endpoint.receive_whole(Selector::tag(77_777)).await.map(drop)?)
    });
    assert_first(
        &died,
        Cause::DeadPeer,
        "a waits for a message from anyone, and peer 0 at 10.0.0.2 died",
    );

    let stopped = deadlock(async |node, endpoint, peer, number| {
        endpoint.send_async(peer, 0, vec![])?.await.result?;
        (number == 1).then(|| node.stop());
        Ok(endpoint.receive_whole(Selector::tag(1).from(peer)).await.map(drop)?)
    });
    assert_first(&stopped, Cause::Stopped, "b is stopped, and a waits for it");

    let busy = deadlock(async |_, endpoint, peer, number| match number {
        0 => Ok(endpoint.receive_whole(Selector::tag(1).from(peer)).await.map(drop)?),
        _ => std::future::pending().await,
    });
    assert_first(&busy, Cause::Waiting, "b waits for no peer");
}

#[test]
fn what_only_looks_like_a_cause_is_not_named_first() {
    let computing = deadlock(async |_, endpoint, peer, number| match number {
        0 => Ok(endpoint.receive_whole(Selector::tag(1).from(peer)).await.map(drop)?),
        _ => {
            endpoint.receive(Selector::tag(1).from(peer), vec![], 0)?;
            std::future::pending().await
        }
    });
    assert_first(&computing, Cause::Waiting, "b waits for no peer: it computes");

    // As with Open MPI, whose barrier sends under a negative tag.
    let simulation = Simulation::new(1);
    for (name, other, sent, wanted) in [("a", "b", None, 77), ("b", "a", Some(0xfff0), 0xfff0)] {
        simulation.spawn(name, async move |node| {
            let fields = [TagField::new("tag", 0..16).signed(), TagField::new("group", 16..64)];
            let endpoint = node.open_with(Endpoint::builder().tag_fields(fields))?;
            let peer = endpoint.insert(&node.find(other).await?)?;
            sent.map(|tag| endpoint.inject(peer, tag, &[])).transpose()?;
            Ok(endpoint.receive_whole(Selector::tag(wanted).from(peer)).await.map(drop)?)
        });
    }
    simulation.run_for(5 * SECOND).unwrap();
    assert_first(
        &simulation.report(),
        Cause::Cycle,
        "b waits for a message from a, tag -16, group 0",
    );
}

#[test]
fn a_receive_from_the_wrong_sender_is_pointed_out_beside_the_cycle_that_it_makes() {
    let simulation = Simulation::new(1);
    for (name, other) in [("a", "b"), ("b", "a")] {
        simulation.spawn(name, async move |node| {
            let (endpoint, peer) = meet(&node, other).await?;
            Ok(endpoint.receive_whole(Selector::tag(5).from(peer)).await.map(drop)?)
        });
    }
    simulation.spawn("c", async |node| {
        let (endpoint, peer) = meet(&node, "a").await?;
        endpoint.inject(peer, 5, &[])?;
        std::future::pending().await
    });
    simulation.run_for(5 * SECOND).unwrap();
    let report = simulation.report();
    assert_first(&report, Cause::Cycle, "unless a receive names the wrong sender");
    let pair = "a has a receive from b, tag 5, and a message waits there from c, tag 5";
    assert!(report.findings[1].text.starts_with(pair), "{report}");
}

#[test]
fn a_peers_error_gives_its_rank_and_host_whenever_it_comes() {
    type Ending = fn(&Node, &Endpoint, Peer);
    let endings: [Ending; 2] =
        [|server, _, _| server.kill(), |_, endpoint, peer| endpoint.disconnect(peer).unwrap()];
    for end in endings {
        let simulation = Simulation::new(1);
        let server = simulation.spawn_server("server", async |node| {
            let _endpoint = node.open_with(Endpoint::builder().rank(7))?;
            std::future::pending().await
        });
        simulation.spawn("client", async move |node| {
            let (endpoint, peer) = meet(&node, "server").await?;
            endpoint.send_async(peer, 0, vec![])?.await.result?;
            let receive = endpoint.receive_async(Selector::any().from(peer), vec![])?;
            end(&server, &endpoint, peer);
            let posted = receive.await.result.unwrap_err();
            node.sleep(60 * SECOND).await;
            for error in [posted, endpoint.inject(peer, 0, &[]).unwrap_err()] {
                assert!(error.to_string().starts_with("peer 0 (rank 7) at 10.0.0.1 "), "{error}");
            }
            Ok(())
        });
        simulation.run().unwrap();
    }
}

#[test]
fn a_loop_of_probes_is_shown_with_its_tag() {
    let simulation = Simulation::new(1);
    simulation.spawn("a", async |node| {
        let (endpoint, peer) = meet(&node, "a").await?;
        endpoint.inject(peer, 8, &[])?;
        while endpoint.probe(Selector::tag(7).passive())?.is_none() {
            node.sleep(SECOND / 10).await;
        }
        Ok(())
    });
    simulation.run_for(5 * SECOND).unwrap();
    assert_first(&simulation.report(), Cause::NearMatch, "from anyone, tag 7, and a message");
}
