//! Turns the rows of all rounds into Markdown tables of medians, spreads and ratios.

use std::collections::BTreeMap;
use std::fmt;

use serde_json::Value;

use super::{LIMIT, OF_BLOCKS, OF_VECTORS, OURS, OURS_WITH_WORKERS};

const MIB: u64 = 1 << 20;

/// One figure over the rounds.
#[derive(Clone, Copy)]
struct Figure {
    median: f64,
    /// Half the range, as a share of the median.
    spread: f64,
}

impl Figure {
    fn of(mut samples: Vec<f64>) -> Self {
        samples.sort_by(f64::total_cmp);
        let (last, middle) = (samples.len() - 1, samples.len() / 2);
        let median = (samples[middle] + samples[last - middle]) / 2.0;
        Self { median, spread: (samples[last] - samples[0]) / 2.0 / median }
    }
}

impl fmt::Display for Figure {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let decimals = usize::from(self.median < 100.0) + usize::from(self.median < 10.0);
        write!(formatter, "{:.decimals$} ±{:.0}%", self.median, 100.0 * self.spread)
    }
}

/// A collective and a size.
#[derive(Clone, Copy, PartialEq)]
pub struct Point<'a>(pub &'a str, pub u64);

#[derive(Clone, Copy)]
pub enum Target {
    /// As fast as the fastest peer.
    Times(f64),
    Microseconds(f64),
}

pub struct Rows<'a>(pub &'a [Value]);

impl Rows<'_> {
    /// A field's figure for each value of `key`, over the rows of a setting that `keep` keeps.
    fn by(
        &self,
        setting: &str,
        key: &str,
        field: &str,
        keep: impl Fn(&Value) -> bool,
    ) -> BTreeMap<String, Figure> {
        let mut samples: BTreeMap<String, Vec<f64>> = BTreeMap::new();
        for row in self.0.iter().filter(|row| row["setting"] == setting && keep(row)) {
            let key = row[key].as_str().map_or_else(|| format!("{:>12}", row[key].to_string()), Into::into);
            row[field]
                .as_f64()
                .into_iter()
                .for_each(|value| samples.entry(key.clone()).or_default().push(value));
        }
        samples.into_iter().map(|(key, samples)| (key, Figure::of(samples))).collect()
    }

    fn contenders(
        &self,
        setting: &str,
        Point(collective, bytes): Point<'_>,
        field: &str,
    ) -> BTreeMap<String, Figure> {
        self.by(setting, "who", field, |row| row["collective"] == collective && row["bytes"] == bytes)
    }

    /// One line of the contest, if it was measured.
    pub fn contest(
        &self,
        case: &str,
        [theirs, ours]: [&str; 2],
        point: Point<'_>,
        field: &str,
        target: Target,
    ) {
        let (theirs, ours) = (self.contenders(theirs, point, field), self.contenders(ours, point, field));
        let peers =
            theirs.iter().filter(|(who, _)| ![OURS, OURS_WITH_WORKERS, LIMIT].contains(&who.as_str()));
        let (Some((peer, fastest)), Some(alone)) =
            (peers.min_by(|a, b| a.1.median.total_cmp(&b.1.median)), ours.get(OURS))
        else {
            return;
        };
        let helped = ours.get(OURS_WITH_WORKERS);
        let ratio = |figure: &Figure| fastest.median / figure.median;
        let cell = |figure: &Figure| format!("{figure}, {:.2}×", ratio(figure));
        let (longest, target) = match target {
            Target::Times(times) => (fastest.median / times, format!("{}×", (times * 100.0).round() / 100.0)),
            Target::Microseconds(time) => (time, format!("{time} µs")),
        };
        let verdict = match () {
            () if alone.median <= longest => "met",
            () if helped.is_some_and(|helped| helped.median <= longest) => "met with workers",
            () => "**missed**",
        };
        let (helped, limit) = (helped.map(cell).unwrap_or_default(), ours.get(LIMIT).map(Figure::to_string));
        let (alone, limit) = (cell(alone), limit.unwrap_or_default());
        println!("| {case} | {fastest} | {peer} | {alone} | {helped} | {limit} | {target}: {verdict} |");
    }

    fn contests(&self) {
        println!(
            "| Case | Fastest peer, µs | Which | outboard, µs | With workers, µs | Limit, µs | Target |"
        );
        println!("|---|---|---|---|---|---|---|");
        let time = |case: &str, setting, point @ Point(collective, bytes), target| {
            let case = format!("{case}, {collective} {} MiB", bytes / MIB);
            self.contest(
                &case,
                [if setting == "tcp" { "tcp" } else { "shm" }, setting],
                point,
                "time_us",
                Target::Times(target),
            );
        };
        let [small, large] = [MIB, 16 * MIB].map(|bytes| Point("allreduce", bytes));
        time("One agent", "shm", small, 2.0);
        time("One agent", "shm", large, 1.7);
        time("One agent, `malloc` memory, MPI layer", "malloc", large, 0.8);
        time("One agent", "shm", Point("bcast", MIB), 1.0);
        time("One agent", "shm", Point("bcast", 16 * MIB), 1.0);
        time("Two agents, TCP", "tcp", small, 1.0);
        time("Two agents, TCP", "tcp", large, 2.0);
        time("Two agents, TCP", "tcp", Point("bcast", 16 * MIB), 1.3);
        self.contest("Step, allreduce 16 MiB", ["step"; 2], large, "step_us", Target::Times(1.0));
        self.contest("Host CPU, allreduce 16 MiB", ["step"; 2], large, "host_cpu_us", Target::Times(200.0));
        self.contest(
            "Allreduce 8 B",
            ["shm", "latency"],
            Point("allreduce", 8),
            "time_us",
            Target::Microseconds(1.5),
        );
        for (collectives, blocks) in [(OF_VECTORS, 1), (OF_BLOCKS, 2)] {
            for (collective, each) in collectives.split(',').flat_map(|name| [(name, 1), (name, 16)]) {
                let (case, point) =
                    (format!("{collective} {each} MiB"), Point(collective, each * blocks * MIB));
                self.contest(&case, ["shm"; 2], point, "time_us", Target::Times(1.0));
            }
        }
    }

    /// outboard's own figures in a setting, with a line for each value of `key`.
    pub fn series(&self, title: &str, setting: &str, key: &str, fields: &[&str]) {
        let column = |field: &&str| self.by(setting, key, field, |row| row["who"] == OURS);
        let columns: Vec<_> = fields.iter().map(column).collect();
        if !columns[0].is_empty() {
            println!("\n{title}\n\n| {key} | {} |\n|---|{}", fields.join(" | "), "---|".repeat(fields.len()));
        }
        for value in columns[0].keys() {
            let cells: Vec<String> = columns.iter().map(|column| column[value].to_string()).collect();
            println!("| {} | {} |", value.trim(), cells.join(" | "));
        }
    }
}

pub fn print(rows: &[Value]) {
    let rows = Rows(rows);
    rows.contests();
    super::memory::print(&rows);
    super::heap::print(&rows);
    super::node::print(&rows);
    super::torch::print(&rows);
    super::node::print_costs(&rows);
    rows.series("The 8 B allreduce, and one post:", "latency", "bytes", &["time_us", "post_us"]);
    rows.series("The step and its parts:", "step", "bytes", &["step_us", "work_us", "time_us"]);
    rows.series(
        "Overlap on two agents:",
        "overlap",
        "bytes",
        &["time_us", "overlap_pct", "host_cpu_us", "step_us"],
    );
    rows.series("Kinds of memory, at 16 MiB on one agent:", "memory", "buffers", &["time_us", "host_cpu_us"]);
    rows.series("The same without cross-process copy:", "copied", "buffers", &["time_us", "host_cpu_us"]);
    rows.series("Growth with size, on one agent:", "sizes", "bytes", &["time_us", "busbw_gb_per_s"]);
    rows.series("Growth with ranks, at 16 MiB on one agent:", "ranks", "ranks", &["time_us"]);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_figure_is_the_median_and_half_the_range() {
        assert_eq!(Figure::of(vec![120.0, 90.0, 100.0]).to_string(), "100 ±15%");
        assert_eq!(Figure::of(vec![3.0, 1.0]).to_string(), "2.00 ±50%");
    }
}
