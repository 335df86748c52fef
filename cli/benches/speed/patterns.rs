//! The shapes of traffic that applications have, against the better peer in each. Runs alternate.

use std::path::Path;

use anyhow::{Context, Result, ensure};

use crate::heat_map::{self, Tile};
use crate::mpi::Transport;
use crate::report::{Report, Spread, Target};

const ROUNDS: usize = 7;

/// One pattern at one size, with its time in each round on each of [`Transport::ALL`].
struct Cell {
    pattern: String,
    bytes: String,
    times: [Vec<f64>; 3],
}

impl Cell {
    /// The peer with the better median, and our time beside its time in each round.
    fn against_better_peer(&self) -> (Transport, Vec<[f64; 2]>) {
        let [ours, ob1, ucx] = &self.times;
        let median = |times: &[f64]| Spread::of(times.iter().copied()).median;
        let (peer, theirs) =
            if median(ob1) <= median(ucx) { (Transport::Ob1, ob1) } else { (Transport::Ucx, ucx) };
        (peer, ours.iter().zip(theirs).map(|(&ours, &theirs)| [ours, theirs]).collect())
    }
}

fn time_cells(folder: &Path) -> Result<Vec<Cell>> {
    let mut cells = Vec::new();
    for _ in 0..ROUNDS {
        for (side, transport) in Transport::ALL.into_iter().enumerate() {
            let output = transport.run(folder, "mpi_patterns")?;
            if cells.is_empty() {
                cells.extend(output.words("pattern").zip(output.words("bytes")).map(
                    |(pattern, bytes)| Cell {
                        pattern: pattern.into(),
                        bytes: bytes.into(),
                        times: Default::default(),
                    },
                ));
            }
            let times = output.all("us")?;
            ensure!(times.len() == cells.len(), "{} left out some cells", transport.name());
            cells.iter_mut().zip(times).for_each(|(cell, time)| cell.times[side].push(time));
        }
    }
    Ok(cells)
}

pub fn measure(folder: &Path, report: &mut Report) -> Result<()> {
    let (mut ratios, mut tiles) = (Vec::new(), Vec::new());
    let median = |ratios: &[f64]| Spread::of(ratios.iter().copied()).median;
    for cell in time_cells(folder)? {
        let (peer, pairs) = cell.against_better_peer();
        let name = format!("{}, {} bytes", cell.pattern, cell.bytes);
        report.ratio(&format!("{name}, us: ours / {}", peer.name()), &pairs, Target::None);
        let each = Vec::from_iter(pairs.iter().map(|[ours, theirs]| ours / theirs));
        tiles.push(Tile { row: cell.pattern, bytes: cell.bytes.parse()?, ratio: median(&each) });
        ratios.push((name, each));
    }
    heat_map::draw(&tiles, &folder.join("patterns.svg"))?;

    let mean = |round: usize| {
        let sum: f64 = ratios.iter().map(|(_, ratios)| ratios[round].ln()).sum();
        (sum / ratios.len() as f64).exp()
    };
    let name = format!("geometric mean of the {} cells", ratios.len());
    report.value(&name, (0..ROUNDS).map(mean), Target::AtMost(1.25));
    report.aim(Target::AtMost(0.9));

    let worst = ratios.into_iter().max_by(|a, b| median(&a.1).total_cmp(&median(&b.1)));
    let (name, ratios) = worst.context("there are no cells")?;
    report.value(&format!("the worst cell: {name}"), ratios, Target::AtMost(2.0));
    report.aim(Target::AtMost(1.3));
    Ok(())
}
