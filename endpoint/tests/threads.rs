//! Endpoints on free-running NICs, with their helper threads.

use std::time::Duration;

use tagwire::{Buffer, Builder, Context, Endpoint, Error, Kind, Limit, Offload, Selector};

use crate::common::{LONG, bytes, pair};

mod common;

#[test]
fn either_side_finishes_while_the_other_makes_no_call() {
    for (tags, len) in [[10, 11], [12, 0]]
        .into_iter()
        .flat_map(|tags| [8, 64 << 10, 4 << 20].map(|len| (tags, len)))
    {
        for order in [[0, 1], [1, 0]] {
            // A new pair each time, so that the handshake too is left to a helper.
            let sides = pair(tags, Offload::Auto);
            sides[1].0.receive(Selector::tag(1), vec![0; len], 0).unwrap();
            sides[0].0.send(sides[0].1, 1, bytes(len), 0).unwrap();
            for side in order {
                let completion = sides[side].0.wait(LONG).expect("it finishes unaided");
                assert!(completion.bytes().unwrap() == bytes(len), "{len} bytes, tags {tags:?}");
            }
        }
    }
}

#[test]
fn many_threads_share_an_endpoint_and_each_ones_messages_keep_their_order() {
    const THREADS: u64 = 4;
    const EACH: u64 = 5000;
    let [(sender, peer), (receiver, _)] = pair([20, 21], Offload::Always);
    std::thread::scope(|scope| {
        for tag in 0..THREADS {
            let (sender, receiver) = (&sender, &receiver);
            scope.spawn(move || {
                (0..EACH).for_each(|n| sender.inject(peer, tag, &n.to_le_bytes()).unwrap())
            });
            scope.spawn(move || {
                for n in 0..EACH {
                    receiver.receive(Selector::tag(tag), vec![0; 8], n).unwrap();
                    // It may be any thread's.
                    let completion = receiver.wait(LONG).expect("a message arrives");
                    assert_eq!(completion.bytes().unwrap(), completion.token.to_le_bytes());
                }
            });
        }
    });
    sender.close().unwrap();
}

#[test]
fn a_receiver_that_closes_straight_after_a_rendezvous_does_not_fail_its_sender() {
    for _ in 0..50 {
        let [(sender, peer), (receiver, _)] = pair([30, 31], Offload::Auto);
        receiver.receive(Selector::any(), receiver.allocate(100_000).unwrap(), 0).unwrap();
        sender.send(peer, 0, sender.allocate(100_000).unwrap(), 0).unwrap();
        receiver.wait(LONG).unwrap().result.unwrap();
        assert_eq!(receiver.stats().matched_hardware, 1);
        receiver.close().unwrap();
        sender.wait(LONG).unwrap().result.unwrap();
    }
}

#[test]
fn a_message_of_over_a_gibibyte_reaches_its_own_sender() {
    const LEN: usize = (1 << 30) + 1;
    let [(endpoint, _), _] = pair([40, 40], Offload::Auto);
    let own = endpoint.insert(&endpoint.address()).unwrap();
    // Untouched pages take no memory, so only some bytes are marked.
    let mut message = vec![0; LEN];
    (0..LEN).step_by(1 << 20).for_each(|at| message[at] = (at >> 20) as u8 | 1);
    endpoint.receive(Selector::any().from(own), vec![0; LEN], 0).unwrap();
    endpoint.send(own, 0, message, 0).unwrap();
    let [first, second] = [(); 2].map(|()| endpoint.wait(LONG).unwrap());
    assert!(first.kind != second.kind && first.bytes().unwrap() == second.bytes().unwrap());
}

#[test]
#[allow(unsafe_code)]
fn read_only_memory_that_the_caller_manages_can_be_sent() {
    static CONSTANT: [u8; 300_000] = [7; _];
    let [(sender, peer), (receiver, _)] = pair([50, 51], Offload::Auto);
    // SAFETY: the bytes are static, and the buffer is only sent.
    let buffer = unsafe { Buffer::from_raw_parts(CONSTANT.as_ptr().cast_mut(), CONSTANT.len()) };
    sender.send(peer, 0, buffer, 0).unwrap();
    receiver.receive(Selector::any(), vec![0; CONSTANT.len()], 0).unwrap();
    assert!(receiver.wait(LONG).unwrap().buffer.into_vec() == CONSTANT);
    assert_eq!((sender.wait(LONG).unwrap().kind, sender.stats().sent_rendezvous), (Kind::Send, 1));
}

#[test]
fn a_registered_buffer_outlives_its_endpoint_and_works_on_another_nic() {
    let [(first, _), (second, _)] = pair([60, 61], Offload::Auto);
    let mut buffer = first.allocate(50_000).unwrap();
    drop(first);
    buffer.copy_from_slice(&bytes(50_000));
    second.send(second.insert(&second.address()).unwrap(), 0, buffer, 0).unwrap();
    second.receive(Selector::any(), vec![0; 50_000], 0).unwrap();
    (0..2).for_each(|_| assert!(second.wait(LONG).unwrap().bytes().unwrap() == bytes(50_000)));
    assert!(second.wait(Duration::from_millis(5)).is_none());
}

fn on_nic(tags: u16) -> Builder {
    Endpoint::builder().device(format!("emu:tags={tags}").parse().unwrap())
}

#[test]
fn four_threads_with_a_context_each_get_exactly_their_own_messages() {
    const THREADS: usize = 4;
    const TAGS: u64 = 1200;
    for (named, offload) in [false, true]
        .into_iter()
        .flat_map(|named| [Offload::Always, Offload::Off].map(|offload| (named, offload)))
    {
        let count = if named { THREADS } else { 1 };
        let receiver = on_nic(70).offload(offload).named_contexts(count).open().unwrap();
        let sender = on_nic(71).open().unwrap();
        let peer = sender.insert(&receiver.address()).unwrap();
        let shared: Vec<_> = (0..THREADS).map(|_| receiver.share()).collect();
        let collect = |context: &Context, thread: usize| {
            let own = || (thread as u64..TAGS).step_by(THREADS);
            own().for_each(|tag| drop(context.receive(Selector::tag(tag), vec![0; 8], tag)));
            for tag in own() {
                let completion = context.wait(LONG).expect("no message is missed");
                assert_eq!(completion.token, tag);
                assert_eq!(completion.bytes().unwrap(), tag.to_le_bytes());
            }
            assert!(context.poll().is_none());
        };
        std::thread::scope(|scope| {
            for (thread, shared) in shared.iter().enumerate() {
                let context = if named { receiver.named(thread).unwrap() } else { shared };
                scope.spawn(move || collect(context, thread));
            }
            for tag in 0..TAGS {
                sender.inject(peer.at(tag as usize % count), tag, &tag.to_le_bytes()).unwrap();
            }
        });
    }
}

#[test]
fn sixteen_threads_that_each_want_128_sends_in_flight_share_any_limit() {
    const THREADS: u64 = 16;
    const WINDOW: u64 = 128;
    let cases = |offload| [(500, 1000, offload), (8, 300, offload), (1, 130, offload)];
    for (limit, each, offload) in [Offload::Off, Offload::Always].into_iter().flat_map(cases) {
        let sender = on_nic(80).send_limit(limit).open().unwrap();
        let receiver = on_nic(81).offload(offload).receive_limit(limit).open().unwrap();
        let peer = sender.insert(&receiver.address()).unwrap();
        let send_all = |context: Context, thread: u64| {
            let (mut posted, mut done) = (0, 0);
            while done < each {
                while posted < each && posted - done < WINDOW {
                    match context.send(peer, thread, u64::to_le_bytes(posted).to_vec(), posted) {
                        Ok(()) => posted += 1,
                        Err(rejected) => {
                            assert!(matches!(rejected.error, Error::TryAgain(Limit::Sends)));
                            break;
                        }
                    }
                }
                assert!((posted - done) as usize <= limit);
                if posted == done {
                    // Other threads hold all the places.
                    std::thread::sleep(Duration::from_micros(200));
                    continue;
                }
                let completion = context.wait(LONG).expect("no completion is lost");
                assert_eq!((completion.token, completion.result.unwrap().tag), (done, thread));
                done += 1;
            }
        };
        std::thread::scope(|scope| {
            for thread in 0..THREADS {
                let context = sender.share();
                scope.spawn(move || send_all(context, thread));
            }
            let mut next = [0_u64; THREADS as usize];
            for _ in 0..THREADS * each {
                while receiver.receive(Selector::any(), vec![0; 8], 0).is_ok() {}
                assert_eq!(receiver.receive_room(), 0);
                let completion = receiver.wait(LONG).expect("no message is lost");
                let next = &mut next[completion.result.as_ref().unwrap().tag as usize];
                assert_eq!(completion.bytes().unwrap(), next.to_le_bytes());
                *next += 1;
            }
        });
        assert_eq!((sender.send_room(peer), sender.stats().sent_eager), (limit, THREADS * each));
    }
}

#[test]
fn the_endpoints_of_a_process_share_one_port() {
    let endpoints = [(); 3].map(|()| on_nic(90).open().unwrap());
    let other = on_nic(91).open().unwrap();
    // The port's GID follows the queue pair, the LID and the nonce.
    let port = |endpoint: &Endpoint| endpoint.address().to_bytes()[12..28].to_vec();
    assert!(endpoints.iter().all(|endpoint| port(endpoint) == port(&endpoints[0])));
    assert_ne!(port(&other), port(&endpoints[0]));

    let [first, second, third] = endpoints;
    drop(first);
    second.inject(second.insert(&third.address()).unwrap(), 5, b"still up").unwrap();
    third.receive(Selector::any(), vec![0; 8], 0).unwrap();
    assert_eq!(third.wait(LONG).unwrap().bytes().unwrap(), b"still up");
}
