//! Agents, their memory and their network, on one clock. It knows nothing of what a collective should give.

mod agent;
mod clock;
mod effects;
mod fabric;
mod faults;
mod heartbeats;
mod memory;
mod network;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use agent::{Agent, Driver};
use clock::Clock;
use effects::Task;
use faults::Faults;
pub use heartbeats::{HEARTBEAT_PERIOD, SILENCE};
use memory::Memory;
pub use memory::{Call, Reply, Request, RequestId, Window};
use network::Network;
use outboard_engine::connections::ConnectionTable;
use outboard_engine::{Access, Engine, Layout, Limits, Nanos, Ticket};
use outboard_proto::{Collective, Opcode, Signature, TeamSpec};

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
    /// How long the agent has been running at time 0. It sets the phase of the agent's heartbeats.
    pub clock_offset: Nanos,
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
    /// An outage starts somewhere. Every agent gets this event, so that its heartbeats run.
    OutageStarts,
    HeartbeatTimer,
    Probe(TeamIndex),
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
    /// How many of the events that are due are `HeartbeatTimer`.
    scheduled_heartbeats: usize,
    /// When each probe finished, by the id of the team and the agent.
    finished_probes: BTreeMap<(u64, u32), Nanos>,
}

impl Outside {
    fn process_of(&self, team: TeamIndex, rank: u32) -> (TeamIndex, u32) {
        self.processes.get(&(team, rank)).copied().unwrap_or((team, rank))
    }
}

/// Agents, their memory and their network. Agent `i` is `NodeId(i)`.
pub struct World {
    engines: Vec<Engine>,
    connections: Vec<ConnectionTable>,
    outside: Outside,
}

impl World {
    /// A world with these agents and no teams.
    pub fn new(agents: &[AgentSetup], pace: impl Pace + 'static) -> Self {
        let pools = agents.iter().map(|agent| (agent.limits.pool_bytes(), Vec::new())).collect();
        let outside = Outside {
            clock: Clock::new(),
            pace: Box::new(pace),
            memory: Memory { pools, ..Memory::default() },
            network: Network::default(),
            agents: agents.iter().copied().map(Driver::new).collect(),
            teams: Vec::new(),
            counters: Counters::default(),
            faults: Faults::default(),
            processes: BTreeMap::new(),
            ended: VecDeque::new(),
            scheduled_heartbeats: 0,
            finished_probes: BTreeMap::new(),
        };
        let engines = agents.iter().map(|agent| Engine::new(agent.limits)).collect();
        let connections = agents.iter().map(|_| ConnectionTable::new(Some(SILENCE))).collect();
        Self { engines, connections, outside }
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
            let (mut agent, engine) = self.agent(spec.node.0 as u32);
            match agent.outside.faults.late_joins.get(&(team, agent.id)) {
                Some(&time) => agent.schedule(time, Event::JoinsLate { team, vertex }),
                None => agent.join(engine, team, vertex).expect("the agent takes the team"),
            }
        }
        team
    }

    /// Has every agent of a new team probe its open connections now, as a real agent does when a rank joins.
    pub fn probe_connections(&mut self, team: TeamIndex) {
        for spec in &self.outside.teams[team].spec().vertices {
            self.outside.clock.schedule(self.outside.clock.now, (spec.node.0 as u32, Event::Probe(team)));
        }
    }

    /// When `agent` finished [probing](Self::probe_connections) for `team`, if it has.
    pub fn probe_finished_at(&self, team: TeamIndex, agent: u32) -> Option<Nanos> {
        self.outside.finished_probes.get(&(self.layout(team).spec().id.0, agent)).copied()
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

    /// Handles the next event. Returns false if there is none up to `limit`.
    fn step(&mut self, limit: Nanos) -> bool {
        if self.outside.is_idle() {
            return false;
        }
        let Some((id, event)) = self.outside.clock.next(limit) else { return false };
        self.outside.scheduled_heartbeats -= usize::from(matches!(event, Event::HeartbeatTimer));
        let (mut agent, engine) = self.agent(id);
        agent.on_event(engine, event);
        true
    }

    fn agent(&mut self, id: u32) -> (Agent<'_>, &mut Engine) {
        let connections = &mut self.connections[id as usize];
        (Agent { id, connections, outside: &mut self.outside }, &mut self.engines[id as usize])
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
        let in_use = self.connections.iter().position(|connections| !connections.is_empty());
        assert_eq!(in_use, None, "a connection is still in use");
        assert!(network.expected.is_empty() && network.sending.is_empty(), "a ticket is still on the wire");
    }
}
