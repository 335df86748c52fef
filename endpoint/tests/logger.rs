//! A logger that panics or calls an endpoint. A process has one logger, so this is one test.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

use tagwire::plumbing::BiasedLock;
use tagwire::{Endpoint, Offload, Selector};
use tagwire_hal::Locked;

use crate::common::{LONG, bytes, pair};

mod common;

type Action = Arc<dyn Fn(&str) + Send + Sync>;

struct Logger(Mutex<Option<Action>>);

static LOGGER: Logger = Logger(Mutex::new(None));

impl log::Log for Logger {
    fn enabled(&self, _: &log::Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &log::Record<'_>) {
        let action = self.0.lock().unwrap().clone();
        action.inspect(|action| action(&record.args().to_string()));
    }

    fn flush(&self) {}
}

fn on_record(action: impl Fn(&str) + Send + Sync + 'static) {
    let _previous = LOGGER.0.lock().unwrap().replace(Arc::new(action));
}

#[test]
fn the_logger_runs_outside_every_lock_and_may_panic() {
    log::set_logger(&LOGGER).unwrap();
    log::set_max_level(log::LevelFilter::Trace);
    records_wait_for_the_outermost_lock_and_keep_their_order();
    messages_arrive_although_every_record_panics();
    a_logger_on_the_helper_thread_may_call_and_open_endpoints();
}

fn records_wait_for_the_outermost_lock_and_keep_their_order() {
    let (outer, inner, mutex) = (BiasedLock::new(()), BiasedLock::new(()), Mutex::new(()));
    let (sender, records) = mpsc::channel();
    on_record(move |message| sender.send(message.to_owned()).unwrap());
    let log_twice = || {
        inner.with(|()| tagwire_hal::warn!("first"));
        tagwire_hal::warn!("second");
        assert!(records.try_recv().is_err());
    };
    let expect_both = || assert_eq!(Vec::from_iter(records.try_iter()), ["first", "second"]);
    // Enough turns to earn the bias.
    for _ in 0..5000 {
        outer.with(|()| log_twice());
        expect_both();
    }
    let guard = Locked::new(&mutex);
    log_twice();
    drop(guard);
    expect_both();
    let log_and_panic = |_: &mut ()| {
        log_twice();
        panic!("inside");
    };
    catch_unwind(AssertUnwindSafe(|| outer.with(log_and_panic))).unwrap_err();
    expect_both();
}

fn messages_arrive_although_every_record_panics() {
    // This way of panicking prints nothing.
    on_record(|_| std::panic::resume_unwind(Box::new(())));
    let [(a, to_b), (b, _)] = pair([16, 17], Offload::Auto);
    b.receive(Selector::any(), vec![0; 100_000], 0).unwrap();
    a.send(to_b, 0, bytes(100_000), 0).unwrap();
    // Only its helper serves `b` meanwhile.
    a.wait(LONG).unwrap().result.unwrap();
    b.wait(LONG).unwrap().result.unwrap();
}

fn a_logger_on_the_helper_thread_may_call_and_open_endpoints() {
    let builder = |tags: u16| {
        let device = format!("emu:tags={tags}").parse().unwrap();
        Endpoint::builder().device(device).close_timeout(Duration::from_millis(100))
    };
    let server = Arc::new(builder(18).open().unwrap());
    let (sender, outcomes) = mpsc::channel();
    let endpoint = Arc::clone(&server);
    on_record(move |message| {
        if message == "peer 0 has arrived" {
            let probed = endpoint.probe(Selector::any()).map(drop);
            _ = sender.send(probed.and_then(|()| builder(18).open().map(drop)));
        }
    });
    let caller = builder(19).open().unwrap();
    // So that only the server has a peer 0 that arrives.
    caller.insert(&caller.address()).unwrap();
    caller.send(caller.insert(&server.address()).unwrap(), 0, vec![], 0).unwrap();
    outcomes.recv_timeout(LONG).unwrap().unwrap();
    on_record(|_| {});
}
