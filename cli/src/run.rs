//! `outboard run`: a job on this machine alone.

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::value_parser;

use crate::local::{Job, MAX_AGENTS, MAX_RANKS};

#[derive(clap::Args)]
pub struct Args {
    /// How many agents to start.
    #[arg(long, value_name = "K", default_value_t = 1, value_parser = value_parser!(u32).range(1..=MAX_AGENTS))]
    agents: u32,
    /// How many copies of the command to run.
    #[arg(short = 'n', long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u32).range(1..=MAX_RANKS))]
    ranks: u32,
    #[command(flatten)]
    agent: AgentArgs,
    /// The program and its arguments. It may be a launcher, such as mpirun.
    #[arg(value_name = "CMD", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

/// How local agents are set up.
#[derive(clap::Args)]
pub struct AgentArgs {
    /// A config file for the agents that are started.
    #[arg(long, value_name = "FILE")]
    pub agent_config: Option<PathBuf>,
    /// One setting of the agents that are started, such as workers=2. May be repeated.
    #[arg(long, value_name = "KEY=VALUE")]
    agent_set: Vec<OsString>,
}

impl AgentArgs {
    /// The same in the agent's own flags.
    pub fn flags(&self) -> Vec<OsString> {
        let config = self.agent_config.iter().flat_map(|file| ["--config".into(), file.into()]);
        config.chain(self.agent_set.iter().flat_map(|setting| ["--set".into(), setting.clone()])).collect()
    }
}

pub fn main(args: &Args) -> anyhow::Result<ExitCode> {
    let Args { agents, ranks, .. } = *args;
    Job { agents, agent_flags: args.agent.flags(), ranks, command: args.command.clone() }.run()
}
