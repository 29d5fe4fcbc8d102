//! The project's checks, lab and builds.

mod c;
mod checks;
mod compare;
mod cross;
mod debian;
mod doca;
mod fuzz;
mod glibc;
mod instructions;
mod lab;
mod launchers;
mod mpi;
mod neon;
mod package;
mod peers;
mod python;
mod release;
mod tools;
mod verbs;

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
    /// Make the C header again from the Rust source.
    Header,
    Install(package::Install),
    Doca(doca::Doca),
    Lab(lab::Lab),
    Package(package::Package),
    Wheel(python::Wheel),
    Mpi(mpi::Task),
    Peers(peers::Peers),
    /// Measure this machine, and make the README's picture of the report again.
    Picture,
}

fn main() -> ExitCode {
    let outcome = match Task::parse() {
        Task::Ci(checks) => checks.quick(),
        Task::Full(checks) => checks.full(),
        Task::Cross(task) => task.run(),
        Task::Header => c::write_header(),
        Task::Install(task) => task.run(),
        Task::Doca(task) => task.run(),
        Task::Lab(task) => task.run(),
        Task::Package(task) => task.run(),
        Task::Wheel(task) => task.run(),
        Task::Mpi(task) => task.run(),
        Task::Peers(task) => task.run(),
        Task::Picture => compare::picture(),
    };
    outcome.unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}
