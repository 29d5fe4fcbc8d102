//! Counts an agent's instructions with callgrind, for what telemetry and the checks of signatures cost.

use std::fs;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::tools::{cargo, require, run, target_dir};

const ITERATIONS: u32 = 20_000;
const MOST_COST_PERCENT: f64 = 5.0;

/// The command that builds what [`instructions`] runs.
fn build_counted() -> Command {
    let mut build = cargo("build");
    build.args(["--release", "--example", "instructions"]);
    build
}

/// One driver's instructions for each 8 B allreduce of two ranks on `agents`.
fn instructions(telemetry: &str, agents: u32) -> Result<f64> {
    let counts = target_dir().join(format!("callgrind-telemetry-{telemetry}.out"));
    let mut valgrind = Command::new("valgrind");
    valgrind.args(["--quiet", "--tool=callgrind", "--toggle-collect=instructions::serve*"]);
    valgrind.arg(format!("--callgrind-out-file={}", counts.display()));
    run(valgrind.arg(target_dir().join("release/examples/instructions")).args([
        telemetry,
        "2",
        &agents.to_string(),
        &ITERATIONS.to_string(),
    ]))?;
    let counts = fs::read_to_string(counts)?;
    let total =
        counts.lines().find_map(|line| line.strip_prefix("totals: ")).context("callgrind gave no total")?;
    Ok(total.parse::<f64>()? / f64::from(ITERATIONS * agents))
}

pub fn telemetry_cost() -> Result<()> {
    require(&[("valgrind", "valgrind")])?;
    run(&mut build_counted())?;
    let (off, on) = (instructions("off", 1)?, instructions("on", 1)?);
    let percent = 100.0 * (on - off) / off;
    println!(
        "an 8 B allreduce takes the agent {off:.0} instructions, and {on:.0} with telemetry: {percent:.1}% more"
    );
    ensure!(percent < MOST_COST_PERCENT, "telemetry may cost {MOST_COST_PERCENT}%");
    Ok(())
}

/// Signatures and deadlines must add under 10% to an agent's instructions for an 8 B allreduce.
pub fn check_cost() -> Result<()> {
    require(&[("valgrind", "valgrind")])?;
    run(build_counted().args(["--features", "outboard-engine/unchecked"]))?;
    let without = [instructions("on", 1)?, instructions("on", 2)?];
    run(&mut build_counted())?;
    for (agents, without) in (1..).zip(without) {
        let with = instructions("on", agents)?;
        let percent = 100.0 * (with / without - 1.0);
        println!(
            "2 ranks on {agents} agents: {with:.0} instructions, and {without:.0} unchecked: {percent:+.1}%"
        );
        ensure!(with > without, "the build without the checks has them");
        ensure!(percent < 10.0, "the checks may cost 10%");
    }
    Ok(())
}
