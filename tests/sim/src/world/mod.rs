//! Agents, their memory and their network, on one virtual clock.
//!
//! A world checks how the engines use memory and the network. It does not check the results of collectives.

mod agent;
mod direct;
mod effects;
mod fabric;
mod faults;
mod heartbeats;
mod memory;
mod network;
mod queue;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use agent::{DriverState, SimAgent};
use direct::{DirectEvent, DirectPaths};
use effects::PendingWork;
use faults::Faults;
pub use heartbeats::{HEARTBEAT_PERIOD, LONGEST_SILENCE, SILENCE};
use memory::SimMemory;
pub use memory::{BufferLayout, RankCall, RequestIndex, SimRequest, TeamReply};
use network::Network;
use outboard_engine::connections::ConnectionTable;
use outboard_engine::{Access, Engine, Layout, Limits, Nanos, WorkRequestId};
use outboard_proto::{Collective, Opcode, PayloadCounts, Signature, TeamSpec};
use queue::EventQueue;

use crate::Timing;

/// Names a team in its world.
pub type TeamIndex = usize;

/// What an agent is made with.
#[derive(Clone, Copy, Debug)]
pub struct AgentSetup {
    /// The sizes of its engine.
    pub limits: Limits,
    /// Whether its fabric is like TCP, or like RDMA, which needs keys.
    pub fabric_takes_any_memory: bool,
    /// Whether it gets keys for its ranks' buffers, with which a fabric like RDMA can take the direct path.
    pub has_keys: bool,
    /// How many queue pairs its teams may have of their own.
    pub queue_pairs: u32,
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
    /// The puts that an adapter wrote while their receiver was fencing their team.
    pub puts_during_fences: u64,
    /// Bytes that were read from the pools or written to them, by any means.
    pub pool_accesses: u64,
    /// The most slots that one agent held after a turn.
    pub most_slots: u32,
}

/// Something that happens at one agent.
enum SimEvent {
    Post(RequestIndex, Opcode),
    Turn,
    Timer,
    WorkReads(PendingWork),
    WorkWrites(PendingWork),
    WorkEnds(WorkRequestId),
    PutReads {
        work_id: WorkRequestId,
        serial: u64,
    },
    PutEnds {
        work_id: WorkRequestId,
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
        node: u32,
    },
    Crashes,
    /// An outage starts somewhere. Every agent gets this event, so that its heartbeats run.
    OutageStarts,
    HeartbeatTimer,
    Probe(TeamIndex),
    Direct(DirectEvent),
}

/// All of a world but the engines and the connection tables, which are the code under test.
struct Environment {
    queue: EventQueue<(u32, SimEvent)>,
    timing: Box<dyn Timing>,
    memory: SimMemory,
    network: Network,
    direct: DirectPaths,
    agents: Vec<DriverState>,
    teams: Vec<Arc<Layout>>,
    counters: Counters,
    faults: Faults,
    /// For each rank of a shrunk team, the original team and the rank that the same process has there.
    processes: BTreeMap<(TeamIndex, u32), (TeamIndex, u32)>,
    /// Requests that have ended and that `next_ended` has not returned.
    ended: VecDeque<RequestIndex>,
    /// How many of the events that are due are `HeartbeatTimer`.
    scheduled_heartbeats: usize,
    /// When each probe finished, by the id of the team and the agent.
    finished_probes: BTreeMap<(u64, u32), Nanos>,
}

impl Environment {
    fn process_of(&self, team: TeamIndex, rank: u32) -> (TeamIndex, u32) {
        self.processes.get(&(team, rank)).copied().unwrap_or((team, rank))
    }
}

/// Agents, their memory and their network. Agent `i` is `AgentId(i)`.
pub struct World {
    engines: Vec<Engine>,
    connections: Vec<ConnectionTable>,
    env: Environment,
}

impl World {
    /// A world with these agents and no teams.
    pub fn new(agents: &[AgentSetup], timing: impl Timing + 'static) -> Self {
        let pools = agents.iter().map(|agent| (agent.limits.pool_bytes(), Vec::new())).collect();
        let env = Environment {
            queue: EventQueue::new(),
            timing: Box::new(timing),
            memory: SimMemory { pools, ..SimMemory::default() },
            network: Network::default(),
            direct: DirectPaths::default(),
            agents: agents.iter().copied().map(DriverState::new).collect(),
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
        Self { engines, connections, env }
    }

    /// Makes the world keep no data, so that it can run collectives of any size. It still checks every access.
    #[must_use]
    pub fn without_data(mut self) -> Self {
        self.env.memory.has_no_data = true;
        self
    }

    /// Makes the engines pause large collectives for small ones, as those of real agents do.
    #[must_use]
    pub fn sharing_time(mut self) -> Self {
        self.engines.iter_mut().for_each(Engine::share_time);
        self
    }

    /// Forms a team on its agents, with every rank joined.
    pub fn add_team(&mut self, spec: TeamSpec) -> TeamIndex {
        spec.validate().expect("the team is valid");
        let (layout, team) = (Arc::new(Layout::new(spec)), self.env.teams.len());
        self.env.teams.push(layout.clone());
        for (node, spec) in (0..).zip(&layout.spec().nodes) {
            let (mut agent, engine) = self.agent(spec.agent.0 as u32);
            match agent.env.faults.late_joins.get(&(team, agent.id)) {
                Some(&time) => agent.schedule(time, SimEvent::JoinsLate { team, node }),
                None => agent.join(engine, team, node).expect("the agent takes the team"),
            }
        }
        team
    }

    /// Has every agent of a new team probe its open connections now, as a real agent does when a rank joins.
    pub fn probe_connections(&mut self, team: TeamIndex) {
        for spec in &self.env.teams[team].spec().nodes {
            self.env.queue.schedule(self.env.queue.now, (spec.agent.0 as u32, SimEvent::Probe(team)));
        }
    }

    /// When `agent` finished [probing](Self::probe_connections) for `team`, if it has.
    pub fn probe_finished_at(&self, team: TeamIndex, agent: u32) -> Option<Nanos> {
        self.env.finished_probes.get(&(self.layout(team).spec().id.0, agent)).copied()
    }

    /// The layout of a team.
    pub fn layout(&self, team: TeamIndex) -> &Layout {
        &self.env.teams[team]
    }

    /// Has `rank` post `call` at `time`.
    pub fn post(&mut self, time: Nanos, team: TeamIndex, rank: u32, call: RankCall) -> RequestIndex {
        self.submit(time, team, rank, call, Opcode::Collective)
    }

    /// Has `rank` close the team at `time`.
    pub fn close(&mut self, time: Nanos, team: TeamIndex, rank: u32) -> RequestIndex {
        self.post_control(time, team, rank, Opcode::Close, 0)
    }

    /// Has `rank` close, abort, quiesce, resume or shrink the team at `time`.
    pub fn post_control(
        &mut self,
        time: Nanos,
        team: TeamIndex,
        rank: u32,
        opcode: Opcode,
        timeout_ms: u32,
    ) -> RequestIndex {
        let call = RankCall::without_data(Signature::new(Collective::Barrier, 0), 0, 1, Access::Mapped);
        self.submit(time, team, rank, RankCall { timeout_ms, ..call }, opcode)
    }

    /// The agent of `rank`.
    pub fn agent_of(&self, team: TeamIndex, rank: u32) -> u32 {
        let layout = self.layout(team);
        layout.spec().nodes[layout.node_index_of(rank) as usize].agent.0 as u32
    }

    fn submit(
        &mut self,
        time: Nanos,
        team: TeamIndex,
        rank: u32,
        call: RankCall,
        opcode: Opcode,
    ) -> RequestIndex {
        let agent = self.agent_of(team, rank);
        let time = self.env.faults.late_joins.get(&(team, agent)).map_or(time, |&joins| time.max(joins));
        let (posted, requests) = (time.max(self.now()), &mut self.env.memory.requests);
        let request = requests.len() as RequestIndex;
        let (ended, reply) = (None, None);
        requests.push(SimRequest {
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
        self.env.queue.schedule(posted, (agent, SimEvent::Post(request, opcode)));
        request
    }

    /// The present state of a request.
    pub fn request(&self, id: RequestIndex) -> &SimRequest {
        &self.env.memory.requests[id as usize]
    }

    /// The time of the latest event.
    pub fn now(&self) -> Nanos {
        self.env.queue.now
    }

    /// What the agents have done.
    pub fn counters(&self) -> Counters {
        Counters { pool_accesses: self.env.memory.pool_accesses, ..self.env.counters }
    }

    /// Which way the payload of all teams has taken on `agent`.
    pub fn payload(&self, agent: u32) -> PayloadCounts {
        self.engines[agent as usize].payload(None)
    }

    /// For each direction of a connection that has carried anything: the sender, the receiver, and the bytes of
    /// collectives' data.
    pub fn traffic(&self) -> impl Iterator<Item = (u32, u32, u64)> {
        self.env.network.connections.iter().map(|(&(from, to), connection)| (from, to, connection.data_bytes))
    }

    /// Runs until nothing more will happen, other than heartbeats that are answered.
    pub fn run(&mut self) {
        self.run_until(Nanos::MAX);
    }

    /// Runs the events up to `limit`.
    pub fn run_until(&mut self, limit: Nanos) {
        while self.step(limit) {}
    }

    /// Runs until the next request ends, and returns it. Returns `None` once nothing more will happen.
    pub fn next_ended(&mut self) -> Option<RequestIndex> {
        while self.env.ended.is_empty() && self.step(Nanos::MAX) {}
        self.env.ended.pop_front()
    }

    /// Handles the next event. Returns false if there is none up to `limit`.
    fn step(&mut self, limit: Nanos) -> bool {
        if self.env.is_idle() {
            return false;
        }
        let Some((id, event)) = self.env.queue.next(limit) else { return false };
        self.env.scheduled_heartbeats -= usize::from(matches!(event, SimEvent::HeartbeatTimer));
        let (mut agent, engine) = self.agent(id);
        agent.on_event(engine, event);
        true
    }

    fn agent(&mut self, id: u32) -> (SimAgent<'_>, &mut Engine) {
        let connections = &mut self.connections[id as usize];
        (SimAgent { id, connections, env: &mut self.env }, &mut self.engines[id as usize])
    }

    /// Ends the world, and returns its engines as they are.
    pub fn into_engines(self) -> Vec<Engine> {
        self.engines
    }

    /// Checks that every request has ended, and that no agent has a team, a slot, a transfer or a connection in use.
    pub fn assert_nothing_left(&self) {
        let Environment { memory, network, .. } = &self.env;
        assert_eq!(
            memory.requests.iter().position(|request| request.ended.is_none()),
            None,
            "a request is open"
        );
        assert_eq!(self.engines.iter().position(|engine| !engine.is_empty()), None, "an engine is not empty");
        let in_use = self.connections.iter().position(|connections| !connections.is_empty());
        assert_eq!(in_use, None, "a connection is still in use");
        assert!(network.receives.is_empty() && network.puts.is_empty(), "a transfer is still open");
        assert!(self.env.direct.puts.is_empty(), "a direct put is still open");
    }
}
