//! A simulation finds a race, and replays it: `cargo run --example race`.
//!
//! A writer puts a value in a store, and tells a reader to fetch it. Messages from different
//! senders keep no order, so the reader's question can overtake the value. That is rare, as the
//! question has two hops to go and the value one.

use std::time::Duration;

use tagwire::simulation::{Failure, Node, Outcome};
use tagwire::{Endpoint, Error, Peer, Selector, Simulation};

const PUT: u64 = 1;
const GET: u64 = 2;
const ANSWER: u64 = 3;
const READY: u64 = 4;
const SEEDS: u64 = 200;

/// Connects ahead of time, so that no handshake hides the race or makes it certain.
async fn meet(node: &Node, endpoint: &Endpoint, name: &str) -> Result<Peer, Error> {
    let peer = endpoint.insert(&node.find(name).await?)?;
    endpoint.reconnect(peer)?;
    node.sleep(Duration::from_millis(100)).await;
    Ok(peer)
}

async fn store(node: Node) -> Outcome {
    let (endpoint, mut value) = (node.open()?, b"nothing".to_vec());
    let mut requests = endpoint.messages(Selector::any());
    while let Some(request) = requests.recv().await {
        let request = request?;
        if request.envelope.tag == PUT {
            value = request.buffer.into_vec();
        }
        endpoint.inject(request.envelope.peer, ANSWER, &value)?;
    }
    Ok(())
}

async fn writer(node: Node, awaits_the_store: bool) -> Outcome {
    let endpoint = node.open()?;
    let store = meet(&node, &endpoint, "store").await?;
    let reader = meet(&node, &endpoint, "reader").await?;
    endpoint.inject(store, PUT, b"teal")?;
    if awaits_the_store {
        endpoint.receive_whole(Selector::tag(ANSWER)).await?;
    }
    endpoint.inject(reader, READY, &[])?;
    node.sleep(Duration::from_secs(1)).await;
    Ok(())
}

async fn reader(node: Node) -> Outcome {
    let endpoint = node.open()?;
    let store = meet(&node, &endpoint, "store").await?;
    let answer = endpoint.receive_async(Selector::tag(ANSWER).from(store), vec![0; 64])?;
    endpoint.receive_whole(Selector::tag(READY)).await?;
    endpoint.inject(store, GET, &[])?;
    match answer.await.bytes()? {
        b"teal" => Ok(()),
        stale => Err(format!("it read {:?}", String::from_utf8_lossy(stale)).into()),
    }
}

fn run(simulation: &Simulation, is_fixed: bool) -> Result<(), Failure> {
    simulation.spawn_server("store", store);
    simulation.spawn("writer", async move |node| writer(node, is_fixed).await);
    simulation.spawn("reader", reader);
    simulation.run()
}

fn main() {
    let racy = |seed| run(&Simulation::new(seed), false).err();
    let failures = Vec::from_iter((0..SEEDS).filter_map(racy));
    let first = failures.first().expect("some seed finds the race");
    println!("{} of {SEEDS} seeds find the race. The first:\n{first}", failures.len());
    assert!(first.to_string().contains("it read \"nothing\"") && failures.len() < SEEDS as usize);
    assert_eq!(racy(first.seed).map(|again| again.to_string()), Some(first.to_string()));

    Simulation::test(0..SEEDS, |simulation| Ok(run(simulation, true)?));
    println!("Once the writer awaits the store's answer, none does.");
}
