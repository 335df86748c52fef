//! Endpoints on free-running NICs, with their helper threads.

use std::time::Duration;

use tagwire::{Buffer, Endpoint, Kind, Offload, Peer, Selector};

const LONG: Duration = Duration::from_secs(120);

/// Two endpoints, each with the other as its peer. Each number of `tags` is a NIC of its own.
fn pair(tags: [u16; 2], offload: Offload) -> [(Endpoint, Peer); 2] {
    let open = |tags| {
        Endpoint::builder()
            .device(format!("emu:tags={tags}").parse().unwrap())
            .offload(offload)
            .open()
    };
    let [a, b] = tags.map(|tags| open(tags).unwrap());
    let (to_b, to_a) = (a.insert(&b.address()).unwrap(), b.insert(&a.address()).unwrap());
    [(a, to_b), (b, to_a)]
}

fn bytes(len: usize) -> Vec<u8> {
    (0..len).map(|at| (at % 251) as u8).collect()
}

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
