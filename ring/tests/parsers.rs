//! The parsers on damaged and on random bytes.

use tagwire_ring::command::{Entry, Message};
use tagwire_ring::cqe::{Cqe, Outcome, Payload, Stage};
use tagwire_ring::eqe::Event;
use tagwire_ring::tag_header::{Headers, TagHeader};
use tagwire_ring::wqe::{
    Atomic, BLOCK, DataSegment, KeyChange, ListAction, MAX_BYTES, Operation, RemoteSegment,
    Request, Service, Width, Wqe, Writer,
};
use tagwire_ring::{Malformed, round_trip};
use zerocopy::IntoBytes;

fn work_request(operation: Operation, inline: &[u8]) -> Vec<u8> {
    let mut scratch = [0; MAX_BYTES];
    let mut writer =
        Writer::new(&mut scratch, &Request { operation, signalled: true, fenced: false });
    if !inline.is_empty() {
        writer.inline(inline, &[]);
    }
    let pointers = if let Operation::ChangeKey(change) = operation { change.entries } else { 1 };
    (0..pointers).for_each(|_| writer.pointer(DataSegment::new(1, 2, 3)));
    let (_, blocks) = writer.finish(7, 9);
    scratch[..blocks * BLOCK].to_vec()
}

fn short_send() -> Vec<u8> {
    let mut bytes = work_request(Operation::Send(None), &[5; 24]);
    // One segment fewer leaves out the pointer.
    bytes[7] -= 1;
    bytes
}

fn matched() -> Cqe {
    let stage = Stage::Whole(TagHeader::new(3, 1, 2), Payload { len: 8, immediate: None });
    Cqe { qpn: 1, outcome: Outcome::Matched { slot: 3, stage } }
}

#[test]
fn whatever_parses_survives_a_round_trip_and_nothing_panics() {
    let message = Message { len: 16, ..Message::default() };
    let atomic = |atomic| work_request(Operation::Atomic(RemoteSegment::new(1, 2), atomic), &[]);
    let (width, swap, compare, swap_mask, compare_mask) = (Width::Eight, 3, 4, 5, 6);
    let change = KeyChange { key: 1, flags: 0x80, mask: 2, entries: 4, ..KeyChange::default() };
    let samples = [
        atomic(Atomic::CompareSwap { swap, compare }),
        atomic(Atomic::MaskedCompareSwap { width, swap, compare, swap_mask, compare_mask }),
        atomic(Atomic::MaskedFetchAdd { width: Width::Four, add: 3, boundaries: 4 }),
        work_request(Operation::WriteAndTell(RemoteSegment::new(1, 2), 3), &[5; 9]),
        work_request(Operation::ChangeKey(change), &[]),
        work_request(Operation::Send(Some(1)), &[5; 70]),
        work_request(Operation::Read(RemoteSegment::new(1, 2)), &[]),
        work_request(
            Operation::List(ListAction::Append { next: 1, tag: 2, mask: 3 }, Some(4)),
            &[],
        ),
        short_send(),
        matched().encode().as_bytes().to_vec(),
        Event::Pages { function: 3, count: -4 }.encode(true).to_vec(),
        Entry { input: message, output: message, ..Entry::default() }.encode().to_vec(),
        vec![1; 600],
    ];
    let mut parsed = 0;
    for seed in 0..100_000 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut bytes = rng.choice(&samples).unwrap().clone();
        for _ in 0..rng.usize(..6) {
            let at = rng.usize(..bytes.len());
            bytes[at] = if rng.bool() { rng.u8(..) } else { rng.u8(..16) };
        }
        bytes.truncate(if rng.u8(..8) == 0 { rng.usize(..bytes.len()) } else { usize::MAX });
        parsed += std::panic::catch_unwind(|| round_trip::check(&bytes))
            .unwrap_or_else(|_| panic!("seed {seed}"));
    }
    assert!(parsed > 200_000, "too few samples were accepted to test anything: {parsed}");
}

/// No header has these layouts. They are those of UCX's `uct_rc_mlx5_txqp_dptr_post`.
#[test]
fn masked_atomics_are_laid_out_as_ucx_has_them() {
    let (swap, compare, swap_mask, compare_mask) = (1, 2, 3, 4);
    let swaps = |width| Atomic::MaskedCompareSwap { width, swap, compare, swap_mask, compare_mask };
    let adds = |width| Atomic::MaskedFetchAdd { width, add: 1, boundaries: 2 };
    // With the modifier, the opcode and the count of segments.
    for (atomic, heading, operands) in [
        (swaps(Width::Four), [8, 0x14, 4], &[1, 2, 3, 4][..]),
        (swaps(Width::Eight), [9, 0x14, 5], &[0, 1, 0, 2, 0, 3, 0, 4]),
        (adds(Width::Four), [8, 0x15, 4], &[1, 2, 0, 0]),
        (adds(Width::Eight), [9, 0x15, 4], &[0, 1, 0, 2]),
    ] {
        let bytes = work_request(Operation::Atomic(RemoteSegment::new(1, 2), atomic), &[]);
        assert_eq!([bytes[0], bytes[3], bytes[7]], heading);
        let words = bytes[32..].as_chunks().0.iter().copied().map(u32::from_be_bytes);
        assert_eq!(Vec::from_iter(words.take(operands.len())), operands);
    }
}

#[test]
fn each_kind_of_malformed_work_request_is_named() {
    let damaged = |at: usize, value: u8| {
        let mut bytes = work_request(Operation::Send(None), b"four");
        bytes[at] = value;
        Wqe::from_bytes(&bytes, Service::Connected, &mut Default::default())
            .unwrap_err()
            .to_string()
    };
    assert_eq!(damaged(3, 0x26), "a work request's opcode cannot be 0x26");
    assert_eq!(damaged(3, 0x25), "a key's context is cut short");
    assert_eq!(damaged(7, 0), "a work request is cut short");
    assert_eq!(damaged(7, 5), "a work request is cut short");
    assert_eq!(damaged(19, 29), "inline data is cut short");
    let inline_read = work_request(Operation::Read(RemoteSegment::new(1, 2)), b"no");
    assert_eq!(
        Wqe::from_bytes(&inline_read, Service::Connected, &mut Default::default()).unwrap_err(),
        Malformed::Value("an opcode with inline data", 0x10)
    );
}

#[test]
fn an_error_on_a_matched_message_names_its_slot_and_no_buffer() {
    let mut raw = matched().encode();
    raw.ownership.set_opcode(tagwire_ring::codes::completion::RESP_ERR);
    assert_eq!(
        Cqe::parse(&raw).unwrap().outcome,
        Outcome::Matched { slot: 3, stage: Stage::Abandoned }
    );
}

#[test]
fn malformed_completions_events_and_headers_are_errors() {
    let mut raw = matched().encode();
    raw.app_op = 8;
    assert!(Cqe::parse(&raw).is_err());
    let mut raw = matched().encode();
    raw.ownership.set_format(2);
    assert!(Cqe::parse(&raw).is_err());
    assert!(Event::parse(&[0xff; 64]).is_err());
    assert_eq!(Headers::parse(&[1; 31]), Err(Malformed::Short("a rendezvous header")));
    assert_eq!(Headers::parse(&[]), Err(Malformed::Short("a tag header")));
}
