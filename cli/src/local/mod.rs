//! Agents and ranks on this machine.
//!
//! Nothing is left behind: sockets are abstract, so there is no file, and the kernel kills every child
//! if this process dies before it has ended them itself.

mod children;

use std::env;
use std::ffi::OsString;
use std::io::{BufRead, BufReader, ErrorKind};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, ExitCode, Stdio};

use anyhow::{Context, ensure};
use outboard::Launch;
use rustix::process::Pid;

use children::{ChildRole, Children};

pub const MAX_AGENTS: i64 = 256;
pub const MAX_RANKS: i64 = 4096;
/// Holds the process ids of the local agents, in the order of `OUTBOARD_AGENT`.
const AGENT_PIDS: &str = "OUTBOARD_AGENT_PIDS";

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
    /// These options, as flags of `outboard-agent`.
    pub fn flags(&self) -> Vec<OsString> {
        let config = self.agent_config.iter().flat_map(|file| ["--config".into(), file.into()]);
        config.chain(self.agent_set.iter().flat_map(|setting| ["--set".into(), setting.clone()])).collect()
    }

    /// The flags of agents whose ranks will ask for this link and this fabric.
    pub fn flags_offering(&self, link: Option<&str>, fabric: Option<&str>) -> Vec<OsString> {
        let mut flags = self.flags();
        // A config file names its own links and fabrics, and the ranks choose among those.
        for (flag, value) in [("--link", link), ("--fabric", fabric)] {
            if let Some(value) = value.filter(|_| self.agent_config.is_none()) {
                flags.extend([flag.into(), value.into()]);
            }
        }
        flags
    }
}

/// Copies of a command, and the agents that serve them.
pub struct LocalJob {
    pub agents: u32,
    pub agent_flags: Vec<OsString>,
    /// Whether the agents' threads get a core each, as far as the cores go and unless their flags name others.
    pub pins_agents: bool,
    pub ranks: u32,
    /// The program, then its arguments.
    pub command: Vec<OsString>,
}

impl LocalJob {
    /// Runs the job to its end, and gives the status of the first copy that failed. Call it on the main
    /// thread of a process that has no other children.
    pub fn run(&self) -> anyhow::Result<ExitCode> {
        self.run_with(&[])
    }

    /// Like [`Self::run`], with more environment variables for the ranks.
    pub fn run_with(&self, variables: &[(&str, &str)]) -> anyhow::Result<ExitCode> {
        let mut children = Children::new()?;
        let name = format!("@outboard-{:016x}", getrandom::u64().map_err(anyhow::Error::msg)?);
        let mut announcements = Vec::new();
        let mut pids = Vec::new();
        for index in 0..self.agents {
            let mut command = agent_command(&format!("local-{index}"), &format!("{name}-{index}"))?;
            if self.pins_agents {
                command.args(["--set", &format!("cores={:?}", cores_of(index, self.agents)?)]);
            }
            command.args(&self.agent_flags);
            let (pid, output) =
                children.start(ChildRole::Agent(index), &mut command).context("cannot start an agent")?;
            announcements.extend(output);
            pids.push(pid.as_raw_pid().to_string());
        }
        for (index, announcement) in announcements.iter_mut().enumerate() {
            let mut line = String::new();
            BufReader::new(announcement).read_line(&mut line)?;
            ensure!(line.starts_with("ready"), "agent {index} did not start");
        }

        let addresses: Vec<_> = (0..self.agents).map(|index| format!("{name}-{index}")).collect();
        let (program, arguments) = self.command.split_first().context("there is no command to run")?;
        for rank in 0..self.ranks {
            let mut command = Command::new(program);
            command
                .args(arguments)
                .envs(variables.iter().copied())
                .env("OUTBOARD_AGENT", addresses.join(","))
                .env(AGENT_PIDS, pids.join(","));
            command.env("OUTBOARD_RANK", rank.to_string()).env("OUTBOARD_SIZE", self.ranks.to_string());
            command.env("OUTBOARD_LOCAL_RANK", rank.to_string()).envs([Launch::outer_launchers()]);
            command.env("OUTBOARD_RENDEZVOUS", format!("{name}-rendezvous"));
            if rank > 0 {
                command.stdin(Stdio::null());
            }
            if let Err(error) = children.start(ChildRole::Rank(rank), &mut command) {
                eprintln!("outboard: cannot run {}: {error}", program.display());
                // These are the statuses that a shell gives.
                return Ok(ExitCode::from(if error.kind() == ErrorKind::NotFound { 127 } else { 126 }));
            }
        }
        children.supervise().map(ExitCode::from)
    }
}

/// The cores for agent `index`, taken from the highest down. The list is empty if there are fewer cores than agents.
fn cores_of(index: u32, agents: u32) -> std::io::Result<Vec<usize>> {
    let allowed = outboard_transport::cores::of(None)?;
    let cores = allowed.iter().copied().rev().filter(|_| agents as usize <= allowed.len());
    Ok(cores.skip(index as usize).step_by(agents as usize).collect())
}

/// The command for an agent that prints `ready` on a pipe once ranks can connect.
pub fn agent_command(name: &str, address: &str) -> std::io::Result<Command> {
    let mut command = Command::new(env::current_exe()?);
    command.args(["agent", "--ready", "--name", name, "--listen", address, "--log", &log_filter()]);
    // If this command runs under systemd, its agents must not report their own stop as that of the service.
    command.env_remove("NOTIFY_SOCKET");
    // In its own process group the agent does not get Ctrl-C, so it outlives the ranks that it serves.
    command.stdin(Stdio::null()).stdout(Stdio::piped()).process_group(0);
    Ok(command)
}

/// The agents share the command's standard error, so they keep to warnings unless asked for more.
fn log_filter() -> String {
    env::var("OUTBOARD_LOG").unwrap_or_else(|_| "warn".into())
}

/// The agents of the [`LocalJob`] that this process is part of, if there is one.
pub fn agent_pids() -> Vec<Pid> {
    let list = env::var(AGENT_PIDS).unwrap_or_default();
    list.split(',').filter_map(|pid| Pid::from_raw(pid.parse().ok().filter(|&pid| pid > 0)?)).collect()
}
