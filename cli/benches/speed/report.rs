//! Figures, their spreads, and whether they meet their targets.

use std::fmt;

use serde::Serialize;

#[derive(Clone, Copy, Debug, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Target {
    AtMost(f64),
    AtLeast(f64),
    /// It is only reported.
    None,
}

impl Target {
    /// Whether `value` meets it, and the words for it.
    fn judge(self, value: f64) -> (bool, String) {
        match self {
            Self::AtMost(most) => (value <= most, format!("at most {most}: ")),
            Self::AtLeast(least) => (value >= least, format!("at least {least}: ")),
            Self::None => (true, String::new()),
        }
    }
}

/// The median and the quartiles.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Spread {
    pub low: f64,
    pub median: f64,
    pub high: f64,
    samples: usize,
}

/// The value that `percent` of `values` do not exceed.
pub fn percentile(values: &mut [f64], percent: usize) -> f64 {
    values.sort_by(f64::total_cmp);
    values[(values.len() * percent).div_ceil(100) - 1]
}

impl Spread {
    pub fn of(values: impl IntoIterator<Item = f64>) -> Self {
        let mut values: Vec<_> = values.into_iter().collect();
        let [low, median, high] = [25, 50, 75].map(|percent| percentile(&mut values, percent));
        Self { low, median, high, samples: values.len() }
    }
}

/// Three significant digits, or all of the whole number.
fn rounded(value: f64) -> String {
    let decimals = (2.0 - value.abs().log10().floor()).clamp(0.0, 4.0) as usize;
    format!("{value:.0$}", if value == 0.0 { 0 } else { decimals })
}

impl fmt::Display for Spread {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [low, median, high] = [self.low, self.median, self.high].map(rounded);
        f.pad(&if self.samples == 1 { median } else { format!("{median} ({low} to {high})") })
    }
}

#[derive(Serialize)]
struct Figure {
    section: &'static str,
    name: String,
    /// What the target is for: the measurement, or the ratio of `terms`.
    value: Spread,
    #[serde(skip_serializing_if = "Option::is_none")]
    terms: Option<[Spread; 2]>,
    target: Target,
    met: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    aim: Option<Target>,
}

/// One line of a plot.
#[derive(Serialize)]
pub struct Curve {
    pub plot: &'static str,
    pub transport: &'static str,
    pub points: Vec<(f64, Spread)>,
}

#[derive(Default, Serialize)]
pub struct Report {
    #[serde(skip)]
    section: &'static str,
    figures: Vec<Figure>,
    pub curves: Vec<Curve>,
}

impl Report {
    pub fn begin(&mut self, section: &'static str, title: &str) {
        self.section = section;
        println!("\n{title}");
    }

    pub fn misses(&self) -> usize {
        self.figures.iter().filter(|figure| !figure.met).count()
    }

    pub fn value(&mut self, name: &str, samples: impl IntoIterator<Item = f64>, target: Target) {
        self.add(name, Spread::of(samples), None, target);
    }

    /// The median ratio over pairs of neighbouring runs, because a shared machine drifts.
    pub fn ratio(&mut self, name: &str, pairs: &[[f64; 2]], target: Target) {
        let terms = [0, 1].map(|side| Spread::of(pairs.iter().map(|pair| pair[side])));
        self.add(name, Spread::of(pairs.iter().map(|[a, b]| a / b)), Some(terms), target);
    }

    /// Gives the last figure a second target, which it may miss.
    pub fn aim(&mut self, aim: Target) {
        let figure = self.figures.last_mut().expect("an aim follows its figure");
        figure.aim = Some(aim);
        let (met, bound) = aim.judge(figure.value.median);
        println!("{:105}aim: {bound}{}", "", if met { "met" } else { "not met" });
    }

    fn add(&mut self, name: &str, value: Spread, terms: Option<[Spread; 2]>, target: Target) {
        let (met, bound) = target.judge(value.median);
        let verdict = match met {
            true if bound.is_empty() => "",
            true => "met",
            false => "MISSED",
        };
        let division = terms.map_or(String::new(), |[top, bottom]| {
            format!("{} / {} =", rounded(top.median), rounded(bottom.median))
        });
        let line = format!("  {name:62} {division:>19} {value:24} {bound}{verdict}");
        println!("{}", line.trim_end());
        let (section, name) = (self.section, name.into());
        self.figures.push(Figure { section, name, value, terms, target, met, aim: None });
    }
}
