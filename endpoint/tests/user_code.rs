//! Wakers, callbacks and destructors that panic, or call or drop their own endpoints.

use std::pin::pin;
use std::sync::{Arc, Mutex, mpsc};
use std::task::{Poll, Wake, Waker};

use tagwire::{Buffer, Context, Endpoint, Error, Offload, Peer, Selector};

use crate::common::{LONG, bytes, pair};

mod common;

/// Runs its action when it is woken, or else when it is dropped.
struct Act(Mutex<Option<Box<dyn FnOnce() + Send>>>);

impl Act {
    fn new(action: impl FnOnce() + Send + 'static) -> Self {
        Self(Mutex::new(Some(Box::new(action))))
    }

    fn run(&self) {
        let action = self.0.lock().unwrap().take();
        action.into_iter().for_each(|action| action());
    }
}

impl Wake for Act {
    fn wake(self: Arc<Self>) {
        self.run();
    }
}

impl Drop for Act {
    fn drop(&mut self) {
        self.run();
    }
}

impl std::fmt::Debug for Act {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("an error with a destructor")
    }
}

impl std::fmt::Display for Act {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{self:?}")
    }
}

impl std::error::Error for Act {}

/// Posts a receive for tag 0, whose completion will run `action` as a waker.
fn on_next_message(context: &Context, action: impl FnOnce() + Send + 'static) {
    context.receive(Selector::tag(0), vec![], 0).unwrap();
    let waker = Waker::from(Arc::new(Act::new(action)));
    assert!(pin!(context.next()).poll(&mut std::task::Context::from_waker(&waker)).is_pending());
}

/// Two endpoints on one NIC, and so with one helper. Closing waits for longer than any test.
fn neighbours(tags: u16) -> [(Endpoint, Peer); 2] {
    let device = format!("emu:tags={tags}").parse().unwrap();
    let builder = Endpoint::builder().device(device).close_timeout(2 * LONG);
    let [a, b] = [(); 2].map(|()| builder.clone().open().unwrap());
    let (to_b, to_a) = (a.insert(&b.address()).unwrap(), b.insert(&a.address()).unwrap());
    [(a, to_b), (b, to_a)]
}

#[test]
fn the_helper_outlives_a_waker_that_panics() {
    let [(sender, peer), (receiver, _)] = pair([1, 2], Offload::Off);
    let (woken, was_woken) = mpsc::channel();
    on_next_message(&receiver, move || {
        woken.send(()).unwrap();
        panic!("in a waker")
    });
    receiver.receive(Selector::tag(1), vec![0; 30_000], 0).unwrap();
    sender.inject(peer, 0, &[]).unwrap();
    was_woken.recv_timeout(LONG).unwrap();
    // Only the receiver's helper can pull this.
    sender.send(peer, 1, bytes(30_000), 0).unwrap();
    sender.wait(LONG).expect("the helper has died").result.unwrap();
}

#[test]
fn a_waker_that_panics_costs_a_polling_thread_nothing() {
    let [(endpoint, _), _] = pair([3, 4], Offload::Off);
    let (other, request) =
        (endpoint.share(), endpoint.receive(Selector::tag(1), vec![], 7).unwrap());
    on_next_message(&other, || panic!("in a waker"));
    assert!(other.cancel_token(0));
    endpoint.cancel(request);
    assert_eq!(endpoint.poll().unwrap().token, 7);
}

#[test]
fn a_waker_may_wait_on_its_endpoint_and_then_drop_it() {
    let [(sender, peer), (receiver, back)] = neighbours(5);
    let (own, (done, is_done)) = (receiver.share(), mpsc::channel());
    sender.receive(Selector::tag(1), vec![0; 30_000], 0).unwrap();
    on_next_message(&own, move || {
        receiver.send(back, 1, bytes(30_000), 0).unwrap();
        let sent = receiver.wait(LONG).map(|completion| completion.result.is_ok());
        done.send((sent, receiver.close().is_ok())).unwrap();
    });
    sender.inject(peer, 0, &[]).unwrap();
    assert_eq!(is_done.recv_timeout(LONG).unwrap(), (Some(true), true));
}

#[test]
fn a_waker_may_drop_the_last_use_of_its_device_and_the_device_opens_again() {
    let [(sender, peer), (receiver, _)] = pair([6, 7], Offload::Auto);
    let (device, (done, is_done)) = (receiver.device(), mpsc::channel());
    let slot = Arc::new(Mutex::new(Some(receiver)));
    let theirs = Arc::clone(&slot);
    on_next_message(slot.lock().unwrap().as_ref().unwrap(), move || {
        drop(theirs.lock().unwrap().take());
        done.send(()).unwrap();
    });
    sender.inject(peer, 0, &[]).unwrap();
    is_done.recv_timeout(LONG).unwrap();
    Endpoint::builder().device(device).open().unwrap().close().unwrap();
}

#[test]
fn a_reader_may_call_its_endpoint_and_drop_another() {
    let [(endpoint, peer), (other, _)] = neighbours(8);
    endpoint.cancel(endpoint.receive(Selector::any(), vec![], 0).unwrap());
    let mut other = Some(other);
    endpoint.poll_each(|_| {
        endpoint.inject(peer, 0, &[]).unwrap();
        let other = other.take().unwrap();
        other.receive(Selector::any(), vec![], 0).unwrap();
        other.wait(LONG).unwrap().result.unwrap();
        false
    });
    assert!(other.is_none());
}

#[test]
fn a_task_may_close_its_own_endpoint_while_another_is_waiting() {
    let [(sender, peer), (receiver, _)] = neighbours(9);
    let (context, (done, is_done)) = (receiver.share(), mpsc::channel());
    let (mut receiver, mut begun) = (Some(receiver), false);
    context.start(|_| Poll::Pending, 1).unwrap();
    let close = move |own: &Context| {
        if !std::mem::replace(&mut begun, true) {
            own.receive(Selector::any(), vec![], 0)?;
        }
        if own.poll().is_some() {
            done.send(receiver.take().map(Endpoint::close).is_some_and(|it| it.is_ok())).unwrap();
        }
        Poll::Pending
    };
    context.start(close, 2).unwrap();
    sender.inject(peer, 0, &[]).unwrap();
    assert!(is_done.recv_timeout(LONG).unwrap());
    for _ in 0..2 {
        assert!(matches!(context.wait(LONG).unwrap().result, Err(Error::Closed)));
    }
}

#[test]
fn the_destructor_of_a_tasks_error_may_call_the_endpoint_and_panic() {
    let [(endpoint, _), _] = pair([10, 11], Offload::Auto);
    let (context, inner, (done, is_done)) = (endpoint.share(), endpoint.share(), mpsc::channel());
    let act = Act::new(move || {
        done.send(inner.receive_room()).unwrap();
        panic!("in a drop")
    });
    let mut error = Some(Error::Task(Arc::new(act)));
    context
        .start(move |_| Poll::Ready(error.take().map_or(Ok(Buffer::default()), Err)), 0)
        .unwrap();
    while endpoint.stats().unread_completions == 0 {
        std::thread::yield_now();
    }
    drop(context);
    assert_eq!(is_done.try_recv(), Ok(endpoint.limits().receives));
    endpoint.close().unwrap();
}
