//! What the flags of the commands that measure have in common.

use std::env;
use std::ffi::OsString;
use std::fmt::Display;
use std::process::ExitCode;
use std::str::FromStr;

use anyhow::{Result, ensure};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::value_parser;
use outboard::{Combine, ContextBuilder, Launch};
use outboard_proto::format_bytes;

use crate::local::{AgentArgs, LocalJob, MAX_AGENTS, MAX_RANKS};
use crate::measure::BenchCase;
use crate::system;

/// The job that a command starts when it has no launcher.
#[derive(clap::Args)]
pub struct JobArgs {
    /// How many ranks to start [default: 2].
    #[arg(short = 'n', long, value_parser = rank_count)]
    ranks: Option<u32>,
    /// How many agents to start [default: 2, or 1 for one rank].
    #[arg(long, value_name = "K", value_parser = value_parser!(u32).range(1..=MAX_AGENTS))]
    agents: Option<u32>,
    /// Who does the part of a collective that stays inside a node [default: OUTBOARD_COMBINE, or else agent].
    #[arg(long, ignore_case = true, value_parser = one_of(&[Combine::Auto, Combine::Host, Combine::Agent]))]
    combine: Option<Combine>,
    #[command(flatten)]
    pub agent: AgentArgs,
}

impl JobArgs {
    pub fn ranks(&self) -> u32 {
        self.ranks.unwrap_or(2)
    }

    /// The settings of a rank's context that these flags give.
    pub fn context(&self) -> ContextBuilder {
        self.combine.into_iter().fold(outboard::Context::builder(), ContextBuilder::combine)
    }

    /// Runs this very command line as each rank of a local job.
    pub fn start(&self, agent_flags: Vec<OsString>) -> Result<ExitCode> {
        let ranks = self.ranks();
        let agents = self.agents.unwrap_or(ranks.min(2));
        ensure!(
            agents <= ranks,
            "{agents} agents would not all have a rank; use -n {agents} or fewer agents"
        );
        if let Some(address) = env::var_os("OUTBOARD_AGENT").filter(|address| !address.is_empty()) {
            eprintln!(
                "outboard: OUTBOARD_AGENT ({}) is not used, because without a launcher this command starts agents of \
                 its own; to measure that agent, run the command under mpirun or srun",
                address.display()
            );
        }
        let command = own_command()?;
        LocalJob { agents, agent_flags, pins_agents: self.agent.agent_config.is_none(), ranks, command }.run()
    }

    /// Whether a flag speaks of agents to start.
    pub fn asks_for_agents(&self) -> bool {
        self.agents.is_some() || !self.agent.flags().is_empty()
    }

    /// Runs this very command line once, with local agents that offer `link`.
    pub fn start_agents_only(&self, link: Option<&str>) -> Result<ExitCode> {
        let (agents, agent_flags) = (self.agents.unwrap_or(1), self.agent.flags_offering(link, None));
        LocalJob { agents, agent_flags, pins_agents: false, ranks: 1, command: own_command()? }.run()
    }

    /// The number of ranks under a launcher, which the flags must not contradict.
    pub fn ranks_under(&self, launch: &Launch) -> Result<u32> {
        let (launcher, ranks) = (launch.launcher, launch.size as u32);
        ensure!(
            self.ranks.is_none_or(|n| n == ranks),
            "{launcher} has set the ranks to {ranks}; leave out -n"
        );
        Ok(ranks)
    }

    pub fn check_agents(&self, launch: &Launch, agents: usize) -> Result<()> {
        ensure!(
            self.agents.is_none_or(|k| k as usize == agents),
            "under {}, OUTBOARD_AGENT has set the agents to {agents}; leave out --agents",
            launch.launcher
        );
        Ok(())
    }
}

/// Parses the value of `-n`. If it is written as for mpirun, `-np 4`, the value seems to be `p`.
pub fn rank_count(text: &str) -> Result<u32, String> {
    if text.starts_with('p') {
        return Err("there is no option -np; write -n, as in -n 4".into());
    }
    let count = text.parse().ok().filter(|&count| (1..=MAX_RANKS).contains(&i64::from(count)));
    count.ok_or_else(|| format!("it must be a number in 1..={MAX_RANKS}"))
}

fn own_command() -> Result<Vec<OsString>> {
    Ok([env::current_exe()?.into()].into_iter().chain(env::args_os().skip(1)).collect())
}

/// Parses the name of one of `values`, or one of `others` as `None`.
pub fn names<T>(values: &[T], others: &[&str]) -> impl TypedValueParser<Value = Option<T>> + use<T>
where
    T: Display + FromStr + Clone + Send + Sync + 'static,
{
    let names = values.iter().map(T::to_string).chain(others.iter().map(|&other| other.into()));
    PossibleValuesParser::new(names.map(|name| &*name.leak())).map(|name| name.parse().ok())
}

pub fn one_of<T>(values: &[T]) -> impl TypedValueParser<Value = T> + use<T>
where
    T: Display + FromStr + Clone + Send + Sync + 'static,
{
    names(values, &[]).try_map(|value| value.ok_or("unknown name"))
}

pub fn distinct<T: PartialEq>(values: impl IntoIterator<Item = T>) -> Vec<T> {
    let mut kept = Vec::new();
    for value in values {
        if !kept.contains(&value) {
            kept.push(value);
        }
    }
    kept
}

/// Replaces each `None` in `asked`, which stands for the word "all", with the values in `all`.
pub fn expand<T: Copy + PartialEq>(asked: &[Option<T>], all: &[T]) -> Vec<T> {
    distinct(asked.iter().flat_map(|one| one.as_ref().map_or(all, std::slice::from_ref)).copied())
}

/// Refuses sizes whose buffers cannot fit this machine's memory. `ranks` is the number of ranks known to run here.
pub fn check_memory(cases: &[BenchCase], ranks: u32) -> Result<()> {
    let largest = cases.iter().map(|case| case.signature.bytes).max().unwrap_or(0);
    let memory = system::memory_bytes();
    ensure!(
        largest.saturating_mul(2 * u64::from(ranks)) <= memory,
        "buffers of {} for the input and output of {ranks} ranks do not fit this machine's {} MiB; use smaller --sizes",
        format_bytes(largest),
        memory >> 20,
    );
    Ok(())
}
