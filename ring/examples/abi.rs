//! Our half of the comparison with Linux's and rdma-core's headers.
//!
//! With `answers`, it prints every layout, code and sample descriptor as we have
//! them. With `questions`, it prints the macro calls that have `tests/guest/abi.c`
//! print the same lines from the headers. `make guest-test` compares the two.

use tagwire_ring::codes::{self, header_op, tag_op, work};
use tagwire_ring::command::mad;
use tagwire_ring::cqe::{Cqe, Outcome, Payload, Route, Stage};
use tagwire_ring::registers::{COMMAND_TIMEOUT, INTERFACE_STATE, QUEUE_TIMEOUT};
use tagwire_ring::tag_header::{RendezvousHeader, TagHeader};
use tagwire_ring::wqe::{
    AddressVector, Atomic, BLOCK, DataSegment, KeyChange, LinkSegment, ListAction, MAX_BYTES,
    Operation, QueueSegment, RemoteSegment, Request, SEGMENT, Writer,
};
use tagwire_ring::{Field, ifc};
use zerocopy::IntoBytes;

// Every byte differs, and every top bit is set, so that no wrong width or offset goes unseen.
const QPN: u32 = 0xa1_a2a3;
const COUNTER: u16 = 0xb1b2;
const WORD: u32 = 0xc1c2_c3c4;
const KEY: u32 = 0xd1d2_d3d4;
const ADDRESS: u64 = 0xe1e2_e3e4_e5e6_e7e8;
const TAG: u64 = 0xf1f2_f3f4_f5f6_f7f8;
const SLOT: u16 = 0x9192;
const LEN: u32 = 0x7172_7374;

fn main() {
    let questions = std::env::args().nth(1).as_deref() == Some("questions");
    let line = |question: String, answer: String| {
        println!("{}", if questions { question } else { answer })
    };
    for ifc::Layout { name, bytes, fields } in ifc::ALL {
        line(format!("SIZE({name})"), format!("{name} {bytes}"));
        for (field, Field { offset, width }) in *fields {
            let field = field.to_lowercase().replace("_8b_", "_8B_");
            let kind = if *width == 0 { "ARRAY" } else { "FIELD" };
            line(format!("{kind}({name}, {field})"), format!("{name}.{field} {offset} {width}"));
        }
    }
    for codes::Code { name, value } in codes::ALL.iter().copied().flatten() {
        line(format!("CODE({name})"), format!("{name} {value}"));
    }
    if !questions {
        work_requests();
        completions();
        other_structures();
    }
}

fn show(name: &str, bytes: &[u8]) {
    println!("{name} {}", bytes.iter().map(|byte| format!("{byte:02x}")).collect::<String>());
}

fn work_requests() {
    let (pointer, remote) = (DataSegment::new(ADDRESS, LEN, KEY), RemoteSegment::new(TAG, WORD));
    let gid = std::array::from_fn(|at| at as u8 + 1);
    let vector = AddressVector {
        traffic_class: 0x81,
        mac: [21, 22, 23, 24, 25, 26],
        ..AddressVector::new(SLOT, Some(gid), QPN, KEY)
    };
    let append = ListAction::Append { next: SLOT, tag: TAG, mask: ADDRESS };
    let operands = Atomic::CompareSwap { swap: ADDRESS, compare: TAG };
    let change = KeyChange {
        key: KEY,
        flags: 0xb8,
        mask: TAG,
        is_free: true,
        rights: 0x7c,
        qpn: WORD >> 8,
        variant: WORD as u8,
        domain: QPN,
        start: ADDRESS,
        len: !TAG,
        entries: 4,
    };
    let samples = [
        ("send", Operation::Send(Some(WORD)), &b"inline"[..], Some(pointer)),
        ("datagram", Operation::SendTo(vector, None), b"", Some(pointer)),
        ("read", Operation::Read(remote), b"", Some(pointer)),
        ("write", Operation::WriteAndTell(remote, KEY), b"", Some(pointer)),
        ("swap", Operation::Atomic(remote, operands), b"", Some(pointer)),
        ("change", Operation::ChangeKey(change), b"", Some(pointer)),
        ("behind", Operation::Send(None), b"", Some(pointer)),
        ("append", Operation::List(append, Some(COUNTER)), b"", Some(DataSegment::END)),
        ("remove", Operation::List(ListAction::Remove(SLOT), None), b"", None),
    ];
    for (name, operation, inline, pointer) in samples {
        let mut scratch = [0; MAX_BYTES];
        let mut writer = Writer::new(
            &mut scratch,
            &Request { operation, signalled: true, fenced: name == "read" },
        );
        if !inline.is_empty() {
            writer.inline(inline, &[]);
        }
        pointer.into_iter().for_each(|pointer| writer.pointer(pointer));
        match name {
            "change" => (0..3).for_each(|_| writer.pointer(DataSegment::new(0, 0, 0))),
            "behind" => writer.small_fence(),
            _ => {}
        }
        let (heading, blocks) = writer.finish(QPN, COUNTER);
        let blocks = &scratch.as_chunks::<BLOCK>().0[..blocks];
        show(name, &blocks.as_flattened()[..usize::from(heading.segments()) * SEGMENT]);
    }
}

fn completions() {
    let (header, payload) =
        (TagHeader::new(header_op::EAGER, KEY, TAG), Payload { len: LEN, immediate: Some(WORD) });
    let samples = [
        ("sent", Outcome::Sent { counter: COUNTER, opcode: work::RDMA_READ }),
        ("failed", Outcome::SendFailed { counter: COUNTER, syndrome: 0x85 }),
        ("unexpected", Outcome::Received { counter: COUNTER, payload, route: Route::Unexpected }),
        ("matched", Outcome::Matched { slot: SLOT, stage: Stage::Whole(header, payload) }),
        ("removed", Outcome::ListDone { op: tag_op::REMOVE, success: true, unexpected: COUNTER }),
    ];
    for (name, outcome) in samples {
        let mut raw = Cqe { qpn: QPN, outcome }.encode();
        raw.ownership.set_owner(true);
        raw.ownership.set_solicited(name == "unexpected");
        raw.user_index.set(QPN);
        raw.source_lid.set(SLOT);
        raw.source_qpn.set(QPN);
        show(name, raw.as_bytes());
    }
}

fn other_structures() {
    show("queue", QueueSegment { queue: QPN.into(), reserved: [0; 12] }.as_bytes());
    show("link", LinkSegment::to(SLOT).as_bytes());
    show(
        "rendezvous",
        RendezvousHeader { address: ADDRESS.into(), key: KEY.into(), len: LEN.into() }.as_bytes(),
    );
    println!("interface_state {}", INTERFACE_STATE.place(1));
    println!("timeouts {COMMAND_TIMEOUT} {QUEUE_TIMEOUT}");
    println!("attributes {} {} {}", mad::NODE_INFO, mad::PORT_INFO, mad::PKEY_TABLE);
    let fields = [
        mad::STATUS,
        mad::ATTRIBUTE,
        mad::MODIFIER,
        mad::PORT_GUID,
        mad::GID_PREFIX,
        mad::LID,
        mad::PORT_STATE,
        mad::NEIGHBOUR_MTU,
        mad::PKEYS,
    ];
    for field in fields {
        println!("mad {} {}", field.byte(), field.width.div_ceil(8));
    }
}
