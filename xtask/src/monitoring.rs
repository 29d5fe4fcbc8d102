//! The checks of what operators see: the files in `deploy/`, and what telemetry costs.

use std::fs;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::tools::{cargo, require, run, target_dir};

const ITERATIONS: u32 = 20_000;
const MOST_COST_PERCENT: f64 = 5.0;

pub fn prometheus() -> Result<()> {
    require(&[("prometheus", "prometheus"), ("promtool", "prometheus")])?;
    run(cargo("test").args(["--test", "e2e", "--", "--ignored", "operators::prometheus"]))
}

/// The command that builds what [`instructions`] runs.
pub fn build_counted() -> Command {
    let mut build = cargo("build");
    build.args(["--release", "--example", "instructions"]);
    build
}

/// One driver's instructions for each 8 B allreduce of two ranks on `agents`.
pub fn instructions(telemetry: &str, agents: u32) -> Result<f64> {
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

pub fn cost() -> Result<()> {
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
