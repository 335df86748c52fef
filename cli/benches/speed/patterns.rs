//! The shapes of traffic that applications have, against the better peer in each. Runs alternate.

use std::path::Path;

use anyhow::{Context, Result, ensure};

use crate::mpi::Transport;
use crate::report::{Report, Spread, Target};

const ROUNDS: usize = 7;

/// One pattern at one size, with its time in each round on each of [`Transport::ALL`].
struct Cell {
    name: String,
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
                        name: format!("{pattern}, {bytes} bytes"),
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
    let mut ratios = Vec::new();
    for cell in time_cells(folder)? {
        let (peer, pairs) = cell.against_better_peer();
        report.ratio(&format!("{}, us: ours / {}", cell.name, peer.name()), &pairs, Target::None);
        ratios.push((cell.name, Vec::from_iter(pairs.iter().map(|[ours, theirs]| ours / theirs))));
    }
    let mean = |round: usize| {
        let sum: f64 = ratios.iter().map(|(_, ratios)| ratios[round].ln()).sum();
        (sum / ratios.len() as f64).exp()
    };
    let name = format!("geometric mean of the {} cells", ratios.len());
    report.value(&name, (0..ROUNDS).map(mean), Target::None);

    let median = |ratios: &[f64]| Spread::of(ratios.iter().copied()).median;
    let worst = ratios.into_iter().max_by(|a, b| median(&a.1).total_cmp(&median(&b.1)));
    let (name, ratios) = worst.context("there are no cells")?;
    report.value(&format!("the worst cell: {name}"), ratios, Target::None);
    Ok(())
}
