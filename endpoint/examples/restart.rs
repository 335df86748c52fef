//! A halo exchange that survives restarts: `cargo run --example restart`.
//!
//! Heat spreads round a ring of ranks, each of which writes a checkpoint after every step. The
//! simulation kills ranks at random moments, and the result must still be the serial one.
//!
//! A rank that starts again has a new address, and has lost the edges that it had been sent. So
//! every edge says which run of its sender it is from, and a rank that hears from a newer run sends
//! its own last edges again.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use tagwire::simulation::{Node, Outcome};
use tagwire::{Buffer, Endpoint, Error, Header, Peer, Selector, Simulation};

const RANKS: usize = 4;
const WIDTH: usize = 8;
const STEPS: usize = 30;

/// A rank's cells before each step that it has reached. It stands for a disk.
type Checkpoints = RefCell<Vec<Vec<f64>>>;

fn diffuse(left: f64, cells: &[f64], right: f64) -> Vec<f64> {
    let padded = [&[left], cells, &[right]].concat();
    padded.windows(3).map(|three| (three[0] + 2.0 * three[1] + three[2]) / 4.0).collect()
}

#[derive(Clone, Copy)]
struct Neighbour {
    peer: Peer,
    /// Which of its runs that is, once it has spoken.
    run: Option<u32>,
}

/// Sends the edges on one `side` of the last `count` checkpoints. A neighbour is never more than
/// one step behind, so two are enough.
fn send_edges(
    (node, endpoint): (&Node, &Endpoint),
    (side, to): (usize, Neighbour),
    disk: &Checkpoints,
    count: usize,
) -> Result<(), Error> {
    for (step, cells) in disk.borrow().iter().enumerate().rev().take(count) {
        let header = Header::tag((2 * step + (1 - side)) as u64).data(node.restarts());
        let edge = Buffer::from_values(vec![cells[side * (WIDTH - 1)]]);
        match endpoint.send_async(to.peer, header, edge).map_err(Error::from) {
            // The send goes on without its future. If the neighbour has died, its next run will call.
            Ok(_) | Err(Error::Peer { .. } | Error::UnknownPeer) => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

/// It does not end with its last step, as a neighbour may yet restart and need its edges.
async fn run_rank(node: Node, rank: usize, disk: &Checkpoints) -> Outcome {
    let (endpoint, mut neighbours) = (node.open()?, Vec::new());
    let own = (&node, &endpoint);
    for (side, other) in [rank + RANKS - 1, rank + 1].into_iter().enumerate() {
        let address = node.find(&format!("rank {}", other % RANKS)).await?;
        neighbours.push(Neighbour { peer: endpoint.insert(&address)?, run: None });
        send_edges(own, (side, neighbours[side]), disk, 2)?;
    }

    let (mut edges, mut ghosts) = (endpoint.messages(Selector::any()).of::<f64>(), BTreeMap::new());
    while let Some(edge) = edges.recv().await {
        let edge = edge?;
        let (place, side) = (edge.envelope.tag as usize, edge.envelope.tag as usize % 2);
        ghosts.insert(place, edge.buffer.values::<f64>()?[0]);
        if edge.envelope.data > neighbours[side].run {
            neighbours[side] = Neighbour { peer: edge.envelope.peer, run: edge.envelope.data };
            send_edges(own, (side, neighbours[side]), disk, 2)?;
        }
        while let step @ ..STEPS = { disk.borrow().len() - 1 }
            && let (Some(&left), Some(&right)) =
                (ghosts.get(&(2 * step)), ghosts.get(&(2 * step + 1)))
        {
            let next = diffuse(left, &disk.borrow()[step], right);
            node.sleep(Duration::from_millis(5)).await;
            disk.borrow_mut().push(next);
            (0..2).try_for_each(|side| send_edges(own, (side, neighbours[side]), disk, 1))?;
        }
    }
    Ok(())
}

fn simulate(simulation: &Simulation) -> Outcome {
    let mut serial = Vec::from_iter((0..RANKS * WIDTH).map(|cell| (cell * cell) as f64));
    let disks: Rc<[Checkpoints]> =
        serial.chunks(WIDTH).map(|it| vec![it.to_vec()].into()).collect();
    let spawn = |rank: usize| {
        let disks = Rc::clone(&disks);
        let program = async move |node| run_rank(node, rank, &disks[rank]).await;
        simulation.spawn_server(&format!("rank {rank}"), program)
    };
    let ranks = Vec::from_iter((0..RANKS).map(spawn));

    for _ in 0..4 {
        simulation.run_for(Duration::from_millis(simulation.random(0..60)))?;
        ranks[simulation.random(0..RANKS as u64) as usize].restart();
    }
    assert!(disks.iter().any(|disk| disk.borrow().len() <= STEPS), "the restarts came too late");
    simulation.run_for(Duration::from_secs(5))?;

    for _ in 0..STEPS {
        serial = diffuse(serial[serial.len() - 1], &serial, serial[0]);
    }
    let last = |disk: &Checkpoints| disk.borrow().get(STEPS).cloned().unwrap_or_default();
    assert!(Vec::from_iter(disks.iter().flat_map(last)) == serial, "{}", simulation.report());
    Ok(())
}

fn main() {
    Simulation::test(0..50, simulate);
    println!("with four restarts in each of 50 runs, the result is always the serial one");
}
