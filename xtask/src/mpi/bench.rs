//! What the layer costs for one call, and what `outboard advise` predicts and `outboard compare` finds for whole programs.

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
    programs.retain(|program| !matches!(program, Program::Fortran(77 | 90) | Program::PipMpi4py));
    programs.retain(|program| "programs".contains(filter) || program.name().contains(filter));
    if programs.is_empty() {
        return Ok(());
    }
    measure_this_machine(mpi)?;
    println!(
        "\nWhole jobs on {}: two ranks on core 0, the agent on core 1, {rounds} pairs of runs.\n",
        mpi.name()
    );
    println!(
        "| Program | Plain, s | Could save at most | Predicted ratio | Measured ratio | 90% interval | Calls offloaded |"
    );
    println!("|---|--:|--:|--:|--:|--:|--:|");
    programs.into_iter().try_for_each(|program| whole(mpi, program, rounds))
}

/// Two yielding ranks on one core, and the agent on the other.
pub(super) fn beside_the_agent(job: Job<'_>) -> Job<'_> {
    job.ranks(2).agents(Some("--agent-set cores=[1]")).inside(&["taskset", "-c", "0"])
}

pub(super) fn verdict(is_met: bool) -> &'static str {
    if is_met { "met" } else { "MISSED" }
}

fn calls(mpi: &Mpi) -> Result<()> {
    let program = mpi.compile_c("passthrough", &sources().join("passthrough.c"), &["-O2"])?;
    let job = Job::new(mpi, [program]).ranks(2).agents(Some("--agents 1")).core_for_each_rank();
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
        "--agents 1 --buffers plain --progress mpi-layer --sizes 8,16K,128K,2M --repeats 3 --mpicc"
            .split(' '),
    );
    read(compare.arg(mpi.command("mpicc")).arg("--out").arg(mpi.folder.join("results"))).map(drop)
}

/// Two of the samples between which the true median lies with a chance of 90% or more, by the sign test. `None` if
/// there are too few.
pub(super) fn interval(mut samples: Vec<f64>) -> Option<(f64, f64)> {
    samples.sort_by(f64::total_cmp);
    let count = samples.len();
    // The chances that exactly `outside` samples lie below the median, and that at most so many do.
    let (mut exactly, mut at_most, mut found) = (0.5f64.powf(count as f64), 0.0, None);
    for outside in 0..count / 2 {
        at_most += exactly;
        if at_most <= 0.05 {
            found = Some((samples[outside], samples[count - 1 - outside]));
        }
        exactly *= (count - outside) as f64 / (outside + 1) as f64;
    }
    found
}

pub(super) fn median(mut samples: Vec<f64>) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[samples.len() / 2]
}

/// Profiles a program with no agent, has `advise` write its rules, and then has `compare` time it under those.
fn whole(mpi: &Mpi, program: Program, rounds: u32) -> Result<()> {
    let job = || program.job(mpi, true).map(beside_the_agent);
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
    let compared = job()?
        .under(&subcommand)
        .limit_seconds(3600)
        .set(format!("OUTBOARD_MPI_RULES={}", rules.display()))
        .run()?;
    let result: Value = serde_json::from_str(&compared.success()?.output)?;
    let number = |value: &Value| value.as_f64().unwrap_or(0.0);
    let plain_seconds = result["plain_seconds"].as_f64().context("compare printed no time")?;
    // The profile leaves out the job's start and end, so savings are set against the whole time of its two ranks.
    let share = |seconds: &dyn Fn(&Value) -> f64| {
        rows.iter().filter(|row| row["route"] == "passed").map(seconds).sum::<f64>() / (2.0 * plain_seconds)
    };
    println!(
        "| {} | {plain_seconds:.2} | {:.1}% | {:.3} | {:.3} | {:.3} to {:.3} | {} of {} |",
        program.name(),
        100.0 * share(&|row| number(&row["seconds"]) - number(&row["late_seconds"])),
        1.0 - share(&|row| number(&row["saved_seconds"]["measured"])),
        number(&result["ratio"]),
        number(&result["interval"][0]),
        number(&result["interval"][1]),
        result["offloaded_calls"],
        result["calls"],
    );
    Ok(())
}
