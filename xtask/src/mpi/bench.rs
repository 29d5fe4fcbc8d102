//! What the layer costs with its default settings: for one call, and for whole programs.

use anyhow::Result;

use super::job::Job;
use super::library::{Mpi, sources};
use super::programs::{Program, same_results};

const CALL_LIMIT_NS: f64 = 100.0;
const PROGRAM_LIMIT: f64 = 1.05;

pub fn run(mpi: &Mpi, rounds: u32, filter: &str) -> Result<()> {
    if "calls".contains(filter) {
        calls(mpi)?;
    }
    println!(
        "\nWhole jobs on {}: two ranks on core 0, the agent on core 1, medians of {rounds} runs.\n",
        mpi.name()
    );
    println!(
        "| Program | Plain, s | With the layer, s | Ratio | Calls offloaded | At most {PROGRAM_LIMIT} |\n|---|--:|--:|--:|--:|---|"
    );
    let is_wanted =
        |program: &Program| !matches!(program, Program::Fortran(77 | 90)) && program.name().contains(filter);
    Program::all_for(mpi).into_iter().filter(is_wanted).try_for_each(|program| whole(mpi, program, rounds))
}

fn verdict(is_met: bool) -> &'static str {
    if is_met { "met" } else { "MISSED" }
}

fn calls(mpi: &Mpi) -> Result<()> {
    let program = mpi.compile_c("passthrough", &sources().join("passthrough.c"), &["-O2"])?;
    let job = Job::new(mpi, [program]).ranks(2).agents(Some("--agents 1")).core_for_each_rank();
    let outcome = job.preload(mpi).set("OUTBOARD_MPI_REQUIRE=1").run()?;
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

fn median(mut samples: Vec<f64>) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[samples.len() / 2]
}

/// The ratio is the median over pairs of runs, which follow each other in alternating order.
fn whole(mpi: &Mpi, program: Program, rounds: u32) -> Result<()> {
    let job = || {
        let job = program.job(mpi, true)?.ranks(2).agents(Some("--agent-set cores=[1]"));
        anyhow::Ok(job.inside(&["taskset", "-c", "0"]))
    };
    let (mut times, mut share) = (Vec::new(), (0, 0));
    for round in 0..rounds {
        let early = (round % 2 == 0).then(|| job()?.run()).transpose()?;
        let layered = job()?.preload(mpi).with_report().set("OUTBOARD_MPI_REQUIRE=1").run()?;
        let plain = early.map_or_else(|| job()?.run(), Ok)?;
        plain.success()?;
        // Over a long run, molecular dynamics amplifies the last bit.
        if program != Program::Lammps {
            same_results(&plain, &layered)?;
        }
        share = layered.success()?.offloaded()?;
        times.push([plain.time, layered.time].map(|time| time.as_secs_f64()));
    }
    let column = |pick: fn(&[f64; 2]) -> f64| median(times.iter().map(pick).collect());
    let (plain, layered, ratio) =
        (column(|pair| pair[0]), column(|pair| pair[1]), column(|pair| pair[1] / pair[0]));
    let (name, (some, all)) = (program.name(), share);
    println!(
        "| {name} | {plain:.2} | {layered:.2} | {ratio:.3} | {some} of {all} | {} |",
        verdict(ratio <= PROGRAM_LIMIT)
    );
    Ok(())
}
