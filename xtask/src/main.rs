//! The project's checks, lab and builds.

mod cross;
mod debian;
mod lab;
mod tools;

use std::process::ExitCode;

use clap::Parser;

/// The project's checks, lab and builds.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    Cross(cross::Cross),
    Lab(lab::Lab),
}

fn main() -> ExitCode {
    let outcome = match Task::parse() {
        Task::Cross(task) => task.run(),
        Task::Lab(task) => task.run(),
    };
    outcome.unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}
