//! An all-reduce as an operation of the application's own: `cargo run --example all_reduce`.
//!
//! Four ranks add their numbers up by recursive doubling. The rounds go on while the
//! application sleeps, and the sum comes as an ordinary completion.

use std::task::Poll;
use std::time::Duration;

use tagwire::{Buffer, Context, Endpoint, Error, Kind, Peer, Selector};

const RANKS: usize = 4;
const SUM: u64 = 1;

struct AllReduce {
    peers: Vec<Peer>,
    rank: usize,
    sum: u64,
    /// To this round's partner. It is also the round's tag.
    distance: usize,
    round_has_begun: bool,
}

impl AllReduce {
    /// Goes as far as it can without waiting. `context` is the task's own.
    fn advance(&mut self, context: &Context) -> Poll<Result<Buffer, Error>> {
        while self.distance < self.peers.len() {
            if !std::mem::replace(&mut self.round_has_begun, true) {
                let (partner, tag) = (self.peers[self.rank ^ self.distance], self.distance as u64);
                context.inject(partner, tag, &self.sum.to_ne_bytes())?;
                context.receive(Selector::tag(tag).from(partner), vec![0; 8], 0)?;
            }
            let Some(completion) = context.poll() else { return Poll::Pending };
            self.sum += completion.number::<u64>()?;
            (self.distance, self.round_has_begun) = (2 * self.distance, false);
        }
        Poll::Ready(Ok(Buffer::from_values(vec![self.sum])))
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let ranks = (0..RANKS).map(|_| Endpoint::open()).collect::<Result<Vec<_>, _>>()?;
    for (rank, endpoint) in ranks.iter().enumerate() {
        let peers = ranks.iter().map(|other| endpoint.insert(&other.address()));
        let (peers, sum) = (peers.collect::<Result<_, _>>()?, 10_u64.pow(rank as u32));
        let mut reduce = AllReduce { peers, rank, sum, distance: 1, round_has_begun: false };
        endpoint.start(move |context| reduce.advance(context), SUM)?;
    }

    std::thread::sleep(Duration::from_millis(50));

    for (rank, endpoint) in ranks.iter().enumerate() {
        let completion = endpoint.wait(Duration::from_secs(60)).ok_or("a rank is late")?;
        let sum: u64 = completion.number()?;
        assert_eq!((completion.kind, completion.token, sum), (Kind::Task, SUM, 1111));
        println!("rank {rank} has the sum {sum}");
    }
    Ok(())
}
