//! What the layer costs with its default settings: for one call, and for whole programs. And what offloading gains
//! at each size, which those settings rest on.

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
    if "sizes".contains(filter) {
        sizes(mpi)?;
    }
    if "heap".contains(filter) {
        super::heap::measure(mpi, rounds)?;
    }
    let mut programs = Program::all_for(mpi);
    programs.retain(|program| {
        !matches!(program, Program::Fortran(77 | 90) | Program::PipMpi4py) && program.name().contains(filter)
    });
    if !programs.is_empty() {
        println!(
            "\nWhole jobs on {}: two ranks on core 0, the agent on core 1, medians of {rounds} runs.\n",
            mpi.name()
        );
        println!(
            "| Program | Plain, s | With the layer, s | Ratio | 90% interval | Calls offloaded | At most {PROGRAM_LIMIT} |"
        );
        println!("|---|--:|--:|--:|--:|--:|---|");
    }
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

fn sizes(mpi: &Mpi) -> Result<()> {
    let program = mpi.compile_c("sizes", &sources().join("sizes.c"), &["-O2"])?;
    let job = beside_the_agent(Job::new(mpi, [program])).with_layer();
    let outcome = job.set("OUTBOARD_MPI_REQUIRE=1").set("OUTBOARD_MPI_MIN_BYTES=0").run()?;
    println!(
        "\nAn allreduce of malloc memory on {}, and the ratio when it is offloaded: two ranks on core 0, the agent on \
         core 1, medians of alternating batches.\n",
        mpi.name()
    );
    println!("| Size | Blocking, µs | Ratio | Non-blocking, µs | Ratio | The same with work, µs | Ratio |");
    println!("|--:|--:|--:|--:|--:|--:|--:|");
    outcome.success()?.output.lines().for_each(|line| println!("| {} |", line.replace('\t', " | ")));
    Ok(())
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

/// The ratio is the median over pairs of runs, which follow each other in alternating order.
fn whole(mpi: &Mpi, program: Program, rounds: u32) -> Result<()> {
    let job = || program.job(mpi, true).map(beside_the_agent);
    let (mut times, mut share) = (Vec::new(), (0, 0));
    for round in 0..rounds {
        let early = (round % 2 == 0).then(|| job()?.run()).transpose()?;
        let layered = job()?.with_layer().with_report().set("OUTBOARD_MPI_REQUIRE=1").run()?;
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
    let interval = interval(times.iter().map(|pair| pair[1] / pair[0]).collect());
    let is_certain = interval.is_some_and(|(low, high)| high <= PROGRAM_LIMIT || low > PROGRAM_LIMIT);
    let interval = interval.map_or(String::new(), |(low, high)| format!("{low:.3} to {high:.3}"));
    let (name, (some, all)) = (program.name(), share);
    println!(
        "| {name} | {plain:.2} | {layered:.2} | {ratio:.3} | {interval} | {some} of {all} | {}{} |",
        verdict(ratio <= PROGRAM_LIMIT),
        if is_certain { "" } else { ", within the noise" }
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_interval_is_the_sign_tests() {
        let of = |count: u32| interval((1..=count).rev().map(f64::from).collect());
        assert_eq!([of(4), of(5), of(21)], [None, Some((1.0, 5.0)), Some((7.0, 15.0))]);
    }
}
