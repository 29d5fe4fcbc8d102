//! `outboard compare -- COMMAND`: runs a whole job with and without offload in turn.

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::Path;
use std::process::{Command, ExitCode, Stdio};
use std::time::Instant;

use anyhow::{Context as _, Result, ensure};
use outboard::{Context, Progress};
use serde::Serialize;

use super::CompareArgs;
use crate::layer::preload_list;
use crate::report::{Spread, load_warning};
use crate::words::{plural, printable};
use crate::{local, system};

const USUAL_PAIRS: u32 = 11;
/// The chance that the true ratio lies below the interval, and the same above it.
const TAIL_CHANCE: f64 = 0.05;
const SHOWN_ERROR_LINES: usize = 20;

/// The result, which `--json` prints as it is.
#[derive(Serialize)]
struct JobResult {
    pairs: u32,
    plain_seconds: f64,
    offload_seconds: f64,
    /// The median over the pairs of the time with offload divided by the time without.
    ratio: f64,
    interval: Option<[f64; 2]>,
    /// Rank 0's collective calls.
    calls: u64,
    offloaded_calls: u64,
}

pub fn main(args: &CompareArgs) -> Result<ExitCode> {
    let layer = args.mpi.layer.file()?;
    let has_own_agents = !local::agent_pids().is_empty();
    if !has_own_agents && (args.job.asks_for_agents() || !has_agent()) {
        return args.job.start_agents_only(args.link.as_deref());
    }
    if let Some(warning) = load_warning(system::load_per_core()) {
        eprintln!("outboard: {warning}");
    }
    // This run is not timed. It fills the file cache, and shows that the job works with the layer.
    let (_, counts) = run(args, Some(&layer))?;
    let [offloaded_calls, calls] = counts.context(
        "the job printed no report of the MPI layer; it must be an MPI job that calls MPI_Finalize and keeps its \
         standard error, as in `outboard compare -- mpirun -np 4 outboard exec -- ./app`",
    )?;

    let (pairs, mut times) = (args.repeats.unwrap_or(USUAL_PAIRS), Vec::new());
    for pair in 0..pairs as usize {
        let mut seconds = [0.0; 2];
        for side in [pair % 2, 1 - pair % 2] {
            seconds[side] = run(args, (side == 1).then_some(&layer))?.0;
        }
        eprintln!(
            "outboard: pair {} of {pairs}: {:.3} s plain, {:.3} s with offload",
            pair + 1,
            seconds[0],
            seconds[1]
        );
        times.push(seconds);
    }
    let column = |pick: fn(&[f64; 2]) -> f64| times.iter().map(pick).collect::<Vec<_>>();
    let median = |values| Spread::of(values).expect("there is at least one pair").median;
    let ratios = column(|[plain, offload]| offload / plain);
    let result = JobResult {
        pairs,
        plain_seconds: median(column(|pair| pair[0])),
        offload_seconds: median(column(|pair| pair[1])),
        interval: sign_test_interval(ratios.clone()),
        ratio: median(ratios),
        calls,
        offloaded_calls,
    };
    let text = if args.json { serde_json::to_string(&result)? } else { result.describe(has_own_agents) };
    writeln!(io::stdout(), "{text}")?;
    Ok(ExitCode::SUCCESS)
}

/// Whether the user has named an agent, or one answers at the default address.
fn has_agent() -> bool {
    std::env::var_os("OUTBOARD_AGENT").is_some_and(|address| !address.is_empty())
        || Context::builder().progress(Progress::Offload).build().is_ok()
}

/// Runs the job once, with the layer or without. Returns its seconds, and the counts in the layer's report.
fn run(args: &CompareArgs, layer: Option<&Path>) -> Result<(f64, Option<[u64; 2]>)> {
    let (program, arguments): (&OsString, _) = args.command.split_first().expect("a job has a command");
    let mut command = Command::new(program);
    command.args(arguments).stdin(Stdio::null()).stdout(Stdio::null());
    command.envs(args.link.as_ref().map(|link| ("OUTBOARD_LINK", link)));
    match layer {
        Some(layer) => command
            .env("LD_PRELOAD", preload_list(layer))
            .envs([("OUTBOARD_MPI_REQUIRE", "1"), ("OUTBOARD_MPI_REPORT", "1")]),
        // The command may load the layer itself, through `outboard exec`.
        None => command.env("OUTBOARD_MPI_OFF", "1"),
    };
    let started = Instant::now();
    let ended = command.output().with_context(|| format!("cannot run {}", program.display()))?;
    let (seconds, errors) = (started.elapsed().as_secs_f64(), String::from_utf8_lossy(&ended.stderr));
    let lines: Vec<&str> = errors.lines().collect();
    let last_lines = lines[lines.len().saturating_sub(SHOWN_ERROR_LINES)..].iter();
    ensure!(
        ended.status.success(),
        "the job failed {} offload ({}){}",
        if layer.is_some() { "with" } else { "without" },
        ended.status,
        last_lines.map(|line| format!("\n  {}", printable(line))).collect::<String>()
    );
    let counts = lines.iter().find_map(|line| {
        let counts = line.split_once("outboard: offloaded ")?.1.strip_suffix(" collective calls")?;
        let (offloaded, all) = counts.split_once(" of ")?;
        Some([offloaded.parse().ok()?, all.parse().ok()?])
    });
    Ok((seconds, counts))
}

/// Two of the samples between which the true median lies with a chance of 90% or more, by the sign test. `None` if there
/// are too few.
fn sign_test_interval(mut samples: Vec<f64>) -> Option<[f64; 2]> {
    samples.sort_by(f64::total_cmp);
    let count = samples.len();
    // The chances that exactly `outside` samples lie below the median, and that at most so many do.
    let (mut exactly, mut at_most, mut found) = (0.5f64.powf(count as f64), 0.0, None);
    for outside in 0..count / 2 {
        at_most += exactly;
        if at_most <= TAIL_CHANCE {
            found = Some([samples[outside], samples[count - 1 - outside]]);
        }
        exactly *= (count - outside) as f64 / (outside + 1) as f64;
    }
    found
}

impl JobResult {
    fn describe(&self, agents_are_on_host: bool) -> String {
        let Self { plain_seconds, offload_seconds, ratio, calls, offloaded_calls, .. } = self;
        let verdict = match self.interval {
            _ if *offloaded_calls == 0 => "Nothing was offloaded, so this shows only what the layer costs.",
            None => "The result is inconclusive: it takes 5 repeats to tell a difference from noise.",
            Some([_, high]) if high < 1.0 => "The job is faster with offload.",
            Some([low, _]) if low > 1.0 => "The job is slower with offload.",
            Some(_) => "The result is inconclusive: the difference is within noise.",
        };
        let interval = self.interval.map(|[low, high]| format!(" (90% interval: {low:.3} to {high:.3})"));
        format!(
            "{verdict}\n  With offload it takes {ratio:.3} times as long{}.\n  The medians of {} are \
             {offload_seconds:.3} s with offload and {plain_seconds:.3} s without.\n  Rank 0 offloaded \
             {offloaded_calls} of {calls} collective calls.{}",
            interval.unwrap_or_default(),
            plural(self.pairs, "pair"),
            if agents_are_on_host {
                "\nNo DPU. The agents ran on host cores, which a DPU would have left free."
            } else {
                ""
            }
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_interval_is_the_sign_tests() {
        let of = |count: u32| sign_test_interval((1..=count).rev().map(f64::from).collect());
        assert_eq!([of(4), of(5), of(21)], [None, Some([1.0, 5.0]), Some([7.0, 15.0])]);
    }
}
