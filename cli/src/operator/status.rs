//! `outboard status`: the state of agents and their teams.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use outboard_proto::control::{AgentStatus, Operation, TeamStatus};
use outboard_proto::format_bytes;

use super::gather::{self, AgentSnapshot, StatusSnapshot};
use super::text::{self, time};
use super::{Agents, REPLY_TIMEOUT};
use crate::words::{data_paths, plural, printable};

/// Without `--all`, the most agents listed for a team, and the most ended teams for an agent.
const ROWS: usize = 8;

#[derive(clap::Args)]
pub struct StatusArgs {
    #[command(flatten)]
    agents: Agents,
    /// Print one JSON object, with nothing left out.
    #[arg(long)]
    json: bool,
    /// List every agent of each team, and the teams that have closed.
    #[arg(long)]
    all: bool,
    /// List each team's last N operations from the flight recorder [default: 3 for a failed team].
    #[arg(long, value_name = "N")]
    recent: Option<u32>,
    /// Only the teams of this job.
    #[arg(long, value_name = "NAME")]
    job: Option<String>,
    /// How long the other agents of a team have to answer.
    #[arg(long, value_name = "TIME", default_value = "2s", value_parser = super::time::<30_000>)]
    wait: Duration,
}

pub fn main(args: &StatusArgs) -> Result<ExitCode> {
    let (addresses, recent) = (args.agents.addresses(), args.recent.unwrap_or(3));
    let mut snapshot =
        super::block_on(async { Ok(gather::snapshot(&addresses, recent, args.wait, REPLY_TIMEOUT).await) })?;
    let is_wanted = |team: &TeamStatus| args.job.as_ref().is_none_or(|job| team.job == *job);
    snapshot.teams.retain(is_wanted);
    snapshot.agents.iter_mut().for_each(|agent| agent.ended_teams.retain(is_wanted));
    let lines = if args.json { vec![serde_json::to_string(&snapshot)?] } else { args.describe(&snapshot) };
    super::print(&lines.iter().map(|line| format!("{line}\n")).collect::<String>())?;
    let errors: Vec<&String> = snapshot.agents.iter().filter_map(|agent| agent.error.as_ref()).collect();
    errors.iter().for_each(|error| eprintln!("outboard: {error}"));
    Ok(u8::from(!errors.is_empty()).into())
}

impl StatusArgs {
    fn describe(&self, snapshot: &StatusSnapshot) -> Vec<String> {
        let answered = || snapshot.agents.iter().filter(|agent| agent.error.is_none());
        let mut lines: Vec<String> =
            answered().flat_map(|agent| [summary(agent)].into_iter().chain(paths(agent))).collect();
        lines.extend(snapshot.teams.iter().flat_map(|team| self.team(team)));
        let mut seen: Vec<&str> = snapshot.teams.iter().map(|team| team.id.as_str()).collect();
        for agent in answered() {
            let ended = agent.ended_teams.iter().rev().filter(|team| self.all || team.fault.is_some());
            for team in ended.take(if self.all { usize::MAX } else { ROWS }) {
                if !seen.contains(&team.id.as_str()) {
                    seen.push(&team.id);
                    lines.extend(self.team(team));
                }
            }
        }
        lines.iter().map(|line| printable(line)).collect()
    }

    fn team(&self, team: &TeamStatus) -> Vec<String> {
        let job = if team.job.is_empty() { String::new() } else { format!(" of job {}", team.job) };
        let size = format!("{} on {}", plural(team.rank_count, "rank"), plural(team.agents.len(), "agent"));
        let ended = team.ended_ago_ns.map(|ago| format!(", ended {} ago", time(ago))).unwrap_or_default();
        let title = format!("team {}{job}, {size}: {}{ended}", team.id, team.state);
        let mut lines: Vec<String> = team.fault.iter().cloned().collect();
        if let Some(wait) = &team.waiting {
            let (number, what) = (wait.operation, text::operation(&wait.collective, wait.bytes));
            lines.push(match team.fault {
                Some(_) => format!("operation {number}, {what}, had been open for {}", time(wait.waited_ns)),
                None => {
                    let waited_for = text::waited_for(team, wait);
                    format!(
                        "operation {number}, {what}, has waited {} for {waited_for}",
                        time(wait.waited_ns)
                    )
                }
            });
        }
        lines.extend(self.agents(team));
        if !team.recent.is_empty() && (self.recent.is_some() || team.fault.is_some()) {
            let heads = [">RECENT", "COLLECTIVE", ">ASSEMBLE", ">QUEUE", ">RUN", ">LAST RANK"];
            lines.extend(text::table(&heads, team.recent.iter().map(operation)));
        }
        [String::new(), title].into_iter().chain(lines.iter().map(|line| format!("  {line}"))).collect()
    }

    /// The table of a team's agents. Agents that are silent or behind come first.
    fn agents(&self, team: &TeamStatus) -> Vec<String> {
        // Only the agent that was asked remembers a team that has ended.
        let is_listed = |agent: &&AgentStatus| team.ended_ago_ns.is_none() || agent.state == "answered";
        let mut agents: Vec<&AgentStatus> = team.agents.iter().filter(is_listed).collect();
        let least_posted = |agent: &AgentStatus| agent.ranks.iter().map(|rank| rank.posted).min();
        agents.sort_by_key(|agent| (agent.state != "silent", agent.state == "unasked", least_posted(agent)));
        let more = agents.split_off(if self.all { agents.len() } else { agents.len().min(ROWS) }).len();
        let mut lines =
            text::table(&["AGENT", "RANKS", ">POSTED", ">DONE", "STATE"], agents.into_iter().map(agent));
        lines.extend((more > 0).then(|| format!("and {more} more; --all lists them")));
        lines
    }
}

fn summary(agent: &AgentSnapshot) -> String {
    let AgentSnapshot { name, version, figures, hidden_teams, .. } = agent;
    let hidden = if *hidden_teams > 0 {
        format!(" ({hidden_teams} only for admins, or with their job's OUTBOARD_JOB_TOKEN)")
    } else {
        String::new()
    };
    format!(
        "agent {name}: release {version}, up {}, {}, {}{hidden}, {} of {} slots in use{}",
        time(figures.uptime_ns),
        plural(figures.client_count, "client"),
        plural(figures.team_count, "team"),
        figures.slots_in_use,
        figures.slot_count,
        if figures.draining { ", draining" } else { "" }
    )
}

/// The path that data takes on each of an agent's RDMA fabrics, and how much has taken each.
fn paths(agent: &AgentSnapshot) -> Vec<String> {
    let paths = agent.fabrics.iter().flat_map(|fabric| {
        data_paths(fabric).into_iter().map(|path| format!("  fabric {}: {path}", fabric.name))
    });
    let mut lines: Vec<String> = paths.collect();
    if !lines.is_empty() {
        let [direct, staged] = [agent.figures.direct_bytes, agent.figures.staged_bytes].map(format_bytes);
        lines
            .push(format!("  so far {direct} sent or received directly, and {staged} written into the pool"));
    }
    lines
}

fn agent(agent: &AgentStatus) -> Vec<String> {
    let ranks_that = |holds: &dyn Fn(&str) -> bool| {
        let ranks = agent.ranks.iter().filter(|rank| holds(&rank.state));
        text::ranks(&ranks.map(|rank| rank.rank).collect::<Vec<u32>>())
    };
    let (name, ranks) = (agent.name.clone(), ranks_that(&|_| true));
    let absence = match agent.state.as_str() {
        "answered" => None,
        "silent" => Some("silent: it did not answer"),
        "absent" => Some("its ranks have not joined, or are gone"),
        _ => Some("not reached in time"),
    };
    if let Some(absence) = absence {
        return vec![name, ranks, "?".into(), "?".into(), absence.into()];
    }
    let posted = || agent.ranks.iter().map(|rank| rank.posted);
    let (least, most) = (posted().min().unwrap_or(0), posted().max().unwrap_or(0));
    let posted = if least == most { least.to_string() } else { format!("{least}-{most}") };
    let mut notes = Vec::new();
    if let Some(wait) = &agent.waiting {
        notes.push(format!("in {} for {}", wait.operation, time(wait.waited_ns)));
        notes.extend(
            (!wait.late_ranks.is_empty()).then(|| format!("not posted: {}", text::ranks(&wait.late_ranks))),
        );
        notes.extend((!wait.peers.is_empty()).then(|| format!("awaits {}", text::names(&wait.peers))));
    }
    for (state, words) in [("dead", "dead"), ("absent", "not joined")] {
        let ranks = ranks_that(&|other| other == state);
        notes.extend((!ranks.is_empty()).then(|| format!("{words}: {ranks}")));
    }
    let notes = if notes.is_empty() { "nothing open".into() } else { notes.join("; ") };
    vec![name, ranks, posted, agent.completed.to_string(), notes]
}

fn operation(operation: &Operation) -> Vec<String> {
    let Operation { number, collective, bytes, assemble_ns, queue_ns, run_ns, last_rank, .. } = operation;
    let what = text::operation(collective, *bytes);
    vec![number.to_string(), what, time(*assemble_ns), time(*queue_ns), time(*run_ns), last_rank.to_string()]
}
