//! Agents, their memory and their network, on one clock. It knows nothing of what a collective should give.

mod clock;
mod effects;
mod faults;
mod memory;
mod network;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use clock::Clock;
use effects::{Agent, Task};
use faults::Faults;
pub use faults::SILENCE;
use memory::Memory;
pub use memory::{Call, Reply, Request, RequestId, Window};
use network::{Network, Notice, Parcel};
use outboard_engine::{
    Access, Buffer, Engine, JoinError, Layout, Limits, Nanos, Outcome, Peer, Place, Post, Space, TeamKey,
    Ticket,
};
use outboard_proto::{Collective, Fault, Header, Kind, Opcode, Signature, TeamSpec};

use crate::Pace;

/// Names a team in its world.
pub type TeamIndex = usize;

/// What an agent is made with.
#[derive(Clone, Copy, Debug)]
pub struct AgentSetup {
    /// The sizes of its engine.
    pub limits: Limits,
    /// Whether its fabric is like TCP, or like RDMA, which reaches only the pool.
    pub fabric_takes_any_memory: bool,
}

/// What all agents of a world have done so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counters {
    /// Bytes that were copied, other than by the fabric or onto themselves.
    pub copied_bytes: u64,
    /// Calls of a kernel.
    pub reductions: u64,
    /// Messages and puts with the data of a collective.
    pub transfers: u64,
    /// The puts among them.
    pub puts: u64,
    /// The most slots that one agent held after a turn.
    pub most_slots: u32,
}

/// Something that happens at one agent.
enum Event {
    Post(RequestId, Opcode),
    Turn,
    Timer,
    TaskReads(Task),
    TaskWrites(Task),
    TaskEnds(Ticket),
    PutReads {
        ticket: Ticket,
        serial: u64,
    },
    PutEnds {
        ticket: Ticket,
        serial: u64,
    },
    Arrives {
        from: u32,
    },
    RankDies {
        team: TeamIndex,
        rank: u32,
    },
    JoinsLate {
        team: TeamIndex,
        vertex: u32,
    },
    Crashes,
    OutageStarts,
    /// The outage that ends at `until` has silenced `peer` for too long, if it still lasts.
    Silent {
        peer: u32,
        until: Nanos,
    },
}

/// What a driver would know.
struct Driver {
    setup: AgentSetup,
    /// By the engine's keys.
    teams: BTreeMap<u32, TeamIndex>,
    /// The ranks that have joined, and have neither closed nor died.
    seats: BTreeSet<(TeamIndex, u32)>,
    /// For each connection in use: the agent, and the key of a team and the vertex that it is there.
    users: BTreeSet<(u32, u32, u32)>,
    /// The agents that were lost, and that no new team has used since.
    unwatched: BTreeSet<u32>,
    turn_is_due: bool,
    timer: Option<Nanos>,
}

impl Driver {
    fn key(&self, wanted: impl Fn(TeamIndex) -> bool) -> Option<TeamKey> {
        self.teams.iter().find(|(_, team)| wanted(**team)).map(|(&key, _)| TeamKey(key))
    }
}

/// Everything but the engines.
struct Outside {
    clock: Clock<(u32, Event)>,
    pace: Box<dyn Pace>,
    memory: Memory,
    network: Network,
    agents: Vec<Driver>,
    teams: Vec<Arc<Layout>>,
    counters: Counters,
    faults: Faults,
    /// For each rank of a shrunk team, what it was in the team that was added to the world.
    processes: BTreeMap<(TeamIndex, u32), (TeamIndex, u32)>,
    /// Requests that have ended and that `next_ended` has not returned.
    ended: VecDeque<RequestId>,
}

impl Outside {
    fn process_of(&self, team: TeamIndex, rank: u32) -> (TeamIndex, u32) {
        self.processes.get(&(team, rank)).copied().unwrap_or((team, rank))
    }
}

/// Agents, their memory and their network. Agent `i` is `NodeId(i)`.
pub struct World {
    engines: Vec<Engine>,
    outside: Outside,
}

impl World {
    /// A world with these agents and no teams.
    pub fn new(agents: &[AgentSetup], pace: impl Pace + 'static) -> Self {
        let driver = |&setup: &AgentSetup| Driver {
            setup,
            teams: BTreeMap::new(),
            seats: BTreeSet::new(),
            users: BTreeSet::new(),
            unwatched: BTreeSet::new(),
            turn_is_due: false,
            timer: None,
        };
        let pools = agents.iter().map(|agent| (agent.limits.pool_bytes(), Vec::new())).collect();
        let outside = Outside {
            clock: Clock::new(),
            pace: Box::new(pace),
            memory: Memory { pools, ..Memory::default() },
            network: Network::default(),
            agents: agents.iter().map(driver).collect(),
            teams: Vec::new(),
            counters: Counters::default(),
            faults: Faults::default(),
            processes: BTreeMap::new(),
            ended: VecDeque::new(),
        };
        Self { engines: agents.iter().map(|agent| Engine::new(agent.limits)).collect(), outside }
    }

    /// Makes it keep no data, so that it can run any size. It still checks every access.
    #[must_use]
    pub fn hollow(mut self) -> Self {
        self.outside.memory.hollow = true;
        self
    }

    /// Forms a team on its agents, with every rank joined.
    pub fn add_team(&mut self, spec: TeamSpec) -> TeamIndex {
        spec.validate().expect("the team is valid");
        let (layout, team) = (Arc::new(Layout::new(spec)), self.outside.teams.len());
        self.outside.teams.push(layout.clone());
        for (vertex, spec) in (0..).zip(&layout.spec().vertices) {
            let id = spec.node.0 as u32;
            let mut agent = Agent { id, outside: &mut self.outside };
            match agent.outside.faults.late_joins.get(&(team, id)) {
                Some(&time) => agent.schedule(time, Event::JoinsLate { team, vertex }),
                None => agent
                    .join(&mut self.engines[id as usize], team, vertex)
                    .expect("the agent takes the team"),
            }
        }
        team
    }

    /// The layout of a team.
    pub fn layout(&self, team: TeamIndex) -> &Layout {
        &self.outside.teams[team]
    }

    /// Has `rank` post `call` at `time`.
    pub fn post(&mut self, time: Nanos, team: TeamIndex, rank: u32, call: Call) -> RequestId {
        self.submit(time, team, rank, call, Opcode::Collective)
    }

    /// Has `rank` close the team at `time`.
    pub fn close(&mut self, time: Nanos, team: TeamIndex, rank: u32) -> RequestId {
        self.ask(time, team, rank, Opcode::Close, 0)
    }

    /// Has `rank` close, abort, quiesce, resume or shrink the team at `time`.
    pub fn ask(
        &mut self,
        time: Nanos,
        team: TeamIndex,
        rank: u32,
        opcode: Opcode,
        timeout_ms: u32,
    ) -> RequestId {
        let call = Call::hollow(Signature::new(Collective::Barrier, 0), 0, 1, Access::Mapped);
        self.submit(time, team, rank, Call { timeout_ms, ..call }, opcode)
    }

    /// The agent of `rank`.
    pub fn agent_of(&self, team: TeamIndex, rank: u32) -> u32 {
        let layout = self.layout(team);
        layout.spec().vertices[layout.vertex_of(rank) as usize].node.0 as u32
    }

    fn submit(&mut self, time: Nanos, team: TeamIndex, rank: u32, call: Call, opcode: Opcode) -> RequestId {
        let agent = self.agent_of(team, rank);
        let time = self.outside.faults.late_joins.get(&(team, agent)).map_or(time, |&joins| time.max(joins));
        let (posted, requests) = (time.max(self.now()), &mut self.outside.memory.requests);
        let request = requests.len() as RequestId;
        let (ended, reply) = (None, None);
        requests.push(Request {
            call,
            team,
            rank,
            agent,
            posted,
            ended,
            reply,
            written_bytes: 0,
            written_end: 0,
        });
        self.outside.clock.schedule(posted, (agent, Event::Post(request, opcode)));
        request
    }

    /// A request as it stands.
    pub fn request(&self, id: RequestId) -> &Request {
        &self.outside.memory.requests[id as usize]
    }

    /// The time of the latest event.
    pub fn now(&self) -> Nanos {
        self.outside.clock.now
    }

    /// What the agents have done.
    pub fn counters(&self) -> Counters {
        self.outside.counters
    }

    /// The bytes of data that have gone over each connection that has carried anything: from, to and bytes.
    pub fn traffic(&self) -> impl Iterator<Item = (u32, u32, u64)> {
        self.outside
            .network
            .connections
            .iter()
            .map(|(&(from, to), connection)| (from, to, connection.data_bytes))
    }

    /// Runs until nothing more will happen.
    pub fn run(&mut self) {
        self.run_until(Nanos::MAX);
    }

    /// Runs the events up to `limit`.
    pub fn run_until(&mut self, limit: Nanos) {
        while self.step(limit) {}
    }

    /// Runs until a request has ended that this has not returned before, or until nothing more will happen.
    pub fn next_ended(&mut self) -> Option<RequestId> {
        while self.outside.ended.is_empty() && self.step(Nanos::MAX) {}
        self.outside.ended.pop_front()
    }

    fn step(&mut self, limit: Nanos) -> bool {
        let Some((id, event)) = self.outside.clock.next(limit) else { return false };
        let engine = &mut self.engines[id as usize];
        engine.set_time(self.outside.clock.now);
        let mut agent = Agent { id, outside: &mut self.outside };
        if agent.unless_hindered(event).is_some_and(|event| agent.handle(engine, event)) {
            agent.ask_for_turn();
        }
        true
    }

    /// Ends the world, and gives up its engines as they are.
    pub fn into_engines(self) -> Vec<Engine> {
        self.engines
    }

    /// Checks that every request has ended, and that no agent has a team, a slot or a ticket left.
    pub fn assert_nothing_left(&self) {
        let Outside { memory, network, .. } = &self.outside;
        assert_eq!(
            memory.requests.iter().position(|request| request.ended.is_none()),
            None,
            "a request is open"
        );
        assert_eq!(self.engines.iter().position(|engine| !engine.is_empty()), None, "an engine is not empty");
        assert!(network.expected.is_empty() && network.sending.is_empty(), "a ticket is still on the wire");
    }
}

impl Agent<'_> {
    fn driver(&mut self) -> &mut Driver {
        &mut self.outside.agents[self.id as usize]
    }

    fn schedule(&mut self, time: Nanos, event: Event) {
        self.outside.clock.schedule(time, (self.id, event));
    }

    /// Adds a team to the engine, and joins all its ranks on this agent.
    fn join(&mut self, engine: &mut Engine, team: TeamIndex, vertex: u32) -> Result<(), JoinError> {
        let (layout, driver) = (self.outside.teams[team].clone(), self.driver());
        let key = engine.add_team(layout.clone(), vertex, driver.setup.fabric_takes_any_memory)?;
        driver.teams.insert(key.0, team);
        for &rank in layout.ranks_of(vertex) {
            engine.join(key, rank).expect("the rank is new");
            driver.seats.insert((team, rank));
        }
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
                    self.notify(from, Notice::Death);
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
            Event::OutageStarts => self.outage_starts(),
            Event::Silent { peer, until } => self.silent(engine, peer, until),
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
                self.read_put(ticket);
                return false;
            }
            Event::PutEnds { ticket, .. } => {
                self.end_put(ticket);
                engine.finished(ticket, Outcome::Done, self);
            }
            Event::Arrives { from } => {
                let parcel = self.outside.network.deliver(from, self.id);
                if !self.admit(engine, &parcel) {
                } else if parcel.header.kind == Kind::Put as u8 {
                    self.land(engine, &parcel)
                } else {
                    self.receive(engine, &parcel)
                }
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
        let key =
            self.driver().key(|index| index == team).expect("a team stays until its ranks have closed it");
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

    fn key_of(&self, id: u64) -> Option<TeamKey> {
        self.outside.agents[self.id as usize].key(|team| self.outside.teams[team].spec().id.0 == id)
    }

    fn receive(&mut self, engine: &mut Engine, Parcel { from, header, payload, .. }: &Parcel) {
        let is_unknown = self.key_of(header.team).is_none() && header.kind != Kind::Gone as u8;
        let farewell = is_unknown.then(|| engine.unknown_team(header.team, self));
        if let Some(team) = self.key_of(header.team) {
            self.watch(*from, Peer { team, vertex: header.from });
            engine.receive(team, header, payload, self);
        } else if let Some(farewell) = farewell {
            let mut specs = self.outside.teams.iter().map(|team| team.spec());
            let spec = specs.find(|spec| spec.id.0 == header.team).expect("the team once existed");
            let vertex = spec.vertices.iter().position(|vertex| vertex.node.0 == self.id.into());
            let (vertex, bytes) = (vertex.expect("the agent was in the team") as u32, farewell.len() as u32);
            let gone = Header {
                kind: Kind::Gone as u8,
                team: header.team,
                from: vertex,
                bytes,
                ..Header::default()
            };
            self.send_to(*from, &gone, farewell);
        }
    }

    fn land(&mut self, engine: &mut Engine, Parcel { from, header, payload, .. }: &Parcel) {
        let key = (self.id, header.landing.ticket);
        let expected = self.outside.network.expected.get(&key).copied();
        let Some(expected) = expected.filter(|expected| expected.serial as u32 == header.landing.key) else {
            // TCP drops a put that is not expected. An RDMA adapter writes it, whatever the slot now holds.
            if !self.driver().setup.fabric_takes_any_memory {
                let slot = Place { space: Space::Pool, offset: header.landing.address };
                self.outside.memory.write(self.id, slot, header.bytes as usize, payload);
                self.outside.network.stray_puts.push((*from, self.id));
            }
            return;
        };
        assert_eq!((expected.from, expected.bytes), (*from, header.bytes), "a put does not match its grant");
        self.outside.network.expected.remove(&key);
        self.outside.memory.write(self.id, expected.into, header.bytes as usize, payload);
        engine.landed(header, self);
    }
}
