//! One look at some agents, and through them at their teams' other agents.

use std::collections::HashSet;
use std::time::Duration;

use outboard_proto::control::{DescribeRequest, StatusReply, StatusRequest, TeamStatus, TeamsRequest};
use serde::Serialize;

use super::{all, call};

/// The version of the JSON form.
const FORMAT: u32 = 1;

#[derive(Serialize)]
pub struct Look {
    format: u32,
    pub agents: Vec<Agent>,
    /// Each team once, job-wide.
    pub teams: Vec<TeamStatus>,
}

#[derive(Default, Serialize)]
pub struct Agent {
    pub address: String,
    /// Why it gave no answer.
    pub error: Option<String>,
    pub name: String,
    pub version: String,
    pub figures: StatusReply,
    pub hidden_teams: u32,
    pub ended_teams: Vec<TeamStatus>,
}

/// The agent, and its teams as it alone knows them.
async fn ask(address: String, recent: u32, patience: Duration) -> (Agent, Vec<TeamStatus>) {
    let calls = call(&address, patience, |mut client| async move {
        let about = client.describe(DescribeRequest {}).await?.into_inner();
        let figures = client.status(StatusRequest {}).await?.into_inner();
        let teams = client.teams(TeamsRequest { recent, ..TeamsRequest::default() }).await?.into_inner();
        Ok((about, figures, teams))
    });
    match calls.await {
        Ok((about, figures, teams)) => {
            let (name, version, hidden_teams, ended_teams) =
                (about.name, about.version, teams.hidden, teams.ended);
            (Agent { address, error: None, name, version, figures, hidden_teams, ended_teams }, teams.teams)
        }
        Err(error) => (Agent { address, error: Some(error.to_string()), ..Agent::default() }, Vec::new()),
    }
}

/// The same teams job-wide. Those that have ended meanwhile are left out.
async fn survey(
    address: String,
    teams: Vec<TeamStatus>,
    request: TeamsRequest,
    patience: Duration,
) -> Vec<TeamStatus> {
    if teams.is_empty() {
        return teams;
    }
    let request = TeamsRequest { survey: teams.iter().map(|team| team.id.clone()).collect(), ..request };
    let reply = call(&address, patience, |mut client| async move { client.teams(request).await }).await;
    reply.map_or(teams, |reply| reply.into_inner().teams)
}

/// Only one agent surveys each team, so the fabric carries the same however many are asked.
pub async fn look(addresses: &[String], recent: u32, wait: Duration, patience: Duration) -> Look {
    let answers = all(addresses.iter().map(|address| ask(address.clone(), recent, patience))).await;
    let (agents, teams): (Vec<Agent>, Vec<Vec<TeamStatus>>) = answers.into_iter().unzip();
    let mut seen = HashSet::new();
    let surveys = agents.iter().zip(teams).map(|(agent, mut teams)| {
        teams.retain(|team| seen.insert(team.id.clone()));
        let request = TeamsRequest { survey: Vec::new(), wait_ms: wait.as_millis() as u32, recent };
        survey(agent.address.clone(), teams, request, wait + patience)
    });
    let teams = all(surveys).await.concat();
    Look { format: FORMAT, agents, teams }
}
