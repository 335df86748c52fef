//! Two endpoints trade a greeting: `cargo run --example hello`.
//!
//! In a job they are in two processes, and the launcher carries the addresses.

use std::time::Duration;

use tagwire::{Address, Buffer, Endpoint, Selector};

const GREETING: u64 = 7;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let (alice, bob) = (Endpoint::open()?, Endpoint::open()?);
    let bobs_address: [u8; Address::LEN] = bob.address().to_bytes();
    let to_bob = alice.insert(&Address::from_bytes(&bobs_address)?)?;

    bob.receive(Selector::tag(GREETING), Buffer::sized_on_arrival::<u8>(), 0)?;
    alice.send(to_bob, GREETING, b"hello, Bob".to_vec(), 0)?;

    let received = bob.wait(Duration::from_secs(10)).ok_or("nothing arrived")?;
    println!("{} on {}", String::from_utf8_lossy(received.bytes()?), bob.device());
    alice.wait(Duration::from_secs(10)).ok_or("the send did not finish")?.result?;

    alice.close()?;
    Ok(bob.close()?)
}
