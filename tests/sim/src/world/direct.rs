//! The direct path: the queue pairs of a team's own, the keys of the ranks' buffers, and the adapters that use them.
//!
//! An adapter needs no process. It reads a put's source and writes its target at the last moment, even while either
//! agent is stopped, and whatever the engines have cancelled. Only a fence that is done stops it.

use std::collections::{BTreeMap, BTreeSet};

use outboard_engine::connections;
use outboard_engine::{Access, Engine, Nanos, Node, Peer, Place, Space, TeamKey, WorkRequestId};
use outboard_proto::Header;

use super::agent::SimAgent;
use super::{LONGEST_SILENCE, SimEvent, TeamIndex, World};

/// How long an adapter repeats a put that is not acknowledged.
const RETRY_TIME: Nanos = 2 * LONGEST_SILENCE;

/// What happens on the direct path, at one agent.
pub(super) enum DirectEvent {
    /// The put with this serial number reaches its receiver's adapter.
    Lands(u64),
    /// The receiver's driver finds a put's completion.
    Received {
        from: u32,
        team: TeamIndex,
        header: Header,
    },
    /// The sender's driver finds it.
    Sent {
        work_id: WorkRequestId,
        serial: u64,
    },
    Breaks {
        team: TeamIndex,
        peer: u32,
    },
    FenceEnds(TeamIndex),
}

/// A put that is on its way.
struct Flight {
    team: TeamIndex,
    from: u32,
    to: u32,
    work_id: WorkRequestId,
    header: Header,
    /// The source, or its bytes once they have been read.
    payload: Result<Vec<u8>, Place>,
    /// The time from the landing until the sender learns of it.
    acknowledgement: Nanos,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Fence {
    Begun,
    Done,
}

#[derive(Default)]
pub(super) struct DirectPaths {
    /// When the queue pairs between two agents of a team are connected. Each pair is listed from both ends.
    pairs: BTreeMap<(u32, TeamIndex, u32), Nanos>,
    /// When each buffer has its key, by request and side.
    keys: BTreeMap<(u32, usize), Nanos>,
    fences: BTreeMap<(u32, TeamIndex), Fence>,
    /// The pairs that lose every packet.
    broken: BTreeSet<(u32, TeamIndex, u32)>,
    flights: BTreeMap<u64, Flight>,
    /// The serial number of each open put, by agent and work-request id.
    pub puts: BTreeMap<(u32, WorkRequestId), u64>,
    /// The buffer that each remote descriptor names, by its key. It is kept after the receive has ended.
    pub granted: BTreeMap<u32, Place>,
}

impl World {
    /// From now on, the queue pairs of `team` lose all that `agent` puts to `peer`. Their shared connection is sound.
    pub fn break_direct_path(&mut self, team: TeamIndex, agent: u32, peer: u32) {
        self.env.direct.broken.insert((agent, team, peer));
    }
}

impl SimAgent<'_> {
    fn team_and_agent(&mut self, peer: Peer) -> (TeamIndex, u32) {
        let team = self.driver().teams[&peer.team.0];
        (team, self.env.teams[team].spec().nodes[peer.node.index()].agent.0 as u32)
    }

    /// Carries out `Effects::is_direct`.
    pub fn prepare_direct(&mut self, peer: Peer, place: Place) -> bool {
        let Space::Host(request, side) = place.space else { panic!("the pool needs no direct path") };
        assert!(matches!(self.env.memory.access(place), Some(Access::Mapped | Access::Device)));
        assert!(!self.takes_any_memory(), "this fabric needs no keys");
        let ((team, other), id) = (self.team_and_agent(peer), self.id);
        let env = &mut *self.env;
        let (now, direct) = (env.queue.now, &mut env.direct);
        assert!(!direct.fences.contains_key(&(id, team)), "a fenced team starts no transfer");
        if !env.agents[id as usize].setup.has_keys {
            return false;
        }
        let has_key =
            *direct.keys.entry((request.0, side as usize)).or_insert_with(|| env.timing.set_up(now)) <= now;
        let can_pair = |agent: u32| {
            let held = direct.pairs.range((agent, 0, 0)..(agent + 1, 0, 0)).count();
            let state = &env.agents[agent as usize];
            held < state.setup.queue_pairs as usize
                && state.teams.values().any(|&joined| joined == team)
                && !direct.fences.contains_key(&(agent, team))
        };
        if !direct.pairs.contains_key(&(id, team, other)) && can_pair(id) && can_pair(other) {
            let ready = env.timing.set_up(now);
            direct.pairs.extend([((id, team, other), ready), ((other, team, id), ready)]);
        }
        has_key && direct.pairs.get(&(id, team, other)).is_some_and(|&ready| ready <= now)
    }

    /// Panics unless the engine has been told that `place` is direct for `peer`.
    pub fn assert_direct(&mut self, peer: Peer, place: Place) {
        let Space::Host(request, side) = place.space else { return };
        let (team, other) = self.team_and_agent(peer);
        let (direct, now) = (&self.env.direct, self.env.queue.now);
        let times = [direct.keys.get(&(request.0, side as usize)), direct.pairs.get(&(self.id, team, other))];
        assert!(
            times.iter().all(|time| time.is_some_and(|&time| time <= now)),
            "{place:?} has no direct path"
        );
    }

    /// Starts a put of which at least one end is a rank's buffer.
    pub fn put_direct(&mut self, peer: Peer, work_id: WorkRequestId, header: &Header, source: Place) {
        let ((team, to), from, env) = (self.team_and_agent(peer), self.id, &mut *self.env);
        let in_buffer = [source.space != Space::Pool, env.direct.granted.contains_key(&header.remote.key)];
        let transit = env.timing.direct_transfer(from, to, env.queue.now, header.bytes.into(), in_buffer);
        let (serial, acknowledgement) = (env.network.serial(), transit.ends.saturating_sub(transit.arrives));
        let flight =
            Flight { team, from, to, work_id, header: *header, payload: Err(source), acknowledgement };
        env.direct.flights.insert(serial, flight);
        env.direct.puts.insert((from, work_id), serial);
        env.counters.transfers += 1;
        env.network.connections.entry((from, to)).or_default().data_bytes += u64::from(header.bytes);
        env.queue.schedule(transit.arrives, (to, SimEvent::Direct(DirectEvent::Lands(serial))));
    }

    /// Carries out `Effects::fence`.
    pub fn begin_fence(&mut self, key: TeamKey) -> bool {
        let (team, id) = (self.driver().teams[&key.0], self.id);
        let has_pairs = self.env.direct.pairs.range((id, team, 0)..(id, team + 1, 0)).next().is_some();
        let earlier =
            self.env.direct.fences.insert((id, team), if has_pairs { Fence::Begun } else { Fence::Done });
        assert!(earlier.is_none(), "a team is fenced once");
        if has_pairs {
            let time = self.env.timing.set_up(self.env.queue.now);
            self.schedule(time, SimEvent::Direct(DirectEvent::FenceEnds(team)));
        }
        !has_pairs
    }

    /// Destroys this agent's queue pairs for `team`, or with `None` all of them. What has left already still arrives.
    pub fn destroy_pairs(&mut self, team: Option<TeamIndex>) {
        let (id, env) = (self.id, &mut *self.env);
        let is_destroyed = |agent: u32, of: TeamIndex| agent == id && team.is_none_or(|team| team == of);
        for flight in env.direct.flights.values_mut().filter(|flight| is_destroyed(flight.from, flight.team))
        {
            if let Err(source) = flight.payload {
                flight.payload = Ok(env.memory.read(id, source, flight.header.bytes as usize).to_vec());
            }
        }
        env.direct.pairs.retain(|&(agent, of, _), _| !is_destroyed(agent, of));
        env.direct.puts.retain(|&(agent, _), _| agent != id || team.is_some());
    }

    /// Handles an event, and returns whether the engine needs a turn.
    pub fn on_direct_event(&mut self, engine: &mut Engine, event: DirectEvent) -> bool {
        let id = self.id;
        match event {
            DirectEvent::Lands(_) => unreachable!("a landing needs no agent"),
            DirectEvent::Received { team, .. } | DirectEvent::Breaks { team, .. }
                if self.env.direct.fences.contains_key(&(id, team)) => {}
            DirectEvent::Received { from, header, .. } => {
                let receive = self.env.network.receives.remove(&(id, header.remote.work_id));
                assert!(receive.is_some_and(|receive| receive.serial as u32 == header.remote.key));
                let connection = self.driver().endpoints.set_connected(from, true);
                connections::on_put_received(engine, self, connection, &header);
            }
            DirectEvent::Sent { work_id, serial } => {
                if self.env.direct.puts.get(&(id, work_id)) == Some(&serial) {
                    self.env.direct.puts.remove(&(id, work_id));
                    connections::on_put_sent(engine, self, work_id);
                }
            }
            DirectEvent::Breaks { team, peer } => {
                let nodes = &self.env.teams[team].spec().nodes;
                let node =
                    nodes.iter().position(|node| node.agent.0 == u64::from(peer)).expect("it is a member");
                engine.direct_path_broken(
                    Peer { team: self.driver().key(team), node: Node(node as u32) },
                    self,
                );
            }
            DirectEvent::FenceEnds(team) => {
                self.destroy_pairs(Some(team));
                self.env.direct.fences.insert((id, team), Fence::Done);
                engine.fenced(self.driver().key(team), self);
            }
        }
        true
    }

    /// Lets this agent's adapter take a put, unless a partition holds it up or the queue pair is gone.
    pub fn land(&mut self, serial: u64) {
        let env = &mut *self.env;
        let (now, &Flight { team, from, to, .. }) = (env.queue.now, &env.direct.flights[&serial]);
        if let Some(until) = env.faults.partitioned_until(from, to, now) {
            return env.queue.schedule(until, (to, SimEvent::Direct(DirectEvent::Lands(serial))));
        }
        let Flight { work_id, header, payload, acknowledgement, .. } =
            env.direct.flights.remove(&serial).expect("it is on its way");
        let bytes = header.bytes as usize;
        let payload = payload.unwrap_or_else(|source| env.memory.read(from, source, bytes).to_vec());
        if !env.direct.pairs.contains_key(&(to, team, from)) || env.direct.broken.contains(&(from, team, to))
        {
            let event = SimEvent::Direct(DirectEvent::Breaks { team, peer: to });
            return env.queue.schedule(now + RETRY_TIME, (from, event));
        }
        let slot = Place { space: Space::Pool, offset: header.remote.address };
        let target = env.direct.granted.get(&header.remote.key).copied().unwrap_or(slot);
        env.memory.write(to, target, bytes, &payload);
        env.counters.puts_during_fences += u64::from(env.direct.fences.contains_key(&(to, team)));
        env.queue.schedule(now, (to, SimEvent::Direct(DirectEvent::Received { from, team, header })));
        env.queue
            .schedule(now + acknowledgement, (from, SimEvent::Direct(DirectEvent::Sent { work_id, serial })));
    }
}
