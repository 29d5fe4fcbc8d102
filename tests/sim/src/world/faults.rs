//! What can go wrong in a world, and how its drivers find out.
//!
//! A driver watches the connections that its teams use. The model sends no heartbeats: it reports a connection
//! lost when it has been watched through [`SILENCE`] of one outage.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use outboard_engine::{Engine, Nanos, Peer, TeamKey};
use outboard_proto::{Fault, Header, Ranks};

use super::effects::Agent;
use super::network::{Notice, Parcel};
use super::{Event, TeamIndex, World};

/// How long a peer may be silent, as an agent has it by default.
pub const SILENCE: Nanos = 4_000_000_000;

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

    fn silent_until(&self, listener: u32, peer: u32, now: Nanos) -> Option<Nanos> {
        self.stalled_until(peer, now).max(self.parted_until(listener, peer, now))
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
    /// Notes that a team uses the connection to `agent`.
    pub fn watch(&mut self, agent: u32, peer: Peer) {
        if self.driver().users.insert((agent, peer.team.0, peer.vertex)) {
            self.driver().unwatched.remove(&agent);
            self.listen(agent);
        }
    }

    fn users(&mut self, agent: u32) -> Vec<Peer> {
        let users = self.driver().users.range((agent, 0, 0)..(agent + 1, 0, 0));
        users.map(|&(_, team, vertex)| Peer { team: TeamKey(team), vertex }).collect()
    }

    fn listen(&mut self, peer: u32) {
        let now = self.outside.clock.now;
        if let Some(until) = self.outside.faults.silent_until(self.id, peer, now) {
            self.schedule(now + SILENCE, Event::Silent { peer, until });
        }
    }

    pub fn outage_starts(&mut self) {
        let peers: BTreeSet<u32> = self.driver().users.iter().map(|&(peer, ..)| peer).collect();
        peers.into_iter().for_each(|peer| self.listen(peer));
    }

    pub fn silent(&mut self, engine: &mut Engine, peer: u32, until: Nanos) {
        let is_watched = !self.users(peer).is_empty() && !self.driver().unwatched.contains(&peer);
        if is_watched && self.outside.clock.now < until {
            self.outside.network.connections.entry((self.id, peer)).or_default().epoch += 1;
            self.notify(peer, Notice::Reset);
            self.lose(engine, peer, false);
        }
    }

    pub fn notify(&mut self, to: u32, notice: Notice) {
        let now = self.outside.clock.now;
        let arrives = self.outside.pace.transfer(self.id, to, now, 0).arrives;
        self.dispatch(
            Parcel { notice: Some(notice), ..Parcel::new(self.id, to, &Header::default()) },
            arrives,
        );
    }

    /// Acts on what a parcel says of its connection. False if it is not for the engine.
    pub fn admit(&mut self, engine: &mut Engine, parcel: &Parcel) -> bool {
        let epoch = self.outside.network.epoch(self.id, parcel.from);
        if parcel.notice == Some(Notice::Death) {
            self.lose(engine, parcel.from, true);
        } else if parcel.epoch > epoch {
            self.outside.network.connections.entry((self.id, parcel.from)).or_default().epoch = parcel.epoch;
            self.lose(engine, parcel.from, false);
        }
        parcel.notice.is_none() && parcel.epoch >= epoch
    }

    /// Ends every ticket with `peer`, or with anyone.
    fn end_tickets(&mut self, peer: Option<u32>) {
        let (id, network) = (self.id, &mut self.outside.network);
        let ends = |agent: u32, other: u32| agent == id && peer.is_none_or(|peer| peer == other);
        network.expected.retain(|&(agent, _), expected| !ends(agent, expected.from));
        let puts = network.sending.iter().filter(|(key, sending)| ends(key.0, sending.to));
        for key in puts.map(|(&key, _)| key).collect::<Vec<_>>() {
            self.read_put(key.1);
            self.outside.network.cancel_put(id, key.1);
        }
    }

    fn lose(&mut self, engine: &mut Engine, peer: u32, dead: bool) {
        self.end_tickets(Some(peer));
        self.driver().unwatched.insert(peer);
        self.users(peer).into_iter().for_each(|user| engine.peer_lost(user, dead, self));
    }

    pub fn crashes(&mut self, engine: &mut Engine) {
        self.end_tickets(None);
        self.outside.faults.dead_agents.insert(self.id);
        *engine = Engine::new(self.driver().setup.limits);
        for peer in 0..self.outside.agents.len() as u32 {
            if self.outside.network.connections.contains_key(&(self.id, peer))
                || self.outside.network.connections.contains_key(&(peer, self.id))
            {
                self.notify(peer, Notice::Death);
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
            let key = self.driver().key(|index| index == team).expect("a team stays while it has a rank");
            engine.rank_died(key, self.outside.teams[team].local_of(rank), self);
        }
    }
}
