//! The benchmark that checks the layer's rules: every collective, form and size, as a ratio to plain MPI.

use std::collections::BTreeSet;

use anyhow::{Context, Result};

use super::job::Job;
use super::library::{Mpi, sources};

/// A call may take this many times as long as on plain MPI, or this many nanoseconds more.
const MOST_RATIO: f64 = 1.1;
const MOST_ADDED_NS: f64 = 100.0;
/// A step with work to overlap should be this many times as fast.
const LEAST_GAIN_WITH_WORK: f64 = 1.3;
/// The forms that are measured while the agents have a core of their own. Both are non-blocking calls.
const WITH_WORK: &str = "with work";
const WITHOUT_WORK: &str = "without work";

struct Point<'a> {
    collective: &'a str,
    form: &'a str,
    bytes: u64,
    ratio: f64,
    added_ns: f64,
}

impl<'a> Point<'a> {
    fn parse(line: &'a str) -> Option<Self> {
        let [collective, form, bytes, _, ratio, added_ns] =
            line.split('\t').collect::<Vec<_>>().try_into().ok()?;
        Some(Self {
            collective,
            form,
            bytes: bytes.parse().ok()?,
            ratio: ratio.parse().ok()?,
            added_ns: added_ns.parse().ok()?,
        })
    }

    fn meets_target(&self) -> bool {
        match self.form {
            WITH_WORK => self.ratio * LEAST_GAIN_WITH_WORK <= 1.0,
            _ => self.ratio <= MOST_RATIO || self.added_ns <= MOST_ADDED_NS,
        }
    }
}

/// Measures `collectives`, or all if there are none, under `rules` or else the default rules.
pub fn run(mpi: &Mpi, collectives: &[String], rules: Option<&str>, has_heap: bool) -> Result<()> {
    let program = mpi.compile_c("grid", &sources().join("grid.c"), &["-O2"])?;
    for over_tcp in [false, true] {
        let job = || {
            let job = Job::new(
                mpi,
                [program.clone().into_os_string()].into_iter().chain(collectives.iter().map(Into::into)),
            );
            let job = job.ranks(2).with_layer().set("OUTBOARD_MPI_REQUIRE=1").limit_seconds(3600);
            let job = job.set(format!("OUTBOARD_MPI_RULES={}", rules.unwrap_or_default()));
            let job = job.set(format!("OUTBOARD_MPI_HEAP={}", u8::from(has_heap)));
            if over_tcp { job.over_tcp() } else { job }
        };
        let (agents, wire) = if over_tcp {
            ("--agents 2", "Two agents, against TCP")
        } else {
            ("--agents 1", "One agent, against shared memory")
        };
        let on_all_cores = job().agents(Some(agents)).core_for_each_rank().run()?;
        let beside_agents =
            job().agents(Some(agents)).core_for_the_agents().set("GRID_SPARE_CORE=1").run()?;
        let lines = on_all_cores.success()?.output.lines().chain(beside_agents.success()?.output.lines());
        let points: Option<Vec<Point>> = lines.map(Point::parse).collect();
        println!(
            "\n{wire} on {}: the time through the layer over the time past it. A star marks a missed target. The two \
             ranks have a core each. In the rows {WITH_WORK:?} and {WITHOUT_WORK:?} they share one, and the agents have \
             the other.\n",
            mpi.name()
        );
        print_table(points.context("the benchmark printed something else")?);
    }
    Ok(())
}

fn print_table(mut points: Vec<Point>) {
    points.sort_by_key(|point| point.collective);
    let sizes: BTreeSet<u64> = points.iter().map(|point| point.bytes).collect();
    let title = |&bytes: &u64| match bytes.ilog2() {
        20.. => format!(" {} MiB |", bytes >> 20),
        10.. => format!(" {} KiB |", bytes >> 10),
        _ => format!(" {bytes} B |"),
    };
    println!(
        "| Collective | Form |{}\n|---|---|{}",
        sizes.iter().map(title).collect::<String>(),
        "--:|".repeat(sizes.len())
    );
    for row in points.chunk_by(|a, b| (a.collective, a.form) == (b.collective, b.form)) {
        let cell = |&bytes: &u64| match row.iter().find(|point| point.bytes == bytes) {
            Some(point) => format!(" {:.2}{} |", point.ratio, if point.meets_target() { "" } else { "*" }),
            None => " |".into(),
        };
        println!("| {} | {} |{}", row[0].collective, row[0].form, sizes.iter().map(cell).collect::<String>());
    }
    let never_slower = format!("take at most {MOST_RATIO} times as long, or {MOST_ADDED_NS} ns more");
    for (group, target) in [
        (None, never_slower.clone()),
        (Some(WITH_WORK), format!("with work are {LEAST_GAIN_WITH_WORK} times as fast")),
        (Some(WITHOUT_WORK), format!("without work {never_slower}")),
    ] {
        let group_of = |point: &Point| [WITH_WORK, WITHOUT_WORK].into_iter().find(|form| *form == point.form);
        let all = || points.iter().filter(|point| group_of(point) == group);
        println!(
            "\n{} of {} points {target}.",
            all().filter(|point| point.meets_target()).count(),
            all().count()
        );
    }
}
