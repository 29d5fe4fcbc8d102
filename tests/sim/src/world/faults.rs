//! The faults that a test can inject: the death of a rank or an agent, a stall, a partition and a late join.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use outboard_engine::connections::ConnectionTable;
use outboard_engine::{Engine, Nanos};
use outboard_proto::{Fault, Ranks};

use super::agent::Agent;
use super::network::Notice;
use super::{Event, TeamIndex, World};

enum Outage {
    Stall(u32),
    /// These agents reach only each other.
    Partition(BTreeSet<u32>),
}

#[derive(Default)]
pub(super) struct Faults {
    outages: Vec<(Range<Nanos>, Outage)>,
    pub dead_agents: BTreeSet<u32>,
    /// Each as it is numbered in a team that was added to the world.
    pub dead_ranks: BTreeSet<(TeamIndex, u32)>,
    /// When an agent joins a team, if not at once.
    pub late_joins: BTreeMap<(TeamIndex, u32), Nanos>,
    /// The teams that an agent's engine has refused to join late.
    pub refused_joins: BTreeSet<(TeamIndex, u32)>,
}

impl Faults {
    fn until(&self, now: Nanos, hits: impl Fn(&Outage) -> bool) -> Option<Nanos> {
        let current = self.outages.iter().filter(|(time, outage)| time.contains(&now) && hits(outage));
        current.map(|(time, _)| time.end).max()
    }

    pub fn stalled_until(&self, agent: u32, now: Nanos) -> Option<Nanos> {
        self.until(now, |outage| matches!(outage, Outage::Stall(stalled) if *stalled == agent))
    }

    pub fn parted_until(&self, a: u32, b: u32, now: Nanos) -> Option<Nanos> {
        self.until(now, |o| matches!(o, Outage::Partition(side) if side.contains(&a) != side.contains(&b)))
    }

    /// Whether an outage keeps `peer` from answering `agent`.
    pub fn is_silenced(&self, agent: u32, peer: u32, now: Nanos) -> bool {
        self.stalled_until(peer, now).or(self.parted_until(agent, peer, now)).is_some()
    }

    /// Whether any agent has died, or any outage has been added.
    pub fn affects_agents(&self) -> bool {
        !self.outages.is_empty() || !self.dead_agents.is_empty()
    }
}

impl World {
    /// Kills the process of `rank` at `time`. It dies in the shrunk teams of `team` too.
    pub fn kill(&mut self, time: Nanos, team: TeamIndex, rank: u32) {
        self.outside.clock.schedule(time, (self.agent_of(team, rank), Event::RankDies { team, rank }));
    }

    /// Kills `agent` at `time`.
    pub fn crash(&mut self, time: Nanos, agent: u32) {
        self.outside.clock.schedule(time, (agent, Event::Crashes));
    }

    /// Has `agent` join the next team that is added only at `time`. Its ranks' calls wait until then, and end as
    /// `Excluded` if the engine refuses the team.
    pub fn join_next_team_late(&mut self, time: Nanos, agent: u32) {
        self.outside.faults.late_joins.insert((self.outside.teams.len(), agent), time);
    }

    /// Stops `agent` for a time.
    pub fn stall(&mut self, time: Range<Nanos>, agent: u32) {
        self.add_outage(time, Outage::Stall(agent));
    }

    /// Cuts `side` off from the other agents for a time. What is sent meanwhile arrives afterwards, unless the
    /// connection is given up.
    pub fn partition(&mut self, time: Range<Nanos>, side: impl IntoIterator<Item = u32>) {
        self.add_outage(time, Outage::Partition(side.into_iter().collect()));
    }

    fn add_outage(&mut self, time: Range<Nanos>, outage: Outage) {
        let start = time.start.max(self.now());
        for agent in 0..self.engines.len() as u32 {
            self.outside.clock.schedule(start, (agent, Event::OutageStarts));
        }
        self.outside.faults.outages.push((start..time.end, outage));
    }
}

impl Agent<'_> {
    pub fn crashes(&mut self, engine: &mut Engine) {
        self.fabric().end_transfers(None);
        self.outside.faults.dead_agents.insert(self.id);
        *engine = Engine::new(self.driver().setup.limits);
        *self.connections = ConnectionTable::new(None);
        for peer in 0..self.outside.agents.len() as u32 {
            if self.outside.network.connections.contains_key(&(self.id, peer))
                || self.outside.network.connections.contains_key(&(peer, self.id))
            {
                self.fabric().notify(peer, Notice::Death);
            }
        }
        for request in 0..self.outside.memory.requests.len() as u32 {
            let request_at = &self.outside.memory.requests[request as usize];
            if request_at.agent == self.id && request_at.ended.is_none() {
                self.end_with_agent(request);
            }
        }
    }

    /// Ends a request as its rank's library would, on seeing that the agent is gone.
    pub fn end_with_agent(&mut self, request: u32) {
        let agent = format!("agent{}", self.id).as_str().try_into().expect("the name is short");
        self.end(request, Err(Fault::AgentDied { agent, ranks: Ranks::default() }));
    }

    pub fn rank_dies(&mut self, engine: &mut Engine, team: TeamIndex, rank: u32) {
        self.outside.faults.dead_ranks.insert((team, rank));
        let is_its = |seat: &(TeamIndex, u32)| self.outside.process_of(seat.0, seat.1) == (team, rank);
        for (team, rank) in
            self.outside.agents[self.id as usize].seats.iter().copied().filter(is_its).collect::<Vec<_>>()
        {
            self.driver().seats.remove(&(team, rank));
            let key = self.driver().key(team);
            engine.rank_died(key, self.outside.teams[team].local_of(rank), self);
        }
    }
}
