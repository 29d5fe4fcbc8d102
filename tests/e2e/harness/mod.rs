//! Real agents and ranks for a test.
//!
//! `E2E_AGENT_FLAGS` is added to every agent's flags, and ranks inherit `OUTBOARD_LINK` and `OUTBOARD_FABRIC`, so
//! the same tests run over every link and fabric.

mod agent;
mod job;
mod operation;
mod process;

use std::process::{Command, Output};
use std::time::{Duration, Instant};

pub use agent::{Agent, agents};
pub use job::{Job, Rank};
pub use operation::{Memory, Operation};
pub use process::{TestProcess, cpu_time};

pub const OUTBOARD: &str = env!("CARGO_BIN_EXE_outboard");

/// After this long, a test is taken to hang.
pub const TIMEOUT: Duration = Duration::from_secs(300);

pub const MODES: [&str; 3] = ["offload", "host", "thread"];

/// Runs `body` as each rank of a job on fresh agents.
#[track_caller]
pub fn run(ranks: usize, agent_count: usize, body: fn(&Rank)) {
    Job::start(&agents(agent_count, &[]), ranks, &[], body).finish();
}

/// The same, once in each progress mode.
#[track_caller]
pub fn run_in_every_mode(ranks: usize, agent_count: usize, body: fn(&Rank)) {
    let agents = agents(agent_count, &[]);
    for mode in MODES {
        Job::start(&agents, ranks, &[("OUTBOARD_PROGRESS", mode)], body).finish();
    }
}

#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let started = Instant::now();
    while !holds() {
        assert!(started.elapsed() < TIMEOUT, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// A socket name that no other test has.
pub fn unique_address() -> String {
    format!("@outboard-test-{:016x}", getrandom::u64().unwrap())
}

/// Runs a command, which must succeed, and returns its standard output.
#[track_caller]
pub fn printed(command: &mut Command) -> String {
    let Output { status, stdout, stderr } = command.output().unwrap();
    let stdout = String::from_utf8(stdout).unwrap();
    assert!(status.success(), "{command:?}: {stdout}{}", String::from_utf8_lossy(&stderr));
    stdout
}
