//! The property that the fuzz target and the tests hold the parsers to.

use zerocopy::{FromBytes, IntoBytes};

use crate::command::{Entry, MailboxLink, Refusal};
use crate::cqe::{Cqe, Outcome, RawCqe};
use crate::eqe::Event;
use crate::tag_header::Headers;
use crate::wqe::{BLOCK, DataSegment, MAX_BYTES, Piece, PieceList, Service, Wqe, Writer};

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
    let (mut list, mut other_list) = (PieceList::default(), PieceList::default());
    let wqe = Wqe::from_bytes(bytes, service, &mut list).ok()?;
    let mut scratch = [0; MAX_BYTES];
    let mut writer = Writer::new(&mut scratch, &wqe.request);
    for piece in wqe.pieces {
        match data(piece, bytes) {
            Err(inline) => writer.inline(inline, &[]),
            Ok(pointer) => writer.pointer(pointer),
        }
    }
    let (_, blocks) = writer.finish(wqe.heading.qpn(), wqe.heading.counter());
    let blocks = &scratch.as_chunks::<BLOCK>().0[..blocks];
    // Nothing here writes XRC requests, which are RC's with one more segment.
    let service = if service == Service::Extended { Service::Connected } else { service };
    let encoded = blocks.as_flattened();
    let again =
        Wqe::from_bytes(encoded, service, &mut other_list).expect("an encoded request parses");
    assert_eq!((again.request, again.len), (wqe.request, wqe.len));
    assert_eq!(again.heading.qpn(), wqe.heading.qpn());
    assert_eq!(again.heading.counter(), wqe.heading.counter());
    let pieces = again.pieces.iter().map(|piece| data(piece, encoded));
    assert!(pieces.eq(wqe.pieces.iter().map(|piece| data(piece, bytes))));
    Some(())
}

/// A piece as a pointer, or as its inline bytes.
fn data<'a>(piece: &Piece, request: &'a [u8]) -> Result<DataSegment, &'a [u8]> {
    match *piece {
        Piece::Pointer(pointer) => Ok(pointer),
        Piece::Inline { offset, len } => Err(&request[offset as usize..][..len as usize]),
    }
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
