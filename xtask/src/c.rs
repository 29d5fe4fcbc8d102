//! `cargo xtask header`, and the checks of the C interface that need more than a compiler.

use std::fs;
use std::process::{Command, ExitCode};

use anyhow::{Result, ensure};

use crate::tools::{cached, cargo, ignored_tests, read, require, run, workspace};

const HEADER: &str = "host-lib/c/include/outboard.h";
/// Another release would lay the header out differently.
const CBINDGEN: &str = "cbindgen@0.29.2";

fn generate() -> Result<String> {
    let root = cached("cbindgen", CBINDGEN, |root| {
        run(cargo("install").args(["--quiet", "--locked", "--debug", CBINDGEN, "--root"]).arg(root))
    })?;
    let mut cbindgen = Command::new(root.join("bin/cbindgen"));
    read(cbindgen.current_dir(workspace().join("host-lib/c")).args([
        "--quiet",
        "--config",
        "cbindgen.toml",
        "src/lib.rs",
    ]))
}

pub fn write_header() -> Result<ExitCode> {
    fs::write(workspace().join(HEADER), generate()?)?;
    Ok(ExitCode::SUCCESS)
}

pub fn header_is_current() -> Result<()> {
    let is_current = fs::read_to_string(workspace().join(HEADER))? == generate()?;
    ensure!(is_current, "{HEADER} does not match the source; run `cargo xtask header`");
    Ok(())
}

pub fn valgrind() -> Result<()> {
    require(&[("valgrind", "valgrind")])?;
    run(&mut ignored_tests("c::valgrind_finds_nothing"))
}
