//! What a seed makes the two processes send and post, and who must get what.
//!
//! Both sides derive the same plan. It comes in rounds, so memory stays bounded.

use fastrand::Rng;
use tagwire::MAX_TAG;
use tagwire_matching::model::Linear;
use tagwire_matching::{Label, Pattern};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;
/// Sizes on both sides of each change of protocol.
const EDGES: [usize; 14] =
    [0, 1, 22, 23, 220, 221, 4080, 4081, 8191, 8192, 8193, 32 * KIB + 1, 256 * KIB - 1, 256 * KIB];

#[derive(Clone, Copy, Debug)]
pub struct Message {
    pub tag: u64,
    pub len: usize,
    /// Seeds its bytes.
    pub content: u64,
    pub registered: bool,
    /// Whether to inject it, if it is short enough.
    pub injected: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Timing {
    /// Posted before any message of the round is sent.
    Early,
    /// Posted while the messages are on their way.
    Racing,
    /// Posted once a probe has seen its message.
    Probed,
    /// Its message is claimed first.
    Claimed,
}

#[derive(Clone, Copy, Debug)]
pub struct Receive {
    pub tag: u64,
    pub ignore: u64,
    pub names_source: bool,
    pub capacity: usize,
    pub registered: bool,
    pub timing: Timing,
    /// What the linear model says that it gets.
    pub gets: Message,
}

/// One direction of a round.
#[derive(Debug, Default)]
pub struct Flow {
    pub messages: Vec<Message>,
    /// In posting order, the early ones first.
    pub receives: Vec<Receive>,
}

/// The rounds of an exchange. Each is indexed by the sender's rank.
pub struct Plan {
    rng: Rng,
    left: u64,
    rounds: u64,
}

impl Plan {
    pub fn new(seed: u64, messages: u64) -> Self {
        Self { rng: Rng::with_seed(seed), left: messages, rounds: 0 }
    }

    fn size(&mut self) -> usize {
        match self.rng.u8(..100) {
            0..10 => EDGES[self.rng.usize(..EDGES.len())],
            10..55 => self.rng.usize(..256),
            55..80 => self.rng.usize(..8 * KIB),
            80..96 => self.rng.usize(..256 * KIB),
            96..99 => self.rng.usize(..MIB),
            _ => self.rng.usize(..6 * MIB),
        }
    }

    fn flow(&mut self, most: u64, size: Option<usize>, only: Option<Timing>) -> Flow {
        let count = most.min(self.left) as usize;
        self.left -= count as u64;
        // Few tags, so that receives compete for messages.
        let (base, tags) = (self.rng.u64(..=MAX_TAG), self.rng.u64(1..=16));
        let mut message = || Message {
            tag: base ^ self.rng.u64(..tags),
            len: size.unwrap_or_else(|| self.size()),
            content: self.rng.u64(..),
            registered: self.rng.bool(),
            injected: self.rng.bool(),
        };
        let messages: Vec<_> = (0..count).map(|_| message()).collect();

        let mut model = Linear::default();
        for (id, message) in messages.iter().enumerate() {
            model.arrive(id as u32, Label { tag: message.tag, source: 0 });
        }
        let (rng, mut receives) = (&mut self.rng, Vec::new());
        let early = rng.usize(..=count + count / 2);
        while let Some(&(_, Label { tag, .. })) = rng.choice(&model.messages) {
            let ignore = [0, 0, 0, 1, 6, u64::MAX][rng.usize(..6)];
            let gets = messages[model
                .post(0, Pattern::new(tag, ignore, None))
                .expect("a message has the tag") as usize];
            let late =
                [Timing::Racing, Timing::Racing, Timing::Probed, Timing::Claimed][rng.usize(..4)];
            receives.push(Receive {
                tag,
                ignore,
                names_source: rng.bool(),
                capacity: gets.len + [0, 0, 64, 16 * KIB][rng.usize(..4)],
                registered: rng.bool(),
                timing: only.unwrap_or(if receives.len() < early { Timing::Early } else { late }),
                gets,
            });
        }
        Flow { messages, receives }
    }
}

impl Iterator for Plan {
    type Item = [Flow; 2];

    fn next(&mut self) -> Option<[Flow; 2]> {
        self.rounds += 1;
        Some(match self.rounds {
            _ if self.left == 0 => return None,
            // Whatever the seed, each side gets a message that any tag list takes, and one that none can.
            1 => [
                self.flow(1, Some(3 * MIB), Some(Timing::Early)),
                self.flow(1, Some(0), Some(Timing::Probed)),
            ],
            2 => [
                self.flow(1, Some(MIB), Some(Timing::Probed)),
                self.flow(1, Some(MIB), Some(Timing::Early)),
            ],
            _ => [(); 2].map(|()| {
                // Now and then, more than a card's list holds.
                let most = if self.rng.u8(..16) == 0 { 200 } else { self.rng.u64(1..=32) };
                self.flow(most, None, None)
            }),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_plan_has_as_many_messages_and_receives_as_were_asked_for() {
        for (seed, count) in [0, 1, 2, 3, 5, 1000].into_iter().enumerate() {
            let flows: Vec<Flow> = Plan::new(seed as u64, count).flatten().collect();
            let mut sent: Vec<_> =
                flows.iter().flat_map(|flow| &flow.messages).map(|sent| sent.content).collect();
            let mut got: Vec<_> =
                flows.iter().flat_map(|flow| &flow.receives).map(|got| got.gets.content).collect();
            sent.sort_unstable();
            got.sort_unstable();
            assert_eq!((sent.len() as u64, &sent), (count, &got), "seed {seed}");
        }
    }
}
