//! Latency and bandwidth by size, and latency by depth, beside the other transports.

use std::path::Path;

use anyhow::Result;
use plotters::prelude::*;

use crate::mpi::Transport;
use crate::report::{Curve, Report, Spread, Target};

const ROUNDS: usize = 5;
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
            curves.iter().for_each(|curve| report_steepest_step(curve, report));
        }
        report.curves.extend(curves);
    }
    Ok(())
}

/// A cliff is where the time of a message grows faster than its size.
fn report_steepest_step(Curve { plot, transport, points }: &Curve, report: &mut Report) {
    let time_per_byte = |(size, spread): (f64, Spread)| match *plot {
        "latency" => spread.median / size,
        _ => 1.0 / spread.median,
    };
    let steps = points.windows(2).map(|two| (time_per_byte(two[1]) / time_per_byte(two[0]), two));
    if let Some((step, two)) = steps.max_by(|a, b| a.0.total_cmp(&b.0)) {
        let name =
            format!("{transport}'s {plot}: worst step per byte, {} to {}", two[0].0, two[1].0);
        report.value(&name, [step], Target::None);
    }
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
