//! The table that people read: a line for each size, with the progress modes side by side.

use std::fmt::Write;

use outboard_proto::format_bytes;

use crate::measure::{BenchCase, Figures, Row};
use crate::words::{cores, plural};

const CELL: usize = 8;

type Column = (&'static str, fn(&Figures) -> Option<String>);
const FIGURES: [Column; 6] = [
    ("time, µs", |figures| Some(number(figures.time_us))),
    ("bus GB/s", |figures| Some(number(figures.busbw_gb_per_s))),
    ("overlap, %", |figures| figures.overlap_pct.map(|overlap| format!("{:.0}", overlap.floor()))),
    ("host CPU, µs", |figures| figures.host_cpu_us.map(number)),
    ("step, µs", |figures| figures.step_us.map(number)),
    ("one late, µs", |figures| figures.late_step_us.map(number)),
];

/// The columns for the figures that `row` has.
fn columns(row: &Row) -> impl Iterator<Item = Column> {
    FIGURES.into_iter().filter(|(_, figure)| figure(&row.figures).is_some())
}

/// Formats a figure with at least three significant digits, but no more than two decimals.
fn number(value: f64) -> String {
    let decimals = usize::from(value < 99.95) + usize::from(value < 9.995);
    format!("{value:.decimals$}")
}

/// Describes the set-up of the whole run. `rows` are the rows of any one line of the table.
pub fn setup(rows: &[Row], one_machine: bool) -> String {
    let mut text = String::new();
    for row in rows {
        let Row { progress, link, fabric, combine, .. } = row;
        let (ranks, agents) = (plural(row.ranks, "rank"), row.agents as usize);
        let driver = match progress.as_str() {
            "offload" => plural(agents, "agent"),
            "thread" => plural(agents, "progress thread"),
            _ => format!("{agents} of them, inside wait"),
        };
        let _ = writeln!(
            text,
            "{:9}{ranks} driven by {driver}; link {link}, fabric {fabric}, combine {combine}",
            format!("{progress}:")
        );
    }
    if rows[0].local_agents {
        text += "The agents are processes on this machine's own cores, not DPUs.\n";
    } else if one_machine {
        text += "All ranks are on one machine.\n";
    }
    if rows[0].figures.step_us.is_none() {
        return text.trim_end().into();
    }
    text += "Ranks sleep while they are away. ";
    match &rows[0].step_cores {
        Some(pinned) => {
            let (ranks, agents) = (cores(&pinned.ranks), cores(&pinned.agents));
            text + &format!("For the step, ranks are pinned to {ranks} and agents to {agents}.")
        }
        None => text + "For the step, ranks and agents are left where they were started.",
    }
}

/// The title and the column heads of one collective.
pub fn heading(rows: &[Row]) -> String {
    let first = &rows[0];
    let mut title = format!("\n{}", first.collective);
    if BenchCase::moves_data(first.collective) {
        let op = first.op.map(|op| format!(" {op}")).unwrap_or_default();
        let _ = write!(title, ", {}{op}, {} buffers", first.dtype, first.buffers);
    }
    let width = (CELL * rows.len()).max(12);
    let modes: String = rows.iter().map(|row| format!("{:>CELL$}", row.progress)).collect();
    let names: String = columns(first).map(|(name, _)| format!(" {name:>width$}")).collect();
    let modes = format!(" {modes:>width$}").repeat(columns(first).count());
    format!("{title}\n{:9}{names}\n{:>9}{modes} {:>CELL$}  verified  algorithm", "", "size", "work")
}

/// Formats the line for one size and algorithm. `rows` has a row for each progress mode.
pub fn line(rows: &[Row]) -> String {
    let first = &rows[0];
    let width = (CELL * rows.len()).max(12);
    let mut text = format!("{:>9}", format_bytes(first.bytes));
    for (_, figure) in columns(first) {
        let cell = |row: &Row| format!(" {:>1$}", figure(&row.figures).unwrap_or_default(), CELL - 1);
        let cells: String = rows.iter().map(cell).collect();
        let _ = write!(text, " {cells:>width$}");
    }
    let verified = if rows.iter().all(|row| row.figures.verified) { "yes" } else { "WRONG" };
    let name =
        |row: &Row| format!("{}{}", row.algorithm, row.radix.map(|k| format!(" k={k}")).unwrap_or_default());
    let mut algorithms: Vec<_> = rows.iter().map(name).collect();
    algorithms.dedup();
    format!(
        "{text} {:>CELL$}  {verified:8}  {}",
        first.figures.work_us.map_or("-".into(), number),
        algorithms.join(", ")
    )
}
