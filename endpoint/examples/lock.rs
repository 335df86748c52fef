//! A ticket lock in one endpoint's memory, and a list that it guards. The owner makes no call while
//! the others use them: its NIC does the work.

use std::time::Duration;

use tagwire::{Address, Atomic, AtomicOp, Buffer, Completion, Endpoint, Key, Peer, Rights};

const WORKERS: u64 = 4;
const TURNS: u64 = 25;
/// Where the region has the next ticket, the ticket that is served, and the list's length and entries.
const NEXT: u64 = 0;
const SERVING: u64 = 8;
const LENGTH: u64 = 16;
const ENTRIES: u64 = 24;
/// The token of an operation that is waited for.
const AWAITED: u64 = 1;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

struct Worker {
    endpoint: Endpoint,
    owner: Peer,
    key: Key,
}

impl Worker {
    fn wait(&self) -> Result<Completion> {
        loop {
            let done = self.endpoint.wait(Duration::from_secs(60)).ok_or("the owner is late")?;
            done.result.clone()?;
            if done.token == AWAITED {
                return Ok(done);
            }
        }
    }

    fn fetch(&self, offset: u64, atomic: Atomic) -> Result<u64> {
        self.endpoint.fetch_atomic(self.owner, self.key, offset, atomic, vec![0; 8], AWAITED)?;
        Ok(self.wait()?.number()?)
    }

    fn lock(&self) -> Result<()> {
        let ticket = self.fetch(NEXT, Atomic::new(AtomicOp::Add, 1u64))?;
        while self.fetch(SERVING, Atomic::read::<u64>())? != ticket {
            std::thread::sleep(Duration::from_micros(50));
        }
        Ok(())
    }

    /// An atomic operation takes effect after the writes before it, so this waits for nothing.
    fn unlock(&self) -> Result<()> {
        let next = Atomic::new(AtomicOp::Add, 1u64);
        Ok(self.endpoint.atomic(self.owner, self.key, SERVING, next, 0)?)
    }

    /// Without the lock, two workers could read the same length.
    fn append(&self, entry: u64) -> Result<()> {
        let Self { endpoint, owner, key } = self;
        endpoint.read(*owner, *key, LENGTH, vec![0; 8], AWAITED)?;
        let length: u64 = self.wait()?.number()?;
        for (offset, number) in [(ENTRIES + 8 * length, entry), (LENGTH, length + 1)] {
            endpoint.write(*owner, *key, offset, Buffer::from_values(vec![number]), 0)?;
        }
        Ok(())
    }
}

fn work(number: u64, owner: Address, key: Key) -> Result<()> {
    let endpoint = Endpoint::open()?;
    let worker = Worker { owner: endpoint.insert(&owner)?, endpoint, key };
    for _ in 0..TURNS {
        worker.lock()?;
        worker.append(number)?;
        worker.unlock()?;
    }
    worker.endpoint.flush(worker.owner, AWAITED)?;
    worker.wait()?;
    Ok(worker.endpoint.close()?)
}

fn main() -> Result<()> {
    let owner = Endpoint::open()?;
    // Atomic operations need aligned numbers, and these pages are aligned.
    let memory = owner.allocate((ENTRIES + 8 * WORKERS * TURNS) as usize)?;
    let region = owner.expose(memory, Rights::ReadWrite)?;
    let (address, key) = (owner.address(), region.key());
    let start = |number| std::thread::spawn(move || work(number, address, key));
    for worker in Vec::from_iter((1..=WORKERS).map(start)) {
        worker.join().expect("a worker does not panic")?;
    }

    let memory = region.revoke();
    let entries = &memory.values::<u64>()?[ENTRIES as usize / 8..];
    for number in 1..=WORKERS {
        assert_eq!(entries.iter().filter(|&&entry| entry == number).count() as u64, TURNS);
    }
    println!("{WORKERS} workers have each appended {TURNS} entries, and none is lost");
    Ok(owner.close()?)
}
