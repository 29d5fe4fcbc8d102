//! The checks `launchers` and `slurm`, which start jobs with the real launchers.

use std::process::Command;

use anyhow::{Context, Result};
use tempfile::TempDir;

use crate::debian::{Arch, Archive};
use crate::tools::{
    cached, cargo, ignored_tests, on_loopback, path_with_sbin, require, run, target_dir,
    without_cargo_variables, workspace,
};

const SLURM_PACKAGES: [&str; 1] = ["slurm-wlm"];

/// Starts ranks with MPICH's and Open MPI's `mpirun`.
pub fn mpirun() -> Result<()> {
    require(&[("mpiexec.hydra", "mpich"), ("mpirun.openmpi", "openmpi-bin"), ("ip", "iproute2")])?;
    let tests = ignored_tests("launchers::real");
    let mut isolated = without_cargo_variables(on_loopback(tests.get_program()));
    run(isolated.args(tests.get_args()).current_dir(workspace()))
}

/// Runs jobs under Debian's Slurm. It is unpacked and not installed, and it runs in namespaces that end with the check.
pub fn slurm() -> Result<()> {
    require(&[("ip", "iproute2"), ("unshare", "util-linux"), ("mpicc.mpich", "libmpich-dev")])?;
    run(Command::new("unshare").args(["--net", "true"])).context("making network namespaces takes root")?;
    let slurm = cached("slurm", SLURM_PACKAGES, |root| {
        Archive::open(Arch::NATIVE)?.unpack_with_dependencies(&SLURM_PACKAGES, root)
    })?;
    // This builds `outboard` as `cargo test` does, so nothing is compiled twice.
    run(cargo("test").args(["--test", "e2e", "--no-run"]))?;
    let folder = TempDir::with_prefix("outboard-slurm-")?;
    let mut unshare = Command::new("unshare");
    unshare.args(["--net", "--mount", "--uts", "--ipc", "--pid", "--mount-proc", "--fork", "--kill-child"]);
    unshare
        .arg(workspace().join("tests/slurm/cluster.sh"))
        .arg(slurm)
        .arg(workspace().join("tests/slurm/jobs.sh"));
    let path = format!("{}:{}", target_dir().join("debug").display(), path_with_sbin());
    run(unshare.env("PATH", path).current_dir(&folder))
}
