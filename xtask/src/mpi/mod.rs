//! `cargo xtask mpi`: the MPI layer under real MPI libraries and programs.

mod bench;
mod cases;
mod grid;
mod heap;
mod job;
mod lab;
mod library;
mod loading;
mod own_agent;
mod profile;
mod programs;

use std::process::{Command, ExitCode};
use std::time::Instant;

use anyhow::{Result, ensure};

pub use self::lab::in_the_lab;
use self::library::{Library, Mpi, Profile};
use self::programs::Program;
use crate::tools::run;

/// Test the MPI layer, or measure what it costs.
#[derive(clap::Args)]
pub struct Task {
    /// The libraries to use.
    #[arg(long, value_delimiter = ',', default_value = "openmpi4,mpich4")]
    with: Vec<Library>,
    /// Also run the slow tests and programs.
    #[arg(long)]
    slow: bool,
    /// Measure instead, with a release build and the first library.
    #[arg(long)]
    bench: bool,
    /// How often the measurement runs each program, with the layer and without.
    #[arg(long, default_value_t = 21, value_parser = clap::value_parser!(u32).range(5..=1000))]
    rounds: u32,
    /// The collectives of the measurement `grid`, by their MPI names [default: all].
    #[arg(long, value_delimiter = ',')]
    collectives: Vec<String>,
    /// The rules for the measurement `grid`. With "from 0" it shows where offload wins [default: the layer's own].
    #[arg(long)]
    rules: Option<String>,
    /// Run the measurement `grid` with the heap, for the calls that go through the layer.
    #[arg(long)]
    heap: bool,
    /// Only the tests or programs whose names contain this.
    #[arg(default_value = "")]
    filter: String,
}

impl Task {
    pub fn run(&self) -> Result<ExitCode> {
        if self.bench {
            let mpi = Mpi::build(self.with[0], Profile::Release)?;
            if "grid".contains(&self.filter) {
                grid::run(&mpi, &self.collectives, self.rules.as_deref(), self.heap)?;
            }
            bench::run(&mpi, self.rounds, &self.filter)?;
        } else {
            test(&self.with, |name, is_slow| (self.slow || !is_slow) && name.contains(&self.filter))?;
        }
        Ok(ExitCode::SUCCESS)
    }
}

/// Debian's two libraries, and mpi4py.
pub fn quick() -> Result<()> {
    test(&[Library::Openmpi4, Library::Mpich4], |_, is_slow| !is_slow)
}

/// PETSc, HDF5, LAMMPS, and sizes past 4 GiB.
pub fn slow() -> Result<()> {
    test(&[Library::Openmpi4, Library::Mpich4], |_, is_slow| is_slow)
}

/// conda-forge's two libraries, and the standard ABI.
pub fn newest() -> Result<()> {
    test(&[Library::Openmpi5, Library::Mpich5, Library::StandardAbi], |_, is_slow| !is_slow)
}

/// Checks the types of the Python programs. The check `python-lint` lints them.
pub fn check_types() -> Result<()> {
    let mut mypy = Command::new(crate::python::Environment::conda_forge()?.program("mypy"));
    run(mypy
        .args(["--strict", "--ignore-missing-imports", "--cache-dir", "/dev/null"])
        .arg(library::sources()))
}

/// Runs every wanted test, also after one has failed.
fn test(libraries: &[Library], is_wanted: impl Fn(&str, bool) -> bool) -> Result<()> {
    let all: Vec<Mpi> =
        libraries.iter().map(|&library| Mpi::build(library, Profile::Debug)).collect::<Result<_>>()?;
    let (mut ran, mut failed) = (0, Vec::new());
    let mut attempt = |mpi: &Mpi, name: &str, is_slow: bool, test: &dyn Fn() -> Result<()>| {
        if is_wanted(name, is_slow) {
            let (started, outcome) = (Instant::now(), test());
            let title = format!("{} {name}", mpi.name());
            let word = if outcome.is_ok() { "passed" } else { "FAILED" };
            eprintln!("{word} {:>5.1} s  {title}", started.elapsed().as_secs_f64());
            ran += 1;
            if let Err(error) = outcome {
                eprintln!("{error:#}");
                failed.push(title);
            }
        }
    };
    for mpi in &all {
        for (name, case) in cases::QUICK {
            attempt(mpi, name, false, &|| case(mpi));
        }
        attempt(mpi, "heap", false, &|| heap::keeps_meaning(mpi));
        if mpi.library == Library::Openmpi4 {
            attempt(mpi, "heap-aside", false, &|| heap::stands_aside(mpi));
            attempt(mpi, "heap-workers", false, &|| heap::workers(mpi));
        }
        for (name, case) in cases::SLOW {
            attempt(mpi, name, true, &|| case(mpi));
        }
        if !matches!(mpi.library, Library::Openmpi4 | Library::Mpich4) {
            attempt(mpi, "session", false, &|| loading::session(mpi));
        }
        for program in Program::all_for(mpi) {
            attempt(mpi, program.name(), program.is_slow(mpi), &|| program.compare(mpi));
            if heap::PROGRAMS.contains(&program) {
                attempt(mpi, &format!("heap-{}", program.name()), true, &|| heap::compare(mpi, program));
            }
        }
    }
    ensure!(ran > 0, "no test has such a name; the slow ones need --slow");
    ensure!(failed.is_empty(), "failed: {}", failed.join(", "));
    Ok(())
}
