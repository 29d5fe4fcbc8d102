//! The MPI layer over the `rdma` link and the `verbs` fabric, in a guest of the lab.

use std::time::Duration;

use anyhow::{Result, ensure};

use super::library::{Library, Mpi, Profile, sources};
use crate::cross::FEATURES;
use crate::debian::Arch;
use crate::lab::{Guest, Plan, SETTINGS};
use crate::tools::{build_with_layer, run, target_dir};

const AGENTS: &str = "run --agents 2 --link rdma --fabric verbs --agent-set pool=4M --agent-set spin=0us \
                      --agent-set silence=1min --";
/// MPI's own messages stay in shared memory.
const LAUNCHER_FLAGS: &str = "--allow-run-as-root --oversubscribe --bind-to none --mca pml ob1 --mca btl self,vader \
                              --mca osc ^ucx --mca mpi_yield_when_idle 1 -n 2";

/// What the report must say in each run of `tests/mpi/memory.c`.
const RUNS: [(&str, &str); 2] =
    [("", "reuses of a registration"), ("OUTBOARD_MEMORY_CACHE=0", "registered for each call")];

pub fn in_the_lab() -> Result<()> {
    let mpi = Mpi::build(Library::Openmpi4, Profile::Debug)?;
    let program = mpi.compile_c("memory", &sources().join("memory.c"), &[])?;
    run(build_with_layer().args(["--features", FEATURES]))?;
    let [outboard, launcher, layer, program] =
        [mpi.outboard.clone(), mpi.command("mpiexec"), mpi.layer(), program]
            .map(|path| shlex::try_quote(&path.to_string_lossy()).map(String::from));
    let (outboard, launcher, layer, program) = (outboard?, launcher?, layer?, program?);
    let mut script = format!(
        "set -e\n{SETTINGS}export OUTBOARD_MPI_REQUIRE=1 OUTBOARD_MPI_REPORT=1 OUTBOARD_MPI_MIN_BYTES=0\n"
    );
    for (variable, words) in RUNS {
        script += &format!(
            "{outboard} {AGENTS} {launcher} {LAUNCHER_FLAGS} env {variable} LD_PRELOAD={layer} {program} >/run/log 2>&1 \
             || {{ cat /run/log; exit 1; }}
             cat /run/log; grep -q 'offloaded 15 of 15' /run/log; grep -q '{words}' /run/log\n"
        );
    }
    let (folder, script) = (&target_dir(), &script);
    let guest =
        Guest::boot(&Plan { arch: Arch::NATIVE, node: 1, wire: None, folder, script, interactive: false })?;
    ensure!(guest.wait(Duration::from_mins(30))? == 0, "the MPI layer failed in the lab");
    Ok(())
}
