//! `outboard run`: a job on this machine alone.

use std::ffi::OsString;
use std::process::ExitCode;

use clap::value_parser;

use crate::flags::rank_count;
use crate::local::{AgentArgs, LocalJob, MAX_AGENTS};

#[derive(clap::Args)]
pub struct RunArgs {
    /// How many agents to start.
    #[arg(long, value_name = "K", default_value_t = 1, value_parser = value_parser!(u32).range(1..=MAX_AGENTS))]
    agents: u32,
    /// How many copies of the command to run.
    #[arg(short = 'n', long, value_name = "N", default_value_t = 1, value_parser = rank_count)]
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

pub fn main(args: &RunArgs) -> anyhow::Result<ExitCode> {
    let RunArgs { agents, ranks, .. } = *args;
    let (link, fabric) = (args.link.as_deref(), args.fabric.as_deref());
    let variables = [("OUTBOARD_LINK", link), ("OUTBOARD_FABRIC", fabric)];
    let variables: Vec<_> = variables.into_iter().filter_map(|(name, value)| Some((name, value?))).collect();
    let agent_flags = args.agent.flags_offering(link, fabric);
    LocalJob { agents, agent_flags, pins_agents: false, ranks, command: args.command.clone() }
        .run_with(&variables)
}
