//! The report of `outboard compare`: its test in a browser, and its picture.

use std::process::{Command, ExitCode};

use anyhow::Result;
use tempfile::TempDir;

use crate::tools::{cargo, read, require, run, target_dir, workspace};

const CHROMIUM: [(&str, &str); 1] = [("chromium", "chromium")];

pub fn in_a_browser() -> Result<()> {
    require(&CHROMIUM)?;
    run(cargo("test").args(["--test", "e2e", "--", "--ignored", "compare::browser"]))
}

/// Measures allreduce on this machine, and saves the top of the page as `docs/report.png`.
pub fn picture() -> Result<ExitCode> {
    require(&CHROMIUM)?;
    let (out, profile) = (target_dir().join("report"), TempDir::new()?);
    let mut build = cargo("build");
    run(build.args(["--release", "--package", "outboard-cli", "--package", "outboard-mpi"]))?;
    run(Command::new(target_dir().join("release/outboard"))
        .args(["compare", "allreduce", "--out"])
        .arg(&out))?;

    let mut chromium = Command::new("chromium");
    chromium.args(["--headless", "--disable-gpu", "--no-first-run", "--disable-background-networking"]);
    chromium.args([
        "--disable-component-update",
        "--disable-sync",
        "--hide-scrollbars",
        "--window-size=1240,1330",
    ]);
    chromium.args((read(Command::new("id").arg("-u"))?.trim() == "0").then_some("--no-sandbox"));
    chromium.arg(format!("--user-data-dir={}", profile.path().display()));
    chromium.arg(format!("--screenshot={}", workspace().join("docs/report.png").display()));
    run(chromium.arg(out.join("report.html")))?;
    Ok(ExitCode::SUCCESS)
}
