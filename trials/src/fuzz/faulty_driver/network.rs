//! The packet parser, the responder and the requester against any datagrams.
//!
//! One NIC is connected to itself over a stepped network, on which the script rewrites what it sends.

use std::path::Path;
use std::time::Duration;

use tagwire_emulator::{Config, Net};
use tagwire_ring::ethernet::Mac;

use super::{Driver, MAX_ACTIONS};
use crate::fuzz::script::Script;

/// The NIC's own, which says that it is emulated and has port 4791.
const EMULATED: Mac = Mac([0x76, 0x75, 0x12, 0xb7, 0, 0]);
/// With this in its paths it takes itself for a card.
const CARD: Mac = Mac([0x0c, 0x42, 0xa1, 0, 0, 1]);

fn config(plan: &str) -> Config {
    let (mut config, mut net) = (Config::default(), Net::on("10.0.0.1"));
    net.shares_memory = false;
    (config.net, config.faults) = (Some(net), plan.parse().expect("a plan"));
    config
}

fn start(seed: u64, peer: Mac, plan: &str) -> Driver {
    Driver::start(seed, config(plan), Some([EMULATED, peer]))
}

/// Has NICs carry out requests of every kind, right and wrong, and write their packets to `path`.
pub fn capture_any_requests(path: &Path) {
    let run = |seed| {
        let (mut config, mut rng) = (config("loss=2%"), fastrand::Rng::with_seed(seed));
        config.capture = Some(path.into());
        let mut driver = Driver::start(seed, config, Some([EMULATED; 2]));
        for _ in 0..8 {
            let choices = [(); 16].map(|()| rng.u8(..) * u8::from(rng.u8(..3) > 0));
            driver.post(&mut Script(&choices));
            driver.run(50);
        }
        driver
    };
    // The file would start afresh if no NIC had it open.
    let _first = run(0);
    (1..3000).map(run).for_each(drop);
}

/// Says whether the ICRC is to be made right again.
fn rewrite(script: &mut Script<'_>, datagram: &mut Vec<u8>) -> bool {
    let len = datagram.len();
    match script.below(8) {
        0 => *datagram = script.bytes(64).into(),
        1 => datagram.resize(script.pick(&[0, 15, 16, len / 2, len + 4, 4200, 65_000]), 0),
        // Any opcode of RC, one that is none, or one of the two for masked atomics.
        2 if len > 0 => {
            datagram[0] = match script.byte() % 0x18 {
                masked @ 0x16.. => masked - 0x16 + 0xc0,
                standard => standard,
            }
        }
        // The queue pair, or the sequence number.
        3 | 4 if len > 11 => {
            let at = script.pick(&[7, 11, 11, 10]);
            datagram[at] = datagram[at].wrapping_add(script.byte() % 8).wrapping_sub(4);
        }
        _ => script.damage(&mut datagram[..len.min(48)]),
    }
    script.below(8) < 7
}

/// Gives the number of datagrams that were rewritten.
pub fn faulty_network(input: &[u8]) -> usize {
    let mut script = Script(input);
    let (seed, peer) = (script.byte(), script.pick(&[EMULATED, CARD]));
    let plan = script.pick(&["", "duplicate=20%,reorder=20%/20us"]);
    let (mut driver, mut rewritten) = (start(seed.into(), peer, plan), 0);
    for _ in 0..MAX_ACTIONS {
        if script.is_over() {
            break;
        }
        match script.below(8) {
            0..=2 => driver.post(&mut script),
            3 => driver.simulation.pass(Duration::from_micros(script.pick(&[50, 2000]))),
            _ => {
                driver.run(script.pick(&[1, 2, 3, 20]));
                driver.simulation.tamper_with_network(|datagram| {
                    let is_chosen = script.flag();
                    rewritten += usize::from(is_chosen);
                    is_chosen && rewrite(&mut script, datagram)
                });
            }
        }
    }
    driver.run(300);
    rewritten
}

#[cfg(test)]
mod tests {
    use tagwire_emulator::Fault;
    use tagwire_hal::Device;
    use tagwire_ring::codes::{key_flag, key_mask, key_right, syndrome};
    use tagwire_ring::wqe::{
        Atomic, BLOCK, DataSegment, KeyChange, ListAction, MAX_BYTES, Operation, RemoteSegment,
        Request, Writer,
    };

    use super::*;

    /// Posts on the first queue pair, with `len` bytes at `offset` in the data.
    fn post(driver: &mut Driver, operation: Operation, offset: u64, len: u32) {
        post_on(driver, 0, operation, offset, len);
    }

    fn post_on(driver: &mut Driver, pair: usize, operation: Operation, offset: u64, len: u32) {
        let mut bytes = [0; MAX_BYTES];
        let request = Request { operation, signalled: false, fenced: false };
        let mut writer = Writer::new(&mut bytes, &request);
        writer.pointer(DataSegment::new(
            driver.objects.data.0 + offset,
            len,
            driver.objects.keys[0],
        ));
        if let Operation::ChangeKey(change) = operation {
            (1..change.entries).for_each(|_| writer.pointer(DataSegment::new(0, 0, 0)));
        }
        let (heading, blocks) = writer.finish(driver.objects.pairs[pair].0, driver.heads[pair]);
        driver.ring(pair, heading, &bytes[..blocks * BLOCK]);
    }

    fn remote(driver: &Driver, offset: u64) -> RemoteSegment {
        RemoteSegment::new(driver.objects.data.0 + offset, driver.objects.keys[0])
    }

    fn word(driver: &Driver, offset: u64) -> u64 {
        u64::from_ne_bytes(driver.arena.read(driver.objects.data.0 + offset).unwrap())
    }

    #[test]
    fn atomics_happen_once_and_reads_come_whole_whatever_the_network_does() {
        const RESULTS: u64 = 64;
        const SOURCE: u64 = 1024;
        const COPY: u64 = 8192;
        for (seed, peer) in (0..8).zip([EMULATED, CARD].into_iter().cycle()) {
            let plan = format!("loss=5%,duplicate=20%/300us,reorder=5%/20us,seed={seed}");
            let mut driver = start(seed, peer, &plan);
            let (data, one) = (driver.objects.data.0, Atomic::FetchAdd(1));
            for round in 0..100 {
                let source: [u8; 5000] = std::array::from_fn(|at| (at as u64 / 7 + round) as u8);
                driver.arena.write(data + SOURCE, &source);
                let (add, read) = (remote(&driver, 0), remote(&driver, SOURCE));
                (0..3).for_each(|nth| {
                    post(&mut driver, Operation::Atomic(add, one), RESULTS + 8 * nth, 8)
                });
                post(&mut driver, Operation::Read(read), COPY, 5000);
                let is_done = |_| {
                    (driver.simulation.step(), driver.arena.read(data + COPY) == Some(source)).1
                };
                assert!((0..100_000).any(is_done), "seed {seed}: the READ never ended");
                let found = [0, RESULTS, RESULTS + 8, RESULTS + 16].map(|at| word(&driver, at));
                assert_eq!(found, [3, 0, 1, 2].map(|more| 3 * round + more), "seed {seed}");
            }
            let nic = driver.arena.device.inspector();
            let faults = [Fault::Loss, Fault::Duplicate, Fault::Reorder];
            assert!(faults.iter().all(|&fault| nic.injected(fault) > 20), "seed {seed}");
        }
    }

    fn settle(driver: &Driver) {
        (0..1000).for_each(|_| driver.simulation.pass(Duration::from_millis(1)));
    }

    #[test]
    fn an_atomic_reaches_its_word_through_a_window() {
        use key_mask::{A, FREE, LEN, START_ADDR};
        let mut driver = start(1, EMULATED, "none");
        let (key, start) = (driver.objects.keys[3], 1 << 40);
        let bind = KeyChange {
            key,
            flags: key_flag::INLINE,
            mask: FREE | LEN | START_ADDR | A,
            rights: key_right::ATOMIC,
            start,
            len: 64,
            entries: KeyChange::ENTRY_GROUP,
            ..KeyChange::default()
        };
        post_on(&mut driver, 8, Operation::ChangeKey(bind), 512, 64);
        settle(&driver);
        post(
            &mut driver,
            Operation::Atomic(RemoteSegment::new(start + 8, key), Atomic::FetchAdd(5)),
            0,
            8,
        );
        settle(&driver);
        assert_eq!(word(&driver, 520), 5);
    }

    #[test]
    fn a_list_operation_behind_a_lost_packet_is_carried_out_once() {
        let mut driver = start(1, EMULATED, "loss@1");
        let write = Operation::Write(remote(&driver, 0));
        post_on(&mut driver, 4, write, 64, 8);
        let append = ListAction::Append { next: 1, tag: 0, mask: 0 };
        post_on(&mut driver, 4, Operation::List(append, None), 128, 8);
        settle(&driver);
        let nic = driver.arena.device.inspector();
        assert_eq!((nic.traffic().retransmitted, nic.audit().breaches), (1, 0));
    }

    #[test]
    fn a_silent_card_gets_its_retries_and_a_silent_emulator_ten_minutes() {
        for (peer, expected) in [(CARD, 0.008..0.05), (EMULATED, 600.0..700.0)] {
            let mut driver = start(1, peer, "loss=100%");
            let (write, began) = (Operation::Write(remote(&driver, 0)), driver.arena.device.now());
            post(&mut driver, write, 64, 8);
            let failure =
                || driver.arena.read::<64>(driver.objects.cq.1).filter(|cqe| cqe[55] != 0);
            while failure().is_none()
                && driver.arena.device.now() - began < Duration::from_secs(1000)
            {
                driver
                    .simulation
                    .pass((driver.arena.device.now() - began).min(Duration::from_secs(1)) / 100);
            }
            assert_eq!(failure().map(|cqe| cqe[55]), Some(syndrome::TRANSPORT_RETRY_EXC_ERR));
            let waited = (driver.arena.device.now() - began).as_secs_f64();
            assert!(expected.contains(&waited), "{peer}: {waited} s");
            let tries = driver.arena.device.inspector().injected(Fault::Loss);
            assert!(peer == EMULATED || tries == 8, "{tries} tries");
        }
    }
}
