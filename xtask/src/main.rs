//! The project's checks, lab and builds.

mod checks;
mod cross;
mod debian;
mod lab;
mod peers;
mod tools;

use std::process::ExitCode;

use clap::Parser;

/// The project's checks, lab and builds.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Run the checks that `.ci/run` runs after `cargo test`.
    Ci(checks::Checks),
    /// Run every check, the slow ones too.
    Full(checks::Checks),
    Cross(cross::Cross),
    Lab(lab::Lab),
    Peers(peers::Peers),
}

fn main() -> ExitCode {
    let outcome = match Task::parse() {
        Task::Ci(checks) => checks.quick(),
        Task::Full(checks) => checks.full(),
        Task::Cross(task) => task.run(),
        Task::Lab(task) => task.run(),
        Task::Peers(task) => task.run(),
    };
    outcome.unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}
