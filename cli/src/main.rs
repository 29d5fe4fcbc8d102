//! The `outboard` command. Each subcommand has a file; `local` and `measure` are what they share.

mod advise;
mod bench;
mod compare;
mod credentials;
mod doctor;
mod exec;
mod flags;
mod layer;
mod local;
mod manual;
mod measure;
mod operator;
mod report;
mod run;
mod system;
mod testbed;
mod tune;
mod words;

use std::ffi::OsString;
use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// Non-blocking collectives that a DPU runs while the host computes.
#[derive(Parser)]
#[command(name = "outboard", version = outboard_agent::VERSION)]
struct Cli {
    #[command(subcommand)]
    command: CliCommand,
}

#[derive(Subcommand)]
enum CliCommand {
    /// Measure and verify a collective.
    Bench(bench::BenchArgs),
    /// Compare host with offloaded progress and with MPI, on each fabric, and write a report; or time a whole job.
    Compare(compare::CompareArgs),
    /// Find the fastest algorithms and chunk sizes, and write a tuning file.
    Tune(tune::TuneArgs),
    /// Start agents on this machine and run a command with them.
    Run(run::RunArgs),
    /// Run one rank of an MPI program with the MPI layer, as in `srun outboard exec -- ./app`.
    Exec(exec::ExecArgs),
    /// Say from a job's profile what offload would gain.
    Advise(advise::AdviseArgs),
    /// Show what each team of an agent waits in, for whom, and for how long.
    Status(operator::status::StatusArgs),
    /// Watch agents, teams, rates and stragglers.
    Top(operator::top::TopArgs),
    /// Capture a timeline of collectives, for Perfetto.
    Trace(operator::trace::TraceArgs),
    /// Stop an agent taking new teams, and wait for those that it has.
    Drain(operator::drain::DrainArgs),
    /// Check this machine and its agent, with real transfers.
    Doctor(doctor::DoctorArgs),
    /// Create the credentials of a cluster.
    Credentials(credentials::CredentialsArgs),
    /// Write the man pages and shell completions into a `share` folder.
    #[command(hide = true)]
    Manual { share: std::path::PathBuf },
    /// Be `outboard-agent`, so that local agents need no second program.
    #[command(hide = true, disable_help_flag = true)]
    Agent {
        #[arg(allow_hyphen_values = true, trailing_var_arg = true)]
        args: Vec<OsString>,
    },
}

fn main() -> ExitCode {
    let result = match Cli::parse().command {
        CliCommand::Bench(args) => bench::main(&args),
        CliCommand::Compare(args) => compare::main(&args),
        CliCommand::Tune(args) => tune::main(&args),
        CliCommand::Run(args) => run::main(&args),
        CliCommand::Exec(args) => exec::main(&args),
        CliCommand::Advise(args) => advise::main(&args),
        CliCommand::Status(args) => operator::status::main(&args),
        CliCommand::Top(args) => operator::top::main(&args),
        CliCommand::Trace(args) => operator::trace::main(&args),
        CliCommand::Drain(args) => operator::drain::main(&args),
        CliCommand::Doctor(args) => doctor::main(&args),
        CliCommand::Credentials(args) => credentials::main(&args),
        CliCommand::Manual { share } => manual::main(&share),
        CliCommand::Agent { args } => {
            Ok(outboard_agent::main(["outboard agent".into()].into_iter().chain(args)))
        }
    };
    result.unwrap_or_else(|error| {
        // One write, since several ranks may fail at once.
        let line = format!("outboard: {error:#}\n");
        eprint!("{line}");
        ExitCode::FAILURE
    })
}
