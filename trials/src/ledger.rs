//! Every buffer that an operation was given, and what became of the operation.

#![allow(unsafe_code)]

use std::collections::HashSet;

use tagwire::{Buffer, Completion, Endpoint, Envelope, Error, Kind, Peer, Rejected};

const GUARD: usize = 32;
const GUARD_BYTE: u8 = 0xa5;
/// What a buffer is filled with once it has come back.
const SPENT: u8 = 0x5a;

/// Whether `bytes` hold any of a guard, or of a buffer that had come back.
pub(crate) fn has_leaked(bytes: &[u8]) -> bool {
    bytes.as_chunks::<8>().0.iter().any(|word| [[GUARD_BYTE; 8], [SPENT; 8]].contains(word))
}

/// How an operation ended.
#[derive(Debug)]
pub struct Record {
    /// The result in its completion.
    pub result: Result<Envelope, Error>,
    /// All that its buffer held then.
    pub bytes: Vec<u8>,
}

struct Entry {
    owner: usize,
    /// The memory of an unregistered buffer, between two guards. A registered one ends with a guard.
    backing: Vec<u8>,
    /// Kept, so that a late write would show.
    returned: Option<Buffer>,
    record: Option<Record>,
}

/// An operation's token is its number here. Drop the ledger after the endpoints.
#[derive(Default)]
pub(crate) struct Ledger {
    entries: Vec<Entry>,
    /// Tokens, in the order of their completions.
    pub(crate) history: Vec<u64>,
    /// Whose injects have failed, and why.
    pub(crate) failed_injects: Vec<(usize, Error)>,
    /// Who has heard of which peer's arrival, and not of its departure.
    present: HashSet<(usize, Peer)>,
}

impl Ledger {
    pub(crate) fn post<T>(
        &mut self,
        (owner, endpoint): (usize, &Endpoint),
        contents: &[u8],
        registered: bool,
        start: impl FnOnce(Buffer, u64) -> Result<T, Rejected>,
    ) -> Result<(u64, T), Error> {
        let (len, guard) = (contents.len(), [GUARD_BYTE; GUARD]);
        let mut backing = Vec::new();
        let buffer = if registered {
            let mut buffer = endpoint.allocate(len + GUARD)?;
            buffer[len..].copy_from_slice(&guard);
            buffer.resize(len);
            buffer.copy_from_slice(contents);
            buffer
        } else {
            backing = [&guard, contents, &guard].concat();
            // SAFETY: the ledger keeps the vector for longer than the endpoints,
            // and does not look at it until they have closed.
            unsafe { Buffer::from_raw_parts(backing.as_mut_ptr().add(GUARD), len) }
        };
        let token = self.entries.len() as u64;
        let started = start(buffer, token)?;
        self.entries.push(Entry { owner, backing, returned: None, record: None });
        Ok((token, started))
    }

    pub(crate) fn settle(&mut self, owner: usize, completion: Completion) {
        let Completion { kind, token, result, mut buffer, .. } = completion;
        match (kind, &result) {
            (Kind::Arrival, &Ok(Envelope { peer, .. })) => {
                return assert!(
                    self.present.insert((owner, peer)),
                    "{peer:?} came twice to {owner}"
                );
            }
            (Kind::Departure, &Err(Error::Peer { peer, .. })) => {
                return assert!(
                    self.present.remove(&(owner, peer)),
                    "{peer:?} left {owner} unseen"
                );
            }
            (Kind::Departure, _) => return,
            _ => {}
        }
        if token == Completion::INJECTED {
            let error = result.expect_err("an inject has a completion only if it fails");
            return self.failed_injects.push((owner, error));
        }
        let entry = self.entries.get_mut(token as usize).filter(|entry| entry.owner == owner);
        let entry =
            entry.unwrap_or_else(|| panic!("{owner} completed {token}, which is not its own"));
        let earlier = entry.record.replace(Record { result, bytes: buffer.to_vec() });
        assert!(earlier.is_none(), "operation {token} completed twice");
        buffer.fill(SPENT);
        entry.returned = Some(buffer);
        self.history.push(token);
    }

    pub(crate) fn record(&self, token: u64) -> Option<&Record> {
        self.entries[token as usize].record.as_ref()
    }

    pub(crate) fn unfinished(&self) -> usize {
        self.entries.len() - self.history.len()
    }

    /// Lets the buffers go, once the endpoints have closed. Gives the first operation
    /// whose buffer was overrun, or written after its completion.
    pub(crate) fn release(&mut self) -> Option<usize> {
        let damaged = |entry: &mut Entry| {
            let Some(mut buffer) = entry.returned.take() else { return false };
            let len = buffer.len();
            buffer.resize(buffer.capacity());
            let spent = buffer[..len].chunks(4096).all(|part| *part == [SPENT; 4096][..part.len()]);
            let guards = match entry.backing.split_at_checked(GUARD) {
                Some((before, rest)) => [before, &rest[len..]].concat(),
                None => buffer[len..].to_vec(),
            };
            !spent || guards.chunks(GUARD).any(|guard| guard != [GUARD_BYTE; GUARD])
        };
        let verdicts: Vec<_> = self.entries.iter_mut().map(damaged).collect();
        verdicts.iter().position(|&damaged| damaged)
    }
}
