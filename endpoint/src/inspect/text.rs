//! Snapshots and reports, as people read them.

use std::collections::HashMap;
use std::fmt::{self, Write};
use std::hash::Hash;

use super::{
    Outgoing, OutgoingKind, Party, PendingLookup, PostedReceive, Process, ProcessState,
    ReceiveKind, Report, Sample, Session, Snapshot, Wait, WaitingMessage,
};
use crate::MAX_TAG;

/// A list shows so many lines. A longer one is grouped, and shows so many groups.
const LINES: usize = 8;
/// A process shows so many of its endpoints.
const ENDPOINTS: usize = 16;

/// What endpoints are called, by their addresses.
#[derive(Default)]
pub(super) struct Names<'a>(HashMap<&'a str, String>);

impl<'a> Names<'a> {
    pub(super) fn of(processes: &'a [Process]) -> Self {
        let mut names = HashMap::new();
        for process in processes {
            for (number, endpoint) in process.endpoints.iter().enumerate() {
                let name = match (endpoint.rank, process.pid) {
                    (Some(rank), Some(pid)) => format!("rank {rank} (pid {pid})"),
                    _ if process.endpoints.len() == 1 => title(process),
                    _ => format!("endpoint {number} of {}", title(process)),
                };
                names.insert(endpoint.address.as_str(), name);
            }
        }
        Self(names)
    }

    pub(super) fn own(&self, snapshot: &Snapshot) -> String {
        self.0.get(snapshot.address.as_str()).cloned().unwrap_or_else(|| "this endpoint".into())
    }

    pub(super) fn peer(&self, peer: &Party) -> String {
        let at = peer.location.as_ref().map_or(String::new(), |it| format!(" at {it}"));
        let name = match (self.0.get(peer.address.as_str()), peer.rank) {
            (Some(name), _) => name.clone(),
            (None, Some(rank)) => format!("rank {rank}{at}"),
            (None, None) => format!("peer {}{at}", peer.index),
        };
        if peer.context == 0 { name } else { format!("context {} of {name}", peer.context) }
    }

    pub(super) fn source(&self, receive: &PostedReceive) -> String {
        receive.peer.as_ref().map_or("anyone".into(), |peer| self.peer(peer))
    }
}

pub(super) fn title(process: &Process) -> String {
    let rank = process.endpoints.iter().find_map(|endpoint| endpoint.rank);
    match (process.pid, rank) {
        (Some(pid), Some(rank)) => format!("rank {rank} (pid {pid})"),
        (Some(pid), None) => format!("pid {pid}"),
        (None, _) => process.name.clone(),
    }
}

/// A tag of this endpoint's, whose `ignored` bits may be anything.
pub(super) fn tag(snapshot: &Snapshot, tag: Option<u64>, ignored: u64) -> String {
    let Some(tag) = tag else { return "untagged".into() };
    if !snapshot.tag_fields.is_empty() {
        let fields = snapshot.tag_fields.iter().filter_map(|field| field.show(tag, ignored));
        return Vec::from_iter(fields).join(", ");
    }
    match tag {
        _ if ignored & MAX_TAG == MAX_TAG => "any tag".into(),
        _ if ignored != 0 => format!("tag {tag:#x} ignoring {ignored:#x}"),
        ..0x10_0000 => format!("tag {tag}"),
        _ => format!("tag {tag:#x}"),
    }
}

pub(super) fn wait(wait: Wait) -> &'static str {
    match wait {
        Wait::Connection => "a connection",
        Wait::Credit => "credit",
        Wait::SendQueue => "room in the send queue",
        Wait::Fence => "what came before a fence",
        Wait::Receive => "a receive that fits",
        Wait::Acknowledgement => "the peer's NIC",
        Wait::Confirmation => "the peer's confirmation",
        Wait::Notices => "the peer to read its notices",
        Wait::Revocation => "the revocation of its key",
    }
}

pub(super) fn operation(snapshot: &Snapshot, names: &Names<'_>, it: &Outgoing) -> String {
    let peer = names.peer(&it.peer);
    match it.kind {
        OutgoingKind::Send => format!("send to {peer}, {}", tag(snapshot, it.tag, 0)),
        OutgoingKind::Read => format!("read from {peer}"),
        OutgoingKind::Write => format!("write to {peer}"),
        OutgoingKind::Atomic => format!("atomic operation on {peer}"),
        OutgoingKind::Fence => format!("fence to {peer}"),
    }
}

/// Writes a list. In a long one, the first of each `group` stands for the others.
fn list<T, G: Eq + Hash>(
    out: &mut impl Write,
    (heading, sample): (&str, &Sample<T>),
    group: impl Fn(&T) -> G,
    line: impl Fn(&T) -> String,
) -> fmt::Result {
    let Sample { total, items } = sample;
    if *total == 0 {
        return Ok(());
    }
    writeln!(out, "  {heading}: {total}")?;
    let (mut places, mut groups) = (HashMap::new(), Vec::<Vec<&T>>::new());
    for item in items {
        let new = groups.len();
        let place = if *total <= LINES { new } else { *places.entry(group(item)).or_insert(new) };
        groups.resize(new.max(place + 1), Vec::new());
        groups[place].push(item);
    }
    groups.truncate(LINES);
    for members in &groups {
        writeln!(out, "    {}", line(members[0]))?;
        match members[..] {
            [_, last] => writeln!(out, "    {}", line(last))?,
            [_, .., last] => writeln!(
                out,
                "      ... {} more like it, up to:\n    {}",
                members.len() - 2,
                line(last)
            )?,
            _ => {}
        }
    }
    match total.saturating_sub(groups.iter().map(Vec::len).sum()) {
        0 => Ok(()),
        more => writeln!(out, "    ... and {more} more"),
    }
}

fn context(number: usize) -> String {
    if number == 0 { String::new() } else { format!(", on context {number}") }
}

fn write_snapshot(out: &mut impl Write, it: &Snapshot, names: &Names<'_>) -> fmt::Result {
    let Snapshot { address, device, quiet_seconds, budget_bytes, counters, .. } = it;
    writeln!(out, "endpoint {address} on {device}, quiet for {quiet_seconds:.1} s")?;
    it.refusal.iter().try_for_each(|why| writeln!(out, "  accepts nothing: {why}"))?;

    let receive = |receive @ PostedReceive { len, age_seconds, .. }: &PostedReceive| {
        let (source, tag) = (names.source(receive), tag(it, receive.tag, receive.ignore));
        let what = match receive.kind {
            ReceiveKind::Posted => {
                len.map_or("any length".into(), |len| format!("room for {len} bytes"))
            }
            ReceiveKind::Probe => "a probe".into(),
            ReceiveKind::Matched => "matched, and waits for the bytes".into(),
        };
        format!("from {source}, {tag}{}: {what}, {age_seconds:.1} s old", context(receive.context))
    };
    list(out, ("posted receives", &it.receives), |it| (it.peer.clone(), it.kind), receive)?;

    let message = |message @ WaitingMessage { peer, len, age_seconds, .. }: &WaitingMessage| {
        let (peer, tag, context) =
            (names.peer(peer), tag(it, message.tag, 0), context(message.context));
        let place = if message.is_at_sender { " still at the sender" } else { "" };
        format!("from {peer}, {tag}{context}: {len} bytes{place}, {age_seconds:.1} s old")
    };
    list(out, ("unexpected messages", &it.messages), |it| it.peer.clone(), message)?;

    let send = |send @ Outgoing { len, age_seconds, waits_for, .. }: &Outgoing| {
        let (what, wait) = (operation(it, names, send), wait(*waits_for));
        format!("{what}: {len} bytes, {age_seconds:.1} s old, waits for {wait}")
    };
    list(out, ("sends in flight", &it.sends), |it| (it.peer.clone(), it.waits_for), send)?;

    let session = |session @ Session { peer, state, send_credit, granted_credit, .. }: &Session| {
        let mut parts =
            vec![format!("{}: {}", names.peer(peer), format!("{state:?}").to_lowercase())];
        parts.push(format!("credit {send_credit} bytes out and {granted_credit} in"));
        parts.extend(session.silent_seconds.map(|time| format!("no answer for {time:.1} s")));
        parts.extend(session.is_probed.then(|| "probed in vain".into()));
        parts.extend(session.is_denied_credit.then(|| "its budget is full".into()));
        parts.extend(session.denies_credit.then(|| "was refused credit".into()));
        parts.join(", ")
    };
    list(out, ("sessions", &it.sessions), |it| (it.state, it.awaited_by > 0), session)?;

    for gone in it.departures.iter().take(LINES) {
        writeln!(
            out,
            "  {:.1} s ago: {} {}",
            gone.age_seconds,
            names.peer(&gone.peer),
            gone.cause
        )?;
    }
    writeln!(out, "  budget: {} of {budget_bytes} bytes hold messages", counters.held_bytes)?;
    let counters = serde_json::json!(counters);
    let counters = counters.as_object().into_iter().flatten().filter(|(_, count)| **count != 0);
    let counters = Vec::from_iter(counters.map(|(name, count)| format!("{name}={count}")));
    writeln!(out, "  counters: {}", counters.join(" "))
}

impl fmt::Display for Snapshot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write_snapshot(f, self, &Names::default())
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = Names::of(&self.processes);
        for process @ Process { name, pid, snapshots, .. } in &self.processes {
            let state = match process.state {
                ProcessState::Running => "",
                ProcessState::Stopped => " is stopped",
                ProcessState::Locked => " does not give a lock up",
                ProcessState::Silent => " does not answer",
                ProcessState::Ended => " has just closed its endpoints",
            };
            let program = pid.map_or(String::new(), |_| {
                format!(", {name}{}", if state.is_empty() { "" } else { "," })
            });
            writeln!(f, "== {}{program}{state}", title(process))?;
            let lookup = |it: &PendingLookup| format!("{}: {:.1} s old", it.name, it.age_seconds);
            list(f, ("names being looked up", &process.lookups), |_| (), lookup)?;
            // Those with something to show come first.
            let mut snapshots = Vec::from_iter(snapshots);
            snapshots.sort_by_key(|it| it.receives.total + it.messages.total + it.sends.total == 0);
            snapshots.iter().take(ENDPOINTS).try_for_each(|it| write_snapshot(f, it, &names))?;
            if snapshots.len() > ENDPOINTS {
                writeln!(f, "... and {} more endpoints", snapshots.len() - ENDPOINTS)?;
            }
            writeln!(f)?;
        }
        self.skipped.iter().try_for_each(|why| writeln!(f, "Skipped: {why}"))?;
        if self.findings.is_empty() {
            return writeln!(
                f,
                "No cause of a hang was found: nothing has waited for a second on an endpoint that is quiet."
            );
        }
        writeln!(f, "Likely causes, likeliest first:")?;
        self.findings.iter().try_for_each(|finding| writeln!(f, "- {}", finding.text))
    }
}
