//! `outboard exec`: becomes one rank of an MPI program, with the MPI layer preloaded.

use std::ffi::OsString;
use std::io::ErrorKind;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, ExitCode};

use crate::layer::{LayerArgs, preload_list};

#[derive(clap::Args)]
pub struct ExecArgs {
    /// Write a profile of the job's collectives, for `outboard advise`. It needs no agent.
    #[arg(long, value_name = "FILE")]
    profile: Option<PathBuf>,
    /// Which calls to offload: a file of rules, or the rules themselves.
    #[arg(long, value_name = "RULES")]
    rules: Option<OsString>,
    /// Serve the program's large allocations from memory that the agent can reach without copies.
    #[arg(long)]
    heap: bool,
    #[command(flatten)]
    layer: LayerArgs,
    /// The program and its arguments.
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

/// It returns only if the program cannot be run.
pub fn main(args: &ExecArgs) -> anyhow::Result<ExitCode> {
    let (program, arguments) = args.command.split_first().expect("clap requires a program");
    let mut command = Command::new(program);
    command.args(arguments).env("LD_PRELOAD", preload_list(&args.layer.file()?));
    // The program may be a script that changes the working directory before it starts the rank.
    let profile = args.profile.as_ref().map(std::path::absolute).transpose()?;
    command.envs(profile.map(|file| ("OUTBOARD_MPI_PROFILE", file)));
    command.envs(args.rules.as_ref().map(|rules| ("OUTBOARD_MPI_RULES", rules)));
    command.envs(args.heap.then_some(("OUTBOARD_MPI_HEAP", "1")));
    let error = command.exec();
    eprintln!("outboard: cannot run {}: {error}", program.display());
    // These are the statuses that a shell gives.
    Ok(ExitCode::from(if error.kind() == ErrorKind::NotFound { 127 } else { 126 }))
}
