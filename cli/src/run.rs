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
    /// The host link: shm, rdma or doca [default: the agent's choice].
    #[arg(long)]
    link: Option<String>,
    /// The fabric: tcp, verbs, or a name from the agents' config [default: the agents' choice].
    #[arg(long)]
    fabric: Option<String>,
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

    /// The flags of agents whose ranks will ask for this link and this fabric.
    pub fn flags_offering(&self, link: Option<&str>, fabric: Option<&str>) -> Vec<OsString> {
        let mut flags = self.flags();
        // A config file has its own, from which the ranks then choose.
        for (flag, value) in [("--link", link), ("--fabric", fabric)] {
            if let Some(value) = value.filter(|_| self.agent_config.is_none()) {
                flags.extend([flag.into(), value.into()]);
            }
        }
        flags
    }
}

pub fn main(args: &Args) -> anyhow::Result<ExitCode> {
    let Args { agents, ranks, .. } = *args;
    let (link, fabric) = (args.link.as_deref(), args.fabric.as_deref());
    let variables = [("OUTBOARD_LINK", link), ("OUTBOARD_FABRIC", fabric)];
    let variables: Vec<_> = variables.into_iter().filter_map(|(name, value)| Some((name, value?))).collect();
    let agent_flags = args.agent.flags_offering(link, fabric);
    Job { agents, agent_flags, pins_agents: false, ranks, command: args.command.clone() }.run_with(&variables)
}
