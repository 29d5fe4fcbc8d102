//! Summarises the repeats of a configuration at each size, and decides when two configurations differ.

use std::collections::BTreeMap;

use outboard_proto::Collective;

use super::{Configuration, Measurement, SavedRun};
use crate::measure::Figures;

/// A difference under this counts as noise, however well it repeats.
pub const MIN_RATIO: f64 = 1.05;
/// With fewer repeats, their ranges would often miss each other by chance.
pub const MIN_REPEATS: usize = 3;

/// One of the figures.
pub struct Metric {
    pub name: &'static str,
    pub meaning: &'static str,
    pub unit: Unit,
    pub read: fn(&Figures) -> Option<f64>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Unit {
    Microseconds,
    GigabytesPerSecond,
    Percent,
    Times,
}

const fn time(name: &'static str, meaning: &'static str, read: fn(&Figures) -> Option<f64>) -> Metric {
    Metric { name, meaning, unit: Unit::Microseconds, read }
}

pub const LATENCY: Metric =
    time("Latency", "Post, then wait at once: the median. Lower is better.", |f| Some(f.time_us));
pub const TAIL: Metric =
    time("Tail latency", "Post, then wait at once: the 99th percentile. Lower is better.", |f| {
        Some(f.time_p99_us)
    });
pub const HOST_CPU: Metric =
    time("Host CPU", "What one overlapped collective takes from a rank. Lower is better.", |f| f.host_cpu_us);
pub const STEP: Metric =
    time("Step time", "Post, do a fixed amount of work, wait. Lower is better.", |f| f.step_us);
pub const LATE_STEP: Metric =
    time("Late step", "The others' step, while one rank is late by its work. Lower is better.", |f| {
        f.late_step_us
    });
pub const BANDWIDTH: Metric = Metric {
    name: "Bus bandwidth",
    meaning: "Bytes over latency, scaled to what each rank sends. Higher is better.",
    unit: Unit::GigabytesPerSecond,
    read: |f| Some(f.busbw_gb_per_s),
};
pub const OVERLAP: Metric = Metric {
    name: "Overlap",
    meaning: "How much went on while the ranks slept. A slow configuration can score 100%.",
    unit: Unit::Percent,
    read: |f| f.overlap_pct,
};
pub const STEP_OVER_WORK: Metric = Metric {
    name: "Step time over its work",
    meaning: "At 1× the collective is wholly hidden behind the work. Lower is better.",
    unit: Unit::Times,
    read: |f| Some(f.step_us? / f.work_us.filter(|&work| work > 0.0)?),
};

/// Up to three significant digits, with no exponent.
pub fn digits(value: f64) -> String {
    let decimals = if value > 0.0 { (2.0 - value.log10().floor()).clamp(0.0, 6.0) as usize } else { 0 };
    let text = format!("{value:.decimals$}");
    if decimals > 0 { text.trim_end_matches('0').trim_end_matches('.').into() } else { text }
}

impl Unit {
    pub fn format(self, value: f64) -> String {
        let (scale, unit) = match self {
            Self::Microseconds if value >= 999_500.0 => (1e-6, " s"),
            Self::Microseconds if value >= 999.5 => (1e-3, " ms"),
            Self::Microseconds => (1.0, " µs"),
            Self::GigabytesPerSecond if value < 0.9995 && value != 0.0 => (1e3, " MB/s"),
            Self::GigabytesPerSecond => (1.0, " GB/s"),
            Self::Percent => (1.0, "%"),
            Self::Times => (1.0, "×"),
        };
        format!("{}{unit}", digits(value * scale))
    }
}

/// One figure over the repeats.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Spread {
    pub least: f64,
    pub median: f64,
    pub most: f64,
    pub repeats: usize,
}

/// How one time or cost compares with another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Comparison {
    Win,
    Loss,
    Noise,
    /// There are too few repeats to say.
    Unknown,
}

impl Spread {
    pub fn of(mut values: Vec<f64>) -> Option<Self> {
        values.sort_by(f64::total_cmp);
        let (least, most, repeats) = (*values.first()?, *values.last()?, values.len());
        Some(Self { least, median: (values[(repeats - 1) / 2] + values[repeats / 2]) / 2.0, most, repeats })
    }

    /// The speed-up of this figure over `other`.
    pub fn gain_over(&self, other: &Self) -> f64 {
        const NANOSECOND: f64 = 1e-3;
        other.median.max(NANOSECOND) / self.median.max(NANOSECOND)
    }

    /// Compares two figures. One wins if its median is clearly lower and each of its repeats is below all of the
    /// other's.
    pub fn against(&self, other: &Self) -> Comparison {
        match self.gain_over(other) {
            _ if self.repeats.min(other.repeats) < MIN_REPEATS => Comparison::Unknown,
            gain if gain >= MIN_RATIO && self.most < other.least => Comparison::Win,
            gain if gain <= 1.0 / MIN_RATIO && self.least > other.most => Comparison::Loss,
            _ => Comparison::Noise,
        }
    }
}

/// The verified results of one configuration for one collective.
pub struct Series<'a> {
    pub run: &'a SavedRun,
    pub run_index: usize,
    pub configuration: &'a Configuration,
    pub sizes: BTreeMap<u64, Vec<&'a Measurement>>,
}

impl<'a> Series<'a> {
    /// The series that have at least one result, in the order of the runs and their configurations.
    pub fn all(runs: &'a [SavedRun], collective: Collective) -> Vec<Self> {
        let mut all = Vec::new();
        for (run_index, run) in runs.iter().enumerate() {
            let empty = |configuration| Self { run, run_index, configuration, sizes: BTreeMap::new() };
            let mut own: Vec<Self> = run.configurations.iter().map(empty).collect();
            for one in
                run.measurements.iter().filter(|one| one.collective == collective && one.figures.verified)
            {
                own[one.configuration].sizes.entry(one.bytes).or_default().push(one);
            }
            all.extend(own.into_iter().filter(|series| !series.sizes.is_empty()));
        }
        all
    }

    pub fn at(&self, bytes: u64, metric: &Metric) -> Option<Spread> {
        Spread::of(self.sizes.get(&bytes)?.iter().filter_map(|one| (metric.read)(&one.figures)).collect())
    }

    pub fn points(&self, metric: &Metric) -> Vec<(u64, Spread)> {
        self.sizes.keys().filter_map(|&bytes| Some((bytes, self.at(bytes, metric)?))).collect()
    }

    /// The run and the fabric. Progress modes are compared within one setting.
    pub fn setting(&self) -> (usize, Option<&'a str>) {
        (self.run_index, self.configuration.fabric.as_deref())
    }

    /// Its fabric, and its run if there are several.
    pub fn place(&self, runs: &[SavedRun]) -> String {
        let run = (runs.len() > 1).then(|| run_name(runs, self.run_index));
        match (&self.configuration.fabric, run) {
            (Some(fabric), Some(run)) => format!("{fabric} ({run})"),
            (fabric, run) => fabric.clone().or(run).unwrap_or_default(),
        }
    }
}

/// A name that no other run has.
pub fn run_name(runs: &[SavedRun], index: usize) -> String {
    let title = runs[index].title();
    if runs.iter().filter(|run| run.title() == title).count() > 1 {
        format!("{title} #{}", index + 1)
    } else {
        title
    }
}

/// In the order in which they were measured.
pub fn collectives(runs: &[SavedRun]) -> Vec<Collective> {
    crate::flags::distinct(runs.iter().flat_map(|run| &run.measurements).map(|one| one.collective))
}
