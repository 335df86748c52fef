//! What traffic must have come to, whatever went wrong.

use std::collections::HashMap;

use tagwire::{Envelope, Error, PeerFailure};

use super::{CLASS_BITS, Flush, Message, Receive, SLOT, Traffic, Transfer};
use crate::World;

/// Whether something has happened to an endpoint that its users may notice.
pub(crate) type Harm<'a> = &'a dyn Fn(&World, usize) -> bool;

fn envelope(result: &Result<Envelope, Error>) -> Option<Envelope> {
    match *result {
        Ok(message) | Err(Error::Truncated { message, .. }) => Some(message),
        Err(_) => None,
    }
}

/// The receive that each message has completed, by its number.
fn deliveries<'a>(receives: &'a [Receive], world: &World) -> HashMap<usize, &'a Receive> {
    let mut found = HashMap::new();
    for receive in receives {
        let record = world.record(receive.token);
        if let Some(message) = record.and_then(|record| envelope(&record.result)) {
            let id = (message.tag >> CLASS_BITS) as usize;
            assert!(found.insert(id, receive).is_none(), "message {id} arrived twice");
        }
    }
    found
}

/// A message that has to arrive, and has not: its receiver is unharmed, and either nothing has
/// happened to its sender or between the two, or the sender was told that the message had gone.
fn missing(
    (messages, receives): (&[Message], &[Receive]),
    world: &World,
    (harmed, is_cut): (Harm<'_>, &[bool]),
) -> Option<usize> {
    let delivered = deliveries(receives, world);
    messages.iter().enumerate().position(|(id, message)| {
        let token = message.token.filter(|_| message.is_acknowledged);
        let record = token.and_then(|token| world.record(token));
        let succeeded = record.is_some_and(|record| record.result.is_ok());
        !delivered.contains_key(&id)
            && !harmed(world, message.to)
            && (succeeded || !(harmed(world, message.from) || is_cut[id]))
    })
}

/// Lets the traffic end, closes the endpoints, and checks every promise. `dead` says whose NICs have failed.
pub(crate) fn conclude(traffic: &mut Traffic, harmed: Harm<'_>, dead: Harm<'_>) {
    traffic.take_the_rest();
    assert!(traffic.finish_sending(), "a send or a transfer hangs: {:#?}", unfinished(traffic));
    let is_cut = Vec::from_iter(traffic.messages.iter().map(|it| traffic.is_cut(it.from, it.to)));
    let missing =
        |world: &World| missing((&traffic.messages, &traffic.receives), world, (harmed, &is_cut));
    traffic.world.run_until(|world| missing(world).is_none());
    assert_eq!(missing(&traffic.world), None, "this message is stranded");
    let none_waits_for_the_dead = |world: &World| {
        let mut waiting = traffic.receives.iter().filter(|it| world.record(it.token).is_none());
        waiting.all(|it| !it.wish.source.into_iter().chain([it.owner]).any(|who| dead(world, who)))
    };
    assert!(traffic.world.run_until(none_waits_for_the_dead), "a receive waits for a dead NIC");

    for receive in &mut traffic.receives {
        receive.request.inspect(|&request| traffic.world.endpoints[receive.owner].cancel(request));
        receive.cancelled |= traffic.world.record(receive.token).is_none();
    }
    assert!(traffic.world.run_until(|world| world.ledger.unfinished() == 0), "a receive hangs");

    for (addition, error) in traffic.counters.check(&traffic.world) {
        check_excuse(traffic, addition.owner, Some(addition.target), error, harmed);
    }
    traffic.flushes.iter().for_each(|flush| check_flush(traffic, flush, harmed));
    let regions = traffic.revoke_regions();
    check_messages(traffic, harmed);
    traffic.transfers.iter().for_each(|it| check_transfer(traffic, it, &regions, harmed));
    for (who, other, error) in &traffic.refusals {
        check_excuse(traffic, *who, *other, error, harmed);
    }
    check_failed_injects(traffic, harmed);
    check_for_gaps(traffic, harmed);
    let (count, results) = (traffic.world.endpoints.len(), traffic.world.close());
    let any_harm =
        !traffic.disconnected.is_empty() || (0..count).any(|who| harmed(&traffic.world, who));
    assert!(any_harm || results.iter().all(Result::is_ok), "closing gave {results:?}");
}

fn unfinished(traffic: &Traffic) -> Vec<String> {
    let is_open = |token| traffic.world.record(token).is_none();
    let messages = traffic.messages.iter().filter(|it| it.token.is_some_and(is_open));
    let transfers = traffic.transfers.iter().filter(|it| is_open(it.token));
    let flushes = traffic.flushes.iter().filter(|it| is_open(it.token));
    let counts = traffic.world.endpoints.iter().map(|it| it.stats().unfinished_sends);
    (messages.map(|it| format!("{} bytes from {} to {}", it.len, it.from, it.to)))
        .chain(transfers.map(|it| format!("a transfer of {} to {}", it.owner, it.target)))
        .chain(flushes.map(|it| format!("a flush of {} to {}", it.owner, it.target)))
        .chain([format!("unfinished, by endpoint: {:?}", Vec::from_iter(counts))])
        .collect()
}

/// An error needs harm to the endpoint itself or to the one peer that it concerns, or a call
/// that has parted the two.
fn check_excuse(
    traffic: &Traffic,
    who: usize,
    other: Option<usize>,
    error: &Error,
    harmed: Harm<'_>,
) {
    let excused = match *error {
        Error::Peer { peer, cause, .. } => {
            let named = traffic.world.who_is(who, peer);
            let is_harm = harmed(&traffic.world, who) || harmed(&traffic.world, named);
            other.is_none_or(|other| other == named)
                && match cause {
                    PeerFailure::Removed => traffic.removed.contains(&(who, named)),
                    _ => is_harm || traffic.is_cut(who, named),
                }
        }
        Error::InDoubt(peer) => {
            let named = traffic.world.who_is(who, peer);
            let is_refused =
                |it: &Transfer| (it.owner, it.target, it.allowed) == (who, named, false);
            other == Some(named)
                && (harmed(&traffic.world, who)
                    || harmed(&traffic.world, named)
                    || traffic.is_cut(who, named)
                    || traffic.removed.contains(&(who, named))
                    || traffic.transfers.iter().any(is_refused))
        }
        Error::Device(_) | Error::Closed => harmed(&traffic.world, who),
        _ => false,
    };
    assert!(excused, "nothing excuses this error of {who}, about {other:?}: {error}");
}

fn check_failed_injects(traffic: &Traffic, harmed: Harm<'_>) {
    let failures = &traffic.world.ledger.failed_injects;
    for (who, error) in failures {
        check_excuse(traffic, *who, None, error, harmed);
        let injects = traffic.messages.iter().filter(|it| it.from == *who && !it.is_acknowledged);
        let failed = failures.iter().filter(|other| other.0 == *who);
        assert!(failed.count() <= injects.count(), "an inject of {who} failed twice");
    }
}

fn check_messages(traffic: &Traffic, harmed: Harm<'_>) {
    let (world, delivered) = (&traffic.world, deliveries(&traffic.receives, &traffic.world));
    for receive in &traffic.receives {
        let record = world.record(receive.token).expect("all have completed");
        match (envelope(&record.result), &record.result) {
            (None, Err(Error::Cancelled)) if receive.cancelled => {}
            (None, Err(error)) => {
                check_excuse(traffic, receive.owner, receive.wish.source, error, harmed)
            }
            _ => {}
        }
    }
    for (id, message) in traffic.messages.iter().enumerate() {
        let sent = message.token.and_then(|token| world.record(token));
        if let Some(Err(error)) = sent.map(|record| &record.result) {
            check_excuse(traffic, message.from, Some(message.to), error, harmed);
        }
        let Some(receive) = delivered.get(&id) else { continue };
        let record = world.record(receive.token).expect("it was delivered");
        let (got, len) = (envelope(&record.result), message.len.min(record.bytes.len()));
        let wanted = (message.from, message.tag, message.len, message.data);
        let intact = got
            .map(|got| (world.who_is(message.to, got.peer), got.tag, got.len, got.wide_data()))
            == Some(wanted)
            && record.result.is_ok() == (len == message.len)
            && record.bytes[..len] == *World::contents(id as u64, len);
        assert!(intact, "message {id} is damaged: {got:?}");
        assert!(receive.owner == message.to && receive.wish.fits(message), "{id} went astray");
        for (earlier, other) in traffic.messages[..id].iter().enumerate() {
            let rival =
                (other.from, other.to) == (message.from, message.to) && receive.wish.fits(other);
            let overtaken = delivered.get(&earlier).is_some_and(|its| its.token > receive.token);
            assert!(!(rival && overtaken), "message {id} overtook message {earlier}");
        }
    }
}

/// Nothing is delivered behind a lost message, unless its sender has asked in between. An offer
/// that is lost stays as a failed receive, so this is for messages that surely were none.
fn check_for_gaps(traffic: &Traffic, harmed: Harm<'_>) {
    let delivered = deliveries(&traffic.receives, &traffic.world);
    let mut lost = HashMap::new();
    for (id, message) in traffic.messages.iter().enumerate() {
        let (stream, sender) =
            ((message.from, message.to, message.era), &traffic.world.endpoints[message.from]);
        // Only the largest of the budgets can hold this much, and denies nobody below half.
        let held = traffic.world.endpoints[message.to].stats().held_bytes_peak;
        let had_credit = || sender.stats().sent_announced == 0 || (60_001..500_000).contains(&held);
        if delivered.contains_key(&id) {
            assert_eq!(lost.get(&stream), None, "message {id} came behind a lost one");
        } else if message.is_short && !harmed(&traffic.world, message.to) && had_credit() {
            lost.insert(stream, id);
        }
    }
}

fn check_flush(
    traffic: &Traffic,
    Flush { owner, target, token, earlier }: &Flush,
    harmed: Harm<'_>,
) {
    let history = &traffic.world.ledger.history;
    let later = &history[history.iter().position(|it| it == token).expect("it has completed")..];
    match &traffic.world.record(*token).expect("it has completed").result {
        Ok(_) => {
            assert!(!later.iter().any(|it| earlier.contains(it)), "flush {token} was early")
        }
        Err(error) => check_excuse(traffic, *owner, Some(*target), error, harmed),
    }
}

fn check_transfer(
    traffic: &Traffic,
    transfer: &Transfer,
    regions: &[Option<Vec<u8>>],
    harmed: Harm<'_>,
) {
    let Transfer { owner, target, token, slot, len, allowed } = *transfer;
    let record = traffic.world.record(token).expect("all have completed");
    let there = &regions[target].as_ref().expect("it was exposed")[slot * SLOT..][..SLOT];
    let before = &World::contents(target as u64, (slot + 1) * SLOT)[slot * SLOT..];
    let changed = if allowed && slot > 0 { len } else { 0 };
    assert!(there[changed..] == before[changed..], "transfer {token} wrote where it may not");
    match &record.result {
        Ok(_) => {
            assert!(allowed && record.bytes == there[..len], "transfer {token} is damaged")
        }
        Err(Error::AccessDenied(_)) if !allowed => {}
        Err(error) => check_excuse(traffic, owner, Some(target), error, harmed),
    }
}
