//! Futures, polled by hand.

use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::{self, Poll, Wake, Waker};

use super::{World, bytes};
use crate::{Completion, Error, Kind, Offload, Operation, Rights, Selector};

#[derive(Default)]
struct Alarm(AtomicUsize);

impl Wake for Alarm {
    fn wake(self: Arc<Self>) {
        self.0.fetch_add(1, Ordering::Relaxed);
    }
}

fn poll<F: Future>(future: Pin<&mut F>, alarm: &Arc<Alarm>) -> Option<F::Output> {
    match future.poll(&mut task::Context::from_waker(&Waker::from(Arc::clone(alarm)))) {
        Poll::Ready(output) => Some(output),
        Poll::Pending => None,
    }
}

#[test]
fn only_the_latest_waker_of_the_operation_that_finished_is_woken() {
    let world = World::pair(Offload::Auto);
    let receiver = &world.endpoints[0];
    let alarms: [Arc<Alarm>; 4] = Default::default();
    let woken = || alarms.each_ref().map(|alarm| alarm.0.load(Ordering::Relaxed));
    {
        let mut first = pin!(receiver.receive_async(Selector::tag(1), vec![0; 2]).unwrap());
        let mut second = pin!(receiver.receive_async(Selector::tag(2), vec![0; 2]).unwrap());
        receiver.receive(Selector::tag(3), vec![], 3).unwrap();
        let mut any = pin!(receiver.next());
        assert!(poll(first.as_mut(), &alarms[0]).is_none());
        assert!(poll(first.as_mut(), &alarms[1]).is_none());
        assert!(poll(second.as_mut(), &alarms[2]).is_none());
        assert!((0..2).all(|_| poll(any.as_mut(), &alarms[3]).is_none()));

        world.endpoints[1].inject(world.peer(1, 0), 1, b"hi").unwrap();
        world.idle();
        assert_eq!(woken(), [0, 1, 0, 0]);
        assert_eq!(poll(first, &alarms[1]).unwrap().bytes().unwrap(), b"hi");
        world.endpoints[1].inject(world.peer(1, 0), 3, &[]).unwrap();
        world.idle();
        assert_eq!(woken(), [0, 1, 0, 1]);
        assert_eq!(poll(any, &alarms[3]).unwrap().token, 3);
    }
    assert_eq!(receiver.receive_room(), receiver.limits().receives);
    world.finish("wakers");
}

#[test]
fn dropping_futures_at_any_moment_loses_no_message() {
    for (turns, offload) in (0..120).flat_map(|n| [(n, Offload::Always), (n, Offload::Off)]) {
        let mut world = World::pair(offload);
        let (receiver, sender) = (&world.endpoints[0], &world.endpoints[1]);
        let receive = receiver.receive_async(Selector::any(), vec![0; 20_000]).unwrap();
        let send = sender.send_async(world.peer(1, 0), 1, bytes(1, 20_000)).unwrap();
        (0..turns).for_each(|_| world.turn());
        drop((receive, send));
        world.idle();
        let was_withdrawn = receiver.probe(Selector::any()).unwrap().is_some();
        if was_withdrawn {
            receiver.receive(Selector::any(), vec![0; 20_000], 1).unwrap();
        }
        let done = world.next(0);
        assert_eq!(done.token, if was_withdrawn { 1 } else { Completion::ABANDONED });
        assert!(done.bytes().unwrap() == bytes(1, 20_000));
        assert!(turns != 0 || was_withdrawn);
        assert!(turns != 119 || !was_withdrawn);
        world.settle();
        assert!(world.completions.iter().all(Vec::is_empty));
        assert_eq!(world.endpoints[1].send_room(world.peer(1, 0)), 1 << 20);
        world.finish("dropped futures");
    }
}

#[test]
fn a_future_outlasts_its_context_and_its_endpoint() {
    let mut world = World::pair(Offload::Always);
    let receive = |tag| world.endpoints[1].share().receive_async(Selector::tag(tag), vec![0; 2]);
    let [answered, unanswered]: [Operation; 2] = [1, 2].map(|tag| receive(tag).unwrap());
    world.endpoints[0].inject(world.peer(0, 1), 1, b"hi").unwrap();
    world.idle();
    drop(world.endpoints.remove(1));
    assert_eq!(poll(pin!(answered), &Arc::default()).unwrap().bytes().unwrap(), b"hi");
    assert!(matches!(poll(pin!(unanswered), &Arc::default()).unwrap().result, Err(Error::Closed)));
}

#[test]
fn a_write_a_read_and_a_task_each_have_a_future() {
    let world = World::pair(Offload::Auto);
    let (endpoint, peer, alarm) = (&world.endpoints[0], world.peer(0, 1), Arc::default());
    let region = world.endpoints[1].expose(vec![0; 100], Rights::ReadWrite).unwrap();
    let finish = |operation: Operation| {
        let mut operation = pin!(operation);
        let done = world.until(|| poll(operation.as_mut(), &alarm));
        (done.kind, done.bytes().unwrap().to_vec())
    };
    let write = endpoint.write_async(peer, region.key(), 10, vec![1, 2]).unwrap();
    assert_eq!(finish(write), (Kind::Write, vec![1, 2]));
    let read = endpoint.read_async(peer, region.key(), 9, vec![9; 3]).unwrap();
    assert_eq!(finish(read), (Kind::Read, vec![0, 1, 2]));
    let task = endpoint.start_async(|_| Poll::Ready(Ok(vec![7].into()))).unwrap();
    assert_eq!(finish(task), (Kind::Task, vec![7]));
}
