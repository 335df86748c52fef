//! The driver on vfio-pci against a program on stock verbs, for the guest's `interop` suite.
//!
//! Usage: `interop PCI_ADDRESS PROGRAM [ARGUMENT...]`. Each end takes the same
//! orders, so one script serves both directions.

mod ours;
mod stock;

use anyhow::{Context, Result};
use tagwire_hal::PciAddress;

use self::Order::*;

/// The bytes of the one region that each end sends from and receives into.
const REGION: usize = 1 << 18;
/// The most that a SEND may carry, headers included.
const BUFFER: usize = 1 << 14;
/// The first sequence numbers, ours and theirs. Both soon wrap.
const PSNS: [u32; 2] = [0xff_fffe, 0xff_fff0];

/// What an end is told to do. Each waits for its completion, and checks it.
#[derive(Clone, Copy, Debug)]
enum Order {
    /// Begins the region with a message's bytes, and zeroes the rest.
    Fill,
    /// Checks that the whole region is as `Fill` would leave it.
    Check,
    /// A SEND between ordinary queue pairs, with an immediate if the length is odd.
    Send,
    Receive,
    Write,
    Read,
    /// Lists the region for the tag, whose low byte may differ.
    List,
    Eager,
    Rendezvous,
    /// Takes a message that the NIC matched.
    Matched,
    /// Takes one that it did not. For a rendezvous, that means a READ and a FIN.
    Unexpected,
    /// Takes the FIN of a rendezvous.
    Fin,
}

#[derive(Clone, Copy, Debug)]
struct Message {
    /// Its low half is also the immediate and the header's context, and its low byte seeds the bytes.
    tag: u64,
    len: usize,
}

trait End {
    fn obey(&mut self, order: Order, message: Message) -> Result<()>;
}

/// What one end must know of the other.
#[derive(Clone, Copy)]
struct Card {
    lid: u16,
    /// Connected to the other end's `plain`.
    plain: u32,
    /// Connected to the other end's `receiver`, which has the tag list.
    sender: u32,
    receiver: u32,
    region: u64,
    key: u32,
}

/// Where the bytes come from, and where they go.
#[derive(Clone, Copy)]
enum Side {
    Source,
    Sink,
}
use Side::{Sink, Source};

/// Empty, inline or not, and around one packet with and without a tag header.
const SHORT: &[usize] = &[0, 1, 32, 33, 200, 4080, 4081, 4096, 4097, BUFFER - 16];
const LONG: &[usize] = &[1, 64, 4096, 4097, 65_537, REGION];

type Script = &'static [(Side, Order)];

const CASES: [(&str, &[usize], Script); 7] = [
    ("SEND", SHORT, &[(Source, Send), (Sink, Receive)]),
    ("WRITE", LONG, &[(Source, Write)]),
    ("READ", LONG, &[(Sink, Read)]),
    ("unexpected eager", SHORT, &[(Source, Eager), (Sink, Unexpected)]),
    ("matched eager", SHORT, &[(Sink, List), (Source, Eager), (Sink, Matched)]),
    ("unexpected rendezvous", LONG, &[(Source, Rendezvous), (Sink, Unexpected), (Source, Fin)]),
    (
        "matched rendezvous",
        LONG,
        &[(Sink, List), (Source, Rendezvous), (Sink, Matched), (Source, Fin)],
    ),
];

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [address, program, arguments @ ..] = &arguments[..] else {
        anyhow::bail!("usage: interop PCI_ADDRESS PROGRAM [ARGUMENT...]");
    };
    let address = PciAddress::parse(address).context("the first argument is no PCI address")?;
    let (mut stock, card) = stock::Stock::start(program, arguments)?;
    let mut ours = ours::Ours::connect(address, card)?;
    stock.connect(ours.card())?;

    // No two of its bytes are alike, so that a wrong byte order cannot match.
    let mut tag = 0xfedc_ba98_7654_3200;
    for (name, lengths, script) in CASES {
        let mut ends: [&mut dyn End; 2] = [&mut ours, &mut stock];
        for direction in ["tagwire to verbs", "verbs to tagwire"] {
            for &len in lengths {
                tag += 1;
                let message = Message { tag, len };
                ends[Sink as usize].obey(Fill, Message { tag, len: 0 })?;
                for &(side, order) in [&[(Source, Fill)], script, &[(Sink, Check)]].concat().iter()
                {
                    let context = || format!("{name}, {direction}, {len} bytes: {order:?}");
                    ends[side as usize].obey(order, message).with_context(context)?;
                }
            }
            println!("{name}, {direction}: {} messages intact", lengths.len());
            ends.reverse();
        }
    }
    stock.finish()
}
