//! The application's own operations.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::Poll;

use tagwire_emulator::Config;

use super::{World, bytes};
use crate::{Buffer, Context, Endpoint, Error, Kind, Offload, Selector};

#[test]
fn a_task_completes_with_its_buffer_once_its_sends_have_and_leaves_no_receive() {
    let mut world = World::pair(Offload::Always);
    let (peer, calls) = (world.peer(0, 1), Arc::new(AtomicUsize::new(0)));
    let counted = Arc::clone(&calls);
    let echo = move |own: &Context| {
        if counted.fetch_add(1, Ordering::Relaxed) == 0 {
            (1..=2).try_for_each(|tag| own.receive(Selector::tag(tag), vec![0; 8], 0).map(drop))?;
        }
        let Some(done) = own.poll() else { return Poll::Pending };
        own.send(peer, 3, bytes(3, 50_000), 0)?;
        Poll::Ready(Ok(done.buffer))
    };
    world.endpoints[0].start(echo, 9).unwrap();
    world.idle();
    assert!(calls.load(Ordering::Relaxed) < 100, "a task that waits for a message is left alone");

    world.endpoints[1].inject(world.peer(1, 0), 1, b"question").unwrap();
    world.idle();
    assert!(world.endpoints[0].poll().is_none() && Arc::strong_count(&calls) == 1);
    world.endpoints[1].receive(Selector::tag(3), vec![0; 50_000], 0).unwrap();
    let done = world.next(0);
    assert_eq!((done.kind, done.token, done.bytes().unwrap()), (Kind::Task, 9, &b"question"[..]));
    assert_eq!(world.endpoints[0].stats().posted_receives, 0);
    world.finish("a task");
}

#[test]
fn a_task_that_is_told_to_try_again_is_called_again_though_nothing_of_its_own_completes() {
    let world = World::pair_of(&Config::default(), &Endpoint::builder().send_limit(1));
    let (endpoint, peer) = (&world.endpoints[0], world.peer(0, 1));
    endpoint.send(peer, 0, vec![], 0).unwrap();
    let mut posted = false;
    let sender = move |own: &Context| {
        if !std::mem::replace(&mut posted, true) {
            own.receive(Selector::any(), vec![], 0)?;
        }
        own.send(peer, 1, vec![], 0).map_or(Poll::Pending, |()| Poll::Ready(Ok(Buffer::default())))
    };
    endpoint.start(sender, 1).unwrap();
    assert_eq!(world.until(|| endpoint.poll()).kind, Kind::Send);
    world.turn();
    assert_eq!(endpoint.send_room(peer), 0, "the task took the place at once");
    assert_eq!(world.until(|| endpoint.poll()).kind, Kind::Task);
    world.finish("try again");
}

#[test]
fn a_task_fails_with_its_error_its_panic_its_send_or_its_endpoint() {
    let mut world = World::pair(Offload::Auto);
    let (context, absent) = (world.endpoints[1].share(), world.peer(1, 0).at(5));
    let own_error = || Error::Task(Arc::new(std::fmt::Error));
    context.start(move |_| Poll::Ready(Err(own_error())), 0).unwrap();
    context.start(|_| panic!("the test says so"), 1).unwrap();
    let hopeful = move |own: &Context| {
        own.send(absent, 0, vec![], 0)?;
        Poll::Ready(Ok(Buffer::default()))
    };
    context.start(hopeful, 2).unwrap();
    context.start(|_| Poll::Pending, 3).unwrap();
    world.idle();
    world.endpoints.remove(1).close().unwrap();
    let errors = [(); 4].map(|()| context.poll().unwrap().result.unwrap_err());
    assert!(
        matches!(errors, [Error::Task(_), Error::TaskPanicked, Error::Peer { .. }, Error::Closed]),
        "{errors:?}"
    );
    assert!(matches!(context.start(|_| Poll::Pending, 4), Err(Error::Closed)));
}
