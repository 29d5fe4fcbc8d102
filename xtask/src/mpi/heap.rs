//! The heap: the meaning of `malloc`, when it stands aside, and whole programs with it on.

use std::ffi::OsString;

use anyhow::{Context, Result};

use super::bench::verdict;
use super::job::{Job, Outcome};
use super::library::{Mpi, sources};
use super::programs::{PYTHON, Program, same_results};
use crate::tools::require;

/// The most that the heap may multiply a program's memory and its time by.
const LIMIT: f64 = 1.05;
pub const PROGRAMS: [Program; 5] =
    [Program::Fortran(2008), Program::Mpi4py, Program::Petsc, Program::Hdf5, Program::Lammps];
const ON: &str = "OUTBOARD_MPI_HEAP=1";

/// `tests/mpi/heap.c`, which expects the heap to be `on` or `off`.
fn checks<'a>(mpi: &'a Mpi, expected: &str) -> Result<Job<'a>> {
    let program = mpi.compile_c("heap", &sources().join("heap.c"), &[])?;
    let job = Job::new(mpi, [OsString::from(program), expected.into()]).ranks(2).preload(mpi);
    // Without cross-process copy, as with an agent of another user, the agent can reach only library memory.
    Ok(job.agents(Some("--agent-set cross_process_copy=false")).set("OUTBOARD_MPI_MIN_BYTES=0").with_report())
}

fn passes(job: Job<'_>) -> Result<Outcome> {
    let outcome = job.run()?;
    outcome.success()?.require(outcome.output.contains("passed"), "the program to finish")?;
    Ok(outcome)
}

fn require_served(outcome: &Outcome) -> Result<()> {
    let has_served = outcome.errors.contains("the heap served ") && !outcome.errors.contains("served 0 of");
    outcome.require(has_served, "the heap to serve allocations").map(drop)
}

pub fn keeps_meaning(mpi: &Mpi) -> Result<()> {
    let outcome = passes(checks(mpi, "on")?.set(ON))?;
    let (offloaded, calls) = outcome.offloaded()?;
    outcome.require(offloaded == calls, "every call to be offloaded")?;
    require_served(&outcome)
}

pub fn stands_aside(mpi: &Mpi) -> Result<()> {
    let other = mpi.compile_c("other.so", &sources().join("other_allocator.c"), &["-shared", "-fPIC"])?;
    let (other, layer) = (other.display().to_string(), mpi.layer().display().to_string());
    for (order, cause) in [
        ([&other, &layer], "another allocator comes before liboutboard_mpi.so"),
        ([&layer, &other], "the program has an allocator of its own"),
    ] {
        passes(checks(mpi, "off")?.set(ON).set(format!("LD_PRELOAD={}:{}", order[0], order[1])))?
            .says_once(&format!("warning: the heap is off, because {cause}"))?;
    }
    let outcome = checks(mpi, "off")?.set("OUTBOARD_MPI_HEAP=large").run()?;
    outcome.failure()?.says_once("OUTBOARD_MPI_HEAP is \"large\"; write 1 or 0").map(drop)
}

/// mpi4py with `multiprocessing`.
pub fn workers(mpi: &Mpi) -> Result<()> {
    require(&[("/usr/share/doc/python3-mpi4py", "python3-mpi4py")])?;
    let job =
        || Job::new(mpi, [OsString::from(PYTHON), sources().join("programs/workers.py").into()]).ranks(2);
    let with_heap = job().preload(mpi).with_report().set(ON).run()?;
    same_results(&job().run()?, &with_heap)?;
    require_served(&with_heap)
}

/// Runs a job under the layer, with or without the heap, and returns the peak memory of rank 1 in KiB too.
fn run_measured(mpi: &Mpi, job: Job<'_>, has_heap: bool) -> Result<(Outcome, f64)> {
    require(&[("/usr/bin/time", "time")])?;
    let job = job.preload(mpi).with_report().set("OUTBOARD_MPI_REQUIRE=1");
    let job = job.at_rank_one(r#"set -- /usr/bin/time -f "peak KiB %M" "$@""#);
    let outcome = job.set(format!("OUTBOARD_MPI_HEAP={has_heap}")).run()?;
    let peak =
        outcome.success()?.errors.lines().find_map(|line| line.strip_prefix("peak KiB ")?.parse().ok());
    Ok((outcome, peak.context("`time` printed no peak")?))
}

/// The program gives plain MPI's results with the heap on, and takes about as much memory as with it off.
pub fn compare(mpi: &Mpi, program: Program) -> Result<()> {
    let short = || anyhow::Ok(program.job(mpi, false)?.ranks(4));
    let plain = short()?.run()?;
    for min_bytes in ["", "0"] {
        let job = short()?.preload(mpi).with_report().set(format!("OUTBOARD_MPI_MIN_BYTES={min_bytes}"));
        let with_heap = job.set(ON).run()?;
        same_results(&plain, &with_heap)?;
        require_served(&with_heap)?;
    }
    let long = |has_heap| run_measured(mpi, program.job(mpi, true)?.ranks(2), has_heap);
    let ((_, without), (outcome, with)) = (long(false)?, long(true)?);
    eprintln!("{}: the peak is {without} KiB, and {with} KiB with the heap", program.name());
    outcome.require(with <= LIMIT * without, "at most 5% more memory").map(drop)
}

fn sorted(samples: impl Iterator<Item = f64>) -> Vec<f64> {
    let mut samples: Vec<f64> = samples.collect();
    samples.sort_by(f64::total_cmp);
    samples
}

/// Each ratio is the median over pairs of runs, which follow each other in alternating order.
pub fn measure(mpi: &Mpi, rounds: u32) -> Result<()> {
    println!(
        "\nThe heap on against off, on {}: two ranks with a core each, which the agent shares, and medians of {rounds} runs.\n",
        mpi.name()
    );
    println!("| Program | Off, MiB | Memory ratio | Off, s | Time ratio | Its range | At most {LIMIT} |");
    println!("|---|--:|--:|--:|--:|--:|---|");
    for program in Program::all_for(mpi).into_iter().filter(|program| PROGRAMS.contains(program)) {
        // The peak and the time of each run, without the heap and with it.
        let mut pairs = Vec::new();
        for round in 0..rounds as usize {
            let mut pair = [[0.0; 2]; 2];
            for side in [round % 2, 1 - round % 2] {
                let (outcome, peak) = run_measured(mpi, program.job(mpi, true)?.on_two_cores(), side == 1)?;
                pair[side] = [peak / 1024.0, outcome.time.as_secs_f64()];
            }
            pairs.push(pair);
        }
        let ratios = |figure: usize| sorted(pairs.iter().map(|[off, on]| on[figure] / off[figure]));
        let median = |sorted: Vec<f64>| sorted[sorted.len() / 2];
        let [memory, time] = [0, 1].map(|figure| median(sorted(pairs.iter().map(|[off, _]| off[figure]))));
        let [memory_ratio, time_ratio] = [0, 1].map(|figure| median(ratios(figure)));
        println!(
            "| {} | {memory:.0} | {memory_ratio:.3} | {time:.2} | {time_ratio:.3} | {:.3} to {:.3} | {} |",
            program.name(),
            ratios(1)[0],
            ratios(1)[pairs.len() - 1],
            verdict(memory_ratio.max(time_ratio) <= LIMIT),
        );
    }
    Ok(())
}
