//! The measured loops. They have the shapes of `tests/mpi/mpi_probe.c`, so that the figures compare.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use tagwire::{Buffer, Completion, Selector};

use crate::buffers::Buffers;
use crate::pair::Pair;

const DATA: u64 = 1;
const CONTROL: u64 = 2;
const DECOY: u64 = 100;
const STOP: u64 = u64::MAX;
const BATCHES: usize = 9;
const BATCH_TIME: Duration = Duration::from_millis(20);
/// After this many, the other process is no longer just busy, and may be gone.
const POLLS_BEFORE_CHECKING: u32 = 1 << 22;
const WORD: usize = 8;

/// Seconds per call of `step`: the median of timed batches, after one to warm up.
fn measure(mut step: impl FnMut() -> Result<()>) -> Result<f64> {
    let mut samples = [0.0; BATCHES + 1];
    for sample in &mut samples {
        let (start, mut calls) = (Instant::now(), 0);
        while start.elapsed() < BATCH_TIME {
            let more = calls / 8 + 1;
            (0..more).try_for_each(|_| step())?;
            calls += more;
        }
        *sample = start.elapsed().as_secs_f64() / f64::from(calls);
    }
    samples[1..].sort_by(f64::total_cmp);
    Ok(samples[1 + BATCHES / 2])
}

/// The word that belongs at `index` in message number `serial`.
fn pattern(serial: u64, index: usize) -> [u8; WORD] {
    let word = (serial + 1)
        .wrapping_mul(0x9e37_79b9_7f4a_7c15)
        .wrapping_add(index as u64 * 0x100_0000_01b3);
    word.to_ne_bytes()
}

/// The indexes of all of a message's words, or of its first and last.
fn indexes(len: usize, all: bool) -> impl Iterator<Item = usize> {
    let words = len / WORD;
    (0..words).step_by(if all { 1 } else { (words - 1).max(1) })
}

pub struct Bench<'a> {
    pair: &'a mut Pair,
    word: Option<Buffer>,
}

impl<'a> Bench<'a> {
    pub fn new(pair: &'a mut Pair) -> Self {
        Self { pair, word: None }
    }

    #[inline(always)]
    fn next(&self) -> Result<Completion> {
        for _ in 0..POLLS_BEFORE_CHECKING {
            if let Some(completion) = self.pair.endpoint.poll() {
                return Ok(completion);
            }
        }
        self.pair.until(|| Ok(self.pair.endpoint.wait(Duration::from_millis(100))))
    }

    fn selector(&self, tag: u64, any_source: bool) -> Selector {
        if any_source { Selector::tag(tag) } else { Selector::tag(tag).from(self.pair.peer) }
    }

    /// MPI libraries inject a short blocking send too.
    fn send_word(&self, tag: u64, value: u64) -> Result<()> {
        Ok(self.pair.endpoint.inject(self.pair.peer, tag, &value.to_ne_bytes())?)
    }

    fn receive_word(&mut self, selector: Selector) -> Result<u64> {
        let buffer = self.word.take().unwrap_or_else(|| vec![0; WORD].into());
        self.pair.endpoint.receive(selector, buffer, 0)?;
        let completion = self.next()?;
        let value = u64::from_ne_bytes(completion.bytes()?.try_into()?);
        self.word = Some(completion.buffer);
        Ok(value)
    }

    /// Runs `timed` behind `depth` older receives with distinct tags; if `mixed`, every second
    /// takes any source. Afterwards each gets its message, which shows that none was lost.
    pub fn behind(
        &mut self,
        depth: u64,
        mixed: bool,
        timed: impl FnOnce(&mut Self) -> Result<f64>,
    ) -> Result<f64> {
        for n in 0..depth {
            self.pair.endpoint.receive(
                self.selector(DECOY + n, mixed && n % 2 == 1),
                vec![0; WORD],
                n,
            )?;
        }
        self.pair.swap(&())?;
        let ours = timed(self)?;
        let theirs = self.pair.swap(&ours)?;
        for n in 0..depth {
            self.pair.endpoint.send(self.pair.peer, DECOY + n, pattern(n, 0).to_vec(), n)?;
        }
        for _ in 0..2 * depth {
            let decoy = self.next()?;
            ensure!(
                decoy.bytes()? == pattern(decoy.token, 0),
                "receive {} got another's message",
                decoy.token
            );
        }
        self.pair.swap(&())?;
        Ok(if self.pair.rank == 0 { ours } else { theirs })
    }

    /// Half a round trip of 8 bytes, in microseconds, on rank 0.
    pub fn ping_pong(&mut self, any_source: bool) -> Result<f64> {
        let selector = self.selector(DATA, any_source);
        if self.pair.rank == 1 {
            loop {
                match self.receive_word(selector)? {
                    STOP => return Ok(0.0),
                    value => self.send_word(DATA, !value)?,
                }
            }
        }
        let mut serial = 0;
        let seconds = measure(|| {
            serial += 1;
            self.send_word(DATA, serial)?;
            ensure!(self.receive_word(selector)? == !serial, "echo {serial} is wrong");
            Ok(())
        })?;
        self.send_word(DATA, STOP)?;
        Ok(seconds / 2.0 * 1e6)
    }

    /// Messages of `len` bytes per second, `window` at a time, on rank 0.
    /// The windows before and after the timing are checked in full.
    pub fn stream(&mut self, window: usize, len: usize, kind: Buffers) -> Result<f64> {
        let buffer = |n| match kind.registers(n % 2 == 0) {
            true => self.pair.endpoint.allocate(len),
            false => Ok(vec![0; len].into()),
        };
        let mut stream =
            Stream { buffers: (0..window).map(buffer).collect::<Result<_, _>>()?, serial: 0 };
        if self.pair.rank == 1 {
            loop {
                match self.receive_word(self.selector(CONTROL, false))? {
                    STOP => return Ok(0.0),
                    check_all => self.push_window(&mut stream, check_all != 0)?,
                }
            }
        }
        self.pull_window(&mut stream, true)?;
        let seconds = measure(|| self.pull_window(&mut stream, false))?;
        self.pull_window(&mut stream, true)?;
        self.send_word(CONTROL, STOP)?;
        Ok(window as f64 / seconds)
    }

    fn pull_window(&self, stream: &mut Stream, check_all: bool) -> Result<()> {
        let (window, selector) = (stream.buffers.len(), self.selector(DATA, false));
        for buffer in stream.buffers.drain(..) {
            self.pair.endpoint.receive(selector, buffer, stream.serial)?;
            stream.serial += 1;
        }
        self.send_word(CONTROL, check_all.into())?;
        for _ in 0..window {
            let completion = self.next()?;
            let (serial, words) = (completion.token, completion.bytes()?.as_chunks().0);
            let right = |index| words.get(index) == Some(&pattern(serial, index));
            ensure!(
                indexes(completion.buffer.len(), check_all).all(right),
                "message {serial} is wrong"
            );
            stream.buffers.push(completion.buffer);
        }
        Ok(())
    }

    fn push_window(&self, stream: &mut Stream, check_all: bool) -> Result<()> {
        let window = stream.buffers.len();
        for mut buffer in stream.buffers.drain(..) {
            for index in indexes(buffer.len(), check_all) {
                buffer.as_chunks_mut().0[index] = pattern(stream.serial, index);
            }
            self.pair.endpoint.send(self.pair.peer, DATA, buffer, 0)?;
            stream.serial += 1;
        }
        for _ in 0..window {
            let completion = self.next()?;
            completion.result?;
            stream.buffers.push(completion.buffer);
        }
        Ok(())
    }
}

struct Stream {
    buffers: Vec<Buffer>,
    serial: u64,
}
