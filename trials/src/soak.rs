//! One seeded run of three to eight endpoints under fault plans.

use std::time::Duration;

use fastrand::Rng;
use tagwire::Error;
use tagwire_emulator::{Fault, Inspector, Net};

use crate::World;
use crate::traffic::{Traffic, any_setup, conclude};

/// After these a NIC is of no more use.
const DEADLY: [Fault; 4] = [Fault::CommandHang, Fault::CqError, Fault::Fatal, Fault::Vanish];

/// What runs have done.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    /// How often each of [`Fault::ALL`] struck.
    pub injected: [u64; Fault::ALL.len()],
    /// Operations that were accepted, flushes aside.
    pub operations: u64,
    /// Operations that failed because their peer or their NIC had.
    pub failures: u64,
    /// Runs in which no fault may have been noticed, and none was.
    pub invisible: u64,
    /// Connections that were taken down to make room.
    pub evictions: u64,
    /// Calls that disconnected, reconnected or removed a peer.
    pub partings: u64,
    /// Endpoints that were killed, and replaced by new ones.
    pub restarts: u64,
    /// Differs if the completions, their order or their results do.
    pub digest: u32,
}

impl Tally {
    /// Adds the counts of other runs.
    pub fn add(&mut self, other: &Self) {
        self.injected.iter_mut().zip(other.injected).for_each(|(sum, count)| *sum += count);
        self.operations += other.operations;
        self.failures += other.failures;
        self.invisible += other.invisible;
        self.evictions += other.evictions;
        self.partings += other.partings;
        self.restarts += other.restarts;
    }

    fn count(&mut self, nic: &Inspector) {
        self.injected
            .iter_mut()
            .zip(Fault::ALL)
            .for_each(|(sum, &fault)| *sum += nic.injected(fault));
    }
}

/// Some of the faults that RC recovers from.
fn mild_faults(rng: &mut Rng, with_outage: bool) -> Vec<String> {
    let mut faults = vec![
        format!("loss={}%", rng.u8(1..=4)),
        format!("delay={}%/{}us", rng.u8(1..=20), 1 << rng.u8(..16)),
        format!("rnr={}%", rng.u8(1..=30)),
        format!("abort={}%", rng.u8(1..=20)),
        format!("stall@{}/{}ms", rng.u8(1..80), rng.u16(1..9000)),
        format!("slow-command={}%/{}us", rng.u8(1..=100), rng.u16(1..5000)),
    ];
    faults.extend([
        format!("duplicate={}%/{}us", rng.u8(1..=10), 1 << rng.u8(..14)),
        format!("reorder={}%/{}us", rng.u8(1..=10), 1 << rng.u8(..10)),
    ]);
    faults
        .extend(with_outage.then(|| format!("link-down@{}/{}ms", rng.u8(1..80), rng.u16(1..500))));
    faults.retain(|_| rng.bool());
    faults
}

/// One that users may notice.
fn grave_fault(rng: &mut Rng) -> String {
    let (packet, command, mapping) = (rng.u8(1..60), rng.u8(1..200), rng.u8(1..60));
    let moment = if rng.bool() { packet.to_string() } else { format!("{}ms", rng.u16(..2000)) };
    match rng.u8(..11) {
        0 => format!("command-error@{command}"),
        1 => format!("command-error={}%", rng.u8(1..=2)),
        2 => format!("command-hang@{command}"),
        3 => format!("cq-error@{moment}"),
        4 => format!("fatal@{moment}"),
        5 | 6 => format!("vanish@{moment}"),
        7 => format!("map-error@{mapping}"),
        8 => format!("map-error={}%", rng.u8(1..=8)),
        9 => format!("renumber@{moment}"),
        _ => format!("link-down@{moment}/{}ms", rng.u16(6000..24_000)),
    }
}

fn has_had(nic: &Inspector, faults: &[Fault]) -> bool {
    faults.iter().any(|&fault| nic.injected(fault) > 0)
}

/// Does the run that `seed` stands for. `tell` hears what each endpoint is like.
///
/// # Panics
/// On any breach.
pub fn run(seed: u64, mut tell: impl FnMut(&str)) -> Tally {
    let (mut rng, mut world, mut tally) =
        (Rng::with_seed(seed), World::new(seed), Tally::default());
    let count = rng.usize(3..=8);
    let mut victims: Vec<_> = (0..rng.usize(..3)).map(|_| rng.usize(..count.min(4))).collect();
    let mut long_outages = Vec::new();
    // On a network, endpoints with one address share memory and the others do not.
    let hosts = (rng.u8(..3) == 0).then(|| rng.usize(2..=count));
    let net_of = |who: usize| hosts.map(|hosts| Net::on(format!("10.0.0.{}", 1 + who % hosts)));
    while let who = world.endpoints.len()
        && who < count
    {
        let (mut config, builder) = any_setup(&mut rng);
        let grave = victims.contains(&who).then(|| grave_fault(&mut rng));
        let has_outage = grave.as_ref().is_some_and(|fault| fault.starts_with("link-down"));
        long_outages.extend(has_outage.then_some(who));
        let faults = [mild_faults(&mut rng, !has_outage), Vec::from_iter(grave)].concat();
        let plan = format!("seed={},{}", rng.u32(..), faults.join(","));
        config.faults = plan.parse().expect("a plan");
        config.net = net_of(who);
        config.net.iter().for_each(|net| tell(&format!("endpoint {who} is on {}", net.interface)));
        tell(&format!("endpoint {who}: emu:tags={},faults={}", config.tags, config.faults));
        if let Err((error, nic)) = world.add(config, builder) {
            let audit = nic.audit();
            assert!(victims.contains(&who), "{who} did not open: {error}");
            assert_eq!(audit.pages + audit.objects + audit.mappings, 0, "{audit:?} after {error}");
            victims.retain(|&victim| victim != who);
            long_outages.retain(|&victim| victim != who);
            tally.count(&nic);
        }
    }

    let mut traffic = Traffic::new(world, rng.fork());
    traffic.interleave(rng.usize(..200));
    if rng.u8(..8) == 0 {
        let quitter = rng.usize(..count);
        tell(&format!("endpoint {quitter} closes early"));
        traffic.world.begin_close(quitter, rng.usize(..200));
    }
    let quitters: Vec<_> = (0..count).filter(|&who| traffic.world.is_closing(who)).collect();
    if rng.u8(..8) == 0 {
        let killed = rng.usize(..count.min(4));
        tell(&format!("endpoint {killed} is killed, and starts again as endpoint {count}"));
        traffic.world.nics[killed].strike(Fault::Vanish);
        let (mut config, builder) = any_setup(&mut rng);
        config.net = net_of(killed);
        traffic.world.add(config, builder).map_err(|(error, _)| error).expect("a sound NIC opens");
        traffic.welcome();
        tally.restarts += 1;
    }
    traffic.interleave(rng.usize(50..200));
    tally.evictions = traffic.world.endpoints.iter().map(|it| it.stats().evictions).sum();
    tally.partings = traffic.partings() as u64;

    let dead = |world: &World, who: usize| has_had(&world.nics[who], &DEADLY);
    let upset = |world: &World, who: usize| {
        dead(world, who) || has_had(&world.nics[who], &[Fault::CommandError])
    };
    let harmed = |world: &World, who: usize| {
        upset(world, who)
            || quitters.contains(&who)
            || has_had(&world.nics[who], &[Fault::MapError, Fault::Renumber])
            || (long_outages.contains(&who) && has_had(&world.nics[who], &[Fault::LinkDown]))
    };
    // A send may wait out the connect timeout, and then a command that hangs as its peer is let go.
    traffic.world.patience = Duration::from_secs(150 + 60 + 10);
    conclude(&mut traffic, &harmed, &dead);

    let world = &traffic.world;
    for (who, nic) in world.nics.iter().enumerate() {
        // A NIC that has been reset under its driver takes late doorbells for mistakes.
        assert!(nic.audit().breaches == 0 || upset(world, who), "{who} broke a rule of its NIC");
        tally.count(nic);
    }
    let mut digest = crc32fast::Hasher::new();
    for &token in &world.ledger.history {
        let result = &world.record(token).expect("it has completed").result;
        let mut outcome = format!("{result:?}");
        // How many pages are mapped depends on where the heap has put each buffer.
        outcome.truncate(outcome.find("Memlock").unwrap_or(outcome.len()));
        digest.update(format!("{token} {outcome}").as_bytes());
        tally.failures += u64::from(matches!(result, Err(Error::Peer { .. } | Error::Device(_))));
    }
    let invisible = (tally.failures == 0 && (0..count).all(|who| !harmed(world, who))).into();
    Tally { operations: traffic.operations() as u64, invisible, digest: digest.finalize(), ..tally }
}
