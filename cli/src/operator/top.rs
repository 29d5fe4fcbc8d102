//! `outboard top`: agents, teams, rates and stragglers, live.

use std::cmp::Reverse;
use std::io::{self, IsTerminal};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use console::style;
use outboard_proto::control::{StatusReply, TeamStatus, Wait};
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{Instant, sleep_until};

use super::gather::{self, AgentSnapshot, StatusSnapshot};
use super::screen::Screen;
use super::text;
use super::{Agents, REPLY_TIMEOUT, print};
use crate::words::{plural, printable};

/// An agent that takes longer than this is shown as not answering, so that the display of the others keeps updating.
const LIVE_REPLY_TIMEOUT: Duration = Duration::from_secs(3);
const SURVEY_WAIT: Duration = Duration::from_secs(2);
/// A rank is listed if its team waits for it this share of the time.
const STRAGGLING: f64 = 0.01;
/// An open operation is reported as stalled once it is this old.
const STALLED_NS: u64 = 500_000_000;

#[derive(clap::Args)]
pub struct TopArgs {
    #[command(flatten)]
    agents: Agents,
    /// The time between updates, over which rates are taken.
    #[arg(long, short, value_name = "TIME", default_value = "2s", value_parser = super::time::<3_600_000>)]
    interval: Duration,
    /// Print one update as plain text, and exit.
    #[arg(long)]
    once: bool,
}

pub fn main(args: &TopArgs) -> Result<ExitCode> {
    ensure!(args.interval >= Duration::from_millis(100), "the shortest --interval is 100ms");
    super::block_on(async {
        let (mut interrupt, mut terminate) =
            (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
        tokio::select! {
            result = args.watch() => result.map(|()| ExitCode::SUCCESS),
            _ = interrupt.recv() => Ok(ExitCode::from(130)),
            _ = terminate.recv() => Ok(ExitCode::from(143)),
        }
    })
}

impl TopArgs {
    async fn snapshot(&self) -> StatusSnapshot {
        let time_limit = if self.once { REPLY_TIMEOUT } else { LIVE_REPLY_TIMEOUT };
        gather::snapshot(&self.agents.addresses(), 0, SURVEY_WAIT, time_limit).await
    }

    /// Shows an update after each interval, until `show` says to stop.
    async fn repeat(
        &self,
        mut before: StatusSnapshot,
        mut show: impl FnMut(&StatusSnapshot, &StatusSnapshot) -> io::Result<bool>,
    ) -> Result<()> {
        let mut due = Instant::now() + self.interval;
        loop {
            sleep_until(due).await;
            due = Instant::now() + self.interval;
            let mut now = self.snapshot().await;
            for (agent, old) in
                now.agents.iter_mut().zip(&before.agents).filter(|(agent, _)| agent.error.is_some())
            {
                agent.name.clone_from(&old.name);
            }
            if !show(&before, &now)? {
                return Ok(());
            }
            before = now;
        }
    }

    async fn watch(&self) -> Result<()> {
        let first = self.snapshot().await;
        if let Some(errors) = first.agents.iter().map(|agent| agent.error.clone()).collect::<Option<Vec<_>>>()
        {
            bail!("{}", errors[0]);
        }
        if self.once || !io::stdout().is_terminal() {
            let show = |before: &StatusSnapshot, now: &StatusSnapshot| {
                let gap = if self.once { "\n" } else { "\n\n" };
                Ok(print(&(frame(before, now, usize::MAX, "").join("\n") + gap))? && !self.once)
            };
            return self.repeat(first, show).await;
        }
        let (screen, quit) = Screen::open()?;
        let hint = format!("; every {}; q quits", humantime::format_duration(self.interval));
        let show = |before: &StatusSnapshot, now: &StatusSnapshot| {
            screen.draw(&frame(before, now, screen.rows(), &hint))
        };
        show(&first, &first)?;
        tokio::select! {
            result = self.repeat(first, show) => result,
            () = quit => Ok(()),
        }
    }
}

/// The growth of a counter for each second, given two readings of it and of a clock in nanoseconds.
fn rate(counter: [u64; 2], clock: [u64; 2]) -> Option<f64> {
    let elapsed = clock[1].checked_sub(clock[0]).filter(|&elapsed| elapsed > 0)?;
    Some(counter[1].checked_sub(counter[0])? as f64 * 1e9 / elapsed as f64)
}

fn amount(rate: Option<f64>) -> String {
    let Some(rate) = rate else { return "-".into() };
    let prefix = [(1e9, "G"), (1e6, "M"), (1e3, "k")].into_iter().find(|(size, _)| rate >= *size);
    prefix.map_or_else(|| format!("{rate:.1}"), |(size, prefix)| format!("{:.1}{prefix}", rate / size))
}

fn job(team: &TeamStatus) -> String {
    if team.job.is_empty() {
        "-".into()
    } else {
        console::truncate_str(&printable(&team.job), 20, "…").into()
    }
}

/// Enough of a team's id to find it in `status`.
fn id(team: &TeamStatus) -> String {
    team.id.chars().take(8).collect()
}

fn stragglers(before: &StatusSnapshot, now: &StatusSnapshot) -> Vec<Vec<String>> {
    let mut rows = Vec::new();
    for team in &now.teams {
        let Some(old) = before.teams.iter().find(|old| old.id == team.id) else { continue };
        for (agent, old_agent) in team.agents.iter().zip(&old.agents) {
            for (rank, old_rank) in
                agent.ranks.iter().zip(&old_agent.ranks).filter(|(_, old)| old.state != "unknown")
            {
                let share =
                    rate([old_rank.late_ns, rank.late_ns], [old.age_ns, team.age_ns]).unwrap_or(0.0) / 1e9;
                let cells = || {
                    let (late, total) = (format!("{:.0}%", share.min(1.0) * 100.0), text::time(rank.late_ns));
                    vec![rank.rank.to_string(), agent.name.clone(), job(team), id(team), late, total]
                };
                rows.extend((share >= STRAGGLING).then(|| (share, cells())));
            }
        }
    }
    rows.sort_by(|a, b| b.0.total_cmp(&a.0));
    rows.into_iter().map(|(_, cells)| cells).collect()
}

fn stall(team: &TeamStatus) -> Option<&Wait> {
    team.waiting.as_ref().filter(|wait| wait.waited_ns >= STALLED_NS)
}

/// Why a team has failed or stalled, which takes a line of its own.
fn trouble(team: &TeamStatus) -> Option<String> {
    let stalled = |wait: &Wait| {
        let (time, waited_for) = (text::time(wait.waited_ns), text::waited_for(team, wait));
        format!("{} has waited {time} for {waited_for}", wait.collective)
    };
    Some(format!("  {}", printable(&team.fault.clone().or_else(|| stall(team).map(stalled))?)))
}

fn teams(before: &StatusSnapshot, now: &StatusSnapshot) -> Vec<String> {
    let mut teams: Vec<&TeamStatus> = now.teams.iter().collect();
    teams.sort_by_key(|team| Reverse((team.fault.is_some(), stall(team).map(|wait| wait.waited_ns))));
    let rows = teams.iter().map(|new| team(before.teams.iter().find(|old| old.id == new.id), new));
    let table = text::table(&["TEAM", "JOB", ">RANKS", ">AGENTS", ">OPS/S", "STATE"], rows);
    let troubles = [None].into_iter().chain(teams.into_iter().map(trouble));
    table.into_iter().zip(troubles).flat_map(|(row, trouble)| [Some(row), trouble]).flatten().collect()
}

fn team(old: Option<&TeamStatus>, team: &TeamStatus) -> Vec<String> {
    let completed = |team: &TeamStatus| team.agents.iter().map(|agent| agent.completed).max().unwrap_or(0);
    let speed = old.and_then(|old| rate([completed(old), completed(team)], [old.age_ns, team.age_ns]));
    let silent = team.agents.iter().filter(|agent| agent.state == "silent").count();
    let state = match (&team.fault, &team.waiting) {
        (Some(_), _) => "failed".into(),
        _ if stall(team).is_some() => "stalled".into(),
        _ if silent > 0 => plural(silent, "silent agent"),
        (_, Some(wait)) => text::operation(&wait.collective, wait.bytes),
        _ if speed.is_some_and(|speed| speed > 0.0) => "between operations".into(),
        _ => team.state.clone(),
    };
    vec![
        id(team),
        job(team),
        team.rank_count.to_string(),
        team.agents.len().to_string(),
        amount(speed),
        state,
    ]
}

fn agent(old: &AgentSnapshot, agent: &AgentSnapshot) -> Vec<String> {
    if agent.error.is_some() {
        let name = if agent.name.is_empty() { &agent.address } else { &agent.name };
        let blanks = std::iter::repeat_n("-".into(), 7);
        return [name.clone()].into_iter().chain(blanks).chain(["no answer".into()]).collect();
    }
    let (then, now) = (&old.figures, &agent.figures);
    let speed = |counter: fn(&StatusReply) -> u64| {
        amount(
            rate([counter(then), counter(now)], [then.uptime_ns, now.uptime_ns])
                .filter(|_| old.error.is_none()),
        )
    };
    vec![
        agent.name.clone(),
        now.client_count.to_string(),
        now.team_count.to_string(),
        speed(|figures| figures.operations),
        speed(|figures| figures.bytes_sent),
        speed(|figures| figures.bytes_received),
        format!("{}%", (100 * now.slots_in_use).div_ceil(now.slot_count.max(1))),
        now.requests_failed.to_string(),
        if now.draining { "draining" } else { "up" }.into(),
    ]
}

/// Renders one update. It fits in `height` lines, unless that would leave a table with no row.
fn frame(before: &StatusSnapshot, now: &StatusSnapshot, height: usize, hint: &str) -> Vec<String> {
    let mut agents: Vec<(&AgentSnapshot, &AgentSnapshot)> = before.agents.iter().zip(&now.agents).collect();
    agents.sort_by_key(|(_, agent)| (agent.error.is_none(), !agent.figures.draining));
    let mut tables = [
        text::table(&["STRAGGLER", "AGENT", "JOB", "TEAM", ">LATE", ">IN ALL"], stragglers(before, now)),
        teams(before, now),
        text::table(
            &["AGENT", ">CLIENTS", ">TEAMS", ">OPS/S", ">OUT B/S", ">IN B/S", ">POOL", ">FAILED", "STATE"],
            agents.into_iter().map(|(old, new)| agent(old, new)),
        ),
    ];
    tables.iter_mut().filter(|table| table.len() == 1).for_each(|table| table.push("none".into()));
    // The longest tables are cut first.
    let fits = |most: &usize| tables.iter().map(|table| table.len().min(*most) + 1).sum::<usize>() < height;
    let most = (3..=tables.iter().map(Vec::len).max().unwrap_or(0)).rev().find(fits).unwrap_or(3);

    let ranks: u32 = now.teams.iter().map(|team| team.rank_count).sum();
    let sizes = [plural(now.agents.len(), "agent"), plural(now.teams.len(), "team"), plural(ranks, "rank")];
    let is_hiding = now.agents.iter().any(|agent| agent.hidden_teams > 0);
    let hidden =
        if is_hiding { "; other teams are for admins, or need their OUTBOARD_JOB_TOKEN" } else { "" };
    let mut lines = vec![format!("outboard top: {}{hidden}{hint}", sizes.join(", "))];
    for mut table in tables {
        if table.len() > most {
            let more = table.split_off(most - 1).len();
            table.push(format!("and {more} more lines"));
        }
        table[0] = style(&table[0]).bold().to_string();
        lines.push(String::new());
        lines.extend(table);
    }
    lines
}
