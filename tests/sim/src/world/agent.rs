//! One simulated agent: passes each event to the real engine and the real connection table, as a driver does.

use std::collections::{BTreeMap, BTreeSet};

use outboard_engine::connections::{self, ConnectionTable, Fabrics, Received};
use outboard_engine::{
    Buffer, Engine, JoinError, LocalRank, Nanos, Node, Outcome, Place, Post, Rank, RequestId, Space, TeamKey,
};
use outboard_proto::{Fault, FrameKind, Opcode};

use super::direct::DirectEvent;
use super::fabric::{EndpointTable, SimFabric};
use super::heartbeats::HeartbeatTimer;
use super::network::{KernelNotice, SimFrame};
use super::{AgentSetup, BufferLayout, Environment, RankCall, RequestIndex, SimEvent, SimRequest, TeamIndex};

/// What a real agent keeps in its driver and its fabric.
pub(super) struct DriverState {
    pub setup: AgentSetup,
    /// The team behind each of the engine's keys.
    pub teams: BTreeMap<u32, TeamIndex>,
    /// The ranks that have joined a team, and have neither closed it nor died.
    pub memberships: BTreeSet<(TeamIndex, u32)>,
    pub endpoints: EndpointTable,
    pub heartbeats: HeartbeatTimer,
    is_turn_scheduled: bool,
    /// When the earliest `Timer` event for the engine is due.
    timer: Option<Nanos>,
}

impl DriverState {
    pub fn new(setup: AgentSetup) -> Self {
        Self {
            setup,
            teams: BTreeMap::new(),
            memberships: BTreeSet::new(),
            endpoints: EndpointTable::default(),
            heartbeats: HeartbeatTimer::default(),
            is_turn_scheduled: false,
            timer: None,
        }
    }

    /// The engine's key for a team that this agent has.
    pub fn key(&self, team: TeamIndex) -> TeamKey {
        let found = self.teams.iter().find(|(_, index)| **index == team);
        TeamKey(*found.expect("a team stays until its ranks have closed it").0)
    }
}

/// All that one agent's engine can act on, for the length of one event.
pub(super) struct SimAgent<'a> {
    pub id: u32,
    pub connections: &'a mut ConnectionTable,
    pub env: &'a mut Environment,
}

impl SimAgent<'_> {
    pub fn driver(&mut self) -> &mut DriverState {
        &mut self.env.agents[self.id as usize]
    }

    pub fn fabric(&mut self) -> SimFabric<'_> {
        self.split().1
    }

    pub fn split(&mut self) -> (&mut ConnectionTable, SimFabric<'_>) {
        (self.connections, SimFabric { id: self.id, env: self.env })
    }

    pub fn schedule(&mut self, time: Nanos, event: SimEvent) {
        self.env.scheduled_heartbeats += usize::from(matches!(event, SimEvent::HeartbeatTimer));
        self.env.queue.schedule(time, (self.id, event));
    }

    pub fn on_event(&mut self, engine: &mut Engine, event: SimEvent) {
        engine.set_time(self.env.queue.now);
        if let SimEvent::Direct(DirectEvent::Lands(serial)) = event {
            return self.land(serial);
        }
        let Some(event) = self.defer_or_drop(event) else { return };
        // Whatever else the agent does leads to a turn, so a turn stands for any event other than a heartbeat.
        let extends_heartbeats = matches!(event, SimEvent::Turn);
        if self.handle(engine, event) {
            self.schedule_turn();
        }
        if extends_heartbeats {
            self.extend_heartbeats();
        }
    }

    /// Adds a team to the engine, and joins all its ranks on this agent.
    pub fn join(&mut self, engine: &mut Engine, team: TeamIndex, node: u32) -> Result<(), JoinError> {
        let (layout, driver) = (self.env.teams[team].clone(), self.driver());
        let key = engine.add_team(layout.clone(), Node(node), driver.setup.fabric_takes_any_memory)?;
        driver.teams.insert(key.0, team);
        for &rank in layout.ranks_of(node) {
            engine.join(key, Rank(rank)).expect("the rank is new");
            driver.memberships.insert((team, rank));
        }
        self.connections.add_team(key, layout, Node(node), 0);
        Ok(())
    }

    fn schedule_turn(&mut self) {
        if !std::mem::replace(&mut self.driver().is_turn_scheduled, true) {
            let time = self.env.timing.turn(self.id, self.env.queue.now);
            self.schedule(time, SimEvent::Turn);
        }
    }

    /// Returns the event if the agent can handle it now. Otherwise it is deferred until the outage is over, or, if the
    /// agent is dead, answered as the agent's kernel or a rank's library would answer it.
    fn defer_or_drop(&mut self, event: SimEvent) -> Option<SimEvent> {
        let (faults, now) = (&self.env.faults, self.env.queue.now);
        let is_dead = faults.dead_agents.contains(&self.id);
        let stall = faults.stalled_until(self.id, now).filter(|_| !is_dead);
        let until = match event {
            // These do not need the agent's process to run.
            SimEvent::PutReads { .. } | SimEvent::Crashes => None,
            SimEvent::Arrives { from } => stall.max(faults.partitioned_until(from, self.id, now)),
            _ => stall,
        };
        match (event, until) {
            (event, Some(until)) => self.schedule(until, event),
            (event, None) if !is_dead => return Some(event),
            (SimEvent::Post(request, _), _) if self.env.memory.requests[request as usize].ended.is_none() => {
                self.end_with_agent(request)
            }
            (SimEvent::Arrives { from }, _) => {
                let frame = self.env.network.deliver(from, self.id);
                if frame.notice.is_none() {
                    self.fabric().notify(from, KernelNotice::Death);
                }
            }
            _ => {}
        }
        None
    }

    /// Handles an event, and returns whether the engine needs a turn.
    fn handle(&mut self, engine: &mut Engine, event: SimEvent) -> bool {
        match event {
            SimEvent::Post(request, opcode) => self.post(engine, request, opcode),
            SimEvent::RankDies { team, rank } => self.on_rank_death(engine, team, rank),
            SimEvent::JoinsLate { team, node } => {
                if self.join(engine, team, node).is_err() {
                    self.env.faults.refused_joins.insert((team, self.id));
                }
            }
            SimEvent::Crashes => self.on_crash(engine),
            SimEvent::OutageStarts => {}
            SimEvent::HeartbeatTimer => return self.on_heartbeat_timer(engine),
            SimEvent::Probe(team) => self.probe(team),
            SimEvent::Direct(event) => return self.on_direct_event(engine, event),
            SimEvent::Turn => return self.turn(engine),
            SimEvent::Timer => {
                let now = self.env.queue.now;
                return self.driver().timer.take_if(|due| *due <= now).is_some();
            }
            SimEvent::WorkReads(mut pending) => {
                self.read_inputs(&mut pending);
                self.schedule(pending.times.expect("it is pending").writes, SimEvent::WorkWrites(pending));
                return false;
            }
            SimEvent::WorkWrites(pending) => {
                self.write_outputs(&pending);
                self.schedule(
                    pending.times.expect("it is pending").ends,
                    SimEvent::WorkEnds(pending.work_id),
                );
                return false;
            }
            SimEvent::WorkEnds(work_id) => engine.finished(work_id, Outcome::Done, self),
            SimEvent::PutReads { work_id, serial } | SimEvent::PutEnds { work_id, serial }
                if !self.env.network.is_put_open(self.id, work_id, serial) =>
            {
                return false;
            }
            SimEvent::PutReads { work_id, .. } => {
                self.fabric().read_put(work_id);
                return false;
            }
            SimEvent::PutEnds { work_id, .. } => {
                self.fabric().end_put(work_id);
                connections::on_put_sent(engine, self, work_id);
            }
            SimEvent::Arrives { from } => {
                let frame = self.env.network.deliver(from, self.id);
                return self.on_frame(engine, &frame);
            }
        }
        true
    }

    fn turn(&mut self, engine: &mut Engine) -> bool {
        self.driver().is_turn_scheduled = false;
        let more = engine.advance(self);
        self.env.counters.most_slots = self.env.counters.most_slots.max(engine.slots_in_use());
        if let Some(deadline) = engine.deadline()
            && self.driver().timer.is_none_or(|timer| deadline < timer)
        {
            self.driver().timer = Some(deadline);
            self.schedule(deadline, SimEvent::Timer);
        }
        more
    }

    fn post(&mut self, engine: &mut Engine, request: RequestIndex, opcode: Opcode) {
        let SimRequest { team, rank, ref call, .. } = self.env.memory.requests[request as usize];
        let RankCall { signature, timeout_ms, windows, in_place, has_node_stage, .. } = *call;
        if self.env.faults.dead_ranks.contains(&self.env.process_of(team, rank)) {
            return self.end(request, Err(Fault::RankDied { rank }));
        } else if self.env.faults.refused_joins.contains(&(team, self.id)) {
            return self.end(request, Err(Fault::Excluded));
        }
        let key = self.driver().key(team);
        let (local, id) = (LocalRank(self.env.teams[team].local_of(rank)), RequestId(request));
        match opcode {
            Opcode::Close => {
                self.driver().memberships.remove(&(team, rank));
                engine.close(key, local, id, timeout_ms, self);
            }
            Opcode::Abort => {
                engine.abort(key, Rank(rank), self);
                self.end(request, Ok(()));
            }
            Opcode::Quiesce | Opcode::Resume => {
                engine.quiesce(key, local, opcode == Opcode::Resume, id, timeout_ms, self)
            }
            Opcode::Shrink => engine.shrink(key, local, id, timeout_ms, self),
            _ => {
                let buffers = windows.map(|BufferLayout { bytes, access, .. }| Buffer { bytes, access });
                engine.post(
                    key,
                    local,
                    &Post { request: id, signature, timeout_ms, buffers, in_place, has_node_stage },
                    self,
                );
            }
        }
    }

    fn probe(&mut self, team: TeamIndex) {
        let (key, id) = (self.driver().key(team), self.env.teams[team].spec().id);
        let (connections, mut fabric) = self.split();
        if !connections.probe(key, &mut fabric) {
            fabric.probe_finished(id);
        }
    }

    /// Reports a frame to the connection table, as a fabric would. Returns whether the engine needs a turn.
    fn on_frame(&mut self, engine: &mut Engine, frame: &SimFrame) -> bool {
        let (from, epoch) = (frame.from, self.env.network.epoch(self.id, frame.from));
        let is_new_connection = frame.epoch > epoch;
        if frame.notice == Some(KernelNotice::Death) {
            self.report_loss(engine, from, true);
        } else if is_new_connection {
            self.env.network.connections.entry((self.id, from)).or_default().epoch = frame.epoch;
            self.report_loss(engine, from, false);
        }
        // What was sent on a connection that this end has closed is dropped.
        if frame.notice.is_some() || frame.epoch < epoch {
            return true;
        }
        let connection = self.driver().endpoints.set_connected(from, true);
        if frame.header.kind != FrameKind::Put as u8 {
            let received = connections::on_message(engine, self, connection, &frame.header, &frame.payload);
            return received == Received::TeamMessage || is_new_connection;
        } else if self.write_put(frame) {
            connections::on_put_received(engine, self, connection, &frame.header);
        }
        true
    }

    /// Reports the loss of the connection to `peer`, as a fabric would.
    pub fn report_loss(&mut self, engine: &mut Engine, peer: u32, is_dead: bool) {
        self.fabric().end_transfers(Some(peer));
        let connection = self.driver().endpoints.set_connected(peer, false);
        connections::on_connection_lost(engine, self, connection, is_dead);
    }

    /// Writes the data of a put to memory. Returns whether a receive was posted for it.
    fn write_put(&mut self, SimFrame { from, header, payload, .. }: &SimFrame) -> bool {
        let key = (self.id, header.remote.work_id);
        let receive = self.env.network.receives.get(&key).copied();
        let Some(receive) = receive.filter(|receive| receive.serial as u32 == header.remote.key) else {
            // TCP drops a put for which no receive is posted. An RDMA adapter writes it, whatever the slot now holds.
            if !self.driver().setup.fabric_takes_any_memory {
                let slot = Place { space: Space::Pool, offset: header.remote.address };
                self.env.memory.write(self.id, slot, header.bytes as usize, payload);
                self.env.network.stray_puts.push((*from, self.id));
            }
            return false;
        };
        assert_eq!(
            (receive.from, receive.bytes),
            (*from, header.bytes),
            "a put does not match its clear-to-send"
        );
        self.env.network.receives.remove(&key);
        self.env.memory.write(self.id, receive.into, header.bytes as usize, payload);
        true
    }
}
