//! The release's examples, C tests and benchmark, run with today's agents.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use outboard::Collective;
use serde_json::Value;
use tempfile::TempDir;

use super::{current_build, released};
use crate::harness::{Agent, OUTBOARD, TestProcess, eventually, printed, unique_address};

const C_EXAMPLE: &str = "source/host-lib/c/examples";
const RELEASED_HEADERS: &str = "source/host-lib/c/include";
const LIBRARY: &str = "liboutboard.so.1";

/// The release's C tests, with the number of ranks that each needs. The test `version` is left out, because it
/// requires the header and the library to have the same release number.
const C_TESTS: [(&str, u32); 12] = [
    ("collectives", 3),
    ("persistent", 2),
    ("teams", 4),
    ("threads", 2),
    ("forked", 2),
    ("arguments", 2),
    ("gpu_memory", 2),
    ("mismatch", 2),
    ("timeout", 2),
    ("held_buffers", 1),
    ("shrink", 3),
    ("quiesce", 2),
];

/// Runs `ranks` copies of a program on two of today's agents, or on one for a single rank.
fn job(ranks: u32, program: &Path) -> Command {
    let mut run = Command::new(OUTBOARD);
    run.args(["run", "--agents", &ranks.min(2).to_string(), "-n", &ranks.to_string(), "--"]).arg(program);
    run
}

/// A C program with no built-in search path, so that each run chooses its library.
struct CProgram {
    path: PathBuf,
    _folder: TempDir,
}

impl CProgram {
    /// Compiles the C files in the folder `sources`, and links them with the library in the folder `libraries`.
    fn build(sources: &Path, headers: &Path, libraries: &Path) -> Self {
        let folder = TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let path = folder.path().join("program");
        let files = fs::read_dir(sources).unwrap().map(|entry| entry.unwrap().path());
        let mut cc = Command::new("cc");
        cc.args(["-std=c11", "-pedantic", "-Wall", "-Wextra", "-Werror", "-pthread"]);
        cc.arg("-I").arg(headers).arg("-o").arg(&path);
        cc.args(files.filter(|file| file.extension().is_some_and(|extension| extension == "c")));
        printed(cc.arg(libraries.join(LIBRARY)));
        Self { path, _folder: folder }
    }

    /// Builds one of the release's programs as its users did.
    fn released(sources: &str) -> Self {
        Self::build(&released(sources), &released(RELEASED_HEADERS), &released("lib"))
    }

    /// A job whose ranks load the library in the folder `libraries`.
    fn job(&self, ranks: u32, libraries: &Path) -> Command {
        let loaded = printed(Command::new("ldd").arg(&self.path).env("LD_LIBRARY_PATH", libraries));
        assert!(loaded.contains(&format!("{LIBRARY} => {}", libraries.join(LIBRARY).display())), "{loaded}");
        let mut job = job(ranks, &self.path);
        job.env("LD_LIBRARY_PATH", libraries);
        job
    }
}

fn run_c_example(example: &CProgram, libraries: &Path) {
    let output = printed(&mut example.job(4, libraries));
    assert_eq!(output.matches("the sum is 10, with 0 wrong elements").count(), 4, "{output}");
}

/// Runs the release's C example and C tests, as built for the release, with the library in the folder `libraries`.
fn run_released_c_programs(libraries: &Path) {
    run_c_example(&CProgram::released(C_EXAMPLE), libraries);
    let tests = CProgram::released("source/tests/c");
    for (name, ranks) in C_TESTS {
        printed(tests.job(ranks, libraries).arg(name));
    }
}

#[test]
#[ignore = "needs a build of the release"]
fn the_rust_example_compiles_against_todays_crate_and_runs() {
    let folder = TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let program = folder.path().join("overlap");
    let mut rustc = Command::new(env::var_os("RUSTC").unwrap_or("rustc".into()));
    rustc
        .args(["--edition", "2024", "-o"])
        .arg(&program)
        .arg(released("source/host-lib/examples/overlap.rs"));
    rustc.arg(format!("--extern=outboard={}", current_build().join("liboutboard.rlib").display()));
    printed(rustc.arg(format!("-Ldependency={}", current_build().join("deps").display())));
    let output = printed(&mut job(4, &program));
    assert_eq!(output.lines().filter(|line| line.ends_with(": 6")).count(), 4, "{output}");
}

#[test]
#[ignore = "needs a build of the release"]
fn the_c_example_compiles_against_todays_header_and_runs() {
    let headers = Path::new(env!("CARGO_MANIFEST_DIR")).join("../host-lib/c/include");
    run_c_example(&CProgram::build(&released(C_EXAMPLE), &headers, current_build()), current_build());
}

#[test]
#[ignore = "needs a build of the release"]
fn the_c_binaries_run_with_todays_library() {
    run_released_c_programs(current_build());
}

#[test]
#[ignore = "needs a build of the release"]
fn the_c_library_works_with_todays_agent() {
    run_released_c_programs(&released("lib"));
}

/// The sizes travel inside the descriptor, as one eager message, and in several chunks.
#[test]
#[ignore = "needs a build of the release"]
fn the_rust_library_gets_right_results_for_every_collective_from_todays_agent() {
    let arguments = "bench all --progress offload --buffers library,registered,plain --sizes 64,2K,1M";
    let mut bench = job(4, &released("bin/outboard"));
    let output = printed(bench.args(arguments.split(' ')).args(["--iters", "2", "--time-only", "--json"]));
    let rows: Vec<Value> = output.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    for row in &rows {
        assert!(row["verified"] == true && row["agents"] == 2 && row["progress"] == "offload", "{row}");
    }
    // Later releases add collectives at the end of the list.
    for collective in &Collective::ALL[..18] {
        assert!(
            rows.iter().any(|row| row["collective"] == collective.to_string()),
            "{collective} did not run"
        );
    }
}

#[test]
#[ignore = "needs a build of the release"]
fn a_handover_waits_for_a_job_of_the_release() {
    let mut agent = Agent::start("a0", &["--set", "drain_timeout=1h"]);
    let mut bench = Command::new(released("bin/outboard"));
    bench.args("bench --progress offload --sizes 8 --iters 10000 --time-only --json".split(' '));
    bench.env("OUTBOARD_AGENT", &agent.address).env("OUTBOARD_RENDEZVOUS", unique_address());
    let rank = TestProcess::start("rank".into(), bench.env("OUTBOARD_RANK", "0").env("OUTBOARD_SIZE", "1"));
    eventually("it runs", || agent.figures().requests_done > 100);
    agent.restart();
    assert_eq!(serde_json::from_str::<Value>(&rank.read_line()).unwrap()["verified"], true);
}
