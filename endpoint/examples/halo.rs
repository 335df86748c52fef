//! A halo exchange with a context for each thread: `cargo run --example halo`.
//!
//! Each of two ranks has four threads, and each thread a strip of a ring of cells. In every
//! step a strip trades its edges with its neighbours, and then shifts by one cell. The edges are
//! sent from the strip's own memory, and received into it.

use std::time::Duration;

use tagwire::{Buffer, Context, Endpoint, Peer, Selector};

const RANKS: usize = 2;
const THREADS: usize = 4;
const STRIPS: usize = RANKS * THREADS;
const WIDTH: usize = 16;
const CELL: usize = size_of::<f64>();
const STEPS: usize = 40;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// The tag names the strip that a message is for, and on which side it goes. Senders
/// need only a rank's one address: a message completes on whichever context posted for it.
fn tag(strip: usize, side: usize) -> u64 {
    (2 * strip + side) as u64
}

fn run_strip(context: &Context, ranks: &[Peer], strip: usize) -> Result<Vec<f64>> {
    // It has a ghost cell at each end.
    let cells = (0..WIDTH + 2).map(|cell| (strip * WIDTH + cell) as f64 - 1.0);
    let mut cells = Buffer::from_values(cells.collect());
    let neighbours = [(strip + STRIPS - 1) % STRIPS, (strip + 1) % STRIPS];
    for _ in 0..STEPS {
        let [left_ghost, left, inner, right, right_ghost] =
            cells.into_pieces([CELL, CELL, (WIDTH - 2) * CELL, CELL, CELL]);
        for (side, (ghost, edge)) in
            [(left_ghost, left), (right_ghost, right)].into_iter().enumerate()
        {
            let rank = ranks[neighbours[side] / THREADS];
            context.receive(Selector::tag(tag(strip, side)).from(rank), ghost, 0)?;
            context.send(rank, tag(neighbours[side], 1 - side), edge, 0)?;
        }
        let mut pieces = vec![inner];
        for _ in 0..4 {
            let completion = context.wait(Duration::from_secs(60)).ok_or("a neighbour is late")?;
            completion.result?;
            pieces.push(completion.buffer);
        }
        cells = Buffer::rejoin(pieces).expect("every piece is back");
        cells.values_mut::<f64>()?.rotate_left(1);
    }
    Ok(cells.values()?[1..=WIDTH].to_vec())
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
    assert!(ring.iter().enumerate().all(|(place, &cell)| cell == place as f64));
    println!("{STRIPS} strips shifted {} cells by {STEPS} places", ring.len());
    Ok(())
}
