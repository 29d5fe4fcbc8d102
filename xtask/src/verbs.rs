//! The checks of RDMA that need no lab: our declarations of libibverbs, and the tests on the stand-in for it.

use std::fs;
use std::process::Command;

use anyhow::Result;

use crate::cross::FEATURES;
use crate::tools::{LIBCLANG, cargo, require, run, target_dir, workspace};

const HEADER: (&str, &str) = ("/usr/include/infiniband/verbs.h", "libibverbs-dev");

/// Compares our declarations of libibverbs with its header.
pub fn check_header() -> Result<()> {
    require(&[HEADER, ("c++", "g++")])?;
    run(cargo("test").args(["--package", "outboard-verbs-sys", "--", "--ignored"]))
}

/// Builds the stand-in, and runs the end-to-end tests that need it.
pub fn check() -> Result<()> {
    require(&[HEADER, LIBCLANG])?;
    let folder = target_dir().join("verbs-stand-in");
    fs::create_dir_all(&folder)?;
    let mut cc = Command::new("cc");
    cc.current_dir(workspace()).args([
        "-std=gnu2x",
        "-Wall",
        "-Wextra",
        "-Werror",
        "-O1",
        "-g",
        "-shared",
        "-fPIC",
    ]);
    run(cc
        .args(["tests/verbs/devices.c", "tests/verbs/queues.c", "-o"])
        .arg(folder.join("libibverbs.so.1")))?;
    let mut test = cargo("test");
    test.args(["--features", FEATURES, "--test", "e2e", "--", "--ignored", "verbs::"]);
    run(test.env("LD_LIBRARY_PATH", folder).env("DOCA_STAND_IN_FOLDER", crate::doca::stand_in(true)?))
}
