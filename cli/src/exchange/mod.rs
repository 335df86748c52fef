//! `tagwire exchange`.

mod check;
mod plan;

use std::time::Duration;

use anyhow::Result;
use indicatif::ProgressBar;
use serde::{Deserialize, Serialize};
use tagwire::{Kind, MAX_INJECT, Selector};

use self::plan::{Flow, Message, Plan, Receive, Timing};
use crate::buffers::{Buffers, Pool};
use crate::pair::{self, Pair, Second};
use crate::report::Report;

/// After this many, wrong messages are only counted.
const ERRORS_SHOWN: u64 = 10;

#[derive(clap::Args)]
pub struct Arguments {
    /// How many messages, in both directions together
    #[arg(long, short = 'n', value_name = "N", default_value_t = 2000)]
    messages: u64,
    /// Fixes the sizes, tags and timing
    #[arg(long, value_name = "N", default_value_t = 1)]
    seed: u64,
    /// The kind of buffer
    #[arg(long, value_name = "KIND", ignore_case = true, default_value = "mixed")]
    buffers: Buffers,
    #[command(flatten)]
    pair: pair::Arguments,
}

/// One process's share of the result.
#[derive(Default, Serialize, Deserialize)]
struct Tally {
    messages: u64,
    bytes: u64,
    matched_hardware: u64,
    matched_software: u64,
    unexpected: u64,
    errors: u64,
}

struct Exchange<'a> {
    pair: &'a mut Pair,
    buffers: Buffers,
    pool: Pool,
    tally: Tally,
}

pub fn run(arguments: &Arguments, second: &Second, json: bool) -> Result<Report> {
    let Arguments { messages, seed, buffers, .. } = *arguments;
    let job = serde_json::json!({ "command": "exchange", "messages": messages, "seed": seed });
    arguments.pair.run(second, job, |pair| {
        let quiet = json || second.device_as_second.is_some();
        let progress = if quiet { ProgressBar::hidden() } else { ProgressBar::new(messages) };
        let rank = pair.rank;
        let mut exchange =
            Exchange { pair, buffers, pool: Pool::default(), tally: Tally::default() };
        for round in Plan::new(seed, messages) {
            exchange.round(&round[rank].messages, &round[1 - rank])?;
            progress.inc(round.iter().map(|flow| flow.messages.len() as u64).sum());
        }
        progress.finish_and_clear();
        exchange.report(seed)
    })
}

impl Exchange<'_> {
    fn round(&mut self, outgoing: &[Message], incoming: &Flow) -> Result<()> {
        let receives = || incoming.receives.iter().zip(0..);
        for (receive, token) in receives().filter(|(receive, _)| receive.timing == Timing::Early) {
            self.post(receive, token)?;
        }
        self.pair.swap(&())?;
        let mut completions = incoming.receives.len();
        for message in outgoing {
            completions += usize::from(self.send(message)?);
        }
        for (receive, token) in receives().filter(|(receive, _)| receive.timing != Timing::Early) {
            self.post(receive, token)?;
        }
        (0..completions).try_for_each(|_| self.complete(&incoming.receives))
    }

    /// Sends a message, and says whether that will have a completion.
    fn send(&mut self, message: &Message) -> Result<bool> {
        let Pair { endpoint, peer, .. } = &*self.pair;
        let mut buffer =
            self.pool.take(endpoint, message.len, self.buffers.registers(message.registered))?;
        check::fill(message, &mut buffer);
        if message.injected && message.len <= MAX_INJECT {
            endpoint.inject(*peer, message.tag, &buffer)?;
            self.pool.give_back(buffer);
            return Ok(false);
        }
        endpoint.send(*peer, message.tag, buffer, 0).map_err(tagwire::Error::from)?;
        Ok(true)
    }

    fn post(&mut self, receive: &Receive, token: u64) -> Result<()> {
        let Pair { endpoint, peer, .. } = &*self.pair;
        let mut buffer = self.pool.take(
            endpoint,
            receive.capacity,
            self.buffers.registers(receive.registered),
        )?;
        buffer.fill(check::UNTOUCHED);
        let selector = Selector::tag(receive.tag).ignore(receive.ignore);
        let selector = if receive.names_source { selector.from(*peer) } else { selector };
        if receive.timing == Timing::Claimed {
            self.pair.until(|| politely(endpoint.claim(selector)))?.receive(buffer, token);
            return Ok(());
        }
        if receive.timing == Timing::Probed {
            let seen = self.pair.until(|| politely(endpoint.probe(selector)))?;
            if (seen.tag, seen.len) != (receive.gets.tag, receive.gets.len) {
                self.tally.record(&format!("a probe saw {seen:?} instead of {:?}", receive.gets));
            }
        }
        endpoint.receive(selector, buffer, token).map_err(tagwire::Error::from)?;
        Ok(())
    }

    fn complete(&mut self, receives: &[Receive]) -> Result<()> {
        let completion =
            self.pair.until(|| Ok(self.pair.endpoint.wait(Duration::from_millis(100))))?;
        if let Err(error @ (tagwire::Error::Peer { .. } | tagwire::Error::Device(_))) =
            completion.result
        {
            return Err(error.into());
        }
        if completion.kind == Kind::Receive {
            let message = &receives[completion.token as usize].gets;
            check::fault(&completion, message, self.pair.peer)
                .inspect(|fault| self.tally.record(fault));
            self.tally.messages += 1;
            self.tally.bytes += message.len as u64;
        }
        self.pool.give_back(completion.buffer);
        Ok(())
    }

    fn report(self, seed: u64) -> Result<Report> {
        let tagwire::Stats { matched_hardware, matched_software, unexpected, .. } =
            self.pair.endpoint.stats();
        let ours = Tally { matched_hardware, matched_software, unexpected, ..self.tally };
        let theirs = self.pair.swap(&ours)?;
        let sum = |field: fn(&Tally) -> u64| field(&ours).saturating_add(field(&theirs));
        let errors = sum(|tally| tally.errors);
        Ok(self
            .pair
            .report()
            .row("seed", "seed", seed)
            .row("messages", "messages", sum(|tally| tally.messages))
            .row("bytes", "bytes checked", sum(|tally| tally.bytes))
            .row("matched_hardware", "matched by the NIC", sum(|tally| tally.matched_hardware))
            .row("matched_software", "matched in software", sum(|tally| tally.matched_software))
            .row("unexpected", "arrived unexpected", sum(|tally| tally.unexpected))
            .row("errors", "errors", errors)
            .failing(
                (errors > 0).then(|| {
                    format!("{errors} messages went wrong; --seed {seed} repeats the run")
                }),
            ))
    }
}

impl Tally {
    fn record(&mut self, fault: &str) {
        self.errors += 1;
        if self.errors <= ERRORS_SHOWN {
            eprintln!("tagwire: {fault}");
        }
    }
}

/// Gives the core away after a miss, since the other process may need it.
fn politely<T>(outcome: Result<Option<T>, tagwire::Error>) -> Result<Option<T>> {
    if let Ok(None) = outcome {
        std::thread::yield_now();
    }
    Ok(outcome?)
}
