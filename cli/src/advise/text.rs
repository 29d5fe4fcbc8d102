//! The advice for a terminal, and as JSON.

use std::collections::BTreeMap;

use outboard_mpi_formats::{Form, ProfileRow};
use serde::Serialize;

use super::advice::{Advice, SHOWN_ROWS, duration};
use crate::words::plural;

pub fn summary(advice: &Advice) -> Vec<String> {
    let mut lines =
        vec![advice.profile.command.join(" "), advice.outline(), String::new(), advice.headline()];
    lines.extend(advice.figures().into_iter().map(|(words, amount)| format!("  {words}: {amount}")));
    if !advice.rows.is_empty() {
        lines.push(String::new());
        lines.extend(table(advice));
    }
    let rewrites = advice.rewrites();
    if !rewrites.is_empty() {
        lines.extend([String::new(), "Worth making non-blocking:".into()]);
        lines.extend(rewrites.into_iter().map(|sentence| format!("  {sentence}")));
    }
    lines.push(String::new());
    lines.extend(advice.caveats());
    lines
}

fn table(advice: &Advice) -> Vec<String> {
    let line = |[call, size, ranks, calls, each, share, late, saved]: [&str; 8]| {
        format!("{call:<26} {size:>9} {ranks:>5} {calls:>9} {each:>9} {share:>6} {late:>6} {saved:>6}")
    };
    let mut lines = vec![line(["Call", "Size", "Ranks", "Calls", "Each", "Of job", "Late", "Saves"])];
    for (one, &saved) in advice.rows.iter().zip(&advice.forecasts[0].savings).take(SHOWN_ROWS) {
        let row = one.row;
        lines.push(line([
            &row.form.call_name(row.collective),
            &one.size(),
            &row.comm_size.to_string(),
            &row.calls.to_string(),
            &duration(row.seconds / row.calls as f64),
            &advice.percent(row.seconds),
            &advice.percent(row.late_seconds),
            &advice.percent(saved),
        ]));
        let place = one.sites.first().map(|site| format!("at {site}"));
        lines.extend([place, one.remark()].into_iter().flatten().map(|note| format!("    {note}")));
    }
    if advice.rows.len() > SHOWN_ROWS {
        lines.push(format!("--json has {} more.", plural(advice.rows.len() - SHOWN_ROWS, "shorter row")));
    }
    lines
}

#[derive(Serialize)]
struct JsonRow<'a> {
    #[serde(flatten)]
    row: &'a ProfileRow,
    blocking: bool,
    /// The whole job's time, summed over the ranks like the row's.
    job_seconds: f64,
    /// By each predictor.
    saved_seconds: BTreeMap<&'static str, f64>,
}

pub fn json_lines(advice: &Advice) -> serde_json::Result<Vec<String>> {
    let line = |index: usize| {
        let row = advice.rows[index].row;
        let saved = advice.forecasts.iter().map(|forecast| (forecast.predictor.key, forecast.savings[index]));
        let (blocking, job_seconds) = (row.form == Form::Blocking, advice.profile.seconds);
        serde_json::to_string(&JsonRow { row, blocking, job_seconds, saved_seconds: saved.collect() })
    };
    (0..advice.rows.len()).map(line).collect()
}
