//! The checks of failure handling that need more than Rust.

use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::monitoring::{build_counted, instructions};
use crate::tools::{cargo, path_with_sbin, require, run};

/// Partitions between network namespaces.
pub fn partitions() -> Result<()> {
    require(&[("ip", "iproute2"), ("nsenter", "util-linux"), ("unshare", "util-linux")])?;
    run(Command::new("unshare").args(["--net", "true"])).context("making network namespaces takes root")?;
    run(cargo("test")
        .args(["--test", "e2e", "--", "--ignored", "failures::partition"])
        .env("PATH", path_with_sbin()))
}

/// Signatures and deadlines must add under 10% to an agent's instructions for an 8 B allreduce.
pub fn check_cost() -> Result<()> {
    require(&[("valgrind", "valgrind")])?;
    run(build_counted().env("OUTBOARD_BUILD_WITHOUT_CHECKS", "1"))?;
    let without = [instructions("on", 1)?, instructions("on", 2)?];
    run(&mut build_counted())?;
    for (agents, without) in (1..).zip(without) {
        let with = instructions("on", agents)?;
        let percent = 100.0 * (with / without - 1.0);
        println!(
            "2 ranks on {agents} agents: {with:.0} instructions, and {without:.0} unchecked: {percent:+.1}%"
        );
        ensure!(with > without, "the build without the checks has them");
        ensure!(percent < 10.0, "the checks may cost 10%");
    }
    Ok(())
}
