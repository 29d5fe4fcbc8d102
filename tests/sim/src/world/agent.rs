//! One simulated agent: passes each event to the real engine and the real connection table, as a driver does.

use std::collections::{BTreeMap, BTreeSet};

use outboard_engine::connections::{self, ConnectionTable, Fabrics, Received};
use outboard_engine::{Buffer, Engine, JoinError, Nanos, Outcome, Place, Post, Space, TeamKey};
use outboard_proto::{Fault, Kind, Opcode};

use super::fabric::{EndpointTable, SimFabric};
use super::heartbeats::HeartbeatTimer;
use super::network::{Notice, Parcel};
use super::{AgentSetup, Call, Event, Outside, Request, RequestId, TeamIndex, Window};

/// What a real agent keeps in its driver and its fabric.
pub(super) struct Driver {
    pub setup: AgentSetup,
    /// The team behind each of the engine's keys.
    pub teams: BTreeMap<u32, TeamIndex>,
    /// The ranks that have joined a team, and have neither closed it nor died.
    pub seats: BTreeSet<(TeamIndex, u32)>,
    pub endpoints: EndpointTable,
    pub heartbeats: HeartbeatTimer,
    turn_is_due: bool,
    /// When the earliest `Timer` event for the engine is due.
    timer: Option<Nanos>,
}

impl Driver {
    pub fn new(setup: AgentSetup) -> Self {
        Self {
            setup,
            teams: BTreeMap::new(),
            seats: BTreeSet::new(),
            endpoints: EndpointTable::default(),
            heartbeats: HeartbeatTimer::default(),
            turn_is_due: false,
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
pub(super) struct Agent<'a> {
    pub id: u32,
    pub connections: &'a mut ConnectionTable,
    pub outside: &'a mut Outside,
}

impl Agent<'_> {
    pub fn driver(&mut self) -> &mut Driver {
        &mut self.outside.agents[self.id as usize]
    }

    pub fn fabric(&mut self) -> SimFabric<'_> {
        self.split().1
    }

    pub fn split(&mut self) -> (&mut ConnectionTable, SimFabric<'_>) {
        (self.connections, SimFabric { id: self.id, outside: self.outside })
    }

    pub fn schedule(&mut self, time: Nanos, event: Event) {
        self.outside.scheduled_heartbeats += usize::from(matches!(event, Event::HeartbeatTimer));
        self.outside.clock.schedule(time, (self.id, event));
    }

    pub fn on_event(&mut self, engine: &mut Engine, event: Event) {
        engine.set_time(self.outside.clock.now);
        let Some(event) = self.unless_hindered(event) else { return };
        // Whatever else the agent does leads to a turn, so a turn stands for any event other than a heartbeat.
        let extends_heartbeats = matches!(event, Event::Turn);
        if self.handle(engine, event) {
            self.ask_for_turn();
        }
        if extends_heartbeats {
            self.extend_heartbeats();
        }
    }

    /// Adds a team to the engine, and joins all its ranks on this agent.
    pub fn join(&mut self, engine: &mut Engine, team: TeamIndex, vertex: u32) -> Result<(), JoinError> {
        let (layout, driver) = (self.outside.teams[team].clone(), self.driver());
        let key = engine.add_team(layout.clone(), vertex, driver.setup.fabric_takes_any_memory)?;
        driver.teams.insert(key.0, team);
        for &rank in layout.ranks_of(vertex) {
            engine.join(key, rank).expect("the rank is new");
            driver.seats.insert((team, rank));
        }
        self.connections.add_team(key, layout, vertex, 0);
        Ok(())
    }

    fn ask_for_turn(&mut self) {
        if !std::mem::replace(&mut self.driver().turn_is_due, true) {
            let time = self.outside.pace.turn(self.id, self.outside.clock.now);
            self.schedule(time, Event::Turn);
        }
    }

    /// Puts an event off until an outage is over, or deals with one that a dead agent cannot.
    fn unless_hindered(&mut self, event: Event) -> Option<Event> {
        let (faults, now) = (&self.outside.faults, self.outside.clock.now);
        let is_dead = faults.dead_agents.contains(&self.id);
        let stall = faults.stalled_until(self.id, now).filter(|_| !is_dead);
        let until = match event {
            // The kernel does these.
            Event::PutReads { .. } | Event::Crashes => None,
            Event::Arrives { from } => stall.max(faults.parted_until(from, self.id, now)),
            _ => stall,
        };
        match (event, until) {
            (event, Some(until)) => self.schedule(until, event),
            (event, None) if !is_dead => return Some(event),
            (Event::Post(request, _), _)
                if self.outside.memory.requests[request as usize].ended.is_none() =>
            {
                self.end_with_agent(request)
            }
            (Event::Arrives { from }, _) => {
                let parcel = self.outside.network.deliver(from, self.id);
                if parcel.notice.is_none() {
                    self.fabric().notify(from, Notice::Death);
                }
            }
            _ => {}
        }
        None
    }

    /// Says whether the engine needs a turn.
    fn handle(&mut self, engine: &mut Engine, event: Event) -> bool {
        match event {
            Event::Post(request, opcode) => self.post(engine, request, opcode),
            Event::RankDies { team, rank } => self.rank_dies(engine, team, rank),
            Event::JoinsLate { team, vertex } => {
                if self.join(engine, team, vertex).is_err() {
                    self.outside.faults.refused_joins.insert((team, self.id));
                }
            }
            Event::Crashes => self.crashes(engine),
            Event::OutageStarts => {}
            Event::HeartbeatTimer => return self.on_heartbeat_timer(engine),
            Event::Probe(team) => self.probe(team),
            Event::Turn => return self.turn(engine),
            Event::Timer => {
                let now = self.outside.clock.now;
                return self.driver().timer.take_if(|due| *due <= now).is_some();
            }
            Event::TaskReads(mut task) => {
                self.read_inputs(&mut task);
                self.schedule(task.times.expect("it is pending").writes, Event::TaskWrites(task));
                return false;
            }
            Event::TaskWrites(task) => {
                self.write_outputs(&task);
                self.schedule(task.times.expect("it is pending").ends, Event::TaskEnds(task.ticket));
                return false;
            }
            Event::TaskEnds(ticket) => engine.finished(ticket, Outcome::Done, self),
            Event::PutReads { ticket, serial } | Event::PutEnds { ticket, serial }
                if !self.outside.network.is_sending(self.id, ticket, serial) =>
            {
                return false;
            }
            Event::PutReads { ticket, .. } => {
                self.fabric().read_put(ticket);
                return false;
            }
            Event::PutEnds { ticket, .. } => {
                self.fabric().end_put(ticket);
                connections::on_put_sent(engine, self, ticket);
            }
            Event::Arrives { from } => {
                let parcel = self.outside.network.deliver(from, self.id);
                return self.on_frame(engine, &parcel);
            }
        }
        true
    }

    fn turn(&mut self, engine: &mut Engine) -> bool {
        self.driver().turn_is_due = false;
        let more = engine.advance(self);
        self.outside.counters.most_slots = self.outside.counters.most_slots.max(engine.slots_in_use());
        if let Some(deadline) = engine.deadline()
            && self.driver().timer.is_none_or(|timer| deadline < timer)
        {
            self.driver().timer = Some(deadline);
            self.schedule(deadline, Event::Timer);
        }
        more
    }

    fn post(&mut self, engine: &mut Engine, request: RequestId, opcode: Opcode) {
        let Request { team, rank, ref call, .. } = self.outside.memory.requests[request as usize];
        let Call { signature, timeout_ms, windows, in_place, .. } = *call;
        if self.outside.faults.dead_ranks.contains(&self.outside.process_of(team, rank)) {
            return self.end(request, Err(Fault::RankDied { rank }));
        } else if self.outside.faults.refused_joins.contains(&(team, self.id)) {
            return self.end(request, Err(Fault::Excluded));
        }
        let key = self.driver().key(team);
        let local = self.outside.teams[team].local_of(rank);
        match opcode {
            Opcode::Close => {
                self.driver().seats.remove(&(team, rank));
                engine.close(key, local, request, timeout_ms, self);
            }
            Opcode::Abort => {
                engine.abort(key, rank, self);
                self.end(request, Ok(()));
            }
            Opcode::Quiesce | Opcode::Resume => {
                engine.pause(key, local, opcode == Opcode::Resume, request, timeout_ms, self)
            }
            Opcode::Shrink => engine.shrink(key, local, request, timeout_ms, self),
            _ => {
                let buffers = windows.map(|Window { bytes, access, .. }| Buffer { bytes, access });
                engine.post(key, local, &Post { request, signature, timeout_ms, buffers, in_place }, self);
            }
        }
    }

    fn probe(&mut self, team: TeamIndex) {
        let (key, id) = (self.driver().key(team), self.outside.teams[team].spec().id);
        let (connections, mut fabric) = self.split();
        if !connections.probe(key, &mut fabric) {
            fabric.probe_finished(id);
        }
    }

    /// Reports a frame to the connection table, as a fabric would. Returns whether the engine needs a turn.
    fn on_frame(&mut self, engine: &mut Engine, parcel: &Parcel) -> bool {
        let (from, epoch) = (parcel.from, self.outside.network.epoch(self.id, parcel.from));
        let is_new_connection = parcel.epoch > epoch;
        if parcel.notice == Some(Notice::Death) {
            self.report_loss(engine, from, true);
        } else if is_new_connection {
            self.outside.network.connections.entry((self.id, from)).or_default().epoch = parcel.epoch;
            self.report_loss(engine, from, false);
        }
        // What was sent on a connection that this end has closed is dropped.
        if parcel.notice.is_some() || parcel.epoch < epoch {
            return true;
        }
        let connection = self.driver().endpoints.set_connected(from, true);
        if parcel.header.kind != Kind::Put as u8 {
            let received = connections::on_message(engine, self, connection, &parcel.header, &parcel.payload);
            return received == Received::TeamMessage || is_new_connection;
        } else if self.write_put(parcel) {
            connections::on_put_received(engine, self, connection, &parcel.header);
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
    fn write_put(&mut self, Parcel { from, header, payload, .. }: &Parcel) -> bool {
        let key = (self.id, header.landing.ticket);
        let expected = self.outside.network.expected.get(&key).copied();
        let Some(expected) = expected.filter(|expected| expected.serial as u32 == header.landing.key) else {
            // TCP drops a put that is not expected. An RDMA adapter writes it, whatever the slot now holds.
            if !self.driver().setup.fabric_takes_any_memory {
                let slot = Place { space: Space::Pool, offset: header.landing.address };
                self.outside.memory.write(self.id, slot, header.bytes as usize, payload);
                self.outside.network.stray_puts.push((*from, self.id));
            }
            return false;
        };
        assert_eq!((expected.from, expected.bytes), (*from, header.bytes), "a put does not match its grant");
        self.outside.network.expected.remove(&key);
        self.outside.memory.write(self.id, expected.into, header.bytes as usize, payload);
        true
    }
}
