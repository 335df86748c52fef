//! Two threads time a round trip: `cargo run --release --example ping_pong`.

use std::time::{Duration, Instant};

use tagwire::{Buffer, Endpoint, Peer, Selector};

const BALL: u64 = 1;
const ROUNDS: u32 = 2000;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// A receive takes its buffer and its completion gives it back, so one buffer serves every round.
fn catch(endpoint: &Endpoint, from: Peer, buffer: Buffer, round: u32) -> Result<Buffer> {
    endpoint.receive(Selector::tag(BALL).from(from), buffer, 0)?;
    let completion = endpoint.wait(Duration::from_secs(60)).ok_or("the ball was lost")?;
    assert_eq!(completion.bytes()?, round.to_le_bytes());
    Ok(completion.buffer)
}

fn play(endpoint: &Endpoint, other: Peer, serves: bool) -> Result<()> {
    let mut buffer = Buffer::from(vec![0; 4]);
    for round in 0..ROUNDS {
        if serves {
            endpoint.inject(other, BALL, &round.to_le_bytes())?;
        }
        buffer = catch(endpoint, other, buffer, round)?;
        if !serves {
            endpoint.inject(other, BALL, &buffer)?;
        }
    }
    Ok(())
}

fn main() -> Result<()> {
    let (left, right) = (Endpoint::open()?, Endpoint::open()?);
    let (to_right, to_left) = (left.insert(&right.address())?, right.insert(&left.address())?);

    let start = Instant::now();
    let partner = std::thread::spawn(move || play(&right, to_left, false));
    play(&left, to_right, true)?;
    println!("a round trip took {:?} on {}", start.elapsed() / ROUNDS, left.device());
    partner.join().expect("the partner does not panic")
}
