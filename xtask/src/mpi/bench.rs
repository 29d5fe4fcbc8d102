//! What the layer costs for one call, and what `outboard advise` predicts and `outboard compare` finds for whole programs.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::Value;

use super::job::Job;
use super::library::{Mpi, sources};
use super::programs::Program;
use crate::tools::{on_loopback, read};

const CALL_LIMIT_NS: f64 = 100.0;

pub fn run(mpi: &Mpi, rounds: u32, filter: &str) -> Result<()> {
    if "calls".contains(filter) {
        calls(mpi)?;
    }
    if "heap".contains(filter) {
        super::heap::measure(mpi, rounds)?;
    }
    let mut programs = Program::all_for(mpi);
    programs.retain(|program| program.is_application());
    programs.retain(|program| "programs".contains(filter) || program.name().contains(filter));
    if programs.is_empty() {
        return Ok(());
    }
    measure_this_machine(mpi)?;
    println!(
        "\nWhole jobs on {}: two ranks with a core each, which the agent shares, and {rounds} pairs of runs.\n",
        mpi.name()
    );
    println!(
        "| Program | Plain, s | Could save at most | Predicted ratio | With the advised rules | Offloaded | With the default rules | Offloaded |"
    );
    println!("|---|--:|--:|--:|--:|--:|--:|--:|");
    programs.into_iter().try_for_each(|program| whole(mpi, program, rounds))
}

pub(super) fn verdict(is_met: bool) -> &'static str {
    if is_met { "met" } else { "MISSED" }
}

fn calls(mpi: &Mpi) -> Result<()> {
    let program = mpi.compile_c("passthrough", &sources().join("passthrough.c"), &["-O2"])?;
    let job = Job::new(mpi, [program]).on_two_cores();
    let outcome = job.with_layer().set("OUTBOARD_MPI_REQUIRE=1").run()?;
    println!(
        "Calls that are passed to {}: two ranks, a core for each, medians of alternating batches.\n",
        mpi.name()
    );
    println!(
        "| Call | Plain, ns | With the layer, ns | Added, ns | Under {CALL_LIMIT_NS} |\n|---|--:|--:|--:|---|"
    );
    for line in outcome.success()?.output.lines() {
        let added: f64 = line.rsplit('\t').next().unwrap_or_default().parse()?;
        println!("| {} | {} |", line.replace('\t', " | "), verdict(added < CALL_LIMIT_NS));
    }
    Ok(())
}

/// Saves what an offloaded call costs here, from which `advise` then predicts.
fn measure_this_machine(mpi: &Mpi) -> Result<()> {
    let mut compare = on_loopback(&mpi.outboard);
    compare.args("compare barrier,allreduce,bcast,reduce,allgather,alltoall,gather,scatter,scan".split(' '));
    compare.args(
        "--agents 1 --buffers plain --progress mpi-layer --sizes 8,16K,128K,2M,16M --repeats 3 --mpicc"
            .split(' '),
    );
    read(compare.arg(mpi.command("mpicc")).arg("--out").arg(mpi.folder.join("results"))).map(drop)
}

/// Profiles a program with no agent, has `advise` write its rules, and then has `compare` time it under those and under the default rules.
fn whole(mpi: &Mpi, program: Program, rounds: u32) -> Result<()> {
    let job = || program.job(mpi, true).map(Job::on_two_cores);
    let [profile, rules] =
        ["json", "rules"].map(|kind| mpi.folder.join(format!("{}.{kind}", program.name())));
    job()?
        .agents(None)
        .with_layer()
        .set(format!("OUTBOARD_MPI_PROFILE={}", profile.display()))
        .run()?
        .success()?;
    let mut advise = Command::new(&mpi.outboard);
    advise
        .arg("advise")
        .arg(&profile)
        .arg("--results")
        .arg(mpi.folder.join("results"))
        .arg("--rules")
        .arg(&rules);
    let rows: Vec<Value> =
        read(advise.arg("--json"))?.lines().map(serde_json::from_str).collect::<Result<_, _>>()?;

    let subcommand = format!("compare --json --repeats {rounds}");
    let compare = |rules: &Path| -> Result<Value> {
        let job = job()?.under(&subcommand).limit_seconds(3600);
        let compared = job.set(format!("OUTBOARD_MPI_RULES={}", rules.display())).run()?;
        Ok(serde_json::from_str(&compared.success()?.output)?)
    };
    let (advised, by_default) = (compare(&rules)?, compare(Path::new(""))?);
    let number = |value: &Value| value.as_f64().unwrap_or(0.0);
    let plain_seconds = advised["plain_seconds"].as_f64().context("compare printed no time")?;
    // The profile leaves out the job's start and end, so savings are set against the whole time of its two ranks.
    let share = |seconds: &dyn Fn(&Value) -> f64| {
        rows.iter().filter(|row| row["route"] == "passed").map(seconds).sum::<f64>() / (2.0 * plain_seconds)
    };
    let cells = |result: &Value| {
        let [ratio, low, high] =
            [&result["ratio"], &result["interval"][0], &result["interval"][1]].map(number);
        format!("{ratio:.3} ({low:.3} to {high:.3}) | {} of {}", result["offloaded_calls"], result["calls"])
    };
    println!(
        "| {} | {plain_seconds:.2} | {:.1}% | {:.3} | {} | {} |",
        program.name(),
        100.0 * share(&|row| number(&row["seconds"]) - number(&row["late_seconds"])),
        1.0 - share(&|row| number(&row["saved_seconds"]["measured"])),
        cells(&advised),
        cells(&by_default),
    );
    Ok(())
}
