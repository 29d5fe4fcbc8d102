//! Works out what offload would save. All times here are sums over the ranks, as in the profile.

use std::collections::BTreeMap;
use std::fmt::Write;

use outboard_mpi_formats::{Form, Profile, ProfileRow, Route, Threshold, has_agreed_size};
use outboard_proto::{Collective, format_bytes};

use super::predictor::{CallShape, Cost, Predictor};
use super::sites;
use crate::report::Unit;
use crate::words::{plural, printable};

/// A saving below this share of the job counts as nothing.
const LEAST_GAIN: f64 = 0.01;
/// One collective in one form is not worth a rule unless it saves this share of the job.
const LEAST_GAIN_OF_A_RULE: f64 = 0.001;
/// A blocking call is worth rewriting if hiding it would save this share of the job.
const LEAST_GAIN_OF_A_REWRITE: f64 = 0.02;
/// The rows for which call sites are looked up and shown.
pub const SHOWN_ROWS: usize = 12;

pub struct Advice<'a> {
    pub profile: &'a Profile,
    /// The longest first.
    pub rows: Vec<RowAdvice<'a>>,
    /// The first one decides the verdict and the rules.
    pub forecasts: Vec<Forecast>,
}

pub struct RowAdvice<'a> {
    pub row: &'a ProfileRow,
    /// The call sites in words, for the first [`SHOWN_ROWS`] rows.
    pub sites: Vec<String>,
}

/// What one predictor expects under the best rules for it.
pub struct Forecast {
    pub predictor: Predictor,
    thresholds: BTreeMap<(Collective, Form), Threshold>,
    /// For each row, the cost of an offloaded call, if the row takes enough time to matter and the cost is known.
    costs: Vec<Option<Cost>>,
    /// For each row, the seconds that it saves. A rule may take in a row that loses, for the sake of others.
    pub savings: Vec<f64>,
}

/// How the job's time divides.
pub struct Breakdown {
    pub outside: f64,
    pub late: f64,
    pub offloadable: f64,
    pub offloaded: f64,
    pub unsupported: f64,
}

/// The time of a row's collectives themselves, without the waiting for late ranks.
pub fn own_seconds(row: &ProfileRow) -> f64 {
    row.seconds - row.late_seconds
}

/// The seconds that offloading a row would save. Computing between post and wait hides that much of each call.
fn saving(row: &ProfileRow, cost: Cost) -> f64 {
    let calls = row.calls as f64;
    own_seconds(row) - (calls * cost.elapsed - row.between_seconds).max(calls * cost.on_host)
}

/// A time for the reader.
pub fn duration(seconds: f64) -> String {
    Unit::Microseconds.format(seconds * 1e6)
}

impl Forecast {
    fn new(profile: &Profile, rows: &[RowAdvice], mut predictor: Predictor) -> Self {
        let mut groups = BTreeMap::<(Collective, Form), Vec<usize>>::new();
        for (index, RowAdvice { row, .. }) in
            rows.iter().enumerate().filter(|(_, one)| one.row.route != Route::Unsupported)
        {
            groups.entry((row.collective, row.form)).or_default().push(index);
        }
        let (mut thresholds, mut costs, mut savings) =
            (BTreeMap::new(), vec![None; rows.len()], vec![0.0; rows.len()]);
        for (key, group) in groups {
            let least_gain = LEAST_GAIN_OF_A_RULE * profile.seconds;
            // No predictor knows what packing costs, and it can be more than the whole call takes in MPI.
            let is_packed = group.iter().any(|&index| rows[index].row.packed);
            if !is_packed
                && group.iter().map(|&index| own_seconds(rows[index].row)).sum::<f64>() >= least_gain
            {
                group
                    .iter()
                    .for_each(|&index| costs[index] = predictor.cost(shape(profile, rows[index].row)));
            }
            // The profile does not show what MPI would take for calls that were offloaded, so those get no rule.
            if group.iter().any(|&index| rows[index].row.route == Route::Offloaded) {
                continue;
            }
            let offloaded_from = |least: u64| {
                let admitted = group.iter().filter(move |&&index| rows[index].row.size_class >= least);
                admitted.filter_map(|&index| Some((index, saving(rows[index].row, costs[index]?))))
            };
            let classes = group
                .iter()
                .map(|&index| if has_agreed_size(key.0) { rows[index].row.size_class } else { 0 });
            let gains =
                classes.map(|least| (least, offloaded_from(least).map(|(_, saved)| saved).sum::<f64>()));
            let best = gains.filter(|&(_, gain)| gain >= least_gain).max_by(|a, b| a.1.total_cmp(&b.1));
            if let Some((least, _)) = best {
                offloaded_from(least).for_each(|(index, saved)| savings[index] = saved);
            }
            thresholds.insert(key, best.map_or(Threshold::NEVER, |(least, _)| Threshold(least)));
        }
        Self { predictor, thresholds, costs, savings }
    }

    pub fn total(&self) -> f64 {
        self.savings.iter().sum()
    }
}

/// A communicator is taken to fill as few machines as it can.
fn shape(profile: &Profile, row: &ProfileRow) -> CallShape {
    let ranks_per_node = profile.ranks.div_ceil(profile.hosts).min(row.comm_size).max(1);
    let nodes = row.comm_size.div_ceil(ranks_per_node);
    CallShape { collective: row.collective, bytes: row.bytes / row.calls, nodes, ranks_per_node }
}

impl<'a> Advice<'a> {
    pub fn new(profile: &'a Profile, predictors: Vec<Predictor>) -> Self {
        let mut rows: Vec<_> = profile.rows.iter().map(|row| RowAdvice { row, sites: Vec::new() }).collect();
        rows.sort_by(|a, b| b.row.seconds.total_cmp(&a.row.seconds));
        let names = sites::describe(rows.iter().take(SHOWN_ROWS).flat_map(|one| &one.row.sites));
        let mut names = names.into_iter();
        rows.iter_mut()
            .take(SHOWN_ROWS)
            .for_each(|one| one.sites.extend(names.by_ref().take(one.row.sites.len())));
        let forecasts =
            predictors.into_iter().map(|predictor| Forecast::new(profile, &rows, predictor)).collect();
        Self { profile, rows, forecasts }
    }

    pub fn breakdown(&self) -> Breakdown {
        let rows = || self.profile.rows.iter();
        let own =
            |route| rows().filter(|row| row.route == route).fold(0.0, |sum, row| sum + own_seconds(row));
        Breakdown {
            // Threads can together spend more time in collectives than the job takes.
            outside: rows().fold(self.profile.seconds, |rest, row| rest - row.seconds).max(0.0),
            late: rows().fold(0.0, |sum, row| sum + row.late_seconds),
            offloadable: own(Route::Passed),
            offloaded: own(Route::Offloaded),
            unsupported: own(Route::Unsupported),
        }
    }

    /// Seconds over all ranks, as a share of the job.
    pub fn percent(&self, seconds: f64) -> String {
        match 100.0 * seconds / self.profile.seconds {
            percent if percent.abs() < 0.05 => "0%".into(),
            percent => format!("{percent:.*}%", usize::from(percent.abs() < 9.95)),
        }
    }

    /// Seconds over all ranks, as one rank's time and as a share of the job.
    pub fn amount(&self, seconds: f64) -> String {
        format!("{} ({})", duration(seconds / f64::from(self.profile.ranks)), self.percent(seconds))
    }

    pub fn outline(&self) -> String {
        let Profile { ranks, hosts, library, seconds, .. } = self.profile;
        let time = duration(seconds / f64::from(*ranks));
        format!("{} on {}, {time}, {library}", plural(*ranks, "rank"), plural(*hosts, "machine"))
    }

    pub fn headline(&self) -> String {
        let (Breakdown { offloadable, offloaded, .. }, first) = (self.breakdown(), &self.forecasts[0]);
        let least_gain = LEAST_GAIN * self.profile.seconds;
        let nothing =
            if offloaded > 0.0 { "There is nothing more to gain" } else { "There is nothing to gain" };
        if offloadable < least_gain {
            format!(
                "{nothing}: the collectives that could be offloaded take {} of the job.",
                self.percent(offloadable)
            )
        } else if first.total() < least_gain {
            format!("{nothing} as the program is written, {}.", first.predictor.label)
        } else {
            format!(
                "Offload should save {} of the job, {}.",
                self.percent(first.total()),
                first.predictor.label
            )
        }
    }

    /// Each figure, after the words that introduce it.
    pub fn figures(&self) -> Vec<(String, String)> {
        let most = ("The most that offload could save".into(), self.amount(self.breakdown().offloadable));
        let expected = |forecast: &Forecast| {
            (format!("What it should save {}", forecast.predictor.label), self.amount(forecast.total()))
        };
        [most].into_iter().chain(self.forecasts.iter().map(expected)).collect()
    }

    /// The blocking calls that would be worth making non-blocking, each as a sentence.
    pub fn rewrites(&self) -> Vec<String> {
        let first = &self.forecasts[0];
        let sentence = |(index, one): (usize, &RowAdvice)| {
            let (row, cost) = (one.row, first.costs[index].filter(|_| one.row.form == Form::Blocking)?);
            let gain = own_seconds(row) - row.calls as f64 * cost.on_host - first.savings[index];
            let place = one.sites.first().map(|site| format!(" at {site}")).unwrap_or_default();
            // The program must have the time between its collectives to hide them in.
            let can_hide = row.calls as f64 * cost.elapsed <= self.breakdown().outside;
            (can_hide && gain >= LEAST_GAIN_OF_A_REWRITE * self.profile.seconds).then(|| {
                format!(
                    "{} of {}{place}: up to {} more, given {} of independent computing for each call.",
                    row.form.call_name(row.collective),
                    one.size(),
                    self.percent(gain),
                    duration(cost.elapsed)
                )
            })
        };
        self.rows.iter().enumerate().filter_map(sentence).collect()
    }

    /// What the reader should know before trusting the figures.
    pub fn caveats(&self) -> Vec<String> {
        let (first, late) = (&self.forecasts[0], self.breakdown().late);
        let mut caveats = Vec::new();
        if first.predictor.is_model() {
            caveats.push("The model has never been checked against a card. With --results, your own measurements replace it.".into());
        }
        if self.profile.hosts == 1 {
            caveats.push(
                "The job ran on one machine, where MPI needs no network. Profile it at its real scale."
                    .into(),
            );
        }
        if late >= 0.05 * self.profile.seconds {
            caveats.push(format!(
                "Ranks wait for each other for {} of the job, and offload does not shorten that.",
                self.percent(late)
            ));
        }
        let is_unknown = |(one, cost): &(&RowAdvice, &Option<Cost>)| {
            cost.is_none()
                && one.row.route == Route::Passed
                && own_seconds(one.row) >= LEAST_GAIN * self.profile.seconds
        };
        let unknown = self
            .rows
            .iter()
            .zip(&first.costs)
            .filter(is_unknown)
            .map(|(one, _)| one.row.collective.to_string());
        let unknown = crate::flags::distinct(unknown).join(",");
        if !unknown.is_empty() {
            caveats.push(format!("The results lack some collectives, which count as saving nothing. Run: outboard compare {unknown}"));
        }
        caveats
    }

    /// The text of a rules file.
    pub fn rules(&self) -> String {
        let (first, command) = (&self.forecasts[0], printable(&self.profile.command.join(" ")));
        let mut text =
            format!("# From outboard advise, {}.\n# For: {command}\n", printable(&first.predictor.label));
        for ((collective, form), threshold) in &first.thresholds {
            let _ = writeln!(text, "{collective} {form} {threshold}");
        }
        text
    }
}

impl RowAdvice<'_> {
    /// The calls' mean size, which is exact if they all had the same.
    pub fn size(&self) -> String {
        match self.row.bytes / self.row.calls {
            bytes @ 10_000.. if !bytes.is_multiple_of(1024) => {
                let shift = if bytes >= 10 << 20 { 20 } else { 10 };
                format!("~{}", format_bytes(bytes >> shift << shift))
            }
            bytes => format_bytes(bytes),
        }
    }

    /// What happened to the calls, if that matters for the advice.
    pub fn remark(&self) -> Option<String> {
        match self.row.route {
            Route::Offloaded => Some("already offloaded".into()),
            Route::Passed => {
                self.row.packed.then(|| "not advised: its datatypes would have to be packed".into())
            }
            Route::Unsupported => {
                Some(format!("cannot be offloaded: {}", self.row.reason.as_deref().unwrap_or_default()))
            }
        }
    }
}
