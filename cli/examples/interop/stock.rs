//! The other end: `tests/guest/suites/verbs_peer.c`, which takes a line and answers with one.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdin, ChildStdout, Command, Stdio};

use anyhow::{Context, Result, bail, ensure};

use crate::{Card, End, Message, Order, PSNS};

pub struct Stock {
    child: Child,
    orders: ChildStdin,
    answers: BufReader<ChildStdout>,
}

impl Stock {
    pub fn start(program: &str, arguments: &[String]) -> Result<(Self, Card)> {
        let mut command = Command::new(program);
        command.args(arguments).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = command.spawn().with_context(|| format!("could not run {program}"))?;
        let (orders, answers) = child.stdin.take().zip(child.stdout.take()).context("no pipes")?;
        let mut stock = Self { child, orders, answers: BufReader::new(answers) };
        let line = stock.answer()?;
        let [lid, plain, sender, receiver, region, key] = line.split(' ').collect::<Vec<_>>()[..]
        else {
            bail!("{program} began with {line:?}");
        };
        let card = Card {
            lid: lid.parse()?,
            plain: plain.parse()?,
            sender: sender.parse()?,
            receiver: receiver.parse()?,
            region: region.parse()?,
            key: key.parse()?,
        };
        Ok((stock, card))
    }

    pub fn connect(&mut self, ours: Card) -> Result<()> {
        let (Card { lid, plain, sender, receiver, region, key }, [our_psn, its_psn]) = (ours, PSNS);
        self.ask(&format!("{lid} {plain} {sender} {receiver} {region} {key} {our_psn} {its_psn}"))
    }

    pub fn finish(mut self) -> Result<()> {
        drop(self.orders);
        ensure!(self.child.wait()?.success(), "the verbs program failed as it closed");
        Ok(())
    }

    fn ask(&mut self, line: &str) -> Result<()> {
        self.orders.write_all(format!("{line}\n").as_bytes())?;
        let answer = self.answer()?;
        ensure!(answer == "done", "the verbs program answered {answer:?}");
        Ok(())
    }

    fn answer(&mut self) -> Result<String> {
        Ok((&mut self.answers).lines().next().context("the verbs program gave up")??)
    }
}

impl End for Stock {
    fn obey(&mut self, order: Order, Message { tag, len }: Message) -> Result<()> {
        self.ask(&format!("{order:?} {tag} {len}"))
    }
}
