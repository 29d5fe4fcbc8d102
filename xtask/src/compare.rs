//! The tests of `outboard compare` that need a browser or MPI, and the picture of its report.

use std::process::{Command, ExitCode};

use anyhow::Result;
use tempfile::TempDir;

use crate::tools::{build_with_layer, ignored_tests, is_root, require, run, target_dir, workspace};

const CHROMIUM: [(&str, &str); 1] = [("chromium", "chromium")];

pub fn in_a_browser() -> Result<()> {
    require(&CHROMIUM)?;
    run(&mut ignored_tests("compare::browser"))
}

/// With each of Debian's libraries.
pub fn with_mpi() -> Result<()> {
    run(&mut build_with_layer())?;
    for (suffix, packages) in [("openmpi", "libopenmpi-dev openmpi-bin"), ("mpich", "libmpich-dev mpich")] {
        let [mpicc, mpirun] = ["mpicc", "mpirun"].map(|name| format!("{name}.{suffix}"));
        require(&[(&mpicc, packages), (&mpirun, packages)])?;
        let mut test = ignored_tests("compare::mpi");
        test.envs([("MPICC", mpicc), ("MPIRUN", mpirun)])
            .env("MPI_LAYER", target_dir().join("debug/liboutboard_mpi.so"));
        run(test.arg("--test-threads=1"))?;
    }
    Ok(())
}

/// Measures this machine, and saves the top of the page as `docs/report.png`.
pub fn picture() -> Result<ExitCode> {
    require(&CHROMIUM)?;
    let (out, profile) = (target_dir().join("report"), TempDir::new()?);
    run(build_with_layer().arg("--release"))?;
    run(Command::new(target_dir().join("release/outboard")).args(["compare", "--out"]).arg(&out))?;

    let mut chromium = Command::new("chromium");
    chromium.args(["--headless", "--disable-gpu", "--no-first-run", "--disable-background-networking"]);
    chromium.args([
        "--disable-component-update",
        "--disable-sync",
        "--hide-scrollbars",
        "--window-size=1240,1330",
    ]);
    chromium.args(is_root()?.then_some("--no-sandbox"));
    chromium.arg(format!("--user-data-dir={}", profile.path().display()));
    chromium.arg(format!("--screenshot={}", workspace().join("docs/report.png").display()));
    run(chromium.arg(out.join("report.html")))?;
    Ok(ExitCode::SUCCESS)
}
