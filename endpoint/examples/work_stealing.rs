//! A work-stealing task queue: `cargo run --example work_stealing`.
//!
//! Worker 0 starts with one task, and each task makes two more, down to a depth. A worker that
//! runs dry asks its two neighbours, who give it half of their queue as soon as they can. The same
//! code runs in a simulation with loss, and then on Tokio with real endpoints.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::Duration;

use tagwire::{Address, Buffer, Endpoint, Error, Peer, Received, Selector, Simulation};

const WORKERS: usize = 4;
/// A task is a number `n`, and makes `2n` and `2n + 1` as long as those are below this.
const END: u64 = 256;
const SUM: u64 = END * (END - 1) / 2;

const STEAL: u64 = 1;
const LOOT: u64 = 2;
/// It tells worker 0 how many more tasks are done.
const DONE: u64 = 3;
/// It is a worker's last message. Once all have come, nothing is in flight.
const BYE: u64 = 4;

struct Worker<'a> {
    endpoint: &'a Endpoint,
    peers: Vec<Peer>,
    rank: usize,
    queue: Vec<u64>,
    /// Those who have asked us, and those whom we have asked, since the last loot.
    thieves: Vec<Peer>,
    victims: BTreeSet<Peer>,
    unreported: u64,
    reported_to_us: u64,
    byes: usize,
    is_leaving: bool,
}

impl Worker<'_> {
    fn take(&mut self, Received { envelope, buffer, .. }: Received) -> Result<(), Error> {
        match envelope.tag {
            STEAL => self.thieves.push(envelope.peer),
            LOOT => {
                self.victims.remove(&envelope.peer);
                self.queue.extend(buffer.into_values::<u64>()?);
            }
            DONE => self.reported_to_us += buffer.into_values::<u64>()?[0],
            _ => self.byes += 1,
        }
        let is_over = self.byes > 0 || self.reported_to_us == END - 1;
        if is_over && !std::mem::replace(&mut self.is_leaving, true) {
            self.peers.iter().try_for_each(|&peer| self.endpoint.inject(peer, BYE, &[]))?;
        }
        Ok(())
    }

    async fn feed_thieves(&mut self) -> Result<(), Error> {
        while self.queue.len() > 1
            && let Some(thief) = self.thieves.pop()
        {
            // The oldest tasks are the largest.
            let loot = Vec::from_iter(self.queue.drain(..self.queue.len() / 2));
            self.endpoint.send_whole(thief, LOOT, Buffer::from_values(loot)).await?;
        }
        Ok(())
    }

    fn ask_for_work(&mut self) -> Result<(), Error> {
        if let count @ 1.. = std::mem::take(&mut self.unreported) {
            self.endpoint.inject(self.peers[0], DONE, &count.to_ne_bytes())?;
        }
        for victim in [1, WORKERS - 1].map(|step| self.peers[(self.rank + step) % WORKERS]) {
            if !self.is_leaving && self.victims.insert(victim) {
                self.endpoint.inject(victim, STEAL, &[])?;
            }
        }
        Ok(())
    }
}

/// Gives the sum of the tasks that this worker has done. `compute` stands for one task's work.
async fn work(
    endpoint: Endpoint,
    (rank, addresses): (usize, &[Address]),
    compute: impl AsyncFn(),
) -> Result<u64, Error> {
    let mut worker = Worker {
        endpoint: &endpoint,
        peers: addresses.iter().map(|it| endpoint.insert(it)).collect::<Result<_, _>>()?,
        rank,
        queue: Vec::from_iter((rank == 0).then_some(1)),
        thieves: Vec::new(),
        victims: BTreeSet::new(),
        unreported: 0,
        reported_to_us: 0,
        byes: 0,
        is_leaving: false,
    };
    let (mut inbox, mut sum) = (endpoint.messages(Selector::any()).of::<u64>(), 0);
    while worker.byes < WORKERS {
        worker.feed_thieves().await?;
        if worker.queue.is_empty() {
            worker.ask_for_work()?;
        }
        if worker.queue.is_empty() || endpoint.probe(Selector::any())?.is_some() {
            worker.take(inbox.recv().await.ok_or(Error::Closed)??)?;
        } else if let Some(task) = worker.queue.pop() {
            compute().await;
            worker.queue.extend([2 * task, 2 * task + 1].into_iter().filter(|&new| new < END));
            (sum, worker.unreported) = (sum + task, worker.unreported + 1);
        }
    }
    endpoint.close_async().await.map(|()| sum)
}

fn simulate(simulation: &Simulation) -> tagwire::simulation::Outcome {
    simulation.set_loss(0.02);
    let total = Rc::new(Cell::new(0));
    for rank in 0..WORKERS {
        let total = Rc::clone(&total);
        simulation.spawn(&format!("worker {rank}"), async move |node| {
            let (endpoint, mut addresses) = (node.open()?, Vec::new());
            for other in 0..WORKERS {
                addresses.push(node.find(&format!("worker {other}")).await?);
            }
            let compute = async || node.sleep(Duration::from_millis(node.random(1..20))).await;
            let sum = work(endpoint, (rank, &addresses), compute).await?;
            assert!(sum > 0, "worker {rank} never got a task");
            total.update(|total| total + sum);
            Ok(())
        });
    }
    simulation.run()?;
    assert_eq!(total.get(), SUM, "a task was lost, or done twice");
    Ok(())
}

#[tokio::main]
async fn main() -> Result<(), Error> {
    Simulation::test(0..20, simulate);

    let endpoints = [Endpoint::open()?, Endpoint::open()?, Endpoint::open()?, Endpoint::open()?];
    let (addresses, [a, b, c, d]) = (endpoints.each_ref().map(Endpoint::address), endpoints);
    let compute = async || tokio::time::sleep(Duration::from_millis(1)).await;
    let start = |endpoint, rank| work(endpoint, (rank, &addresses), compute);
    let sums =
        <[_; WORKERS]>::from(tokio::try_join!(start(a, 0), start(b, 1), start(c, 2), start(d, 3))?);
    assert_eq!(sums.iter().sum::<u64>(), SUM);
    println!("the workers' sums are {sums:?}, and no task was lost or done twice");
    Ok(())
}
