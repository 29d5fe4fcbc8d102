//! Joins clients to teams, within their quotas.

use std::net::SocketAddr;
use std::sync::Arc;

use outboard_engine::{Layout, LocalRank, Node, Rank, TeamKey};
use outboard_proto::{TeamId, TeamSpec};
use thiserror::Error;

use crate::clients::AttachedClient;
use crate::quota::QuotaOwner;
use crate::{Driver, Token};

/// Why a rank cannot join.
#[derive(Clone, Debug, Error)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum JoinTeamError {
    #[error("the agent does not know this client; it may have restarted, so make a new context")]
    UnknownClient,
    #[error("this client has reached its quota of {0} teams; close one, or raise the agent's quota.teams")]
    TeamQuota(u32),
    #[error(
        "{owner} has {held} of the {most} teams that the pool holds, which is one user's share; close one, or raise \
         the agent's pool or quota.user_percent"
    )]
    TeamShare { owner: String, held: u32, most: u32 },
    #[error(
        "the team places {ranks} ranks on this agent, which allows {most} clients; raise its quota.clients"
    )]
    Crowded { ranks: usize, most: u32 },
    #[error("rank {0} is placed on another agent")]
    NotHere(u32),
    #[error("there is no fabric {0:?} here")]
    NoSuchFabric(String),
    #[error("{0:?} is not an agent's address")]
    Address(String),
    #[error("the team exists with another secret or description")]
    Credentials,
    #[error(
        "the agent is draining and takes no new teams; use another node, or run `outboard drain --cancel`"
    )]
    Draining,
    #[error("the agent is handing over to its successor")]
    HandingOver,
    #[error(transparent)]
    Engine(#[from] outboard_engine::JoinError),
}

/// A client's membership of a team, as one of its ranks.
#[derive(Clone, Copy)]
pub(crate) struct Membership {
    pub team: TeamKey,
    pub rank: Rank,
    /// The rank's index among the team's ranks on this node.
    pub local: LocalRank,
    /// The size of the team.
    pub ranks: u32,
    /// Whether the team has other nodes.
    pub uses_fabric: bool,
}

struct TeamEntry {
    /// The team counts against the owner of the first rank that joined it here.
    owner: QuotaOwner,
    layout: Arc<Layout>,
}

/// What the driver knows of each of the engine's teams, indexed by `TeamKey`.
#[derive(Default)]
pub(crate) struct TeamTable(Vec<Option<TeamEntry>>);

impl TeamTable {
    fn entry(&self, key: TeamKey) -> &TeamEntry {
        self.0[key.0 as usize].as_ref().expect("the engine and the driver have the same teams")
    }

    pub fn len(&self) -> usize {
        self.0.iter().flatten().count()
    }

    pub fn keys(&self) -> Vec<TeamKey> {
        (0..).zip(&self.0).filter(|(_, entry)| entry.is_some()).map(|(key, _)| TeamKey(key)).collect()
    }

    pub fn owner(&self, team: TeamKey) -> &QuotaOwner {
        &self.entry(team).owner
    }

    pub fn layout(&self, team: TeamKey) -> &Arc<Layout> {
        &self.entry(team).layout
    }

    pub fn spec(&self, team: TeamKey) -> &TeamSpec {
        self.entry(team).layout.spec()
    }

    pub fn membership(&self, team: TeamKey, rank: Rank, local: LocalRank) -> Membership {
        let layout = &self.entry(team).layout;
        Membership { team, rank, local, ranks: layout.ranks(), uses_fabric: layout.node_count() > 1 }
    }

    fn insert(&mut self, team: TeamKey, entry: TeamEntry) {
        self.0.resize_with(self.0.len().max(team.0 as usize + 1), || None);
        self.0[team.0 as usize] = Some(entry);
    }

    /// Adds the shrunk team `new`, which has the owner of `old`.
    pub fn insert_shrunk(&mut self, old: TeamKey, new: TeamKey, layout: Arc<Layout>) {
        let (team, shrunk) = (self.spec(old).id, layout.spec().id);
        tracing::info!(%team, heir = %shrunk, ranks = layout.ranks(), agents = layout.node_count(), "team shrunk");
        self.insert(new, TeamEntry { owner: self.entry(old).owner.clone(), layout });
    }

    pub fn remove(&mut self, team: TeamKey) {
        self.0[team.0 as usize].take().expect("a team is removed once");
    }
}

impl Driver {
    /// Makes a client `rank` of the team that `spec` describes, and returns the handle by which the client names the
    /// team in its descriptors. The caller must have validated `spec`.
    pub fn join(&mut self, token: &Token, spec: TeamSpec, rank: u32) -> Result<u32, JoinTeamError> {
        let found =
            self.io.clients.iter().find(|(_, client)| client.token == *token && !client.is_disconnected);
        let (client, AttachedClient { teams, follows_handovers, .. }) =
            found.ok_or(JoinTeamError::UnknownClient)?;
        let is_drained = self.is_draining || (self.handover.has_begun() && !follows_handovers);
        if *follows_handovers && self.handover.is_leaving() {
            return Err(JoinTeamError::HandingOver);
        } else if teams.open_count() >= self.quota.teams as usize {
            return Err(JoinTeamError::TeamQuota(self.quota.teams));
        }
        let is_here = |node: &&u32| spec.nodes[**node as usize].agent == self.handle.agent_id();
        let node = *spec.placement.get(rank as usize).filter(is_here).ok_or(JoinTeamError::NotHere(rank))?;
        let (id, ranks, agents) = (spec.id.0, spec.placement.len() as u32, spec.nodes.len());
        let team = match self.io.connections.team_key(id) {
            Some(team) if *self.io.teams.spec(team) == spec => team,
            Some(_) => return Err(JoinTeamError::Credentials),
            None if is_drained => return Err(JoinTeamError::Draining),
            None => {
                let team = self.add_team(spec, Node(node), self.io.clients[client].permit.owner.clone())?;
                let client = &self.io.clients[client];
                self.engine.label(team, client.label.clone());
                team
            }
        };
        let local = self.engine.join(team, Rank(rank))?;
        let client = &mut self.io.clients[client];
        tracing::info!(job = client.label.job, team = %TeamId(id), rank, ranks, agents, "rank joined");
        Ok(client.teams.insert(self.io.teams.membership(team, Rank(rank), local)))
    }

    /// Pings the connections that are already open to the agents of a new team, and drops `done` once each has
    /// answered or is lost.
    ///
    /// This finds the connections that the other end gave up during a partition, before the team can fail on them. Only
    /// the first call for a team waits, since no rank posts before all have joined.
    pub fn check_connections(&mut self, team: TeamId, done: impl Send + Sync + 'static) {
        let io = &mut self.io;
        if io.connections.team_key(team.0).is_some_and(|key| io.connections.probe(key, &mut io.fabrics)) {
            io.fabrics.probe_guards.push((team, Box::new(done)));
        }
    }

    pub(crate) fn add_team(
        &mut self,
        spec: TeamSpec,
        node: Node,
        owner: QuotaOwner,
    ) -> Result<TeamKey, JoinTeamError> {
        let held = self.io.teams.0.iter().flatten().filter(|entry| entry.owner == owner).count() as u32;
        let most = self.max_teams;
        if (self.quota.share_of(most)..most).contains(&held) {
            return Err(JoinTeamError::TeamShare { owner: owner.to_string(), held, most });
        }
        let ranks = spec.placement.iter().filter(|&&placed| placed == node.0).count();
        if ranks > self.quota.clients as usize {
            return Err(JoinTeamError::Crowded { ranks, most: self.quota.clients });
        }
        let (mut fabric, mut takes_any_memory) = (0, true);
        if spec.nodes.len() > 1 {
            let index = self.io.fabrics.index_of(&spec.fabric);
            fabric = index.ok_or_else(|| JoinTeamError::NoSuchFabric(spec.fabric.clone()))?;
            takes_any_memory = self.io.fabrics.takes_any_memory(fabric);
            if let Some(bad) = spec.nodes.iter().find(|agent| agent.address.parse::<SocketAddr>().is_err()) {
                return Err(JoinTeamError::Address(bad.address.clone()));
            }
        }
        let layout = Arc::new(Layout::new(spec));
        let team = self.engine.add_team(layout.clone(), node, takes_any_memory)?;
        self.io.connections.add_team(team, layout.clone(), node, fabric);
        self.io.teams.insert(team, TeamEntry { owner, layout });
        Ok(team)
    }
}
