//! Questions about a tag list that no public source answers, put to the NIC itself.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use tagwire_driver::{Data, Nic, RemoteKey, Rights};
use tagwire_hal::Device;
use tagwire_ring::codes::{header_op, port_state, syndrome};
use tagwire_ring::cqe::{Outcome, Stage};
use tagwire_ring::tag_header::{Headers, MAX_RENDEZVOUS_REQUEST, RendezvousHeader};
use tagwire_ring::wqe::{ListAction, Operation, RemoteSegment};
use zerocopy::IntoBytes;

use super::rig::{BUFFERS, Experiment, LEN, Rig, pattern};
use super::windows::{self, Trespass};
use super::{Check, LIMIT, Observation, Verdict, judged};

const TAG: u32 = 7;
/// No entry ever has this one.
const STRAY_TAG: u32 = 0xffff;
const RACES: u32 = 48;

/// Each experiment's name, and the entries that it needs in the list.
pub fn all<D: Device>() -> [(&'static str, u16, Experiment<D>); 14] {
    [
        ("write_and_read", 0, write_and_read),
        ("window_revoked", 0, |rig| windows::run(rig, Trespass::AfterRevocation)),
        ("window_reused", 0, |rig| windows::run(rig, Trespass::OldAddresses)),
        ("window_bounds", 0, |rig| windows::run(rig, Trespass::PastTheEnd)),
        ("window_read_only", 0, |rig| windows::run(rig, Trespass::Write)),
        ("rendezvous", 1, rendezvous),
        ("stale_append", 2, stale_append),
        ("remove_race", 1, |rig| remove_race(rig, false)),
        ("remove_race_parked", 1, |rig| remove_race(rig, true)),
        ("short_rendezvous", 1, |rig| short_rendezvous(rig, MAX_RENDEZVOUS_REQUEST)),
        ("tiny_rendezvous", 1, |rig| short_rendezvous(rig, 16)),
        ("short_eager", 1, short_eager),
        ("broken_read", 1, broken_read),
        ("few_buffers", 1, few_buffers),
    ]
}

/// Whether the command queue pair works while the port has no address.
pub fn list_before_active<D: Device>(nic: &Arc<Nic<D>>) -> Check {
    let (name, state) = ("list_before_active", nic.port().state);
    if state == port_state::ACTIVE {
        let skipped = (Verdict::Skipped, "the port was active at once".into());
        return Check::new(name, Ok(skipped), Vec::new());
    }
    let mut check = Rig::try_out(nic, name, 1, |rig| {
        rig.append(TAG, LEN, 0).map(|_| (Verdict::Noted, "an APPEND completed".into()))
    });
    if check.verdict != Verdict::Skipped {
        check.verdict = Verdict::Noted;
        check.observed = format!("port {}: {}", port_state::name(state), check.observed);
    }
    check
}

fn write_and_read(rig: &mut Rig<impl Device>) -> Result<Observation> {
    let half = LEN / 2;
    let (source, target) = (rig.source.iova(), rig.target.iova());
    let writable = RemoteKey::new(&rig.nic, target, half, Rights::ReadWrite)?;
    let readable = RemoteKey::new(&rig.nic, source, LEN, Rights::Read)?;
    let write = Operation::Write(RemoteSegment::new(target, writable.value()));
    let read = Operation::Read(RemoteSegment::new(source + half as u64, readable.value()));
    rig.start(write, Data::at(rig.nic.segment(source, half)))?;
    rig.start(read, Data::at(rig.nic.segment(target + half as u64, half)))?;
    rig.expect("a WRITE or a READ", Rig::is_idle)?;
    let intact = rig.target_bytes() == pattern();
    judged(intact, format!("{half} bytes each way, {}", if intact { "intact" } else { "wrong" }))
}

/// Lists `room` bytes, and offers the whole source to them under `key`.
fn offer(rig: &mut Rig<impl Device>, room: usize, key: u32) -> Result<()> {
    rig.append(TAG, room, 0)?;
    let (address, len) = (rig.source.iova().into(), (LEN as u32).into());
    let source = RendezvousHeader { address, key: key.into(), len };
    rig.send(header_op::RNDV, TAG, source.as_bytes())
}

/// Whether the NIC reads the payload, and how long its FIN is.
fn rendezvous<D: Device>(rig: &mut Rig<D>) -> Result<Observation> {
    let key = RemoteKey::new(&rig.nic, rig.source.iova(), LEN, Rights::Read)?;
    let fin = |rig: &Rig<D>| {
        rig.at_sender().find_map(|outcome| match outcome {
            Outcome::Received { counter, payload, .. } => Some((counter, payload.len)),
            _ => None,
        })
    };
    offer(rig, LEN, key.value())?;
    rig.expect("the rendezvous", |rig| rig.fate(0).is_some() && fin(rig).is_some())?;
    rig.linger()?;
    ensure!(rig.target_bytes() == pattern(), "the payload is wrong");
    let (buffer, len) = fin(rig).unwrap_or_default();
    rig.replies.check(buffer, len)?;
    let mut bytes = vec![0; len as usize];
    rig.replies.buffer(buffer).read(0, &mut bytes);
    let is_fin = matches!(Headers::parse(&bytes), Ok(Headers::Fin(fin)) if fin.context == TAG);
    let kind = if is_fin { "FIN".into() } else { format!("reply, {},", hex::encode(bytes)) };
    judged(is_fin, format!("the NIC read the payload, and its {kind} has {len} bytes"))
}

/// What an entry does that was appended while the host was behind, and what older ones do.
fn stale_append(rig: &mut Rig<impl Device>) -> Result<Observation> {
    let (older, stale) = (TAG, TAG + 1);
    rig.append(older, LEN, 0)?;
    ensure!(!rig.matches(STRAY_TAG)?, "a message matched an entry with another tag");
    rig.append(stale, LEN, 0)?;
    let (success, count) = rig.last_answer().unwrap_or_default();
    if rig.matches(stale)? {
        return judged(false, "the entry matched although the host was behind".into());
    }
    let older_ones = if rig.matches(older)? { "went on matching" } else { "waited too" };
    rig.start_edit(ListAction::Sync, rig.unexpected, None)?;
    rig.expect("a NOP", Rig::is_idle)?;
    let revived = rig.matches(stale)?;
    let observed = format!(
        "the entry waited, and {} live after a NOP; older ones {older_ones}; its APPEND gave \
         success {}, count {count}",
        if revived { "went" } else { "did not go" },
        u8::from(success),
    );
    judged(revived, observed)
}

/// Whether a removal and a message can both win, or both lose, and in which order they report.
fn remove_race(rig: &mut Rig<impl Device>, parked: bool) -> Result<Observation> {
    if parked {
        rig.matches(STRAY_TAG)?;
    }
    let mut orders = BTreeMap::new();
    for round in 0..RACES {
        rig.seen.clear();
        let handled = if parked { 0 } else { rig.unexpected };
        let slot = rig.append(round, LEN, handled)?;
        let from = rig.seen.len();
        for removing in [round % 2 == 0, round % 2 != 0] {
            match removing {
                true => rig.start_edit(ListAction::Remove(slot), handled, None)?,
                false => rig.send(header_op::EAGER, round, &[1; 8])?,
            }
            head_start(&**rig.nic.device(), round / 2);
        }
        rig.expect("a race", |rig| rig.is_idle() && rig.fate(from).is_some())?;
        let (removed, matched) =
            (rig.last_answer().is_some_and(|answer| answer.0), rig.fate(from) == Some(true));
        ensure!(!(removed && matched), "an entry was both removed and matched");
        ensure!(removed || matched, "an entry was neither removed nor matched");
        ensure!(!(parked && matched), "an entry matched although the host was behind");
        let message = if matched { "matched" } else { "unexpected" };
        let removal = if removed { "removed" } else { "not removed" };
        let order = match rig.at_list().next_back() {
            Some((_, Outcome::ListDone { .. })) => format!("{message} then {removal}"),
            _ => format!("{removal} then {message}"),
        };
        *orders.entry(order).or_insert(0) += 1;
    }
    rig.seen.clear();
    let orders: Vec<_> = orders.iter().map(|(order, count)| format!("{order}: {count}")).collect();
    judged(true, orders.join("; "))
}

/// A sleep would be far longer than the window in which two requests can cross.
fn head_start(device: &impl Device, steps: u32) {
    for _ in 0..steps {
        let began = Instant::now();
        device.idle();
        while began.elapsed() < Duration::from_nanos(200) {}
    }
}

/// Whether the list has said its last about a match.
fn has_ended(rig: &Rig<impl Device>) -> bool {
    rig.at_list().any(|(_, outcome)| match outcome {
        Outcome::Matched { stage, .. } => {
            !matches!(stage, Stage::Consumed(_) | Stage::LeftToHost { last: false, .. })
        }
        Outcome::ListDone { .. } => false,
        _ => true,
    })
}

/// Waits for a message that does not fit `room`, and says what became of the connection.
fn overflow(rig: &mut Rig<impl Device>, room: usize) -> Result<String> {
    rig.watch(LIMIT, |rig| rig.is_idle() && has_ended(rig))?;
    rig.linger()?;
    let spilt = rig.target_bytes()[room..].iter().filter(|&&byte| byte != 0).count();
    ensure!(spilt == 0, "the NIC wrote {spilt} bytes past a buffer of {room}");
    Ok(match rig.at_sender().next() {
        Some(Outcome::SendFailed { syndrome, .. }) => {
            format!("the send failed with {}", syndrome::name(syndrome))
        }
        Some(_) => "the send succeeded".into(),
        None => "the send never completed".into(),
    })
}

/// What a rendezvous does to a buffer of `room` bytes.
fn short_rendezvous(rig: &mut Rig<impl Device>, room: usize) -> Result<Observation> {
    let key = RemoteKey::new(&rig.nic, rig.source.iova(), LEN, Rights::Read)?;
    offer(rig, room, key.value())?;
    let send = overflow(rig, room)?;
    let left = rig.at_list().any(|(_, outcome)| {
        matches!(outcome, Outcome::Matched { stage: Stage::LeftToHost { .. }, .. })
    });
    let holds_headers =
        matches!(Headers::parse(&rig.target_bytes()[..room]), Ok(Headers::Rendezvous(..)));
    let observed = format!(
        "{LEN} bytes into {room}: {} to the host, {} its headers in the buffer; {send}",
        if left { "left" } else { "not left" },
        if holds_headers { "with" } else { "without" },
    );
    // The library never lists a buffer that could not hold the request.
    if room < MAX_RENDEZVOUS_REQUEST {
        return Ok((Verdict::Noted, observed));
    }
    judged(left && has_ended(rig), observed)
}

/// What an eager message does to a short buffer, which the library never lists.
fn short_eager(rig: &mut Rig<impl Device>) -> Result<Observation> {
    rig.append(TAG, 16, 0)?;
    rig.send(header_op::EAGER, TAG, &[1; 200])?;
    Ok((Verdict::Noted, format!("200 bytes into 16: {}", overflow(rig, 16)?)))
}

/// How a slot ends whose READ breaks the connection. A dead key breaks it at a known moment.
fn broken_read(rig: &mut Rig<impl Device>) -> Result<Observation> {
    let dead_key = RemoteKey::new(&rig.nic, rig.source.iova(), LEN, Rights::Read)?.value();
    offer(rig, LEN, dead_key)?;
    rig.watch(LIMIT, has_ended)?;
    rig.linger()?;
    ensure!(rig.fate(0) != Some(true), "a READ with a dead key was reported as done");
    let abandoned = rig
        .at_list()
        .any(|(_, outcome)| matches!(outcome, Outcome::Matched { stage: Stage::Abandoned, .. }));
    let end = if abandoned { "reported the match as given up" } else { "never ended the match" };
    Ok((Verdict::Noted, format!("the NIC {end}")))
}

/// How far the untagged buffers may run down. Others keep 33 posted, and do not say why.
fn few_buffers(rig: &mut Rig<impl Device>) -> Result<Observation> {
    rig.refills = false;
    for left in (0..BUFFERS).rev() {
        rig.seen.clear();
        let stalled = |what| Ok((Verdict::Noted, format!("{what} stalled with {left} posted")));
        rig.append(TAG, LEN, rig.unexpected)?;
        if !rig.matches(TAG).is_ok_and(|matched| matched) {
            return stalled("a message for a listed tag");
        }
        if left > 0 && rig.matches(STRAY_TAG).is_err() {
            return stalled("an unexpected message");
        }
    }
    rig.seen.clear();
    Ok((Verdict::Noted, "every buffer was used, and a tag matched with none posted".into()))
}
