//! The check `fuzz`: runs the harness in `tests/fuzz` under libFuzzer for a bounded time.
//!
//! `FUZZ_SECONDS` sets the time. `FUZZ_INPUT=FILE cargo test --test fuzz` replays an input that libFuzzer has saved.

use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::tools::{cargo, read, require, target_dir};

const DEFAULT_SECONDS: u32 = 240;

/// Makes the compiler count the edges that are taken and report comparisons, as `cargo fuzz` does. Stable Rust has no
/// sanitizers, so the harness relies on assertions and overflow checks.
const COVERAGE_FLAGS: &str = r#"[
    "-Cpasses=sancov-module",
    "-Cllvm-args=-sanitizer-coverage-level=3",
    "-Cllvm-args=-sanitizer-coverage-inline-8bit-counters",
    "-Cllvm-args=-sanitizer-coverage-pc-table",
    "-Cllvm-args=-sanitizer-coverage-trace-compares",
    "--cfg=fuzzing",
]"#;

pub fn check() -> Result<()> {
    require(&[("c++", "g++")])?;
    let seconds = env::var("FUZZ_SECONDS").map_or(Ok(DEFAULT_SECONDS), |text| text.parse());
    let seconds = seconds.context("FUZZ_SECONDS is not a whole number")?;
    ensure!(seconds > 0, "FUZZ_SECONDS must be at least 1");
    let (program, folder) = (build()?, target_dir().join("fuzz"));
    let log_file = folder.join("libfuzzer.log");

    eprintln!("fuzzing for {seconds} s; the log is {}", log_file.display());
    let mut fuzzer = Command::new(program);
    fuzzer.current_dir(&folder).stderr(fs::File::create(&log_file)?);
    // A case takes milliseconds, so libFuzzer cannot afford its default of starting with very short inputs.
    fuzzer.args(["-len_control=0", "-max_len=1024", "-timeout=120", &format!("-max_total_time={seconds}")]);
    // A case reaches thousands of edges, and the entropic schedule's bookkeeping for them takes longer than the case.
    fuzzer.arg("-entropic=0");
    let status = fuzzer.arg(format!("-artifact_prefix={}/", folder.display())).status()?;
    let log = String::from_utf8_lossy(&fs::read(&log_file)?).into_owned();
    if !status.success() {
        log.lines().filter(|line| !line.starts_with('#')).for_each(|line| eprintln!("{line}"));
    }
    ensure!(
        status.success(),
        "libFuzzer found a failure; replay the file named above with FUZZ_INPUT=FILE cargo test --test fuzz"
    );

    let (first, last) = (edges(&log, "INITED")?, edges(&log, "DONE")?);
    println!("libFuzzer covered {first} edges with its first input, and {last} after {seconds} s");
    ensure!(last > first, "libFuzzer gets no coverage feedback");
    Ok(())
}

/// Builds the instrumented harness, and returns its path.
fn build() -> Result<PathBuf> {
    let mut build = cargo("test");
    build.args(["--package", "outboard-driver", "--test", "fuzz", "--no-run"]);
    // Naming the target keeps the flags away from build scripts, which are not linked with libFuzzer.
    build.args(["--target", "host-tuple", "--target-dir"]).arg(target_dir().join("fuzz"));
    build.args(["--config", &format!("build.rustflags={COVERAGE_FLAGS}")]);
    let messages = read(build.arg("--message-format=json-render-diagnostics"))?;
    let mut messages = messages.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
    messages
        .find_map(|message| Some(message["executable"].as_str()?.into()))
        .context("cargo built no program")
}

/// The number of covered edges in the line of libFuzzer's log that reports `event`.
fn edges(log: &str, event: &str) -> Result<u64> {
    let count = log.lines().find_map(|line| {
        let words: Vec<&str> = line.split_whitespace().collect();
        matches!(words[..], [_, name, "cov:", _, ..] if name == event).then(|| words[3].parse().ok())?
    });
    count.with_context(|| format!("libFuzzer's log gives no coverage at {event}"))
}
