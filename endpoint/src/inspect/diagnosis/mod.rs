//! Naming the likely cause of a hang, from the snapshots of those involved.
//!
//! A snapshot shows what is posted, and not which of it the program blocks on. So all of this is a
//! guess, and only waits that have lasted are taken into account.

mod cycles;
mod near_match;

use std::collections::{BTreeMap, BTreeSet, HashMap};

use self::near_match::Closeness;
use super::text::{self, Names};
use super::{
    Cause, Departure, Finding, Party, PendingLookup, Process, ProcessState, ReceiveKind, Session,
    SessionState, Snapshot, Wait,
};
use crate::PeerFailure;

/// Seconds after which a wait has lasted.
const LASTING: f64 = 1.0;
/// So many findings of one kind are spelled out.
const MOST_OF_A_KIND: usize = 5;

/// One thing that an endpoint has long waited for.
struct Need<'a> {
    /// Any sender will do if there is none.
    peer: Option<&'a Party>,
    /// Whether it is the peer's program that has to act.
    is_on_program: bool,
    /// It follows "waits".
    text: String,
}

/// An endpoint of a process that runs.
struct View<'a> {
    snapshot: &'a Snapshot,
    name: String,
    needs: Vec<Need<'a>>,
}

impl<'a> View<'a> {
    fn new(snapshot: &'a Snapshot, names: &Names<'_>) -> Self {
        let mut needs = Vec::new();
        for receive in snapshot.receives.items.iter().filter(|it| it.age_seconds >= LASTING) {
            let (source, tag) =
                (names.source(receive), text::tag(snapshot, receive.tag, receive.ignore));
            needs.push(Need {
                peer: receive.peer.as_ref(),
                is_on_program: receive.kind != ReceiveKind::Matched,
                text: format!("for a message from {source}, {tag}"),
            });
        }
        for send in snapshot.sends.items.iter().filter(|it| it.age_seconds >= LASTING) {
            let (what, wait) = (text::operation(snapshot, names, send), text::wait(send.waits_for));
            needs.push(Need {
                peer: Some(&send.peer),
                is_on_program: matches!(send.waits_for, Wait::Receive | Wait::Notices),
                text: format!("with its {what}, for {wait}"),
            });
        }
        let is_quiet = snapshot.quiet_seconds >= LASTING;
        // A snapshot has the tag of only the latest probe, and a loop may go through several peers.
        let is_connected = |it: &&Session| it.state == SessionState::Connected;
        let probed = snapshot.sessions.items.iter().filter(|it| is_quiet && it.is_probed);
        for session in probed.filter(is_connected) {
            let text = format!("in probes for a message from {}", names.peer(&session.peer));
            needs.push(Need { peer: Some(&session.peer), is_on_program: true, text });
        }
        needs.sort_by_key(|need| need.peer.is_none());
        Self { snapshot, name: names.own(snapshot), needs }
    }

    fn is_quiet(&self) -> bool {
        self.snapshot.quiet_seconds >= LASTING
    }

    fn awaited(&self) -> impl Iterator<Item = &'a str> {
        self.needs.iter().filter_map(|need| Some(need.peer?.address.as_str()))
    }

    fn waits_for_anyone(&self) -> bool {
        self.needs.iter().any(|need| need.peer.is_none())
    }
}

struct Job<'a> {
    processes: &'a [Process],
    names: Names<'a>,
    views: Vec<View<'a>>,
    /// By each endpoint's address, its place in `views`. One that does not run has none.
    places: HashMap<&'a str, Option<usize>>,
}

impl<'a> Job<'a> {
    fn new(processes: &'a [Process]) -> Self {
        let names = Names::of(processes);
        let running = processes.iter().filter(|it| it.state != ProcessState::Stopped);
        let views =
            Vec::from_iter(running.flat_map(|it| &it.snapshots).map(|it| View::new(it, &names)));
        let known = processes.iter().flat_map(|it| &it.endpoints).map(|it| (&*it.address, None));
        let seen = views.iter().enumerate().map(|(place, it)| (&*it.snapshot.address, Some(place)));
        Self { processes, names, places: known.chain(seen).collect(), views }
    }

    fn view(&self, peer: &Party) -> Option<&View<'a>> {
        Some(&self.views[(*self.places.get(&*peer.address)?)?])
    }

    /// Whether it is in a process that is reported for not answering.
    fn is_halted(&self, peer: &Party) -> bool {
        self.places.get(&*peer.address) == Some(&None)
    }

    /// Processes that do not answer, and who waits for them.
    fn halted(&self, found: &mut Vec<(Cause, String)>) {
        let mut by_awaited = HashMap::<_, Vec<_>>::new();
        for (place, view) in self.views.iter().enumerate() {
            view.awaited().for_each(|address| by_awaited.entry(address).or_default().push(place));
        }
        for process in self.processes {
            let resume = process.pid.map_or("resume it".into(), |pid| {
                format!("let it go on with `kill -CONT {pid}`, or detach its debugger")
            });
            let (cause, what, remedy) = match process.state {
                ProcessState::Running | ProcessState::Ended => continue,
                ProcessState::Stopped => (Cause::Stopped, "is stopped", resume),
                ProcessState::Silent => (
                    Cause::Stopped,
                    "does not answer",
                    "see whether it is frozen, swapped out or starved of CPU".into(),
                ),
                ProcessState::Locked => (
                    Cause::LockHeld,
                    "has a thread that does not give an endpoint's lock up",
                    "get its stacks from a debugger, and look for a signal handler that blocks"
                        .into(),
                ),
            };
            let own = process.endpoints.iter().filter_map(|it| by_awaited.get(&*it.address));
            let waiters = BTreeSet::from_iter(own.flatten()).into_iter().map(|&it| &self.views[it]);
            let waiters = match Vec::from_iter(waiters)[..] {
                [] => String::new(),
                [one] => format!(", and {} waits for it", one.name),
                [one, ref rest @ ..] => {
                    format!(", and {} and {} more wait for it", one.name, rest.len())
                }
            };
            found.push((cause, format!("{} {what}{waiters}; {remedy}", text::title(process))));
        }
    }

    /// Peers that an endpoint waits for in vain. Each is named once.
    fn dead_peers(&self, found: &mut Vec<(Cause, String)>) {
        let mut by_address = BTreeMap::new();
        for view @ View { snapshot, name, .. } in &self.views {
            let silent =
                snapshot.sessions.items.iter().filter(|it| it.awaited_by > 0 || it.is_probed);
            let silent = silent.filter_map(|it| Some((&it.peer, it.silent_seconds?)));
            let unacknowledged =
                snapshot.sends.items.iter().filter(|it| it.waits_for == Wait::Acknowledgement);
            let unacknowledged = unacknowledged.filter(|it| view.is_quiet() && it.len <= 1 << 20);
            for (peer, time) in silent.chain(unacknowledged.map(|it| (&it.peer, it.age_seconds))) {
                let why = match self.view(peer) {
                    _ if time < LASTING || self.is_halted(peer) => continue,
                    Some(_) => {
                        "it runs, so check the network between them, and that it makes progress"
                    }
                    None => "it has died, is stopped, or cannot be reached; look on its host",
                };
                let other = self.names.peer(peer);
                by_address.entry(&peer.address).or_insert_with(|| {
                    format!(
                        "{name} waits for {other}, which has not answered for {time:.1} s: {why}"
                    )
                });
            }
            for (address, text) in self.departures(view, true) {
                by_address.entry(address).or_insert(text);
            }
        }
        found.extend(by_address.into_values().map(|text| (Cause::DeadPeer, text)));
    }

    /// The oldest lookup of each process, if it has lasted.
    fn unanswered_names(&self, found: &mut Vec<(Cause, String)>) {
        for process in self.processes {
            if let Some(PendingLookup { name, age_seconds: age @ LASTING.. }) =
                process.lookups.items.first()
            {
                let text = format!(
                    "{} has looked for {name} for {age:.1} s, and no endpoint answers there; check \
                     the name, and that its server runs and listens on it",
                    text::title(process)
                );
                found.push((Cause::DeadPeer, text));
            }
        }
    }

    /// A receive that names its source fails with it, but one for anyone goes on waiting. These are
    /// the peers that such a receive may be for: those that `have_just_left`, or the earlier ones.
    fn departures(&self, view: &View<'a>, have_just_left: bool) -> Vec<(&'a String, String)> {
        let View { snapshot, name, .. } = view;
        let is_back =
            |peer: &Party| snapshot.sessions.items.iter().any(|it| it.peer.address == peer.address);
        let gone = snapshot.departures.iter().filter(|it| {
            let is_last_news = it.age_seconds <= snapshot.quiet_seconds + LASTING;
            is_last_news == have_just_left && !is_back(&it.peer)
        });
        let explain = |gone: &'a Departure| {
            let what = match gone.cause {
                PeerFailure::Lost | PeerFailure::NoAnswer => "died or was cut off",
                PeerFailure::Closed if snapshot.sessions.total == 0 => "closed its endpoint",
                _ => return None,
            };
            let (other, time) = (self.names.peer(&gone.peer), gone.age_seconds);
            let text = format!(
                "{name} waits for a message from anyone, and {other} {what} {time:.1} s ago; only \
                 a receive that names its source fails with it"
            );
            Some((&gone.peer.address, text))
        };
        gone.filter(|_| view.is_quiet() && view.waits_for_anyone()).filter_map(explain).collect()
    }

    /// Receivers that have had to refuse credit. Either end may be the one that was inspected.
    fn full_budgets(&self, found: &mut Vec<(Cause, String)>) {
        let remedy = "receive those first, or raise FI_TAGWIRE_UNEXPECTED_MIB or `Builder::unexpected_budget`";
        let mut by_address = BTreeMap::new();
        for view @ View { snapshot, name, .. } in self.views.iter().filter(|view| view.is_quiet()) {
            for session in &snapshot.sessions.items {
                let (peer, other) = (&session.peer, self.names.peer(&session.peer));
                let is_blocked = self.view(peer).is_none_or(|it| it.snapshot.sends.total > 0);
                if session.denies_credit && snapshot.messages.total > 0 && is_blocked {
                    let (count, held) = (snapshot.messages.total, snapshot.counters.held_bytes);
                    by_address.entry(&snapshot.address).or_insert_with(|| {
                        format!(
                            "the budget of {name} is full, so sends from {other} wait for their \
                             receives: {count} unexpected messages hold {held} of its {} bytes; {remedy}",
                            snapshot.budget_bytes
                        )
                    });
                }
                let is_awaited = || view.awaited().any(|it| it == peer.address);
                if session.is_denied_credit
                    && self.view(peer).is_none()
                    && snapshot.sends.total > 0
                    && is_awaited()
                {
                    by_address.entry(&peer.address).or_insert_with(|| {
                        format!(
                            "the budget of {other} is full of unexpected messages, so sends from \
                             {name} wait for their receives; {remedy}"
                        )
                    });
                }
            }
        }
        found.extend(by_address.into_values().map(|text| (Cause::FullBudget, text)));
    }

    fn near_match(
        &self,
        View { snapshot, name, .. }: &View<'_>,
        kind: Closeness,
    ) -> Option<String> {
        let (receive, message, difference) =
            near_match::find(snapshot, kind, |it| self.is_halted(it))?;
        Some(format!(
            "{name} has a receive from {}, {}, and a message waits there from {}, {}: {difference}",
            self.names.source(receive),
            text::tag(snapshot, receive.tag, receive.ignore),
            self.names.peer(&message.peer),
            text::tag(snapshot, message.tag, 0),
        ))
    }

    fn near_matches(&self, kind: Closeness) -> impl Iterator<Item = String> {
        self.views.iter().filter_map(move |view| self.near_match(view, kind))
    }

    fn cycles(&self, found: &mut Vec<(Cause, String)>) {
        let place = |peer: &Party| *self.places.get(&*peer.address)?;
        let named = |view: &View<'_>| {
            let needs = view.needs.iter().filter(|need| need.is_on_program);
            Vec::from_iter(needs.filter_map(|need| place(need.peer?)))
        };
        let has_busy_rank = self.processes.iter().any(|process| {
            let ranked = || process.snapshots.iter().filter(|it| it.rank.is_some());
            ranked().next().is_some() && !ranked().any(|it| it.is_waiting)
        });
        let waits = |view: &View<'_>| match view.awaited().next() {
            _ if !view.is_quiet() || !view.snapshot.is_waiting => cycles::Waits::Each(Vec::new()),
            // That rank may be about to make its first contact.
            None if view.snapshot.rank.is_some() && has_busy_rank => {
                cycles::Waits::Each(Vec::new())
            }
            None if view.waits_for_anyone() => {
                let peers = view.snapshot.sessions.items.iter().map(|it| place(&it.peer));
                cycles::Waits::Any(peers.collect::<Option<_>>().unwrap_or_default())
            }
            _ => cycles::Waits::Each(named(view)),
        };
        for cycle in cycles::find(&Vec::from_iter(self.views.iter().map(waits))) {
            let step = |(&from, &to): (&usize, &usize)| {
                let View { name, needs, .. } = &self.views[from];
                let is_it = |it: &&Need<'_>| {
                    it.is_on_program && it.peer.is_none_or(|it| place(it) == Some(to))
                };
                Some(format!("{name} waits {}", needs.iter().find(is_it)?.text))
            };
            let steps = cycle.iter().zip(cycle.iter().cycle().skip(1)).filter_map(step);
            let mut steps = Vec::from_iter(steps.take(8));
            steps.extend((cycle.len() > 8).then(|| format!("and so on, through {}", cycle.len())));
            let mismatch =
                |kind| cycle.iter().find_map(|&it| self.near_match(&self.views[it], kind));
            let end = if mismatch(Closeness::Near).is_some() {
                "the receive that nearly matches would explain it"
            } else if let Some(text) = mismatch(Closeness::OtherSender) {
                found.push((Cause::Waiting, text));
                "one of them has to act first, unless a receive names the wrong sender"
            } else {
                "one of them has to act first"
            };
            let text = format!("a cycle of waits: {}; {end}", steps.join("; "));
            found.push((Cause::Cycle, text));
        }
    }

    /// Where the waits end, and messages that nobody asks for.
    fn loose_ends(&self, found: &mut Vec<(Cause, String)>) {
        let gone = BTreeMap::from_iter(self.views.iter().flat_map(|it| self.departures(it, false)));
        found.extend(gone.into_values().map(|text| (Cause::DeadPeer, text)));
        let mut add = |text| found.push((Cause::Waiting, text));
        self.near_matches(Closeness::OtherSender).for_each(&mut add);
        self.near_matches(Closeness::Distant).for_each(&mut add);
        for View { snapshot, name, needs } in self.views.iter().filter(|view| view.is_quiet()) {
            let end = |need: &Need<'_>| match need.peer.map(|peer| self.view(peer)) {
                None => Some("and none has come".into()),
                Some(None) => Some(
                    "and that peer was not inspected; run `tagwire inspect --all` on its host"
                        .into(),
                ),
                Some(Some(other)) => {
                    (other.awaited().next().is_none() || !other.snapshot.is_waiting).then(|| {
                        format!(
                            "and {} waits for no peer: it computes, or blocks on something else",
                            other.name
                        )
                    })
                }
            };
            if let Some((need, end)) = needs.iter().find_map(|need| Some((need, end(need)?))) {
                add(format!("{name} waits {}, {end}", need.text));
            } else if let ([], Some(message)) = (&needs[..], snapshot.messages.items.first()) {
                let (peer, tag) =
                    (self.names.peer(&message.peer), text::tag(snapshot, message.tag, 0));
                add(format!("{name} has posted no receive for its message from {peer}, {tag}"));
            }
        }
    }
}

pub(super) fn findings(processes: &[Process]) -> Vec<Finding> {
    let (job, mut found) = (Job::new(processes), Vec::new());
    job.halted(&mut found);
    job.dead_peers(&mut found);
    job.unanswered_names(&mut found);
    job.full_budgets(&mut found);
    found.extend(job.near_matches(Closeness::Near).map(|text| (Cause::NearMatch, text)));
    job.cycles(&mut found);
    if found.is_empty() {
        job.loose_ends(&mut found);
    }
    found.sort_by_key(|(cause, _)| *cause);
    let mut findings = Vec::new();
    for kind in found.chunk_by(|one, other| one.0 == other.0) {
        let (shown, rest) = kind.split_at(kind.len().min(MOST_OF_A_KIND));
        let rest =
            rest.first().map(|(cause, _)| (*cause, format!("and {} more like that", rest.len())));
        findings
            .extend(shown.iter().cloned().chain(rest).map(|(cause, text)| Finding { cause, text }));
    }
    findings
}
