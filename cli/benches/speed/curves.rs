//! Latency and bandwidth by size, and latency by depth, beside the other transports.

use std::path::Path;

use anyhow::Result;
use plotters::prelude::*;

use crate::mpi::Transport;
use crate::report::{Curve, Report, Spread, Target};

const ROUNDS: usize = 9;
const DEPTHS: [u32; 5] = [1, 10, 100, 1000, 10_000];
const COLOURS: [RGBColor; 3] = [RGBColor(213, 94, 0), RGBColor(0, 114, 178), RGBColor(0, 158, 115)];

struct Plot {
    name: &'static str,
    title: &'static str,
    axes: [&'static str; 2],
}

const PLOTS: [Plot; 3] = [
    Plot { name: "latency", title: "Latency", axes: ["bytes", "half a round trip, µs"] },
    Plot { name: "bandwidth", title: "Bandwidth", axes: ["bytes", "MiB/s"] },
    Plot {
        name: "depth",
        title: "Latency behind posted receives, half of them any-source",
        axes: ["receives", "half a round trip, µs"],
    },
];

/// One run's points for each of [`PLOTS`].
type Run = [Vec<(f64, f64)>; 3];

fn run(folder: &Path, transport: Transport) -> Result<Run> {
    let sweep = transport.run(folder, "sweep")?;
    let by_size = |key| anyhow::Ok(sweep.all("bytes")?.into_iter().zip(sweep.all(key)?).collect());
    let at_depth = |depth| {
        let output = transport.run(folder, &format!("mpi_probe depth {depth}"))?;
        Ok((f64::from(depth), output.last("us")?))
    };
    let by_depth = DEPTHS.into_iter().map(at_depth).collect::<Result<_>>()?;
    Ok([by_size("us")?, by_size("mib_per_s")?, by_depth])
}

pub fn measure(folder: &Path, report: &mut Report) -> Result<()> {
    let mut runs = Transport::ALL.map(|_| Vec::new());
    for _ in 0..ROUNDS {
        for (transport, runs) in Transport::ALL.into_iter().zip(&mut runs) {
            runs.push(run(folder, transport)?);
        }
    }
    for (number, plot) in PLOTS.iter().enumerate() {
        let curve = |(transport, runs): (Transport, &Vec<Run>)| {
            let spread = |at: usize| Spread::of(runs.iter().map(|run| run[number][at].1));
            let points = runs[0][number].iter().enumerate().map(|(at, &(x, _))| (x, spread(at)));
            Curve { plot: plot.name, transport: transport.name(), points: points.collect() }
        };
        let curves: Vec<_> = Transport::ALL.into_iter().zip(&runs).map(curve).collect();
        draw(plot, &curves, &folder.join(format!("{}.svg", plot.name)))?;
        if plot.name != "depth" {
            for (curve, runs) in curves.iter().zip(&runs) {
                report_steepest_step(curve, runs.iter().map(|run| &run[number][..]), report);
            }
        }
        report.curves.extend(curves);
    }
    Ok(())
}

/// A cliff is where the time of a message grows faster than its size. The medians say where the
/// steepest is, and each of the `runs` then gives its height.
fn report_steepest_step<'a>(
    Curve { plot, transport, points }: &Curve,
    runs: impl Iterator<Item = &'a [(f64, f64)]>,
    report: &mut Report,
) {
    let time_per_byte = |(size, value): (f64, f64)| match *plot {
        "latency" => value / size,
        _ => 1.0 / value,
    };
    let step = |run: &[(f64, f64)], at: usize| time_per_byte(run[at]) / time_per_byte(run[at - 1]);
    let medians = Vec::from_iter(points.iter().map(|(size, spread)| (*size, spread.median)));
    let steepest =
        (1..medians.len()).max_by(|&a, &b| step(&medians, a).total_cmp(&step(&medians, b)));
    let Some(at) = steepest else { return };
    let (from, to) = (medians[at - 1].0, medians[at].0);
    let name = format!("{transport}'s {plot}: worst step per byte, {from} to {to}");
    let is_ours = *transport == Transport::Tagwire.name();
    let target = if is_ours { Target::AtMost(1.25) } else { Target::None };
    report.value(&name, [step(&medians, at)], target);
    is_ours.then(|| report.aim(Target::AtMost(1.1)));
    report.value("  that step, run by run", runs.map(|run| step(run, at)), Target::None);
}

fn short(value: &f64) -> String {
    match *value as u64 {
        whole @ 1_000_000.. => format!("{}M", whole / 1_000_000),
        whole @ 1000.. => format!("{}k", whole / 1000),
        _ => format!("{}", *value as f32),
    }
}

fn draw(plot: &Plot, curves: &[Curve], path: &Path) -> Result<()> {
    let range = |value: fn(&(f64, Spread)) -> f64| {
        let values = || curves.iter().flat_map(|curve| &curve.points).map(value);
        (values().fold(f64::MAX, f64::min) / 1.5..values().fold(0.0, f64::max) * 1.5).log_scale()
    };
    let page = SVGBackend::new(path, (720, 420)).into_drawing_area();
    page.fill(&WHITE)?;
    let mut chart = ChartBuilder::on(&page)
        .caption(plot.title, ("sans-serif", 20))
        .margin(12)
        .x_label_area_size(44)
        .y_label_area_size(60)
        .build_cartesian_2d(range(|point| point.0), range(|point| point.1.median))?;
    chart
        .configure_mesh()
        .max_light_lines(0)
        .label_style(("sans-serif", 15))
        .x_desc(plot.axes[0])
        .y_desc(plot.axes[1])
        .x_label_formatter(&short)
        .y_label_formatter(&short)
        .draw()?;
    for (curve, colour) in curves.iter().zip(COLOURS) {
        let (points, pen) = (curve.points.iter(), colour.stroke_width(2));
        chart
            .draw_series(LineSeries::new(points.map(|(x, spread)| (*x, spread.median)), pen))?
            .label(curve.transport)
            .legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], pen));
    }
    chart
        .configure_series_labels()
        .position(SeriesLabelPosition::UpperLeft)
        .label_font(("sans-serif", 15))
        .background_style(WHITE)
        .draw()?;
    Ok(page.present()?)
}
