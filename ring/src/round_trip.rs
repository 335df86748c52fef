//! The property that the fuzz target and the tests hold the parsers to.

use zerocopy::big_endian::U32;
use zerocopy::{FromBytes, IntoBytes};

use crate::command::{Entry, MailboxLink, Refusal};
use crate::cqe::{Cqe, Outcome, RawCqe};
use crate::eqe::Event;
use crate::tag_header::Headers;
use crate::wqe::{BLOCK, MAX_BYTES, Operation, Piece, Request, Service, ShortSend, Wqe, Writer};

/// Gives `bytes` to every parser, and says how many took them for a descriptor.
///
/// # Panics
/// If something that parsed changes on being encoded and parsed again.
pub fn check(bytes: &[u8]) -> usize {
    let parsed = [
        completion(bytes),
        event(bytes),
        work_request(bytes, Service::Connected),
        work_request(bytes, Service::Extended),
        work_request(bytes, Service::Datagram),
        work_request(bytes, Service::Keys),
        short_send(bytes),
        command_entry(bytes),
        mailbox(bytes),
        headers(bytes),
        Refusal::parse(bytes).ok().map(drop),
    ];
    parsed.iter().flatten().count()
}

fn completion(bytes: &[u8]) -> Option<()> {
    let (raw, _) = RawCqe::read_from_prefix(bytes).ok()?;
    let parsed = Cqe::parse(&raw).ok();
    let outcome = parsed.map(|cqe| cqe.outcome);
    assert_eq!(raw.as_sent().is_some(), matches!(outcome, Some(Outcome::Sent { .. })));
    assert_eq!(raw.as_received().is_some(), matches!(outcome, Some(Outcome::Received { .. })));
    let cqe = parsed?;
    assert_eq!(Cqe::parse(&cqe.encode()), Ok(cqe));
    Some(())
}

fn event(bytes: &[u8]) -> Option<()> {
    let event = Event::parse(bytes.first_chunk()?).ok()?;
    assert_eq!(Event::parse(&event.encode(true)), Ok(event));
    Some(())
}

fn work_request(bytes: &[u8], service: Service) -> Option<()> {
    let wqe = Wqe::parse(bytes, service).ok()?;
    let mut scratch = [0; MAX_BYTES];
    let mut writer = Writer::new(&mut scratch, &wqe.request);
    for piece in wqe.pieces {
        match piece {
            Piece::Inline(bytes) => writer.inline(bytes, &[]),
            Piece::Pointer(pointer) => writer.pointer(pointer),
        }
    }
    let (_, blocks) = writer.finish(wqe.heading.qpn(), wqe.heading.counter());
    let blocks = &scratch.as_chunks::<BLOCK>().0[..blocks];
    // Nothing here writes XRC requests, which are RC's with one more segment.
    let service = if service == Service::Extended { Service::Connected } else { service };
    let again = Wqe::parse(blocks.as_flattened(), service).expect("an encoded request parses");
    assert_eq!((again.request, again.len), (wqe.request, wqe.len));
    assert_eq!(again.heading.qpn(), wqe.heading.qpn());
    assert_eq!(again.heading.counter(), wqe.heading.counter());
    assert!(again.pieces.eq(wqe.pieces));
    Some(())
}

fn short_send(bytes: &[u8]) -> Option<()> {
    let most = (bytes.len() - bytes.len() % BLOCK).checked_sub(ShortSend::DATA)?;
    let (first, rest) = FromBytes::read_from_prefix(bytes).ok()?;
    let ShortSend { heading, signalled, immediate, len } =
        ShortSend::parse(first, U32::read_from_prefix(rest).ok()?.0.get(), most)?;
    let data = &bytes[ShortSend::DATA..][..len];
    let wqe = Wqe::parse(bytes, Service::Connected).expect("a short send is a work request");
    assert_eq!(
        (wqe.heading, wqe.request),
        (heading, Request { operation: Operation::Send(immediate), signalled, fenced: false })
    );
    assert!(wqe.pieces.eq([Piece::Inline(data)]));
    Some(())
}

fn command_entry(bytes: &[u8]) -> Option<()> {
    let entry = Entry::parse(bytes.first_chunk()?).ok()?;
    assert!(Entry::signature_is_acceptable(&entry.encode()));
    assert_eq!(Entry::parse(&entry.encode()), Ok(entry));
    Some(())
}

fn mailbox(bytes: &[u8]) -> Option<()> {
    let link = MailboxLink::parse(bytes.first_chunk()?);
    assert_eq!(MailboxLink::parse(&link.encode(&[])), link);
    Some(())
}

fn headers(bytes: &[u8]) -> Option<()> {
    match Headers::parse(bytes).ok()? {
        Headers::NoTag => {}
        Headers::Eager(header) | Headers::Fin(header) => {
            assert!(bytes.starts_with(header.as_bytes()));
        }
        Headers::Rendezvous(header, source) => {
            let rest = bytes.strip_prefix(header.as_bytes());
            assert!(rest.is_some_and(|rest| rest.starts_with(source.as_bytes())));
        }
    }
    Some(())
}
