//! Sleeping until something completes, with the helper thread doing the work.

use std::pin::pin;
use std::sync::{Arc, mpsc};
use std::task::{Poll, Wake, Waker};
use std::time::Duration;

use rustix::event::{Timespec, epoll};
use tagwire::{Buffer, Context, Error, Kind, Offload, Selector};

use crate::common::{LONG, bytes, pair};

mod common;

struct Bell(mpsc::Sender<()>);

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        let _ = self.0.send(());
    }
}

/// The least executor. It polls again only when it is woken.
fn block_on<F: Future>(future: F) -> F::Output {
    let (bell, rung) = mpsc::channel();
    let (waker, mut future) = (Waker::from(Arc::new(Bell(bell))), pin!(future));
    loop {
        match future.as_mut().poll(&mut std::task::Context::from_waker(&waker)) {
            Poll::Ready(output) => return output,
            Poll::Pending => rung.recv_timeout(LONG).expect("a wake-up was lost"),
        }
    }
}

/// Has a partner answer at every moment around the one at which `sleep` goes to sleep.
fn race(tags: [u16; 2], rounds: u64, sleep: impl Fn(&Context) -> tagwire::Completion) {
    let [(sleeper, partner), (other, back)] = pair(tags, Offload::Auto);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let mut rng = fastrand::Rng::with_seed(rounds);
            for round in 0..rounds {
                other.receive(Selector::any(), vec![], 0).unwrap();
                other.wait(LONG).unwrap().result.unwrap();
                match rng.u8(..8) {
                    0 => std::thread::sleep(Duration::from_micros(rng.u64(..2500))),
                    _ => (0..rng.u32(..2000)).for_each(|_| std::hint::spin_loop()),
                }
                other.inject(back, round, &[]).unwrap();
            }
        });
        for round in 0..rounds {
            sleeper.receive(Selector::any(), vec![], 0).unwrap();
            sleeper.inject(partner, 0, &[]).unwrap();
            assert_eq!(sleep(&sleeper).result.unwrap().tag, round);
        }
    });
}

fn epoll_on(context: &Context, flags: epoll::EventFlags) -> impl Fn(Duration) -> bool + use<> {
    let set = epoll::create(epoll::CreateFlags::CLOEXEC).unwrap();
    epoll::add(&set, context.descriptor().unwrap(), epoll::EventData::new_u64(0), flags).unwrap();
    move |timeout| {
        let (mut events, timeout) = (Vec::with_capacity(1), Timespec::try_from(timeout).unwrap());
        epoll::wait(&set, rustix::buffer::spare_capacity(&mut events), Some(&timeout)).unwrap() == 1
    }
}

#[test]
fn a_future_is_woken_whenever_its_message_comes() {
    race([1, 2], 1000, |context| block_on(context.next()));
}

#[test]
fn the_descriptor_loses_no_wake_up_even_when_edge_triggered() {
    let sleep = std::cell::OnceCell::new();
    race([3, 4], 400, |context| {
        let flags = epoll::EventFlags::IN | epoll::EventFlags::ET;
        let sleep = sleep.get_or_init(|| epoll_on(context, flags));
        let mut found = context.poll();
        while found.is_none() {
            assert!(sleep(LONG), "a wake-up was lost");
            found = context.poll();
        }
        assert!(context.poll().is_none());
        found.unwrap()
    });
}

#[test]
fn the_descriptor_is_readable_from_a_completion_until_a_poll_finds_none() {
    let [(sender, peer), (receiver, _)] = pair([5, 6], Offload::Auto);
    let (busy, quiet) = (receiver.share(), receiver.share());
    let [busy_is_ready, quiet_is_ready] =
        [&busy, &quiet].map(|context| epoll_on(context, epoll::EventFlags::IN));
    (0..3).for_each(|token| _ = busy.receive(Selector::any(), vec![], token).unwrap());
    assert!(!busy_is_ready(Duration::ZERO));

    (0..3).for_each(|tag| sender.inject(peer, tag, &[]).unwrap());
    let mut batch = Vec::new();
    while batch.len() < 3 {
        assert!(busy_is_ready(LONG));
        assert!(busy.poll_many(&mut batch, 2) <= 2);
    }
    assert_eq!(batch.iter().map(|completion| completion.token).collect::<Vec<_>>(), [0, 1, 2]);
    assert!(busy.poll().is_none());
    assert!(!busy_is_ready(Duration::ZERO) && !quiet_is_ready(Duration::ZERO));
}

#[test]
fn tasks_play_many_rounds_while_the_application_makes_no_call() {
    const ROUNDS: u64 = 200;
    let sides = pair([7, 8], Offload::Auto);
    let (finished, both_finished) = mpsc::channel();
    for (endpoint, other) in &sides {
        let (other, finished, mut round, mut begun) = (*other, finished.clone(), 0, false);
        let play = move |context: &Context| -> Poll<Result<Buffer, Error>> {
            while round < ROUNDS {
                if !std::mem::replace(&mut begun, true) {
                    context.receive(Selector::tag(round).from(other), vec![0; 20_000], 0)?;
                    context.send(other, round, bytes(20_000), 0)?;
                }
                let Some(completion) = context.poll() else { return Poll::Pending };
                assert!(completion.bytes()? == bytes(20_000));
                if completion.kind == Kind::Receive {
                    (round, begun) = (round + 1, false);
                }
            }
            finished.send(std::thread::current().name().map(str::to_owned)).unwrap();
            Poll::Ready(Ok(Buffer::default()))
        };
        endpoint.start(play, 9).unwrap();
    }
    for _ in &sides {
        assert_eq!(both_finished.recv_timeout(LONG).unwrap().as_deref(), Some("tagwire-helper"));
    }
    for (endpoint, _) in &sides {
        let completion = endpoint.wait(LONG).unwrap();
        assert_eq!((completion.kind, completion.token), (Kind::Task, 9));
        completion.result.unwrap();
    }
}

#[test]
fn without_background_progress_a_wait_still_sleeps_and_wakes() {
    let [(sender, peer), (receiver, _)] = pair([9, 10], Offload::Auto);
    receiver.set_background_progress(false);
    let arrival = receiver.receive_async(Selector::any(), vec![0; 1 << 20]).unwrap();
    sender.send(peer, 0, bytes(1 << 20), 0).unwrap();
    assert!(block_on(arrival).bytes().unwrap() == bytes(1 << 20));
    receiver.receive(Selector::any(), vec![], 0).unwrap();
    assert!(receiver.wait(Duration::from_millis(5)).is_none());
    sender.inject(peer, 1, &[]).unwrap();
    assert_eq!(receiver.wait(LONG).unwrap().result.unwrap().tag, 1);
}

#[test]
fn an_endpoint_that_is_dropped_wakes_those_who_wait_on_it() {
    let [(endpoint, _), _] = pair([11, 12], Offload::Always);
    let (context, pending) =
        (endpoint.share(), endpoint.receive_async(Selector::any(), vec![0; 1 << 20]).unwrap());
    context.receive(Selector::any(), vec![0; 8], 0).unwrap();
    std::thread::scope(|scope| {
        let waiters =
            [scope.spawn(|| block_on(pending)), scope.spawn(|| context.wait(LONG).unwrap())];
        std::thread::sleep(Duration::from_millis(20));
        drop(endpoint);
        for waiter in waiters {
            assert!(matches!(waiter.join().unwrap().result, Err(Error::Closed)));
        }
    });
}

#[test]
fn the_helpers_alone_connect_two_endpoints_whose_firmware_is_slow() {
    let open = |tags| {
        let device = format!("emu:tags={tags},faults=slow-command=100%/5ms").parse().unwrap();
        tagwire::Endpoint::builder().device(device).open().unwrap()
    };
    let (sender, receiver) = (open(13), open(14));
    let is_ready = epoll_on(&receiver, epoll::EventFlags::IN);
    receiver.receive(Selector::any(), vec![0; 30_000], 0).unwrap();
    sender.send(sender.insert(&receiver.address()).unwrap(), 0, bytes(30_000), 0).unwrap();
    assert!(is_ready(LONG));
    assert!(receiver.poll().unwrap().bytes().unwrap() == bytes(30_000));
}
