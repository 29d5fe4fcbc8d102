//! Joins clients to teams, and finds the connection behind each vertex.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;

use outboard_engine::recorder::Label;
use outboard_engine::{Layout, Peer, TeamKey};
use outboard_proto::{TeamId, TeamSpec};
use thiserror::Error;

use crate::clients::Seat;
use crate::quota::Owner;
use crate::wire::{Checked, Route, Wire};
use crate::{Driver, Token};

/// Why a rank cannot join.
#[derive(Clone, Debug, Error)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum JoinError {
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
    #[error(transparent)]
    Engine(#[from] outboard_engine::JoinError),
}

struct Entry {
    /// That of the first rank to join here.
    owner: Owner,
    layout: Arc<Layout>,
    vertex: u32,
    fabric: usize,
    /// By vertex, for those that have been used.
    routes: Vec<Option<Route>>,
    /// Whether [`Driver::check_connections`] has been called.
    is_checked: bool,
}

/// The driver's side of the engine's teams.
#[derive(Default)]
pub(crate) struct Teams {
    /// By key.
    entries: Vec<Option<Entry>>,
    keys: HashMap<u64, TeamKey>,
}

impl Teams {
    #[inline]
    fn entry(&mut self, key: TeamKey) -> &mut Entry {
        self.entries[key.0 as usize].as_mut().expect("the engine and the driver have the same teams")
    }

    pub fn len(&self) -> usize {
        self.keys.len()
    }

    #[inline]
    pub fn key_of(&self, id: u64) -> Option<TeamKey> {
        self.keys.get(&id).copied()
    }

    #[inline]
    pub fn route(&mut self, peer: Peer, wire: &mut Wire) -> Route {
        let entry = self.entry(peer.team);
        *entry.routes[peer.vertex as usize].get_or_insert_with(|| {
            let vertex = &entry.layout.spec().vertices[peer.vertex as usize];
            wire.add_user(
                entry.fabric,
                vertex.node,
                vertex.address.parse().expect("checked on joining"),
                peer,
            )
        })
    }

    /// Lends `act` the route to another vertex. The team does not come to depend on it, as it does through
    /// [`route`](Self::route), and so does not fail if it is lost.
    pub fn visit<T>(&mut self, peer: Peer, wire: &mut Wire, act: impl FnOnce(Route, &mut Wire) -> T) -> T {
        let entry = self.entry(peer.team);
        if let Some(route) = entry.routes[peer.vertex as usize] {
            return act(route, wire);
        }
        let vertex = &entry.layout.spec().vertices[peer.vertex as usize];
        wire.visit(entry.fabric, vertex.node, vertex.address.parse().expect("checked on joining"), act)
    }

    /// The team with this id, if `route` really leads to its vertex `from`.
    #[inline]
    pub fn authenticate(&mut self, id: u64, from: u32, route: Route, wire: &mut Wire) -> Option<TeamKey> {
        let team = self.key_of(id)?;
        let entry = self.entry(team);
        let is_peer = from < entry.layout.vertices() && from != entry.vertex;
        (is_peer && self.route(Peer { team, vertex: from }, wire) == route).then_some(team)
    }

    fn insert(&mut self, team: TeamKey, layout: Arc<Layout>, vertex: u32, fabric: usize, owner: Owner) {
        self.keys.insert(layout.spec().id.0, team);
        self.entries.resize_with(self.entries.len().max(team.0 as usize + 1), || None);
        let routes = vec![None; layout.vertices() as usize];
        self.entries[team.0 as usize] =
            Some(Entry { owner, layout, vertex, fabric, routes, is_checked: false });
    }

    pub fn add_heir(&mut self, old: TeamKey, new: TeamKey, layout: Arc<Layout>, vertex: u32) {
        let Entry { layout: before, fabric, owner, .. } = self.entry(old);
        let (team, heir, fabric, owner) = (before.spec().id, layout.spec().id, *fabric, owner.clone());
        tracing::info!(%team, %heir, ranks = layout.ranks(), agents = layout.vertices(), "team shrunk");
        self.insert(new, layout, vertex, fabric, owner);
    }

    /// The id of a team, and the seat of a rank that has joined it.
    pub fn seat(&mut self, team: TeamKey, rank: u32, local: u32) -> (u64, Seat) {
        let layout = &self.entry(team).layout;
        let (ranks, uses_fabric) = (layout.ranks(), layout.vertices() > 1);
        (layout.spec().id.0, Seat { team, rank, local, ranks, uses_fabric })
    }

    pub fn remove(&mut self, team: TeamKey, wire: &mut Wire) {
        let entry = self.entries[team.0 as usize].take().expect("a team is removed once");
        self.keys.remove(&entry.layout.spec().id.0);
        for route in entry.routes.into_iter().flatten() {
            wire.remove_user(route, team);
        }
    }
}

impl Driver {
    /// Makes a client `rank` of the team that the valid `spec` describes, and returns its handle for it.
    pub fn join(&mut self, token: &Token, spec: TeamSpec, rank: u32) -> Result<u32, JoinError> {
        let found = self.io.clients.iter().find(|(_, client)| client.token == *token && !client.ended);
        let (client, seats) =
            found.map(|(key, client)| (key, client.seats.len())).ok_or(JoinError::UnknownClient)?;
        if seats >= self.quota.teams as usize {
            return Err(JoinError::TeamQuota(self.quota.teams));
        }
        let is_here = |vertex: &&u32| spec.vertices[**vertex as usize].node == self.handle.node();
        let vertex = *spec.placement.get(rank as usize).filter(is_here).ok_or(JoinError::NotHere(rank))?;
        let (id, ranks, agents) = (spec.id.0, spec.placement.len() as u32, spec.vertices.len());
        let team = match self.io.teams.key_of(id) {
            Some(team) if *self.io.teams.entry(team).layout.spec() == spec => team,
            Some(_) => return Err(JoinError::Credentials),
            None if self.operator.draining => return Err(JoinError::Draining),
            None => {
                let team = self.add_team(spec, vertex, self.io.clients[client].admission.owner.clone())?;
                let client = &self.io.clients[client];
                self.engine.label(team, Label { job: client.job.clone(), user: client.user });
                team
            }
        };
        let local = self.engine.join(team, rank)?;
        let client = &mut self.io.clients[client];
        tracing::info!(job = client.job, team = %TeamId(id), rank, ranks, agents, "rank joined");
        Ok(client.seats.insert(self.io.teams.seat(team, rank, local).1) as u32)
    }

    /// Drops `done` once each connection that is open to an agent of a new team has answered or is lost.
    ///
    /// Connections outlive teams, and nothing tells one end that the other gave up during a partition. A team that
    /// posts only after this has ended on all its agents cannot fail on such a connection. Only the first call for a team
    /// waits, since no rank posts before all have joined.
    pub fn check_connections(&mut self, team: TeamId, done: impl Send + Sync + 'static) {
        let Some(entry) = self.io.teams.key_of(team.0).map(|key| self.io.teams.entry(key)) else { return };
        if std::mem::replace(&mut entry.is_checked, true) {
            return;
        }
        let done: Checked = Arc::new(done);
        for (_, other) in
            (0..).zip(&entry.layout.spec().vertices).filter(|&(vertex, _)| vertex != entry.vertex)
        {
            let address = other.address.parse().expect("checked on joining");
            self.io.wire.check(entry.fabric, other.node, address, team, &done);
        }
    }

    fn add_team(&mut self, spec: TeamSpec, vertex: u32, owner: Owner) -> Result<TeamKey, JoinError> {
        let held = self.io.teams.entries.iter().flatten().filter(|entry| entry.owner == owner).count() as u32;
        let most = self.most_teams;
        if (self.quota.share_of(most)..most).contains(&held) {
            return Err(JoinError::TeamShare { owner: owner.to_string(), held, most });
        }
        let ranks = spec.placement.iter().filter(|&&placed| placed == vertex).count();
        if ranks > self.quota.clients as usize {
            return Err(JoinError::Crowded { ranks, most: self.quota.clients });
        }
        let (mut fabric, mut takes_any_memory) = (0, true);
        if spec.vertices.len() > 1 {
            let named = self.io.wire.named(&spec.fabric);
            fabric = named.ok_or_else(|| JoinError::NoSuchFabric(spec.fabric.clone()))?;
            takes_any_memory = self.io.wire.takes_any_memory(fabric);
            if let Some(bad) =
                spec.vertices.iter().find(|vertex| vertex.address.parse::<SocketAddr>().is_err())
            {
                return Err(JoinError::Address(bad.address.clone()));
            }
        }
        let layout = Arc::new(Layout::new(spec));
        let team = self.engine.add_team(layout.clone(), vertex, takes_any_memory)?;
        self.io.teams.insert(team, layout, vertex, fabric, owner);
        Ok(team)
    }
}
