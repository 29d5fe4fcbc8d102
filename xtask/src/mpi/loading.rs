//! The ways in which a program can come by its MPI calls, and what the layer does for each.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use super::job::Job;
use super::library::{Mpi, sources};
use crate::tools::run;

fn source(name: &str) -> PathBuf {
    sources().join("loading").join(name)
}

/// Compiles a file without MPI.
fn compile_plain(mpi: &Mpi, name: &str, source: &Path, flags: &[&str]) -> Result<PathBuf> {
    let mut cc = Command::new("cc");
    run(cc.current_dir(&mpi.folder).args(["-Wall", "-Werror", "-o", name]).arg(source).args(flags))?;
    Ok(mpi.folder.join(name))
}

fn offloading_all<'a>(mpi: &'a Mpi, command: &[&Path]) -> Job<'a> {
    Job::new(mpi, command).ranks(2).with_layer().with_report().set("OUTBOARD_MPI_MIN_BYTES=0")
}

/// A profiler in a library that the program is linked to sees every call, and the layer still offloads.
pub fn linked_profiler(mpi: &Mpi) -> Result<()> {
    let profiler = mpi.compile_c("libprofiler.so", &source("profiler.c"), &["-shared", "-fPIC"])?;
    let program = mpi.compile_c("with-profiler", &source("one_sum.c"), &[&profiler.to_string_lossy()])?;
    let outcome = offloading_all(mpi, &[&program]).run()?;
    let seen = outcome.output.matches("the profiler saw 1 init, 1 post and 1 wait").count();
    outcome.success()?.require(seen == 2, "the profiler to see each call")?.says("offloaded 1 of 1").map(drop)
}

pub fn by_handle(mpi: &Mpi) -> Result<()> {
    let program = compile_plain(mpi, "by-handle", &source("by_handle.c"), &[])?;
    let outcome =
        offloading_all(mpi, &[&program, &mpi.shared_library()]).set("OUTBOARD_MPI_REQUIRE=1").run()?;
    outcome.says_once("OUTBOARD_MPI_REQUIRE is set, and the program's MPI calls did not go through").map(drop)
}

pub fn unknown_library(mpi: &Mpi) -> Result<()> {
    let library = compile_plain(mpi, "libtiny.so", &source("unknown.c"), &["-DLIBRARY", "-shared", "-fPIC"])?;
    let program = compile_plain(mpi, "on-tiny", &source("unknown.c"), &[&library.to_string_lossy()])?;
    let job = || offloading_all(mpi, &[&program]).agents(None);
    job().run()?.success()?.says_once("warning")?.says("does not know the MPI library \"Tiny MPI 1.0\"")?;
    job().set("OUTBOARD_MPI_REQUIRE=1").run()?.failure().map(drop)
}

/// A call on a session's communicator may be waited for after `MPI_Finalize`, where the layer ends.
pub fn session(mpi: &Mpi) -> Result<()> {
    let program = mpi.compile_c("one-sum", &source("one_sum.c"), &[])?;
    let outcome = offloading_all(mpi, &[&program, "session".as_ref()]).run()?;
    outcome.success()?.says("2 passed to MPI: communicator that may belong to a session").map(drop)
}
