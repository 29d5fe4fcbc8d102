//! Takes a snapshot of some agents and their teams. The agents query the other agents of each team.

use std::collections::HashSet;
use std::time::Duration;

use outboard_proto::control::{
    DescribeRequest, FabricOffer, StatusReply, StatusRequest, TeamStatus, TeamsRequest, job_token,
};
use serde::Serialize;

use super::{all, call};

/// The version of the JSON form.
const FORMAT: u32 = 1;

#[derive(Serialize)]
pub struct StatusSnapshot {
    format: u32,
    pub agents: Vec<AgentSnapshot>,
    /// Each team once, with the state of all its agents.
    pub teams: Vec<TeamStatus>,
}

#[derive(Default, Serialize)]
pub struct AgentSnapshot {
    pub address: String,
    /// Why the agent did not answer.
    pub error: Option<String>,
    pub name: String,
    pub version: String,
    pub fabrics: Vec<FabricOffer>,
    pub figures: StatusReply,
    pub hidden_teams: u32,
    pub ended_teams: Vec<TeamStatus>,
}

/// Queries one agent. Its teams come with that agent's own state only.
async fn query_agent(address: String, recent: u32, time_limit: Duration) -> (AgentSnapshot, Vec<TeamStatus>) {
    let calls = call(&address, time_limit, |mut client| async move {
        let about = client.describe(DescribeRequest {}).await?.into_inner();
        let figures = client.status(StatusRequest {}).await?.into_inner();
        let teams = client
            .teams(TeamsRequest { recent, job_token: job_token(), ..TeamsRequest::default() })
            .await?
            .into_inner();
        Ok((about, figures, teams))
    });
    match calls.await {
        Ok((about, figures, teams)) => {
            let (name, version, hidden_teams, ended_teams) =
                (about.name, about.version, teams.hidden, teams.ended);
            let fabrics = about.fabrics;
            (
                AgentSnapshot {
                    address,
                    error: None,
                    name,
                    version,
                    fabrics,
                    figures,
                    hidden_teams,
                    ended_teams,
                },
                teams.teams,
            )
        }
        Err(error) => (
            AgentSnapshot { address, error: Some(error.to_string()), ..AgentSnapshot::default() },
            Vec::new(),
        ),
    }
}

/// Has an agent query the other agents of these teams. Teams that have ended in the meantime are left out.
async fn survey(
    address: String,
    teams: Vec<TeamStatus>,
    request: TeamsRequest,
    time_limit: Duration,
) -> Vec<TeamStatus> {
    if teams.is_empty() {
        return teams;
    }
    let request = TeamsRequest { survey: teams.iter().map(|team| team.id.clone()).collect(), ..request };
    let reply = call(&address, time_limit, |mut client| async move { client.teams(request).await }).await;
    reply.map_or(teams, |reply| reply.into_inner().teams)
}

/// Takes the snapshot. Only one agent surveys each team, so the traffic on the fabric does not grow with `addresses`.
pub async fn snapshot(
    addresses: &[String],
    recent: u32,
    wait: Duration,
    time_limit: Duration,
) -> StatusSnapshot {
    let answers = all(addresses.iter().map(|address| query_agent(address.clone(), recent, time_limit))).await;
    let (agents, teams): (Vec<AgentSnapshot>, Vec<Vec<TeamStatus>>) = answers.into_iter().unzip();
    let mut seen = HashSet::new();
    let surveys = agents.iter().zip(teams).map(|(agent, mut teams)| {
        teams.retain(|team| seen.insert(team.id.clone()));
        let request = TeamsRequest {
            survey: Vec::new(),
            wait_ms: wait.as_millis() as u32,
            recent,
            job_token: job_token(),
        };
        survey(agent.address.clone(), teams, request, wait + time_limit)
    });
    let teams = all(surveys).await.concat();
    StatusSnapshot { format: FORMAT, agents, teams }
}
