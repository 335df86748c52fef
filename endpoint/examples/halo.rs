//! A halo exchange with a context for each thread: `cargo run --example halo`.
//!
//! Each of two ranks has four threads, and each thread a strip of a ring of cells. In every
//! step a strip trades its edges with its neighbours, and then shifts by one cell.

use std::time::Duration;

use tagwire::{Context, Endpoint, Kind, Peer, Selector};

const RANKS: usize = 2;
const THREADS: usize = 4;
const STRIPS: usize = RANKS * THREADS;
const WIDTH: usize = 16;
const STEPS: usize = 40;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// The tag names the strip that a message is for, and on which side it goes. Senders
/// need only a rank's one address: a message completes on whichever context posted for it.
fn tag(strip: usize, side: usize) -> u64 {
    (2 * strip + side) as u64
}

fn run_strip(context: &Context, ranks: &[Peer], strip: usize) -> Result<Vec<u8>> {
    let mut cells: Vec<u8> = (0..WIDTH).map(|cell| (strip * WIDTH + cell) as u8).collect();
    let neighbours = [(strip + STRIPS - 1) % STRIPS, (strip + 1) % STRIPS];
    for _ in 0..STEPS {
        let edges = [cells[0], cells[WIDTH - 1]];
        for (side, neighbour) in neighbours.into_iter().enumerate() {
            let rank = ranks[neighbour / THREADS];
            context.receive(Selector::tag(tag(strip, side)).from(rank), vec![0], side as u64)?;
            context.send(rank, tag(neighbour, 1 - side), vec![edges[side]], 0)?;
        }
        let mut halo = [0; 2];
        for _ in 0..4 {
            let completion = context.wait(Duration::from_secs(60)).ok_or("a neighbour is late")?;
            let edge = completion.bytes()?[0];
            if completion.kind == Kind::Receive {
                halo[completion.token as usize] = edge;
            }
        }
        cells.rotate_left(1);
        cells[WIDTH - 1] = halo[1];
    }
    Ok(cells)
}

fn main() -> Result<()> {
    let endpoints = [Endpoint::open()?, Endpoint::open()?];
    let mut threads = Vec::new();
    for strip in 0..STRIPS {
        let endpoint = &endpoints[strip / THREADS];
        let ranks =
            [endpoint.insert(&endpoints[0].address())?, endpoint.insert(&endpoints[1].address())?];
        let context = endpoint.share();
        threads.push(std::thread::spawn(move || run_strip(&context, &ranks, strip)));
    }
    let mut ring = Vec::new();
    for thread in threads {
        ring.extend(thread.join().expect("no strip panics")?);
    }
    ring.rotate_right(STEPS);
    assert!(ring.iter().enumerate().all(|(place, &cell)| usize::from(cell) == place));
    println!("{STRIPS} strips shifted {} cells by {STEPS} places", ring.len());
    Ok(())
}
