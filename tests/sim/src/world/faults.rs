//! The faults that a test can inject: the death of a rank or an agent, a stall, a partition and a late join.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use outboard_engine::connections::ConnectionTable;
use outboard_engine::{Engine, LocalRank, Nanos};
use outboard_proto::{Fault, Ranks};

use super::agent::SimAgent;
use super::network::KernelNotice;
use super::{SimEvent, TeamIndex, World};

enum Outage {
    Stall(u32),
    /// These agents reach only each other.
    Partition(BTreeSet<u32>),
}

#[derive(Default)]
pub(super) struct Faults {
    outages: Vec<(Range<Nanos>, Outage)>,
    pub dead_agents: BTreeSet<u32>,
    /// Each dead rank is named by its original team and its rank there, and not by a shrunk team.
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

    pub fn partitioned_until(&self, a: u32, b: u32, now: Nanos) -> Option<Nanos> {
        self.until(now, |o| matches!(o, Outage::Partition(side) if side.contains(&a) != side.contains(&b)))
    }

    /// Whether an outage keeps `peer` from answering `agent`.
    pub fn is_silenced(&self, agent: u32, peer: u32, now: Nanos) -> bool {
        self.stalled_until(peer, now).or(self.partitioned_until(agent, peer, now)).is_some()
    }

    /// Whether any agent has died, or any outage has been added.
    pub fn affects_agents(&self) -> bool {
        !self.outages.is_empty() || !self.dead_agents.is_empty()
    }
}

impl World {
    /// Kills the process of `rank` at `time`. It dies in the shrunk teams of `team` too.
    pub fn kill(&mut self, time: Nanos, team: TeamIndex, rank: u32) {
        self.env.queue.schedule(time, (self.agent_of(team, rank), SimEvent::RankDies { team, rank }));
    }

    /// Kills `agent` at `time`.
    pub fn crash(&mut self, time: Nanos, agent: u32) {
        self.env.queue.schedule(time, (agent, SimEvent::Crashes));
    }

    /// Has `agent` join the next team that is added only at `time`. Its ranks' calls wait until then, and end as
    /// `Excluded` if the engine refuses the team.
    pub fn join_next_team_late(&mut self, time: Nanos, agent: u32) {
        self.env.faults.late_joins.insert((self.env.teams.len(), agent), time);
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
            self.env.queue.schedule(start, (agent, SimEvent::OutageStarts));
        }
        self.env.faults.outages.push((start..time.end, outage));
    }
}

impl SimAgent<'_> {
    pub fn on_crash(&mut self, engine: &mut Engine) {
        self.fabric().end_transfers(None);
        self.destroy_pairs(None);
        self.env.faults.dead_agents.insert(self.id);
        *engine = Engine::new(self.driver().setup.limits);
        *self.connections = ConnectionTable::new(None);
        for peer in 0..self.env.agents.len() as u32 {
            if self.env.network.connections.contains_key(&(self.id, peer))
                || self.env.network.connections.contains_key(&(peer, self.id))
            {
                self.fabric().notify(peer, KernelNotice::Death);
            }
        }
        for request in 0..self.env.memory.requests.len() as u32 {
            let request_at = &self.env.memory.requests[request as usize];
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

    pub fn on_rank_death(&mut self, engine: &mut Engine, team: TeamIndex, rank: u32) {
        self.env.faults.dead_ranks.insert((team, rank));
        let is_same_process =
            |member: &(TeamIndex, u32)| self.env.process_of(member.0, member.1) == (team, rank);
        for (team, rank) in self.env.agents[self.id as usize]
            .memberships
            .iter()
            .copied()
            .filter(is_same_process)
            .collect::<Vec<_>>()
        {
            self.driver().memberships.remove(&(team, rank));
            let key = self.driver().key(team);
            engine.rank_died(key, LocalRank(self.env.teams[team].local_of(rank)), self);
        }
    }
}
