//! Operations on pieces, values and `Bytes`, and on messages of unknown size.

use std::time::Duration;

use bytes::{Bytes, BytesMut};
use tagwire::simulation::{Node, Outcome};
use tagwire::{
    Atomic, AtomicOp, Buffer, Endpoint, Error, Header, Kind, Offload, Peer, Rights, Selector,
    Simulation,
};

/// Empty, within a record, eager, fragmented or announced, and read by the NIC.
const SIZES: [usize; 6] = [0, 16, 8192, 8200, 40_000, 200_000];
const MOMENT: Duration = Duration::from_millis(50);

fn noise(len: usize) -> Vec<u8> {
    (0..len).map(|at| (at % 251) as u8).collect()
}

/// Runs `test` under each policy of offload, with an endpoint, its peer, and that peer's endpoint.
fn with_pair(test: impl AsyncFn(&Node, &Endpoint, Peer, Endpoint) -> Outcome + Copy + 'static) {
    Simulation::test(0..6, |simulation| {
        let offload =
            [Offload::Auto, Offload::Always, Offload::Off][simulation.seed() as usize % 3];
        simulation.spawn("both", async move |node| {
            let open = || node.open_with(Endpoint::builder().offload(offload));
            let (one, other) = (open()?, open()?);
            test(&node, &one, one.insert(&other.address())?, other).await
        });
        Ok(simulation.run()?)
    });
}

#[test]
fn pieces_of_one_allocation_are_sent_from_and_received_into_in_place() {
    with_pair(async |_, sender, peer, receiver| {
        for (len, is_registered) in SIZES.into_iter().flat_map(|len| [(len, false), (len, true)]) {
            let mut source = if is_registered {
                sender.allocate(2 * len + 8)?
            } else {
                vec![0; 2 * len + 8].into()
            };
            source.copy_from_slice(&noise(2 * len + 8));
            let target = Buffer::from_values(vec![0.0_f64; 2 * len / 8 + 1]);
            let place = target.as_ptr();
            let ([a, _, b], [x, gap, y]) =
                (source.into_pieces([len, 8, len]), target.into_pieces([len, 8, len]));
            assert_eq!(b.is_registered(), is_registered);
            let [x, y] = [x, y].map(|piece| receiver.receive_async(Selector::any(), piece));
            for piece in [b, a] {
                sender.send_async(peer, 0, piece)?.await.result?;
            }
            let target = Buffer::rejoin([gap, y?.await.buffer, x?.await.buffer]).unwrap();
            assert!(*target == [&noise(2 * len + 8)[len + 8..], &[0; 8], &noise(len)].concat());
            let values = target.into_values::<f64>()?;
            assert_eq!(values.as_ptr().cast(), place);
        }
        Ok(())
    });
}

#[test]
fn bytes_that_are_no_longer_shared_are_written_in_place() {
    let [mut edge, rest] = Buffer::from(vec![0; 32]).into_pieces([16, 16]);
    let (mut first, second) = (edge.share(), edge.share());
    first[0] = 1;
    assert_eq!((edge[0], second[0]), (0, 0));
    drop(second);
    edge[1] = 2;
    assert_eq!(Buffer::rejoin([edge, rest]).unwrap()[..2], [0, 2]);

    let bytes = BytesMut::zeroed(64);
    let place = bytes.as_ptr();
    let mut buffer = Buffer::from(Buffer::from(bytes).into_bytes());
    buffer[0] = 1;
    assert_eq!(buffer.as_ptr(), place);
}

#[test]
fn shared_bytes_are_sent_as_they_are_and_never_written() {
    with_pair(async |_, sender, peer, receiver| {
        let back = receiver.insert(&sender.address())?;
        for len in SIZES {
            let (bytes, kept) = (Bytes::from(noise(len)), Bytes::from(vec![9; len]));
            let mut shared = Buffer::from(vec![9; len]);
            let targets: [Buffer; _] = [
                kept.clone().into(),
                shared.share(),
                Buffer::vectored([kept.clone()]),
                BytesMut::zeroed(len).into(),
            ];
            for target in targets {
                let received = receiver.receive_async(Selector::any(), target)?;
                let sent = sender.send_async(peer, 0, bytes.clone())?.await;
                assert!(len == 0 || sent.buffer.into_bytes().as_ptr() == bytes.as_ptr());
                assert!(received.await.buffer.into_bytes() == bytes);
            }
            if len > 0 {
                let mut region = sender.expose(kept.clone(), Rights::ReadWrite)?;
                region.write(0, &bytes);
                let read = receiver.read_async(back, region.key(), 0, kept.clone())?.await;
                assert!(read.bytes()? == bytes);
            }
            assert!(kept == vec![9; len] && *shared == kept, "{len} shared bytes were written");
        }
        Ok(())
    });
}

#[test]
fn a_buffer_that_is_sized_on_arrival_takes_any_message_in_its_turn() {
    with_pair(async |node, sender, peer, receiver| {
        let headers =
            [Header::tag(1), Header::tag(1).buffered(), Header::tag(1).data(5).synchronous()];
        for (len, header) in SIZES.into_iter().flat_map(|len| headers.map(|header| (len, header))) {
            for is_posted_first in [true, false] {
                let post = || {
                    let first =
                        receiver.receive_async(Selector::tag(1), Buffer::sized_on_arrival::<u64>());
                    (first, receiver.receive_async(Selector::any(), vec![0; 9000]))
                };
                let early = is_posted_first.then(post);
                drop(sender.send_async(peer, header, noise(len))?);
                sender.inject(peer, 1, b"second")?;
                node.sleep(MOMENT).await;
                let (first, second) = early.unwrap_or_else(post);
                let first = first?.await;
                assert!(first.bytes()? == noise(len) && first.values::<u64>()?.len() == len / 8);
                let place = first.buffer.as_ptr();
                let values = first.buffer.into_values::<u64>()?;
                assert_eq!(values.as_ptr().cast(), place);
                assert_eq!(second?.await.bytes()?, b"second");
            }
        }
        Ok(())
    });
}

#[test]
fn an_awaited_probe_sees_only_a_message_that_waits_and_leaves_it() {
    with_pair(async |node, sender, peer, receiver| {
        for len in SIZES {
            let [first, second] = [(); 2].map(|()| receiver.probe_async(Selector::tag(1)));
            let (taken, mut other) = (
                receiver.receive_async(Selector::tag(1), vec![0; 4])?,
                receiver.probe_async(Selector::tag(2))?,
            );
            sender.inject(peer, 1, b"took")?;
            drop(sender.send_async(peer, Header::tag(1).buffered().data(5), noise(len))?);
            for probe in [first?, second?, receiver.probe_async(Selector::tag(1))?] {
                let probe = probe.await;
                let message = probe.result?;
                assert_eq!((probe.kind, message.len, message.data), (Kind::Probe, len, Some(5)));
            }
            assert!(node.timeout(MOMENT, &mut other).await.is_none());
            drop(other);
            assert_eq!(taken.await.bytes()?, b"took");
            let claim = receiver.claim_async(Selector::any()).await?;
            assert!(claim.receive_async(vec![0; len]).await.bytes()? == noise(len));
            assert_eq!(receiver.receive_room(), receiver.limits().receives);
        }
        Ok(())
    });
}

#[test]
fn probes_and_streams_end_with_their_source() {
    with_pair(async |node, endpoint, peer, other| {
        let (selector, back) = (Selector::tag(1).from(peer), other.insert(&endpoint.address())?);
        let (mut stream, in_vain) =
            (endpoint.messages(selector), endpoint.probe_async(Selector::tag(2).from(peer))?);
        assert!(node.timeout(MOMENT, stream.recv()).await.is_none());
        (0..3).try_for_each(|number| other.inject(back, 1, &[number]))?;
        other.close()?;
        assert!(matches!(in_vain.await.result, Err(Error::Peer { .. })));
        assert_eq!(endpoint.probe_async(selector)?.await.result?.len, 1);
        for number in 0..3 {
            assert_eq!(*stream.recv().await.unwrap()?.buffer, [number]);
        }
        assert!(stream.recv().await.is_none() && stream.recv().await.is_none());
        assert!(endpoint.claim_async(selector).await.is_err());
        Ok(())
    });
}

#[test]
fn a_stream_gives_the_failure_of_its_source_and_then_ends() {
    let simulation = Simulation::new(1);
    let sender = simulation.spawn_server("sender", async |node| {
        let endpoint = node.open()?;
        endpoint.inject(endpoint.insert(&node.find("reader").await?)?, 0, &[])?;
        std::future::pending().await
    });
    simulation.spawn("reader", async move |node| {
        let endpoint = node.open()?;
        let mut stream =
            endpoint.messages(Selector::any().from(endpoint.insert(&node.find("sender").await?)?));
        stream.recv().await.unwrap()?;
        sender.kill();
        assert!(matches!(stream.recv().await, Some(Err(Error::Peer { .. }))));
        assert!(stream.recv().await.is_none());
        Ok(())
    });
    simulation.run().unwrap();
}

#[test]
fn an_atomic_and_a_flush_can_be_awaited() {
    with_pair(async |_, endpoint, peer, other| {
        let region = other.expose(Buffer::from_values(vec![40_u64]), Rights::ReadWrite)?;
        let add = || {
            let old = Buffer::from_values(vec![0_u64]);
            endpoint.fetch_atomic_async(
                peer,
                region.key(),
                0,
                Atomic::new(AtomicOp::Add, 2_u64),
                old,
            )
        };
        drop(add()?);
        endpoint.flush_async(peer)?.await.result?;
        assert_eq!(add()?.await.values::<u64>()?, [42]);
        Ok(())
    });
}
