//! Chooses which configurations to compare, and puts the result into words. The subject of a comparison is the
//! configuration being judged, and its rivals are the baselines.

use std::collections::BTreeMap;
use std::fmt::Write;

use outboard_proto::{Collective, format_bytes};

use super::results::by_memory;
use super::series::{self, HOST_CPU, LATE_STEP, LATENCY, Metric, STEP, TAIL};
use super::{BenchMode, Comparison, SavedRun, Series, setup};
use crate::words::printable;

/// The figures that can be compared across runs and fabrics. Step times cannot, because each run chooses its own amount
/// of computing.
const BETWEEN_SETTINGS: &[&Metric] = &[&LATENCY, &TAIL];
const WITHIN_A_SETTING: &[&Metric] = &[&STEP, &LATE_STEP, &LATENCY, &HOST_CPU];

/// How the subject did at one size.
#[derive(Clone, Copy)]
pub struct SizeResult {
    pub outcome: Comparison,
    /// The rival's figure over the subject's.
    pub gain: f64,
}

/// One configuration against another, for one collective.
pub struct Verdict {
    pub collective: Collective,
    /// Names the two configurations and where they ran.
    pub title: String,
    subject: String,
    /// The result at each size, for each metric. The first metric decides the verdict.
    pub figures: Vec<(&'static Metric, BTreeMap<u64, SizeResult>)>,
}

/// The subject against whichever of `rivals` is best at each size.
fn cells(subject: &Series, rivals: &[&Series], metric: &Metric) -> BTreeMap<u64, SizeResult> {
    let cell = |(bytes, own): (u64, series::Spread)| {
        let rivals = rivals.iter().filter_map(|rival| rival.at(bytes, metric));
        let best = rivals.min_by(|a, b| a.median.total_cmp(&b.median))?;
        Some((bytes, SizeResult { outcome: own.against(&best), gain: own.gain_over(&best) }))
    };
    subject.points(metric).into_iter().filter_map(cell).collect()
}

pub fn verdicts(runs: &[SavedRun]) -> Vec<Verdict> {
    by_memory(runs).iter().flat_map(|runs| verdicts_on_one_memory(runs)).collect()
}

fn verdicts_on_one_memory(runs: &[SavedRun]) -> Vec<Verdict> {
    let mut verdicts = Vec::new();
    for collective in series::collectives(runs) {
        let all = Series::all(runs, collective);
        let of = |mode: BenchMode| all.iter().filter(move |series| series.configuration.progress == mode);
        let mut add =
            |title: String, name: &str, subject, rivals: &[&Series], metrics: &[&'static Metric]| {
                let mut figures: Vec<_> =
                    metrics.iter().map(|&metric| (metric, cells(subject, rivals, metric))).collect();
                figures.retain(|(_, cells)| !cells.is_empty());
                if !figures.is_empty() {
                    let title = format!("{title}, in {}", runs[0].buffers.describe());
                    verdicts.push(Verdict { collective, title, subject: name.into(), figures });
                }
            };

        for offload in of(BenchMode::Offload) {
            let beside = |mode| of(mode).find(|series| series.setting() == offload.setting());
            if let Some(rival) = beside(BenchMode::Host).or_else(|| beside(BenchMode::Thread)) {
                let title = format!(
                    "offload against {}, on {}",
                    rival.configuration.progress.describe(),
                    offload.place(runs)
                );
                add(title, "Offload", offload, &[rival], WITHIN_A_SETTING);
            }
        }
        for run_index in 0..runs.len() {
            let here = |mode| of(mode).find(|series| series.run_index == run_index);
            let rivals: Vec<_> =
                [BenchMode::Mpi, BenchMode::MpiBlocking].into_iter().filter_map(here).collect();
            if let Some((subject, rival)) =
                here(BenchMode::MpiLayer).or(here(BenchMode::Offload)).zip(rivals.first())
            {
                let library = rival.configuration.library.as_deref().unwrap_or("MPI");
                let (mode, place) = (subject.configuration.progress.describe(), subject.place(runs));
                add(
                    format!("{mode} on {place} against {library}"),
                    "Offload",
                    subject,
                    &rivals,
                    WITHIN_A_SETTING,
                );
            }
        }
        if let Some(mode) = [BenchMode::Offload, BenchMode::Host, BenchMode::Thread]
            .into_iter()
            .find(|&mode| of(mode).count() > 1)
        {
            for (index, subject) in of(mode).enumerate() {
                if let Some(first) = of(mode).take(index).find(|first| first.run.ranks == subject.run.ranks) {
                    let place = subject.place(runs);
                    let title = format!("{place} against {}, with {}", first.place(runs), mode.describe());
                    add(title, &format!("Fabric {place}"), subject, &[first], BETWEEN_SETTINGS);
                }
            }
        }
    }
    verdicts
}

/// Formats a ratio of at least 1, with fewer decimals as it grows.
pub fn times(ratio: f64) -> String {
    let decimals = usize::from(ratio < 9.95) + usize::from(ratio < 1.095);
    format!("{ratio:.decimals$}")
}

impl Verdict {
    /// The sizes with an outcome, and the range of their ratios, in words.
    fn wherever(&self, outcome: Comparison) -> Option<(String, String)> {
        let cells: Vec<(u64, SizeResult)> =
            self.figures[0].1.iter().map(|(&bytes, &cell)| (bytes, cell)).collect();
        let (smallest, largest) = (cells[0].0, cells[cells.len() - 1].0);
        let stretches =
            cells.chunk_by(|a, b| a.1.outcome == b.1.outcome).filter(|same| same[0].1.outcome == outcome);
        let places: Vec<String> = stretches
            .map(|same| match (same[0].0, same[same.len() - 1].0) {
                (from, to) if from == to => format!("at {}", format_bytes(from)),
                (from, to) if (from, to) == (smallest, largest) => "at every size".into(),
                (from, to) if to == largest => format!("from {}", format_bytes(from)),
                (from, to) if from == smallest => format!("up to {}", format_bytes(to)),
                (from, to) => format!("from {} to {}", format_bytes(from), format_bytes(to)),
            })
            .collect();
        let ratios = cells.iter().filter(|(_, cell)| cell.outcome == outcome);
        let ratios = series::Spread::of(ratios.map(|(_, cell)| cell.gain.max(1.0 / cell.gain)).collect())?;
        let (least, most) = (times(ratios.least), times(ratios.most));
        Some((places.join(" and "), if least == most { least } else { format!("{least} to {most}") }))
    }

    /// The verdict in words. The first sentence says whether the subject wins and from what size, and the list has the
    /// details.
    pub fn sentences(&self) -> (String, Vec<String>) {
        let (subject, (deciding, cells)) = (&self.subject, &self.figures[0]);
        let what = if deciding.name == STEP.name { "a step" } else { "the collective" };
        if cells.values().all(|cell| cell.outcome == Comparison::Unknown) {
            let remedy = format!("It takes {} repeats to tell a difference from noise.", series::MIN_REPEATS);
            return ("There are too few repeats for a verdict.".into(), vec![remedy]);
        }
        let headline = match self.wherever(Comparison::Win) {
            Some((sizes, ratio)) => format!("{subject} wins {sizes}: {what} is {ratio} times as fast."),
            None if self.wherever(Comparison::Loss).is_none() => "The result is inconclusive.".into(),
            None => format!("{subject} wins at no size that was measured."),
        };
        let loss = |(sizes, ratio)| format!("It loses {sizes}, where {what} takes {ratio} times as long.");
        let mut rest: Vec<String> = self.wherever(Comparison::Loss).map(loss).into_iter().collect();
        rest.extend(
            self.wherever(Comparison::Noise)
                .map(|(sizes, _)| format!("The difference is within noise {sizes}.")),
        );
        rest.extend(
            self.wherever(Comparison::Unknown)
                .map(|(sizes, _)| format!("There are too few repeats {sizes}.")),
        );
        let host_cpu = self.figures.iter().find(|(metric, _)| metric.name == HOST_CPU.name);
        if let Some((&bytes, cell)) = host_cpu.and_then(|(_, cells)| cells.last_key_value())
            && cell.outcome == Comparison::Win
        {
            rest.push(format!(
                "At {} it takes {} times less host CPU.",
                format_bytes(bytes),
                times(cell.gain)
            ));
        }
        (headline, rest)
    }
}

/// The verdicts and what qualifies them, for a terminal.
pub fn summary(runs: &[SavedRun]) -> String {
    let mut text = String::new();
    for verdict in verdicts(runs) {
        let (headline, rest) = verdict.sentences();
        let _ = writeln!(text, "{}: {}\n  {headline}", verdict.collective, verdict.title);
        rest.iter().for_each(|sentence| text += &format!("  {sentence}\n"));
    }
    for caveat in setup::caveats(runs) {
        let _ = writeln!(text, "{}. {}", caveat.label, caveat.text);
    }
    text.lines().map(|line| printable(line) + "\n").collect()
}
