//! Words and tables for `status` and `top`.

use console::{Alignment, measure_text_width, pad_str};
use outboard_proto::control::{AgentStatus, TeamStatus, Wait};
use outboard_proto::format_bytes;

use crate::words::printable;

/// The most names or runs of ranks in a list.
const LISTED: usize = 6;

pub fn time(nanoseconds: u64) -> String {
    let (exact, seconds) = (nanoseconds as f64, nanoseconds / 1_000_000_000);
    match nanoseconds {
        0..1_000_000 => format!("{:.0} µs", exact / 1e3),
        1_000_000..1_000_000_000 => format!("{:.1} ms", exact / 1e6),
        _ if seconds < 60 => format!("{:.1} s", exact / 1e9),
        _ if seconds < 3600 => format!("{} min {} s", seconds / 60, seconds % 60),
        _ if seconds < 86400 => format!("{} h {} min", seconds / 3600, seconds / 60 % 60),
        _ => format!("{} d {} h", seconds / 86400, seconds / 3600 % 24),
    }
}

fn list(items: &[String]) -> String {
    items[..items.len().min(LISTED)].join(", ") + if items.len() > LISTED { ", …" } else { "" }
}

pub fn names(names: &[String]) -> String {
    let more = if names.len() > LISTED { format!(" ({} in all)", names.len()) } else { String::new() };
    list(names) + &more
}

/// Ascending ranks, with runs as `4-7`.
pub fn ranks(ranks: &[u32]) -> String {
    let run = |run: &[u32]| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    };
    let runs: Vec<String> = ranks.chunk_by(|a, b| a + 1 == *b).map(run).collect();
    let more = if runs.len() > LISTED { format!(" ({} in all)", ranks.len()) } else { String::new() };
    list(&runs) + &more
}

pub fn operation(collective: &str, bytes: u64) -> String {
    if bytes == 0 { collective.into() } else { format!("{collective} of {}", format_bytes(bytes)) }
}

fn agents_that(team: &TeamStatus, holds: impl Fn(&AgentStatus) -> bool) -> Vec<String> {
    team.agents.iter().filter(|agent| holds(agent)).map(|agent| agent.name.clone()).collect()
}

/// Names the ranks and agents for which a team's oldest operation waits.
pub fn waited_for(team: &TeamStatus, wait: &Wait) -> String {
    let mut waited_for = Vec::new();
    if !wait.late_ranks.is_empty() {
        let is_late = |rank: u32| wait.late_ranks.binary_search(&rank).is_ok();
        let hosts = agents_that(team, |agent| agent.ranks.iter().any(|rank| is_late(rank.rank)));
        let noun = if wait.late_ranks.len() == 1 { "rank" } else { "ranks" };
        waited_for.push(format!("{noun} {} on {} to post it", ranks(&wait.late_ranks), names(&hosts)));
    }
    let silent = agents_that(team, |agent| agent.state == "silent");
    if !silent.is_empty() {
        waited_for.push(format!(
            "silent {} {}",
            if silent.len() == 1 { "agent" } else { "agents" },
            names(&silent)
        ));
    }
    match (waited_for.is_empty(), wait.peers.is_empty()) {
        (false, _) => waited_for.join(", and "),
        (true, false) => format!("transfers with {}", names(&wait.peers)),
        (true, true) => "its data to move".into(),
    }
}

/// Lines with aligned columns. A head that starts with `>` marks a column of numbers.
pub fn table(heads: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> Vec<String> {
    let head = heads.iter().map(|head| head.trim_start_matches('>').to_string()).collect();
    let clean = |row: Vec<String>| row.iter().map(|cell| printable(cell)).collect::<Vec<String>>();
    let rows: Vec<Vec<String>> = [head].into_iter().chain(rows).map(clean).collect();
    let width = |column: usize| rows.iter().map(|row| measure_text_width(&row[column])).max().unwrap_or(0);
    let widths: Vec<usize> = (0..heads.len()).map(width).collect();
    let line = |row: &Vec<String>| {
        let cells = row.iter().zip(heads).zip(&widths).map(|((cell, head), &width)| {
            pad_str(cell, width, if head.starts_with('>') { Alignment::Right } else { Alignment::Left }, None)
        });
        cells.collect::<Vec<_>>().join("  ").trim_end().to_string()
    };
    rows.iter().map(line).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_are_listed_in_runs_and_cut_short() {
        assert_eq!(ranks(&[0, 2, 3, 4, 9]), "0, 2-4, 9");
        assert_eq!(ranks(&(0..40).step_by(2).collect::<Vec<_>>()), "0, 2, 4, 6, 8, 10, … (20 in all)");
    }

    #[test]
    fn columns_line_up_whatever_the_names() {
        let rows = [["日本", "7"], ["a\x1b", "1234"]].map(|row| row.map(String::from).to_vec());
        assert_eq!(table(&["JOB", ">N"], rows), ["JOB         N", "日本        7", "a\\u{1b}  1234"]);
    }
}
